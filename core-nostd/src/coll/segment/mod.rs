//! Memory that a team's ranks on one node share, for collectives with no messages and no matching.
//!
//! The ranks work through the same calls and rounds in order. In a round each rank has a slot, which
//! it fills and then stamps; the others read it once they see the stamp. Slots come round again, and
//! a rank writes one only when its readers have finished its last round, as their control blocks or stamps show.
//!
//! All positions are kept in private memory, and nothing read from the team segment is used as an address
//! or a length. So a peer that can write there can garble results, and nothing else.

mod geometry;
mod leader;
mod marks;
mod readers;
mod run;
mod sleep;

pub use geometry::{Geometry, MAX_RANKS, Needs};
pub use marks::{Position, Progress, Sleepers, Stamp};
pub use readers::{Readers, Survey};
pub use run::Run;

use super::Collective;
use crate::measure::{CLASSES, Decision, class_of};
use crate::memory::{prefetch, prefetch_lines};
use crate::ring::Bell;
use crate::sync::{AtomicU32, AtomicU64};
use geometry::{BESIDE_STAMP, IN_CELL, Row};

/// A slot of up to each of these many bytes lies in a quicker place than a longer one.
#[doc(hidden)]
pub const SLOT_LIMITS: [usize; 2] = [BESIDE_STAMP, IN_CELL];

/// Two short calls. A slot of the very next one may be in use already.
const TURNS_AHEAD: usize = 4;

/// What a rank says about itself.
#[repr(C, align(128))]
struct ControlBlock {
    progress: Progress,
    /// Why its last failed call did, with the low bits of that call's number.
    failure: AtomicU64,
    bell: Bell,
    /// What it waits for while it sleeps, and of which rank; or 0.
    awaited: AtomicU32,
    /// A bit for each sixty-fourth of the ranks in which any has ever slept on this one.
    waiters: AtomicU64,
    /// Not zero once it touches the team segment no more.
    has_left: AtomicU32,
}

#[cfg(not(loom))]
static_assertions::const_assert!(
    size_of::<ControlBlock>() == geometry::APART && size_of::<Stamp>() + BESIDE_STAMP == 64
);

/// One rank's view of a team segment. It runs one call at a time.
pub struct TeamSegment {
    base: *mut u8,
    geometry: Geometry,
    rank: u32,
    /// The first round that this rank has not finished.
    at: Position,
    /// That round's cells.
    cells: Row,
    /// Who must have moved on before a slot is written again.
    readers: Readers,
    /// Whether every rank promises a process-wide barrier after each [`TeamSegment::arm`]: see [`Bell`].
    pub light: bool,
    /// How many times to look for a stamp before giving the processor back.
    spins: u32,
    armed: bool,
}

impl TeamSegment {
    /// If it is `oversubscribed`, waits do not spin.
    ///
    /// # Safety
    /// `base` must be aligned to a page and point to `geometry.size()` bytes that outlive the team segment,
    /// start as zeros, and are touched by this process through nothing else.
    ///
    /// # Panics
    /// If the geometry has no such rank.
    pub unsafe fn new(
        base: *mut u8,
        geometry: Geometry,
        rank: u32,
        oversubscribed: bool,
    ) -> TeamSegment {
        assert!(rank < geometry.ranks());
        let at = Position::default();
        let segment = TeamSegment {
            base,
            geometry,
            rank,
            at,
            cells: geometry.row(at.cell_turn()),
            readers: Readers::default(),
            light: false,
            spins: if oversubscribed { 0 } else { 2000 },
            armed: false,
        };
        segment.control_block(rank).bell.disarm(false);
        // A page lies in the NUMA domain of whoever touches it first, and a reader would look for the stamp before it is there.
        segment.stamp(rank).clear();
        segment
    }

    /// The word in which a rank says that it touches the team segment no more. It starts as 0, and is the caller's to use.
    pub fn departure(&self, rank: u32) -> &AtomicU32 {
        &self.control_block(rank).has_left
    }

    /// Where the team settles the algorithm for a collective of this message size.
    #[inline]
    pub fn decision(&self, collective: Collective, bytes: u64) -> &Decision {
        let place = collective as usize * CLASSES + class_of(bytes);
        // SAFETY: they follow the control blocks, one for each class of each collective, and are nothing but atomics.
        unsafe { &*self.base.add(self.geometry.decisions()).cast::<Decision>().add(place) }
    }

    /// Keeps a rank within the team segment, whatever size a call says that the team has.
    #[inline]
    fn index(&self, rank: u32) -> usize {
        rank.min(self.geometry.ranks() - 1) as usize
    }

    #[inline]
    fn control_block(&self, rank: u32) -> &ControlBlock {
        // SAFETY: the control blocks follow, one for each rank, and are nothing but atomics.
        unsafe { &*self.base.add(Geometry::control_block(self.index(rank) as u32)).cast() }
    }

    /// Having filled a cell, takes as much of a later one out of its last readers' caches, so that
    /// a like call need not wait for that.
    #[inline]
    fn own_ahead(&self, needs: Needs) {
        if needs.room <= IN_CELL && self.spins > 0 {
            let row = self.geometry.row(self.at.cell_turn().wrapping_add(TURNS_AHEAD));
            let part = self.base.wrapping_add(self.geometry.part(self.rank as usize ^ row.flip));
            prefetch::<true>(part.wrapping_add(row.stamp));
            if needs.room > BESIDE_STAMP {
                prefetch_lines::<true>(part.wrapping_add(row.body), needs.room);
            }
        }
    }

    #[inline]
    fn stamp(&self, rank: u32) -> &Stamp {
        // SAFETY: it lies in that rank's part, and is nothing but atomics.
        unsafe { &*self.base.add(self.geometry.stamp_in(self.cells, self.index(rank))).cast() }
    }

    /// A rank's slot in this round. A bank must be able to hold the call's room.
    #[inline]
    fn slot(&self, rank: u32, needs: Needs) -> *mut u8 {
        self.base.wrapping_add(self.geometry.slot_in(self.cells, self.index(rank), self.at, needs))
    }

    /// Moves on to `next`, and tells the others.
    #[inline]
    fn finish_round(&mut self, needs: Needs, next: Position) {
        self.readers.finish_round(self.at, needs, next);
        self.at = next;
        self.cells = self.geometry.row(next.cell_turn());
        self.control_block(self.rank).progress.set(next);
    }
}
