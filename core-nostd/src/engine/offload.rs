//! Hands receives and accesses to a lane's card, and takes back what the card could not do.
//!
//! An access that a card refuses is done again in packets. So the target's engine has the last word, and
//! gives the same reason on every lane.

use super::origin::Verb;
use super::request::{Marks, Request, Stage};
use super::state::State;
use super::{Engine, Fabric, Transfer};
use crate::Peer;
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

    #[inline(always)]
    pub fn allows(self, verb: Verb) -> bool {
        self.unanswered == 0 && !if verb == Verb::Flush { self.asked } else { self.wrote }
    }
}

/// A buffer that is in one piece.
#[inline(always)]
fn whole(buffer: ReceiveBuffer) -> Option<Segment> {
    buffer.contiguous().map(|base| Segment { base, length: buffer.len() })
}

/// What a card would do for an access at `offset`, if it can.
#[inline(always)]
pub(super) fn transfer_for(
    verb: Verb,
    (window, offset): (Window, u64),
    buffer: ReceiveBuffer,
    update: Option<Update>,
) -> Option<Transfer> {
    let window = Window { address: window.address.wrapping_add(offset), ..window };
    let memory = || whole(buffer).filter(|memory| memory.length > 0);
    match verb {
        Verb::Put => Some(Transfer::Put(window, memory()?)),
        Verb::Get => Some(Transfer::Get(window, memory()?)),
        Verb::Flush => Some(Transfer::Flush),
        Verb::Describe => None,
        Verb::Update | Verb::Fetch => match update? {
            Update { code: Update::ADD, operand, .. } => Some(Transfer::Add(window, operand)),
            Update { code: Update::COMPARE_SWAP, operand, expected } => {
                Some(Transfer::CompareSwap(window, expected, operand))
            }
            _ => None,
        },
    }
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

    /// Offers the card a new access that has nothing to wait behind, so that it passes through no queue.
    #[inline(always)]
    pub(super) fn lend_at_once(&mut self, to: Peer, handle: Handle, transfer: Transfer) -> bool {
        let taken = self.fabric.transfer(to, handle, transfer);
        let request = &mut self.state.requests[handle.index()];
        if taken {
            request.stage = Stage::Lent;
        } else {
            request.marks -= Marks::WINDOW;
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
        let window = Window { address: region.address.get(), key: region.key.get() };
        let transfer = transfer_for(verb, (window, offset), buffer, Some(request.update()));
        let taken = self.hand_to_card(index, transfer);
        self.state.requests[index].marks.set(Marks::WINDOW, taken);
        taken
    }
}

impl<S: Storage> State<S> {
    #[inline(always)]
    pub(super) fn take_back(&mut self, handle: Handle, value: Option<u64>) {
        let Some(&Request { stage: Stage::Lent, marks, .. }) = self.requests.get(handle) else {
            return;
        };
        let index = handle.index();
        if let Some(value) = value.filter(|_| marks.contains(Marks::WINDOW)) {
            let request = &mut self.requests[index];
            (request.tag, request.stage) = (value, Stage::Ended);
            return self.conclude(index);
        }
        self.go_on_in_packets(index, value.is_some());
    }

    /// For a message that the card has read, or for anything that it has not done.
    #[inline(never)]
    fn go_on_in_packets(&mut self, index: u32, is_done: bool) {
        let Request { peer, marks, .. } = self.requests[index];
        self.progressed = true;
        match marks.contains(Marks::WINDOW) {
            false if is_done => self.finish_with_reply(index),
            false => self.shift(index, Stage::Pulling),
            true => {
                let Some(state) = self.peers.get_mut(peer) else { return };
                (self.requests[index].stage, self.requests[index].marks) =
                    (Stage::Asking, marks - Marks::WINDOW);
                self.requests.insert(&mut state.outbox, NONE, index);
                self.mark_busy(peer);
            }
        }
    }
}
