//! Sinew's protocol logic, with no allocator, no operating system and no clock.
//!
//! From the bottom up:
//!
//! - [`table`] and [`memory`]: where state lives, and views of the caller's buffers.
//! - [`wire`]: every packet. Nothing else parses bytes.
//! - [`ring`]: a queue of packets in shared memory.
//! - [`tag`]: matching, in MPI's order.
//! - [`proto`]: which protocol carries which size.
//! - [`engine`]: tagged messages over any [`Fabric`](engine::Fabric).
//! - [`coll`]: collectives, as pure schedules and one executor.
//! - [`config`]: the settings.
//!
//! The crate may not allocate, make a system call, or panic on anything that a peer sends. To
//! embed it, implement the three required methods of [`Fabric`](engine::Fabric); the program in
//! the repository's `tests/bare` does so on two rings.

#![no_std]

pub mod coll;
pub mod config;
pub mod engine;
pub mod memory;
pub mod proto;
pub mod ring;
mod sync;
pub mod table;
pub mod tag;
mod units;
pub mod wire;

pub use units::{Bytes, Context, Nanos, Peer};
