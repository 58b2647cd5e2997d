//! Copies straight between a peer's buffer and ours: with `memcpy` where its memory is a `Buffer`,
//! and by cross-memory attach where it is not.

use super::attach::{self, Batch, Remote};
use super::{Pair, Shm};
use sinew_core::Peer;
use sinew_core::engine::Part;
use sinew_core::memory::{Foreign, ReceiveBuffer, SendBuffer};
use sinew_core::ring::{CLAIMS, ClaimState};
use std::io;

impl Shm {
    pub(super) fn may_attach(&self, peer: Peer) -> bool {
        let is_open = |pair: &Pair| !pair.refused && !pair.is_gone && pair.process != 0;
        self.tables.attach.is_ok() && self.hears(peer) && self.pair(peer).is_some_and(is_open)
    }

    fn has_left(&self, peer: Peer) -> bool {
        match (self.queue_from(peer), self.inbound.get(self.place(peer))) {
            (Some(from), _) => from.words.from_writer.received().is_some(),
            (None, ring) => ring.is_none_or(|it| it.reader.control().close.received().is_some()),
        }
    }

    /// Runs `copy` on the peer's process, unless that has been refused before.
    fn attached(&mut self, peer: Peer, copy: impl FnOnce(i32) -> io::Result<()>) -> bool {
        if !self.may_attach(peer) {
            return false;
        }
        let pair = self.ensure_pair(peer);
        let Err(error) = copy(pair.process) else { return true };
        pair.refused = true;
        self.context.log.info(format_args!("cross-memory attach to rank {peer} failed ({error}); its large messages now use rndv-pipeline"));
        false
    }

    pub fn read(&mut self, peer: Peer, parts: &[Part<ReceiveBuffer>]) -> bool {
        if self.has_left(peer) {
            return false;
        }
        let mut batch = Batch::default();
        for &Part { buffer: mut room, region, offset, .. } in parts {
            let [address, segments] = [region.address, region.segments].map(|it| it.get() as usize);
            let copied = if peer == self.context.me {
                // SAFETY: no other process can write to our ring to ourselves, so this is the region
                // of a send of ours, which lasts until its receive has answered.
                let data = unsafe { own_region(address, segments, offset as usize + room.len()) };
                data.map(|data| data.after(offset as usize).copy_to(&mut room)).is_some()
            } else if segments > 0 {
                offset == 0
                    && self.attached(peer, |pid| attach::gather(pid, address, segments, room))
            } else if let Some(base) = self.mapped(peer, region, offset, room.len()) {
                // SAFETY: that many bytes are mapped there, and stay so during the copy.
                room.fill(unsafe { Foreign::new(base, room.len()) });
                true
            } else {
                let (address, length) = (address.wrapping_add(offset as usize), room.len());
                let alone = |pid| attach::copy(pid, &mut [Remote { address, length }], room);
                batch.add(&room, address) || self.attached(peer, alone)
            };
            if !copied {
                return false;
            }
        }
        // SAFETY: the batch lists parts that we were given to fill.
        let copied =
            batch.is_empty() || self.attached(peer, |pid| unsafe { batch.copy::<true>(pid) });
        // A peer that has cut us off has had its buffers back, perhaps while we read them.
        copied && !self.has_left(peer)
    }

    pub fn offer(&mut self, sender: Peer, slot: u32) -> Option<u32> {
        self.next_ticket = self.next_ticket.wrapping_add(CLAIMS as u32);
        let ticket = self.next_ticket + slot;
        // The claims are in a ring, so from a sender that has none the receiver copies all.
        let may_help = self.pair(sender).is_some_and(|it| !it.is_gone) && sender != self.context.me;
        let inbound = self.inbound(sender).filter(|_| may_help)?;
        inbound.reader.control().claim(ticket).open(ticket);
        Some(ticket)
    }

    pub fn offer_state(&mut self, sender: Peer, ticket: u32, withdraw: bool) -> ClaimState {
        let is_gone = self.is_gone(sender);
        let Some(inbound) = self.inbound(sender) else { return ClaimState::Void };
        let claim = inbound.reader.control().claim(ticket);
        match if withdraw { claim.withdraw(ticket) } else { claim.state(ticket) } {
            // It died in the middle of its copy.
            ClaimState::Taken if is_gone => ClaimState::Void,
            state => state,
        }
    }

    pub fn write(&mut self, to: Peer, parts: &[Part<SendBuffer>]) {
        let (mut batch, mut copied) = (Batch::default(), true);
        let mut taken = heapless::Vec::<u32, CLAIMS>::new();
        for &Part { buffer: mut data, region, offset, ticket, .. } in parts.iter().take(CLAIMS) {
            if !self.outbound(to).is_some_and(|it| it.writer.control().claim(ticket).take(ticket)) {
                continue;
            }
            taken.extend([ticket]);
            if let Some(base) = self.mapped(to, region, offset, data.len()) {
                // SAFETY: that many bytes are mapped there, and the claim makes them ours to write.
                data.copy_to(&mut unsafe { ReceiveBuffer::new(base, data.len()) });
            } else {
                copied &= batch.add(&data, region.address.get().wrapping_add(offset) as usize);
            }
        }
        // SAFETY: the batch lists parts that we were given to send.
        copied &= batch.is_empty() || self.attached(to, |pid| unsafe { batch.copy::<false>(pid) });
        if let Some(outbound) = self.outbound(to) {
            for ticket in taken {
                outbound.writer.control().claim(ticket).settle(ticket, copied);
            }
            outbound.notify(self.light);
        }
    }
}

/// # Safety
/// `address` and `segments` must come from `expose` of a buffer of this process that is still in
/// use, and has at least `length` bytes.
unsafe fn own_region(address: usize, segments: usize, length: usize) -> Option<SendBuffer> {
    let pointer = std::ptr::with_exposed_provenance::<u8>(address);
    // SAFETY: the caller's contract.
    unsafe {
        match segments {
            0 => Some(SendBuffer::new(pointer, length)),
            _ => SendBuffer::vectored(std::slice::from_raw_parts(pointer.cast(), segments)),
        }
    }
}
