//! What can be simulated, and what comes of it.

use crate::collective::{Rounds, Series};
use crate::traffic::{Plan, Traffic, VARIETY};
use crate::world::World;
use crate::{Network, Sabotage, memory};
use sinew_core::Nanos;
use sinew_core::coll::{Algorithm, Collective, Provider};
use sinew_core::mcast::{self, Counts};
use std::ops::Range;
use std::rc::Rc;

/// What the ranks do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scenario {
    /// Everyone connects to everyone at once, and they exchange messages.
    Wireup,
    /// Everyone sends to rank 0 at once.
    Incast,
    /// Everyone exchanges messages with rank 0, which restarts part-way through.
    Restart,
    /// Rounds of alltoall.
    Alltoall,
    /// Rounds of allreduce.
    Allreduce,
    /// Rounds of allgather by multicast, each begun by all ranks at once.
    McastAllgather,
    /// The same of bcast.
    McastBcast,
}

impl Scenario {
    /// Every scenario.
    pub const ALL: &'static [Scenario] = &[
        Scenario::Wireup,
        Scenario::Incast,
        Scenario::Restart,
        Scenario::Alltoall,
        Scenario::Allreduce,
        Scenario::McastAllgather,
        Scenario::McastBcast,
    ];

    /// Its name on the command line.
    pub const fn name(self) -> &'static str {
        match self {
            Scenario::Wireup => "wireup",
            Scenario::Incast => "incast",
            Scenario::Restart => "restart",
            Scenario::Alltoall => "alltoall",
            Scenario::Allreduce => "allreduce",
            Scenario::McastAllgather => "mcast-allgather",
            Scenario::McastBcast => "mcast-bcast",
        }
    }

    /// The collective that it runs, if any.
    pub const fn collective(self) -> Option<Collective> {
        match self {
            Scenario::Alltoall => Some(Collective::Alltoall),
            Scenario::Allreduce => Some(Collective::Allreduce),
            Scenario::McastAllgather => Some(Collective::Allgather),
            Scenario::McastBcast => Some(Collective::Bcast),
            _ => None,
        }
    }

    /// Whether it is about multicast.
    pub const fn is_multicast(self) -> bool {
        matches!(self, Scenario::McastAllgather | Scenario::McastBcast)
    }
}

/// One simulation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// What the ranks do.
    pub scenario: Scenario,
    /// How many there are: at least two.
    pub ranks: u32,
    /// Messages from one rank to another, or rounds of a collective.
    pub messages: u32,
    /// Bytes in each.
    pub length: usize,
    /// What joins them.
    pub network: Network,
    /// Decides every chance.
    pub seed: u64,
    /// How long a peer may be silent.
    pub timeout: Nanos,
    /// How many datagrams a receiver takes from one peer before it has delivered them.
    pub window: u16,
    /// How long rank 0 computes before it first calls its engine.
    pub busy: Nanos,
    /// A fault to plant in rank 0.
    pub sabotage: Option<Sabotage>,
    /// What runs the collective, if not the default of `p2p`.
    pub algorithm: Option<&'static Algorithm>,
    /// The settings of multicast.
    pub multicast: mcast::Options,
}

impl Options {
    /// A faultless network, and the scenario's usual messages.
    pub fn new(scenario: Scenario, ranks: u32) -> Options {
        let (messages, length) = match scenario {
            Scenario::Wireup => (1, 32),
            Scenario::Incast => (16, 32 << 10),
            Scenario::Restart => (30, 3000),
            Scenario::Alltoall => (2, 8),
            Scenario::Allreduce => (2, 64 << 10),
            Scenario::McastAllgather => (2, 32 << 10),
            Scenario::McastBcast => (2, 1 << 20),
        };
        let (network, timeout) = (Network::default(), Nanos::millis(60_000));
        Options {
            scenario,
            ranks,
            messages,
            length,
            network,
            seed: 1,
            timeout,
            window: 256,
            busy: Nanos(0),
            sabotage: None,
            algorithm: scenario
                .collective()
                .and_then(|collective| collective.algorithm(Provider::Mcast, "multicast")),
            multicast: mcast::Options::default(),
        }
    }
}

/// What happened.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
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
    let (Options { scenario, ranks, messages, length, .. }, before) =
        (options.clone(), memory::in_use());
    let everyone: fn(u32, u32) -> Range<u32> = |_, ranks| 0..ranks;
    let first: fn(u32, u32) -> Range<u32> = |_, _| 0..1;
    let hub: fn(u32, u32) -> Range<u32> = |me, ranks| if me == 0 { 0..ranks } else { 0..0 };
    let star: fn(u32, u32) -> Range<u32> = |me, ranks| if me == 0 { 0..ranks } else { 0..1 };
    let (targets, sources) = match scenario {
        Scenario::Incast => (first, hub),
        Scenario::Restart => (star, star),
        _ => (everyone, everyone),
    };
    let mut pool = vec![0; VARIETY + length];
    fastrand::Rng::with_seed(options.seed).fill(&mut pool);
    let plan = Rc::new(Plan {
        ranks,
        messages,
        length,
        targets,
        sources,
        restart: scenario == Scenario::Restart,
        pool,
    });
    let series = scenario.collective().map(|collective| Rc::new(Series::new(collective, options)));
    let mut world = World::new(options, |rank| match &series {
        Some(series) => Box::new(Rounds::new(series, rank, options)),
        None => Box::new(Traffic::new(plan.clone(), rank)),
    });
    let (mut start, mut traffic) = (Nanos(0), [0; 2]);
    let failure =
        (if scenario.is_multicast() { 1 } else { messages }..=messages).find_map(|rounds| {
            series.iter().for_each(|series| series.rounds.set(rounds));
            if scenario.is_multicast() {
                (start, traffic) = (world.resume(), world.switch.traffic);
            }
            world.run().err()
        });
    let mut multicast = Counts::default();
    world.ranks.iter().for_each(|rank| multicast += rank.program.counts());
    let mut counters = world.retired.clone();
    counters.extend(world.ranks.iter_mut().map(|rank| *rank.node.transport().counters()));
    Report {
        failure,
        messages: world.ranks.iter().map(|rank| rank.program.checked()).sum(),
        datagrams: counters.iter().map(|counts| counts.sent).sum(),
        retransmissions: counters.iter().map(|counts| counts.retransmitted).sum(),
        overflows: world.switch.overflowed,
        discarded: counters
            .iter()
            .map(|counts| {
                counts.malformed
                    + counts.other_version
                    + counts.bad_checksum
                    + counts.stale
                    + counts.duplicate
            })
            .sum(),
        time: world.progressed - start,
        bytes_out: world.switch.traffic[0] - traffic[0],
        bytes_in: world.switch.traffic[1] - traffic[1],
        multicast,
        memory_per_rank: (memory::in_use() - before) / ranks.max(1) as usize,
    }
}
