//! Flushes and fences: waiting for what has been started with one peer, and holding back what follows.

use super::origin::Verb;
use super::request::{End, Marks, Request, Stage};
use super::state::State;
use super::{Engine, Fabric, Transfer};
use crate::Peer;
use crate::table::{Full, Handle, List, NONE, Storage};

/// What a flush waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flush {
    /// The earlier accesses have been done.
    Accesses,
    /// Also, the earlier sends have left. One whose protocol waits for its receive has left once it is announced.
    Sends,
    /// Also, the peer has taken the announced messages that it may take before their receives. After
    /// that the sender may go.
    Departure,
}

/// One peer's flushes and fences.
#[derive(Default)]
pub(super) struct Ordering {
    /// Whether an access has been started since the last flush, and how many flushes have yet to end.
    pub has_accessed: bool,
    flushes: u32,
    /// The fence that new operations wait for, in `held`.
    pub fence: Option<u32>,
    pub held: List,
    /// The refusal that a fence has met, which is for the next flush.
    pub refusal: Option<crate::access::Denial>,
    /// Our announced sends that are marked `EARLY`, and those of them that are `STARVED`.
    pub early: u32,
    pub starved: u32,
}

impl<F: Fabric, S: Storage> Engine<F, S> {
    /// Whether a flush would have nothing to wait for, and no refusal to report.
    #[inline]
    pub fn is_flushed(&self, peer: Peer, flush: Flush) -> bool {
        self.state.peers.get(peer).is_none_or(|state| {
            let order = &state.order;
            let has_sends = match flush {
                Flush::Accesses => false,
                Flush::Sends => order.starved > 0 || !state.outbox.is_empty(),
                Flush::Departure => order.early > 0 || !state.outbox.is_empty(),
            };
            !order.has_accessed && order.flushes == 0 && order.refusal.is_none() && !has_sends
        })
    }

    /// Whether something short would go straight into the lane to `peer`.
    #[inline]
    pub fn is_clear(&self, peer: Peer) -> bool {
        self.state.peers.get(peer).is_none_or(|state| {
            state.outbox.is_empty() && state.order.starved == 0 && state.order.fence.is_none()
        })
    }

    /// Whether operations with `peer` wait for a fence.
    #[inline]
    pub fn is_fenced(&self, peer: Peer) -> bool {
        self.state.peers.get(peer).is_some_and(|state| state.order.fence.is_some())
    }

    /// Starts a flush. It fails if an access since the last one was refused. It needs an answer from the
    /// peer only if there has been any access.
    pub fn flush(&mut self, peer: Peer, flush: Flush) -> Result<Handle, Full> {
        let awaited = match flush {
            Flush::Accesses => Marks::empty(),
            Flush::Sends => Marks::STARVED,
            Flush::Departure => Marks::EARLY,
        };
        self.start_flush(peer, awaited, Marks::FLUSH)
    }

    /// Holds back every later operation with `peer`, until the earlier accesses are done and the earlier sends
    /// have gone into the lane.
    pub fn fence(&mut self, peer: Peer) -> Result<(), Full> {
        if !self.is_flushed(peer, Flush::Sends) {
            self.start_flush(peer, Marks::empty(), Marks::FLUSH | Marks::FENCE | Marks::DETACHED)?;
        }
        Ok(())
    }

    fn start_flush(&mut self, to: Peer, awaited: Marks, marks: Marks) -> Result<Handle, Full> {
        self.state.peer(to)?;
        let handle = self.state.request(to)?.0;
        let peer = self.state.peer(to)?;
        // An earlier flush may yet be cancelled, or be waiting for sends that this one does not wait for.
        let has_accessed = core::mem::take(&mut peer.order.has_accessed) || peer.order.flushes > 0;
        peer.order.flushes += 1;
        let is_next = has_accessed
            && peer.is_open()
            && (awaited.is_empty() || peer.order.early == 0)
            && !marks.contains(Marks::FENCE)
            && peer.packeted.allows(Verb::Flush);
        // The card may do it.
        let (verb, marks, slot) = (Verb::Flush, marks | Marks::WINDOW, awaited.bits());
        self.state.requests[handle.index()] = Request {
            peer: to,
            verb,
            marks,
            slot,
            ticket: has_accessed.into(),
            ..Request::default()
        };
        if is_next && self.lend_at_once(to, handle, Transfer::Flush) {
            return Ok(handle);
        }
        Ok(self.start(handle, to, Stage::Flushing))
    }
}

impl<S: Storage> State<S> {
    /// Puts a new operation in its peer's outbox, or behind its fence.
    #[inline]
    pub(super) fn enqueue(&mut self, index: u32, stage: Stage) {
        let request = &mut self.requests[index];
        let Some(peer) = self.peers.get_mut(request.peer) else { return };
        if let Some(fault) = peer.fault {
            return self.finish_as(index, End::Lost(fault));
        }
        if peer.order.fence.is_some() {
            request.resumes = stage;
            return self.shift(index, Stage::Held);
        }
        if request.marks.contains(Marks::FENCE) {
            // Without its table the engine sends nothing by `try_send`, which knows of no fence.
            (peer.order.fence, peer.whole_below) = (Some(index), 0);
        }
        self.shift(index, stage);
    }

    /// A flush has reached the front of its outbox, so every send before it has been begun.
    #[cold]
    pub(super) fn begin_flush(&mut self, index: u32) {
        let request = &mut self.requests[index];
        let Some(peer) = self.peers.get(request.peer) else { return };
        let awaited = Marks::from_bits_retain(request.slot);
        request.arrival = peer.counters.sent.iter().sum();
        request.offset = match awaited {
            Marks::STARVED => peer.order.starved.into(),
            Marks::EARLY => peer.order.early.into(),
            _ => 0,
        };
        if request.offset > 0 { self.shift(index, Stage::Draining) } else { self.drained(index) }
    }

    fn drained(&mut self, index: u32) {
        let request = &mut self.requests[index];
        match request.stage {
            _ if request.ticket == 0 => self.finish(index),
            // It keeps its place, so that it answers for no later access.
            Stage::Flushing => request.stage = Stage::Asking,
            _ => self.shift(index, Stage::Asking),
        }
    }

    /// A flush, a fence or an `EARLY` send with these `marks` has ended.
    #[inline(never)]
    pub(super) fn end_ordered(&mut self, index: u32, marks: Marks) {
        let request = &mut self.requests[index];
        let (to, place) = (request.peer, core::mem::take(&mut request.arrival));
        let Some(peer) = self.peers.get_mut(to) else { return };
        let (order, is_lost) = (&mut peer.order, peer.fault.is_some());
        if marks.contains(Marks::EARLY) {
            order.early -= 1;
            order.starved -= u32::from(marks.contains(Marks::STARVED));
            if !is_lost {
                self.count_down(to, place, marks);
            }
            return;
        }
        order.flushes -= 1;
        order.has_accessed |= request.end == End::Cancelled;
        match (marks.contains(Marks::FENCE), request.end) {
            (true, End::Denied(denial)) => _ = order.refusal.get_or_insert(denial),
            (false, End::Done | End::Denied(_)) => {
                request.end = order.refusal.take().map_or(request.end, End::Denied)
            }
            _ => {}
        }
        order.fence.take_if(|fence| *fence == index);
        while let Some(peer) = self.peers.get(to).filter(|_| !is_lost)
            && let (None, Some(held)) = (peer.order.fence, peer.order.held.first())
        {
            self.enqueue(held, self.requests[held].resumes);
        }
    }

    /// The flushes that wait for this send of ours have one fewer to wait for.
    fn count_down(&mut self, to: Peer, place: u64, marks: Marks) {
        let mut next = self.queues.draining.head;
        while next != NONE {
            let index = next;
            next = self.requests.link(index).next;
            let flush = &mut self.requests[index];
            if flush.peer == to && place <= flush.arrival && marks.bits() & flush.slot != 0 {
                flush.offset -= 1;
                if flush.offset == 0 {
                    self.drained(index);
                }
            }
        }
    }
}
