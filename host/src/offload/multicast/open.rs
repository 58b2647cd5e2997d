//! Finds the network that a leader multicasts on, and joins the team's groups there.

use super::{Joined, card, socket};
use crate::sys::interfaces::Found;
use crate::sys::multicast::source_for;
use crate::transport::card::{Rail, Survey, survey};
use crate::transport::{Lanes, WorkerContext, devices};
use sinew_core::{Peer, config};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

pub(crate) struct Network {
    pub medium: Box<dyn Joined>,
    pub place: String,
    /// Equal for leaders that could hear each other.
    pub kind: u64,
}

/// The team's groups, in the family of `ours`.
fn groups(
    context: &WorkerContext,
    key: u64,
    ours: IpAddr,
    count: u32,
) -> Result<Vec<SocketAddr>, String> {
    let drawn = match ours {
        IpAddr::V4(_) => {
            IpAddr::V4(Ipv4Addr::from_bits(0xefc0_0000 | (key >> 16) as u32 & 0x3_ffc0))
        }
        IpAddr::V6(_) => {
            IpAddr::V6(Ipv6Addr::from_bits(0xff15 << 112 | u128::from(key >> 16) << 6))
        }
    };
    let given = context.settings.address(&config::MCAST_ADDRESS);
    // It is below the ports that Linux hands out.
    let port = given
        .map(|given| given.port())
        .filter(|&port| port != 0)
        .unwrap_or(20_000 + (key % 12_000) as u16);
    let nth = |number: u32| match given.map_or(drawn, |given| given.ip()) {
        IpAddr::V4(first) => IpAddr::V4(Ipv4Addr::from_bits(first.to_bits() + number)),
        IpAddr::V6(first) => {
            IpAddr::V6(Ipv6Addr::from_bits(first.to_bits().wrapping_add(number.into())))
        }
    };
    let all = Vec::from_iter((0..count).map(|number| SocketAddr::new(nth(number), port)));
    match all.iter().all(|group| group.ip().is_multicast() && group.is_ipv4() == ours.is_ipv4()) {
        true => Ok(all),
        false => Err(format!(
            "cannot use {} for {count} groups from its address {ours}; choose one of that family, with room above it",
            context.settings.entry(&config::MCAST_ADDRESS)
        )),
    }
}

/// The address of a port's network interface, and on InfiniBand the widest packet that its groups take.
fn beside(context: &WorkerContext, rail: &Rail) -> Result<(IpAddr, u16), String> {
    if rail.port.is_ethernet {
        return Ok((Ipv6Addr::from(rail.address.gid).to_canonical(), rail.port.mtu));
    }
    let names = survey::interfaces(&rail.name);
    let found = context
        .devices
        .iter()
        .map(|device| &device.found)
        .find(|found| found.is_up && names.contains(&found.name));
    let found = found.ok_or_else(|| {
        format!("has no IPoIB address on {}, which librdmacm needs to join a group", rail.name)
    })?;
    Ok((found.ip, rail.port.mtu.min(1 << (found.mtu + 4).ilog2().clamp(8, 12))))
}

/// The interface that leads to the other nodes.
fn interface<'a>(lanes: &'a Lanes, others: &[Peer]) -> Result<&'a Found, String> {
    let (context, mut all) =
        (&lanes.context, lanes.context.devices.iter().map(|device| &device.found));
    if let Some(name) = context.settings.text(&config::MCAST_NET_DEVICE) {
        let entry = context.settings.entry(&config::MCAST_NET_DEVICE);
        return all.find(|found| found.is_up && found.name == name).ok_or_else(|| {
            format!("has no port or interface for {entry}; `sinew info devices` lists them")
        });
    }
    let mut far = others.iter().copied().filter(|&peer| {
        context.address_table().get(peer).header.network != context.own().header.network
    });
    let proven = far.clone().find_map(|peer| {
        lanes.network.each(|transport| transport.ip_of(peer)).into_iter().flatten().next()
    });
    let ours = match far.next() {
        None => Some(Ipv4Addr::LOCALHOST.into()),
        Some(peer) => proven
            .or_else(|| Some(devices::candidates(context, peer).first()?.ip))
            .and_then(|ip| source_for(ip).ok()),
    };
    all.find(|found| Some(found.ip) == ours).ok_or_else(|| {
        "has no interface that leads to the other nodes; name one in SINEW_MCAST_NET_DEVICE".into()
    })
}

/// Joins `count` groups. It fails with what this rank cannot do, and the fix.
pub(crate) fn open(
    lanes: &Lanes,
    leaders: &[Peer],
    has_cards: bool,
    key: u64,
    count: u32,
) -> Result<Network, String> {
    let (context, depth) = (&lanes.context, lanes.context.settings.tuning().mcast.depth);
    let named = context.settings.text(&config::MCAST_NET_DEVICE);
    let is_card = named.map_or(has_cards, |name| {
        survey::cards().iter().any(|card| Some(card.as_str()) == name.split(':').next())
    });
    let place = |groups: &[SocketAddr], name: &str| format!("{} through {name}", groups[0].ip());
    if is_card {
        let rail = Survey::rail(
            &context.settings,
            &[&config::MCAST_NET_DEVICE, &config::MLX5_NET_DEVICES],
        )?;
        let (ours, mtu) = beside(context, &rail)?;
        let groups = groups(context, key, ours, count)?;
        let medium = Box::new(card::Queues::new(
            &context.settings,
            rail.clone(),
            (ours, mtu),
            &groups,
            depth,
        )?);
        return Ok(Network { medium, place: place(&groups, &rail.name), kind: 0 });
    }
    let found = interface(lanes, leaders)?;
    let groups = groups(context, key, found.ip, count)?;
    let sockets = socket::Sockets::new(found, &groups)
        .map_err(|error| format!("cannot join {} on {}: {error}", groups[0], found.name))?;
    Ok(Network {
        medium: Box::new(sockets),
        place: place(&groups, &found.name),
        kind: 1 + u64::from(found.ip.is_ipv6()),
    })
}
