//! What a peer's acknowledgement does: frees what has arrived, and finds what has not.

use super::connections::Connections;
use super::endpoint::{Fate, LATE, Notes, later, stamp};
use super::handshake::Phase;
use super::receive::Arrival;
use crate::Nanos;
use crate::engine::Fault;
use crate::table::{NONE, Storage};
use crate::wire::{Kind, Selective};

/// A datagram is lost once this many later ones have arrived.
const OVERTAKEN: u32 = 3;

impl<S: Storage> Connections<S> {
    /// `fresh` says that no later datagram of the peer's has been seen.
    pub fn acknowledged(&mut self, arrival: &Arrival<'_>, fresh: bool) {
        let Arrival { now, ref datagram, payload } = *arrival;
        let selective = match datagram.kind {
            Kind::Data => Selective::default(),
            _ => Selective::parse(payload),
        };
        let live = self.endpoints.get_mut(datagram.from).filter(|endpoint| endpoint.is_live());
        let Some(endpoint) = live else { return };
        let (progress, flying) =
            (datagram.ack.after(endpoint.oldest), endpoint.next.after(endpoint.oldest));
        if !(0..=flying).contains(&progress) {
            return;
        }
        let reopened =
            fresh && endpoint.limit == endpoint.oldest && datagram.window > 0 && progress == 0;
        if fresh || progress > 0 {
            endpoint.limit = datagram.ack.plus(datagram.window.into());
        }
        for _ in 0..progress {
            self.store.discard(&mut endpoint.outgoing);
            // A window that is not being used has shown nothing about the network.
            if 2 * flying >= endpoint.window.size.into() {
                endpoint.window.grow();
            }
        }
        endpoint.oldest = datagram.ack;
        if endpoint.recovered.after(endpoint.oldest) < 0 {
            endpoint.recovered = endpoint.oldest;
        }
        let first_answer = !endpoint.notes.contains(Notes::CONFIRMED);
        if let Ok(micros) = later(stamp(now), datagram.echo).try_into()
            && datagram.echo & LATE == 0
            && (progress > 0 || first_answer)
        {
            endpoint.round_trip.sample(micros);
            self.round_trip.sample(micros);
        }
        if progress > 0 {
            (endpoint.retries, endpoint.retry_at) = (0, Nanos::NEVER);
        }
        if progress > 0 || fresh && datagram.window == 0 {
            endpoint.advanced = now;
        }
        endpoint.notes |= Notes::CONFIRMED;
        if endpoint.phase == Phase::Closing && endpoint.outgoing.is_empty() {
            return self.end(datagram.from, Fault::Left);
        }

        let (mut index, mut beyond, mut notes) =
            (endpoint.outgoing.head, selective.count(), Notes::empty());
        // No more are repaired at once than could have been sent, or an incast would feed itself.
        let mut budget = endpoint.window.size;
        for place in 0..flying - progress {
            let next = self.store.segments.link(index).next;
            let segment = &mut self.store.segments[core::mem::replace(&mut index, next)];
            if selective.has(place) {
                (segment.fate, beyond) = (Fate::Received, beyond - 1);
                continue;
            }
            // The peer has seen something that left well after this did.
            let outrun =
                later(datagram.echo & !LATE, segment.stamp) > endpoint.round_trip.reordering();
            // Only a bitmap, or an acknowledgement that ends just before it, shows that it is missing.
            let missing = (place == 0 || datagram.kind != Kind::Data) && datagram.window > 0;
            let lost = match segment.fate {
                Fate::Unknown => outrun || beyond >= OVERTAKEN,
                Fate::Repeated => outrun,
                Fate::Lost | Fate::Received => false,
            };
            if missing && budget > 0 && (lost || reopened && place == 0) {
                (segment.fate, notes, budget) = (Fate::Lost, Notes::REPAIR, budget - 1);
                if lost && endpoint.oldest.plus(place as u32).after(endpoint.recovered) >= 0 {
                    endpoint.window.shrink();
                    endpoint.recovered = endpoint.next;
                }
            }
            if beyond == 0 && !outrun && segment.fate == Fate::Unknown {
                break;
            }
        }
        if endpoint.outgoing.head != NONE {
            self.schedule(datagram.from, notes);
        }
    }
}
