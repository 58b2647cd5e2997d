//! Which of this machine's addresses peers are told of, and which of a peer's are worth trying.

use super::WorkerContext;
use crate::settings::Settings;
use crate::sys::interfaces::{self, Found};
use sinew_core::config::{self, List};
use sinew_core::wire::Interface;
use sinew_core::{Nanos, Peer};
use std::net::{IpAddr, Ipv6Addr};

/// How the names of container bridges, overlays and tunnels begin.
const VIRTUAL: &[&str] = &[
    "docker",
    "br-",
    "virbr",
    "lxcbr",
    "lxdbr",
    "podman",
    "cni",
    "flannel",
    "cali",
    "cilium",
    "weave",
    "kube",
    "vxlan",
    "geneve",
    "overlay",
    "tun",
    "tap",
    "wg",
    "tailscale",
    "zt",
    "vmnet",
    "vboxnet",
];

/// One address of this machine, and the verdict on it.
pub(crate) struct Device {
    pub found: Found,
    /// Why peers are not told of it, if they are not.
    pub ruled_out: Option<String>,
    /// Whether `SINEW_NET_DEVICES` rules it out.
    is_excluded: bool,
    pub last_resort: bool,
}

pub(crate) fn survey(settings: &Settings, is_stand_in: bool) -> Vec<Device> {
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
        let last_resort =
            found.is_point_to_point || VIRTUAL.iter().any(|start| found.name.starts_with(start));
        Device { found, ruled_out, is_excluded, last_resort }
    };
    let mut devices: Vec<_> = all.into_iter().map(judge).collect();
    devices.sort_by_key(|device| (device.last_resort, device.found.ip.is_ipv6()));
    devices
}

fn mapped(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

pub(crate) fn ip_of(interface: &Interface) -> IpAddr {
    Ipv6Addr::from(interface.ip).to_canonical()
}

/// Whether a wildcard may stand for the usable addresses: no setting rules one out, and some lead elsewhere.
pub(crate) fn allow_wildcard(devices: &[Device]) -> bool {
    !devices.iter().any(|device| device.is_excluded)
        && devices.iter().any(|device| device.ruled_out.is_none() && !device.found.is_loopback)
}

impl Device {
    pub fn to_wire(&self) -> Interface {
        let Found { ip, prefix, mtu, .. } = self.found;
        let prefix = if ip.is_ipv4() { 96 + prefix } else { prefix };
        Interface {
            ip: mapped(ip).octets(),
            prefix,
            last_resort: self.last_resort.into(),
            mtu: (mtu.min(65_535) as u16).into(),
        }
    }

    fn shares_subnet(&self, other: &Interface) -> bool {
        let ours = self.to_wire();
        (u128::from_be_bytes(ours.ip) ^ u128::from_be_bytes(other.ip)).leading_zeros()
            >= ours.prefix.into()
    }
}

/// An address that may reach a peer. Only an answer that shows the peer's key proves that it does.
#[derive(Clone, Copy)]
pub(crate) struct Candidate {
    pub ip: IpAddr,
    pub mtu: usize,
    /// How long the better ones get to answer first.
    pub delay: Nanos,
}

/// The peer's addresses that are worth trying, best first.
pub(crate) fn candidates(context: &WorkerContext, peer: Peer) -> Vec<Candidate> {
    let theirs = context.contact(peer);
    candidates_among(context, theirs.header.network.get(), &theirs.interfaces)
}

/// The same of any worker's, in that network namespace.
pub(crate) fn candidates_among(
    context: &WorkerContext,
    network: u64,
    interfaces: &[Interface],
) -> Vec<Candidate> {
    let same_network = context.own().header.network == network;
    let rate = |interface: &Interface| {
        let ip = ip_of(interface);
        let near = context
            .devices
            .iter()
            .any(|device| device.ruled_out.is_none() && device.shares_subnet(interface));
        let millis = match () {
            () if same_network => {
                if ip.is_loopback() {
                    0
                } else {
                    100
                }
            }
            // From here such an address leads to this machine, not to the peer's.
            () if ip.is_loopback()
                || context.devices.iter().any(|device| device.found.ip == ip) =>
            {
                return None;
            }
            // Longer than TCP takes to repeat a lost SYN.
            () if interface.last_resort != 0 => 1500,
            () if near => 0,
            () => 100,
        };
        // Of two alike, one that is narrower than Ethernet is likely to be a tunnel over the other.
        let millis = millis + if interface.mtu.get() < 1500 { 50 } else { 0 };
        Some(Candidate {
            ip,
            mtu: interface.mtu.get().into(),
            delay: Nanos::millis(millis + if ip.is_ipv6() { 20 } else { 0 }),
        })
    };
    let mut found: Vec<_> = interfaces.iter().filter_map(rate).collect();
    found.sort_by_key(|candidate| candidate.delay);
    let best = found.first().map_or(Nanos(0), |first| first.delay);
    found.iter_mut().for_each(|candidate| candidate.delay = candidate.delay - best);
    // Within one network every address leads to the same place.
    found.truncate(if same_network { 1 } else { usize::MAX });
    found
}

/// If one address refuses a call, and no other has answered in this time, the peer has ended.
pub(crate) fn refusal_counts_after(context: &WorkerContext) -> Nanos {
    Nanos(context.settings.timeout().0 / 2).min(Nanos::millis(5000))
}

/// The candidates, for a message.
pub(crate) fn tried(context: &WorkerContext, peer: Peer, port: u16) -> String {
    let all: Vec<_> =
        candidates(context, peer).iter().map(|candidate| candidate.ip.to_string()).collect();
    format!("port {port} of {}", all.join(", "))
}
