//! An allocator that counts, and can refuse.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// For `#[global_allocator]`. It counts what is allocated: freed pages are the C library's to keep or return.
pub struct Counting;

static BYTES: AtomicUsize = AtomicUsize::new(0);
/// How many allocations have been asked for, and the number of the one to refuse.
pub static CALLS: AtomicUsize = AtomicUsize::new(0);
/// See [`CALLS`].
pub static REFUSED: AtomicUsize = AtomicUsize::new(usize::MAX);

// SAFETY: it is the system's, which may refuse too.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if CALLS.fetch_add(1, Relaxed) == REFUSED.load(Relaxed) {
            return std::ptr::null_mut();
        }
        BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's contract.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// The bytes that are allocated now.
pub fn bytes() -> usize {
    BYTES.load(Relaxed)
}
