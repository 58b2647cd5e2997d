//! The lanes of one worker, joined into the core's [`Fabric`].

pub(crate) mod bindings;
pub(crate) mod card;
mod context;
pub(crate) mod devices;
mod guests;
mod listeners;
mod loss;
pub(crate) mod net;
mod offload;
pub(crate) mod route;
pub(crate) mod shm;

pub(crate) use context::{Contact, WorkerContext};
pub(crate) use listeners::{Listeners, Reach};
pub(crate) use loss::Loss;

use crate::sys;
use crate::sys::poller::{Source, Token};
use crate::sys::signal::Nudge;
use crate::{Counters, Result};
use bindings::Bindings;
use card::{Card, Hardware, Pins};
use net::Net;
use shm::Shm;
use sinew_core::access::{Key, Rights, Window};
use sinew_core::engine::{Carry, Fabric, Fault, Inbox, Part, Transfer};
use sinew_core::memory::{ReceiveBuffer, Segment, SendBuffer};
use sinew_core::proto::Table;
use sinew_core::ring::ClaimState;
use sinew_core::route::Lane;
use sinew_core::table::Handle;
use sinew_core::wire::{ClosePacket, Header, Region};
use sinew_core::{Nanos, Peer};
use std::collections::BTreeMap;
use std::sync::Arc;

/// While a worker is busy, it looks at its sockets this often.
const EVENTS_EVERY: Nanos = Nanos::millis(10);
/// A caller that polls without waiting looks this often, unless all its peers are ranks on this node.
const PEEK_EVERY: Nanos = Nanos::micros(10);
/// The network is polled this many times after it was last of use. Then it is left to the looks,
/// so that idle sockets cost shared memory nothing.
const HEAT: u32 = 256;

pub(crate) struct Lanes {
    pub context: Arc<WorkerContext>,
    /// The lane to each peer, if there is one.
    pub routes: Vec<Option<Lane>>,
    pub shm: Shm,
    pub net: Option<Net>,
    /// The sockets and queues of lanes that nobody has needed yet.
    bindings: Bindings,
    spare_card: Option<Hardware>,
    /// Whether any socket's lane runs, and any card's. A card is polled always, as that is cheap.
    has_sockets: bool,
    has_card: bool,
    pub pins: Pins,
    /// What the providers that offload have done, by name.
    pub offloaded: BTreeMap<&'static str, Counters>,
    /// Whether a team has found that multicast is not delivered.
    pub is_deaf: bool,
    /// Whether it has been said that a card is of no use.
    warned: bool,
    /// Events that are for the driver's listeners and calls, and when it wants one of the timer's.
    pub knocks: Vec<Token>,
    pub reminder: Nanos,
    /// Whether a connection to a guest is being closed.
    pub parting: bool,
    pub net_tables: net::Tables,
    /// In the order that the engine was told of them.
    pub losses: Vec<Loss>,
    /// Peers with no lane that have been asked for since the last poll.
    unreachable: Vec<Peer>,
    heat: u32,
    /// Whether the caller is going to wait for the send that it is starting.
    pub may_hold: bool,
    /// The peer of the last network packet, if there has been no poll since, and whether any is held.
    burst: Option<Peer>,
    holding: bool,
    closing: bool,
    polls: u8,
    events_polled_at: Nanos,
    /// How many looks have found an event.
    pub event_count: u64,
}

impl Lanes {
    pub fn new(context: WorkerContext, listeners: Listeners) -> Result<Lanes> {
        let context = Arc::new(context);
        let routes: Vec<_> =
            context.address_table.peers().map(|peer| route::choose(&context, peer)).collect();
        let mut lanes = Lanes {
            shm: Shm::new(context.clone(), listeners.shm, &routes)?,
            net: None,
            bindings: listeners.bindings,
            spare_card: listeners.card,
            has_sockets: false,
            has_card: false,
            pins: Pins::default(),
            offloaded: BTreeMap::new(),
            is_deaf: false,
            warned: false,
            knocks: Vec::new(),
            reminder: Nanos::NEVER,
            parting: false,
            net_tables: net::Tables::new(&context),
            context,
            routes,
            losses: Vec::new(),
            unreachable: Vec::new(),
            heat: 0,
            may_hold: false,
            burst: None,
            holding: false,
            closing: false,
            polls: 0,
            events_polled_at: sys::now(),
            event_count: 0,
        };
        let routes = lanes.routes.clone();
        lanes.start(&routes)?;
        lanes.context.clone().address_table.peers().for_each(|peer| lanes.warn_of_card(peer));
        Ok(lanes)
    }

    /// Starts those of these lanes that do not run yet.
    fn start(&mut self, wanted: &[Option<Lane>]) -> Result<()> {
        let wants = |test: fn(Lane) -> bool| wanted.iter().flatten().copied().any(test);
        if !wants(|lane| lane != Lane::Shm) {
            return Ok(());
        }
        let [udp, tcp] = [Lane::Udp, Lane::Tcp].map(|lane| {
            if wanted.contains(&Some(lane)) { self.bindings.take(lane) } else { Vec::new() }
        });
        let card = self.spare_card.take_if(|_| wants(Lane::is_card)).map(|hardware| {
            Card::new(&self.context, hardware, &self.routes[..self.context.address_table.len()])
        });
        (self.has_sockets, self.has_card) =
            (self.has_sockets | !udp.is_empty() | !tcp.is_empty(), self.has_card | card.is_some());
        self.net.get_or_insert_with(Net::default).start(&self.context, udp, tcp, card)
    }

    /// Makes sure of one more poll of the sockets.
    fn warm(&mut self) {
        self.heat = self.heat.max(self.has_sockets.into());
    }

    /// The name of the lane that leads to `peer`.
    pub fn name(&self, peer: Peer) -> &'static str {
        if peer == self.context.me {
            "self"
        } else {
            self.routes.get(peer.index()).copied().flatten().map_or("none", Lane::name)
        }
    }

    pub fn remind_at(&mut self, time: Nanos) {
        self.reminder = self.reminder.min(time);
    }

    /// When a look is next needed if no event comes.
    pub fn deadline(&self) -> Nanos {
        self.reminder.min(self.net.as_ref().map_or(Nanos::NEVER, |net| net.visit().deadline()))
    }

    /// Handles the sockets' events, waiting up to `timeout` for one. Returns whether any came.
    pub fn poll_events(&mut self, mut timeout: Nanos) -> bool {
        if timeout > Nanos(0) {
            timeout = timeout.min(self.deadline() - sys::now());
            self.warm();
        }
        let progressed = self.context.poller.wait(timeout, |token| match (token.0, &self.net) {
            (Source::Door | Source::Talk, _) => self.knocks.push(token),
            (Source::Nudge, _) => self.context.nudge.get().into_iter().for_each(Nudge::take),
            (Source::Timer, _) => self.heat = self.heat.max(self.has_sockets.into()),
            (Source::ShmListener | Source::ShmStranger | Source::ShmPeer, _) | (_, None) => {
                self.shm.event(token)
            }
            (Source::Card, Some(net)) => net.visit().event(token),
            (_, Some(net)) => {
                net.visit().event(token);
                self.heat = HEAT;
            }
        });
        if self.net.as_ref().is_some_and(Net::take_news) && self.has_sockets {
            self.heat = HEAT;
        }
        (self.events_polled_at, self.event_count) =
            (sys::now(), self.event_count + u64::from(progressed));
        if self.events_polled_at >= self.reminder {
            self.reminder = Nanos::NEVER;
            self.knocks.push(Token(Source::Timer, 0));
        }
        self.shm.rest_idle_rings(self.events_polled_at);
        self.shm.notice_hidden_deaths(self.events_polled_at);
        progressed
    }

    #[inline]
    pub fn are_events_due(&self) -> bool {
        sys::roughly_now() - self.events_polled_at >= EVENTS_EVERY
    }

    /// Looks at the sockets if that has not been done lately.
    #[inline]
    pub fn poll_events_if_due(&mut self) {
        if self.are_events_due() {
            self.poll_events(Nanos(0));
        }
    }

    /// As [`Lanes::poll_events_if_due`], for a caller that has found nothing and will not wait.
    pub fn peek(&mut self) {
        match self.has_sockets
            || self.routes.len() != self.context.address_table.len()
            || self.routes.len() == 1
        {
            true => self.peek_always(),
            false => self.poll_events_if_due(),
        }
    }

    /// The same, whoever the peers are.
    pub fn peek_always(&mut self) {
        if sys::now() - self.events_polled_at >= PEEK_EVERY {
            self.poll_events(Nanos(0));
        }
    }

    /// Sends the packets that were held for company.
    #[inline]
    pub fn release(&mut self) {
        if self.holding {
            self.flush_held();
        }
    }

    #[cold]
    fn flush_held(&mut self) {
        (self.holding, self.burst) = (false, None);
        self.net.iter().for_each(|net| net.visit().flush());
    }

    /// Asks every peer to wake us, and returns how long it is safe to sleep. Poll once more before
    /// sleeping, and call [`Lanes::disarm`] after. Unless the sleep is `inside` a call of ours, the
    /// application may stay away, so the thread goes on speaking for it.
    pub fn arm(&mut self, inside: bool) -> Nanos {
        if let Some(net) = &self.net {
            let mut sockets = net.visit();
            sockets.watched = inside;
            sockets.card.iter_mut().for_each(Card::arm);
        }
        self.warm();
        // No event says that a peer's kernel has had our last bytes.
        self.shm.arm().min(if self.closing || self.parting {
            Nanos::millis(1)
        } else {
            Nanos::NEVER
        })
    }

    pub fn disarm(&mut self) {
        self.net.iter().for_each(|net| net.visit().watched = false);
        self.shm.disarm();
    }

    /// Tells the peers that we leave on purpose. Call it, and poll, until it returns `true`.
    pub fn send_close(&mut self, close_packet: ClosePacket) -> bool {
        self.closing = true;
        if let Some(net) = &self.net {
            let mut sockets = net.visit();
            if !sockets.close(close_packet) {
                self.heat = HEAT;
                return false;
            }
            sockets.counts().into_iter().for_each(|(lane, counts)| {
                self.context.log.info(format_args!("{}: {counts}", lane.name()))
            });
        }
        self.losses.iter().for_each(|loss| self.warn_of_undelivered(loss));
        self.shm.send_close(close_packet);
        true
    }

    /// Notes a use of the network. Returns the lane, unless no lane leads to `peer`.
    fn afar(&mut self, peer: Peer) -> Option<(Lane, &Net)> {
        let found = self.routes[peer.index()].zip(self.net.as_ref());
        if found.is_none_or(|(lane, _)| !lane.is_card()) {
            self.heat = HEAT;
        }
        if found.is_none() && !self.unreachable.contains(&peer) {
            self.unreachable.push(peer);
        }
        found
    }

    #[inline(never)]
    fn send_afar<H: Header>(
        &mut self,
        to: Peer,
        header: &H,
        payload: SendBuffer,
        carry: Carry,
    ) -> bool {
        // The first packet of a burst goes at once. Those behind it share a system call.
        let hold = self.may_hold && self.has_sockets && self.burst.replace(to) == Some(to);
        self.holding |= hold;
        self.afar(to)
            .is_some_and(|(lane, net)| net.visit().send(lane, to, header, payload, carry, hold))
    }

    #[inline(never)]
    fn expect_afar(&mut self, from: Peer) {
        self.afar(from).inspect(|(lane, net)| net.visit().expect(*lane, from));
    }

    #[inline(never)]
    fn poll_afar(&mut self, inbox: &mut impl Inbox) {
        let known = self.losses.len();
        (self.heat, self.burst, self.holding) = (self.heat - 1, None, false);
        for peer in self.unreachable.drain(..) {
            inbox.lost(peer, Fault::Unreachable);
            self.losses.push(Loss::new(
                peer,
                Fault::Unreachable,
                route::explain(&self.context, peer, None),
            ));
        }
        if self.net.as_ref().is_some_and(|net| !net.visit().polls_directly()) {
            self.poll_events(Nanos(0));
        }
        let inbox = &mut net::routed::Routed(inbox, &self.routes);
        self.net.iter().for_each(|net| net.visit().poll(inbox, &mut self.losses));
        self.log_losses(known);
    }

    #[inline(never)]
    fn poll_card(&mut self, inbox: &mut impl Inbox) {
        let known = self.losses.len();
        let progressed =
            self.net.as_ref().is_some_and(|net| net.visit().poll_card(inbox, &mut self.losses));
        if progressed || self.polls == 0 {
            self.pins.sweep(inbox);
            // On DC a lost peer could still read a `Buffer` that had been announced to it.
            (self.losses.len() > known).then(|| self.shm.heap.unpin_all());
            self.log_losses(known);
        }
    }

    fn log_losses(&self, known: usize) {
        for Loss { peer, fault, detail, .. } in &self.losses[known..] {
            self.context.log.info(format_args!("{} {fault}: {detail}", self.context.name(*peer)));
        }
    }

    /// A send ends before its data is acknowledged, so no call may be left to report that it was lost.
    fn warn_of_undelivered(&self, loss: &Loss) {
        if loss.undelivered.take() {
            let (name, Loss { fault, detail, .. }) = (self.context.name(loss.peer), loss);
            match (self.context.is_rank(loss.peer), fault) {
                (false, Fault::Died | Fault::Restarted | Fault::Gone) => self
                    .context
                    .log
                    .warn(format_args!("{name} ended or closed by force, and may lack messages")),
                _ => self
                    .context
                    .log
                    .warn(format_args!("{name} {fault}, and may lack messages: {detail}")),
            }
        }
    }
}

// SAFETY: only a card keeps a buffer beyond a call, and it lets go before its transfer or its peer is reported.
unsafe impl Fabric for Lanes {
    #[inline]
    fn send<H: Header>(&mut self, to: Peer, header: &H, payload: SendBuffer, carry: Carry) -> bool {
        match self.routes[to.index()] {
            Some(Lane::Shm) => self.shm.send(to, header, payload, carry),
            _ => self.send_afar(to, header, payload, carry),
        }
    }

    #[inline(always)]
    fn send_bytes<H: Header>(
        &mut self,
        to: Peer,
        header: &H,
        payload: &[u8],
        carry: Carry,
    ) -> bool {
        self.shm.send_bytes(to, header, payload, carry)
    }

    #[inline(always)]
    fn poll(&mut self, inbox: &mut impl Inbox) {
        self.polls = self.polls.wrapping_add(1);
        if self.polls == 0 {
            self.poll_events_if_due();
        }
        self.shm.poll(inbox, &mut self.losses);
        if self.heat > 0 {
            self.poll_afar(inbox);
        }
        if self.has_card {
            self.poll_card(inbox);
        }
    }

    #[inline]
    fn table(&mut self, to: Peer, data: &SendBuffer) -> &Table {
        match self.routes[to.index()] {
            Some(Lane::Shm) => self.shm.table(to, data),
            Some(Lane::Udp) => &self.net_tables.udp,
            Some(lane) if lane.is_card() => self.card_table(lane, to, data),
            _ => &self.net_tables.tcp,
        }
    }

    #[inline(always)]
    fn expect(&mut self, from: Peer) {
        match self.routes[from.index()] {
            Some(Lane::Shm) => self.shm.expect(from),
            _ => self.expect_afar(from),
        }
    }

    fn wake(&mut self, peer: Peer) {
        self.shm.wake(peer);
    }

    fn share(&mut self, peer: Peer, key: Key, memory: Segment, rights: Rights) -> Option<Window> {
        let lane = self.routes[peer.index()]?;
        (lane == Lane::Shm).then(|| self.shm.share(peer, key));
        lane.is_connected().then(|| self.pins.share(&self.context, peer, key, memory, rights))?
    }

    fn expose(&mut self, peer: Peer, request: Handle, buffer: &SendBuffer) -> Option<Region> {
        match self.routes[peer.index()]? {
            Lane::Shm => self.shm.expose(peer, buffer),
            lane if lane.is_connected() => self.expose_to_card(peer, request, buffer),
            _ => None,
        }
    }

    #[inline]
    fn transfer(&mut self, peer: Peer, request: Handle, transfer: Transfer) -> bool {
        self.routes[peer.index()].is_some_and(Lane::is_connected)
            && self.offload(peer, request, transfer)
    }

    fn read(&mut self, peer: Peer, parts: &[Part<ReceiveBuffer>]) -> bool {
        // A process id is reused once its owner is gone, so we must have looked recently.
        self.poll_events_if_due();
        self.routes[peer.index()] == Some(Lane::Shm) && self.shm.read(peer, parts)
    }

    fn leads(&self, peer: Peer) -> Option<bool> {
        self.context.leads_guest(peer)
    }

    fn offer(&mut self, sender: Peer, slot: u32) -> Option<u32> {
        (self.routes[sender.index()] == Some(Lane::Shm)).then(|| self.shm.offer(sender, slot))?
    }

    fn offer_state(&mut self, sender: Peer, ticket: u32, withdraw: bool) -> ClaimState {
        self.shm.offer_state(sender, ticket, withdraw)
    }

    fn write(&mut self, receiver: Peer, parts: &[Part<SendBuffer>]) {
        self.poll_events_if_due();
        (self.routes[receiver.index()] == Some(Lane::Shm)).then(|| self.shm.write(receiver, parts));
    }
}
