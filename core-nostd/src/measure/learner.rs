//! Keeps the fastest of a few ways.
//!
//! A *run* is a few samples of one way. A trial is a run of a rival between two runs of the best, and the rival wins
//! only if its median beats every sample of both. So noise seldom changes a choice, and drift never does.

use crate::Nanos;

/// The most ways that there are to choose from.
pub const WAYS: usize = 8;

/// A run has this many samples, after one that warms the caches.
const RUN: usize = 5;
/// It is over with three once it has moved the first of these many bytes, and with one once it has moved the second.
const LONG: [u64; 2] = [6 << 20, 32 << 20];
/// How many runs of the best pass between trials, at least and at most, while its time holds steady.
const FEWEST_BETWEEN: u16 = 24;
const MOST_BETWEEN: u16 = 512;
/// Trials may lose one part in this many of the time, and save up to so many nanoseconds.
const THRIFT: i64 = 64;
const SAVINGS: i64 = 1_000_000;

/// How long some bytes took.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// The way that they went.
    pub way: u8,
    /// From the start of the first to the start of whatever followed the last.
    pub time: Nanos,
    /// How many there were.
    pub bytes: u64,
}

/// The samples of one way. A cost is in picoseconds for a byte.
#[derive(Clone, Copy, Debug, smart_default::SmartDefault)]
struct Run {
    costs: [u32; RUN],
    count: u8,
    is_warm: bool,
    bytes: u64,
    /// The lowest cost, with that of the sample that warmed it. A pause in the traffic does not raise it.
    #[default(u32::MAX)]
    floor: u32,
}

/// The choice for one class of size.
#[derive(Clone, Copy, Debug, Default)]
pub struct Learner {
    best: u8,
    /// The rival that is on trial.
    trying: Option<u8>,
    /// A rival that has beaten the run before its trial, and has yet to beat the one after.
    ahead: Option<u8>,
    run: Run,
    /// The median of each way's last run, or 0.
    costs: [u32; WAYS],
    /// The lowest sample in the last run of the best.
    lowest: u32,
    /// What the best cost when the rivals were last all due.
    reference: u32,
    /// One bit for each rival that has not been tried since then.
    due: u8,
    runs_since_trial: u16,
    trials: u32,
    changes: u32,
    /// The nanoseconds that trials may still lose.
    savings: i64,
}

impl Learner {
    /// One that has measured nothing, and expects `way` to be the fastest.
    pub fn new(way: u8) -> Learner {
        Learner { best: way % WAYS as u8, savings: SAVINGS, ..Learner::default() }
    }

    /// The way to go now.
    #[inline]
    pub fn way(&self) -> u8 {
        self.trying.unwrap_or(self.best)
    }

    /// The way that has been fastest.
    pub fn best(&self) -> u8 {
        self.best
    }

    /// How often another way has become the best.
    pub fn changes(&self) -> u32 {
        self.changes
    }

    /// Each way that has been timed, with its latest cost in picoseconds for a byte.
    pub fn costs(&self) -> impl Iterator<Item = (u8, u32)> + use<> {
        (0..).zip(self.costs).filter(|&(_, cost)| cost > 0)
    }

    /// Takes a sample, unless it is not of [`Learner::way`]. `allowed` has a bit for each way that there is.
    pub fn record(&mut self, Sample { way, time, bytes }: Sample, allowed: u8) {
        if allowed >> self.way() & 1 == 0 {
            let best = if allowed >> self.best & 1 == 1 { self.best } else { way };
            *self = Learner { changes: self.changes, ..Learner::new(best) };
        }
        if way != self.way() {
            return;
        }
        let cost = (time.0.saturating_mul(1000) / bytes.max(1)).clamp(1, u32::MAX.into()) as u32;
        let (best, run) = (self.costs[self.best as usize], &mut self.run);
        (run.floor, run.bytes) = (run.floor.min(cost), run.bytes.saturating_add(bytes));
        if !core::mem::replace(&mut run.is_warm, true) && bytes < LONG[1] {
            return;
        }
        run.costs[run.count as usize] = cost;
        run.count += 1;
        let costs = &mut run.costs[..run.count.into()];
        costs.sort_unstable();
        let is_hopeless = self.trying.is_some() && run.floor / 3 > best / 2;
        let is_long = run.bytes >= LONG[usize::from(costs.len() < 3)];
        if costs.len() == RUN || is_long || is_hopeless {
            let saved = match self.trying {
                // Among other delays a loss may not show, so a part of any trial counts as one.
                Some(_) => -nanoseconds(run.floor.saturating_sub(best).max(best / 16), run.bytes),
                None => nanoseconds(run.floor, run.bytes) / THRIFT,
            };
            self.savings = self.savings.saturating_add(saved).min(SAVINGS);
            let (lowest, median) = (costs[0], costs[costs.len() / 2]);
            self.end_run(lowest, median, allowed);
            self.run = Run { is_warm: self.way() == way, ..Run::default() };
        }
    }

    fn end_run(&mut self, lowest: u32, median: u32, allowed: u8) {
        self.costs[self.way() as usize] = median;
        if let Some(rival) = self.trying.take() {
            self.ahead = Some(rival).filter(|_| beats(median, self.lowest));
            return;
        }
        self.lowest = lowest;
        if let Some(rival) = self.ahead.take().filter(|&it| beats(self.costs[it as usize], lowest))
        {
            (self.best, self.changes) = (rival, self.changes.saturating_add(1));
            self.reference = self.costs[rival as usize];
            return;
        }
        // The cores have moved, or the traffic has changed. Either way the rivals' times no longer hold.
        if median.abs_diff(self.reference) > self.reference.min(median) / 4 {
            (self.reference, self.due) = (median, u8::MAX);
        }
        let rivals = allowed & !(1 << self.best);
        self.due &= rivals;
        self.runs_since_trial = self.runs_since_trial.saturating_add(1);
        let is_wanted = self.due != 0 || self.runs_since_trial >= FEWEST_BETWEEN;
        if is_wanted && self.savings >= 0 || self.runs_since_trial >= MOST_BETWEEN {
            self.trying = self.next_rival(rivals);
            self.due &= !self.trying.map_or(0, |rival| 1 << rival);
            (self.runs_since_trial, self.trials) = (0, self.trials.wrapping_add(1));
            self.savings = self.savings.max(-SAVINGS);
        }
    }

    /// The likeliest of those that are due. With none due, the runner-up takes turns with each of the others.
    fn next_rival(&self, rivals: u8) -> Option<u8> {
        let among = if self.due != 0 { self.due } else { rivals };
        let mut all = (0..WAYS as u8).filter(|way| among >> way & 1 == 1);
        if self.due != 0 || self.trials.is_multiple_of(2) {
            return all.min_by_key(|&way| self.costs[way as usize]);
        }
        all.nth((self.trials / 2).checked_rem(among.count_ones())? as usize)
    }
}

/// How long `bytes` take at this cost.
fn nanoseconds(cost: u32, bytes: u64) -> i64 {
    (bytes.saturating_mul(cost.into()) / 1000) as i64
}

/// A smaller lead is not worth a change.
fn beats(cost: u32, other: u32) -> bool {
    cost < other - other / 50
}
