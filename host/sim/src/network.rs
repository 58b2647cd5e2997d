//! Every node has one link to one switch, whose ports have queues of finite size.

use fastrand::Rng;
use sinew_core::Nanos;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::ops::Range;
use std::rc::Rc;

/// Ethernet's, IP's and UDP's bytes around a datagram.
const FRAMING: u64 = 66;

/// What the network is like. Each chance is per datagram, from 0 to 1.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Network {
    /// From one node to another, with empty queues.
    pub latency: Nanos,
    /// Of each link, in megabytes per second.
    pub bandwidth: u64,
    /// The least time that a link takes over a datagram, however short.
    pub gap: Nanos,
    /// The bytes that may wait at the switch for one node. More are dropped.
    pub queue: u64,
    /// The chance of vanishing.
    pub loss: f64,
    /// The same for each receiver of a multicast packet, if it differs.
    pub multicast_loss: Option<f64>,
    /// The chance of arriving twice.
    pub duplicate: f64,
    /// The chance of being held up for as much as twenty latencies.
    pub reorder: f64,
    /// The chance of having a bit flipped, or of being cut short.
    pub corrupt: f64,
    /// While nothing passes between the lower and the upper half of the nodes.
    pub partition: Range<Nanos>,
}

impl Default for Network {
    /// 100 Gbit/s Ethernet with no faults.
    fn default() -> Network {
        Network {
            latency: Nanos::micros(2),
            bandwidth: 12_500,
            gap: Nanos(0),
            queue: 256 << 10,
            loss: 0.0,
            multicast_loss: None,
            duplicate: 0.0,
            reorder: 0.0,
            corrupt: 0.0,
            partition: Nanos(0)..Nanos(0),
        }
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Datagram {
    Unicast(Box<[u8]>),
    /// With its group.
    Multicast(u32, Rc<[u8]>),
}

impl Datagram {
    fn on_wire(&self) -> u64 {
        FRAMING
            + match self {
                Datagram::Unicast(bytes) => bytes.len() as u64,
                Datagram::Multicast(_, bytes) => bytes.len() as u64,
            }
    }
}

#[derive(Default)]
struct Attachment {
    /// When the node's link has sent all that it was given.
    sent_by: Nanos,
    /// Datagrams on their way to this port, by time and then by the order of their sending.
    coming: BinaryHeap<Reverse<(Nanos, u64, Datagram)>>,
    /// Datagrams in the port's queue, each with when the node has it.
    queued: VecDeque<(Nanos, Datagram)>,
}

pub(crate) struct Switch {
    network: Network,
    ports: Vec<Attachment>,
    rng: Rng,
    pub carried: u64,
    pub overflowed: u64,
    /// The bytes on all links, towards the switch and from it.
    pub traffic: [u64; 2],
}

impl Switch {
    pub fn new(network: Network, nodes: usize, seed: u64) -> Switch {
        Switch {
            network,
            ports: (0..nodes).map(|_| Attachment::default()).collect(),
            rng: Rng::with_seed(seed),
            carried: 0,
            overflowed: 0,
            traffic: [0; 2],
        }
    }

    fn time_of(&self, bytes: u64) -> Nanos {
        Nanos(bytes.saturating_mul(1000) / self.network.bandwidth.max(1)).max(self.network.gap)
    }

    fn happens(&mut self, chance: f64) -> bool {
        chance > 0.0 && (self.rng.u64(..) as f64) < chance * u64::MAX as f64
    }

    /// The datagram crosses its sender's link once, and the switch copies it to each of `targets`.
    pub fn send(
        &mut self,
        now: Nanos,
        from: usize,
        targets: impl Iterator<Item = usize>,
        datagram: &Datagram,
    ) {
        let left = self.ports[from].sent_by.max(now) + self.time_of(datagram.on_wire());
        self.ports[from].sent_by = left;
        self.traffic[0] += datagram.on_wire();
        let (half, is_cut) = (self.ports.len() / 2, self.network.partition.contains(&left));
        for to in targets.filter(|&to| !is_cut || (from < half) == (to < half)) {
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
        let latency = self.network.latency;
        let delay = if self.happens(self.network.reorder) {
            self.rng.u64(..=latency.0.saturating_mul(20))
        } else {
            0
        };
        self.carried += 1;
        self.ports[to].coming.push(Reverse((
            left + latency + Nanos(delay),
            self.carried,
            datagram,
        )));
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
            if start - time > self.time_of(self.network.queue) {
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
