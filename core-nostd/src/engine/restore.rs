//! Giving up a receive without losing the message that it has matched.
//!
//! The receive runs on into its old buffer, which a request at [`Stage::Kept`] remembers. A second request
//! stands for the message in the unexpected queue. Whoever receives that is given a copy from the old
//! buffer, and the old receive's outcome.

use super::request::{End, Marks, Request, Stage};
use super::state::State;
use super::{Completion, Engine, Fabric};
use crate::Context;
use crate::memory::ReceiveBuffer;
use crate::table::{Full, Handle, NONE, Storage};
use crate::tag::Envelope;

/// What became of a receive that was given up. Its own handle must not be used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GivenUp {
    /// Its buffer is free, and any message that it had matched can be received again.
    Released,
    /// The same, but its buffer is in use for as long as [`Engine::is_pending`] says so of this handle.
    Kept(Handle),
    /// It had ended like this without matching any. Its buffer is free.
    Unmatched(Completion),
}

impl<F: Fabric, S: Storage> Engine<F, S> {
    /// Gives up a receive whose completion has not been taken. A message that it has matched goes to
    /// the next receive that accepts it, in its old place among its sender's. `context` and `buffer` are
    /// what the receive was started with. After an error nothing has changed.
    pub fn give_up(
        &mut self,
        receive: Handle,
        context: Context,
        buffer: ReceiveBuffer,
    ) -> Result<GivenUp, Full> {
        let Some(&Request { stage, peer, tag, length, arrival, remote, .. }) =
            self.state.requests.get(receive)
        else {
            return Ok(GivenUp::Released);
        };
        if self.retract(receive) {
            return Ok(GivenUp::Released);
        }
        if arrival == 0 {
            return Ok(self.take(receive).map_or(GivenUp::Released, GivenUp::Unmatched));
        }
        let (state, envelope) = (&mut self.state, Envelope { context, source: peer, tag });
        state.requests.reserve(2)?;
        let waiting = state.posted.find(&envelope);
        let message = match waiting {
            Some(index) => index,
            None => state.queue_again(envelope, arrival)?,
        };
        let (kept, outcome) = if stage == Stage::Following {
            // Nothing has been written to its buffer.
            state.requests[receive.index()].marks = Marks::DETACHED;
            state.finish(receive.index());
            (remote, GivenUp::Released)
        } else {
            let (kept, request) = state.request(peer)?;
            (request.stage, request.buffer, request.remote) = (Stage::Kept, buffer, receive);
            (kept, GivenUp::Kept(kept))
        };
        let request = &mut state.requests[message];
        (request.peer, request.tag, request.length) = (peer, tag, length);
        (request.arrival, request.remote) = (arrival, kept);
        if waiting.is_some() {
            state.follow(message);
        }
        Ok(outcome)
    }
}

impl<S: Storage> State<S> {
    /// A new record in the unexpected queue, ahead of all that its sender sent later.
    fn queue_again(&mut self, envelope: Envelope, arrival: u64) -> Result<u32, Full> {
        let is_later = |&index: &u32| {
            self.requests[index].peer == envelope.source && self.requests[index].arrival > arrival
        };
        let next = self.unexpected.iter().find(is_later);
        let index = self.request(envelope.source)?.0.index();
        self.list_unexpected(index, envelope)?;
        if let Some(next) = next {
            self.unexpected.move_before(index, next);
        }
        self.requests[index].stage = Stage::Restored;
        Ok(index)
    }

    /// A receive has matched a message that was given up.
    #[cold]
    pub(super) fn follow(&mut self, index: u32) {
        self.requests[index].fit();
        self.shift(index, Stage::Following);
        self.hand_over(index);
    }

    /// Ends those receives whose messages have all arrived in their old buffers.
    #[cold]
    pub(super) fn hand_over_all(&mut self) {
        let mut index = self.queues.following.head;
        while index != NONE {
            let next = self.requests.link(index).next;
            self.hand_over(index);
            index = next;
        }
    }

    fn hand_over(&mut self, index: u32) {
        let kept = self.requests[self.requests[index].remote.index()];
        let old = self.requests[kept.remote.index()];
        if old.stage != Stage::Ended {
            return;
        }
        let request = &mut self.requests[index];
        let arrived = kept.buffer.as_source().first(old.length as usize);
        match old.end {
            End::Done | End::Truncated if !arrived.deliver(request.buffer) => {
                request.end = End::Unpacked
            }
            End::Done => {}
            End::Truncated if request.part > old.part => request.end = End::Unpacked,
            end => (request.end, request.part) = (end, request.part.min(old.part)),
        }
        self.drop_kept(index);
        self.finish(index);
    }

    /// Frees what a message that was given up refers to. Its old receive must have ended.
    pub(super) fn drop_kept(&mut self, message: u32) {
        let kept = self.requests[message].remote.index();
        self.requests.free(self.requests[kept].remote.index());
        self.requests[kept].stage = Stage::Ended;
        self.requests.free(kept);
    }
}
