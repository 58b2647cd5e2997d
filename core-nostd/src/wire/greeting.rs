//! What is said on a fresh connection, before any packet.

use super::{Malformed, VERSION};
use crate::Peer;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

const MAGIC: [u8; 4] = *b"SINW";

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purpose {
    /// To hand over a shared-memory ring.
    Ring = 1,
    /// To tell a peer that we never talked to that we are leaving on purpose.
    ClosePacket = 2,
    /// To join a job: a sealed [`Join`](super::Join) follows.
    Join = 3,
    /// The answer to `Join`: every rank's address follows, each after its length, and all sealed.
    AddressTable = 4,
    /// The answer to `Join` or `Request`: the reason follows, as text.
    Refusal = 5,
    /// To have a caller prove the key: a nonce follows.
    Challenge = 6,
    /// To ask for a connection: a sealed [`Offer`](super::Offer) follows.
    Request = 7,
    /// The answer to `Request`: a sealed [`Offer`](super::Offer) follows.
    Accept = 8,
    /// The answer to `Join`, while other ranks have yet to come.
    Welcome = 9,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Layout {
    magic: [u8; 4],
    version: u8,
    purpose: u8,
    reserved: U16,
    from: U32,
    count: U32,
    length: U64,
    key: U64,
}

/// The first bytes on a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Greeting {
    /// What it is for.
    pub purpose: Purpose,
    /// The speaker's number at the listener, if it knows that.
    pub from: Peer,
    /// The ring's cells, or the [`ClosePacket`].
    pub count: u32,
    /// The ring's data bytes, or the bytes that follow.
    pub length: u64,
    /// The listener's key, or a proof of it.
    pub key: u64,
}

impl Greeting {
    /// Its size on the wire.
    pub const SIZE: usize = size_of::<Layout>();

    /// Reads a greeting from the start of `bytes`.
    pub fn parse(bytes: &[u8]) -> Result<Greeting, Malformed> {
        use Purpose::*;
        let (layout, _) = Layout::read_from_prefix(bytes).map_err(|_| Malformed)?;
        let purpose =
            [Ring, ClosePacket, Join, AddressTable, Refusal, Challenge, Request, Accept, Welcome]
                .into_iter()
                .find(|&known| known as u8 == layout.purpose);
        let purpose = purpose
            .filter(|_| layout.magic == MAGIC && layout.version == VERSION)
            .ok_or(Malformed)?;
        let Layout { from, count, length, key, .. } = layout;
        Ok(Greeting {
            purpose,
            from: Peer(from.get()),
            count: count.get(),
            length: length.get(),
            key: key.get(),
        })
    }

    /// Its bytes.
    pub fn to_bytes(self) -> [u8; Self::SIZE] {
        zerocopy::transmute!(Layout {
            magic: MAGIC,
            version: VERSION,
            purpose: self.purpose as u8,
            reserved: U16::ZERO,
            from: self.from.0.into(),
            count: self.count.into(),
            length: self.length.into(),
            key: self.key.into(),
        })
    }
}

static_assertions::const_assert_eq!(Greeting::SIZE, 32);

/// What a worker says when it leaves on purpose.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ClosePacket {
    /// The first peer whose loss failed one of its operations, which may well be why it leaves.
    pub after_losing: Option<Peer>,
}

impl ClosePacket {
    /// The speaker has ended the connection by force, or has given its receiver up for lost.
    pub const ABORT: ClosePacket = ClosePacket { after_losing: Some(Peer(u32::MAX - 2)) };

    /// It is never 0.
    pub fn to_word(self) -> u32 {
        self.after_losing.map_or(1, |peer| peer.0.saturating_add(2))
    }

    /// `None` for 0.
    pub fn from_word(word: u32) -> Option<ClosePacket> {
        (word != 0).then(|| ClosePacket { after_losing: word.checked_sub(2).map(Peer) })
    }
}

/// Appends one address to an address table.
pub fn write_entry(address: &[u8], address_table: &mut impl Extend<u8>) {
    address_table.extend(U16::new(address.len() as u16).as_bytes().iter().chain(address).copied());
}

/// Splits the first address off an address table.
pub fn split_entry(address_table: &[u8]) -> Result<(&[u8], &[u8]), Malformed> {
    let (length, rest) = U16::read_from_prefix(address_table).map_err(|_| Malformed)?;
    rest.split_at_checked(length.get().into()).ok_or(Malformed)
}
