//! Making a way to a peer on first use, and taking in the calls of others.
//!
//! The writer makes the ring, queues a connection that carries it, and starts writing at once. The
//! reader may pick it up at any later time, even after the writer has ended. A writer to a
//! [queue](super::queues) does the same, and hangs up.

use super::channel::{Inbound, LocalSocket, Outbound, Passed, Trailer};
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
use sinew_core::wire::{ClosePacket, Greeting, MAX_HANDSHAKE, Purpose};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use zerocopy::{FromBytes, IntoBytes};

/// How often in a row a call that has been evicted is made again.
const CALLS: usize = 4;
/// The numbers of the listener's events and of wake-ups. A ring's socket has its peer's, and an unauthenticated one
/// this bit beside its descriptor.
pub(super) const LISTENER: u32 = u32::MAX;
pub(super) const WAKE_UP: u32 = u32::MAX - 1;
pub(super) const UNAUTHENTICATED: u32 = 1 << 31;

impl Shm {
    /// Makes sure of a ring or a queue to `peer`. If there is none, its loss or a retry is on the way.
    #[cold]
    pub(super) fn ensure_way(&mut self, peer: Peer) {
        if self.outbound(peer).is_none()
            && self.queue_to(peer).is_none()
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
    }

    fn open(&mut self, peer: Peer) -> io::Result<()> {
        let (is_own, usual) = (peer == self.context.me, self.tables.geometry);
        if !is_own && self.open_queue(peer)? {
            return Ok(());
        }
        let geometry = if is_own { usual.for_self() } else { usual };
        let file = mapping::create("sinew-ring", geometry.size() as u64)?;
        let reader = self.context.contact(peer).header.locality;
        let mut outbound = Outbound::new(&file, geometry, reader, self.light)?;
        if is_own {
            self.admit(Inbound::new(&file, geometry, peer)?);
        } else {
            let (ring_cells, ring_bytes, size) = (usual.cells(), usual.data(), usual.size());
            let greeting = Greeting { ring_cells, ring_bytes, ..Greeting::new(Purpose::Ring) };
            outbound.link = self.call(peer, greeting, None, Some(file.as_fd()))?;
            outbound.link.watch(&self.context.poller, peer.0)?;
            self.ensure_pair(peer).process = outbound.link.process;
            self.context.log.debug(format_args!("made a ring of {size} bytes to rank {peer}"));
        }
        self.neighbours[peer.index()].outbound = Some(Box::new(outbound));
        Ok(())
    }

    /// Sends a file, on the socket of our ring or else in a call of its own. The peer finds it when it next looks.
    pub(super) fn pass(
        &self,
        peer: Peer,
        kind: Passed,
        [label, offset]: [u64; 2],
        file: impl AsFd,
    ) -> io::Result<()> {
        let (trailer, file) = ([kind as u64, label, offset], Some(file.as_fd()));
        let ring = self.neighbours.get(peer.index()).and_then(|it| it.outbound.as_ref());
        match ring.filter(|ring| ring.link.socket.is_some()) {
            Some(ring) => Ok(ring.link.send(trailer.as_bytes(), file)?),
            None => self.call(peer, Greeting::new(Purpose::File), Some(trailer), file).map(drop),
        }
    }

    /// Takes in the files that `peer` has passed so far.
    pub(super) fn collect_files(&mut self, peer: Peer) {
        self.accept_all();
        if self.inbound(peer).is_some() {
            self.read_sockets(peer);
        }
    }

    /// Sends the close packet to a peer with which we share no memory to leave it in.
    pub(super) fn call_to_close(&self, peer: Peer, close_packet: ClosePacket) {
        let greeting = Greeting { close_packet, ..Greeting::new(Purpose::ClosePacket) };
        let _ = self.call(peer, greeting, None, None);
    }

    pub(super) fn call(
        &self,
        peer: Peer,
        greeting: Greeting,
        trailer: Option<Trailer>,
        file: Option<BorrowedFd<'_>>,
    ) -> io::Result<LocalSocket> {
        let message = self.context.greet(peer, greeting, MAX_HANDSHAKE).ok_or(Errno::NOMEM)?;
        let message = [&message, trailer.as_slice().as_bytes()].concat();
        for _ in 0..CALLS {
            let socket = local::connect(self.context.contact(peer).header.id.get())?;
            // Anyone may take a name that its owner has left.
            let link = LocalSocket::new(socket.into()).ok_or(Errno::CONNREFUSED)?;
            match link.send(&message, file) {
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
                        if self.is_present(peer) && !self.hears(peer) {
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
        let mut bytes = [0; MAX_HANDSHAKE + size_of::<Trailer>()];
        let received = local::receive(socket, &mut bytes);
        if !must_go && matches!(received, Err(Errno::AGAIN)) {
            return None;
        }
        let mut link = self.callers.remove(id)?;
        let (length, file) = received.ok().filter(|received| received.0 > 0)?;
        let (message, trailer) = split_trailer(bytes.get_mut(..length)?);
        let heard = self.context.hear(Lanes::SHM, message);
        let log = |why| self.context.log.debug(format_args!("dropped a local connection: {why}"));
        let (peer, greeting) = heard.map_err(log).ok()?;
        self.add(peer, true);
        match greeting.purpose {
            Purpose::Queue if self.context.is_of_job(peer) => {
                self.ensure_pair(peer).process = link.process;
                self.admit_sender(peer, trailer, file);
            }
            _ if !self.is_present(peer) => {}
            Purpose::ClosePacket => {
                *self.standing(peer) = Standing::Leaving;
                self.ensure_pair(peer).close_packet = greeting.close_packet;
                self.look_for_closes();
            }
            Purpose::File => self.ensure_pair(peer).files.keep(trailer, file),
            Purpose::Ring if !self.hears(peer) => {
                let watched = link.watch(&self.context.poller, peer.0);
                match watched.and_then(|()| map_ring(peer, greeting, file)) {
                    Ok(mut inbound) => {
                        self.ensure_pair(peer).process = link.process;
                        inbound.link = link;
                        self.admit(inbound);
                    }
                    Err(error) => self.lose(Loss::system(peer, "map its ring", error)),
                }
            }
            _ => {}
        }
        Some(())
    }

    /// Whether the peer has a ring or a queue to us.
    pub(super) fn hears(&self, peer: Peer) -> bool {
        self.place(peer) < self.inbound.len() || self.queue_from(peer).is_some()
    }

    pub(super) fn admit(&mut self, inbound: Inbound) {
        let peer = inbound.peer;
        self.neighbours[peer.index()].inbound = self.inbound.len() as u32;
        self.inbound.push(inbound);
        self.rouse(peer);
    }
}

/// The greeting and its body, and the trailer after them, or else zeros.
fn split_trailer(bytes: &mut [u8]) -> (&mut [u8], Trailer) {
    let body = Greeting::parse(bytes).map_or(0, |it| it.length.min(MAX_HANDSHAKE as u64) as usize);
    let (message, rest) = bytes.split_at_mut(bytes.len().min(Greeting::SIZE + body));
    (message, Trailer::read_from_bytes(rest).unwrap_or_default())
}

fn map_ring(peer: Peer, greeting: Greeting, file: Option<OwnedFd>) -> io::Result<Inbound> {
    let geometry = Geometry::new(greeting.ring_cells, greeting.ring_bytes);
    // The kernel drops a file for which we have no descriptor left.
    Inbound::new(&file.ok_or(Errno::MFILE)?, geometry.ok_or(io::ErrorKind::InvalidData)?, peer)
}
