//! Copies straight between a peer's buffer and ours: with `memcpy` where its memory is a `Buffer`,
//! and by cross-memory attach where it is not.

use super::Shm;
use super::attach::{self, Batch, Remote};
use super::channel::PassedDescriptor;
use crate::sys::mapping::{self, Mapping};
use sinew_core::Peer;
use sinew_core::engine::Part;
use sinew_core::memory::{Foreign, ReceiveBuffer, SendBuffer};
use sinew_core::ring::{CLAIMS, ClaimState, Control};
use sinew_core::wire::Region;
use std::io;
use std::os::fd::OwnedFd;

/// A neighbour's heap, as far as we have mapped it.
#[derive(Default)]
pub(super) struct PeerHeap {
    pub file: Option<OwnedFd>,
    mapping: Option<Mapping>,
}

impl PeerHeap {
    /// The address of `length` bytes at `offset`. It is good until the next call.
    pub fn locate(&mut self, offset: u64, length: usize) -> Option<*mut u8> {
        let end = offset.checked_add(length as u64)?;
        let covers = |mapping: &Mapping| end <= mapping.len() as u64;
        if !self.mapping.as_ref().is_some_and(covers) {
            let file = self.file.as_ref()?;
            self.mapping = Mapping::new(file, 0, mapping::size(file).ok()? as usize).ok();
        }
        self.mapping
            .as_ref()
            .filter(|mapping| covers(mapping))
            .map(|mapping| mapping.base().wrapping_add(offset as usize))
    }
}

impl Shm {
    /// The region's key is one more than its offset in our heap, or 0 if it is not there.
    pub fn expose(&mut self, peer: Peer, buffer: &SendBuffer) -> Option<Region> {
        let (address, segments) = match buffer.contiguous() {
            Some(base) => (base.expose_provenance(), 0),
            None => buffer.segments().map(|(list, count)| (list.expose_provenance(), count))?,
        };
        let offset = self
            .heap
            .offset_of(buffer)
            .filter(|_| self.context.is_rank(peer) && self.share_heap(peer));
        let key = offset.map_or(0, |offset| offset + 1);
        Some(Region {
            address: (address as u64).into(),
            key: key.into(),
            segments: (segments as u64).into(),
        })
    }

    fn share_heap(&mut self, peer: Peer) -> bool {
        self.ensure_ring(peer);
        let Some(outbound) = &mut self.links[peer.index()].outbound else { return false };
        if let (false, Some(file)) = (outbound.shares_heap, self.heap.arena.file()) {
            outbound.shares_heap = outbound.line.pass(PassedDescriptor::Heap, file).is_ok();
        }
        outbound.shares_heap
    }

    /// Where `length` bytes at `offset` into a region of the peer's heap are mapped here.
    fn mapped(
        &mut self,
        peer: Peer,
        region: &Region,
        offset: u64,
        length: usize,
    ) -> Option<*mut u8> {
        let offset = region.key.get().checked_sub(1)?.checked_add(offset)?;
        if self.inbound(peer)?.heap.file.is_none() {
            // The file was sent before the packet that refers to it.
            self.answer(peer);
        }
        self.inbound(peer)?.heap.locate(offset, length)
    }

    /// Runs `copy` on the peer's process, unless that has been refused before.
    fn attached(&mut self, peer: Peer, copy: impl FnOnce(i32) -> io::Result<()>) -> bool {
        let allowed = self.tables.attach.is_ok();
        let Some(inbound) = self
            .inbound(peer)
            .filter(|inbound| allowed && !inbound.refused && inbound.line.process != 0)
        else {
            return false;
        };
        let Err(error) = copy(inbound.line.process) else { return true };
        inbound.refused = true;
        self.context.log.info(format_args!("cross-memory attach to rank {peer} failed ({error}); its large messages now use rndv-pipeline"));
        false
    }

    pub fn read(&mut self, peer: Peer, parts: &[Part<ReceiveBuffer>]) -> bool {
        let has_left = |shm: &mut Shm| {
            let control = shm.inbound(peer).map(|inbound| inbound.reader.control());
            control.is_none_or(|control| control.received_close().is_some())
        };
        if has_left(self) {
            return false;
        }
        let mut batch = Batch::default();
        for &Part { buffer: mut room, region, offset, .. } in parts {
            let (address, segments) =
                (region.address.get() as usize, region.segments.get() as usize);
            let copied = if peer == self.context.me {
                // SAFETY: no other process can write to our ring to ourselves, so this is the region
                // of a send of ours, which lasts until its receive has answered.
                let data = unsafe { own_region(address, segments, offset as usize + room.len()) };
                data.map(|data| data.after(offset as usize).copy_to(&mut room)).is_some()
            } else if segments > 0 {
                offset == 0
                    && self
                        .attached(peer, |process| attach::gather(process, address, segments, room))
            } else if let Some(base) = self.mapped(peer, &region, offset, room.len()) {
                // SAFETY: that many bytes are mapped there, and stay so during the copy.
                room.fill(unsafe { Foreign::new(base, room.len()) });
                true
            } else {
                let (address, length) = (address.wrapping_add(offset as usize), room.len());
                let alone =
                    |process| attach::copy(process, &mut [Remote { address, length }], room);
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
        copied && !has_left(self)
    }

    pub fn offer(&mut self, sender: Peer, slot: u32) -> Option<u32> {
        self.next_ticket = self.next_ticket.wrapping_add(CLAIMS as u32);
        let ticket = self.next_ticket + slot;
        let inbound = self.inbound(sender).filter(|inbound| inbound.line.socket.is_some())?;
        inbound.reader.control().claim(ticket).open(ticket);
        Some(ticket)
    }

    pub fn offer_state(&mut self, sender: Peer, ticket: u32, withdraw: bool) -> ClaimState {
        let Some(inbound) = self.inbound(sender) else { return ClaimState::Void };
        let claim = inbound.reader.control().claim(ticket);
        match if withdraw { claim.withdraw(ticket) } else { claim.state(ticket) } {
            // It died in the middle of its copy.
            ClaimState::Taken if inbound.line.socket.is_none() => ClaimState::Void,
            state => state,
        }
    }

    fn control_for(&self, receiver: Peer) -> Option<&Control> {
        self.links[receiver.index()].outbound.as_ref().map(|outbound| outbound.writer.control())
    }

    pub fn write(&mut self, receiver: Peer, parts: &[Part<SendBuffer>]) {
        let (mut batch, mut taken, mut copied) =
            (Batch::default(), heapless::Vec::<u32, CLAIMS>::new(), true);
        for &Part { buffer: mut data, region, offset, ticket, .. } in parts.iter().take(CLAIMS) {
            if !self.control_for(receiver).is_some_and(|control| control.claim(ticket).take(ticket))
            {
                continue;
            }
            taken.extend([ticket]);
            if let Some(base) = self.mapped(receiver, &region, offset, data.len()) {
                // SAFETY: that many bytes are mapped there, and the claim makes them ours to write.
                data.copy_to(&mut unsafe { ReceiveBuffer::new(base, data.len()) });
            } else {
                copied &= batch.add(&data, region.address.get().wrapping_add(offset) as usize);
            }
        }
        // SAFETY: the batch lists parts that we were given to send.
        copied &=
            batch.is_empty() || self.attached(receiver, |pid| unsafe { batch.copy::<false>(pid) });
        if let Some(outbound) = &self.links[receiver.index()].outbound {
            let control = outbound.writer.control();
            for ticket in taken {
                control.claim(ticket).settle(ticket, copied);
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
