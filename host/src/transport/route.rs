//! Gives the core's choice of lanes what it needs to know, and puts its reasons into words.

use super::{WorkerContext, card, devices};
use sinew_core::Peer;
use sinew_core::config::{self, Lanes};
use sinew_core::route::{Lane, Obstacle};
use sinew_core::wire::AddressHeader;
use sinew_hw::verbs::Mode;

pub(crate) fn mode(lane: Lane) -> Mode {
    if lane.is_direct() { Mode::Direct } else { Mode::Verbs }
}

/// `allowed` is what our settings say, and `theirs` is the peer's address.
fn obstacle(
    context: &WorkerContext,
    allowed: Lanes,
    (peer, theirs): (Peer, AddressHeader),
    lane: Lane,
) -> Option<Obstacle> {
    // A client behind a forwarded port offers only loopback, and on `tcp` it is enough that it calls us.
    let has_address = || {
        !devices::candidates(context, peer).is_empty()
            || lane == Lane::Tcp && context.is_callable_by(peer)
    };
    let (ours, is_of_job) = (context.offered_to(peer), context.is_of_job(peer));
    sinew_core::route::obstacle(lane, allowed, ours, theirs, is_of_job, has_address)
}

/// A guest cannot know how many ranks our job has, so both count two.
fn preference(context: &WorkerContext, peer: Peer) -> [Lane; 8] {
    Lane::by_preference(if context.is_rank(peer) { context.address_table.len() } else { 2 })
}

/// A rank reaches itself through the `shm` lane's code, whatever the settings.
pub(crate) fn choose(context: &WorkerContext, peer: Peer) -> Option<Lane> {
    let (allowed, theirs) = (context.settings.lanes(), context.contact(peer).header);
    preference(context, peer).into_iter().find(|&lane| {
        peer == context.me || obstacle(context, allowed, (peer, theirs), lane).is_none()
    })
}

/// Every lane and why it does not lead to `peer`, and what to do. `failed` is the story of the
/// lane that was chosen, if one was.
pub(crate) fn explain(
    context: &WorkerContext,
    peer: Peer,
    failed: Option<(Lane, String)>,
) -> String {
    let (tls, allowed) = (context.settings.entry(&config::TLS), context.settings.lanes());
    let obstacle = |lane| obstacle(context, allowed, (peer, context.contact(peer).header), lane);
    // A card's lanes are named only where there is a card, or nothing else was asked for.
    let has_card =
        !card::survey::cards().is_empty() || !allowed.intersects(Lanes::TCP | Lanes::UDP);
    let is_named = |lane: &Lane| !lane.is_card() || has_card && allowed.contains(lane.flags());
    let lanes = Vec::from_iter(preference(context, peer).into_iter().filter(is_named));
    let reason = |lane: Lane| match (obstacle(lane), &failed) {
        (Some(Obstacle::NotOpen), _) => context.cards.why_not(lane),
        (Some(Obstacle::NotOpenThere), _) => {
            format!("not open at {}; `sinew info devices` there says why", context.name(peer))
        }
        (Some(Obstacle::Ports(mismatch)), _) => mismatch.to_string(),
        (Some(Obstacle::Excluded), _) => format!("excluded by {tls}"),
        (Some(Obstacle::ExcludedThere), _) => {
            format!("excluded by {}'s SINEW_TLS", context.name(peer))
        }
        (Some(Obstacle::OutsideJob), _) => "only for the ranks of one job".into(),
        (Some(Obstacle::OtherHost), _) => "on another host".into(),
        (Some(Obstacle::OtherNode), _) => "on another node of this host".into(),
        (Some(Obstacle::OtherUser), _) => "it runs as another user".into(),
        (Some(Obstacle::NoSocket), _) => "one of the two could not open a socket".into(),
        (Some(Obstacle::NoAddress), _) => "it offers no address that leads there from here".into(),
        (None, Some((chosen, story))) if *chosen == lane => story.clone(),
        (None, _) => "not tried, as another lane ranks higher".into(),
    };
    let advice = match Vec::from_iter(lanes.iter().copied().map(obstacle)) {
        _ if failed.as_ref().is_some_and(|failed| failed.0.is_card()) => {
            "See its own output for whether it has ended; else check that the two ports are on one fabric, or choose with SINEW_NET_DEVICES and SINEW_TLS"
        }
        _ if failed.is_some() => {
            "Check firewalls and routes, or choose with SINEW_NET_DEVICES and SINEW_TLS"
        }
        found if found.contains(&Some(Obstacle::NoSocket)) => {
            "Allow an interface that is up in SINEW_NET_DEVICES on both, and check ulimit -n"
        }
        found if found.contains(&Some(Obstacle::NoAddress)) => {
            "Bring up an interface there, and allow it in SINEW_NET_DEVICES"
        }
        _ => "Add \"tcp\" or \"udp\" to SINEW_TLS on both",
    };
    format!(
        "{}. {advice}",
        Vec::from_iter(lanes.iter().map(|&lane| format!("{}: {}", lane.name(), reason(lane))))
            .join("; ")
    )
}
