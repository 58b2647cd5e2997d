//! Sinew's protocol logic, with no allocator, no operating system and no clock.
//!
//! From the bottom up:
//!
//! - [`table`] and [`memory`]: where state lives, and views of the caller's buffers.
//! - [`wire`]: every packet.
//! - [`topology`]: the shape of a pretend node.
//! - [`ring`]: a queue of packets in shared memory.
//! - [`stream`]: packets on a stream of bytes.
//! - [`ud`]: reliable connections over datagrams.
//! - [`rc`]: how peers share a card's receive buffers, initiators and ports.
//! - [`cache`]: what is kept for ranges of memory, such as their registrations.
//! - [`connection`]: who a worker's peers are, and how their connections open and close.
//! - [`tag`]: matching, in MPI's order.
//! - [`proto`]: which protocol carries which size.
//! - [`measure`]: choices that follow the times of the job's own traffic.
//! - [`access`]: keys, rights and atomic operations.
//! - [`engine`]: tagged and active messages and one-sided access, over any [`Fabric`](engine::Fabric).
//! - [`coll`]: collectives, as pure schedules and one executor.
//! - [`mcast`]: allgather and bcast by multicast, and their repair.
//! - [`config`]: the settings.
//! - [`select`]: which algorithm a collective gets.
//!
//! The crate may not allocate, make a system call, or panic on anything that a peer sends. To
//! embed it on something that loses datagrams, implement [`Link`](ud::Link). On something reliable,
//! implement [`Fabric`](engine::Fabric), as the repository's `tests/bare` does on two rings.
//!
//! Modules that this page does not show serve Sinew's own host, and are not part of the released interface.

#![no_std]

pub mod access;
#[doc(hidden)]
pub mod active;
pub mod cache;
pub mod coll;
pub mod config;
pub mod connection;
#[doc(hidden)]
pub mod direct;
pub mod engine;
mod format;
#[doc(hidden)]
pub mod handoff;
#[doc(hidden)]
pub mod join;
mod lane;
mod lane_names;
pub mod mcast;
pub mod measure;
pub mod memory;
pub mod proto;
pub mod rc;
pub mod ring;
#[doc(hidden)]
pub mod route;
pub mod select;
#[doc(hidden)]
pub mod stall;
pub mod stream;
#[cfg(loom)]
pub mod sync;
#[cfg(not(loom))]
mod sync;
pub mod table;
pub mod tag;
mod text;
pub mod topology;
pub mod ud;
mod units;
#[doc(hidden)]
pub mod wait;
pub mod wire;

pub use units::{Bytes, Context, Nanos, Peer};
