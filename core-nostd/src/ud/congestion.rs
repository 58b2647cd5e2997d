//! How long to wait for an acknowledgement, and how much to have in flight.

use crate::Nanos;

/// An acknowledgement waits this long for data to ride on.
pub(super) const ACK_DELAY: Nanos = Nanos::micros(100);
const LEAST_TIMEOUT: Nanos = Nanos::micros(400);
/// The time-out before anything has been measured.
const FIRST_TIMEOUT: Nanos = Nanos::millis(10);

/// The round-trip time and its variation, smoothed as in RFC 6298, in microseconds.
#[derive(Clone, Copy, Debug, Default, Hash)]
pub(super) struct RoundTrip {
    /// 0 until there is a sample.
    smoothed: u32,
    variation: u32,
}

impl RoundTrip {
    pub fn sample(&mut self, micros: u32) {
        let micros = micros.clamp(1, 60_000_000);
        *self = match self.smoothed {
            0 => RoundTrip { smoothed: micros, variation: micros / 2 },
            smoothed => RoundTrip {
                smoothed: (7 * smoothed + micros).div_ceil(8),
                variation: (3 * self.variation + smoothed.abs_diff(micros)) / 4,
            },
        };
    }

    /// How much later than another a datagram may arrive without being taken for lost.
    pub fn reordering(&self) -> i32 {
        (self.smoothed / 4) as i32
    }

    /// `others` is what has been measured to any peer, which is the best guess for a new one.
    pub fn timeout(&self, others: &RoundTrip) -> Nanos {
        let of = |trip: &RoundTrip| {
            Nanos::micros(u64::from(trip.smoothed) + 4 * u64::from(trip.variation)) + ACK_DELAY
        };
        if self.smoothed == 0 { of(others).max(FIRST_TIMEOUT) } else { of(self).max(LEAST_TIMEOUT) }
    }
}

/// The congestion window, in datagrams: doubling at first, then additive increase and
/// multiplicative decrease.
#[derive(Clone, Copy, Debug, Hash, smart_default::SmartDefault)]
pub(super) struct Window {
    #[default(8)]
    pub size: u16,
    #[default(Window::MOST)]
    threshold: u16,
    acknowledged: u16,
}

impl Window {
    const MOST: u16 = crate::wire::Selective::SPAN;

    pub fn grow(&mut self) {
        self.acknowledged += 1;
        if self.size < self.threshold || self.acknowledged >= self.size {
            (self.size, self.acknowledged) = ((self.size + 1).min(Window::MOST), 0);
        }
    }

    /// For a loss, at most once in a round trip.
    pub fn shrink(&mut self) {
        self.size = (self.size * 7 / 10).max(2);
        self.threshold = self.size;
    }

    /// For a silence of several time-outs.
    pub fn collapse(&mut self) {
        (self.threshold, self.size) = (self.threshold.min(self.size).max(2), 1);
    }
}
