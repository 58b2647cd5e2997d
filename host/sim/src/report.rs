//! What came of a run.

use sinew_core::Nanos;
use sinew_core::mcast::Counts;
use sinew_core::ud::Counters;

/// What happened.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// The first wrong, lost or doubled message, or the first lost peer.
    pub failure: Option<String>,
    /// Messages, or results of collectives, that were received and checked.
    pub messages: u64,
    /// Datagrams sent.
    pub datagrams: u64,
    /// Those of them that were repeats.
    pub retransmissions: u64,
    /// Those that a full queue in the switch dropped.
    pub overflows: u64,
    /// Those that a receiver dropped as damaged, stale or doubled.
    pub discarded: u64,
    /// The virtual time until the last message was received. For multicast, that of the last round
    /// alone, when the first has made the connections.
    pub time: Nanos,
    /// The bytes that the ranks put on their links in that time, with all framing.
    pub bytes_out: u64,
    /// Those that came to them.
    pub bytes_in: u64,
    /// What became of the multicast packets of all ranks and rounds.
    pub multicast: Counts,
    /// The mean of the ranks' peak bytes in the core's tables.
    pub memory_per_rank: usize,
}

impl Report {
    /// Adds the counts of a node whose life is over.
    pub(crate) fn add(&mut self, counts: &Counters) {
        self.datagrams += counts.sent;
        self.retransmissions += counts.retransmitted;
        let damaged = counts.malformed + counts.other_version + counts.bad_checksum;
        self.discarded += damaged + counts.stale + counts.duplicate;
    }
}
