//! What the lanes on the core's reliable connections have in common, whatever carries their datagrams.

use crate::tables::Growing;
use crate::transport::{Loss, WorkerContext, route};
use sinew_core::engine::Fault;
use sinew_core::ud::{Counters, Link, Options, Phase, Reliable};
use sinew_core::wire::ClosePacket;
use sinew_core::{Peer, config};
use std::time::SystemTime;

/// `window` is how many datagrams one peer may have on their way to us.
pub(crate) fn options(context: &WorkerContext, window: usize) -> Options {
    let born = SystemTime::UNIX_EPOCH.elapsed().map_or(1, |age| age.as_nanos() as u64);
    let key = context.address_table.get(Peer(0)).header.key.get();
    let mut options = Options::new(context.me, context.address_table.len() as u32, key, born);
    (options.window, options.timeout) = (window.clamp(2, 256) as u16, context.settings.timeout());
    options
}

pub(crate) fn introduce(
    reliable: &mut Reliable<impl Link, Growing>,
    context: &WorkerContext,
    guest: Peer,
) {
    let contact = context.contact(guest);
    // Without room it is a peer that never answers.
    let _ = reliable.introduce(guest, contact.alias, contact.own_key ^ contact.header.key.get());
}

/// Says close packet, and returns whether the connection is over. One that has failed is so only once a poll
/// has reported that, or the close would pass for a success.
pub(crate) fn part_with(
    reliable: &mut Reliable<impl Link, Growing>,
    peer: Peer,
    close_packet: ClosePacket,
) -> bool {
    reliable.close(peer, close_packet);
    reliable.flush();
    matches!(reliable.phase(peer), Phase::Idle | Phase::Closed)
        && reliable.unreported(peer).is_none_or(|fault| fault == Fault::Left)
}

/// `tried` says where the peer was looked for.
pub(crate) fn loss(
    reliable: &Reliable<impl Link, Growing>,
    context: &WorkerContext,
    peer: Peer,
    fault: Fault,
    tried: impl FnOnce() -> String,
) -> Loss {
    match fault {
        Fault::Left => {
            Loss::ended(peer, reliable.close_packet(peer).or(Some(ClosePacket::default())))
        }
        Fault::Died => Loss::ended(peer, None),
        Fault::Unreachable => {
            let story = format!(
                "no answer from {} within {}",
                tried(),
                context.settings.entry(&config::TIMEOUT)
            );
            Loss::new(
                peer,
                fault,
                route::explain(
                    context,
                    peer,
                    route::choose(context, peer).map(|lane| (lane, story)),
                ),
            )
        }
        _ => Loss::on_network(context, peer, fault),
    }
}

pub(crate) fn drops(counts: &Counters) -> [(&'static str, u64); 6] {
    [
        ("malformed", counts.malformed),
        ("other version", counts.other_version),
        ("bad checksum", counts.bad_checksum),
        ("stale", counts.stale),
        ("duplicate", counts.duplicate),
        ("no room", counts.no_room),
    ]
}

pub(crate) fn counts(counts: &Counters) -> String {
    let Counters { sent, retransmitted, stale, duplicate, no_room, .. } = *counts;
    let foreign = counts.malformed + counts.other_version + counts.bad_checksum;
    format!(
        "sent {sent} datagrams, {retransmitted} of them again; dropped {foreign} foreign or damaged, {stale} stale, {duplicate} doubled, {no_room} for want of room"
    )
}
