//! Which lane leads to each peer, and why the others do not. Both ends work from the same two
//! addresses, so they agree.

use super::{Site, devices};
use sinew_core::Peer;
use sinew_core::config::{self, Lanes};
use sinew_core::wire::AddressHeader;

/// In a larger job a connection and its kernel buffers for every peer cost too much.
pub(crate) const MOST_ON_TCP: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    Shm,
    Tcp,
    Udp,
}

impl Lane {
    pub fn name(self) -> &'static str {
        match self {
            Lane::Shm => "shm",
            Lane::Tcp => "tcp",
            Lane::Udp => "udp",
        }
    }

    pub fn flags(self) -> Lanes {
        match self {
            Lane::Shm => Lanes::SHM,
            Lane::Tcp => Lanes::TCP,
            Lane::Udp => Lanes::UDP,
        }
    }

    /// Best first.
    pub fn by_preference(ranks: usize) -> [Lane; 3] {
        if ranks <= MOST_ON_TCP {
            [Lane::Shm, Lane::Tcp, Lane::Udp]
        } else {
            [Lane::Shm, Lane::Udp, Lane::Tcp]
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Obstacle {
    Excluded,
    ExcludedThere,
    OtherHost,
    OtherNode,
    OtherUser,
    NoSocket,
    NoAddress,
}

fn obstacle(site: &Site, peer: Peer, lane: Lane) -> Option<Obstacle> {
    let (ours, theirs) = (site.own().header, site.contact(peer).header);
    let allows =
        |header: AddressHeader| Lanes::from_bits_truncate(header.lanes).intersects(lane.flags());
    let port =
        |header: AddressHeader| if lane == Lane::Tcp { header.tcp_port } else { header.udp_port };
    Some(match lane {
        _ if !allows(ours) => Obstacle::Excluded,
        _ if !allows(theirs) => Obstacle::ExcludedThere,
        Lane::Shm if ours.machine != theirs.machine => Obstacle::OtherHost,
        Lane::Shm if ours.node != theirs.node => Obstacle::OtherNode,
        Lane::Shm if ours.user != theirs.user => Obstacle::OtherUser,
        Lane::Shm => return None,
        _ if port(ours) == 0 || port(theirs) == 0 => Obstacle::NoSocket,
        _ if devices::candidates(site, peer).is_empty() => Obstacle::NoAddress,
        _ => return None,
    })
}

/// A guest cannot know how many ranks our job has, so both count two.
fn preference(site: &Site, peer: Peer) -> [Lane; 3] {
    Lane::by_preference(if site.is_rank(peer) { site.roster.len() } else { 2 })
}

/// A rank reaches itself through the `shm` lane's code, whatever the settings.
pub(crate) fn choose(site: &Site, peer: Peer) -> Option<Lane> {
    preference(site, peer)
        .into_iter()
        .find(|&lane| peer == site.me || obstacle(site, peer, lane).is_none())
}

/// Every lane and why it does not lead to `peer`, and what to do. `failed` is the story of the
/// lane that was chosen, if one was.
pub(crate) fn explain(site: &Site, peer: Peer, failed: Option<(Lane, String)>) -> String {
    let (tls, lanes) = (site.settings.entry(&config::TLS), preference(site, peer));
    let reason = |lane: Lane| match (obstacle(site, peer, lane), &failed) {
        (Some(Obstacle::Excluded), _) => format!("excluded by {tls}"),
        (Some(Obstacle::ExcludedThere), _) => {
            format!("excluded by {}'s SINEW_TLS", site.name(peer))
        }
        (Some(Obstacle::OtherHost), _) => "on another host".into(),
        (Some(Obstacle::OtherNode), _) => "on another node of this host".into(),
        (Some(Obstacle::OtherUser), _) => "it runs as another user".into(),
        (Some(Obstacle::NoSocket), _) => "one of the two could not open a socket".into(),
        (Some(Obstacle::NoAddress), _) => "it offers no address that leads there from here".into(),
        (None, Some((chosen, story))) if *chosen == lane => story.clone(),
        (None, _) => "not tried, as another lane ranks higher".into(),
    };
    let advice = match lanes.map(|lane| obstacle(site, peer, lane)) {
        _ if failed.is_some() => {
            "Check firewalls and routes, or choose with SINEW_NET_DEVICES and SINEW_TLS"
        }
        found if found.contains(&Some(Obstacle::NoAddress)) => {
            "Bring up an interface there, and allow it in SINEW_NET_DEVICES"
        }
        _ => "Add \"tcp\" or \"udp\" to SINEW_TLS on both",
    };
    format!(
        "{}. {advice}",
        lanes.map(|lane| format!("{}: {}", lane.name(), reason(lane))).join("; ")
    )
}

/// Equal for ranks that the `shm` lane joins.
pub(crate) fn neighbourhood(site: &Site, peer: Peer) -> Result<(u64, u64, u32), Peer> {
    let AddressHeader { lanes, machine, node, user, .. } = site.roster.get(peer).header;
    let shares = Lanes::from_bits_truncate(lanes).intersects(Lanes::SHM);
    shares.then_some((machine.get(), node.get(), user.get())).ok_or(peer)
}
