//! Opening a worker's transports, and making the addresses at which they listen.

use super::network::Network;
use crate::settings::Settings;
use crate::sys::processors::Processors;
use crate::sys::topology::Machine;
use crate::sys::{self, machine};
use crate::{Error, Result, launch};
use sinew_base::transport::{Listen, Reach, WorkerContext, devices};
use sinew_core::Peer;
use sinew_core::config;
use sinew_core::topology::Topology;
use sinew_core::wire::{Address, AddressHeader, Interface, Locality};
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

/// Transports that listen, and their worker's address, before any other address is known.
pub(crate) struct Opened {
    pub address: Vec<u8>,
    pub(super) listener: OwnedFd,
    /// What it offers as its node's segment.
    pub(super) segment: Option<OwnedFd>,
    pub(super) network: Network,
}

impl Opened {
    /// `rank` is the worker's in its job, which may be an MPI's.
    pub fn new(context: &Arc<WorkerContext>, reach: Reach, rank: Option<u32>) -> Result<Opened> {
        let (settings, network) = (&context.settings, Network::open(context, reach)?);
        let (allowed, namespace) = (Processors::allowed(), machine::network());
        let node = settings.text(&config::NODE).unwrap_or_default();
        let mut header = AddressHeader::default();
        header.first_cpu = allowed.iter().next().unwrap_or(0).into();
        header.cpus = if allowed.is_empty() { u16::MAX } else { allowed.len() as u16 }.into();
        header.locality = locality(settings, &allowed, rank);
        context.log.debug(format_args!("runs at {}, processors {allowed}", header.locality));
        (header.machine, header.network) = (machine::machine().into(), namespace.into());
        header.node = machine::digest(&[&namespace.to_le_bytes(), node.as_bytes()]).into();
        (header.id, header.key) = (random()?.into(), random()?.into());
        header.ranks = (context.size.ranks as u32).into();
        header.rank = rank.unwrap_or(u32::MAX).into();
        header.tuning = settings.shared_digest().into();
        header.profile = settings.profile.digest().into();
        header.lanes = settings.lanes().bits() as u8;
        header.is_local = matches!(reach, Reach::Loopback | Reach::LoopbackFirst).into();
        header.user = rustix::process::geteuid().as_raw().into();
        let listener = sys::local::listen(header.id.get())
            .map_err(|error| Error::system("listen for peers on this machine", error))?;
        let interfaces = devices::advertised(&context.devices, reach, None);
        // Such a worker's own address is given to nobody.
        let is_private = matches!(reach, Reach::Nobody | Reach::OnDemand);
        network.advertise(if is_private { &[] } else { &interfaces }, reach, &mut header);
        let (mut address, host) = (Vec::new(), &machine::host_name());
        let rails = context.rails.get().map_or(&[][..], Vec::as_slice);
        Address { header, interfaces: &interfaces, rails, host }.write(&mut address);
        let segment = super::shm::offer_segment(context, header.id.get());
        Ok(Opened { address, listener, segment, network })
    }
}

/// A pretend node changes the socket and the cache. The domain stays real, as memory is placed by it.
fn locality(settings: &Settings, allowed: &Processors, rank: Option<u32>) -> Locality {
    let real = Machine::find(allowed).locality(allowed);
    let Ok(shape) = settings.entry(&config::TOPOLOGY).text.parse::<Topology>() else { return real };
    let local_rank = launch::local_rank(settings).or(rank).unwrap_or(0);
    Locality { domain: real.domain, ..shape.locality(local_rank) }
}

fn random() -> Result<u64> {
    sys::random().map_err(|error| Error::system("draw a random key", error))
}

impl Network {
    fn advertise(&self, interfaces: &[Interface], reach: Reach, header: &mut AddressHeader) {
        let ips = &Vec::from_iter(interfaces.iter().map(Interface::address));
        let allows_wildcard =
            reach == Reach::Anywhere && devices::allow_wildcard(&self.context.devices);
        self.each(|transport| transport.advertise(&Listen { ips, reach, allows_wildcard }, header));
    }

    /// A number for a peer outside the job, which is to be given an address with a key for it alone. `local` is our
    /// end of its handshake: the transports listen there, or else on every interface.
    pub fn invite(&self, local: Option<IpAddr>) -> Result<Peer> {
        let interfaces = devices::advertised(&self.context.devices, Reach::OnDemand, local);
        let mut address = Address { interfaces: &interfaces, ..self.context.own() };
        let header = &mut address.header;
        (header.key, header.ranks, header.is_local) = (random()?.into(), 0.into(), 0);
        self.advertise(&interfaces, Reach::OnDemand, header);
        self.context.connections(Peer::UNKNOWN).invite(address).map_err(|_| Error::out_of_memory())
    }
}
