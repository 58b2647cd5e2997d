//! What the stand-ins for `libucp` and `libucc` share: the C declarations, and the rules of the boundary.
//!
//! Each declaration also yields facts, which a test has a C compiler check against the real headers.
//! The crate is not part of the released interface.

pub mod config;
#[allow(missing_docs, non_camel_case_types, reason = "the headers describe them")]
pub mod ucc;
#[allow(missing_docs, non_camel_case_types, reason = "the headers describe them")]
pub mod ucp;
pub mod unfit;

pub use sinew_base::sys::library_of;

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use sinew::raw::notes;
use sinew_hw::abi::Fact;
use std::ffi::{CStr, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Every fact about `ucp.h` and `ucc.h`.
pub fn facts() -> impl Iterator<Item = Fact> {
    [ucp::LAYOUTS, ucp::VALUES, ucc::LAYOUTS, ucc::VALUES].into_iter().flatten().copied()
}

/// Runs the body of a C function. If it panics, the caller gets `failed`.
#[inline(always)]
pub fn guarded<T>(failed: T, body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).map_err(std::mem::forget).unwrap_or(failed)
}

/// Runs a body that ends early with `?`. In both libraries the status of success is 0.
#[inline(always)]
pub fn attempt<Status: Default>(body: impl FnOnce() -> Result<(), Status>) -> Status {
    body().err().unwrap_or_default()
}

/// Says that a function or a use of one is not supported.
#[cold]
pub fn regret(what: &str) {
    notes::warn(format_args!("{what} is not supported by Sinew"));
}

/// A C string, unless it is null or not UTF-8.
///
/// # Safety
/// `text` must be null, or end in a zero byte and outlive the result.
pub unsafe fn text<'a>(text: *const c_char) -> Option<&'a str> {
    // SAFETY: the caller's contract.
    if text.is_null() { None } else { unsafe { CStr::from_ptr(text) }.to_str().ok() }
}

/// Writes a line about Sinew to a C stream.
///
/// # Safety
/// `stream` must be null or open.
pub unsafe fn print(stream: *mut libc::FILE, text: &str) {
    let line = format!("# Sinew {}: {text}\n", env!("CARGO_PKG_VERSION"));
    if !stream.is_null() {
        // SAFETY: the caller's contract.
        unsafe { libc::fwrite(line.as_ptr().cast(), 1, line.len(), stream) };
    }
}

/// A lock for an object that several threads may use at once, and nothing for one that they may not.
/// A clone is the same lock.
#[derive(Clone)]
pub struct Lock(Option<std::sync::Arc<ReentrantMutex<()>>>);

impl Lock {
    /// With `false` it costs a test.
    pub fn new(is_shared: bool) -> Lock {
        Lock(is_shared.then(|| ReentrantMutex::new(()).into()))
    }

    /// Whether there is anything to hold.
    #[inline(always)]
    pub fn is_shared(&self) -> bool {
        self.0.is_some()
    }

    /// A callback may take it again.
    #[inline(always)]
    pub fn hold(&self) -> Option<ReentrantMutexGuard<'_, ()>> {
        #[inline(never)]
        fn take(lock: &ReentrantMutex<()>) -> ReentrantMutexGuard<'_, ()> {
            lock.lock()
        }
        self.0.as_deref().map(take)
    }
}

/// Defines C functions whose bodies are guarded. After `else` is what each returns if it panics, or
/// if one of the arguments after `needs` is null.
#[macro_export]
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)? $(, needs($($needed:ident),*))?, else $failed:expr => $body:expr;)*) => {$(
        /// As the header describes it.
        ///
        /// # Safety
        /// Its arguments must be as the header asks.
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, clippy::macro_metavars_in_unsafe, clippy::unused_unit)]
        pub unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            $(if $($needed.is_null())|* {
                return $failed;
            })?
            // SAFETY: the caller's contract.
            $crate::guarded($failed, #[inline(always)] || unsafe { $body })
        }
    )*};
}

/// Defines C functions that log their names, and return this. They read no argument.
#[macro_export]
macro_rules! unsupported {
    ($($result:ty = $value:expr => $($name:ident)*;)*) => {$($(
        $crate::export!(fn $name() -> $result, else $value => {
            $crate::regret(stringify!($name));
            $value
        };);
    )*)*};
}

/// A member of a C structure, if its bit is in the mask. The structure may be an older, shorter one.
#[macro_export]
macro_rules! given {
    ($structure:ident.$mask:ident & $bit:expr => $member:ident) => {
        if (*$structure).$mask & $bit != 0 { Some((*$structure).$member) } else { None }
    };
}

/// Sets the members of a C structure that its mask asks for.
#[macro_export]
macro_rules! answer {
    ($structure:ident.$mask:ident: $($bit:expr => $member:ident = $value:expr),* $(,)?) => {
        $(if (*$structure).$mask & $bit != 0 {
            (*$structure).$member = $value;
        })*
    };
}
