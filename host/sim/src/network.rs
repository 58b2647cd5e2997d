//! Every node has one link to one switch, whose ports have queues of finite size.

use crate::options::Network;
use fastrand::Rng;
use sinew_core::Nanos;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::rc::Rc;

/// Ethernet's, IP's and UDP's bytes around a datagram.
const FRAMING: u64 = 66;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Datagram {
    Unicast(Box<[u8]>),
    /// With its group.
    Multicast(u32, Rc<[u8]>),
}

impl Datagram {
    fn on_wire(&self) -> u64 {
        match self {
            Datagram::Unicast(bytes) => FRAMING + bytes.len() as u64,
            Datagram::Multicast(_, bytes) => FRAMING + bytes.len() as u64,
        }
    }
}

#[derive(Default)]
struct Port {
    /// When the node's link has sent all that it was given.
    sent_by: Nanos,
    /// Datagrams on their way to this port, by time and then by the order of their sending.
    coming: BinaryHeap<Reverse<(Nanos, u64, Datagram)>>,
    /// Datagrams in the port's queue, each with when the node has it.
    queued: VecDeque<(Nanos, Datagram)>,
}

pub(crate) struct Switch {
    network: Network,
    ports: Vec<Port>,
    rng: Rng,
    /// How many datagrams it has carried, which orders those that arrive at one moment.
    carried: u64,
    pub overflowed: u64,
    /// The bytes on all links, towards the switch and from it.
    pub traffic: [u64; 2],
}

impl Switch {
    pub fn new(network: Network, nodes: usize, seed: u64) -> Switch {
        let (ports, rng) = ((0..nodes).map(|_| Port::default()).collect(), Rng::with_seed(seed));
        Switch { network, ports, rng, carried: 0, overflowed: 0, traffic: [0; 2] }
    }

    fn time_of(&self, bytes: u64) -> Nanos {
        let gap = self.network.gap.unwrap_or_default();
        Nanos(bytes.saturating_mul(1000) / self.network.bandwidth.max(1)).max(gap)
    }

    fn happens(&mut self, chance: f64) -> bool {
        chance > 0.0 && (self.rng.u64(..) as f64) < chance * u64::MAX as f64
    }

    /// The datagram crosses its sender's link once, and the switch copies it to each of `targets`.
    pub fn send(&mut self, now: Nanos, from: usize, targets: &[usize], datagram: &Datagram) {
        let left = self.ports[from].sent_by.max(now) + self.time_of(datagram.on_wire());
        self.ports[from].sent_by = left;
        self.traffic[0] += datagram.on_wire();
        let is_cut = self.network.partition.as_ref().is_some_and(|time| time.contains(&left));
        let half = self.ports.len() / 2;
        for &to in targets.iter().filter(|&&to| !is_cut || (from < half) == (to < half)) {
            for _ in 0..1 + u8::from(self.happens(self.network.duplicate)) {
                self.forward(left, to, datagram.clone());
            }
        }
    }

    fn forward(&mut self, left: Nanos, to: usize, mut datagram: Datagram) {
        let multicast_loss =
            self.network.multicast_loss.filter(|_| matches!(datagram, Datagram::Multicast(..)));
        if self.happens(multicast_loss.unwrap_or(self.network.loss)) {
            return;
        }
        if self.happens(self.network.corrupt) {
            // Multicast relies on the link's own checksum, so there damage is loss.
            let Datagram::Unicast(bytes) = &mut datagram else { return };
            let at = self.rng.u64(..bytes.len() as u64) as usize;
            match self.rng.u8(..9) {
                8 => *bytes = bytes[..at].into(),
                bit => bytes[at] ^= 1 << bit,
            }
        }
        let mut arrival = left + self.network.latency;
        if self.happens(self.network.reorder) {
            arrival = arrival + Nanos(self.rng.u64(..=self.network.latency.0.saturating_mul(20)));
        }
        self.carried += 1;
        self.ports[to].coming.push(Reverse((arrival, self.carried, datagram)));
    }

    /// When something next happens at a node's port.
    pub fn next(&self, node: usize) -> Nanos {
        let port = &self.ports[node];
        let coming = port.coming.peek().map_or(Nanos::NEVER, |first| first.0.0);
        port.queued.front().map_or(coming, |first| first.0.min(coming))
    }

    /// The next datagram that has reached the node by `now`.
    pub fn take(&mut self, node: usize, now: Nanos) -> Option<Datagram> {
        while self.ports[node].coming.peek().is_some_and(|first| first.0.0 <= now) {
            let Reverse((time, _, datagram)) = self.ports[node].coming.pop()?;
            let start = self.ports[node].queued.back().map_or(time, |last| last.0.max(time));
            if start - time > self.time_of(self.network.queue as u64) {
                self.overflowed += 1;
            } else {
                let done = start + self.time_of(datagram.on_wire());
                self.traffic[1] += datagram.on_wire();
                self.ports[node].queued.push_back((done, datagram));
            }
        }
        let queued = &mut self.ports[node].queued;
        queued.front().filter(|first| first.0 <= now)?;
        queued.pop_front().map(|first| first.1)
    }
}
