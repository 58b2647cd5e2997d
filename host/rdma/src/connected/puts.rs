//! Counts the puts that land here over DC, so that none is written again after a port has failed.
//!
//! An RC queue pair knows how far its one peer has come, but a DC target serves all. So there each write has an
//! immediate that names its sender. The card completes a receive for it if and only if all its bytes have landed.
//!
//! These receives have no buffers, and a target and a queue of their own, so they need no credits. If they run out,
//! the sender's card tries again until a poll or the progress thread has posted them anew.

use super::Connected;
use super::flows::{RailQueues, Target};
use sinew_core::wire::{Gate, put_mark, sender_of_put};
use sinew_hw::verbs::{Error, Receives};
use sinew_hw::{Completion, Slice};

/// How many puts may land between two polls.
pub const UNCOUNTED: u16 = 1024;

/// Where the peers' accesses end.
pub struct AccessTarget {
    target: Target,
    receives: Receives,
}

impl AccessTarget {
    pub fn new(queues: &RailQueues) -> Result<AccessTarget, Error> {
        let receives = Receives::shared(&queues.completions, UNCOUNTED)?;
        let target = Target::new(&queues.rail, &queues.completions, &receives)?;
        let mut new = AccessTarget { target, receives };
        new.post(UNCOUNTED);
        Ok(new)
    }

    #[inline(always)]
    pub fn gate(&self) -> Gate {
        self.target.gate
    }

    /// Whether a completion is of one of its receives.
    #[inline(always)]
    pub fn has(&self, completion: &Completion) -> bool {
        completion.qp == self.target.gate.qp.get()
    }

    fn post(&mut self, count: u16) {
        // SAFETY: they give the card no memory.
        unsafe { self.receives.post((0..count).map(|_| (0, Slice::END))) };
    }
}

impl Connected {
    /// Takes a completion of the access target's.
    #[inline(never)]
    pub(super) fn count_put(&mut self, completion: &Completion) {
        let Some(target) = &mut self.access_target else { return };
        // SAFETY: it is this queue's completion.
        if unsafe { target.receives.take(completion.mark) }.is_some() {
            target.post(1);
        }
        let (mark, from) = (completion.immediate, sender_of_put(completion.immediate));
        if let Some(state) = self.connections.get(from).filter(|_| completion.outcome.is_ok())
            && state.wire_up.our_ticket.is_some_and(|ticket| put_mark(ticket, from) == mark)
        {
            state.puts_landed = state.puts_landed.wrapping_add(1);
        }
    }
}
