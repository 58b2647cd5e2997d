//! Blocking sends and receives.

use super::{Source, Status, Tag, Team};
use crate::Result;
use crate::memory::{self, Plain};
use crate::runtime::{Driver, full};
use sinew_core::engine::{Fabric, Mode};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use sinew_core::table::Handle;
use sinew_core::tag::Pattern;
use std::io::{IoSlice, IoSliceMut};
use zerocopy::IntoBytes;

impl Team {
    /// Sends `data` to rank `to`, and returns once `data` may be changed. A large message, or one
    /// to a rank that has fallen far behind, waits for its receive. A send to oneself never does.
    ///
    /// ```
    /// let world = sinew::Job::join()?.world();
    /// world.send(0, 7, &[1.5f64, 2.5])?;
    ///
    /// let mut room = [0.0f64; 8];
    /// let status = world.recv(sinew::Source::Any, sinew::Tag::ANY, &mut room)?;
    /// assert_eq!((status.source, status.tag, status.count::<f64>()), (0, 7, 2));
    /// # Ok::<(), sinew::Error>(())
    /// ```
    #[inline(always)]
    pub fn send<T: Plain>(&self, to: usize, tag: u64, data: &[T]) -> Result<()> {
        if self.try_send(to, tag, data.as_bytes()) {
            return Ok(());
        }
        self.send_longer(to, tag, data.as_bytes())
    }

    #[inline(never)]
    fn send_longer(&self, to: usize, tag: u64, data: &[u8]) -> Result<()> {
        // SAFETY: `data` is borrowed until the send has ended.
        self.send_now(to, tag, unsafe { memory::source(data) }, self.blocking_mode(to))
    }

    /// Everything here stays in registers: see `padded` in the ring's writer for why that matters.
    pub(super) fn try_send(&self, to: usize, tag: u64, data: &[u8]) -> bool {
        self.peer_of(to)
            .is_some_and(|peer| self.driver().engine.try_send(peer, self.0.context, tag, data))
    }

    /// As [`Team::send`], but returns only once a receive has matched the message.
    pub fn send_sync<T: Plain>(&self, to: usize, tag: u64, data: &[T]) -> Result<()> {
        // SAFETY: `data` is borrowed until the send has ended.
        self.send_now(to, tag, unsafe { memory::source(data) }, Mode::Synchronous)
    }

    /// Sends `parts`, end to end, as one message.
    pub fn send_vectored(&self, to: usize, tag: u64, parts: &[IoSlice<'_>]) -> Result<()> {
        // SAFETY: `parts` is borrowed until the send has ended.
        self.send_now(to, tag, unsafe { memory::gather(parts)? }, self.blocking_mode(to))
    }

    /// Receives the oldest message that matches into the start of `room`.
    ///
    /// A message that is too long gives [`Error::Truncated`](crate::Error::Truncated). A receive from
    /// [`Source::Any`] fails once for each death in the team, and when every other rank has left.
    #[inline]
    pub fn recv<T: Plain>(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
        room: &mut [T],
    ) -> Result<Status> {
        self.receive_bytes(self.pattern(from, tag)?, room.as_mut_bytes())
    }

    fn receive_bytes(&self, pattern: Pattern, room: &mut [u8]) -> Result<Status> {
        // SAFETY: `room` is borrowed until the receive has ended.
        self.receive_now(pattern, unsafe { memory::sink(room) })
    }

    /// Receives one message into `parts`, filling each in turn.
    pub fn recv_vectored(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
        parts: &mut [IoSliceMut<'_>],
    ) -> Result<Status> {
        // SAFETY: `parts` is borrowed until the receive has ended.
        self.receive_now(self.pattern(from, tag)?, unsafe { memory::scatter(parts)? })
    }

    /// The lane and the protocol that `data` would take to rank `to`, such as `shm eager-short`. Within a node
    /// the protocol of a long message follows what has been [measured](crate::Topic::Measured).
    pub fn route<T: Plain>(&self, to: usize, data: &[T]) -> Result<String> {
        let (peer, mut driver) = (self.peer(to)?, self.driver());
        let lanes = driver.engine.fabric_mut();
        // SAFETY: the cursor is dropped before the borrow ends.
        let data = unsafe { memory::source(data) };
        let usual = lanes.table(peer, &data).protocol(data.len());
        let protocol = lanes.shm.measured(peer, &data).unwrap_or(usual);
        Ok(format!("{} {}", lanes.name(peer), protocol.name()))
    }

    #[inline]
    fn blocking_mode(&self, to: usize) -> Mode {
        if to == self.rank() { Mode::Buffered } else { Mode::Standard }
    }

    /// Starts a send that its caller will come back to, so the lane may delay it for batching.
    pub(super) fn post_lazily(
        &self,
        to: usize,
        tag: u64,
        data: SendBuffer,
        mode: Mode,
    ) -> Result<Handle> {
        let mut driver = self.driver();
        driver.disarm();
        driver.engine.fabric_mut().may_hold = true;
        let started = self.post_send(&mut driver, to, tag, data, mode);
        driver.engine.fabric_mut().may_hold = false;
        started
    }

    #[inline(always)]
    fn post_send(
        &self,
        driver: &mut Driver,
        to: usize,
        tag: u64,
        data: SendBuffer,
        mode: Mode,
    ) -> Result<Handle> {
        if let Some((lost, fault)) = driver.revocations.of(self.0.context) {
            return Err(driver.lost(lost, fault));
        }
        driver.engine.send(self.peer(to)?, self.0.context, tag, data, mode).map_err(full)
    }

    #[inline(always)]
    fn send_now(&self, to: usize, tag: u64, data: SendBuffer, mode: Mode) -> Result<()> {
        let mut driver = self.driver();
        let handle = self.post_send(&mut driver, to, tag, data, mode)?;
        self.finish_apart(&mut driver, handle).map(drop)
    }

    #[inline(always)]
    fn receive_now(&self, pattern: Pattern, room: ReceiveBuffer) -> Result<Status> {
        let mut driver = self.driver();
        if let Some(ended) = driver.receive_soon(&pattern, room, true) {
            return Ok(self.status(ended.peer, ended.tag, ended.length));
        }
        let handle = driver.post_receive(pattern, room)?;
        self.finish(&mut driver, handle)
    }

    /// [`Team::finish`], for callers that should not each carry a copy of the polling loop.
    #[inline(never)]
    pub(super) fn finish_apart(&self, driver: &mut Driver, handle: Handle) -> Result<Status> {
        self.finish(driver, handle)
    }
}
