//! Cuts the outgoing stream into segments, and sends what the windows allow.

use super::congestion::ACK_DELAY;
use super::connections::{Connections, Store};
use super::endpoint::{Endpoint, Fate, LATE, Notes, stamp};
use super::handshake::Phase;
use super::room::{Room, payload_of};
use super::{Link, Options};
use crate::engine::Fault;
use crate::memory::{Foreign, SendBuffer};
use crate::table::{CHUNK, NONE, Stashed, Storage};
use crate::wire::{Datagram, Kind, Selective};
use crate::{Nanos, Peer};

/// How many datagrams' worth may wait unsent before the engine is asked to hold on.
const BACKLOG: usize = 4;
/// Backing off stops here.
const LONGEST_RETRY: Nanos = Nanos::millis(1_000);

impl Endpoint {
    pub fn header(&self, options: &Options, kind: Kind, now: Nanos) -> Datagram {
        let is_full = self.notes.contains(Notes::FULL);
        Datagram {
            kind,
            from: options.me,
            source: self.ours,
            target: if kind == Kind::Request { 0 } else { self.theirs },
            sequence: self.next,
            ack: self.expected,
            window: if is_full { 0 } else { options.window.saturating_sub(self.waiting) },
            stamp: stamp(now),
            echo: self.stamp | if now - self.heard > ACK_DELAY + ACK_DELAY { LATE } else { 0 },
        }
    }
}

impl<S: Storage> Connections<S> {
    /// Appends a whole frame to the stream, or nothing. A frame with no header is the last, and gets
    /// a segment of its own.
    pub fn queue(
        &mut self,
        wire: &mut impl Link,
        to: Peer,
        front: [&[u8]; 2],
        mut payload: SendBuffer,
    ) -> bool {
        let last = front[1].is_empty();
        if to == self.options.me || self.connect(wire.now(), to).is_err() {
            return false;
        }
        let Some(endpoint) = self.endpoints.get_mut(to) else { return false };
        let size = payload_of(wire.mtu(to));
        let over = endpoint.phase == Phase::Closed
            || endpoint.notes.intersects(Notes::LEAVING | Notes::RETURNED);
        if over || !last && endpoint.unsent_bytes >= BACKLOG * size {
            return false;
        }
        let total = front[0].len() + front[1].len() + payload.len();
        let (store, mut room) = (&mut self.store, Room::stream(total, size));
        if Store::<S>::IS_BOUNDED {
            room = room.and(Room::datagram(size));
        }
        if store.reserve(room).is_err() {
            if Store::<S>::check(room, total).is_err() {
                self.end(to, Fault::Unreachable);
            }
            return false;
        }
        let mut fresh = last;
        let mut append = |mut bytes: Foreign<'_>| {
            while !bytes.is_empty() {
                let open = endpoint.unsent != NONE
                    && store.segments[endpoint.outgoing.tail].bytes.len() < size;
                if core::mem::take(&mut fresh) || !open {
                    let Ok((handle, segment)) = store.segments.take() else { return };
                    (segment.bytes, segment.fate) = (Stashed::default(), Fate::Unknown);
                    store.segments.push(&mut endpoint.outgoing, handle.index());
                    if endpoint.unsent == NONE {
                        endpoint.unsent = handle.index();
                    }
                }
                let stashed = &mut store.segments[endpoint.outgoing.tail].bytes;
                let room = size - stashed.len();
                store.stash.append(stashed, bytes.first(room));
                bytes = bytes.after(room);
            }
        };
        append(front[0].into());
        append(front[1].into());
        while !payload.is_empty() {
            let piece = payload.piece(usize::MAX);
            // SAFETY: the piece is readable by the cursor's contract.
            append(unsafe { Foreign::new(piece.base, piece.length) });
        }
        endpoint.unsent_bytes += total;
        if last && endpoint.phase == Phase::Open {
            endpoint.phase = Phase::Closing;
        }
        self.schedule(to, if last { Notes::LEAVING } else { Notes::empty() });
        true
    }

    pub fn transmit(&mut self, wire: &mut impl Link) {
        if self.sending.0 == NONE && self.resets.is_empty() {
            return;
        }
        let now = wire.now();
        let mut next = core::mem::replace(&mut self.sending, (NONE, NONE)).0;
        while let Some(endpoint) = self.endpoints.get_mut(Peer(next)) {
            let (peer, notes) = (Peer(next), endpoint.notes);
            endpoint.notes -= Notes::SENDING | Notes::ACK | Notes::PROBE | Notes::REPAIR;
            next = endpoint.next_sending;
            self.serve(wire, now, peer, notes);
            self.set_alarm(peer);
        }
        // After the acknowledgements, so that a peer that has left knows that all it sent was taken.
        while let Some((to, reset)) = self.resets.pop_front() {
            self.emit(wire, to, &reset, &[]);
        }
        wire.flush();
    }

    pub fn emit(&mut self, wire: &mut impl Link, to: Peer, header: &Datagram, payload: &[u8]) {
        let Some((from, key)) = self.identity(to) else {
            if header.kind == Kind::Request {
                wire.greet(to);
            }
            return;
        };
        let header = Datagram { from, ..*header };
        self.counters.sent += 1;
        wire.send(to, Datagram::HEADER + payload.len(), |bytes| {
            bytes[Datagram::HEADER..].copy_from_slice(payload);
            header.seal(bytes, key, to);
        });
    }

    fn serve(&mut self, wire: &mut impl Link, now: Nanos, to: Peer, notes: Notes) {
        let carried = self.send_data(wire, now, to, notes.contains(Notes::REPAIR));
        let Some(endpoint) = self.endpoints.get_mut(to) else { return };
        if endpoint.retry_at == Nanos::NEVER
            && (endpoint.phase == Phase::Connecting || endpoint.next != endpoint.oldest)
        {
            let doubled =
                endpoint.round_trip.timeout(&self.round_trip).0 << endpoint.retries.min(16);
            let wait = doubled.min(LONGEST_RETRY.0).min(self.options.timeout.0 / 16).max(1);
            // Peers that lost their datagrams together must not all try again together.
            let scatter =
                (u64::from(self.options.me.0) ^ now.0).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56;
            endpoint.retry_at =
                now + Nanos(wait + wait * scatter * u64::from(endpoint.retries > 0) / 512);
        }
        let mut selective = Selective::default();
        for index in self.store.segments.walk(endpoint.held.head).skip(endpoint.waiting.into()) {
            selective.set(self.store.segments[index].number.after(endpoint.expected));
        }
        let kind = match (endpoint.phase, notes.contains(Notes::PROBE)) {
            (Phase::Connecting, true) => Kind::Request,
            (Phase::Open | Phase::Closing, true) => Kind::Ping,
            (Phase::Idle | Phase::Connecting, _) => return,
            // Data carries the same acknowledgement, but not the bitmap.
            _ if notes.contains(Notes::ACK) && !(carried && selective.as_bytes().is_empty()) => {
                Kind::Ack
            }
            _ => return,
        };
        let repeats = u64::from(kind == Kind::Request && endpoint.retries > 0);
        (endpoint.unacknowledged, endpoint.ack_at) = (0, Nanos::NEVER);
        let header = endpoint.header(&self.options, kind, now);
        self.count_repeats(to, repeats);
        self.emit(wire, to, &header, selective.as_bytes());
    }

    /// Returns whether any went. Repairs wait for no window: it may be closed for want of them.
    fn send_data(&mut self, wire: &mut impl Link, now: Nanos, to: Peer, repair: bool) -> bool {
        let Some((from, key)) = self.identity(to) else { return false };
        let live = self.endpoints.get_mut(to).filter(|endpoint| endpoint.is_live());
        let Some(endpoint) = live else { return false };
        let mut index = if repair { endpoint.outgoing.head } else { endpoint.unsent };
        let mut number = if repair { endpoint.oldest } else { endpoint.next };
        let (before, mut repeats) = (self.counters.sent, 0);
        while index != NONE {
            let (this, sequence) = (index, number);
            (index, number) = (self.store.segments.link(this).next, number.plus(1));
            let segment = &mut self.store.segments[this];
            if this == endpoint.unsent {
                // With nothing in flight one always goes, and so probes a closed window.
                let flying = sequence.after(endpoint.oldest);
                // A close packet waits until all before it is acknowledged. Once the peer has it, it may
                // go, and then nothing could tell us that the rest had arrived.
                let is_close_packet = endpoint.notes.contains(Notes::LEAVING) && index == NONE;
                let is_full = flying >= endpoint.window.size.into();
                if flying > 0 && (is_close_packet || is_full || sequence.after(endpoint.limit) >= 0)
                {
                    break;
                }
                (endpoint.unsent, endpoint.next) = (index, number);
                endpoint.advanced = if flying == 0 { now } else { endpoint.advanced };
                endpoint.unsent_bytes -= segment.bytes.len();
            } else if segment.fate == Fate::Lost {
                segment.fate = Fate::Repeated;
                repeats += 1;
            } else {
                continue;
            }
            segment.stamp = stamp(now);
            let header =
                Datagram { from, sequence, ..endpoint.header(&self.options, Kind::Data, now) };
            wire.send(to, Datagram::HEADER + segment.bytes.len(), |bytes| {
                let rooms = bytes[Datagram::HEADER..].chunks_mut(CHUNK);
                for (room, piece) in rooms.zip(self.store.stash.pieces(&segment.bytes)) {
                    room.copy_from_slice(piece);
                }
                header.seal(bytes, key, to);
            });
            self.counters.sent += 1;
            (endpoint.unacknowledged, endpoint.ack_at) = (0, Nanos::NEVER);
        }
        self.count_repeats(to, repeats);
        self.counters.sent != before
    }
}
