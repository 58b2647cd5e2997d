//! What the stand-ins for `libucp` and `libucc` are built on: the driver itself, raw buffers, and nothing that
//! blocks. And what `sinew tune` is.
//!
//! It is not part of the released interface, and changes with them.

mod access;
pub mod collectives;
mod messages;
pub mod pretend;
pub mod trial;
mod worker;

pub use crate::launch::{foreign_size, is_mpi_on_one_node, notes, ranks_on_node, set_mpi_size};
pub use crate::memory::{Arena, Memory};
pub use crate::runtime::{Driver, DriverCell, DriverGuard};
pub use access::RemoteMemory;
pub use messages::from_anyone;
pub use sinew_base::transport::{JobSize, Loss};
pub use worker::{Progress, RawWorker, Token, follow, listen_everywhere};
