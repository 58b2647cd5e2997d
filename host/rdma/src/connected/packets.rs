//! The engine's packets, each one send.

use super::flows::Held;
use super::{Connected, Connection};
use crate::queues::Arrival;
use sinew_base::sys;
use sinew_core::engine::{Fault, Inbox, Intake};
use sinew_core::memory::{Foreign, SendBuffer};
use sinew_core::wire::{Prefix, WireUp};
use sinew_core::{Nanos, Peer};
use sinew_hw::{Completion, Data, Failure, Operation, Remote, Work};
use zerocopy::IntoBytes;

/// How many packets are taken for a peer that has yet to answer, so that a first send does not wait for it.
const MOST_EARLY: usize = 16;

/// A card answers for its process until that ends, so a probe finds a death long before the time-out.
const PROBE_EVERY: Nanos = Nanos::millis(1000);

impl Connected {
    #[inline]
    pub fn expect(&mut self, peer: Peer) {
        if let Some(state) = self.connections.get(peer) {
            state.is_awaited = true;
            if self.probe_at == Nanos::NEVER {
                self.probe_at = sys::now() + PROBE_EVERY;
            }
        }
    }

    /// Posts an entry that completes after all before it. For a rank that is an empty write, which needs no
    /// key and no receive. Any other peer takes no writes here, and gets an empty packet.
    fn probe(&mut self, peer: Peer) {
        let is_ready = |state: &&mut Connection| state.early.is_none() && !state.has_failed;
        let Some(state) = self.connections.get(peer).filter(is_ready) else { return };
        if !state.is_of_job {
            self.post(peer, &[], SendBuffer::EMPTY);
        } else if let Some(flow) = &state.flow
            && let Some((index, _)) = self.rails[0].claim(flow)
        {
            let work = Work::new(Operation::Write(Remote::default()), Data::Inline(&[]));
            // SAFETY: the wire-up is over, and the entry has no data.
            unsafe { self.rails[0].post(index, flow, work, None) }
                .unwrap_or_else(|held| self.refused(peer, held));
        }
    }

    #[cold]
    fn probe_awaited(&mut self) {
        self.probe_at = Nanos::NEVER;
        for peer in (0..self.connections.0.len() as u32).map(Peer) {
            if self.connections.get(peer).is_some_and(|state| state.is_awaited) {
                self.probe(peer);
                self.expect(peer);
            }
        }
    }

    #[inline(always)]
    pub fn send(&mut self, to: Peer, header: &[u8], payload: SendBuffer) -> bool {
        let Some(Connection { early: None, accesses: 0, .. }) = self.connections.get(to) else {
            return self.send_early(to, header, payload);
        };
        let sent = self.post(to, header, payload);
        if !sent {
            self.expect(to);
        }
        sent
    }

    /// Keeps a packet until the wire-up is over, which it starts if need be.
    #[cold]
    fn send_early(&mut self, to: Peer, header: &[u8], payload: SendBuffer) -> bool {
        if self.connections.get(to).is_none() {
            self.begin(to);
        }
        let early = self.connections.get(to).and_then(|state| state.early.as_mut());
        let Some(early) = early.filter(|early| early.len() < MOST_EARLY) else { return false };
        let mut packet = [header, &vec![0; payload.len()]].concat();
        payload.read(&mut packet[header.len()..]);
        early.push_back(packet);
        self.flush_early();
        true
    }

    #[cold]
    fn flush_early(&mut self) {
        for peer in std::mem::take(&mut self.starting) {
            let early = self.connections.get(peer).and_then(|state| state.early.take());
            let Some(mut early) = early else { continue };
            while early.front().is_some_and(|packet| self.post(peer, packet, SendBuffer::EMPTY)) {
                early.pop_front();
            }
            if let Some(state) = self.connections.get(peer)
                && (state.wire_up.their_ticket.is_none() || !early.is_empty())
            {
                state.early = Some(early);
                self.starting.push(peer);
            }
        }
    }

    #[inline(always)]
    fn post(&mut self, to: Peer, header: &[u8], payload: SendBuffer) -> bool {
        let Some(state) = self.connections.get(to) else { return false };
        let ready = (&state.flow, state.wire_up.their_ticket, state.has_failed);
        let (Some(flow), Some(ticket), false) = ready else { return false };
        let ask = |to, update| self.wire_ups.push_back((to, WireUp::CreditUpdate(update)));
        if !self.credits.allow(to, ask) {
            return false;
        }
        let Some((index, inline)) = self.rails[0].claim(flow) else { return false };
        let mut prefix = || Prefix::new(ticket, Peer(state.our_number), self.credits.spend(to));
        let front = size_of::<Prefix>() + header.len();
        let length = front + payload.len();
        let posted = if let Some(bytes) = payload.as_slice().filter(|_| length <= inline) {
            let prefix = prefix();
            let pieces = [prefix.as_bytes(), header, bytes];
            let work = Work::new(Operation::Send, Data::Inline(&pieces));
            // SAFETY: the peer's hello has connected the flow, and the data fits.
            unsafe { self.rails[0].post(index, flow, work, None) }
        } else {
            let Some(slot) = self.outgoing.free.pop() else { return false };
            let (head, rest) = self.outgoing.bytes(slot, length).split_at_mut(front);
            head[..size_of::<Prefix>()].copy_from_slice(prefix().as_bytes());
            head[size_of::<Prefix>()..].copy_from_slice(header);
            payload.read(rest);
            let data = Data::Registered(self.outgoing.slice(slot, length));
            let work = Work::new(Operation::Send, data);
            // SAFETY: the peer's hello has connected the flow, and the entry holds the slot.
            unsafe { self.rails[0].post(index, flow, work, Some(Held::Packet(slot))) }
        };
        self.counts.packets += 1;
        posted.map_err(|held| self.refused(to, held)).is_ok()
    }

    /// A peer's queue pair has refused a packet, so it has failed.
    #[cold]
    fn refused(&mut self, peer: Peer, held: Option<Held>) {
        if let Some(Held::Packet(slot)) = held {
            self.outgoing.free.push(slot);
        }
        self.give_up(peer, 0, Failure::Flushed);
    }

    #[inline]
    pub(super) fn take_packet(&mut self, arrival: Arrival, completion: &Completion) {
        let bytes = self.incoming.buffers.bytes(arrival.slot, arrival.length as usize);
        if let Ok((ticket, from, credits, packet)) = Prefix::parse(bytes)
            && let Some(state) = self.connections.get(from)
            && state.wire_up.is_authentic(ticket, completion.qp)
        {
            if self.credits.arrive(from, credits).is_err() {
                self.reject(from, "without a credit");
            } else if packet.is_empty() {
                // A probe, which has done its work by arriving.
                self.incoming.buffers.free.push(arrival.slot);
                return self.credits.consume(from);
            } else {
                state.is_awaited = false;
                return self.backlog.push_back((from, arrival));
            }
        } else if completion.outcome.is_ok()
            && let Some(sender) = self.rails[0].peer_of(completion.qp)
        {
            self.reject(sender, "under another's name");
        }
        self.counts.strays += 1;
        self.credits.stray();
        self.incoming.buffers.free.push(arrival.slot);
    }

    #[cold]
    fn reject(&mut self, peer: Peer, how: &str) {
        let detail = format!("it sent a packet {how}; run the same version of Sinew on every rank");
        self.fail(peer, Fault::Malformed, Some(detail));
    }

    /// Posts the buffers that are free, grants credits for them, sends early packets, and probes.
    #[inline]
    pub fn replenish(&mut self) {
        let posted = self.incoming.post(self.credits.is_short());
        if !self.starting.is_empty() {
            self.flush_early();
        }
        let is_probing = self.probe_at != Nanos::NEVER;
        if is_probing && sys::roughly_now() + Nanos::millis(20) >= self.probe_at {
            self.probe_awaited();
        }
        self.credits.replenish(posted);
        let post = |to, update| self.wire_ups.push_back((to, WireUp::CreditUpdate(update)));
        self.credits.tend(sys::now, post);
    }

    /// Tells the engine of the transfers that have ended and the packets that have come. Returns whether
    /// it took them all.
    #[inline]
    pub fn deliver(&mut self, inbox: &mut impl Inbox) -> bool {
        self.report_transfers(inbox);
        self.polls = self.polls.wrapping_add(1);
        // A send ends with a packet, unless the engine gives it up.
        let may_end_sends = !self.backlog.is_empty() || self.polls == 0;
        while let Some(&(from, Arrival { slot, length })) = self.backlog.front() {
            let bytes = self.incoming.buffers.bytes(slot, length as usize);
            let packet = bytes.get(size_of::<Prefix>()..).unwrap_or_default();
            match inbox.packet(from, packet, Foreign::EMPTY) {
                Intake::Later => break,
                // The engine has just ended the peer's operations.
                Intake::Broken => {
                    self.stop_transfers(from);
                    self.fail(from, Fault::Malformed, None);
                }
                Intake::Taken | Intake::Enough => {}
            }
            self.backlog.pop_front();
            self.incoming.buffers.free.push(slot);
            self.credits.consume(from);
        }
        if may_end_sends {
            self.memory.sweep(inbox);
        }
        self.backlog.is_empty()
    }

    /// Whether any packet is not known to have reached the peer's card.
    pub fn has_undelivered(&mut self, peer: Peer) -> bool {
        let Some(state) = self.connections.get(peer) else { return false };
        match (&state.flow, &state.early) {
            (Some(flow), None) => self.rails[0].busy_queue(flow).is_some(),
            (_, early) => early.as_ref().is_some_and(|early| !early.is_empty()),
        }
    }

    /// Whether the peer's card has all our packets, or its loss has been reported. Call it, and poll, until then.
    pub fn is_delivered(&mut self, peer: Peer) -> bool {
        let Some(state) = self.connections.get(peer) else { return true };
        if state.has_failed {
            return false;
        }
        // Once it has our close packet it may go, and its card with it.
        state.is_awaited = false;
        let queue = state.flow.as_ref().and_then(|flow| self.rails[0].busy_queue(flow));
        if queue.is_some_and(|queue| queue.unsignalled > 0) {
            self.probe(peer);
        }
        !self.has_undelivered(peer)
    }
}
