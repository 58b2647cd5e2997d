//! One-sided access, at the side that owns the memory. Each access is checked whole before any of
//! it is done.

use super::inbox::Untaken;
use super::request::{End, Marks, Request, Stage};
use super::state::State;
use super::{Engine, Fabric};
use crate::Peer;
use crate::access::{Denial, Grant, Key, Rights};
use crate::memory::{ReceiveBuffer, Segment};
use crate::table::{Full, Handle, Storage};
use crate::wire::{Answer, Describe, Get, Modify, Put};

pub(super) struct Exposed {
    base: *mut u8,
    grant: Grant,
    secret: u64,
}

impl<F: Fabric, S: Storage> Engine<F, S> {
    /// Lets peers that have the key use some memory. `secret` should be a fresh random number.
    ///
    /// # Safety
    /// `base` must be valid for `grant.length` bytes until [`Engine::deregister`], and no reference
    /// to them may be live while the engine runs, or while the fabric has a window on them.
    pub unsafe fn register(
        &mut self,
        base: *mut u8,
        grant: Grant,
        secret: u64,
    ) -> Result<Key, Full> {
        let (handle, region) = self.state.regions.take()?;
        *region = Some(Exposed { base, grant, secret });
        Ok(Key::new(handle.index(), secret))
    }

    /// The engine touches the memory no more. Accesses that were part-way through are refused the rest.
    pub fn deregister(&mut self, key: Key) {
        if self.state.region(key).is_ok() {
            self.state.regions[key.index] = None;
            self.state.regions.free(key.index);
            self.cut_off(key);
        }
    }

    /// Has a region's place stand for other memory, as if the old were deregistered. `key` is the region's
    /// first, or one [varied](Key::varied) from it, and from now on no other gives access. The fabric's
    /// window on the old memory, if it has made one, is for the caller to withdraw.
    ///
    /// # Safety
    /// As [`Engine::register`], and the region must not have been deregistered.
    pub unsafe fn rebind(&mut self, key: Key, base: *mut u8, grant: Grant) {
        let Some(Some(old)) = self.state.regions.at(key.index) else { return };
        if old.grant.length > 0 {
            self.cut_off(key);
        }
        self.state.regions[key.index] = Some(Exposed { base, grant, secret: key.secret });
    }

    fn cut_off(&mut self, key: Key) {
        let state = &mut self.state;
        for index in state.requests.indices() {
            let request = &mut state.requests[index];
            match request.stage {
                _ if !request.marks.contains(Marks::TARGET) || request.ticket != key.index => {}
                // It keeps its place in the queue, ahead of any flush.
                Stage::Serving => {
                    (request.stage, request.end) = (Stage::Answering, End::Denied(Denial::Key))
                }
                Stage::Assembling => {
                    request.buffer = ReceiveBuffer::EMPTY;
                    let peer = request.peer;
                    state.deny(peer, Denial::Key, true);
                }
                _ => {}
            }
        }
    }

    /// Sends the answer that a request holds. Returns `false` if the lane has no room.
    pub(super) fn send_answer(&mut self, index: u32) -> bool {
        let Request { peer, marks, end, ticket, tag, remote, part, .. } =
            self.state.requests[index];
        let (key, mut window) = (Key::new(ticket, tag), None);
        if marks.contains(Marks::OFFERED)
            && let Ok(&Exposed { base, grant, .. }) = self.state.region(key)
        {
            let memory = Segment { base, length: grant.length as usize };
            window = self.fabric.share(peer, key, memory, grant.rights);
        }
        // A file is passed only once, even if the lane has no room for the answer.
        self.state.requests[index].marks.set(Marks::OFFERED, window.is_some());
        let code = match end {
            End::Done => 0,
            End::Denied(denial) => denial as u32,
            _ => u32::MAX,
        };
        let (address, key) = window.map_or((0, 0), |window| (window.address, window.key));
        let sent = self.control(peer, &Answer::new(code, remote, part, address, key));
        self.move_on(index, sent, Stage::Ended)
    }
}

impl<S: Storage> State<S> {
    fn region(&self, key: Key) -> Result<&Exposed, Denial> {
        let region = self.regions.at(key.index).and_then(Option::as_ref);
        region.filter(|region| region.secret == key.secret).ok_or(Denial::Key)
    }

    fn reach(
        &self,
        key: Key,
        right: Rights,
        offset: u64,
        length: u64,
    ) -> Result<ReceiveBuffer, Denial> {
        let region = self.region(key)?;
        region.grant.check(right, offset, length)?;
        // SAFETY: it is within the region, and `deregister` takes it back from any request that has it.
        Ok(unsafe { ReceiveBuffer::new(region.base.add(offset as usize), length as usize) })
    }

    /// Counts a refusal. One that nobody waits to hear of is kept for the peer's next flush.
    fn deny(&mut self, peer: Peer, denial: Denial, unheard: bool) {
        if let Some(peer) = self.peers.get_mut(peer) {
            peer.counters.denied = peer.counters.denied.saturating_add(1);
            peer.denied = peer.denied.or(unheard.then_some(denial));
        }
    }

    /// A request of our own, for an access of `from`.
    fn serving(&mut self, from: Peer, key: Key, remote: u64) -> Result<u32, Full> {
        let (handle, request) = self.request(from)?;
        (request.marks, request.end, request.remote) =
            (Marks::DETACHED | Marks::TARGET, End::Done, Handle(remote));
        (request.ticket, request.tag) = (key.index, key.secret);
        self.charge_record(handle.index());
        Ok(handle.index())
    }

    fn answer(&mut self, index: u32, outcome: Result<u64, Denial>) {
        let request = &mut self.requests[index];
        (request.end, request.part) =
            (outcome.err().map_or(End::Done, End::Denied), outcome.unwrap_or(0));
        self.shift(index, Stage::Answering);
    }

    fn answer_access(&mut self, index: u32, outcome: Result<u64, Denial>) {
        if let Err(denial) = outcome {
            self.deny(self.requests[index].peer, denial, false);
        }
        self.answer(index, outcome);
    }

    /// Returns the request that the put's bytes go to. Those of a refused one go nowhere.
    pub(super) fn begin_put(&mut self, from: Peer, header: &Put) -> Result<u32, Full> {
        let (key, length) = (header.lead.key(header.secret), header.length.get());
        let index = self.serving(from, key, 0)?;
        let room = self.reach(key, Rights::WRITE, header.offset.get(), length);
        let room = room.inspect_err(|&denial| self.deny(from, denial, true));
        let request = &mut self.requests[index];
        (request.stage, request.length, request.offset) = (Stage::Assembling, length, 0);
        request.buffer = room.unwrap_or(ReceiveBuffer::EMPTY);
        Ok(index)
    }

    pub(super) fn serve_get(&mut self, from: Peer, header: &Get) -> Result<(), Full> {
        let (key, length) = (header.lead.key(header.secret), header.length.get());
        let index = self.serving(from, key, header.request.get())?;
        match self.reach(key, Rights::READ, header.offset.get(), length) {
            Ok(data) if length > 0 => {
                (self.requests[index].buffer, self.requests[index].length) = (data, length);
                self.shift(index, Stage::Serving);
            }
            outcome => self.answer_access(index, outcome.map(|_| 0)),
        }
        Ok(())
    }

    pub(super) fn serve_update(&mut self, from: Peer, header: &Modify) -> Result<(), Untaken> {
        let update = header.update()?;
        let (key, fetches) =
            (header.lead.key(header.secret), header.request.get() != Handle::NONE.0);
        // A packet that finds no room comes again, so nothing may have been done by then.
        let index = fetches.then(|| self.serving(from, key, header.request.get())).transpose()?;
        let word = self.reach(key, Rights::ATOMIC, header.offset.get(), update.width());
        // SAFETY: `reach` vouches for that many bytes.
        let outcome =
            word.and_then(|mut word| unsafe { update.apply(word.piece(usize::MAX).base) });
        match (index, outcome) {
            (Some(index), _) => self.answer_access(index, outcome),
            (None, Err(denial)) => self.deny(from, denial, true),
            (None, Ok(_)) => {}
        }
        Ok(())
    }

    pub(super) fn serve_describe(&mut self, from: Peer, header: &Describe) -> Result<(), Full> {
        let key = header.lead.key(header.secret);
        let index = self.serving(from, key, header.request.get())?;
        let grant = self.region(key).map(|region| region.grant.to_word());
        self.requests[index].marks.set(Marks::OFFERED, grant.is_ok());
        self.answer_access(index, grant);
        Ok(())
    }

    pub(super) fn serve_flush(&mut self, from: Peer, request: u64) -> Result<(), Full> {
        let index = self.serving(from, Key::new(0, 0), request)?;
        let denied = self.peers.get_mut(from).and_then(|peer| peer.denied.take());
        self.answer(index, denied.map_or(Ok(0), Err));
        Ok(())
    }
}
