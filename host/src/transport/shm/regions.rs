//! Regions and team segments that neighbours map, and taking access to a region back.
//!
//! A neighbour's loads and stores pass the [`Gate`] in its ring or queue to us, so closing that ends them. If it
//! stands still in the middle of one, the region moves to new memory, and leaves it the old.

use super::channel::Passed;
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
        self.ensure_way(owner);
        self.gate_to(owner)?;
        mapping::open_in(self.pair(owner)?.process, descriptor).ok()
    }

    /// The file that `owner` passed before it answered, if it did.
    pub fn take_region(&mut self, owner: Peer, key: Key) -> Option<OwnedFd> {
        self.pair(owner)?;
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
        self.pass(peer, Passed::TeamSegment, [label, offset], file)
    }

    /// The team segment that `peer` is known to have sent under this label.
    pub fn take_segment(&mut self, peer: Peer, label: u64) -> io::Result<(OwnedFd, u64)> {
        // The kernel drops a file for which we have no descriptor left.
        Ok(self.take_file(peer, Passed::TeamSegment, label).ok_or(Errno::MFILE)?)
    }

    fn take_file(&mut self, peer: Peer, kind: Passed, label: u64) -> Option<(OwnedFd, u64)> {
        self.collect_files(peer);
        self.neighbours.get_mut(peer.index())?.pair.as_mut()?.files.take(kind, label)
    }

    /// The gate that our accesses to the regions of `owner` pass.
    #[inline(always)]
    pub fn gate_to(&self, owner: Peer) -> Option<&Gate> {
        match self.outbound(owner) {
            Some(outbound) => Some(outbound.gate),
            None => Some(&self.queue_to(owner)?.writer.words().gate),
        }
    }

    /// The gate that the accesses of `peer` to our regions pass.
    fn gate_from(&self, peer: Peer) -> Option<&Gate> {
        match self.queue_from(peer) {
            Some(from) => Some(&from.words.gate),
            None => Some(&self.inbound.get(self.place(peer))?.reader.control().gate),
        }
    }

    /// Ends the direct accesses of `peer`. Returns the region that it may yet write to, if it stands
    /// still in the middle of one.
    pub fn revoke(&mut self, peer: Peer) -> Option<Key> {
        let gate = self.gate_from(peer)?;
        let was_open = gate.is_open();
        gate.close();
        if !was_open || self.regions.is_empty() {
            return None;
        }
        fence_neighbours();
        let (&key, region) = self.regions.iter().find(|(key, _)| gate.is_inside(**key))?;
        let may_write = region.grant.rights.contains(Rights::WRITE);
        (!self.await_exit(peer, gate, key, GRACE) && may_write).then_some(key)
    }

    /// Gives a region new memory at the same address. Neighbours that had mapped it go on in packets.
    pub fn relocate(&mut self, key: Key) -> io::Result<()> {
        let Some(region) = self.regions.get(&key).cloned() else { return Ok(()) };
        region.header().close(key.secret(), true);
        fence_neighbours();
        // A rank that has opened the file itself has called before that.
        self.accept_all();
        let timeout = self.context.settings.timeout();
        let is_stuck = |&peer: &Peer| {
            let gate = self.gate_from(peer).filter(|gate| gate.is_open());
            gate.is_some_and(|gate| !self.await_exit(peer, gate, key, timeout))
        };
        for peer in Vec::from_iter(self.paired.iter().copied().filter(is_stuck)) {
            let why = "it stood still in the middle of an access for longer than SINEW_TIMEOUT";
            self.lose(Loss::new(peer, Fault::Silent, why));
        }
        region.move_to_new_file()?;
        region.header().open(key.secret(), region.grant, barrier::is_available());
        Ok(())
    }

    /// Returns whether `peer` is out of a region, or has ended, within `patience`.
    fn await_exit(&self, peer: Peer, gate: &Gate, key: Key, patience: Nanos) -> bool {
        let deadline = sys::now() + patience;
        let has_ended =
            || self.pair(peer).is_none_or(|it| it.is_gone || local::has_ended(it.process));
        while gate.is_inside(key) && !has_ended() {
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
