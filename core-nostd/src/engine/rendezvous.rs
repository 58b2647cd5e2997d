//! Copies straight between the buffers of a matched send and receive.
//!
//! The receiver offers the sender one half, copies the other, and then takes the offer back if the
//! sender has not come for it. So the two work in parallel when they can, and the receiver never
//! waits for a sender that is away. If a copy is refused, the message goes in packets instead.

use super::request::{End, Marks, Request, Stage};
use super::state::State;
use super::{Engine, Fabric, Part};
use crate::Peer;
use crate::memory::{Cursor, ReceiveBuffer};
use crate::ring::{CLAIMS, ClaimState};
use crate::table::{NONE, Storage};
use crate::wire::{Done, Flags, Share};

/// The parts of several messages are copied in one call, up to about this many bytes, as a call can
/// cost as much as tens of kilobytes do.
const BATCH_BYTES: usize = 256 << 10;

type Batch<T> = heapless::Vec<T, CLAIMS>;

impl<F: Fabric, S: Storage> Engine<F, S> {
    /// Makes one call to copy at most, so that offers made meanwhile are seen before the next.
    pub(super) fn copy(&mut self) {
        while let Some(index) = self.state.queues.matched.first()
            && (self.state.queues.offers.count_ones() as usize) < CLAIMS
        {
            self.make_offer(index);
        }
        if !self.state.queues.writing.is_empty() {
            self.write_parts();
        } else if !self.state.queues.reading.is_empty() {
            self.read_own_parts();
        }
        // The sender works from the oldest offer, so the youngest is the one to take back.
        let mut idle = self.state.queues.reading.is_empty() && self.state.queues.writing.is_empty();
        let mut index = self.state.queues.awaiting.tail;
        while index != NONE {
            let previous = self.state.requests.link(index).previous;
            idle &= !self.settle(index, idle);
            index = previous;
        }
        if !self.state.queues.watching.is_empty() {
            self.watch();
        }
        if !self.state.queues.following.is_empty() {
            self.state.hand_over_all();
        }
    }

    /// The peer of the request at `first`, and the parts of the requests from there on that have it.
    fn batch<const WRITABLE: bool>(
        &self,
        first: u32,
        part: impl Fn(u32) -> Part<Cursor<WRITABLE>>,
    ) -> (Peer, Batch<Part<Cursor<WRITABLE>>>) {
        let (peer, mut parts) = (self.state.requests[first].peer, Batch::new());
        let (mut index, mut bytes) = (first, 0);
        while index != NONE && self.state.requests[index].peer == peer && bytes < BATCH_BYTES {
            let part = part(index);
            if parts.push(part).is_err() {
                break;
            }
            (index, bytes) = (self.state.requests.link(index).next, bytes + part.buffer.len());
        }
        (peer, parts)
    }

    fn write_parts(&mut self) {
        let (peer, parts) = self.batch(self.state.queues.writing.head, |index| {
            let Request { ticket, region, offset, part, buffer, .. } = self.state.requests[index];
            let buffer = buffer.as_source().after(offset as usize).first(part as usize);
            Part { buffer, region, offset, ticket }
        });
        self.fabric.write(peer, &parts);
        for _ in &parts {
            self.state.shift(self.state.queues.writing.head, Stage::Announced);
        }
        self.state.progressed = true;
    }

    /// The receiver's part and the sender's, each as an offset and a length. The same side takes
    /// the first half whichever way the message goes, so that data which is passed back is copied
    /// by the core that has it in its cache.
    fn halves(&self, index: u32) -> [(usize, usize); 2] {
        let Request { marks, buffer, .. } = &self.state.requests[index];
        let middle = (buffer.len() / 2) & !63;
        let (first, second) = ((0, middle), (middle, buffer.len() - middle));
        if marks.contains(Marks::LEADS) { [first, second] } else { [second, first] }
    }

    fn make_offer(&mut self, index: u32) {
        if self.take_up_watched(index) || self.offload_receive(index) {
            return;
        }
        self.state.shift(index, Stage::Reading);
        let Request { peer, flags, remote, buffer, .. } = self.state.requests[index];
        // A peer that has one of our messages to copy has no time to help with its own.
        let occupied = self.state.peers.get(peer).is_none_or(|peer| peer.announced > 0);
        if !flags.contains(Flags::SHARE) || occupied || buffer.contiguous().is_none() {
            return;
        }
        let slot = self.state.queues.offers.trailing_ones();
        let handle = self.state.requests.handle(index);
        let Some(region) = self.fabric.expose(peer, handle, &buffer.as_source()) else { return };
        let Some(ticket) = self.fabric.offer(peer, slot) else { return };
        let leads = self.fabric.leads(peer).unwrap_or(self.state.me < peer);
        self.state.requests[index].marks.set(Marks::LEADS, leads);
        let [_, (offset, length)] = self.halves(index);
        // If the packet finds no room, the offer is simply one that the sender never comes for.
        self.control(peer, &Share::new(ticket, remote, offset as u64, length as u64, region));
        self.state.queues.offers |= 1 << slot;
        let request = &mut self.state.requests[index];
        (request.ticket, request.slot) = (ticket, slot);
        request.marks |= Marks::OFFERED;
    }

    fn part(&self, index: u32, (offset, length): (usize, usize)) -> Part<ReceiveBuffer> {
        let Request { region, buffer, .. } = self.state.requests[index];
        let buffer = buffer.after(offset).first(length);
        Part { buffer, region, offset: offset as u64, ticket: 0 }
    }

    pub(super) fn read(&mut self, peer: Peer, parts: &[Part<ReceiveBuffer>]) -> bool {
        self.state.progressed = true;
        self.fault(peer).is_none() && self.fabric.read(peer, parts)
    }

    fn read_own_parts(&mut self) {
        let (peer, parts) = self.batch(self.state.queues.reading.head, |index| {
            let Request { marks, buffer, .. } = self.state.requests[index];
            let is_shared = marks.contains(Marks::OFFERED);
            self.part(index, if is_shared { self.halves(index)[0] } else { (0, buffer.len()) })
        });
        let copied = self.read(peer, &parts);
        for _ in &parts {
            let index = self.state.queues.reading.head;
            let marks = &mut self.state.requests[index].marks;
            marks.set(Marks::REFUSED, !copied);
            if marks.contains(Marks::OFFERED) {
                self.state.shift(index, Stage::Awaiting);
            } else {
                self.conclude(index);
            }
        }
    }

    /// Ends the wait for an offer if it can. Returns whether that took a copy.
    fn settle(&mut self, index: u32, withdraw: bool) -> bool {
        let Request { peer, ticket, slot, marks, .. } = self.state.requests[index];
        let state = self.fabric.offer_state(peer, ticket, withdraw);
        match state {
            ClaimState::Open | ClaimState::Taken => return false,
            ClaimState::Copied => {}
            ClaimState::Void => {
                let copied = !marks.contains(Marks::REFUSED)
                    && self.read(peer, &[self.part(index, self.halves(index)[1])]);
                self.state.requests[index].marks.set(Marks::REFUSED, !copied);
            }
        }
        self.state.queues.offers &= !(1 << slot);
        self.conclude(index);
        state == ClaimState::Void
    }

    /// Nobody is copying any more: reports the result, or falls back to packets.
    pub(super) fn conclude(&mut self, index: u32) {
        self.state.progressed = true;
        let Request { peer, marks, remote, .. } = self.state.requests[index];
        let (flags, reason) = self.state.requests[index].verdict();
        let done = Done::new(reason, remote).with(flags);
        match (self.fault(peer), marks.contains(Marks::REFUSED)) {
            (Some(fault), true) => self.state.finish_as(index, End::Lost(fault)),
            (Some(_), false) => self.state.finish(index),
            (None, true) => self.state.shift(index, Stage::Pulling),
            (None, false) if self.control(peer, &done) => self.state.finish(index),
            (None, false) => self.state.finish_with_reply(index),
        }
    }
}

impl<S: Storage> State<S> {
    /// Ends a receive whose sender has yet to be told. The lane may be full, perhaps of our own messages
    /// to a sender that is away, so the receive does not wait unless no other request can carry the reply.
    pub(super) fn finish_with_reply(&mut self, index: u32) {
        let Request { peer, remote, .. } = self.requests[index];
        let verdict = self.requests[index].verdict();
        let reply = match self.request(peer) {
            Ok((reply, request)) => {
                (request.remote, request.marks) = (remote, Marks::DETACHED);
                self.charge_record(reply.index());
                self.finish(index);
                reply.index()
            }
            Err(_) => index,
        };
        let request = &mut self.requests[reply];
        (request.flags, request.slot) = verdict;
        self.shift(reply, Stage::Replying);
    }
}
