//! What an active message adds to a tagged one. Its bytes are its header, and then its payload or a
//! [`RendezvousDescriptor`].

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Why the payload of an active message was not received. Any other code is its handler's own.
#[derive(Clone, Copy, derive_more::Debug, PartialEq, Eq)]
#[debug("Refusal({_0}: {self})")]
pub struct Refusal(pub u8);

impl Refusal {
    /// Its handler gave it no buffer.
    pub const DECLINED: Refusal = Refusal(0);
    /// Its id has no handler.
    pub const UNHANDLED: Refusal = Refusal(1);
    /// Its handler's buffer was too short for it.
    pub const TOO_LONG: Refusal = Refusal(2);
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
