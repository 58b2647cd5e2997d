//! The algorithm of a collective, for one class of size, on a team that shares a segment.
//!
//! The team's calls are numbered alike on all ranks, and cut into *epochs*. One rank, the leader, times its epochs and
//! decides. No rank ever waits for that: each notes in the segment the furthest epoch that any has begun, and a
//! change holds from the one after. The next change is made only once every rank has taken this one.

use super::{Learner, Sample, class_of, sizes_of};
use crate::Nanos;
use crate::sync::AtomicU64;
use crate::sync::Ordering::{Acquire, Relaxed, Release};

/// An epoch has the calls that move about this many bytes, within these bounds. That is more than a root can
/// run ahead by, and an even number, as roots often alternate.
const EPOCH_BYTES: u64 = 2 << 20;
const EPOCH_CALLS: (u64, u64) = (2, 512);

/// The words that a team shares for one class. All zeros is the start.
#[derive(Default)]
#[repr(C)]
pub struct Decision {
    state: AtomicU64,
    /// The first epoch of the latest change.
    since: AtomicU64,
}

#[derive(Clone, Copy, PartialEq)]
struct State {
    furthest: u64,
    /// How many ranks have yet to take the latest change.
    pending: u16,
    /// It flips with each change.
    parity: bool,
    way: u8,
}

impl State {
    fn unpack(word: u64) -> State {
        let (furthest, pending) = (word >> 20, (word >> 4) as u16);
        State { furthest, pending, parity: word & 8 != 0, way: word as u8 & 7 }
    }

    fn pack(self) -> u64 {
        let low = u64::from(self.parity) << 3 | u64::from(self.way);
        self.furthest << 20 | u64::from(self.pending) << 4 | low
    }
}

impl Decision {
    /// For the leader: changes to `way` from the first epoch that no rank has begun, which is `epoch` at the earliest.
    /// It does nothing while any rank has yet to take the last change.
    fn propose(&self, way: u8, epoch: u64, ranks: u16) {
        let mut word = self.state.load(Relaxed);
        while let old @ State { pending: 0, .. } = State::unpack(word) {
            self.since.store(epoch.max(old.furthest + 1), Relaxed);
            let new = State { way, pending: ranks, parity: !old.parity, ..old };
            // Release: whoever sees the change sees its first epoch.
            match self.state.compare_exchange(word, new.pack(), Release, Relaxed) {
                Ok(_) => return,
                Err(found) => word = found,
            }
        }
    }

    /// Begins an epoch on a rank that has taken the changes up to `parity`. Returns the way, if that changes now.
    fn begin(&self, epoch: u64, parity: bool) -> Option<u8> {
        loop {
            let word = self.state.load(Acquire);
            let old = State::unpack(word);
            let takes = old.parity != parity && epoch >= self.since.load(Relaxed);
            let pending = old.pending.saturating_sub(takes.into());
            let new = State { furthest: old.furthest.max(epoch), pending, ..old };
            if new == old || self.state.compare_exchange(word, new.pack(), Relaxed, Relaxed).is_ok()
            {
                return takes.then_some(old.way);
            }
        }
    }
}

/// One rank's call. But for `rank`, it is the same on all.
#[derive(Clone, Copy, Debug)]
pub struct TeamCall {
    /// How many calls of any kind the team has made before.
    pub number: u64,
    /// Its message size.
    pub bytes: u64,
    /// The way that is expected to be fastest.
    pub usual: u8,
    /// A bit for each way that can take it.
    pub allowed: u8,
    /// The caller's rank, counted from the [leader](crate::coll::Collective::leader).
    pub rank: u32,
    /// The team's size, which is below 65,536.
    pub ranks: u32,
}

/// What one rank keeps for a class of a collective.
#[derive(Clone, Debug, Default)]
pub struct TeamClass {
    /// One more than the number of the epoch that it is in, or 0.
    epoch: u64,
    parity: bool,
    /// `None` until the first change.
    way: Option<u8>,
    /// On the leader: what it has learnt, and the sample under way, whose time is its start.
    learning: Option<(Learner, Sample)>,
}

impl TeamClass {
    /// The way of a call, which is the same on every rank. Only the leader reads the time, once in an epoch.
    #[inline]
    pub fn choose(&mut self, shared: &Decision, call: TeamCall, now: impl FnOnce() -> Nanos) -> u8 {
        let calls = EPOCH_BYTES >> sizes_of(class_of(call.bytes)).1.ilog2();
        let epoch = (call.number >> calls.clamp(EPOCH_CALLS.0, EPOCH_CALLS.1).ilog2()) + 1;
        if core::mem::replace(&mut self.epoch, epoch) != epoch {
            if call.rank == 0 {
                self.decide(shared, call, now());
            }
            if let Some(way) = shared.begin(epoch, self.parity) {
                (self.way, self.parity) = (Some(way), !self.parity);
            }
        }
        let way = self.way(call.allowed).unwrap_or(call.usual);
        if let Some((_, sample)) = &mut self.learning {
            (sample.way, sample.bytes) = (way, sample.bytes.saturating_add(call.bytes));
        }
        way
    }

    #[inline(never)]
    fn decide(&mut self, shared: &Decision, call: TeamCall, now: Nanos) {
        let next = Sample { way: call.usual, time: now, bytes: 0 };
        let (learner, sample) = self.learning.get_or_insert((Learner::new(call.usual), next));
        let ended = core::mem::replace(sample, next);
        if ended.bytes > 0 {
            learner.record(Sample { time: now - ended.time, ..ended }, call.allowed);
        }
        if learner.way() != self.way.unwrap_or(call.usual) {
            shared.propose(learner.way(), self.epoch, call.ranks as u16);
        }
    }

    /// The way that the team has changed to, if it has and that is `allowed`.
    #[inline]
    pub fn way(&self, allowed: u8) -> Option<u8> {
        self.way.filter(|way| allowed >> way & 1 == 1)
    }

    /// What the leader has learnt.
    pub fn learner(&self) -> Option<&Learner> {
        self.learning.as_ref().map(|learning| &learning.0)
    }
}
