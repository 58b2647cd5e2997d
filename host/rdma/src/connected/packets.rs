//! The engine's packets, each one send.

use super::super::buffers::Arrival;
use super::outlet::{Flow, Note};
use super::{Connected, Connection, connection};
use sinew_base::sys;
use sinew_core::engine::{Fault, Inbox, Intake};
use sinew_core::memory::{Foreign, SendBuffer};
use sinew_core::wire::{Header, Prefix, WireUp};
use sinew_core::{Nanos, Peer};
use sinew_hw::{Completion, Data, Failure, Operation, Remote, Work};
use zerocopy::IntoBytes;

/// How many packets are taken for a peer that has yet to answer, so that a first send does not wait for it.
const EARLY: usize = 16;

/// A card answers for its process until that ends, so its silence is news long before the time-out.
const PROBE_EVERY: Nanos = Nanos::millis(1000);

impl Connected {
    #[inline]
    pub fn expect(&mut self, peer: Peer) {
        if let Some(state) = connection(&mut self.connections, peer) {
            state.is_awaited = true;
            if self.probe_at == Nanos::NEVER {
                self.probe_at = sys::now() + PROBE_EVERY;
            }
        }
    }

    /// Posts an entry that completes after all before it. For a rank that is an empty write, which needs no
    /// key and no receive. Any other peer takes no writes here, and gets an empty packet.
    fn probe(&mut self, peer: Peer) {
        let Some(Connection {
            route: Some(route), early: None, has_failed: false, is_of_job, ..
        }) = connection(&mut self.connections, peer)
        else {
            return;
        };
        if !*is_of_job {
            self.post(peer, &[], SendBuffer::EMPTY);
        } else if let Some((index, _)) =
            self.outlets[0].claim(route, Flow { peer, transfers: false })
        {
            // SAFETY: it has no data.
            let posted = unsafe {
                self.outlets[0].post(
                    index,
                    route,
                    Work::new(Operation::Write(Remote::default()), Data::Inline(&[])),
                    None,
                )
            };
            posted.unwrap_or_else(|note| self.refused(peer, note));
        }
    }

    #[cold]
    fn probe_awaited(&mut self) {
        self.probe_at = Nanos::NEVER;
        for peer in (0..self.connections.len() as u32).map(Peer) {
            if connection(&mut self.connections, peer).is_some_and(|state| state.is_awaited) {
                self.probe(peer);
                self.expect(peer);
            }
        }
    }

    #[inline]
    pub fn send<H: Header>(&mut self, to: Peer, header: &H, payload: SendBuffer) -> bool {
        match connection(&mut self.connections, to) {
            Some(Connection { early: None, accesses: 0, .. }) => {
                let sent = self.post(to, header.as_bytes(), payload);
                if !sent {
                    self.expect(to);
                }
                sent
            }
            Some(Connection { early: Some(early), .. }) if early.len() < EARLY => {
                let mut packet = [header.as_bytes(), &vec![0; payload.len()]].concat();
                payload.read(&mut packet[size_of::<H>()..]);
                early.push_back(packet);
                self.send_early();
                true
            }
            _ => false,
        }
    }

    /// Sends the packets that were taken before their connections were ready.
    #[cold]
    fn send_early(&mut self) {
        let mut peers = std::mem::take(&mut self.starting);
        peers.retain(|&peer| {
            let state = connection(&mut self.connections, peer);
            let Some((is_ready, mut early)) =
                state.and_then(|state| Some((state.theirs.is_some(), state.early.take()?)))
            else {
                return false;
            };
            while early.front().is_some_and(|packet| self.post(peer, packet, SendBuffer::EMPTY)) {
                early.pop_front();
            }
            let rest = Some(early).filter(|early| !is_ready || !early.is_empty());
            connection(&mut self.connections, peer).is_some_and(|state| {
                state.early = rest;
                state.early.is_some()
            })
        });
        self.starting = peers;
    }

    #[inline(always)]
    fn post(&mut self, to: Peer, header: &[u8], payload: SendBuffer) -> bool {
        let Some(Connection {
            route: Some(route),
            theirs: Some(ticket),
            alias,
            has_failed: false,
            ..
        }) = connection(&mut self.connections, to)
        else {
            return false;
        };
        if !self
            .credits
            .allow(to, |to, update| self.wire_ups.push_back((to, WireUp::CreditUpdate(update))))
        {
            return false;
        }
        let Some((index, inline)) =
            self.outlets[0].claim(route, Flow { peer: to, transfers: false })
        else {
            return false;
        };
        let front = size_of::<Prefix>() + header.len();
        let (length, mut prefix) =
            (front + payload.len(), || Prefix::new(*ticket, Peer(*alias), self.credits.spend(to)));
        let posted = match payload.as_slice().filter(|_| length <= inline) {
            // SAFETY: it fits.
            Some(bytes) => unsafe {
                self.outlets[0].post(
                    index,
                    route,
                    Work::new(Operation::Send, Data::Inline(&[prefix().as_bytes(), header, bytes])),
                    None,
                )
            },
            None => {
                let Some(slot) = self.outgoing.free.pop() else { return false };
                let (head, rest) = self.outgoing.bytes(slot, length).split_at_mut(front);
                head[..size_of::<Prefix>()].copy_from_slice(prefix().as_bytes());
                head[size_of::<Prefix>()..].copy_from_slice(header);
                payload.read(rest);
                let data = Data::Registered(self.outgoing.slice(slot, length));
                // SAFETY: the slot is freed by its note.
                unsafe {
                    self.outlets[0].post(
                        index,
                        route,
                        Work::new(Operation::Send, data),
                        Some(Note::Packet(slot)),
                    )
                }
            }
        };
        self.counts.packets += 1;
        posted.map_err(|note| self.refused(to, note)).is_ok()
    }

    /// A peer's queue pair has refused a packet, so it has failed.
    #[cold]
    fn refused(&mut self, peer: Peer, note: Option<Note>) {
        self.free(note);
        self.give_up(peer, 0, Failure::Flushed);
    }

    #[inline]
    pub(super) fn take_packet(&mut self, arrival: Arrival, completion: &Completion) {
        let bytes = self.inlet.buffers.bytes(arrival.slot, arrival.length as usize);
        if let Ok((ticket, from, credits, packet)) = Prefix::parse(bytes)
            && let Some(state) = connection(&mut self.connections, from)
            && state.ours == Some(ticket)
            && state.qp.is_none_or(|qp| qp == completion.qp)
        {
            if self.credits.arrive(from, credits).is_err() {
                self.fail_for(from, "without a credit");
            } else if packet.is_empty() {
                // A probe, which has done its work by arriving.
                self.inlet.buffers.free.push(arrival.slot);
                return self.credits.consume(from);
            } else {
                state.is_awaited = false;
                return self.backlog.push_back((from, arrival));
            }
        } else if completion.outcome.is_ok()
            && let Some(sender) = self.outlets[0].peer_of(completion.qp)
        {
            self.fail_for(sender, "under another's name");
        }
        self.counts.strays += 1;
        self.credits.stray();
        self.inlet.buffers.free.push(arrival.slot);
    }

    #[cold]
    fn fail_for(&mut self, peer: Peer, offence: &str) {
        let detail =
            format!("it sent a packet {offence}; run the same version of Sinew on every rank");
        self.fail(peer, Fault::Malformed, detail);
    }

    /// Posts the buffers that are free, gives out credits for them, uses any first credits of ours, and probes.
    #[inline]
    pub fn restock(&mut self) {
        let posted = self.inlet.post(self.credits.is_short());
        if !self.starting.is_empty() {
            self.send_early();
        }
        if self.probe_at != Nanos::NEVER && sys::roughly_now() + Nanos::millis(20) >= self.probe_at
        {
            self.probe_awaited();
        }
        self.credits.replenish(posted);
        self.credits.tend(sys::now, |to, update| {
            self.wire_ups.push_back((to, WireUp::CreditUpdate(update)))
        });
    }

    /// Tells the engine of the transfers that have ended and the packets that have come. Returns whether
    /// it took them all.
    #[inline]
    pub fn deliver(&mut self, inbox: &mut impl Inbox) -> bool {
        self.report_jobs(inbox);
        while let Some(&(from, Arrival { slot, length })) = self.backlog.front() {
            let packet = self
                .inlet
                .buffers
                .bytes(slot, length as usize)
                .get(size_of::<Prefix>()..)
                .unwrap_or_default();
            match inbox.packet(from, packet, Foreign::EMPTY) {
                Intake::Later => return false,
                // The engine has just ended the peer's operations.
                Intake::Broken => {
                    self.stop_transfers(from);
                    self.fail(from, Fault::Malformed, String::new());
                }
                Intake::Taken | Intake::Enough => {}
            }
            self.backlog.pop_front();
            self.inlet.buffers.free.push(slot);
            self.credits.consume(from);
        }
        true
    }

    /// Whether any packet is not known to have reached the peer's card.
    pub fn has_undelivered(&mut self, peer: Peer) -> bool {
        let Some(state) = connection(&mut self.connections, peer) else { return false };
        match (&state.route, &state.early) {
            (Some(route), None) => {
                self.outlets[0].open(route, Flow { peer, transfers: false }).0 > 0
            }
            (_, early) => early.as_ref().is_some_and(|early| !early.is_empty()),
        }
    }

    /// Whether the peer's card has all our packets, or its loss has been reported. Call it, and poll, until then.
    pub fn is_delivered(&mut self, peer: Peer) -> bool {
        let Some(state) = connection(&mut self.connections, peer) else { return true };
        if state.has_failed {
            return false;
        }
        // Once it has our close packet it may go, and its card with it.
        state.is_awaited = false;
        let flow = Flow { peer, transfers: false };
        if state.route.as_ref().is_some_and(|route| self.outlets[0].open(route, flow).1 > 0) {
            self.probe(peer);
        }
        !self.has_undelivered(peer)
    }
}
