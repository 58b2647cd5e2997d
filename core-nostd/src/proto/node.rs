//! What the protocols are expected to cost within a node, on any processor, until a pair has measured them.

use super::{Profile, ZeroCopy};
use crate::memory::CAN_STREAM;
use crate::ring::{Geometry, INLINE};
use crate::wire::WHOLE_HEADER;

/// The profiles of the `self` and `shm` lanes.
#[derive(Clone, Copy, Debug)]
pub struct NodeCosts {
    /// From a rank to itself.
    pub own: Profile,
    /// From ordinary memory to a neighbour.
    pub ordinary: Profile,
    /// From memory that the neighbour can map.
    pub shared: Profile,
}

impl NodeCosts {
    /// `sharers` is the size of the job, if it is oversubscribed. Its times would tell only of the scheduler, so such
    /// a job never `measures`.
    pub fn new(
        geometry: Geometry,
        sharers: Option<usize>,
        may_attach: bool,
        measures: bool,
    ) -> Self {
        let parallel = sharers.is_none();
        // Where ranks share processors, each hop waits for the scheduler.
        let latency = if parallel { 150 } else { 3000 };
        let mut ring = Profile::packets(geometry.max_payload().min(32 << 10), latency, 6_000);
        (ring.max_short, ring.packet_overhead) = (INLINE - WHOLE_HEADER, 100);
        // Without a processor each, the two copies cannot overlap.
        ring.min_fragment = if parallel { ring.max_packet.min(8 << 10) } else { ring.max_packet };
        ring.max_eager = (geometry.data() as usize / 2).min(128 << 10);
        // When many such ranks send at once, their rings outgrow the cache.
        ring.stream_bandwidth = if sharers >= Some(8) { 4_000 } else { 9_000 };
        let mut own = Profile {
            zero_copy: Some(ZeroCopy { setup: 500, bandwidth: 15_000, parallel: false }),
            ..ring
        };
        (own.latency, own.packet_overhead, own.stream_bandwidth) = (50, 10, own.packet_bandwidth);
        (ring.streams, ring.measures) = (CAN_STREAM, measures && parallel);
        let attached = ZeroCopy { setup: 1700, bandwidth: 10_000, parallel };
        let mapped = ZeroCopy { setup: 300, bandwidth: 13_000, parallel };
        let ordinary = Profile { zero_copy: may_attach.then_some(attached), ..ring };
        NodeCosts { own, ordinary, shared: Profile { zero_copy: Some(mapped), ..ring } }
    }
}
