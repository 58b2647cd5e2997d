//! What can be simulated, and what comes of it.

use crate::collective::Rounds;
use crate::traffic::{Plan, Traffic, VARIETY};
use crate::world::World;
use crate::{Network, Sabotage, memory};
use sinew_core::Nanos;
use sinew_core::coll::Collective;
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
}

impl Scenario {
    /// Every scenario.
    pub const ALL: &'static [Scenario] = &[
        Scenario::Wireup,
        Scenario::Incast,
        Scenario::Restart,
        Scenario::Alltoall,
        Scenario::Allreduce,
    ];

    /// Its name on the command line.
    pub const fn name(self) -> &'static str {
        match self {
            Scenario::Wireup => "wireup",
            Scenario::Incast => "incast",
            Scenario::Restart => "restart",
            Scenario::Alltoall => "alltoall",
            Scenario::Allreduce => "allreduce",
        }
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
    /// The virtual time until the last message was received.
    pub time: Nanos,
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
    let mut world = World::new(options, |rank| match scenario {
        Scenario::Alltoall => {
            Box::new(Rounds::new(Collective::Alltoall, rank, ranks, length, messages))
        }
        Scenario::Allreduce => {
            Box::new(Rounds::new(Collective::Allreduce, rank, ranks, length, messages))
        }
        _ => Box::new(Traffic::new(plan.clone(), rank)),
    });
    let failure = world.run().err();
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
        time: world.progressed,
        memory_per_rank: (memory::in_use() - before) / ranks.max(1) as usize,
    }
}
