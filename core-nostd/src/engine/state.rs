//! The engine's tables, and the one place where a request moves between queues.

use super::flow::{Idle, RECORD};
use super::offload::Packeted;
use super::order::Ordering;
use super::request::{End, Marks, Request, Stage};
use super::target::Exposed;
use super::{Fault, Traffic};
use crate::Peer;
use crate::access::Denial;
use crate::memory::ReceiveBuffer;
use crate::table::{CHUNK, Stash};
use crate::table::{Full, Handle, Link, List, NONE, PeerMap, Slab, Storage};
use crate::tag::{Posted, Unexpected};

pub(super) struct PeerState {
    /// Bytes that we may still send unannounced. One long message may overdraw it.
    pub credit: i64,
    /// Bytes of theirs that we have consumed and not yet credited.
    pub owed: u64,
    /// Bytes that we hold for them: see `flow`.
    pub held: u64,
    /// When they were first found stalled, since we last let go of anything that we held for them.
    pub neglected_since: crate::Nanos,
    /// How often we have doubled their window.
    pub doublings: u8,
    /// Whether they are not trusted.
    pub is_limited: bool,
    pub order: Ordering,
    /// Requests that have a packet to send, in the order that they must send it.
    pub outbox: List,
    /// The request that their `Next` packets belong to.
    pub assembling: u32,
    /// Our sends that they may be copying from.
    pub announced: u32,
    next_busy: u32,
    /// Messages shorter than this are `eager-short`.
    pub short_below: u16,
    /// Messages shorter than this are one packet, and may go straight into the lane.
    pub whole_below: u16,
    is_busy: bool,
    /// We have read the rest of a pipeline of theirs, so its packets may come late.
    pub is_overtaken: bool,
    pub fault: Option<Fault>,
    /// The first of their accesses that was refused unheard since their last flush.
    pub denied: Option<Denial>,
    pub packeted: Packeted,
    pub counters: Traffic,
}

impl PeerState {
    /// As if nothing had ever been said. Its outbox must be empty.
    pub fn reset(&mut self, window: u32) {
        (self.credit, self.owed, self.assembling, self.whole_below) = (window.into(), 0, NONE, 0);
        (self.fault, self.denied, self.counters) = (None, None, Traffic::default());
        (self.packeted, self.is_overtaken) = (Packeted::default(), false);
        (self.doublings, self.is_limited, self.order) = (0, false, Ordering::NEW);
    }
}

pub(super) struct State<S: Storage> {
    pub me: Peer,
    pub window: u32,
    /// Whether anything has happened in this call of `progress`.
    pub progressed: bool,
    pub closing: bool,
    /// The first of the peers that we have something to send to.
    pub busy: u32,
    /// How many requests are in the six lists of direct copies.
    pub copying: u32,
    pub requests: Slab<Request, S::Requests<Request>>,
    pub peers: PeerMap<PeerState, S>,
    pub posted: Posted<S>,
    pub unexpected: Unexpected<S>,
    pub stash: Stash<S>,
    pub writing: List,
    pub matched: List,
    pub reading: List,
    pub awaiting: List,
    pub watching: List,
    pub following: List,
    pub draining: List,
    /// Since the sender of the oldest of `watching` was heard.
    pub silent_polls: usize,
    /// One bit for each offer slot in use.
    pub offers: u32,
    pub dropped: u64,
    pub regions: Slab<Exposed, S::Requests<Exposed>>,
    /// How many active messages wait: one that has landed in `active_room`, and then those of the list.
    pub actives: u32,
    pub active_room: ReceiveBuffer,
    pub active_landed: Option<(Peer, u64, usize)>,
    pub active: List,
    pub reported: List,
    /// How many requests have ever joined that list, and how many have left it.
    pub reports_made: u64,
    pub reports_taken: u64,
    /// The transfers of parked collectives that have ended.
    pub woken: List,
    /// Announcements whose senders a loan would let go on, oldest first.
    pub stalled: List,
    pub idle: Idle,
    /// The bytes held for all peers, and the most for one that is not trusted.
    pub held: u64,
    pub limit: u64,
}

/// What a message takes out of its sender's window.
#[inline]
pub(super) fn charge(length: u64) -> i64 {
    length.min(1 << 60) as i64 + CHUNK as i64
}

pub(super) fn link(request: &mut Request) -> &mut Link {
    &mut request.link
}

impl<S: Storage> State<S> {
    pub fn new(me: Peer, window: u32) -> Self {
        State {
            me,
            window,
            progressed: false,
            closing: false,
            busy: NONE,
            copying: 0,
            requests: Slab::new(),
            peers: PeerMap::default(),
            posted: Posted::default(),
            unexpected: Unexpected::default(),
            stash: Stash::new(),
            writing: List::EMPTY,
            matched: List::EMPTY,
            reading: List::EMPTY,
            awaiting: List::EMPTY,
            watching: List::EMPTY,
            following: List::EMPTY,
            draining: List::EMPTY,
            silent_polls: 0,
            offers: 0,
            dropped: 0,
            regions: Slab::new(),
            actives: 0,
            active_room: ReceiveBuffer::EMPTY,
            active_landed: None,
            active: List::EMPTY,
            reported: List::EMPTY,
            woken: List::EMPTY,
            reports_made: 0,
            reports_taken: 0,
            stalled: List::EMPTY,
            idle: Idle::default(),
            held: 0,
            limit: u64::MAX,
        }
    }

    #[inline]
    pub fn peer(&mut self, peer: Peer) -> Result<&mut PeerState, Full> {
        let credit = self.window.into();
        self.peers.entry(peer, || PeerState {
            credit,
            owed: 0,
            held: 0,
            neglected_since: crate::Nanos::NEVER,
            doublings: 0,
            is_limited: false,
            order: Ordering::NEW,
            outbox: List::EMPTY,
            assembling: NONE,
            announced: 0,
            next_busy: NONE,
            short_below: 0,
            whole_below: 0,
            is_busy: false,
            is_overtaken: false,
            fault: None,
            denied: None,
            packeted: Packeted::default(),
            counters: Traffic::default(),
        })
    }

    /// A fresh request for `peer`, in no queue.
    #[inline]
    pub fn request(&mut self, peer: Peer) -> Result<(Handle, &mut Request), Full> {
        let (handle, request) = self.requests.take()?;
        (request.stage, request.marks, request.peer) = (Stage::Ended, Marks::empty(), peer);
        Ok((handle, request))
    }

    /// Moves a request to `stage`, and to the back of that stage's queue if it has one. The
    /// matching queues are entered by their callers, who have the pattern or the envelope.
    pub fn shift(&mut self, index: u32, stage: Stage) {
        let Request { stage: old, marks, peer, .. } = self.requests[index];
        match old {
            Stage::Posted => self.posted.remove(index),
            Stage::Stashed | Stage::Noted | Stage::Restored => {
                if old == Stage::Noted {
                    self.unstall(index);
                }
                if !marks.contains(Marks::CLAIMED) {
                    self.unexpected.remove(index);
                }
            }
            _ => self.enlist(index, old, false),
        }
        self.requests[index].stage = stage;
        self.enlist(index, stage, true);
        let exposed = |stage| matches!(stage, Stage::Announced | Stage::Revoking | Stage::Writing);
        if let Some(state) = self.peers.get_mut(peer) {
            state.announced = state.announced + u32::from(exposed(stage)) - u32::from(exposed(old));
            if !state.outbox.is_empty() {
                self.mark_busy(peer);
            }
        }
    }

    fn enlist(&mut self, index: u32, stage: Stage, joining: bool) {
        use Stage::*;
        let (list, is_copy) = match stage {
            _ if stage.is_outgoing() => {
                let Some(peer) = self.peers.get_mut(self.requests[index].peer) else { return };
                (&mut peer.outbox, 0)
            }
            Writing => (&mut self.writing, 1),
            Matched => (&mut self.matched, 1),
            Reading => (&mut self.reading, 1),
            Awaiting => (&mut self.awaiting, 1),
            Watching => (&mut self.watching, 1),
            Following => (&mut self.following, 1),
            Draining => (&mut self.draining, 0),
            Held => {
                let Some(peer) = self.peers.get_mut(self.requests[index].peer) else { return };
                (&mut peer.order.held, 0)
            }
            _ => return,
        };
        if joining {
            list.push(&mut self.requests.entries, index, link);
            self.copying += is_copy;
        } else {
            list.remove(&mut self.requests.entries, index, link);
            self.copying -= is_copy;
        }
    }

    /// Ends a request with the outcome that it already holds.
    pub fn finish(&mut self, index: u32) {
        self.shift(index, Stage::Ended);
        self.progressed = true;
        let Request { marks, peer, .. } = self.requests[index];
        const COUNTED: Marks = Marks::CHARGED.union(Marks::EARLY).union(Marks::FLUSH);
        if marks.intersects(COUNTED) {
            self.requests[index].marks -= COUNTED | Marks::STARVED;
            if marks.contains(Marks::CHARGED) {
                self.release(peer, RECORD);
            } else {
                self.end_ordered(index, marks);
            }
        }
        if marks.intersects(Marks::DETACHED | Marks::REPORTED) {
            self.pass_on(index);
        }
    }

    /// For a request that has ended, and that nobody will take by its handle.
    #[inline]
    pub fn pass_on(&mut self, index: u32) {
        match self.requests[index].marks & Marks::WAKES {
            Marks::REPORTED => {
                self.reported.push(&mut self.requests.entries, index, link);
                self.reports_made += 1;
            }
            Marks::WAKES => self.woken.push(&mut self.requests.entries, index, link),
            _ => self.requests.free(index),
        }
    }

    pub fn finish_as(&mut self, index: u32, end: End) {
        self.requests[index].end = end;
        self.finish(index);
    }

    /// Notes that an eager message of `peer` no longer takes up our memory.
    #[inline]
    pub fn refund(&mut self, peer: Peer, length: u64) {
        let due = self.credit_due();
        if let Some(state) = self.peers.get_mut(peer) {
            state.owed = state.owed.saturating_add(charge(length) as u64);
            if state.owed >= due {
                self.mark_busy(peer);
            }
        }
    }

    /// Counts a message that was taken as it came, and refunds it. Returns its place among its sender's.
    #[inline(always)]
    pub fn consume(&mut self, peer: Peer, length: u64) -> u64 {
        let due = self.credit_due();
        let Some(state) = self.peers.get_mut(peer) else { return 0 };
        let arrival = state.counters.count_received(length);
        state.owed = state.owed.saturating_add(charge(length) as u64);
        if state.owed >= due {
            self.mark_busy(peer);
        }
        arrival
    }

    /// Credit is returned in amounts of at least this.
    #[inline]
    pub fn credit_due(&self) -> u64 {
        u64::from(self.window / 4).max(1)
    }

    pub fn mark_busy(&mut self, peer: Peer) {
        if let Some(state) = self.peers.get_mut(peer).filter(|state| !state.is_busy) {
            (state.is_busy, state.next_busy) = (true, self.busy);
            self.busy = peer.0;
        }
    }

    /// Takes `peer` off the chain of busy peers, and returns the one after it.
    pub fn unmark_busy(&mut self, peer: Peer) -> u32 {
        self.peers.get_mut(peer).map_or(NONE, |state| {
            state.is_busy = false;
            state.next_busy
        })
    }
}
