//! Copies straight between a peer's buffer and ours: with `memcpy` where its memory is a `Buffer`,
//! and by cross-memory attach where it is not.

use super::Shm;
use crate::sys::attach::{self, Remote};
use crate::sys::local;
use sinew_core::Peer;
use sinew_core::memory::{Foreign, ReceiveBuffer, SendBuffer};
use sinew_core::ring::{CLAIMS, ClaimState};
use sinew_core::wire::Region;
use std::io;
use std::os::fd::AsFd;

impl Shm {
    /// The region's key is one more than its offset in our heap, or 0 if it is not there.
    pub fn expose(&mut self, peer: Peer, buffer: &SendBuffer) -> Option<Region> {
        let (address, segments) = match buffer.contiguous() {
            Some(base) => (base.expose_provenance(), 0),
            None => buffer.segments().map(|(list, count)| (list.expose_provenance(), count))?,
        };
        let offset = self.heap.offset_of(buffer).filter(|_| self.share_heap(peer));
        let key = offset.map_or(0, |offset| offset + 1);
        Some(Region {
            address: (address as u64).into(),
            key: key.into(),
            segments: (segments as u64).into(),
        })
    }

    fn share_heap(&mut self, peer: Peer) -> bool {
        self.connect(peer);
        let Some(outbound) = &mut self.links[peer.index()].outbound else { return false };
        if let (false, Some(socket), Some(file)) =
            (outbound.shares_heap, &outbound.line.socket, self.heap.file())
        {
            outbound.shares_heap = local::send(socket, &[0], Some(file.as_fd())).is_ok();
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
        let Some(inbound) =
            self.inbound(peer).filter(|inbound| !inbound.refused && inbound.line.process != 0)
        else {
            return false;
        };
        let Err(error) = copy(inbound.line.process) else { return true };
        inbound.refused = true;
        self.site.log.info(format_args!("cross-memory attach to rank {peer} failed ({error}); its large messages now use rndv-pipeline"));
        false
    }

    pub fn read(
        &mut self,
        peer: Peer,
        region: &Region,
        offset: u64,
        mut room: ReceiveBuffer,
    ) -> bool {
        let (address, segments) = (region.address.get() as usize, region.segments.get() as usize);
        if peer == self.site.me {
            let pointer = std::ptr::with_exposed_provenance::<u8>(address);
            // SAFETY: no other process can write to our ring to ourselves, so this is the region of
            // a send of ours, which lasts until its receive has answered.
            let data = unsafe {
                match segments {
                    0 => Some(SendBuffer::new(pointer, offset as usize + room.len())),
                    _ => SendBuffer::vectored(std::slice::from_raw_parts(pointer.cast(), segments)),
                }
            };
            return data.map(|data| data.after(offset as usize).copy_to(&mut room)).is_some();
        }
        if segments > 0 {
            return offset == 0
                && self.attached(peer, |process| gather(process, address, segments, room));
        }
        if let Some(base) = self.mapped(peer, region, offset, room.len()) {
            // SAFETY: that many bytes are mapped there, and stay so during the copy.
            room.fill(unsafe { Foreign::new(base, room.len()) });
            return true;
        }
        let range = Remote { address: address.wrapping_add(offset as usize), length: room.len() };
        self.attached(peer, |process| attach::read(process, &mut [range], room))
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

    pub fn write(
        &mut self,
        receiver: Peer,
        ticket: u32,
        region: &Region,
        offset: u64,
        mut data: SendBuffer,
    ) {
        let outbound = self.links[receiver.index()].outbound.as_ref();
        if !outbound.is_some_and(|outbound| outbound.writer.control().claim(ticket).take(ticket)) {
            return;
        }
        let copied = match self.mapped(receiver, region, offset, data.len()) {
            Some(base) => {
                // SAFETY: that many bytes are mapped there, and the claim makes them ours to write.
                data.copy_to(&mut unsafe { ReceiveBuffer::new(base, data.len()) });
                true
            }
            None => {
                let address = region.address.get().wrapping_add(offset) as usize;
                self.attached(receiver, |process| attach::write(process, address, data))
            }
        };
        if let Some(outbound) = &self.links[receiver.index()].outbound {
            outbound.writer.control().claim(ticket).settle(ticket, copied);
            if outbound.writer.control().reader_bell().must_ring(self.light) {
                outbound.line.ring();
            }
        }
    }
}

/// Fills `room` from the `count` segments that the peer lists at `address`.
fn gather(
    process: i32,
    mut address: usize,
    mut count: usize,
    mut room: ReceiveBuffer,
) -> io::Result<()> {
    while !room.is_empty() {
        if count == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let mut list = attach::read_list(process, address, count)?;
        (address, count) = (address.wrapping_add(size_of_val(&list[..])), count - list.len());
        let length = list.iter().fold(0usize, |sum, range| sum.saturating_add(range.length));
        attach::read(process, &mut list, room.first(length))?;
        room = room.after(length);
    }
    Ok(())
}
