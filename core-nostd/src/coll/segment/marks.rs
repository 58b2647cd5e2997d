//! The words through which the ranks of a team segment keep in step. All zeros is each one's start.

use crate::ring::Bell;
use crate::sync::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::sync::{AtomicU32, AtomicU64, compiler_fence, fence};

/// A round of a call. Neither number ever wraps around.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    /// How many calls came before.
    pub call: u64,
    /// How many of the call's rounds did.
    pub round: u32,
}

impl Position {
    /// Counts rounds as if every call had as many as this one, and at least two. It depends on no
    /// earlier call, so ranks that disagreed on one are in step again at the next.
    #[inline]
    pub(super) fn turn(self, rounds: usize) -> usize {
        (self.call as usize).wrapping_mul(rounds.max(2)).wrapping_add(self.round as usize)
    }

    /// Ranks that disagree on a call's length must still find each other's stamps.
    #[inline]
    pub(super) fn cell_turn(self) -> usize {
        self.turn(0)
    }

    /// The round after this one, in a call of so many.
    #[inline]
    pub fn next(self, rounds: usize) -> Position {
        match self.round as usize + 1 >= rounds {
            true => Position { call: self.call + 1, round: 0 },
            false => Position { round: self.round + 1, ..self },
        }
    }
}

/// Says that a slot has been filled, in which round, and for what kind of call.
#[derive(Default)]
#[repr(C)]
pub struct Stamp {
    /// One more than the call's number.
    call: AtomicU64,
    /// The round in the low half, and the signature in the high.
    detail: AtomicU64,
}

impl Stamp {
    /// The call goes last, so that an earlier call's round is never taken for this one's.
    #[inline]
    pub fn set(&self, at: Position, signature: u32) {
        self.detail.store(u64::from(signature) << 32 | u64::from(at.round), Release);
        self.call.store(at.call + 1, Release);
    }

    /// Writes what it starts as, before any rank has stamped it.
    pub(super) fn clear(&self) {
        self.call.store(0, Relaxed);
    }

    /// The signature, if it has been stamped in this round. The slot may then be read.
    #[inline]
    pub fn get(&self, at: Position) -> Option<u32> {
        if self.call.load(Acquire) != at.call + 1 {
            return None;
        }
        let detail = self.detail.load(Acquire);
        (detail as u32 == at.round).then_some((detail >> 32) as u32)
    }
}

/// The first round that a rank has not finished.
#[derive(Default)]
#[repr(C)]
pub struct Progress {
    call: AtomicU64,
    round: AtomicU32,
}

impl Progress {
    /// The rank reads no slot of an earlier round any more.
    #[inline]
    pub fn set(&self, at: Position) {
        self.round.store(at.round, Release);
        self.call.store(at.call, Release);
    }

    /// It may be behind the truth, and is never ahead: a round of a later call is seen only once
    /// the earlier call is over.
    #[inline]
    pub fn get(&self) -> Position {
        let call = self.call.load(Acquire);
        Position { call, round: self.round.load(Acquire) }
    }
}

/// How many ranks are asleep, so that their bells need be looked at only when any is.
#[derive(Default)]
#[repr(transparent)]
pub struct Sleepers(AtomicU32);

impl Sleepers {
    /// As [`Bell::arm`].
    pub fn enter(&self, bell: &Bell) {
        bell.arm();
        self.0.fetch_add(1, Relaxed);
        fence(SeqCst);
    }

    /// As [`Bell::disarm`].
    pub fn leave(&self, bell: &Bell) {
        self.0.fetch_sub(1, Relaxed);
        bell.disarm(false);
    }

    /// Called after making progress: whether any bell may have to be rung. `light` says that every
    /// sleeper's process-wide barrier reaches this thread.
    #[inline]
    #[must_use]
    pub fn any(&self, light: bool) -> bool {
        if light {
            compiler_fence(SeqCst)
        } else {
            fence(SeqCst)
        }
        self.0.load(Relaxed) != 0
    }
}
