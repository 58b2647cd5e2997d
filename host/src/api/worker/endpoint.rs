//! One peer of a worker: tagged messages, and closing.

use super::promise::{Awaiting, Start, full};
use super::{Promise, Transfer};
use crate::runtime::{Driver, DriverRef, Subject};
use crate::{Counters, Fits, Local, Plain, RecvData, Result, SendData, Status, Tag, memory};
use sinew_core::engine::Mode;
use sinew_core::memory::SendBuffer;
use sinew_core::table::Handle;
use sinew_core::{Context, Peer};
use zerocopy::IntoBytes;

/// A connection to one other worker. Clones are the same endpoint.
///
/// It carries tagged messages, active messages, one [`Stream`](crate::Stream) each way, and
/// one-sided access. Each kind keeps its own order. Dropping the last clone, and all that was made
/// from it, closes it gracefully in the background.
pub struct Endpoint<M = Local> {
    pub(super) home: DriverRef<M>,
    pub(super) peer: Peer,
}

impl<M> Endpoint<M> {
    /// Takes over a handle that the driver has counted.
    pub(crate) fn adopt(home: &DriverRef<M>, peer: Peer) -> Self {
        Endpoint { home: home.clone(), peer }
    }

    pub(crate) fn to(home: &DriverRef<M>, peer: Peer) -> Self {
        home.enter().retain(peer);
        Endpoint::adopt(home, peer)
    }

    pub(super) fn start(&self) -> Start<'_, M> {
        Start { home: &self.home, endpoint: Some(self) }
    }

    /// Tells it from the worker's other endpoints, for as long as it exists. For a rank it is the world rank.
    pub fn id(&self) -> usize {
        self.peer.index()
    }

    /// The lane that it uses, such as `shm`.
    pub fn lane(&self) -> &'static str {
        self.home.enter().engine.fabric().name(self.peer)
    }

    /// Why it has ended, if the worker has learnt that it has. It makes no progress itself.
    #[inline(always)]
    pub fn check(&self) -> Result<()> {
        self.home.enter().check_open(self.peer)
    }

    /// What has passed through it.
    pub fn counters(&self) -> Counters {
        self.home.enter().counters(self.peer)
    }

    fn post(&self, driver: &mut Driver, tag: u64, data: SendBuffer, mode: Mode) -> Result<Handle> {
        driver.check_open(self.peer)?;
        driver.engine.send(self.peer, Context::ENDPOINT, tag, data, mode).map_err(full)
    }

    /// Sends `data`, and returns once it may be changed. A long message waits for its receive.
    #[inline]
    pub fn send<T: Plain>(&self, tag: u64, data: &[T]) -> Result<()> {
        let mut driver = self.home.enter();
        driver.disarm();
        driver.check_open(self.peer)?;
        if driver.engine.try_send(self.peer, Context::ENDPOINT, tag, data.as_bytes()) {
            return Ok(());
        }
        let mode = if self.peer == driver.engine.me() { Mode::Buffered } else { Mode::Standard };
        // SAFETY: `data` is borrowed until the send has ended.
        let handle = self.post(&mut driver, tag, unsafe { memory::source(data) }, mode)?;
        drop(driver);
        self.home.finish(handle).map(drop)
    }

    /// Receives this endpoint's oldest message that matches into the start of `room`. What came
    /// before the connection ended can still be received.
    #[inline]
    pub fn recv<T: Plain>(&self, tag: impl Into<Tag>, room: &mut [T]) -> Result<Status> {
        let pattern = tag.into().pattern(Context::ENDPOINT, Some(self.peer));
        // SAFETY: `room` is borrowed until the receive has ended.
        let handle = self.home.enter().post_receive(pattern, unsafe { memory::sink(room) })?;
        self.home.finish(handle)
    }
}

impl<M: 'static> Endpoint<M> {
    /// Starts an [`Endpoint::send`]. If the promise is dropped the message still goes, and an error of
    /// it comes from the next [`Endpoint::flush`] or [`Endpoint::close`].
    pub fn start_send<B: SendData + Fits<M>>(&self, tag: u64, data: B) -> Transfer<B, M> {
        self.start().sending(data, |driver, data| self.post(driver, tag, data, Mode::Standard))
    }

    /// Starts an [`Endpoint::recv`]. If the promise is dropped, a message that it has matched goes to
    /// the next receive, ahead of those that were sent after it.
    pub fn start_recv<B: RecvData + Fits<M>>(
        &self,
        tag: impl Into<Tag>,
        room: B,
    ) -> Transfer<B, M> {
        let pattern = tag.into().pattern(Context::ENDPOINT, Some(self.peer));
        self.start().receiving(pattern, room)
    }

    /// Describes the oldest message that matches, once there is one, without receiving it. Dropping the
    /// promise changes nothing.
    pub fn probe(&self, tag: impl Into<Tag>) -> Promise<Result<Status>, M> {
        let (pattern, this) =
            (tag.into().pattern(Context::ENDPOINT, Some(self.peer)), self.clone());
        Promise::new(
            &self.home,
            Awaiting(Subject::Probe(pattern), move |driver: &mut Driver| {
                match driver.engine.probe(&pattern) {
                    Some(found) => Some(Ok(Status {
                        source: this.id(),
                        tag: found.tag,
                        bytes: found.length as usize,
                    })),
                    None => driver.check_open(this.peer).err().map(Err),
                }
            }),
        )
    }

    /// Ends when the connection does, with the error that says how. Dropping the promise changes nothing.
    pub fn ended(&self) -> Promise<crate::Error, M> {
        self.home.enter().watch(self.peer);
        let this = self.clone();
        Promise::new(
            &self.home,
            Awaiting(Subject::Nothing, move |driver: &mut Driver| {
                driver.check_open(this.peer()).err()
            }),
        )
    }

    /// A closure that calls this owns the whole endpoint, and not just the field.
    pub(super) fn peer(&self) -> Peer {
        self.peer
    }

    /// Closes it gracefully, for every clone. Unmatched receives are cancelled, and what has been
    /// sent is delivered first; `SINEW_TIMEOUT` bounds that. The other side sees [`Fault::Left`](crate::Fault::Left).
    /// An endpoint to a rank lasts as long as its job, so this does nothing to one.
    ///
    /// It fails if a dropped operation has, and no [`Endpoint::flush`] has said so. If the promise is
    /// dropped the close goes on.
    pub fn close(self) -> Promise<Result<()>, M> {
        let home = self.home.clone();
        home.enter().close(self.peer);
        Promise::new(
            &home,
            Awaiting(Subject::Nothing, move |driver: &mut Driver| driver.closed(self.peer())),
        )
    }

    /// Closes it by force, for every clone. Whatever is in flight fails, on both sides. Once this
    /// returns, the peer can no longer read or write this worker's regions.
    pub fn abort(self) {
        self.home.enter().abort(self.peer);
    }
}

impl<M> Clone for Endpoint<M> {
    fn clone(&self) -> Self {
        Endpoint::to(&self.home, self.peer)
    }
}

impl<M> Drop for Endpoint<M> {
    fn drop(&mut self) {
        self.home.try_enter().into_iter().for_each(|mut driver| driver.release(self.peer));
    }
}

impl<M> std::fmt::Debug for Endpoint<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Endpoint").field(&self.id()).finish()
    }
}
