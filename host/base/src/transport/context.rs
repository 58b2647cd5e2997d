//! What every transport knows about its worker and that worker's peers.

use super::devices::Device;
use super::route;
use crate::logging::Log;
use crate::settings::Settings;
use crate::sys::poller::Poller;
use crate::sys::signal::Nudge;
use crate::sys::{self, machine};
use crate::tables::Growing;
use crate::{AddressTable, Error, Result};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use sinew_core::Peer;
use sinew_core::config::{self, Lanes};
use sinew_core::connection::{Connection, Connections, Denied, Entry, Origin};
use sinew_core::memory::Kind;
use sinew_core::proto::{Picks, Profile, Reason, Table, Thresholds};
use sinew_core::route::Lane;
use sinew_core::wire::{
    Address, AddressHeader, CardPort, Greeting, HandshakeMessage, Interface, Offer,
};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

pub type PeerTable = Connections<Arc<[u8]>, Growing>;

/// Why each lane that was wanted is not open, and what is wrong with a card that should be of use.
type Unopened = (Vec<(Lane, String)>, Option<String>);

/// How large a worker's job is, whether that is Sinew's or an MPI's. Lanes and budgets are chosen for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JobSize {
    pub ranks: usize,
    /// How many of them are on this node, if the addresses do not say.
    pub local_ranks: Option<usize>,
}

pub struct WorkerContext {
    pub me: Peer,
    pub size: JobSize,
    pub settings: Settings,
    pub devices: Vec<Device>,
    pub log: Log,
    pub poller: Poller,
    /// Makes the poller readable, once anyone waits on that from outside.
    pub nudge: OnceLock<Nudge>,
    /// Entries that override `SINEW_PROTO_TUNE` while they are measured.
    pub trial: Mutex<String>,
    pub unopened: Mutex<Unopened>,
    /// The RDMA ports that are open, for the worker's address.
    pub rails: OnceLock<Vec<CardPort>>,
    peers: OnceLock<Peers>,
}

/// What is known once the transports are open, and the ranks have exchanged their addresses.
struct Peers {
    address_table: AddressTable,
    is_oversubscribed: AtomicBool,
    connections: Mutex<PeerTable>,
}

/// A copy of a peer's address.
#[derive(Clone)]
pub struct Contact {
    pub header: AddressHeader,
    pub interfaces: Vec<Interface>,
    pub rails: Vec<CardPort>,
    pub host: String,
}

impl WorkerContext {
    pub fn new(
        me: Peer,
        size: JobSize,
        settings: Settings,
        devices: Vec<Device>,
        log: Log,
    ) -> Result<Self> {
        let poller =
            Poller::new().map_err(|error| Error::system("create an epoll instance", error))?;
        let (nudge, trial, unopened, rails, peers) = Default::default();
        Ok(Self { me, size, settings, devices, log, poller, nudge, trial, unopened, rails, peers })
    }

    /// Until this has been called, a transport may only be opened and asked to advertise itself.
    pub fn set_address_table(&self, address_table: AddressTable) {
        let fills_node = self.size.local_ranks.is_some_and(|ranks| ranks > machine::online());
        let is_oversubscribed = (fills_node || address_table.is_oversubscribed(self.me)).into();
        let (ranks, own) = (address_table.len() as u32, address_table.get(self.me));
        let connections = Connections::new(self.me, ranks, own).into();
        self.peers.get_or_init(|| Peers { address_table, is_oversubscribed, connections });
    }

    #[inline]
    fn peers(&self) -> &Peers {
        self.peers.get().expect("the addresses have been exchanged")
    }

    /// The addresses of the job's ranks. An MPI's worker, like one of no job, has only its own there.
    #[inline]
    pub fn address_table(&self) -> &AddressTable {
        &self.peers().address_table
    }

    /// Whether this rank shares its processors with more ranks than there are of them.
    #[inline]
    pub fn is_oversubscribed(&self) -> bool {
        self.peers().is_oversubscribed.load(Relaxed)
    }

    pub fn set_oversubscribed(&self) {
        self.peers().is_oversubscribed.store(true, Relaxed);
    }

    /// Ends the wait of whoever waits on the poller from outside.
    pub fn wake(&self) {
        if let Some(nudge) = self.nudge.get() {
            nudge.give();
        }
    }

    pub fn own(&self) -> Address<'_> {
        self.address_table().get(self.me)
    }

    /// The protocols of `lanes`, for one kind of memory. A threshold sets the profile aside.
    pub fn table(&self, costs: Profile, lanes: Lanes, kind: Kind) -> Table {
        let (settings, trial) = (&self.settings, self.trial.lock());
        let thresholds = settings.thresholds(lanes == Lanes::SHM);
        let measured = match thresholds == Thresholds::default() {
            true => settings.profile.protocols(self.size.ranks, self.is_oversubscribed()),
            false => String::new(),
        };
        let named = [&settings.entry(&config::PROTO_TUNE).text, &*trial];
        let mut table = Table::new(costs, thresholds);
        let named = named.map(|text| (text, Reason::Named));
        for (text, reason) in [(&measured, Reason::Measured)].into_iter().chain(named) {
            let picks = Picks::parse(text).unwrap_or_default();
            if !picks.of(lanes, kind).all(|pick| table.assign(pick, reason)) {
                self.log.warn("SINEW_PROTO_TUNE and the profile make too many ranges for one lane, so the last are left out");
            }
        }
        table
    }

    #[inline]
    pub fn is_rank(&self, peer: Peer) -> bool {
        peer.index() < self.address_table().len()
    }

    /// Whether `peer` is trusted as the ranks of one job trust each other.
    pub fn is_of_job(&self, peer: Peer) -> bool {
        self.is_rank(peer) || self.state(peer).is_some_and(|state| state.origin == Origin::Address)
    }

    /// Whether this is the first of its job's ranks on this machine.
    pub fn is_first_here(&self) -> bool {
        let (table, machine) = (self.address_table(), self.own().header.machine);
        table.peers().find(|&rank| table.get(rank).header.machine == machine) == Some(self.me)
    }

    /// The table of peers, with `peer` in it if that is a rank. No other method may be called while it is held.
    pub fn connections(&self, peer: Peer) -> MutexGuard<'_, PeerTable> {
        let mut connections = self.peers().connections.lock();
        if self.is_rank(peer) && connections.get(peer).is_none() {
            // Without room it is a peer that never answers.
            let _ = connections.add_rank(peer, self.address_table().get(peer));
        }
        connections
    }

    /// One entry of that table, which is held meanwhile.
    pub fn entry(&self, peer: Peer) -> Option<MappedMutexGuard<'_, Entry<Arc<[u8]>>>> {
        MutexGuard::try_map(self.connections(peer), |connections| connections.get_mut(peer)).ok()
    }

    pub fn state(&self, peer: Peer) -> Option<Connection> {
        self.entry(peer).map(|entry| entry.state)
    }

    /// A peer that is not known is one that no lane reaches.
    pub fn contact(&self, peer: Peer) -> Contact {
        let copy = |Address { header, interfaces, rails, host }: Address<'_>| Contact {
            header,
            interfaces: interfaces.into(),
            rails: rails.into(),
            host: host.into(),
        };
        if self.is_rank(peer) {
            return copy(self.address_table().get(peer));
        }
        let nobody = Address {
            header: AddressHeader::default(),
            interfaces: &[],
            rails: &[],
            host: "unknown",
        };
        copy(self.entry(peer).as_ref().and_then(|entry| entry.theirs()).unwrap_or(nobody))
    }

    /// The lane that leads to `peer`, if any does.
    pub fn lane(&self, peer: Peer) -> Option<Lane> {
        self.settle_lane(peer, None)
    }

    /// Keeps the lane that is chosen first. A peer that has called by some lanes gets one of those.
    fn settle_lane(&self, peer: Peer, called_by: Option<Lanes>) -> Option<Lane> {
        if self.is_rank(peer) {
            return route::choose(self, peer, None);
        }
        let lane = self.state(peer)?.lane.or_else(|| route::choose(self, peer, called_by))?;
        Some(*self.entry(peer)?.state.lane.get_or_insert(lane))
    }

    /// Our first message to `peer`, of `room` bytes at most. It has our address, and proves the peer's key. A caller's
    /// purpose is `Request`, and `MAX_HANDSHAKE` is always room enough. If both call at once, the transport settles that.
    pub fn greet(&self, peer: Peer, greeting: Greeting, room: usize) -> Option<HandshakeMessage> {
        let nonce = sys::nonce().ok()?;
        self.entry(peer)?.greet(peer, greeting, nonce, room)
    }

    /// Who has sent such a message by one of `lanes`, if it is authentic. It may be a new peer.
    pub fn hear(&self, lanes: Lanes, message: &mut [u8]) -> Result<(Peer, Greeting), Denied> {
        let (greeting, body) = Greeting::split(message).map_err(|_| Denied::Unauthenticated)?;
        let peer = self.connections(greeting.number).hear(greeting, body)?;
        self.keep_to(lanes, peer).map(|peer| (peer, greeting))
    }

    /// The same, for the offer of a handshake.
    pub fn admit(&self, lanes: Lanes, number: Peer, offer: &[u8]) -> Result<Peer, Denied> {
        let offer = Offer::parse(offer).map_err(|_| Denied::Unauthenticated)?;
        let peer = self.connections(number).admit(number, offer)?;
        self.keep_to(lanes, peer)
    }

    /// A peer has one lane. If another could report its loss, that would end requests whose buffers a card still has.
    fn keep_to(&self, lanes: Lanes, peer: Peer) -> Result<Peer, Denied> {
        if self.settle_lane(peer, Some(lanes)).is_some_and(|lane| lanes.intersects(lane.flags())) {
            return Ok(peer);
        }
        let mut connections = self.connections(peer);
        let state = connections.get(peer).map(|entry| entry.state);
        if state.is_some_and(|state| state.endpoints == 0 && state.lane.is_none()) {
            connections.remove(peer);
        }
        Err(Denied::Unauthenticated)
    }

    pub fn role(&self, peer: Peer) -> &'static str {
        if self.is_rank(peer) { "rank" } else { "endpoint" }
    }

    /// Such as `rank 3`, or `endpoint 7`. A rank of an MPI's has its number there.
    pub fn name(&self, peer: Peer) -> String {
        match self.contact(peer).header {
            AddressHeader { ranks, rank, .. } if ranks != 0 && rank != u32::MAX => {
                format!("rank {rank}")
            }
            _ => format!("{} {peer}", self.role(peer)),
        }
    }
}
