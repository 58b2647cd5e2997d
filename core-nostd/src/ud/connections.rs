//! The table of connections: starting and ending them, and their timers.

use super::congestion::RoundTrip;
use super::endpoint::{Endpoint, Fate, Notes, Segment};
use super::handshake::Phase;
use super::introduce::Extra;
use super::room::Room;
use super::timers::Timers;
use super::{Counters, Options};
use crate::engine::Fault;
use crate::table::{Full, List, NONE, PeerMap, Slab, Stash, Storage};
use crate::wire::{Datagram, Selective};
use crate::{Nanos, Peer};

/// A peer is never given up before this many tries, in case it was we who stood still.
const LEAST_TRIES: u8 = 3;
/// How often a close packet is repeated once all before it has been acknowledged. The last
/// acknowledgement can always be lost, and its sender gone.
const CLOSE_PACKET_TRIES: u8 = 8;
/// Data is repeated at least this often before its path is taken for blocked.
const DATA_TRIES: u8 = 8;

/// The payloads that are kept, for all peers.
pub(super) struct Store<S: Storage> {
    pub segments: Slab<Segment, S>,
    pub stash: Stash<S>,
}

impl<S: Storage> Store<S> {
    /// Frees the first segment of a list, and returns whether there was one.
    pub fn discard(&mut self, list: &mut List) -> bool {
        let Some(index) = self.segments.pop(list) else { return false };
        self.stash.release(&mut self.segments[index].bytes);
        self.segments.free(index);
        true
    }
}

pub(super) struct Connections<S: Storage> {
    pub options: Options,
    pub endpoints: PeerMap<Endpoint, S>,
    pub extras: PeerMap<Extra, S>,
    pub store: Store<S>,
    /// What a datagram that must wait has to leave free in the store.
    pub headroom: Room,
    pub timers: Timers<S>,
    /// The chains of endpoints that have something to send, and something for the inbox.
    pub sending: (u32, u32),
    pub ready: u32,
    /// Answers to datagrams of no connection. More than fit are left to be asked for again.
    pub resets: heapless::Deque<(Peer, Datagram), 8>,
    pub round_trip: RoundTrip,
    pub counters: Counters,
}

impl<S: Storage> Connections<S> {
    pub fn new(mut options: Options) -> Self {
        options.incarnation = options.incarnation.max(1);
        options.window = options.window.clamp(1, Selective::SPAN);
        Connections {
            options,
            endpoints: PeerMap::default(),
            extras: PeerMap::default(),
            store: Store { segments: Slab::new(), stash: Stash::new() },
            headroom: Room::default(),
            timers: Timers::new(),
            sending: (NONE, NONE),
            ready: NONE,
            resets: heapless::Deque::new(),
            round_trip: RoundTrip::default(),
            counters: Counters::default(),
        }
    }

    pub fn endpoint(&mut self, now: Nanos, peer: Peer) -> Result<&mut Endpoint, Full> {
        if self.endpoints.get(peer).is_none() {
            self.timers.add(peer)?;
        }
        self.endpoints.entry(peer, || Endpoint::new(self.options.incarnation, now))
    }

    /// Starts the handshake, if nothing has been said yet.
    pub fn connect(&mut self, now: Nanos, peer: Peer) -> Result<&mut Endpoint, Full> {
        let endpoint = self.endpoint(now, peer)?;
        if endpoint.phase == Phase::Idle {
            (endpoint.phase, endpoint.heard) = (Phase::Connecting, now);
            self.schedule(peer, Notes::PROBE);
        }
        self.endpoint(now, peer)
    }

    /// Ends a connection. What has come in order is still delivered, and then the loss reported.
    pub fn end(&mut self, peer: Peer, fault: Fault) {
        let Some(endpoint) = self.endpoints.get_mut(peer) else { return };
        // Once we are leaving, it is no surprise that the peer does not stay for the last word.
        let is_last = endpoint.next.after(endpoint.oldest) <= 1 && endpoint.unsent == NONE;
        let fault = if endpoint.phase == Phase::Closing && is_last { Fault::Left } else { fault };
        if !endpoint.outgoing.is_empty() && !endpoint.is_at_close_packet() {
            endpoint.notes |= Notes::UNDELIVERED;
        }
        // The peer may have opened on our request. That pair must never open here, short of its start.
        endpoint.ours = endpoint.ours.saturating_add((endpoint.phase == Phase::Connecting).into());
        (endpoint.phase, endpoint.unreported) = (Phase::Closed, Some(fault));
        (endpoint.unsent, endpoint.unsent_bytes, endpoint.oldest) = (NONE, 0, endpoint.next);
        while self.store.discard(&mut endpoint.outgoing) {}
        self.mark_ready(peer);
    }

    /// Has `transmit` look at the endpoint, and do as `notes` say.
    pub fn schedule(&mut self, peer: Peer, notes: Notes) {
        let Some(endpoint) = self.endpoints.get_mut(peer) else { return };
        let chained = endpoint.notes.contains(Notes::SENDING);
        endpoint.notes |= notes | Notes::SENDING;
        if chained {
            return;
        }
        endpoint.next_sending = NONE;
        match self.endpoints.get_mut(Peer(self.sending.1)) {
            Some(last) => last.next_sending = peer.0,
            None => self.sending.0 = peer.0,
        }
        self.sending.1 = peer.0;
    }

    pub fn mark_ready(&mut self, peer: Peer) {
        let Some(endpoint) = self.endpoints.get_mut(peer) else { return };
        if !endpoint.notes.contains(Notes::READY) {
            endpoint.notes |= Notes::READY;
            endpoint.next_ready = core::mem::replace(&mut self.ready, peer.0);
        }
    }

    /// When the next ping is due. A quiet peer is asked after a quarter of the time-out, sooner if
    /// it is waited for, and then often enough that a few losses do not matter.
    fn ping_at(&self, endpoint: &Endpoint) -> Nanos {
        let longest =
            Nanos::millis(if endpoint.notes.contains(Notes::WANTED) { 1_000 } else { 60_000 });
        let quiet = Nanos(self.options.timeout.0 / 4).min(longest);
        (endpoint.heard + quiet)
            .max(endpoint.pinged + Nanos(self.options.timeout.0 / 16).clamp(Nanos(1), longest))
    }

    fn alarm(&self, endpoint: &Endpoint) -> Nanos {
        let has_tried = endpoint.unanswered >= LEAST_TRIES;
        let give_up = if has_tried { endpoint.heard + self.options.timeout } else { Nanos::NEVER };
        match endpoint.phase {
            Phase::Idle | Phase::Closed => Nanos::NEVER,
            Phase::Connecting => endpoint.retry_at.min(give_up),
            Phase::Open | Phase::Closing => {
                endpoint.retry_at.min(give_up).min(endpoint.ack_at).min(self.ping_at(endpoint))
            }
        }
    }

    pub fn set_alarm(&mut self, peer: Peer) {
        if let Some(endpoint) = self.endpoints.get(peer) {
            self.timers.hasten(peer, self.alarm(endpoint));
        }
    }

    pub fn expire(&mut self, now: Nanos) {
        while let (time, peer) = self.timers.first()
            && time <= now
            && time != Nanos::NEVER
        {
            self.ring(now, peer);
            let next =
                self.endpoints.get(peer).map_or(Nanos::NEVER, |endpoint| self.alarm(endpoint));
            self.timers.postpone_first(next.max(now + Nanos(1)));
        }
    }

    fn ring(&mut self, now: Nanos, peer: Peer) {
        let Some(endpoint) = self.endpoints.get(peer) else { return };
        if self.alarm(endpoint) > now {
            return;
        }
        let ping = endpoint.is_live() && self.ping_at(endpoint) <= now;
        let Some(endpoint) = self.endpoints.get_mut(peer) else { return };
        let (silence, timeout) = (now - endpoint.heard, self.options.timeout);
        let silent = endpoint.unanswered >= LEAST_TRIES && silence >= timeout;
        // A path that carries pings but no data, as when its MTU is less than both ends believe.
        let blocked = endpoint.retries >= DATA_TRIES && now - endpoint.advanced >= timeout;
        let has_left = endpoint.unanswered >= CLOSE_PACKET_TRIES && silence >= Nanos::millis(2_000);
        if silent || blocked && endpoint.is_live() || has_left && endpoint.is_at_close_packet() {
            let was_open = endpoint.phase != Phase::Connecting;
            return self.end(peer, if was_open { Fault::Silent } else { Fault::Unreachable });
        }
        let mut notes = Notes::empty();
        if endpoint.ack_at <= now {
            (notes, endpoint.ack_at) = (Notes::ACK, Nanos::NEVER);
        }
        if ping {
            (notes, endpoint.pinged) = (notes | Notes::PROBE, now);
        }
        if endpoint.retry_at <= now {
            (endpoint.retry_at, endpoint.retries) =
                (Nanos::NEVER, endpoint.retries.saturating_add(1));
            // Only the oldest goes again. The answer to it shows which others were lost.
            if endpoint.is_live() && endpoint.next != endpoint.oldest {
                self.store.segments[endpoint.outgoing.head].fate = Fate::Lost;
                notes |= Notes::REPAIR;
            } else if endpoint.phase == Phase::Connecting {
                notes |= Notes::PROBE;
            }
            // The first time-outs more often mean a busy peer than a full network.
            if endpoint.retries == 3 && endpoint.is_live() {
                endpoint.window.collapse();
            }
        }
        if notes.intersects(Notes::PROBE | Notes::REPAIR) {
            endpoint.unanswered = endpoint.unanswered.saturating_add(1);
        }
        self.schedule(peer, notes);
    }
}
