//! What is held for one peer, and for one datagram.

use super::congestion::{RoundTrip, Window};
use super::handshake::Phase;
use crate::Nanos;
use crate::engine::Fault;
use crate::stream::Deframer;
use crate::table::{Link, List, NONE, Slot, Stashed};
use crate::wire::{ClosePacket, Psn};

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

#[derive(Hash)]
pub(super) struct Endpoint {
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
    Psn(incarnation as u32)
}

impl Endpoint {
    pub fn new(ours: u64, now: Nanos) -> Endpoint {
        let first = first_number(ours);
        Endpoint {
            phase: Phase::Idle,
            notes: Notes::empty(),
            ours,
            theirs: 0,
            unreported: None,
            close_packet: None,
            next_sending: NONE,
            next_ready: NONE,
            outgoing: List::EMPTY,
            unsent: NONE,
            unsent_bytes: 0,
            oldest: first,
            next: first,
            limit: first,
            recovered: first,
            window: Window::NEW,
            round_trip: RoundTrip::default(),
            retry_at: Nanos::NEVER,
            advanced: now,
            retries: 0,
            held: List::EMPTY,
            waiting: 0,
            delivered: 0,
            expected: Psn(0),
            unacknowledged: 0,
            ack_at: Nanos::NEVER,
            deframer: Deframer::default(),
            stamp: 0,
            heard: now,
            pinged: now,
            unanswered: 0,
        }
    }

    /// Makes the slot of a connection that is over ready for the next.
    pub fn renew(&mut self, ours: u64, now: Nanos) {
        let notes = self.notes & (Notes::SENDING | Notes::READY) | Notes::RETURNED;
        let Endpoint { theirs, next_sending, next_ready, .. } = *self;
        *self = Endpoint { notes, theirs, next_sending, next_ready, ..Endpoint::new(ours, now) };
    }

    pub fn is_live(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Closing)
    }
}

/// The payload of one `Data` datagram.
#[derive(Clone, Copy)]
pub(super) struct Segment {
    generation: u32,
    pub link: Link,
    pub bytes: Stashed,
    /// Of one that is held: its number.
    pub number: Psn,
    /// Of one that has gone: when it last did.
    pub stamp: u32,
    pub fate: Fate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Fate {
    Unknown,
    /// It has gone more than once.
    Repeated,
    /// It is to go again.
    Lost,
    /// The peer has it, though not all before it.
    Received,
}

pub(super) fn link(segment: &mut Segment) -> &mut Link {
    &mut segment.link
}

impl Slot for Segment {
    const VACANT: Segment = Segment {
        generation: 0,
        link: Link::LOOSE,
        bytes: Stashed::EMPTY,
        number: Psn(0),
        stamp: 0,
        fate: Fate::Unknown,
    };

    fn generation(&self) -> u32 {
        self.generation
    }

    fn generation_mut(&mut self) -> &mut u32 {
        &mut self.generation
    }

    fn next_free(&mut self) -> &mut u32 {
        &mut self.link.next
    }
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
