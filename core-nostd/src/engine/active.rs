//! Messages of [`Context::ACTIVE`], which no receive matches. Each is offered to the engine's owner
//! once it is whole, so a sender that stalls part-way holds up nobody else's.

use super::request::{Marks, Request, Stage};
use super::state::{State, link};
use super::{Engine, Fabric, Probed};
use crate::Peer;
use crate::memory::{Foreign, ReceiveBuffer};
use crate::table::Storage;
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

impl<F: Fabric, S: Storage> Engine<F, S> {
    /// Lends a buffer for the next short active message, which spares it a copy.
    #[inline]
    pub fn await_active(&mut self, room: ReceiveBuffer) {
        self.state.active_room = room;
    }

    /// Whether any active message waits.
    #[inline]
    pub fn has_active(&self) -> bool {
        self.state.actives != 0
    }

    /// The oldest active message. Those of one peer come in the order that they were sent. It is
    /// `None` until [`Engine::next_reported`] has given the operations that ended before it came.
    #[inline(always)]
    pub fn next_active(&mut self) -> Option<Active> {
        let state = &self.state;
        let is_early = |index| state.requests[index].part > state.reports_taken;
        if state.active_landed.is_none() && state.active.first().is_some_and(is_early) {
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
        state.actives = state.actives.checked_sub(1)?;
        if let Some((source, tag, length)) = state.active_landed.take() {
            return Some(Active::Landed { source, tag, length });
        }
        let index = state.active.first()?;
        state.active.remove(&mut state.requests.entries, index, link);
        let Request { peer: source, tag, length, .. } = state.requests[index];
        Some(Active::Claimed(Probed { source, tag, length, handle: state.requests.handle(index) }))
    }
}

impl<S: Storage> State<S> {
    /// Puts a whole message in the lent buffer, if it fits and nothing is ahead of it.
    #[inline(always)]
    pub(super) fn land_active(&mut self, from: Peer, tag: u64, payload: Foreign<'_>) -> bool {
        let fits =
            self.actives == 0 && self.reported.is_empty() && payload.len() < self.active_room.len();
        if fits {
            core::mem::replace(&mut self.active_room, ReceiveBuffer::EMPTY).fill(payload);
            (self.active_landed, self.actives, self.progressed) =
                (Some((from, tag, payload.len())), 1, true);
            self.consume(from, payload.len() as u64);
        }
        fits
    }

    /// A message has all arrived, or been announced.
    pub(super) fn offer_if_active(&mut self, index: u32) {
        let request = &mut self.requests[index];
        if request.marks.contains(Marks::ACTIVE)
            && matches!(request.stage, Stage::Stashed | Stage::Noted)
        {
            (request.marks, request.part) = (request.marks - Marks::ACTIVE, self.reports_made);
            self.active.push(&mut self.requests.entries, index, link);
            self.actives += 1;
        }
    }
}
