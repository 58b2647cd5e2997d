//! Which protocol carries a message of each size, and why.
//!
//! A lane describes itself in a [`Profile`]. From that each [`Protocol`] states a [`Cost`], and a
//! [`Table`] is the lower envelope of those costs, bent by the user's [`Thresholds`] and by [`Picks`].

mod cost;
mod node;
mod picks;
mod table;

pub use cost::{Cost, Profile, Unavailable, ZeroCopy};
pub use node::{Make, NodeCosts};
pub use picks::{Mistake, Picks};
pub use table::{KindTables, Range, Reason, Table, Thresholds};

/// A way of moving one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protocol {
    /// Header and payload are written as one unit: on shared memory, one cache line.
    EagerShort,
    /// One packet, copied through the lane's buffer.
    EagerCopy,
    /// Several packets, so that the receiver copies one out while the sender copies the next in.
    EagerMulti,
    /// After the receive is matched, the data follows in packets.
    RndvPipeline,
    /// After the receive is matched, the receiver copies straight from the sender's buffer.
    RndvGet,
    /// As `RndvGet`, but the sender puts one half while the receiver gets the other.
    RndvSplit,
}

impl Protocol {
    /// Every protocol. Of two that cost the same, the earlier is chosen.
    pub const ALL: &'static [Protocol] = &[
        Protocol::EagerShort,
        Protocol::EagerCopy,
        Protocol::EagerMulti,
        Protocol::RndvPipeline,
        Protocol::RndvGet,
        Protocol::RndvSplit,
    ];

    /// The name that reports use.
    pub const fn name(self) -> &'static str {
        match self {
            Protocol::EagerShort => "eager-short",
            Protocol::EagerCopy => "eager-copy",
            Protocol::EagerMulti => "eager-multi",
            Protocol::RndvPipeline => "rndv-pipeline",
            Protocol::RndvGet => "rndv-get",
            Protocol::RndvSplit => "rndv-split",
        }
    }

    /// Whether the data waits at the sender until its receive is matched.
    pub const fn is_rendezvous(self) -> bool {
        matches!(self, Protocol::RndvPipeline | Protocol::RndvGet | Protocol::RndvSplit)
    }

    /// Whether the data moves without passing through the lane's buffer.
    pub const fn is_zero_copy(self) -> bool {
        matches!(self, Protocol::RndvGet | Protocol::RndvSplit)
    }
}
