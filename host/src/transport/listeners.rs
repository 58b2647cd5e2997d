//! The sockets and queue pairs that a worker listens on, opened before it knows its peers.

use super::bindings::{Binding, Bindings};
use super::card::{Hardware, Survey};
use super::devices::{self, Device};
use crate::settings::Settings;
use crate::sys::{self, machine};
use crate::{Error, Result};
use sinew_core::config::{self, Lanes};
use sinew_core::wire::{Address, AddressHeader};
use std::os::fd::OwnedFd;

/// How far away the other ranks may be. Nothing listens any further than that.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    Nobody,
    /// The lanes are bound for each peer as it connects, at the address that it connects through.
    OnDemand,
    Loopback,
    Anywhere,
}

pub(crate) struct Listeners {
    pub shm: OwnedFd,
    pub bindings: Bindings,
    pub card: Option<Hardware>,
    pub address: Vec<u8>,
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
        let interfaces = Vec::from_iter(usable.into_iter().map(Device::to_wire));
        let is_everywhere = reach == Reach::Anywhere && devices::allow_wildcard(devices);
        let mut bindings = Bindings::default();
        let Binding { interfaces, udp_port, tcp_port } = match reach {
            Reach::Nobody | Reach::OnDemand => Binding { interfaces, ..Binding::default() },
            Reach::Loopback | Reach::Anywhere => {
                bindings.cover(interfaces, is_everywhere, settings)
            }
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
            (settings.lanes().bits() as u8, udp_port.into(), tcp_port.into());
        header.is_local = (reach == Reach::Loopback).into();
        (header.tuning, header.card) = (settings.shared_digest().into(), survey.address);
        header.pulls_faster =
            (matches!(machine::make(), machine::Make::Intel | machine::Make::Rapids)
                && settings.lanes().contains(Lanes::CMA)
                && super::shm::attach::probe().is_ok())
            .into();
        header.profile = settings.profile.digest().into();
        header.user = rustix::process::geteuid().as_raw().into();
        let shm = sys::local::listen(header.id.get())
            .map_err(|error| Error::system("listen for peers on this machine", error))?;
        let mut address = Vec::new();
        Address { header, interfaces: &interfaces, host: &machine::host_name() }
            .write(&mut address);
        Ok((Listeners { shm, bindings, card, address }, survey))
    }
}
