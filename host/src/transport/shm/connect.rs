//! Making rings on first use, and taking in those of others.
//!
//! The writer makes the ring, queues a connection that carries it, and starts writing at once. The
//! reader may pick it up at any later time, even after the writer has ended.

use super::channel::{Inbound, LocalSocket, Outbound};
use super::{Shm, Standing};
use crate::sys::accept::{Step, is_readable};
use crate::sys::poller::{Source, Token};
use crate::sys::{local, mapping};
use rustix::io::Errno;
use sinew_base::transport::Loss;
use sinew_core::Peer;
use sinew_core::config::Lanes;
use sinew_core::ring::Geometry;
use sinew_core::route::Lane;
use sinew_core::wire::{Greeting, MAX_HANDSHAKE, Purpose};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

/// How often in a row a call that has been evicted is made again.
const CALLS: usize = 4;
/// The number of the listener's events. A ring's socket has its peer's, and an unauthenticated one this bit beside
/// its descriptor.
pub(super) const LISTENER: u32 = u32::MAX;
pub(super) const UNAUTHENTICATED: u32 = 1 << 31;

impl Shm {
    /// Makes sure of a ring to `peer`. If there is none, its loss or a retry is on the way.
    #[cold]
    pub(super) fn ensure_ring(&mut self, peer: Peer) -> Option<&mut Outbound> {
        if self.outbound(peer).is_none()
            && *self.standing(peer) != Standing::Lost
            && let Err(error) = self.open(peer)
        {
            match Errno::from_io_error(&error) {
                // Its queue of connections is full, or too many files are on their way to someone.
                Some(Errno::AGAIN | Errno::TOOMANYREFS) => self.retrying = true,
                Some(Errno::CONNREFUSED) => self.gone(peer),
                _ => self.lose(Loss::system(peer, "make a ring", error)),
            }
        }
        self.neighbours[peer.index()].outbound.as_deref_mut()
    }

    fn open(&mut self, peer: Peer) -> io::Result<()> {
        let (is_own, usual) = (peer == self.context.me, self.tables.geometry);
        let geometry = if is_own { usual.for_self() } else { usual };
        let file = mapping::create("sinew-ring", geometry.size() as u64)?;
        let mut outbound = Outbound::new(&file, geometry, self.light)?;
        if is_own {
            self.admit(Inbound::new(&file, geometry, peer)?, LocalSocket::default());
        } else {
            let (ring_cells, ring_bytes, size) = (usual.cells(), usual.data(), usual.size());
            let greeting = Greeting { ring_cells, ring_bytes, ..Greeting::new(Purpose::Ring) };
            outbound.link = self.call(peer, greeting, Some(&file))?;
            outbound.link.watch(&self.context.poller, peer.0)?;
            self.context.log.debug(format_args!("made a ring of {size} bytes to rank {peer}"));
        }
        self.neighbours[peer.index()].outbound = Some(Box::new(outbound));
        Ok(())
    }

    pub(super) fn call(
        &self,
        peer: Peer,
        greeting: Greeting,
        file: Option<&OwnedFd>,
    ) -> io::Result<LocalSocket> {
        let message = self.context.greet(peer, greeting, MAX_HANDSHAKE).ok_or(Errno::NOMEM)?;
        for _ in 0..CALLS {
            let socket = local::connect(self.context.contact(peer).header.id.get())?;
            // Anyone may take a name that its owner has left.
            let link = LocalSocket::new(socket.into()).ok_or(Errno::CONNREFUSED)?;
            match link.send(&message, file.map(AsFd::as_fd)) {
                // It has evicted us, or else has ended and will refuse the next call.
                Err(Errno::PIPE | Errno::CONNRESET) => {}
                sent => return Ok(sent.map(|()| link)?),
            }
        }
        Err(Errno::AGAIN.into())
    }

    /// Listens, unless it does already. After a failure to accept there may be descriptors to spare by now.
    pub(super) fn listen(&mut self) -> io::Result<()> {
        if !self.callers.is_listening() {
            let token = Token(Source::of(Lane::Shm), LISTENER);
            self.callers.listen(self.context.poller.watch_input(&self.listener, token)?);
        }
        Ok(())
    }

    /// Takes in whatever has been sent to our listener so far.
    pub(super) fn accept_all(&mut self) {
        for id in Vec::from_iter(self.callers.connections.keys().copied()) {
            self.hear(id, false);
        }
        self.accept_new();
    }

    pub(super) fn accept_new(&mut self) {
        while let Some(step) = self.callers.next() {
            match step {
                Step::Accepted(socket) => {
                    let id = UNAUTHENTICATED | socket.as_raw_fd() as u32;
                    let Some(mut link) = LocalSocket::new(socket) else { continue };
                    let must_go = link.watch(&self.context.poller, id).is_err();
                    self.callers.hold(id, link);
                    self.hear(id, must_go);
                }
                Step::Evict(id) => _ = self.hear(id, true),
                // We cannot tell who is calling, so nobody new can be heard until a peer comes or goes.
                Step::Failed(error) => {
                    self.callers.stop_listening();
                    let loss = Loss::system(Peer::UNKNOWN, "accept its ring", error);
                    for peer in self.peers() {
                        if self.is_present(peer) && self.inbound(peer).is_none() {
                            self.lose(Loss { peer, ..loss.clone() });
                        }
                    }
                }
            }
        }
    }

    /// Takes a caller's greeting if it has spoken, and else closes it if it `must_go`.
    pub(super) fn hear(&mut self, id: u32, must_go: bool) -> Option<()> {
        let socket = self.callers.connections.get(&id)?.socket.as_ref()?;
        if must_go && !is_readable(socket) {
            // From here on a greeting fails at its sender, which calls again. One that has just
            // come is still read, so no ring is lost.
            let _ = socket.shutdown(std::net::Shutdown::Read);
        }
        let mut bytes = [0; MAX_HANDSHAKE];
        let received = local::receive(socket, &mut bytes);
        if !must_go && matches!(received, Err(Errno::AGAIN)) {
            return None;
        }
        let mut link = self.callers.remove(id)?;
        let (length, file) = received.ok().filter(|received| received.0 > 0)?;
        let heard = self.context.hear(Lanes::SHM, &mut bytes[..length.min(MAX_HANDSHAKE)]);
        let log = |why| self.context.log.debug(format_args!("dropped a local connection: {why}"));
        let (peer, greeting) = heard.map_err(log).ok()?;
        self.add(peer, true);
        match greeting.purpose {
            _ if !self.is_present(peer) => {}
            Purpose::ClosePacket => *self.standing(peer) = Standing::Leaving(greeting.close_packet),
            Purpose::Ring if self.inbound(peer).is_none() => {
                let watched = link.watch(&self.context.poller, peer.0);
                match watched.and_then(|()| map_ring(peer, greeting, file)) {
                    Ok(inbound) => self.admit(inbound, link),
                    Err(error) => self.lose(Loss::system(peer, "map its ring", error)),
                }
            }
            _ => {}
        }
        Some(())
    }

    fn admit(&mut self, mut inbound: Inbound, link: LocalSocket) {
        let peer = inbound.peer;
        (inbound.link, self.neighbours[peer.index()].inbound) = (link, self.inbound.len() as u32);
        self.inbound.push(inbound);
        self.rouse(peer);
    }
}

fn map_ring(peer: Peer, greeting: Greeting, file: Option<OwnedFd>) -> io::Result<Inbound> {
    let geometry = Geometry::new(greeting.ring_cells, greeting.ring_bytes);
    // The kernel drops a file for which we have no descriptor left.
    Inbound::new(&file.ok_or(Errno::MFILE)?, geometry.ok_or(io::ErrorKind::InvalidData)?, peer)
}
