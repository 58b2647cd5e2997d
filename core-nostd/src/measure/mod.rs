//! Choices that are measured while the job runs.
//!
//! What is fastest between two cores depends on their distance, which a scheduler or a hypervisor may change at any
//! moment. So each pair and each team on a node times its own traffic, in each class of size, and now and then tries
//! another way. What is timed is the whole loop, from one send or call to a later one, so a way pays for what it
//! costs the other side too.
//!
//! - [`Learner`] keeps the fastest of a few ways, from the times that it is fed.
//! - [`PairChoices`] has one for each class of a pair's messages.
//! - [`TeamClass`] has one for a class of a collective, and makes all ranks change at the same call.

mod learner;
mod pair;
mod team;

pub use learner::{Learner, Sample, WAYS};
pub use pair::{Advice, Pace, Pair, PairChoices};
pub use team::{Decision, TeamCall, TeamClass};

/// Nothing this short or shorter is measured. It takes a few cache lines, whichever way it goes.
pub const UNMEASURED: u64 = 2 << 10;
/// How many classes of size there are. Each ends at a power of two, but the last has no end.
pub const CLASSES: usize = 12;

/// The class of a size above [`UNMEASURED`].
#[inline]
pub fn class_of(bytes: u64) -> usize {
    (((bytes.max(UNMEASURED + 1) - 1) / UNMEASURED).ilog2() as usize).min(CLASSES - 1)
}

/// The first size of a class, and its last.
pub fn sizes_of(class: usize) -> (u64, u64) {
    let first = UNMEASURED << class;
    (first + 1, if class + 1 < CLASSES { 2 * first } else { u64::MAX })
}
