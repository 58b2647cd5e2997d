//! Runs a scenario.

use crate::collective::Rounds;
use crate::memory;
use crate::options::Options;
use crate::report::Report;
use crate::traffic::{Traffic, VARIETY};
use crate::world::World;
use sinew_core::Nanos;
use sinew_core::coll::{Collective, Nodes, Shape};
use sinew_core::select::{Layout, Query, Tuning};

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
    let outcome = match options.scenario.is_multicast() {
        true => (0..rounds).try_for_each(|_| world.round(Nanos::NEVER).map(drop)),
        false => world.run(rounds, Nanos::NEVER),
    };
    let mut report = world.report;
    for rank in &mut world.ranks {
        report.add(rank.node.transport().counters());
    }
    (report.failure, report.overflows) = (outcome.err(), world.switch.overflowed);
    [report.bytes_out, report.bytes_in] = world.switch.traffic;
    report.memory_per_rank = (memory::in_use() - before) / ranks.max(1) as usize;
    report
}
