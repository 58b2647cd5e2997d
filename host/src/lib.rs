//! Messages, one-sided access and collectives for parallel programs and servers.
//!
//! ```
//! use sinew::{Job, Op};
//!
//! let job = Job::join()?; // finds its launcher, and is alone if there is none
//! let world = job.world();
//!
//! let next = (world.rank() + 1) % world.size();
//! world.send(next, 7, &[world.rank() as f64])?;
//! let mut received = [0.0f64];
//! world.recv(sinew::Source::Any, 7, &mut received)?;
//!
//! let mut largest = [0.0];
//! world.allreduce(&received, &mut largest, Op::Max)?;
//! assert_eq!(largest[0] as usize, world.size() - 1);
//! # Ok::<(), sinew::Error>(())
//! ```
//!
//! Start such a program with `sinew run -n 4 ./program`.
//!
//! - [`Job`] is the way in, and [`Team`] has every operation.
//! - To overlap operations, borrow their buffers in a [`Team::scope`], or hand them over with
//!   [`Team::start_send`] and [`Team::start_recv`].
//! - A [`Plan`] runs any collective in place, without blocking, or again and again.
//! - A [`Worker`] needs no launcher. It listens and connects, and its [`Endpoint`]s carry tagged and
//!   active messages, streams and one-sided access, blocking or as futures.
//! - [`Job::report`] says what was chosen and why.
//!
//! This crate binds `sinew-core` to the operating system. Short of Rust's heap running out it never
//! aborts. It installs no signal handler, hooks no allocator, and prints only warnings unless asked.
//! A [`Job`] and all that comes from it stay on the thread that joined. Other threads each make a
//! [`Worker`] of their own, or use one from [`Builder::shared_worker`].

#![allow(
    private_interfaces,
    reason = "`raw` exports the driver, but not the types of all its parts"
)]

mod api;
mod coll;
mod memory;
#[doc(hidden)]
pub mod raw;
mod runtime;
mod transport;

use sinew_base::{logging, settings, sys, tables};
use sinew_launch as launch;

pub use api::builder::Builder;
pub use api::job::Job;
pub use api::report::{Report, Topic};
pub use api::team::{
    Message, OwnedRequest, Pending, Persistent, Request, Scope, Source, Tag, Team,
};
pub use api::worker::{
    ActiveMessage, Admission, Caller, Endpoint, Invitation, Listener, Promise, Region, Remote,
    Stream, Transfer, Word, Worker,
};
pub use coll::{Plan, Reduction};
pub use memory::{
    Buffer, Element, Owned, Pack, Packed, Plain, RecvData, SendData, Strided, Unpack, Vectored,
};
pub use runtime::{Counters, Fits, Local, Shared, Status};
pub use sinew_base::{Error, Result};
pub use sinew_core::access::{Atomic, Denial, Key, Rights};
pub use sinew_core::coll::{Collective, Complex32, Complex64, Datatype, Located, Op, bf16, f16};
pub use sinew_core::engine::Fault;
pub use sinew_core::wire::Refusal;

#[cfg(doctest)]
#[doc = include_str!("../../docs/guide.md")]
struct Guide;

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
