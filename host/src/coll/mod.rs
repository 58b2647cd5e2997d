//! What a team's collectives need beyond the core: memory, and a place to run while the caller does
//! something else.

pub(crate) mod explain;
mod group;
mod measured;
mod placement;
pub(crate) mod plan;
mod pool;
mod reduction;
mod task;
mod tasks;

pub(crate) use group::Group;
pub(crate) use placement::Placements;
pub use plan::Plan;
pub(crate) use pool::{MappedSegment, SegmentPool};
pub(crate) use reduction::Reducer;
pub use reduction::Reduction;
pub(crate) use sinew_core::coll::TaskId;
pub(crate) use task::{Failed, Order, Task};
pub(crate) use tasks::{Owner, Tasks};

pub(crate) type Engine =
    sinew_core::engine::Engine<crate::transport::Transports, crate::tables::Growing>;
