//! Sleeping on a team segment. A sleeper names the one rank that it waits for, so no other wakes it or reads its bell.

use super::{Sleepers, TeamSegment};
use crate::sync::Ordering::Relaxed;

/// What a sleeper waits for another rank to do.
#[derive(Clone, Copy)]
pub(super) enum Awaited {
    /// Stamp the sleeper's round, or pass it.
    Stamp = 1,
    /// Finish any round.
    Progress = 2,
}

#[inline]
fn word(rank: u32, awaited: Awaited) -> u32 {
    rank << 2 | awaited as u32
}

impl TeamSegment {
    /// Asks to be woken once the run can go on. Advance it once more before sleeping.
    pub fn arm(&mut self) {
        if !core::mem::replace(&mut self.armed, true) {
            let control_block = self.control_block(self.rank);
            control_block.awaited.store(0, Relaxed);
            self.sleepers().enter(&control_block.bell);
        }
    }

    /// This rank is polling again.
    pub fn disarm(&mut self) {
        if core::mem::take(&mut self.armed) {
            self.sleepers().leave(&self.control_block(self.rank).bell);
        }
    }

    /// For a rank that is armed: says what it waits for. After this it must look for that once more.
    #[cold]
    pub(super) fn sleep_on(&self, rank: u32, awaited: Awaited) {
        let (ours, theirs) = (self.control_block(self.rank), self.control_block(rank));
        theirs.waiters.fetch_or(1 << (self.rank / self.ranks_per_bit()), Relaxed);
        ours.awaited.store(word(rank, awaited), Relaxed);
        ours.bell.arm();
    }

    /// Has `wake` called with each sleeper that has news. This rank `has_stamped` the round that it is in, or else has just
    /// finished the one before.
    #[inline]
    pub(super) fn ring_bells(&self, has_stamped: bool, mut wake: impl FnMut(u32)) {
        // This fences, so that what each sleeper waits for is read after our progress is out.
        if !self.sleepers().any(false) {
            return;
        }
        let (mut waiters, each) =
            (self.control_block(self.rank).waiters.load(Relaxed), self.ranks_per_bit());
        while waiters != 0 {
            let first = waiters.trailing_zeros() * each;
            waiters &= waiters - 1;
            for rank in first..self.geometry.ranks().min(first + each) {
                if self.has_news_for(rank, has_stamped)
                    && self.control_block(rank).bell.must_ring(false)
                {
                    wake(rank);
                }
            }
        }
    }

    #[inline]
    fn has_news_for(&self, rank: u32, has_stamped: bool) -> bool {
        let sleeper = self.control_block(rank);
        let awaited = sleeper.awaited.load(Relaxed);
        if awaited != word(self.rank, Awaited::Stamp) {
            return !has_stamped && awaited == word(self.rank, Awaited::Progress);
        }
        let round = sleeper.progress.get();
        round < self.at || has_stamped && round == self.at
    }

    #[inline]
    fn ranks_per_bit(&self) -> u32 {
        self.geometry.ranks().div_ceil(u64::BITS)
    }

    #[inline]
    pub(super) fn sleepers(&self) -> &Sleepers {
        // SAFETY: the team segment starts with it, and it is an atomic.
        unsafe { &*self.base.cast() }
    }
}
