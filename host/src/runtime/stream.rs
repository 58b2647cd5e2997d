//! A stream of bytes to and from a peer, as messages that go through buffers of the driver's. So a
//! read or a write that is given up part-way loses nothing. Each gives `None` if it would have to wait.

use super::Driver;
use crate::{Error, Result, memory};
use sinew_core::engine::{End, Fault, Mode};
use sinew_core::table::Handle;
use sinew_core::tag::Pattern;
use sinew_core::{Context, Peer};
use std::io::{Cursor, Read};

/// Short enough to go eagerly on every lane, so that a writer does not wait for its reader.
const PIECE: usize = 16 << 10;
/// How many pieces may have yet to leave.
const BACKLOG: usize = 8;

#[derive(Default)]
pub(super) struct StreamState {
    pub receive: Option<Handle>,
    /// It is empty, and its room is the engine's, while `receive` is set.
    piece: Cursor<Vec<u8>>,
    /// Whether their empty piece, which ends a stream, has come; and whether ours has gone.
    has_ended: bool,
    is_shut: bool,
    sends: Vec<Handle>,
}

pub(crate) fn pattern(peer: Peer) -> Pattern {
    Pattern::new(Context::STREAM, Some(peer), 0, u64::MAX)
}

impl Driver {
    pub fn read_stream(&mut self, peer: Peer, room: &mut [u8]) -> Option<Result<usize>> {
        loop {
            let stream = &mut self.peers.of(peer).stream;
            let length = stream.piece.read(room).unwrap_or(0);
            if length > 0 || room.is_empty() || stream.has_ended {
                return Some(Ok(length));
            }
            stream.piece.set_position(0);
            let piece = stream.piece.get_mut();
            piece.clear();
            let Some(receive) = stream.receive else {
                if memory::make_room(piece, PIECE) {
                    // SAFETY: it is left alone until the receive has ended.
                    let room = unsafe { memory::spare(piece) };
                    stream.receive = self.engine.receive(pattern(peer), room).ok();
                }
                if stream.receive.is_none() {
                    return Some(Err(Error::out_of_memory()));
                }
                self.disarm();
                continue;
            };
            let ended = self.engine.take(receive)?;
            stream.receive = None;
            match ended.end {
                // SAFETY: that many bytes have been written, within its capacity.
                End::Done if ended.length > 0 => unsafe { piece.set_len(ended.length as usize) },
                End::Done | End::Lost(Fault::Left) => stream.has_ended = true,
                End::Lost(fault) => return Some(Err(self.lost(peer, fault))),
                End::Cancelled => return Some(Err(self.lost(peer, Fault::Closed))),
                _ => return Some(Err(self.lost(peer, Fault::Malformed))),
            }
        }
    }

    /// Waits until at most `backlog` pieces have yet to leave.
    pub fn drain_stream(&mut self, peer: Peer, backlog: usize) -> Option<Result<()>> {
        let sends = &mut self.peers.of(peer).stream.sends;
        sends.retain(|&send| self.engine.is_pending(send));
        (sends.len() <= backlog).then(|| self.check_open(peer))
    }

    pub fn write_stream(&mut self, peer: Peer, bytes: &[u8]) -> Option<Result<usize>> {
        let (piece, open) = (&bytes[..bytes.len().min(PIECE)], self.drain_stream(peer, BACKLOG)?);
        Some(open.and_then(|()| match self.peers.of(peer).stream.is_shut {
            true => Err(Error::Argument("the stream has been shut down for writing".into())),
            false if piece.is_empty() => Ok(0),
            false => self.send_piece(peer, piece).map(|()| piece.len()),
        }))
    }

    pub fn shut_stream(&mut self, peer: Peer) -> Result<()> {
        self.check_open(peer)?;
        let was_shut = std::mem::replace(&mut self.peers.of(peer).stream.is_shut, true);
        if was_shut { Ok(()) } else { self.send_piece(peer, &[]) }
    }

    fn send_piece(&mut self, peer: Peer, piece: &[u8]) -> Result<()> {
        self.disarm();
        if !self.engine.try_send(peer, Context::STREAM, 0, piece) {
            let copy = memory::copy_of(piece)?;
            let send = self.send_copy(peer, Context::STREAM, 0, copy, Mode::Standard)?;
            self.peers.of(peer).stream.sends.push(send);
        }
        Ok(())
    }
}
