//! Atomic operations on a word.

use super::Denial;
use crate::format::Malformed;
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

/// An atomic operation on a word. Its result is the word's earlier value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomic<Word> {
    /// Adds, wrapping around.
    Add(Word),
    /// Bitwise and.
    And(Word),
    /// Bitwise or.
    Or(Word),
    /// Bitwise exclusive or.
    Xor(Word),
    /// Replaces the word.
    Swap(Word),
    /// Replaces the word if it is as expected.
    CompareSwap {
        /// What it must be.
        expected: Word,
        /// What it then becomes.
        new: Word,
    },
}

/// An [`Atomic`] of either width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Update {
    /// The operation in the low bits, and [`NARROW`].
    pub(crate) code: u8,
    pub(crate) operand: u64,
    pub(crate) expected: u64,
}

const NARROW: u8 = 8;

/// The bounds are those of `u32` and `u64`.
impl<Word: From<u32> + Into<u64>> From<Atomic<Word>> for Update {
    #[inline]
    fn from(atomic: Atomic<Word>) -> Update {
        let (code, operand, expected) = match atomic {
            Atomic::Add(operand) => (Update::ADD, operand, 0),
            Atomic::And(operand) => (1, operand, 0),
            Atomic::Or(operand) => (2, operand, 0),
            Atomic::Xor(operand) => (3, operand, 0),
            Atomic::Swap(operand) => (4, operand, 0),
            Atomic::CompareSwap { expected, new } => (Update::COMPARE_SWAP, new, expected.into()),
        };
        let width = if size_of::<Word>() == 4 { NARROW } else { 0 };
        Update { code: code | width, operand: operand.into(), expected }
    }
}

impl Update {
    /// The codes of the two that a card can do, on a word of 64 bits.
    pub(crate) const ADD: u8 = 0;
    pub(crate) const COMPARE_SWAP: u8 = 5;

    pub(crate) fn parse(code: u8, operand: u64, expected: u64) -> Result<Update, Malformed> {
        (code & !NARROW <= 5).then_some(Update { code, operand, expected }).ok_or(Malformed)
    }

    /// The bytes of its word.
    #[inline]
    pub fn width(self) -> u64 {
        if self.code & NARROW != 0 { 4 } else { 8 }
    }

    /// Does it with the processor's own instruction. Every lane ends up here, unless its card is
    /// atomic with the processor, so all are atomic with each other.
    ///
    /// # Safety
    /// `word` must be valid for [`Update::width`] bytes.
    #[inline(always)]
    pub unsafe fn apply(self, word: *mut u8) -> Result<u64, Denial> {
        macro_rules! apply {
            ($atomic:ty, $word:ty) => {{
                // SAFETY: it is valid by the caller's contract, and aligned.
                let word = unsafe { <$atomic>::from_ptr(word.cast()) };
                let operand = self.operand as $word;
                match self.code & !NARROW {
                    0 => word.fetch_add(operand, SeqCst),
                    1 => word.fetch_and(operand, SeqCst),
                    2 => word.fetch_or(operand, SeqCst),
                    3 => word.fetch_xor(operand, SeqCst),
                    4 => word.swap(operand, SeqCst),
                    _ => word
                        .compare_exchange(self.expected as $word, operand, SeqCst, SeqCst)
                        .unwrap_or_else(|seen| seen),
                }
            }};
        }
        match self.width() {
            width if word.addr() as u64 & (width - 1) != 0 => Err(Denial::Alignment),
            4 => Ok(apply!(AtomicU32, u32).into()),
            _ => Ok(apply!(AtomicU64, u64)),
        }
    }
}
