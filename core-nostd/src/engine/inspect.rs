//! What an engine has done, and what it waits for.

use super::request::{Marks, Request, Stage};
use super::{Engine, Fabric};
use crate::Peer;
use crate::proto::Protocol;
use crate::table::{Handle, Storage};
use crate::tag::{Envelope, Pattern};

/// What has passed between an engine and one peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Messages sent, by each of [`Protocol::ALL`].
    pub sent: [u64; Protocol::ALL.len()],
    /// Their bytes.
    pub bytes_sent: u64,
    /// Messages that have begun to arrive.
    pub received: u64,
    /// Their bytes.
    pub bytes_received: u64,
    /// One-sided accesses asked of the peer.
    pub accesses: u64,
    /// The peer's accesses that were refused.
    pub denied: u32,
}

impl Traffic {
    #[inline(always)]
    pub(super) fn count_sent(&mut self, protocol: Protocol, bytes: u64) {
        self.sent[protocol as usize] += 1;
        self.bytes_sent = self.bytes_sent.wrapping_add(bytes);
    }

    #[inline(always)]
    pub(super) fn count_received(&mut self, bytes: u64) -> u64 {
        self.received += 1;
        self.bytes_received = self.bytes_received.wrapping_add(bytes);
        self.received
    }
}

/// Why an operation has not ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waiting {
    /// No message has matched this receive.
    Message(Pattern),
    /// The peer has not received the message of this tag.
    Receive(Peer, u64),
    /// The lane to the peer is full.
    Room(Peer),
    /// The peer has yet to send data or an answer.
    Answer(Peer),
}

impl<F: Fabric, S: Storage> Engine<F, S> {
    /// The counts for `peer`, unless nothing has passed.
    pub fn traffic(&self, peer: Peer) -> Option<&Traffic> {
        self.state.peers.get(peer).map(|peer| &peer.counters)
    }

    /// What an operation waits for, unless it has ended.
    pub fn waiting(&self, handle: Handle) -> Option<Waiting> {
        let &Request { stage, peer, tag, .. } = self.state.requests.get(handle)?;
        Some(match stage {
            stage if stage.is_settled() => return None,
            Stage::Posted => Waiting::Message(self.waits_for(handle)?),
            Stage::Announced | Stage::Writing => Waiting::Receive(peer, tag),
            stage if stage.is_outgoing() => Waiting::Room(peer),
            _ => Waiting::Answer(peer),
        })
    }

    /// The length of an operation's data, unless it is a receive that has matched nothing.
    pub fn length(&self, handle: Handle) -> Option<u64> {
        let request = self.state.requests.get(handle)?;
        (request.stage != Stage::Posted).then_some(request.length)
    }

    /// Whether an unexpected message is all here, so that its receive would end at once.
    pub fn has_arrived(&self, message: Handle) -> bool {
        let is_whole = |held: &Request| held.stage == Stage::Stashed && held.offset == held.length;
        self.state.requests.get(message).is_some_and(is_whole)
    }

    /// Every operation that has yet to end, and will then be [reported](Engine::report), with its word.
    pub fn pending_reports(&self) -> impl Iterator<Item = (Handle, usize)> {
        self.state.requests.indices().filter_map(|index| {
            let Request { stage, marks, word, .. } = self.state.requests[index];
            let is_reported = !stage.is_settled() && marks & Marks::WAKES == Marks::REPORTED;
            is_reported.then_some((self.state.requests.handle(index), word))
        })
    }

    /// Whether any message of `peer` waits for its receive.
    pub fn has_messages_from(&self, peer: Peer) -> bool {
        let mut all = self.state.requests.indices().map(|index| &self.state.requests[index]);
        all.any(|request| request.peer == peer && request.stage.is_unexpected())
    }

    /// The unexpected messages that `pattern` would accept but for their context, their source or
    /// their tag alone, oldest first, each with its length.
    pub fn near_misses(&self, pattern: Pattern) -> impl Iterator<Item = (Envelope, u64)> {
        let all = self.state.unexpected.iter().map(|index| {
            (self.state.unexpected.envelope(index), self.state.requests[index].length)
        });
        all.filter(move |(envelope, _)| pattern.differences(envelope) == 1)
    }
}
