//! The packets of a rendezvous: an announcement, and what each side says about it.

use super::Fault;
use super::inbox::{envelope, require};
use super::request::{End, Marks, Request, Stage};
use super::state::State;
use crate::table::{Full, Handle, Storage};
use crate::wire::{Announce, Done, Flags, Malformed, Pull, Refusal, Share};
use crate::{Context, Peer};

impl<S: Storage> State<S> {
    /// The index of an announced send that `peer` has named.
    fn announced(&self, peer: Peer, handle: u64) -> Result<u32, Malformed> {
        let index = self.owned(peer, handle).ok_or(Malformed)?;
        require(self.requests[index].stage.is_announced()).map(|()| index)
    }

    pub(super) fn note(&mut self, from: Peer, header: &Announce) -> Result<(), Full> {
        let envelope = envelope(from, header.lead, header.tag);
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
            self.requests.push(&mut self.stalled, index);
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

    pub(super) fn pulled(&mut self, from: Peer, header: &Pull) -> Result<(), Malformed> {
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

    pub(super) fn shared(&mut self, from: Peer, header: &Share) -> Result<(), Malformed> {
        let index = self.announced(from, header.send.get())?;
        let request = &mut self.requests[index];
        let (offset, part) = (header.offset.get(), header.length.get());
        require(offset.checked_add(part).is_some_and(|end| end <= request.length))?;
        (request.offset, request.part) = (offset, part);
        (request.ticket, request.region) = (header.lead.argument(), header.region);
        self.shift(index, Stage::Writing);
        Ok(())
    }

    pub(super) fn answered(&mut self, from: Peer, header: &Done) -> Result<(), Malformed> {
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
    pub(super) fn revoked(&mut self, from: Peer, send: Handle) {
        // From both ends, as sends are taken back oldest first or youngest first.
        let inwards =
            self.unexpected.iter().zip(self.unexpected.iter_back()).flat_map(<[u32; 2]>::from);
        let found = inwards.take(self.unexpected.len()).find(|&index| {
            let Request { stage, marks, peer, remote, .. } = self.requests[index];
            (stage, peer, remote) == (Stage::Noted, from, send) && !marks.contains(Marks::STRANDED)
        });
        if let Some(index) = found {
            self.refuse(index, Flags::REVOKED, 0);
        }
    }
}
