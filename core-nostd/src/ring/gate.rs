//! How the owner of a region takes back a neighbour's direct access to it.
//!
//! The neighbour says which region it is inside, fences, and checks that the gate is open. The owner
//! closes it, fences, and waits until nobody is inside. As with a [`Bell`](super::Bell), an owner that
//! promises a process-wide barrier spares the neighbour its fence.

use crate::access::Key;
use crate::sync::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::sync::{AtomicU32, AtomicU64, compiler_fence, fence};

/// Guards the loads and stores of a ring's writer in the regions of its reader.
#[derive(Default)]
#[repr(C)]
pub struct Gate {
    is_closed: AtomicU32,
    /// The secret of the region's key, or 0.
    inside: AtomicU64,
}

impl Gate {
    /// For the owner: no access begins after this, and the barrier if it has promised one.
    pub fn close(&self) {
        self.is_closed.store(1, Relaxed);
        fence(SeqCst);
    }

    /// Whether the owner has yet to close it.
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.is_closed.load(Relaxed) == 0
    }

    /// For the owner: whether an access to the region of `key` is under way.
    pub fn is_inside(&self, key: Key) -> bool {
        self.inside.load(Acquire) == key.secret
    }

    /// For the neighbour: runs `access` to the region of `key`, if the gate is open. `is_light` says that
    /// the owner has promised its barrier, and that this reaches the calling thread.
    #[inline(always)]
    pub fn pass<T>(&self, key: Key, is_light: bool, access: impl FnOnce() -> T) -> Option<T> {
        self.inside.store(key.secret, Relaxed);
        if is_light {
            compiler_fence(SeqCst);
        } else {
            fence(SeqCst);
        }
        let outcome = self.is_open().then(access);
        self.inside.store(0, Release);
        outcome
    }
}
