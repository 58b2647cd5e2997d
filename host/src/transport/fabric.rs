//! Takes each call of the engine's to the transport of its peer.

use super::Transports;
use sinew_base::transport::{Loss, Packet, Transport, route};
use sinew_core::access::{Key, Rights, Window};
use sinew_core::engine::{Carry, Fabric, Fault, Inbox, Part, Transfer};
use sinew_core::memory::{Foreign, ReceiveBuffer, Segment, SendBuffer};
use sinew_core::proto::{Pace, Protocol, Table};
use sinew_core::ring::ClaimState;
use sinew_core::route::Lane;
use sinew_core::table::Handle;
use sinew_core::wire::{Header, Region};
use sinew_core::{Nanos, Peer};

impl Transports {
    #[inline(always)]
    fn is_on_shm(&self, peer: Peer) -> bool {
        matches!(self.routes.get(peer.index()), Some(Some(Lane::Shm)))
    }

    /// The lane to `peer`. If it has none, the next poll reports it as lost.
    #[inline]
    fn lane_or_lose(&mut self, peer: Peer) -> Option<Lane> {
        self.ready_lane(peer).or_else(|| self.route_or_lose(peer))
    }

    #[cold]
    fn route_or_lose(&mut self, peer: Peer) -> Option<Lane> {
        let why = match self.route(peer) {
            Ok(Some(lane)) => return Some(lane),
            _ if self.unreachable.iter().any(|loss| loss.peer == peer) => return None,
            Ok(None) => route::explain(&self.context, peer, None),
            Err(error) => error.to_string(),
        };
        self.unreachable.push(Loss::new(peer, Fault::Unreachable, why));
        self.network.is_hot = true;
        None
    }

    #[inline(never)]
    fn send_otherwise<H: Header>(&mut self, packet @ Packet { to, .. }: Packet<'_, H>) -> bool {
        let lane = match self.lane_or_lose(to) {
            None => return false,
            Some(Lane::Shm) => return self.shm.send(Lane::Shm, packet, false),
            Some(lane) => lane,
        };
        // The first packet of a burst goes at once. Those behind it share a system call.
        let may_delay =
            self.may_hold && self.network.has_sockets && self.burst.replace(to) == Some(to);
        if !may_delay {
            self.release();
        }
        self.is_batching = may_delay;
        let Some(mut transport) = self.network.activate(lane) else { return false };
        // An MPI hears that a peer is unreachable only from a send that fails, so that must not have ended by then.
        if !self.context.is_rank(to) && !transport.has_answered(to) && self.context.is_of_job(to) {
            transport.connect(lane, to);
            return false;
        }
        transport.send(lane, packet, may_delay)
    }

    #[inline(never)]
    fn connect_otherwise(&mut self, peer: Peer) {
        if let Some(lane) = self.lane_or_lose(peer) {
            self.with(peer, |transport| transport.connect(lane, peer));
        }
    }

    #[inline(never)]
    fn table_otherwise(&mut self, to: Peer, data: &SendBuffer) -> &Table {
        let tables = self.lane_or_lose(to).and_then(|lane| self.tables[lane as usize].as_ref());
        match tables {
            Some(tables) => &tables[self.shm.kind_for(to, data)],
            None => self.shm.table_for(to, data),
        }
    }

    #[inline(never)]
    fn poll_network(&mut self, inbox: &mut impl Inbox) {
        let is_card_alone = !self.network.has_sockets && self.unreachable.is_empty();
        let is_done = is_card_alone
            && self.network.with_card(
                true,
                #[inline(always)]
                |card| card.poll_briefly(inbox),
            );
        if !is_done {
            self.poll_each_transport(inbox);
        }
    }

    #[inline(never)]
    fn transfer_otherwise(&mut self, peer: Peer, request: Handle, transfer: Transfer) -> bool {
        let block = transfer.memory().and_then(|memory| self.shm.heap.block_of(memory));
        self.with(peer, |it| it.transfer(peer, request, transfer, block)) == Some(true)
    }

    #[inline(never)]
    fn poll_each_transport(&mut self, inbox: &mut impl Inbox) {
        let known = self.losses.len();
        self.release();
        self.burst = None;
        for loss in self.unreachable.drain(..) {
            inbox.lost(loss.peer, loss.fault);
            self.losses.push(loss);
        }
        if self.network.needs_events() {
            self.poll_events(Nanos(0));
        }
        self.network.poll(inbox, &mut self.losses);
        for loss in &self.losses[known..] {
            loss.log(&self.context);
        }
    }
}

// SAFETY: each transport promises the same.
unsafe impl Fabric for Transports {
    #[inline]
    fn send<H: Header>(&mut self, to: Peer, header: &H, payload: SendBuffer, carry: Carry) -> bool {
        match self.is_on_shm(to) {
            true => self.shm.send(Lane::Shm, Packet { to, header, payload, carry }, false),
            false => self.send_otherwise(Packet { to, header, payload, carry }),
        }
    }

    #[inline(always)]
    fn send_bytes<H: Header>(&mut self, to: Peer, header: &H, data: &[u8], carry: Carry) -> bool {
        // Only a peer on shared memory has a ring, so there is no need to look its lane up first.
        self.shm.send_inline(Lane::Shm, Packet { to, header, payload: data, carry })
    }

    #[inline(always)]
    fn post_bytes<H: Header>(&mut self, to: Peer, header: &H, data: &[u8]) -> bool {
        let Some(lane) = self.ready_lane(to).filter(|lane| lane.is_card()) else { return false };
        let packet = Packet { to, header, payload: data, carry: Carry::Copied };
        self.network.with_card(
            false,
            #[inline(always)]
            |card| card.send_inline(lane, packet),
        )
    }

    #[inline(always)]
    fn poll(&mut self, inbox: &mut impl Inbox) {
        self.polls = self.polls.wrapping_add(1);
        if self.polls == 0 {
            self.poll_events_if_due();
        }
        self.shm.poll(inbox, &mut self.losses);
        if self.network.is_hot {
            self.poll_network(inbox);
        }
    }

    #[inline(always)]
    fn peek(&mut self, take: impl FnOnce(Peer, &[u8], Foreign<'_>) -> bool) {
        // It counts as a poll, and leaves the one that asks for events to `poll`.
        if self.polls < u8::MAX && !self.network.is_hot {
            self.polls += 1;
            self.shm.peek(take);
        }
    }

    #[inline]
    fn table(&mut self, to: Peer, data: &SendBuffer) -> &Table {
        match self.is_on_shm(to) {
            true => self.shm.table_for(to, data),
            false => self.table_otherwise(to, data),
        }
    }

    #[inline]
    fn choose(&mut self, to: Peer, data: &SendBuffer, pace: Pace) -> Option<Protocol> {
        self.shm.choose(to, data, pace)
    }

    #[inline(always)]
    fn expect(&mut self, from: Peer) {
        match self.is_on_shm(from) {
            true => self.shm.connect(Lane::Shm, from),
            false => self.connect_otherwise(from),
        }
    }

    fn wake(&mut self, peer: Peer) {
        self.shm.wake(peer);
    }

    fn share(&mut self, peer: Peer, key: Key, memory: Segment, rights: Rights) -> Option<Window> {
        self.with(peer, |transport| transport.share(peer, key, memory, rights))?
    }

    fn expose(&mut self, peer: Peer, request: Handle, data: &SendBuffer) -> Option<Region> {
        let memory = data.contiguous().map(|base| Segment { base, length: data.len() });
        let block =
            memory.filter(|_| !self.is_on_shm(peer)).and_then(|it| self.shm.heap.block_of(it));
        self.with(peer, |transport| transport.expose(peer, request, data, block))?
    }

    #[inline(always)]
    fn transfer(&mut self, peer: Peer, request: Handle, transfer: Transfer) -> bool {
        match self.ready_lane(peer) {
            Some(Lane::Shm) => false,
            Some(lane) if lane.is_connected() => {
                self.network.with_card(
                    false,
                    #[inline(always)]
                    |card| card.access_at_once(peer, request, transfer),
                ) || self.transfer_otherwise(peer, request, transfer)
            }
            _ => self.transfer_otherwise(peer, request, transfer),
        }
    }

    fn read(&mut self, peer: Peer, parts: &[Part<ReceiveBuffer>]) -> bool {
        // A process id is reused once its owner is gone, so we must have polled its socket recently.
        self.poll_events_if_due();
        self.shm.read(peer, parts)
    }

    fn write(&mut self, receiver: Peer, parts: &[Part<SendBuffer>]) {
        self.poll_events_if_due();
        self.shm.write(receiver, parts);
    }

    fn leads(&self, peer: Peer) -> Option<bool> {
        Some(self.shm.leads(peer))
    }

    fn offer(&mut self, sender: Peer, slot: u32) -> Option<u32> {
        self.shm.offer(sender, slot)
    }

    fn offer_state(&mut self, sender: Peer, ticket: u32, withdraw: bool) -> ClaimState {
        self.shm.offer_state(sender, ticket, withdraw)
    }
}

impl sinew_rdma::offload::Worker for Transports {
    fn remind_at(&mut self, time: Nanos) {
        Transports::remind_at(self, time);
    }

    fn each_transport(&self, visit: impl FnMut(&mut dyn Transport)) {
        self.network.each_used(visit);
    }
}
