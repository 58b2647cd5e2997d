//! One peer of a worker: tagged messages, and closing.

use super::promise::hand_back;
use super::{Promise, Transfer};
use crate::api::team::{Tag, Team};
use crate::memory::{self, Held, Plain, RecvData, SendData};
use crate::runtime::{Counters, Driver, DriverRef, Fits, Local, Status, Subject, full};
use crate::{Error, Result};
use sinew_core::engine::{Mode, Probed};
use sinew_core::memory::SendBuffer;
use sinew_core::table::Handle;
use sinew_core::{Context, Peer};
use zerocopy::IntoBytes;

/// A connection to one other worker. Clones are the same endpoint.
///
/// It carries tagged messages, active messages, one [`Stream`](crate::Stream) each way, and
/// one-sided access. Each kind keeps its own order. Dropping the last clone, and all that was made
/// from it, closes it gracefully in the background.
#[derive(derive_more::Debug)]
#[debug("Endpoint({})", self.id())]
pub struct Endpoint<M = Local> {
    pub(super) driver: DriverRef<M>,
    pub(super) peer: Peer,
}

impl Team {
    /// The endpoint that leads to a rank, for active messages, streams and one-sided access. It is
    /// the same from every team, and its tagged messages are apart from any team's.
    pub fn endpoint(&self, rank: usize) -> Result<Endpoint> {
        Ok(Endpoint::to(&DriverRef::local(self.hold().clone()), self.peer(rank)?))
    }
}

impl<M> Endpoint<M> {
    pub(super) fn to(driver: &DriverRef<M>, peer: Peer) -> Self {
        driver.enter().retain(peer);
        Endpoint { driver: driver.clone(), peer }
    }

    /// Tells it from the worker's other endpoints, for as long as it exists. For a rank it is the world rank.
    pub fn id(&self) -> usize {
        self.peer.index()
    }

    /// The lane that it uses, such as `shm`.
    pub fn lane(&self) -> &'static str {
        self.driver.enter().engine.fabric().name(self.peer)
    }

    /// Why it has ended, if the worker has learnt that it has. It makes no progress itself.
    #[inline(always)]
    pub fn check(&self) -> Result<()> {
        self.driver.enter().check_open(self.peer)
    }

    /// What has passed through it.
    pub fn counters(&self) -> Counters {
        self.driver.enter().counters(self.peer)
    }

    fn post(&self, tag: u64, data: SendBuffer, mode: Mode) -> Result<Handle> {
        let mut driver = self.driver.enter();
        driver.disarm();
        driver.check_open(self.peer)?;
        driver.engine.send(self.peer, Context::ENDPOINT, tag, data, mode).map_err(full)
    }

    #[inline]
    fn try_send(&self, tag: u64, bytes: &[u8]) -> bool {
        let mut driver = self.driver.enter();
        driver.disarm();
        driver.check_open(self.peer).is_ok()
            && driver.engine.try_send(self.peer, Context::ENDPOINT, tag, bytes)
    }

    /// Sends `data`, and returns once it may be changed. A long message waits for its receive.
    #[inline]
    pub fn send<T: Plain>(&self, tag: u64, data: &[T]) -> Result<()> {
        if self.try_send(tag, data.as_bytes()) {
            return Ok(());
        }
        let is_own = self.peer == self.driver.enter().engine.me();
        let mode = if is_own { Mode::Buffered } else { Mode::Standard };
        // SAFETY: `data` is borrowed until the send has ended.
        self.driver.finish(self.post(tag, unsafe { memory::source(data) }, mode)?).map(drop)
    }

    /// Receives this endpoint's oldest message that matches into the start of `room`. What came
    /// before the connection ended can still be received.
    #[inline]
    pub fn recv<T: Plain>(&self, tag: impl Into<Tag>, room: &mut [T]) -> Result<Status> {
        let pattern = tag.into().pattern(Context::ENDPOINT, Some(self.peer));
        // SAFETY: `room` is borrowed until the receive has ended.
        let (room, mut driver) = (unsafe { memory::sink(room) }, self.driver.enter());
        let handle = driver.post_receive(pattern, room)?;
        if let Some(ended) = driver.engine.take(handle) {
            return driver.status(&ended);
        }
        drop(driver);
        self.driver.finish(handle)
    }
}

impl<M: 'static> Endpoint<M> {
    /// Starts an [`Endpoint::send`]. If the promise is dropped the message still goes, and an error of
    /// it comes from the next [`Endpoint::flush`] or [`Endpoint::close`].
    pub fn start_send<B: SendData + Fits<M>>(&self, tag: u64, data: B) -> Transfer<B, M> {
        let (held, data) = Held::new(data);
        if let Ok(Some(bytes)) = data.as_ref().map(SendBuffer::as_slice)
            && self.try_send(tag, bytes)
        {
            let status = Status { source: self.id(), tag, bytes: bytes.len() };
            return self.driver.ready(held.release(Ok(status)));
        }
        let started = data.and_then(|data| self.post(tag, data, Mode::Standard));
        self.operation(started, true, hand_back(held))
    }

    /// Starts an [`Endpoint::recv`]. If the promise is dropped, a message that it has matched goes to
    /// the next receive, ahead of those that were sent after it.
    pub fn start_recv<B: RecvData + Fits<M>>(
        &self,
        tag: impl Into<Tag>,
        room: B,
    ) -> Transfer<B, M> {
        self.driver.receive(tag.into().pattern(Context::ENDPOINT, Some(self.peer)), room)
    }

    /// Describes the oldest message that matches, once there is one, without receiving it. Dropping the
    /// promise changes nothing.
    pub fn probe(&self, tag: impl Into<Tag>) -> Promise<Result<Status>, M> {
        let pattern = tag.into().pattern(Context::ENDPOINT, Some(self.peer));
        self.when(Subject::Probe(pattern), move |driver, peer| {
            let Some(Probed { tag, length, .. }) = driver.engine.probe(&pattern) else {
                return driver.check_open(peer).err().map(Err);
            };
            Some(Ok(Status { source: peer.index(), tag, bytes: length as usize }))
        })
    }

    /// Ends when the connection does, with the error that says how. Dropping the promise changes nothing.
    pub fn ended(&self) -> Promise<Error, M> {
        self.driver.enter().watch(self.peer);
        self.when(Subject::Nothing, |driver, peer| driver.check_open(peer).err())
    }

    /// The promise of what `condition` will give. It keeps the endpoint.
    fn when<T>(
        &self,
        subject: Subject,
        condition: impl Fn(&mut Driver, Peer) -> Option<T> + 'static,
    ) -> Promise<T, M> {
        let kept = self.clone();
        self.driver.when(subject, move |driver| condition(driver, Peer(kept.id() as u32)))
    }

    /// Closes it gracefully, for every clone. Unmatched receives are cancelled, and what has been
    /// sent is delivered first; `SINEW_TIMEOUT` bounds that. The other side sees [`Fault::Left`](crate::Fault::Left).
    /// An endpoint to a rank lasts as long as its job, so this does nothing to one.
    ///
    /// It fails if a dropped operation has, and no [`Endpoint::flush`] has said so. If the promise is
    /// dropped the close goes on.
    pub fn close(self) -> Promise<Result<()>, M> {
        self.driver.enter().close([self.peer]);
        self.when(Subject::Nothing, Driver::closed)
    }

    /// Closes it by force, for every clone. Whatever is in flight fails, on both sides. Once this
    /// returns, the peer can no longer read or write this worker's regions.
    pub fn abort(self) {
        self.driver.enter().abort(self.peer);
    }
}

impl<M> Clone for Endpoint<M> {
    fn clone(&self) -> Self {
        Endpoint::to(&self.driver, self.peer)
    }
}

impl<M> Drop for Endpoint<M> {
    fn drop(&mut self) {
        if let Some(mut driver) = self.driver.try_enter() {
            driver.release(self.peer);
        }
    }
}
