//! The atomics that the shipped code uses, replaced by loom's under `cfg(loom)`.

#[cfg(not(loom))]
pub(crate) use core::sync::atomic::{AtomicU32, AtomicU64, Ordering, compiler_fence, fence};

// A compiler fence that is answered by the operating system's process-wide barrier acts as a full
// fence, and that is how the models see it.
#[cfg(loom)]
pub(crate) use loom::sync::atomic::{
    AtomicU32, AtomicU64, Ordering, fence, fence as compiler_fence,
};
