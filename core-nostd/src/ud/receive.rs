//! What an arriving datagram does, and delivery of the incoming stream.

use super::congestion::ACK_DELAY;
use super::connections::{Connections, Store};
use super::endpoint::{Notes, Segment, first_number, later};
use super::handshake::{Phase, Verdict, decide};
use super::room::Room;
use crate::engine::{Fault, Inbox, Intake};
use crate::memory::{Foreign, ReceiveBuffer};
use crate::stream::Stop;
use crate::table::{Full, NONE, Storage};
use crate::wire::{Alien, Datagram, Kind, Psn};
use crate::{Nanos, Peer};

/// The type of the inbox when there is none.
pub(super) enum Nobody {}

impl Inbox for Nobody {
    fn packet(&mut self, _: Peer, _: &[u8], _: Foreign<'_>) -> Intake {
        match *self {}
    }
    fn lost(&mut self, _: Peer, _: Fault) {}
    fn landing(&mut self, _: Peer, _: &[u8]) -> Option<ReceiveBuffer> {
        None
    }
    fn landed(&mut self, _: Peer, _: &[u8], _: usize) {}
}

/// A datagram that has been checked.
pub(super) struct Arrival<'a> {
    pub now: Nanos,
    pub datagram: Datagram,
    pub payload: &'a [u8],
}

impl<S: Storage> Connections<S> {
    /// Returns the peer, if the datagram opened a connection to it.
    pub fn handle<I: Inbox>(
        &mut self,
        now: Nanos,
        bytes: &[u8],
        inbox: &mut Option<&mut I>,
    ) -> Option<Peer> {
        let identity = Datagram::sender(bytes).and_then(|sender| self.identity(sender));
        let (me, key) = identity.unwrap_or((self.options.me, self.options.key));
        let counter = match Datagram::parse(bytes, key, me) {
            Ok((datagram, payload)) if identity.is_some() => {
                return self.dispatch(&Arrival { now, datagram, payload }, inbox);
            }
            Ok(_) | Err(Alien::Malformed) => &mut self.counters.malformed,
            Err(Alien::Version) => &mut self.counters.other_version,
            Err(Alien::Checksum) => &mut self.counters.bad_checksum,
        };
        *counter += 1;
        None
    }

    fn dispatch(&mut self, arrival: &Arrival, inbox: &mut Option<&mut impl Inbox>) -> Option<Peer> {
        let (datagram, peer) = (&arrival.datagram, arrival.datagram.from);
        let verdict = match self.endpoints.get(peer) {
            Some(endpoint) => decide(endpoint.phase, endpoint.ours, endpoint.theirs, datagram),
            None => decide(Phase::Idle, self.options.incarnation, 0, datagram),
        };
        match verdict {
            Verdict::Drop => self.counters.stale += 1,
            Verdict::Reset => {
                self.counters.stale += 1;
                let source = match self.endpoints.get(peer) {
                    Some(endpoint) if datagram.kind == Kind::Request => endpoint.ours,
                    _ => datagram.target,
                };
                let reset =
                    Datagram { kind: Kind::Reset, source, target: datagram.source, ..*datagram };
                let _ = self.resets.push_back((peer, reset));
            }
            Verdict::End => self.end(peer, Fault::Restarted),
            Verdict::Accept => self.accept(arrival, inbox),
            Verdict::Open | Verdict::Replace => {
                if verdict == Verdict::Replace {
                    self.end(peer, Fault::Restarted);
                }
                if self.open(arrival, inbox).is_ok() {
                    self.accept(arrival, inbox);
                    return Some(peer);
                }
                self.counters.no_room += 1;
            }
        }
        None
    }

    fn open(&mut self, arrival: &Arrival, inbox: &mut Option<&mut impl Inbox>) -> Result<(), Full> {
        let (now, datagram, peer) = (arrival.now, &arrival.datagram, arrival.datagram.from);
        if let Some(inbox) = inbox {
            self.deliver(peer, *inbox);
        }
        let endpoint = self.endpoint(now, peer)?;
        if endpoint.unreported.is_some() {
            // The old connection's last words come first, and the peer will ask again.
            return Err(Full);
        }
        if endpoint.phase == Phase::Closed {
            endpoint.renew(endpoint.ours, now);
        }
        endpoint.phase =
            if endpoint.notes.contains(Notes::LEAVING) { Phase::Closing } else { Phase::Open };
        (endpoint.theirs, endpoint.expected) = (datagram.source, first_number(datagram.source));
        (endpoint.stamp, endpoint.heard, endpoint.unanswered) = (datagram.stamp, now, 0);
        (endpoint.retries, endpoint.retry_at) = (0, Nanos::NEVER);
        endpoint.limit = endpoint.oldest.plus(datagram.window.into());
        endpoint.notes -= Notes::PROBE;
        if endpoint.notes.contains(Notes::RETURNED) {
            self.mark_ready(peer);
        }
        self.schedule(peer, Notes::empty());
        Ok(())
    }

    fn accept(&mut self, arrival: &Arrival, inbox: &mut Option<&mut impl Inbox>) {
        let (now, datagram, peer) = (arrival.now, &arrival.datagram, arrival.datagram.from);
        let Some(endpoint) = self.endpoints.get_mut(peer) else { return };
        // A replay is no sign of life. Stamps wrap, so after a long silence any is believed.
        let age = later(datagram.stamp, endpoint.stamp);
        if age > 0 || now - endpoint.heard > Nanos::millis(1_800_000) {
            (endpoint.stamp, endpoint.heard, endpoint.unanswered) = (datagram.stamp, now, 0);
        }
        match datagram.kind {
            Kind::Request => return self.schedule(peer, Notes::ACK),
            Kind::Ping => self.schedule(peer, Notes::ACK),
            Kind::Data => self.take_data(arrival, inbox),
            Kind::Ack | Kind::Reset => {}
        }
        self.acknowledged(arrival, age >= 0);
    }

    fn take_data(&mut self, arrival: &Arrival, inbox: &mut Option<&mut impl Inbox>) {
        let Arrival { now, datagram: Datagram { from: peer, sequence: number, .. }, payload } =
            *arrival;
        let Some(endpoint) = self.endpoints.get_mut(peer) else { return };
        let (place, gap) =
            (number.after(endpoint.expected), endpoint.waiting == 0 && !endpoint.held.is_empty());
        let room =
            (0..self.options.window.saturating_sub(endpoint.waiting).into()).contains(&place);
        // Room to keep it is needed even if it is delivered at once, as the inbox may refuse a part.
        let mut needed = Room::datagram(payload.len());
        if Store::<S>::IS_BOUNDED && (place > 0 || endpoint.waiting > 0) {
            needed = needed.and(self.headroom);
        }
        if !room || self.store.reserve(needed).is_err() {
            endpoint.notes.set(Notes::FULL, room || endpoint.notes.contains(Notes::FULL));
            *if place < 0 { &mut self.counters.duplicate } else { &mut self.counters.no_room } += 1;
            return self.schedule(peer, Notes::ACK);
        }
        endpoint.notes -= Notes::WANTED | Notes::FULL;
        let clear = place == 0
            && endpoint.waiting == 0
            && !endpoint.notes.intersects(Notes::RETURNED | Notes::STALLED);
        let taker = inbox.as_mut().filter(|_| clear);
        let fed = taker.map(|inbox| endpoint.deframer.feed(peer, payload, *inbox));
        match fed {
            None => self.hold(peer, number, payload),
            Some(Err(Stop::Later(position))) => self.hold(peer, number, &payload[position..]),
            Some(_) => endpoint.expected = number.plus(1),
        }
        let Some(endpoint) = self.endpoints.get_mut(peer) else { return };
        for index in self.store.segments.walk(endpoint.held.head).skip(endpoint.waiting.into()) {
            if self.store.segments[index].number != endpoint.expected {
                break;
            }
            (endpoint.expected, endpoint.waiting) =
                (endpoint.expected.plus(1), endpoint.waiting + 1);
        }
        endpoint.unacknowledged = endpoint.unacknowledged.saturating_add(1);
        endpoint.ack_at = endpoint.ack_at.min(now + ACK_DELAY);
        let waiting = endpoint.waiting > 0;
        if place > 0 || gap || endpoint.unacknowledged >= 2 || inbox.is_none() {
            self.schedule(peer, Notes::ACK)
        } else {
            self.set_alarm(peer)
        }
        match (fed, inbox) {
            (Some(Err(stop @ (Stop::End(_) | Stop::Broken))), _) => self.stopped(peer, stop),
            // At once, so that the datagrams behind this one need not be kept.
            (_, Some(inbox)) if waiting => self.deliver(peer, *inbox),
            _ if waiting => self.mark_ready(peer),
            _ => {}
        }
    }

    /// Keeps a segment in its place among the others, unless it is there already.
    fn hold(&mut self, peer: Peer, number: Psn, payload: &[u8]) {
        let Some(endpoint) = self.endpoints.get_mut(peer) else { return };
        let (store, mut before) = (&mut self.store, endpoint.held.tail);
        while let Some(segment) = store.segments.at(before)
            && segment.number.after(number) >= 0
        {
            if segment.number == number {
                return self.counters.duplicate += 1;
            }
            before = store.segments.link(before).previous;
        }
        let Ok((handle, segment)) = store.segments.take() else { return };
        *segment = Segment { number, ..Segment::default() };
        store.stash.append(&mut segment.bytes, payload.into());
        store.segments.insert(&mut endpoint.held, before, handle.index());
    }

    /// The stream has ended, well or badly, so nothing after this point counts.
    fn stopped(&mut self, peer: Peer, stop: Stop) {
        let Some(endpoint) = self.endpoints.get_mut(peer) else { return };
        endpoint.close_packet =
            if let Stop::End(close_packet) = stop { Some(close_packet) } else { None };
        (endpoint.waiting, endpoint.phase) = (0, Phase::Closed);
        let left = endpoint.close_packet.is_some();
        self.end(peer, if left { Fault::Left } else { Fault::Malformed });
        self.schedule(peer, if left { Notes::ACK } else { Notes::empty() });
    }

    pub fn deliver_all(&mut self, inbox: &mut impl Inbox) {
        let mut next = core::mem::replace(&mut self.ready, NONE);
        while let Some(endpoint) = self.endpoints.get_mut(Peer(next)) {
            let peer = Peer(core::mem::replace(&mut next, endpoint.next_ready));
            endpoint.notes -= Notes::READY;
            self.deliver(peer, inbox);
        }
    }

    /// Tells the inbox all that it has not been told about `peer`, in the order that it happened.
    fn deliver(&mut self, peer: Peer, inbox: &mut impl Inbox) {
        let Some(endpoint) = self.endpoints.get_mut(peer) else { return };
        if endpoint.notes.contains(Notes::RETURNED) {
            inbox.returned(peer);
        }
        endpoint.notes -= Notes::RETURNED | Notes::STALLED;
        let (cramped, mut fed) = (endpoint.waiting > self.options.window / 2, Ok(()));
        while endpoint.waiting > 0 && fed.is_ok() {
            let (head, mut skip) = (endpoint.held.head, endpoint.delivered as usize);
            // The empty piece first retries a packet that needed no more bytes.
            let pieces = self.store.stash.pieces(&self.store.segments[head].bytes);
            fed = core::iter::once(&[][..]).chain(pieces).try_for_each(|piece| {
                let rest = &piece[skip.min(piece.len())..];
                skip -= piece.len() - rest.len();
                let fed =
                    if skip == 0 { endpoint.deframer.feed(peer, rest, inbox) } else { Ok(()) };
                let taken =
                    if let Err(Stop::Later(position)) = fed { position } else { rest.len() };
                endpoint.delivered += taken as u32;
                fed
            });
            if fed.is_ok() {
                self.store.discard(&mut endpoint.held);
                (endpoint.waiting, endpoint.delivered) = (endpoint.waiting - 1, 0);
            }
        }
        match fed {
            Err(Stop::Later(_)) => {
                endpoint.notes |= Notes::STALLED;
                return self.mark_ready(peer);
            }
            Err(stop) => self.stopped(peer, stop),
            Ok(()) if cramped && endpoint.is_live() => self.schedule(peer, Notes::ACK),
            Ok(()) => {}
        }
        let Some(endpoint) = self.endpoints.get_mut(peer) else { return };
        if let Some(fault) = endpoint.unreported.take() {
            while self.store.discard(&mut endpoint.held) {}
            inbox.lost(peer, fault);
        }
    }
}
