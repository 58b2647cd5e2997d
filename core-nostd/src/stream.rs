//! Finds packets in a stream of bytes that arrives in arbitrary pieces.
//!
//! No payload is ever buffered here. One that is cut short is handed on in pieces, and a lane that
//! can may read the rest straight into the user's buffer.

use crate::Peer;
use crate::engine::{Inbox, Intake};
use crate::memory::{Foreign, ReceiveBuffer};
use crate::wire::{ClosePacket, Frame, MAX_HEADER, piecewise};
use zerocopy::FromBytes;

const FRAME: usize = size_of::<Frame>();

/// Why [`Deframer::feed`] stopped before the end of its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The inbox has no room. Feed the bytes from this position on, even if there are none, later.
    Later(usize),
    /// The peer has ended the stream.
    End(ClosePacket),
    /// The stream makes no sense.
    Broken,
}

/// The position in one peer's stream.
#[derive(Clone, Debug, Hash, smart_default::SmartDefault)]
pub struct Deframer {
    /// The frame and header so far; or, while `owed` is not zero, the header for the next piece.
    #[default([0; FRAME + MAX_HEADER])]
    held: [u8; FRAME + MAX_HEADER],
    filled: u8,
    /// Payload bytes still to come.
    owed: u32,
}

impl Deframer {
    /// Delivers the packets in the next `bytes` of the stream.
    pub fn feed(&mut self, from: Peer, bytes: &[u8], inbox: &mut impl Inbox) -> Result<(), Stop> {
        let mut deliver = |header: &[u8], payload: &[u8], left: usize| match inbox.packet(
            from,
            header,
            Foreign::from(payload),
        ) {
            Intake::Taken | Intake::Enough => Ok(()),
            Intake::Later => Err(Stop::Later(bytes.len() - left)),
            Intake::Broken => Err(Stop::Broken),
        };
        let mut rest = bytes;
        loop {
            if self.owed > 0 {
                if rest.is_empty() {
                    return Ok(());
                }
                let (piece, after) = rest.split_at(rest.len().min(self.owed as usize));
                deliver(self.header(), piece, rest.len())?;
                self.paid(piece.len());
                rest = after;
                continue;
            }
            self.gather(&mut rest, FRAME);
            let Ok((frame, _)) = Frame::read_from_prefix(self.header()) else { return Ok(()) };
            let (header, payload) =
                frame.lengths().map_err(|end| end.map_or(Stop::Broken, Stop::End))?;
            self.gather(&mut rest, FRAME + header);
            let Some(header) = self.header().get(FRAME..FRAME + header) else { return Ok(()) };
            if let Some((payload, after)) = rest.split_at_checked(payload) {
                deliver(header, payload, rest.len())?;
                (self.filled, rest) = (0, after);
                continue;
            }
            let (first, each) = piecewise(header, payload).or(Err(Stop::Broken))?;
            if let Some(first) = first {
                deliver(&first, &[], rest.len())?;
            }
            self.held[..each.len()].copy_from_slice(&each);
            (self.filled, self.owed) = (each.len() as u8, payload as u32);
        }
    }

    /// Where the stream's next bytes belong, if that is a user's buffer. Fill its start, and call
    /// [`Deframer::landed`].
    pub fn landing(&self, from: Peer, inbox: &mut impl Inbox) -> Option<ReceiveBuffer> {
        let room = (self.owed > 0).then(|| inbox.landing(from, self.header()))??;
        Some(room.first(self.owed as usize)).filter(|room| !room.is_empty())
    }

    /// `length` bytes of the stream have been put at the [`Deframer::landing`].
    pub fn landed(&mut self, from: Peer, length: usize, inbox: &mut impl Inbox) {
        let length = length.min(self.owed as usize);
        if length > 0 {
            inbox.landed(from, self.header(), length);
            self.paid(length);
        }
    }

    fn header(&self) -> &[u8] {
        &self.held[..self.filled.into()]
    }

    fn paid(&mut self, length: usize) {
        self.owed -= length as u32;
        if self.owed == 0 {
            self.filled = 0;
        }
    }

    /// Moves bytes from `rest` until `wanted` are held, or there are no more.
    fn gather(&mut self, rest: &mut &[u8], wanted: usize) {
        let filled = usize::from(self.filled);
        let (taken, after) = rest.split_at(wanted.saturating_sub(filled).min(rest.len()));
        self.held[filled..filled + taken.len()].copy_from_slice(taken);
        (self.filled, *rest) = ((filled + taken.len()) as u8, after);
    }
}
