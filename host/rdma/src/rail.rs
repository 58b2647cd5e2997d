//! One port of a card, with the GID and the partition that are used on it, and the queue pairs that it starts.

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use sinew_base::settings::Settings;
use sinew_base::sys::cards;
use sinew_base::transport::WorkerContext;
use sinew_core::wire::{Gate, PortAddress};
use sinew_core::{Bytes, config, rc};
use sinew_hw::Destination;
use sinew_hw::verbs::{
    Access, AddressHandle, Completions, Device, Error, Gid, Mode, Path, Port, QpAttributes,
    QueuePair, Receives, Transport,
};
use std::collections::HashMap;
use std::net::Ipv6Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};

/// DSCP 26 with ECN, which is the lossless class in the vendor's recipes, and UCX's default.
const ROCE_CLASS: u8 = 106;

pub struct Rail {
    /// Such as `mlx5_0`, and `mlx5_0:1`.
    pub card: String,
    pub name: String,
    pub device: Arc<Device>,
    pub port: Port,
    pub address: PortAddress,
    /// With the path to this port itself. They give peers no rights.
    pub attributes: QpAttributes,
    /// What may be added to the rights of a message's buffer.
    pub relaxed: Access,
    /// Why each GID that cannot be used is skipped.
    skipped: Vec<String>,
    /// One for each other port. They are kept for good, as a card may read one after its peer has gone.
    handles: Mutex<HashMap<Path, Arc<AddressHandle>>>,
}

/// What a worker's lanes share about its ports.
pub struct Health {
    context: Arc<WorkerContext>,
    down: AtomicU8,
    has_warned: AtomicBool,
}

impl Health {
    pub fn new(context: &Arc<WorkerContext>) -> Arc<Health> {
        Arc::new(Health { context: context.clone(), down: 0.into(), has_warned: false.into() })
    }

    /// A bit for each rail that is down.
    #[inline]
    pub fn down(&self) -> u8 {
        self.down.load(Relaxed)
    }

    pub fn set_down(&self, rail: usize, is_down: bool) {
        self.down.store(self.down() & !(1 << rail) | u8::from(is_down) << rail, Relaxed);
    }

    /// Tells of the first time that traffic has to leave a port. Later ones are only logged.
    #[cold]
    pub fn warn(&self, text: std::fmt::Arguments<'_>) {
        match self.has_warned.swap(true, Relaxed) {
            false => self.context.log.warn(text),
            true => self.context.log.info(text),
        }
    }
}

/// Describes a step that failed, with its fix where that is known.
pub fn explain(Error { step, code }: Error) -> String {
    let mut text = format!("cannot {step}: {}", std::io::Error::from_raw_os_error(code));
    let may_be_limit = matches!(code, libc::ENOMEM | libc::EPERM) && step != "open the device";
    if may_be_limit && let Some(limit) = getrlimit(Resource::Memlock).current.map(Bytes) {
        text += &format!(
            "; `ulimit -l` lets a process pin {limit}, so raise it, or lower SINEW_IB_QUEUE_LEN"
        );
    }
    text
}

pub fn random() -> Result<u64, Error> {
    let code = |error: std::io::Error| error.raw_os_error().unwrap_or(0);
    sinew_base::sys::random()
        .map_err(|error| Error { step: "draw a random key", code: code(error) })
}

pub fn mode(is_direct: bool) -> Mode {
    if is_direct { Mode::Direct } else { Mode::Verbs }
}

/// A port's address, for people.
pub fn locate(port: &PortAddress) -> String {
    match (port.roce, Ipv6Addr::from(port.gid).to_canonical()) {
        (0, _) if port.needs_gid == 0 => format!("InfiniBand LID {}", port.lid),
        (0, gid) => format!("InfiniBand GID {gid}"),
        (version, gid) => format!("RoCE v{version} GID {gid}"),
    }
}

impl Rail {
    /// Fails with the reason, and the fix.
    pub fn new(
        card: &str,
        device: &Arc<Device>,
        number: u8,
        settings: &Settings,
    ) -> Result<Rail, String> {
        let port = device.port(number).map_err(explain)?;
        if !port.has_link {
            return Err("the port is down; check its cable, and bring its interface up".into());
        } else if !port.is_active {
            let why = "the port has a link but no address; start a subnet manager, such as opensm";
            return Err(why.into());
        }

        let wanted = settings.count(&config::IB_GID_INDEX).or((!port.is_ethernet).then_some(0));
        let (mut usable, mut skipped) = (Vec::new(), Vec::new());
        for index in (0..port.gids.min(256)).filter(|&at| wanted.is_none_or(|only| only == at)) {
            let Some(Gid { bytes, roce }) = device.gid(number, index) else { continue };
            let ip = Ipv6Addr::from(bytes);
            let mut skip = |why| skipped.push(format!("GID {index} is skipped, as {why}"));
            match rc::rate_gid(ip, roce as u8) {
                _ if roce > 2 => skip(format!("its type {roce} is unknown")),
                None => skip(format!("{} is no host's address", ip.to_canonical())),
                Some(rating) => usable.push((rating, index as u8, bytes, roce as u8)),
            }
        }
        let Some((_, gid_index, gid, roce)) = usable.into_iter().min() else {
            let setting = settings.entry(&config::IB_GID_INDEX);
            skipped.push(format!("it has no usable GID under {setting}; give its interface an address, or choose one that `ibv_devinfo -v` lists"));
            return Err(skipped.join("; "));
        };

        let pkeys = (0..port.pkeys).filter_map(|index| Some((index, device.pkey(number, index)?)));
        let partition = rc::choose_partition(pkeys, settings.count(&config::IB_PKEY));
        let Some((pkey_index, pkey)) = partition else {
            let setting = settings.entry(&config::IB_PKEY);
            let fix = "choose one that the subnet manager has given it";
            return Err(format!("it is in no partition under {setting}; {fix}"));
        };

        let address = PortAddress {
            gid,
            lid: port.lid.into(),
            pkey: pkey.into(),
            mtu: port.mtu.into(),
            roce: roce.max(port.is_ethernet.into()),
            needs_gid: port.needs_gid.into(),
            reads: device.limits.reads,
        };
        let service_level = settings.count(&config::IB_SL).unwrap_or(0) as u8;
        let traffic_class = match settings.count(&config::IB_TRAFFIC_CLASS) {
            Some(class) => class as u8,
            None if roce == 2 => cards::traffic_class(card, number).unwrap_or(ROCE_CLASS),
            None => 0,
        };
        let is_relaxed = settings.is_on(&config::IB_RELAXED_ORDERING);
        let relaxed = if is_relaxed { Access::RELAXED } else { Access::empty() };
        let global = Some((gid_index, gid));
        let attributes = QpAttributes {
            path: Path { port: number, global, lid: port.lid, service_level, traffic_class },
            pkey_index,
            patience: rc::ack_timeout(settings.timeout()),
            // Credits keep receives from running out, but on DC a peer that has been given up can still use some.
            receive_retries: 7,
            ..QpAttributes::default()
        };
        let (card, name, device) = (card.into(), format!("{card}:{number}"), device.clone());
        let handles = Mutex::default();
        Ok(Rail { card, name, device, port, address, attributes, relaxed, skipped, handles })
    }

    /// For a queue pair that talks to that port.
    pub fn towards(&self, to: &PortAddress) -> QpAttributes {
        let (path, needs_gid) = (self.attributes.path, self.port.needs_gid || to.needs_gid != 0);
        let global = path.global.filter(|_| needs_gid).map(|(index, _)| (index, to.gid));
        QpAttributes {
            path: Path { global, lid: to.lid.get(), ..path },
            mtu: self.port.mtu.min(to.mtu.get()).max(256),
            reads: self.address.reads.min(to.reads),
            ..self.attributes
        }
    }

    /// Starts a queue pair that has no one peer: UD, which returns its receive queue, or either end of DC.
    pub fn start(&self, qp: &mut QueuePair, rights: Access) -> Result<Option<Receives>, Error> {
        let reads = self.device.limits.dc_reads;
        qp.start(&QpAttributes { rights, reads, ..self.towards(&self.address) })
    }

    pub fn start_ud(&self, qp: &mut QueuePair) -> Result<Receives, Error> {
        Ok(self.start(qp, Access::empty())?.expect("UD has a receive queue"))
    }

    /// Connects an RC queue pair, whose peer has been told to start at sequence number `psn`.
    pub fn start_rc(
        &self,
        qp: &mut QueuePair,
        to: &Gate,
        psn: u64,
        rights: Access,
    ) -> Result<(), Error> {
        let (peer, first_psns) = (to.qp.get(), [to.key.get() as u32, psn as u32]);
        qp.start(&QpAttributes { peer, first_psns, rights, ..self.towards(&to.port) }).and(Ok(()))
    }

    pub fn dc_initiator(&self, completions: &Completions, depth: u16) -> Result<QueuePair, Error> {
        let mut qp = QueuePair::new(completions, Transport::Initiator, depth, None)?;
        self.start(&mut qp, Access::empty()).and(Ok(qp))
    }

    /// What a peer must know of a queue pair. `key` is a DC target's, or the sequence number that RC expects first.
    pub fn gate(&self, qp: &QueuePair, key: u64) -> Gate {
        Gate { qp: qp.number().into(), key: key.into(), port: self.address }
    }

    pub fn dc_destination(&self, to: &Gate) -> Result<Destination, Error> {
        Ok(self.address_handle(&to.port)?.to_target(to.qp.get(), to.key.get()).compact())
    }

    pub fn address_handle(&self, to: &PortAddress) -> Result<Arc<AddressHandle>, Error> {
        let (path, mut handles) = (self.towards(to).path, self.handles.lock());
        let new = || AddressHandle::new(&self.device, &path);
        let handle = handles.get(&path).cloned().map_or_else(new, Ok)?;
        Ok(handles.entry(path).or_insert(handle).clone())
    }

    pub fn describe(&self) -> String {
        let mut text = locate(&self.address);
        if let Some((index, _)) = self.towards(&self.address).path.global {
            text += &format!(" (index {index})");
        }
        let (pkey, rate) = (self.address.pkey.get(), f64::from(self.port.bandwidth) / 125.0);
        text += &format!(", partition {pkey:#06x}, MTU {}, {rate:.0} Gb/s", self.port.mtu);
        if self.port.is_ethernet {
            text += &format!(", traffic class {}", self.attributes.path.traffic_class);
        }
        if self.port.paths > 1 {
            text += &format!(", {} paths", self.port.paths);
        }
        text += match cards::distance(&self.card) {
            0 => ", near",
            _ => ", on another NUMA node",
        };
        [&[text][..], &self.skipped].concat().join("; ")
    }
}
