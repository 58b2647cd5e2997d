//! The sockets and queue pairs that a worker listens on, opened before it knows its peers.

use super::card::{Hardware, Survey};
use super::devices::Device;
use crate::settings::Settings;
use crate::sys::{self, machine};
use crate::{Error, Result};
use sinew_core::config::{self, Lanes};
use sinew_core::wire::{Address, AddressHeader};
use socket2::{Domain, Socket, Type};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;

/// How far away the other ranks may be. Nothing listens any further than that.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    Nobody,
    Loopback,
    Anywhere,
}

pub(crate) struct Listeners {
    pub shm: OwnedFd,
    pub udp: Option<Socket>,
    pub tcp: Option<Socket>,
    pub card: Option<Hardware>,
    pub address: Vec<u8>,
}

fn bind(ip: IpAddr, kind: Type) -> io::Result<Socket> {
    let address = SocketAddr::new(ip, 0);
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
    if ip.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    if kind == Type::STREAM {
        socket.listen(i32::MAX)?;
    }
    Ok(socket)
}

impl Listeners {
    pub fn open(
        settings: &Settings,
        devices: &[Device],
        reach: Reach,
        ranks: usize,
    ) -> Result<(Listeners, Survey)> {
        // A job that shared memory will carry pins nothing, and hears nothing of cards.
        let is_one_node = reach == Reach::Loopback
            && settings.text(&config::NODE).is_none()
            && settings.lanes().intersects(Lanes::SHM);
        let (survey, card) = if reach == Reach::Nobody || is_one_node {
            Default::default()
        } else {
            Survey::open(settings, ranks)
        };
        let mut usable: Vec<_> =
            devices.iter().filter(|device| device.ruled_out.is_none()).collect();
        let only_loopback =
            reach == Reach::Loopback || usable.iter().all(|device| device.found.is_loopback);
        let loopback =
            usable.iter().copied().find(|device| device.found.ip.is_loopback() && only_loopback);
        if let Some(loopback) = loopback {
            usable = vec![loopback];
        }
        // A lane whose socket cannot be had is one that we do not offer.
        let listen = |lane: Lanes, kind: Type| match loopback {
            _ if reach == Reach::Nobody || !settings.lanes().contains(lane) => None,
            Some(device) => bind(device.found.ip, kind).ok(),
            None => bind(Ipv6Addr::UNSPECIFIED.into(), kind)
                .or_else(|_| bind(Ipv4Addr::UNSPECIFIED.into(), kind))
                .ok(),
        };
        let (udp, tcp) = (listen(Lanes::UDP, Type::DGRAM), listen(Lanes::TCP, Type::STREAM));
        let port = |socket: &Option<Socket>| {
            socket
                .as_ref()
                .and_then(|socket| socket.local_addr().ok()?.as_socket())
                .map_or(0, |bound| bound.port())
        };

        let random = || sys::random().map_err(|error| Error::system("draw a random key", error));
        let mut header = AddressHeader::default();
        let ((first_cpu, cpus), network) = (machine::processors(), machine::network());
        let node = machine::digest(&[
            &network.to_le_bytes(),
            settings.text(&config::NODE).unwrap_or_default().as_bytes(),
        ]);
        (header.first_cpu, header.cpus) = (first_cpu.into(), cpus.into());
        (header.machine, header.network, header.node) =
            (machine::machine().into(), network.into(), node.into());
        (header.id, header.key) = (random()?.into(), random()?.into());
        (header.lanes, header.udp_port, header.tcp_port) =
            (settings.lanes().bits() as u8, port(&udp).into(), port(&tcp).into());
        (header.tuning, header.card) = (settings.shared_digest().into(), survey.address);
        header.pulls_faster =
            (matches!(machine::make(), machine::Make::Intel | machine::Make::Rapids)
                && settings.lanes().contains(Lanes::CMA)
                && sys::attach::probe().is_ok())
            .into();
        header.profile = settings.profile.digest().into();
        header.user = rustix::process::geteuid().as_raw().into();
        let shm = sys::local::listen(header.id.get())
            .map_err(|error| Error::system("listen for peers on this machine", error))?;
        let (interfaces, mut address): (Vec<_>, _) =
            (usable.into_iter().map(Device::to_wire).collect(), Vec::new());
        Address { header, interfaces: &interfaces, host: &machine::host_name() }
            .write(&mut address);
        Ok((Listeners { shm, udp, tcp, card, address }, survey))
    }
}
