//! The core's multicast exchange, on a card or on sockets.

mod card;
mod join;
mod socket;

use super::step::{Outcome, Step, Worker};
use sinew_core::Nanos;
use sinew_core::access::Key;
use sinew_core::coll::{Failure, Shape};
use sinew_core::mcast::{Channel, Exchange, Limits, Medium, Options, Receiver};

/// A medium that has joined its groups.
trait Joined: Medium {
    /// The most payload in a packet, and the most receives, that it could take.
    fn capacity(&self) -> (usize, u32);
    /// Says what the team has settled on, before any other use.
    fn set_limits(&mut self, _: Limits) {}
    /// Why it is broken.
    fn failure(&self) -> Option<String>;
}

pub(crate) struct Multicast {
    /// Only a leader has these two.
    medium: Option<Box<dyn Joined>>,
    pub own_region: Option<Key>,
    /// Such as `239.192.0.64 through eth0`.
    place: String,
    options: Options,
    limits: Limits,
    /// These four are as in [`Channel`].
    key: u64,
    patience: Nanos,
    regions: Vec<Key>,
    room: Vec<u64>,
    pub exchange: Option<Exchange>,
}

impl Multicast {
    /// # Safety
    /// It must not move or be dropped until it has an outcome.
    pub unsafe fn advance<F: Worker>(&mut self, mut step: Step<'_, F>) -> Option<Outcome> {
        let Multicast { medium, regions, room, key, patience, .. } = self;
        let exchange = match &mut self.exchange {
            Some(exchange) => exchange,
            idle => {
                let Ok(schedule) = self.options.schedule(&step.call.shape, self.limits) else {
                    return Some(Err(Failure::NoRoom(step.call.me())));
                };
                // Without room the exchange fails, and tells the other leaders so.
                let more = Receiver::room(&schedule).saturating_sub(room.len());
                if room.try_reserve(more).is_ok() {
                    room.resize(room.len() + more, 0);
                }
                step.history.staged += u64::from(medium.is_some() && schedule.is_staged());
                step.history.zero_copy += u64::from(medium.is_some() && !schedule.is_staged());
                idle.insert(Exchange::new(schedule))
            }
        };
        if let Some(failure) = step.failure {
            exchange.fail(failure);
        }
        let (medium, leaders, before) = (medium.as_deref_mut(), step.leaders, exchange.moves());
        let channel =
            &mut Channel { medium, leaders, regions, key: *key, patience: *patience, room };
        // SAFETY: the caller's contract.
        let outcome = unsafe { exchange.advance(step.engine, step.call, channel) };
        *step.moves += exchange.moves() - before;
        if exchange.deadline(*patience).is_some() {
            step.keep_polling();
        }
        if outcome.is_some() || !exchange.is_lent() {
            let key = regions[leaders.node as usize].varied(step.call.sequence);
            step.engine.fabric().each_transport(|transport| transport.withdraw(key));
        }
        if let Some(exchange) = self.exchange.take_if(|_| outcome.is_some()) {
            step.history.packets += exchange.counts();
        }
        outcome
    }

    /// Leaves the groups, and returns why the medium was broken, if it was.
    pub fn close(&mut self) -> Option<String> {
        self.room = Vec::new();
        self.medium.take()?.failure()
    }

    pub fn describe(&self, shape: &Shape<'_>) -> String {
        match self.options.schedule(shape, self.limits) {
            Ok(schedule) => format!("{schedule}, on {}", self.place),
            Err(why) => format!("{why}, on {}", self.place),
        }
    }
}
