//! Hands receives and accesses to a lane's card, and takes back what the card could not do.
//!
//! An access that a card refuses is done again in packets. So the target's engine has the last word, and
//! gives the same reason on every lane.

use super::origin::Verb;
use super::request::{Marks, Request, Stage};
use super::state::State;
use super::{Engine, Fabric, Transfer};
use crate::access::{Update, Window};
use crate::memory::{ReceiveBuffer, Segment};
use crate::table::{Handle, NONE, Storage};

/// The accesses that have gone to a peer in packets. Its engine does those when it comes to them, so the
/// card's must not overtake them.
#[derive(Clone, Copy, Default)]
pub(super) struct Packeted {
    /// Fetches and flushes that have not been answered.
    unanswered: u16,
    /// Whether there has been any access since the last flush, and any that writes and has no answer.
    asked: bool,
    wrote: bool,
}

impl Packeted {
    pub fn note(&mut self, verb: Verb) {
        match verb {
            Verb::Describe => {}
            Verb::Get => self.asked = true,
            Verb::Put | Verb::Update => (self.asked, self.wrote) = (true, true),
            Verb::Fetch => self.unanswered = self.unanswered.saturating_add(1),
            Verb::Flush => {
                self.note(Verb::Fetch);
                (self.asked, self.wrote) = (false, false);
            }
        }
    }

    /// A count that has overflowed stays so, and keeps the peer on packets.
    pub fn note_answer(&mut self, verb: Verb) {
        if matches!(verb, Verb::Fetch | Verb::Flush) && self.unanswered != u16::MAX {
            self.unanswered = self.unanswered.saturating_sub(1);
        }
    }

    fn allows(self, verb: Verb) -> bool {
        self.unanswered == 0 && !if verb == Verb::Flush { self.asked } else { self.wrote }
    }
}

/// A buffer that is in one piece.
fn whole(mut buffer: ReceiveBuffer) -> Option<Segment> {
    buffer.contiguous().map(|_| buffer.piece(usize::MAX))
}

impl<F: Fabric, S: Storage> Engine<F, S> {
    fn hand_to_card(&mut self, index: u32, transfer: Option<Transfer>) -> bool {
        let (peer, handle) = (self.state.requests[index].peer, self.state.requests.handle(index));
        let taken = transfer.is_some_and(|transfer| self.fabric.transfer(peer, handle, transfer));
        if taken {
            self.state.shift(index, Stage::Lent);
        }
        taken
    }

    /// Returns whether the card has taken a receive of an announced message.
    pub(super) fn offload_receive(&mut self, index: u32) -> bool {
        let Request { region, buffer, .. } = self.state.requests[index];
        self.hand_to_card(index, whole(buffer).map(|memory| Transfer::Pull(region, memory)))
    }

    /// Returns whether the card has taken an access. It is asked only once.
    pub(super) fn offload_access(&mut self, index: u32) -> bool {
        let request @ Request { verb, peer, marks, region, offset, buffer, .. } =
            self.state.requests[index];
        if !marks.contains(Marks::WINDOW)
            || self.state.peers.get(peer).is_none_or(|peer| !peer.packeted.allows(verb))
        {
            return false;
        }
        let window =
            Window { address: region.address.get().wrapping_add(offset), key: region.key.get() };
        let memory = whole(buffer).filter(|memory| memory.length > 0);
        let Update { code, operand, expected } = request.update();
        let transfer = match (verb, code) {
            (Verb::Put, _) => memory.map(|memory| Transfer::Put(window, memory)),
            (Verb::Get, _) => memory.map(|memory| Transfer::Get(window, memory)),
            (Verb::Flush, _) => Some(Transfer::Flush),
            (Verb::Describe, _) => None,
            (_, Update::ADD) => Some(Transfer::Add(window, operand)),
            (_, Update::COMPARE_SWAP) => Some(Transfer::CompareSwap(window, expected, operand)),
            _ => None,
        };
        let taken = self.hand_to_card(index, transfer);
        self.state.requests[index].marks.set(Marks::WINDOW, taken);
        taken
    }
}

impl<S: Storage> State<S> {
    pub(super) fn take_back(&mut self, handle: Handle, value: Option<u64>) {
        let Some(&Request { stage: Stage::Lent, peer, marks, .. }) = self.requests.get(handle)
        else {
            return;
        };
        let index = handle.index();
        self.progressed = true;
        match (marks.contains(Marks::WINDOW), value) {
            (false, Some(_)) => self.finish_with_reply(index),
            (false, None) => self.shift(index, Stage::Pulling),
            (true, Some(value)) => {
                self.requests[index].tag = value;
                self.finish(index);
            }
            (true, None) => {
                let Some(state) = self.peers.get_mut(peer) else { return };
                (self.requests[index].stage, self.requests[index].marks) =
                    (Stage::Asking, marks - Marks::WINDOW);
                self.requests.insert(&mut state.outbox, NONE, index);
                self.mark_busy(peer);
            }
        }
    }
}
