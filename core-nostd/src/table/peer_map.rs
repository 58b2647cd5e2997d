//! State for the peers in use. Any other peer costs at most four bytes.

use super::{Full, NONE, Storage, Table};
use crate::Peer;
use smart_default::SmartDefault;

/// A map from peer to `T`, with constant-time lookup and no removal.
#[derive(SmartDefault)]
pub struct PeerMap<T, S: Storage> {
    places: S::Peers<u32>,
    values: S::Peers<T>,
}

impl<T, S: Storage> PeerMap<T, S> {
    /// The peer's entry, if it has one.
    #[inline]
    pub fn get(&self, peer: Peer) -> Option<&T> {
        self.values.get(*self.places.get(peer.index())? as usize)
    }

    /// The peer's entry, if it has one.
    #[inline]
    pub fn get_mut(&mut self, peer: Peer) -> Option<&mut T> {
        self.values.get_mut(*self.places.get(peer.index())? as usize)
    }

    /// The peer's entry, made by `new` if it has none.
    #[inline]
    pub fn entry(&mut self, peer: Peer, new: impl FnOnce() -> T) -> Result<&mut T, Full> {
        if self.get(peer).is_none() {
            self.insert(peer, new())?;
        }
        self.get_mut(peer).ok_or(Full)
    }

    #[cold]
    fn insert(&mut self, peer: Peer, value: T) -> Result<(), Full> {
        self.places.reach(peer.index().saturating_add(1), || NONE)?;
        self.values.append(value)?;
        self.places[peer.index()] = self.values.len() as u32 - 1;
        Ok(())
    }

    /// Every entry, in the order they were made.
    pub fn values_mut(&mut self) -> &mut [T] {
        &mut self.values
    }
}
