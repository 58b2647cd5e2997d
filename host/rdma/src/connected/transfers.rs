//! Reads, writes and atomics: the engine's transfers, cut into pieces for the lines to a peer.
//!
//! A line is a way of its own on one rail, opened on first use. A card that refuses an access stops the
//! line, but not the peer's packets: what was on it goes back to the engine, and it is opened again.

use super::super::pins::{Pin, on_rail, through};
use super::outlet::{Flow, Note, Route};
use super::{BUFFER, Connected, connection};
use sinew_core::Peer;
use sinew_core::engine::{Inbox, Transfer};
use sinew_core::memory::Segment;
use sinew_core::rc::{RAILS, stripes};
use sinew_core::table::Handle;
use sinew_hw::verbs::Access;
use sinew_hw::{Data, Failure, Operation, Order, Remote, Slice, Work};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Standing {
    #[default]
    Closed,
    Opening,
    Open,
    Useless,
}

#[derive(Default)]
pub(super) struct Line {
    pub standing: Standing,
    pub route: Option<Route>,
    waiting: VecDeque<Piece>,
    /// What was posted last.
    last: Option<Operation>,
}

/// One work entry. Without a key, its data goes through a buffer of the lane's.
#[derive(Clone, Copy)]
struct Piece {
    job: u64,
    operation: Operation,
    address: usize,
    length: usize,
    key: Option<u32>,
}

/// What has to be pinned for a transfer: its memory, on how many rails, and for what.
pub struct Local(pub Segment, pub usize, pub Access);

struct Job {
    peer: Peer,
    request: Handle,
    is_access: bool,
    pieces: usize,
    /// `None` once a piece has failed.
    value: Option<u64>,
    /// Where the bytes of a staged read belong, and how many they are. An atomic's have no place.
    landing: Option<(usize, usize)>,
    _pin: Option<Arc<Pin>>,
}

#[derive(Default)]
pub(super) struct Jobs {
    running: BTreeMap<u64, Job>,
    ended: VecDeque<Job>,
    /// The lines that have pieces waiting.
    busy: BTreeSet<(Peer, usize)>,
    serial: u64,
}

impl Jobs {
    pub fn have_ended(&self) -> bool {
        !self.ended.is_empty()
    }

    fn forget(&mut self, peer: Peer) {
        self.running.retain(|_, job| job.peer != peer);
        self.ended.retain(|job| job.peer != peer);
        self.busy.retain(|line| line.0 != peer);
    }

    fn end_piece(&mut self, number: u64) {
        let Some(job) = self.running.get_mut(&number) else { return };
        job.pieces -= 1;
        if job.pieces == 0 {
            self.ended.extend(self.running.remove(&number));
        }
    }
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

impl Connected {
    /// Starts a transfer on at most that many `rails`, unless it is one for packets. `pin` is asked for memory that is too long to stage.
    pub fn transfer(
        &mut self,
        peer: Peer,
        request: Handle,
        transfer: Transfer,
        rails: usize,
        pin: impl FnOnce(Local) -> Option<Arc<Pin>>,
    ) -> bool {
        let Some(state) = connection(&mut self.connections, peer)
            .filter(|state| state.early.is_none() && !state.has_failed)
        else {
            return false;
        };
        let (word, nothing) = (
            Segment { base: std::ptr::null_mut(), length: 8 },
            Segment { base: std::ptr::null_mut(), length: 0 },
        );
        let has_atomics = self.outlets[0].rail.device.limits().atomics;
        let (first, memory) = match transfer {
            Transfer::Pull(region, memory) => (Some(Operation::Read(on_rail(&region, 0))), memory),
            Transfer::Put(window, memory) => (through(window, false).map(Operation::Write), memory),
            Transfer::Get(window, memory) => (through(window, false).map(Operation::Read), memory),
            Transfer::Add(window, addend) if has_atomics => {
                (through(window, true).map(|at| Operation::FetchAdd(at, addend)), word)
            }
            Transfer::CompareSwap(window, expected, new) if has_atomics => {
                (through(window, true).map(|at| Operation::CompareSwap(at, expected, new)), word)
            }
            Transfer::Flush if state.lines[0].standing != Standing::Closed => {
                (Some(Operation::Write(Remote::default())), nothing)
            }
            _ => (None, nothing),
        };
        // Accesses keep to one rail, and so to their order.
        let (is_access, is_staged) =
            (!matches!(transfer, Transfer::Pull(..)), memory.length <= BUFFER);
        let rails = match transfer {
            Transfer::Pull(region, _) if !is_staged => {
                let exposed =
                    1 + (1..RAILS).take_while(|&rail| on_rail(&region, rail).key != 0).count();
                exposed.min(state.rails).min(rails)
            }
            _ => 1,
        };
        let usable = |rail: usize| rail < rails && state.lines[rail].standing != Standing::Useless;
        let bandwidths: [u32; RAILS] = std::array::from_fn(|rail| {
            if usable(rail) { self.outlets[rail].rail.port.bandwidth.max(1) } else { 0 }
        });
        let Some(first) =
            first.filter(|_| bandwidths != [0; RAILS] && !(is_access && state.has_refusals))
        else {
            return false;
        };
        let parts = stripes(memory.length, bandwidths);
        let is_write = matches!(first, Operation::Write(_));
        let rails = parts.iter().rposition(|part| !part.is_empty()).map_or(1, |last| last + 1);
        let pinned = if is_staged {
            None
        } else {
            pin(Local(memory, rails, if is_write { Access::empty() } else { Access::LOCAL_WRITE }))
        };
        if !is_staged && pinned.is_none() {
            return false;
        }

        self.jobs.serial += 1;
        let (job, base, mut pieces) = (self.jobs.serial, memory.base.expose_provenance(), 0);
        for (rail, part) in parts
            .into_iter()
            .enumerate()
            .filter(|(rail, part)| !part.is_empty() || (*rail, memory.length) == (0, 0))
        {
            let (key, longest) = (
                pinned.as_ref().map(|pin| pin.0[rail].local_key),
                (self.outlets[rail].rail.port.longest as usize).max(BUFFER),
            );
            for start in (part.start..part.end.max(1)).step_by(longest) {
                let at = |remote: Remote| Remote {
                    address: remote.address.wrapping_add(start as u64),
                    ..remote
                };
                let operation = match (transfer, first) {
                    (Transfer::Pull(region, _), _) => Operation::Read(at(on_rail(&region, rail))),
                    (_, Operation::Read(remote)) => Operation::Read(at(remote)),
                    (_, Operation::Write(remote)) => Operation::Write(at(remote)),
                    _ => first,
                };
                state.lines[rail].waiting.push_back(Piece {
                    job,
                    operation,
                    address: base + start,
                    length: longest.min(part.end - start),
                    key,
                });
                pieces += 1;
            }
            self.jobs.busy.insert((peer, rail));
        }
        let landing = (is_staged && !is_write).then_some((base, memory.length));
        self.jobs.running.insert(
            job,
            Job { peer, request, is_access, pieces, value: Some(0), landing, _pin: pinned },
        );
        state.accesses += u32::from(is_access);
        self.counts.transfers += 1;
        (0..rails).for_each(|rail| self.pump(peer, rail));
        true
    }

    pub(super) fn pump_all(&mut self) {
        let mut from = (Peer(0), 0);
        while let Some(&(peer, rail)) = self.jobs.busy.range(from..).next() {
            self.pump(peer, rail);
            from = (peer, rail + 1);
        }
    }

    /// Posts a line's pieces while there is room.
    fn pump(&mut self, peer: Peer, rail: usize) {
        if self.jobs.busy.contains(&(peer, rail)) {
            self.open_line(peer, rail);
        }
        let flow = Flow { peer, transfers: true };
        let Some(Line { standing: Standing::Open, route: Some(route), waiting, last }) =
            connection(&mut self.connections, peer).map(|state| &mut state.lines[rail])
        else {
            return;
        };
        while let Some(&Piece { job, operation, address, length, key }) = waiting.front() {
            let is_idle = self.outlets[rail].open(route, flow).0 == 0;
            let order = order(last.filter(|_| !is_idle), operation, length);
            // Verbs has no way to ask for it, so there the line waits for the write's completion.
            if order == Order::Strong && !self.lane.is_direct() {
                return;
            }
            let Some((index, inline)) = self.outlets[rail].claim(route, flow) else { return };
            let source = match operation {
                Operation::Write(_) if length == 0 => Some(&[][..]),
                // SAFETY: the engine keeps a put's data as it is until the transfer has ended or been cut.
                Operation::Write(_) if key.is_none() => Some(unsafe {
                    std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address), length)
                }),
                _ => None,
            };
            let pieces = [source.unwrap_or_default()];
            let (data, slot) = match (key, source) {
                (Some(key), _) => (
                    Data::Registered(Slice { address: address as u64, length: length as u32, key }),
                    None,
                ),
                (None, Some(_)) if length <= inline => (Data::Inline(&pieces), None),
                (None, _) => {
                    let Some(slot) = self.outgoing.free.pop() else { return };
                    source.inspect(|source| {
                        self.outgoing.bytes(slot, length).copy_from_slice(source)
                    });
                    (Data::Registered(self.outgoing.slice(slot, length)), Some(slot))
                }
            };
            let work = Work { order, ..Work::new(operation, data) };
            // SAFETY: the job keeps the pin, and the note the slot.
            if unsafe { self.outlets[rail].post(index, route, work, Some(Note::Piece(job, slot))) }
                .is_err()
            {
                self.outgoing.free.extend(slot);
                // The queue pair has failed. If an entry is open, its completion will say why.
                if self.outlets[rail].open(route, flow).0 == 0 {
                    self.break_line(peer, rail, Failure::Flushed);
                }
                return;
            }
            waiting.pop_front();
            *last = Some(operation);
        }
        self.jobs.busy.remove(&(peer, rail));
    }

    pub(super) fn land_piece(&mut self, number: u64, slot: Option<u16>) {
        if let Some((job, slot)) = self.jobs.running.get_mut(&number).zip(slot) {
            match job.landing.map(|(address, length)| (address, self.outgoing.bytes(slot, length)))
            {
                Some((0, bytes)) => {
                    job.value = bytes.first_chunk().map(|word| u64::from_ne_bytes(*word))
                }
                // SAFETY: the engine lends the buffer until the transfer has ended or been cut.
                Some((address, bytes)) => unsafe {
                    std::ptr::with_exposed_provenance_mut::<u8>(address)
                        .copy_from(bytes.as_ptr(), bytes.len())
                },
                None => {}
            }
        }
        self.outgoing.free.extend(slot);
        self.jobs.end_piece(number);
    }

    /// Only a refusal shows that what was on the line has not been done. A read can be repeated anyway.
    pub(super) fn break_line(&mut self, peer: Peer, rail: usize, failure: Failure) {
        match failure {
            Failure::RemoteAccess => self.close_line(peer, rail, Standing::Closed),
            _ if rail == 0 => self.give_up(peer, rail, failure),
            _ => {
                let name = &self.outlets[rail].rail.name;
                self.warnings
                    .push(format!("{name} no longer carries a peer's large messages: {failure}"));
                self.close_line(peer, rail, Standing::Useless);
            }
        }
    }

    /// Takes the peer's transfers off the card, and never reports them.
    pub(super) fn stop_transfers(&mut self, peer: Peer) {
        (0..self.outlets.len()).for_each(|rail| self.close_line(peer, rail, Standing::Useless));
        self.jobs.forget(peer);
    }

    pub(super) fn close_line(&mut self, peer: Peer, rail: usize, standing: Standing) {
        let Some(state) = connection(&mut self.connections, peer) else { return };
        let Line { route, waiting, .. } =
            std::mem::replace(&mut state.lines[rail], Line { standing, ..Line::default() });
        state.has_refusals |= rail == 0 && state.accesses > 0;
        self.jobs.busy.remove(&(peer, rail));
        let posted = route
            .map(|route| self.outlets[rail].cut(&route, Flow { peer, transfers: true }))
            .unwrap_or_default();
        let notes =
            posted.into_iter().chain(waiting.iter().map(|piece| Note::Piece(piece.job, None)));
        for note in notes.rev() {
            if let Note::Piece(number, slot) = note {
                self.jobs.running.get_mut(&number).into_iter().for_each(|job| job.value = None);
                self.outgoing.free.extend(slot);
                self.jobs.end_piece(number);
            }
        }
    }

    #[inline]
    pub(super) fn report_jobs(&mut self, inbox: &mut impl Inbox) {
        while let Some(Job { peer, request, is_access, value, _pin, .. }) =
            self.jobs.ended.pop_front()
        {
            drop(_pin);
            if let Some(state) = connection(&mut self.connections, peer).filter(|_| is_access) {
                state.accesses -= 1;
                state.has_refusals &= state.accesses > 0;
            }
            self.counts.redone += u64::from(value.is_none());
            inbox.transferred(request, value);
        }
    }
}
