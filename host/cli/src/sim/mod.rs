//! `sinew sim`.

mod algorithms;
mod multicast;

use crate::bench::{afford, size};
use crate::check::named;
use crate::failure::{Failure, Result};
use crate::output::{Format, print};
use clap::builder::PossibleValuesParser;
use serde_json::{Value, json};
use sinew_core::Nanos;
use sinew_core::coll::Collective;
use sinew_core::config::{self, Kind};
use sinew_sim::{Bounds, Network, Sabotage, Scenario};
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
    #[arg(ignore_case = true, value_parser = PossibleValuesParser::new(Scenario::ALL.iter().map(|known| known.name()).chain(["handshake", "algorithms"])))]
    scenario: String,
    /// How many ranks there are
    #[arg(short = 'n', long, default_value = "16", value_name = "N", value_parser = clap::value_parser!(u32).range(2..=1 << 16))]
    ranks: u32,
    /// Messages from one rank to another, or rounds of a collective [default: by scenario]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=1 << 24))]
    messages: Option<u32>,
    /// Bytes in each [default: by scenario]
    #[arg(long, value_parser = size)]
    size: Option<usize>,
    /// The chance that a datagram vanishes
    #[arg(long, default_value = "0", value_name = "P", value_parser = chance)]
    loss: f64,
    /// The chance that it arrives twice
    #[arg(long, default_value = "0", value_name = "P", value_parser = chance)]
    duplicate: f64,
    /// The chance that it is overtaken
    #[arg(long, default_value = "0", value_name = "P", value_parser = chance)]
    reorder: f64,
    /// The chance that it is damaged
    #[arg(long, default_value = "0", value_name = "P", value_parser = chance)]
    corrupt: f64,
    /// Cut the ranks into two halves for this time, such as 50us:2s or 1ms:inf
    #[arg(long, value_name = "FROM:TO", value_parser = period)]
    partition: Option<(Nanos, Nanos)>,
    /// Keep rank 0 computing for this long at the start
    #[arg(long, value_name = "TIME", value_parser = finite)]
    busy: Option<Nanos>,
    /// How long a peer may be silent
    #[arg(long, default_value = "60s", value_name = "TIME", value_parser = finite)]
    timeout: Nanos,
    /// From one rank to another
    #[arg(long, default_value = "2us", value_name = "TIME", value_parser = finite)]
    latency: Nanos,
    /// Of each link, in MB/s
    #[arg(long, default_value = "12500", value_parser = clap::value_parser!(u64).range(1..))]
    bandwidth: u64,
    /// The least time that a link takes over a datagram [default: 0, or 100ns for `algorithms` and multicast]
    #[arg(long, value_name = "TIME", value_parser = time)]
    gap: Option<Nanos>,
    /// For `algorithms`: only these collectives
    #[arg(short, long = "colls", value_name = "COLL", value_delimiter = ',', ignore_case = true, value_parser = named(Collective::ALL, Collective::name))]
    collectives: Vec<Collective>,
    /// The bytes that may wait at the switch for one rank
    #[arg(long, default_value = "256K", value_parser = size)]
    queue: usize,
    /// Break rank 0's receiver, to see that the checks notice
    #[arg(long, value_parser = ["lose", "double", "garble"])]
    sabotage: Option<String>,
    /// For `handshake`: the most losses, duplicates, early time-outs and restarts on one path
    #[arg(long, default_value = "1,1,1,0", value_name = "L,D,T,R", value_parser = bounds)]
    bounds: Bounds,
    /// Decides every chance
    #[arg(long, default_value = "1", value_name = "S")]
    seed: u64,
    /// How to print the report
    #[arg(long, default_value = "table", ignore_case = true)]
    format: Format,
    #[command(flatten)]
    multicast: multicast::Shape,
}

fn chance(text: &str) -> Result<f64, &'static str> {
    let (number, scale) =
        text.trim().strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let value = number.trim().parse::<f64>().map(|value| value / scale);
    value
        .ok()
        .filter(|value| (0.0..=1.0).contains(value))
        .ok_or("expected a chance from 0 to 1, such as 0.05 or 5%")
}

fn time(text: &str) -> Result<Nanos, String> {
    match Kind::Duration.parse(text) {
        Ok(config::Value::Duration(time)) => Ok(time),
        _ if text.trim() == "0" => Ok(Nanos(0)),
        _ => Err("expected a time such as 50us, 20ms or 3s".into()),
    }
}

fn finite(text: &str) -> Result<Nanos, String> {
    Some(time(text)?)
        .filter(|time| (1..=86_400_000_000_000).contains(&time.0))
        .ok_or_else(|| "expected a time above 0, and of a day at most".into())
}

fn period(text: &str) -> Result<(Nanos, Nanos), String> {
    let (from, to) = text.split_once(':').ok_or("expected FROM:TO, such as 50us:2s")?;
    Some((time(from)?, time(to)?))
        .filter(|(from, to)| from < to)
        .ok_or_else(|| "FROM must be before TO".into())
}

fn bounds(text: &str) -> Result<Bounds, &'static str> {
    match text
        .split(',')
        .map(|count| count.trim().parse())
        .collect::<Result<Vec<u8>, _>>()
        .as_deref()
    {
        Ok(&[losses, duplicates, timeouts, restarts]) => {
            Ok(Bounds::new(losses, duplicates, timeouts, restarts))
        }
        _ => Err("expected four small numbers, such as 1,1,1,0"),
    }
}

impl Options {
    fn network(&self, usual_gap: Nanos) -> Network {
        let mut network = Network::default();
        (network.loss, network.duplicate, network.reorder, network.corrupt) =
            (self.loss, self.duplicate, self.reorder, self.corrupt);
        (network.latency, network.bandwidth, network.queue) =
            (self.latency, self.bandwidth, self.queue as u64);
        network.partition = self.partition.map_or(Nanos(0)..Nanos(0), |(from, to)| from..to);
        network.multicast_loss = self.multicast.mcast_loss;
        network.gap = self.gap.unwrap_or(usual_gap);
        network
    }

    fn of(&self, scenario: Scenario) -> Result<sinew_sim::Options> {
        let mut options = sinew_sim::Options::new(scenario, self.ranks);
        (options.messages, options.length) =
            (self.messages.unwrap_or(options.messages), self.size.unwrap_or(options.length));
        (options.seed, options.timeout, options.busy) =
            (self.seed, self.timeout, self.busy.unwrap_or_default());
        let sabotages =
            [("lose", Sabotage::Lose), ("double", Sabotage::Double), ("garble", Sabotage::Garble)];
        options.sabotage = sabotages
            .into_iter()
            .find(|known| self.sabotage.as_deref() == Some(known.0))
            .map(|known| known.1);
        options.network = self.network(Nanos(if scenario.is_multicast() { 100 } else { 0 }));
        let peers =
            if matches!(scenario, Scenario::Wireup | Scenario::Alltoall | Scenario::McastAllgather)
            {
                self.ranks as usize
            } else {
                3
            };
        let per_peer =
            options.length.saturating_mul(2).saturating_add(700 + 160 * options.messages as usize);
        afford(peers.saturating_mul(per_peer), self.ranks as usize, "this simulation")?;
        Ok(options)
    }

    fn simulate(&self, scenario: Scenario) -> Result<(Value, Option<String>)> {
        let report = sinew_sim::run(&self.of(scenario)?);
        let figures = json!({
            "scenario": scenario.name(), "ranks": self.ranks, "seed": self.seed, "messages": report.messages,
            "datagrams": report.datagrams, "retransmissions": report.retransmissions, "queue_overflows": report.overflows,
            "discarded": report.discarded, "virtual_time_us": report.time.0 as f64 / 1e3, "memory_per_rank_bytes": report.memory_per_rank,
        });
        Ok((figures, report.failure))
    }
}

pub fn main(options: &Options) -> Result<ExitCode> {
    if options.scenario.eq_ignore_ascii_case("algorithms") {
        let (ranks, size) = (options.ranks as usize, options.size.unwrap_or(0));
        afford(size.saturating_mul(32).saturating_add(700 * ranks), ranks, "this simulation")?;
        return algorithms::run(
            &options.collectives,
            options.ranks,
            options.size,
            &options.network(Nanos(100)),
            options.format,
        );
    }
    let (mut figures, failure) = match Scenario::ALL
        .iter()
        .find(|known| known.name().eq_ignore_ascii_case(&options.scenario))
    {
        Some(&scenario) => match scenario.collective().filter(|_| scenario.is_multicast()) {
            Some(collective) => {
                return multicast::run(
                    options.of(scenario)?,
                    collective,
                    &options.multicast,
                    options.format,
                );
            }
            None => options.simulate(scenario)?,
        },
        None => match sinew_sim::explore(options.bounds) {
            Ok(search) => (
                json!({ "scenario": "handshake", "states": search.states, "longest_path": search.depth }),
                None,
            ),
            Err(failure) => (json!({ "scenario": "handshake" }), Some(failure)),
        },
    };
    figures["result"] = if failure.is_some() { "FAILED" } else { "passed" }.into();
    let rows = figures
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, value)| (name, value.as_str().map_or(value.to_string(), String::from)));
    let printed = print(match options.format {
        Format::Json => format!("{figures:#}\n"),
        Format::Tsv => rows.map(|(name, value)| format!("{name}\t{value}\n")).collect(),
        Format::Table => {
            rows.map(|(name, value)| format!("{:<23}{value}\n", name.replace('_', " "))).collect()
        }
    });
    match failure {
        Some(failure) => Err(Failure::Failed(failure)),
        None => Ok(printed.map(|()| ExitCode::SUCCESS)?),
    }
}
