//! The core's multicast exchange, on a card or on sockets.

mod card;
mod open;
mod socket;

pub(crate) use open::{Network, open};

use super::{Turn, counters};
use crate::runtime::{Engine, tally};
use sinew_core::Nanos;
use sinew_core::access::Key;
use sinew_core::coll::{Call, Failure, Leaders, Provider, Shape, Vote};
use sinew_core::mcast::{Channel, Counts, Exchange, Limits, Medium, Options, Receiver};

/// A medium that has joined its groups.
pub(crate) trait Joined: Medium {
    /// The most payload in a packet, and the most receives, that it could take.
    fn capacity(&self) -> (usize, u32);
    /// Says what the team has settled on, before any other use.
    fn settle(&mut self, limits: Limits);
    /// Why it is broken.
    fn trouble(&self) -> Option<String>;
}

pub(crate) struct MulticastEndpoint {
    /// Only a leader has one.
    medium: Option<Box<dyn Joined>>,
    /// Such as `4 groups from 239.192.0.64 on eth0`.
    place: String,
    options: Options,
    limits: Limits,
    key: u64,
    patience: Nanos,
    pub regions: Vec<Key>,
    room: Vec<u64>,
    exchange: Option<Exchange>,
}

impl MulticastEndpoint {
    pub fn new(
        network: Option<Network>,
        options: Options,
        limits: Limits,
        key: u64,
        patience: Nanos,
    ) -> MulticastEndpoint {
        let (medium, place) = network.map(|network| (network.medium, network.place)).unzip();
        let (place, regions, room) =
            (place.unwrap_or("its leader's groups".into()), Vec::new(), Vec::new());
        MulticastEndpoint {
            medium,
            place,
            options,
            limits,
            key,
            patience,
            regions,
            room,
            exchange: None,
        }
    }

    /// # Safety
    /// It must not move or be dropped until it has an outcome.
    pub(super) unsafe fn advance(
        &mut self,
        engine: &mut Engine,
        call: &Call<'_>,
        leaders: Leaders<'_>,
        failure: Option<Failure>,
    ) -> Turn {
        let exchange = match &mut self.exchange {
            Some(exchange) => exchange,
            idle => {
                let Ok(schedule) = self.options.schedule(&call.shape, self.limits) else {
                    return Turn {
                        outcome: Some(Err(Failure::NoRoom(engine.me()))),
                        moves: 1,
                        is_polling: false,
                    };
                };
                // Without room the exchange fails, and tells the other leaders so.
                let more = Receiver::room(&schedule).saturating_sub(self.room.len());
                self.room
                    .try_reserve(more)
                    .is_ok()
                    .then(|| self.room.resize(self.room.len() + more, 0));
                let path = if schedule.is_staged() { "staged" } else { "zero-copy" };
                tally(
                    &mut counters(engine, Provider::Mcast).protocols,
                    [(path, self.medium.is_some().into())],
                );
                idle.insert(Exchange::new(schedule))
            }
        };
        failure.inspect(|&failure| exchange.fail(failure));
        let (medium, regions, before) =
            (self.medium.as_deref_mut(), &self.regions, exchange.moves());
        let channel = &mut Channel {
            medium,
            leaders,
            regions,
            key: self.key,
            patience: self.patience,
            room: &mut self.room,
        };
        // SAFETY: the caller's contract.
        let outcome = unsafe { exchange.advance(engine, call, channel) };
        let turn = Turn {
            outcome,
            moves: exchange.moves() - before,
            is_polling: exchange.deadline(self.patience).is_some(),
        };
        if outcome.is_some() || !exchange.is_lent() {
            let key = self.regions[leaders.node as usize].varied(call.sequence);
            engine.fabric().network.each_used(|transport| transport.withdraw(key));
        }
        if let Some(exchange) = self.exchange.take_if(|_| outcome.is_some()) {
            count(engine, exchange.counts());
        }
        turn
    }

    /// Leaves the groups, and returns why the medium was broken.
    pub fn close(&mut self) -> Option<String> {
        self.room = Vec::new();
        self.medium.take()?.trouble()
    }

    pub fn is_busy(&self) -> bool {
        self.exchange.as_ref().is_some_and(Exchange::is_busy)
    }

    pub fn vote(&self) -> Option<&Vote> {
        self.exchange.as_ref().map(Exchange::vote)
    }

    pub fn describe(&self, shape: &Shape<'_>) -> String {
        let schedule = self.options.schedule(shape, self.limits);
        format!(
            "{}, on {}",
            schedule.map_or_else(|why| why.to_string(), |schedule| schedule.to_string()),
            self.place
        )
    }
}

fn count(engine: &mut Engine, counts: Counts) {
    let sums = counters(engine, Provider::Mcast);
    sums.messages_sent += counts.sent;
    sums.bytes_sent += counts.bytes_sent;
    sums.messages_received += counts.received;
    sums.bytes_received += counts.bytes_in_place + counts.bytes_copied;
    sums.accesses += counts.repairs;
    let bytes = [
        ("bytes in place", counts.bytes_in_place),
        ("bytes copied", counts.bytes_copied),
        ("bytes repaired", counts.bytes_repaired),
    ];
    tally(&mut sums.offloaded, bytes);
    tally(&mut sums.drops, [("duplicate", counts.duplicates), ("foreign", counts.foreign)]);
}
