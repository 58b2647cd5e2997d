//! What a team's collectives need beyond the core: checked arguments, memory, and a place to run
//! while the caller does something else.

pub(crate) mod agreement;
pub(crate) mod explain;
mod group;
pub(crate) mod plan;
mod reduction;
mod stall;
mod tasks;
mod validate;

pub(crate) use group::{Group, MappedSegment, Turns};
pub use plan::Plan;
pub(crate) use reduction::Reducer;
pub use reduction::Reduction;
pub(crate) use stall::StallWatch;
pub(crate) use tasks::{Order, TaskId, Tasks};
