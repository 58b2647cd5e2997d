//! The atomics that the shipped code uses, replaced by loom's under `cfg(loom)`.

#[cfg(loom)]
pub mod model;

#[cfg(not(loom))]
pub(crate) use core::sync::atomic::{AtomicU32, AtomicU64, Ordering, compiler_fence, fence};
#[cfg(loom)]
pub(crate) use model::{AtomicU32, AtomicU64, Ordering, compiler_fence, fence};
