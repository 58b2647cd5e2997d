//! Packets through the queues of a node segment, and moving a busy pair to a ring and back.
//!
//! A writer introduces itself with one call to the reader's listener, and hangs up. So such a pair holds no descriptor
//! and no mapping.

use super::channel::{Doorbell, Inbound, Outbound, Trailer};
use super::segment::Sender;
use super::{Shm, Standing};
use rustix::io::Errno;
use sinew_base::transport::Loss;
use sinew_core::Peer;
use sinew_core::engine::{Carry, Inbox, Intake};
use sinew_core::memory::SendBuffer;
use sinew_core::proto::PairChoices;
use sinew_core::ring::Traffic;
use sinew_core::ring::queue::{Entry, Item, PairWords, QueueWriter};
use sinew_core::wire::{ClosePacket, Greeting, Purpose};
use std::io;
use std::os::fd::{AsFd, OwnedFd};

/// Our end of a peer's queue.
pub(super) struct ToQueue {
    pub writer: QueueWriter<'static>,
    pub doorbell: Doorbell,
    pub traffic: Traffic,
    /// The index of the segment, and the peer's place there.
    segment: usize,
    place: u32,
    /// The count of the borrowed ring when the period began.
    ring_count: u32,
    /// What was measured on the last ring, for the next.
    pub choices: Option<Box<(PairChoices, bool)>>,
}

/// A peer that writes to a queue of ours.
pub(super) struct FromQueue {
    pub words: &'static PairWords,
    pub doorbell: Doorbell,
    pub segment: usize,
    pub place: u32,
}

impl Shm {
    #[inline]
    pub(super) fn queue_to(&self, peer: Peer) -> Option<&ToQueue> {
        self.pair(peer)?.to.as_ref()
    }

    #[inline]
    pub(super) fn queue_from(&self, peer: Peer) -> Option<&FromQueue> {
        self.pair(peer)?.from.as_ref()
    }

    /// Starts to write to the peer's queue. Returns `false` if it takes a ring of its own.
    pub(super) fn open_queue(&mut self, peer: Peer) -> io::Result<bool> {
        let is_trusted = self.segments.is_expected() && self.context.is_of_job(peer);
        let Some(index) = is_trusted.then(|| self.home()).flatten() else { return Ok(false) };
        let segment = &self.segments.all[index];
        let Some(place) = segment.enter(&self.context.contact(peer).header) else {
            return Ok(false);
        };
        let (queue, doorbell) = (segment.queue(place), segment.doorbell(place));
        let Some(writer) = QueueWriter::new(queue, segment.place) else { return Ok(false) };
        let file = doorbell.member.wake_name().is_none().then(|| segment.file.as_fd());
        let trailer = [0, segment.inode, segment.place.into()];
        let process = self.call(peer, Greeting::new(Purpose::Queue), Some(trailer), file)?.process;
        writer.words().set_used();
        if process != 0 {
            doorbell.member.set_process(self.segments.namespace, process);
        }
        let (traffic, ring_count, choices) = Default::default();
        let pair = self.ensure_pair(peer);
        pair.process = process;
        pair.to =
            Some(ToQueue { writer, doorbell, traffic, segment: index, place, ring_count, choices });
        // It may have ended since the call, and been announced before we cared.
        self.look_for_closes();
        Ok(true)
    }

    /// Takes the introduction of a peer that writes to our queue.
    pub(super) fn admit_sender(&mut self, peer: Peer, trailer: Trailer, file: Option<OwnedFd>) {
        let [_, inode, place] = trailer;
        let known = self.segments.all.iter().position(|segment| segment.inode == inode);
        // The kernel drops a file for which we have no descriptor left.
        let index = match known.map_or_else(|| self.join(file.ok_or(Errno::MFILE)?, u64::MAX), Ok) {
            Ok(index) => index,
            Err(error) => {
                self.call_to_close(peer, ClosePacket::ABORT);
                return self.lose(Loss::system(peer, "map the node's shared memory", error));
            }
        };
        let is_welcome = self.is_present(peer) && !self.hears(peer);
        let segment = &mut self.segments.all[index];
        if segment.senders.get(place as usize) != Some(&Sender::Unknown) {
            return;
        }
        let place = place as u32;
        match segment.reader.queue().pair(place).filter(|_| is_welcome) {
            Some(words) => {
                segment.senders[place as usize] = Sender::Peer(peer);
                let from =
                    FromQueue { words, doorbell: segment.doorbell(place), segment: index, place };
                self.ensure_pair(peer).from = Some(from);
                self.look_for_closes();
            }
            None => segment.refuse(place),
        }
    }

    /// Sends a packet to a peer that has no ring from us. `None` if it has one by now, for the packet to go there.
    #[cold]
    #[inline(never)]
    pub(super) fn send_without_ring(
        &mut self,
        to: Peer,
        header: &[u8],
        payload: &SendBuffer,
        carry: Carry,
    ) -> Option<bool> {
        self.ensure_way(to);
        let neighbour = &mut self.neighbours[to.index()];
        let queue = neighbour.pair.as_mut()?.to.as_mut()?;
        if neighbour.standing == Standing::Lost {
            return Some(false);
        }
        if queue.traffic.count_packet(self.segments.period)
            && let Some(ring) = queue.writer.borrow_ring()
        {
            queue.doorbell.notify(self.light);
            // SAFETY: we have just been lent it.
            let ring = unsafe { self.segments.all[queue.segment].ring(queue.place, ring) };
            let mut outbound = Outbound::borrowed(ring, queue.writer.words(), self.light);
            outbound.link.doorbell = Some(queue.doorbell.clone());
            (outbound.choices, queue.ring_count) = (queue.choices.take(), 0);
            neighbour.outbound = Some(Box::new(outbound));
            self.segments.lenders.push(to);
            self.context.log.debug(format_args!("borrowed a ring of {}", self.context.name(to)));
            return None;
        }
        let is_sent = queue.writer.push(header, *payload, carry == Carry::Inline);
        if is_sent {
            queue.doorbell.notify(self.light);
        }
        Some(is_sent)
    }

    /// Gives back the rings that have been idle in the period that ends. One that is full is not idle.
    pub(super) fn return_idle_rings(&mut self) {
        self.segments.lenders.retain(|&peer| {
            let neighbour = &mut self.neighbours[peer.index()];
            let queue = neighbour.pair.as_mut().and_then(|pair| pair.to.as_mut());
            let (Some(queue), Some(outbound)) = (queue, &mut neighbour.outbound) else {
                return false;
            };
            let count = outbound.writer.count();
            let packets = count.wrapping_sub(std::mem::replace(&mut queue.ring_count, count));
            let is_idle = queue.traffic.is_idle(self.segments.period, packets);
            if !is_idle || outbound.writer.is_waiting() || !queue.writer.return_ring() {
                return true;
            }
            (queue.choices, neighbour.outbound) = (outbound.choices.take(), None);
            queue.doorbell.notify(self.light);
            self.context.log.debug(format_args!("returned a ring of {}", self.context.name(peer)));
            false
        });
    }

    /// Hands over the packets that wait in one of our queues.
    #[inline(never)]
    pub(super) fn drain_queue(&mut self, index: usize, inbox: &mut impl Inbox) {
        if self.segments.all[index].reader.fetch().is_err() {
            for sender in self.segments.all[index].senders.clone() {
                if let Sender::Peer(peer) = sender {
                    self.cut_off(peer);
                }
            }
        }
        while let Some(Entry { writer, item }) = self.segments.all[index].reader.entry() {
            let peer = self.sender(index, writer);
            let intake = match (peer, item) {
                (None, _) => Intake::Taken,
                (Some(peer), Item::Packet(front, back)) => inbox.packet(peer, &front, back),
                (Some(peer), Item::BorrowsRing(ring)) => self.lend_ring(peer, index, writer, ring),
                (Some(peer), Item::ReturnsRing) => self.take_ring_back(peer),
                (Some(_), Item::Corrupt) => Intake::Broken,
            };
            let segment = &mut self.segments.all[index];
            if intake == Intake::Later {
                segment.reader.skip();
                continue;
            }
            if segment.reader.take() {
                segment.doorbell(writer).notify(self.light);
                segment.reserves.retain(|reserve| reserve.0 != writer);
                segment.reserves.push((writer, self.segments.period));
            }
            self.segments.taken = self.segments.taken.wrapping_add(1);
            match (peer, intake) {
                (Some(peer), Intake::Broken) => self.cut_off(peer),
                (_, Intake::Enough) => return,
                _ => {}
            }
        }
    }

    /// Who writes from a place, unless its packets are to be dropped.
    #[inline]
    fn sender(&mut self, index: usize, place: u32) -> Option<Peer> {
        if self.segments.all[index].senders[place as usize] == Sender::Unknown {
            // It called before it wrote.
            self.accept_all();
            self.segments.stay_awake();
        }
        let segment = &mut self.segments.all[index];
        match segment.senders[place as usize] {
            Sender::Peer(peer) => return Some(peer),
            Sender::Unknown => segment.refuse(place),
            Sender::Closed => {}
        }
        None
    }

    #[cold]
    fn lend_ring(&mut self, peer: Peer, index: usize, place: u32, ring: usize) -> Intake {
        let is_taken = |it: &Inbound| it.lent == Some((index, ring));
        if self.inbound(peer).is_some() || self.inbound.iter().any(is_taken) {
            return Intake::Broken;
        }
        let segment = &self.segments.all[index];
        // SAFETY: it is one of ours, and has no other reader.
        let mut inbound = Inbound::lent(unsafe { segment.ring(segment.place, ring) }, peer);
        (inbound.lent, inbound.link.doorbell) =
            (Some((index, ring)), Some(segment.doorbell(place)));
        self.admit(inbound);
        self.segments.stay_awake();
        Intake::Taken
    }

    #[cold]
    fn take_ring_back(&mut self, peer: Peer) -> Intake {
        match self.inbound(peer).map(|it| (it.lent, it.reader.is_ready())) {
            // What is in the ring comes first.
            Some((Some(_), true)) => return Intake::Later,
            Some((Some((index, ring)), false)) => {
                self.remove_inbound(peer);
                self.segments.all[index].free_ring(ring);
            }
            _ => return Intake::Broken,
        }
        Intake::Taken
    }
}
