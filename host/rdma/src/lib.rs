//! Sinew's transport for InfiniBand and RoCE cards, and the collectives that a network does in part.
//!
//! From the bottom up:
//!
//! - `rail` is one port, with its GID and partition, and `devices` finds the best ports.
//! - `queues` has the pinned buffers, and the send and receive queues, that all the rest use.
//! - `ud` is one UD queue pair, on which every peer has a connection of the core's `ud`. On the UD lanes that
//!   carries the engine's packets. On RC and DC it carries only wire-up messages and signs of life.
//! - `connected` is the RC and DC lanes: packets, reads, writes and atomics.
//! - `lanes` opens the best of those, and `costs` prices their protocols.
//! - [`Card`] is all of them as one transport.
//! - [`offload`] is the `mcast` and `mlx5` providers of collectives.
//!
//! A verbs lane and its mlx5 twin differ only in how `sinew-hw` posts to their queues. The choices, the credits and
//! the state of a wire-up are the core's, in `rc`.

#![allow(missing_docs, reason = "only Sinew's own crates use it")]

mod card;
mod connected;
mod costs;
mod devices;
mod lanes;
pub mod offload;
mod queues;
mod rail;
mod ud;

pub use card::Card;
