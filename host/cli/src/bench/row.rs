//! The times of every choice at one size, and what they show.

use super::test::Test;
use super::timing::{Clock, median};

/// With fewer rounds a row says nothing.
const FEWEST: usize = 4;
/// The rounds of a row that is clear, and of one that is not, so that chance does not decide.
pub const ROUNDS: usize = 9;
pub const MOST_ROUNDS: usize = 101;

/// A protocol or an algorithm.
pub struct Candidate {
    /// Such as `shm eager-copy` or `p2p bruck`.
    pub name: String,
    /// One for each case.
    pub clocks: Vec<Clock>,
    /// One for each round that it has stayed in.
    pub seconds: Vec<f64>,
}

/// What one choice has to serve. A round's time is the geometric mean over the cases.
pub struct Row {
    pub size: usize,
    pub cases: Vec<(Test, usize)>,
    /// The automatic choice comes first.
    pub candidates: Vec<Candidate>,
}

impl Row {
    /// How many times as long candidate `one` takes as `other`.
    fn ratio(&self, one: usize, other: usize) -> f64 {
        median(self.ratios(one, other))
    }

    fn ratios(&self, one: usize, other: usize) -> Vec<f64> {
        let pairs = self.candidates[one].seconds.iter().zip(&self.candidates[other].seconds);
        pairs.map(|(one, other)| one / other).collect()
    }

    /// Whether it has beaten the automatic choice too often for chance: by two standard deviations.
    fn is_ahead(&self, rival: usize) -> bool {
        let ratios = self.ratios(0, rival);
        let lead: f64 = ratios.iter().map(|ratio| (ratio - 1.0).signum()).sum();
        lead >= 2.0 * (ratios.len() as f64).sqrt()
    }

    pub fn rounds(&self) -> usize {
        self.candidates[0].seconds.len()
    }

    /// Whether it has had enough rounds to say anything.
    pub fn is_known(&self) -> bool {
        self.rounds() >= FEWEST
    }

    /// Whether more rounds might show that another candidate wins.
    pub fn is_close(&self) -> bool {
        (1..self.candidates.len()).any(|candidate| self.ratio(candidate, 0) < 1.1)
    }

    /// The fastest candidate, if it beats the automatic choice by more than `margin`, and else that.
    /// With a margin it must also have done so steadily.
    pub fn winner(&self, margin: f64) -> usize {
        let rivals = (1..self.candidates.len())
            .filter(|&rival| self.is_known() && (margin == 0.0 || self.is_ahead(rival)));
        let best = rivals.max_by(|&a, &b| self.ratio(0, a).total_cmp(&self.ratio(0, b)));
        best.filter(|&best| self.ratio(0, best) > 1.0 + margin).unwrap_or(0)
    }

    /// The share by which the automatic choice is slower than the fastest.
    pub fn regret(&self) -> f64 {
        self.ratio(0, self.winner(0.0)) - 1.0
    }

    pub fn name(&self, candidate: usize) -> &str {
        &self.candidates[candidate].name
    }

    /// In proportion to the automatic choice's, as the two were timed side by side.
    pub fn seconds(&self, candidate: usize) -> f64 {
        median(self.candidates[0].seconds.clone()) / self.ratio(0, candidate)
    }

    /// How many times as long the one of these names takes as the other, if both ran.
    pub fn between(&self, names: [&str; 2]) -> Option<f64> {
        let [one, other] =
            names.map(|name| self.candidates.iter().position(|known| known.name == name));
        Some(self.ratio(one?, other?)).filter(|ratio| ratio.is_finite())
    }

    /// One that is far behind the automatic choice drops out, and leaves its time to the rest.
    pub fn is_in(&self, candidate: usize) -> bool {
        let rounds = self.candidates[candidate].seconds.len();
        let limit = if rounds < 2 * FEWEST { 1.6 } else { 1.25 };
        rounds == self.rounds() && (rounds < FEWEST || self.ratio(candidate, 0) < limit)
    }
}
