//! One port of an RDMA card, with the GID and the partition that are used on it.

use sinew_base::settings::Settings;
use sinew_base::transport::WorkerContext;
use sinew_core::wire::PortAddress;
use sinew_core::{Peer, config};
use sinew_hw::verbs::{
    self, AddressHandle, Device, Domain, Gid, GidKind, Path, Port, PortState, QpAttributes,
};
use std::collections::HashMap;
use std::net::Ipv6Addr;
use std::sync::{Arc, Mutex, PoisonError};

pub struct Rail {
    /// Such as `mlx5_0:1`.
    pub name: String,
    pub device: Arc<Device>,
    pub port: Port,
    pub address: PortAddress,
    /// The GIDs that cannot be used, and why.
    skipped: Vec<String>,
    /// With the way to this port itself. It gives peers no rights.
    pub link: QpAttributes,
    /// Kept for good, as a card may read one after its peer has gone. There is one for each other port.
    ways: Mutex<HashMap<Path, Arc<AddressHandle>>>,
    /// Of the peers outside the job that read or write through this port.
    domains: Mutex<HashMap<Peer, Arc<Domain>>>,
}

/// Lower is better.
fn rate(Gid { bytes, kind }: Gid) -> Result<u8, String> {
    let ip = Ipv6Addr::from(bytes);
    let family = match ip.to_ipv4_mapped() {
        _ if kind == GidKind::InfiniBand => 0,
        Some(ip) if ip.is_link_local() => 3,
        Some(ip) if !(ip.is_multicast() || ip.is_unspecified() || ip.is_broadcast()) => 0,
        None if ip.is_unicast_link_local() => 2,
        None if !ip.is_multicast() && ip.segments()[0] != 0 => 1,
        _ => return Err(format!("{} is no host's address", ip.to_canonical())),
    };
    match kind {
        GidKind::InfiniBand | GidKind::RoceV2 => Ok(family),
        GidKind::RoceV1 => Ok(4 + family),
        GidKind::Unknown(code) => Err(format!("its type {code} is unknown")),
    }
}

impl Rail {
    /// Fails with the reason, and the fix.
    pub fn new(
        name: String,
        device: &Arc<Device>,
        number: u8,
        settings: &Settings,
    ) -> Result<Rail, String> {
        let port = device.port(number).map_err(super::explain)?;
        match port.state {
            PortState::Down => {
                return Err("the port is down; check its cable, and bring its interface up".into());
            }
            PortState::Unmanaged => {
                return Err(
                    "the port has a link but no address; start a subnet manager, such as opensm"
                        .into(),
                );
            }
            PortState::Active => {}
        }

        let (wanted, mut skipped) = (settings.count(&config::IB_GID_INDEX), Vec::new());
        let indices = (0..port.gids.min(256)).filter(|&index| {
            wanted.map_or(port.is_ethernet || index == 0, |wanted| wanted == index)
        });
        let rated = indices.filter_map(|index| {
            let gid = device.gid(number, index)?;
            let rating = rate(gid)
                .map_err(|why| skipped.push(format!("GID {index} is skipped, as {why}")))
                .ok()?;
            Some((rating, index as u8, gid))
        });
        let Some((_, gid_index, gid)) = rated.min_by_key(|rated| rated.0) else {
            let setting = settings.entry(&config::IB_GID_INDEX);
            skipped.push(format!("it has no usable GID under {setting}; give its interface an address, or choose one that `ibv_devinfo -v` lists"));
            return Err(skipped.join("; "));
        };

        let wanted = settings.count(&config::IB_PKEY);
        let pkeys = (0..port.pkeys).filter_map(|index| Some((index, device.pkey(number, index)?)));
        let mut pkeys = pkeys.filter(|(_, pkey)| {
            wanted.is_none_or(|wanted| (u32::from(*pkey) ^ wanted) & 0x7fff == 0)
        });
        let Some((pkey_index, pkey)) =
            pkeys.clone().find(|(_, pkey)| pkey & 0x8000 != 0).or_else(|| pkeys.next())
        else {
            return Err(format!(
                "it is in no partition under {}; choose one that the subnet manager has given it",
                settings.entry(&config::IB_PKEY)
            ));
        };

        let address = PortAddress {
            gid: gid.bytes,
            lid: port.lid.into(),
            pkey: pkey.into(),
            mtu: port.mtu.into(),
            roce: u8::from(port.is_ethernet) + u8::from(gid.kind == GidKind::RoceV2),
            needs_gid: port.needs_gid.into(),
            reads: device.limits().reads,
        };
        let [service_level, traffic_class] = [&config::IB_SL, &config::IB_TRAFFIC_CLASS]
            .map(|setting| settings.count(setting).unwrap_or(0) as u8);
        let path = Path {
            port: number,
            global: Some((gid_index, gid.bytes)),
            lid: port.lid,
            service_level,
            traffic_class,
        };
        // Each of a packet's eight tries takes up to a second, and all together under half of the time-out.
        let patience = (settings.timeout().0 / 16 / 4096).max(1).ilog2().clamp(12, 18) as u8;
        // Credits keep receives from running out, but on DC a peer that has been given up can still use some.
        let link = QpAttributes {
            path,
            pkey_index,
            patience,
            receive_retries: 7,
            ..QpAttributes::default()
        };
        Ok(Rail {
            name,
            device: device.clone(),
            port,
            address,
            skipped,
            link,
            ways: Mutex::default(),
            domains: Mutex::default(),
        })
    }

    /// For a queue pair that talks to `qp` at that port.
    pub fn link(&self, to: &PortAddress, qp: u32) -> QpAttributes {
        let global = self
            .link
            .path
            .global
            .filter(|_| self.port.needs_gid || to.needs_gid != 0)
            .map(|(index, _)| (index, to.gid));
        QpAttributes {
            path: Path { global, lid: to.lid.get(), ..self.link.path },
            mtu: self.mtu(to),
            peer: qp,
            reads: self.address.reads.min(to.reads),
            ..self.link
        }
    }

    /// For a queue pair that has no one peer.
    pub fn own_link(&self) -> QpAttributes {
        self.link(&self.address, 0)
    }

    pub fn mtu(&self, to: &PortAddress) -> u16 {
        self.port.mtu.min(to.mtu.get()).max(256)
    }

    pub fn way(&self, to: &PortAddress) -> Result<Arc<AddressHandle>, verbs::Error> {
        let (path, mut ways) =
            (self.link(to, 0).path, self.ways.lock().unwrap_or_else(PoisonError::into_inner));
        let way =
            ways.get(&path).cloned().map_or_else(|| AddressHandle::new(&self.device, &path), Ok)?;
        Ok(ways.entry(path).or_insert(way).clone())
    }

    /// The protection domain of all that `peer` may read or write, or `None` for the job's own. Keys can be
    /// guessed, so each peer outside the job has one to itself.
    pub fn domain(
        &self,
        context: &WorkerContext,
        peer: Peer,
    ) -> Result<Option<Arc<Domain>>, verbs::Error> {
        if context.is_of_job(peer) {
            return Ok(None);
        }
        let mut domains = self.domains.lock().unwrap_or_else(PoisonError::into_inner);
        let domain = domains.get(&peer).cloned().map_or_else(|| Domain::new(&self.device), Ok)?;
        Ok(Some(domains.entry(peer).or_insert(domain).clone()))
    }

    /// The next peer with this number gets a new domain.
    pub fn forget(&self, peer: Peer) {
        self.domains.lock().unwrap_or_else(PoisonError::into_inner).remove(&peer);
    }

    pub fn describe(&self) -> String {
        let (rate, PortAddress { pkey, mtu, .. }) =
            (f64::from(self.port.bandwidth) / 125.0, self.address);
        let index = self
            .link
            .path
            .global
            .filter(|_| self.port.needs_gid)
            .map(|global| format!(" (index {})", global.0))
            .unwrap_or_default();
        let ours = format!(
            "{}{index}, partition {:#06x}, MTU {mtu}, {rate:.0} Gb/s",
            place(&self.address),
            pkey.get()
        );
        [&[ours][..], &self.skipped].concat().join("; ")
    }
}

/// A port's address, for people.
pub(super) fn place(port: &PortAddress) -> String {
    match (port.roce, Ipv6Addr::from(port.gid).to_canonical()) {
        (0, _) if port.needs_gid == 0 => format!("InfiniBand LID {}", port.lid),
        (0, gid) => format!("InfiniBand GID {gid}"),
        (version, gid) => format!("RoCE v{version} GID {gid}"),
    }
}
