//! Tag matching, in MPI's order: a message goes to the oldest receive that accepts it, and a
//! receive takes the oldest message that it accepts.
//!
//! Both queues look at their oldest entries first, which settles most programs' every match. Only
//! when that fails do they hash what they hold, and each entry is hashed once per kind of pattern.
//! So a match takes constant expected time at any depth, for a handful of masks at a time.
//!
//! The queues hold the caller's own indices, which should be small: each has a slot in a table.

mod posted;
mod unexpected;

pub use posted::Posted;
pub use unexpected::Unexpected;

use crate::table::{Full, Table};
use crate::{Context, Peer};

/// How many of the oldest entries are tried before hashing.
const SHALLOW: usize = 3;
const ANY_SOURCE: u32 = u32::MAX;

/// What a message is matched by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Envelope {
    /// The space of tags that it belongs to.
    pub context: Context,
    /// Who sent it.
    pub source: Peer,
    /// The sender's tag.
    pub tag: u64,
}

/// The messages that a receive accepts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pattern {
    context: Context,
    source: u32,
    /// Zero outside `mask`.
    tag: u64,
    mask: u64,
}

impl Pattern {
    /// Accepts messages of `context` from `source`, or from anyone if that is `None`, whose tags
    /// equal `tag` in the bits of `mask`.
    #[inline]
    pub const fn new(context: Context, source: Option<Peer>, tag: u64, mask: u64) -> Pattern {
        let source = match source {
            Some(peer) => peer.0,
            None => ANY_SOURCE,
        };
        Pattern { context, source, tag: tag & mask, mask }
    }

    /// The context that it looks in.
    #[inline]
    pub fn context(&self) -> Context {
        self.context
    }

    /// The one source that it accepts, if there is just one.
    #[inline]
    pub fn source(&self) -> Option<Peer> {
        (self.source != ANY_SOURCE).then_some(Peer(self.source))
    }

    /// Whether a message with this envelope matches.
    #[inline]
    pub fn accepts(&self, envelope: &Envelope) -> bool {
        envelope.tag & self.mask == self.tag
            && envelope.context == self.context
            && (envelope.source.0 == self.source || self.source == ANY_SOURCE)
    }

    /// The tag that it accepts, and the bits of it that count.
    pub fn tag(&self) -> (u64, u64) {
        (self.tag, self.mask)
    }

    /// In how many of context, source and tag a message fails to match.
    pub(crate) fn differences(&self, envelope: &Envelope) -> u32 {
        let other_source = self.source().is_some_and(|source| source != envelope.source);
        u32::from(envelope.context != self.context)
            + u32::from(other_source)
            + u32::from(envelope.tag & self.mask != self.tag)
    }

    #[inline]
    fn class(&self) -> Class {
        Class { mask: self.mask, any_source: self.source == ANY_SOURCE }
    }

    /// Its bucket among `buckets`, a power of two.
    #[inline]
    fn bucket(&self, buckets: usize) -> usize {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        let place = u64::from(self.context.0) << 32 | u64::from(self.source);
        let mixed = (place.wrapping_mul(ODD) ^ self.mask).rotate_left(29).wrapping_add(self.tag);
        // The high bits of the product depend on every bit of the tag.
        (mixed.wrapping_mul(ODD) >> 1 >> (63 - buckets.trailing_zeros())) as usize
    }
}

/// The parts of an envelope that a pattern looks at. Within a class, a message matches just one
/// pattern, which is what makes hashing possible.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Class {
    mask: u64,
    any_source: bool,
}

impl Class {
    #[inline]
    fn pattern_for(self, envelope: &Envelope) -> Pattern {
        let source = (!self.any_source).then_some(envelope.source);
        Pattern::new(envelope.context, source, envelope.tag, self.mask)
    }
}

/// Grows `buckets` towards one per entry, and returns how many to use: a power of two.
fn widen<T: Default, B: Table<T>>(buckets: &mut B, entries: usize) -> Result<usize, Full> {
    // Fewer buckets than entries is slower, never wrong.
    let _ = buckets.reach(entries.next_power_of_two().min(B::LIMIT), T::default);
    buckets.len().checked_ilog2().map(|bits| 1 << bits).ok_or(Full)
}
