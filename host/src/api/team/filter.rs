//! Which messages a receive or a probe accepts.

use super::Team;
use crate::Result;
use sinew_core::tag::Pattern;
use sinew_core::{Context, Peer};

/// Whom a message may come from. A plain rank converts to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::From)]
pub enum Source {
    /// This rank of the team.
    #[from]
    Rank(usize),
    /// Any rank of the team.
    Any,
}

/// Which tags a message may have. A plain `u64` converts to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag {
    tag: u64,
    mask: u64,
}

impl Tag {
    /// Every tag.
    pub const ANY: Tag = Tag::masked(0, 0);

    /// The tags that equal `tag` in the bits that are set in `mask`.
    pub const fn masked(tag: u64, mask: u64) -> Tag {
        Tag { tag: tag & mask, mask }
    }

    #[inline]
    pub(crate) fn pattern(self, context: Context, source: Option<Peer>) -> Pattern {
        Pattern::new(context, source, self.tag, self.mask)
    }
}

impl From<u64> for Tag {
    #[inline]
    fn from(tag: u64) -> Tag {
        Tag::masked(tag, u64::MAX)
    }
}

impl Team {
    #[inline]
    pub(super) fn pattern(&self, from: impl Into<Source>, tag: impl Into<Tag>) -> Result<Pattern> {
        let source = match from.into() {
            Source::Rank(rank) => Some(self.peer(rank)?),
            Source::Any => None,
        };
        Ok(tag.into().pattern(self.0.context, source))
    }
}
