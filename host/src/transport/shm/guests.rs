//! The rings of guests.

use super::{Link, NOWHERE, Shm, Standing};
use crate::sys::poller::{Source, Token};
use sinew_core::Peer;
use sinew_core::wire::ClosePacket;

impl Shm {
    pub fn reserve(&mut self, guest: Peer) {
        self.links.resize_with(self.links.len().max(guest.index() + 1), || {
            Link::new(Standing::Elsewhere)
        });
        self.links[guest.index()].standing = Standing::Reserved;
        self.listen_again();
    }

    /// Its ring may have come already, and is read from now on.
    pub fn introduce(&mut self, guest: Peer, is_here: bool) {
        self.links[guest.index()].standing =
            if is_here { Standing::Present } else { Standing::Elsewhere };
        if is_here {
            self.rouse(guest);
            self.connect(guest);
        }
    }

    pub fn hang_up(&mut self, guest: Peer, close_packet: ClosePacket) {
        let was_open = std::mem::replace(&mut self.links[guest.index()].standing, Standing::Lost)
            != Standing::Lost;
        if self.departing.extract_if(.., |loss| loss.peer == guest).count() > 0 || was_open {
            self.retire(guest, close_packet);
        }
    }

    /// It must have been hung up on.
    pub fn vacate(&mut self, guest: Peer) {
        let place =
            std::mem::replace(&mut self.links[guest.index()], Link::new(Standing::Elsewhere))
                .inbound;
        if place != NOWHERE {
            let inbound = self.inbound.swap_remove(place as usize);
            inbound.line.socket.iter().for_each(|socket| self.context.poller.forget(socket));
            self.inbound
                .get(place as usize)
                .inspect(|moved| self.links[moved.peer.index()].inbound = place);
        }
        self.listen_again();
    }

    /// There may be descriptors to spare by now.
    fn listen_again(&mut self) {
        self.deaf = self.deaf
            && self.context.poller.watch(&self.listener, Token(Source::ShmListener, 0)).is_err();
    }
}
