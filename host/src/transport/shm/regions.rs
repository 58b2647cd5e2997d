//! Regions that neighbours map, and taking that access back.
//!
//! A neighbour's loads and stores pass the [`Gate`] in its ring to us, so closing that ends them. If it
//! stands still in the middle of one, the region moves to new memory, and leaves it the old.

use super::channel::PassedDescriptor;
use super::{Shm, barrier};
use crate::sys::{self, local, mapping};
use sinew_core::access::{Key, Rights};
use sinew_core::engine::Fault;
use sinew_core::ring::Gate;
use sinew_core::{Nanos, Peer};
use std::io;
use std::os::fd::OwnedFd;

/// A neighbour that is still inside an access after this long is not waited for.
const GRACE: Nanos = Nanos::millis(100);

impl Shm {
    /// Opens the file of a region of `owner`, without its help.
    pub fn open_region(&mut self, owner: Peer, key: Key) -> Option<OwnedFd> {
        let descriptor = key.descriptor()?;
        self.ensure_ring(owner);
        mapping::open_in(self.links[owner.index()].outbound.as_ref()?.line.process, descriptor).ok()
    }

    /// Passes a region's file to a peer that has asked. If it does not get there, the peer goes on in
    /// packets. So does one outside the job, if the file has other regions too.
    pub fn share(&mut self, peer: Peer, key: Key) {
        if let Some(region) = self.regions.get(&key).cloned()
            && (region.has_own_file() || self.context.is_of_job(peer))
            && self.ensure_ring(peer)
            && let (Some(outbound), Some(file)) = (&self.links[peer.index()].outbound, &region.file)
        {
            let _ = outbound.line.pass(PassedDescriptor::Region(key.secret()), file);
        }
    }

    /// The file that `owner` passed before it answered, if it did.
    pub fn take_region(&mut self, owner: Peer, key: Key) -> Option<OwnedFd> {
        self.inbound(owner)?;
        self.answer(owner);
        let files = &mut self.inbound(owner)?.regions;
        files.remove(files.iter().position(|file| file.0 == key.secret())?).map(|file| file.1)
    }

    /// The gate that our accesses to the regions of `owner` pass.
    #[inline(always)]
    pub fn gate_to(&self, owner: Peer) -> Option<&Gate> {
        Some(self.links[owner.index()].outbound.as_ref()?.writer.control().gate())
    }

    /// Ends the direct accesses of `peer`. Returns the region that it may yet write to, if it stands
    /// still in the middle of one.
    pub fn revoke(&mut self, peer: Peer) -> Option<Key> {
        let place = self.links[peer.index()].inbound as usize;
        let gate = self.inbound.get(place)?.reader.control().gate();
        let was_open = gate.is_open();
        gate.close();
        if !was_open || self.regions.is_empty() {
            return None;
        }
        fence_neighbours();
        let (&key, region) = self.regions.iter().find(|(key, _)| gate.is_inside(**key))?;
        (!self.await_exit(place, key, GRACE) && region.grant.rights.contains(Rights::WRITE))
            .then_some(key)
    }

    /// Gives a region new memory at the same address. Neighbours that had mapped it go on in packets.
    pub fn relocate(&mut self, key: Key) -> io::Result<()> {
        let Some(region) = self.regions.get(&key).cloned() else { return Ok(()) };
        region.header().close(key.secret(), true);
        fence_neighbours();
        // A rank that has opened the file itself has queued its ring before that.
        self.accept();
        let is_stuck = |place: &usize| {
            self.inbound[*place].reader.control().gate().is_open()
                && !self.await_exit(*place, key, self.context.settings.timeout())
        };
        let stuck = (0..self.inbound.len()).filter(is_stuck).map(|place| self.inbound[place].peer);
        for peer in Vec::from_iter(stuck) {
            let why = "it stood still in the middle of an access for longer than SINEW_TIMEOUT";
            self.depart(peer, Fault::Silent, why.into());
        }
        region.move_to_new_file()?;
        region.header().open(key.secret(), region.grant, barrier::is_available());
        Ok(())
    }

    /// Returns whether the writer of an inbound ring is out of a region, or has ended, within `patience`.
    fn await_exit(&self, place: usize, key: Key, patience: Nanos) -> bool {
        let (inbound, deadline) = (&self.inbound[place], sys::now() + patience);
        let has_ended = || inbound.line.socket.is_none() || local::has_ended(inbound.line.process);
        while inbound.reader.control().gate().is_inside(key) && !has_ended() {
            if sys::now() >= deadline {
                return false;
            }
            pause();
        }
        true
    }
}

/// Makes what neighbours have written in their gates visible here, and what we have written there.
fn fence_neighbours() {
    sinew_core::direct::flush();
    if barrier::is_available() && !barrier::issue() {
        // Time too makes another processor's stores visible.
        pause();
    }
}

fn pause() {
    std::thread::sleep(std::time::Duration::from_micros(200));
}
