//! The protocol tables of shared memory.

use super::attach;
use sinew_base::transport::{Description, WorkerContext};
use sinew_core::memory::Kind;
use sinew_core::proto::{KindTables, NodeCosts, Table};
use sinew_core::ring::Geometry;
use sinew_core::ring::node::RING;
use sinew_core::ring::queue::{Dimensions, RINGS};
use sinew_core::route::Lane;
use sinew_core::{Bytes, config};

pub(crate) struct ShmTables {
    /// To ourselves.
    pub own: Table,
    pub neighbour: KindTables,
    /// Why cross-memory attach is not used, if it is not.
    pub attach: Result<(), String>,
    pub geometry: Geometry,
}

impl ShmTables {
    pub fn new(context: &WorkerContext, geometry: Geometry) -> ShmTables {
        let attach = match context.settings.lanes().contains(config::Lanes::CMA) {
            true => attach::probe(),
            false => Err(format!("excluded by {}", context.settings.entry(&config::TLS))),
        };
        let sharers = context.is_oversubscribed().then_some(context.size.ranks);
        let costs = NodeCosts::new(
            geometry,
            sharers,
            attach.is_ok(),
            context.settings.is_on(&config::MEASURE),
        );
        let neighbour = Kind::ALL.map(|kind| match kind {
            Kind::Ordinary => context.table(costs.ordinary, config::Lanes::SHM, kind),
            Kind::Shared => context.table(costs.shared, config::Lanes::SHM, kind),
        });
        let own = Table::new(costs.own, context.settings.thresholds(true));
        ShmTables { own, neighbour, attach, geometry }
    }

    /// The longest payload of a packet to a neighbour.
    pub fn max_payload(&self) -> usize {
        self.neighbour[Kind::Ordinary].profile().max_packet
    }

    /// `has_queues` says that the node is large enough for a segment.
    pub fn describe(&self, description: &mut Description<'_>, has_queues: bool) {
        description.row("self", "memory", Ok("a rank's messages to itself".into()));
        description.tables.push(("self", "any", self.own.clone()));
        let (cells, bytes) = (self.geometry.cells(), Bytes(self.geometry.data().into()));
        let ring = format!("rings of {cells} packets and {bytes} in anonymous memory");
        let (ranks, shared) = (RINGS + 1, Dimensions::among(1, self.max_payload() as u32));
        let shared = Bytes(shared.map_or(0, Dimensions::shared) as u64);
        let (cells, bytes) = (RING.cells(), Bytes(RING.data().into()));
        let queue = format!(
            "a queue of {shared} for each rank, which lends {RINGS} rings of {cells} packets and {bytes}"
        );
        let memory = match has_queues {
            true => format!("{queue}, in anonymous memory"),
            false => format!("{ring}; on a node of over {ranks} ranks, a queue for each"),
        };
        description.lane(Lane::Shm, "memory", Ok(memory));
        let attach = match &self.attach {
            Ok(()) => Ok("cross-memory attach, for large messages".into()),
            Err(why) => Err(format!("{why}; large messages use rndv-pipeline")),
        };
        description.lane(Lane::Shm, "cma", attach);
        description.protocols(Lane::Shm, |kind| self.neighbour[kind].clone());
    }
}
