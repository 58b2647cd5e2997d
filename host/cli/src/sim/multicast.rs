//! `sinew sim mcast-allgather` and `mcast-bcast`: multicast beside the algorithms on messages.

use crate::failure::{Failure, Result};
use crate::output::{self, Format};
use sinew_core::coll::{Collective, Provider};
use sinew_sim::Options;
use std::process::ExitCode;

/// What a multicast is made of.
#[derive(clap::Args)]
#[command(next_help_heading = "Multicast")]
pub struct Shape {
    /// The chance that a multicast packet misses one receiver [default: that of --loss]
    #[arg(long, value_name = "P", value_parser = super::chance)]
    pub mcast_loss: Option<f64>,
    /// As SINEW_MCAST_CONCURRENCY
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=64))]
    concurrency: Option<u32>,
    /// As SINEW_MCAST_BUCKET
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    bucket: Option<u32>,
    /// As SINEW_MCAST_DEPTH
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(2..=16384))]
    depth: Option<u32>,
    /// Leave out the ring, the tree and the default on messages
    #[arg(long)]
    alone: bool,
}

pub fn run(
    mut options: Options,
    collective: Collective,
    shape: &Shape,
    format: Format,
) -> Result<ExitCode> {
    let usual = &mut options.multicast;
    (usual.concurrency, usual.bucket, usual.depth) = (
        shape.concurrency.unwrap_or(usual.concurrency),
        shape.bucket,
        shape.depth.unwrap_or(usual.depth),
    );
    // A bcast's nearest to a ring scatters the vector, and has the ranks pass the pieces on.
    let [ring, tree] = match collective {
        Collective::Bcast => ["sag_knomial", "knomial"],
        _ => ["ring", "tree"],
    };
    let named = |name| collective.algorithm(Provider::P2p, name);
    let all = [
        ("multicast", options.algorithm),
        (ring, named(ring)),
        (tree, named(tree)),
        ("default", None),
    ];
    let (mut rows, mut failure) = (Vec::new(), None);
    for (name, algorithm) in all.into_iter().take(if shape.alone { 1 } else { all.len() }) {
        options.algorithm = algorithm;
        let report = sinew_sim::run(&options);
        let (counts, each) = (report.multicast, |total: u64| total / u64::from(options.ranks));
        let cast =
            [counts.bytes_sent, counts.bytes_in_place, counts.bytes_copied, counts.bytes_repaired];
        let cast = cast.map(|total| total / u64::from(options.messages));
        let bytes = [report.bytes_out, report.bytes_in]
            .into_iter()
            .chain(cast)
            .map(|total| each(total).to_string());
        let result = if report.failure.is_some() { "FAILED" } else { "passed" };
        let time = format!("{:.1}", report.time.0 as f64 / 1e3);
        rows.push([name.into(), time].into_iter().chain(bytes).chain([result.into()]).collect());
        failure = failure.or(report.failure.map(|failure| format!("{name}: {failure}")));
    }
    let columns = [
        "algorithm",
        "us",
        "link out",
        "link in",
        "multicast",
        "in place",
        "copied",
        "repaired",
        "result",
    ];
    let printed = output::print(output::render(sinew::Report::new(&columns, rows), format));
    match failure {
        Some(failure) => Err(Failure::Failed(failure)),
        None => Ok(printed.map(|()| ExitCode::SUCCESS)?),
    }
}
