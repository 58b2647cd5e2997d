//! What an engine has done, and what it waits for.

use super::request::{Request, Stage};
use super::state::State;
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
    pub(super) fn count_received(&mut self, bytes: u64) {
        self.received += 1;
        self.bytes_received = self.bytes_received.wrapping_add(bytes);
    }
}

/// Why an operation has not ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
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

impl<S: Storage> State<S> {
    #[inline(always)]
    pub(super) fn count_received(&mut self, from: Peer, bytes: u64) {
        if let Some(peer) = self.peers.get_mut(from) {
            peer.counters.count_received(bytes);
        }
    }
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
            Stage::Ended | Stage::Stashed | Stage::Noted => return None,
            Stage::Posted => Waiting::Message(self.waits_for(handle)?),
            Stage::Announced | Stage::Writing => Waiting::Receive(peer, tag),
            stage if stage.is_outgoing() => Waiting::Room(peer),
            _ => Waiting::Answer(peer),
        })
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
