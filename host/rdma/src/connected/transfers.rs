//! Reads, writes and atomics: the engine's transfers, cut into pieces for the paths to a peer.
//!
//! Memory that does not stay registered is cut part by part, so that each is registered while the card moves the last.
//! If it is the sender's, each part waits for its keys.

use super::memory::{Exposure, first_rails, in_window};
use super::paths::{Piece, is_frozen};
use super::{Connected, Connection};
use crate::costs::BUFFER;
use crate::registration::{Pinned, rails_of};
use sinew_base::transport::Holder;
use sinew_core::Peer;
use sinew_core::engine::{Inbox, Transfer};
use sinew_core::memory::{Foreign, ReceiveBuffer, Segment};
use sinew_core::rc::{
    FIRST_PART, Failover, PATHS, PathState, RAILS, STRIPED, end_of_part, stripes,
};
use sinew_core::table::Handle;
use sinew_core::wire::{PartKeys, WireUp};
use sinew_hw::verbs::Access;
use sinew_hw::{Operation, Remote};
use slab::Slab;
use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::ptr::{null_mut, with_exposed_provenance_mut};

pub struct Started {
    pub peer: Peer,
    request: Handle,
    /// A flush that was started right behind it, and ends as it does.
    flush: Option<Handle>,
    pub is_access: bool,
    /// What is done for its first byte. The key is that of an access.
    pub operation: Operation,
    /// Our side's buffer, which an atomic has none of, and how much of it has been cut.
    address: usize,
    length: usize,
    cut: usize,
    /// Those that have not ended, and one more until all have been cut.
    pub pieces: usize,
    /// `None` once a piece has failed.
    value: Option<u64>,
    /// The registration of the whole buffer if one is kept, and else those of its parts.
    kept: Option<Pinned>,
    parts: Vec<Pinned>,
    /// The sender's number for a message whose further keys are awaited.
    awaited: Option<u32>,
    /// How many packets its path had had with its last piece, and whether the peer has said that it has them all.
    pub posted_to: Option<u64>,
    pub is_carried_out: bool,
}

impl Started {
    /// One that has yet to be cut, and is of memory that is not registered.
    #[inline(always)]
    fn new(peer: Peer, request: Handle, operation: Operation, memory: Segment) -> Started {
        Started {
            peer,
            request,
            flush: None,
            is_access: true,
            operation,
            address: memory.base.expose_provenance(),
            length: memory.length,
            cut: 0,
            pieces: 1,
            value: Some(0),
            kept: None,
            parts: Vec::new(),
            awaited: None,
            posted_to: None,
            is_carried_out: false,
        }
    }

    pub fn is_put(&self) -> bool {
        matches!(self.operation, Operation::Write(_)) && self.length > 0
    }
}

/// What stands for the buffer of an atomic, whose answer comes through one of the lane's.
const WORD: Segment = Segment { base: null_mut(), length: 8 };

#[derive(Default)]
pub struct Transfers {
    /// By number, until the engine has heard of their ends.
    pub running: Slab<Started>,
    pub ended: VecDeque<usize>,
    /// The paths that have pieces waiting.
    pub busy: BTreeSet<(Peer, usize)>,
}

impl Transfers {
    #[inline]
    pub fn end_piece(&mut self, number: usize) {
        self.running[number].pieces -= 1;
        if self.running[number].pieces == 0 {
            self.ended.push_back(number);
        }
    }

    /// Has it done again in packets, once all its pieces have ended.
    pub fn fail(&mut self, number: usize) {
        if let Some(started) = self.running.get_mut(number).filter(|it| !it.is_carried_out) {
            started.value = None;
        }
    }
}

/// What a card does for a transfer, if it may.
#[inline(always)]
fn operation(transfer: Transfer) -> Option<Operation> {
    Some(match transfer {
        Transfer::Pull(region, _) => {
            Operation::Read(Remote { address: Exposure::of(&region).address, key: 0 })
        }
        Transfer::Put(window, _) => Operation::Write(in_window(window, false)?),
        Transfer::Get(window, _) => Operation::Read(in_window(window, false)?),
        Transfer::Add(window, addend) => Operation::FetchAdd(in_window(window, true)?, addend),
        Transfer::CompareSwap(window, expected, new) => {
            Operation::CompareSwap(in_window(window, true)?, expected, new)
        }
        Transfer::Flush => Operation::Write(Remote::default()),
    })
}

/// The same from `offset` on, with another key if one is given.
fn shifted(operation: Operation, offset: usize, key: Option<u32>) -> Operation {
    let at = |start: Remote| Remote {
        address: start.address.wrapping_add(offset as u64),
        key: key.unwrap_or(start.key),
    };
    match operation {
        Operation::Read(start) => Operation::Read(at(start)),
        Operation::Write(start) => Operation::Write(at(start)),
        other => other,
    }
}

impl Connected {
    /// Posts an access of one piece to an open path where nothing waits, or has a flush end with the latest access.
    /// After `None`, use [`Connected::transfer`].
    #[inline(always)]
    pub fn access_at_once(
        &mut self,
        peer: Peer,
        request: Handle,
        transfer: Transfer,
    ) -> Option<()> {
        let state @ Connection { early: None, has_failed: false, has_refusals: false, .. } =
            self.connections.get(peer)?
        else {
            return None;
        };
        let queues = self.rails.first_mut()?;
        let memory = match transfer {
            Transfer::Put(_, memory) | Transfer::Get(_, memory) if memory.length <= BUFFER => {
                memory
            }
            Transfer::Add(..) | Transfer::CompareSwap(..) if queues.rail.device.limits.atomics => {
                WORD
            }
            Transfer::Flush => {
                let is_it =
                    |it: &&mut Started| it.peer == peer && it.is_access && it.flush.is_none();
                self.transfers.running.get_mut(state.latest_access).filter(is_it)?.flush =
                    Some(request);
                self.counts.transfers += 1;
                return Some(());
            }
            _ => return None,
        };
        let is_open = state.wire_up.paths[0] == PathState::Open;
        let path = state.paths.first_mut().filter(|path| is_open && path.waiting.is_empty())?;
        let (number, operation) = (self.transfers.running.vacant_key(), operation(transfer)?);
        let (address, length) = (memory.base.expose_provenance(), memory.length);
        let piece = Piece { number, operation, address, length, key: None };
        let posted_to =
            Some(path.post(piece, queues, &mut self.outgoing, self.lane.is_direct()).ok()?);
        self.transfers
            .running
            .insert(Started { posted_to, ..Started::new(peer, request, operation, memory) });
        (state.accesses, state.latest_access) = (state.accesses + 1, number);
        self.counts.transfers += 1;
        Some(())
    }

    /// Starts a transfer, unless it must go in packets. `block` has its memory, if any does.
    pub fn transfer(
        &mut self,
        peer: Peer,
        request: Handle,
        transfer: Transfer,
        block: Holder,
    ) -> Option<()> {
        let state = self.connections.get(peer).filter(|it| !it.has_failed)?;
        let exposure = if let Transfer::Pull(region, _) = transfer {
            Some(Exposure::of(&region))
        } else {
            None
        };
        let (operation, is_access) = (operation(transfer)?, exposure.is_none());
        let memory = match (transfer, transfer.memory()) {
            _ if is_access && (state.has_refusals || state.early.is_some()) => return None,
            _ if state.early.is_some() && state.wire_up.sending == Failover::None => return None,
            (_, Some(memory)) => memory,
            (Transfer::Flush, _) if state.wire_up.paths[0] == PathState::Closed => return None,
            (Transfer::Flush, _) => Segment { base: null_mut(), length: 0 },
            _ if !self.rails[0].rail.device.limits.atomics => return None,
            _ => WORD,
        };
        let (keys, address) =
            (exposure.map(|exposure| exposure.keys), memory.base.expose_provenance());
        let is_one_piece = is_access && memory.length <= BUFFER;
        let (mut kept, mut awaited) = (None, None);
        if is_one_piece {
            state.paths[0].target.filter(|_| state.wire_up.paths[0] != PathState::Unusable)?;
        } else {
            let rails =
                Some(self.rails_for(peer, keys, memory.length)).filter(|&rails| rails != 0)?;
            if memory.length > BUFFER {
                kept = self.memory.kept(memory, block, rails, false);
            }
            awaited = exposure.and_then(|it| it.number).filter(|_| memory.length > FIRST_PART);
            self.wire_ups.extend(awaited.map(|message| (peer, WireUp::WantParts(message))));
        }

        self.counts.transfers += 1;
        let started =
            Started { is_access, kept, awaited, ..Started::new(peer, request, operation, memory) };
        let (number, state) = (self.transfers.running.insert(started), self.connections.get(peer)?);
        if is_access {
            (state.accesses, state.latest_access) = (state.accesses + 1, number);
        }
        if is_one_piece {
            let piece = Piece { number, operation, address, length: memory.length, key: None };
            state.paths[0].waiting.push_back(piece);
            self.post_pieces(peer, 0);
        } else {
            self.cut(number, if awaited.is_some() { FIRST_PART } else { memory.length }, keys);
        }
        Some(())
    }

    /// A bit for each rail that is to share `length` bytes, which have these `keys` on the peer's. An access has none.
    fn rails_for(&mut self, peer: Peer, keys: Option<[u32; RAILS]>, length: usize) -> u8 {
        let Some(state) = self.connections.get(peer) else { return 0 };
        let is_usable = |rail: usize| {
            let target = state.paths.get(rail).and_then(|path| path.target);
            let is_reached =
                target.is_some_and(|it| keys.map_or(it == 0, |keys| keys[usize::from(it)] != 0));
            is_reached
                && state.wire_up.paths[rail] != PathState::Unusable
                && !is_frozen(rail, state.wire_up.sending)
        };
        // The lane's own buffers are on the first rail, and accesses keep to it, and so to their order.
        let among = if keys.is_none() || length <= BUFFER { 1 } else { self.rails.len() };
        let usable =
            (0..among).filter(|&rail| is_usable(rail)).fold(0, |bits, rail| bits | 1 << rail);
        self.memory.stripe(usable, length)
    }

    /// Makes and posts the pieces of a transfer up to `end`.
    fn cut(&mut self, number: usize, end: usize, keys: Option<[u32; RAILS]>) {
        let mut is_cut = false;
        while !is_cut && let Some(started) = self.transfers.running.get(number) {
            let Started { peer, length, cut: start, is_access, .. } = *started;
            let is_whole = length <= BUFFER || started.kept.is_some();
            let part = start..if is_whole { end } else { end.min(end_of_part(start, length)) };
            is_cut = part.end == end;
            let has_failed = started.value.is_none() || self.cut_part(number, part, keys).is_none();
            if has_failed {
                self.transfers.fail(number);
                if let Some(state) = self.connections.get(peer) {
                    state.has_refusals |= is_access;
                }
            }
            if has_failed || is_cut && end == length {
                if let Some(started) = self.transfers.running.get_mut(number) {
                    started.awaited = None;
                }
                return self.complete_piece(number, None);
            }
        }
    }

    fn cut_part(
        &mut self,
        number: usize,
        part: Range<usize>,
        keys: Option<[u32; RAILS]>,
    ) -> Option<()> {
        let Started { peer, length, .. } = *self.transfers.running.get(number)?;
        let usable = Some(self.rails_for(peer, keys, length)).filter(|&rails| rails != 0)?;
        let started = self.transfers.running.get_mut(number)?;
        let pinned = match &started.kept {
            _ if length <= BUFFER => None,
            Some(kept) => Some(kept.clone()),
            None => {
                let base = with_exposed_provenance_mut(started.address + part.start);
                let is_write = matches!(started.operation, Operation::Write(_));
                let access = if is_write { Access::empty() } else { Access::LOCAL_WRITE };
                let rails = first_rails(usable, self.memory.rails_to_pin);
                // SAFETY: the transfer keeps it, and drops it before its end is reported.
                let pinned = unsafe {
                    self.memory.pin(peer, Segment { base, length: part.len() }, rails, access)
                }?;
                started.parts.push(pinned.clone());
                Some(pinned)
            }
        };
        let rails =
            Some(usable & pinned.as_ref().map_or(1, rails_of)).filter(|&rails| rails != 0)?;
        let port = |rail: usize| {
            self.rails.get(rail).filter(|_| rails >> rail & 1 == 1).map(|it| it.rail.port)
        };
        let bandwidths = std::array::from_fn(|rail| port(rail).map_or(0, |it| it.bandwidth.max(1)));
        let (state, mut paths) = (self.connections.get(peer)?, 0u16);
        for (rail, stripe) in stripes(part.len(), bandwidths).into_iter().enumerate() {
            let Some(port) = port(rail) else { continue };
            let key = pinned.as_ref().and_then(|it| it[rail].as_ref()).map(|it| it.local_key);
            let is_usable =
                |&path: &usize| path == rail || state.wire_up.paths[path] != PathState::Unusable;
            let ways = if started.is_access {
                1
            } else {
                (stripe.len() / STRIPED).clamp(1, port.paths.into())
            };
            let mut turns = (rail..PATHS).step_by(RAILS).take(ways).filter(is_usable).cycle();
            let share = stripe.len().div_ceil(ways).next_multiple_of(4096);
            let longest = share.min(port.longest as usize).max(BUFFER);
            for start in stripe.clone().step_by(longest) {
                let (path, offset) = (turns.next()?, part.start + start);
                let theirs =
                    keys.zip(state.paths[rail].target).map(|(keys, it)| keys[usize::from(it)]);
                let operation = shifted(started.operation, offset, theirs);
                let (address, length) = (started.address + offset, longest.min(stripe.end - start));
                state.paths[path].waiting.push_back(Piece {
                    number,
                    operation,
                    address,
                    length,
                    key,
                });
                (started.pieces, paths) = (started.pieces + 1, paths | 1 << path);
            }
        }
        started.cut = part.end;
        while paths != 0 {
            let path = paths.trailing_zeros() as usize;
            self.post_pieces(peer, path);
            paths &= paths - 1;
        }
        Some(())
    }

    /// The sender of a message has registered a further part of it, or can register no more.
    pub(super) fn take_part(&mut self, peer: Peer, message: u32, PartKeys { end, keys }: PartKeys) {
        let mut all = self.transfers.running.iter_mut();
        let Some((number, started)) =
            all.find(|(_, it)| it.peer == peer && it.awaited == Some(message))
        else {
            return;
        };
        let end = end.get().min(started.length as u64) as usize;
        // Each part costs us a piece, and perhaps a key, so a peer may not make them short.
        if end < started.length.min(started.cut + FIRST_PART) {
            started.value = None;
        }
        self.cut(number, end, Some(keys.map(|key| key.get())));
    }

    pub(super) fn complete_piece(&mut self, number: usize, slot: Option<u16>) {
        if self.take_piece(number, slot) {
            self.transfers.ended.push_back(number);
        }
    }

    /// Takes what a piece has brought into the buffer at `slot`. Returns whether its transfer has ended with it.
    #[inline(always)]
    pub(super) fn take_piece(&mut self, number: usize, slot: Option<u16>) -> bool {
        if let Some(slot) = slot {
            self.outgoing.free.push(slot);
        }
        let Some(started) = self.transfers.running.get_mut(number) else { return false };
        let brings_bytes =
            !matches!(started.operation, Operation::Write(_)) && started.value.is_some();
        if let Some(slot) = slot.filter(|_| brings_bytes) {
            let bytes = &*self.outgoing.bytes(slot, started.length);
            match with_exposed_provenance_mut::<u8>(started.address) {
                room if room.is_null() => {
                    started.value = bytes.first_chunk().map(|word| u64::from_ne_bytes(*word))
                }
                // SAFETY: the engine lends the buffer until the transfer has ended or been cancelled.
                room => unsafe { ReceiveBuffer::new(room, bytes.len()).fill(Foreign::from(bytes)) },
            }
        }
        started.pieces -= 1;
        started.pieces == 0
    }

    /// Takes the peer's transfers off the card, and never reports them.
    pub(super) fn stop_transfers(&mut self, peer: Peer) {
        for path in 0..PATHS {
            self.close_path(peer, path, PathState::Unusable);
        }
        self.transfers.running.retain(|_, started| started.peer != peer);
        self.transfers.ended.retain(|&number| self.transfers.running.contains(number));
    }

    #[inline(never)]
    pub(super) fn report_transfers(&mut self, inbox: &mut impl Inbox) {
        while let Some(number) = self.transfers.ended.pop_front() {
            self.report_transfer(number, inbox);
        }
    }

    #[inline(always)]
    pub(super) fn report_transfer(&mut self, number: usize, inbox: &mut impl Inbox) {
        // Its registrations go before the engine hears of it.
        let Started { peer, request, flush, is_access, value, .. } =
            self.transfers.running.remove(number);
        if let Some(state) = self.connections.get(peer).filter(|_| is_access) {
            state.accesses -= 1;
            state.has_refusals &= state.accesses > 0;
        }
        // Failures are reported the youngest first.
        let requests = match (flush, value) {
            (Some(flush), None) => [Some(flush), Some(request)],
            _ => [Some(request), flush],
        };
        for request in requests.into_iter().flatten() {
            self.counts.redone += u64::from(value.is_none());
            inbox.transferred(request, value);
        }
    }
}
