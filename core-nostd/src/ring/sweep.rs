//! Which of a reader's rings stop being polled, so that a poll costs in proportion to the peers that are talking.

use crate::Nanos;

/// A ring that brings nothing for this long is no longer polled: its writer wakes the reader.
const IDLE: Nanos = Nanos::millis(50);
/// So few rings cost less to poll than to wake.
const ALWAYS_POLLED: usize = 2;

/// When the last sweep for idle rings was. A ring is idle if its reader's count has not moved since then.
#[derive(Clone, Copy, Debug)]
pub struct Sweep(pub Nanos);

impl Sweep {
    /// Begins the next sweep, if it is due with so many rings being polled.
    pub fn begin(&mut self, now: Nanos, polled: usize) -> bool {
        let is_due = now - self.0 >= IDLE && polled > ALWAYS_POLLED;
        if is_due {
            self.0 = now;
        }
        is_due
    }
}
