//! What is said on a fresh connection, before any packet.

use super::{Malformed, VERSION};
use crate::Peer;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

const MAGIC: [u8; 4] = *b"SINW";

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Purpose {
    /// To hand over a shared-memory ring.
    Ring = 1,
    /// To tell a peer that we never talked to that we are leaving on purpose.
    ClosePacket = 2,
    /// To join a job: a sealed [`JoinHeader`](super::JoinHeader) and claim follow.
    Join = 3,
    /// The answer to `Join`: every rank's address follows, all sealed as one.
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
    /// The answer to `Join` of a parent that is full: where to call instead follows, as text.
    Redirect = 10,
    /// More of a joined caller's subtree: sealed [`Claim`](super::Claim)s follow.
    Claims = 11,
    /// In place of `AddressTable`, within a node: the file that it lies in comes with this.
    SharedTable = 12,
    /// To say that the speaker writes to the listener's queue in a node segment.
    Queue = 13,
    /// To pass a file to a peer that has no ring from the speaker.
    File = 14,
}

#[derive(TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Layout {
    magic: [u8; 4],
    version: u8,
    purpose: Purpose,
    zeros: U16,
    length: U64,
    words: [U32; 4],
}

/// The first bytes of each handshake message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Greeting {
    /// What it is for.
    pub purpose: Purpose,
    /// How many bytes follow it.
    pub length: u64,
    /// The speaker's number at the listener, or [`Peer::UNKNOWN`].
    pub number: Peer,
    /// Of [`Purpose::Ring`]: the ring's cells.
    pub ring_cells: u32,
    /// Of [`Purpose::Ring`]: the bytes of its data area.
    pub ring_bytes: u32,
    /// Of [`Purpose::ClosePacket`]: what the speaker says.
    pub close_packet: ClosePacket,
}

impl Greeting {
    /// Its size on the wire.
    pub const SIZE: usize = size_of::<Layout>();

    /// One that has nothing but its purpose.
    pub fn new(purpose: Purpose) -> Greeting {
        let (number, close_packet) = (Peer::UNKNOWN, ClosePacket::default());
        Greeting { purpose, length: 0, number, ring_cells: 0, ring_bytes: 0, close_packet }
    }

    /// Reads a greeting from the start of `bytes`.
    pub fn parse(bytes: &[u8]) -> Result<Greeting, Malformed> {
        let Ok((Layout { magic: MAGIC, version: VERSION, purpose, length, words, .. }, _)) =
            Layout::try_read_from_prefix(bytes)
        else {
            return Err(Malformed);
        };
        let [number, ring_cells, ring_bytes, close_packet] = words.map(U32::get);
        let (length, number) = (length.get(), Peer(number));
        let close_packet = ClosePacket::from_word(close_packet).unwrap_or_default();
        Ok(Greeting { purpose, length, number, ring_cells, ring_bytes, close_packet })
    }

    /// Its bytes.
    pub fn to_bytes(self) -> [u8; Self::SIZE] {
        let Greeting { purpose, length, number, ring_cells, ring_bytes, close_packet } = self;
        let words = [number.0, ring_cells, ring_bytes, close_packet.to_word()].map(U32::new);
        let (magic, version, length) = (MAGIC, VERSION, length.into());
        zerocopy::transmute!(Layout { magic, version, purpose, zeros: U16::ZERO, length, words })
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
