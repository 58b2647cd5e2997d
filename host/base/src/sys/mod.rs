//! The system calls that need `unsafe` or care, each behind a small safe or documented function.

pub mod accept;
pub mod cards;
pub mod datagrams;
pub mod interfaces;
pub mod local;
pub mod machine;
pub mod mapping;
pub mod poller;
pub mod processors;
pub mod sealed;
pub mod signal;
pub mod topology;
pub mod unmapping;

use rustix::time::{ClockId, clock_gettime};
use sinew_core::Nanos;

fn read(clock: ClockId) -> Nanos {
    let time = clock_gettime(clock);
    Nanos(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// The monotonic time.
#[inline]
pub fn now() -> Nanos {
    read(ClockId::Monotonic)
}

/// The monotonic time to within a scheduler tick, for a fraction of the cost.
#[inline]
pub fn roughly_now() -> Nanos {
    read(ClockId::MonotonicCoarse)
}

/// A number that nobody can guess.
pub fn random() -> std::io::Result<u64> {
    let mut bytes = [0; 8];
    rustix::io::retry_on_intr(|| {
        rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
    })?;
    Ok(u64::from_ne_bytes(bytes))
}

/// A random number that is used once.
pub fn nonce() -> std::io::Result<sinew_core::wire::Nonce> {
    Ok(zerocopy::transmute!([random()?, random()?]))
}

/// The loaded library that holds an address.
#[allow(clippy::not_unsafe_ptr_arg_deref, reason = "nothing is read at the address")]
pub fn library_of(address: *const libc::c_void) -> Option<libc::Dl_info> {
    let mut found = std::mem::MaybeUninit::uninit();
    // SAFETY: the address is only compared, and `found` is filled in if the call succeeds.
    unsafe { (libc::dladdr(address, found.as_mut_ptr()) != 0).then(|| found.assume_init()) }
}
