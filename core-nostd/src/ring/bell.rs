//! How one side of a ring goes to sleep without missing what the other does.
//!
//! The sleeper arms its bell, fences, and looks for work once more. The other side publishes its
//! work, fences, and looks at the bell. One of the two is then sure to see the other.
//!
//! A fence after every packet would halve the message rate. So a sleeper that can make the
//! operating system fence every running thread (Linux's `membarrier`) declares itself *light*, and
//! the other side then needs only to keep the compiler from reordering.

use crate::sync::Ordering::{Relaxed, SeqCst};
use crate::sync::{AtomicU32, compiler_fence, fence};

const AWAKE: u32 = 1;
const LIGHT: u32 = 2;

/// Says whether its owner must be woken. It starts armed.
#[derive(Default)]
#[repr(transparent)]
pub struct Bell(AtomicU32);

impl Bell {
    /// The owner is polling again. With `light` it promises a process-wide barrier after each
    /// [`Bell::arm`].
    pub fn disarm(&self, light: bool) {
        self.0.store(if light { AWAKE | LIGHT } else { AWAKE }, Relaxed);
    }

    /// The owner is about to stop polling. After this, and the barrier if it is light, it must
    /// look for work once more.
    pub fn arm(&self) {
        self.0.store(0, Relaxed);
        fence(SeqCst);
    }

    /// Called by the other side after it has published work: whether it must now wake the owner.
    /// `reachable` says that the owner's process-wide barrier reaches this thread.
    #[inline(always)]
    #[must_use]
    pub fn must_ring(&self, reachable: bool) -> bool {
        compiler_fence(SeqCst);
        !(reachable && self.0.load(Relaxed) == AWAKE | LIGHT) && self.must_ring_fenced()
    }

    #[cold]
    fn must_ring_fenced(&self) -> bool {
        fence(SeqCst);
        // Marking it awake makes one wake-up serve every packet until the owner arms again.
        self.0.load(Relaxed) == 0 && self.0.compare_exchange(0, AWAKE, Relaxed, Relaxed).is_ok()
    }
}
