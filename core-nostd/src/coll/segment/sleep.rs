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

    /// The sleepers that this rank must wake. It `has_stamped` the round that it is in, or else has just finished the one before.
    pub(super) fn to_wake(&self, has_stamped: bool) -> impl Iterator<Item = u32> {
        // This fences, so that what each sleeper waits for is read after our progress is out.
        let is_anyone_asleep = self.sleepers().any(false);
        let (waiters, each) =
            (self.control_block(self.rank).waiters.load(Relaxed), self.ranks_per_bit());
        let marked = (0..u64::BITS).filter(move |bit| is_anyone_asleep && waiters >> bit & 1 == 1);
        let ranks =
            marked.flat_map(move |bit| bit * each..self.geometry.ranks().min((bit + 1) * each));
        ranks.filter(move |&rank| {
            let sleeper = self.control_block(rank);
            let (awaited, round) = (sleeper.awaited.load(Relaxed), sleeper.progress.get());
            let has_news = match has_stamped {
                true => awaited == word(self.rank, Awaited::Stamp) && round <= self.at,
                false if awaited == word(self.rank, Awaited::Stamp) => round < self.at,
                false => awaited == word(self.rank, Awaited::Progress),
            };
            has_news && sleeper.bell.must_ring(false)
        })
    }

    fn ranks_per_bit(&self) -> u32 {
        self.geometry.ranks().div_ceil(u64::BITS)
    }

    #[inline]
    pub(super) fn sleepers(&self) -> &Sleepers {
        // SAFETY: the team segment starts with it, and it is an atomic.
        unsafe { &*self.base.cast() }
    }
}
