//! `sinew sim`.

mod algorithms;
mod job;
mod multicast;
mod node;

use crate::arguments::collective;
use crate::failure::{Failure, Result, refuse};
use crate::output::{Format, print, render};
use crate::ranks::require_memory;
use clap::ValueEnum;
use clap::builder::PossibleValue;
use serde_json::{Value, json};
use sinew_core::Nanos;
use sinew_core::coll::Collective;
use sinew_sim::{Bounds, Job, Scenario};

const MOST_ENGINES: usize = 1 << 16;

/// Run the real protocol on a simulated network, in virtual time
///
/// It exits with 1 on any wrong, lost or doubled message, or a lost peer. The same options give the
/// same run. `handshake` is not a run but a search of every ordering of a two-peer connection.
/// `algorithms` times each collective's default against every other algorithm and radix, and fails
/// if it is over 15% slower than the best. The `mcast` scenarios time their last round beside
/// algorithms on messages, and give each one's bytes for a mean rank and round. `node` runs the
/// schedules of shared memory on a model of caches, and counts the lines that cross each boundary.
/// `job` counts the rounds, messages and bytes of the start-up, collectives and shrink of a whole job.
#[derive(clap::Args)]
pub struct Options {
    /// What the ranks do
    #[arg(ignore_case = true, value_parser = scenarios())]
    scenario: String,
    /// For `algorithms`, `node` and `job`: only these collectives
    #[arg(short, long = "colls", value_name = "COLL", value_delimiter = ',', ignore_case = true, value_parser = collective())]
    collectives: Vec<Collective>,
    /// For `handshake`: the most losses, duplicates, early time-outs and restarts on one path
    #[arg(long, default_value = "1,1,1,0", value_name = "L,D,T,R")]
    bounds: Bounds,
    /// For `job`: how many ranks each node has
    #[arg(long, default_value = "128", value_name = "P", value_parser = clap::value_parser!(u32).range(1..=1 << 16))]
    ranks_per_node: u32,
    /// For `mcast`: leave out the ring, the tree and the default on messages
    #[arg(long)]
    alone: bool,
    /// How to print the report
    #[arg(long, default_value = "table", ignore_case = true)]
    format: Format,
    #[command(flatten)]
    simulation: sinew_sim::Options,
    #[command(flatten)]
    node: node::Options,
}

fn scenarios() -> clap::builder::PossibleValuesParser {
    let runs = Scenario::value_variants().iter().filter_map(Scenario::to_possible_value);
    let others = [
        ("handshake", "Every ordering of a two-peer connection"),
        ("algorithms", "Each collective's default against every other algorithm"),
        ("node", "The cache lines that collectives move within a node; it has no network"),
        ("job", "The rounds, messages and bytes of a whole job, with root 0 and no losses"),
    ];
    runs.chain(others.map(|(name, help)| PossibleValue::new(name).help(help))).into()
}

pub fn main(options: Options) -> Result {
    let (name, mut simulation) = (options.scenario.to_lowercase(), options.simulation);
    let (ranks, format) = (simulation.ranks as usize, options.format);
    if name == "node" {
        return node::run(&options.node, &options.collectives, simulation.size, format);
    }
    if name == "job" {
        let (ranks_per_node, topology) = (options.ranks_per_node, options.node.topology);
        let job = Job { ranks: simulation.ranks, ranks_per_node, topology };
        return job::run(job, &options.collectives, simulation.size, format);
    }
    if ranks > MOST_ENGINES {
        refuse!("{name} takes at most {MOST_ENGINES} ranks; `sinew sim job` counts larger jobs");
    }
    if name == "algorithms" || name.starts_with("mcast") {
        simulation.network.gap.get_or_insert(Nanos(100));
    }
    if name == "algorithms" {
        let each = simulation.size.unwrap_or(0).saturating_mul(32).saturating_add(700 * ranks);
        require_memory(each, ranks, "this simulation")?;
        return algorithms::run(&simulation, &options.collectives, format);
    }
    let Ok(scenario) = Scenario::from_str(&name, false) else {
        let (mut figures, search) =
            (json!({ "scenario": name }), sinew_sim::explore(options.bounds));
        if let Ok(search) = search {
            (figures["states"], figures["longest_path"]) =
                (search.states.into(), search.depth.into());
        }
        return summarize(figures, search.err(), format);
    };
    let simulation = simulation.with(scenario);
    let (messages, length) = simulation.workload();
    let is_dense =
        matches!(scenario, Scenario::Wireup | Scenario::Alltoall | Scenario::McastAllgather);
    let per_peer = length.saturating_mul(2).saturating_add(700 + 160 * messages as usize);
    let each = per_peer.saturating_mul(if is_dense { ranks } else { 3 });
    require_memory(each, ranks, "this simulation")?;
    if scenario.is_multicast() {
        let (table, failure) = multicast::run(simulation, options.alone);
        return conclude(render(table, format), failure);
    }
    let report = sinew_sim::run(&simulation);
    let figures = json!({
        "scenario": name, "ranks": ranks, "seed": simulation.seed, "messages": report.messages,
        "datagrams": report.datagrams, "retransmissions": report.retransmissions,
        "queue_overflows": report.overflows, "discarded": report.discarded,
        "virtual_time_us": micros(report.time), "memory_per_rank_bytes": report.memory_per_rank,
    });
    summarize(figures, report.failure, format)
}

fn micros(time: Nanos) -> f64 {
    time.0 as f64 / 1e3
}

/// Prints the figures of one run, and its result.
fn summarize(mut figures: Value, failure: Option<String>, format: Format) -> Result {
    figures["result"] = if failure.is_none() { "passed" } else { "FAILED" }.into();
    let rows = figures.as_object().into_iter().flatten().map(|(name, value)| {
        let value = value.to_string().replace('"', "");
        match format {
            Format::Tsv => format!("{name}\t{value}\n"),
            _ => format!("{:<23}{value}\n", name.replace('_', " ")),
        }
    });
    conclude(
        if format == Format::Json { format!("{figures:#}\n") } else { rows.collect() },
        failure,
    )
}

/// A failure counts even if the output has been closed.
fn conclude(text: String, failure: Option<String>) -> Result {
    let printed = print(text);
    failure.map_or_else(|| Ok(printed?), |failure| Err(Failure::Failed(failure)))
}
