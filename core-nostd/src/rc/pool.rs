//! Shares a few DC initiators among any number of flows.
//!
//! A flow keeps its initiator while it has work in flight, so its work stays in order and a failure hits
//! it alone. While others wait it may post only one turn's worth, and then goes to the back of the queue.

use super::queue::{Place, Queue};
use crate::Peer;
use crate::table::{PeerMap, Storage};

/// The most initiators. The lowest that is free is taken, so the others need not be made until flows contend.
pub const INITIATORS: usize = 32;
/// The work entries in a turn.
const TURN: u32 = 32;

#[derive(Clone, Copy, Default)]
struct Initiator {
    flow: Option<u32>,
    flying: u32,
    posted: u32,
    /// It has just been handed over, and is kept until the next rotation.
    promised: bool,
    /// Its flow has had its turn, and wants another.
    again: bool,
}

impl Queue<Place> {
    /// Queues a flow, unless the table has no room for it.
    fn enlist<S: Storage>(&mut self, places: &mut PeerMap<Place, S>, flow: u32) {
        let _ = places.entry(Peer(flow), || None);
        self.push(places, Peer(flow));
    }
}

/// Who has which initiator, and who waits for one. A flow is any small number.
#[derive(smart_default::SmartDefault)]
pub struct Pool<S: Storage> {
    initiators: [Initiator; INITIATORS],
    places: PeerMap<Place, S>,
    #[default(Queue::new(|place| place))]
    waiting: Queue<Place>,
    /// Whether the last rotation handed any over.
    has_promises: bool,
}

impl<S: Storage> Pool<S> {
    /// The initiator that `flow` has, or had last.
    #[inline]
    pub fn initiator_of(&self, flow: u32) -> Option<usize> {
        self.initiators.iter().position(|initiator| initiator.flow == Some(flow))
    }

    /// The initiator that `flow` may post to now. After `None` it is in the queue.
    #[inline(always)]
    pub fn claim(&mut self, flow: u32) -> Option<usize> {
        let contended = self.waiting.length > 0;
        if let Some(index) = self.initiator_of(flow) {
            let initiator = &mut self.initiators[index];
            initiator.again = contended && initiator.posted >= TURN;
            return (!initiator.again).then_some(index);
        }
        self.claim_another(flow)
    }

    #[inline(never)]
    fn claim_another(&mut self, flow: u32) -> Option<usize> {
        let is_free = |initiator: &Initiator| initiator.flying == 0 && !initiator.promised;
        if self.waiting.length == 0
            && let Some(index) = self.initiators.iter().position(is_free)
        {
            self.initiators[index] = Initiator { flow: Some(flow), ..Initiator::default() };
            return Some(index);
        }
        self.waiting.enlist(&mut self.places, flow);
        None
    }

    /// An entry has been posted.
    #[inline]
    pub fn post(&mut self, index: usize) {
        let initiator = &mut self.initiators[index];
        initiator.flying += 1;
        initiator.posted = initiator.posted.saturating_add(1);
    }

    /// An entry has completed.
    #[inline]
    pub fn complete(&mut self, index: usize) {
        self.initiators[index].flying = self.initiators[index].flying.saturating_sub(1);
    }

    /// The initiator has been emptied by force.
    pub fn vacate(&mut self, index: usize) {
        self.initiators[index] = Initiator::default();
    }

    /// Whether a rotation would hand one over.
    pub fn is_due(&self) -> bool {
        self.waiting.length > 0 && self.initiators.iter().any(|initiator| initiator.flying == 0)
    }

    /// Hands idle initiators to the flows that have waited longest, and returns whether it did. Let
    /// every flow try again before the next call.
    #[inline]
    pub fn rotate(&mut self) -> bool {
        (self.waiting.length > 0 || self.has_promises) && self.hand_over()
    }

    #[inline(never)]
    fn hand_over(&mut self) -> bool {
        let mut handed = false;
        for initiator in self.initiators.iter_mut().filter(|initiator| initiator.flying == 0) {
            initiator.promised = false;
            let Some(next) = self.waiting.pop(&mut self.places) else { continue };
            if let Some(flow) = initiator.flow.filter(|_| initiator.again) {
                self.waiting.enlist(&mut self.places, flow);
            }
            *initiator = Initiator { flow: Some(next.0), promised: true, ..Initiator::default() };
            handed = true;
        }
        self.has_promises = self.initiators.iter().any(|initiator| initiator.promised);
        handed
    }
}
