//! Opening a worker's transports, waiting on them, and ending their connections.

use super::list::AnyTransport;
use super::network::Network;
use super::shm::Shm;
use crate::sys::poller::{Source, Token};
use crate::sys::{self, machine};
use crate::{Error, Result};
use sinew_base::transport::{Description, Listen, Loss, Reach, Transport, WorkerContext, devices};
use sinew_core::config::{self, Lanes as LaneSet};
use sinew_core::engine::Fault;
use sinew_core::memory::Kind;
use sinew_core::proto::Table;
use sinew_core::route::Lane;
use sinew_core::wire::{Address, AddressHeader, ClosePacket, Interface};
use sinew_core::{Nanos, Peer};
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

/// While a worker is busy, it asks for its sockets' events this often.
const EVENTS_EVERY: Nanos = Nanos::millis(10);
/// A caller that polls without waiting asks this often, unless all its peers are ranks on this node.
const EVENTS_WHEN_IDLE: Nanos = Nanos::micros(10);

/// Transports that listen, and their worker's address, before any other address is known.
pub(crate) struct Opened {
    pub address: Vec<u8>,
    listener: OwnedFd,
    network: Network,
}

impl Opened {
    /// `rank` is the worker's in its job, which may be an MPI's.
    pub fn new(context: &Arc<WorkerContext>, reach: Reach, rank: Option<u32>) -> Result<Opened> {
        let (settings, network) = (&context.settings, Network::open(context, reach)?);
        let ((first_cpu, cpus), namespace) = (machine::processors(), machine::network());
        let node = settings.text(&config::NODE).unwrap_or_default();
        let mut header = AddressHeader::default();
        (header.first_cpu, header.cpus) = (first_cpu.into(), cpus.into());
        (header.machine, header.network) = (machine::machine().into(), namespace.into());
        header.node = machine::digest(&[&namespace.to_le_bytes(), node.as_bytes()]).into();
        (header.id, header.key) = (random()?.into(), random()?.into());
        (header.ranks, header.rank) =
            ((context.size.ranks as u32).into(), rank.unwrap_or(u32::MAX).into());
        (header.tuning, header.profile) =
            (settings.shared_digest().into(), settings.profile.digest().into());
        header.lanes = settings.lanes().bits() as u8;
        header.is_local = matches!(reach, Reach::Loopback | Reach::LoopbackFirst).into();
        header.user = rustix::process::geteuid().as_raw().into();
        header.pulls_faster =
            (matches!(machine::make(), machine::Make::Intel | machine::Make::Rapids)
                && settings.lanes().contains(LaneSet::CMA)
                && super::shm::attach::probe().is_ok())
            .into();
        let listener = sys::local::listen(header.id.get())
            .map_err(|error| Error::system("listen for peers on this machine", error))?;
        let interfaces = devices::advertised(&context.devices, reach, None);
        // Such a worker's own address is given to nobody.
        let listened =
            if matches!(reach, Reach::Nobody | Reach::OnDemand) { &[][..] } else { &interfaces };
        advertise(&network, listened, reach, &mut header);
        let mut address = Vec::new();
        Address { header, interfaces: &interfaces, host: &machine::host_name() }
            .write(&mut address);
        Ok(Opened { address, listener, network })
    }
}

fn random() -> Result<u64> {
    sys::random().map_err(|error| Error::system("draw a random key", error))
}

fn advertise(
    network: &Network,
    interfaces: &[Interface],
    reach: Reach,
    header: &mut AddressHeader,
) {
    let ips = Vec::from_iter(interfaces.iter().map(Interface::address));
    network.each(|transport| transport.advertise(&Listen { ips: &ips, reach }, header));
}

#[doc(hidden)]
pub struct Lanes {
    pub context: Arc<WorkerContext>,
    /// The lane to each peer that has been used, and to each rank.
    pub routes: Vec<Option<Lane>>,
    pub shm: Shm,
    pub network: Network,
    /// The protocols of the network's lanes, for each kind of memory.
    pub tables: [Option<Box<[Table; Kind::ALL.len()]>>; Lane::COUNT],
    has_warned_of_card: bool,
    /// The events that are for the worker itself, and when it next wants one of the timer's.
    pub events: Vec<Token>,
    pub reminder: Nanos,
    /// Whether any connection is being closed.
    pub is_closing: bool,
    /// In the order that the engine was told of them.
    pub losses: Vec<Loss>,
    /// The losses of peers that turn out to have no lane, for the next poll.
    pub(super) unreachable: Vec<Loss>,
    /// Whether the caller is going to wait for the send that it is starting.
    pub may_hold: bool,
    /// The peer of the last network packet, if there has been no poll since, and whether any packet is delayed.
    pub(super) burst: Option<Peer>,
    pub(super) is_batching: bool,
    pub(super) polls: u8,
    events_polled_at: Nanos,
    /// How often there has been an event.
    pub event_count: u64,
}

impl Lanes {
    /// The context must have its address table.
    pub fn new(
        context: Arc<WorkerContext>,
        Opened { listener, network, .. }: Opened,
    ) -> Result<Lanes> {
        let routes = Vec::from_iter(context.address_table().peers().map(|peer| context.lane(peer)));
        let mut lanes = Lanes {
            shm: Shm::new(context.clone(), listener, &routes)?,
            network,
            tables: Default::default(),
            has_warned_of_card: false,
            events: Vec::new(),
            reminder: Nanos::NEVER,
            is_closing: false,
            losses: Vec::new(),
            unreachable: Vec::new(),
            may_hold: false,
            burst: None,
            is_batching: false,
            polls: 0,
            events_polled_at: sys::now(),
            event_count: 0,
            routes: routes.clone(),
            context,
        };
        lanes.make_tables();
        for (peer, lane) in (0..).map(Peer).zip(routes) {
            lanes.prepare(peer, lane)?;
        }
        Ok(lanes)
    }

    /// Works the network's protocol tables out from the settings.
    pub fn make_tables(&mut self) {
        self.tables = Lane::ALL.map(|lane| {
            let transport = self.network.get(lane)?;
            Some(Box::new(Kind::ALL.map(|kind| transport.table(lane, kind))))
        });
    }

    /// Starts what a peer's lane needs. It says once if a card that is here would have been better.
    fn prepare(&mut self, peer: Peer, lane: Option<Lane>) -> Result<()> {
        self.shm.add(peer, lane == Some(Lane::Shm));
        let Some(lane) = lane.filter(|&lane| lane != Lane::Shm) else { return Ok(()) };
        drop(self.network.activate(lane));
        if !lane.is_connected() && !std::mem::replace(&mut self.has_warned_of_card, true) {
            let (context, trouble) = (&self.context, self.context.unopened.lock().1.clone());
            // Of the ranks of one machine only the first does.
            let is_here =
                |rank: &Peer| context.contact(*rank).header.machine == context.own().header.machine;
            let is_first = || context.address_table().peers().find(is_here) == Some(context.me);
            if let Some(trouble) = trouble.filter(|_| !context.is_rank(peer) || is_first()) {
                context.log.warn(format_args!("falling back to {}: {trouble}", lane.name()));
            }
        }
        self.network.start_thread()
    }

    /// The lane to `peer`, which is made ready if this is its first use.
    #[cold]
    pub fn route(&mut self, peer: Peer) -> Result<Option<Lane>> {
        self.routes.resize(self.routes.len().max(peer.index() + 1), None);
        if self.routes[peer.index()].is_none() {
            let lane = self.context.lane(peer);
            self.prepare(peer, lane)?;
            self.routes[peer.index()] = lane;
        }
        Ok(self.routes[peer.index()])
    }

    /// The lane to `peer`, if it has been chosen.
    pub fn lane(&self, peer: Peer) -> Option<Lane> {
        self.routes.get(peer.index()).copied().flatten().or_else(|| self.context.state(peer)?.lane)
    }

    /// Its name.
    pub fn name(&self, peer: Peer) -> &'static str {
        if peer == self.context.me { "self" } else { self.lane(peer).map_or("none", Lane::name) }
    }

    /// Asks the transport of `peer`, if it has one.
    pub fn with<T>(&mut self, peer: Peer, ask: impl FnOnce(&mut dyn Transport) -> T) -> Option<T> {
        match self
            .routes
            .get(peer.index())
            .copied()
            .flatten()
            .or_else(|| self.route(peer).ok()?)?
        {
            Lane::Shm => Some(ask(&mut self.shm)),
            lane => Some(ask(&mut **self.network.activate(lane)?)),
        }
    }

    pub fn retransmitted(&self, peer: Peer) -> u64 {
        let transport = self.lane(peer).and_then(|lane| self.network.get(lane));
        transport.map_or(0, |transport| transport.retransmitted(peer))
    }

    /// A number for a peer outside the job, which is to be given an address with a key for it alone. `local` is our
    /// end of its handshake: the transports listen there, or else on every interface.
    pub fn invite(&mut self, local: Option<IpAddr>) -> Result<Peer> {
        let interfaces = devices::advertised(&self.context.devices, Reach::OnDemand, local);
        let mut address = Address { interfaces: &interfaces, ..self.context.own() };
        let header = &mut address.header;
        (header.key, header.ranks, header.is_local) = (random()?.into(), 0.into(), 0);
        advertise(&self.network, &interfaces, Reach::OnDemand, header);
        self.context.connections(Peer::UNKNOWN).invite(address).map_err(|_| Error::out_of_memory())
    }

    pub fn remind_at(&mut self, time: Nanos) {
        self.reminder = self.reminder.min(time);
    }

    /// When the events are next to be polled if none comes.
    pub fn deadline(&self) -> Nanos {
        let mut deadline = self.reminder;
        self.network.each_used(|transport| deadline = deadline.min(transport.deadline()));
        deadline
    }

    /// Handles the sockets' events, waiting up to `timeout` for one. Returns whether any came.
    pub fn poll_events(&mut self, mut timeout: Nanos) -> bool {
        if timeout > Nanos(0) {
            timeout = timeout.min(self.deadline() - sys::now());
            self.network.warm();
        }
        let any = self.context.poller.wait(timeout, |token @ Token(source, number)| {
            match source.lane() {
                Some(Lane::Shm) => self.shm.event(number),
                Some(lane) => {
                    _ = self.network.activate(lane).map(|mut transport| transport.event(number))
                }
                None if source == Source::NUDGE => {
                    _ = self.context.nudge.get().map(|nudge| nudge.take())
                }
                None if source == Source::TIMER => self.network.warm(),
                None => self.events.push(token),
            }
        });
        self.network.take_news();
        let now = sys::now();
        (self.events_polled_at, self.event_count) = (now, self.event_count + u64::from(any));
        if now >= self.reminder {
            self.reminder = Nanos::NEVER;
            self.events.push(Token(Source::TIMER, 0));
        }
        self.shm.rest_idle_rings(now);
        self.shm.notice_hidden_deaths(now);
        any
    }

    #[inline]
    pub fn are_events_due(&self) -> bool {
        sys::roughly_now() - self.events_polled_at >= EVENTS_EVERY
    }

    #[inline]
    pub fn poll_events_if_due(&mut self) {
        if self.are_events_due() {
            self.poll_events(Nanos(0));
        }
    }

    /// The same, more often, for a caller that has found nothing and will not wait. Unless `is_urgent`, a job whose
    /// peers are all ranks on this node makes no more system calls for that.
    pub fn poll_events_while_idle(&mut self, is_urgent: bool) {
        let ranks = self.context.address_table().len();
        if !(is_urgent || self.network.has_sockets || self.routes.len() != ranks || ranks == 1) {
            self.poll_events_if_due();
        } else if sys::now() - self.events_polled_at >= EVENTS_WHEN_IDLE {
            self.poll_events(Nanos(0));
        }
    }

    /// Flushes packets that were delayed for batching.
    #[inline]
    pub fn release(&mut self) {
        if self.is_batching {
            self.end_batch();
        }
    }

    #[cold]
    pub(super) fn end_batch(&mut self) {
        (self.is_batching, self.burst) = (false, None);
        self.network.each_used(|transport| transport.batch(false));
    }

    /// Asks every peer to wake us, and returns how long it is safe to sleep. Poll once more before sleeping, and call
    /// [`Lanes::disarm`] after. Unless the sleep is `inside` a call of ours, the application may stay away, so the
    /// progress thread goes on serving.
    pub fn arm(&mut self, inside: bool) -> Nanos {
        // No event says that a peer's kernel has had our last bytes.
        let mut longest = if self.is_closing { Nanos::millis(1) } else { Nanos::NEVER };
        self.network.lock().is_watched = inside;
        self.network.each_used(|transport| longest = longest.min(transport.arm()));
        self.network.warm();
        longest.min(self.shm.arm())
    }

    pub fn disarm(&mut self) {
        self.network.lock().is_watched = false;
        self.shm.disarm();
    }

    /// Tells the ranks that we leave on purpose. Call it, and poll, until it returns `true`.
    pub fn leave(&mut self, packet: ClosePacket) -> bool {
        self.is_closing = true;
        let ranks = || self.context.address_table().peers().zip(&self.routes);
        let mut slots = self.network.lock();
        let mut is_done = true;
        for (rank, slot) in ranks().filter_map(|(rank, lane)| Some((rank, (*lane)?))) {
            is_done &= slots.of(slot).is_none_or(|slot| slot.transport.close(rank, packet));
        }
        slots.is_stopped = is_done;
        drop(slots);
        if !is_done {
            self.network.warm();
            return false;
        }
        for (lane, summary) in self.summary() {
            self.context.log.info(format_args!("{}: {summary}", lane.name()));
        }
        for loss in &self.losses {
            self.warn_of_undelivered(loss);
        }
        for (rank, _) in ranks().filter(|(_, lane)| **lane == Some(Lane::Shm)) {
            self.shm.close(rank, packet);
        }
        true
    }

    /// The devices and the protocols of every transport.
    pub fn describe(&self) -> Description<'_> {
        let mut all = Description { context: &self.context, rows: Vec::new(), tables: Vec::new() };
        self.shm.describe(&mut all);
        let slots = self.network.lock();
        AnyTransport::describe_all(slots.all.iter().map(|slot| &slot.transport), &mut all);
        all
    }

    /// What each lane of the network that is in use has done, in words.
    pub fn summary(&self) -> Vec<(Lane, String)> {
        let mut all = Vec::new();
        self.network.each_used(|transport| all.extend(transport.summary()));
        all
    }

    /// Ends the connection to a peer at once, and reports nothing more of it.
    pub fn abort(&mut self, peer: Peer) {
        if self.lane(peer).is_some() {
            self.with(peer, |transport| transport.abort(peer));
        }
        self.unreachable.retain(|loss| loss.peer != peer);
    }

    /// Frees the number of a peer that the engine has forgotten.
    pub fn forget(&mut self, peer: Peer) {
        for loss in self.losses.iter().filter(|loss| loss.peer == peer) {
            self.warn_of_undelivered(loss);
        }
        self.losses.retain(|loss| loss.peer != peer);
        self.abort(peer);
        if self.lane(peer).is_some() {
            self.with(peer, |transport| transport.forget(peer));
            self.routes[peer.index()] = None;
        }
        self.context.connections(peer).remove(peer);
    }

    /// A send ends before its data is acknowledged, so no call may be left to report that it was lost.
    fn warn_of_undelivered(&self, Loss { peer, fault, detail, undelivered, .. }: &Loss) {
        if undelivered.take() {
            let (name, log) = (self.context.name(*peer), &self.context.log);
            if !self.context.is_rank(*peer)
                && matches!(fault, Fault::Died | Fault::Restarted | Fault::Gone)
            {
                log.warn(format_args!("{name} ended or closed by force, and may lack messages"));
            } else {
                log.warn(format_args!("{name} {fault}, and may lack messages: {detail}"));
            }
        }
    }
}
