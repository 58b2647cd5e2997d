//! The fences round one-sided access that is done with plain loads and stores.

use crate::sync::Ordering::{Acquire, Release, SeqCst};
use crate::sync::fence;

/// Whoever sees the put that follows sees every earlier one.
#[inline(always)]
pub fn before_put() {
    fence(Release);
}

/// Later gets see all that came before what this one saw.
#[inline(always)]
pub fn after_get() {
    fence(Acquire);
}

/// Of two ranks that each put, flush and then get, at least one sees the other's put.
#[inline(always)]
pub fn flush() {
    fence(SeqCst);
}
