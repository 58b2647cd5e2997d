//! Cards and their objects, through `libibverbs`.
//!
//! An object keeps alive what it was made from, so they may be dropped in any order. A queue pair
//! posts, and its receives are posted, in the [`Mode`] of its completion queue.

mod completions;
mod device;
mod domain;
mod keys;
mod library;
mod memory;
mod multicast;
mod posting;
mod queue_pair;
mod receives;
mod way;

pub use completions::{Completions, Mode};
pub use device::{Device, Event, Gid, GidKind, Limits, Port, PortState};
pub use domain::Domain;
pub use keys::{DeviceMemory, IndirectKey};
pub use library::Library;
pub use memory::{Access, Registration};
pub use multicast::{Group, Joiner};
pub use queue_pair::{QpAttributes, QueuePair, Transport};
pub use receives::Receives;
pub use way::{AddressHandle, Path};

/// A step of setting up that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot {step} (error {code})")]
pub struct Error {
    /// Such as `create a queue pair`.
    pub step: &'static str,
    /// As `errno`.
    pub code: i32,
}

fn errno() -> i32 {
    // SAFETY: it is this thread's own.
    unsafe { *libc::__errno_location() }
}

/// For a call that returns null and sets `errno`.
fn made<T>(step: &'static str, object: *mut T) -> Result<*mut T, Error> {
    if object.is_null() { Err(Error { step, code: errno() }) } else { Ok(object) }
}

/// For a call that returns its error, or -1 and sets `errno`.
fn done(step: &'static str, status: i32) -> Result<(), Error> {
    match status {
        0 => Ok(()),
        -1 => Err(Error { step, code: errno() }),
        code => Err(Error { step, code }),
    }
}

/// Makes reads of an event descriptor return at once.
fn unblock(file: i32) -> Result<(), Error> {
    // SAFETY: it takes no pointers.
    done("set up a descriptor", unsafe { libc::fcntl(file, libc::F_SETFL, libc::O_NONBLOCK) })
}
