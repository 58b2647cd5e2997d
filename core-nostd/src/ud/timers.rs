//! One alarm for each peer, in a binary heap.

use crate::table::{Full, NONE, PeerMap, Storage, Table};
use crate::{Nanos, Peer};

pub(super) const BYTES_PER_PEER: usize = size_of::<(Nanos, Peer)>() + 8;

pub(super) struct Timers<S: Storage> {
    heap: S::Peers<(Nanos, Peer)>,
    places: PeerMap<u32, S>,
}

impl<S: Storage> Timers<S> {
    pub fn new() -> Self {
        Timers { heap: Default::default(), places: PeerMap::default() }
    }

    /// Gives `peer` an alarm that is not set, unless it has one.
    pub fn add(&mut self, peer: Peer) -> Result<(), Full> {
        let place = self.places.entry(peer, || NONE)?;
        if *place == NONE {
            self.heap.append((Nanos::NEVER, peer))?;
            *place = self.heap.len() as u32 - 1;
        }
        Ok(())
    }

    pub fn first(&self) -> (Nanos, Peer) {
        self.heap.first().copied().unwrap_or((Nanos::NEVER, Peer(0)))
    }

    /// Makes the peer's alarm ring at `time` or before. One that rings early is simply set again,
    /// which is cheaper than moving it for every acknowledgement.
    pub fn hasten(&mut self, peer: Peer, time: Nanos) {
        let Some(mut place) = self.places.get(peer).map(|&place| place as usize) else { return };
        if self.heap.get(place).is_none_or(|alarm| alarm.0 <= time) {
            return;
        }
        while place > 0 && self.heap[(place - 1) / 2].0 > time {
            self.put(place, self.heap[(place - 1) / 2]);
            place = (place - 1) / 2;
        }
        self.put(place, (time, peer));
    }

    /// Moves the first alarm to `time`.
    pub fn postpone_first(&mut self, time: Nanos) {
        let (peer, mut place) = (self.first().1, 0);
        loop {
            let children = 2 * place + 1..(2 * place + 3).min(self.heap.len());
            let first = children.min_by_key(|&child| self.heap[child].0);
            let Some(child) = first.filter(|&child| self.heap[child].0 < time) else {
                return self.put(place, (time, peer));
            };
            self.put(place, self.heap[child]);
            place = child;
        }
    }

    fn put(&mut self, place: usize, alarm: (Nanos, Peer)) {
        self.heap[place] = alarm;
        if let Some(known) = self.places.get_mut(alarm.1) {
            *known = place as u32;
        }
    }
}
