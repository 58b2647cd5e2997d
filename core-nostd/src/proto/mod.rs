//! Which protocol carries a message of each size, and why.
//!
//! A lane describes itself in a [`Profile`]. From that each [`Protocol`] states a [`Cost`], and a
//! [`Table`] is the lower envelope of those costs, bent by the user's [`Thresholds`] and by [`Picks`].
//! Within a node that is only where a pair starts from: see [`measure`](crate::measure).

mod cost;
mod node;
mod pair;
mod picks;
mod table;

pub use cost::{Cost, Profile, Unavailable, ZeroCopy};
pub use node::NodeCosts;
pub use pair::{Pace, Pair, PairChoices};
pub use picks::{Mistake, Picks};
pub use table::{KindTables, Range, Reason, Table, Thresholds};

crate::text::named! {
    /// A way of moving one message. Of two that cost the same, the earlier is chosen.
    Protocol:
    EagerShort "eager-short" "Header and payload are written as one unit: on shared memory, one cache line.";
    EagerCopy "eager-copy" "One packet, copied through the lane's buffer.";
    EagerMulti "eager-multi" "Several packets, so that the receiver copies one out while the sender copies the next in.";
    EagerStreamed "eager-streamed" "As `EagerMulti`, with stores that bypass the sender's cache.";
    RndvPipeline "rndv-pipeline" "After the receive is matched, the data follows in packets.";
    RndvStreamed "rndv-streamed" "As `RndvPipeline`, with stores that bypass the sender's cache.";
    RndvGet "rndv-get" "After the receive is matched, the receiver copies straight from the sender's buffer.";
    RndvSplit "rndv-split" "As `RndvGet`, but the sender puts one half while the receiver gets the other.";
}

impl Protocol {
    /// Whether the data waits at the sender until its receive is matched.
    pub const fn is_rendezvous(self) -> bool {
        self as u8 >= Protocol::RndvPipeline as u8
    }

    /// Whether the sender's stores bypass its cache.
    pub const fn is_streamed(self) -> bool {
        matches!(self, Protocol::EagerStreamed | Protocol::RndvStreamed)
    }

    /// Whether the data moves without passing through the lane's buffer.
    pub const fn is_zero_copy(self) -> bool {
        matches!(self, Protocol::RndvGet | Protocol::RndvSplit)
    }
}
