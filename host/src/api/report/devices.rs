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
    let list = config::List::new(&settings.entry(&config::NET_DEVICES).text);
    let mut known = Vec::from_iter(devices.iter().map(|device| device.found.name.clone()));
    for card in card::survey::cards() {
        known.extend(card::survey::ports(&card).map(|port| format!("{card}:{port}")));
        known.push(card);
    }
    known.push("all".into());
    let is_known = |name| known.iter().any(|known| known.eq_ignore_ascii_case(name));
    list.names().filter(|&name| !list.excludes && !is_known(name)).collect()
}

pub(super) fn report(lanes: &Lanes) -> Report {
    let (context, tables) = (&lanes.context, &lanes.shm.tables);
    let (settings, peers) = (&context.settings, context.address_table());
    let mut report = Report::new(&["lane", "device", "usable", "detail"], Vec::new());
    let mut row = |lane: &str, device: &str, verdict: Result<String, String>| match verdict {
        Ok(detail) => report.add(&[&lane, &device, &"yes", &detail]),
        Err(why) => report.add(&[&lane, &device, &"no", &why]),
    };
    let [tls, net_devices] = [&config::TLS, &config::NET_DEVICES].map(|name| settings.entry(name));
    let if_allowed = |lane: Lane, verdict| match settings.lanes().intersects(lane.flags()) {
        true => verdict,
        false => Err(format!("excluded by {tls}")),
    };

    row("self", "memory", Ok("a rank's messages to itself".into()));
    let (cells, bytes) = (tables.geometry.cells(), Bytes(tables.geometry.data().into()));
    let ring = format!("rings of {cells} packets and {bytes} in anonymous memory");
    row("shm", "memory", if_allowed(Lane::Shm, Ok(ring)));
    let attach = match &tables.attach {
        Ok(()) => Ok("cross-memory attach, for large messages".into()),
        Err(why) => Err(format!("{why}; large messages use rndv-pipeline")),
    };
    row("shm", "cma", if_allowed(Lane::Shm, attach));

    let cards = survey(lanes);
    let names = Vec::from_iter(cards.rails.iter().map(|rail| rail.name.as_str())).join(", ");
    let preferred =
        |size| Ok(format!("preferred between nodes in jobs of {size} {MOST_ON_RC} ranks"));
    for lane in Lane::by_preference(context.size.ranks).into_iter().filter(|lane| lane.is_card()) {
        let is_open = cards.lanes.contains(&(lane, Ok(())));
        let verdict = match lane {
            _ if !is_open => Err(cards.why_not(lane)),
            Lane::DcMlx5 => preferred("over"),
            _ if lane.is_connected() => preferred("up to"),
            _ => Ok("used where neither RC nor DC is".into()),
        };
        row(lane.name(), if is_open { &names } else { "-" }, if_allowed(lane, verdict));
    }
    for rail in &cards.rails {
        row("rdma", &rail.name, Ok(rail.describe()));
    }
    for (name, why) in &cards.passed_over {
        row("rdma", name, Err(why.clone()));
    }
    if card::survey::cards().is_empty() {
        let fix = "no device is in /sys/class/infiniband; if there is a card, load its driver and ib_uverbs";
        row("rdma", "-", Err(fix.into()));
        if let Err(why) = card::survey::library() {
            row("rdma", "libibverbs", Err(why));
        }
    }

    for name in unknown(settings, &context.devices) {
        let why = format!("named in {net_devices}, but nothing here has that name");
        row("-", name, Err(why + "; choose from this table"));
    }
    for (lane, size) in [(Lane::Tcp, "up to"), (Lane::Udp, "over")] {
        let usual = format!("preferred between nodes in jobs of {size} {MOST_ON_TCP} ranks");
        for Device { found, last_resort, ruled_out, .. } in &context.devices {
            let verdict = match ruled_out {
                Some(why) => Err(why.clone()),
                None if found.is_loopback => Ok("only for peers on this host".into()),
                None if *last_resort => {
                    Ok("a bridge or tunnel, tried only if nothing else answers".into())
                }
                None => Ok(format!("without RDMA, {usual}")),
            };
            let at = |text| format!("{}/{}, MTU {}: {text}", found.ip, found.prefix, found.mtu);
            row(lane.name(), &found.name, if_allowed(lane, verdict).map(at).map_err(at));
        }
    }
    for (lane, counts) in lanes.summary() {
        row(lane.name(), "in use", Ok(counts));
    }
    for name in settings.skipped_lanes() {
        row(name, "-", Err(format!("named in {tls}, but Sinew has no such lane")));
    }
    for peer in peers.peers().filter(|peer| lanes.routes[peer.index()].is_none()).take(16) {
        row("none", &format!("rank {peer}"), Err(route::explain(context, peer, None)));
    }
    report
}
