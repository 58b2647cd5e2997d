//! What ranks say to join a job, at rank 0's socket or in a store that anyone can read.
//!
//! An address holds its worker's key, so these messages are encrypted as well as authenticated. Each
//! is its sender's nonce, a code, and the masked bytes.

use super::{Address, Malformed, SEALED};
use crate::Peer;

/// A rank's request to join.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Join<'a> {
    /// The rank that it claims.
    pub rank: Peer,
    /// How many ranks it expects.
    pub size: u32,
    /// The bytes of its [`Address`].
    pub address: &'a [u8],
}

impl<'a> Join<'a> {
    /// The most bytes that one takes when it is sealed.
    pub const MAX: usize = SEALED + 8 + Address::MAX;

    /// Reads a request, which must be all of `bytes`.
    pub fn parse(bytes: &'a [u8]) -> Result<Join<'a>, Malformed> {
        let (rank, rest) = bytes.split_first_chunk().ok_or(Malformed)?;
        let (size, address) = rest.split_first_chunk().ok_or(Malformed)?;
        Address::parse(address)?;
        Ok(Join { rank: Peer(u32::from_le_bytes(*rank)), size: u32::from_le_bytes(*size), address })
    }

    /// Appends it to `out`.
    pub fn write(&self, out: &mut impl Extend<u8>) {
        out.extend([self.rank.0, self.size].into_iter().flat_map(u32::to_le_bytes));
        out.extend(self.address.iter().copied());
    }
}
