//! Making rings on first use, and noticing when their other ends are gone.
//!
//! The writer makes the ring, queues a connection that carries it, and starts writing at once. The
//! reader may pick it up at any later time, even after the writer has ended.

use super::channel::{Inbound, Line, Outbound, PassedDescriptor};
use super::{NOWHERE, Shm, Standing};
use crate::Error;
use crate::sys::accept::{Acceptor, Step, is_readable};
use crate::sys::poller::{Source, Token};
use crate::sys::{local, mapping};
use crate::transport::{Contact, Loss};
use rustix::io::Errno;
use sinew_core::engine::{Fault, Inbox};
use sinew_core::ring::Geometry;
use sinew_core::wire::{ClosePacket, Greeting, Purpose};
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
    pub(super) fn connect(&mut self, peer: Peer) -> bool {
        let link = &self.links[peer.index()];
        if link.outbound.is_some() || matches!(link.standing, Standing::Lost | Standing::Reserved) {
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
        let mut outbound = Outbound::new(&file, geometry, Line::OWN, self.light)?;
        if peer == self.context.me {
            self.admit(Inbound::new(&file, geometry, peer, Line::OWN)?);
        } else {
            let (socket, process) =
                self.call(peer, Purpose::Ring, geometry.cells(), Some(file.as_fd()))?;
            self.context.poller.watch(&socket, Token(Source::ShmPeer, peer.0))?;
            outbound.line = Line { socket: Some(socket), process };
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
        purpose: Purpose,
        count: u32,
        file: Option<BorrowedFd<'_>>,
    ) -> io::Result<(OwnedFd, i32)> {
        let Contact { header: address, alias, .. } = self.context.contact(peer);
        let length = self.geometry.data().into();
        let greeting = Greeting { purpose, from: alias, count, length, key: address.key.get() };
        for _ in 0..CALLS {
            let socket = local::connect(address.id.get())?;
            // Anyone may take a name that its owner has left.
            let process = local::same_user(&socket).ok_or(Errno::CONNREFUSED)?;
            match local::send(&socket, &greeting.to_bytes(), file) {
                // It has evicted us, or else has ended and will refuse the next call.
                Err(Errno::PIPE | Errno::CONNRESET) => {}
                sent => return Ok(sent.map(|()| (socket, process))?),
            }
        }
        Err(Errno::AGAIN.into())
    }

    pub fn event(&mut self, Token(source, number): Token) {
        match source {
            Source::ShmPeer => self.answer(Peer(number)),
            Source::ShmStranger => self.hear(number as i32, false),
            _ => self.accept_new(),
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
            self.context.poller.watch(&socket, Token(Source::ShmStranger, descriptor as u32));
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

    /// We cannot tell who is calling, so nobody new can be heard until a guest comes or goes.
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
        let mut bytes = [0; Greeting::SIZE];
        let Ok((length, file)) = local::receive(&socket, &mut bytes) else { return };
        let greeting = Greeting::parse(&bytes[..length.min(Greeting::SIZE)]).ok();
        let genuine = |greeting: &Greeting| {
            self.context.key_for(greeting.from) == Some(greeting.key)
                && greeting.from != self.context.me
        };
        let Some(greeting) = greeting.filter(genuine) else {
            return self.context.log.debug("dropped a local connection that did not show our key");
        };
        let peer = greeting.from;
        let Some(link) = self
            .links
            .get_mut(peer.index())
            .filter(|link| matches!(link.standing, Standing::Present | Standing::Reserved))
        else {
            return;
        };
        match greeting.purpose {
            Purpose::ClosePacket if link.standing == Standing::Present => {
                link.standing =
                    Standing::Leaving(ClosePacket::from_word(greeting.count).unwrap_or_default())
            }
            Purpose::Ring if link.inbound == NOWHERE => {
                match self.map_ring(greeting, file, socket, process) {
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
        greeting: Greeting,
        file: Option<OwnedFd>,
        socket: OwnedFd,
        process: i32,
    ) -> io::Result<Inbound> {
        let geometry =
            greeting.length.try_into().ok().and_then(|data| Geometry::new(greeting.count, data));
        let geometry = geometry.ok_or(io::ErrorKind::InvalidData)?;
        // The kernel drops a file for which we have no descriptor left.
        let mut inbound =
            Inbound::new(file.ok_or(Errno::MFILE)?, geometry, greeting.from, Line::OWN)?;
        self.context.poller.watch(&socket, Token(Source::ShmPeer, greeting.from.0))?;
        inbound.line = Line { socket: Some(socket), process };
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
            let line = std::mem::replace(&mut inbound.line, Line::OWN);
            line.socket.iter().for_each(|socket| self.context.poller.forget(socket));
        }
        self.lose(match close_packet {
            Some(ClosePacket { after_losing })
                if after_losing == Some(self.context.contact(peer).alias) =>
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
        // Our own ring to it, once it is known, will meet the same end.
        if self.links[loss.peer.index()].standing == Standing::Reserved {
            return;
        }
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
            self.retire(loss.peer, ClosePacket { after_losing: Some(loss.peer) });
            self.context.log.info(format_args!(
                "{} {}: {}",
                self.context.name(loss.peer),
                loss.fault,
                loss.detail
            ));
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

    /// Lets every neighbour tell our leaving from our death.
    pub fn send_close(&mut self, close_packet: ClosePacket) {
        let present = |peer: &Peer| {
            *peer != self.context.me && self.links[peer.index()].standing == Standing::Present
        };
        for peer in self
            .context
            .address_table
            .peers()
            .filter(present)
            .filter(|&peer| !self.take_leave(peer, close_packet))
        {
            let _ = self.call(peer, Purpose::ClosePacket, close_packet.to_word(), None);
        }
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
