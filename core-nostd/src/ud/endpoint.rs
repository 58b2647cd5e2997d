//! What is held for one peer, and for one datagram.

use super::congestion::{RoundTrip, Window};
use super::handshake::Phase;
use crate::engine::Fault;
use crate::stream::Deframer;
use crate::table::{List, NONE, Stashed};
use crate::wire::{ClosePacket, Psn};
use crate::{Nanos, Peer};

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub(super) struct Notes: u16 {
        /// It is in the chain of endpoints with something to send.
        const SENDING = 1;
        /// It is in the chain of endpoints with something for the inbox.
        const READY = 2;
        /// Send an `Ack` now.
        const ACK = 4;
        /// Send a `Ping` now, or while connecting a `Request`.
        const PROBE = 8;
        /// Some segment is marked as lost.
        const REPAIR = 16;
        /// A receive waits for this peer, so its loss should be found soon.
        const WANTED = 32;
        /// The inbox has not been told that this peer is back.
        const RETURNED = 64;
        /// Our close packet is queued.
        const LEAVING = 128;
        /// The inbox refused a packet, and must be offered it again.
        const STALLED = 256;
        /// The peer has named our incarnation, so it has the connection too.
        const CONFIRMED = 512;
        /// Our tables had no room for its last datagram, so our window is closed.
        const FULL = 1024;
        /// The connection ended with packets that the peer had not acknowledged.
        const UNDELIVERED = 2048;
    }
}

#[derive(Default, Hash)]
pub(super) struct Endpoint {
    pub peer: Peer,
    pub phase: Phase,
    pub notes: Notes,
    pub ours: u64,
    /// The latest incarnation of the peer that we know; 0 if none.
    pub theirs: u64,
    /// Why the connection ended, until the inbox has been told.
    pub unreported: Option<Fault>,
    pub close_packet: Option<ClosePacket>,
    pub next_sending: u32,
    pub next_ready: u32,
    /// Its place among the timers.
    pub alarm: u32,

    /// Segments from the oldest that is not acknowledged. Those from `unsent` on have never gone.
    pub outgoing: List,
    pub unsent: u32,
    pub unsent_bytes: usize,
    /// The number of the first of `outgoing`, and that of `unsent`.
    pub oldest: Psn,
    pub next: Psn,
    /// The first number that the peer has no room for.
    pub limit: Psn,
    /// A loss before this number belongs to one that the window has already shrunk for.
    pub recovered: Psn,
    pub window: Window,
    pub round_trip: RoundTrip,
    pub retry_at: Nanos,
    /// When data last got through, or last had no need or no room to.
    pub advanced: Nanos,
    /// Time-outs since the last progress.
    pub retries: u8,

    /// Segments that have not been delivered, by number. Those before `expected` have no gap.
    pub held: List,
    /// How many of those there are.
    pub waiting: u16,
    /// How much of the first has been delivered.
    pub delivered: u32,
    pub expected: Psn,
    pub unacknowledged: u16,
    pub ack_at: Nanos,
    pub deframer: Deframer,

    /// The peer's latest stamp, and when it came.
    pub stamp: u32,
    pub heard: Nanos,
    pub pinged: Nanos,
    /// Datagrams sent by a timer since the peer was last heard.
    pub unanswered: u8,
}

/// Where the numbers of the stream from an incarnation start. It is not 0, so that wrapping around
/// is ordinary.
pub(super) fn first_number(incarnation: u64) -> Psn {
    Psn((incarnation as u32).into())
}

impl Endpoint {
    pub fn new(peer: Peer, ours: u64, now: Nanos) -> Endpoint {
        let first = first_number(ours);
        let mut endpoint =
            Endpoint { peer, ours, unsent: NONE, alarm: NONE, ..Endpoint::default() };
        [endpoint.oldest, endpoint.next, endpoint.limit, endpoint.recovered] = [first; 4];
        [endpoint.advanced, endpoint.heard, endpoint.pinged] = [now; 3];
        [endpoint.retry_at, endpoint.ack_at] = [Nanos::NEVER; 2];
        endpoint
    }

    /// Makes the slot of a connection that is over ready for the next.
    pub fn renew(&mut self, ours: u64, now: Nanos) {
        let notes = self.notes & (Notes::SENDING | Notes::READY) | Notes::RETURNED;
        let Endpoint { peer, theirs, next_sending, next_ready, alarm, .. } = *self;
        let fresh = Endpoint::new(peer, ours, now);
        *self = Endpoint { notes, theirs, next_sending, next_ready, alarm, ..fresh };
    }

    pub fn is_live(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Closing)
    }

    /// Whether at most our close packet, which has the last segment to itself, is unacknowledged.
    pub fn is_at_close_packet(&self) -> bool {
        self.notes.contains(Notes::LEAVING) && self.outgoing.head == self.outgoing.tail
    }
}

/// The payload of one `Data` datagram.
#[derive(Clone, Copy, Default)]
pub(super) struct Segment {
    pub bytes: Stashed,
    /// Of one that is held: its number.
    pub number: Psn,
    /// Of one that has gone: when it last did.
    pub stamp: u32,
    pub fate: Fate,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum Fate {
    #[default]
    Unknown,
    /// It has gone more than once.
    Repeated,
    /// It is to go again.
    Lost,
    /// The peer has it, though not all before it.
    Received,
}

/// The lowest bit of an echo: it was not sent promptly, so it does not time the round trip.
pub(super) const LATE: u32 = 1;

/// The clock, as datagrams carry it.
pub(super) fn stamp(now: Nanos) -> u32 {
    (now.0 / 1000) as u32 & !LATE
}

/// How much later one stamp is than another.
pub(super) fn later(stamp: u32, than: u32) -> i32 {
    stamp.wrapping_sub(than) as i32
}
