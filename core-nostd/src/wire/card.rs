//! What the lanes of RDMA cards add: a port's address, the prefix of each packet on RC and DC, and the
//! wire-up messages that set those up and pass credits over UD.

use super::{Header, Malformed};
use crate::Peer;
use static_assertions::const_assert_eq;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The most ports that one message is striped over.
pub const RAILS: usize = 4;

/// One port of a card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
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

/// A worker's first port, and what it offers there.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CardAddress {
    /// The port.
    pub port: PortAddress,
    /// How many ports it stripes over.
    pub rails: u8,
    /// The lanes that it has opened, as [`Lanes`](crate::config::Lanes).
    pub lanes: U16,
    /// Its UD queue pair.
    pub qp: U32,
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

/// What two peers on RC or DC say to each other over their `ud` connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WireUp {
    /// Where to send packets, and the ticket that they must show. Each side says it once.
    Hello(Gate, u32),
    /// Asks for a way to read and write over a rail, in place of any earlier one.
    Open(u8, Gate),
    /// Answers that. Without a gate, the rail is of no use.
    Opened(u8, Option<Gate>),
    /// Credits.
    CreditUpdate(CreditUpdate),
}

/// A [`WireUp`] as it travels.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct WireUpHeader {
    kind: U32,
    argument: U32,
    gate: Gate,
    zeros: [u8; 3],
}

impl Header for WireUpHeader {}

const_assert_eq!(size_of::<CardAddress>(), 32);
const_assert_eq!(size_of::<Prefix>(), 8);
const_assert_eq!(size_of::<WireUpHeader>(), 48);

impl WireUp {
    /// To be sent as a header with no payload.
    pub fn seal(self) -> WireUpHeader {
        let (kind, argument, gate) = match self {
            WireUp::Hello(gate, ticket) => (1, ticket, Some(gate)),
            WireUp::Open(rail, gate) => (2, rail.into(), Some(gate)),
            WireUp::Opened(rail, gate) => (3 + u32::from(gate.is_none()), rail.into(), gate),
            WireUp::CreditUpdate(CreditUpdate::Grant(count)) => (5, count, None),
            WireUp::CreditUpdate(CreditUpdate::Want) => (6, 0, None),
            WireUp::CreditUpdate(CreditUpdate::Reclaim) => (7, 0, None),
            WireUp::CreditUpdate(CreditUpdate::Release(count)) => (8, count, None),
        };
        let [kind, argument] = [kind, argument].map(U32::new);
        WireUpHeader { kind, argument, gate: gate.unwrap_or_default(), zeros: [0; 3] }
    }

    /// Reads one, which must be all of `bytes`.
    pub fn parse(bytes: &[u8]) -> Result<WireUp, Malformed> {
        let WireUpHeader { kind, argument, gate, .. } =
            WireUpHeader::read_from_bytes(bytes).map_err(|_| Malformed)?;
        let argument = argument.get();
        let rail = if argument < RAILS as u32 { Ok(argument as u8) } else { Err(Malformed) };
        Ok(match kind.get() {
            1 => WireUp::Hello(gate, argument),
            2 => WireUp::Open(rail?, gate),
            3 => WireUp::Opened(rail?, Some(gate)),
            4 => WireUp::Opened(rail?, None),
            5 => WireUp::CreditUpdate(CreditUpdate::Grant(argument)),
            6 => WireUp::CreditUpdate(CreditUpdate::Want),
            7 => WireUp::CreditUpdate(CreditUpdate::Reclaim),
            8 => WireUp::CreditUpdate(CreditUpdate::Release(argument)),
            _ => return Err(Malformed),
        })
    }
}
