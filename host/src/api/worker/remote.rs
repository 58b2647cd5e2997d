//! One-sided access to a peer's region.

use super::region::narrow;
use super::{Endpoint, Promise, Transfer, Word};
use crate::memory::{self, Held, Plain, RecvData, SendData};
use crate::runtime::access::RemoteRegion;
use crate::runtime::{Driver, Fits, Local, Shared, Status, full};
use crate::transport::shm::barrier;
use crate::{Error, Result};
use sinew_core::access::{self, Access, Atomic, Key};
use sinew_core::engine::{Ask, Flush};
use sinew_core::table::Handle;

/// A peer's [`Region`](crate::Region). Offsets are in bytes.
///
/// An access that is outside it, or that it gives no right to, fails at once. So does any once its
/// owner has dropped it, except that a put or an update which goes as a packet is refused at the
/// target, and then the next [`Endpoint::flush`] fails. A refused access changes nothing.
///
/// Accesses through one `Remote` take effect in order, except that a get which has not ended may see
/// a later write. [`Endpoint::fence`] orders everything.
#[derive(derive_more::Debug)]
#[debug("Remote {{ endpoint: {:?}, len: {}, .. }}", self.endpoint, region.grant.length)]
pub struct Remote<M = Local> {
    endpoint: Endpoint<M>,
    region: RemoteRegion,
    /// Whether the owner has promised a process-wide barrier, and that reaches this process.
    is_light: bool,
}

// SAFETY: the mapped region is touched only while the driver's lock is held.
unsafe impl Send for Remote<Shared> {}
// SAFETY: as above.
unsafe impl Sync for Remote<Shared> {}

/// An access has been done directly, with this value, or has been started.
enum Begun {
    Done(u64),
    Started(Handle),
}

impl<M: 'static> Endpoint<M> {
    /// Gets the use of the peer's region that has this key. The peer must make progress to answer, unless it
    /// is a rank on this node whose memory this process may open, and the region is [direct](Remote::is_direct).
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
        let mut driver = self.driver.enter();
        // Any other peer may have cut us off before it has seen our ring, whose gate it could then not close.
        let may_map = driver.context.is_rank(self.peer) && driver.check_open(self.peer).is_ok();
        if may_map && let Some(region) = driver.map_region(self.peer, key, 0) {
            drop(driver);
            return self.driver.ready(Ok(Remote::new(self.clone(), region)));
        }
        let (started, ours) =
            (self.ask(&mut driver, Ask::Describe(key), None), self.driver.downgrade());
        drop(driver);
        self.operation(started, true, move |driver, ended| {
            let answer = ended?;
            driver.status(&answer)?;
            let endpoint = Endpoint { driver: ours().ok_or(Error::Cancelled)?, peer: answer.peer };
            driver.retain(answer.peer);
            Ok(Remote::new(endpoint, driver.described_region(key, 0, &answer)))
        })
    }

    fn ask(&self, driver: &mut Driver, ask: Ask, window: Option<access::Window>) -> Result<Handle> {
        driver.disarm();
        driver.check_open(self.peer)?;
        driver.engine.ask_through(self.peer, ask, window).map_err(full)
    }

    /// Ends when every access that has been started through this endpoint has taken effect at the
    /// peer. It fails if any put or update since the last flush was refused, or any operation whose
    /// promise was dropped has failed by then, and no later one does for that. If its own promise is
    /// dropped, the next flush has the error.
    pub fn flush(&self) -> Promise<Result<()>, M> {
        sinew_core::direct::flush();
        let (mut driver, peer) = (self.driver.enter(), self.peer);
        let started = if driver.engine.is_flushed(peer, Flush::Accesses) {
            driver.watch(peer);
            if driver.engine.fabric().are_events_due() {
                driver.poll();
            }
            match driver.take_error(peer).and_then(|()| driver.check_open(peer)) {
                Ok(()) => return self.driver.ready(Ok(())),
                Err(error) => Err(error),
            }
        } else {
            driver.disarm();
            let open = driver.check_open(peer);
            open.and_then(|()| driver.engine.flush(peer, Flush::Accesses).map_err(full))
        };
        drop(driver);
        self.operation(started, true, move |driver, ended| {
            let own = driver.outcome(ended).map(drop);
            driver.take_error(peer).and(own)
        })
    }

    /// Makes every earlier access through this endpoint take effect before any later one. After
    /// direct accesses alone it is a barrier of the processor's; otherwise it waits for a flush.
    pub fn fence(&self) -> Result<()> {
        self.flush().wait()
    }
}

impl<M: 'static> Remote<M> {
    fn new(endpoint: Endpoint<M>, region: RemoteRegion) -> Self {
        let is_promised = region.mapped.as_ref().is_some_and(|mapped| mapped.is_light);
        Remote { endpoint, region, is_light: is_promised && barrier::is_available() }
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.region.grant.length as usize
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether accesses are this processor's own loads and stores, which need nothing of the peer.
    pub fn is_direct(&self) -> bool {
        let RemoteRegion { mapped, key, .. } = &self.region;
        mapped.as_ref().is_some_and(|mapped| mapped.header().check(key.secret()) != Ok(false))
    }

    /// Whether the two sides' RDMA cards carry out its puts and gets, which then need nothing of the peer.
    pub fn is_offloaded(&self) -> bool {
        self.region.window.is_some()
    }

    /// Checks an access, and does it directly or starts it.
    #[inline(always)]
    fn begin(&self, offset: usize, access: Access) -> Result<Begun> {
        let (region, peer, offset) = (&self.region, self.endpoint.peer, offset as u64);
        access.check(region.grant, 0, offset).map_err(Error::Denied)?;
        let mut driver = self.endpoint.driver.enter();
        if region.mapped.is_some() {
            driver.check_open(peer)?;
            // SAFETY: it has been checked.
            let directly = || unsafe { region.try_directly(offset, access) };
            let gate = driver.engine.fabric().shm.gate_to(peer);
            match gate.and_then(|gate| gate.pass(region.key, self.is_light, directly)) {
                Some(Some(outcome)) => return outcome.map(Begun::Done).map_err(Error::Denied),
                Some(None) => {}
                // The owner has closed its gate, so the sockets have news of the connection's end.
                None => driver.poll_engine(),
            }
        }
        let ask = region.ask(offset, access);
        self.endpoint.ask(&mut driver, ask, region.window).map(Begun::Started)
    }

    /// Does an access, and returns a word's earlier value.
    #[inline(always)]
    fn run(&self, offset: usize, access: Access) -> Result<u64> {
        match self.begin(offset, access)? {
            Begun::Done(value) => Ok(value),
            Begun::Started(handle) => self.wait_for(handle),
        }
    }

    #[inline(never)]
    fn wait_for(&self, handle: Handle) -> Result<u64> {
        self.endpoint.driver.finish(handle).map(|status| status.tag)
    }

    /// Writes `data`, and returns once that may be changed. [`Endpoint::flush`] says when it has arrived.
    #[inline]
    pub fn put<T: Plain>(&self, offset: usize, data: &[T]) -> Result<()> {
        // SAFETY: `data` is borrowed until the put has ended.
        self.run(offset, Access::Put(unsafe { memory::source(data) })).map(drop)
    }

    /// Fills `room`.
    #[inline]
    pub fn get<T: Plain>(&self, offset: usize, room: &mut [T]) -> Result<()> {
        // SAFETY: `room` is borrowed until the get has ended.
        self.run(offset, Access::Get(unsafe { memory::sink(room) })).map(drop)
    }

    /// Changes a word atomically, and does not wait to hear of it unless a card does it.
    #[inline]
    pub fn update<W: Word>(&self, offset: usize, atomic: Atomic<W>) -> Result<()> {
        self.run(offset, Access::Update(atomic.into())).map(drop)
    }

    /// Changes a word atomically, and returns its earlier value.
    #[inline]
    pub fn fetch<W: Word>(&self, offset: usize, atomic: Atomic<W>) -> Result<W> {
        self.run(offset, Access::Fetch(atomic.into())).map(narrow)
    }

    /// `finish` makes the value from a word's earlier one.
    fn promise<T>(
        &self,
        begun: Result<Begun>,
        finish: impl FnOnce(Result<u64>) -> T + 'static,
    ) -> Promise<T, M> {
        let started = match begun {
            Ok(Begun::Done(value)) => return self.endpoint.driver.ready(finish(Ok(value))),
            Ok(Begun::Started(handle)) => Ok(handle),
            Err(error) => Err(error),
        };
        self.endpoint.operation(started, true, |driver, ended| {
            finish(driver.outcome(ended).map(|status| status.tag))
        })
    }

    fn transfer<B: 'static>(&self, at: usize, held: Held<B>, it: Result<Access>) -> Transfer<B, M> {
        let bytes = it.as_ref().map_or(0, |access| access.needs().1 as usize);
        let status = Status { source: self.endpoint.id(), tag: 0, bytes };
        let begun = it.and_then(|access| self.begin(at, access));
        self.promise(begun, move |outcome| held.release(outcome.map(|_| status)))
    }

    /// Starts a [`Remote::put`]. If the promise is dropped the put still goes, and an error of it comes
    /// from the next [`Endpoint::flush`].
    pub fn start_put<B: SendData + Fits<M>>(&self, offset: usize, data: B) -> Transfer<B, M> {
        let (held, data) = Held::new(data);
        self.transfer(offset, held, data.map(Access::Put))
    }

    /// Starts a [`Remote::get`]. If the promise is dropped so is `room`, once the get has ended, and an
    /// error comes from the next [`Endpoint::flush`].
    pub fn start_get<B: RecvData + Fits<M>>(&self, offset: usize, room: B) -> Transfer<B, M> {
        let (held, room) = Held::new(room);
        self.transfer(offset, held, room.map(Access::Get))
    }

    /// Starts a [`Remote::fetch`]. If the promise is dropped the word is still changed, and an error
    /// comes from the next [`Endpoint::flush`].
    pub fn start_fetch<W: Word>(&self, offset: usize, atomic: Atomic<W>) -> Promise<Result<W>, M> {
        let begun = self.begin(offset, Access::Fetch(atomic.into()));
        self.promise(begun, |outcome| outcome.map(narrow))
    }
}
