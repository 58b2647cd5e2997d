//! What each packet does. Nothing here sends: replies are queued for after the poll.

use super::flow::RECORD;
use super::request::{End, Marks, Request, Stage};
use super::state::{State, charge, link};
use super::{Fault, Inbox, Intake};
use crate::memory::{Foreign, ReceiveBuffer};
use crate::table::Stashed;
use crate::table::{Full, Handle, NONE, Storage, Table};
use crate::tag::Envelope;
use crate::wire::{Announce, Done, Flags, Malformed, Packet, Pull, Refusal, Share};
use crate::{Context, Peer};

/// Why a packet was not consumed.
enum Untaken {
    Full,
    Fault(Fault),
}

impl From<Full> for Untaken {
    fn from(_: Full) -> Self {
        Untaken::Full
    }
}

impl From<Fault> for Untaken {
    fn from(fault: Fault) -> Self {
        Untaken::Fault(fault)
    }
}

impl From<Malformed> for Untaken {
    fn from(_: Malformed) -> Self {
        Untaken::Fault(Fault::Malformed)
    }
}

fn require(condition: bool) -> Result<(), Malformed> {
    if condition { Ok(()) } else { Err(Malformed) }
}

impl<S: Storage> Inbox for State<S> {
    #[inline(always)]
    fn packet(&mut self, from: Peer, front: &[u8], back: Foreign<'_>) -> Intake {
        let parsed = Packet::parse(front, back);
        if let Ok((Packet::Whole(header), payload)) = parsed
            && self.peers.get(from).is_some_and(|peer| peer.fault.is_none())
            && let envelope = (Envelope {
                context: Context(header.lead.argument()),
                source: from,
                tag: header.tag.get(),
            })
            && let Some(index) = self.posted.find(&envelope)
        {
            self.posted.remove(index);
            let arrival = self.consume(from, payload.len() as u64);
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
            (state.fault, state.credit, state.owed) = (None, self.window.into(), 0);
            (state.packeted, state.doublings) = Default::default();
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
        if let Ok((Packet::Whole(header), payload)) = Packet::parse(front, back)
            && header.lead.argument() == Context::ACTIVE.0
            && self.peers.get(from).is_some_and(|peer| peer.fault.is_none())
            && self.land_active(from, header.tag.get(), payload)
        {
            return Intake::Enough;
        }
        // A receive that has had part of its message is no longer among the posted.
        let is_filling = |state: &Self| state.continued(from, front).is_some();
        let awaited = !self.posted.is_empty() || is_filling(self);
        match self.handle(from, front, back) {
            Ok(more) => {
                self.progressed = true;
                if more || !awaited || !self.posted.is_empty() || is_filling(self) {
                    Intake::Taken
                } else {
                    Intake::Enough
                }
            }
            Err(Untaken::Full) => Intake::Later,
            Err(Untaken::Fault(fault)) => {
                self.dropped += 1;
                self.lose(from, fault);
                Intake::Broken
            }
        }
    }

    /// Returns whether the packet's message has more to come.
    fn handle(&mut self, from: Peer, front: &[u8], back: Foreign<'_>) -> Result<bool, Untaken> {
        let peer = self.peer(from)?;
        require(peer.fault.is_none())?;
        let assembling = peer.assembling;
        let envelope =
            |context: u32, tag: u64| Envelope { context: Context(context), source: from, tag };
        let (packet, payload) = Packet::parse(front, back)?;
        if let Packet::Announce(_)
        | Packet::Get(_)
        | Packet::Modify(_)
        | Packet::Describe(_)
        | Packet::Flush(_) = packet
        {
            // Each may leave a request behind, for as long as the peer does not read our answer.
            self.admit(from, RECORD)?;
        }
        match packet {
            Packet::Whole(header) => {
                let envelope = envelope(header.lead.argument(), header.tag.get());
                let index = self.begin_eager(envelope, payload.len() as u64, payload)?;
                return self.assemble(index, payload);
            }
            Packet::First(header) => {
                require(assembling == NONE && payload.len() as u64 <= header.length.get())?;
                let envelope = envelope(header.lead.argument(), header.tag.get());
                let index = self.begin_eager(envelope, header.length.get(), payload)?;
                self.peer(from)?.assembling = index;
                return self.assemble(index, payload);
            }
            Packet::Next(_) => {
                require(assembling != NONE)?;
                return self.assemble(assembling, payload);
            }
            Packet::Data(header) => match self.taken_early(from, header.receive.get()) {
                Some(index) => return self.assemble(index, payload),
                None => self.take_data(from, header.receive.get(), payload)?,
            },
            Packet::Announce(header) => {
                self.note(envelope(header.lead.argument(), header.tag.get()), header)?
            }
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
            Packet::Modify(header) => self.serve_update(from, header, header.update()?)?,
            Packet::Describe(header) => self.serve_describe(from, header)?,
            Packet::Flush(header) => self.serve_flush(from, header.request.get())?,
            Packet::Answer(header) => self.take_answer(from, header)?,
            Packet::Described(header) => self.take_description(from, header)?,
            Packet::Credit(header) => {
                let peer = self.peer(from)?;
                peer.credit = peer.credit.saturating_add_unsigned(header.bytes.get());
            }
        }
        Ok(false)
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

    /// The index of an announced send that `peer` has named.
    fn announced(&self, peer: Peer, handle: u64) -> Result<u32, Malformed> {
        let index = self.owned(peer, handle).ok_or(Malformed)?;
        require(matches!(
            self.requests[index].stage,
            Stage::Announced | Stage::Revoking | Stage::Writing
        ))?;
        Ok(index)
    }

    /// The receive for a new message, fitted to it, or else a new record in the unexpected queue
    /// at stage `unexpected`.
    fn arrive(&mut self, envelope: Envelope, length: u64, unexpected: Stage) -> Result<u32, Full> {
        let index = match self.posted.find(&envelope) {
            Some(index) => index,
            // Half of a fixed table is kept for the receives that will empty the other half.
            None if self.unexpected.len() >= <S::Requests<Request>>::LIMIT.div_ceil(2) => {
                return Err(Full);
            }
            None => {
                let index = self.request(envelope.source)?.0.index();
                if envelope.context == Context::ACTIVE {
                    self.requests[index].marks = Marks::ACTIVE | Marks::CLAIMED;
                } else {
                    self.unexpected
                        .insert(index, envelope)
                        .inspect_err(|_| self.requests.free(index))?;
                }
                (self.requests[index].stage, self.requests[index].stashed) =
                    (unexpected, Stashed::EMPTY);
                index
            }
        };
        let arrival = self.count_received(envelope.source, length);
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
        (self.requests.entries.get(index as usize)?.stage == stage).then_some(index)
    }

    fn note(&mut self, envelope: Envelope, header: &Announce) -> Result<(), Full> {
        let index = self.arrive(envelope, header.length.get(), Stage::Noted)?;
        self.charge_record(index);
        let (request, flags) = (&mut self.requests[index], header.lead.flags());
        (request.remote, request.region, request.flags) =
            (Handle(header.send.get()), header.region, flags - Flags::EARLY);
        if request.stage == Stage::Posted {
            self.start_rendezvous(index);
        } else if self.closing {
            self.refuse(index, Flags::DISCARDED, 0);
        } else if envelope.context == Context::ACTIVE {
            self.offer_if_active(index);
        } else if flags.contains(Flags::EARLY) && !self.peer(envelope.source)?.is_limited {
            self.requests[index].flags = flags;
            self.stalled.push(&mut self.requests.entries, index, link);
        }
        Ok(())
    }

    /// Answers an announcement that has no receive, and forgets it.
    pub(super) fn refuse(&mut self, index: u32, why: Flags, reason: u32) {
        self.shift(index, Stage::Replying);
        let request = &mut self.requests[index];
        (request.flags, request.slot) = (why, reason);
        request.marks = (request.marks & Marks::CHARGED) | Marks::DETACHED;
    }

    fn pulled(&mut self, from: Peer, header: &Pull) -> Result<(), Malformed> {
        let index = self.announced(from, header.send.get())?;
        let request = &mut self.requests[index];
        require((1..=request.length).contains(&header.length.get()))?;
        if request.context == Context::PAYLOAD && header.length.get() < request.length {
            request.end = End::Refused(Refusal::TOO_LONG);
        }
        request.buffer = request.buffer.first(header.length.get() as usize);
        request.remote = Handle(header.receive.get());
        if !header.lead.flags().contains(Flags::WATCHED) {
            request.marks.remove(Marks::WATCHED);
        }
        if header.lead.flags().contains(Flags::EARLY) {
            self.spend_credit(index);
        }
        self.shift(index, Stage::Streaming);
        Ok(())
    }

    fn shared(&mut self, from: Peer, header: &Share) -> Result<(), Malformed> {
        let index = self.announced(from, header.send.get())?;
        let request = &mut self.requests[index];
        let (offset, part) = (header.offset.get(), header.length.get());
        require(offset.checked_add(part).is_some_and(|end| end <= request.length))?;
        (request.offset, request.part) = (offset, part);
        (request.ticket, request.region) = (header.lead.argument(), header.region);
        self.shift(index, Stage::Writing);
        Ok(())
    }

    fn answered(&mut self, from: Peer, header: &Done) -> Result<(), Malformed> {
        let watched = self.owned(from, header.send.get()).filter(|&index| {
            let Request { stage, marks, .. } = self.requests[index];
            matches!(stage, Stage::Streaming | Stage::Streamed) && marks.contains(Marks::WATCHED)
        });
        let index = watched.map_or_else(|| self.announced(from, header.send.get()), Ok)?;
        // A tagged message that is too long is its receiver's error alone.
        let is_payload = self.requests[index].context == Context::PAYLOAD;
        let end = match header.lead.flags() {
            flags if flags.contains(Flags::REVOKED) => End::Cancelled,
            flags if flags.contains(Flags::DISCARDED) => End::Lost(Fault::Left),
            flags if flags.contains(Flags::REFUSED) && is_payload => {
                End::Refused(Refusal(header.lead.argument() as u8))
            }
            _ => End::Done,
        };
        if header.lead.flags().contains(Flags::EARLY) {
            self.spend_credit(index);
        }
        self.finish_as(index, end);
        Ok(())
    }

    /// If the message is not among the unexpected, it has been matched and takes its course.
    fn revoked(&mut self, from: Peer, send: Handle) {
        // From both ends, as sends are taken back oldest first or youngest first.
        let inwards =
            self.unexpected.iter().zip(self.unexpected.iter_back()).flat_map(<[u32; 2]>::from);
        let found = inwards.take(self.unexpected.len()).find(|&index| {
            let request = &self.requests[index];
            request.stage == Stage::Noted
                && !request.marks.contains(Marks::STRANDED)
                && request.peer == from
                && request.remote == send
        });
        if let Some(index) = found {
            self.refuse(index, Flags::REVOKED, 0);
        }
    }
}
