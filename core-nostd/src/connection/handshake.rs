//! The handshake on a stream, at a listener or on the `tcp` lane.
//!
//! The callee sends a challenge. The caller's request and the callee's acceptance each carry an offer,
//! sealed with the secret and the other side's nonce. So each proves that it knows the secret, and a
//! recorded message is of no use in another handshake.

use crate::Peer;
use crate::wire::{Greeting, HandshakeMessage, Malformed, Nonce, Offer, Purpose, unseal};

/// One side's state. Each has the nonce that the next sealed message is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handshake {
    /// The caller waits for the challenge.
    Calling,
    /// The caller has the challenge, and is to send its request.
    Challenged(Nonce),
    /// The caller waits for the answer.
    Requested(Nonce),
    /// The callee waits for the request.
    Challenging(Nonce),
    /// The callee has an authentic request, and is to accept or refuse it.
    Admitted(Nonce),
    /// Packets may follow.
    Done,
}

/// What a message says.
#[derive(Clone, Copy, Debug)]
pub enum Heard<'a> {
    /// The caller may send its request.
    Challenge,
    /// An authentic request or acceptance. A request names the caller's number at the callee.
    Offer(Peer, Offer<'a>),
    /// The callee will not connect, for this reason.
    Refusal(&'a str),
}

/// Why a handshake has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each has its sentence")]
pub enum Violation {
    #[error("it does not speak this version of Sinew")]
    Malformed(#[from] Malformed),
    #[error("it spoke out of turn")]
    OutOfTurn,
    #[error("the secret is not the listener's; both sides must give the same, or none")]
    WrongSecret,
}

impl Handshake {
    /// The callee's start: its state, and the message to send.
    pub fn challenge(nonce: Nonce) -> (Handshake, HandshakeMessage) {
        (Handshake::Challenging(nonce), Greeting::new(Purpose::Challenge).with_body(&nonce))
    }

    /// Takes a whole message. `secret` is asked with the number that the message names.
    pub fn hear<'a, K: AsRef<[u8]>>(
        &mut self,
        message: &'a mut [u8],
        secret: impl FnOnce(Peer) -> K,
    ) -> Result<Heard<'a>, Violation> {
        let (Greeting { purpose, number, .. }, body) = Greeting::split(message)?;
        match (*self, purpose) {
            (Handshake::Calling, Purpose::Challenge) => {
                *self = Handshake::Challenged((&*body).try_into().map_err(|_| Malformed)?);
                Ok(Heard::Challenge)
            }
            (Handshake::Challenging(ours), Purpose::Request)
            | (Handshake::Requested(ours), Purpose::Accept) => {
                let unsealed = unseal(secret(number).as_ref(), purpose, ours, body);
                let (theirs, offer) = unsealed.ok_or(Violation::WrongSecret)?;
                let heard = Heard::Offer(number, Offer::parse(offer)?);
                *self =
                    if purpose == Purpose::Request { Self::Admitted(theirs) } else { Self::Done };
                Ok(heard)
            }
            // It is not sealed, since a wrong secret is one of the reasons.
            (Handshake::Calling | Handshake::Requested(_), Purpose::Refusal) => {
                Ok(Heard::Refusal(core::str::from_utf8(body).map_err(|_| Malformed)?))
            }
            _ => Err(Violation::OutOfTurn),
        }
    }

    /// The caller's request or the callee's acceptance, if it is this side's turn. `number` is ours at the
    /// other side, if we know it.
    pub fn offer(
        &mut self,
        secret: &[u8],
        number: Peer,
        offer: Offer<'_>,
        nonce: Nonce,
    ) -> Option<HandshakeMessage> {
        let (purpose, challenge, next) = match *self {
            Self::Challenged(theirs) => (Purpose::Request, theirs, Self::Requested(nonce)),
            Self::Admitted(theirs) => (Purpose::Accept, theirs, Self::Done),
            _ => return None,
        };
        *self = next;
        Some(offer.sealed(Greeting { number, ..Greeting::new(purpose) }, secret, challenge, nonce))
    }

    /// The callee's refusal. A long reason is cut short.
    pub fn refusal(reason: &str) -> HandshakeMessage {
        let end = (0..=1024).rfind(|&at| reason.is_char_boundary(at)).unwrap_or(0);
        Greeting::new(Purpose::Refusal).with_body(&reason.as_bytes()[..end])
    }
}

/// Whether an authentic request gets the one stream that a pair may have. Whoever accepts it drops its own
/// calls to that peer, and a caller that is turned down calls again until it has a stream.
///
/// When both call at once, each may already have sent a request that the other will accept. So the one
/// that `leads` holds on to its own, and the other gives way.
pub fn accepts_call(
    has_stream: bool,
    leads: bool,
    mut own_calls: impl Iterator<Item = Handshake>,
) -> bool {
    !(has_stream || leads && own_calls.any(|call| matches!(call, Handshake::Requested(_))))
}
