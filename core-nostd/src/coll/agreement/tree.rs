//! A binomial tree over a team's ranks, which mends itself around those that are lost.
//!
//! A rank's subtree is the run of ranks from its own up to its next sibling, so most edges lie within a node. The
//! children of a lost rank go to their nearest living ancestor. The lowest living rank is the root, and adopts those
//! that have none. A parent or a child therefore stays one until it is lost.

use crate::table::{Full, Storage, Table};
use smart_default::SmartDefault;

/// A sorted set of ranks, which takes room only for those that are in it.
#[derive(SmartDefault)]
pub(super) struct RankSet<S: Storage>(S::Peers<u32>);

impl<S: Storage> RankSet<S> {
    pub fn as_slice(&self) -> &[u32] {
        &self.0
    }

    pub fn has(&self, rank: u32) -> bool {
        self.0.binary_search(&rank).is_ok()
    }

    pub fn insert(&mut self, rank: u32) -> Result<(), Full> {
        if let Err(place) = self.0.binary_search(&rank) {
            self.0.append(rank)?;
            self.0[place..].rotate_right(1);
        }
        Ok(())
    }
}

/// One rank's view of the tree.
pub(super) struct Tree<S: Storage> {
    pub rank: u32,
    pub size: u32,
    pub lost: RankSet<S>,
}

/// The parent of a rank above 0, while nobody is lost.
pub(super) fn first_parent(rank: u32) -> u32 {
    rank & (rank - 1)
}

/// Where the subtree of a rank above 0 ends.
fn end(rank: u32) -> u32 {
    rank.saturating_add(1 << rank.trailing_zeros())
}

impl<S: Storage> Tree<S> {
    /// The lowest rank that is not known to be lost.
    pub fn root(&self) -> u32 {
        self.lost.as_slice().iter().zip(0..).take_while(|(lost, rank)| *lost == rank).count() as u32
    }

    pub fn parent(&self) -> Option<u32> {
        let above = |&rank: &u32| (rank > 0).then(|| first_parent(rank));
        let mut ancestors = core::iter::successors(above(&self.rank), above);
        let root = Some(self.root()).filter(|&root| root < self.rank);
        ancestors.find(|&rank| !self.lost.has(rank)).or(root)
    }

    /// From the lowest up.
    pub fn children(&self) -> impl Iterator<Item = u32> {
        let is_root = self.rank == 0 || self.root() == self.rank;
        let last = if is_root { self.size } else { end(self.rank).min(self.size) };
        let living_from = move |first: u32| (first..last).find(|&rank| !self.lost.has(rank));
        core::iter::successors(living_from(self.rank + 1), move |&child| living_from(end(child)))
    }

    pub fn neighbours(&self) -> impl Iterator<Item = u32> {
        self.parent().into_iter().chain(self.children())
    }
}
