//! Collectives.
//!
//! An [`Algorithm`] is a pure schedule: given a [`Shape`] and a step's number, it names sends,
//! receives, copies and reductions on ranges of three buffers. It holds no state and touches no
//! data. One executor, [`Run`], carries out every schedule on an engine.

mod algorithms;
mod executor;
mod kernel;
mod schedule;

pub use algorithms::{ALGORITHMS, choose};
pub use executor::{Buffers, Call, Failure, Run};
pub use kernel::{Datatype, Kernel, Op};
pub use schedule::{Actions, Algorithm, Area, Collective, MAX_TRANSFERS, Shape, Span};
