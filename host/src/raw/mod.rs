//! What the stand-ins for `libucp` and `libucc` are built on: raw buffers, and nothing that blocks.
//! And what `sinew tune` is.
//!
//! It is not part of the released interface, and changes with them.

mod access;
mod collectives;
mod communicator;
mod messages;
pub mod notes;
pub mod trial;
mod worker;

pub use crate::launch::{foreign_size, is_mpi_on_one_node, ranks_on_node, set_mpi_size};
pub use crate::memory::{Arena, Memory};
pub use access::RemoteMemory;
pub use collectives::CollectiveContext;
pub use communicator::{Call, Communicator, KEYS};
pub use messages::Protocol;
pub use sinew_base::transport::JobSize;
pub use sinew_core::active::{Delivery, Payload};
pub use sinew_core::stall::TagLayout;
pub use worker::{Progress, RawWorker, Token};
