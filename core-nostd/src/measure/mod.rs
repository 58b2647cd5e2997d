//! Choices that are measured while the job runs.
//!
//! What is fastest between two cores depends on their distance, which a scheduler or a hypervisor may change at any
//! moment. So each pair and each team on a node times its own traffic, in each class of size, and now and then tries
//! another way. What is timed is the whole loop, from one send or call to a later one, so a way pays for what it
//! costs the other side too.
//!
//! - [`Learner`] keeps the fastest of a few ways, from the times that it is fed.
//! - [`PairChoices`](crate::proto::PairChoices) has one for each class of a pair's messages.
//! - [`TeamClass`] has one for a class of a collective, and makes all ranks change at the same call.

mod learner;
mod team;

use crate::memory::Kind;
use crate::sync::AtomicU32;
pub use learner::{Learner, Sample, WAYS};
pub use team::{Decision, TeamCall, TeamClass};

/// No message this short or shorter is measured. It takes a few cache lines, whichever way it goes.
pub const UNMEASURED: u64 = 2 << 10;
/// How many classes of size there are. Each ends at a power of two, but the last has no end.
pub const CLASSES: usize = 12;
/// A pair has each of them for each kind of memory.
pub(crate) const PAIR_CLASSES: usize = CLASSES * Kind::ALL.len();

/// What the leader of a pair tells the other side. For each class: the protocol in the low byte, then a count of
/// samples, and in the high half the messages in the last of them.
#[derive(Default)]
#[repr(transparent)]
pub struct Advice(pub(crate) [AtomicU32; PAIR_CLASSES]);

/// The class of a size. The first also has those up to [`UNMEASURED`].
#[inline]
pub fn class_of(bytes: u64) -> usize {
    (((bytes.max(UNMEASURED + 1) - 1) / UNMEASURED).ilog2() as usize).min(CLASSES - 1)
}

/// The first size of a class, and its last.
pub fn sizes_of(class: usize) -> (u64, u64) {
    let first = UNMEASURED << class;
    (first + 1, if class + 1 < CLASSES { 2 * first } else { u64::MAX })
}
