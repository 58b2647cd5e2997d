//! `sinew bench`: times messages and collectives on ordinary heap buffers, and checks their data.

mod audit;
mod chart;
pub mod measured;
mod memory;
mod one_sided;
mod pair;
mod plot;
mod row;
mod series;
mod team;
mod test;
mod threads;
mod timing;
pub mod tune;

use crate::arguments::{named, or_all, size};
use crate::failure::{Result, refuse};
use crate::output::{Format, Printer, figure};
use crate::ranks::{Ranks, bcast_flag, require_memory};
use memory::Memory;
use plot::Plot;
use serde_json::json;
use sinew::Job;
use sinew_core::Bytes;
use std::path::PathBuf;
use test::Test;
use timing::{Clock, Setup};

/// Measure messages and collectives, checking the data
///
/// Each figure is the median of seven batches of at least 10 ms, taken on the slowest rank. Tests
/// other than `exchange` and the collectives run between ranks 0 and 1. A TSV row is: test, bytes, time, "us".
#[derive(clap::Args)]
pub struct Options {
    /// The tests to run [default: all]
    #[arg(value_name = "TEST", ignore_case = true, value_parser = named(&Test::all(), Test::argument))]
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
    oversubscribed: bool,
    /// Draw time and bandwidth by size [default tests: latency and stream, at every power of two]
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Draw these runs too, as `--format tsv` prints them
    #[arg(long, value_name = "FILE.tsv", requires = "plot", num_args = 1..)]
    against: Vec<PathBuf>,
}

impl Options {
    /// Every test and size to run with this many ranks, and the room that they need.
    fn plan(&self, ranks: usize) -> Result<(Vec<(Test, usize)>, usize)> {
        let possible = |test: &&Test| ranks > 1 || test.collective().is_some();
        if let Some(test) = self.tests.iter().find(|test| !possible(test)) {
            refuse!("{} needs two ranks; use -n 2 or more", test.name());
        }
        match (&self.tests[..], self.sizes.contains(&0)) {
            ([Test::Match], true) => refuse!("match needs a depth of at least 1 in --sizes"),
            ([Test::Put], true) => refuse!("put needs at least 1 byte in --sizes, to watch"),
            _ => {}
        }
        let (tests, sizes) = match self.plot {
            Some(_) => {
                (vec![Test::Latency, Test::Stream], (2..=22).map(|bits| 1 << bits).collect())
            }
            None => (Test::all(), Vec::new()),
        };
        let mut rows = Vec::new();
        for &test in or_all(&self.tests, &tests).iter().filter(possible) {
            rows.extend(test.sizes(or_all(&self.sizes, &sizes)).iter().map(|&size| (test, size)));
        }
        rows.retain(|row| !matches!(row, (Test::Match | Test::Put, 0)));
        let room = rows.iter().map(|&(test, size)| test.room(size, ranks)).max().unwrap_or(0);
        Ok((rows, room))
    }

    fn plot(&self, rows: &[(Test, usize)]) -> Result<Option<Plot>> {
        self.plot.as_deref().map(|path| Plot::new(path, &self.against, rows)).transpose()
    }
}

pub fn main(options: &Options) -> Result {
    if options.audit {
        return audit::main(options);
    }
    if let Some(ranks) = options.ranks.to_start()? {
        let (rows, room) = options.plan(ranks as usize)?;
        require_memory(room.saturating_mul(2), ranks as usize, "--sizes")?;
        options.plot(&rows)?;
    }
    options.ranks.each(|job| run(options, job))
}

fn run(options: &Options, job: &Job) -> Result {
    let world = job.world();
    let (rows, room) = options.plan(world.size())?;
    let mut memory = Memory::new(job, options.memory, room)?;
    let mut plot = if world.rank() == 0 { options.plot(&rows)? } else { None };
    let mut printer = (world.rank() == 0).then(|| Printer::new(options.format));
    for (test, size) in rows {
        let [outgoing, incoming] = test.buffers(&world, size, &mut memory);
        let setup = Setup { team: &world, clock: &mut Clock::Full, outgoing, incoming };
        let (measured, route) = match test {
            Test::Put | Test::Get | Test::Atomic => one_sided::access(setup, &job.worker(), test)?,
            Test::Active => one_sided::active(setup, &job.worker())?,
            Test::Threads => threads::exchange(setup)?,
            _ => (test.measure(setup, size)?, test.route(&world, size, &mut memory)?),
        };
        let micros = test.verify(&world, size, measured)? * 1e6;
        if let Some(plot) = &mut plot {
            plot.add(test, size, micros);
        }
        let printed =
            printer.as_mut().map(|printer| print_row(printer, test, size, micros, &route));
        if bcast_flag(&world, matches!(printed, Some(Err(_))))? {
            return printed.unwrap_or(Ok(()));
        }
    }
    plot.map_or(Ok(()), |plot| plot.save(&world, &mut memory))
}

fn print_row(printer: &mut Printer, test: Test, size: usize, micros: f64, route: &str) -> Result {
    let speed = (size > 0 && test != Test::Match).then(|| size as f64 / micros);
    let (test, time) = (test.name(), figure(micros));
    let align = |[test, size, time, speed, route]: [&str; 5]| {
        format!("{test:<16}{size:>9}{time:>12}{speed:>10}  {route}\n")
    };
    let heading = align(["TEST", "SIZE", "TIME (us)", "MB/s", "PROTOCOL"]);
    let (bytes, rate) = (Bytes(size as u64).to_string(), speed.map_or("-".into(), figure));
    Ok(match printer.format {
        Format::Table => printer.row(&heading, align([test, &bytes, &time, &rate, route])),
        Format::Tsv => printer.row("", format!("{test}\t{size}\t{time}\tus\n")),
        Format::Json => printer.object(json!({
            "test": test, "bytes": size, "value": micros, "unit": "us", "mb_per_s": speed, "protocol": route
        })),
    }?)
}
