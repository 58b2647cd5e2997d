//! Words by which one thread tells another that something has happened.

use crate::sync::AtomicU32;
use crate::sync::Ordering::{Acquire, Release};

/// The state of an operation, which any thread may poll.
pub struct Verdict(AtomicU32);

impl Verdict {
    /// One that no other thread has seen yet.
    #[inline]
    pub fn new(state: u32) -> Verdict {
        Verdict(AtomicU32::new(state))
    }

    /// Whoever reads this state sees all that was written before it.
    #[inline]
    pub fn give(&self, state: u32) {
        self.0.store(state, Release);
    }

    /// The latest state.
    #[inline]
    pub fn read(&self) -> u32 {
        self.0.load(Acquire)
    }
}

/// A flag for a thread that is about to sleep. The sleeper makes itself wakeable and then takes the
/// flag, and the other raises it and then wakes. So either the flag is seen, or the sleeper is.
#[derive(Default)]
pub struct Signal(AtomicU32);

impl Signal {
    /// Call it before waking the sleeper.
    pub fn raise(&self) {
        self.0.swap(1, Acquire);
    }

    /// Whether it has been raised since the last time.
    pub fn take(&self) -> bool {
        self.0.swap(0, Release) == 1
    }
}
