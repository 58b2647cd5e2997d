//! What the protocols cost on a card. The link's rate is the port's own; the rest are estimates, as no
//! card has been measured.

use crate::rail::Rail;
use sinew_base::transport::WorkerContext;
use sinew_core::config::Lanes;
use sinew_core::memory::Kind;
use sinew_core::proto::{Profile, Table, ZeroCopy};
use sinew_core::rc::rails_to_pin;
use sinew_core::route::Lane;
use sinew_core::wire::{MAX_HEADER, Prefix};
use std::sync::Arc;

/// The bytes of one buffer of the RC and DC lanes.
pub const BUFFER: usize = 8 << 10;
/// One way, in nanoseconds.
const LATENCY: u32 = 1200;
/// Copying into and out of the lane's buffers, in megabytes per second.
const COPYING: u32 = 4000;
/// One registration, in nanoseconds and then in megabytes per second. They are UCX's defaults.
const PINNING: (u32, u32) = (16_000, 16_667);

pub fn ud(rail: &Rail) -> Profile {
    let mut profile =
        Profile::packets(64 << 10, LATENCY + 300, rail.port.bandwidth.min(COPYING / 2));
    profile.max_eager = 256 << 10;
    profile
}

/// How many rails ordinary memory is registered on, and the bandwidth that is left after that.
pub fn striping(context: &WorkerContext, rails: &[Arc<Rail>]) -> (usize, u32) {
    // A threshold overrides the costs, and then every rail is used.
    let least = context.settings.thresholds(false).zero_copy.map_or(1, |_| usize::MAX);
    rails_to_pin(&Vec::from_iter(rails.iter().map(|rail| rail.port.bandwidth)), PINNING.1, least)
}

pub fn table(context: &WorkerContext, rails: &[Arc<Rail>], lane: Lane, kind: Kind) -> Table {
    if !lane.is_connected() {
        return context.table(ud(&rails[0]), Lanes::UD, Kind::Ordinary);
    }
    let payload = BUFFER - size_of::<Prefix>() - MAX_HEADER;
    let mut profile = Profile::packets(payload, LATENCY, rails[0].port.bandwidth.min(COPYING));
    (profile.max_eager, profile.packet_bandwidth) = (256 << 10, profile.stream_bandwidth / 2);
    let (pinned, bandwidth) = match kind {
        // A `Buffer` is registered only once, on every rail.
        Kind::Shared => (0, rails.iter().map(|rail| rail.port.bandwidth).sum::<u32>().max(1)),
        Kind::Ordinary => striping(context, rails),
    };
    let overhead = LATENCY + 2 * pinned as u32 * PINNING.0;
    profile.zero_copy = Some(ZeroCopy { setup: overhead, bandwidth, parallel: false });
    context.table(profile, Lanes::RC | Lanes::DC, kind)
}
