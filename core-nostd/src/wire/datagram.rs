//! The datagrams of [`ud`](crate::ud).

use super::VERSION;
use crate::Peer;
use xxhash_rust::xxh3::xxh3_64_with_seed;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

/// A packet sequence number. It wraps around, so it has distances and no order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Psn(pub U32);

impl Psn {
    /// How far this is after `other`; negative if it is before.
    #[inline]
    pub fn after(self, other: Psn) -> i32 {
        self.0.get().wrapping_sub(other.0.get()) as i32
    }

    /// The number `count` places on.
    #[inline]
    #[must_use]
    pub fn plus(self, count: u32) -> Psn {
        Psn(self.0.get().wrapping_add(count).into())
    }
}

/// What a datagram is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Kind {
    /// Asks for a connection. Any datagram that names the asker's incarnation is a reply.
    Request = 1,
    /// Acknowledges, with a bitmap of what came out of order.
    Ack = 2,
    /// An `Ack` that wants one back.
    Ping = 3,
    /// The next bytes of the stream.
    Data = 4,
    /// The connection that a datagram named does not exist.
    Reset = 5,
}

/// A datagram's header. On the wire it follows the checksum and the version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Datagram {
    /// What it is.
    pub kind: Kind,
    /// How many datagrams from `ack` on the sender has room for.
    pub window: U16,
    /// The number of the [`Peer`] that sent it.
    pub from: U32,
    /// The sender's incarnation, which is never 0.
    pub source: U64,
    /// The receiver's incarnation as the sender knows it; 0 in a `Request`.
    pub target: U64,
    /// Of `Data`, its number.
    pub sequence: Psn,
    /// The first number that the sender lacks.
    pub ack: Psn,
    /// The sender's clock, in microseconds.
    pub stamp: U32,
    /// The latest stamp that the sender has seen. Its lowest bit is set if that was a while ago.
    pub echo: U32,
}

static_assertions::const_assert_eq!(Datagram::HEADER, 48);

/// The offset of the version, which is that of the first byte that the checksum covers.
const VERSION_AT: usize = size_of::<U64>();
const FIELDS_AT: usize = VERSION_AT + 1;

/// Why bytes are not a datagram for us.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejection {
    /// It is too short, or has a field that makes no sense.
    Malformed,
    /// It is of another wire version.
    Version,
    /// It is damaged, of another job, or for another peer.
    Checksum,
}

/// Seeding the checksum with the key keeps the key itself off the wire.
fn checksum(datagram: &[u8], key: u64, to: Peer) -> [u8; VERSION_AT] {
    xxh3_64_with_seed(&datagram[VERSION_AT..], key.wrapping_add(to.0.into())).to_le_bytes()
}

impl Datagram {
    /// The bytes before the payload.
    pub const HEADER: usize = FIELDS_AT + size_of::<Datagram>();

    /// Whom a datagram claims to be from, before it has been checked.
    pub fn sender(bytes: &[u8]) -> Option<Peer> {
        let from = bytes.get(FIELDS_AT + memoffset::offset_of!(Datagram, from)..)?;
        Some(Peer(u32::from_le_bytes(*from.first_chunk()?)))
    }

    /// Checks a datagram that has come to `me`, and splits off its payload.
    pub fn parse(bytes: &[u8], key: u64, me: Peer) -> Result<(Datagram, &[u8]), Rejection> {
        let (head, payload) = bytes.split_at_checked(Self::HEADER).ok_or(Rejection::Malformed)?;
        if head[VERSION_AT] != VERSION {
            return Err(Rejection::Version);
        }
        if head[..VERSION_AT] != checksum(bytes, key, me) {
            return Err(Rejection::Checksum);
        }
        // No incarnation is 0, and only a request may lack its receiver's.
        let is_named = |it: &Self| it.source != 0 && (it.target != 0 || it.kind == Kind::Request);
        let datagram = Datagram::try_read_from_bytes(&head[FIELDS_AT..]).ok().filter(is_named);
        Ok((datagram.ok_or(Rejection::Malformed)?, payload))
    }

    /// Writes this header at the start of `bytes`, in front of the payload that is already there.
    /// It does nothing if there is no room.
    pub fn seal(&self, bytes: &mut [u8], key: u64, to: Peer) {
        let Some(fields) = bytes.get_mut(FIELDS_AT..Self::HEADER) else { return };
        fields.copy_from_slice(self.as_bytes());
        bytes[VERSION_AT] = VERSION;
        let checksum = checksum(bytes, key, to);
        bytes[..VERSION_AT].copy_from_slice(&checksum);
    }
}

/// The payload of an `Ack`: bit `n` says that the datagram `n` places after `ack` has come.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Selective([u8; 32]);

impl Selective {
    pub const SPAN: u16 = 256;

    /// Missing bytes are zeros.
    pub fn parse(payload: &[u8]) -> Selective {
        Selective(core::array::from_fn(|at| payload.get(at).copied().unwrap_or(0)))
    }

    pub fn set(&mut self, place: i32) {
        if let Some(byte) = self.0.get_mut(place as u32 as usize / 8) {
            *byte |= 1 << (place & 7);
        }
    }

    pub fn has(&self, place: i32) -> bool {
        self.0.get(place as u32 as usize / 8).is_some_and(|byte| byte >> (place & 7) & 1 == 1)
    }

    /// How many bits are set.
    pub fn count(&self) -> u32 {
        self.0.iter().map(|byte| byte.count_ones()).sum()
    }

    /// Without the zeros at its end.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0[..self.0.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
    }
}
