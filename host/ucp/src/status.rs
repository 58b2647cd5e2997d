//! How Sinew's outcomes are told in C.

use sinew::Error;
use sinew::raw::notes;
pub use sinew_cabi::attempt;
use sinew_cabi::export;
use sinew_cabi::ucp::*;
use sinew_core::access::Denial;
use sinew_core::engine::{End, Fault};
use sinew_core::wire::Refusal;
use std::ffi::c_char;

pub const INVALID: Status = UCS_ERR_INVALID_PARAM;
pub const NO_REQUEST: StatusPtr = pointer(INVALID);

pub const fn pointer(status: Status) -> StatusPtr {
    std::ptr::without_provenance_mut(status as isize as usize)
}

/// `None` if it is a request.
#[inline]
pub fn of_pointer(pointer: StatusPtr) -> Option<Status> {
    (isize::from(UCS_ERR_LAST)..=0)
        .contains(&(pointer.addr() as isize))
        .then_some(pointer.addr() as Status)
}

#[inline]
pub fn of(end: End) -> Status {
    match end {
        // `ucp.h` counts a payload that its receiver lets go as sent.
        End::Done | End::Refused(Refusal::DECLINED) => UCS_OK,
        End::Truncated | End::Refused(Refusal::TOO_LONG) => UCS_ERR_MESSAGE_TRUNCATED,
        End::Cancelled | End::Lost(Fault::Closed) => UCS_ERR_CANCELED,
        End::Refused(Refusal(code)) if (UCS_ERR_LAST..UCS_OK).contains(&(code as Status)) => {
            code as Status
        }
        End::Lost(Fault::Unreachable | Fault::Gone) => UCS_ERR_UNREACHABLE,
        End::Lost(Fault::Silent) => UCS_ERR_ENDPOINT_TIMEOUT,
        End::Lost(_) => UCS_ERR_CONNECTION_RESET,
        End::Denied(Denial::Bounds) => UCS_ERR_INVALID_ADDR,
        End::Denied(_) | End::Refused(_) => INVALID,
        _ => UCS_ERR_NO_MEMORY,
    }
}

/// A code cannot name the fix, so the error is logged too.
#[cold]
pub fn tell(error: Error) -> Status {
    notes::warn(&error);
    notes::record(format_args!("failed {error}"));
    match error {
        Error::Setting { .. } | Error::Argument(_) => INVALID,
        Error::Connect(_) => UCS_ERR_UNREACHABLE,
        Error::Unsupported(_) => UCS_ERR_UNSUPPORTED,
        Error::System { source, .. } if source.kind() == std::io::ErrorKind::OutOfMemory => {
            UCS_ERR_NO_MEMORY
        }
        _ => UCS_ERR_IO_ERROR,
    }
}

#[cold]
pub fn unsupported(what: &str) -> Status {
    sinew_cabi::regret(what);
    UCS_ERR_UNSUPPORTED
}

#[inline]
pub fn host_only(memory_type: Option<u32>) -> Result<(), Status> {
    match memory_type.unwrap_or(UCS_MEMORY_TYPE_HOST) {
        // To a program built against UCX 1.13, the code of the second means "unknown".
        UCS_MEMORY_TYPE_HOST | UCS_MEMORY_TYPE_RDMA | UCS_MEMORY_TYPE_UNKNOWN => Ok(()),
        _ => Err(unsupported("device memory")),
    }
}

export! {
    // It belongs to `libucs`, which a program that links only this library lacks.
    fn ucs_status_string(status: Status) -> *const c_char, else c"".as_ptr() => match status {
        UCS_OK => c"Success",
        UCS_INPROGRESS => c"Not finished yet",
        UCS_ERR_NO_RESOURCE => c"It cannot be done at once",
        UCS_ERR_IO_ERROR => c"A system call failed",
        UCS_ERR_NO_MEMORY => c"Out of memory",
        UCS_ERR_INVALID_PARAM => c"Invalid parameter",
        UCS_ERR_UNREACHABLE => c"The peer cannot be reached",
        UCS_ERR_INVALID_ADDR => c"The address is outside the region",
        UCS_ERR_MESSAGE_TRUNCATED => c"Message truncated",
        UCS_ERR_NO_DEVICE => c"No such device",
        UCS_ERR_BUSY => c"There is work to do first",
        UCS_ERR_CANCELED => c"Cancelled",
        UCS_ERR_UNSUPPORTED => c"Not supported",
        UCS_ERR_NOT_CONNECTED => c"It has no socket address",
        UCS_ERR_CONNECTION_RESET => c"The peer has gone",
        UCS_ERR_ENDPOINT_TIMEOUT => c"The peer stopped answering",
        _ => c"An error from outside Sinew",
    }.as_ptr();
}
