//! Turns each peer's queue of requests into packets, as fast as the lane takes them.

use super::flow::LONGEST_EARLY;
use super::request::{End, Marks, Request, Stage};
use super::state::charge;
use super::{Carry, Engine, Fabric};
use crate::Peer;
use crate::memory::{PACKED_PIECE, SendBuffer};
use crate::proto::Protocol;
use crate::table::{Handle, NONE, Storage};
use crate::wire::{Announce, Credit, Data, Done, First, Flags, Header, Next, Pull, Revoke, Whole};

/// How many packets go to one peer before the lanes are polled again.
const BURST: usize = 64;
/// The longest fragment that a lane may have to copy.
const MOST_COPIED: usize = 256 << 10;

impl<F: Fabric, S: Storage> Engine<F, S> {
    pub(super) fn flush_busy(&mut self) {
        let mut next = core::mem::replace(&mut self.state.busy, NONE);
        while next != NONE {
            let peer = Peer(next);
            let done = self.flush_peer(peer);
            let Some(state) = self.state.peers.get_mut(peer) else { return };
            (state.is_busy, next) = (false, state.next_busy);
            if !done {
                self.state.mark_busy(peer);
            }
        }
    }

    /// Returns whether nothing is left to send to `to`.
    pub(super) fn flush_peer(&mut self, to: Peer) -> bool {
        for _ in 0..BURST {
            let Some(peer) = self.state.peers.get_mut(to).filter(|peer| peer.fault.is_none())
            else {
                return true;
            };
            // A receiver with a larger window would otherwise wait to owe more than we may send.
            if peer.owed >= peer.due.into() || peer.credit <= 0 && !peer.knows_window {
                let credit = Credit::new(self.state.window, peer.owed);
                if self.fabric.send(to, &credit, SendBuffer::EMPTY, Carry::Inline) {
                    (peer.owed, peer.knows_window) = (0, true);
                }
            }
            let head = peer.outbox.head;
            if head == NONE {
                return peer.owed < peer.due.into();
            }
            if !self.transmit(head) {
                return false;
            }
            self.state.progressed = true;
        }
        false
    }

    pub(super) fn control(&mut self, to: Peer, header: &impl Header) -> bool {
        self.fabric.send(to, header, SendBuffer::EMPTY, Carry::Inline)
    }

    /// Sends the next packet of a request. Returns `false` if the lane has no room.
    fn transmit(&mut self, index: u32) -> bool {
        let handle = self.state.requests.handle(index);
        let Request { stage, peer, remote, flags, slot, buffer, .. } = self.state.requests[index];
        let (sent, next) = match stage {
            Stage::Queued => return self.begin(index),
            Stage::Fragmenting => return self.fragment(index, &Next::new(0)),
            Stage::Streaming | Stage::Serving => {
                return self.fragment(index, &Data::new(0, remote));
            }
            Stage::Asking => return self.send_ask(index),
            Stage::Flushing => {
                self.state.begin_flush(index);
                return true;
            }
            Stage::Answering => return self.send_answer(index),
            Stage::Revoking => (self.control(peer, &Revoke::new(0, handle)), Stage::Announced),
            Stage::Pulling => {
                let pull = Pull::new(0, remote, handle, buffer.len() as u64);
                (self.control(peer, &pull), Stage::Pulled)
            }
            _ => (self.control(peer, &Done::new(slot, remote).with(flags)), Stage::Ended),
        };
        self.move_on(index, sent, next)
    }

    /// Takes a request to its `next` stage if its packet was `sent`, and returns that.
    #[inline(always)]
    pub(super) fn move_on(&mut self, index: u32, sent: bool, next: Stage) -> bool {
        match (sent, next) {
            (false, _) => {}
            (true, Stage::Ended) => self.state.finish(index),
            (true, _) => self.state.shift(index, next),
        }
        sent
    }

    /// Sends a message's first packet. The protocol is chosen only now, with the latest credit.
    fn begin(&mut self, index: u32) -> bool {
        let Request { peer: to, context, tag, length, marks, buffer, .. } =
            self.state.requests[index];
        let data = buffer.as_source();
        // A peer that is not trusted does not trust us either, and would not let a window be overdrawn far.
        let has_credit = self.state.peers.get(to).is_some_and(|peer| {
            peer.credit > 0 && !(peer.is_limited && length > self.state.window.into())
        });
        let mut table = self.fabric.table(to, &data);
        let (mut usual, is_measured) = (table.protocol(data.len()), table.is_measured(data.len()));
        if is_measured && data.packer().is_none() {
            usual = self.measured(index).unwrap_or(usual);
            table = self.fabric.table(to, &data);
        }
        let must_wait = marks.contains(Marks::SYNCHRONOUS) || !has_credit;
        let protocol = match usual {
            _ if marks.contains(Marks::BUFFERED) && usual.is_rendezvous() => Protocol::EagerMulti,
            _ if marks.contains(Marks::BUFFERED) || !must_wait || usual.is_rendezvous() => usual,
            Protocol::EagerStreamed => Protocol::RndvStreamed,
            _ if is_measured => Protocol::RndvPipeline,
            _ => table.rendezvous(data.len()),
        };
        let is_pipeline = matches!(protocol, Protocol::RndvPipeline | Protocol::RndvStreamed);
        let watched = is_pipeline && table.watches() && data.packer().is_none();
        let protocol = match protocol {
            // A list of segments can be read only from its start.
            _ if watched && data.contiguous().is_none() => Protocol::RndvGet,
            _ if data.packer().is_none() => protocol,
            Protocol::EagerShort | Protocol::EagerCopy if data.len() <= PACKED_PIECE => protocol,
            // Only a message that has its receive can be cut short if its packer fails.
            _ => Protocol::RndvPipeline,
        };
        self.state.requests[index].marks.set(Marks::STREAMED, protocol.is_streamed());
        let sent = match protocol {
            Protocol::EagerShort | Protocol::EagerCopy => {
                let carry =
                    if protocol == Protocol::EagerShort { Carry::Inline } else { Carry::Copied };
                let Some(data) = data.staged(data.len()) else { return self.abort(index) };
                let sent = self.fabric.send(to, &Whole::new(context.0, tag), data, carry);
                self.move_on(index, sent, Stage::Ended)
            }
            // In one piece it can take the receiver's quickest path.
            Protocol::EagerStreamed if data.len() <= table.fragment(data.len()) => {
                let sent = self.fabric.send(to, &Whole::new(context.0, tag), data, Carry::Streamed);
                self.move_on(index, sent, Stage::Ended)
            }
            Protocol::EagerMulti | Protocol::EagerStreamed => {
                self.fragment(index, &First::new(context.0, tag, length))
            }
            _ => {
                let is_standard = !marks.contains(Marks::SYNCHRONOUS);
                let is_starved = is_standard && !has_credit && !usual.is_rendezvous();
                let is_short = length <= LONGEST_EARLY && !table.is_made_to_wait(data.len());
                let mut flags = Flags::empty();
                flags.set(Flags::WATCHED, watched && !protocol.is_zero_copy());
                flags.set(Flags::EARLY, is_starved || is_standard && is_short);
                let sent = self.announce(index, protocol, flags);
                if sent
                    && flags.contains(Flags::EARLY)
                    && let Some(peer) = self.state.peers.get_mut(to)
                {
                    let request = &mut self.state.requests[index];
                    request.marks |= Marks::EARLY;
                    request.marks.set(Marks::STARVED, is_starved);
                    request.arrival = peer.counters.sent.iter().sum::<u64>() + 1;
                    peer.order.early += 1;
                    peer.order.starved += u32::from(is_starved);
                }
                sent
            }
        };
        if let Some(peer) = self.state.peers.get_mut(to).filter(|_| sent) {
            peer.credit -= if protocol.is_rendezvous() { 0 } else { charge(length) };
            peer.counters.count_sent(protocol, length);
        }
        sent
    }

    /// The protocol that the fabric has measured for a send. It is kept while the lane has no room.
    #[inline]
    fn measured(&mut self, index: u32) -> Option<Protocol> {
        let request = &mut self.state.requests[index];
        if !request.marks.contains(Marks::MEASURED) {
            let (to, data) = (request.peer, request.buffer.as_source());
            let left = self.state.chosen.take().filter(|it| (it.0, it.1) == (to, data.len()));
            let peer = self.state.peers.get(to)?;
            let pace = peer.pace(peer.outbox.tail == index);
            let protocol = left.map(|it| it.2).or_else(|| self.fabric.choose(to, &data, pace))?;
            (request.marks, request.slot) = (request.marks | Marks::MEASURED, protocol as u32);
        }
        Protocol::ALL.get(request.slot as usize).copied()
    }

    fn announce(&mut self, index: u32, protocol: Protocol, mut flags: Flags) -> bool {
        let watched = flags.contains(Flags::WATCHED);
        let Request { peer, context, tag, length, buffer, .. } = self.state.requests[index];
        let handle = self.state.requests.handle(index);
        let region = (watched || protocol.is_zero_copy())
            .then(|| self.fabric.expose(peer, handle, &buffer.as_source()))
            .flatten();
        flags.set(Flags::READABLE, region.is_some());
        self.state.requests[index].marks.set(Marks::WATCHED, watched);
        flags.set(Flags::SHARE, protocol == Protocol::RndvSplit && buffer.contiguous().is_some());
        let header = Announce::new(context.0, tag, length, handle, region.unwrap_or_default());
        let sent = self.control(peer, &header.with(flags));
        self.move_on(index, sent, Stage::Announced)
    }

    /// A send's packer has failed. Whoever has had some of its data is told.
    #[cold]
    fn abort(&mut self, index: u32) -> bool {
        let request = &mut self.state.requests[index];
        request.end = End::Aborted;
        match request.stage {
            Stage::Streaming => request.stage = Stage::Answering,
            Stage::Fragmenting => {
                (request.stage, request.remote) = (Stage::Answering, Handle::NONE)
            }
            _ => self.state.finish(index),
        }
        true
    }

    /// Sends the next piece of a request's data under `header`.
    pub(super) fn fragment(&mut self, index: u32, header: &impl Header) -> bool {
        let request = &mut self.state.requests[index];
        let data = request.buffer.as_source();
        let size = self.fabric.table(request.peer, &data).fragment(request.length as usize);
        // The lane may keep only part of a packet whose bytes are sure to stay as they are. Until
        // its first packet has gone, a send can still be cancelled.
        let steady = matches!(request.stage, Stage::Fragmenting | Stage::Streaming)
            && data.first(size).contiguous().is_some();
        let (carry, size) = match steady {
            _ if request.marks.contains(Marks::STREAMED) => (Carry::Streamed, size),
            true => (Carry::InPlace, size),
            false => (Carry::Copied, size.min(MOST_COPIED)),
        };
        let Some(piece) = data.staged(size) else { return self.abort(index) };
        if !self.fabric.send(request.peer, header, piece, carry) {
            return false;
        }
        request.buffer = request.buffer.after(piece.len());
        let awaits_done = request.buffer.is_empty() && request.marks.contains(Marks::WATCHED);
        match request.stage {
            Stage::Streaming if awaits_done => self.state.shift(index, Stage::Streamed),
            _ if request.buffer.is_empty() => self.state.finish(index),
            // To the back of the queue, so that a long message does not hold up the others.
            Stage::Streaming => self.state.shift(index, Stage::Streaming),
            // A flush must not be answered before the gets ahead of it.
            Stage::Serving => {}
            // It stays at the front: nothing may come between an eager message's fragments.
            _ => request.stage = Stage::Fragmenting,
        }
        true
    }
}
