//! A queue of the operations that have ended, for an owner that has too many to ask after each.

use super::request::{End, Marks, Stage};
use super::state::link;
use super::{Completion, Engine, Fabric};
use crate::table::{Full, Handle, Storage};

impl<F: Fabric, S: Storage> Engine<F, S> {
    /// Has an operation's completion come from [`Engine::next_reported`] with `word`, and no longer from
    /// [`Engine::take`]. If it has ended already, that is returned in place of this.
    #[inline]
    pub fn report(&mut self, handle: Handle, word: usize) -> Option<Completion> {
        let ended = self.take(handle);
        if ended.is_none() && self.is_pending(handle) {
            let request = &mut self.state.requests[handle.index()];
            (request.marks, request.word) =
                ((request.marks - Marks::DETACHED) | Marks::REPORTED, word);
        }
        ended
    }

    /// Has [`Engine::next_reported`] give a completion of the owner's own, after all that has happened so far.
    #[inline]
    pub fn report_ended(
        &mut self,
        Completion { end, peer, tag, length, kept }: Completion,
        word: usize,
    ) -> Result<(), Full> {
        let (handle, request) = self.state.request(peer)?;
        (request.marks, request.end, request.word) = (Marks::REPORTED, end, word);
        (request.tag, request.length, request.part) = (tag, length, kept);
        self.state.pass_on(handle.index());
        Ok(())
    }

    /// Whether [`Engine::next_reported`] has one.
    #[inline]
    pub fn has_reported(&self) -> bool {
        !self.state.reported.is_empty()
    }

    /// The word and the completion of the reported operation that ended first. Its handle is stale from now on.
    #[inline]
    pub fn next_reported(&mut self) -> Option<(usize, Completion)> {
        let state = &mut self.state;
        let index = state.reported.first()?;
        state.reported.remove(&mut state.requests.entries, index, link);
        let ended = (state.requests[index].word, state.requests[index].completion());
        state.requests.free(index);
        state.reports_taken += 1;
        Some(ended)
    }

    /// Has [`Engine::next_woken`] name an operation when it ends. Returns `false` if it has ended.
    pub(crate) fn wake_on_end(&mut self, handle: Handle) -> bool {
        let is_pending = self.is_pending(handle);
        if is_pending {
            self.state.requests[handle.index()].marks |= Marks::WAKES;
        }
        is_pending
    }

    /// Whether an operation of a parked collective has ended.
    #[inline]
    pub fn has_woken(&self) -> bool {
        !self.state.woken.is_empty()
    }

    /// The index of such an operation, whose completion can be taken from now on.
    #[inline]
    pub(crate) fn next_woken(&mut self) -> Option<u32> {
        let index = self.state.woken.first()?;
        self.state.woken.remove(&mut self.state.requests.entries, index, link);
        self.state.requests[index].marks -= Marks::WAKES;
        Some(index)
    }

    /// Cancels a receive that has not been matched, and forgets it. Returns `false`, and changes
    /// nothing, for any other operation.
    pub fn retract(&mut self, handle: Handle) -> bool {
        let is_posted =
            self.state.requests.get(handle).is_some_and(|request| request.stage == Stage::Posted);
        if is_posted {
            self.state.requests[handle.index()].marks = Marks::DETACHED;
            self.state.finish_as(handle.index(), End::Cancelled);
        }
        is_posted
    }
}
