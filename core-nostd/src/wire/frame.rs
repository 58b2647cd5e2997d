//! How packets are delimited on a stream of bytes.

use super::{ClosePacket, First, Header, MAX_HEADER, Malformed, Next, Packet};
use crate::memory::Foreign;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// What goes before each packet. With no header it is the stream's last word, a close packet.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Frame {
    header: U32,
    payload: U32,
}

static_assertions::const_assert_eq!(size_of::<Frame>(), 8);

pub(crate) enum Framed {
    Packet { header: usize, payload: usize },
    End(ClosePacket),
    Broken,
}

/// A copy of a packet's header.
pub(crate) type Held = heapless::Vec<u8, MAX_HEADER>;

impl Frame {
    /// For a packet with a header of type `H`, and `payload` bytes: under 4 GiB.
    #[inline]
    pub fn new<H: Header>(payload: usize) -> Frame {
        Frame { header: (size_of::<H>() as u32).into(), payload: (payload as u32).into() }
    }

    /// Ends the stream.
    pub fn end(close_packet: ClosePacket) -> Frame {
        Frame { header: U32::ZERO, payload: close_packet.to_word().into() }
    }

    /// `None` if there are too few bytes to tell.
    #[inline]
    pub(crate) fn parse(bytes: &[u8]) -> Option<Framed> {
        let (frame, _) = Frame::read_from_prefix(bytes).ok()?;
        let word = frame.payload.get();
        Some(match frame.header.get() as usize {
            0 => ClosePacket::from_word(word).map_or(Framed::Broken, Framed::End),
            header @ 1..=MAX_HEADER => Framed::Packet { header, payload: word as usize },
            _ => Framed::Broken,
        })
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
        Packet::First(_) | Packet::Put(_) => held(header)?,
        Packet::Next(_) | Packet::Data(_) => return Ok((None, held(header)?)),
        _ => return Err(Malformed),
    };
    Ok((Some(first), held(Next::new(0).as_bytes())?))
}
