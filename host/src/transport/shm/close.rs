//! Noticing that a neighbour has gone, and leaving one.

use super::channel::{LocalSocket, Passed};
use super::{Shm, Standing};
use crate::sys::local;
use sinew_base::transport::Loss;
use sinew_core::engine::{Fault, Inbox};
use sinew_core::wire::ClosePacket;
use sinew_core::{Nanos, Peer};

/// How often the peers' processes are checked for having ended.
const ASK_EVERY: Nanos = Nanos::millis(1000);

impl Shm {
    /// One of the peer's sockets has news.
    pub(super) fn read_sockets(&mut self, peer: Peer) {
        let mut is_open =
            self.outbound(peer).is_none_or(|it| it.link.drain(&mut Default::default()));
        is_open &= self.inbound(peer).is_none_or(|inbound| inbound.link.drain(&mut inbound.files));
        self.rouse(peer);
        if !is_open {
            self.gone(peer);
        }
    }

    /// A child that a peer has forked keeps its sockets open, so its process is checked too.
    pub fn notice_hidden_deaths(&mut self, now: Nanos) {
        if now - self.asked < ASK_EVERY {
            return;
        }
        self.asked = now;
        for peer in self.peers() {
            if self.rings(peer).last().is_some_and(|(_, link)| local::has_ended(link.process)) {
                self.read_sockets(peer);
                self.gone(peer);
            }
        }
    }

    /// The peer's worker has closed its sockets, so it copies and writes no more.
    pub(super) fn gone(&mut self, peer: Peer) {
        // Its ring or its close packet may still be waiting to be accepted.
        self.accept_all();
        let packet = match *self.standing(peer) {
            Standing::Leaving(packet) => Some(packet),
            _ => self.rings(peer).find_map(|(control, _)| control.received_close()),
        };
        let has_never_met = packet.is_none() && self.rings(peer).next().is_none();
        self.neighbours[peer.index()].outbound = None;
        if let Some(inbound) = self.inbound(peer) {
            inbound.link = LocalSocket::default();
        }
        let has_lost_us = Some(ClosePacket { after_losing: Some(self.context.me) }) == packet;
        if packet == Some(ClosePacket::ABORT) || has_lost_us && self.context.is_rank(peer) {
            let why = "it could not keep its connection to us; see its own output for why";
            self.lose(Loss::new(peer, Fault::Restarted, why));
        } else if has_never_met && !self.context.is_rank(peer) {
            self.lose(Loss { fault: Fault::Gone, ..Loss::ended(peer, None) });
        } else {
            self.lose(Loss::ended(peer, packet));
        }
    }

    /// The peer has broken the protocol. Its process may live on, so its claims must stay mapped.
    #[cold]
    pub(super) fn cut_off(&mut self, peer: Peer) {
        if let Some(inbound) = self.inbound(peer) {
            inbound.broken = true;
        }
        let why =
            "its ring holds bytes that are not a packet; look for a stray write in its process";
        self.lose(Loss::new(peer, Fault::Malformed, why));
    }

    pub(super) fn lose(&mut self, loss: Loss) {
        if std::mem::replace(self.standing(loss.peer), Standing::Lost) != Standing::Lost {
            self.rouse(loss.peer);
            self.departing.push(loss);
        }
    }

    #[cold]
    pub(super) fn report_losses(&mut self, inbox: &mut impl Inbox, losses: &mut Vec<Loss>) {
        for loss in std::mem::take(&mut self.departing) {
            if self.inbound(loss.peer).is_some_and(|it| !it.broken && it.reader.is_ready()) {
                self.departing.push(loss);
                continue;
            }
            self.retire(loss.peer, ClosePacket::ABORT);
            loss.log(&self.context);
            inbox.lost(loss.peer, loss.fault);
            losses.push(loss);
        }
    }

    pub(super) fn hang_up(&mut self, peer: Peer, packet: ClosePacket) {
        let was_open = std::mem::replace(self.standing(peer), Standing::Lost) != Standing::Lost;
        if self.departing.extract_if(.., |loss| loss.peer == peer).count() > 0 || was_open {
            self.retire(peer, packet);
        }
    }

    /// Stops polling a lost peer, and lets it know if it is still there. The engine may yet ask
    /// about its claims, so a ring from it stays mapped.
    fn retire(&mut self, peer: Peer, packet: ClosePacket) {
        self.rest(peer);
        self.revoke(peer);
        self.write_close(peer, packet);
        self.neighbours[peer.index()].outbound = None;
        if let Some(inbound) = self.inbound(peer) {
            (inbound.broken, inbound.heap) = (true, None);
            inbound.files[Passed::Heap as usize].clear();
            let _ = inbound.link.socket.as_ref().map(|it| it.shutdown(std::net::Shutdown::Write));
        }
    }

    /// Leaves the close packet in the rings that we share with `peer`, and returns whether there is one.
    pub(super) fn write_close(&self, peer: Peer, packet: ClosePacket) -> bool {
        self.rings(peer).map(|(control, _)| control.send_close(packet)).count() > 0
    }
}
