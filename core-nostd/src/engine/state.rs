//! The engine's tables, and the one place where a request moves between queues.

use super::active::Actives;
use super::flow::{Idle, RECORD};
use super::offload::Packeted;
use super::order::Ordering;
use super::report::Reports;
use super::request::{End, Marks, Request, Stage};
use super::target::Exposed;
use super::{Fault, Traffic};
use crate::access::Denial;
use crate::proto::{Pace, Protocol};
use crate::table::{CHUNK, Full, Handle, List, NONE, PeerMap, Slab, Stash, Storage};
use crate::tag::{Posted, Unexpected};
use crate::{Nanos, Peer};
use smart_default::SmartDefault;

#[derive(Default)]
pub(super) struct PeerState {
    /// Bytes that we may still send unannounced. One long message may overdraw it.
    pub credit: i64,
    /// Bytes of theirs that we have consumed and not yet credited.
    pub owed: u64,
    /// Credit is returned in amounts of at least this: a quarter of the smaller of our two windows.
    pub due: u32,
    /// Whether we have told them our window.
    pub knows_window: bool,
    /// Bytes that we hold for them: see `flow`.
    pub held: u64,
    /// When they were first found stalled, since we last let go of anything that we held for them.
    pub neglected_since: Nanos,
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
    pub next_busy: u32,
    /// Messages shorter than this are `eager-short`.
    pub short_below: u16,
    /// Messages shorter than this are one packet, and may go straight into the lane.
    pub whole_below: u16,
    pub is_busy: bool,
    /// We have read the rest of a pipeline of theirs, so its packets may come late.
    pub is_overtaken: bool,
    pub fault: Option<Fault>,
    /// The first refusal of a put or an update of theirs, which their next flush reports.
    pub denied: Option<Denial>,
    pub packeted: Packeted,
    pub counters: Traffic,
}

impl PeerState {
    pub fn new(window: u32) -> PeerState {
        let (credit, due, neglected_since) = (window.into(), (window / 4).max(1), Nanos::NEVER);
        PeerState { credit, due, neglected_since, assembling: NONE, ..Default::default() }
    }

    /// How its traffic stands for a send that `is_alone` in the outbox.
    #[inline]
    pub fn pace(&self, is_alone: bool) -> Pace {
        Pace { received: self.counters.received, is_drained: is_alone && self.announced == 0 }
    }

    /// Whether an operation that starts now has nothing to wait behind.
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.outbox.is_empty() && self.order.fence.is_none() && self.fault.is_none()
    }

    /// Notes that an eager message of theirs no longer takes up our memory. Returns whether credit is due.
    #[inline(always)]
    pub fn refund(&mut self, length: u64) -> bool {
        self.owed = self.owed.saturating_add(charge(length) as u64);
        self.owed >= self.due.into()
    }
}

/// The requests at each of these stages, oldest first.
#[derive(Default)]
pub(super) struct Queues {
    pub draining: List,
    /// How many are in the six lists of direct copies that follow.
    pub copying: u32,
    pub writing: List,
    pub matched: List,
    pub reading: List,
    pub awaiting: List,
    pub watching: List,
    pub following: List,
    /// How many polls have passed with no packet from the sender of the oldest of `watching`.
    pub silent_polls: usize,
    /// One bit for each offer slot in use.
    pub offers: u32,
}

#[derive(SmartDefault)]
pub(super) struct State<S: Storage> {
    pub me: Peer,
    pub window: u32,
    /// Whether anything has happened in this call of `progress`.
    pub progressed: bool,
    pub closing: bool,
    /// The first of the peers that we have something to send to.
    #[default(NONE)]
    pub busy: u32,
    pub requests: Slab<Request, S>,
    pub peers: PeerMap<PeerState, S>,
    pub posted: Posted<S>,
    pub unexpected: Unexpected<S>,
    pub stash: Stash<S>,
    pub queues: Queues,
    pub regions: Slab<Option<Exposed>, S>,
    pub actives: Actives,
    pub reports: Reports,
    /// Announcements whose senders a loan would let go on, oldest first.
    pub stalled: List,
    pub idle: Idle,
    /// The peer, the length and the measured protocol of a message that `try_send` has left to `send`.
    pub chosen: Option<(Peer, usize, Protocol)>,
    /// The bytes held for all peers, and the most for one that is not trusted.
    pub held: u64,
    pub limit: u64,
}

/// What a message takes out of its sender's window.
#[inline]
pub(super) fn charge(length: u64) -> i64 {
    length.min(1 << 60) as i64 + CHUNK as i64
}

impl<S: Storage> State<S> {
    #[inline]
    pub fn peer(&mut self, peer: Peer) -> Result<&mut PeerState, Full> {
        self.peers.entry(peer, || PeerState::new(self.window))
    }

    /// Whether there is anything to send or to copy.
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.queues.copying != 0 || self.busy != NONE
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
        if let Some(state) = self.peers.get_mut(peer) {
            state.announced += u32::from(stage.is_announced());
            state.announced -= u32::from(old.is_announced());
            if !state.outbox.is_empty() {
                self.mark_busy(peer);
            }
        }
    }

    fn enlist(&mut self, index: u32, stage: Stage, joining: bool) {
        use Stage::*;
        let list = match stage {
            _ if stage.is_outgoing() || stage == Held => {
                let Some(peer) = self.peers.get_mut(self.requests[index].peer) else { return };
                if stage == Held { &mut peer.order.held } else { &mut peer.outbox }
            }
            Writing => &mut self.queues.writing,
            Matched => &mut self.queues.matched,
            Reading => &mut self.queues.reading,
            Awaiting => &mut self.queues.awaiting,
            Watching => &mut self.queues.watching,
            Following => &mut self.queues.following,
            Draining => &mut self.queues.draining,
            _ => return,
        };
        let is_copy =
            matches!(stage, Writing | Matched | Reading | Awaiting | Watching | Following);
        if joining {
            self.requests.push(list, index);
            self.queues.copying += u32::from(is_copy);
        } else {
            self.requests.remove(list, index);
            self.queues.copying -= u32::from(is_copy);
        }
    }

    /// Ends a request with the outcome that it already holds.
    pub fn finish(&mut self, index: u32) {
        self.shift(index, Stage::Ended);
        self.conclude(index);
    }

    /// The rest of that, for a request that is at its last stage and in no queue.
    #[inline(always)]
    pub fn conclude(&mut self, index: u32) {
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
                self.requests.push(&mut self.reports.ended, index);
                self.reports.made += 1;
            }
            Marks::WAKES => self.requests.push(&mut self.reports.woken, index),
            _ => _ = self.requests.free(index),
        }
    }

    pub fn finish_as(&mut self, index: u32, end: End) {
        self.requests[index].end = end;
        self.finish(index);
    }

    #[inline]
    pub fn refund(&mut self, peer: Peer, length: u64) {
        if self.peers.get_mut(peer).is_some_and(|state| state.refund(length)) {
            self.mark_busy(peer);
        }
    }

    pub fn mark_busy(&mut self, peer: Peer) {
        if let Some(state) = self.peers.get_mut(peer).filter(|state| !state.is_busy) {
            (state.is_busy, state.next_busy) = (true, self.busy);
            self.busy = peer.0;
        }
    }
}
