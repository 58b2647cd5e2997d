//! One alarm for each peer, in a binary tree whose nodes each know the earliest alarm below them.

use crate::table::{Full, Storage, Table};
use crate::{Nanos, Peer};

/// A node of the tree. Its children are at `2 * place + 1` and `2 * place + 2`.
pub(super) struct Alarm {
    time: Nanos,
    peer: Peer,
    /// The place of the earliest alarm in its subtree, which includes itself.
    earliest: u32,
}

pub(super) struct Timers<S: Storage>(pub S::Peers<Alarm>);

impl<S: Storage> Timers<S> {
    /// Gives `peer` an alarm that is not set, and returns its place.
    pub fn add(&mut self, peer: Peer) -> Result<u32, Full> {
        let place = self.0.len() as u32;
        self.0.append(Alarm { time: Nanos::NEVER, peer, earliest: place }).map(|()| place)
    }

    pub fn first(&self) -> (Nanos, Peer) {
        let first = self.0.first().and_then(|root| self.0.get(root.earliest as usize));
        first.map_or((Nanos::NEVER, Peer(0)), |alarm| (alarm.time, alarm.peer))
    }

    /// Makes an alarm ring at `time` or before. One that rings early is simply set again, which is
    /// cheaper than moving it for every acknowledgement.
    pub fn hasten(&mut self, place: u32, time: Nanos) {
        if self.0.get(place as usize).is_some_and(|alarm| time < alarm.time) {
            self.set(place, time);
        }
    }

    pub fn set(&mut self, place: u32, time: Nanos) {
        self.0[place as usize].time = time;
        for at in core::iter::successors(Some(place as usize), |at| Some(at.checked_sub(1)? / 2)) {
            let children = self.0.iter().skip(2 * at + 1).take(2).map(|child| child.earliest);
            let earliest = children.chain([at as u32]).min_by_key(|&of| self.0[of as usize].time);
            self.0[at].earliest = earliest.unwrap_or(place);
        }
    }
}
