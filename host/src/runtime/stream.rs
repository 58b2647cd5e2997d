//! A stream of bytes to and from a peer, as messages that go through buffers of the driver's. So a
//! read or a write that is given up part-way loses nothing.

use super::{Driver, Engine};
use crate::{Error, Result, memory};
use sinew_core::engine::{End, Fault, Mode};
use sinew_core::table::Handle;
use sinew_core::tag::Pattern;
use sinew_core::{Context, Peer};
use std::collections::VecDeque;

/// Short enough to go eagerly on every lane, so that a writer does not wait for its reader.
const PIECE: usize = 16 << 10;
/// How many pieces may have yet to leave.
const BACKLOG: usize = 8;

#[derive(Default)]
pub(crate) struct Flow {
    receive: Option<Handle>,
    /// Its bytes from `read` on have yet to be read. It is the engine's while `receive` is set.
    piece: Vec<u8>,
    read: usize,
    /// Whether their empty piece, which ends a stream, has come; and whether ours has gone.
    ended: bool,
    shut: bool,
    sends: VecDeque<Handle>,
}

impl Flow {
    pub fn forget(&self, engine: &mut Engine) {
        self.receive.inspect(|&receive| engine.detach(receive));
    }
}

pub(crate) fn pattern(peer: Peer) -> Pattern {
    Pattern::new(Context::STREAM, Some(peer), 0, u64::MAX)
}

impl Driver {
    /// `None` if it would have to wait.
    pub fn read_stream(&mut self, peer: Peer, room: &mut [u8]) -> Option<Result<usize>> {
        loop {
            let flow = &mut self.endpoint_states.entry(peer).or_default().flow;
            let unread = &flow.piece[flow.read..];
            if !unread.is_empty() || room.is_empty() || flow.ended {
                let length = unread.len().min(room.len());
                room[..length].copy_from_slice(&unread[..length]);
                flow.read += length;
                return Some(Ok(length));
            }
            let Some(receive) = flow.receive else {
                flow.piece.clear();
                if !memory::make_room(&mut flow.piece, PIECE) {
                    return Some(Err(Error::out_of_memory()));
                }
                // SAFETY: it is left alone until the receive has ended.
                let started =
                    self.engine.receive(pattern(peer), unsafe { memory::spare(&mut flow.piece) });
                (flow.read, flow.receive) = (0, started.ok());
                if started.is_err() {
                    return Some(Err(Error::out_of_memory()));
                }
                self.disarm();
                continue;
            };
            let completion = self.engine.take(receive)?;
            flow.receive = None;
            match completion.end {
                End::Done => {
                    // SAFETY: that many bytes have been written, within its capacity.
                    unsafe { flow.piece.set_len(completion.length as usize) };
                    flow.ended = flow.piece.is_empty();
                }
                End::Lost(Fault::Left) => flow.ended = true,
                End::Lost(fault) => return Some(Err(self.lost(peer, fault))),
                End::Cancelled => return Some(Err(self.lost(peer, Fault::Closed))),
                _ => return Some(Err(self.lost(peer, Fault::Malformed))),
            }
        }
    }

    /// `None` while more than `backlog` pieces have yet to leave.
    pub fn drain_stream(&mut self, peer: Peer, backlog: usize) -> Option<Result<()>> {
        let sends = &mut self.endpoint_states.entry(peer).or_default().flow.sends;
        sends.retain(|&send| self.engine.is_pending(send));
        (sends.len() <= backlog).then(|| self.check_open(peer))
    }

    pub fn write_stream(&mut self, peer: Peer, bytes: &[u8]) -> Option<Result<usize>> {
        let piece = &bytes[..bytes.len().min(PIECE)];
        Some(self.drain_stream(peer, BACKLOG)?.and_then(|()| {
            match self.endpoint_state(peer).flow.shut {
                true => Err(Error::Argument("the stream has been shut down for writing".into())),
                false if piece.is_empty() => Ok(0),
                false => self.send_piece(peer, piece).map(|()| piece.len()),
            }
        }))
    }

    pub fn shut_stream(&mut self, peer: Peer) -> Result<()> {
        self.check_open(peer)?;
        if std::mem::replace(&mut self.endpoint_state(peer).flow.shut, true) {
            Ok(())
        } else {
            self.send_piece(peer, &[])
        }
    }

    fn send_piece(&mut self, peer: Peer, piece: &[u8]) -> Result<()> {
        self.disarm();
        if !self.engine.try_send(peer, Context::STREAM, 0, piece) {
            let send =
                self.send_copy(peer, Context::STREAM, 0, memory::copy_of(piece)?, Mode::Standard)?;
            self.endpoint_state(peer).flow.sends.push_back(send);
        }
        Ok(())
    }
}
