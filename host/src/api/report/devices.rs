//! The lanes and interfaces, and why each is used or not.

use super::Report;
use crate::settings::Settings;
use crate::sys::cards;
use crate::transport::Transports;
use sinew_base::transport::devices::Device;
use sinew_base::transport::route;
use sinew_core::config;

/// The names in `SINEW_NET_DEVICES` that are of no interface with an address, and of no RDMA port.
pub(super) fn unknown<'a>(settings: &'a Settings, devices: &[Device]) -> Vec<&'a str> {
    let list = config::List::new(&settings.entry(&config::NET_DEVICES).text);
    let mut known = Vec::from_iter(devices.iter().map(|device| device.found.name.clone()));
    for card in cards::cards() {
        known.extend(cards::ports(&card));
        known.push(card);
    }
    known.push("all".into());
    let is_known = |name| known.iter().any(|known| known.eq_ignore_ascii_case(name));
    list.names().filter(|&name| !list.excludes && !is_known(name)).collect()
}

pub(super) fn report(lanes: &Transports) -> Report {
    let (context, settings) = (&lanes.context, &lanes.context.settings);
    let mut report = Report::new(&["lane", "device", "usable", "detail"], Vec::new());
    let mut row = |lane: &str, device: &str, verdict: Result<String, String>| match verdict {
        Ok(detail) => report.add(&[&lane, &device, &"yes", &detail]),
        Err(why) => report.add(&[&lane, &device, &"no", &why]),
    };
    let [tls, net_devices] = [&config::TLS, &config::NET_DEVICES].map(|name| settings.entry(name));
    for (lane, device, verdict) in lanes.describe().rows {
        row(lane, &device, verdict);
    }
    for name in unknown(settings, &context.devices) {
        let why = format!("named in {net_devices}, but nothing here has that name");
        row("-", name, Err(why + "; choose from this table"));
    }
    for (lane, counts) in lanes.summary() {
        row(lane.name(), "in use", Ok(counts));
    }
    for name in settings.skipped_lanes() {
        row(name, "-", Err(format!("named in {tls}, but Sinew has no such lane")));
    }
    let ranks = context.address_table().peers();
    for peer in ranks.filter(|&peer| lanes.lane(peer).is_none()).take(16) {
        row("none", &format!("rank {peer}"), Err(route::explain(context, peer, None)));
    }
    report
}
