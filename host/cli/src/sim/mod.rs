//! `sinew sim`.

mod algorithms;
mod multicast;

use crate::arguments::collective;
use crate::failure::{Failure, Result};
use crate::output::{Format, print, render};
use crate::ranks::require_memory;
use clap::ValueEnum;
use clap::builder::PossibleValue;
use serde_json::{Value, json};
use sinew_core::Nanos;
use sinew_core::coll::Collective;
use sinew_sim::{Bounds, Scenario};
use std::process::ExitCode;

/// Run the real protocol on a simulated network, in virtual time
///
/// It exits with 1 on any wrong, lost or doubled message, or a lost peer. The same options give the
/// same run. `handshake` is not a run but a search of every ordering of a two-peer connection.
/// `algorithms` times each collective's default against every other algorithm and radix, and fails
/// if it is over 15% slower than the best. The `mcast` scenarios time their last round beside
/// algorithms on messages, and give each one's bytes for a mean rank and round.
#[derive(clap::Args)]
pub struct Options {
    /// What the ranks do
    #[arg(ignore_case = true, value_parser = scenarios())]
    scenario: String,
    /// For `algorithms`: only these collectives
    #[arg(short, long = "colls", value_name = "COLL", value_delimiter = ',', ignore_case = true, value_parser = collective())]
    collectives: Vec<Collective>,
    /// For `handshake`: the most losses, duplicates, early time-outs and restarts on one path
    #[arg(long, default_value = "1,1,1,0", value_name = "L,D,T,R")]
    bounds: Bounds,
    /// For `mcast`: leave out the ring, the tree and the default on messages
    #[arg(long)]
    alone: bool,
    /// How to print the report
    #[arg(long, default_value = "table", ignore_case = true)]
    format: Format,
    #[command(flatten)]
    simulation: sinew_sim::Options,
}

fn scenarios() -> clap::builder::PossibleValuesParser {
    let runs = Scenario::value_variants().iter().filter_map(Scenario::to_possible_value);
    runs.chain(["handshake", "algorithms"].map(PossibleValue::new)).into()
}

pub fn main(options: Options) -> Result<ExitCode> {
    let (name, mut simulation) = (options.scenario.to_lowercase(), options.simulation);
    let (ranks, format) = (simulation.ranks as usize, options.format);
    if name == "algorithms" || name.starts_with("mcast") {
        simulation.network.gap.get_or_insert(Nanos(100));
    }
    if name == "algorithms" {
        let each = simulation.size.unwrap_or(0).saturating_mul(32).saturating_add(700 * ranks);
        require_memory(each, ranks, "this simulation")?;
        return algorithms::run(&simulation, &options.collectives, format);
    }
    let Ok(scenario) = Scenario::from_str(&name, false) else {
        return match sinew_sim::explore(options.bounds) {
            Ok(search) => {
                let figures = json!({ "scenario": name, "states": search.states, "longest_path": search.depth });
                conclude(list(figures, true, format), None)
            }
            Err(failure) => {
                conclude(list(json!({ "scenario": name }), false, format), Some(failure))
            }
        };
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
    conclude(list(figures, report.failure.is_none(), format), report.failure)
}

fn micros(time: Nanos) -> f64 {
    time.0 as f64 / 1e3
}

/// The figures of one run, and its result.
fn list(mut figures: Value, passed: bool, format: Format) -> String {
    figures["result"] = if passed { "passed" } else { "FAILED" }.into();
    let rows = figures.as_object().into_iter().flatten();
    let rows = rows.map(|(name, value)| (name, value.to_string().replace('"', "")));
    match format {
        Format::Json => format!("{figures:#}\n"),
        Format::Tsv => rows.map(|(name, value)| format!("{name}\t{value}\n")).collect(),
        Format::Table => {
            rows.map(|(name, value)| format!("{:<23}{value}\n", name.replace('_', " "))).collect()
        }
    }
}

/// A failure counts even if the output has been closed.
fn conclude(text: String, failure: Option<String>) -> Result<ExitCode> {
    match (print(text), failure) {
        (_, Some(failure)) => Err(Failure::Failed(failure)),
        (printed, None) => Ok(printed.map(|()| ExitCode::SUCCESS)?),
    }
}
