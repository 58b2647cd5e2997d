//! Reads, writes and atomics: the engine's transfers, cut into pieces for the paths to a peer.
//!
//! A card that refuses an access stops that path, but not the peer's packets. What was on the path goes back to
//! the engine, and it is opened again.

use super::Connected;
use super::flows::{Flow, Held};
use super::memory::{Pinned, in_region, in_window};
use crate::costs::BUFFER;
use sinew_base::transport::Block;
use sinew_core::Peer;
use sinew_core::engine::{Inbox, Transfer};
use sinew_core::memory::Segment;
use sinew_core::rc::{PathState, RAILS, stripes};
use sinew_core::table::Handle;
use sinew_hw::verbs::Access;
use sinew_hw::{Data, Failure, Operation, Order, Remote, Slice, Work};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::Arc;

#[derive(Default)]
pub struct RdmaPath {
    pub flow: Option<Flow>,
    waiting: VecDeque<Piece>,
    /// What was posted last.
    last: Option<Operation>,
}

/// One work entry. Without a key, its data goes through a buffer of the lane's.
#[derive(Clone, Copy)]
struct Piece {
    /// The number of its transfer.
    number: u64,
    operation: Operation,
    address: usize,
    length: usize,
    key: Option<u32>,
}

struct Started {
    peer: Peer,
    request: Handle,
    is_access: bool,
    pieces: usize,
    /// `None` once a piece has failed.
    value: Option<u64>,
    /// Where the bytes of a staged read belong, and how many they are. An atomic's have no place.
    landing: Option<(usize, usize)>,
    pinned: Option<Pinned>,
}

#[derive(Default)]
pub struct Transfers {
    running: BTreeMap<u64, Started>,
    ended: VecDeque<Started>,
    /// The paths that have pieces waiting.
    busy: BTreeSet<(Peer, usize)>,
}

/// What keeps an entry of `length` bytes behind the `last`, which has not completed.
fn order(last: Option<Operation>, next: Operation, length: usize) -> Order {
    match (last, next) {
        (None, _) | (Some(Operation::Read(_)), Operation::Read(_)) => Order::Relaxed,
        // A flush places nothing, and completions come in order.
        (Some(Operation::Write(_)), _) if length == 0 => Order::Relaxed,
        // Under adaptive routing a card places data as it arrives. The fabric decides that, not we.
        (Some(Operation::Write(_)), _) => Order::Strong,
        // A card lets other entries pass a read or an atomic that is still to be answered.
        _ => Order::Fence,
    }
}

/// What a card does for the part of a transfer from `offset` on, if it may.
fn operation(transfer: Transfer, rail: usize, offset: usize) -> Option<Operation> {
    let at = |start: Remote| Remote { address: start.address.wrapping_add(offset as u64), ..start };
    Some(match transfer {
        Transfer::Pull(region, _) => Operation::Read(at(in_region(&region, rail))),
        Transfer::Put(window, _) => Operation::Write(at(in_window(window, false)?)),
        Transfer::Get(window, _) => Operation::Read(at(in_window(window, false)?)),
        Transfer::Add(window, addend) => Operation::FetchAdd(in_window(window, true)?, addend),
        Transfer::CompareSwap(window, expected, new) => {
            Operation::CompareSwap(in_window(window, true)?, expected, new)
        }
        Transfer::Flush => Operation::Write(Remote::default()),
    })
}

impl Connected {
    /// Starts a transfer, unless it must go in packets. `block` has its memory, if any does.
    pub fn transfer(
        &mut self,
        peer: Peer,
        request: Handle,
        transfer: Transfer,
        block: Option<Arc<Block>>,
    ) -> Option<()> {
        let state = self.connections.get(peer).filter(|it| it.early.is_none() && !it.has_failed)?;
        let is_write = matches!(operation(transfer, 0, 0)?, Operation::Write(_));
        let is_access = !matches!(transfer, Transfer::Pull(..));
        let memory = match (transfer, transfer.memory()) {
            _ if is_access && state.has_refusals => return None,
            (_, Some(memory)) => memory,
            (Transfer::Flush, _) if state.wire_up.paths[0] == PathState::Closed => return None,
            (Transfer::Flush, _) => Segment { base: null_mut(), length: 0 },
            _ if !self.rails[0].rail.device.limits.atomics => return None,
            _ => Segment { base: null_mut(), length: 8 },
        };
        let is_staged = memory.length <= BUFFER;
        let rails = match transfer {
            Transfer::Pull(region, _) if !is_staged => {
                let exposed = (1..RAILS).take_while(|&rail| in_region(&region, rail).key != 0);
                let is_pinned = block.is_some() && self.context.is_rank(peer);
                let ours = if is_pinned { RAILS } else { self.memory.rails_to_pin };
                (1 + exposed.count()).min(state.rails).min(ours)
            }
            // Accesses keep to one rail, and so to their order.
            _ => 1,
        };
        let mut bandwidths = [0; RAILS];
        for rail in (0..rails).filter(|&rail| state.wire_up.paths[rail] != PathState::Unusable) {
            bandwidths[rail] = self.rails[rail].rail.port.bandwidth.max(1);
        }
        let parts = (bandwidths != [0; RAILS]).then(|| stripes(memory.length, bandwidths))?;
        let rails = parts.iter().rposition(|part| !part.is_empty()).map_or(1, |last| last + 1);
        let access = if is_write { Access::empty() } else { Access::LOCAL_WRITE };
        let pinned = match is_staged {
            true => None,
            // SAFETY: the transfer keeps it, and drops it before its end is reported.
            false => Some(unsafe { self.memory.pin(peer, memory, block, rails, access) }?),
        };

        self.counts.transfers += 1;
        let (number, base, mut pieces) =
            (self.counts.transfers, memory.base.expose_provenance(), 0);
        for (rail, part) in parts.into_iter().enumerate().take(rails) {
            let key = pinned.as_ref().map(|pinned| pinned[rail].local_key);
            let longest = (self.rails[rail].rail.port.longest as usize).max(BUFFER);
            // A transfer of no bytes has one piece too.
            for start in (part.start..part.end + usize::from(memory.length == 0)).step_by(longest) {
                let (address, length) = (base + start, longest.min(part.end - start));
                let operation = operation(transfer, rail, start).expect("checked at offset 0");
                let piece = Piece { number, operation, address, length, key };
                state.paths[rail].waiting.push_back(piece);
                self.transfers.busy.insert((peer, rail));
                pieces += 1;
            }
        }
        let landing = (is_staged && !is_write).then_some((base, memory.length));
        let started = Started { peer, request, is_access, pieces, value: Some(0), landing, pinned };
        self.transfers.running.insert(number, started);
        state.accesses += u32::from(is_access);
        for rail in 0..rails {
            self.post_pieces(peer, rail);
        }
        Some(())
    }

    pub(super) fn post_all_pieces(&mut self) {
        let mut from = (Peer(0), 0);
        while let Some(&(peer, rail)) = self.transfers.busy.range(from..).next() {
            self.post_pieces(peer, rail);
            from = (peer, rail + 1);
        }
    }

    /// Posts a path's pieces while there is room.
    fn post_pieces(&mut self, peer: Peer, rail: usize) {
        let Some(state) = self.connections.get(peer) else { return };
        let (RdmaPath { flow, waiting, last }, queues) =
            (&mut state.paths[rail], &mut self.rails[rail]);
        let flow = match (state.wire_up.paths[rail], flow) {
            (PathState::Open, Some(flow)) => flow,
            (PathState::Closed, _) if !waiting.is_empty() => return self.open_path(peer, rail),
            _ => return,
        };
        while let Some(&Piece { number, operation, address, length, key }) = waiting.front() {
            let is_busy = queues.busy_queue(flow).is_some();
            let order = order(last.filter(|_| is_busy), operation, length);
            // Verbs has no way to ask for it, so there the path waits for the write's completion.
            if order == Order::Strong && !self.lane.is_direct() {
                return;
            }
            let Some((index, inline)) = queues.claim(flow) else { return };
            let is_write = matches!(operation, Operation::Write(_));
            let source = [match is_write && key.is_none() && length > 0 {
                // SAFETY: the engine keeps a put's data as it is until the transfer has ended or been cancelled.
                true => unsafe {
                    std::slice::from_raw_parts(with_exposed_provenance_mut(address), length)
                },
                false => &[][..],
            }];
            let (data, slot) = if let Some(key) = key {
                let slice = Slice { address: address as u64, length: length as u32, key };
                (Data::Registered(slice), None)
            } else if is_write && length <= inline {
                (Data::Inline(&source), None)
            } else {
                let Some(slot) = self.outgoing.free.pop() else { return };
                self.outgoing.bytes(slot, source[0].len()).copy_from_slice(source[0]);
                (Data::Registered(self.outgoing.slice(slot, length)), Some(slot))
            };
            let work = Work { order, ..Work::new(operation, data) };
            // SAFETY: the path is open. The transfer keeps its registration, and the entry holds the slot.
            if unsafe { queues.post(index, flow, work, Some(Held::Piece(number, slot))) }.is_err() {
                self.outgoing.free.extend(slot);
                // The queue pair has failed. If an entry is outstanding, its completion will say why.
                if !is_busy {
                    self.break_path(peer, rail, Failure::Flushed);
                }
                return;
            }
            waiting.pop_front();
            *last = Some(operation);
        }
        self.transfers.busy.remove(&(peer, rail));
    }

    pub(super) fn complete_piece(&mut self, number: u64, slot: Option<u16>) {
        self.outgoing.free.extend(slot);
        let Some(started) = self.transfers.running.get_mut(&number) else { return };
        if let (Some((address, length)), Some(slot), Some(_)) =
            (started.landing, slot, started.value)
        {
            let (bytes, place) =
                (self.outgoing.bytes(slot, length), with_exposed_provenance_mut::<u8>(address));
            match address {
                0 => started.value = bytes.first_chunk().map(|word| u64::from_ne_bytes(*word)),
                // SAFETY: the engine lends the buffer until the transfer has ended or been cancelled.
                _ => unsafe { place.copy_from(bytes.as_ptr(), bytes.len()) },
            }
        }
        started.pieces -= 1;
        if started.pieces == 0 {
            self.transfers.ended.extend(self.transfers.running.remove(&number));
        }
    }

    /// Only a refusal shows that what was on the path has not been done. A read can be repeated anyway.
    pub(super) fn break_path(&mut self, peer: Peer, rail: usize, failure: Failure) {
        match failure {
            Failure::RemoteAccess => self.close_path(peer, rail, PathState::Closed),
            _ if rail == 0 => self.give_up(peer, rail, failure),
            _ => {
                let (name, log) = (&self.rails[rail].rail.name, &self.context.log);
                log.warn(format_args!(
                    "{name} no longer carries a peer's large messages: {failure}"
                ));
                self.close_path(peer, rail, PathState::Unusable);
            }
        }
    }

    /// Takes the peer's transfers off the card, and never reports them.
    pub(super) fn stop_transfers(&mut self, peer: Peer) {
        for rail in 0..self.rails.len() {
            self.close_path(peer, rail, PathState::Unusable);
        }
        self.transfers.running.retain(|_, started| started.peer != peer);
        self.transfers.ended.retain(|started| started.peer != peer);
    }

    /// Fails the path's pieces, the youngest first.
    pub(super) fn close_path(&mut self, peer: Peer, rail: usize, next: PathState) {
        let Some(state) = self.connections.get(peer) else { return };
        let RdmaPath { flow, waiting, .. } = std::mem::take(&mut state.paths[rail]);
        state.wire_up.paths[rail] = next;
        state.has_refusals |= rail == 0 && state.accesses > 0;
        self.transfers.busy.remove(&(peer, rail));
        let mut pieces = flow.map(|flow| self.rails[rail].cancel(&flow)).unwrap_or_default();
        pieces.extend(waiting.iter().map(|piece| Held::Piece(piece.number, None)));
        while let Some(Held::Piece(number, slot)) = pieces.pop() {
            self.transfers.running.entry(number).and_modify(|started| started.value = None);
            self.complete_piece(number, slot);
        }
    }

    #[inline]
    pub(super) fn report_transfers(&mut self, inbox: &mut impl Inbox) {
        while let Some(ended) = self.transfers.ended.pop_front() {
            drop(ended.pinned);
            if let Some(state) = self.connections.get(ended.peer).filter(|_| ended.is_access) {
                state.accesses -= 1;
                state.has_refusals &= state.accesses > 0;
            }
            self.counts.redone += u64::from(ended.value.is_none());
            inbox.transferred(ended.request, ended.value);
        }
    }
}
