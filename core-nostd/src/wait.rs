//! How a wait that finds nothing moves from spinning to yielding to sleep.

use crate::Nanos;

/// The longest sleep. A waiter then reconsiders whether its wait can ever end.
pub const LONGEST_SLEEP: Nanos = Nanos::millis(100);

/// How often a blocking receive of a short message looks for it before it takes a request. That outlasts a round trip.
pub const LOOKS_FOR_REPLY: u32 = 512;

/// How many empty polls pass between reads of the clock.
pub fn polls_per_pause(is_oversubscribed: bool) -> u32 {
    if is_oversubscribed { 1 } else { 128 }
}

/// What a waiter does between two rounds of polls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    /// It makes no system call.
    Spin,
    /// It offers its processor to others, but stays runnable.
    Yield,
    /// It sleeps until a peer has news.
    Sleep,
}

impl Pause {
    /// The pause of a wait that has found nothing for `idle`.
    pub fn after(idle: Nanos, is_oversubscribed: bool) -> Pause {
        match idle {
            _ if idle >= Nanos::millis(1) => Pause::Sleep,
            _ if idle >= Nanos::micros(50) || is_oversubscribed => Pause::Yield,
            _ => Pause::Spin,
        }
    }
}
