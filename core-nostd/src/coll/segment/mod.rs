//! Memory that a whole team shares, for collectives with no messages and no matching.
//!
//! The ranks work through the same calls and rounds in order. In a round each rank has a slot, which
//! it fills and then stamps; the others read it once they see the stamp. Slots come round again, and
//! a rank writes one only when everyone has finished its last round, as their control blocks or stamps show.
//!
//! All positions are kept in private memory, and nothing read from the team segment is used as an address
//! or a length. So a peer can garble the team's results, and nothing else.

mod marks;
mod run;

pub use marks::{Position, Progress, Sleepers, Stamp};
pub use run::Run;

use super::Collective;
use crate::measure::{CLASSES, Decision, class_of};
use crate::memory::{prefetch, prefetch_lines};
use crate::ring::Bell;
use crate::sync::AtomicU64;

/// The most ranks on a team segment.
pub const MAX_RANKS: u32 = 256;

/// A slot of up to each of these many bytes lies in a quicker place than a longer one.
#[doc(hidden)]
pub const SLOT_LIMITS: [usize; 2] = [BESIDE_STAMP, IN_CELL];

/// Short rounds use a deep ring of cells, so that a root can run ahead. Long ones use a few banks.
const CELLS: usize = 32;
const BANKS: usize = 4;
/// Two short calls. A slot of the very next one may be in use already.
const TURNS_AHEAD: usize = 4;
/// The data that fits in the stamp's cache line, and that which fits in the rest of its cell.
const BESIDE_STAMP: usize = 48;
const IN_CELL: usize = 4096;
const CELL: usize = APART + IN_CELL;
/// Two cache lines, as processors fetch them in pairs.
const APART: usize = 128;

/// What a rank says about itself.
#[repr(C, align(128))]
struct ControlBlock {
    progress: Progress,
    /// Why its last failed call did, with the low bits of that call's number.
    failure: AtomicU64,
    bell: Bell,
}

#[cfg(not(loom))]
static_assertions::const_assert!(
    size_of::<ControlBlock>() == APART && size_of::<Stamp>() + BESIDE_STAMP == 64
);

/// What a call asks of the team segment.
#[derive(Clone, Copy, Debug, Default)]
struct Needs {
    /// The bytes in each slot.
    room: usize,
    /// How many rounds it has, if it uses banks.
    rounds: usize,
    /// How many banks it goes round. With 1, two ranks pass one pair of slots back and forth.
    depth: usize,
}

/// Where the ranks' cells of one turn lie.
#[derive(Clone, Copy)]
struct Row {
    start: usize,
    /// 1 each second time round, when two ranks trade places. So each writes to lines that it has
    /// just read, and that are therefore in its cache.
    flip: usize,
}

/// A team segment's dimensions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    ranks: u32,
    slot: usize,
}

impl Geometry {
    /// `None` unless there are 2 to [`MAX_RANKS`] ranks.
    pub fn new(ranks: u32) -> Option<Geometry> {
        let slot = || ((2 << 20) / ranks.next_power_of_two() as usize).clamp(64 << 10, 256 << 10);
        (2..=MAX_RANKS).contains(&ranks).then(|| Geometry { ranks, slot: slot() })
    }

    /// The most bytes in a slot.
    pub const fn slot(self) -> usize {
        self.slot
    }

    /// Ranks trade places in pairs, so there is an even number of places.
    const fn places(self) -> usize {
        self.ranks.next_multiple_of(2) as usize
    }

    const fn decisions(self) -> usize {
        APART * (1 + self.ranks as usize)
    }

    const fn cells(self) -> usize {
        let decisions = Collective::ALL.len() * CLASSES * size_of::<Decision>();
        self.decisions() + decisions.next_multiple_of(APART)
    }

    const fn banks(self) -> usize {
        (self.cells() + CELLS * self.places() * CELL).next_multiple_of(4096)
    }

    /// The bytes of memory that the team segment takes. Small calls touch few of them.
    pub const fn size(self) -> usize {
        self.banks() + BANKS * self.places() * self.slot
    }

    #[inline]
    fn cell_row(self, turn: usize) -> Row {
        Row { start: self.cells() + turn % CELLS * self.places() * CELL, flip: turn / CELLS % 2 }
    }
}

/// One rank's view of a team segment. It runs one call at a time.
pub struct TeamSegment {
    base: *mut u8,
    geometry: Geometry,
    rank: u32,
    /// The first round that this rank has not finished.
    at: Position,
    /// That round's cells.
    cells: Row,
    /// No rank that is still there is known to be behind this.
    slowest: Position,
    /// The round after the last one that used each cell and each bank.
    cell_free: [Position; CELLS],
    bank_free: [Position; BANKS],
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
        assert!(rank < geometry.ranks);
        let start = Position::default();
        let segment = TeamSegment {
            base,
            geometry,
            rank,
            at: start,
            cells: geometry.cell_row(0),
            slowest: start,
            cell_free: [start; CELLS],
            bank_free: [start; BANKS],
            light: false,
            spins: if oversubscribed { 0 } else { 2000 },
            armed: false,
        };
        segment.control_block(rank).bell.disarm(false);
        segment
    }

    /// Asks to be woken by any progress. Advance the run once more before sleeping.
    pub fn arm(&mut self) {
        if !core::mem::replace(&mut self.armed, true) {
            self.sleepers().enter(&self.control_block(self.rank).bell);
        }
    }

    /// This rank is polling again.
    pub fn disarm(&mut self) {
        if core::mem::take(&mut self.armed) {
            self.sleepers().leave(&self.control_block(self.rank).bell);
        }
    }

    /// Where the team settles the algorithm for a collective of this message size.
    #[inline]
    pub fn decision(&self, collective: Collective, bytes: u64) -> &Decision {
        let place = collective as usize * CLASSES + class_of(bytes);
        // SAFETY: they follow the control blocks, one for each class of each collective, and are nothing but atomics.
        unsafe { &*self.base.add(self.geometry.decisions()).cast::<Decision>().add(place) }
    }

    #[inline]
    fn sleepers(&self) -> &Sleepers {
        // SAFETY: the team segment starts with it, and it is an atomic.
        unsafe { &*self.base.cast() }
    }

    /// Keeps a rank within the team segment, whatever size a call says that the team has.
    #[inline]
    fn index(&self, rank: u32) -> usize {
        rank.min(self.geometry.ranks - 1) as usize
    }

    #[inline]
    fn control_block(&self, rank: u32) -> &ControlBlock {
        // SAFETY: the control blocks follow, one for each rank, and are nothing but atomics.
        unsafe { &*self.base.add(APART * (1 + self.index(rank))).cast() }
    }

    /// Counts rounds as if every call had as many as this one, and at least two. It depends on no
    /// earlier call, so ranks that disagreed on one are in step again at the next.
    #[inline]
    fn turn(&self, rounds: usize) -> usize {
        (self.at.call as usize).wrapping_mul(rounds.max(2)).wrapping_add(self.at.round as usize)
    }

    /// Ranks that disagree on a call's length must still find each other's stamps.
    #[inline]
    fn cell_turn(&self) -> usize {
        self.turn(0)
    }

    #[inline]
    fn cell(&self, rank: u32) -> *mut u8 {
        self.base.wrapping_add(self.cells.start + (self.index(rank) ^ self.cells.flip) * CELL)
    }

    /// Having filled a cell, takes as much of a later one out of its last readers' caches, so that
    /// a like call need not wait for that.
    #[inline]
    fn own_ahead(&self, needs: Needs) {
        if needs.room <= IN_CELL && self.spins > 0 {
            let row = self.geometry.cell_row(self.cell_turn().wrapping_add(TURNS_AHEAD));
            let cell = self.base.wrapping_add(row.start + (self.rank as usize ^ row.flip) * CELL);
            prefetch::<true>(cell);
            if needs.room > BESIDE_STAMP {
                prefetch_lines::<true>(cell.wrapping_add(APART), needs.room);
            }
        }
    }

    #[inline]
    fn stamp(&self, rank: u32) -> &Stamp {
        // SAFETY: each cell starts with one, and it is nothing but atomics.
        unsafe { &*self.cell(rank).cast() }
    }

    /// A rank's slot in this round. A bank must be able to hold the call's room.
    #[inline]
    fn slot(&self, rank: u32, needs: Needs) -> *mut u8 {
        if needs.room <= IN_CELL {
            let offset = if needs.room <= BESIDE_STAMP { size_of::<Stamp>() } else { APART };
            return self.cell(rank).wrapping_add(offset);
        }
        // Ranks trade places in the banks as they do in a `Row`.
        let (geometry, turn) = (self.geometry, self.turn(needs.rounds));
        let (bank, flip) = (turn % needs.depth, turn / needs.depth % 2);
        let place = bank * geometry.places() + (self.index(rank) ^ flip);
        self.base.wrapping_add(geometry.banks() + place * geometry.slot)
    }

    /// How far everyone must be before this round's slots are written.
    #[inline]
    fn free_from(&self, needs: Needs) -> Position {
        let cell = self.cell_free[self.cell_turn() % CELLS];
        let bank = || self.bank_free[self.turn(needs.rounds) % needs.depth];
        if needs.room > IN_CELL { cell.max(bank()) } else { cell }
    }

    /// Moves on to `next`, and tells the others.
    #[inline]
    fn finish_round(&mut self, needs: Needs, next: Position) {
        self.cell_free[self.cell_turn() % CELLS] = next;
        if needs.room > IN_CELL {
            self.bank_free[self.turn(needs.rounds) % needs.depth] = next;
        }
        self.at = next;
        self.cells = self.geometry.cell_row(self.cell_turn());
        self.control_block(self.rank).progress.set(next);
    }
}
