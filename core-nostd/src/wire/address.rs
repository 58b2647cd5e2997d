//! What a worker tells the others so that they can reach it.

use super::{Malformed, VERSION};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The fixed part of an address. The host's name follows it.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct AddressHeader {
    version: u8,
    host_length: u8,
    /// The lowest-numbered processor that the worker may run on.
    pub first_cpu: U16,
    /// How many it may run on.
    pub cpus: U16,
    reserved: U16,
    /// The user that it runs as.
    pub user: U32,
    /// Equal for workers that share processors.
    pub machine: U64,
    /// Equal for workers that can share memory.
    pub node: U64,
    /// Names the worker. It is not secret.
    pub id: U64,
    /// A random number that a peer must show to connect.
    pub key: U64,
}

static_assertions::const_assert_eq!(size_of::<AddressHeader>(), 44);

/// A worker's address.
#[derive(Clone, Copy, Debug)]
pub struct Address<'a> {
    /// Its fixed part.
    pub header: AddressHeader,
    /// The name of its host, for messages to people.
    pub host: &'a str,
}

impl<'a> Address<'a> {
    /// The most bytes that an address takes.
    pub const MAX: usize = 1024;

    /// Reads an address, which must be all of `bytes`.
    pub fn parse(bytes: &'a [u8]) -> Result<Address<'a>, Malformed> {
        let (header, host) = AddressHeader::read_from_prefix(bytes).map_err(|_| Malformed)?;
        if header.version != VERSION || host.len() != header.host_length.into() {
            return Err(Malformed);
        }
        Ok(Address { header, host: core::str::from_utf8(host).map_err(|_| Malformed)? })
    }

    /// Appends the address to `out`. A host's name is cut to 255 bytes.
    pub fn write(&self, out: &mut impl Extend<u8>) {
        let length = (0..=255).rev().find(|&at| self.host.is_char_boundary(at)).unwrap_or(0);
        let header = AddressHeader { version: VERSION, host_length: length as u8, ..self.header };
        out.extend(header.as_bytes().iter().chain(&self.host.as_bytes()[..length]).copied());
    }
}
