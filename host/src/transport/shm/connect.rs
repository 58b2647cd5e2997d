//! Making rings on first use, and noticing when their other ends are gone.
//!
//! The writer makes the ring, queues a connection that carries it, and starts writing at once. The
//! reader may pick it up at any later time, even after the writer has ended.

use super::channel::{Inbound, LocalSocket, Outbound, PassedDescriptor};
use super::{NOWHERE, Neighbour, Shm, Standing};
use crate::Error;
use crate::sys::accept::{Acceptor, Step, is_readable};
use crate::sys::poller::{Source, Token};
use crate::sys::{local, mapping};
use rustix::io::Errno;
use sinew_base::transport::Loss;
use sinew_core::config::Lanes;
use sinew_core::engine::{Fault, Inbox};
use sinew_core::ring::Geometry;
use sinew_core::route::Lane;
use sinew_core::wire::{ClosePacket, Greeting, MAX_HANDSHAKE, Purpose};
use sinew_core::{Nanos, Peer};
use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

/// How many files of regions, and of team segments, are kept for a peer until they are mapped.
const MOST_PASSED: usize = 64;
/// How often in a row a call that has been evicted is made again.
const CALLS: usize = 4;
const OWN_RING: Geometry = Geometry::new(1024, 256 << 10).unwrap();
const ASK_EVERY: Nanos = Nanos::millis(1000);

/// The number of the listener's events. A ring's socket has its peer's, and an unauthenticated one this bit beside
/// its descriptor.
pub(super) const LISTENER: u32 = u32::MAX;
const UNAUTHENTICATED: u32 = 1 << 31;

pub(super) fn token(number: u32) -> Token {
    Token(Source::of(Lane::Shm), number)
}

/// Connections of our user that have not said who they are.
pub(super) struct Unauthenticated {
    acceptor: Acceptor<i32>,
    /// By descriptor, with their process ids.
    sockets: BTreeMap<i32, (OwnedFd, i32)>,
}

impl Unauthenticated {
    /// A peer speaks without being asked, so it needs no grace. And its last ring must not wait behind a flood.
    pub fn new() -> Unauthenticated {
        Unauthenticated { acceptor: Acceptor::new(Nanos(0)), sockets: BTreeMap::new() }
    }
}

impl Shm {
    /// Makes sure of a ring to `peer`. If there is none, its loss or a retry is on the way.
    #[cold]
    pub(super) fn ensure_ring(&mut self, peer: Peer) -> bool {
        let link = &self.links[peer.index()];
        if link.outbound.is_some() || link.standing == Standing::Lost {
            return link.outbound.is_some();
        }
        let Err(error) = self.open(peer) else { return true };
        match Errno::from_io_error(&error) {
            // Its queue of connections is full, or too many files are on their way to someone.
            Some(Errno::AGAIN | Errno::TOOMANYREFS) => self.retrying = true,
            Some(Errno::CONNREFUSED) => self.gone(peer),
            _ => self.depart(
                peer,
                Fault::Unreachable,
                Error::system("make a ring", error).to_string(),
            ),
        }
        false
    }

    fn open(&mut self, peer: Peer) -> io::Result<()> {
        // A ring to oneself is best within the cache.
        let is_smaller = peer == self.context.me && self.geometry.data() > OWN_RING.data();
        let geometry = if is_smaller { OWN_RING } else { self.geometry };
        let file = mapping::create("sinew-ring", geometry.size() as u64)?;
        let mut outbound = Outbound::new(&file, geometry, LocalSocket::OWN, self.light)?;
        if peer == self.context.me {
            self.admit(Inbound::new(&file, geometry, peer, LocalSocket::OWN)?);
        } else {
            let (socket, process) = self.call(peer, None, Some(file.as_fd()))?;
            self.context.poller.watch(&socket, token(peer.0))?;
            outbound.line = LocalSocket { socket: Some(socket), process };
            self.context
                .log
                .debug(format_args!("made a ring of {} bytes to rank {peer}", geometry.size()));
        }
        self.links[peer.index()].outbound = Some(Box::new(outbound));
        Ok(())
    }

    fn call(
        &self,
        peer: Peer,
        close_packet: Option<ClosePacket>,
        file: Option<BorrowedFd<'_>>,
    ) -> io::Result<(OwnedFd, i32)> {
        let (ring_cells, ring_bytes) = (self.geometry.cells(), self.geometry.data());
        let greeting = match close_packet {
            Some(close_packet) => Greeting { close_packet, ..Greeting::new(Purpose::ClosePacket) },
            None => Greeting { ring_cells, ring_bytes, ..Greeting::new(Purpose::Ring) },
        };
        let message = self.context.greet(peer, greeting, MAX_HANDSHAKE).ok_or(Errno::NOMEM)?;
        let address = self.context.contact(peer).header;
        for _ in 0..CALLS {
            let socket = local::connect(address.id.get())?;
            // Anyone may take a name that its owner has left.
            let process = local::same_user(&socket).ok_or(Errno::CONNREFUSED)?;
            match local::send(&socket, &message, file) {
                // It has evicted us, or else has ended and will refuse the next call.
                Err(Errno::PIPE | Errno::CONNRESET) => {}
                sent => return Ok(sent.map(|()| (socket, process))?),
            }
        }
        Err(Errno::AGAIN.into())
    }

    pub(super) fn take_event(&mut self, number: u32) {
        match number {
            LISTENER => self.accept_new(),
            UNAUTHENTICATED.. => self.hear((number - UNAUTHENTICATED) as i32, false),
            _ => self.answer(Peer(number)),
        }
    }

    /// Takes in whatever has been sent to our listener so far.
    pub(super) fn accept(&mut self) {
        for descriptor in Vec::from_iter(self.unauthenticated.sockets.keys().copied()) {
            self.hear(descriptor, false);
        }
        self.accept_new();
    }

    fn accept_new(&mut self) {
        while !self.deaf
            && let Some(step) = self.unauthenticated.acceptor.next(&[&self.listener])
        {
            match step {
                Step::Accepted(socket) => match local::same_user(&socket) {
                    Some(process) if is_readable(&socket) => self.identify(socket.into(), process),
                    Some(process) => self.hold(socket.into(), process),
                    None => {}
                },
                Step::Evict(descriptor) => self.hear(descriptor, true),
                Step::Failed(error) => self.stop_listening(Error::system("accept its ring", error)),
            }
        }
    }

    fn hold(&mut self, socket: OwnedFd, process: i32) {
        let descriptor = socket.as_raw_fd();
        let watched =
            self.context.poller.watch(&socket, token(UNAUTHENTICATED | descriptor as u32));
        self.unauthenticated.acceptor.hold(descriptor);
        self.unauthenticated.sockets.insert(descriptor, (socket, process));
        if watched.is_err() {
            self.hear(descriptor, true);
        }
    }

    /// Identifies a held connection if it has spoken, and else closes it if it `must_go`.
    fn hear(&mut self, descriptor: i32, must_go: bool) {
        let Unauthenticated { acceptor, sockets } = &mut self.unauthenticated;
        let Some((socket, _)) = sockets.get(&descriptor) else { return };
        if !is_readable(socket) {
            if !must_go {
                return;
            }
            // From here on a greeting fails at its sender, which calls again. One that has just
            // come is still read, so no ring is lost.
            let _ = rustix::net::shutdown(socket, rustix::net::Shutdown::Read);
        }
        acceptor.release(descriptor);
        if let Some((socket, process)) = sockets.remove(&descriptor) {
            self.context.poller.forget(&socket);
            self.identify(socket, process);
        }
    }

    /// We cannot tell who is calling, so nobody new can be heard until a peer comes or goes.
    fn stop_listening(&mut self, error: Error) {
        self.context.poller.forget(&self.listener);
        self.deaf = true;
        for peer in (0..self.links.len() as u32).map(Peer) {
            let link = &self.links[peer.index()];
            if peer != self.context.me
                && link.inbound == NOWHERE
                && link.standing == Standing::Present
            {
                self.depart(peer, Fault::Unreachable, error.to_string());
            }
        }
    }

    fn identify(&mut self, socket: OwnedFd, process: i32) {
        let mut bytes = [0; MAX_HANDSHAKE];
        let Ok((length @ 1.., file)) = local::receive(&socket, &mut bytes) else { return };
        let (peer, greeting) =
            match self.context.hear(Lanes::SHM, &mut bytes[..length.min(MAX_HANDSHAKE)]) {
                Ok(heard) => heard,
                Err(denied) => {
                    return self
                        .context
                        .log
                        .debug(format_args!("dropped a local connection: {denied}"));
                }
            };
        self.add(peer, true);
        let link = &mut self.links[peer.index()];
        if link.standing != Standing::Present {
            return;
        }
        match greeting.purpose {
            Purpose::ClosePacket => link.standing = Standing::Leaving(greeting.close_packet),
            Purpose::Ring if link.inbound == NOWHERE => {
                match self.map_ring(peer, greeting, file, socket, process) {
                    Ok(inbound) => self.admit(inbound),
                    Err(error) => self.depart(
                        peer,
                        Fault::Unreachable,
                        Error::system("map its ring", error).to_string(),
                    ),
                }
            }
            _ => {}
        }
    }

    fn map_ring(
        &self,
        peer: Peer,
        greeting: Greeting,
        file: Option<OwnedFd>,
        socket: OwnedFd,
        process: i32,
    ) -> io::Result<Inbound> {
        let geometry = Geometry::new(greeting.ring_cells, greeting.ring_bytes);
        let geometry = geometry.ok_or(io::ErrorKind::InvalidData)?;
        // The kernel drops a file for which we have no descriptor left.
        let mut inbound =
            Inbound::new(file.ok_or(Errno::MFILE)?, geometry, peer, LocalSocket::OWN)?;
        self.context.poller.watch(&socket, token(peer.0))?;
        inbound.line = LocalSocket { socket: Some(socket), process };
        Ok(inbound)
    }

    fn admit(&mut self, inbound: Inbound) {
        let peer = inbound.peer;
        self.links[peer.index()].inbound = self.inbound.len() as u32;
        self.inbound.push(inbound);
        self.rouse(peer);
    }

    /// One of the peer's sockets has news.
    pub(super) fn answer(&mut self, peer: Peer) {
        let outbound = self.links[peer.index()].outbound.as_ref();
        let mut open = outbound.is_none_or(|outbound| outbound.line.listen(|_, _| {}));
        if let Some(inbound) = self.inbound(peer) {
            open &= inbound.line.listen(|passed, file| match passed {
                PassedDescriptor::Heap => inbound.heap.file = Some(file),
                PassedDescriptor::TeamSegment(label) => {
                    inbound.segments.push_front((label, file));
                    inbound.segments.truncate(MOST_PASSED);
                }
                PassedDescriptor::Region(secret) => {
                    inbound.regions.push_front((secret, file));
                    inbound.regions.truncate(MOST_PASSED);
                }
            });
            self.rouse(peer);
        }
        if !open {
            self.gone(peer);
        }
    }

    /// A child that a peer has forked keeps its sockets open, so its process is asked after too.
    pub fn notice_hidden_deaths(&mut self, now: Nanos) {
        if now - self.asked < ASK_EVERY {
            return;
        }
        self.asked = now;
        for peer in (0..self.links.len() as u32).map(Peer) {
            let link = &self.links[peer.index()];
            let inbound = self.inbound.get(link.inbound as usize).map(|inbound| &inbound.line);
            let line = inbound.or(link.outbound.as_ref().map(|outbound| &outbound.line));
            if line.is_some_and(|line| local::has_ended(line.process)) {
                self.answer(peer);
                self.gone(peer);
            }
        }
    }

    /// The peer's worker has closed its sockets, so it copies and writes no more.
    fn gone(&mut self, peer: Peer) {
        // Its ring or its close packet may still be waiting to be accepted.
        self.accept();
        let link = &mut self.links[peer.index()];
        let mut close_packet = if let Standing::Leaving(close_packet) = link.standing {
            Some(close_packet)
        } else {
            None
        };
        if let Some(outbound) = link.outbound.take() {
            close_packet = close_packet.or(outbound.writer.control().received_close());
            outbound.line.socket.iter().for_each(|socket| self.context.poller.forget(socket));
        }
        if let Some(inbound) = self.inbound.get_mut(link.inbound as usize) {
            close_packet = close_packet.or(inbound.reader.control().received_close());
            let line = std::mem::replace(&mut inbound.line, LocalSocket::OWN);
            line.socket.iter().for_each(|socket| self.context.poller.forget(socket));
        }
        self.lose(match close_packet {
            Some(packet)
                if packet == ClosePacket::ABORT
                    || packet.after_losing == Some(self.context.me)
                        && self.context.is_rank(peer) =>
            {
                Loss::new(
                    peer,
                    Fault::Restarted,
                    "it could not keep its connection to us; see its own output for why",
                )
            }
            _ => Loss::ended(peer, close_packet),
        });
    }

    /// The peer has broken the protocol. Its process may live on, so its claims must stay mapped.
    #[cold]
    pub(super) fn cut_off(&mut self, peer: Peer) {
        if let Some(inbound) = self.inbound(peer) {
            inbound.broken = true;
        }
        self.depart(
            peer,
            Fault::Malformed,
            "its ring holds bytes that are not a packet; look for a stray write in its process"
                .into(),
        );
    }

    pub(super) fn depart(&mut self, peer: Peer, fault: Fault, detail: String) {
        self.lose(Loss::new(peer, fault, detail));
    }

    fn lose(&mut self, loss: Loss) {
        if std::mem::replace(&mut self.links[loss.peer.index()].standing, Standing::Lost)
            != Standing::Lost
        {
            self.rouse(loss.peer);
            self.departing.push(loss);
        }
    }

    #[cold]
    pub(super) fn report_losses(&mut self, inbox: &mut impl Inbox, losses: &mut Vec<Loss>) {
        for loss in std::mem::take(&mut self.departing) {
            if self
                .inbound(loss.peer)
                .is_some_and(|inbound| !inbound.broken && inbound.reader.is_ready())
            {
                self.departing.push(loss);
                continue;
            }
            self.retire(loss.peer, ClosePacket::ABORT);
            loss.log(&self.context);
            inbox.lost(loss.peer, loss.fault);
            losses.push(loss);
        }
    }

    /// Stops polling a lost peer, and lets it know if it is still there. The engine may yet ask
    /// about its claims, so a ring from it stays mapped.
    pub(super) fn retire(&mut self, peer: Peer, close_packet: ClosePacket) {
        self.rest(peer);
        self.revoke(peer);
        self.take_leave(peer, close_packet);
        let outbound = self.links[peer.index()].outbound.take();
        outbound
            .iter()
            .flat_map(|outbound| &outbound.line.socket)
            .for_each(|socket| self.context.poller.forget(socket));
        if let Some(inbound) = self.inbound(peer) {
            (inbound.broken, inbound.heap) = (true, Default::default());
            if let Some(socket) = &inbound.line.socket {
                let _ = rustix::net::shutdown(socket, rustix::net::Shutdown::Write);
            }
        }
    }

    /// Lets a neighbour tell our leaving from our death.
    pub(super) fn send_close(&mut self, peer: Peer, packet: ClosePacket) {
        if !self.context.is_rank(peer) {
            self.hang_up(peer, packet);
        } else if peer != self.context.me
            && self.links[peer.index()].standing == Standing::Present
            && !self.take_leave(peer, packet)
        {
            let _ = self.call(peer, Some(packet), None);
        }
    }

    pub(super) fn hang_up(&mut self, peer: Peer, packet: ClosePacket) {
        let was_open = std::mem::replace(&mut self.links[peer.index()].standing, Standing::Lost)
            != Standing::Lost;
        if self.departing.extract_if(.., |loss| loss.peer == peer).count() > 0 || was_open {
            self.retire(peer, packet);
        }
    }

    /// Drops the ring of a peer that has been hung up on.
    pub(super) fn unmap(&mut self, peer: Peer) {
        let place =
            std::mem::replace(&mut self.links[peer.index()], Neighbour::new(Standing::Elsewhere))
                .inbound;
        if place != NOWHERE {
            if let Some(socket) = &self.inbound.swap_remove(place as usize).line.socket {
                self.context.poller.forget(socket);
            }
            if let Some(moved) = self.inbound.get(place as usize) {
                self.links[moved.peer.index()].inbound = place;
            }
        }
        self.listen_again();
    }

    /// There may be descriptors to spare by now.
    pub(super) fn listen_again(&mut self) {
        self.deaf =
            self.deaf && self.context.poller.watch(&self.listener, token(LISTENER)).is_err();
    }

    /// Leaves the close packet in a ring that we share with `peer`, and returns whether there is one.
    fn take_leave(&self, peer: Peer, close_packet: ClosePacket) -> bool {
        let link = &self.links[peer.index()];
        let outbound = link.outbound.as_ref().map(|outbound| outbound.writer.control());
        let inbound =
            self.inbound.get(link.inbound as usize).map(|inbound| inbound.reader.control());
        outbound.into_iter().chain(inbound).map(|control| control.send_close(close_packet)).count()
            > 0
    }
}
