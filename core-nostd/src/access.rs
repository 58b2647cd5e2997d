//! One-sided access: what a key allows, and what each atomic operation does.

use crate::wire::Malformed;
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

bitflags::bitflags! {
    /// What peers may do to a region.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Rights: u8 {
        /// Get.
        const READ = 1;
        /// Put.
        const WRITE = 2;
        /// Atomic operations, which also read.
        const ATOMIC = 4;
    }
}

/// Why an access was refused. It changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Denial {
    /// No region has the key.
    #[error("the key is stale, or is not of that peer; get a new one from the region's owner")]
    Key = 1,
    /// It does not lie within the region.
    #[error("it is outside the region")]
    Bounds,
    /// The region was registered without the right.
    #[error("the region does not give that right")]
    Right,
    /// The word is not aligned to its size.
    #[error("the word is not aligned to its size")]
    Alignment,
}

impl Denial {
    pub(crate) fn from_code(code: u32) -> Option<Denial> {
        [Denial::Key, Denial::Bounds, Denial::Right, Denial::Alignment]
            .into_iter()
            .find(|&known| known as u32 == code)
    }
}

/// A region's length and rights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    /// In bytes, under 2^56.
    pub length: u64,
    /// What peers may do.
    pub rights: Rights,
}

impl Grant {
    /// Whether it allows an access of `length` bytes.
    #[inline]
    pub fn check(self, right: Rights, offset: u64, length: u64) -> Result<(), Denial> {
        match offset.checked_add(length) {
            _ if !self.rights.contains(right) => Err(Denial::Right),
            Some(end) if end <= self.length => Ok(()),
            _ => Err(Denial::Bounds),
        }
    }

    /// As the value of an [`Ask::Describe`](crate::engine::Ask::Describe).
    pub fn to_word(self) -> u64 {
        self.length << 8 | u64::from(self.rights.bits())
    }

    /// The reverse.
    pub fn from_word(word: u64) -> Grant {
        Grant { length: word >> 8, rights: Rights::from_bits_truncate(word as u8) }
    }
}

/// Names a region to its owner. Whoever has it, and is connected to the owner, may use the region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub(crate) index: u32,
    pub(crate) secret: u64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Packed {
    magic: [u8; 4],
    index: U32,
    secret: U64,
}

const MAGIC: [u8; 4] = [b'S', b'K', b'Y', crate::wire::VERSION];

impl Key {
    /// The bytes of a packed key.
    pub const SIZE: usize = size_of::<Packed>();

    /// Packs it, to be sent to a peer by any means.
    pub fn to_bytes(self) -> [u8; Key::SIZE] {
        zerocopy::transmute!(Packed {
            magic: MAGIC,
            index: self.index.into(),
            secret: self.secret.into()
        })
    }

    /// Unpacks one, which must be all of `bytes`.
    pub fn from_bytes(bytes: &[u8]) -> Result<Key, Malformed> {
        let packed = Packed::read_from_bytes(bytes)
            .ok()
            .filter(|packed| packed.magic == MAGIC)
            .ok_or(Malformed)?;
        Ok(Key { index: packed.index.get(), secret: packed.secret.get() })
    }

    /// Another key for the same place in its owner's table, for [`Engine::rebind`](crate::engine::Engine::rebind).
    #[must_use]
    pub fn varied(self, salt: u32) -> Key {
        Key {
            secret: self.secret ^ (u64::from(salt) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15),
            ..self
        }
    }

    /// The number that its owner drew for it.
    pub fn secret(self) -> u64 {
        self.secret
    }
}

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

macro_rules! widths {
    ($($word:ty, $flag:expr;)*) => {$(
        impl From<Atomic<$word>> for Update {
            #[inline]
            fn from(atomic: Atomic<$word>) -> Update {
                let (code, operand, expected) = match atomic {
                    Atomic::Add(operand) => (0, operand, 0),
                    Atomic::And(operand) => (1, operand, 0),
                    Atomic::Or(operand) => (2, operand, 0),
                    Atomic::Xor(operand) => (3, operand, 0),
                    Atomic::Swap(operand) => (4, operand, 0),
                    Atomic::CompareSwap { expected, new } => (5, new, expected),
                };
                Update { code: code | $flag, operand: operand.into(), expected: expected.into() }
            }
        }
    )*};
}

widths!(u32, NARROW; u64, 0;);

impl Update {
    pub(crate) fn parse(code: u8, operand: u64, expected: u64) -> Result<Update, Malformed> {
        (code & !NARROW <= 5).then_some(Update { code, operand, expected }).ok_or(Malformed)
    }

    /// What it is, if its word has 64 bits.
    pub fn wide(self) -> Option<Atomic<u64>> {
        let Update { operand, expected, .. } = self;
        let all = [Atomic::Add, Atomic::And, Atomic::Or, Atomic::Xor, Atomic::Swap]
            .map(|kind| kind(operand));
        all.into_iter()
            .chain([Atomic::CompareSwap { expected, new: operand }])
            .nth(self.code.into())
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

/// How a lane's card reaches a peer's region without the peer's help.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// The first byte, as the card knows it.
    pub address: u64,
    /// What gives access. Only the lane gives it a meaning, and it is never 0.
    pub key: u64,
}
