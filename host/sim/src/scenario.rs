//! Runs a scenario, and reports what came of it.

use crate::collective::Rounds;
use crate::memory;
use crate::options::Options;
use crate::traffic::{Traffic, VARIETY};
use crate::world::World;
use sinew_core::Nanos;
use sinew_core::coll::{Collective, Nodes, Shape};
use sinew_core::mcast::Counts;
use sinew_core::select::{Layout, Query, Tuning};
use sinew_core::ud::Counters;

/// What happened.
#[derive(Clone, Debug, PartialEq, Eq)]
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

/// Runs a simulation to its end.
pub fn run(options: &Options) -> Report {
    let (ranks, (rounds, length), before) = (options.ranks, options.workload(), memory::in_use());
    let mut pool = vec![0; VARIETY + length];
    fastrand::Rng::with_seed(options.seed).fill(&mut pool);
    let mut nodes = vec![0; Nodes::table_length(ranks)];
    Nodes::arrange(&mut nodes, |rank| rank);
    let mut world = World::new(options, &|rank| {
        let Some(collective) = options.scenario.collective() else {
            return Box::new(Traffic::new(options, &pool, rank));
        };
        let (tuning, layout) = (Tuning::default(), Layout::new(ranks, ranks));
        let mut shape = Shape::new(collective, rank, ranks, length, 1);
        let choice = match (options.algorithm, Query::of(&shape)) {
            (Some(algorithm), query) => tuning.parameters(algorithm, &layout, &query),
            (None, query) => tuning.choose(&layout, &query).expect("untuned, p2p takes any call"),
        };
        choice.apply(&mut shape);
        (shape.in_place, shape.nodes) = (collective == Collective::Bcast, Some(Nodes::new(&nodes)));
        Box::new(Rounds::checked(options, choice.algorithm, shape))
    });
    let (mut start, mut traffic, mut outcome) = (Nanos(0), [0; 2], Ok(()));
    while outcome.is_ok() && world.rounds < rounds {
        if options.scenario.is_multicast() {
            (start, traffic) = (world.resume(), world.switch.traffic);
            world.rounds += 1;
        } else {
            world.rounds = rounds;
        }
        outcome = world.run();
    }
    let (mut multicast, mut counters) = (Counts::default(), world.retired.clone());
    for rank in &mut world.ranks {
        multicast += rank.program.counts();
        counters.push(*rank.node.transport().counters());
    }
    let sum = |field: fn(&Counters) -> u64| counters.iter().map(field).sum::<u64>();
    let damaged = sum(|counts| counts.malformed + counts.other_version + counts.bad_checksum);
    Report {
        failure: outcome.err(),
        messages: world.ranks.iter().map(|rank| rank.program.checked()).sum(),
        datagrams: sum(|counts| counts.sent),
        retransmissions: sum(|counts| counts.retransmitted),
        overflows: world.switch.overflowed,
        discarded: damaged + sum(|counts| counts.stale + counts.duplicate),
        time: world.progressed - start,
        bytes_out: world.switch.traffic[0] - traffic[0],
        bytes_in: world.switch.traffic[1] - traffic[1],
        multicast,
        memory_per_rank: (memory::in_use() - before) / ranks.max(1) as usize,
    }
}
