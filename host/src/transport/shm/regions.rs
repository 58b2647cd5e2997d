//! Regions and team segments that neighbours map, and taking access to a region back.
//!
//! A neighbour's loads and stores pass the [`Gate`] in its ring to us, so closing that ends them. If it
//! stands still in the middle of one, the region moves to new memory, and leaves it the old.

use super::channel::{Inbound, Passed};
use super::{Shm, barrier};
use crate::sys::{self, local, mapping};
use rustix::io::Errno;
use sinew_base::transport::Loss;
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
        mapping::open_in(self.ensure_ring(owner)?.link.process, descriptor).ok()
    }

    /// The file that `owner` passed before it answered, if it did.
    pub fn take_region(&mut self, owner: Peer, key: Key) -> Option<OwnedFd> {
        self.take_file(owner, Passed::Region, key.secret()).map(|(file, _)| file)
    }

    /// Passes the file that has a team segment, and its offset there.
    pub fn give_segment(
        &mut self,
        peer: Peer,
        label: u64,
        file: &OwnedFd,
        offset: u64,
    ) -> io::Result<()> {
        Ok(self.ensure_ring(peer).ok_or(Errno::NOTCONN)?.pass(
            Passed::TeamSegment,
            [label, offset],
            file,
        )?)
    }

    /// The team segment that `peer` is known to have sent under this label.
    pub fn take_segment(&mut self, peer: Peer, label: u64) -> io::Result<(OwnedFd, u64)> {
        if self.inbound(peer).is_none() {
            self.accept_all();
        }
        // The kernel drops a file for which we have no descriptor left.
        Ok(self.take_file(peer, Passed::TeamSegment, label).ok_or(Errno::MFILE)?)
    }

    fn take_file(&mut self, peer: Peer, kind: Passed, label: u64) -> Option<(OwnedFd, u64)> {
        self.inbound(peer)?;
        self.read_sockets(peer);
        let files = &mut self.inbound(peer)?.files[kind as usize];
        files
            .remove(files.iter().position(|file| file.0[0] == label)?)
            .map(|([_, offset], file)| (file, offset))
    }

    /// The gate that our accesses to the regions of `owner` pass.
    #[inline(always)]
    pub fn gate_to(&self, owner: Peer) -> Option<&Gate> {
        Some(&self.outbound(owner)?.writer.control().gate)
    }

    /// Ends the direct accesses of `peer`. Returns the region that it may yet write to, if it stands
    /// still in the middle of one.
    pub fn revoke(&mut self, peer: Peer) -> Option<Key> {
        let inbound = self.inbound.get(self.place(peer))?;
        let gate = &inbound.reader.control().gate;
        let was_open = gate.is_open();
        gate.close();
        if !was_open || self.regions.is_empty() {
            return None;
        }
        fence_neighbours();
        let (&key, region) = self.regions.iter().find(|(key, _)| gate.is_inside(**key))?;
        let may_write = region.grant.rights.contains(Rights::WRITE);
        (!inbound.await_exit(key, GRACE) && may_write).then_some(key)
    }

    /// Gives a region new memory at the same address. Neighbours that had mapped it go on in packets.
    pub fn relocate(&mut self, key: Key) -> io::Result<()> {
        let Some(region) = self.regions.get(&key).cloned() else { return Ok(()) };
        region.header().close(key.secret(), true);
        fence_neighbours();
        // A rank that has opened the file itself has queued its ring before that.
        self.accept_all();
        let timeout = self.context.settings.timeout();
        let open = self.inbound.iter().filter(|inbound| inbound.reader.control().gate.is_open());
        let stuck = open.filter(|inbound| !inbound.await_exit(key, timeout));
        for peer in Vec::from_iter(stuck.map(|inbound| inbound.peer)) {
            let why = "it stood still in the middle of an access for longer than SINEW_TIMEOUT";
            self.lose(Loss::new(peer, Fault::Silent, why));
        }
        region.move_to_new_file()?;
        region.header().open(key.secret(), region.grant, barrier::is_available());
        Ok(())
    }
}

impl Inbound {
    /// Returns whether the writer is out of a region, or has ended, within `patience`.
    fn await_exit(&self, key: Key, patience: Nanos) -> bool {
        let deadline = sys::now() + patience;
        let has_ended = || self.link.socket.is_none() || local::has_ended(self.link.process);
        while self.reader.control().gate.is_inside(key) && !has_ended() {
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
