//! How packets are delimited on a stream of bytes.

use super::{ClosePacket, First, Header, MAX_HEADER, Malformed, Next, Packet};
use crate::memory::Foreign;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// What goes before each packet. One with no header is a close packet, and ends the stream.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Frame {
    header: U32,
    payload: U32,
}

static_assertions::const_assert_eq!(size_of::<Frame>(), 8);

/// A copy of a packet's header.
pub(crate) type Held = heapless::Vec<u8, MAX_HEADER>;

impl Frame {
    /// For a packet with a header of type `H`, and `payload` bytes: under 4 GiB.
    #[inline]
    pub fn new<H: Header>(payload: usize) -> Frame {
        Frame::sized(size_of::<H>(), payload)
    }

    #[inline]
    pub(crate) fn sized(header: usize, payload: usize) -> Frame {
        Frame { header: (header as u32).into(), payload: (payload as u32).into() }
    }

    /// Ends the stream.
    pub fn end(close_packet: ClosePacket) -> Frame {
        Frame { header: U32::ZERO, payload: close_packet.to_word().into() }
    }

    /// The lengths of the packet's header and payload. With no packet the stream is over: it has ended with a
    /// close packet, or else is broken.
    #[inline]
    pub(crate) fn lengths(self) -> Result<(usize, usize), Option<ClosePacket>> {
        match self.header.get() as usize {
            0 => Err(ClosePacket::from_word(self.payload.get())),
            header @ 1..=MAX_HEADER => Ok((header, self.payload.get() as usize)),
            _ => Err(None),
        }
    }
}

/// Lets a payload be delivered in pieces as it comes: a packet to deliver first, with no payload,
/// if one is needed, and the header that each piece then goes under.
pub(crate) fn piecewise(header: &[u8], payload: usize) -> Result<(Option<Held>, Held), Malformed> {
    let (packet, rest) = Packet::parse(header, Foreign::EMPTY)?;
    let length = payload as u64;
    let held = |bytes: &[u8]| Held::from_slice(bytes).map_err(|_| Malformed);
    let first = match packet {
        _ if !rest.is_empty() => return Err(Malformed),
        Packet::Whole(whole) => {
            held(First::new(whole.lead.argument(), whole.tag, length).as_bytes())?
        }
        Packet::First(_) | Packet::FirstWithCredit(_) | Packet::Put(_) => held(header)?,
        Packet::Next(_) | Packet::Data(_) => return Ok((None, held(header)?)),
        _ => return Err(Malformed),
    };
    Ok((Some(first), held(Next::new(0).as_bytes())?))
}
