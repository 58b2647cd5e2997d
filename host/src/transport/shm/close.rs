//! Noticing that a neighbour has gone, and leaving one.

use super::channel::{Doorbell, LocalSocket};
use super::segment::Sender;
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
        let place = self.place(peer);
        if let (Some(inbound), Some(pair)) =
            (self.inbound.get(place), &mut self.neighbours[peer.index()].pair)
        {
            is_open &= inbound.link.drain(&mut pair.files);
        }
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
        let has_ended = |peer: &Peer| {
            self.rings(*peer).last().is_some_and(|(_, link)| local::has_ended(link.process))
        };
        for peer in Vec::from_iter(self.paired.iter().copied().filter(has_ended)) {
            self.read_sockets(peer);
            self.gone(peer);
        }
    }

    /// The peer's worker has closed its sockets, or said in a node segment that it has left. So it copies and writes no more.
    pub(super) fn gone(&mut self, peer: Peer) {
        // Its ring or its close packet may still be waiting to be accepted.
        self.accept_all();
        let packet = match *self.standing(peer) {
            Standing::Leaving => Some(self.ensure_pair(peer).close_packet),
            _ => self.rings(peer).find_map(|(control, _)| control.close.received()),
        };
        let packet = self.close_in_queue(peer).or(packet).or_else(|| {
            self.segments
                .doorbell(self.context.contact(peer).header.id.get())?
                .member
                .left
                .received()
        });
        let has_met = self.rings(peer).next().is_some() || self.doorbell(peer).is_some();
        let has_never_met = packet.is_none() && !has_met;
        self.neighbours[peer.index()].outbound = None;
        self.ensure_pair(peer).is_gone = true;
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
        self.close_queue_from(peer);
        let why = "its ring or queue holds bytes that are not a packet; look for a stray write in its process";
        self.lose(Loss::new(peer, Fault::Malformed, why));
    }

    pub(super) fn lose(&mut self, loss: Loss) {
        if std::mem::replace(self.standing(loss.peer), Standing::Lost) != Standing::Lost {
            self.rouse(loss.peer);
            self.departing.push(loss);
            self.has_chores = true;
        }
    }

    #[cold]
    pub(super) fn report_losses(&mut self, inbox: &mut impl Inbox, losses: &mut Vec<Loss>) {
        for loss in std::mem::take(&mut self.departing) {
            if self.has_packets_from(loss.peer) {
                self.departing.push(loss);
                continue;
            }
            self.retire(loss.peer, ClosePacket::ABORT);
            loss.log(&self.context);
            inbox.lost(loss.peer, loss.fault);
            losses.push(loss);
        }
    }

    fn has_packets_from(&mut self, peer: Peer) -> bool {
        let in_queue = self.queue_from(peer).map(|from| (from.segment, from.place));
        self.inbound(peer).is_some_and(|it| !it.broken && it.reader.is_ready())
            || in_queue.is_some_and(|(index, place)| {
                let segment = &mut self.segments.all[index];
                segment.senders[place as usize] == Sender::Peer(peer)
                    && segment.reader.has_from(place)
            })
    }

    fn close_queue_from(&mut self, peer: Peer) {
        if let Some((index, place)) = self.queue_from(peer).map(|it| (it.segment, it.place)) {
            self.segments.all[index].close(place);
        }
    }

    /// The doorbell of a peer with which we share a queue.
    pub(super) fn doorbell(&self, peer: Peer) -> Option<&Doorbell> {
        let from = || self.queue_from(peer).map(|from| &from.doorbell);
        self.queue_to(peer).map(|to| &to.doorbell).or_else(from)
    }

    /// The close packet that `peer` has left in a queue that we share.
    pub(super) fn close_in_queue(&self, peer: Peer) -> Option<ClosePacket> {
        let as_reader = || self.queue_to(peer)?.writer.words().from_reader.received();
        self.queue_from(peer).and_then(|it| it.words.from_writer.received()).or_else(as_reader)
    }

    /// Tells a rank that we leave the job.
    pub(super) fn leave(&self, rank: Peer, packet: ClosePacket) {
        if self.write_close(rank, packet) {
            return;
        }
        for segment in &self.segments.all {
            segment.directory.member(segment.place).left.send(packet);
        }
        // A member of one of our segments looks there when it finds us gone.
        if self.segments.doorbell(self.context.contact(rank).header.id.get()).is_none() {
            self.call_to_close(rank, packet);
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
        self.close_queue_from(peer);
        self.unmap_heap(peer);
        if let Some(pair) = &mut self.neighbours[peer.index()].pair {
            pair.to = None;
            pair.files.drop_heap();
        }
        if let Some(inbound) = self.inbound(peer) {
            inbound.broken = true;
            let _ = inbound.link.socket.as_ref().map(|it| it.shutdown(std::net::Shutdown::Write));
        }
    }

    /// Leaves the close packet in the rings and queues that we share with `peer`, and returns whether there is one.
    fn write_close(&self, peer: Peer, packet: ClosePacket) -> bool {
        // A ring in a node segment comes and goes, so the queue's words stand for it.
        let own = self.rings(peer).filter(|(_, link)| link.doorbell.is_none());
        let to = self.queue_to(peer).map(|it| (&it.writer.words().from_writer, &it.doorbell));
        let from = self.queue_from(peer).map(|it| (&it.words.from_reader, &it.doorbell));
        let rings = own.map(|(control, _)| control.close.send(packet)).count();
        for (word, doorbell) in to.into_iter().chain(from) {
            word.send(packet);
            doorbell.announce_close();
        }
        rings > 0 || self.doorbell(peer).is_some()
    }
}
