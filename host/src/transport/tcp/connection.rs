//! The bytes to and from one peer.

use super::kernel;
use crate::sys;
use crate::sys::poller::{Poller, Source, Token};
use rustix::net::SendFlags;
use sinew_core::connection::Attempts;
use sinew_core::engine::{Carry, Fault, Inbox};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use sinew_core::stream::{Deframer, Stop};
use sinew_core::wire::{ClosePacket, Frame, Header};
use sinew_core::{Nanos, Peer};
use socket2::Socket;
use std::io::{self, ErrorKind, IoSlice};
use zerocopy::IntoBytes;

/// A payload up to this long is copied behind its header, and may wait there for others.
const SMALL: usize = 2048;
/// No more is taken while this much waits to be written.
const BACKLOG: usize = 32 << 10;
/// How many reads one peer gets in one poll.
const READS: usize = 16;
/// How long a close packet that has no data before it waits for its connection.
const LINGER: Nanos = Nanos::millis(2000);

pub(super) enum Stage {
    Dialling(Attempts),
    Open {
        socket: Socket,
        /// Whether it was silent at the last check.
        suspect: bool,
    },
    Over,
}

pub(super) struct Connection {
    pub stage: Stage,
    /// Bytes that the kernel has not taken, from `written` on.
    output: Vec<u8>,
    written: usize,
    /// How much the kernel has taken of a packet that is going from the user's buffer.
    begun: Option<usize>,
    awaits_room: bool,
    /// Whether anything but a close packet has been sent, and when that was.
    used: bool,
    leaving: Option<Nanos>,
    /// Whether a write has failed, and its bytes have been dropped.
    is_broken: bool,
    deframer: Deframer,
    /// Bytes that the engine had no room for.
    refused: Option<Vec<u8>>,
    /// The kernel's count, once the socket is gone.
    retransmitted: u64,
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

impl Connection {
    pub fn new() -> Connection {
        let stage = Stage::Dialling(Attempts::new(sys::now()));
        Connection {
            stage,
            output: Vec::new(),
            written: 0,
            begun: None,
            awaits_room: false,
            used: false,
            leaving: None,
            is_broken: false,
            deframer: Deframer::default(),
            refused: None,
            retransmitted: 0,
        }
    }

    pub fn retransmitted(&self) -> u64 {
        if let Stage::Open { socket, .. } = &self.stage {
            kernel::retransmitted(socket)
        } else {
            self.retransmitted
        }
    }

    pub fn has_output(&self) -> bool {
        self.written < self.output.len()
    }

    /// Whether it has to hear when the kernel has room.
    pub fn is_blocked(&self) -> bool {
        self.has_output() || self.begun.is_some()
    }

    /// A long payload goes to the kernel straight from the user's buffer. What the kernel leaves of
    /// it is copied, unless the engine will offer it again.
    pub fn send<H: Header>(
        &mut self,
        header: &H,
        payload: SendBuffer,
        carry: Carry,
        hold: bool,
    ) -> bool {
        let (frame, small) = (Frame::new::<H>(payload.len()), payload.len() <= SMALL);
        let room = if small { BACKLOG } else { 1 };
        if self.output.len() - self.written >= room {
            self.write();
        }
        let mut sent = 0;
        match (&self.stage, payload.as_slice()) {
            _ if self.leaving.is_some() || self.output.len() - self.written >= room => {
                return false;
            }
            _ if self.begun.is_some() && carry != Carry::InPlace => return false,
            (Stage::Over, _) => return false,
            (Stage::Dialling(_), _) if !small => return false,
            (Stage::Open { socket, .. }, Some(bytes)) if !small => {
                let mut parts = [frame.as_bytes(), header.as_bytes(), bytes].map(IoSlice::new);
                let (mut rest, before) = (&mut parts[..], self.begun.take().unwrap_or(0));
                IoSlice::advance_slices(&mut rest, before);
                // After an error it is for the reading side to say what happened.
                sent =
                    before + socket.send_vectored_with_flags(rest, libc::MSG_NOSIGNAL).unwrap_or(0);
                if carry == Carry::InPlace
                    && sent < size_of::<Frame>() + size_of::<H>() + bytes.len()
                {
                    self.begun = Some(sent);
                    return false;
                }
            }
            _ => {}
        }
        self.used = true;
        for part in [frame.as_bytes(), header.as_bytes()] {
            self.output.extend(&part[sent.min(part.len())..]);
            sent = sent.saturating_sub(part.len());
        }
        let mut rest = payload.after(sent);
        while !rest.is_empty() {
            let piece = rest.piece(usize::MAX);
            // SAFETY: the piece is readable by the cursor's contract.
            self.output.extend(unsafe { std::slice::from_raw_parts(piece.base, piece.length) });
        }
        if !hold || !small {
            self.write();
        }
        true
    }

    fn write(&mut self) {
        let Stage::Open { socket, .. } = &self.stage else { return };
        if self.has_output() {
            self.written +=
                match rustix::net::send(socket, &self.output[self.written..], SendFlags::NOSIGNAL)
                    .map_err(io::Error::from)
                {
                    Ok(length) => length,
                    Err(error) if is_transient(&error) => 0,
                    Err(_) => {
                        self.is_broken = true;
                        self.output.len() - self.written
                    }
                };
        }
        if !self.has_output() {
            self.output.clear();
            self.output.shrink_to(2 * BACKLOG);
            self.written = 0;
        }
    }

    /// Returns whether everything has been written. If not, `chores` will say when there is room.
    pub fn flush(&mut self, chores: &Poller) -> bool {
        self.write();
        let waiting = self.is_blocked();
        if let Stage::Open { socket, .. } = &self.stage
            && std::mem::replace(&mut self.awaits_room, waiting) != waiting
        {
            match waiting {
                true => {
                    self.awaits_room = chores.watch_changes(socket, Token(Source::NUDGE, 0)).is_ok()
                }
                false => chores.forget(socket),
            }
        }
        !waiting
    }

    /// Returns whether it must be called again without an event, or how the connection has ended.
    pub fn read(
        &mut self,
        peer: Peer,
        spill: &mut [u8],
        inbox: &mut impl Inbox,
    ) -> Result<bool, Result<ClosePacket, Fault>> {
        if let Some(bytes) = self.refused.take() {
            self.feed(peer, &bytes, inbox)?;
        }
        for _ in 0..READS {
            let Stage::Open { socket, .. } = &self.stage else { break };
            if self.refused.is_some() {
                return Ok(true);
            }
            let landing = self.deframer.landing(peer, inbox);
            // After a long payload comes a header, and then most likely another long payload.
            let room = if landing.is_some_and(|room| room.contiguous().is_some()) {
                64
            } else {
                spill.len()
            };
            let (landed, spilt) = match kernel::read(
                socket,
                landing.unwrap_or(ReceiveBuffer::EMPTY),
                &mut spill[..room],
            ) {
                Err(error) if is_transient(&error) => break,
                Err(error)
                    if matches!(
                        error.raw_os_error(),
                        Some(libc::ETIMEDOUT | libc::EHOSTUNREACH)
                    ) =>
                {
                    return Err(Err(Fault::Silent));
                }
                Ok((0, 0)) | Err(_) => return Err(Err(Fault::Died)),
                Ok(lengths) => lengths,
            };
            self.deframer.landed(peer, landed, inbox);
            self.feed(peer, &spill[..spilt], inbox)?;
            if spilt < room {
                break;
            }
        }
        Ok(self.refused.is_some())
    }

    fn feed(
        &mut self,
        peer: Peer,
        bytes: &[u8],
        inbox: &mut impl Inbox,
    ) -> Result<(), Result<ClosePacket, Fault>> {
        match self.deframer.feed(peer, bytes, inbox) {
            Ok(()) => {}
            Err(Stop::Later(position)) => self.refused = Some(bytes[position..].into()),
            Err(Stop::End(close_packet)) => return Err(Ok(close_packet)),
            Err(Stop::Broken) => return Err(Err(Fault::Malformed)),
        }
        Ok(())
    }

    pub fn end(&mut self, poller: &Poller, chores: &Poller) {
        self.retransmitted = self.retransmitted();
        if let Stage::Open { socket, .. } = std::mem::replace(&mut self.stage, Stage::Over) {
            poller.forget(&socket);
            chores.forget(&socket);
        }
        (self.output, self.written, self.begun, self.refused) = (Vec::new(), 0, None, None);
    }

    /// Returns whether the peer's host has all that was sent, and the close packet.
    pub fn close(&mut self, packet: ClosePacket, chores: &Poller) -> bool {
        if self.leaving.is_none() && !matches!(self.stage, Stage::Over) {
            self.output.extend(Frame::end(packet).as_bytes());
        }
        let since = *self.leaving.get_or_insert_with(sys::now);
        self.flush(chores);
        self.is_delivered(sys::now() - since >= LINGER)
    }

    /// Whether the socket may be closed. Closing it with bytes unread resets the connection, and
    /// would lose whatever the peer's kernel does not have yet.
    fn is_delivered(&self, lingered: bool) -> bool {
        match &self.stage {
            Stage::Dialling(_) => lingered && !self.used,
            Stage::Open { socket, .. } => {
                !self.has_output() && !self.is_broken && kernel::is_delivered(socket)
            }
            Stage::Over => true,
        }
    }

    /// Whether any packet is not known to have reached the peer's host.
    pub fn has_undelivered(&self) -> bool {
        self.used && !self.is_delivered(true)
    }
}
