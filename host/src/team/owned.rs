//! Non-blocking operations that own their buffers.

use super::{Source, Status, Tag, Team};
use crate::data::{self, Plain, sealed::Sealed};
use crate::{Buffer, Error, Result};
use sinew_core::engine::Mode;
use sinew_core::table::Handle;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::DerefMut;

/// A buffer whose elements stay where they are when it is moved: a `Vec`, a boxed slice or a
/// [`Buffer`].
pub trait Owned: DerefMut<Target = [Self::Element]> + Sealed + 'static {
    /// What it holds.
    type Element: Plain;
}

macro_rules! owned {
    ($($type:ty),*) => {$(
        impl<T: Plain> Sealed for $type {}
        impl<T: Plain> Owned for $type {
            type Element = T;
        }
    )*};
}

owned!(Vec<T>, Box<[T]>, Buffer<T>);

/// An operation that holds its buffer, and hands it back when it has ended.
///
/// Dropping a send lets it finish in the background. Dropping a receive cancels it.
#[must_use = "the outcome and the buffer come from `wait`"]
pub struct OwnedRequest<B: Owned> {
    team: Team,
    /// Initialised until `state` is `Over`. The wrapper keeps a move of the request from claiming
    /// sole access to memory that the engine is using.
    buffer: MaybeUninit<B>,
    state: State,
    receiving: bool,
}

enum State {
    Running(Handle),
    Ended(Result<Status>),
    Over,
}

impl Team {
    /// Starts a [`Team::send`]. Any error comes from [`OwnedRequest::wait`], with the buffer.
    ///
    /// ```
    /// let world = sinew::Job::join()?.world();
    /// let receive = world.start_recv(0, 5, vec![0u8; 3]);
    /// let send = world.start_send(0, 5, vec![1u8, 2, 3]);
    ///
    /// let (outcome, received) = receive.wait();
    /// assert_eq!((outcome?.bytes, received), (3, vec![1, 2, 3]));
    /// send.wait().0?;
    /// # Ok::<(), sinew::Error>(())
    /// ```
    pub fn start_send<B: Owned>(&self, to: usize, tag: u64, data: B) -> OwnedRequest<B> {
        self.send_owned(to, tag, data, Mode::Standard)
    }

    /// Starts a [`Team::send_sync`].
    pub fn start_send_sync<B: Owned>(&self, to: usize, tag: u64, data: B) -> OwnedRequest<B> {
        self.send_owned(to, tag, data, Mode::Synchronous)
    }

    /// Starts a [`Team::recv`] into the elements that `room` has.
    pub fn start_recv<B: Owned>(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
        room: B,
    ) -> OwnedRequest<B> {
        let pattern = self.pattern(from, tag);
        OwnedRequest::start(self, room, true, |room| {
            // SAFETY: the request keeps the buffer untouched until the receive has ended.
            let started = self.worker().engine.receive(pattern?, unsafe { data::sink(room) });
            started.map(State::Running).map_err(|_| Error::out_of_memory())
        })
    }

    fn send_owned<B: Owned>(&self, to: usize, tag: u64, data: B, mode: Mode) -> OwnedRequest<B> {
        OwnedRequest::start(self, data, false, |data| {
            // SAFETY: the request keeps the buffer untouched until the send has ended.
            let started = self.post_lazily(to, tag, unsafe { data::source(data) }, mode)?;
            Ok(State::Running(started))
        })
    }
}

impl<B: Owned> OwnedRequest<B> {
    fn start(
        team: &Team,
        buffer: B,
        receiving: bool,
        start: impl FnOnce(&mut [B::Element]) -> Result<State>,
    ) -> Self {
        let mut buffer = MaybeUninit::new(buffer);
        // SAFETY: it was initialised on the line above.
        let state = start(unsafe { buffer.assume_init_mut() })
            .unwrap_or_else(|error| State::Ended(Err(error)));
        OwnedRequest { team: team.clone(), buffer, state, receiving }
    }

    /// Waits for the operation to end, and returns its outcome and its buffer.
    pub fn wait(mut self) -> (Result<Status>, B) {
        let outcome = match std::mem::replace(&mut self.state, State::Over) {
            State::Running(handle) => self.team.finish_apart(&mut self.team.worker(), handle),
            State::Ended(outcome) => outcome,
            State::Over => unreachable!("only `wait` and `drop` end a request"),
        };
        // SAFETY: the state was not `Over`, and now is, so the buffer is taken once.
        (outcome, unsafe { self.buffer.assume_init_read() })
    }

    /// Makes progress without waiting, and says whether the operation has ended.
    pub fn test(&self) -> bool {
        if let State::Running(handle) = self.state { self.team.test(handle) } else { true }
    }

    /// See [`Request::cancel`](crate::Request::cancel).
    pub fn cancel(&self) {
        if let State::Running(handle) = self.state {
            self.team.worker().engine.cancel(handle);
        }
    }
}

/// A buffer that is out of the compiler's sight, so that moving it claims no sole access to memory
/// that an operation is using.
pub(super) struct Parked<B>(MaybeUninit<B>);

impl<B> Parked<B> {
    pub fn new(buffer: B) -> Self {
        Parked(MaybeUninit::new(buffer))
    }

    pub fn get(&self) -> &B {
        // SAFETY: it is always initialised.
        unsafe { self.0.assume_init_ref() }
    }

    pub fn get_mut(&mut self) -> &mut B {
        // SAFETY: it is always initialised.
        unsafe { self.0.assume_init_mut() }
    }

    pub fn into_inner(self) -> B {
        // SAFETY: it is initialised, and will not be dropped here.
        unsafe { ManuallyDrop::new(self).0.assume_init_read() }
    }
}

impl<B> Drop for Parked<B> {
    fn drop(&mut self) {
        // SAFETY: it is made only from an initialised buffer.
        unsafe { self.0.assume_init_drop() }
    }
}

impl<B: Owned> Drop for OwnedRequest<B> {
    fn drop(&mut self) {
        if let State::Over = self.state {
            return;
        }
        // If the worker is busy, a reduction function has called this, and the buffer is leaked.
        let mut worker = self.team.worker();
        let buffer = Parked(std::mem::replace(&mut self.buffer, MaybeUninit::uninit()));
        if let State::Running(handle) = self.state {
            if self.receiving {
                worker.engine.cancel(handle);
            }
            worker.adopt(handle, Box::new(buffer));
        }
    }
}

impl<B: Owned> std::fmt::Debug for OwnedRequest<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OwnedRequest").field("receiving", &self.receiving).finish_non_exhaustive()
    }
}
