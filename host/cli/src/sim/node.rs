//! `sinew sim node`: the cache lines that each collective moves across a node's boundaries.

use crate::arguments::or_all;
use crate::failure::{Result, refuse};
use crate::output::{Format, print, render};
use sinew::Report;
use sinew_core::Bytes;
use sinew_core::coll::Collective::{self, *};
use sinew_core::coll::segment::MAX_RANKS;
use sinew_core::config::Layers;
use sinew_core::topology::Topology;
use sinew_sim::NodeCall;

const USUAL: [Collective; 6] = [Barrier, Bcast, Reduce, Allreduce, Gather, Allgather];
/// Counting takes about a second for each gigabyte that the ranks read together.
const MOST_READ: usize = 16 << 30;

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "One node")]
pub struct Options {
    /// For `node` and `job`: its sockets, the caches in each, and the cores in each cache
    #[arg(long, default_value = "2x12x8", value_name = "SxCxN")]
    pub topology: Topology,
    /// For `node`: leave its last cores without a rank [default: a rank on each]
    #[arg(long, value_name = "N")]
    cores_used: Option<u32>,
    /// For `node`: the root of the collectives that have one
    #[arg(long, default_value = "0", value_name = "RANK")]
    root: u32,
    /// For `node`: count without levels, as under SINEW_COLL_LAYERS=basic
    #[arg(long)]
    flat: bool,
}

pub fn run(
    options: &Options,
    collectives: &[Collective],
    size: Option<usize>,
    format: Format,
) -> Result {
    let Options { topology, root, .. } = *options;
    let (cores, ranks) = (topology.cores(), options.cores_used.unwrap_or(topology.cores()));
    if ranks > cores {
        refuse!("--cores-used is {ranks}, but a node of {topology} has only {cores}");
    }
    if !(2..=MAX_RANKS).contains(&ranks) {
        refuse!(
            "2 to {MAX_RANKS} ranks can be simulated, and not {ranks}; change --topology or --cores-used"
        );
    }
    if root >= ranks {
        refuse!("--root is {root}, but the ranks are 0 to {}", ranks - 1);
    }
    let layers = if options.flat { Layers::Basic } else { Layers::Auto };
    let moves = [
        "within a cache",
        "between caches",
        "between sockets",
        "invalidations",
        "all for each rank",
    ];
    let mut report =
        Report::new(&[&["collective", "size", "algorithm"][..], &moves].concat(), Vec::new());
    for &collective in or_all(collectives, &USUAL) {
        let blocks = if collective.gathers() || collective.scatters() { ranks as usize } else { 1 };
        let sizes = match size {
            _ if !collective.has_data() => vec![0],
            Some(size) => vec![size],
            None if blocks > 1 => vec![8, 1 << 10],
            None => vec![8, 8 << 10, 1 << 20],
        };
        for bytes in sizes {
            let (name, size) = (collective.name(), Bytes(bytes as u64));
            let vectors = if blocks > 1 || collective.is_scan() { ranks as usize } else { 4 };
            if bytes.saturating_mul(ranks as usize * vectors) > MOST_READ {
                refuse!(
                    "{name} of {size} on {ranks} ranks would take minutes to count; give a smaller --size"
                );
            }
            let cells = match (NodeCall { topology, ranks, collective, root, bytes, layers })
                .count()
            {
                Ok((choice, lines)) => {
                    let invalidated = lines.invalidated.iter().sum::<f64>();
                    let each = (lines.fetched.iter().sum::<f64>() + invalidated) / f64::from(ranks);
                    let counts =
                        lines.fetched.iter().chain([&invalidated]).map(|it| format!("{it:.1}"));
                    let algorithm = choice.algorithm.name().to_owned();
                    Vec::from_iter(
                        [algorithm].into_iter().chain(counts).chain([format!("{each:.2}")]),
                    )
                }
                Err(why) => {
                    [vec![format!("not counted: {why}")], vec![String::new(); moves.len()]].concat()
                }
            };
            report.rows.push([vec![name.into(), size.to_string()], cells].concat());
        }
    }
    let title = format!(
        "Cache lines of 64 bytes that one call moves, for {ranks} ranks on a model of {topology}\n"
    );
    let table = render(report, format);
    Ok(print(if format == Format::Table { title + &table } else { table })?)
}
