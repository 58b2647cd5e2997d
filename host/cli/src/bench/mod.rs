//! `sinew bench`: times messages and collectives on ordinary heap buffers, and checks their data.

mod audit;
pub mod contest;
pub mod memory;
mod one_sided;
mod pair;
mod plot;
mod rows;
mod team;
pub mod test;
mod timing;

use crate::failure::{Failure, Result};
use crate::output::Format;
use crate::ranks::Ranks;
use clap::ValueEnum;
use memory::Memory;
use plot::Plot;
use rows::{Printer, Row};
use sinew::Job;
use sinew_core::config::parse_size;
use std::path::PathBuf;
use std::process::ExitCode;
use test::Test;
use timing::Clock;

/// Measure messages and collectives, checking the data
///
/// Each figure is the median of seven batches of at least 10 ms, taken on the slowest rank. Tests
/// other than `exchange` and the collectives run between ranks 0 and 1. A TSV row is: test, bytes, time, "us".
#[derive(clap::Args)]
pub struct Options {
    /// The tests to run [default: all]
    #[arg(value_name = "TEST", ignore_case = true)]
    tests: Vec<Test>,
    #[command(flatten)]
    ranks: Ranks,
    /// Sizes in bytes, such as 8,1K,1M; for collectives per rank, and for `match` the queue's depth
    #[arg(long, value_delimiter = ',', value_parser = size)]
    sizes: Vec<usize>,
    /// Where the buffers come from
    #[arg(long, default_value = "heap", ignore_case = true)]
    memory: memory::Kind,
    /// How to print the rows
    #[arg(long, default_value = "table", ignore_case = true)]
    format: Format,
    /// Race the automatic choice against every protocol and algorithm, and fail if one is far faster
    #[arg(long, conflicts_with = "plot")]
    audit: bool,
    /// The most regret that the audit allows [default: 10 after `sinew tune`, and else 25]
    #[arg(long, value_name = "PERCENT", requires = "audit", value_parser = audit::percent)]
    bound: Option<f64>,
    /// This is one of the audit's own jobs of many ranks
    #[arg(long, hide = true)]
    crowd: bool,
    /// Draw time and bandwidth by size [default tests: latency and stream, at every power of two]
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Draw these runs too, as `--format tsv` prints them
    #[arg(long, value_name = "FILE.tsv", requires = "plot", num_args = 1..)]
    against: Vec<PathBuf>,
}

pub fn size(text: &str) -> Result<usize, String> {
    parse_size(text)
        .map(|size| size as usize)
        .ok_or_else(|| "expected a size such as 8, 1K or 4MiB".into())
}

impl Options {
    /// Every test and size to run with this many ranks, and the room that they need.
    fn plan(&self, ranks: usize) -> Result<(Vec<(Test, usize)>, usize)> {
        let possible = |test: &Test| ranks > 1 || test.collective().is_some();
        if let Some(test) = self.tests.iter().find(|test| !possible(test)) {
            return Err(Failure::Usage(format!(
                "{} needs two ranks; use -n 2 or more",
                test.name()
            )));
        }
        if self.tests == [Test::Match] && self.sizes.contains(&0) {
            return Err(Failure::Usage("match needs a depth of at least 1 in --sizes".into()));
        }
        if self.tests == [Test::Put] && self.sizes.contains(&0) {
            return Err(Failure::Usage("put needs at least 1 byte in --sizes, to watch".into()));
        }
        let tests = match &self.tests[..] {
            [] if self.plot.is_some() => &[Test::Latency, Test::Stream],
            [] => Test::value_variants(),
            named => named,
        };
        let powers = Vec::from_iter((2..=22).map(|bits| 1 << bits));
        let sizes =
            if self.plot.is_some() && self.sizes.is_empty() { &powers } else { &self.sizes };
        let rows = tests
            .iter()
            .copied()
            .filter(possible)
            .flat_map(|test| test.sizes(sizes).iter().map(move |&size| (test, size)));
        let rows: Vec<_> =
            rows.filter(|&row| !matches!(row, (Test::Match | Test::Put, 0))).collect();
        let room = rows.iter().map(|&(test, size)| test.room(size, ranks)).max().unwrap_or(0);
        Ok((rows, room))
    }
}

pub fn main(options: &Options) -> Result<ExitCode> {
    if options.audit {
        return audit::main(options);
    }
    if let Some(ranks) = options.ranks.to_start()? {
        let (rows, room) = options.plan(ranks as usize)?;
        memory::afford(room.saturating_mul(2), ranks as usize, "--sizes")?;
        Plot::new(options, &rows)?;
    }
    options.ranks.each(|job| run(options, job))
}

fn run(options: &Options, job: &Job) -> Result<ExitCode> {
    let world = job.world();
    let (rows, room) = options.plan(world.size())?;
    let mut memory = Memory::new(job, options.memory, room)?;
    let mut printer = (world.rank() == 0).then(|| Printer::new(options.format));
    let mut plot = if world.rank() == 0 { Plot::new(options, &rows)? } else { None };
    for (test, size) in rows {
        let mut route = test.route(&world, size, &mut memory)?;
        let (outgoing, incoming) = memory.both();
        let measured = match test {
            Test::Put | Test::Get | Test::Atomic => one_sided::access(
                job,
                test,
                &mut outgoing[..size],
                &mut incoming[..size],
                &mut route,
            ),
            Test::Active => {
                one_sided::active(job, &mut outgoing[..size], &mut incoming[..size], &mut route)
            }
            _ => test.measure(&world, size, &mut memory, &mut Clock::Full),
        }?;
        let (seconds, moved) =
            (measured.checked(&world, test, size)?, if test == Test::Match { 0 } else { size });
        let row = Row { test: test.name(), size, seconds, moved, route };
        let printed = printer.as_mut().map_or(Ok(()), |printer| printer.row(&row));
        plot.iter_mut().for_each(|plot| plot.add(&row));
        let mut stop = [u8::from(printed.is_err())];
        world.bcast(0, &mut stop)?;
        printed?;
        if stop == [1] {
            break;
        }
    }
    plot.map(|plot| plot.save(&world, &mut memory)).transpose()?;
    Ok(ExitCode::SUCCESS)
}

pub use memory::afford;
