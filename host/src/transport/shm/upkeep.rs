//! What a node segment needs from time to time: noticing who has left or died, and taking memory back.
//!
//! No socket's closing reports the end of such a peer. One that leaves says so in the segment. For the deaths, the
//! members share the work of checking on each other, and whoever finds one tells all.

use super::segment::{NodeSegment, Sender};
use super::{Shm, Standing};
use crate::sys::local;
use sinew_core::ring::node::CHECK_EVERY;
use sinew_core::wire::ClosePacket;
use sinew_core::{Nanos, Peer};

/// A worker that has packets coming leaves the checks to those that wait, unless they are this late.
const BUSY_PATIENCE: Nanos = Nanos::millis(1000);

impl NodeSegment {
    /// Drops a sender's packets from now on.
    pub fn close(&mut self, place: u32) {
        if std::mem::replace(&mut self.senders[place as usize], Sender::Closed) != Sender::Closed {
            self.closed.push(place);
        }
    }

    /// The same, for one that is no peer of ours, and has to be told.
    pub fn refuse(&mut self, place: u32) {
        self.close(place);
        if let Some(words) = self.reader.queue().pair(place) {
            words.from_reader.send(ClosePacket::ABORT);
            self.doorbell(place).announce_close();
        }
    }

    /// Whether a sender will touch our queue no more, and all its packets have been taken.
    fn is_done_with(&mut self, place: u32) -> bool {
        let words = self.reader.queue().pair(place);
        let has_closed = words.is_some_and(|words| words.from_writer.received().is_some());
        (has_closed || self.directory.member(place).has_ended()) && !self.reader.has_from(place)
    }
}

impl Shm {
    /// Call it whenever the sockets' events have been polled.
    #[inline]
    pub fn tend_queues(&mut self, now: Nanos) {
        if !self.segments.all.is_empty() {
            if now - self.segments.period_began >= CHECK_EVERY {
                self.end_period(now);
            }
            self.check_members(now);
        }
    }

    fn check_members(&mut self, now: Nanos) {
        let patience = if self.segments.was_busy { BUSY_PATIENCE } else { Nanos(0) };
        let (own, mut has_news) = (self.context.own().header.id.get(), false);
        for segment in &mut self.segments.all {
            for member in segment.directory.due(now, patience).filter(|it| it.id() != own) {
                // A forked child keeps the name, and a process may outlive its worker. If our own name is free,
                // this thread is in another network namespace, where all are.
                if member.process(self.segments.namespace).is_some_and(local::has_ended)
                    || local::is_free(member.id()) && !local::is_free(own)
                {
                    segment.directory.mark_ended(member);
                }
            }
            has_news |= segment.directory.ends.take(&mut segment.ends_seen);
        }
        if has_news {
            self.notice_closes();
        }
    }

    /// Has the next poll look for peers that have left.
    pub(super) fn look_for_closes(&mut self) {
        self.may_have_closes = true;
    }

    /// Finds the peers in a segment that have left or ended.
    #[cold]
    pub(super) fn notice_closes(&mut self) {
        self.may_have_closes = false;
        let has_left = |peer: &Peer| {
            let is_leaving = self.neighbours[peer.index()].standing == Standing::Leaving;
            let has_ended = self.doorbell(*peer).map(|it| is_leaving || it.member.has_ended());
            has_ended.is_some_and(|has_ended| has_ended || self.close_in_queue(*peer).is_some())
                && !self.is_gone(*peer)
        };
        for peer in Vec::from_iter(self.paired.iter().copied().filter(has_left)) {
            self.gone(peer);
        }
    }

    fn end_period(&mut self, now: Nanos) {
        self.return_idle_rings();
        let in_rings = self.inbound[..self.polled].iter().map(|inbound| inbound.reader.count());
        let (taken, segments) =
            (in_rings.fold(self.segments.taken, u32::wrapping_add), &mut self.segments);
        segments.was_busy = std::mem::replace(&mut segments.taken_before, taken) != taken;
        for segment in &mut segments.all {
            let mut reserves = std::mem::take(&mut segment.reserves);
            for (place, _) in reserves.extract_if(.., |reserve| reserve.1 != segments.period) {
                let start = segment.layout.area(segment.place).start;
                let empty =
                    |it: std::ops::Range<_>| _ = segment.empty(start + it.start..start + it.end);
                segment.reader.empty_reserve(place, empty);
                segment.doorbell(place).notify(self.light);
            }
            segment.reserves = reserves;
        }
        (segments.period, segments.period_began) = (segments.period.wrapping_add(1), now);
        for index in 0..self.segments.all.len() {
            let mut closed = std::mem::take(&mut self.segments.all[index].closed);
            closed.retain(|&place| !self.reclaim(index, place));
            self.segments.all[index].closed = closed;
        }
    }

    /// Takes back the cell and the ring that a closed sender had, if it is done with them.
    fn reclaim(&mut self, index: usize, place: u32) -> bool {
        let segment = &mut self.segments.all[index];
        if !segment.is_done_with(place) {
            return false;
        }
        segment.reader.reclaim(place);
        if let Some(ring) = segment.reader.ring_of(place) {
            if let Some(lent) = self.inbound.iter().find(|it| it.lent == Some((index, ring))) {
                self.remove_inbound(lent.peer);
            }
            self.segments.all[index].free_ring(ring);
        }
        true
    }
}
