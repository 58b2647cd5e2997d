//! One-sided access, at the side that asks for it. It shares each peer's queue with messages, so
//! the target acts on everything in the order that it was started.

use super::inbox::require;
use super::offload::transfer_for;
use super::request::{End, Marks, Request, Stage};
use super::state::State;
use super::{Engine, Fabric};
use crate::Peer;
use crate::access::{Denial, Key, Update, Window};
use crate::memory::{ReceiveBuffer, SendBuffer};
use crate::table::{Full, Handle, NONE, Storage};
use crate::wire::{Answer, Describe, Flags, Flush, Get, Malformed, Modify, Put, Region};

/// What to do to a peer's memory. A value that comes back is in [`Completion::tag`](super::Completion::tag).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Ask {
    /// Writes at an offset. It ends when its data has left; the next flush reports a refusal.
    Put(Key, u64, SendBuffer),
    /// Reads from an offset.
    Get(Key, u64, ReceiveBuffer),
    /// Changes the word at an offset. It ends as a put does.
    Update(Key, u64, Update),
    /// The same, but it ends with the word's earlier value.
    Fetch(Key, u64, Update),
    /// Ends with the region's [`Grant`](crate::access::Grant), after [`Fabric::share`] at the target.
    Describe(Key),
    /// The same as [`Engine::flush`] of [`Flush::Accesses`](super::Flush::Accesses).
    Flush,
}

/// What a request in [`Stage::Asking`] is to send.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Verb {
    Put,
    Get,
    Update,
    Fetch,
    Describe,
    #[default]
    Flush,
}

impl<F: Fabric, S: Storage> Engine<F, S> {
    /// Starts a one-sided access. The peer's engine does it when it next makes progress.
    pub fn ask(&mut self, to: Peer, ask: Ask) -> Result<Handle, Full> {
        self.ask_through(to, ask, None)
    }

    /// As [`Engine::ask`], but the lane's card does it if it can. `window` is from the region's
    /// [description](super::Completion::window), and the access must be one that its grant allows.
    #[inline(always)]
    pub fn ask_through(
        &mut self,
        to: Peer,
        ask: Ask,
        window: Option<Window>,
    ) -> Result<Handle, Full> {
        let nothing = ReceiveBuffer::EMPTY;
        let (verb, key, offset, buffer, update) = match ask {
            Ask::Put(key, offset, data) => {
                // SAFETY: no stage of a put writes through its buffer.
                (Verb::Put, key, offset, unsafe { ReceiveBuffer::holding(data) }, None)
            }
            Ask::Get(key, offset, room) => (Verb::Get, key, offset, room, None),
            Ask::Update(key, offset, update) => (Verb::Update, key, offset, nothing, Some(update)),
            Ask::Fetch(key, offset, update) => (Verb::Fetch, key, offset, nothing, Some(update)),
            Ask::Describe(key) => (Verb::Describe, key, 0, nothing, None),
            Ask::Flush => return self.flush(to, super::Flush::Accesses),
        };
        let peer = self.state.peer(to)?;
        let is_access = verb != Verb::Describe;
        peer.counters.accesses += u64::from(is_access);
        peer.order.has_accessed |= is_access;
        let bytes = match verb {
            Verb::Get => &mut peer.counters.bytes_received,
            _ => &mut peer.counters.bytes_sent,
        };
        *bytes = bytes.wrapping_add(buffer.len() as u64);
        let is_next = peer.is_open() && peer.packeted.allows(verb);
        let (handle, request) = self.state.request(to)?;
        (request.verb, request.ticket, request.tag) = (verb, key.index, key.secret);
        (request.offset, request.length, request.buffer) = (offset, buffer.len() as u64, buffer);
        request.marks.set(Marks::WINDOW, window.is_some());
        (request.part, request.end) = (0, End::Done);
        if let Some(Window { address, key }) = window {
            request.region =
                Region { address: address.into(), key: key.into(), ..Region::default() };
        }
        if let Some(update) = update {
            (request.slot, request.part, request.remote) =
                (update.code.into(), update.operand, Handle(update.expected));
        }
        if let Some(window) = window.filter(|_| is_next)
            && let Some(transfer) = transfer_for(verb, (window, offset), buffer, update)
            && self.lend_at_once(to, handle, transfer)
        {
            return Ok(handle);
        }
        Ok(self.start(handle, to, Stage::Asking))
    }

    /// Sends the first packet of an access. Returns `false` if the lane has no room.
    pub(super) fn send_ask(&mut self, index: u32) -> bool {
        if self.offload_access(index) {
            return true;
        }
        let handle = self.state.requests.handle(index);
        let request = self.state.requests[index];
        let Request { verb, peer, ticket: key, tag: secret, offset, length, .. } = request;
        let Update { code, operand, expected } = request.update();
        let modify = |answered| {
            Modify::new(key, secret, offset, operand, expected, answered)
                .with(Flags::from_bits_retain(code))
        };
        let sent = match verb {
            Verb::Put => self.fragment(index, &Put::new(key, secret, offset, length)),
            Verb::Get => self.control(peer, &Get::new(key, secret, offset, length, handle)),
            Verb::Update => self.control(peer, &modify(Handle::NONE)),
            Verb::Fetch => self.control(peer, &modify(handle)),
            Verb::Describe => self.control(peer, &Describe::new(key, secret, handle)),
            Verb::Flush => self.control(peer, &Flush::new(0, handle)),
        };
        let (true, Some(state)) = (sent, self.state.peers.get_mut(peer)) else { return false };
        state.packeted.note(verb);
        match verb {
            // `fragment` has moved it on.
            Verb::Put => {}
            Verb::Update => self.state.finish(index),
            _ => {
                self.fabric.expect(peer);
                self.state
                    .shift(index, if verb == Verb::Get { Stage::Pulled } else { Stage::Asked });
            }
        }
        true
    }
}

impl Request {
    pub(super) fn update(&self) -> Update {
        Update { code: self.slot as u8, operand: self.part, expected: self.remote.0 }
    }
}

impl<S: Storage> State<S> {
    /// An answer ends an access, or cuts short the data of a get, a message or a put.
    pub(super) fn take_answer(&mut self, from: Peer, header: &Answer) -> Result<(), Malformed> {
        let end = match header.lead.argument() {
            0 => End::Done,
            code => Denial::from_code(code).map_or(End::Aborted, End::Denied),
        };
        if header.request.get() == Handle::NONE.0 {
            let peer = self.peers.get_mut(from).ok_or(Malformed)?;
            let put = self.requests.at(peer.assembling).ok_or(Malformed)?;
            require(put.marks.contains(Marks::TARGET))?;
            let index = core::mem::replace(&mut peer.assembling, NONE);
            self.finish(index);
            return Ok(());
        }
        let index = self.owned(from, header.request.get()).ok_or(Malformed)?;
        let is_cut_short =
            end != End::Done && self.taken_early(from, header.request.get()).is_some();
        let request = &mut self.requests[index];
        match request.stage {
            Stage::Stashed if is_cut_short => {
                (request.marks, request.end) = (request.marks | Marks::STRANDED, end);
                return Ok(());
            }
            Stage::Assembling if is_cut_short => {}
            Stage::Asked => {
                request.tag = header.value.get();
                if request.verb == Verb::Describe {
                    (request.length, request.part) = (header.address.get(), header.key.get());
                }
                self.peers.get_mut(from).ok_or(Malformed)?.packeted.note_answer(request.verb);
            }
            Stage::Pulled if end != End::Done || request.buffer.is_empty() => {}
            _ => return Err(Malformed),
        }
        self.finish_as(index, end);
        Ok(())
    }
}
