//! What a peer's acknowledgement does: frees what has arrived, and finds what has not.

use super::endpoint::{Endpoint, Fate, LATE, Notes, later, stamp};
use super::handshake::Phase;
use super::local::LocalEnd;
use super::receive::Arrival;
use crate::Nanos;
use crate::engine::Fault;
use crate::table::{NONE, Storage};
use crate::wire::{Kind, Selective};

/// A datagram is lost once this many later ones have arrived.
const OVERTAKEN: u32 = 3;

impl<S: Storage> LocalEnd<S> {
    /// `fresh` says that no later datagram of the peer's has been seen.
    pub fn acknowledged<I>(&mut self, endpoint: &mut Endpoint, arrival: &Arrival<I>, fresh: bool) {
        let Arrival { now, ref datagram, payload, .. } = *arrival;
        let selective = match datagram.kind {
            Kind::Data => Selective::default(),
            _ => Selective::parse(payload),
        };
        let (window, echo) = (datagram.window.get(), datagram.echo.get());
        let (progress, flying) =
            (datagram.ack.after(endpoint.oldest), endpoint.next.after(endpoint.oldest));
        if !endpoint.is_live() || !(0..=flying).contains(&progress) {
            return;
        }
        let reopened = fresh && endpoint.limit == endpoint.oldest && window > 0 && progress == 0;
        if fresh || progress > 0 {
            endpoint.limit = datagram.ack.plus(window.into());
        }
        for _ in 0..progress {
            self.discard(&mut endpoint.outgoing);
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
        if let Ok(micros) = later(stamp(now), echo).try_into()
            && echo & LATE == 0
            && (progress > 0 || first_answer)
        {
            endpoint.round_trip.sample(micros);
            self.round_trip.sample(micros);
        }
        if progress > 0 {
            (endpoint.retries, endpoint.retry_at) = (0, Nanos::NEVER);
        }
        if progress > 0 || fresh && window == 0 {
            endpoint.advanced = now;
        }
        endpoint.notes |= Notes::CONFIRMED;
        if endpoint.phase == Phase::Closing && endpoint.outgoing.is_empty() {
            return self.end(endpoint, Fault::Left);
        }

        let (mut index, mut beyond, mut notes) =
            (endpoint.outgoing.head, selective.count(), Notes::empty());
        // No more are repaired at once than could have been sent, or an incast would feed itself.
        let mut budget = endpoint.window.size;
        for place in 0..flying - progress {
            let next = self.segments.link(index).next;
            let segment = &mut self.segments[core::mem::replace(&mut index, next)];
            if selective.has(place) {
                (segment.fate, beyond) = (Fate::Received, beyond - 1);
                continue;
            }
            // The peer has seen something that left well after this did.
            let outrun = later(echo & !LATE, segment.stamp) > endpoint.round_trip.reordering();
            // Only a bitmap, or an acknowledgement that ends just before it, shows that it is missing.
            let missing = (place == 0 || datagram.kind != Kind::Data) && window > 0;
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
            self.schedule(endpoint, notes);
        }
    }
}
