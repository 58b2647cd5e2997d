//! A library with the binary interface of `libucc.so.1`, on Sinew. `docs/mpi.md` is its manual.
//!
//! A handle is a pointer to one of the types here. Every `unsafe` function asks for what `ucc.h` does of
//! the arguments that it is passed.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function is a caller's pointers from end to end")]

mod arguments;
mod collective;
mod context;
mod library;
mod team;

use sinew::Error;
use sinew::raw::notes;
use sinew_cabi::ucc::*;

const INVALID: Status = UCC_ERR_INVALID_PARAM;

/// A code cannot name the fix, so the error is logged too.
#[cold]
fn tell(error: Error) -> Status {
    if let Error::Unsupported(_) = error {
        notes::info(&error);
        return UCC_ERR_NOT_SUPPORTED;
    }
    notes::warn(&error);
    notes::record(format_args!("failed {error}"));
    match error {
        Error::Setting { .. } | Error::Argument(_) | Error::Rank { .. } | Error::Mismatch(_) => {
            INVALID
        }
        Error::System { .. } => UCC_ERR_NO_RESOURCE,
        _ => UCC_ERR_NO_MESSAGE,
    }
}

/// Runs a body that ends early with `?`.
#[inline(always)]
fn attempt(body: impl FnOnce() -> Result<(), Status>) -> Status {
    body().err().unwrap_or(UCC_OK)
}

sinew_cabi::unsupported! {
    Status = UCC_ERR_NOT_SUPPORTED =>
        ucc_collective_triggered_post ucc_dt_create_generic ucc_ee_ack_event ucc_ee_create ucc_ee_destroy ucc_ee_get_event
        ucc_ee_set_event ucc_ee_wait ucc_mem_map ucc_mem_unmap ucc_team_create_from_parent;
    () = () => ucc_dt_destroy;
}
