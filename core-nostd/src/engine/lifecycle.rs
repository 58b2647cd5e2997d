//! The ways an operation ends early: it is cancelled, its peer is lost, or the engine closes.

use super::origin::Verb;
use super::request::{End, Marks, Request, Stage};
use super::state::{PeerState, State};
use super::{Active, Engine, Fabric, Fault};
use crate::Peer;
use crate::memory::ReceiveBuffer;
use crate::table::{Handle, NONE, Storage};
use crate::tag::Pattern;
use crate::wire::Flags;

impl<F: Fabric, S: Storage> Engine<F, S> {
    /// Asks for an operation to end as [`End::Cancelled`]. One that has been matched, or whose
    /// data has started to leave, takes its course. An announced send ends when its peer answers.
    pub fn cancel(&mut self, handle: Handle) {
        let Some(request) = self.state.requests.get(handle) else { return };
        match request.stage {
            Stage::Posted | Stage::Queued | Stage::Held | Stage::Flushing | Stage::Draining => {
                self.state.end_unmatched(handle.index(), End::Cancelled)
            }
            Stage::Announced => self.state.shift(handle.index(), Stage::Revoking),
            _ => {}
        }
    }

    /// Lets an operation run on, and forgets it when it ends. Its buffer is in use for as long as
    /// [`Engine::is_pending`] says so.
    pub fn detach(&mut self, handle: Handle) {
        let Some(request) = self.state.requests.get(handle) else { return };
        match request.stage {
            _ if request.marks.contains(Marks::REPORTED) => {}
            Stage::Ended => _ = self.state.requests.free(handle.index()),
            stage if stage.is_settled() => {}
            _ => self.state.requests[handle.index()].marks |= Marks::DETACHED,
        }
    }

    /// Makes a receive that has not been matched give up its buffer, and throw away the message
    /// that it was to get. Returns `false`, and changes nothing, for any other operation.
    pub fn abandon(&mut self, handle: Handle) -> bool {
        let posted = self.waits_for(handle).is_some();
        if posted {
            let request = &mut self.state.requests[handle.index()];
            request.buffer = ReceiveBuffer::EMPTY;
            if request.marks.contains(Marks::WAKES) {
                request.marks -= Marks::WAKES;
            }
            self.detach(handle);
        }
        posted
    }

    /// The pattern of a receive that has not been matched.
    pub fn waits_for(&self, handle: Handle) -> Option<Pattern> {
        let posted = self.state.requests.get(handle)?.stage == Stage::Posted;
        posted.then(|| *self.state.posted.pattern(handle.index()))
    }

    /// The other side of a pending operation, unless it is a receive from any source.
    pub fn counterpart(&self, handle: Handle) -> Option<Peer> {
        match self.waits_for(handle) {
            Some(pattern) => pattern.source(),
            None => self.state.requests.get(handle).map(|request| request.peer),
        }
    }

    /// Ends the unmatched receives that `doomed` picks, as having lost `peer`, and returns how
    /// many. The engine itself fails only those that name the peer: whether a receive from any
    /// source depends on it is for the caller to say.
    pub fn fail_receives(
        &mut self,
        peer: Peer,
        fault: Fault,
        doomed: impl Fn(&Pattern) -> bool,
    ) -> usize {
        let (state, mut count) = (&mut self.state, 0);
        for index in state.requests.indices() {
            if state.requests[index].stage == Stage::Posted && doomed(state.posted.pattern(index)) {
                state.requests[index].peer = peer;
                state.end_unmatched(index, End::Lost(fault));
                count += 1;
            }
        }
        count
    }

    /// Stops receiving. Unmatched receives are cancelled, and the senders of announced messages
    /// are told, now and from now on, that those will never be received.
    pub fn close(&mut self) {
        self.state.closing = true;
        while let Some(active) = self.oldest_active() {
            if let Active::Claimed(message) = active {
                self.receive_claimed(message.handle, ReceiveBuffer::EMPTY);
                self.detach(message.handle);
            }
        }
        self.stop_receiving(None);
    }

    /// Cancels the unmatched receives that name `peer`, and tells it that the messages which it has
    /// announced so far will never be received. Returns whether any operation with it has yet to end.
    pub fn turn_away(&mut self, peer: Peer) -> bool {
        self.stop_receiving(Some(peer));
        self.is_busy_with(peer)
    }

    fn stop_receiving(&mut self, only: Option<Peer>) {
        for index in self.state.requests.indices() {
            let Request { stage, marks, peer, .. } = self.state.requests[index];
            let is_kept = only.is_some_and(|only| only != peer || marks.contains(Marks::CLAIMED));
            match stage {
                Stage::Posted
                    if only.is_none() || self.state.posted.pattern(index).source() == only =>
                {
                    self.state.end_unmatched(index, End::Cancelled)
                }
                Stage::Noted if is_kept || marks.contains(Marks::STRANDED) => {}
                Stage::Noted => self.state.refuse(index, Flags::DISCARDED, 0),
                _ => {}
            }
        }
    }

    fn is_busy_with(&self, peer: Peer) -> bool {
        let is_busy = |request: &Request| match request.stage {
            Stage::Posted => false,
            // The answer would be of no use without the connection.
            Stage::Asked => request.verb != Verb::Describe,
            stage => !stage.is_settled(),
        };
        let mut all = self.state.requests.indices().map(|index| &self.state.requests[index]);
        all.any(|request| request.peer == peer && is_busy(request))
    }

    /// Fails everything that involves `peer`, as when the fabric reports its loss.
    pub fn disconnect(&mut self, peer: Peer, fault: Fault) {
        self.state.lose(peer, fault);
    }

    /// Drops all that a lost peer had sent, so that its number can be given to another. Returns
    /// `false`, and changes nothing, while it may still be copying or an active message is waiting.
    pub fn forget(&mut self, peer: Peer) -> bool {
        if self.has_active() || self.is_busy_with(peer) {
            return false;
        }
        for index in self.state.requests.indices() {
            let request = &mut self.state.requests[index];
            match request.stage {
                _ if request.peer != peer => {}
                // If its receive is given up, the message must not pass for the next peer's.
                Stage::Ended => request.arrival = 0,
                stage if stage.is_unexpected() => {
                    request.marks |= Marks::DETACHED;
                    if stage == Stage::Restored {
                        self.state.drop_kept(index);
                    } else {
                        self.state.stash.release(&mut request.stashed);
                    }
                    self.state.finish(index);
                }
                _ => {}
            }
        }
        self.state.release(peer, u64::MAX);
        self.state.stash.trim();
        if let Some(state) = self.state.peers.get_mut(peer) {
            let PeerState { is_busy, next_busy, .. } = *state;
            *state = PeerState { is_busy, next_busy, ..PeerState::new(self.state.window) };
        }
        true
    }

    /// An operation that has yet to end, if there is one. Give it the last that it returned, and
    /// going through them all takes linear time.
    pub fn any_pending(&self, last: Option<Handle>) -> Option<Handle> {
        let (requests, from) = (&self.state.requests, last.map_or(0, Handle::index));
        let end = requests.indices().end;
        let mut all = (from..end).chain(0..from.min(end));
        all.find(|&index| !requests[index].stage.is_settled()).map(|index| requests.handle(index))
    }
}

impl<S: Storage> State<S> {
    fn end_unmatched(&mut self, index: u32, end: End) {
        self.requests[index].arrival = 0;
        self.finish_as(index, end);
    }

    #[cold]
    pub(super) fn lose(&mut self, peer: Peer, fault: Fault) {
        match self.peer(peer) {
            Ok(state) if state.fault.is_some() => return,
            Ok(state) => {
                (state.fault, state.whole_below, state.assembling) = (Some(fault), 0, NONE)
            }
            Err(_) => {}
        }
        self.progressed = true;
        for index in self.requests.indices() {
            match self.requests[index].stage {
                _ if self.requests[index].peer != peer => {}
                // What did arrive can still be received, and what did not fails in its turn.
                Stage::Stashed if self.requests[index].offset == self.requests[index].length => {}
                stage @ (Stage::Stashed | Stage::Noted) => {
                    if stage == Stage::Noted {
                        self.unstall(index);
                    }
                    self.requests[index].marks |= Marks::STRANDED;
                    self.requests[index].end = End::Lost(fault);
                }
                Stage::Posted if self.posted.pattern(index).source().is_some() => {
                    self.end_unmatched(index, End::Lost(fault))
                }
                Stage::Ended | Stage::Posted => {}
                // These share the fate of the receive that was given up.
                Stage::Restored | Stage::Kept | Stage::Following => {}
                // The peer may be writing to the buffer, so these end when their offers do.
                Stage::Reading | Stage::Awaiting => {}
                // The data is all here.
                Stage::Replying => self.finish(index),
                _ => self.finish_as(index, End::Lost(fault)),
            }
        }
    }
}
