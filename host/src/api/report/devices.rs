//! The lanes and interfaces, and why each is used or not.

use super::Report;
use crate::settings::Settings;
use crate::transport::Lanes;
use crate::transport::card::{self, Survey};
use crate::transport::devices::Device;
use crate::transport::route;
use sinew_core::rc::MOST_ON_RC;
use sinew_core::route::{Lane, MOST_ON_TCP};
use sinew_core::{Bytes, config};

/// What the cards offer. A job that has needed none opens them just to see.
pub(super) fn survey(Lanes { context, network, .. }: &Lanes) -> Survey {
    let open = network.each(|transport| {
        Some((transport as &dyn std::any::Any).downcast_ref::<card::Card>()?.survey.clone())
    });
    open.into_iter()
        .flatten()
        .next()
        .unwrap_or_else(|| Survey::open(&context.settings, context.size.ranks).0)
}

/// The names in `SINEW_NET_DEVICES` that are of no interface with an address, and of no RDMA port.
pub(super) fn unknown<'a>(settings: &'a Settings, devices: &[Device]) -> Vec<&'a str> {
    let (list, cards) =
        (config::List::new(&settings.entry(&config::NET_DEVICES).text), card::survey::cards());
    let ports = cards
        .iter()
        .flat_map(|card| card::survey::ports(card).map(move |port| format!("{card}:{port}")));
    let known = Vec::from_iter(
        devices
            .iter()
            .map(|device| device.found.name.clone())
            .chain(cards.clone())
            .chain(ports)
            .chain(["all".into()]),
    );
    list.names()
        .filter(|name| {
            !list.excludes && !known.iter().any(|known| known.eq_ignore_ascii_case(name))
        })
        .collect()
}

pub(super) fn report(lanes: &Lanes) -> Report {
    let (context, tables) = (&lanes.context, &lanes.shm.tables);
    let (tls, mut rows) = (context.settings.entry(&config::TLS), Vec::new());
    let mut row = |lane: &str, device: &str, verdict: Result<String, String>| {
        let (usable, detail) = verdict.map_or_else(|why| ("no", why), |detail| ("yes", detail));
        rows.push(vec![lane.into(), device.into(), usable.into(), detail]);
    };
    let allowed = |lane: Lane| {
        if context.settings.lanes().intersects(lane.flags()) {
            Ok(())
        } else {
            Err(format!("excluded by {tls}"))
        }
    };
    row("self", "memory", Ok("a rank's messages to itself".into()));
    let ring = format!(
        "rings of {} packets and {} in anonymous memory",
        tables.geometry.cells(),
        Bytes(tables.geometry.data().into())
    );
    row("shm", "memory", allowed(Lane::Shm).map(|()| ring));
    let attach =
        tables.attach.clone().map_err(|why| format!("{why}; large messages use rndv-pipeline"));
    row(
        "shm",
        "cma",
        allowed(Lane::Shm).and(attach).map(|()| "cross-memory attach, for large messages".into()),
    );
    let cards = survey(lanes);
    let names = Vec::from_iter(cards.rails.iter().map(|rail| rail.name.as_str())).join(", ");
    for lane in Lane::by_preference(context.size.ranks).into_iter().filter(|lane| lane.is_card()) {
        let is_open = cards.lanes.contains(&(lane, Ok(())));
        let role = match lane {
            Lane::DcMlx5 => format!("preferred between nodes in jobs of over {MOST_ON_RC} ranks"),
            _ if lane.is_connected() => {
                format!("preferred between nodes in jobs of up to {MOST_ON_RC} ranks")
            }
            _ => "used where neither RC nor DC is".into(),
        };
        let verdict = allowed(lane).and(if is_open { Ok(role) } else { Err(cards.why_not(lane)) });
        row(lane.name(), if is_open { &names } else { "-" }, verdict);
    }
    cards.rails.iter().for_each(|rail| row("rdma", &rail.name, Ok(rail.describe())));
    cards.passed_over.iter().for_each(|(name, why)| row("rdma", name, Err(why.clone())));
    if card::survey::cards().is_empty() {
        let fix = "no device is in /sys/class/infiniband; if there is a card, load its driver and ib_uverbs";
        row("rdma", "-", Err(fix.into()));
        card::survey::library()
            .err()
            .into_iter()
            .for_each(|why| row("rdma", "libibverbs", Err(why)));
    }
    for name in unknown(&context.settings, &context.devices) {
        let entry = context.settings.entry(&config::NET_DEVICES);
        row(
            "-",
            name,
            Err(format!(
                "named in {entry}, but nothing here has that name; choose from this table"
            )),
        );
    }
    for (lane, when) in [(Lane::Tcp, "up to"), (Lane::Udp, "over")] {
        for device in &context.devices {
            let role = match device.last_resort {
                _ if device.found.is_loopback => "only for peers on this host".into(),
                true => "a bridge or tunnel, tried only if nothing else answers".into(),
                false => format!(
                    "without RDMA, preferred between nodes in jobs of {when} {MOST_ON_TCP} ranks"
                ),
            };
            let (found, verdict) =
                (&device.found, allowed(lane).and(device.ruled_out.clone().map_or(Ok(role), Err)));
            let described =
                |text| format!("{}/{}, MTU {}: {text}", found.ip, found.prefix, found.mtu);
            row(lane.name(), &found.name, verdict.map(described).map_err(described));
        }
    }
    for (lane, counts) in lanes.summary() {
        row(lane.name(), "in use", Ok(counts));
    }
    for name in context.settings.skipped_lanes() {
        row(name, "-", Err(format!("named in {tls}, but Sinew has no such lane")));
    }
    for peer in
        context.address_table().peers().filter(|peer| lanes.routes[peer.index()].is_none()).take(16)
    {
        row("none", &format!("rank {peer}"), Err(route::explain(context, peer, None)));
    }
    Report { columns: vec!["lane", "device", "usable", "detail"], rows }
}
