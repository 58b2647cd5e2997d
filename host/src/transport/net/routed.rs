//! Keeps a peer to its own lane. One that was lost on another would end requests whose buffers a card still has.

use sinew_core::Peer;
use sinew_core::engine::{Fault, Inbox, Intake};
use sinew_core::memory::{Foreign, ReceiveBuffer};
use sinew_core::route::Lane;

/// An inbox that hears nothing on sockets of the peers that a card or shared memory leads to.
pub(crate) struct Routed<'a, I>(pub &'a mut I, pub &'a [Option<Lane>]);

impl<I> Routed<'_, I> {
    #[inline]
    fn admits(&self, peer: Peer) -> bool {
        matches!(self.1.get(peer.index()), None | Some(None | Some(Lane::Tcp | Lane::Udp)))
    }
}

impl<I: Inbox> Inbox for Routed<'_, I> {
    #[inline]
    fn packet(&mut self, from: Peer, front: &[u8], back: Foreign<'_>) -> Intake {
        if self.admits(from) { self.0.packet(from, front, back) } else { Intake::Taken }
    }

    fn lost(&mut self, peer: Peer, fault: Fault) {
        self.admits(peer).then(|| self.0.lost(peer, fault));
    }

    /// The ranks of a job do not restart, and one that came back would have missed messages.
    fn returned(&mut self, _: Peer) {}

    fn landing(&mut self, from: Peer, header: &[u8]) -> Option<ReceiveBuffer> {
        self.admits(from).then(|| self.0.landing(from, header))?
    }

    fn landed(&mut self, from: Peer, header: &[u8], length: usize) {
        self.0.landed(from, header, length);
    }
}
