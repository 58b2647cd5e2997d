//! A guest's coming and going, as the lanes see it.

use super::Lanes;
use super::route;
use crate::{Error, Result, sys};
use sinew_core::Peer;
use sinew_core::engine::Fabric;
use sinew_core::route::Lane;
use sinew_core::wire::{Address, ClosePacket, Offer};
use std::net::IpAddr;

impl Lanes {
    /// A number for a guest, and our [`Offer`] to it. `local` is our end of the handshake's connection.
    pub fn reserve(&mut self, local: Option<IpAddr>) -> Result<(Peer, Vec<u8>)> {
        let key = sys::random().map_err(|error| Error::system("draw a random key", error))?;
        let binding = self.bindings.for_peer(local, &self.context.devices, &self.context.settings);
        let (guest, mut offer) = (self.context.reserve(key, &binding), Vec::new());
        let (header, interfaces) = (self.context.offered_to(guest), &binding.interfaces);
        Offer { guest, address: Address { header, interfaces, ..self.context.own() } }
            .write(&mut offer);
        self.routes.resize(self.routes.len().max(guest.index() + 1), None);
        self.shm.reserve(guest);
        Ok((guest, offer))
    }

    /// Takes the guest's offer, and starts to connect on the best lane.
    pub fn introduce(&mut self, guest: Peer, offer: &[u8]) -> Result<()> {
        let refuse =
            |why: String| Error::Connect(format!("no lane leads to the other side: {why}"));
        let offer = Offer::parse(offer).map_err(|_| {
            Error::Connect(
                "the other side's offer cannot be read; use the same version of Sinew on both"
                    .into(),
            )
        })?;
        self.context.introduce(guest, offer.address, offer.guest);
        let lane = route::choose(&self.context, guest)
            .ok_or_else(|| refuse(route::explain(&self.context, guest, None)))?;
        self.start(&[Some(lane)])?;
        self.net.iter().for_each(|net| net.visit().introduce(lane, guest));
        self.routes[guest.index()] = Some(lane);
        self.warn_of_card(guest);
        self.shm.introduce(guest, lane == Lane::Shm);
        self.expect(guest);
        Ok(())
    }

    /// Tells a guest that we leave it on purpose. Call it, and poll, until it returns `true`.
    pub fn part_with(&mut self, guest: Peer) -> bool {
        match (self.routes[guest.index()], &self.net) {
            (Some(Lane::Shm), _) => self.shm.hang_up(guest, ClosePacket::default()),
            (Some(lane), Some(net)) => {
                self.heat = self.heat.max(self.has_sockets.into());
                return net.visit().part_with(lane, guest);
            }
            _ => {}
        }
        true
    }

    /// Ends the connection to a guest at once, and reports nothing more of it.
    pub fn hang_up(&mut self, guest: Peer) {
        self.shm.hang_up(guest, ClosePacket { after_losing: Some(guest) });
        self.net.iter().for_each(|net| net.visit().hang_up(guest));
        self.pins.forget(guest);
        self.unreachable.retain(|&peer| peer != guest);
    }

    /// Frees the number of a guest that the engine has forgotten.
    pub fn vacate(&mut self, guest: Peer) {
        for loss in self.losses.iter().filter(|loss| loss.peer == guest) {
            self.warn_of_undelivered(loss);
        }
        self.hang_up(guest);
        self.shm.vacate(guest);
        self.context.vacate(guest);
        self.routes[guest.index()] = None;
        self.losses.retain(|loss| loss.peer != guest);
    }
}
