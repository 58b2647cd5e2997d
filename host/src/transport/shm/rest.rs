//! Which rings are polled, and going to sleep.
//!
//! A ring at rest has its bell armed, so its writer wakes us through the socket. That keeps the
//! cost of a poll in proportion to the peers that are talking.

use super::{Shm, barrier};
use sinew_core::{Nanos, Peer};

/// A ring that brings nothing for this long is put to rest.
const IDLE: Nanos = Nanos::millis(50);
/// So few rings cost less to poll than to wake.
const ALWAYS_POLLED: usize = 2;

impl Shm {
    fn swap(&mut self, first: usize, second: usize) {
        self.inbound.swap(first, second);
        for place in [first, second] {
            self.links[self.inbound[place].peer.index()].inbound = place as u32;
        }
    }

    /// Polls the peer's ring from now on, if there is one.
    #[cold]
    pub(super) fn rouse(&mut self, peer: Peer) {
        let place = self.links[peer.index()].inbound as usize;
        let Some(inbound) = self.inbound.get_mut(place).filter(|inbound| !inbound.broken) else {
            return;
        };
        inbound.reader.control().reader_bell().disarm(self.light);
        if place >= self.polled {
            inbound.swept_at = inbound.reader.count().wrapping_sub(1);
            self.swap(place, self.polled);
            self.polled += 1;
        }
    }

    pub(super) fn rest(&mut self, peer: Peer) {
        let place = self.links[peer.index()].inbound as usize;
        if place < self.polled {
            self.polled -= 1;
            self.swap(place, self.polled);
        }
    }

    pub fn rest_idle_rings(&mut self, now: Nanos) {
        if now - self.swept < IDLE || self.polled <= ALWAYS_POLLED {
            return;
        }
        self.swept = now;
        let before = self.polled;
        for place in (0..before).rev() {
            let inbound = &mut self.inbound[place];
            let idle = std::mem::replace(&mut inbound.swept_at, inbound.reader.count())
                == inbound.reader.count();
            // Our ring to ourselves has no socket to be woken through.
            if idle && inbound.line.socket.is_some() {
                inbound.reader.control().reader_bell().arm();
                let peer = inbound.peer;
                self.rest(peer);
            }
        }
        let fenced = self.polled == before || !self.light || barrier::issue();
        for place in self.polled..before {
            if !fenced || self.inbound[place].reader.is_ready() {
                self.rouse(self.inbound[place].peer);
            }
        }
    }

    #[cold]
    pub(super) fn note_blocked(&mut self, peer: Peer) {
        if let Some(outbound) =
            self.links[peer.index()].outbound.as_mut().filter(|outbound| !outbound.is_blocked)
        {
            outbound.is_blocked = true;
            self.blocked.push(peer);
        }
    }

    /// Returns how long it is safe to sleep.
    pub(super) fn arm_bells(&mut self) -> Nanos {
        self.inbound[..self.polled]
            .iter()
            .for_each(|inbound| inbound.reader.control().reader_bell().arm());
        let blocked =
            self.blocked.iter().filter_map(|peer| self.links[peer.index()].outbound.as_ref());
        blocked.for_each(|outbound| outbound.writer.control().writer_bell().arm());
        let fenced = !self.light || barrier::issue();
        let retrying = std::mem::take(&mut self.retrying);
        if fenced && !retrying { Nanos::NEVER } else { Nanos::millis(1) }
    }

    pub fn disarm(&mut self) {
        self.inbound[..self.polled]
            .iter()
            .for_each(|inbound| inbound.reader.control().reader_bell().disarm(self.light));
        for peer in self.blocked.drain(..) {
            if let Some(outbound) = &mut self.links[peer.index()].outbound {
                outbound.is_blocked = false;
                outbound.writer.control().writer_bell().disarm(self.light);
            }
        }
    }
}
