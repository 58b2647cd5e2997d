//! What a worker tells the others so that they can reach it.

use super::{CardAddress, CardPort, Malformed, RAILS, VERSION};
use crate::lane::Lane;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The fixed part of an address. The interfaces, the cards' ports and the host's name follow it.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct AddressHeader {
    version: u8,
    host_length: u8,
    /// The lowest-numbered processor that the worker may run on.
    pub first_cpu: U16,
    /// How many it may run on.
    pub cpus: U16,
    interfaces: u8,
    /// The lanes that it may use, but for those of cards: the low byte of [`Lanes`](crate::config::Lanes).
    pub lanes: u8,
    /// For the lanes of bits 3 to 7.
    ports: [U16; 5],
    /// The user that it runs as.
    pub user: U32,
    /// Equal for workers that share processors.
    pub machine: U64,
    /// Equal for workers that share a loopback interface.
    pub network: U64,
    /// Equal for workers that may share memory.
    pub node: U64,
    /// Names the worker. It is not secret.
    pub id: U64,
    /// A random number that a peer must show to connect.
    pub key: U64,
    /// A digest of its values of the [settings that all must share](crate::config::shared).
    pub tuning: U64,
    /// A digest of what its profile says about collectives.
    pub profile: U64,
    /// Not zero if it listens only where peers in its own network namespace call, for now.
    pub is_local: u8,
    /// How many ranks its job has, or 0 in an address for a peer outside the job.
    pub ranks: U32,
    /// Its rank in the job, if that is an MPI's or Sinew's; or else all ones.
    pub rank: U32,
    /// What its RDMA cards offer, or zeros.
    pub card: CardAddress,
    rails: u8,
    /// Where in its machine it runs.
    pub locality: Locality,
}

/// The parts of a machine that hold all of a worker's processors. Each is numbered from 1 within the machine, and is 0
/// if the worker may run in several.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Locality {
    /// Its socket.
    pub socket: u8,
    /// Its NUMA domain.
    pub domain: u8,
    /// Its last-level cache.
    pub cache: u8,
}

impl Locality {
    /// Its socket, NUMA domain and cache, counted from 0 as they are shown to people.
    pub fn numbers(self) -> [Option<u8>; 3] {
        [self.socket, self.domain, self.cache].map(|number| number.checked_sub(1))
    }
}

impl core::fmt::Display for Locality {
    /// Such as `socket 1, numa 4, cache -`.
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        let mut parts = ["socket", ", numa", ", cache"].into_iter().zip(self.numbers());
        parts.try_for_each(|(name, number)| match number {
            Some(number) => write!(f, "{name} {number}"),
            None => write!(f, "{name} -"),
        })
    }
}

static_assertions::const_assert_eq!(size_of::<AddressHeader>(), 95);
static_assertions::const_assert_eq!(size_of::<Interface>(), 20);

/// One network address of a worker's host.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Interface {
    /// IPv6, or IPv4 mapped into it.
    pub ip: [u8; 16],
    /// How many of those 128 bits name its subnet.
    pub prefix: u8,
    /// Not zero for a bridge or a tunnel, which is tried only when the others do not answer.
    pub last_resort: u8,
    /// The longest packet that it takes.
    pub mtu: U16,
}

impl Interface {
    /// Its address, with IPv4 as such.
    pub fn address(&self) -> core::net::IpAddr {
        core::net::Ipv6Addr::from(self.ip).to_canonical()
    }

    /// Whether `other` is in its subnet.
    pub fn has_in_subnet(&self, other: &Interface) -> bool {
        (u128::from_be_bytes(self.ip) ^ u128::from_be_bytes(other.ip)).leading_zeros()
            >= self.prefix.into()
    }
}

impl AddressHeader {
    /// The port at which it listens on a lane other than `shm` or a card's, or 0 if it does not listen.
    pub fn port(&self, lane: Lane) -> u16 {
        self.ports[lane.flags().bits().ilog2() as usize - 3].get()
    }

    /// Sets that. A lane that has no ports gives any number but 0.
    pub fn set_port(&mut self, lane: Lane, port: u16) {
        self.ports[lane.flags().bits().ilog2() as usize - 3] = port.into();
    }

    /// The bytes of the whole address.
    pub fn length(&self) -> usize {
        size_of::<Self>()
            + usize::from(self.interfaces) * size_of::<Interface>()
            + usize::from(self.rails) * size_of::<CardPort>()
            + usize::from(self.host_length)
    }
}

/// A worker's address.
#[derive(Clone, Copy, Debug)]
pub struct Address<'a> {
    /// Its fixed part.
    pub header: AddressHeader,
    /// Where it listens.
    pub interfaces: &'a [Interface],
    /// Its RDMA ports. The first carries its packets.
    pub rails: &'a [CardPort],
    /// The name of its host, for messages to people.
    pub host: &'a str,
}

impl<'a> Address<'a> {
    /// The most bytes that an address takes.
    pub const MAX: usize = 1024;
    /// The most interfaces that an address lists.
    pub const MAX_INTERFACES: usize = 28;

    /// Reads an address, which must be all of `bytes`.
    pub fn parse(bytes: &'a [u8]) -> Result<Address<'a>, Malformed> {
        let (header, rest) = AddressHeader::read_from_prefix(bytes).map_err(|_| Malformed)?;
        let split = <[Interface]>::ref_from_prefix_with_elems(rest, header.interfaces.into());
        let (interfaces, rest) = split.map_err(|_| Malformed)?;
        let split = <[CardPort]>::ref_from_prefix_with_elems(rest, header.rails.into());
        let (rails, host) = split.map_err(|_| Malformed)?;
        if header.version != VERSION
            || bytes.len() > Self::MAX
            || interfaces.len() > Self::MAX_INTERFACES
            || rails.len() > RAILS
            || host.len() != header.host_length.into()
        {
            return Err(Malformed);
        }
        let host = core::str::from_utf8(host).map_err(|_| Malformed)?;
        Ok(Address { header, interfaces, rails, host })
    }

    /// Splits an address table, in which one address follows another. Each part has yet to be parsed.
    pub fn split(mut table: &[u8]) -> impl Iterator<Item = &[u8]> {
        core::iter::from_fn(move || {
            let length =
                AddressHeader::read_from_prefix(table).map_or(usize::MAX, |it| it.0.length());
            table.split_off(..length.min(table.len())).filter(|part| !part.is_empty())
        })
    }

    /// Appends the address to `out`. A host's name is cut to 255 bytes.
    pub fn write(&self, out: &mut impl Extend<u8>) {
        let length = (0..=255).rev().find(|&at| self.host.is_char_boundary(at)).unwrap_or(0);
        let interfaces = &self.interfaces[..self.interfaces.len().min(Self::MAX_INTERFACES)];
        let rails = &self.rails[..self.rails.len().min(RAILS)];
        let mut header =
            AddressHeader { version: VERSION, rails: rails.len() as u8, ..self.header };
        (header.interfaces, header.host_length) = (interfaces.len() as u8, length as u8);
        let host = &self.host.as_bytes()[..length];
        let parts = [header.as_bytes(), interfaces.as_bytes(), rails.as_bytes(), host];
        out.extend(parts.into_iter().flatten().copied());
    }
}
