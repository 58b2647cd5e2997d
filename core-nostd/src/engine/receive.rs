//! Posting a receive, and probing for a message.

use super::inbox::envelope;
use super::request::{End, Marks, Request, Stage};
use super::state::{State, charge};
use super::{Completion, Engine, Fabric};
use crate::Peer;
use crate::memory::ReceiveBuffer;
use crate::table::{Full, Handle, Storage};
use crate::tag::Pattern;
use crate::wire::{Flags, Whole};

/// A message that has arrived and has not been received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Probed {
    /// Who sent it.
    pub source: Peer,
    /// Its tag.
    pub tag: u64,
    /// Its length.
    pub length: u64,
    /// For [`Engine::claim`] and [`Engine::receive_claimed`].
    pub handle: Handle,
}

impl<F: Fabric, S: Storage> Engine<F, S> {
    /// Whether it has no receive, no message that waits for one, and nothing to send.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        let state = &self.state;
        state.posted.is_empty() && state.unexpected.is_empty() && !state.has_work()
    }

    /// Receives a message of one packet straight from its lane, if the engine has nothing else to do.
    /// It takes no request. After `None`, nothing has been received: use [`Engine::receive`].
    #[inline(always)]
    pub fn try_receive(&mut self, pattern: &Pattern, room: ReceiveBuffer) -> Option<Completion> {
        if !self.is_idle() {
            return None;
        }
        let (state, mut ended) = (&mut self.state, None);
        self.fabric.peek(
            #[inline(always)]
            |from, front, back| {
                if let Some((header, payload)) = Whole::parse(front, back)
                    && pattern.accepts(&envelope(from, header.lead, header.tag))
                    && room.contiguous().is_some_and(|_| payload.len() <= room.len())
                    && let Some(peer) = state.peers.get_mut(from).filter(|it| it.fault.is_none())
                    && let length = payload.len() as u64
                    // Credit is returned by a poll.
                    && peer.owed.saturating_add(charge(length) as u64) < peer.due.into()
                {
                    peer.refund(length);
                    peer.counters.count_received(length);
                    { room }.fill(payload);
                    let done = Completion::new(End::Done, header.tag.get(), length);
                    ended = Some(Completion { peer: from, ..done });
                }
                ended.is_some()
            },
        );
        ended
    }

    /// Starts receiving the oldest message that `pattern` accepts.
    #[inline(always)]
    pub fn receive(&mut self, pattern: Pattern, buffer: ReceiveBuffer) -> Result<Handle, Full> {
        if let Some(index) = self.state.unexpected.find(&pattern) {
            let handle = self.state.requests.handle(index);
            self.state.accept(index, buffer);
            return Ok(handle);
        }
        let source = pattern.source();
        let fault = source.and_then(|source| self.fault(source));
        let (handle, request) = self.state.request(source.unwrap_or(Peer(0)))?;
        if let Some(fault) = fault {
            (request.end, request.tag, request.length) = (End::Lost(fault), 0, 0);
            request.arrival = 0;
            return Ok(handle);
        }
        (request.stage, request.buffer) = (Stage::Posted, buffer);
        if let Err(full) = self.state.posted.insert(handle.index(), pattern) {
            self.state.requests[handle.index()].stage = Stage::Ended;
            self.state.requests.free(handle.index());
            return Err(full);
        }
        if let Some(source) = source {
            self.fabric.expect(source);
        }
        Ok(handle)
    }

    /// The message that a receive of `pattern` would take now. It does not poll.
    pub fn probe(&mut self, pattern: &Pattern) -> Option<Probed> {
        let Some(index) = self.state.unexpected.find(pattern) else {
            self.state.idle.has_probed = true;
            if let Some(source) = pattern.source().filter(|&source| self.fault(source).is_none()) {
                self.fabric.expect(source);
            }
            return None;
        };
        let Request { peer: source, tag, length, .. } = self.state.requests[index];
        Some(Probed { source, tag, length, handle: self.state.requests.handle(index) })
    }

    /// Sets a probed message aside, so that only [`Engine::receive_claimed`] can take it. Returns
    /// `false` if it has been received or claimed since.
    pub fn claim(&mut self, message: Handle) -> bool {
        let free = self.state.is_claimed(message) == Some(false);
        if free {
            self.state.unexpected.remove(message.index());
            self.state.requests[message.index()].marks |= Marks::CLAIMED;
        }
        free
    }

    /// Starts receiving a claimed message. Its handle then names the receive. Returns `false` if
    /// it is not a claimed message.
    pub fn receive_claimed(&mut self, message: Handle, buffer: ReceiveBuffer) -> bool {
        let claimed = self.state.is_claimed(message) == Some(true);
        if claimed {
            self.state.accept(message.index(), buffer);
        }
        claimed
    }
}

impl<S: Storage> State<S> {
    /// `None` unless it is a message without a receive.
    fn is_claimed(&self, message: Handle) -> Option<bool> {
        let request = self.requests.get(message)?;
        request.stage.is_unexpected().then_some(request.marks.contains(Marks::CLAIMED))
    }

    /// Turns the record of an unexpected message into its receive.
    pub(super) fn accept(&mut self, index: u32, buffer: ReceiveBuffer) {
        let Request { peer, stage, length, offset, .. } = self.requests[index];
        self.idle = Default::default();
        if stage == Stage::Stashed {
            self.release(peer, charge(length) as u64);
        }
        let request = &mut self.requests[index];
        if request.marks.contains(Marks::STRANDED) {
            self.stash.release(&mut request.stashed);
            if stage == Stage::Stashed && request.end == End::Aborted {
                self.refund(peer, length);
            }
            return self.finish(index);
        }
        request.buffer = buffer;
        if stage == Stage::Restored {
            return self.follow(index);
        }
        request.fit();
        if stage == Stage::Noted {
            return self.start_rendezvous(index);
        }
        self.stash.pieces(&request.stashed).for_each(|piece| request.buffer.fill(piece.into()));
        self.stash.release(&mut request.stashed);
        self.refund(peer, length);
        if offset == length { self.finish(index) } else { self.shift(index, Stage::Assembling) }
    }

    /// A receive has been matched with an announcement, and its buffer fitted.
    pub(super) fn start_rendezvous(&mut self, index: u32) {
        let request = &mut self.requests[index];
        if request.buffer.is_empty() {
            self.shift(index, Stage::Replying);
            let request = &mut self.requests[index];
            (request.flags, request.slot) = request.verdict();
            return;
        }
        let readable = request.flags.contains(Flags::READABLE) && request.buffer.packer().is_none();
        self.shift(index, if readable { Stage::Matched } else { Stage::Pulling });
    }
}
