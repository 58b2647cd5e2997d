//! What the lanes of RDMA cards add: a port's address, the prefix of each packet on RC and DC, and the
//! wire-up messages that set those up and pass credits over UD.

use super::{Header, Malformed};
use crate::Peer;
use static_assertions::const_assert_eq;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The most ports that one message is striped over.
pub const RAILS: usize = 4;
/// The most paths for reads and writes to one peer. Path `p` leaves from rail `p % RAILS`.
pub const PATHS: usize = 4 * RAILS;

/// One port of a card.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, Unaligned,
)]
#[repr(C)]
pub struct PortAddress {
    /// Its GID.
    pub gid: [u8; 16],
    /// Its LID, on InfiniBand.
    pub lid: U16,
    /// Its partition key.
    pub pkey: U16,
    /// The most payload in one of its packets.
    pub mtu: U16,
    /// 0 on InfiniBand, or the version of RoCE.
    pub roce: u8,
    /// Not zero if every packet needs a global header.
    pub needs_gid: u8,
    /// The most reads that it has in flight on one queue pair.
    pub reads: u8,
}

/// Why two ports cannot talk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Mismatch {
    #[error("the two ports are not both InfiniBand, or both the same version of RoCE")]
    Link,
    #[error("the two ports are in different InfiniBand subnets")]
    Subnet,
    #[error("one port's GID is IPv4 and the other's IPv6; choose with SINEW_IB_GID_INDEX")]
    Family,
    #[error(
        "the two ports share no partition that one is a full member of; choose with SINEW_IB_PKEY"
    )]
    Partition,
    #[error("the two ports have different MTUs")]
    Mtu,
}

impl PortAddress {
    /// Whether packets can pass between the two, as far as their addresses tell.
    pub fn reaches(&self, other: &PortAddress) -> Result<(), Mismatch> {
        let is_ipv4 =
            |port: &PortAddress| core::net::Ipv6Addr::from(port.gid).to_ipv4_mapped().is_some();
        let pkeys = (self.pkey.get(), other.pkey.get());
        match () {
            () if self.roce != other.roce => Err(Mismatch::Link),
            () if self.roce == 0 && self.gid[..8] != other.gid[..8] => Err(Mismatch::Subnet),
            () if is_ipv4(self) != is_ipv4(other) => Err(Mismatch::Family),
            () if (pkeys.0 ^ pkeys.1) & 0x7fff != 0 || (pkeys.0 | pkeys.1) & 0x8000 == 0 => {
                Err(Mismatch::Partition)
            }
            () => Ok(()),
        }
    }
}

/// One of the ports that a worker uses.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct CardPort {
    /// The port.
    pub address: PortAddress,
    /// The worker's UD queue pair there.
    pub qp: U32,
}

/// What a worker offers on its ports.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CardAddress {
    /// The lanes that it has opened, as [`Lanes`](crate::config::Lanes).
    pub lanes: U16,
    /// The UDP port that takes its datagrams if none of its ports can, or 0.
    pub udp: U16,
}

/// What goes before each packet on RC and DC.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Prefix {
    ticket: U32,
    /// The sender in the upper 24 bits, and the credits below.
    word: U32,
}

impl Prefix {
    /// `ticket` is from the receiver's [`WireUp::Hello`], and `from` is the receiver's number for us.
    #[inline]
    pub fn new(ticket: u32, from: Peer, credits: u8) -> Prefix {
        Prefix { ticket: ticket.into(), word: (from.0 << 8 | u32::from(credits)).into() }
    }

    /// The three values of [`Prefix::new`], and the packet behind them.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Result<(u32, Peer, u8, &[u8]), Malformed> {
        let (Prefix { ticket, word }, packet) =
            Prefix::read_from_prefix(bytes).map_err(|_| Malformed)?;
        Ok((ticket.get(), Peer(word.get() >> 8), word.get() as u8, packet))
    }
}

/// The immediate of a write on DC, from the values of [`Prefix::new`]. The ticket's lowest byte tells it from a write of
/// an earlier peer that had the same number.
pub fn put_mark(ticket: u32, from: Peer) -> u32 {
    from.0 << 8 | ticket & 0xff
}

/// The peer that such a mark claims to be from.
pub fn sender_of_put(mark: u32) -> Peer {
    Peer(mark >> 8)
}

/// An RC queue pair, or a DC target and its key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Gate {
    /// On DC its key, and on RC the sequence number that it expects first.
    pub key: U64,
    /// Its number.
    pub qp: U32,
    /// Its port.
    pub port: PortAddress,
}

/// A wire-up message about credits. One credit is the promise of one posted receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CreditUpdate {
    /// Gives this many.
    Grant(u32),
    /// Asks for some.
    Want,
    /// Asks for the unused ones back.
    Reclaim,
    /// Answers that with this many.
    Release(u32),
}

/// The next part of a message that its sender registers part by part.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PartKeys {
    /// How far into the message it ends, or 0 if no more of it can be registered.
    pub end: U64,
    /// Its key on each of the sender's rails, or 0.
    pub keys: [U32; RAILS],
}

/// What two peers on RC or DC say to each other over their `ud` connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WireUp {
    /// Where to send packets, and the ticket that they must show. Each side says it once.
    Hello(Gate, u32),
    /// Asks for a way to read and write, in place of any earlier one on that path.
    Open {
        /// The sender's number for it.
        path: u8,
        /// The receiver's rail that it is to end at.
        rail: u8,
        /// The sender's end.
        gate: Gate,
    },
    /// Answers that for a path. Without a gate, the path is of no use.
    Opened(u8, Option<Gate>),
    /// Credits.
    CreditUpdate(CreditUpdate),
    /// A bit for each of the sender's rails that is down.
    PortsDown(u8),
    /// The sender posts no more packets and no more accesses. The receiver stops too.
    Stopped,
    /// Answers that. The rest goes over `ud`.
    Resume {
        /// How many packets have come, modulo 2^32.
        packets: u32,
        /// On RC, the sequence number that the queue pair for accesses would have carried out next. On DC, how many
        /// writes have landed.
        psn: Option<u32>,
    },
    /// Asks for the further parts of the exposed message that has this number.
    WantParts(u32),
    /// Answers that, once for each part.
    Part(u32, PartKeys),
}

/// A [`WireUp`] as it travels.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct WireUpHeader {
    kind: U32,
    argument: U32,
    body: [u8; 40],
}

impl Header for WireUpHeader {}

const_assert_eq!(size_of::<CardPort>(), 29);
const_assert_eq!(size_of::<Prefix>(), 8);

impl WireUp {
    /// Added to each kind, as the engine's packets may share the connection.
    const MARK: u8 = 0x80;

    /// Whether a header is meant as one, and not as a packet of the engine's.
    #[inline]
    pub fn is_one(header: &[u8]) -> bool {
        header.first().is_some_and(|kind| kind & WireUp::MARK != 0)
    }

    /// To be sent as a header with no payload.
    pub fn seal(self) -> WireUpHeader {
        let (kind, argument, body): (u8, u32, &[u8]) = match &self {
            WireUp::Hello(gate, ticket) => (1, *ticket, gate.as_bytes()),
            WireUp::Open { path, rail, gate } => {
                (2, u32::from_le_bytes([*path, *rail, 0, 0]), gate.as_bytes())
            }
            WireUp::Opened(path, Some(gate)) => (3, (*path).into(), gate.as_bytes()),
            WireUp::Opened(path, None) => (4, (*path).into(), &[]),
            WireUp::CreditUpdate(CreditUpdate::Grant(count)) => (5, *count, &[]),
            WireUp::CreditUpdate(CreditUpdate::Want) => (6, 0, &[]),
            WireUp::CreditUpdate(CreditUpdate::Reclaim) => (7, 0, &[]),
            WireUp::CreditUpdate(CreditUpdate::Release(count)) => (8, *count, &[]),
            WireUp::PortsDown(rails) => (9, (*rails).into(), &[]),
            WireUp::Stopped => (10, 0, &[]),
            WireUp::Resume { packets, psn: Some(psn) } => (11, *packets, &psn.to_le_bytes()),
            WireUp::Resume { packets, psn: None } => (12, *packets, &[]),
            WireUp::WantParts(message) => (13, *message, &[]),
            WireUp::Part(message, part) => (14, *message, part.as_bytes()),
        };
        let mut header = WireUpHeader::new_zeroed();
        (header.kind, header.argument) = (u32::from(kind | WireUp::MARK).into(), argument.into());
        header.body[..body.len()].copy_from_slice(body);
        header
    }

    /// Reads one, which must be all of `bytes`.
    pub fn parse(bytes: &[u8]) -> Result<WireUp, Malformed> {
        fn read<T: FromBytes>(body: &[u8]) -> Result<T, Malformed> {
            T::read_from_prefix(body).map(|read| read.0).map_err(|_| Malformed)
        }
        let WireUpHeader { kind, argument, body } =
            WireUpHeader::read_from_bytes(bytes).map_err(|_| Malformed)?;
        let ([first, second, ..], argument) = (argument.to_bytes(), argument.get());
        let path = if usize::from(first) < PATHS { Ok(first) } else { Err(Malformed) };
        let rail = if usize::from(second) < RAILS { Ok(second) } else { Err(Malformed) };
        Ok(match kind.get() ^ u32::from(WireUp::MARK) {
            1 => WireUp::Hello(read(&body)?, argument),
            2 => WireUp::Open { path: path?, rail: rail?, gate: read(&body)? },
            3 => WireUp::Opened(path?, Some(read(&body)?)),
            4 => WireUp::Opened(path?, None),
            5 => WireUp::CreditUpdate(CreditUpdate::Grant(argument)),
            6 => WireUp::CreditUpdate(CreditUpdate::Want),
            7 => WireUp::CreditUpdate(CreditUpdate::Reclaim),
            8 => WireUp::CreditUpdate(CreditUpdate::Release(argument)),
            9 => WireUp::PortsDown(first),
            10 => WireUp::Stopped,
            11 => WireUp::Resume { packets: argument, psn: Some(read::<U32>(&body)?.get()) },
            12 => WireUp::Resume { packets: argument, psn: None },
            13 => WireUp::WantParts(argument),
            14 => WireUp::Part(argument, read(&body)?),
            _ => return Err(Malformed),
        })
    }
}
