//! What Sinew's host crate, its transports and its launchers all stand on: errors, settings, the log,
//! the system calls that need care, and the [`Transport`](transport::Transport) trait.
//!
//! It moves no message, and is not part of the released interface.

#![allow(missing_docs, reason = "only Sinew's own crates use it")]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("the host crates run on 64-bit Linux; sinew-core runs anywhere");

mod address_table;
mod error;
pub mod logging;
mod measurement;
pub mod placement;
mod report;
pub mod settings;
pub mod sys;
pub mod tables;
pub mod transport;

pub use address_table::AddressTable;
pub use error::{Error, Result};
pub use measurement::Measurement;
pub use report::Report;

/// Runs the user's code while other operations hold borrowed buffers, so it must not unwind.
/// `None` if it panicked.
#[inline(always)]
pub fn contained<T>(code: impl FnOnce() -> T) -> Option<T> {
    // The payload's destructor could panic in its turn.
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(code)).map_err(std::mem::forget).ok()
}
