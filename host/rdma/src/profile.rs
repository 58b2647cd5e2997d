//! What the protocols cost on a card. The link's rate is the port's own; the rest are estimates, as no
//! card has been measured.

use super::Survey;
use super::connected::PACKET;
use sinew_base::transport::WorkerContext;
use sinew_core::config::Lanes;
use sinew_core::memory::Kind;
use sinew_core::proto::{Profile, Table, ZeroCopy};
use sinew_core::rc::rails_to_pin;
use sinew_core::route::Lane;
use sinew_core::wire::MAX_HEADER;

/// One way, in nanoseconds.
const LATENCY: u32 = 1200;
/// Copying into and out of the lane's buffers, in megabytes per second.
const COPYING: u32 = 4000;
/// One registration, in nanoseconds and then in megabytes per second. They are UCX's defaults.
const PINNING: (u32, u32) = (16_000, 16_667);

fn rates(survey: &Survey) -> Vec<u32> {
    survey.rails.iter().map(|rail| rail.port.bandwidth).collect()
}

pub(super) fn datagrams(survey: &Survey) -> Profile {
    let first = rates(survey).first().copied().unwrap_or(1);
    let mut profile = Profile::packets(64 << 10, LATENCY + 300, first.min(COPYING / 2));
    profile.max_eager = 256 << 10;
    profile
}

/// How many rails ordinary memory is registered on, and the bandwidth that is left after that.
pub(super) fn striping(survey: &Survey, context: &WorkerContext) -> (usize, u32) {
    // A threshold overrides the costs, and then every rail is used.
    let least = context.settings.thresholds(false).zero_copy.map_or(1, |_| usize::MAX);
    rails_to_pin(&rates(survey), PINNING.1, least)
}

/// A `Buffer` is registered only once, on every rail.
pub fn table(survey: &Survey, context: &WorkerContext, lane: Lane, kind: Kind) -> Table {
    if !lane.is_connected() {
        return context.table(datagrams(survey), Lanes::UD, Kind::Ordinary);
    }
    let (rates, (rails, slowed)) = (rates(survey), striping(survey, context));
    let mut profile = Profile::packets(
        PACKET - MAX_HEADER,
        LATENCY,
        rates.first().map_or(1, |&rate| rate.min(COPYING)),
    );
    (profile.max_eager, profile.packet_bandwidth) = (256 << 10, profile.stream_bandwidth / 2);
    profile.zero_copy = Some(match kind {
        Kind::Shared => ZeroCopy::new(LATENCY, rates.iter().sum::<u32>().max(1), false),
        Kind::Ordinary => ZeroCopy::new(LATENCY + 2 * rails as u32 * PINNING.0, slowed, false),
    });
    context.table(profile, Lanes::RC | Lanes::DC, kind)
}
