//! A worker's requests. The caller's hooks see each once, however often it is used.

use crate::request::{Owner, Request};
use sinew_cabi::ucp::Hook;
use std::cell::UnsafeCell;

/// What the caller keeps behind each request.
#[derive(Clone, Copy)]
pub struct Annex {
    pub size: usize,
    pub init: Hook,
    pub cleanup: Hook,
}

pub struct Pool {
    annex: Annex,
    free: UnsafeCell<Vec<*mut Request>>,
    all: UnsafeCell<Vec<*mut Request>>,
}

impl Pool {
    pub fn new(annex: Annex) -> Pool {
        Pool { annex, free: Default::default(), all: Default::default() }
    }

    #[inline(always)]
    pub unsafe fn take(&self) -> Option<*mut Request> {
        (*self.free.get()).pop().or_else(|| self.grow())
    }

    #[cold]
    unsafe fn grow(&self) -> Option<*mut Request> {
        let size = size_of::<Request>().saturating_add(self.annex.size);
        let request = std::ptr::NonNull::new(libc::calloc(1, size))?.cast::<Request>().as_ptr();
        (*self.all.get()).push(request);
        if let Some(init) = self.annex.init {
            init(request.add(1).cast());
        }
        Some(request)
    }

    #[inline(always)]
    pub unsafe fn put(&self, request: *mut Request) {
        (*request).owner = Owner::Pool;
        (*self.free.get()).push(request);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for &request in self.all.get_mut().iter() {
            // SAFETY: `grow` made it, and no operation uses it any more.
            unsafe {
                if let Some(cleanup) = self.annex.cleanup {
                    cleanup(request.add(1).cast());
                }
                if let Some(staged) = (*request).stage.take() {
                    staged.abandon();
                }
                libc::free(request.cast());
            }
        }
    }
}
