//! The bytes to and from one peer.

use super::kernel;
use crate::sys;
use crate::sys::poller::{Poller, Source, Token, Watched};
use rustix::io::Errno;
use rustix::net::SendFlags;
use sinew_base::transport::Packet;
use sinew_core::connection::{Attempts, Silence};
use sinew_core::engine::{Carry, Fault, Inbox};
use sinew_core::memory::ReceiveBuffer;
use sinew_core::stream::{Deframer, Stop};
use sinew_core::wire::{ClosePacket, Frame, Header};
use sinew_core::{Nanos, Peer};
use socket2::Socket;
use std::io::IoSlice;
use std::sync::Arc;
use zerocopy::IntoBytes;

/// A payload up to this long is copied behind its header, and may wait there for others.
const SMALL: usize = 2048;
/// No more is taken while this much waits to be written.
const BACKLOG: usize = 32 << 10;
/// How many reads one peer gets in one poll.
const READS: usize = 16;
/// How long a close packet that has no data before it waits for its connection.
const LINGER: Nanos = Nanos::millis(2000);

#[derive(Default)]
pub(super) enum Stage {
    Dialling(Attempts),
    Open(Watched, Silence),
    #[default]
    Over,
}

/// How a stream has ended: with a close packet, or else with a fault.
pub(super) type End = Result<ClosePacket, Fault>;

#[derive(Default)]
pub(super) struct Connection {
    pub stage: Stage,
    /// Bytes that the kernel has not taken, from `written` on.
    output: Vec<u8>,
    written: usize,
    /// How much the kernel has taken of a packet that is going from the user's buffer.
    begun: Option<usize>,
    /// While it waits for the kernel to have room.
    awaits_room: Option<Watched>,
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

impl Connection {
    pub fn dialling() -> Connection {
        Connection { stage: Stage::Dialling(Attempts::new(sys::now())), ..Connection::default() }
    }

    pub fn socket(&self) -> Option<&Arc<Socket>> {
        if let Stage::Open(stream, _) = &self.stage { Some(&stream.socket) } else { None }
    }

    pub fn retransmitted(&self) -> u64 {
        self.socket().map_or(self.retransmitted, kernel::retransmitted)
    }

    fn backlog(&self) -> usize {
        self.output.len() - self.written
    }

    /// Whether it has to hear when the kernel has room.
    pub fn is_blocked(&self) -> bool {
        self.backlog() > 0 || self.begun.is_some()
    }

    /// A long payload goes to the kernel straight from the user's buffer. What the kernel leaves of
    /// it is copied, unless the engine will offer it again.
    pub fn send<H: Header>(&mut self, packet: Packet<'_, H>, may_delay: bool) -> bool {
        let Packet { header, payload, carry, .. } = packet;
        let (frame, is_small) = (Frame::new::<H>(payload.len()), payload.len() <= SMALL);
        let (room, mut sent) = (if is_small { BACKLOG } else { 1 }, 0);
        if self.backlog() >= room {
            self.write();
        }
        match (&self.stage, payload.as_slice()) {
            _ if self.leaving.is_some() || self.backlog() >= room => return false,
            _ if self.begun.is_some() && carry != Carry::InPlace => return false,
            (Stage::Over, _) => return false,
            (Stage::Dialling(_), _) if !is_small => return false,
            (Stage::Open(Watched { socket, .. }, _), Some(bytes)) if !is_small => {
                let mut parts = [frame.as_bytes(), header.as_bytes(), bytes].map(IoSlice::new);
                let (total, mut rest) = (parts.iter().map(|part| part.len()).sum(), &mut parts[..]);
                sent = self.begun.take().unwrap_or(0);
                IoSlice::advance_slices(&mut rest, sent);
                // After an error it is for the reading side to say what happened.
                sent += socket.send_vectored_with_flags(rest, libc::MSG_NOSIGNAL).unwrap_or(0);
                if carry == Carry::InPlace && sent < total {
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
        if !(may_delay && is_small) {
            self.write();
        }
        true
    }

    fn write(&mut self) {
        let Some(socket) = self.socket().filter(|_| self.backlog() > 0) else { return };
        match rustix::net::send(socket, &self.output[self.written..], SendFlags::NOSIGNAL) {
            Ok(length) => self.written += length,
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(_) => (self.is_broken, self.written) = (true, self.output.len()),
        }
        if self.backlog() == 0 {
            self.output.clear();
            self.output.shrink_to(2 * BACKLOG);
            self.written = 0;
        }
    }

    /// Returns whether everything has been written. If not, `chores` will say when there is room.
    pub fn flush(&mut self, chores: &Poller) -> bool {
        self.write();
        let watch = |socket| chores.watch_changes(socket, Token(Source::NUDGE, 0)).ok();
        if !self.is_blocked() {
            self.awaits_room = None;
        } else if self.awaits_room.is_none() {
            self.awaits_room = self.socket().and_then(watch);
        }
        !self.is_blocked()
    }

    /// Returns whether it must be called again without an event.
    pub fn read(
        &mut self,
        peer: Peer,
        spill: &mut [u8],
        inbox: &mut impl Inbox,
    ) -> Result<bool, End> {
        if let Some(bytes) = self.refused.take() {
            self.feed(peer, &bytes, inbox)?;
        }
        for _ in 0..READS {
            let Some(socket) = self.socket().filter(|_| self.refused.is_none()) else { break };
            let landing = self.deframer.landing(peer, inbox);
            // After a long payload comes a header, and then most likely another long payload.
            let is_direct = landing.is_some_and(|room| room.contiguous().is_some());
            let spill = if is_direct { &mut spill[..64] } else { &mut *spill };
            let landing = landing.unwrap_or(ReceiveBuffer::EMPTY);
            let [landed, spilt] = match kernel::read(socket, landing, spill) {
                Err(Errno::AGAIN | Errno::INTR) => break,
                Err(Errno::TIMEDOUT | Errno::HOSTUNREACH) => return Err(Err(Fault::Silent)),
                Ok([0, 0]) | Err(_) => return Err(Err(Fault::Died)),
                Ok(lengths) => lengths,
            };
            self.deframer.landed(peer, landed, inbox);
            self.feed(peer, &spill[..spilt], inbox)?;
            if spilt < spill.len() {
                break;
            }
        }
        Ok(self.refused.is_some())
    }

    fn feed(&mut self, peer: Peer, bytes: &[u8], inbox: &mut impl Inbox) -> Result<(), End> {
        match self.deframer.feed(peer, bytes, inbox) {
            Ok(()) => {}
            Err(Stop::Later(position)) => self.refused = Some(bytes[position..].into()),
            Err(Stop::End(close_packet)) => return Err(Ok(close_packet)),
            Err(Stop::Broken) => return Err(Err(Fault::Malformed)),
        }
        Ok(())
    }

    pub fn end(&mut self) {
        *self = Connection { retransmitted: self.retransmitted(), ..Connection::default() };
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
    fn is_delivered(&self, has_lingered: bool) -> bool {
        match &self.stage {
            Stage::Dialling(_) => has_lingered && !self.used,
            Stage::Open(..) if self.backlog() > 0 || self.is_broken => false,
            _ => self.socket().is_none_or(kernel::is_delivered),
        }
    }

    /// Whether any packet is not known to have reached the peer's host.
    pub fn has_undelivered(&self) -> bool {
        self.used && !self.is_delivered(true)
    }
}
