//! What the settings say of multicast.

use super::{Limits, Nonsense, Schedule};
use crate::coll::{Collective, Shape};

/// The `SINEW_MCAST*` settings that every rank must have alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, smart_default::SmartDefault)]
pub struct Options {
    /// Whether it is asked for, or ruled out. With `None` it is used where it should win.
    pub wanted: Option<bool>,
    /// Whether it may run allgather, and bcast.
    #[default([true; 2])]
    pub allowed: [bool; 2],
    /// Whether those may take the zero-copy path.
    #[default([true; 2])]
    pub zero_copy: [bool; 2],
    /// The shortest block that does.
    #[default(16 << 10)]
    pub zero_copy_from: u64,
    /// For [`Limits::concurrency`].
    #[default(4)]
    pub concurrency: u32,
    /// For [`Limits::bucket`].
    pub bucket: Option<u32>,
    /// For [`Limits::depth`], unless a medium has less.
    #[default(384)]
    pub depth: u32,
}

impl Options {
    /// For a medium with packets of this payload, and this many slots.
    pub fn limits(&self, packet: usize, depth: u32) -> Limits {
        let Options { concurrency, bucket, .. } = *self;
        Limits { packet, concurrency, bucket, depth: depth.min(self.depth) }
    }

    /// The schedule of an allgather or a bcast.
    pub fn schedule(&self, shape: &Shape<'_>, limits: Limits) -> Result<Schedule, Nonsense> {
        let is_bcast = shape.collective == Collective::Bcast;
        let (senders, length) = (if is_bcast { 1 } else { shape.size }, shape.bytes());
        match self.zero_copy[usize::from(is_bcast)] && length as u64 >= self.zero_copy_from {
            true => Schedule::new(senders, length, limits),
            false => Schedule::staged(senders, length, limits),
        }
    }
}
