//! `sinew bench`: times messages and collectives on ordinary heap buffers, and checks their data.

mod memory;
mod one_sided;
mod pair;
mod rows;
mod team;
mod timing;

use crate::failure::{Failure, Result};
use crate::output::Format;
use crate::ranks::Ranks;
use clap::ValueEnum;
use clap::builder::PossibleValue;
use memory::Memory;
use rows::{Printer, Row};
use sinew::{Collective, Job, Op};
use sinew_core::config::parse_size;
use std::process::ExitCode;
use std::sync::LazyLock;

/// Measure messages and collectives, checking the data
///
/// Each figure is the median of seven batches of at least 10 ms, taken on the slowest rank. The
/// first eight tests run between ranks 0 and 1. A TSV row is: test, bytes, time, "us".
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Test {
    Latency,
    Echo,
    Stream,
    Match,
    Put,
    Get,
    Atomic,
    Active,
    Team(Collective),
}

impl ValueEnum for Test {
    fn value_variants<'a>() -> &'a [Test] {
        static ALL: LazyLock<Vec<Test>> = LazyLock::new(|| {
            let collectives = Collective::ALL.iter().copied().map(Test::Team);
            [
                Test::Latency,
                Test::Echo,
                Test::Stream,
                Test::Match,
                Test::Put,
                Test::Get,
                Test::Atomic,
                Test::Active,
            ]
            .into_iter()
            .chain(collectives)
            .collect()
        });
        &ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        let (name, help) = match *self {
            Test::Latency => ("latency", "Half of a round trip"),
            Test::Echo => (
                "echo",
                "Half of a round trip in which each side returns what it has just received",
            ),
            Test::Stream => ("stream", "One of 64 messages in flight"),
            Test::Match => {
                ("match", "One message into a queue of posted receives, matched in reverse order")
            }
            Test::Put => ("put", "Half of a round trip of puts, each side watching its own memory"),
            Test::Get => ("get", "One get"),
            Test::Atomic => ("atomic", "One fetch-and-add of 64 bits"),
            Test::Active => ("am", "Half of a round trip of active messages"),
            Test::Team(collective) => (
                collective.name(),
                match (collective.reduces(), collective.has_root()) {
                    (true, true) => "One sum of f32, to each root in turn",
                    (true, false) => "One sum of f32",
                    (false, true) => "One call, with each root in turn",
                    (false, false) => "One call",
                },
            ),
        };
        Some(PossibleValue::new(name).help(help))
    }
}

impl Test {
    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    fn collective(self) -> Option<Collective> {
        if let Test::Team(collective) = self { Some(collective) } else { None }
    }

    fn sizes(self, asked: &[usize]) -> &[usize] {
        match self {
            Test::Team(collective) if !collective.has_data() => &[0],
            Test::Atomic => &[8],
            _ if !asked.is_empty() => asked,
            Test::Latency | Test::Echo | Test::Stream => {
                &[8, 128, 1 << 10, 8 << 10, 64 << 10, 1 << 20, 4 << 20]
            }
            Test::Match => &[16, 512, 16 << 10],
            _ => &[8, 1 << 10, 64 << 10, 1 << 20],
        }
    }

    /// The bytes that each of the two buffers needs.
    fn room(self, size: usize, ranks: usize) -> usize {
        match self {
            // A posted receive takes a few hundred bytes besides its buffer.
            Test::Match => size.saturating_mul(256),
            Test::Team(collective) if collective.gathers() || collective.scatters() => {
                size.saturating_mul(ranks)
            }
            _ => size,
        }
    }
}

/// What one test found at one size.
struct Measured {
    seconds: f64,
    /// Whether this rank's data was right.
    intact: bool,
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
        let tests = if self.tests.is_empty() { Test::value_variants() } else { &self.tests };
        let rows = tests
            .iter()
            .copied()
            .filter(possible)
            .flat_map(|test| test.sizes(&self.sizes).iter().map(move |&size| (test, size)));
        let rows: Vec<_> =
            rows.filter(|&row| !matches!(row, (Test::Match | Test::Put, 0))).collect();
        let room = rows.iter().map(|&(test, size)| test.room(size, ranks)).max().unwrap_or(0);
        Ok((rows, room))
    }
}

pub fn main(options: &Options) -> Result<ExitCode> {
    if let Some(ranks) = options.ranks.to_start()? {
        memory::afford(
            options.plan(ranks as usize)?.1.saturating_mul(2),
            ranks as usize,
            "--sizes",
        )?;
    }
    options.ranks.each(|job| run(options, job))
}

fn run(options: &Options, job: &Job) -> Result<ExitCode> {
    let world = job.world();
    let (rows, room) = options.plan(world.size())?;
    let mut memory = Memory::new(job, options.memory, room)?;
    let mut printer = (world.rank() == 0).then(|| Printer::new(options.format));
    for (test, size) in rows {
        let (outgoing, incoming) = memory.both();
        let mut route = match test.collective() {
            Some(collective) => world.algorithm(collective, size)?,
            None => world.route(
                (world.rank() + 1) % world.size(),
                &outgoing[..if test == Test::Match { 4 } else { size }],
            )?,
        };
        let measured = match test {
            Test::Latency => pair::latency(&world, &mut outgoing[..size], &mut incoming[..size]),
            Test::Echo => pair::echo(&world, &mut outgoing[..size], &mut incoming[..size]),
            Test::Stream => pair::stream(&world, &mut outgoing[..size], &mut incoming[..size]),
            Test::Match => pair::deep_match(&world, size),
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
            Test::Team(collective) => team::measure(&world, collective, size, outgoing, incoming),
        }?;
        let mut wrong = [0];
        world.allreduce(
            &[if measured.intact { 0 } else { world.rank() + 1 }],
            &mut wrong,
            Op::Max,
        )?;
        if wrong[0] > 0 {
            let message =
                format!("wrong data: {}, {size} bytes, on rank {}", test.name(), wrong[0] - 1);
            return if world.rank() == 0 {
                Err(Failure::Failed(message))
            } else {
                Ok(ExitCode::FAILURE)
            };
        }
        let moved = if test == Test::Match { 0 } else { size };
        let row = Row { test: test.name(), size, seconds: measured.seconds, moved, route };
        let printed = printer.as_mut().map_or(Ok(()), |printer| printer.row(&row));
        let mut stop = [u8::from(printed.is_err())];
        world.bcast(0, &mut stop)?;
        printed?;
        if stop == [1] {
            break;
        }
    }
    Ok(ExitCode::SUCCESS)
}

pub use memory::afford;
