//! Messages of [`Context::ACTIVE`], which no receive matches. Each is offered to the engine's owner
//! once it is whole, so a sender that stalls part-way holds up nobody else's.

use super::request::{Marks, Request, Stage};
use super::state::State;
use super::{Engine, Fabric, Probed};
use crate::Peer;
use crate::memory::{Foreign, ReceiveBuffer};
use crate::table::{List, Storage};
use crate::tag::Pattern;
use crate::wire::{Flags, Refusal};

/// An active message.
#[derive(Clone, Copy, Debug)]
pub enum Active {
    /// It is at the start of the buffer that was given to [`Engine::await_active`], which the
    /// engine has now let go of.
    #[non_exhaustive]
    Landed {
        /// Who sent it.
        source: Peer,
        /// Its tag.
        tag: u64,
        /// Its length.
        length: usize,
    },
    /// It is to be taken with [`Engine::receive_claimed`], which ends at once unless it was only announced.
    Claimed(Probed),
}

/// The active messages that wait: one that has landed in `room`, and then those that are claimed.
#[derive(Default)]
pub(super) struct Actives {
    count: u32,
    room: ReceiveBuffer,
    landed: Option<(Peer, u64, usize)>,
    claimed: List,
}

impl<F: Fabric, S: Storage> Engine<F, S> {
    /// Lends a buffer for the next short active message, which spares it a copy.
    #[inline]
    pub fn await_active(&mut self, room: ReceiveBuffer) {
        self.state.actives.room = room;
    }

    /// Whether any active message waits.
    #[inline]
    pub fn has_active(&self) -> bool {
        self.state.actives.count != 0
    }

    /// The oldest active message. Those of one peer come in the order that they were sent. It is
    /// `None` until [`Engine::next_reported`] has given the operations that ended before it came.
    #[inline(always)]
    pub fn next_active(&mut self) -> Option<Active> {
        let state = &self.state;
        let is_early = |index| state.requests[index].part > state.reports.taken;
        if state.actives.landed.is_none() && state.actives.claimed.first().is_some_and(is_early) {
            return None;
        }
        self.oldest_active()
    }

    /// Tells the sender of a long payload, at once, that it will not be received. `pattern` is what
    /// its receive would have been.
    pub fn refuse(&mut self, pattern: &Pattern, why: Refusal) {
        let Some(index) = self.state.unexpected.find(pattern) else { return };
        let Request { stage, marks, peer, .. } = self.state.requests[index];
        if stage == Stage::Noted && !marks.contains(Marks::STRANDED) {
            self.state.refuse(index, Flags::REFUSED, why.0.into());
            self.flush_peer(peer);
        } else {
            self.state.accept(index, ReceiveBuffer::EMPTY);
            self.detach(self.state.requests.handle(index));
        }
    }

    #[inline(always)]
    pub(super) fn oldest_active(&mut self) -> Option<Active> {
        let state = &mut self.state;
        state.actives.count = state.actives.count.checked_sub(1)?;
        if let Some((source, tag, length)) = state.actives.landed.take() {
            return Some(Active::Landed { source, tag, length });
        }
        let index = state.requests.pop(&mut state.actives.claimed)?;
        let Request { peer: source, tag, length, .. } = state.requests[index];
        Some(Active::Claimed(Probed { source, tag, length, handle: state.requests.handle(index) }))
    }
}

impl<S: Storage> State<S> {
    /// Puts a whole message in the lent buffer, if it fits and nothing is ahead of it.
    #[inline(always)]
    pub(super) fn land_active(&mut self, from: Peer, tag: u64, payload: Foreign<'_>) -> bool {
        let (actives, length) = (&mut self.actives, payload.len());
        let fits =
            actives.count == 0 && self.reports.ended.is_empty() && length < actives.room.len();
        let Some(peer) = self.peers.get_mut(from).filter(|peer| fits && peer.fault.is_none())
        else {
            return false;
        };
        core::mem::take(&mut actives.room).fill(payload);
        (actives.landed, actives.count, self.progressed) = (Some((from, tag, length)), 1, true);
        peer.counters.count_received(length as u64);
        if peer.refund(length as u64) {
            self.mark_busy(from);
        }
        true
    }

    /// A message has all arrived, or been announced.
    pub(super) fn offer_if_active(&mut self, index: u32) {
        let request = &mut self.requests[index];
        if request.marks.contains(Marks::ACTIVE)
            && matches!(request.stage, Stage::Stashed | Stage::Noted)
        {
            (request.marks, request.part) = (request.marks - Marks::ACTIVE, self.reports.made);
            self.requests.push(&mut self.actives.claimed, index);
            self.actives.count += 1;
        }
    }
}
