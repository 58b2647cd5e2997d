//! Regions that neighbours map, and taking that access back.
//!
//! A neighbour's loads and stores pass the [`Gate`] in our ring to it, so closing that ends them. If it
//! stands still in the middle of one, the region moves to new memory, and leaves it the old.

use super::Shm;
use super::channel::PassedDescriptor;
use crate::sys::mapping::{self, Mapping};
use crate::sys::{self, barrier, local};
use rustix::fs::{SeekFrom, seek};
use sinew_core::access::Key;
use sinew_core::engine::Fault;
use sinew_core::memory::Segment;
use sinew_core::ring::Gate;
use sinew_core::{Nanos, Peer};
use std::io;
use std::os::fd::OwnedFd;

/// A neighbour that is still inside an access after this long is not waited for.
const GRACE: Nanos = Nanos::millis(100);

/// A region of ours that neighbours may map.
pub(crate) struct SharedRegion {
    pub file: OwnedFd,
    /// Our mapping of the whole file, if they may write to it and it may be moved.
    pub movable: Option<Segment>,
}

/// The file of a neighbour's region, and the epoch of its gate in which it may be used.
pub(crate) struct PassedRegion {
    pub file: OwnedFd,
    pub epoch: u32,
}

impl Shm {
    /// If the file does not get there, the peer goes on asking in packets.
    pub fn share(&mut self, peer: Peer, key: Key) {
        if !self.regions.contains_key(&key) || !self.connect(peer) {
            return;
        }
        let Some(outbound) = &mut self.links[peer.index()].outbound else { return };
        let epoch = outbound.writer.control().gate().open(barrier::is_available());
        let passed = PassedDescriptor::Region { secret: key.secret(), epoch };
        if outbound.line.pass(passed, &self.regions[&key].file).is_ok() {
            outbound.regions.retain(|known| *known != key && self.regions.contains_key(known));
            outbound.regions.push(key);
        }
    }

    /// The file that `peer` sent before it answered, if it did.
    pub fn take_region(&mut self, peer: Peer, key: Key) -> Option<PassedRegion> {
        self.inbound(peer)?;
        self.answer(peer);
        let files = &mut self.inbound(peer)?.regions;
        files.remove(files.iter().position(|file| file.0 == key.secret())?).map(|file| file.1)
    }

    /// The gate that our accesses to the regions of `owner` pass.
    #[inline(always)]
    pub fn gate_of(&self, owner: Peer) -> Option<&Gate> {
        let inbound = self.inbound.get(self.links[owner.index()].inbound as usize)?;
        Some(inbound.reader.control().gate())
    }

    /// Lets `peer` begin no more direct accesses, and waits for `patience` for one that it has begun.
    /// Returns whether none is under way.
    fn close_gate(&self, peer: Peer, patience: Nanos) -> bool {
        let outbound = self.links[peer.index()].outbound.as_ref();
        let Some(outbound) = outbound.filter(|outbound| !outbound.regions.is_empty()) else {
            return true;
        };
        let (gate, deadline) = (outbound.writer.control().gate(), sys::now() + patience);
        let pause = || std::thread::sleep(std::time::Duration::from_micros(200));
        gate.close();
        if barrier::is_available() && !barrier::issue() {
            // Time too makes another processor's stores visible.
            pause();
        }
        while !gate.is_clear() && !local::has_ended(outbound.line.process) {
            if sys::now() >= deadline {
                return false;
            }
            pause();
        }
        true
    }

    /// Ends the direct accesses of `peer`. Returns the regions that it may yet write to, as it stands
    /// still in the middle of one.
    pub fn revoke(&mut self, peer: Peer) -> Vec<Key> {
        let is_clear = self.close_gate(peer, GRACE);
        let outbound = self.links[peer.index()].outbound.as_mut();
        let mut keys =
            outbound.map_or(Vec::new(), |outbound| std::mem::take(&mut outbound.regions));
        keys.retain(|key| {
            !is_clear && self.regions.get(key).is_some_and(|region| region.movable.is_some())
        });
        keys
    }

    /// Gives a region new memory at the same address. Neighbours that had mapped it go on in packets.
    pub fn relocate(&mut self, key: Key) -> io::Result<()> {
        for peer in (0..self.links.len() as u32).map(Peer) {
            let outbound = self.links[peer.index()].outbound.as_ref();
            if outbound.is_some_and(|outbound| outbound.regions.contains(&key))
                && !self.close_gate(peer, self.context.settings.timeout())
            {
                let why = "it stood still in the middle of an access for longer than SINEW_TIMEOUT";
                self.depart(peer, Fault::Silent, why.into());
            }
        }
        let Some(SharedRegion { file, movable: Some(memory) }) = self.regions.get_mut(&key) else {
            return Ok(());
        };
        let fresh = mapping::create("sinew-region", memory.length as u64)?;
        let (copy, mut end) = (Mapping::new(&fresh, 0, memory.length)?, 0);
        // Pages that were never touched stay so.
        while let Ok(start) = seek(&*file, SeekFrom::Data(end as u64))
            && start < memory.length as u64
        {
            let start = start as usize;
            end = (seek(&*file, SeekFrom::Hole(start as u64))? as usize)
                .clamp(start + 1, memory.length);
            // SAFETY: both mappings have `memory.length` bytes, and nothing refers to either's.
            unsafe { copy.base().add(start).copy_from(memory.base.add(start), end - start) };
        }
        // SAFETY: it replaces the region's own mapping, whose owner will unmap it.
        let moved = unsafe { Mapping::at(Some(memory.base), &fresh, 0, memory.length, true) }?;
        std::mem::forget(moved);
        *file = fresh;
        Ok(())
    }
}
