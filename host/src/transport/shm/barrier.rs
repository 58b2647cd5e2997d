//! The process-wide memory barrier that lets senders skip their fence: see `ring::Bell`.

use rustix::thread::{MembarrierCommand, membarrier};
use std::sync::OnceLock;

/// Whether this process can issue the barrier, and is reached by those of others.
pub fn is_available() -> bool {
    static AVAILABLE: OnceLock<bool> = OnceLock::new();
    *AVAILABLE
        .get_or_init(|| membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok() && issue())
}

/// Fences every running thread of every process that registered.
#[must_use]
pub fn issue() -> bool {
    membarrier(MembarrierCommand::GlobalExpedited).is_ok()
}
