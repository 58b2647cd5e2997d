//! Which of this machine's addresses peers are told of, and which of a peer's are worth trying.

use super::{Contact, Reach, WorkerContext};
use crate::settings::Settings;
use crate::sys::interfaces::{self, Found};
use sinew_core::Peer;
use sinew_core::config::{self, List};
use sinew_core::connection::{self, Candidates};
use sinew_core::wire::Interface;
use std::net::{IpAddr, Ipv4Addr};

/// How the names of container bridges, overlays and tunnels begin.
const VIRTUAL: &str = "docker br- virbr lxcbr lxdbr podman cni flannel cali cilium weave kube \
                       vxlan geneve overlay tun tap wg tailscale zt vmnet vboxnet";

/// One address of this machine, and the verdict on it.
pub struct Device {
    pub found: Found,
    /// Why peers are not told of it, if they are not.
    pub ruled_out: Option<String>,
    /// Whether `SINEW_NET_DEVICES` rules it out.
    is_excluded: bool,
    pub last_resort: bool,
}

pub fn survey(settings: &Settings, is_stand_in: bool) -> Vec<Device> {
    let entry = settings.entry(&config::NET_DEVICES);
    let (list, all) = (List::new(&entry.text), interfaces::list());
    // A list of RDMA ports alone says nothing of where a stand-in's peers may call it.
    let is_of_cards = is_stand_in
        && !all.iter().any(|found| list.allows(&found.name))
        && entry.text.contains(':');
    let judge = |found: Found| {
        let is_excluded = !list.allows(&found.name) && !is_of_cards;
        let ruled_out = match found.ip {
            _ if !found.is_up => Some("the link is down".into()),
            _ if is_excluded => Some(format!("excluded by {entry}")),
            IpAddr::V6(ip) if ip.is_unicast_link_local() => {
                Some("the address is link-local".into())
            }
            _ => None,
        };
        let is_virtual = VIRTUAL.split(' ').any(|start| found.name.starts_with(start));
        let last_resort = found.is_point_to_point || is_virtual;
        Device { found, ruled_out, is_excluded, last_resort }
    };
    let mut devices: Vec<_> = all.into_iter().map(judge).collect();
    devices.sort_by_key(|device| (device.last_resort, device.found.ip.is_ipv6()));
    devices
}

/// Whether a wildcard may stand for the usable addresses: no setting rules one out, and some lead elsewhere.
pub fn allow_wildcard(devices: &[Device]) -> bool {
    !devices.iter().any(|device| device.is_excluded)
        && devices.iter().any(|device| device.ruled_out.is_none() && !device.found.is_loopback)
}

impl Device {
    pub fn to_wire(&self) -> Interface {
        let Found { ip, prefix, mtu, .. } = self.found;
        let (ip, prefix) = match ip {
            IpAddr::V4(ip) => (ip.to_ipv6_mapped(), 96 + prefix),
            IpAddr::V6(ip) => (ip, prefix),
        };
        let (last_resort, mtu) = (self.last_resort.into(), mtu.min(65_535) as u16);
        Interface { ip: ip.octets(), prefix, last_resort, mtu: mtu.into() }
    }
}

/// The peer's addresses that are worth trying, best first.
pub fn candidates(context: &WorkerContext, peer: Peer) -> Candidates {
    let ours = context.devices.iter().map(|device| (device.to_wire(), device.ruled_out.is_none()));
    let Contact { header, interfaces, .. } = context.contact(peer);
    connection::candidates(ours, &interfaces, context.own().header.network == header.network)
}

/// The candidates, for a message.
pub fn tried(context: &WorkerContext, peer: Peer, port: u16) -> String {
    let all =
        Vec::from_iter(candidates(context, peer).iter().map(|candidate| candidate.ip.to_string()));
    format!("port {port} of {}", all.join(", "))
}

/// The interfaces that go in an address. `local` is our end of a handshake that its holder has made with us.
pub fn advertised(devices: &[Device], reach: Reach, local: Option<IpAddr>) -> Vec<Interface> {
    let usable = devices.iter().filter(|device| device.ruled_out.is_none());
    let is_loopback_only =
        reach == Reach::Loopback || usable.clone().all(|device| device.found.is_loopback);
    let only = local.or(is_loopback_only.then_some(Ipv4Addr::LOCALHOST.into()));
    // Loopback answers to many more addresses than it lists.
    let is_like =
        |device: &&Device| device.found.ip.is_loopback() && only.is_some_and(|ip| ip.is_loopback());
    let exact = usable.clone().find(|device| Some(device.found.ip) == only);
    match exact.or_else(|| usable.clone().find(is_like)) {
        Some(device) => vec![device.to_wire()],
        None => usable.map(Device::to_wire).collect(),
    }
}
