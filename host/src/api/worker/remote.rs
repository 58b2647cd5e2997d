//! One-sided access to a peer's region.

use super::promise::full;
use super::region::{PREAMBLE, Window, Word, retired};
use super::{Endpoint, Promise, Transfer};
use crate::memory::{self, Held};
use crate::runtime::Driver;
use crate::sys::barrier;
use crate::sys::mapping::Mapping;
use crate::{
    Atomic, Denial, Error, Fits, Key, Local, Plain, RecvData, Result, Rights, SendData, Shared,
    Status,
};
use sinew_core::Nanos;
use sinew_core::access::{self, Grant, Update};
use sinew_core::engine::{Ask, Completion};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use sinew_core::table::Handle;
use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

/// A peer's [`Region`](crate::Region). Offsets are in bytes.
///
/// An access that is outside it, or that it gives no right to, fails at once. So does any once its
/// owner has dropped it, except that a put or an update which goes as a packet is refused at the
/// target, and then the next [`Endpoint::flush`] fails. A refused access changes nothing.
///
/// Accesses through one `Remote` take effect in order, except that a get which has not ended may see
/// a later write. [`Endpoint::fence`] orders everything.
pub struct Remote<M = Local> {
    endpoint: Endpoint<M>,
    key: Key,
    grant: Grant,
    /// The owner's memory, and the epoch of its gate in which that may be used.
    memory: Option<(Mapping, u32)>,
    /// Whether the owner has taken direct access back.
    is_revoked: Cell<bool>,
    /// Whether the owner's barrier reaches this process.
    is_light: bool,
    /// How our card reaches it.
    window: Option<access::Window>,
}

// SAFETY: the mapping and the cell are touched only while the driver's lock is held.
unsafe impl Send for Remote<Shared> {}
// SAFETY: as above.
unsafe impl Sync for Remote<Shared> {}

/// An access has been done directly, with this value, or has been started.
enum Access {
    Done(u64),
    Started(Handle),
}

fn value(driver: &Driver, ended: Result<Completion>) -> Result<u64> {
    ended.and_then(|completion| driver.verdict(&completion).map(|()| completion.tag))
}

impl<M: 'static> Endpoint<M> {
    /// Shows the peer a key of its own, and gets the use of that region. The peer must make progress to answer.
    /// If the promise is dropped, a refusal comes from the next [`Endpoint::flush`].
    ///
    /// ```
    /// use sinew::{Atomic, Key, Rights};
    /// let job = sinew::Job::join()?;
    /// let (world, region) = (job.world(), job.worker().allocate(4096, Rights::all())?);
    /// let mut key = region.key().to_bytes();
    /// world.bcast(0, &mut key)?;
    ///
    /// let counter = world.endpoint(0)?.attach(Key::from_bytes(&key).unwrap()).wait()?;
    /// let ticket = counter.fetch(0, Atomic::Add(1u64))?;
    /// assert!(ticket < world.size() as u64);
    /// world.barrier()?;
    /// # Ok::<(), sinew::Error>(())
    /// ```
    pub fn attach(&self, key: Key) -> Promise<Result<Remote<M>>, M> {
        let (home, peer) = (self.home.clone(), self.peer);
        self.start().operation(
            (),
            |driver| self.ask(driver, Ask::Describe(key), None),
            move |driver, ended, ()| {
                let window = ended.as_ref().ok().and_then(Completion::window);
                let grant = Grant::from_word(value(driver, ended)?);
                let file = driver.engine.fabric_mut().shm.take_region(peer, key);
                let (length, writable) =
                    (PREAMBLE + grant.length as usize, grant.rights != Rights::READ);
                let memory = file.and_then(|passed| {
                    Some((Mapping::with(passed.file, 0, length, writable).ok()?, passed.epoch))
                });
                let (is_revoked, is_light) =
                    (false.into(), memory.is_some() && barrier::is_available());
                driver.retain(peer);
                Ok(Remote {
                    endpoint: Endpoint::adopt(&home, peer),
                    key,
                    grant,
                    memory,
                    is_revoked,
                    is_light,
                    window,
                })
            },
        )
    }

    fn ask(&self, driver: &mut Driver, ask: Ask, window: Option<access::Window>) -> Result<Handle> {
        driver.touch();
        driver.check_open(self.peer)?;
        driver.engine.ask_through(self.peer, ask, window).map_err(full)
    }

    /// Ends when every access that has been started through this endpoint has taken effect at the
    /// peer. It fails if any put or update since the last flush was refused, or any operation whose
    /// promise was dropped has failed by then, and no later one does for that. If its own promise is
    /// dropped, the next flush has the error.
    pub fn flush(&self) -> Promise<Result<()>, M> {
        sinew_core::direct::flush();
        let (mut driver, peer) = (self.home.enter(), self.peer);
        let asked = driver.engine.traffic(peer).map_or(0, |traffic| traffic.accesses);
        let started = if asked == driver.companion(peer).flushed {
            driver.watch(peer);
            match driver.take_error(peer).and_then(|()| driver.check_open(peer)) {
                Ok(()) => return Promise::ready(&self.home, Ok(())),
                Err(error) => Err(error),
            }
        } else {
            self.ask(&mut driver, Ask::Flush, None)
        };
        drop(driver);
        let conclude = move |driver: &mut Driver, ended, ()| {
            let own = value(driver, ended).map(|_| driver.companion(peer).flushed = asked);
            driver.take_error(peer).and(own)
        };
        self.start().operation((), |_| started, conclude)
    }

    /// Makes every earlier access through this endpoint take effect before any later one. After
    /// direct accesses alone it is a barrier of the processor's; otherwise it waits for a flush.
    pub fn fence(&self) -> Result<()> {
        self.flush().wait()
    }
}

impl<M: 'static> Remote<M> {
    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.grant.length as usize
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.grant.length == 0
    }

    /// Whether accesses are this processor's own loads and stores, which need nothing of the peer.
    pub fn is_direct(&self) -> bool {
        let _alone = self.endpoint.home.enter();
        self.memory.is_some() && !self.is_revoked.get()
    }

    /// Whether the two sides' RDMA cards carry out its puts and gets, which then need nothing of the peer.
    pub fn is_offloaded(&self) -> bool {
        self.window.is_some()
    }

    /// Checks an access, and does it with `direct` or starts it as `ask`.
    #[inline(always)]
    fn access(
        &self,
        (right, offset, length): (Rights, usize, usize),
        direct: impl FnOnce(Window) -> Result<u64>,
        ask: impl FnOnce() -> Ask,
    ) -> Result<Access> {
        self.grant.check(right, offset as u64, length as u64).map_err(Error::Denied)?;
        let mut driver = self.endpoint.home.enter();
        if let Some((memory, epoch)) = self.memory.as_ref().filter(|_| !self.is_revoked.get()) {
            driver.check_open(self.endpoint.peer)?;
            let access = || match retired(memory).load(Relaxed) {
                0 => direct(Window(memory.base().wrapping_add(PREAMBLE))).map(Access::Done),
                _ => Err(Error::Denied(Denial::Key)),
            };
            let gate = driver.engine.fabric().shm.gate_of(self.endpoint.peer);
            if let Some(outcome) = gate.and_then(|gate| gate.pass(*epoch, self.is_light, access)) {
                return outcome;
            }
            self.note_revoked(&mut driver);
        }
        self.endpoint.ask(&mut driver, ask(), self.window).map(Access::Started)
    }

    /// The owner has moved the region, or ended the connection. A look at the sockets tells which.
    #[cold]
    fn note_revoked(&self, driver: &mut Driver) {
        self.is_revoked.set(true);
        driver.touch();
        driver.engine.fabric_mut().poll_events(Nanos(0));
        driver.engine.progress();
    }

    #[inline(always)]
    fn begin_put(&self, offset: usize, data: SendBuffer) -> Result<Access> {
        // SAFETY: `access` checks the bounds. A callback's failure is reported by whoever holds its data.
        let direct = |window: Window| Ok(unsafe { window.write(offset, data) }.into());
        self.access((Rights::WRITE, offset, data.len()), direct, || {
            Ask::Put(self.key, offset as u64, data)
        })
    }

    #[inline(always)]
    fn begin_get(&self, offset: usize, room: ReceiveBuffer) -> Result<Access> {
        let direct = |window: Window| {
            // SAFETY: `access` checks the bounds.
            unsafe { window.read(offset, room) };
            Ok(0)
        };
        self.access((Rights::READ, offset, room.len()), direct, || {
            Ask::Get(self.key, offset as u64, room)
        })
    }

    #[inline(always)]
    fn begin_atomic(
        &self,
        offset: usize,
        update: Update,
        ask: fn(Key, u64, Update) -> Ask,
    ) -> Result<Access> {
        if offset as u64 & (update.width() - 1) != 0 {
            return Err(Error::Denied(Denial::Alignment));
        }
        // SAFETY: `access` checks the bounds.
        let direct = |window: Window| unsafe { window.update(offset, update) };
        self.access((Rights::ATOMIC, offset, update.width() as usize), direct, || {
            ask(self.key, offset as u64, update)
        })
    }

    #[inline(always)]
    fn wait(&self, access: Access) -> Result<u64> {
        match access {
            Access::Done(value) => Ok(value),
            Access::Started(handle) => self.wait_for(handle),
        }
    }

    #[inline(never)]
    fn wait_for(&self, handle: Handle) -> Result<u64> {
        self.endpoint.home.finish(handle).map(|status| status.tag)
    }

    /// Writes `data`, and returns once that may be changed. [`Endpoint::flush`] says when it has arrived.
    #[inline]
    pub fn put<T: Plain>(&self, offset: usize, data: &[T]) -> Result<()> {
        // SAFETY: `data` is borrowed until the put has ended.
        self.wait(self.begin_put(offset, unsafe { memory::source(data) })?).map(drop)
    }

    /// Fills `room`.
    #[inline]
    pub fn get<T: Plain>(&self, offset: usize, room: &mut [T]) -> Result<()> {
        // SAFETY: `room` is borrowed until the get has ended.
        self.wait(self.begin_get(offset, unsafe { memory::sink(room) })?).map(drop)
    }

    /// Changes a word atomically, and does not wait to hear of it unless a card does it.
    #[inline]
    pub fn update<W: Word>(&self, offset: usize, atomic: Atomic<W>) -> Result<()> {
        self.wait(self.begin_atomic(offset, W::update(atomic), Ask::Update)?).map(drop)
    }

    /// Changes a word atomically, and returns its earlier value.
    #[inline]
    pub fn fetch<W: Word>(&self, offset: usize, atomic: Atomic<W>) -> Result<W> {
        self.wait(self.begin_atomic(offset, W::update(atomic), Ask::Fetch)?).map(W::narrow)
    }

    fn promise<T, K: 'static>(
        &self,
        kept: K,
        begun: Result<Access>,
        conclude: impl FnOnce(Result<u64>, K) -> T + 'static,
    ) -> Promise<T, M> {
        let started = match begun {
            Ok(Access::Done(value)) => {
                return Promise::ready(&self.endpoint.home, conclude(Ok(value), kept));
            }
            Ok(Access::Started(handle)) => Ok(handle),
            Err(error) => Err(error),
        };
        let conclude = |driver: &mut Driver, ended, kept| conclude(value(driver, ended), kept);
        self.endpoint.start().operation(kept, |_| started, conclude)
    }

    fn hand_back<B: 'static>(
        &self,
        bytes: usize,
    ) -> impl FnOnce(Result<u64>, Held<B>) -> (Result<Status>, B) + use<B, M> {
        let status = Status { source: self.endpoint.id(), tag: 0, bytes };
        move |outcome, held| held.release(outcome.map(|_| status))
    }

    /// Starts a [`Remote::put`]. If the promise is dropped the put still goes, and an error of it comes
    /// from the next [`Endpoint::flush`].
    pub fn start_put<B: SendData + Fits<M>>(&self, offset: usize, data: B) -> Transfer<B, M> {
        let (held, data) = Held::source(data);
        let conclude = self.hand_back(data.as_ref().map_or(0, SendBuffer::len));
        self.promise(held, data.and_then(|data| self.begin_put(offset, data)), conclude)
    }

    /// Starts a [`Remote::get`]. If the promise is dropped so is `room`, once the get has ended, and an
    /// error comes from the next [`Endpoint::flush`].
    pub fn start_get<B: RecvData + Fits<M>>(&self, offset: usize, room: B) -> Transfer<B, M> {
        let (held, room) = Held::sink(room);
        let conclude = self.hand_back(room.as_ref().map_or(0, ReceiveBuffer::len));
        self.promise(held, room.and_then(|room| self.begin_get(offset, room)), conclude)
    }

    /// Starts a [`Remote::fetch`]. If the promise is dropped the word is still changed, and an error
    /// comes from the next [`Endpoint::flush`].
    pub fn start_fetch<W: Word>(&self, offset: usize, atomic: Atomic<W>) -> Promise<Result<W>, M> {
        self.promise((), self.begin_atomic(offset, W::update(atomic), Ask::Fetch), |outcome, ()| {
            outcome.map(W::narrow)
        })
    }
}

impl<M> std::fmt::Debug for Remote<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Remote")
            .field("endpoint", &self.endpoint)
            .field("len", &self.grant.length)
            .finish_non_exhaustive()
    }
}
