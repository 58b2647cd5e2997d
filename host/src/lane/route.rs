//! Which lane leads to each peer, and why the others do not. Both ends work from the same two
//! addresses, so they agree.

use super::{Site, card, devices};
use sinew_core::Peer;
use sinew_core::config::{self, Lanes};
use sinew_core::rc::MOST_ON_RC;
use sinew_core::wire::{AddressHeader, Mismatch, PortAddress};
use sinew_hw::verbs::Mode;

/// In a larger job a connection and its kernel buffers for every peer cost too much.
pub(crate) const MOST_ON_TCP: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    Shm,
    Tcp,
    Udp,
    UdVerbs,
    RcVerbs,
    UdMlx5,
    RcMlx5,
    DcMlx5,
}

impl Lane {
    fn facts(self) -> (&'static str, Lanes) {
        match self {
            Lane::Shm => ("shm", Lanes::SHM),
            Lane::Tcp => ("tcp", Lanes::TCP),
            Lane::Udp => ("udp", Lanes::UDP),
            Lane::UdVerbs => ("ud_verbs", Lanes::UD_VERBS),
            Lane::RcVerbs => ("rc_verbs", Lanes::RC_VERBS),
            Lane::UdMlx5 => ("ud_mlx5", Lanes::UD_MLX5),
            Lane::RcMlx5 => ("rc_mlx5", Lanes::RC_MLX5),
            Lane::DcMlx5 => ("dc_mlx5", Lanes::DC),
        }
    }

    pub fn name(self) -> &'static str {
        self.facts().0
    }

    pub fn flags(self) -> Lanes {
        self.facts().1
    }

    #[inline]
    pub fn is_card(self) -> bool {
        !matches!(self, Lane::Shm | Lane::Tcp | Lane::Udp)
    }

    /// Whether it is on RC or DC.
    #[inline]
    pub fn is_connected(self) -> bool {
        matches!(self, Lane::RcVerbs | Lane::RcMlx5 | Lane::DcMlx5)
    }

    pub fn mode(self) -> Mode {
        if matches!(self, Lane::UdMlx5 | Lane::RcMlx5 | Lane::DcMlx5) {
            Mode::Direct
        } else {
            Mode::Verbs
        }
    }

    /// The lanes of a card that this one talks to.
    fn partners(self) -> Lanes {
        [Lanes::UD, Lanes::RC]
            .into_iter()
            .find(|both| both.contains(self.flags()))
            .unwrap_or(self.flags())
    }

    /// Whether it can run between two ports. A DC initiator has one MTU for all its peers.
    pub fn joins(self, ours: &PortAddress, theirs: &PortAddress) -> Result<(), Mismatch> {
        ours.reaches(theirs).and(if self == Lane::DcMlx5 && ours.mtu != theirs.mtu {
            Err(Mismatch::Mtu)
        } else {
            Ok(())
        })
    }

    /// Best first.
    pub fn by_preference(ranks: usize) -> [Lane; 8] {
        use Lane::*;
        let [a, b] = if ranks <= MOST_ON_TCP { [Tcp, Udp] } else { [Udp, Tcp] };
        match ranks <= MOST_ON_RC {
            true => [Shm, RcMlx5, RcVerbs, DcMlx5, UdMlx5, UdVerbs, a, b],
            false => [Shm, DcMlx5, UdMlx5, UdVerbs, RcMlx5, RcVerbs, a, b],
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
    NotOpen,
    NotOpenThere,
    Ports(Mismatch),
}

/// `allowed` is what our settings say, and `theirs` is the peer's address.
fn obstacle(
    site: &Site,
    allowed: Lanes,
    (peer, theirs): (Peer, AddressHeader),
    lane: Lane,
) -> Option<Obstacle> {
    let ours = site.own().header;
    let allows = |header: AddressHeader| {
        Lanes::from_bits_truncate(header.lanes.into()).intersects(lane.flags())
    };
    let port =
        |header: AddressHeader| if lane == Lane::Tcp { header.tcp_port } else { header.udp_port };
    let opened = |header: AddressHeader| Lanes::from_bits_truncate(header.card.lanes.get());
    Some(match lane {
        _ if !allowed.intersects(lane.flags()) => Obstacle::Excluded,
        _ if lane.is_card() && !opened(ours).contains(lane.flags()) => Obstacle::NotOpen,
        _ if lane.is_card() && !opened(theirs).intersects(lane.partners()) => {
            Obstacle::NotOpenThere
        }
        _ if lane.is_card() => {
            Obstacle::Ports(lane.joins(&ours.card.port, &theirs.card.port).err()?)
        }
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
fn preference(site: &Site, peer: Peer) -> [Lane; 8] {
    Lane::by_preference(if site.is_rank(peer) { site.roster.len() } else { 2 })
}

/// A rank reaches itself through the `shm` lane's code, whatever the settings.
pub(crate) fn choose(site: &Site, peer: Peer) -> Option<Lane> {
    let (allowed, theirs) = (site.settings.lanes(), site.contact(peer).header);
    preference(site, peer)
        .into_iter()
        .find(|&lane| peer == site.me || obstacle(site, allowed, (peer, theirs), lane).is_none())
}

/// Every lane and why it does not lead to `peer`, and what to do. `failed` is the story of the
/// lane that was chosen, if one was.
pub(crate) fn explain(site: &Site, peer: Peer, failed: Option<(Lane, String)>) -> String {
    let (tls, allowed) = (site.settings.entry(&config::TLS), site.settings.lanes());
    let obstacle = |lane| obstacle(site, allowed, (peer, site.contact(peer).header), lane);
    // A card's lanes are named only where there is a card, or nothing else was asked for.
    let has_card =
        !card::survey::cards().is_empty() || !allowed.intersects(Lanes::TCP | Lanes::UDP);
    let is_named = |lane: &Lane| !lane.is_card() || has_card && allowed.contains(lane.flags());
    let lanes = Vec::from_iter(preference(site, peer).into_iter().filter(is_named));
    let reason = |lane: Lane| match (obstacle(lane), &failed) {
        (Some(Obstacle::NotOpen), _) => site.cards.why_not(lane),
        (Some(Obstacle::NotOpenThere), _) => {
            format!("not open at {}; `sinew info devices` there says why", site.name(peer))
        }
        (Some(Obstacle::Ports(mismatch)), _) => mismatch.to_string(),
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
    let advice = match Vec::from_iter(lanes.iter().copied().map(obstacle)) {
        _ if failed.as_ref().is_some_and(|failed| failed.0.is_card()) => {
            "See its own output for whether it has ended; else check that the two ports are on one fabric, or choose with SINEW_NET_DEVICES and SINEW_TLS"
        }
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
        Vec::from_iter(lanes.iter().map(|&lane| format!("{}: {}", lane.name(), reason(lane))))
            .join("; ")
    )
}

/// Equal for ranks that the `shm` lane joins.
pub(crate) fn neighbourhood(site: &Site, peer: Peer) -> Result<(u64, u64, u32), Peer> {
    let AddressHeader { lanes, machine, node, user, .. } = site.roster.get(peer).header;
    let shares = Lanes::from_bits_truncate(lanes.into()).intersects(Lanes::SHM);
    shares.then_some((machine.get(), node.get(), user.get())).ok_or(peer)
}
