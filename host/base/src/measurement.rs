//! What a learner has found, in words.

use sinew_core::Bytes;
use sinew_core::measure::{Learner, sizes_of};
use std::fmt;

/// One class of size, of a pair's messages or a team's collective.
pub struct Measurement {
    pub traffic: String,
    pub class: usize,
    pub chosen: String,
    /// How often that has changed, and each way's latest time. `Err` says who has those.
    pub times: Result<(u32, String), String>,
}

impl Measurement {
    /// A learner's changes, and its times in nanoseconds for a KiB.
    pub fn times(learner: &Learner, name: impl Fn(u8) -> String) -> (u32, String) {
        let time = |(way, cost)| format!("{} {:.0}", name(way), f64::from(cost) * 1.024);
        (learner.changes(), Vec::from_iter(learner.costs().map(time)).join(", "))
    }

    pub fn cells(self) -> Vec<String> {
        let (first, last) = sizes_of(self.class);
        let (changes, times) = match self.times {
            Ok((changes, times)) => (changes.to_string(), times),
            Err(who) => (String::new(), format!("as {who} has measured")),
        };
        vec![
            self.traffic,
            Bytes(first).to_string(),
            Bytes(last).to_string(),
            self.chosen,
            changes,
            times,
        ]
    }
}

/// Its grounds alone.
impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.times {
            Ok((_, times)) => write!(f, "measured in ns per KiB: {times}"),
            Err(who) => write!(f, "as {who} has measured"),
        }
    }
}
