//! What the protocols cost on a card. The link's rate is the port's own; the rest are estimates, as no
//! card has been measured.

use super::Survey;
use super::connected::PACKET;
use crate::transport::WorkerContext;
use sinew_core::config::Lanes;
use sinew_core::memory::Kind;
use sinew_core::proto::{KindTables, Profile, Table, ZeroCopy};
use sinew_core::rc::rails_to_pin;
use sinew_core::wire::MAX_HEADER;

/// One way, in nanoseconds.
const LATENCY: u32 = 1200;
/// Copying into and out of the lane's buffers, in megabytes per second.
const COPYING: u32 = 4000;
/// One registration, in nanoseconds and then in megabytes per second. They are UCX's defaults.
const PINNING: (u32, u32) = (16_000, 16_667);

pub(crate) struct Tables {
    pub datagrams: Table,
    pub connected: KindTables,
    /// How many rails ordinary memory is registered on.
    pub rails: usize,
}

impl Tables {
    pub fn new(survey: &Survey, context: &WorkerContext) -> Tables {
        let rates = survey.rails.iter().map(|rail| rail.port.bandwidth);
        let (first, all) = (rates.clone().next().unwrap_or(1), rates.clone().sum::<u32>().max(1));

        let mut datagrams = Profile::packets(64 << 10, LATENCY + 300, first.min(COPYING / 2));
        datagrams.max_eager = 256 << 10;

        let mut packets = Profile::packets(PACKET - MAX_HEADER, LATENCY, first.min(COPYING));
        (packets.max_eager, packets.packet_bandwidth) = (256 << 10, packets.stream_bandwidth / 2);
        // A threshold overrides the costs, and then every rail is used.
        let least = context.settings.thresholds(false).zero_copy.map_or(1, |_| usize::MAX);
        let (rails, slowed) = rails_to_pin(&Vec::from_iter(rates), PINNING.1, least);
        let connected = KindTables::new(|kind| {
            let (setup, bandwidth) = match kind {
                Kind::Ordinary => (LATENCY + 2 * rails as u32 * PINNING.0, slowed),
                // It is registered only once.
                Kind::Shared => (LATENCY, all),
            };
            packets.zero_copy = Some(ZeroCopy::new(setup, bandwidth, false));
            context.table(packets, Lanes::RC | Lanes::DC, kind)
        });
        Tables { datagrams: context.table(datagrams, Lanes::UD, Kind::Ordinary), connected, rails }
    }
}
