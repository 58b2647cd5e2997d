//! What Sinew says to an RDMA card. It knows no protocol, and needs no standard library.
//!
//! - [`abi`]: the C structures and constants, as the headers of rdma-core declare them.
//! - [`Work`] and [`Completion`]: what is posted and polled.
//! - [`mlx5`]: work entries, doorbells and completion entries, written and read with no library.
//! - `verbs`, a default feature: `libibverbs` and `libmlx5`, loaded at run time.
//!
//! Only `verbs` allocates or makes system calls, and only while it sets up.
//!
//! The crate serves Sinew's own host. It is not part of the released interface, and changes with that.

#![no_std]

#[cfg(feature = "verbs")]
extern crate alloc;

pub mod abi;
mod completion;
pub mod mlx5;
#[cfg(feature = "verbs")]
pub mod verbs;
mod work;

pub use completion::{Completion, Failure};
pub use work::{Data, Destination, Operation, Order, Remote, Slice, Work};

#[cfg(loom)]
#[path = "../../core-nostd/src/sync/model.rs"]
pub mod weakening;
