//! Races the automatic choice against every other, in short interleaved rounds. Every rank of the
//! team makes the same calls and comes to the same figures.

use super::memory::Memory;
use super::test::Test;
use super::timing::{Clock, median};
use crate::failure::Result;
use sinew::Team;
use sinew::raw::trial;
use sinew_core::Bytes;
use sinew_core::coll::segment;
use std::time::Instant;

/// One protocol must serve all of these at a size.
pub const MESSAGES: &[Test] = &[Test::Latency, Test::Echo, Test::Stream, Test::Exchange];
/// With fewer rounds a row says nothing.
const FEWEST: usize = 4;

/// What a job of many ranks runs when it is one of several, and the longest block that it tries.
pub const OVERSUBSCRIBED: [u32; 2] = [8, 32];
pub const CROWD_TESTS: [Test; 2] = [Test::Exchange, Test::Team(sinew::Collective::Alltoall)];
pub const CROWD_LONGEST: usize = 4 << 10;

struct Entrant {
    /// Such as `shm eager-copy` or `p2p bruck`.
    name: String,
    /// One for each case.
    clocks: Vec<Clock>,
    /// One for each round that it has stayed in.
    seconds: Vec<f64>,
}

/// What one choice has to serve. A round's time is the geometric mean over the cases.
pub struct Row {
    pub size: usize,
    cases: Vec<(Test, usize)>,
    /// The automatic choice comes first.
    entrants: Vec<Entrant>,
}

/// The rows of a collective, or of messages, by size.
pub struct Series {
    pub name: String,
    tests: Vec<Test>,
    memory: &'static str,
    pub rows: Vec<Row>,
}

/// Rank 0's text.
pub fn from_first(team: &Team, ours: String) -> Result<String> {
    let (mut length, mut bytes) = ([ours.len()], ours.into_bytes());
    team.bcast(0, &mut length)?;
    bytes.resize(length[0], 0);
    team.bcast(0, &mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// Rank 0's thresholds.
fn thresholds(team: &Team, test: Test, most: usize, memory: &mut Memory) -> Result<Vec<usize>> {
    let found = test.thresholds(team, most, memory)?;
    let found = from_first(team, found.iter().map(|size| format!("{size} ")).collect())?;
    Ok(found.split(' ').filter_map(|size| size.parse().ok()).collect())
}

/// The sizes that a collective, or messages, are tried at: powers of `factor`, as far as a rank can afford.
pub fn ladder(team: &Team, tests: &[Test], factor: usize, longest: usize) -> Vec<usize> {
    let most = (if tests[0].is_messages() { 8 << 20 } else { 2 << 20 }) / team.size();
    let sizes = std::iter::successors(Some(tests[0].step()), |size| Some(size * factor));
    sizes.take_while(|&size| size <= most.min(longest).max(4)).collect()
}

impl Row {
    /// How many times as long entrant `one` takes as `other`.
    fn ratio(&self, one: usize, other: usize) -> f64 {
        median(self.ratios(one, other))
    }

    fn ratios(&self, one: usize, other: usize) -> Vec<f64> {
        let pairs = self.entrants[one].seconds.iter().zip(&self.entrants[other].seconds);
        pairs.map(|(one, other)| one / other).collect()
    }

    /// Whether it has beaten the automatic choice too often for chance: by two standard deviations.
    fn is_ahead(&self, entrant: usize) -> bool {
        let signs =
            Vec::from_iter(self.ratios(0, entrant).into_iter().map(|ratio| (ratio - 1.0).signum()));
        signs.iter().sum::<f64>() >= 2.0 * (signs.len() as f64).sqrt()
    }

    pub fn rounds(&self) -> usize {
        self.entrants[0].seconds.len()
    }

    /// Whether it has had enough rounds to say anything.
    pub fn is_known(&self) -> bool {
        self.rounds() >= FEWEST
    }

    /// Whether more rounds might show that another entrant wins.
    pub fn is_close(&self) -> bool {
        (1..self.entrants.len()).any(|entrant| self.ratio(entrant, 0) < 1.1)
    }

    /// The fastest entrant, if it beats the automatic choice by more than `margin`, and else that.
    /// With a margin it must also have done so steadily.
    pub fn winner(&self, margin: f64) -> usize {
        let rivals = (1..self.entrants.len())
            .filter(|&rival| self.is_known() && (margin == 0.0 || self.is_ahead(rival)));
        let best = rivals.max_by(|&a, &b| self.ratio(0, a).total_cmp(&self.ratio(0, b)));
        best.filter(|&best| self.ratio(0, best) > 1.0 + margin).unwrap_or(0)
    }

    /// The share by which the automatic choice is slower than the fastest.
    pub fn regret(&self) -> f64 {
        self.ratio(0, self.winner(0.0)) - 1.0
    }

    pub fn name(&self, entrant: usize) -> &str {
        &self.entrants[entrant].name
    }

    /// In proportion to the automatic choice's, as the two were timed side by side.
    pub fn seconds(&self, entrant: usize) -> f64 {
        median(self.entrants[0].seconds.clone()) / self.ratio(0, entrant)
    }

    /// How many times as long the one of these names takes as the other, if both ran.
    fn between(&self, names: [&str; 2]) -> Option<f64> {
        let [one, other] =
            names.map(|name| self.entrants.iter().position(|known| known.name == name));
        Some(self.ratio(one?, other?)).filter(|ratio| ratio.is_finite())
    }

    /// One that is far behind the automatic choice drops out, and leaves its time to the rest.
    fn is_in(&self, entrant: usize) -> bool {
        let rounds = self.entrants[entrant].seconds.len();
        let limit = if rounds < 2 * FEWEST { 1.6 } else { 1.25 };
        rounds == self.rounds() && (rounds < FEWEST || self.ratio(entrant, 0) < limit)
    }
}

impl Series {
    /// A row for each size, and with `edges` for those on both sides of each threshold between them.
    pub fn new(
        team: &Team,
        tests: &[Test],
        sizes: &[usize],
        edges: bool,
        memory: &mut Memory,
    ) -> Result<Series> {
        let (test, mut sizes) = (tests[0], tests[0].sizes(sizes).to_vec());
        let name = if tests.len() > 1 { "messages".into() } else { test.name() };
        let mut series =
            Series { name, tests: tests.to_vec(), memory: memory.name(), rows: Vec::new() };
        let most = sizes.iter().copied().max().unwrap_or(0);
        let found = thresholds(team, test, if edges { most } else { 0 }, memory)?;
        sizes.extend(found.iter().flat_map(|&size| [size - test.step(), size]));
        sizes.sort_unstable();
        sizes.dedup();
        // Ranks give these different sizes, so the choice cannot go by size.
        let together = test.collective().is_some_and(|collective| collective.is_asymmetric());
        for sizes in sizes.chunks(if together { usize::MAX } else { 1 }) {
            series.rows.push(series.row(team, sizes, memory)?);
        }
        Ok(series)
    }

    /// The first of its tests, which all have the same choices.
    fn test(&self) -> Test {
        self.tests[0]
    }

    fn row(&self, team: &Team, sizes: &[usize], memory: &mut Memory) -> Result<Row> {
        let cases = Vec::from_iter(
            self.tests.iter().flat_map(|&test| sizes.iter().map(move |&size| (test, size))),
        );
        let (size, clocks) = (sizes[sizes.len() - 1], vec![Clock::Brief(0); cases.len()]);
        let names = from_first(team, self.entrants(team, size, memory)?.join(","))?;
        let entrant =
            |name: &str| Entrant { name: name.into(), clocks: clocks.clone(), seconds: Vec::new() };
        Ok(Row { size, cases, entrants: names.split(',').map(entrant).collect() })
    }

    /// The sizes at which some choice's time jumps: a message takes another protocol, or a slot of the
    /// team segment moves. Blocks may travel singly or together.
    fn jumps(&self, team: &Team, memory: &mut Memory) -> Result<Vec<usize>> {
        let most = self.rows.last().map_or(0, |row| row.size);
        let mut firsts = thresholds(team, Test::Latency, most, memory)?;
        if !self.test().is_messages() {
            firsts.extend(segment::SLOT_LIMITS.map(|limit| limit + 1));
        }
        let sizes = firsts.into_iter().flat_map(|first| [first, first.div_ceil(team.size())]);
        Ok(sizes.map(|size| size.next_multiple_of(self.test().step())).collect())
    }

    /// Adds rows between any two that have different winners, to narrow down where one takes over: on
    /// both sides of a jump if there is one, as no curve through the two says where that is.
    pub fn bisect(&mut self, team: &Team, margin: f64, memory: &mut Memory) -> Result<()> {
        let (jumps, step) = (self.jumps(team, memory)?, self.test().step());
        for at in (1..self.rows.len()).rev() {
            let pair = [&self.rows[at - 1], &self.rows[at]];
            let [low, high] = pair.map(|row| row.size);
            let names = pair.map(|row| row.name(row.winner(margin)));
            let is_tie =
                |row: &&Row| row.between(names).is_some_and(|by| by.ln().abs() < 2.0 * margin);
            if names[0] == names[1] || pair.iter().all(is_tie) {
                continue;
            }
            let middle = (low * high).isqrt().next_multiple_of(step);
            let inside = jumps.iter().filter(|&&jump| low < jump && jump <= high);
            let sizes = match inside.min_by_key(|jump| jump.abs_diff(middle)) {
                Some(&jump) => vec![jump, jump - step],
                None => Vec::from_iter((middle > low + low / 8).then_some(middle)),
            };
            for size in sizes.into_iter().filter(|&size| low < size && size < high) {
                self.rows.insert(at, self.row(team, &[size], memory)?);
            }
        }
        Ok(())
    }

    fn entrants(&self, team: &Team, size: usize, memory: &mut Memory) -> Result<Vec<String>> {
        let mut names = vec![self.test().route(team, size, memory)?];
        let all: Vec<_> = match self.test().collective() {
            Some(collective) => (collective.algorithms().iter())
                .map(|known| format!("{} {}", known.provider().name(), known.name()))
                .collect(),
            None => {
                let lane = names[0].split(' ').next().unwrap_or_default();
                sinew_core::proto::Protocol::ALL
                    .iter()
                    .map(|protocol| format!("{lane} {}", protocol.name()))
                    .collect()
            }
        };
        for name in all {
            self.force(team, Some(&name));
            if !names.contains(&name) && self.test().route(team, size, memory)? == name {
                names.push(name);
            }
        }
        self.force(team, None);
        Ok(names)
    }

    fn force(&self, team: &Team, name: Option<&str>) {
        let entry = name.map(|name| self.entry(team, name, 0, None)).unwrap_or_default();
        if self.test().is_messages() {
            trial::force_protocols(team, &entry)
        } else {
            trial::force_algorithms(team, &entry)
        }
    }

    /// The setting that takes the series' entries.
    pub fn setting(&self) -> &'static str {
        if self.test().is_messages() { "SINEW_PROTO_TUNE" } else { "SINEW_COLL_TUNE" }
    }

    /// The entry that gives an entrant the sizes from `first` until `beyond`.
    fn entry(&self, team: &Team, name: &str, first: usize, beyond: Option<usize>) -> String {
        let (place, way) = name.split_once(' ').unwrap_or_default();
        let bytes = |size| {
            self.test()
                .collective()
                .map_or(size as u64, |collective| trial::message_size(team, collective, size))
        };
        let last = beyond.and_then(|beyond| bytes(beyond).checked_sub(1)).unwrap_or(u64::MAX);
        let sizes = format!("{}-{}", Bytes(bytes(first)), Bytes(last));
        match self.test().collective() {
            Some(collective) => format!("{}:{sizes}:{place}:inf:@{way}", collective.name()),
            None => format!("{place}:{}:{sizes}:@{way}", self.memory),
        }
    }

    /// The size at which the winner of row `at` takes over from that of the row before.
    fn crossing(&self, at: usize, margin: f64) -> Option<usize> {
        let Some(before) = at.checked_sub(1).map(|before| &self.rows[before]) else {
            return Some(0);
        };
        let Some(row) = self.rows.get(at) else {
            return (1..1 << 20)
                .contains(&before.size)
                .then_some(before.size + before.size / 2 + 1);
        };
        let names = [before, row].map(|row| row.name(row.winner(margin)));
        let gaps =
            before.between(names).zip(row.between(names)).map(|(low, high)| (low.ln(), high.ln()));
        let share =
            gaps.filter(|(low, high)| low < high).map_or(0.5, |(low, high)| low / (low - high));
        let (low, high) = (before.size.max(1) as f64, row.size as f64);
        Some(
            ((low * (high / low).powf(share.clamp(0.0, 1.0))) as usize)
                .clamp(before.size + 1, row.size),
        )
    }

    /// For each row that another beats by more than `margin`, the entry that gives its sizes to that one.
    /// Neighbours with one winner have the same entry.
    pub fn remedies(&self, team: &Team, margin: f64) -> Vec<Option<String>> {
        let winners = Vec::from_iter(self.rows.iter().map(|row| {
            Some(row.winner(margin)).filter(|&winner| winner > 0).map(|winner| row.name(winner))
        }));
        let mut all = Vec::new();
        for run in winners.chunk_by(PartialEq::eq) {
            let [first, beyond] =
                [all.len(), all.len() + run.len()].map(|at| self.crossing(at, margin));
            let entry = run[0].map(|name| self.entry(team, name, first.unwrap_or(0), beyond));
            all.extend(run.iter().map(|_| entry.clone()));
        }
        all
    }

    fn round(&mut self, team: &Team, at: usize, memory: &mut Memory) -> Result<()> {
        let row = &self.rows[at];
        let mut order =
            Vec::from_iter((0..row.entrants.len()).filter(|&entrant| row.is_in(entrant)));
        // Each meets caches as another has left them, so none always follows the same one.
        fastrand::Rng::with_seed(row.rounds() as u64).shuffle(&mut order);
        for entrant in order {
            self.force(team, (entrant > 0).then(|| self.rows[at].name(entrant)));
            let Row { cases, entrants, .. } = &mut self.rows[at];
            let mut logarithms = 0.0;
            for (&(test, size), clock) in cases.iter().zip(&mut entrants[entrant].clocks) {
                logarithms +=
                    test.measure(team, size, memory, clock)?.checked(team, test, size)?.ln();
            }
            entrants[entrant].seconds.push((logarithms / cases.len() as f64).exp());
        }
        self.force(team, None);
        Ok(())
    }
}

/// Goes round the rows that are `open` until none is, and returns `false` if the time is up first.
pub fn race(
    team: &Team,
    all: &mut [Series],
    memory: &mut Memory,
    end: Option<Instant>,
    open: impl Fn(&Row) -> bool,
) -> Result<bool> {
    loop {
        let mut any = false;
        for series in &mut *all {
            for at in 0..series.rows.len() {
                let row = &series.rows[at];
                let has_rival = (1..row.entrants.len()).any(|entrant| row.is_in(entrant));
                if !open(row) || !has_rival && row.is_known() {
                    continue;
                }
                let mut is_up = [u8::from(end.is_some_and(|end| Instant::now() > end))];
                team.bcast(0, &mut is_up)?;
                if is_up == [1] {
                    return Ok(false);
                }
                series.round(team, at, memory)?;
                any = true;
            }
        }
        if !any {
            return Ok(true);
        }
    }
}
