//! Making teams from a team. Every rank gathers the same wishes, and so comes to the same teams.
//!
//! A new team takes a context above any that its members have used, so no message of another team,
//! living or freed, can ever match in it.

use super::sort_ranks;
use crate::Context;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// What a rank asks of a split.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Wish {
    /// Ranks of one colour make a team.
    pub colour: u64,
    /// They are numbered by this, and then by their old ranks.
    pub key: u64,
    /// The rank's first unused context.
    pub unused: u64,
}

/// The old ranks of the team of `colour`, in their new order. `table` has an entry for each wish.
pub fn members<'a>(all: &[Wish], colour: u64, table: &'a mut [u32]) -> &'a [u32] {
    let order = |rank: u32| (all[rank as usize].colour != colour, all[rank as usize].key);
    &sort_ranks(table, order)[..all.iter().filter(|wish| wish.colour == colour).count()]
}

/// Takes the `highest` of the ranks' unused contexts for a new team's messages, and the next for its
/// collectives. `None` if there are no more.
pub fn take_context(highest: u64, unused: &mut u32) -> Option<Context> {
    *unused = highest.checked_add(2).filter(|&next| next <= Context::TEAMS_END.0.into())? as u32;
    Some(Context(highest as u32))
}
