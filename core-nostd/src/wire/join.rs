//! What goes up the tree in which a job's ranks meet.

use super::{Address, Malformed, Nonce};
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The start of a [`Join`](super::Purpose::Join). The caller's own [`Claim`] follows.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct JoinHeader {
    /// Where it takes callers itself: a port, or within a node a name. 0 if it takes none.
    pub listener: U64,
    /// Not zero if it could not reach the listener that it was sent to, and so must be kept here.
    pub insists: u8,
}

impl JoinHeader {
    /// Reads a whole Join.
    pub fn parse(body: &[u8]) -> Result<(JoinHeader, Claim<'_>), Malformed> {
        let (header, rest) = JoinHeader::read_from_prefix(body).map_err(|_| Malformed)?;
        match Claim::split(rest)? {
            (claim, []) if !claim.address.is_empty() => Ok((header, claim)),
            _ => Err(Malformed),
        }
    }

    /// Appends a whole Join to `out`.
    pub fn write(&self, claim: Claim<'_>, out: &mut impl Extend<u8>) {
        out.extend(self.as_bytes().iter().copied());
        claim.write(out);
    }
}

/// A process's claim to the rank in its address, or with no address the withdrawal of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim<'a> {
    /// A random number that names the claim.
    pub ticket: u64,
    /// Empty, or else an address that has been checked.
    pub address: &'a [u8],
}

impl<'a> Claim<'a> {
    /// Its bytes, less those of its address.
    pub const HEAD: usize = 10;

    /// Reads the first of several, and gives the rest.
    pub fn split(bytes: &'a [u8]) -> Result<(Claim<'a>, &'a [u8]), Malformed> {
        let (ticket, rest) = U64::read_from_prefix(bytes).map_err(|_| Malformed)?;
        let (length, rest) = U16::read_from_prefix(rest).map_err(|_| Malformed)?;
        let (address, rest) = rest.split_at_checked(length.get().into()).ok_or(Malformed)?;
        if !address.is_empty() {
            Address::parse(address)?;
        }
        Ok((Claim { ticket: ticket.get(), address }, rest))
    }

    /// Appends it to `out`.
    pub fn write(&self, out: &mut impl Extend<u8>) {
        let (ticket, length) =
            (self.ticket.to_le_bytes(), (self.address.len() as u16).to_le_bytes());
        out.extend(ticket.into_iter().chain(length).chain(self.address.iter().copied()));
    }
}

/// The challenge for the message after one that was sealed for this, so that none can be repeated or left out.
pub fn next_challenge(challenge: Nonce) -> Nonce {
    u128::from_le_bytes(challenge).wrapping_add(1).to_le_bytes()
}
