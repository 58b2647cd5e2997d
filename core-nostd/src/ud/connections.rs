//! The table of connections: starting and ending them, and their timers.

use super::congestion::RoundTrip;
use super::endpoint::{Endpoint, Fate, Notes, Segment, link};
use super::handshake::Phase;
use super::introduce::Extra;
use super::room::Room;
use super::timers::Timers;
use super::{Counters, Options};
use crate::engine::Fault;
use crate::table::{Full, List, NONE, PeerMap, Slab, Stash, Storage, walk};
use crate::wire::{Datagram, Selective};
use crate::{Nanos, Peer};
use core::hash::{Hash, Hasher};

/// A peer is never given up before this many tries, in case it was we who stood still.
const LEAST_TRIES: u8 = 3;
/// How often a close packet is repeated once all before it has been acknowledged. The last
/// acknowledgement can always be lost, and its sender gone.
const CLOSE_PACKET_TRIES: u8 = 8;
/// Data is repeated at least this often before its path is taken for blocked.
const DATA_TRIES: u8 = 8;

/// The payloads that are kept, for all peers.
pub(super) struct Store<S: Storage> {
    pub segments: Slab<Segment, S::Requests<Segment>>,
    pub stash: Stash<S>,
}

impl<S: Storage> Store<S> {
    pub fn discard(&mut self, list: &mut List, index: u32) {
        list.remove(&mut self.segments.entries, index, link);
        self.stash.release(&mut self.segments[index].bytes);
        self.segments.free(index);
    }

    /// The indices of a list from `first` on.
    pub fn walk(&self, first: u32) -> impl Iterator<Item = u32> {
        walk(first, |index| self.segments[index].link.next)
    }
}

pub(super) struct Connections<S: Storage> {
    pub options: Options,
    pub endpoints: PeerMap<Endpoint, S>,
    pub extras: PeerMap<Extra, S>,
    pub store: Store<S>,
    /// What a datagram that must wait has to leave free in the store.
    pub headroom: Room,
    timers: Timers<S>,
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

    pub fn expect(&mut self, now: Nanos, peer: Peer) {
        if let Ok(endpoint) = self.connect(now, peer) {
            endpoint.notes |= Notes::WANTED;
            self.set_alarm(peer);
        }
    }

    pub fn reconnect(&mut self, now: Nanos, peer: Peer) -> bool {
        let over = |endpoint: &&mut Endpoint| {
            endpoint.phase == Phase::Closed && endpoint.unreported.is_none()
        };
        let Some(endpoint) = self.endpoints.get_mut(peer).filter(over) else { return false };
        endpoint.renew(endpoint.ours.saturating_add(1), now);
        self.mark_ready(peer);
        self.connect(now, peer).is_ok()
    }

    /// Ends a connection. What has come in order is still delivered, and then the loss reported.
    pub fn end(&mut self, peer: Peer, fault: Fault) {
        let Some(endpoint) = self.endpoints.get_mut(peer) else { return };
        // Once we are leaving, it is no surprise that the peer does not stay for the last word.
        let fault = if endpoint.phase == Phase::Closing
            && endpoint.next.after(endpoint.oldest) <= 1
            && endpoint.unsent == NONE
        {
            Fault::Left
        } else {
            fault
        };
        // A close packet has the last segment to itself.
        let only_close_packet = endpoint.notes.contains(Notes::LEAVING)
            && endpoint.outgoing.head == endpoint.outgoing.tail;
        if !endpoint.outgoing.is_empty() && !only_close_packet {
            endpoint.notes |= Notes::UNDELIVERED;
        }
        // The peer may have opened on our request. That pair must never open here, short of its start.
        endpoint.ours = endpoint.ours.saturating_add((endpoint.phase == Phase::Connecting).into());
        (endpoint.phase, endpoint.unreported) = (Phase::Closed, Some(fault));
        (endpoint.unsent, endpoint.unsent_bytes, endpoint.oldest) = (NONE, 0, endpoint.next);
        while let Some(head) = endpoint.outgoing.first() {
            self.store.discard(&mut endpoint.outgoing, head);
        }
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
        if let Some(endpoint) =
            self.endpoints.get_mut(peer).filter(|endpoint| !endpoint.notes.contains(Notes::READY))
        {
            endpoint.notes |= Notes::READY;
            endpoint.next_ready = core::mem::replace(&mut self.ready, peer.0);
        }
    }

    pub fn has_news(&self) -> bool {
        self.ready != NONE
    }

    pub fn deadline(&self) -> Nanos {
        if self.sending.0 == NONE { self.timers.first().0 } else { Nanos(0) }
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
        let give_up = if endpoint.unanswered >= LEAST_TRIES {
            endpoint.heard + self.options.timeout
        } else {
            Nanos::NEVER
        };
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
        let Some(endpoint) =
            self.endpoints.get(peer).filter(|endpoint| self.alarm(endpoint) <= now)
        else {
            return;
        };
        let ping = endpoint.is_live() && self.ping_at(endpoint) <= now;
        let Some(endpoint) = self.endpoints.get_mut(peer) else { return };
        let last_word = endpoint.notes.contains(Notes::LEAVING)
            && endpoint.outgoing.head == endpoint.outgoing.tail;
        let silent =
            endpoint.unanswered >= LEAST_TRIES && now - endpoint.heard >= self.options.timeout;
        // A path that carries pings but no data, as when its MTU is less than both ends believe.
        let blocked = endpoint.is_live()
            && endpoint.retries >= DATA_TRIES
            && now - endpoint.advanced >= self.options.timeout;
        if silent
            || blocked
            || last_word
                && endpoint.unanswered >= CLOSE_PACKET_TRIES
                && now - endpoint.heard >= Nanos::millis(2_000)
        {
            let fault = if endpoint.phase == Phase::Connecting {
                Fault::Unreachable
            } else {
                Fault::Silent
            };
            return self.end(peer, fault);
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

    pub fn fingerprint(&self, peer: Peer, hasher: &mut impl Hasher) {
        let Some(endpoint) = self.endpoints.get(peer) else { return };
        endpoint.hash(hasher);
        for index in
            self.store.walk(endpoint.outgoing.head).chain(self.store.walk(endpoint.held.head))
        {
            let Segment { bytes, number, stamp, fate, .. } = self.store.segments[index];
            (bytes.len(), number, stamp, fate).hash(hasher);
        }
    }
}
