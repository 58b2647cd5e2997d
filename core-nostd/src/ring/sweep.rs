//! Which of a reader's rings stop being polled, so that a poll costs in proportion to the peers that are talking,
//! and which writers of a queue have a ring.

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

/// So many packets in one period earn a writer a ring, and fewer than [`KEEPS_RING`] lose it.
const EARNS_RING: u32 = 64;
const KEEPS_RING: u32 = 8;
/// A message that is copied directly counts as a packet for each so many bytes, as only a ring lets both sides copy.
const BYTES_PER_PACKET: usize = 16 << 10;

/// How much a writer has sent to one queue in the present period, which its caller numbers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    period: u32,
    packets: u32,
}

impl Traffic {
    fn add(&mut self, period: u32, packets: u32) {
        let before = if self.period == period { self.packets } else { 0 };
        *self = Traffic { period, packets: before.saturating_add(packets) };
    }

    /// Counts a message that is copied directly.
    pub fn count_direct(&mut self, period: u32, bytes: usize) {
        self.add(period, (bytes / BYTES_PER_PACKET).min(EARNS_RING as usize) as u32);
    }

    /// Counts a packet for the queue, and says whether to ask for a ring first.
    #[inline]
    pub fn count_packet(&mut self, period: u32) -> bool {
        self.add(period, 1);
        let has_earned = self.packets >= EARNS_RING;
        if has_earned {
            // With a ring, it keeps that to the end of the next period. Without, it asks again after as many more.
            self.packets = KEEPS_RING;
        }
        has_earned
    }

    /// Whether a ring that has carried so many `packets` in the period that ends is to be given back.
    pub fn is_idle(&mut self, period: u32, packets: u32) -> bool {
        self.add(period, packets);
        self.packets < KEEPS_RING
    }
}
