//! Operations that nobody waits for. Their buffers are kept until they have ended, and an error of
//! theirs until a flush or a close of their endpoint reports it.

use super::{Driver, Subject, full};
use crate::{Error, Result};
use sinew_core::engine::{Completion, End, Fault, GivenUp};
use sinew_core::memory::ReceiveBuffer;
use sinew_core::table::Handle;
use sinew_core::{Context, Peer};
use std::any::Any;
use std::mem::replace;

/// What an operation counts as besides its data.
const RECORD: u64 = 256;
/// However long they are, this many operations fit within a peer's limit.
const FEWEST: u64 = 8;

/// An operation that owns its buffer, and so may be [abandoned](Driver::abandon).
pub(crate) struct Request {
    pub started: Result<Handle>,
    /// What a tagged receive was started with.
    pub receive: Option<(Context, ReceiveBuffer)>,
    /// Whose flush reports it, if it could not be started.
    pub peer: Option<Peer>,
}

impl Request {
    pub fn subject(&self) -> Subject {
        self.started.as_ref().map_or(Subject::Nothing, |&handle| Subject::Operation(handle))
    }
}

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

    /// Lets an operation run on, or gives up a receive, so that a message that it has matched goes
    /// to a later one. Returns the completion of a receive that had ended without any.
    pub fn abandon(&mut self, request: &mut Request, buffer: Box<dyn Any>) -> Option<Completion> {
        let mut unmatched = None;
        match (replace(&mut request.started, Err(Error::Cancelled)), request.receive) {
            (Err(error), _) => self.keep_error(request.peer, error),
            (Ok(handle), None) if self.engine.is_pending(handle) => {
                self.adopt(handle, buffer);
                return None;
            }
            (Ok(handle), None) => self.settle(handle),
            (Ok(handle), Some((context, room))) => {
                self.disarm();
                match self.engine.give_up(handle, context, room) {
                    Ok(GivenUp::Kept(handle)) => {
                        self.keep(Orphan { handle, charge: None, _buffer: buffer });
                        return None;
                    }
                    Ok(GivenUp::Unmatched(completion)) => unmatched = Some(completion),
                    Ok(_) => {}
                    Err(error) => {
                        self.keep_error(self.engine.counterpart(handle), full(error));
                        (request.started, request.receive) = (Ok(handle), None);
                        return self.abandon(request, buffer);
                    }
                }
            }
        }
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
        if self.engine.hold(peer, bytes) {
            return Some((peer, bytes));
        }
        // The peer may have kept up, while this side has only been sending.
        self.poll_engine();
        self.settle_ended();
        self.charge(peer, bytes).then_some((peer, bytes))
    }

    /// Takes the completion of an operation that has ended.
    fn settle(&mut self, handle: Handle) {
        // After a loss every later operation fails for the same reason.
        let is_news = |end| match end {
            End::Lost(fault) => fault == Fault::Left,
            _ => end != End::Cancelled,
        };
        if let Some(ended) = self.engine.take(handle).filter(|ended| is_news(ended.end))
            && let Err(error) = self.status(&ended)
        {
            self.keep_error(Some(ended.peer), error);
        }
    }

    /// Keeps the error of an operation with `peer` that was dropped, unless an earlier one is kept.
    /// With no peer there is no later call to return it, so it is logged.
    fn keep_error(&mut self, peer: Option<Peer>, error: Error) {
        match peer.filter(|&peer| self.context.state(peer).is_some()) {
            Some(peer) => _ = self.peers.of(peer).unreported.get_or_insert(error),
            None => self.context.log.warn(format_args!("a dropped operation failed: {error}")),
        }
    }

    /// The first error of the dropped operations with `peer` that have ended since this was last asked.
    #[inline]
    pub fn take_error(&mut self, peer: Peer) -> Result<()> {
        self.settle_ended();
        self.peers.of(peer).unreported.take().map_or(Ok(()), Err)
    }

    /// Logs that error, as no call is left to return it.
    pub(super) fn warn_of_unreported(&mut self, peer: Peer) {
        if let Some(error) = self.peers.of(peer).unreported.take() {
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

    pub(super) fn reap_if_oldest_ended(&mut self) {
        if self.orphans.first().is_some_and(|orphan| !self.engine.is_pending(orphan.handle)) {
            self.reap();
        }
    }
}
