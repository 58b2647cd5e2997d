//! What can be timed.

use super::memory::{Memory, fill};
use super::timing::{Measured, Setup};
use super::{pair, team};
use crate::failure::{Failure, Result};
use clap::builder::PossibleValue;
use sinew::{Collective, Op, Team};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Test {
    Latency,
    Echo,
    Stream,
    Exchange,
    Match,
    Threads,
    Put,
    Get,
    Atomic,
    Active,
    Team(Collective),
}

impl Test {
    pub fn all() -> Vec<Test> {
        use Test::*;
        let messages = [Latency, Echo, Stream, Exchange, Match, Threads, Put, Get, Atomic, Active];
        messages.into_iter().chain(Collective::ALL.iter().copied().map(Team)).collect()
    }

    fn name_and_help(self) -> (&'static str, &'static str) {
        match self {
            Test::Latency => ("latency", "Half of a round trip"),
            Test::Echo => ("echo", "The same, with each side returning what it has just received"),
            Test::Stream => ("stream", "One of 64 messages in flight"),
            Test::Exchange => ("exchange", "Every rank sends to every other, all at once"),
            Test::Match => ("match", "One message into a queue of receives, matched in reverse"),
            Test::Threads => (
                "threads",
                "One message, as four threads of each rank send and receive 64 at a time",
            ),
            Test::Put => ("put", "Half of a round trip of puts, each side watching its own memory"),
            Test::Get => ("get", "One get"),
            Test::Atomic => ("atomic", "One fetch-and-add of 64 bits"),
            Test::Active => ("am", "Half of a round trip of active messages"),
            Test::Team(collective) => match (collective.reduces(), collective.has_root()) {
                (true, true) => (collective.name(), "One sum of f32, to each root in turn"),
                (true, false) => (collective.name(), "One sum of f32"),
                (false, true) => (collective.name(), "One call, with each root in turn"),
                (false, false) => (collective.name(), "One call"),
            },
        }
    }

    pub fn name(self) -> &'static str {
        self.name_and_help().0
    }

    pub fn argument(self) -> PossibleValue {
        PossibleValue::new(self.name()).help(self.name_and_help().1)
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
            Test::Threads => &[8, 1 << 10],
            _ => &[8, 1 << 10, 64 << 10, 1 << 20],
        }
    }

    /// The bytes that each of the two buffers needs.
    pub fn room(self, size: usize, ranks: usize) -> usize {
        size.saturating_mul(match self {
            // A posted receive takes a few hundred bytes besides its buffer.
            Test::Match => 256,
            Test::Team(collective) if collective.gathers() || collective.scatters() => ranks,
            Test::Exchange => ranks,
            _ => 1,
        })
    }

    /// Whether it times tagged messages of its size, so that one protocol carries them all.
    pub fn is_messages(self) -> bool {
        matches!(self, Test::Latency | Test::Echo | Test::Stream | Test::Exchange)
    }

    /// Whether a setting chooses its protocol or algorithm.
    pub fn has_choice(self) -> bool {
        self.is_messages() || self.collective().is_some()
    }

    /// The lane and protocol to the next rank, or the provider and algorithm.
    pub fn route(self, team: &Team, size: usize, memory: &mut Memory) -> Result<String> {
        let next = (team.rank() + 1) % team.size();
        Ok(match self {
            Test::Team(collective) => team.algorithm(collective, size),
            Test::Match => team.route(next, memory.both(4)[0]),
            _ => team.route(next, memory.both(size)[0]),
        }?)
    }

    /// The sizes up to `most` whose route is not that of the size before, which is `step` less.
    pub fn thresholds(self, team: &Team, most: usize, memory: &mut Memory) -> Result<Vec<usize>> {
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

    /// Cuts the buffers to length, and fills them unless the test does that itself.
    pub fn buffers<'a>(
        self,
        team: &Team,
        size: usize,
        memory: &'a mut Memory,
    ) -> [&'a mut [u8]; 2] {
        let [outgoing, incoming] = memory.both(self.room(size, team.size()));
        if !matches!(self, Test::Team(_) | Test::Match) {
            fill(team.rank(), outgoing, incoming);
        }
        [outgoing, incoming]
    }

    /// Times a test of tagged messages or of a collective.
    pub fn measure(self, setup: Setup, size: usize) -> sinew::Result<Measured> {
        match self {
            Test::Team(which) if which.reduces() => team::reduction(setup, which, size),
            Test::Team(which) => team::movement(setup, which, size),
            Test::Exchange => team::exchange(setup, size),
            Test::Match => pair::deep_match(setup, size),
            Test::Stream => pair::stream(setup),
            _ => pair::latency(setup, self == Test::Echo),
        }
    }

    /// The seconds, if the data was right on every rank.
    pub fn verify(self, team: &Team, size: usize, (seconds, intact): Measured) -> Result<f64> {
        let (name, mut wrong) = (self.name(), [0]);
        team.allreduce(&[if intact { 0 } else { team.rank() + 1 }], &mut wrong, Op::Max)?;
        match wrong[0].checked_sub(1) {
            None => Ok(seconds),
            Some(_) if team.rank() > 0 => Err(Failure::Exit(1)),
            Some(rank) => {
                Err(Failure::Failed(format!("wrong data: {name}, {size} bytes, on rank {rank}")))
            }
        }
    }
}
