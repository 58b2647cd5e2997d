//! The datagrams of [`ud`](crate::ud).

use super::VERSION;
use crate::Peer;
use xxhash_rust::xxh3::xxh3_64_with_seed;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// A packet sequence number. It wraps around, so it has distances and no order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Psn(pub u32);

impl Psn {
    /// How far this is after `other`; negative if it is before.
    #[inline]
    pub fn after(self, other: Psn) -> i32 {
        self.0.wrapping_sub(other.0) as i32
    }

    /// The number `count` places on.
    #[inline]
    #[must_use]
    pub fn plus(self, count: u32) -> Psn {
        Psn(self.0.wrapping_add(count))
    }
}

/// What a datagram is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

impl Kind {
    /// Every kind.
    pub const ALL: [Kind; 5] = [Kind::Request, Kind::Ack, Kind::Ping, Kind::Data, Kind::Reset];
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Layout {
    checksum: U64,
    version: u8,
    kind: u8,
    window: U16,
    from: U32,
    source: U64,
    target: U64,
    sequence: U32,
    ack: U32,
    stamp: U32,
    echo: U32,
}

static_assertions::const_assert_eq!(size_of::<Layout>(), 48);
static_assertions::const_assert_eq!(memoffset::offset_of!(Layout, version), 8);

/// A datagram's header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Datagram {
    /// What it is.
    pub kind: Kind,
    /// Who sent it.
    pub from: Peer,
    /// The sender's incarnation, which is never 0.
    pub source: u64,
    /// The receiver's incarnation as the sender knows it; 0 in a `Request`.
    pub target: u64,
    /// Of `Data`, its number.
    pub sequence: Psn,
    /// The first number that the sender lacks.
    pub ack: Psn,
    /// How many datagrams from `ack` on the sender has room for.
    pub window: u16,
    /// The sender's clock, in microseconds.
    pub stamp: u32,
    /// The latest stamp that the sender has seen. Its lowest bit is set if that was a while ago.
    pub echo: u32,
}

/// Why bytes are not a datagram for us.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alien {
    /// It is too short, or has a field that makes no sense.
    Malformed,
    /// It is of another wire version.
    Version,
    /// It is damaged, of another job, or for another peer.
    Checksum,
}

/// Seeding the checksum with the key keeps the key itself off the wire.
fn checksum(datagram: &[u8], key: u64, to: Peer) -> u64 {
    xxh3_64_with_seed(&datagram[size_of::<U64>()..], key.wrapping_add(to.0.into()))
}

impl Datagram {
    /// The bytes before the payload.
    pub const HEADER: usize = size_of::<Layout>();

    /// Whom a datagram claims to be from, before it has been checked.
    pub fn sender(bytes: &[u8]) -> Option<Peer> {
        Layout::ref_from_prefix(bytes).ok().map(|(layout, _)| Peer(layout.from.get()))
    }

    /// Checks a datagram that has come to `me`, and splits off its payload.
    pub fn parse(bytes: &[u8], key: u64, me: Peer) -> Result<(Datagram, &[u8]), Alien> {
        let (layout, payload) = Layout::ref_from_prefix(bytes).map_err(|_| Alien::Malformed)?;
        if layout.version != VERSION {
            return Err(Alien::Version);
        }
        if layout.checksum.get() != checksum(bytes, key, me) {
            return Err(Alien::Checksum);
        }
        // No incarnation is 0, and only a request may lack its receiver's.
        let named = |kind| layout.source != 0 && (layout.target != 0 || kind == Kind::Request);
        let kind = Kind::ALL.into_iter().find(|&kind| kind as u8 == layout.kind && named(kind));
        let datagram = Datagram {
            kind: kind.ok_or(Alien::Malformed)?,
            from: Peer(layout.from.get()),
            source: layout.source.get(),
            target: layout.target.get(),
            sequence: Psn(layout.sequence.get()),
            ack: Psn(layout.ack.get()),
            window: layout.window.get(),
            stamp: layout.stamp.get(),
            echo: layout.echo.get(),
        };
        Ok((datagram, payload))
    }

    /// Writes this header at the start of `bytes`, in front of the payload that is already there.
    /// It does nothing if there is no room.
    pub fn seal(&self, bytes: &mut [u8], key: u64, to: Peer) {
        let layout = Layout {
            checksum: U64::ZERO,
            version: VERSION,
            kind: self.kind as u8,
            window: self.window.into(),
            from: self.from.0.into(),
            source: self.source.into(),
            target: self.target.into(),
            sequence: self.sequence.0.into(),
            ack: self.ack.0.into(),
            stamp: self.stamp.into(),
            echo: self.echo.into(),
        };
        if layout.write_to_prefix(bytes).is_ok() {
            let _ = U64::new(checksum(bytes, key, to)).write_to_prefix(bytes);
        }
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
