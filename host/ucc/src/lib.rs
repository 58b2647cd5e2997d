//! The binary interface of `libucc.so.1`, on Sinew. `docs/mpi.md` is its manual. The library that this crate
//! builds also exports `sinew-ucp` and `sinew-mpi`, so that a process has one copy of Sinew under all.
//!
//! A handle is a pointer to one of the types here. Every `unsafe` function asks for what `ucc.h` does of
//! the arguments that it is passed.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function is a caller's pointers from end to end")]

mod arguments;
mod collective;
mod communicator;
mod context;
mod library;
mod oob;
mod open_mpi;
mod team;
mod timeout;

use sinew::Error;
use sinew::raw::notes;
use sinew_cabi::{attempt, ucc::*};
use sinew_mpi as _;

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

/// Refuses the bits of a mask, or of some flags, that are not among the `supported`.
#[inline(always)]
fn only(bits: u64, supported: u64, what: &str) -> Result<(), Status> {
    #[cold]
    fn refuse(bits: u64, what: &str) -> Status {
        sinew_cabi::regret(&format!("{bits:#x} in {what}"));
        UCC_ERR_NOT_SUPPORTED
    }
    if bits & !supported == 0 { Ok(()) } else { Err(refuse(bits & !supported, what)) }
}

/// Refuses a `sync_type` that asks for more than a collective's own synchronisation.
fn unsynchronised(sync_type: Option<u32>) -> Result<(), Status> {
    if sync_type.is_some_and(|given| given != UCC_NO_SYNC_COLLECTIVES) {
        sinew_cabi::regret("UCC_SYNC_COLLECTIVES");
        return Err(UCC_ERR_NOT_SUPPORTED);
    }
    Ok(())
}

sinew_cabi::unsupported! {
    Status = UCC_ERR_NOT_SUPPORTED =>
        ucc_collective_triggered_post ucc_dt_create_generic ucc_ee_ack_event ucc_ee_create ucc_ee_destroy ucc_ee_get_event
        ucc_ee_set_event ucc_ee_wait ucc_mem_map ucc_mem_unmap ucc_team_create_from_parent;
    () = () => ucc_dt_destroy;
}
