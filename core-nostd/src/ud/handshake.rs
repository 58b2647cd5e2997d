//! What every datagram does in every phase.
//!
//! A connection is named by the incarnations of its two ends, and every datagram carries both. An
//! end takes a new incarnation when it restarts or reconnects, so no pair is ever used twice, and
//! nothing from an old connection can enter a new one.

use crate::wire::{Datagram, Kind};
use core::cmp::Ordering::{Equal, Greater, Less};

/// How a connection stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Phase {
    /// Nothing has been said.
    #[default]
    Idle,
    /// We have asked, and do not know the peer's incarnation yet.
    Connecting,
    /// Data flows.
    Open,
    /// Our close packet has been queued, and is not acknowledged yet.
    Closing,
    /// It is over.
    Closed,
}

/// What to do with a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Count it and forget it.
    Drop,
    /// Tell its sender that there is no such connection.
    Reset,
    /// It belongs to the connection.
    Accept,
    /// Open a connection with its sender's incarnation, and accept it.
    Open,
    /// End the connection, as the peer has restarted, and open one with its new incarnation.
    Replace,
    /// End the connection, as the peer has forgotten it.
    End,
}

/// Decides on `datagram`, given our incarnation and the latest that we know of the peer's.
pub fn decide(phase: Phase, ours: u64, theirs: u64, datagram: &Datagram) -> Verdict {
    use Phase::*;
    let request = datagram.kind == Kind::Request;
    // A request cannot know our incarnation, so it is for whoever is here.
    let target = if request { Equal } else { datagram.target.get().cmp(&ours) };
    match (phase, datagram.kind, target, datagram.source.get().cmp(&theirs)) {
        // A reset counts only for exactly the live connection, and is never answered.
        (Open | Closing, Kind::Reset, Equal, Equal) => Verdict::End,
        (_, Kind::Reset, _, _) => Verdict::Drop,
        // It is for an earlier life of ours, and its sender should stop waiting for that.
        (_, _, Less, _) => Verdict::Reset,
        // It is for a later life of ours, or from an earlier one of theirs.
        (_, _, Greater, _) | (_, _, _, Less) => Verdict::Drop,
        // A first request, one that crossed ours, a reply, or data that overtook the reply.
        (Idle | Connecting, _, Equal, _) => Verdict::Open,
        // This includes a repeated or late request, which is answered again.
        (Open | Closing, _, Equal, Equal) => Verdict::Accept,
        (Open | Closing, _, Equal, Greater) => Verdict::Replace,
        // To reopen the same pair would deliver its data twice.
        (Closed, _, Equal, Equal) => Verdict::Reset,
        (Closed, _, Equal, Greater) => Verdict::Open,
    }
}
