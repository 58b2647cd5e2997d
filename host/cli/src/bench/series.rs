//! Races the automatic choice against every other, in short interleaved rounds. Every rank of the
//! team makes the same calls and comes to the same figures.

use super::memory::Memory;
use super::row::{Candidate, Row};
use super::test::Test;
use super::timing::{Clock, Setup};
use crate::failure::Result;
use crate::ranks::{bcast_flag, bcast_list, bcast_text};
use sinew::raw::trial;
use sinew::{Collective, Team};
use sinew_core::Bytes;
use sinew_core::coll::{Shape, segment};
use sinew_core::proto::Protocol;
use std::time::Instant;

/// The sizes of the extra jobs, which measure only short all-to-all traffic.
pub const OVERSUBSCRIBED: [u32; 2] = [8, 32];

/// The name of an automatic choice that follows its own measurements.
const MEASURED: &str = "measured";

/// The tests of each series that a job measures, with messages first, and its longest size.
pub fn workload(oversubscribed: bool) -> (Vec<Vec<Test>>, usize) {
    if oversubscribed {
        return (vec![vec![Test::Exchange], vec![Test::Team(Collective::Alltoall)]], 4 << 10);
    }
    let mut all = vec![vec![Test::Latency, Test::Echo, Test::Stream, Test::Exchange]];
    all.extend(Collective::ALL.iter().map(|&collective| vec![Test::Team(collective)]));
    (all, usize::MAX)
}

/// The sizes that a test is tried at: powers of `factor`, as far as a rank can afford.
pub fn powers(team: &Team, test: Test, factor: usize, longest: usize) -> Vec<usize> {
    let most = (if test.is_messages() { 8 << 20 } else { 2 << 20 }) / team.size();
    let sizes = std::iter::successors(Some(test.step()), |size| Some(size * factor));
    sizes.take_while(|&size| size <= most.min(longest).max(4)).collect()
}

/// The rows of a collective, or of messages, by size.
pub struct Series<'a> {
    pub team: &'a Team,
    /// One choice must serve all of these at a size.
    tests: &'a [Test],
    /// The first of them.
    test: Test,
    memory: &'static str,
    pub rows: Vec<Row>,
}

impl<'a> Series<'a> {
    /// A row for each size, and with `edges` for those on both sides of each threshold between them.
    pub fn new(
        team: &'a Team,
        tests: &'a [Test],
        sizes: &[usize],
        edges: bool,
        memory: &mut Memory,
    ) -> Result<Self> {
        let (test, mut sizes) = (tests[0], tests[0].sizes(sizes).to_vec());
        let mut series = Series { team, tests, test, memory: memory.name, rows: Vec::new() };
        let most = sizes.iter().copied().max().filter(|_| edges).unwrap_or(0);
        let thresholds = bcast_list(team, test.thresholds(team, most, memory)?)?;
        sizes.extend(thresholds.iter().flat_map(|&size| [size - test.step(), size]));
        sizes.sort_unstable();
        sizes.dedup();
        // Ranks give these different sizes, so the choice cannot go by size.
        let together = test.collective().is_some_and(Collective::is_asymmetric);
        for sizes in sizes.chunks(if together { usize::MAX } else { 1 }) {
            series.rows.push(series.row(sizes, memory)?);
        }
        Ok(series)
    }

    /// Its candidates are the automatic choice, and each other that can be forced on rank 0.
    fn row(&self, sizes: &[usize], memory: &mut Memory) -> Result<Row> {
        let size = sizes[sizes.len() - 1];
        let mut names = vec![self.test.route(self.team, size, memory)?];
        let lane = &names[0].split(' ').next().unwrap_or_default().to_owned();
        let is_measured = match self.test.collective() {
            Some(collective) => trial::measures_algorithm(self.team, collective, size),
            None => trial::measures_protocol(self.team, memory.both(size)[0]),
        };
        if is_measured {
            names[0] = MEASURED.into();
        }
        let all: Vec<_> = match self.test.collective().map(Collective::algorithms) {
            Some(all) => {
                all.iter().map(|one| [one.provider().name(), one.name()].join(" ")).collect()
            }
            None => Protocol::ALL.iter().map(|one| [lane.as_str(), one.name()].join(" ")).collect(),
        };
        for name in all {
            self.force(Some(&name));
            if !names.contains(&name) && self.test.route(self.team, size, memory)? == name {
                names.push(name);
            }
        }
        self.force(None);
        let cases = self.tests.iter().flat_map(|&test| sizes.iter().map(move |&size| (test, size)));
        let mut row = Row { size, cases: cases.collect(), candidates: Vec::new() };
        for name in bcast_text(self.team, names.join(","))?.split(',') {
            let clock = if name == MEASURED { Clock::Settled(0) } else { Clock::Brief(0) };
            let clocks = vec![clock; row.cases.len()];
            row.candidates.push(Candidate { name: name.into(), clocks, seconds: Vec::new() });
        }
        Ok(row)
    }

    fn force(&self, name: Option<&str>) {
        let entry = name.map(|name| self.entry(name, 0, None)).unwrap_or_default();
        match self.test {
            Test::Team(_) => trial::force_algorithms(self.team, &entry),
            _ => trial::force_protocols(self.team, &entry),
        }
    }

    /// The entry of a setting that gives a candidate the sizes from `first` until `beyond`.
    fn entry(&self, name: &str, first: usize, beyond: Option<usize>) -> String {
        let ((place, way), ranks) = (name.split_once(' ').unwrap_or_default(), self.team.size());
        let bytes = |size| match self.test {
            Test::Team(which) => Shape::new(which, 0, ranks as u32, size, 1).message_size(),
            _ => size as u64,
        };
        let last = beyond.and_then(|beyond| bytes(beyond).checked_sub(1)).unwrap_or(u64::MAX);
        let sizes = format!("{}-{}", Bytes(bytes(first)), Bytes(last));
        match self.test {
            Test::Team(collective) => format!("{}:{sizes}:{place}:inf:@{way}", collective.name()),
            _ => format!("{place}:{}:{sizes}:@{way}", self.memory),
        }
    }

    /// The sizes at which some choice's time jumps: a message takes another protocol, or a slot of the
    /// team segment moves. Blocks may travel singly or together.
    fn jumps(&self, memory: &mut Memory) -> Result<Vec<usize>> {
        let most = self.rows.last().map_or(0, |row| row.size);
        let mut firsts = bcast_list(self.team, Test::Latency.thresholds(self.team, most, memory)?)?;
        if !self.test.is_messages() {
            firsts.extend(segment::SLOT_LIMITS.map(|limit| limit + 1));
        }
        let sizes = firsts.into_iter().flat_map(|first| [first, first.div_ceil(self.team.size())]);
        Ok(sizes.map(|size| size.next_multiple_of(self.test.step())).collect())
    }

    /// Adds rows between any two that have different winners, to narrow down where one takes over: on
    /// both sides of a jump if there is one, as no curve through the two says where that is.
    pub fn bisect(&mut self, margin: f64, memory: &mut Memory) -> Result<()> {
        let (jumps, step) = (self.jumps(memory)?, self.test.step());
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
                self.rows.insert(at, self.row(&[size], memory)?);
            }
        }
        Ok(())
    }

    /// The size at which the winner of row `at` takes over from that of the row before.
    fn crossing(&self, at: usize, margin: f64) -> Option<usize> {
        let Some(before) = self.rows[..at].last() else { return Some(0) };
        let Some(row) = self.rows.get(at) else {
            return (1..1 << 20).contains(&before.size).then(|| before.size * 3 / 2 + 1);
        };
        let names = [before, row].map(|row| row.name(row.winner(margin)));
        let share = match [before, row].map(|row| row.between(names).map(f64::ln)) {
            [Some(low), Some(high)] if low < high => (low / (low - high)).clamp(0.0, 1.0),
            _ => 0.5,
        };
        let (low, high) = (before.size.max(1) as f64, row.size as f64);
        Some(((low * (high / low).powf(share)) as usize).clamp(before.size + 1, row.size))
    }

    /// For each row whose automatic choice is beaten by more than `margin`, the entry that gives its
    /// sizes to the winner. Neighbours with one winner have the same entry.
    pub fn remedies(&self, margin: f64) -> Vec<Option<String>> {
        let winners = Vec::from_iter(self.rows.iter().map(|row| match row.winner(margin) {
            0 => None,
            winner => Some(row.name(winner)),
        }));
        let mut all = Vec::new();
        for run in winners.chunk_by(PartialEq::eq) {
            let end = all.len() + run.len();
            let [first, beyond] = [all.len(), end].map(|at| self.crossing(at, margin));
            all.resize(end, run[0].map(|name| self.entry(name, first.unwrap_or(0), beyond)));
        }
        all
    }

    fn round(&mut self, at: usize, memory: &mut Memory) -> Result<()> {
        let (team, row) = (self.team, &self.rows[at]);
        let mut order = Vec::from_iter((0..row.candidates.len()).filter(|&one| row.is_in(one)));
        // Each meets caches as another has left them, so none always follows the same one.
        fastrand::Rng::with_seed(row.rounds() as u64).shuffle(&mut order);
        for candidate in order {
            self.force((candidate > 0).then(|| self.rows[at].name(candidate)));
            let Row { cases, candidates, .. } = &mut self.rows[at];
            let mut logarithms = 0.0;
            for (&(test, size), clock) in cases.iter().zip(&mut candidates[candidate].clocks) {
                let [outgoing, incoming] = test.buffers(team, size, memory);
                let measured = test.measure(Setup { team, clock, outgoing, incoming }, size)?;
                logarithms += test.verify(team, size, measured)?.ln();
            }
            candidates[candidate].seconds.push((logarithms / cases.len() as f64).exp());
        }
        self.force(None);
        Ok(())
    }
}

/// Goes round the rows until each has had its `rounds`. Returns `false` if the time is up first.
pub fn race(
    all: &mut [Series],
    memory: &mut Memory,
    end: Option<Instant>,
    rounds: &dyn Fn(&Row) -> usize,
) -> Result<bool> {
    let mut progressed = true;
    while std::mem::take(&mut progressed) {
        for series in &mut *all {
            for at in 0..series.rows.len() {
                let row = &series.rows[at];
                let has_rival = (1..row.candidates.len()).any(|rival| row.is_in(rival));
                if row.rounds() >= rounds(row) || !has_rival && row.is_known() {
                    continue;
                }
                if bcast_flag(series.team, end.is_some_and(|end| Instant::now() > end))? {
                    return Ok(false);
                }
                series.round(at, memory)?;
                progressed = true;
            }
        }
    }
    Ok(true)
}
