//! What a team's segment needs of the lane: a way to pass its memory, and to wake its sleepers.

use super::channel::PassedDescriptor;
use super::{NOWHERE, Shm};
use crate::sys::local;
use rustix::io::Errno;
use sinew_core::Peer;
use std::io;
use std::os::fd::OwnedFd;

impl Shm {
    /// Whether this rank's sleep begins with a process-wide barrier.
    pub fn is_light(&self) -> bool {
        self.light
    }

    pub fn give_segment(&mut self, peer: Peer, label: u64, file: &OwnedFd) -> io::Result<()> {
        self.ensure_ring(peer);
        let outbound = self.links[peer.index()].outbound.as_ref().ok_or(Errno::NOTCONN)?;
        Ok(outbound.line.pass(PassedDescriptor::TeamSegment(label), file)?)
    }

    /// The file that `peer` is known to have sent under this label.
    pub fn take_segment(&mut self, peer: Peer, label: u64) -> io::Result<OwnedFd> {
        if self.links[peer.index()].inbound == NOWHERE {
            self.accept();
        }
        self.answer(peer);
        // The kernel drops a file for which we have no descriptor left.
        let segments = &mut self.inbound(peer).ok_or(Errno::MFILE)?.segments;
        let place = segments.iter().position(|segment| segment.0 == label);
        Ok(place.and_then(|place| segments.remove(place)).ok_or(Errno::MFILE)?.1)
    }

    /// Any event on its sockets ends a sleep, so where there is no line a call and a hang-up will do.
    pub fn wake(&mut self, peer: Peer) {
        let link = &self.links[peer.index()];
        let inbound = self.inbound.get(link.inbound as usize).map(|inbound| &inbound.line);
        match link.outbound.as_ref().map(|outbound| &outbound.line).or(inbound) {
            Some(line) => line.ring(),
            None => drop(local::connect(self.context.contact(peer).header.id.get())),
        }
    }
}
