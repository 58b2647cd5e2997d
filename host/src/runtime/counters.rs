//! What has been sent, received and dropped, for each peer and each lane.

use super::Driver;
use crate::coll::Group;
use sinew_base::Report;
use sinew_core::Peer;
use sinew_core::engine::Fault;
use sinew_core::proto::Protocol;
use sinew_rdma::offload::History;
use std::collections::BTreeMap;
use std::iter::zip;

/// The traffic of one endpoint or one lane. Messages are those of every kind, the library's own too.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Such as `shm`.
    pub lane: &'static str,
    /// Messages that have begun to leave.
    pub messages_sent: u64,
    /// Their bytes, and those of our puts that are among the `accesses`.
    pub bytes_sent: u64,
    /// Messages that have begun to arrive.
    pub messages_received: u64,
    /// Their bytes, and those of our gets that are among the `accesses`.
    pub bytes_received: u64,
    /// One-sided accesses that went as packets or through a card. Direct ones are not counted.
    pub accesses: u64,
    /// Datagrams or TCP segments that were sent again.
    pub retransmissions: u64,
    /// The messages sent, by the name of their protocol.
    pub protocols: BTreeMap<&'static str, u64>,
    /// For `mcast` and `mlx5`, which count as lanes: how their bytes got to their places.
    pub offloaded: BTreeMap<&'static str, u64>,
    /// What came and was dropped, by reason. Only reasons that have occurred are listed.
    pub drops: BTreeMap<&'static str, u64>,
}

/// Counts by name.
type Tally = BTreeMap<&'static str, u64>;

fn tally(into: &mut Tally, counts: impl IntoIterator<Item = (&'static str, u64)>) {
    for (name, count) in counts.into_iter().filter(|count| count.1 > 0) {
        *into.entry(name).or_default() += count;
    }
}

impl Counters {
    fn of(lane: &'static str) -> Counters {
        Counters { lane, ..Counters::default() }
    }

    pub(super) fn add_to(self, lanes: &mut BTreeMap<&'static str, Counters>) {
        let sum = lanes.entry(self.lane).or_insert(Counters::of(self.lane));
        sum.messages_sent += self.messages_sent;
        sum.messages_received += self.messages_received;
        sum.bytes_sent = sum.bytes_sent.wrapping_add(self.bytes_sent);
        sum.bytes_received = sum.bytes_received.wrapping_add(self.bytes_received);
        sum.accesses += self.accesses;
        sum.retransmissions += self.retransmissions;
        tally(&mut sum.protocols, self.protocols);
        tally(&mut sum.offloaded, self.offloaded);
        tally(&mut sum.drops, self.drops);
    }

    fn row(&self, peer: String) -> Vec<String> {
        let list = |tallies: &[&Tally]| {
            let all = tallies.iter().copied().flatten();
            Vec::from_iter(all.map(|(name, count)| format!("{name} {count}"))).join(", ")
        };
        let mut row = vec![self.lane.into(), peer];
        row.extend([self.messages_sent, self.bytes_sent].map(|count| count.to_string()));
        row.extend([self.messages_received, self.bytes_received].map(|count| count.to_string()));
        row.extend([self.accesses, self.retransmissions].map(|count| count.to_string()));
        row.extend([list(&[&self.protocols, &self.offloaded]), list(&[&self.drops])]);
        row
    }
}

impl Driver {
    pub fn counters(&self, peer: Peer) -> Counters {
        let lanes = self.engine.fabric();
        let traffic = self.engine.traffic(peer).copied().unwrap_or_default();
        let mut counters = Counters {
            lane: lanes.name(peer),
            messages_sent: traffic.sent.iter().sum(),
            bytes_sent: traffic.bytes_sent,
            messages_received: traffic.received,
            bytes_received: traffic.bytes_received,
            accesses: traffic.accesses,
            retransmissions: lanes.retransmitted(peer),
            ..Counters::default()
        };
        tally(&mut counters.protocols, Protocol::ALL.iter().map(|it| it.name()).zip(traffic.sent));
        let unhandled = self.peers.states.get(&peer).map_or(0, |state| state.unhandled);
        let is_malformed = self.engine.fault(peer) == Some(Fault::Malformed);
        tally(&mut counters.drops, [("no handler", unhandled), ("malformed", is_malformed.into())]);
        tally(&mut counters.drops, [("access denied", traffic.denied.into())]);
        counters
    }

    fn active_peers(&self) -> impl Iterator<Item = Peer> {
        let others = self.context.connections(Peer::UNKNOWN).others();
        let is_active = |&peer: &Peer| {
            self.engine.traffic(peer).is_some() && self.engine.fabric().lane(peer).is_some()
        };
        self.context.address_table().peers().chain(others).filter(is_active)
    }

    fn offload_counters(&self) -> [Counters; 2] {
        let History { packets, writes, .. } = *self.offloads.borrow();
        let [mut mcast, mut mlx5] = ["mcast", "mlx5"].map(Counters::of);
        (mcast.messages_sent, mcast.bytes_sent) = (packets.sent, packets.bytes_sent);
        (mcast.messages_received, mcast.accesses) = (packets.received, packets.repairs);
        mcast.bytes_received = packets.bytes_in_place + packets.bytes_copied;
        tally(&mut mcast.protocols, [("staged", packets.staged), ("zero-copy", packets.zero_copy)]);
        let bytes = [packets.bytes_in_place, packets.bytes_copied, packets.bytes_repaired];
        let names = ["bytes in place", "bytes copied", "bytes repaired"];
        tally(&mut mcast.offloaded, zip(names, bytes));
        tally(&mut mcast.drops, [("duplicate", packets.duplicates), ("foreign", packets.foreign)]);
        (mlx5.messages_sent, mlx5.bytes_sent) = (writes.count, writes.bytes);
        let transposed = [("tiles by the card", writes.tiles), ("bytes copied", writes.copied)];
        tally(&mut mlx5.offloaded, transposed);
        [mcast, mlx5]
    }

    pub fn lane_counters(&self) -> Vec<Counters> {
        let mut lanes = self.peers.retired.clone();
        for provider in self.offload_counters() {
            if provider != Counters::of(provider.lane) {
                provider.add_to(&mut lanes);
            }
        }
        for peer in self.active_peers() {
            self.counters(peer).add_to(&mut lanes);
        }
        let drops = self.engine.fabric().network.each(|transport| transport.drops());
        let drops = drops.into_iter().flatten().map(|(lane, why, count)| (lane.name(), why, count));
        let own = [
            ("listener", "caller turned away", self.listeners.turned_away),
            ("self", "callback panicked", self.actives.panics),
        ];
        for (lane, reason, count) in drops.chain(own).filter(|drop| drop.2 > 0) {
            Counters { drops: [(reason, count)].into(), ..Counters::of(lane) }.add_to(&mut lanes);
        }
        lanes.into_values().collect()
    }

    /// What each pair, and a team, have measured.
    pub fn report_measured(&self, team: Option<&Group>) -> Report {
        let columns = ["traffic", "from", "to", "chosen", "changes", "ns per KiB"];
        let pairs = self.engine.fabric().shm.measurements();
        let rows = pairs.into_iter().chain(team.into_iter().flat_map(Group::measurements));
        Report::new(&columns, rows.map(|row| row.cells()).collect())
    }

    pub fn report_counters(&self) -> Report {
        let lanes = self.lane_counters().into_iter().map(|lane| lane.row("all".into()));
        let peers =
            self.active_peers().map(|peer| self.counters(peer).row(self.context.name(peer)));
        let traffic = ["sent", "bytes sent", "received", "bytes received", "accesses", "resent"];
        let columns = [&["lane", "peer"][..], &traffic, &["protocols", "dropped"]].concat();
        Report::new(&columns, lanes.chain(peers).collect())
    }
}
