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

    /// As [`Engine::report`], for an operation that has yet to end. Its completion comes from
    /// [`Engine::next_tracked`], so that collectives have a queue apart from their owner's.
    pub fn track(&mut self, handle: Handle) {
        if self.is_pending(handle) {
            let marks = &mut self.state.requests[handle.index()].marks;
            *marks = (*marks - Marks::DETACHED) | Marks::REPORTED | Marks::TRACKED;
        }
    }

    /// The tracked operation that ended first. Its handle is stale from now on.
    #[inline]
    pub fn next_tracked(&mut self) -> Option<(Handle, Completion)> {
        let state = &mut self.state;
        let index = state.tracked.first()?;
        state.tracked.remove(&mut state.requests.entries, index, link);
        let ended = (state.requests.handle(index), state.requests[index].completion());
        state.requests.free(index);
        Some(ended)
    }

    /// Whether [`Engine::next_tracked`] has one.
    #[inline]
    pub fn has_tracked(&self) -> bool {
        !self.state.tracked.is_empty()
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
