//! Operations that nobody waits for. Their buffers are kept until they have ended, and an error of
//! theirs until a flush or a close of their endpoint reports it.

use super::Driver;
use crate::{Error, Result};
use sinew_core::engine::{Completion, End, Fault, GivenUp};
use sinew_core::memory::ReceiveBuffer;
use sinew_core::table::Handle;
use sinew_core::{Context, Peer};
use std::any::Any;

/// What an operation counts as besides its data.
const RECORD: u64 = 256;
/// However long they are, this many operations fit within a peer's limit.
const FEWEST: u64 = 8;

pub(super) struct Orphan {
    handle: Handle,
    /// What it counts as against the limit of a peer outside the job.
    charge: Option<(Peer, u64)>,
    _buffer: Box<dyn Any>,
}

impl Driver {
    /// Keeps `buffer` until the operation that uses it has ended.
    pub fn adopt(&mut self, handle: Handle, buffer: Box<dyn Any>) {
        let charge = self.charge_for(handle);
        self.keep(Orphan { handle, charge, _buffer: buffer });
    }

    /// As [`Driver::adopt`], for an operation that may have ended, and whose buffer is the user's.
    pub fn let_go(&mut self, handle: Handle, buffer: Box<dyn Any>) {
        if self.engine.is_pending(handle) {
            return self.adopt(handle, buffer);
        }
        self.settle(handle);
        self.call_user(|| drop(buffer));
    }

    /// Gives up a receive, which was started with `context` and `room`. A message that it has matched
    /// goes to a later one. Returns its completion if it had ended without any.
    pub fn give_up(
        &mut self,
        receive: Handle,
        (context, room): (Context, ReceiveBuffer),
        buffer: Box<dyn Any>,
    ) -> Option<Completion> {
        self.disarm();
        let unmatched = match self.engine.give_up(receive, context, room) {
            Ok(GivenUp::Kept(handle)) => {
                self.keep(Orphan { handle, charge: None, _buffer: buffer });
                return None;
            }
            Ok(GivenUp::Unmatched(completion)) => Some(completion),
            Ok(_) => None,
            Err(_) => {
                let sender = self.engine.counterpart(receive);
                self.keep_error(sender, Error::out_of_memory());
                self.let_go(receive, buffer);
                return None;
            }
        };
        self.call_user(|| drop(buffer));
        unmatched
    }

    fn keep(&mut self, orphan: Orphan) {
        self.orphans.push(orphan);
        if self.orphans.len() == self.orphans.capacity() {
            self.reap();
            self.orphans.reserve(self.orphans.len());
        }
    }

    /// Counts an operation against its peer's limit, and ends the connection if it passes that.
    fn charge_for(&mut self, handle: Handle) -> Option<(Peer, u64)> {
        let peer = self.engine.counterpart(handle).filter(|_| self.engine.is_pending(handle))?;
        let limit = self.engine.limit_of(peer)?;
        let bytes = self.engine.length(handle)?.saturating_add(RECORD).min(limit / FEWEST);
        if !self.engine.hold(peer, bytes) {
            // The peer may have kept up, while this side has only been sending.
            self.disarm();
            self.engine.fabric_mut().poll_events(sinew_core::Nanos(0));
            self.engine.progress();
            self.settle_ended();
            if !self.engine.hold(peer, bytes) {
                self.cut_overrun(peer);
                return None;
            }
        }
        Some((peer, bytes))
    }

    /// Takes the completion of an operation that has ended.
    fn settle(&mut self, handle: Handle) {
        let Some(completion) = self.engine.take(handle) else { return };
        match completion.end {
            End::Done | End::Cancelled => {}
            // Every later operation fails for the same reason.
            End::Lost(fault) if fault != Fault::Left => {}
            _ => {
                if let Err(error) = self.status(&completion) {
                    self.keep_error(Some(completion.peer), error);
                }
            }
        }
    }

    /// Keeps the error of an operation with `peer` that was dropped, unless an earlier one is kept.
    /// With no peer there is no later call to return it, so it is logged.
    pub fn keep_error(&mut self, peer: Option<Peer>, error: Error) {
        match peer
            .filter(|peer| self.context().state(*peer).is_some())
        {
            Some(peer) => _ = self.endpoint_state(peer).unreported.get_or_insert(error),
            None => self.context().log.warn(format_args!("a dropped operation failed: {error}")),
        }
    }

    /// The first error of the dropped operations with `peer` that have ended since this was last asked.
    #[inline]
    pub fn take_error(&mut self, peer: Peer) -> Result<()> {
        self.settle_ended();
        self.endpoint_state(peer).unreported.take().map_or(Ok(()), Err)
    }

    /// Logs that error, as no call is left to return it.
    pub(super) fn warn_of_unreported(&mut self, peer: Peer) {
        if let Some(error) = self.endpoint_state(peer).unreported.take() {
            self.keep_error(None, error);
        }
    }

    /// Takes the completions of all that have ended. It runs none of the user's code.
    pub(super) fn settle_ended(&mut self) {
        for place in 0..self.orphans.len() {
            let handle = self.orphans[place].handle;
            if !self.engine.is_pending(handle) {
                self.settle(handle);
                if let Some((peer, bytes)) = self.orphans[place].charge.take() {
                    self.engine.release(peer, bytes);
                }
            }
        }
    }

    /// The same, and drops their buffers.
    pub(super) fn reap(&mut self) {
        self.settle_ended();
        let ended = self.orphans.extract_if(.., |orphan| !self.engine.is_pending(orphan.handle));
        let ended = Vec::from_iter(ended);
        self.call_user(|| drop(ended));
    }

    /// The oldest is the likeliest to have ended.
    pub(super) fn reap_some(&mut self) {
        if self.orphans.first().is_some_and(|orphan| !self.engine.is_pending(orphan.handle)) {
            self.reap();
        }
    }
}
