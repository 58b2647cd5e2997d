//! What the lanes do for a card on the application's thread, where the `Buffer`s are known.

use super::Lanes;
use super::card::Local;
use sinew_core::Peer;
use sinew_core::engine::Transfer;
use sinew_core::memory::{Segment, SendBuffer};
use sinew_core::proto::Table;
use sinew_core::rc::RAILS;
use sinew_core::route::Lane;
use sinew_core::table::Handle;
use sinew_core::wire::Region;

impl Lanes {
    pub(super) fn card_table(&self, lane: Lane, to: Peer, data: &SendBuffer) -> &Table {
        match &self.net_tables.card {
            tables if !lane.is_connected() => &tables.datagrams,
            tables => &tables.connected[self.shm.kind_for(to, data)],
        }
    }

    pub(super) fn expose_to_card(
        &mut self,
        peer: Peer,
        request: Handle,
        data: &SendBuffer,
    ) -> Option<Region> {
        let memory =
            Segment { base: data.contiguous().filter(|_| !data.is_empty())?, length: data.len() };
        self.pins.expose(
            (&self.context, &self.shm.heap),
            peer,
            request,
            memory,
            self.net_tables.card.rails,
        )
    }

    #[inline(never)]
    pub(super) fn offload(&mut self, peer: Peer, request: Handle, transfer: Transfer) -> bool {
        let rails = match transfer {
            Transfer::Pull(_, room) if self.context.is_rank(peer) && self.shm.heap.holds(room) => {
                RAILS
            }
            _ => self.net_tables.card.rails,
        };
        // SAFETY: the transfer keeps the pin, and drops it before its end is reported.
        let pin = |Local(memory, rails, access)| unsafe {
            self.pins.pin((&self.context, &self.shm.heap), peer, memory, rails, access)
        };
        self.net.as_ref().is_some_and(|net| {
            net.visit()
                .card
                .as_mut()
                .is_some_and(|card| card.transfer(peer, request, transfer, rails, pin))
        })
    }

    /// Says once that `peer` would have had a better lane if a card that is here worked. Of the ranks of
    /// one machine only the first does.
    pub(super) fn warn_of_card(&mut self, peer: Peer) {
        let (context, lane) = (&self.context, self.routes[peer.index()]);
        let is_worse = lane.is_none_or(|lane| lane != Lane::Shm && !lane.is_connected());
        let Some(trouble) = context.cards.trouble.as_ref().filter(|_| is_worse && !self.warned)
        else {
            return;
        };
        self.warned = true;
        let is_neighbour = |rank: &Peer| {
            context.address_table.get(*rank).header.machine == context.own().header.machine
        };
        if let Some(lane) = lane.filter(|_| {
            !context.is_rank(peer)
                || context.address_table.peers().find(is_neighbour) == Some(context.me)
        }) {
            context.log.warn(format_args!("falling back to {}: {trouble}", lane.name()));
        }
    }
}
