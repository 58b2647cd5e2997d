//! Where the packets of a `ud` connection on a card go.

use super::connected::Connected;
use sinew_base::transport::WorkerContext;
use sinew_core::Peer;
use sinew_core::engine::{Fault, Inbox, Intake};
use sinew_core::memory::{Foreign, ReceiveBuffer};
use sinew_core::wire::WireUp;

/// Gives wire-up messages to the connected lane, and packets to the engine. It keeps the losses for later.
pub(super) struct Sorter<'a, I> {
    pub context: &'a WorkerContext,
    pub inbox: &'a mut I,
    pub connected: &'a mut Option<Connected>,
    pub lost: &'a mut Vec<(Peer, Fault)>,
}

impl<I: Inbox> Inbox for Sorter<'_, I> {
    #[inline]
    fn packet(&mut self, from: Peer, front: &[u8], back: Foreign<'_>) -> Intake {
        match self.connected.as_mut().filter(|connected| connected.serves(from)) {
            Some(connected) => WireUp::parse(front)
                .and_then(|wire_up| connected.hear(self.context, from, wire_up))
                .map_or(Intake::Broken, |()| Intake::Taken),
            None => self.inbox.packet(from, front, back),
        }
    }

    fn lost(&mut self, peer: Peer, fault: Fault) {
        self.lost.push((peer, fault));
    }

    /// As on `udp`, a peer that has been lost stays so.
    fn returned(&mut self, _: Peer) {}

    fn landing(&mut self, _: Peer, _: &[u8]) -> Option<ReceiveBuffer> {
        None
    }

    fn landed(&mut self, _: Peer, _: &[u8], _: usize) {}
}

/// The engine of an application that is computing.
pub(super) struct Away;

impl Inbox for Away {
    fn packet(&mut self, _: Peer, _: &[u8], _: Foreign<'_>) -> Intake {
        Intake::Later
    }

    fn lost(&mut self, _: Peer, _: Fault) {}

    fn returned(&mut self, _: Peer) {}

    fn landing(&mut self, _: Peer, _: &[u8]) -> Option<ReceiveBuffer> {
        None
    }

    fn landed(&mut self, _: Peer, _: &[u8], _: usize) {}
}
