//! One TCP connection during its [`Handshake`].

use crate::sys::poller::Watched;
use crate::sys::{self, accept};
use sinew_base::transport::WorkerContext;
use sinew_core::connection::{Handshake, Heard, Violation};
use sinew_core::wire::{Greeting, Offer};
use sinew_core::{Nanos, Peer};
use socket2::Socket;
use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

pub(crate) struct Conversation {
    pub socket: Arc<Socket>,
    /// Its other end.
    pub address: SocketAddr,
    pub state: Handshake,
    pub(super) id: u32,
    /// Until the other side has nothing more to say.
    pub(super) watched: Option<Watched>,
    pub(super) secret: Vec<u8>,
    pub(super) input: Vec<u8>,
    pub(super) deadline: Nanos,
}

/// Gives the secret that a caller must prove, if it names this number.
pub(super) type Secrets<'a> = &'a dyn Fn(Peer) -> Vec<u8>;

impl Conversation {
    pub fn local_ip(&self) -> Option<IpAddr> {
        accept::local_address(&self.socket).map(|address| address.ip().to_canonical())
    }

    /// A fresh socket's buffer holds any message.
    pub(super) fn say(&self, message: &[u8]) -> io::Result<()> {
        let sent = self.socket.send_with_flags(message, libc::MSG_NOSIGNAL)?;
        if sent == message.len() { Ok(()) } else { Err(ErrorKind::WriteZero.into()) }
    }

    /// Sends our request or our acceptance, with our offer to `peer`.
    pub fn offer(&mut self, context: &WorkerContext, peer: Peer) -> io::Result<()> {
        let (nonce, entry) = (sys::nonce()?, context.entry(peer).ok_or(ErrorKind::NotConnected)?);
        let number = entry.credentials().map_or(Peer::UNKNOWN, |credentials| credentials.1);
        let message = self.state.offer(&self.secret, number, entry.offer(peer), nonce);
        drop(entry);
        self.say(&message.ok_or(ErrorKind::InvalidInput)?)
    }

    pub fn refuse(&self, reason: &str) {
        let _ = self.say(&Handshake::refusal(reason));
    }

    /// Whether a caller that waits for its answer has gone, as it has nothing else to say, or has waited too long.
    pub fn has_hung_up(&self) -> bool {
        accept::is_readable(&self.socket) || sys::now() >= self.deadline
    }

    /// Takes the next message, or fails with `WouldBlock`. It reads no further, as packets may follow.
    /// It gives the number that an offer names and that offer, or `None` for a challenge.
    pub(super) fn hear(&mut self, secrets: Secrets<'_>) -> io::Result<Option<(Peer, Vec<u8>)>> {
        let nonsense = |error| io::Error::new(ErrorKind::InvalidData, Violation::Malformed(error));
        while let missing @ 1.. = Greeting::missing(&self.input).map_err(nonsense)? {
            if (&*self.socket).take(missing as u64).read_to_end(&mut self.input)? < missing {
                return Err(io::Error::new(ErrorKind::UnexpectedEof, "it hung up"));
            }
        }
        let mut message = std::mem::take(&mut self.input);
        let is_callee = matches!(self.state, Handshake::Challenging(_));
        let secret = |number| {
            if is_callee {
                self.secret = secrets(number);
            }
            self.secret.clone()
        };
        match self.state.hear(&mut message, secret).map_err(io::Error::other)? {
            Heard::Challenge => Ok(None),
            Heard::Offer(number, offer) => Ok(Some((number, to_bytes(offer)))),
            Heard::Refusal(why) => {
                Err(io::Error::new(ErrorKind::PermissionDenied, why.replace(char::is_control, " ")))
            }
        }
    }
}

/// Whether a call has failed only as its callee had no room for it, or has chosen another. It may be made again.
pub(crate) fn is_turned_down(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe)
}

pub(crate) fn to_bytes(offer: Offer<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    offer.write(&mut bytes);
    bytes
}
