//! One kind of peer: an address and a state.
//!
//! A worker learns an address from its job, from its owner, from a listener, or from the first message
//! of whoever has its own. From then on every peer is the same to the transports and to the engine.
//!
//! - [`Connections`] is the table of peers. It authenticates first messages, and gives out numbers.
//! - [`Connection`] is one peer's state, from open to closed.
//! - [`Handshake`] is the challenge and response on a stream, and [`accepts_call`] breaks its ties.
//! - [`Attempts`] says which of a peer's network addresses to try when.
//! - [`Silence`] says when a stream's peer has stopped answering.
//! - [`accept`] bounds the callers that have yet to authenticate.
//!
//! `docs/protocol.md` has the messages and the state tables.

pub mod accept;
mod attempts;
mod handshake;
mod silence;
mod table;

pub use attempts::{Attempts, Candidate, Candidates, candidates};
pub use handshake::{Handshake, Heard, Violation, accepts_call};
pub use silence::Silence;
pub use table::{Connections, Denied, Entry};

use crate::engine::Fault;
use crate::route::Lane;
use crate::{Nanos, Peer};

/// How a peer's address was learnt. That settles how far it is trusted, and how long it is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// From the job's table. It keeps its number, and its connection, for as long as the job lasts.
    Job,
    /// One of the two was given the other's address, and so is trusted as a rank is. The connection
    /// lasts until one of them ends it, whatever endpoints come and go.
    Address,
    /// By a listener or an invitation, under keys for this connection alone. It is not trusted, and
    /// is closed with its last endpoint.
    Invitation,
}

/// How a connection stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Operations may be started.
    Open,
    /// Its operations are ending. It is given up at this time.
    Draining(Nanos),
    /// Its close packet is on its way. It is given up at this time.
    Closing(Nanos),
    /// It is over.
    Closed {
        /// Whether all that we sent had been delivered.
        is_clean: bool,
    },
}

/// What happens to a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Its owner closes it gracefully, and will wait until this time.
    Close(Nanos),
    /// No operation with the peer is left.
    Drained,
    /// The peer has had the close packet.
    Delivered,
    /// The transport or the engine has lost the peer, or its owner ends it by force.
    Lost(Fault),
}

/// What the owner of a connection has to do for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Nothing.
    Wait,
    /// Cancel its unmatched receives, and report [`Event::Drained`] once its operations have ended.
    Drain,
    /// Have the transport close it, and report [`Event::Delivered`] once that is done.
    SendClose,
    /// The peer has not taken what was sent to it in time: report it as lost.
    TimeOut,
    /// Drop all that is kept for the peer, and [remove](Connections::remove) it.
    Free,
}

/// What a worker knows of one peer, besides its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connection {
    /// How its address was learnt.
    pub origin: Origin,
    /// How it stands.
    pub phase: Phase,
    /// Our serial number for it.
    pub serial: u32,
    /// The peer's number for us and its serial number, once we have heard them.
    pub remote: Option<(Peer, u32)>,
    /// Its lane, once that has been chosen.
    pub lane: Option<Lane>,
    /// How many endpoints refer to it. Its number is not given to another while any does.
    pub endpoints: u32,
}

impl Connection {
    /// Acts on an event. Returns `true` if that has ended the connection: its transport must let go of it.
    pub fn handle(&mut self, event: Event) -> bool {
        let before = self.phase;
        self.phase = match (before, event) {
            // A rank's loss is the engine's to remember, and its connection the job's to close.
            _ if self.origin == Origin::Job => before,
            (Phase::Closed { .. }, _) => before,
            // A peer that has left by choice wants nothing more.
            (_, Event::Lost(fault)) => Phase::Closed { is_clean: fault == Fault::Left },
            // Nothing can have been sent without a lane.
            (Phase::Open, Event::Close(_)) if self.lane.is_none() => {
                Phase::Closed { is_clean: true }
            }
            (Phase::Open, Event::Close(deadline)) => Phase::Draining(deadline),
            (Phase::Draining(deadline), Event::Drained) => Phase::Closing(deadline),
            (Phase::Closing(_), Event::Delivered) => Phase::Closed { is_clean: true },
            _ => before,
        };
        self.is_closed() && self.phase != before
    }

    /// Whether it is over.
    pub fn is_closed(&self) -> bool {
        matches!(self.phase, Phase::Closed { .. })
    }

    /// An endpoint has been dropped. Returns whether that should close the connection.
    pub fn release(&mut self) -> bool {
        self.endpoints -= 1;
        self.endpoints == 0 && self.origin == Origin::Invitation
    }

    /// What is to be done next.
    pub fn step(&self, now: Nanos) -> Step {
        match self.phase {
            Phase::Draining(deadline) | Phase::Closing(deadline) if now >= deadline => {
                Step::TimeOut
            }
            Phase::Draining(_) => Step::Drain,
            Phase::Closing(_) => Step::SendClose,
            Phase::Closed { .. } if self.endpoints == 0 => Step::Free,
            Phase::Open | Phase::Closed { .. } => Step::Wait,
        }
    }
}
