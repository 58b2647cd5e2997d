//! When a rank may write a slot again: once all that may read it have finished the round that last used it.

use super::geometry::{BANKS, CELLS};
use super::{MAX_RANKS, Needs, Position};

/// What one rank knows of the readers of its slots.
#[derive(Clone, Default)]
pub struct Readers {
    /// No reader that is still there is known to be behind this.
    slowest: Position,
    /// The round after the last one that used each cell and each bank.
    cell_free: [Position; CELLS],
    bank_free: [Position; BANKS],
    /// Any rank may have read the slots of the calls before this one.
    named_from: u64,
    /// A bit for each rank that has been named as a reader, and has not been seen to catch up since.
    named: [u64; MAX_RANKS as usize / 64],
}

/// A look at the progress of each reader in turn.
pub struct Survey {
    at: Position,
    needed: Position,
    slowest: Position,
    /// The rank to look at after this one, and the surveyor.
    next: u32,
    me: u32,
    ranks: u32,
}

impl Readers {
    /// Every rank may read this round's slot.
    #[inline]
    pub fn add_all(&mut self, at: Position) {
        self.named_from = at.call + 1;
    }

    /// This rank may.
    #[inline]
    pub fn add(&mut self, rank: u32) {
        self.named[rank.min(MAX_RANKS - 1) as usize / 64] |= 1 << (rank % 64);
    }

    /// Every rank is known to have got this far.
    #[inline]
    pub fn all_reached(&mut self, at: Position) {
        self.slowest = at;
    }

    #[inline]
    fn free_from(&self, at: Position, needs: Needs) -> Position {
        let cell = self.cell_free[at.cell_turn() % CELLS];
        needs.bank(at).map_or(cell, |bank| cell.max(self.bank_free[bank]))
    }

    /// Whether this round's slot is known to be free. If not, it takes a [`Survey`].
    #[inline]
    pub fn is_free(&self, at: Position, needs: Needs) -> bool {
        self.slowest >= self.free_from(at, needs)
    }

    /// Begins one, for rank `me` of so many.
    pub fn survey(&self, at: Position, needs: Needs, me: u32, ranks: u32) -> Survey {
        Survey { at, needed: self.free_from(at, needs), slowest: at, next: 0, me, ranks }
    }

    /// The rank has finished a round.
    #[inline]
    pub fn finish_round(&mut self, at: Position, needs: Needs, next: Position) {
        self.cell_free[at.cell_turn() % CELLS] = next;
        if let Some(bank) = needs.bank(at) {
            self.bank_free[bank] = next;
        }
    }

    /// The rank has left a call before its end, so any rank may be using any slot until the `next`.
    pub(super) fn give_up(&mut self, next: Position) {
        (self.cell_free, self.bank_free, self.named_from) =
            ([next; CELLS], [next; BANKS], next.call);
    }
}

impl Survey {
    /// The next rank whose progress must be read.
    pub fn next(&mut self, readers: &Readers) -> Option<u32> {
        // A pair trades places, so each of the two always waits for the other.
        let asks_all = self.ranks == 2 || readers.slowest.call < readers.named_from;
        let is_named = |rank: u32| readers.named[rank as usize / 64] >> (rank % 64) & 1 == 1;
        let rank =
            (self.next..self.ranks).find(|&it| it != self.me && (asks_all || is_named(it)))?;
        self.next = rank + 1;
        Some(rank)
    }

    /// Takes that rank's progress, and returns whether it is far enough.
    pub fn has_passed(&mut self, readers: &mut Readers, progress: Position) -> bool {
        let rank = self.next - 1;
        if progress >= self.at {
            readers.named[rank as usize / 64] &= !(1 << (rank % 64));
        }
        self.slowest = self.slowest.min(progress.max(self.needed));
        progress >= self.needed
    }

    /// Each reader has passed, or is lost.
    pub fn finish(self, readers: &mut Readers) {
        readers.slowest = self.slowest;
    }
}
