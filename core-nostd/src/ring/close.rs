//! How one side says that it has left, and how it draws attention to that.

use crate::sync::Ordering::{Acquire, Release};
use crate::sync::{AtomicU32, fence};
use crate::wire::ClosePacket;

/// Holds a close packet, once one has been sent.
#[derive(Default)]
#[repr(transparent)]
pub struct CloseWord(AtomicU32);

impl CloseWord {
    /// Records that this side is leaving on purpose.
    pub fn send(&self, packet: ClosePacket) {
        self.0.store(packet.to_word(), Release);
        // Its buffers may change from here on.
        fence(Release);
    }

    /// What the other side said, if it has left: all its packets can then be seen. With `None`, all that has been
    /// read of its buffers is from before it left.
    pub fn received(&self) -> Option<ClosePacket> {
        fence(Acquire);
        ClosePacket::from_word(self.0.load(Acquire))
    }
}

/// Counts changes to many words, so that whoever cares for them need watch only this one.
#[derive(Default)]
#[repr(transparent)]
pub struct Changes(AtomicU32);

impl Changes {
    /// Call it after a change.
    pub fn announce(&self) {
        self.0.fetch_add(1, Release);
    }

    /// Whether there has been one since `seen`, which is brought up to date. The words can then be read.
    #[inline]
    pub fn take(&self, seen: &mut u32) -> bool {
        let count = self.0.load(Acquire);
        core::mem::replace(seen, count) != count
    }
}
