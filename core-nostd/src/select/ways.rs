//! The algorithms among which a team [measures](crate::measure).

use super::candidate::obstacle;
use super::{Choice, Layout, Query, Tuning};
use crate::coll::{Algorithm, Collective, Provider};
use crate::measure::{UNMEASURED, WAYS};
use crate::memory::CAN_STREAM;

/// The ways of a call, by number. The first is in messages, and the others are the algorithms of the `shm` provider
/// that have no levels.
pub type Ways = [Option<Choice>; WAYS];

impl Collective {
    /// The rank that times it. In a scan the first rank may run far ahead, so there it is the last.
    pub fn leader(self, ranks: u32) -> u32 {
        if self.is_scan() { ranks - 1 } else { 0 }
    }

    /// The algorithm of the `shm` provider that has this place among its [`Ways`].
    pub fn way(self, way: u8) -> Option<&'static Algorithm> {
        let is_flat = |it: &&Algorithm| it.provider == Provider::Shm && !it.has_levels();
        let mut shared = self.algorithms().iter().filter(is_flat);
        shared.nth(usize::from(way).checked_sub(1)?)
    }
}

impl Algorithm {
    /// Its place among the [`Ways`] of `collective`.
    pub fn way_in(&self, collective: Collective) -> u8 {
        let is_this = |&way: &u8| collective.way(way).is_some_and(|it| it.name == self.name);
        (1..WAYS as u8).find(is_this).filter(|_| self.provider == Provider::Shm).unwrap_or(0)
    }
}

impl Tuning<'_> {
    /// The ways of a call, unless its choice is fixed. Those of a reduction all combine in the same order, so that
    /// equal inputs give equal bits.
    pub fn ways(&self, layout: &Layout, query: &Query) -> Option<Ways> {
        // Among ranks that share processors, times tell only of the scheduler.
        let is_timed = self.measures && layout.segment.is_some() && !layout.oversubscribed;
        // In a scan of two the first rank need not wait at all in messages, which counts at any size.
        let is_short =
            query.bytes <= UNMEASURED && !(query.collective.is_scan() && layout.ranks == 2);
        if !is_timed || is_short || !query.collective.has_data() {
            return None;
        }
        let all = self.candidates(layout, query);
        let usable =
            |provider| all.iter().find(|it| it.provider == provider && it.obstacle.is_none());
        let messages = usable(Provider::P2p).and_then(|it| it.choice).filter(|choice| {
            !query.collective.reduces()
                || layout.ranks == 2 && choice.algorithm.keeps_order_of_two()
        });
        let is_default_a_way = messages.is_some() || all[0].provider == Provider::Shm;
        if all.iter().any(|it| it.tuned_by.is_some()) || !is_default_a_way {
            return None;
        }
        // One that has levels combines in an order of its own.
        usable(Provider::Shm)?.choice.filter(|choice| !choice.algorithm.has_levels())?;
        Some(core::array::from_fn(|way| match query.collective.way(way as u8) {
            Some(algorithm) if algorithm.streams() && !CAN_STREAM => None,
            Some(algorithm) => Some(self.parameters(algorithm, layout, query))
                .filter(|&choice| obstacle(Some(choice), layout, query).is_none()),
            None => messages.filter(|_| way == 0),
        }))
    }
}
