//! Collectives.
//!
//! An [`Algorithm`] is a pure schedule: given a [`Shape`] and a step's number, it names transfers,
//! copies and reductions on ranges of buffers. It holds no state and touches no data.
//!
//! - [`Shape::fit`] checks a call's arguments, and [`Check`] that all ranks have made the same call.
//! - [`select`](crate::select) chooses the [`Provider`] and the algorithm for a call.
//! - [`Run`] carries out any schedule of the `p2p` provider, as messages of an engine.
//! - [`segment`] carries out those of the `shm` provider, in memory that the team's ranks on a node share.
//!   Those that work by levels follow a [`Hierarchy`] there, and join the nodes with a [`Run`].
//! - The `mcast` and `mlx5` providers use a [`Run`] too, which hands one step over to the network.
//! - A [`Scheduler`] says which of the calls in flight are worth polling.
//! - [`split`] makes teams from a team.
//! - After a loss, a [`Revocation`] ends the survivors' waits, and an [`Agreement`] finds who is left.

pub mod agreement;
mod algorithms;
mod call;
mod check;
mod collective;
mod executor;
mod fit;
mod hierarchy;
mod kernel;
mod nodes;
mod revocation;
mod schedule;
mod scheduler;
pub mod segment;
mod shape;
pub mod split;
pub mod tiles;
mod vote;

pub use agreement::Agreement;
pub use call::{Buffers, Call, Failure};
pub use check::{Check, Difference, Summary};
pub use collective::Collective;
pub use executor::Run;
pub use fit::Misfit;
pub use half::{bf16, f16};
pub use hierarchy::{Hierarchy, Tier};
pub use kernel::{Combine, Complex32, Complex64, Datatype, Kernel, Located, Op, elementwise};
pub use nodes::Nodes;
pub(crate) use nodes::sort_ranks;
pub use revocation::{Making, Revocation};
pub use schedule::{Actions, Algorithm, Area, MAX_RADIX, MAX_TRANSFERS, Provider, Span};
pub use scheduler::{Scheduler, TaskId};
pub use shape::Shape;
pub use tiles::Tiles;
pub use vote::{Leaders, Verdict, Vote};
