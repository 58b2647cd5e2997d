//! How a neighbour that maps a region learns what it may do there, and that it no longer may.

use super::{Denial, Grant};
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{AtomicU32, AtomicU64};

/// What an owner keeps in front of a region that its neighbours map.
#[derive(Default)]
#[repr(C)]
pub struct RegionHeader {
    /// The secret of the region's keys; its complement once the region has moved; or anything else.
    secret: AtomicU64,
    grant: AtomicU64,
    /// Not zero if the owner issues a process-wide barrier before it looks at a [`Gate`](crate::ring::Gate).
    is_light: AtomicU32,
}

impl RegionHeader {
    /// For the owner, before it gives out a key.
    pub fn open(&self, secret: u64, grant: Grant, is_light: bool) {
        self.grant.store(grant.to_word(), Relaxed);
        self.is_light.store(is_light.into(), Relaxed);
        self.secret.store(secret, Release);
    }

    /// For the owner: the region has been dropped, or if `has_moved`, is now in other memory.
    pub fn close(&self, secret: u64, has_moved: bool) {
        self.secret.store(if has_moved { !secret } else { 0 }, Relaxed);
        crate::direct::flush();
    }

    /// Whether the region that has `secret` is still here. `Ok(false)` if it has moved.
    #[inline(always)]
    pub fn check(&self, secret: u64) -> Result<bool, Denial> {
        match self.secret.load(Relaxed) {
            found if found == secret => Ok(true),
            found if found == !secret => Ok(false),
            _ => Err(Denial::Key),
        }
    }

    /// What it was opened with, if the region that has `secret` is here.
    pub fn describe(&self, secret: u64) -> Option<(Grant, bool)> {
        let is_here = self.secret.load(Acquire) == secret;
        let grant = Grant::from_word(self.grant.load(Relaxed));
        is_here.then_some((grant, self.is_light.load(Relaxed) != 0))
    }
}
