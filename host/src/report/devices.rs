//! The lanes and interfaces, and why each is used or not.

use super::Report;
use crate::lane::Lanes;
use crate::lane::route::{self, Lane, MOST_ON_TCP};
use sinew_core::{Bytes, config};

pub(super) fn report(lanes: &Lanes) -> Report {
    let (site, tables) = (&lanes.site, &lanes.shm.tables);
    let (tls, mut rows) = (site.settings.entry(&config::TLS), Vec::new());
    let mut row = |lane: &str, device: &str, verdict: Result<String, String>| {
        let (usable, detail) = verdict.map_or_else(|why| ("no", why), |detail| ("yes", detail));
        rows.push(vec![lane.into(), device.into(), usable.into(), detail]);
    };
    let allowed = |lane: Lane| {
        if site.settings.lanes().intersects(lane.flags()) {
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
    for (lane, when) in [(Lane::Tcp, "up to"), (Lane::Udp, "over")] {
        for device in &site.devices {
            let role = match device.last_resort {
                _ if device.found.is_loopback => "only for peers on this host".into(),
                true => "a bridge or tunnel, tried only if nothing else answers".into(),
                false => format!("preferred between nodes in jobs of {when} {MOST_ON_TCP} ranks"),
            };
            let (found, verdict) =
                (&device.found, allowed(lane).and(device.ruled_out.clone().map_or(Ok(role), Err)));
            let described =
                |text| format!("{}/{}, MTU {}: {text}", found.ip, found.prefix, found.mtu);
            row(lane.name(), &found.name, verdict.map(described).map_err(described));
        }
    }
    for (lane, counts) in lanes.net.iter().flat_map(|net| net.visit().counts()) {
        row(lane.name(), "in use", Ok(counts));
    }
    for name in site.settings.skipped_lanes() {
        row(name, "-", Err(format!("named in {tls}, but Sinew has no such lane")));
    }
    for peer in site.roster.peers().filter(|peer| lanes.routes[peer.index()].is_none()).take(16) {
        row("none", &format!("rank {peer}"), Err(route::explain(site, peer, None)));
    }
    Report { columns: vec!["lane", "device", "usable", "detail"], rows }
}
