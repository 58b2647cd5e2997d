//! What all connections share, and how each is started, timed and ended.

use super::congestion::RoundTrip;
use super::endpoint::{Endpoint, Fate, Notes, Segment};
use super::handshake::Phase;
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

pub(super) type Endpoints<S> = PeerMap<Endpoint, S>;

/// What is counted or known of a peer beyond one connection.
#[derive(Clone, Copy, Default)]
pub(super) struct Extra {
    /// Of one that has been introduced: its number for us, and the key that we share.
    pub identity: Option<(Peer, u64)>,
    pub retransmitted: u64,
}

/// Our end of every connection. The endpoints are kept outside it, so that a method can borrow both.
pub(super) struct LocalEnd<S: Storage> {
    pub options: Options,
    pub extras: PeerMap<Extra, S>,
    /// The store: the payloads that are kept, for all peers.
    pub segments: Slab<Segment, S>,
    pub stash: Stash<S>,
    /// What a datagram that must wait has to leave free in the store.
    pub headroom: Room,
    pub timers: Timers<S>,
    /// The chains of endpoints that have something to send, and something for the inbox, newest first.
    pub sending: u32,
    pub ready: u32,
    /// Answers to datagrams of no connection. More than fit are left to be asked for again.
    pub resets: heapless::Deque<(Peer, Datagram), 8>,
    pub round_trip: RoundTrip,
    pub counters: Counters,
}

impl<S: Storage> LocalEnd<S> {
    pub fn new(mut options: Options) -> Self {
        options.incarnation = options.incarnation.max(1);
        options.window = options.window.clamp(1, Selective::SPAN);
        LocalEnd {
            options,
            extras: PeerMap::default(),
            segments: Slab::default(),
            stash: Stash::default(),
            headroom: Room::default(),
            timers: Timers(Default::default()),
            sending: NONE,
            ready: NONE,
            resets: heapless::Deque::new(),
            round_trip: RoundTrip::default(),
            counters: Counters::default(),
        }
    }

    /// Who we are to `peer`, and the key of our datagrams. `None` if we do not know it.
    #[inline]
    pub fn identity(&self, peer: Peer) -> Option<(Peer, u64)> {
        match peer.0 < self.options.peers {
            // Its own packets are trusted with addresses, so no datagram may pass for one.
            true => (peer != self.options.me).then_some((self.options.me, self.options.key)),
            false => self.extras.get(peer)?.identity,
        }
    }

    /// The peer's endpoint, which is made if it has none and there is room.
    pub fn endpoint<'a>(
        &mut self,
        all: &'a mut Endpoints<S>,
        peer: Peer,
        now: Nanos,
    ) -> Result<&'a mut Endpoint, Full> {
        let endpoint = all.entry(peer, || Endpoint::new(peer, self.options.incarnation, now))?;
        if endpoint.alarm == NONE {
            endpoint.alarm = self.timers.add(peer)?;
        }
        Ok(endpoint)
    }

    /// Starts the handshake, if nothing has been said yet.
    pub fn connect(&mut self, endpoint: &mut Endpoint, now: Nanos) {
        if endpoint.phase == Phase::Idle {
            (endpoint.phase, endpoint.heard) = (Phase::Connecting, now);
            self.schedule(endpoint, Notes::PROBE);
        }
    }

    /// Frees the first segment of a list, and returns whether there was one.
    pub fn discard(&mut self, list: &mut List) -> bool {
        let Some(index) = self.segments.pop(list) else { return false };
        self.stash.release(&mut self.segments[index].bytes);
        self.segments.free(index);
        true
    }

    /// Ends a connection. What has come in order is still delivered, and then the loss reported.
    pub fn end(&mut self, endpoint: &mut Endpoint, fault: Fault) {
        // A peer that has our close packet may go without acknowledging it.
        let is_last = endpoint.next.after(endpoint.oldest) <= 1 && endpoint.unsent == NONE;
        let fault = if endpoint.phase == Phase::Closing && is_last { Fault::Left } else { fault };
        if !endpoint.outgoing.is_empty() && !endpoint.is_at_close_packet() {
            endpoint.notes |= Notes::UNDELIVERED;
        }
        // The peer may have opened on our request. That pair must never open here, short of its start.
        endpoint.ours = endpoint.ours.saturating_add((endpoint.phase == Phase::Connecting).into());
        (endpoint.phase, endpoint.unreported) = (Phase::Closed, Some(fault));
        (endpoint.unsent, endpoint.unsent_bytes, endpoint.oldest) = (NONE, 0, endpoint.next);
        while self.discard(&mut endpoint.outgoing) {}
        self.mark_ready(endpoint);
    }

    /// Queues the endpoint for `transmit`, which sends what `notes` ask for.
    pub fn schedule(&mut self, endpoint: &mut Endpoint, notes: Notes) {
        if !endpoint.notes.contains(Notes::SENDING) {
            endpoint.next_sending = core::mem::replace(&mut self.sending, endpoint.peer.0);
        }
        endpoint.notes |= notes | Notes::SENDING;
    }

    pub fn mark_ready(&mut self, endpoint: &mut Endpoint) {
        if !endpoint.notes.contains(Notes::READY) {
            endpoint.next_ready = core::mem::replace(&mut self.ready, endpoint.peer.0);
        }
        endpoint.notes |= Notes::READY;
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

    pub fn set_alarm(&mut self, endpoint: &Endpoint) {
        self.timers.hasten(endpoint.alarm, self.alarm(endpoint));
    }

    pub fn expire(&mut self, endpoints: &mut Endpoints<S>, now: Nanos) {
        while let (time, peer) = self.timers.first()
            && time <= now
            && time != Nanos::NEVER
            && let Some(endpoint) = endpoints.get_mut(peer)
        {
            if self.alarm(endpoint) <= now {
                self.ring(endpoint, now);
            }
            self.timers.set(endpoint.alarm, self.alarm(endpoint).max(now + Nanos(1)));
        }
    }

    fn ring(&mut self, endpoint: &mut Endpoint, now: Nanos) {
        let (silence, timeout) = (now - endpoint.heard, self.options.timeout);
        let silent = endpoint.unanswered >= LEAST_TRIES && silence >= timeout;
        // A path that carries pings but no data, as when its MTU is less than both ends believe.
        let blocked = endpoint.retries >= DATA_TRIES && now - endpoint.advanced >= timeout;
        let has_left = endpoint.unanswered >= CLOSE_PACKET_TRIES && silence >= Nanos::millis(2_000);
        if silent || blocked && endpoint.is_live() || has_left && endpoint.is_at_close_packet() {
            let was_open = endpoint.phase != Phase::Connecting;
            return self.end(endpoint, if was_open { Fault::Silent } else { Fault::Unreachable });
        }
        let mut notes = Notes::empty();
        if endpoint.ack_at <= now {
            (notes, endpoint.ack_at) = (Notes::ACK, Nanos::NEVER);
        }
        if endpoint.is_live() && self.ping_at(endpoint) <= now {
            (notes, endpoint.pinged) = (notes | Notes::PROBE, now);
        }
        if endpoint.retry_at <= now {
            (endpoint.retry_at, endpoint.retries) =
                (Nanos::NEVER, endpoint.retries.saturating_add(1));
            // Only the oldest goes again. The answer to it shows which others were lost.
            if endpoint.is_live() && endpoint.next != endpoint.oldest {
                self.segments[endpoint.outgoing.head].fate = Fate::Lost;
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
        self.schedule(endpoint, notes);
    }
}
