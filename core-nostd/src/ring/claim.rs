//! Decides which side copies the second half of a large message.
//!
//! The receiver offers the half and starts on its own. If the sender has not taken the offer by
//! the time the receiver is free, the receiver withdraws it and copies that half too.

use crate::sync::AtomicU64;
use crate::sync::Ordering::{AcqRel, Acquire, Relaxed, Release};

/// How an offer stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClaimState {
    /// The sender may still take it.
    Open = 1,
    /// The sender is copying, so the receiver's buffer must stay in place.
    Taken = 2,
    /// The sender has copied its half.
    Copied = 3,
    /// The sender has not copied its half and never will.
    Void = 0,
}

/// One offer at a time, named by a ticket so that a late sender cannot take its successor.
#[derive(Default)]
#[repr(transparent)]
pub struct Claim(AtomicU64);

fn word(ticket: u32, state: ClaimState) -> u64 {
    u64::from(ticket) << 32 | state as u64
}

impl Claim {
    /// The receiver makes an offer.
    pub fn open(&self, ticket: u32) {
        self.0.store(word(ticket, ClaimState::Open), Release);
    }

    /// The receiver looks at its offer. Acquire: `Copied` comes with the bytes.
    pub fn state(&self, ticket: u32) -> ClaimState {
        let seen = self.0.load(Acquire);
        [ClaimState::Open, ClaimState::Taken, ClaimState::Copied]
            .into_iter()
            .find(|&state| seen == word(ticket, state))
            .unwrap_or(ClaimState::Void)
    }

    /// The receiver takes its offer back if it is still open. The result is never `Open`.
    pub fn withdraw(&self, ticket: u32) -> ClaimState {
        if self.shift(ticket, ClaimState::Open, ClaimState::Void) {
            return ClaimState::Void;
        }
        match self.state(ticket) {
            ClaimState::Open => ClaimState::Taken,
            state => state,
        }
    }

    /// The sender takes the offer. If this returns `true` it must [`Claim::settle`].
    #[must_use]
    pub fn take(&self, ticket: u32) -> bool {
        self.shift(ticket, ClaimState::Open, ClaimState::Taken)
    }

    /// The sender has stopped writing.
    pub fn settle(&self, ticket: u32, copied: bool) {
        let end = if copied { ClaimState::Copied } else { ClaimState::Void };
        self.shift(ticket, ClaimState::Taken, end);
    }

    fn shift(&self, ticket: u32, from: ClaimState, to: ClaimState) -> bool {
        self.0.compare_exchange(word(ticket, from), word(ticket, to), AcqRel, Relaxed).is_ok()
    }
}
