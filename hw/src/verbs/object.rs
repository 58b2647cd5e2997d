//! How the libraries' calls fail, and how what they make is freed.

use core::ffi::c_int;

/// A step of setting up that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot {step} (error {code})")]
pub struct Error {
    /// Such as `create a queue pair`.
    pub step: &'static str,
    /// As `errno`.
    pub code: i32,
}

/// For a call that returns its error, or -1 and sets `errno`.
pub(super) fn done(step: &'static str, status: i32) -> Result<(), Error> {
    // SAFETY: `errno` is this thread's own.
    let code = if status == -1 { unsafe { *libc::__errno_location() } } else { status };
    require(status == 0, step, code)
}

pub(super) fn require(holds: bool, step: &'static str, code: i32) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error { step, code }) }
}

/// Makes reads of an event descriptor return at once.
pub(super) fn unblock(file: i32) -> Result<(), Error> {
    // SAFETY: it takes no pointers.
    done("set up a descriptor", unsafe { libc::fcntl(file, libc::F_SETFL, libc::O_NONBLOCK) })
}

/// A C object, and the function that destroys it. Fields are dropped in order, so a structure lists
/// an object before those that it was made from.
pub(super) struct Object<T, Status = c_int> {
    pub raw: *mut T,
    destroy: unsafe extern "C" fn(*mut T) -> Status,
}

// SAFETY: the calls of rdma-core may be made from any thread.
unsafe impl<T, Status> Send for Object<T, Status> {}
// SAFETY: as above.
unsafe impl<T, Status> Sync for Object<T, Status> {}

impl<T, Status> Object<T, Status> {
    /// Takes what a call has just returned: a new object, or null with `errno` set.
    ///
    /// # Safety
    /// `destroy` must be for that object, and whatever the object was made from must outlive it.
    pub unsafe fn new(
        step: &'static str,
        raw: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> Status,
    ) -> Result<Self, Error> {
        done(step, if raw.is_null() { -1 } else { 0 }).map(|()| Object { raw, destroy })
    }
}

impl<T, Status> Drop for Object<T, Status> {
    fn drop(&mut self) {
        // SAFETY: the contract of `new`.
        unsafe { (self.destroy)(self.raw) };
    }
}
