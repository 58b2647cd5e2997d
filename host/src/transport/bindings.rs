//! Where the `tcp` and `udp` lanes are bound. Each peer is told only of addresses that are.

use super::devices::Device;
use crate::settings::Settings;
use crate::sys::accept;
use sinew_core::config::Lanes;
use sinew_core::route::Lane;
use sinew_core::wire::Interface;
use socket2::{Socket, Type};
use std::net::IpAddr;

/// Addresses that share one port for each lane. A lane that could not be bound has port 0.
#[derive(Clone, Default)]
pub(crate) struct Binding {
    pub interfaces: Vec<Interface>,
    pub udp_port: u16,
    pub tcp_port: u16,
}

#[derive(Default)]
pub(crate) struct Bindings {
    /// Each with the addresses that it was made for.
    made: Vec<(Vec<IpAddr>, Binding)>,
    /// The sockets that no lane has needed yet.
    spare_udp: Vec<Socket>,
    spare_tcp: Vec<Socket>,
}

/// One socket for all of the machine's addresses if `is_everywhere`, and else one for each of `ips`.
pub(crate) fn bind(
    ips: &[IpAddr],
    is_everywhere: bool,
    kind: Type,
) -> std::io::Result<Vec<Socket>> {
    match is_everywhere {
        true => accept::bind_any(0, kind, false).map(|socket| vec![socket]),
        false => accept::bind_each(ips, kind),
    }
}

impl Bindings {
    /// The sockets of `udp` or `tcp` that the lane has yet to be given.
    pub fn take(&mut self, lane: Lane) -> Vec<Socket> {
        std::mem::take(if lane == Lane::Udp { &mut self.spare_udp } else { &mut self.spare_tcp })
    }

    /// Binds the lanes on these interfaces, unless they are bound there already.
    pub fn cover(
        &mut self,
        interfaces: Vec<Interface>,
        is_everywhere: bool,
        settings: &Settings,
    ) -> Binding {
        let ips = Vec::from_iter(interfaces.iter().map(super::devices::ip_of));
        let covers = |made: &&(Vec<IpAddr>, Binding)| ips.iter().all(|ip| made.0.contains(ip));
        if let Some((_, binding)) = self.made.iter().find(covers) {
            return binding.clone();
        }
        let open = |lane: Lanes, kind: Type| {
            let mut sockets = Vec::new();
            if settings.lanes().contains(lane) {
                sockets = bind(&ips, is_everywhere, kind).unwrap_or_default();
            }
            sockets.retain(|socket| kind == Type::DGRAM || socket.listen(i32::MAX).is_ok());
            sockets
        };
        let (udp, tcp) = (open(Lanes::UDP, Type::DGRAM), open(Lanes::TCP, Type::STREAM));
        let binding =
            Binding { interfaces, udp_port: accept::port(&udp), tcp_port: accept::port(&tcp) };
        // Without any socket it is tried again for the next peer.
        if !udp.is_empty() || !tcp.is_empty() {
            self.made.push((ips, binding.clone()));
        }
        self.spare_udp.extend(udp);
        self.spare_tcp.extend(tcp);
        binding
    }

    /// For a peer whose handshake runs through our address `local`, or that may come from anywhere.
    pub fn for_peer(
        &mut self,
        local: Option<IpAddr>,
        devices: &[Device],
        settings: &Settings,
    ) -> Binding {
        let usable = Vec::from_iter(devices.iter().filter(|device| device.ruled_out.is_none()));
        // Loopback answers to many more addresses than it lists.
        let is_local = |device: &&&Device| {
            local.is_some_and(|ip| {
                device.found.ip == ip || ip.is_loopback() && device.found.ip.is_loopback()
            })
        };
        let interfaces = match usable.iter().find(is_local) {
            Some(device) => vec![device.to_wire()],
            None => usable.into_iter().map(Device::to_wire).collect(),
        };
        self.cover(interfaces, false, settings)
    }
}
