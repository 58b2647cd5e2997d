//! The parts of an active message.
//!
//! A short payload travels behind its header. A long one is a message of its own that waits at its
//! sender, so that it can go straight to where the handler wants it. It is announced before its header
//! is sent, so the handler can take or refuse it at once.

use crate::tag::Pattern;
use crate::wire::RendezvousDescriptor;
use crate::{Context, Peer};
use zerocopy::FromBytes;

/// A payload travels behind its header if the two together are shorter than this.
pub const INLINE: usize = 8 << 10;
/// No header is so long, so this tag is left for a [`Revocation`](crate::coll::Revocation).
pub const REVOKE: u64 = u64::MAX;
/// And this one for a [`Message`](crate::coll::agreement::Message) of an agreement.
pub const AGREE: u64 = REVOKE - 1;

/// A payload has come with its header, or waits at its sender.
#[derive(Clone, Copy)]
pub enum Payload<'a> {
    Here(&'a [u8]),
    Waiting(RendezvousDescriptor),
}

/// What a handler is given.
#[derive(Clone, Copy)]
pub struct Delivery<'a> {
    pub from: Peer,
    pub id: u16,
    pub header: &'a [u8],
    pub payload: Payload<'a>,
}

impl<'a> Delivery<'a> {
    /// `None` if the bytes are not what the tag says.
    #[inline(always)]
    pub fn parse(from: Peer, tag: u64, bytes: &'a [u8]) -> Option<Self> {
        let (id, is_rendezvous, header) = (tag as u16, tag >> 16 & 1 == 1, tag >> 17);
        let (header, rest) = bytes.split_at_checked(usize::try_from(header).ok()?)?;
        let payload = match is_rendezvous {
            true => Payload::Waiting(RendezvousDescriptor::read_from_bytes(rest).ok()?),
            false => Payload::Here(rest),
        };
        Some(Delivery { from, id, header, payload })
    }
}

/// The tag of an active message: the handler's id in the low 16 bits, then whether a rendezvous descriptor
/// stands in for the payload, then the header's length.
#[inline]
pub fn tag(id: u16, header: &[u8], is_rendezvous: bool) -> u64 {
    u64::from(id) | u64::from(is_rendezvous) << 16 | (header.len() as u64) << 17
}

/// What receives a payload that waits at its sender.
pub fn payload_pattern(from: Peer, descriptor: RendezvousDescriptor) -> Pattern {
    Pattern::new(Context::PAYLOAD, Some(from), descriptor.number.get(), u64::MAX)
}
