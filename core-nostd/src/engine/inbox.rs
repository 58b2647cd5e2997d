//! What each packet does. Nothing here sends: replies are queued for after the poll.

use super::flow::RECORD;
use super::request::{End, Marks, Request, Stage};
use super::state::{PeerState, State, charge};
use super::{Fault, Inbox, Intake};
use crate::memory::{Foreign, ReceiveBuffer};
use crate::table::{Full, Handle, NONE, Slab, Storage};
use crate::tag::Envelope;
use crate::wire::{FirstWithCredit, Lead, Malformed, Packet, Whole};
use crate::{Context, Peer};
use zerocopy::little_endian::U64;

/// Why a packet was not consumed.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub(super) enum Untaken {
    Full(#[from] Full),
    Malformed(#[from] Malformed),
    Fault(#[from] Fault),
}

pub(super) fn require(condition: bool) -> Result<(), Malformed> {
    if condition { Ok(()) } else { Err(Malformed) }
}

#[inline(always)]
pub(super) fn envelope(source: Peer, lead: Lead, tag: U64) -> Envelope {
    Envelope { context: Context(lead.argument()), source, tag: tag.get() }
}

impl<S: Storage> Inbox for State<S> {
    #[inline(always)]
    fn packet(&mut self, from: Peer, front: &[u8], back: Foreign<'_>) -> Intake {
        if let Some((header, payload)) = Whole::parse(front, back)
            && let Some(peer) = self.peers.get_mut(from).filter(|peer| peer.fault.is_none())
            && let envelope = envelope(from, header.lead, header.tag)
            && let Some(index) = self.posted.find(&envelope)
        {
            let arrival = peer.counters.count_received(payload.len() as u64);
            if peer.refund(payload.len() as u64) {
                self.mark_busy(from);
            }
            self.posted.remove(index);
            let request = &mut self.requests[index];
            request.end =
                if payload.len() <= request.buffer.len() { End::Done } else { End::Truncated };
            request.part = request.buffer.len() as u64;
            { request.buffer }.fill(payload);
            (request.stage, request.peer, request.arrival) = (Stage::Ended, from, arrival);
            (request.tag, request.length) = (envelope.tag, payload.len() as u64);
            if request.marks.intersects(Marks::DETACHED | Marks::REPORTED) {
                self.pass_on(index);
            }
            self.progressed = true;
            return if self.posted.is_empty() { Intake::Enough } else { Intake::Taken };
        }
        self.other_packet(from, front, back)
    }

    fn lost(&mut self, peer: Peer, fault: Fault) {
        self.lose(peer, fault);
    }

    fn returned(&mut self, peer: Peer) {
        if let Some(state) = self.peers.get_mut(peer).filter(|state| state.fault.is_some()) {
            PeerState { credit: state.credit, due: state.due, .. } = PeerState::new(self.window);
            (state.fault, state.owed, state.knows_window, state.doublings) = Default::default();
            (state.packeted, state.denied, state.order.refusal) = Default::default();
            self.progressed = true;
        }
    }

    fn landing(&mut self, from: Peer, header: &[u8]) -> Option<ReceiveBuffer> {
        Some(self.requests[self.continued(from, header)?].buffer)
            .filter(|room| room.packer().is_none())
    }

    fn landed(&mut self, from: Peer, header: &[u8], length: usize) {
        let Some(index) = self.continued(from, header) else { return };
        let request = &mut self.requests[index];
        let length = length.min(request.buffer.len());
        request.buffer = request.buffer.after(length);
        self.progressed = true;
        if request.stage == Stage::Assembling {
            self.advance(index, length);
        } else if request.buffer.is_empty() {
            self.finish_pulled(index);
        }
    }

    #[inline(always)]
    fn transferred(&mut self, request: Handle, value: Option<u64>) {
        self.take_back(request, value);
    }

    fn is_exposed(&self, request: Handle) -> bool {
        self.requests.get(request).is_some_and(|send| {
            matches!(send.stage, Stage::Queued | Stage::Announced | Stage::Revoking)
        })
    }
}

impl<S: Storage> State<S> {
    #[inline(never)]
    fn other_packet(&mut self, from: Peer, front: &[u8], back: Foreign<'_>) -> Intake {
        if let Some((header, payload)) = Whole::parse(front, back)
            && header.lead.argument() == Context::ACTIVE.0
            && self.land_active(from, header.tag.get(), payload)
        {
            return Intake::Enough;
        }
        // A receive that has had part of its message is no longer among the posted.
        let is_filling = |state: &Self| state.continued(from, front).is_some();
        let awaited = !self.posted.is_empty() || is_filling(self);
        let fault = match self.handle(from, front, back) {
            Ok(more) => {
                self.progressed = true;
                let is_last = !more && awaited && self.posted.is_empty() && !is_filling(self);
                return if is_last { Intake::Enough } else { Intake::Taken };
            }
            Err(Untaken::Full(_)) => return Intake::Later,
            Err(Untaken::Malformed(_)) => Fault::Malformed,
            Err(Untaken::Fault(fault)) => fault,
        };
        self.lose(from, fault);
        Intake::Broken
    }

    /// Returns whether the packet's message has more to come.
    fn handle(&mut self, from: Peer, front: &[u8], back: Foreign<'_>) -> Result<bool, Untaken> {
        let peer = self.peer(from)?;
        require(peer.fault.is_none())?;
        let assembling = peer.assembling;
        let (packet, payload) = Packet::parse(front, back)?;
        use Packet::{Announce, Describe, Flush, Get, Modify};
        if let Announce(_) | Get(_) | Modify(_) | Describe(_) | Flush(_) = packet {
            // Each may leave a request behind, for as long as the peer does not read our answer.
            self.admit(from, RECORD)?;
        }
        match packet {
            Packet::Whole(header) => {
                let envelope = envelope(from, header.lead, header.tag);
                let index = self.begin_eager(envelope, payload.len() as u64, payload)?;
                return self.assemble(index, payload);
            }
            Packet::FirstWithCredit(header) => return self.take_with_credit(from, header, payload),
            Packet::First(header) => {
                require(assembling == NONE && payload.len() as u64 <= header.length.get())?;
                let envelope = envelope(from, header.lead, header.tag);
                let index = self.begin_eager(envelope, header.length.get(), payload)?;
                self.peer(from)?.assembling = index;
                return self.assemble(index, payload);
            }
            Packet::Next(_) if assembling == NONE => return Err(Malformed.into()),
            Packet::Next(_) => return self.assemble(assembling, payload),
            Packet::Data(header) => match self.taken_early(from, header.receive.get()) {
                Some(index) => return self.assemble(index, payload),
                None => self.take_data(from, header.receive.get(), payload)?,
            },
            Packet::Announce(header) => self.note(from, header)?,
            Packet::Pull(header) => self.pulled(from, header)?,
            Packet::Share(header) => self.shared(from, header)?,
            Packet::Done(header) => self.answered(from, header)?,
            Packet::Revoke(header) => self.revoked(from, Handle(header.send.get())),
            Packet::Put(header) => {
                require(assembling == NONE && payload.len() as u64 <= header.length.get())?;
                let index = self.begin_put(from, header)?;
                self.peer(from)?.assembling = index;
                return self.assemble(index, payload);
            }
            Packet::Get(header) => self.serve_get(from, header)?,
            Packet::Modify(header) => self.serve_update(from, header)?,
            Packet::Describe(header) => self.serve_describe(from, header)?,
            Packet::Flush(header) => self.serve_flush(from, header.request.get())?,
            Packet::Answer(header) => self.take_answer(from, header)?,
            Packet::Credit(header) => {
                let peer = self.peer(from)?;
                peer.credit = peer.credit.saturating_add_unsigned(header.bytes.get());
                peer.due = peer.due.min(header.lead.argument() / 4).max(1);
                if peer.owed >= peer.due.into() {
                    self.mark_busy(from);
                }
            }
        }
        Ok(false)
    }

    #[cold]
    fn take_with_credit(
        &mut self,
        from: Peer,
        &FirstWithCredit { lead, tag, length, credit }: &FirstWithCredit,
        payload: Foreign<'_>,
    ) -> Result<bool, Untaken> {
        require(self.peer(from)?.assembling == NONE && payload.len() as u64 <= length.get())?;
        let index = self.begin_eager(envelope(from, lead, tag), length.get(), payload)?;
        // Only now, as a packet that finds no room is offered again.
        let peer = self.peer(from)?;
        peer.credit = peer.credit.saturating_add_unsigned(credit.get());
        peer.assembling = index;
        self.assemble(index, payload)
    }

    /// The index of a request that `peer` has named, if it is live and is about that peer.
    pub(super) fn owned(&self, peer: Peer, handle: u64) -> Option<u32> {
        let handle = Handle(handle);
        self.requests.get(handle).filter(|request| request.peer == peer).map(|_| handle.index())
    }

    /// The same, if it is a message that is being taken before its receive.
    pub(super) fn taken_early(&self, peer: Peer, handle: u64) -> Option<u32> {
        self.owned(peer, handle).filter(|&index| {
            let Request { stage, marks, offset, length, .. } = self.requests[index];
            matches!(stage, Stage::Stashed | Stage::Assembling)
                && marks.contains(Marks::BUFFERED)
                && !marks.contains(Marks::STRANDED)
                && offset < length
        })
    }

    /// Frees the request if there is no room.
    pub(super) fn list_unexpected(&mut self, index: u32, envelope: Envelope) -> Result<(), Full> {
        self.unexpected.insert(index, envelope).inspect_err(|_| _ = self.requests.free(index))
    }

    /// The receive for a new message, fitted to it, or else a new record in the unexpected queue
    /// at stage `unexpected`.
    pub(super) fn arrive(
        &mut self,
        envelope: Envelope,
        length: u64,
        unexpected: Stage,
    ) -> Result<u32, Full> {
        let index = match self.posted.find(&envelope) {
            Some(index) => index,
            // Half of a fixed table is kept for the receives that will empty the other half.
            None if self.unexpected.len() >= Slab::<Request, S>::LIMIT.div_ceil(2) => {
                return Err(Full);
            }
            None => {
                let index = self.request(envelope.source)?.0.index();
                if envelope.context == Context::ACTIVE {
                    self.requests[index].marks = Marks::ACTIVE | Marks::CLAIMED;
                } else {
                    self.list_unexpected(index, envelope)?;
                }
                let request = &mut self.requests[index];
                (request.stage, request.stashed) = (unexpected, Default::default());
                index
            }
        };
        let arrival = self.peer(envelope.source)?.counters.count_received(length);
        let request = &mut self.requests[index];
        request.arrival = arrival;
        (request.peer, request.tag, request.length, request.offset) =
            (envelope.source, envelope.tag, length, 0);
        if request.stage == Stage::Posted {
            request.fit();
        }
        Ok(index)
    }

    fn begin_eager(
        &mut self,
        envelope: Envelope,
        length: u64,
        payload: Foreign<'_>,
    ) -> Result<u32, Untaken> {
        if self.posted.find(&envelope).is_none() {
            self.admit(envelope.source, charge(length) as u64)?;
            self.stash.reserve(payload.len())?;
        }
        let index = self.arrive(envelope, length, Stage::Stashed)?;
        if self.requests[index].stage == Stage::Posted {
            self.shift(index, Stage::Assembling);
            self.refund(envelope.source, length);
        } else {
            self.hold(envelope.source, charge(length) as u64);
        }
        Ok(index)
    }

    fn assemble(&mut self, index: u32, payload: Foreign<'_>) -> Result<bool, Untaken> {
        let request = &mut self.requests[index];
        require(payload.len() as u64 <= request.length - request.offset)?;
        if request.stage == Stage::Stashed {
            self.stash.reserve(payload.len())?;
            self.stash.append(&mut request.stashed, payload);
        } else {
            request.buffer.fill(payload);
        }
        Ok(self.advance(index, payload.len()))
    }

    /// Counts more bytes of an eager message, and returns whether any are still to come.
    fn advance(&mut self, index: u32, bytes: usize) -> bool {
        self.requests[index].offset += bytes as u64;
        let Request { peer, stage, offset, length, .. } = self.requests[index];
        if offset < length {
            return true;
        }
        if let Some(peer) = self.peers.get_mut(peer).filter(|peer| peer.assembling == index) {
            peer.assembling = NONE;
        }
        if stage == Stage::Assembling {
            self.finish(index);
        } else {
            self.offer_if_active(index);
        }
        false
    }

    /// The receive whose buffer the payload under `header` goes on into.
    fn continued(&self, from: Peer, header: &[u8]) -> Option<u32> {
        let (index, stage) = match Packet::parse(header, Foreign::EMPTY).ok()?.0 {
            Packet::Next(_) => (self.peers.get(from)?.assembling, Stage::Assembling),
            Packet::Data(header) => (self.owned(from, header.receive.get())?, Stage::Pulled),
            _ => return None,
        };
        (self.requests.at(index)?.stage == stage).then_some(index)
    }
}
