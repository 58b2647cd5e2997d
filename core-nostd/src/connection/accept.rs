//! How many unauthenticated connections a listener keeps, and what it does when another one comes.

use crate::Nanos;

/// How long a caller that must answer a challenge is safe from eviction. Later callers wait in the
/// kernel's queue meanwhile, where they cost no descriptor.
pub const GRACE: Nanos = Nanos::millis(100);
/// How soon a listener that could not accept tries again.
pub const RETRY: Nanos = Nanos::millis(100);
/// How many callers are taken before other work gets a turn: more than the kernel's queue holds by default.
pub const BATCH: usize = 16_384;

/// A process's listeners share a quarter of its descriptor limit equally, so a flood at one of them
/// starves neither the others nor the application.
pub fn capacity(descriptor_limit: u64, listeners: usize) -> usize {
    (descriptor_limit / 4 / listeners.max(1) as u64).clamp(1, 1024) as usize
}
