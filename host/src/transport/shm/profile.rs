//! What the protocols cost on shared memory.

use super::attach;
use crate::sys::machine::{self, Make};
use sinew_base::transport::{Description, WorkerContext};
use sinew_core::memory::Kind;
use sinew_core::proto::{KindTables, Profile, Table, ZeroCopy};
use sinew_core::ring::{Geometry, INLINE};
use sinew_core::route::Lane;
use sinew_core::wire::WHOLE_HEADER;
use sinew_core::{Bytes, config};

/// The protocol tables of the two lanes.
pub(crate) struct Tables {
    /// To ourselves.
    pub own: Table,
    pub neighbour: KindTables,
    /// Why cross-memory attach is not used, if it is not.
    pub attach: Result<(), String>,
    pub geometry: Geometry,
}

impl Tables {
    /// The figures were fitted on the machines that `docs/tuning.md` names.
    pub fn new(context: &WorkerContext, geometry: Geometry) -> Tables {
        // Where ranks share processors, each hop waits for the scheduler.
        let latency = if context.is_oversubscribed() { 3000 } else { 150 };
        let mut ring = Profile::packets(geometry.max_payload().min(32 << 10), latency, 6_000);
        ring.max_short = INLINE - WHOLE_HEADER;
        // Without a processor each, the two copies cannot overlap.
        ring.min_fragment =
            ring.max_packet.min(if context.is_oversubscribed() { usize::MAX } else { 8 << 10 });
        ring.max_eager = (geometry.data() as usize / 2).min(128 << 10);
        ring.packet_overhead = 100;
        // When many such ranks send at once, their rings outgrow the cache.
        let is_congested = context.is_oversubscribed() && context.size.ranks >= 8;
        ring.stream_bandwidth = if is_congested { 4_000 } else { 9_000 };
        let parallel = !context.is_oversubscribed();
        let (mut own, mut mapped) = (ring, 13_000);
        let mut attached = ZeroCopy::new(1700, 10_000, parallel);
        match machine::make() {
            Make::Zen5 if parallel => {
                (ring.packet_bandwidth, ring.stream_bandwidth, mapped) = (30_000, 30_000, 40_000);
                ring.min_fragment = ring.max_packet.min(16 << 10);
                ring.max_eager = ring.max_eager.min(64 << 10);
            }
            Make::EarlyZen if parallel => {
                (ring.packet_bandwidth, ring.min_fragment) = (9_000, ring.max_packet);
            }
            // The core's `sent_by_pair` has the size at which this makes a rendezvous pay.
            Make::Rapids if parallel => attached.setup = 950,
            _ => {}
        }

        let attach = match context.settings.lanes().contains(config::Lanes::CMA) {
            // Its address says that it has probed already.
            true if context.own().header.pulls_faster != 0 => Ok(()),
            true => attach::probe(),
            false => Err(format!("excluded by {}", context.settings.entry(&config::TLS))),
        };
        (own.latency, own.packet_overhead, own.stream_bandwidth) = (50, 10, own.packet_bandwidth);
        own.zero_copy = Some(ZeroCopy::new(500, 15_000, false));
        let neighbour = KindTables::new(|kind| {
            ring.zero_copy = match kind {
                Kind::Ordinary => attach.is_ok().then_some(attached),
                Kind::Shared => Some(ZeroCopy::new(300, mapped, parallel)),
            };
            context.table(ring, config::Lanes::SHM, kind)
        });
        let own = Table::new(own, context.settings.thresholds(true));
        Tables { own, neighbour, attach, geometry }
    }

    pub fn describe(&self, description: &mut Description<'_>) {
        description.row("self", "memory", Ok("a rank's messages to itself".into()));
        description.tables.push(("self", "any", self.own.clone()));
        let (cells, bytes) = (self.geometry.cells(), Bytes(self.geometry.data().into()));
        let ring = format!("rings of {cells} packets and {bytes} in anonymous memory");
        description.lane(Lane::Shm, "memory", Ok(ring));
        let attach = match &self.attach {
            Ok(()) => Ok("cross-memory attach, for large messages".into()),
            Err(why) => Err(format!("{why}; large messages use rndv-pipeline")),
        };
        description.lane(Lane::Shm, "cma", attach);
        description.protocols(Lane::Shm, |kind| self.neighbour[kind].clone());
    }
}
