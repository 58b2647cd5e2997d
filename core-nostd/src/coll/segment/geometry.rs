//! Where everything lies in a team segment.
//!
//! It starts with the count of sleepers, a control block for each rank, and the team's decisions. Then each rank has a
//! *part* of whole pages, so that its slots lie in its own NUMA domain: one page of stamps, the bodies of its cells, and its banks.

use super::{Position, Stamp};
use crate::coll::{Algorithm, Collective, Shape};
use crate::measure::{CLASSES, Decision};

/// The most ranks on a team segment.
pub const MAX_RANKS: u32 = 1024;
// A `Decision` counts them in 16 bits.
static_assertions::const_assert!(MAX_RANKS <= u16::MAX as u32);

/// Short rounds use a deep ring of cells, so that a root can run ahead. Long ones use a few banks.
pub(super) const CELLS: usize = 32;
pub(super) const BANKS: usize = 4;
/// The data that fits in the stamp's cache line, and that which fits in the body of its cell.
pub(super) const BESIDE_STAMP: usize = 48;
pub(super) const IN_CELL: usize = 4096;
/// Two cache lines, as processors fetch them in pairs.
pub(super) const APART: usize = 128;
const PAGE: usize = 4096;
/// Bodies are not whole pages apart, or they would all compete for the same sets of a cache.
const BODY: usize = IN_CELL + APART;
const FIRST_BANK: usize = (CELLS * (APART + BODY)).next_multiple_of(PAGE);

/// What a call asks of the team segment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Needs {
    /// The bytes in each slot.
    pub(super) room: usize,
    /// How many rounds it has, if it uses banks.
    rounds: usize,
    /// How many banks it goes round. With 1, two ranks pass one pair of slots back and forth.
    pub(super) depth: usize,
}

impl Needs {
    /// Those of a call.
    #[inline]
    pub fn of(algorithm: &Algorithm, shape: &Shape<'_>) -> Needs {
        let room = algorithm.slot_room(shape);
        let rounds = if room > IN_CELL { algorithm.steps(shape) } else { 0 };
        Needs { room, rounds, depth: if rounds > 1 && algorithm.trades(shape) { 1 } else { BANKS } }
    }

    /// The bank of a round, if it uses one.
    #[inline]
    pub(super) fn bank(self, at: Position) -> Option<usize> {
        (self.room > IN_CELL).then(|| at.turn(self.rounds) % self.depth)
    }
}

/// Where the cell of one turn lies in the first part.
#[derive(Clone, Copy)]
pub(super) struct Row {
    pub stamp: usize,
    pub body: usize,
    /// 1 each second time round, when the two ranks of a pair trade places. So each writes to lines that it has
    /// just read, and that are therefore in its cache.
    pub flip: usize,
}

/// A team segment's dimensions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    ranks: u32,
    slot: usize,
    /// Where the first part starts, and how long each is.
    parts: usize,
    part: usize,
    /// 1 for a pair, whose ranks trade places.
    flips: usize,
}

impl Geometry {
    /// `None` unless there are 2 to [`MAX_RANKS`] ranks.
    pub fn new(ranks: u32) -> Option<Geometry> {
        let slot = || ((2 << 20) / ranks.next_power_of_two() as usize).clamp(64 << 10, 256 << 10);
        (2..=MAX_RANKS).contains(&ranks).then(|| Geometry::with(ranks, slot()))
    }

    fn with(ranks: u32, slot: usize) -> Geometry {
        let decisions = Collective::ALL.len() * CLASSES * size_of::<Decision>();
        let parts = (Geometry::control_block(ranks) + decisions).next_multiple_of(PAGE);
        Geometry { ranks, slot, parts, part: FIRST_BANK + BANKS * slot, flips: (ranks == 2).into() }
    }

    /// That of a node with fewer ranks of the same team, but one at least. Its slots are as long.
    pub fn for_node_of(self, ranks: u32) -> Geometry {
        Geometry::with(ranks.clamp(1, self.ranks), self.slot)
    }

    /// What a team uses of it while its ranks have many others, so that each takes few pages.
    pub fn narrowed(self) -> Geometry {
        Geometry::with(self.ranks, (self.slot / 16).max(8 << 10))
    }

    /// How many ranks share it.
    #[inline]
    pub const fn ranks(self) -> u32 {
        self.ranks
    }

    /// The most bytes in a slot.
    #[inline]
    pub const fn slot(self) -> usize {
        self.slot
    }

    /// The bytes of memory that the team segment takes. Short calls touch one page of each part.
    pub const fn size(self) -> usize {
        self.parts + self.part(self.ranks as usize)
    }

    /// The offset of a rank's control block.
    #[inline]
    pub const fn control_block(rank: u32) -> usize {
        APART * (1 + rank as usize)
    }

    /// The offset of a rank's stamp in a round.
    pub fn stamp(self, rank: u32, at: Position) -> usize {
        self.stamp_in(self.row(at.cell_turn()), rank as usize)
    }

    /// The offset of a rank's slot in a round.
    pub fn slot_of(self, rank: u32, at: Position, needs: Needs) -> usize {
        self.slot_in(self.row(at.cell_turn()), rank as usize, at, needs)
    }

    #[inline]
    pub(super) const fn decisions(self) -> usize {
        Geometry::control_block(self.ranks)
    }

    /// How far a part lies behind the first.
    #[inline]
    pub(super) const fn part(self, place: usize) -> usize {
        place * self.part
    }

    #[inline]
    pub(super) fn row(self, turn: usize) -> Row {
        let cell = turn % CELLS;
        Row {
            stamp: self.parts + cell * APART,
            body: self.parts + CELLS * APART + cell * BODY,
            flip: self.flip(turn / CELLS),
        }
    }

    #[inline]
    fn flip(self, lap: usize) -> usize {
        lap & self.flips
    }

    #[inline]
    pub(super) fn stamp_in(self, row: Row, rank: usize) -> usize {
        self.part(rank ^ row.flip) + row.stamp
    }

    #[inline]
    pub(super) fn slot_in(self, row: Row, rank: usize, at: Position, needs: Needs) -> usize {
        if needs.room <= IN_CELL {
            let offset =
                if needs.room <= BESIDE_STAMP { row.stamp + size_of::<Stamp>() } else { row.body };
            return self.part(rank ^ row.flip) + offset;
        }
        let turn = at.turn(needs.rounds);
        self.parts
            + self.part(rank ^ self.flip(turn / needs.depth))
            + FIRST_BANK
            + turn % needs.depth * self.slot
    }
}
