//! Which rings are polled, and going to sleep.
//!
//! A ring at rest has its bell armed, so its writer wakes us through the socket.

use super::{NOWHERE, Shm, barrier};
use crate::sys::local;
use sinew_core::ring::Bell;
use sinew_core::{Nanos, Peer};

impl Shm {
    pub(super) fn swap(&mut self, first: usize, second: usize) {
        self.inbound.swap(first, second);
        for place in [first, second] {
            self.neighbours[self.inbound[place].peer.index()].inbound = place as u32;
        }
    }

    pub(super) fn remove_inbound(&mut self, peer: Peer) {
        if self.inbound(peer).is_some() {
            self.rest(peer);
            self.swap(self.place(peer), self.inbound.len() - 1);
            self.inbound.pop();
            self.neighbours[peer.index()].inbound = NOWHERE;
        }
    }

    /// Polls the peer's ring from now on, if there is one.
    #[cold]
    pub(super) fn rouse(&mut self, peer: Peer) {
        let place = self.place(peer);
        let Some(inbound) = self.inbound.get_mut(place).filter(|it| !it.broken) else { return };
        inbound.reader.control().reader_bell.disarm(self.light);
        if place >= self.polled {
            inbound.swept_at = inbound.reader.count().wrapping_sub(1);
            self.swap(place, self.polled);
            self.polled += 1;
        }
    }

    pub(super) fn rest(&mut self, peer: Peer) {
        if self.place(peer) < self.polled {
            self.polled -= 1;
            self.swap(self.place(peer), self.polled);
        }
    }

    pub fn rest_idle_rings(&mut self, now: Nanos) {
        let before = self.polled;
        if !self.sweep.begin(now, before) {
            return;
        }
        for place in (0..before).rev() {
            let inbound = &mut self.inbound[place];
            let (peer, count) = (inbound.peer, inbound.reader.count());
            let is_idle = std::mem::replace(&mut inbound.swept_at, count) == count;
            // Our ring to ourselves has no socket to be woken through. One that is lent is soon given back.
            if is_idle && inbound.link.socket.is_some() {
                inbound.reader.control().reader_bell.arm();
                self.rest(peer);
            }
        }
        let is_fenced = self.polled == before || !self.light || barrier::issue();
        for place in self.polled..before {
            if !is_fenced || self.inbound[place].reader.is_ready() {
                self.rouse(self.inbound[place].peer);
            }
        }
    }

    #[cold]
    pub(super) fn note_blocked(&mut self, peer: Peer) {
        if !self.blocked.contains(&peer) {
            self.blocked.push(peer);
        }
    }

    /// Those of the rings and queues that we poll, and of those that we wait for room in.
    pub(super) fn bells(&self) -> impl Iterator<Item = &Bell> {
        let polled = self.inbound[..self.polled].iter().map(|it| &*it.reader.control().reader_bell);
        let blocked = self.blocked.iter().filter_map(|&peer| self.outbound(peer));
        let queues = self.segments.all.iter().map(|it| &*it.reader.queue().head().bell);
        polled.chain(queues).chain(blocked.map(|outbound| &*outbound.writer.control().writer_bell))
    }

    pub fn disarm(&mut self) {
        for bell in self.bells() {
            bell.disarm(self.light);
        }
        self.blocked.clear();
    }

    /// Any event on its sockets ends a sleep, so where there is no other way a call and a hang-up will do.
    #[inline(never)]
    pub fn wake(&self, peer: Peer) {
        match self.rings(peer).next() {
            Some((_, link)) => link.wake(),
            None => self.wake_without_ring(peer),
        }
    }

    #[cold]
    #[inline(never)]
    fn wake_without_ring(&self, peer: Peer) {
        if let Some(doorbell) = self.doorbell(peer) {
            return doorbell.ring();
        }
        let id = self.context.contact(peer).header.id.get();
        match self.segments.doorbell(id) {
            Some(doorbell) => doorbell.ring(),
            None => drop(local::connect(id)),
        }
    }
}
