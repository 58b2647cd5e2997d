//! The paths that carry reads, writes and atomics to a peer: where each leads, and what is posted on it.
//!
//! Path 0 joins the two first ports, and has all the accesses, so that they keep their order. A card that refuses an
//! access stops that path, but not the peer's packets. What was on it goes back to the engine, and it is opened again.

use super::Connected;
use super::flows::{Claim, Flow, Held, Owner, RailQueues};
use super::transfers::Started;
use crate::queues::Buffers;
use sinew_core::Peer;
use sinew_core::engine::Fault;
use sinew_core::rc::{self, Failover, PATHS, PathState, Psns, RAILS};
use sinew_core::wire::{Gate, WireUp, put_mark};
use sinew_hw::verbs::Access;
use sinew_hw::{Data, Failure, Operation, Order, Slice, Work};
use std::collections::VecDeque;
use std::ptr::with_exposed_provenance_mut;

#[derive(Default)]
pub struct RdmaPath {
    /// The peer's rail that it leads to, if any.
    pub target: Option<u8>,
    flow: Option<Flow>,
    pub waiting: VecDeque<Piece>,
    /// Whether it is among the transfers' `busy` paths.
    is_listed: bool,
    /// What was posted last.
    last: Effect,
    psns: Psns,
    /// On DC the first path's writes have this immediate, and `psns` counts only those.
    mark: Option<u32>,
    /// In a failover: whether the card has failed what was on it, so that only the peer can say how much was done.
    is_in_doubt: bool,
}

/// One work entry. Without a key, its data goes through a buffer of the lane's.
#[derive(Clone, Copy)]
pub struct Piece {
    /// The number of its transfer.
    pub number: usize,
    pub operation: Operation,
    pub address: usize,
    pub length: usize,
    pub key: Option<u32>,
}

/// What an entry does to the peer's memory.
#[derive(Clone, Copy, Default, PartialEq)]
enum Effect {
    #[default]
    Reads,
    Writes,
    Updates,
}

/// Why a piece has not been posted.
pub enum Unposted {
    MustWait,
    /// The queue pair has failed, and has no entry outstanding whose completion would say why.
    Broken,
}

/// What keeps an entry of `length` bytes behind the `last`, which has not completed.
#[inline(always)]
fn order(last: Effect, next: Effect, length: usize) -> Order {
    match (last, next) {
        (Effect::Reads, Effect::Reads) => Order::Relaxed,
        // A flush places nothing, and completions come in order.
        (Effect::Writes, _) if length == 0 => Order::Relaxed,
        // Under adaptive routing a card places data as it arrives. The fabric decides that, not we.
        (Effect::Writes, _) => Order::Strong,
        // A card lets other entries pass a read or an atomic that is still to be answered.
        _ => Order::Fence,
    }
}

impl RdmaPath {
    /// Posts a piece to a path that is open. Returns how many sequence numbers there are up to its end.
    #[inline(always)]
    pub fn post(
        &mut self,
        Piece { number, mut operation, address, length, key }: Piece,
        queues: &mut RailQueues,
        buffers: &mut Buffers,
        can_order_writes: bool,
    ) -> Result<u64, Unposted> {
        let flow = self.flow.as_ref().ok_or(Unposted::MustWait)?;
        let Claim { index, inline, is_busy } = queues.claim(flow).ok_or(Unposted::MustWait)?;
        let effect = match operation {
            Operation::Read(_) => Effect::Reads,
            Operation::Write(_) => Effect::Writes,
            _ => Effect::Updates,
        };
        let order = if is_busy { order(self.last, effect, length) } else { Order::Relaxed };
        // Verbs has no way to ask for it, so there the path waits for the write's completion.
        if order == Order::Strong && !can_order_writes {
            return Err(Unposted::MustWait);
        }
        let is_write = effect == Effect::Writes;
        if let (Operation::Write(remote), Some(mark), 1..) = (operation, self.mark, length) {
            operation = Operation::WriteWithImmediate(remote, mark);
        }
        let source = match is_write && key.is_none() && length > 0 {
            // SAFETY: the engine keeps a put's data as it is until the transfer has ended or been cancelled.
            true => unsafe {
                std::slice::from_raw_parts(with_exposed_provenance_mut(address), length)
            },
            false => &[][..],
        };
        let work = |data| Work { order, ..Work::new(operation, data) };
        let held = |slot| Some(Held::Piece(number as u32, slot));
        // Each call is compiled for its own kind of data.
        let posted = if is_write && key.is_none() && length <= inline {
            // SAFETY: the path is open, and the data fits.
            unsafe { queues.post(index, flow, work(Data::Inline(&[source])), held(None)) }
        } else {
            let (slice, slot) = match key {
                Some(key) => (Slice { address: address as u64, length: length as u32, key }, None),
                None => {
                    let slot = buffers.free.pop().ok_or(Unposted::MustWait)?;
                    buffers.bytes(slot, source.len()).copy_from_slice(source);
                    (buffers.slice(slot, length), Some(slot))
                }
            };
            // SAFETY: the path is open. The transfer keeps its registration, and the entry holds the slot.
            let posted =
                unsafe { queues.post(index, flow, work(Data::Registered(slice)), held(slot)) };
            if posted.is_err() {
                buffers.free.extend(slot);
            }
            posted
        };
        if posted.is_err() {
            return Err(if is_busy { Unposted::MustWait } else { Unposted::Broken });
        }
        self.last = effect;
        if !is_busy {
            self.psns.settle();
        }
        Ok(match self.mark {
            Some(_) => self.psns.count((is_write && length > 0).into()),
            None => self.psns.post(length),
        })
    }
}

/// Whether a path is left as it is, until a failover has shown what became of its accesses.
pub fn is_frozen(path: usize, sending: Failover) -> bool {
    path == 0 && matches!(sending, Failover::Stopping | Failover::Stopped)
}

impl Connected {
    /// Gives each path the peer's rail that it should lead to, now that these ports are up.
    pub(super) fn aim_paths(&mut self, peer: Peer) {
        for path in 0..PATHS {
            let (rail, Some(state)) = (path % RAILS, self.connections.get(peer)) else { return };
            let ours = self.rails.get(rail).map(|queues| &queues.rail);
            let Some(ours) = ours.filter(|ours| path / RAILS < ours.port.paths.into()) else {
                continue;
            };
            let target = rc::choose_target(rail, |theirs| {
                let is_up =
                    (self.health.down() >> rail | state.wire_up.their_down >> theirs) & 1 == 0;
                let theirs = state.rails.get(theirs).filter(|_| is_up);
                theirs.is_some_and(|it| self.lane.joins(&ours.address, &it.address).is_ok())
            });
            state.paths.resize_with(state.paths.len().max(path + 1), RdmaPath::default);
            let is_right = state.paths[path].target == target
                && state.wire_up.paths[path] != PathState::Unusable;
            if !is_right && !is_frozen(path, state.wire_up.sending) {
                state.paths[path].target = target;
                self.close_path(peer, path, PathState::Closed);
            }
        }
    }

    /// Asks the peer for a path that is closed.
    fn open_path(&mut self, peer: Peer, path: usize) {
        let Some(state) = self.connections.get(peer) else { return };
        let opened = self.rails[path % RAILS].open(Owner::Transfers(peer, path as u8), None);
        let (Ok((flow, gate)), Some(rail)) = (opened, state.paths[path].target) else {
            return self.close_path(peer, path, PathState::Unusable);
        };
        (state.paths[path].flow, state.wire_up.paths[path]) = (Some(flow), PathState::Opening);
        self.wire_ups.push_back((peer, WireUp::Open { path: path as u8, rail, gate }));
    }

    /// The peer has answered that, with its end if it has made one.
    pub(super) fn connect_path(&mut self, peer: Peer, path: usize, gate: Option<Gate>) {
        let Some(state) = self.connections.get(peer) else { return };
        let (RdmaPath { flow, psns, mark, .. }, queues) =
            (&mut state.paths[path], &mut self.rails[path % RAILS]);
        state.wire_up.paths[path] = PathState::Open;
        if let Some((gate, flow)) = gate.zip(flow.as_mut())
            && queues.connect(flow, &gate, Access::empty()).is_ok()
        {
            if self.access_target.is_none() {
                *psns = Psns::new(gate.key.get() as u32, queues.rail.towards(&gate.port).mtu);
            } else if path == 0 {
                let from = Peer(state.our_number);
                *mark = Some(put_mark(state.wire_up.their_ticket.unwrap_or(0), from));
            }
        } else {
            self.close_path(peer, path, PathState::Unusable);
        }
        self.post_all_pieces();
    }

    #[inline(always)]
    pub(super) fn post_all_pieces(&mut self) {
        if !self.transfers.busy.is_empty() {
            self.post_on_busy_paths();
        }
    }

    #[inline(never)]
    fn post_on_busy_paths(&mut self) {
        let mut from = (Peer(0), 0);
        while let Some(&(peer, path)) = self.transfers.busy.range(from..).next() {
            self.post_pieces(peer, path);
            from = (peer, path + 1);
        }
    }

    /// Posts a path's pieces while there is room. The rest follow as completions come.
    pub(super) fn post_pieces(&mut self, peer: Peer, path: usize) {
        self.post_while_there_is_room(peer, path);
        let Some(state) = self.connections.get(peer) else { return };
        let RdmaPath { waiting, is_listed, .. } = &mut state.paths[path];
        match (std::mem::replace(is_listed, !waiting.is_empty()), *is_listed) {
            (false, true) => _ = self.transfers.busy.insert((peer, path)),
            (true, false) => _ = self.transfers.busy.remove(&(peer, path)),
            _ => {}
        }
    }

    #[inline(always)]
    fn post_while_there_is_room(&mut self, peer: Peer, path: usize) {
        let Some(state) = self.connections.get(peer) else { return };
        let (ours, queues) = (&mut state.paths[path], &mut self.rails[path % RAILS]);
        match state.wire_up.paths[path] {
            _ if is_frozen(path, state.wire_up.sending) => return,
            PathState::Open => {}
            PathState::Closed if !ours.waiting.is_empty() => return self.open_path(peer, path),
            _ => return,
        }
        while let Some(&piece) = ours.waiting.front() {
            // Every access has a completion, so a flush needs an entry only to keep those behind it moving.
            if piece.length == 0 {
                if ours.flow.as_ref().is_none_or(|flow| queues.busy_queue(flow).is_none()) {
                    ours.waiting.pop_front();
                    self.transfers.end_piece(piece.number);
                    continue;
                } else if ours.waiting.len() == 1 {
                    return;
                }
            }
            match ours.post(piece, queues, &mut self.outgoing, self.lane.is_direct()) {
                Ok(end) => self.transfers.running[piece.number].posted_to = Some(end),
                Err(Unposted::MustWait) => return,
                Err(Unposted::Broken) => return self.break_path(peer, path, Failure::Flushed),
            }
            ours.waiting.pop_front();
        }
    }

    /// Only a refusal shows that what was on the path has not been done. A read can be repeated anyway.
    #[cold]
    pub(super) fn break_path(&mut self, peer: Peer, path: usize, failure: Failure) {
        let Some(state) = self.connections.get(peer) else { return };
        if failure == Failure::RemoteAccess {
            self.close_path(peer, path, PathState::Closed);
        } else if path == 0 && state.wire_up.sending != Failover::Resumed {
            state.paths[0].is_in_doubt = true;
            self.break_first_ports(peer, failure);
        } else {
            let (port, name) = (&self.rails[path % RAILS].rail.name, self.context.name(peer));
            self.health.warn(format_args!(
                "{port} no longer carries the large messages of {name}: {failure}"
            ));
            self.close_path(peer, path, PathState::Unusable);
        }
    }

    /// Fails the path's pieces, the youngest first.
    pub(super) fn close_path(&mut self, peer: Peer, path: usize, next: PathState) {
        let Some(state) = self.connections.get(peer).filter(|it| path < it.paths.len()) else {
            return;
        };
        let fresh = RdmaPath { target: state.paths[path].target, ..RdmaPath::default() };
        let RdmaPath { flow, waiting, mut psns, .. } =
            std::mem::replace(&mut state.paths[path], fresh);
        state.wire_up.close(path, next);
        state.has_refusals |= path == 0 && state.accesses > 0;
        self.transfers.busy.remove(&(peer, path));
        let mut pieces =
            flow.map(|flow| self.rails[path % RAILS].cancel(&flow)).unwrap_or_default();
        // On DC the peer's count goes on when the path is opened again, without the writes that it has refused.
        let is_put = |held: &&Held| {
            let Held::Piece(number, _) = **held else { return false };
            self.transfers.running.get(number as usize).is_some_and(Started::is_put)
        };
        psns.take_back(pieces.iter().filter(is_put).count() as u64);
        state.paths[path].psns = psns;
        pieces.extend(waiting.iter().map(|piece| Held::Piece(piece.number as u32, None)));
        while let Some(Held::Piece(number, slot)) = pieces.pop() {
            self.transfers.fail(number as usize);
            self.complete_piece(number as usize, slot);
        }
    }

    /// A failover begins. Reads of messages can simply be done again.
    pub(super) fn stop_first_path(&mut self, peer: Peer) {
        let Some(state) = self.connections.get(peer) else { return };
        match &state.paths[0].flow {
            _ if state.accesses == 0 => self.close_path(peer, 0, PathState::Closed),
            Some(flow) if state.wire_up.paths[0] == PathState::Open => self.rails[0].halt(flow),
            _ => {}
        }
    }

    /// Whether every access on the first path has either ended or been failed by the card.
    pub(super) fn is_first_path_quiet(&mut self, peer: Peer) -> bool {
        let Some(state) = self.connections.get(peer) else { return true };
        let RdmaPath { flow, is_in_doubt, .. } = &state.paths[0];
        *is_in_doubt || flow.as_ref().is_none_or(|flow| self.rails[0].busy_queue(flow).is_none())
    }

    /// Ends the puts that the peer's card has carried out, as its `psn` shows, and has the rest done in packets.
    pub(super) fn settle_first_path(&mut self, peer: Peer, psn: Option<u32>) {
        let Some(state) = self.connections.get(peer) else { return };
        let RdmaPath { waiting, psns, .. } = &state.paths[0];
        let done = psn.and_then(|psn| psns.carried_out(psn));
        let is_whole = |number| waiting.iter().all(|piece| piece.number != number);
        let mut in_doubt = None;
        for (number, started) in self.transfers.running.iter_mut().filter(|it| it.1.pieces > 0) {
            let Some(end) = started.posted_to.filter(|_| started.peer == peer && started.is_access)
            else {
                continue;
            };
            let is_done = done.map(|done| end <= done && is_whole(number));
            match started.operation {
                _ if started.is_put() && is_done.is_none() => in_doubt = Some("a put"),
                _ if started.is_put() => started.is_carried_out = is_done == Some(true),
                Operation::FetchAdd(..) | Operation::CompareSwap(..) if is_done != Some(false) => {
                    in_doubt = Some("an atomic operation")
                }
                _ => {}
            }
        }
        if let Some(what) = in_doubt {
            let detail = format!(
                "a port failed with the answer to {what} on its way, and that cannot safely be done again; check the ports at both ends"
            );
            self.stop_transfers(peer);
            return self.fail(peer, Fault::Silent, Some(detail));
        }
        self.close_path(peer, 0, PathState::Closed);
        self.aim_paths(peer);
        // If neither port is known to be down, the way between them is at fault.
        for path in (0..PATHS).step_by(RAILS) {
            let state = self.connections.get(peer);
            if state.and_then(|it| it.paths.get(path)).is_some_and(|it| it.target == Some(0)) {
                self.close_path(peer, path, PathState::Unusable);
            }
        }
    }
}
