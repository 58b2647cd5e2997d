//! One-sided access: what a key allows, and what each access does.

mod atomic;
mod header;

pub use atomic::{Atomic, Update};
pub use header::RegionHeader;

use crate::direct;
use crate::format::Malformed;
use crate::memory::{Foreign, ReceiveBuffer, SendBuffer};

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
    /// One more than [`Key::descriptor`], or 0.
    descriptor: u16,
}

/// The first two bytes of a packed key. The descriptor, the index and the secret follow.
const MAGIC: u16 = u16::from_le_bytes([b'K', crate::format::VERSION]);

impl Key {
    /// The bytes of a packed key.
    pub const SIZE: usize = size_of::<u128>();

    pub(crate) const fn new(index: u32, secret: u64) -> Key {
        Key { index, secret, descriptor: 0 }
    }

    /// Packs it, to be sent to a peer by any means.
    pub fn to_bytes(self) -> [u8; Key::SIZE] {
        let low = u64::from(MAGIC) | u64::from(self.descriptor) << 16 | u64::from(self.index) << 32;
        (u128::from(low) | u128::from(self.secret) << 64).to_le_bytes()
    }

    /// Unpacks one, which must be all of `bytes`.
    pub fn from_bytes(bytes: &[u8]) -> Result<Key, Malformed> {
        let word = u128::from_le_bytes(bytes.try_into().map_err(|_| Malformed)?);
        let (descriptor, index) = ((word >> 16) as u16, (word >> 32) as u32);
        let key = Key { index, secret: (word >> 64) as u64, descriptor };
        if word as u16 == MAGIC { Ok(key) } else { Err(Malformed) }
    }

    /// The owner's descriptor of the file that has the region, if neighbours may map it.
    #[doc(hidden)]
    pub fn descriptor(self) -> Option<u16> {
        self.descriptor.checked_sub(1)
    }

    /// The same key with another [`Key::descriptor`]. One that is too large is left out.
    #[doc(hidden)]
    #[must_use]
    pub fn with_descriptor(self, descriptor: Option<i32>) -> Key {
        let descriptor = descriptor.and_then(|number| u16::try_from(number).ok()?.checked_add(1));
        Key { descriptor: descriptor.unwrap_or(0), ..self }
    }

    /// Another key for the same place in its owner's table, for [`Engine::rebind`](crate::engine::Engine::rebind).
    #[must_use]
    pub fn varied(self, salt: u32) -> Key {
        let mask = (u64::from(salt) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Key { secret: self.secret ^ mask, ..self }
    }

    /// The number that its owner drew for it.
    pub fn secret(self) -> u64 {
        self.secret
    }
}

/// What is done at one place in a region.
#[derive(Clone, Copy, Debug)]
pub enum Access {
    /// Writes.
    Put(SendBuffer),
    /// Reads.
    Get(ReceiveBuffer),
    /// Changes a word.
    Update(Update),
    /// Changes a word, and gives its earlier value.
    Fetch(Update),
}

impl Access {
    /// The right that it needs, and how many bytes it covers.
    #[inline(always)]
    pub fn needs(self) -> (Rights, u64) {
        match self {
            Access::Put(data) => (Rights::WRITE, data.len() as u64),
            Access::Get(room) => (Rights::READ, room.len() as u64),
            Access::Update(update) | Access::Fetch(update) => (Rights::ATOMIC, update.width()),
        }
    }

    /// Whether `grant` allows it at `offset` into a region that starts at the address `base`.
    #[inline(always)]
    pub fn check(self, grant: Grant, base: u64, offset: u64) -> Result<(), Denial> {
        let (right, length) = self.needs();
        if right == Rights::ATOMIC && base.wrapping_add(offset) & (length - 1) != 0 {
            return Err(Denial::Alignment);
        }
        grant.check(right, offset, length)
    }

    /// Does it with this processor's loads and stores, and returns a word's earlier value, or 0. A
    /// packer that fails must tell its own holder.
    ///
    /// # Safety
    /// `place` must be valid for the access, as it is in a mapped region after [`Access::check`].
    #[inline(always)]
    pub unsafe fn apply(self, place: *mut u8) -> u64 {
        // SAFETY: the caller's contract.
        unsafe {
            match self {
                Access::Put(data) => {
                    direct::before_put();
                    data.deliver(ReceiveBuffer::new(place, data.len()));
                }
                Access::Get(mut room) => {
                    room.fill(Foreign::new(place, room.len()));
                    direct::after_get();
                }
                Access::Update(update) | Access::Fetch(update) => {
                    return update.apply(place).unwrap_or(0);
                }
            }
        }
        0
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
