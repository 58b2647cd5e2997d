//! Choosing each peer's transport, waiting on the transports, and ending their connections.

use super::list::AnyTransport;
use super::network::Network;
use super::opened::Opened;
use super::shm::Shm;
use crate::sys::poller::{Source, Token};
use crate::sys::signal::Nudge;
use crate::{Result, sys};
use sinew_base::transport::{Description, Loss, Transport, WorkerContext, route};
use sinew_core::memory::Kind;
use sinew_core::proto::KindTables;
use sinew_core::route::Lane;
use sinew_core::wire::ClosePacket;
use sinew_core::{Nanos, Peer};
use std::sync::Arc;

/// While a worker is busy, it asks for its sockets' events this often.
const EVENTS_EVERY: Nanos = Nanos::millis(10);
/// A caller that polls without waiting asks this often, unless all its peers are ranks on this node.
const EVENTS_WHEN_IDLE: Nanos = Nanos::micros(10);

#[doc(hidden)]
pub struct Transports {
    pub context: Arc<WorkerContext>,
    /// The lane to each peer that has been used, and to each rank.
    pub routes: Vec<Option<Lane>>,
    pub shm: Shm,
    pub network: Network,
    /// The protocols of the network's lanes, for each kind of memory.
    pub(super) tables: [Option<Box<KindTables>>; Lane::COUNT],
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
    pub is_batching: bool,
    pub(super) polls: u8,
    events_polled_at: Nanos,
    /// How often there has been an event.
    pub event_count: u64,
}

impl Transports {
    /// The context must have its address table.
    pub fn new(context: Arc<WorkerContext>, opened: Opened) -> Result<Transports> {
        let routes = Vec::from_iter(context.address_table().peers().map(|peer| context.lane(peer)));
        let on_shm = routes.iter().filter(|&&lane| lane == Some(Lane::Shm)).count();
        let mut lanes = Transports {
            shm: Shm::new(context.clone(), opened.listener, opened.segment, on_shm)?,
            network: opened.network,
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
        // Grown a rank at a time, its table would have room for up to twice as many.
        lanes.shm.add(Peer(routes.len() as u32 - 1), false);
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
        if !lane.is_connected() && !self.has_warned_of_card {
            let (context, ours) = (&self.context, self.context.unopened.lock().1.clone());
            let has_card_to_spare = !lane.is_card() && context.rails.get().is_some();
            let trouble =
                ours.or_else(|| has_card_to_spare.then(|| route::card_trouble(context, peer))?);
            self.has_warned_of_card = trouble.is_some();
            let speaks = |_: &_| !context.is_rank(peer) || context.is_first_here();
            if let Some(trouble) = trouble.filter(speaks) {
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
        self.ready_lane(peer).or_else(|| self.context.state(peer)?.lane)
    }

    /// The lane to `peer`, if it has been used.
    #[inline(always)]
    pub(super) fn ready_lane(&self, peer: Peer) -> Option<Lane> {
        self.routes.get(peer.index()).copied().flatten()
    }

    /// The name of the lane to `peer`.
    pub fn name(&self, peer: Peer) -> &'static str {
        if peer == self.context.me { "self" } else { self.lane(peer).map_or("none", Lane::name) }
    }

    /// Asks the transport of `peer`, if it has one.
    pub fn with<T>(&mut self, peer: Peer, ask: impl FnOnce(&mut dyn Transport) -> T) -> Option<T> {
        match self.ready_lane(peer).or_else(|| self.route(peer).ok()?)? {
            Lane::Shm => Some(ask(&mut self.shm)),
            lane => Some(ask(&mut **self.network.activate(lane)?)),
        }
    }

    pub fn retransmitted(&self, peer: Peer) -> u64 {
        let transport = self.lane(peer).and_then(|lane| self.network.get(lane));
        transport.map_or(0, |transport| transport.retransmitted(peer))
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
                Some(lane) => _ = self.network.activate(lane).map(|mut it| it.event(number)),
                None if source == Source::NUDGE => _ = self.context.nudge.get().map(Nudge::take),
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
        self.shm.tend_queues(now);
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
    fn end_batch(&mut self) {
        (self.is_batching, self.burst) = (false, None);
        self.network.each_used(|transport| transport.flush());
    }

    /// Asks every peer to wake us, and returns how long it is safe to sleep. Poll once more before sleeping, and call
    /// [`Transports::disarm`] after. Unless the sleep is `inside` a call of ours, the application may stay away, so the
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
        let ranks = self.context.address_table().peers();
        let ranks = Vec::from_iter(ranks.filter_map(|rank| Some((rank, self.ready_lane(rank)?))));
        let mut is_done = true;
        for &(rank, lane) in &ranks {
            is_done &= self.network.get(lane).is_none_or(|mut it| it.close(rank, packet));
        }
        self.network.lock().is_stopped = is_done;
        if !is_done {
            self.network.warm();
            return false;
        }
        for (lane, summary) in self.summary() {
            self.context.log.info(format_args!("{}: {summary}", lane.name()));
        }
        for loss in &self.losses {
            loss.warn_of_undelivered(&self.context);
        }
        for (rank, _) in ranks.into_iter().filter(|rank| rank.1 == Lane::Shm) {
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
        for loss in self.losses.extract_if(.., |loss| loss.peer == peer) {
            loss.warn_of_undelivered(&self.context);
        }
        self.abort(peer);
        if self.lane(peer).is_some() {
            self.with(peer, |transport| transport.forget(peer));
            self.routes[peer.index()] = None;
        }
        self.context.connections(peer).remove(peer);
    }
}
