//! What the protocols cost within a node. The figures were fitted on the machines that `docs/tuning.md` names.

use super::{Profile, ZeroCopy};
use crate::ring::{Geometry, INLINE};
use crate::wire::WHOLE_HEADER;

/// The kinds of processor that have defaults of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Make {
    /// They pass cache lines slowly, and copy fast in the kernel.
    Intel,
    /// Intel's Sapphire Rapids and the later Rapids also begin such a copy soon.
    Rapids,
    /// AMD's up to Zen 2 take long over each packet.
    EarlyZen,
    /// AMD's from Zen 5 on copy twice through a ring faster than the kernel copies once.
    Zen5,
    /// Any other.
    Other,
}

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
    /// `sharers` is the size of the job, if it is oversubscribed.
    pub fn new(geometry: Geometry, make: Make, sharers: Option<usize>, may_attach: bool) -> Self {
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
        let mut attached = ZeroCopy { setup: 1700, bandwidth: 10_000, parallel };
        let mut mapped = ZeroCopy { setup: 300, bandwidth: 13_000, parallel };
        match make {
            Make::Zen5 if parallel => {
                (ring.packet_bandwidth, ring.stream_bandwidth) = (30_000, 30_000);
                (ring.min_fragment, mapped.bandwidth) = (ring.max_packet.min(16 << 10), 40_000);
                ring.max_eager = ring.max_eager.min(64 << 10);
            }
            Make::EarlyZen if parallel => {
                (ring.packet_bandwidth, ring.min_fragment) = (9_000, ring.max_packet);
            }
            // `sent_by_pair` has the size at which this makes a rendezvous pay.
            Make::Rapids if parallel => attached.setup = 950,
            _ => {}
        }
        let ordinary = Profile { zero_copy: may_attach.then_some(attached), ..ring };
        NodeCosts { own, ordinary, shared: Profile { zero_copy: Some(mapped), ..ring } }
    }
}
