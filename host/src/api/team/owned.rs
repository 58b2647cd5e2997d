//! Non-blocking operations that own their buffers.

use super::{Source, Status, Tag, Team};
use crate::memory::{Held, RecvData, SendData};
use crate::runtime::{Request, Stall};
use crate::{Error, Result};
use sinew_core::engine::{End, Mode};
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::task::{Context, Poll};

/// An operation that holds its buffer, and hands it back when it has ended. It is also a future.
///
/// Dropping it loses no message and no error. A send finishes in the background, and if it fails, so
/// does the next [`flush`](crate::Endpoint::flush) of that rank's endpoint. A receive is given up, and
/// a message or a death that it had met goes to the next receive.
#[derive(derive_more::Debug)]
#[debug("OwnedRequest {{ receiving: {}, .. }}", request.receive.is_some())]
#[must_use = "the outcome and the buffer come from `wait`"]
pub struct OwnedRequest<B: 'static> {
    team: Team,
    /// `None` once it has been handed back. If a panic passes through a call, it is leaked.
    held: ManuallyDrop<Option<Held<B>>>,
    request: Request,
    is_wildcard: bool,
    stall: Stall,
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
    pub fn start_send<B: SendData>(&self, to: usize, tag: u64, data: B) -> OwnedRequest<B> {
        self.send_owned(to, tag, data, Mode::Standard)
    }

    /// Starts a [`Team::send_sync`].
    pub fn start_send_sync<B: SendData>(&self, to: usize, tag: u64, data: B) -> OwnedRequest<B> {
        self.send_owned(to, tag, data, Mode::Synchronous)
    }

    /// Starts a [`Team::recv`] into the elements that `room` has.
    pub fn start_recv<B: RecvData>(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
        room: B,
    ) -> OwnedRequest<B> {
        let (pattern, (held, room)) = (self.pattern(from, tag), Held::new(room));
        let receive = pattern.as_ref().and(room.as_ref()).ok().map(|&room| (self.0.context, room));
        let is_wildcard = pattern.as_ref().is_ok_and(|pattern| pattern.source().is_none());
        let started = pattern.and_then(|pattern| self.driver().post_receive(pattern, room?));
        OwnedRequest::new(self, held, Request { started, receive, peer: None }, is_wildcard)
    }

    fn send_owned<B: SendData>(&self, to: usize, tag: u64, data: B, mode: Mode) -> OwnedRequest<B> {
        let (held, data) = Held::new(data);
        let started = data.and_then(|data| self.post_lazily(to, tag, data, mode));
        let request = Request { started, receive: None, peer: self.peer_of(to) };
        OwnedRequest::new(self, held, request, false)
    }
}

impl<B> OwnedRequest<B> {
    fn new(team: &Team, held: Held<B>, request: Request, is_wildcard: bool) -> Self {
        let (team, held) = (team.clone(), ManuallyDrop::new(Some(held)));
        OwnedRequest { team, held, request, is_wildcard, stall: Stall::default() }
    }

    /// Waits for the operation to end, and returns its outcome and its buffer.
    pub fn wait(mut self) -> (Result<Status>, B) {
        self.finish()
    }

    fn finish(&mut self) -> (Result<Status>, B) {
        let started = std::mem::replace(&mut self.request.started, Err(Error::Cancelled));
        let held =
            ManuallyDrop::new(self.held.take().expect("a future is not polled once it is ready"));
        let outcome =
            started.and_then(|handle| self.team.finish_apart(&mut self.team.driver(), handle));
        ManuallyDrop::into_inner(held).release(outcome)
    }

    /// Makes progress without waiting, and says whether the operation has ended.
    pub fn test(&self) -> bool {
        self.team.test(self.request.subject())
    }

    /// See [`Request::cancel`](crate::Request::cancel).
    pub fn cancel(&self) {
        if let Ok(handle) = self.request.started {
            self.team.driver().cancel(handle);
        }
    }
}

impl<B> Future for OwnedRequest<B> {
    type Output = (Result<Status>, B);

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let (request, this) = (self.request.subject(), &mut *self);
        this.team.poll_end(request, &mut this.stall, context.waker()).map(|()| this.finish())
    }
}

impl<B> Drop for OwnedRequest<B> {
    fn drop(&mut self) {
        let Some(mut driver) = self.team.0.driver.try_enter() else { return };
        let Some(held) = self.held.take() else { return };
        let ended = driver.abandon(&mut self.request, Box::new(held));
        if let Some(ended) = ended.filter(|it| self.is_wildcard && matches!(it.end, End::Lost(_))) {
            self.team.tell_again(&driver.engine, ended.peer);
        }
    }
}
