//! What an engine needs from whatever carries its packets.

use crate::Peer;
use crate::access::{Key, Rights, Window};
use crate::memory::{Foreign, ReceiveBuffer, Segment, SendBuffer};
use crate::proto::{Pace, Protocol, Table};
use crate::ring::ClaimState;
use crate::table::Handle;
use crate::wire::{Header, Region};

/// Why a peer can no longer be talked to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// It closed in good order.
    #[error("has left the job")]
    Left,
    /// It ended without closing.
    #[error("died")]
    Died,
    /// No connection to it could be made.
    #[error("is unreachable")]
    Unreachable,
    /// It sent something that no correct peer would.
    #[error("broke the protocol")]
    Malformed,
    /// Nothing has been heard from it for the time-out.
    #[error("stopped answering")]
    Silent,
    /// It has forgotten the connection.
    #[error("restarted, or gave us up for lost")]
    Restarted,
    /// It had ended when it was first called, so there is no telling how.
    #[error("has ended")]
    Gone,
    /// We closed the connection ourselves.
    #[error("was disconnected from here")]
    Closed,
    /// More would have been held for it than its [limit](super::Engine::limit) allows.
    #[error("passed the limit on what is queued by it or for it")]
    Overrun,
}

impl Fault {
    /// In the order of their codes.
    pub(crate) const ALL: &'static [Fault] = {
        use Fault::*;
        &[Left, Died, Unreachable, Malformed, Silent, Restarted, Gone, Closed, Overrun]
    };
}

/// How a packet's payload should travel. A lane with only one way ignores this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Carry {
    /// As one unit with the header.
    Inline,
    /// Through the lane's buffer.
    Copied,
    /// The same, with stores that bypass the cache.
    Streamed,
    /// From the user's buffer. The lane may send a part and refuse the packet: the engine offers the
    /// same packet again, for as long as it takes. Until then the lane must refuse any other.
    InPlace,
}

/// What became of a packet that was handed to an [`Inbox`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intake {
    /// It was consumed.
    Taken,
    /// It was consumed, and no receive is left. More packets are welcome, but one that stays in
    /// the lane until the next poll may save a copy.
    Enough,
    /// There is no room for it yet. Offer it again in a later poll, before any that follow it.
    Later,
    /// It made no sense, and its sender has been failed. Drop the connection.
    Broken,
}

/// One side's share of a message that is copied straight between buffers.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Part<Buffer> {
    /// Our memory, from where the part starts to where it ends.
    pub buffer: Buffer,
    /// The peer's memory, from where the message starts.
    pub region: Region,
    /// How far into the message the part starts.
    pub offset: u64,
    /// For a write, the offer that allows it.
    pub ticket: u32,
}

/// Work that a card does while both processors do something else. Each buffer is in one piece, and
/// each window starts where the access does.
#[derive(Clone, Copy, Debug)]
pub enum Transfer {
    /// Reads a message that its sender has [exposed](Fabric::expose).
    Pull(Region, Segment),
    /// Writes to a region.
    Put(Window, Segment),
    /// Reads from one.
    Get(Window, Segment),
    /// Adds to a 64-bit word.
    Add(Window, u64),
    /// Replaces a 64-bit word by the second number if it is the first.
    CompareSwap(Window, u64, u64),
    /// Ends after the accesses before it.
    Flush,
}

impl Transfer {
    /// Our side's buffer, if it has one.
    pub fn memory(&self) -> Option<Segment> {
        match *self {
            Self::Pull(_, memory) | Self::Put(_, memory) | Self::Get(_, memory) => Some(memory),
            _ => None,
        }
    }
}

/// The engine, as a [`Fabric`] sees it while polling.
#[allow(unused_variables, reason = "the defaults ignore their arguments")]
pub trait Inbox {
    /// Takes the next packet of `from`. Its header is in `front`, and its payload is either the
    /// rest of `front` or all of `back`.
    fn packet(&mut self, from: Peer, front: &[u8], back: Foreign<'_>) -> Intake;

    /// Fails everything that involves `peer`. Deliver what it did send first.
    fn lost(&mut self, peer: Peer, fault: Fault);

    /// There is a new connection to a peer that was lost. Nothing of the old one carries over.
    fn returned(&mut self, peer: Peer) {}

    /// The user's buffer that a payload under `header` would go into, if it continues a message
    /// that has one. A lane may fill its start, and must then say so before any other call.
    fn landing(&mut self, from: Peer, header: &[u8]) -> Option<ReceiveBuffer> {
        None
    }

    /// Stands for a packet whose `length` bytes of payload are already at their [`Inbox::landing`].
    fn landed(&mut self, from: Peer, header: &[u8], length: usize) {}

    /// A [`Transfer`] has ended, with a word's earlier value or 0. `None` has it done again in packets,
    /// ahead of all that waits; so report a peer's failed accesses together, the youngest first.
    fn transferred(&mut self, request: Handle, value: Option<u64>) {}

    /// Whether the peer may still read what was [exposed](Fabric::expose) for this request.
    fn is_exposed(&self, request: Handle) -> bool {
        false
    }
}

/// Carries packets to peers reliably and in order. No method may block.
///
/// Three methods make a working fabric. The others add copies straight between buffers.
///
/// # Safety
/// The buffers that a fabric is shown have no lifetimes. It must not use one for longer than the
/// method that shows it says, and that is until the call returns unless it says more.
#[allow(unused_variables, reason = "the defaults ignore their arguments")]
pub unsafe trait Fabric {
    /// Sends one packet, connecting first if need be. Returns `false` if it cannot yet; the engine
    /// tries again after a poll. The payload is not used once this returns.
    #[must_use]
    fn send<H: Header>(&mut self, to: Peer, header: &H, payload: SendBuffer, carry: Carry) -> bool;

    /// Hands over the packets that have arrived, and reports the peers that have been lost.
    fn poll(&mut self, inbox: &mut impl Inbox);

    /// The protocols by which `data` would go to `to`.
    fn table(&mut self, to: Peer, data: &SendBuffer) -> &Table;

    /// The protocol of a message that is about to begin, of a size that its table [measures](Table::is_measured).
    /// It is asked once for each. After `None` the table's is used.
    fn choose(&mut self, to: Peer, data: &SendBuffer, pace: Pace) -> Option<Protocol> {
        None
    }

    /// A quicker [`Fabric::send`] of a payload in one piece. It may refuse for any reason: `send` is tried next.
    #[inline]
    #[must_use]
    fn send_bytes<H: Header>(&mut self, to: Peer, header: &H, bytes: &[u8], carry: Carry) -> bool {
        // SAFETY: `send` does not use the payload once it has returned.
        self.send(to, header, unsafe { SendBuffer::new(bytes.as_ptr(), bytes.len()) }, carry)
    }

    /// The same, for a lane on which each packet costs a doorbell. It is tried if `send_bytes` refuses, and its
    /// packets return credit as they go.
    #[inline]
    #[must_use]
    fn post_bytes<H: Header>(&mut self, to: Peer, header: &H, bytes: &[u8]) -> bool {
        false
    }

    /// Shows `take` the next packet, if only one peer has any and a poll would do nothing else. It is
    /// consumed if `take` returns `true`. A fabric may decline for any reason: a poll comes next.
    #[inline]
    fn peek(&mut self, take: impl FnOnce(Peer, &[u8], Foreign<'_>) -> bool) {}

    /// A receive now waits for `from`, so its loss must be noticed.
    #[inline]
    fn expect(&mut self, from: Peer) {}

    /// Ends the sleep of `peer`, which waits for something in memory that it shares with us.
    fn wake(&mut self, peer: Peer) {}

    /// `peer` has shown the key of a region, so it may be given that memory to map, or a window on it.
    fn share(&mut self, peer: Peer, key: Key, memory: Segment, rights: Rights) -> Option<Window> {
        None
    }

    /// Describes a request's `buffer` so that `peer` can copy to or from it. It may be asked again.
    fn expose(&mut self, peer: Peer, request: Handle, buffer: &SendBuffer) -> Option<Region> {
        None
    }

    /// Starts a transfer, whose end it reports by [`Inbox::transferred`]. After `false` the engine
    /// goes another way. Accesses take effect in order, and packets for `peer` are refused until their
    /// ends have been reported. The card must be done with the buffer before `peer` is reported lost.
    #[must_use]
    fn transfer(&mut self, peer: Peer, request: Handle, transfer: Transfer) -> bool {
        false
    }

    /// Fills each part from the memory of `peer`. After `false`, which may come part-way, the
    /// engine has those messages sent in packets.
    #[must_use]
    fn read(&mut self, peer: Peer, parts: &[Part<ReceiveBuffer>]) -> bool {
        false
    }

    /// Where the two have different numbers for each other: `true` on one side and `false` on the other.
    /// It settles which copies which half of their long messages.
    fn leads(&self, peer: Peer) -> Option<bool> {
        None
    }

    /// Opens an offer for `sender` to [`write`](Fabric::write) part of its message, and returns
    /// the ticket. The engine has at most [`CLAIMS`](crate::ring::CLAIMS) open, and gives each a
    /// `slot` below that number which no other open one has.
    fn offer(&mut self, sender: Peer, slot: u32) -> Option<u32> {
        None
    }

    /// How an offer stands, after taking it back if `withdraw` and it is still open. It must stay
    /// `Taken` for as long as the sender may be writing.
    fn offer_state(&mut self, sender: Peer, ticket: u32, withdraw: bool) -> ClaimState {
        ClaimState::Void
    }

    /// For each part whose offer is still open: takes the offer, copies the part to the memory of
    /// `receiver`, and settles the offer.
    fn write(&mut self, receiver: Peer, parts: &[Part<SendBuffer>]) {}
}
