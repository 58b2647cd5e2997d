//! Peers in the order that they came, each at most once, linked through their own entries.

use crate::Peer;
use crate::table::{NONE, PeerMap, Storage};

/// An entry's place in one queue: `None` if it is not there, and else the next peer's number.
pub(super) type Place = Option<u32>;

pub(super) struct Queue<T> {
    head: u32,
    tail: u32,
    pub length: u32,
    place: fn(&mut T) -> &mut Place,
}

impl<T> Queue<T> {
    pub fn new(place: fn(&mut T) -> &mut Place) -> Self {
        Queue { head: NONE, tail: NONE, length: 0, place }
    }

    pub fn push<S: Storage>(&mut self, entries: &mut PeerMap<T, S>, peer: Peer) {
        let Some(place) = entries.get_mut(peer).map(self.place).filter(|place| place.is_none())
        else {
            return;
        };
        *place = Some(NONE);
        match entries.get_mut(Peer(self.tail)).map(self.place) {
            Some(last) => *last = Some(peer.0),
            None => self.head = peer.0,
        }
        (self.tail, self.length) = (peer.0, self.length + 1);
    }

    pub fn pop<S: Storage>(&mut self, entries: &mut PeerMap<T, S>) -> Option<Peer> {
        let next = entries.get_mut(Peer(self.head)).map(self.place)?.take()?;
        (self.tail, self.length) = (if next == NONE { NONE } else { self.tail }, self.length - 1);
        Some(Peer(core::mem::replace(&mut self.head, next)))
    }
}
