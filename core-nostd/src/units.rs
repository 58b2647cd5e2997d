//! Quantities that must not be mixed up.

use core::fmt;

/// One engine among those that can talk to each other. In a job it is the world rank.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Display,
)]
pub struct Peer(pub u32);

impl Peer {
    /// No peer has this number.
    pub const UNKNOWN: Peer = Peer(u32::MAX);

    /// The peer's place in a table.
    #[inline]
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

/// A space of tags. Messages of different contexts never match each other's receives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Context(pub u32);

impl Context {
    /// Its messages are matched by no receive: see [`Engine::next_active`](crate::engine::Engine::next_active).
    pub const ACTIVE: Context = Context(u32::MAX);
    /// The long payloads of active messages.
    pub const PAYLOAD: Context = Context(u32::MAX - 1);
    /// Streams of bytes.
    pub const STREAM: Context = Context(u32::MAX - 2);
    /// Tagged messages outside any team.
    pub const ENDPOINT: Context = Context(u32::MAX - 3);
    /// The contexts of teams are below it.
    pub const TEAMS_END: Context = Context(u32::MAX - 4);
}

/// A point in time, or a length of it, in nanoseconds. The caller chooses the epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Nanos(pub u64);

impl Nanos {
    /// Later than any real time.
    pub const NEVER: Nanos = Nanos(u64::MAX);

    /// `count` microseconds.
    pub const fn micros(count: u64) -> Nanos {
        Nanos(count.saturating_mul(1_000))
    }

    /// `count` milliseconds.
    pub const fn millis(count: u64) -> Nanos {
        Nanos(count.saturating_mul(1_000_000))
    }
}

impl core::ops::Add for Nanos {
    type Output = Nanos;
    fn add(self, other: Nanos) -> Nanos {
        Nanos(self.0.saturating_add(other.0))
    }
}

impl core::ops::Sub for Nanos {
    type Output = Nanos;
    fn sub(self, other: Nanos) -> Nanos {
        Nanos(self.0.saturating_sub(other.0))
    }
}

/// Prints a byte count exactly, in the largest unit that divides it: `40`, `8K`, `4M`, `inf`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == u64::MAX {
            return f.write_str("inf");
        }
        for (shift, unit) in [(30, 'G'), (20, 'M'), (10, 'K')] {
            if self.0 != 0 && self.0.trailing_zeros() >= shift {
                return write!(f, "{}{unit}", self.0 >> shift);
            }
        }
        write!(f, "{}", self.0)
    }
}
