//! The real core engines on a simulated network, in virtual time.
//!
//! - [`run`] plays a [`Scenario`] on a [`Network`]. The same [`Options`] always give the same [`Report`].
//! - [`compare`] times a collective's default algorithm against all the others.
//! - [`explore`] tries every ordering, loss and duplication of a two-peer connection.
//! - [`NodeCall::count`] counts the cache lines that a collective moves within a node.
//! - A [`Job`] counts the rounds, messages and bytes of a whole job's start-up, collectives and shrink.
//!
//! The options are the arguments of `sinew sim`.
//! The crate uses no clock, socket or thread. Its times say nothing about any real machine.

mod caches;
mod collective;
mod explore;
mod job;
mod memory;
mod multicast_endpoint;
mod network;
mod nic;
mod node;
mod options;
mod report;
mod scenario;
mod timing;
mod traffic;
mod world;

pub use caches::{Crossings, NodeCall};
pub use explore::{Bounds, Explored, explore};
pub use job::{Cost, Job};
pub use node::Sabotage;
pub use options::{Multicast, Network, Options, Scenario, size};
pub use report::Report;
pub use scenario::run;
pub use timing::compare;
// For the project's own tests and fuzz targets.
#[doc(hidden)]
pub use {nic::SimulatedNic, node::Node};
