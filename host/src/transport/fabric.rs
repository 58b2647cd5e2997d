//! Takes each call of the engine's to the transport of its peer.

use super::Lanes;
use sinew_base::transport::{Loss, Transport, route};
use sinew_core::access::{Key, Rights, Window};
use sinew_core::engine::{Carry, Fabric, Fault, Inbox, Part, Transfer};
use sinew_core::memory::{ReceiveBuffer, Segment, SendBuffer};
use sinew_core::proto::Table;
use sinew_core::ring::ClaimState;
use sinew_core::route::Lane;
use sinew_core::table::Handle;
use sinew_core::wire::{Header, Region};
use sinew_core::{Nanos, Peer};

impl Lanes {
    #[inline(always)]
    fn is_on_shm(&self, peer: Peer) -> bool {
        matches!(self.routes.get(peer.index()), Some(Some(Lane::Shm)))
    }

    /// The lane to `peer`. If it has none, the next poll reports it as lost.
    #[inline]
    fn lane_or_lose(&mut self, peer: Peer) -> Option<Lane> {
        self.routes.get(peer.index()).copied().flatten().or_else(|| self.route_or_lose(peer))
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
    fn send_otherwise<H: Header>(
        &mut self,
        to: Peer,
        header: &H,
        payload: SendBuffer,
        carry: Carry,
    ) -> bool {
        let lane = match self.lane_or_lose(to) {
            None => return false,
            Some(Lane::Shm) => return self.shm.send(Lane::Shm, to, header, payload, carry),
            Some(lane) => lane,
        };
        // The first packet of a burst goes at once. Those behind it share a system call.
        let may_delay =
            self.may_hold && self.network.has_sockets && self.burst.replace(to) == Some(to);
        if self.is_batching && !may_delay {
            self.end_batch();
        }
        let Some(mut transport) = self.network.activate(lane) else { return false };
        if may_delay && !std::mem::replace(&mut self.is_batching, true) {
            transport.batch(true);
        }
        transport.send(lane, to, header, payload, carry)
    }

    #[inline(never)]
    fn send_directly<H: Header>(
        &mut self,
        to: Peer,
        header: &H,
        payload: &[u8],
        carry: Carry,
    ) -> bool {
        let lane = self.routes.get(to.index()).copied().flatten();
        let Some(lane) = lane.filter(|lane| self.network.direct.intersects(lane.flags())) else {
            return false;
        };
        self.network
            .activate(lane)
            .is_some_and(|mut transport| transport.send_inline(lane, to, header, payload, carry))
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
            Some(tables) => &tables[self.shm.kind_for(to, data) as usize],
            None => self.shm.table_for(to, data),
        }
    }

    #[inline(never)]
    fn poll_network(&mut self, inbox: &mut impl Inbox) {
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
unsafe impl Fabric for Lanes {
    #[inline]
    fn send<H: Header>(&mut self, to: Peer, header: &H, payload: SendBuffer, carry: Carry) -> bool {
        match self.is_on_shm(to) {
            true => self.shm.send(Lane::Shm, to, header, payload, carry),
            false => self.send_otherwise(to, header, payload, carry),
        }
    }

    #[inline(always)]
    fn send_bytes<H: Header>(
        &mut self,
        to: Peer,
        header: &H,
        payload: &[u8],
        carry: Carry,
    ) -> bool {
        // Only a peer on shared memory has a ring, so there is no need to look its lane up first.
        self.shm.send_inline(Lane::Shm, to, header, payload, carry)
            || self.send_directly(to, header, payload, carry)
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

    #[inline]
    fn table(&mut self, to: Peer, data: &SendBuffer) -> &Table {
        if self.is_on_shm(to) {
            self.shm.table_for(to, data)
        } else {
            self.table_otherwise(to, data)
        }
    }

    #[inline(always)]
    fn expect(&mut self, from: Peer) {
        if self.is_on_shm(from) {
            self.shm.connect(Lane::Shm, from)
        } else {
            self.connect_otherwise(from)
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
        let block = memory
            .filter(|_| !self.is_on_shm(peer))
            .and_then(|memory| self.shm.heap.block_of(memory));
        self.with(peer, |transport| transport.expose(peer, request, data, block))?
    }

    #[inline]
    fn transfer(&mut self, peer: Peer, request: Handle, transfer: Transfer) -> bool {
        !self.is_on_shm(peer) && {
            let block = transfer.memory().and_then(|memory| self.shm.heap.block_of(memory));
            self.with(peer, |transport| transport.transfer(peer, request, transfer, block))
                == Some(true)
        }
    }

    fn read(&mut self, peer: Peer, parts: &[Part<ReceiveBuffer>]) -> bool {
        // A process id is reused once its owner is gone, so we must have polled its socket recently.
        self.poll_events_if_due();
        self.with(peer, |transport| transport.read(peer, parts)) == Some(true)
    }

    fn write(&mut self, receiver: Peer, parts: &[Part<SendBuffer>]) {
        self.poll_events_if_due();
        self.with(receiver, |transport| transport.write(receiver, parts));
    }

    fn leads(&self, peer: Peer) -> Option<bool> {
        if self.context.is_rank(peer) {
            None
        } else {
            self.context.entry(peer).map(|entry| entry.leads())
        }
    }

    fn offer(&mut self, sender: Peer, slot: u32) -> Option<u32> {
        self.with(sender, |transport| transport.offer(sender, slot))?
    }

    fn offer_state(&mut self, sender: Peer, ticket: u32, withdraw: bool) -> ClaimState {
        self.with(sender, |transport| transport.offer_state(sender, ticket, withdraw))
            .unwrap_or(ClaimState::Void)
    }
}

impl sinew_rdma::offload::Worker for Lanes {
    fn remind_at(&mut self, time: Nanos) {
        Lanes::remind_at(self, time);
    }

    fn each_transport(&self, visit: impl FnMut(&mut dyn Transport)) {
        self.network.each_used(visit);
    }
}
