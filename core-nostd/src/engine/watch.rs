//! A pipeline whose receiver could also read the sender's buffer, and does if the packets stop.
//!
//! So it too never waits long for a sender that is away. The sender keeps its buffer until it hears `Done`.

use super::inbox::require;
use super::request::{Marks, Request, Stage};
use super::state::State;
use super::{Engine, Fabric, Part};
use crate::Peer;
use crate::memory::{Foreign, SendBuffer};
use crate::table::Storage;
use crate::wire::{Flags, Malformed, Pull};

/// How many polls without a packet take about as long as reading `bytes` does.
fn patience(bytes: usize) -> usize {
    1024 + bytes / 256
}

impl<F: Fabric, S: Storage> Engine<F, S> {
    /// Asks for a matched message in packets, if both sides prefer that and the lane has room to ask, or
    /// ends one whose packets have all come. Returns whether it did either.
    pub(super) fn take_up_watched(&mut self, index: u32) -> bool {
        let Request { peer, marks, flags, remote, buffer, .. } = self.state.requests[index];
        if marks.contains(Marks::WATCHED) {
            self.conclude(index);
            return true;
        }
        let handle = self.state.requests.handle(index);
        let pull = Pull::new(0, remote, handle, buffer.len() as u64).with(Flags::WATCHED);
        let asked = flags.contains(Flags::WATCHED)
            && self.fabric.table(peer, &SendBuffer::EMPTY).watches()
            && self.control(peer, &pull);
        if asked {
            self.fabric.expect(peer);
            if self.state.queues.watching.is_empty() {
                self.state.queues.silent_polls = 0;
            }
            let request = &mut self.state.requests[index];
            (request.marks, request.offset) = (request.marks | Marks::WATCHED, 0);
            self.state.shift(index, Stage::Watching);
        }
        asked
    }

    /// Counts a poll against the oldest watched receive. The caller must not sleep, or none would be counted.
    pub(super) fn watch(&mut self) {
        let index = self.state.queues.watching.head;
        let Request { peer, buffer, region, offset, .. } = self.state.requests[index];
        self.state.progressed = true;
        self.state.queues.silent_polls = self.state.queues.silent_polls.saturating_add(1);
        if self.state.queues.silent_polls < patience(buffer.len()) {
            return;
        }
        if !self.read(peer, &[Part { buffer, region, offset, ticket: 0 }]) {
            return self.state.shift(index, Stage::Pulled);
        }
        if let Some(peer) = self.state.peers.get_mut(peer) {
            peer.is_overtaken = true;
        }
        self.conclude(index);
    }
}

impl<S: Storage> State<S> {
    /// Takes a `Data` packet.
    pub(super) fn take_data(
        &mut self,
        from: Peer,
        receive: u64,
        payload: Foreign<'_>,
    ) -> Result<(), Malformed> {
        let wanted =
            |&index: &u32| matches!(self.requests[index].stage, Stage::Pulled | Stage::Watching);
        let Some(index) = self.owned(from, receive).filter(wanted) else {
            return require(self.peers.get(from).is_some_and(|peer| peer.is_overtaken));
        };
        let oldest = self.requests.at(self.queues.watching.head);
        if !payload.is_empty() && oldest.is_some_and(|oldest| oldest.peer == from) {
            self.queues.silent_polls = 0;
        }
        let request = &mut self.requests[index];
        require(payload.len() <= request.buffer.len())?;
        request.buffer.fill(payload);
        if request.stage == Stage::Watching {
            request.offset += payload.len() as u64;
        }
        if request.buffer.is_empty() {
            self.finish_pulled(index);
        }
        Ok(())
    }

    /// The last of a request's `Data` packets has come.
    pub(super) fn finish_pulled(&mut self, index: u32) {
        match self.requests[index].marks.contains(Marks::WATCHED) {
            // `Done` is sent after the poll, and not queued: our own packets may be waiting for room.
            true => self.shift(index, Stage::Matched),
            false => self.finish(index),
        }
    }
}
