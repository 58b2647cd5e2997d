//! What an active message adds to a tagged one. Its bytes are its header, and then its payload or a
//! [`RendezvousDescriptor`].

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The tag of an active message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ActiveTag {
    /// Which handler it is for.
    pub id: u16,
    /// Whether a rendezvous descriptor stands in for the payload.
    pub is_rendezvous: bool,
    /// The header's length, under 2^47.
    pub header: u64,
}

impl ActiveTag {
    /// No header is so long, so this tag is left for a [`Revocation`](crate::coll::Revocation).
    pub const REVOKE: u64 = u64::MAX;

    /// The id in the low 16 bits, then one for the rendezvous descriptor, then the length.
    #[inline]
    pub fn to_word(self) -> u64 {
        u64::from(self.id) | u64::from(self.is_rendezvous) << 16 | self.header << 17
    }

    /// Any word is one.
    #[inline]
    pub fn from_word(word: u64) -> ActiveTag {
        ActiveTag { id: word as u16, is_rendezvous: word >> 16 & 1 == 1, header: word >> 17 }
    }
}

/// Why the payload of an active message was not received. Any other code is its handler's own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Refusal(pub u8);

impl Refusal {
    /// Its handler gave it no buffer.
    pub const DECLINED: Refusal = Refusal(0);
    /// Its id has no handler.
    pub const UNHANDLED: Refusal = Refusal(1);
    /// Its handler's buffer was too short for it.
    pub const TOO_LONG: Refusal = Refusal(2);
}

impl core::fmt::Debug for Refusal {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        write!(f, "Refusal({}: {self})", self.0)
    }
}

impl core::fmt::Display for Refusal {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.write_str(match *self {
            Refusal::UNHANDLED => "no handler is set there for its id",
            Refusal::TOO_LONG => "its handler gave it too short a buffer",
            _ => "its handler did not receive it",
        })
    }
}

/// Stands for a payload that has been announced as a message of its own.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RendezvousDescriptor {
    /// That message's tag.
    pub number: U64,
    /// Its length.
    pub length: U64,
}
