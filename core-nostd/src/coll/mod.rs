//! Collectives.
//!
//! An [`Algorithm`] is a pure schedule: given a [`Shape`] and a step's number, it names transfers,
//! copies and reductions on ranges of buffers. It holds no state and touches no data.
//!
//! - [`select`] chooses the [`Provider`] and the algorithm for a call.
//! - [`Run`] carries out any schedule of the `p2p` provider, as messages of an engine.
//! - [`segment`] carries out those of the `shm` provider, in memory that the whole team shares.
//! - The `mcast` and `mlx5` providers use a [`Run`] too, which hands one step over to the network.

mod agreement;
mod algorithms;
mod call;
mod collective;
mod executor;
mod kernel;
mod schedule;
pub mod segment;
pub mod select;
mod shape;
pub mod tiles;
mod vote;

pub use agreement::Agreement;
pub use call::{Buffers, Call, Failure};
pub use collective::Collective;
pub use executor::Run;
pub use half::{bf16, f16};
pub use kernel::{Combine, Complex32, Complex64, Datatype, Kernel, Located, Op, elementwise};
pub use schedule::{Actions, Algorithm, Area, MAX_RADIX, MAX_TRANSFERS, Provider, Span};
pub use shape::{Blocks, Nodes, Shape};
pub use tiles::Tiles;
pub use vote::{Leaders, Verdict, Vote};
