//! When the other end of a stream has been silent for too long.
//!
//! The kernel only sends the probes. Its own time-out would also end a connection whose reader is merely busy.

use crate::Nanos;

/// Watches one stream.
#[derive(Clone, Copy, Debug, Default)]
pub struct Silence {
    was_silent: bool,
}

impl Silence {
    /// How often a stream is checked, so that its loss is reported within `timeout`.
    pub fn interval(timeout: Nanos) -> Nanos {
        Nanos(timeout.0 / 16).min(Nanos::millis(5000))
    }

    /// Whether the peer is lost, given how long probes have gone unanswered. The last one may have been sent a
    /// moment ago, so it takes two checks in a row.
    pub fn check(&mut self, unanswered: Option<Nanos>, timeout: Nanos) -> bool {
        let is_silent = unanswered.is_some_and(|silence| silence.0 >= timeout.0 / 16 * 13);
        core::mem::replace(&mut self.was_silent, is_silent) && is_silent
    }
}
