//! What can be timed.

use super::memory::Memory;
use super::timing::Clock;
use super::{pair, team};
use crate::failure::{Failure, Result};
use clap::ValueEnum;
use clap::builder::PossibleValue;
use sinew::{Collective, Op, Team};
use std::sync::LazyLock;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Test {
    Latency,
    Echo,
    Stream,
    Exchange,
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
                Test::Exchange,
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
            Test::Exchange => {
                ("exchange", "Every rank sends a message to every other, all at once")
            }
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
    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    pub fn collective(self) -> Option<Collective> {
        if let Test::Team(collective) = self { Some(collective) } else { None }
    }

    pub fn sizes(self, asked: &[usize]) -> &[usize] {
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
    pub fn room(self, size: usize, ranks: usize) -> usize {
        match self {
            // A posted receive takes a few hundred bytes besides its buffer.
            Test::Match => size.saturating_mul(256),
            Test::Team(collective) if collective.gathers() || collective.scatters() => {
                size.saturating_mul(ranks)
            }
            Test::Exchange => size.saturating_mul(ranks),
            _ => size,
        }
    }

    /// Whether it times tagged messages of its size, so that one protocol carries them all.
    pub fn is_messages(self) -> bool {
        matches!(self, Test::Latency | Test::Echo | Test::Stream | Test::Exchange)
    }

    /// The lane and protocol to the next rank, or the provider and algorithm.
    pub fn route(self, team: &Team, size: usize, memory: &mut Memory) -> sinew::Result<String> {
        match self.collective() {
            Some(collective) => team.algorithm(collective, size),
            None => team.route(
                (team.rank() + 1) % team.size(),
                &memory.both().0[..if self == Test::Match { 4 } else { size }],
            ),
        }
    }

    /// The sizes up to `most` whose route is not that of the size before, which is `step` less.
    pub fn thresholds(
        self,
        team: &Team,
        most: usize,
        memory: &mut Memory,
    ) -> sinew::Result<Vec<usize>> {
        let (step, mut found, mut from) = (self.step(), Vec::new(), 1);
        let mut route = |steps| self.route(team, steps * step, memory);
        while from < most / step {
            let (known, mut beyond) = (route(from)?, (from + from.div_ceil(4)).min(most / step));
            if route(beyond)? != known {
                while from + 1 < beyond {
                    let middle = from.midpoint(beyond);
                    *if route(middle)? == known { &mut from } else { &mut beyond } = middle;
                }
                found.push(beyond * step);
            }
            from = beyond;
        }
        Ok(found)
    }

    /// The bytes of an element.
    pub fn step(self) -> usize {
        if self.collective().is_some_and(Collective::reduces) { size_of::<f32>() } else { 1 }
    }

    /// Times a test of messages or of a collective, which are those that need only a team.
    pub fn measure(
        self,
        team: &Team,
        size: usize,
        memory: &mut Memory,
        clock: &mut Clock,
    ) -> sinew::Result<Measured> {
        let (outgoing, incoming) = memory.both();
        let timed = match self {
            Test::Team(collective) => {
                return team::measure(team, clock, collective, size, outgoing, incoming);
            }
            Test::Exchange => return team::exchange(team, clock, size, outgoing, incoming),
            Test::Match => return pair::deep_match(team, clock, size),
            Test::Echo => pair::echo,
            Test::Stream => pair::stream,
            _ => pair::latency,
        };
        timed(team, clock, &mut outgoing[..size], &mut incoming[..size])
    }
}

/// What one test found at one size.
pub struct Measured {
    pub seconds: f64,
    /// Whether this rank's data was right.
    pub intact: bool,
}

impl Measured {
    /// Its seconds, if the data was right on every rank.
    pub fn checked(&self, team: &Team, test: Test, size: usize) -> Result<f64> {
        let mut wrong = [0];
        team.allreduce(&[if self.intact { 0 } else { team.rank() + 1 }], &mut wrong, Op::Max)?;
        match wrong[0].checked_sub(1) {
            None => Ok(self.seconds),
            Some(_) if team.rank() > 0 => Err(Failure::Reported),
            Some(rank) => Err(Failure::Failed(format!(
                "wrong data: {}, {size} bytes, on rank {rank}",
                test.name()
            ))),
        }
    }
}
