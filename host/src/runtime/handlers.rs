//! Runs the user's callbacks: the handlers of active messages, and those that follow a promise.

use super::Driver;
use crate::memory;
use crate::sys::mapping::afford;
use sinew_core::Peer;
use sinew_core::active::{AGREE, Delivery, INLINE, Payload, REVOKE, payload_pattern};
use sinew_core::engine::{Active, End, Probed};
use sinew_core::table::Handle;
use sinew_core::wire::{Refusal, RendezvousDescriptor};
use std::collections::VecDeque;
use std::mem::{replace, take};

/// How many handlers run before the lanes are polled again.
const BURST: usize = 64;

/// It returns whether it keeps a long payload for later. If not, one that it has not begun to receive is refused.
pub(crate) type Handler = Box<dyn FnMut(Delivery<'_>) -> bool>;
/// Runs a promise's callback if its operation has ended, and returns whether it has.
type Callback = Box<dyn FnMut(&mut Driver) -> bool>;

enum Slot {
    Empty,
    Running,
    Ready(Handler),
}

/// A message that is being fetched, or is behind one of the same peer's.
struct Queued {
    from: Peer,
    tag: u64,
    length: usize,
    receive: Option<Handle>,
    bytes: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct ActiveMessages {
    handlers: Vec<Slot>,
    /// Lent to the engine, except while a handler reads it.
    room: Vec<u8>,
    queued: VecDeque<Queued>,
    pub callbacks: VecDeque<Callback>,
    /// How many `Worker`s there are. The handlers and callbacks go with the last.
    pub workers: usize,
    /// Callbacks do not run inside each other.
    pub(super) is_running: bool,
    /// The sender of the message whose handler is running.
    delivering: Option<Peer>,
    /// Whether handlers run only in [`Driver::run_handlers`].
    pub is_manual: bool,
    pub(super) panics: u64,
    pub(super) outgoing: Vec<u8>,
    pub(super) payloads_sent: u64,
}

impl ActiveMessages {
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.queued.is_empty() & self.callbacks.is_empty()
    }

    /// Whether a message of `peer` is queued, or is being handled.
    pub(super) fn involve(&self, peer: Peer) -> bool {
        self.queued.iter().any(|queued| queued.from == peer) || self.delivering == Some(peer)
    }
}

/// What a queued message of `length` bytes counts as against its sender's limit.
fn cost(length: usize) -> u64 {
    length.saturating_add(2 * size_of::<Queued>()) as u64
}

impl Driver {
    pub fn set_handler(&mut self, id: u16, handler: Option<Handler>) {
        let (ActiveMessages { room, handlers, .. }, id) = (&mut self.actives, usize::from(id));
        if room.capacity() == 0 {
            room.reserve_exact(INLINE);
            // SAFETY: it is left alone while the engine has it, and outlives the engine.
            self.engine.await_active(unsafe { memory::spare(room) });
        }
        handlers.resize_with(handlers.len().max(id + 1), || Slot::Empty);
        let old = replace(&mut handlers[id], handler.map_or(Slot::Empty, Slot::Ready));
        self.call_user(|| drop(old));
    }

    /// Drops the user's callbacks, which may refer to this very driver.
    pub fn drop_callbacks(&mut self) {
        let old = (take(&mut self.actives.handlers), take(&mut self.actives.callbacks));
        self.call_user(|| drop(old));
    }

    /// Tells the sender of a long payload that it will not be received, unless that has begun.
    pub fn refuse_payload(&mut self, from: Peer, descriptor: RendezvousDescriptor, why: Refusal) {
        self.disarm();
        self.engine.refuse(&payload_pattern(from, descriptor), why);
    }

    /// Returns whether any callback ran.
    #[inline(never)]
    pub(super) fn run_callbacks(&mut self) -> bool {
        !self.actives.is_manual && self.run_handlers()
    }

    /// Runs the callbacks that no reported completion is ahead of. Returns whether there were any.
    #[inline]
    pub fn run_handlers(&mut self) -> bool {
        if replace(&mut self.actives.is_running, true) {
            return false;
        }
        let mut progressed = false;
        for _ in 0..BURST {
            let Some(active) = self.engine.next_active() else { break };
            self.take_active(active);
            progressed = true;
            // That may be the end of a receive which the handler has started.
            if self.engine.has_reported() {
                break;
            }
        }
        progressed |= !self.actives.is_idle() && self.run_queued();
        self.actives.is_running = false;
        progressed
    }

    #[inline(always)]
    fn take_active(&mut self, active: Active) {
        match active {
            Active::Landed { source: from, tag, length, .. } => {
                let start = self.actives.room.as_ptr();
                // SAFETY: the engine has written that many bytes, and has the room again only after this use.
                let bytes = unsafe { std::slice::from_raw_parts(start, length) };
                if !self.actives.involve(from) {
                    self.deliver(from, tag, bytes);
                } else if let Ok(bytes) = memory::copy_of(bytes)
                    && self.charge(from, cost(length))
                {
                    let queued = Queued { from, tag, length, receive: None, bytes };
                    self.actives.queued.push_back(queued);
                } else {
                    self.peers.of(from).unhandled += 1;
                }
                // SAFETY: as in `set_handler`.
                self.engine.await_active(unsafe { memory::spare(&mut self.actives.room) });
            }
            Active::Claimed(Probed { source: from, tag, length, handle, .. }) => {
                let (mut bytes, length) = (Vec::<u8>::new(), length as usize);
                // Without room it ends as truncated, and is counted.
                if self.charge(from, cost(length)) && (length < 1 << 30 || afford(length).is_ok()) {
                    memory::make_room(&mut bytes, length);
                }
                // SAFETY: the vector is kept, untouched, until the receive has ended.
                self.engine.receive_claimed(handle, unsafe { memory::spare(&mut bytes) });
                let queued = Queued { from, tag, length, receive: Some(handle), bytes };
                if self.engine.is_pending(handle) || self.actives.involve(from) {
                    self.actives.queued.push_back(queued);
                } else {
                    self.deliver_queued(queued);
                }
            }
        }
    }

    /// Whether a queued message is ready for its handler.
    pub fn has_whole_message(&self) -> bool {
        self.next_whole(0, &mut Vec::new()).is_some()
    }

    /// The place of the first such message from `start` on. `held_up` gains the senders of those before it.
    fn next_whole(&self, start: usize, held_up: &mut Vec<Peer>) -> Option<usize> {
        (start..self.actives.queued.len()).find(|&place| {
            let Queued { from, receive, .. } = self.actives.queued[place];
            if receive.is_some_and(|it| self.engine.is_pending(it)) && !held_up.contains(&from) {
                held_up.push(from);
            }
            !held_up.contains(&from)
        })
    }

    fn run_queued(&mut self) -> bool {
        let (mut held_up, mut start, mut progressed) = (Vec::new(), 0, false);
        while !self.engine.has_reported()
            && let Some(place) = self.next_whole(start, &mut held_up)
            && let Some(queued) = self.actives.queued.remove(place)
        {
            self.deliver_queued(queued);
            (start, progressed) = (place, true);
        }
        for _ in 0..self.actives.callbacks.len() {
            let Some(mut callback) = self.actives.callbacks.pop_front() else { break };
            match callback(self) {
                true => progressed = true,
                false => self.actives.callbacks.push_back(callback),
            }
        }
        progressed
    }

    /// Its receive, if it has one, must have ended.
    fn deliver_queued(&mut self, Queued { from, tag, length, receive, bytes }: Queued) {
        self.engine.release(from, cost(length));
        let ended = receive.and_then(|receive| self.engine.take(receive));
        if ended.is_none_or(|completion| completion.end == End::Done) {
            // SAFETY: that many bytes have been written there.
            self.deliver(from, tag, unsafe { std::slice::from_raw_parts(bytes.as_ptr(), length) });
        } else {
            self.peers.of(from).unhandled += 1;
        }
    }

    #[inline(always)]
    pub fn run_callback(&mut self, what: &str, callback: impl FnOnce()) {
        if self.call_user(callback).is_none() {
            self.actives.panics += 1;
            self.context.log.warn(format_args!("{what} panicked; the worker goes on"));
        }
    }

    #[inline(always)]
    fn deliver(&mut self, from: Peer, tag: u64, bytes: &[u8]) {
        let Some(delivery) = Delivery::parse(from, tag, bytes) else {
            let is_taken = tag == REVOKE && self.take_revocation(from, bytes)
                || tag == AGREE && self.take_agreement_message(from, bytes);
            if !is_taken {
                self.peers.of(from).unhandled += 1;
            }
            return;
        };
        let (id, mut keeps, mut refusal) = (usize::from(delivery.id), false, Refusal::UNHANDLED);
        let slot = self.actives.handlers.get_mut(id).filter(|slot| matches!(slot, Slot::Ready(_)));
        let mut taken = slot.map(|slot| replace(slot, Slot::Running));
        if let Some(Slot::Ready(handler)) = &mut taken {
            // The handler may drop the last endpoint, and the number must still be this peer's after that.
            (self.actives.delivering, refusal) = (Some(from), Refusal::DECLINED);
            self.run_callback("an active message's handler", || keeps = handler(delivery));
        } else {
            self.peers.of(from).unhandled += 1;
        }
        if let (Payload::Waiting(descriptor), false) = (delivery.payload, keeps) {
            self.refuse_payload(from, descriptor, refusal);
        }
        self.actives.delivering = None;
        match (self.actives.handlers.get_mut(id), taken) {
            (Some(slot @ Slot::Running), Some(handler)) => *slot = handler,
            (_, replaced) => _ = self.call_user(|| drop(replaced)),
        }
    }
}
