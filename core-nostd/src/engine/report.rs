//! A queue of the operations that have ended, for an owner that has too many to test each.

use super::request::{End, Marks, Stage};
use super::{Completion, Engine, Fabric};
use crate::table::{Full, Handle, List, Storage};

#[derive(Default)]
pub(super) struct Reports {
    pub ended: List,
    /// How many requests have ever joined that list, and how many have left it.
    pub made: u64,
    pub taken: u64,
    /// The transfers of parked collectives that have ended.
    pub woken: List,
}

impl<F: Fabric, S: Storage> Engine<F, S> {
    /// Has an operation's completion come from [`Engine::next_reported`] with `word`, and no longer from
    /// [`Engine::take`]. If it has ended already, that is returned in place of this.
    #[inline]
    pub fn report(&mut self, handle: Handle, word: usize) -> Option<Completion> {
        if self.state.requests.get(handle)?.stage == Stage::Ended {
            return self.take(handle);
        }
        let request = &mut self.state.requests[handle.index()];
        (request.marks, request.word) = ((request.marks - Marks::DETACHED) | Marks::REPORTED, word);
        None
    }

    /// Has [`Engine::next_reported`] give a completion of the owner's own, after all that has happened so far.
    #[inline]
    pub fn report_ended(&mut self, ended: Completion, word: usize) -> Result<(), Full> {
        let Completion { end, peer, tag, length, kept } = ended;
        let (handle, request) = self.state.request(peer)?;
        (request.marks, request.end, request.word) = (Marks::REPORTED, end, word);
        (request.tag, request.length, request.part) = (tag, length, kept);
        self.state.pass_on(handle.index());
        Ok(())
    }

    /// Whether [`Engine::next_reported`] has one.
    #[inline]
    pub fn has_reported(&self) -> bool {
        !self.state.reports.ended.is_empty()
    }

    /// The word and the completion of the reported operation that ended first. Its handle is stale from now on.
    #[inline]
    pub fn next_reported(&mut self) -> Option<(usize, Completion)> {
        let index = self.state.requests.pop(&mut self.state.reports.ended)?;
        self.state.reports.taken += 1;
        let request = self.state.requests.free(index);
        Some((request.word, request.completion()))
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
        !self.state.reports.woken.is_empty()
    }

    /// The index of such an operation, whose completion can be taken from now on.
    #[inline]
    pub(crate) fn next_woken(&mut self) -> Option<u32> {
        let index = self.state.requests.pop(&mut self.state.reports.woken)?;
        self.state.requests[index].marks -= Marks::WAKES;
        Some(index)
    }

    /// Cancels a receive that has not been matched, and forgets it. Returns `false`, and changes
    /// nothing, for any other operation.
    pub fn retract(&mut self, handle: Handle) -> bool {
        let is_posted = self.waits_for(handle).is_some();
        if is_posted {
            self.state.requests[handle.index()].marks = Marks::DETACHED;
            self.state.finish_as(handle.index(), End::Cancelled);
        }
        is_posted
    }
}
