//! What the stand-ins for `libucp` and `libucc` are built on: raw buffers, and nothing that blocks.
//! And what `sinew tune` is.
//!
//! It is not part of the released interface, and changes with them.

mod access;
mod book;
mod collectives;
mod links;
mod listen;
pub mod notes;
mod order;
mod port;
pub mod trial;

pub use crate::launch::{is_mpi_on_one_node, set_mpi_size};
pub use crate::memory::{Arena, Memory};
pub use crate::runtime::TagLayout;
pub use access::RemoteMemory;
pub use book::Carriage;
pub use collectives::{Call, CollectiveContext, Communicator, KEYS};
pub use links::Link;
pub use port::{Arrival, Outcome, Port, Progress, RendezvousDescriptor, Token};
