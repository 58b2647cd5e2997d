//! The `udp` lane: the core's reliable connections, on one socket for all peers.

use super::reliable;
use crate::sys;
use crate::sys::datagrams::{Datagrams, LONGEST, path_mtu};
use crate::tables::Growing;
use crate::transport::devices::{self, candidates};
use crate::transport::{Loss, WorkerContext};
use sinew_core::engine::{Fabric, Fault, Inbox, Intake};
use sinew_core::memory::{Foreign, ReceiveBuffer, SendBuffer};
use sinew_core::proto::{Profile, Table, Thresholds};
use sinew_core::table::PeerMap;
use sinew_core::ud::{self, Link, Reliable};
use sinew_core::wire::{ClosePacket, Header};
use sinew_core::{Nanos, Peer};
use socket2::Socket;
use std::net::SocketAddr;
use std::sync::Arc;

/// What every IPv6 path carries, and so the size to use until the path is known.
const SAFE_MTU: usize = 1232;
/// How many batches are read in one poll.
const BATCHES: usize = 16;

pub(super) fn profile() -> Profile {
    let mut profile = Profile::packets(64 << 10, 5000, 2500);
    profile.max_eager = 256 << 10;
    profile
}

/// The way to one peer.
struct Path {
    peer: Peer,
    /// Where its handshake came from. Until then, every candidate is asked.
    address: Option<SocketAddr>,
    mtu: u32,
    /// One bit for each candidate that has nothing on the peer's port.
    refused: u32,
    since: Nanos,
}

const _: () =
    assert!(ud::BYTES_PER_PEER + size_of::<Path>() + 4 + sinew_core::engine::BYTES_PER_PEER <= 512);

struct Wire {
    context: Arc<WorkerContext>,
    socket: Datagrams,
    paths: PeerMap<Path, Growing>,
    /// Whether a datagram has come since this was cleared.
    heard: bool,
}

impl Path {
    fn new(peer: Peer) -> Path {
        Path { peer, address: None, mtu: SAFE_MTU as u32, refused: 0, since: sys::now() }
    }

    /// The narrowest of what the kernel knows of the path, and the peer's own interface.
    fn measure(&mut self, context: &WorkerContext) {
        let Some(address) = self.address else { return };
        let theirs = candidates(context, self.peer)
            .iter()
            .find(|candidate| candidate.ip == address.ip())
            .map_or(1500, |candidate| candidate.mtu);
        let headers = if address.is_ipv4() { 28 } else { 48 };
        self.mtu = path_mtu(address)
            .map_or(SAFE_MTU, |mtu| mtu.min(theirs).saturating_sub(headers).clamp(512, LONGEST))
            as u32;
    }
}

impl Wire {
    /// The way to whoever has this number is to be found anew.
    fn forget(&mut self, guest: Peer) {
        self.paths.get_mut(guest).into_iter().for_each(|path| *path = Path::new(guest));
    }
}

fn port(context: &WorkerContext, peer: Peer) -> u16 {
    context.contact(peer).header.udp_port.get()
}

impl Link for Wire {
    fn now(&self) -> Nanos {
        sys::now()
    }

    fn mtu(&mut self, to: Peer) -> usize {
        self.paths.get(to).map_or(SAFE_MTU, |path| path.mtu as usize)
    }

    fn send(&mut self, to: Peer, length: usize, fill: impl FnOnce(&mut [u8])) {
        let Ok(path) = self.paths.entry(to, || Path::new(to)) else { return };
        if let Some(address) = path.address {
            return fill(self.socket.stage(address, length));
        }
        let (mut datagram, waited) = (vec![0; length], sys::now() - path.since);
        fill(&mut datagram);
        for (place, candidate) in candidates(&self.context, to).into_iter().enumerate() {
            if candidate.delay <= waited || place <= path.refused.trailing_ones() as usize {
                self.socket
                    .stage((candidate.ip, port(&self.context, to)).into(), length)
                    .copy_from_slice(&datagram);
            }
        }
    }

    fn receive(&mut self, mut each: impl FnMut(&[u8]) -> Option<Peer>) {
        let mut take = |datagram: &[u8], from: SocketAddr| {
            self.heard = true;
            if let Some(Ok(path)) =
                each(datagram).map(|peer| self.paths.entry(peer, || Path::new(peer)))
            {
                path.address = Some(from);
                path.measure(&self.context);
                self.context.log.debug(format_args!(
                    "udp: rank {} is at {from}, with datagrams of {} bytes",
                    path.peer, path.mtu
                ));
            }
        };
        (0..BATCHES).take_while(|_| self.socket.receive(&mut take)).for_each(drop);
    }

    fn flush(&mut self) {
        self.socket.flush();
    }
}

pub(super) struct Udp(Reliable<Wire, Growing>);

impl Udp {
    pub fn datagrams(&mut self) -> &mut Datagrams {
        &mut self.0.link_mut().socket
    }

    pub fn new(context: Arc<WorkerContext>, socket: Socket) -> Udp {
        let socket = Datagrams::new(socket);
        // One sender alone must not overrun the socket, even with the longest datagrams.
        let longest = context
            .address_table
            .get(context.me)
            .interfaces
            .iter()
            .map(|interface| usize::from(interface.mtu.get()))
            .filter(|&mtu| mtu < 65_535)
            .max();
        let options = reliable::options(
            &context,
            socket.capacity() / 2 / longest.unwrap_or(LONGEST).max(SAFE_MTU),
        );
        Udp(Reliable::new(
            Wire { context, socket, paths: PeerMap::default(), heard: false },
            Table::new(profile(), Thresholds::default()),
            options,
        ))
    }

    pub fn send<H: Header>(
        &mut self,
        to: Peer,
        header: &H,
        payload: SendBuffer,
        hold: bool,
    ) -> bool {
        let queued = self.0.queue(to, header, payload);
        if !(queued && hold) {
            self.0.flush();
        }
        queued
    }

    pub fn flush(&mut self) {
        self.0.flush();
    }

    pub fn expect(&mut self, from: Peer) {
        self.0.expect(from);
    }

    pub fn introduce(&mut self, guest: Peer) {
        let context = self.0.link().context.clone();
        self.0.link_mut().forget(guest);
        reliable::introduce(&mut self.0, &context, guest);
    }

    pub fn part_with(&mut self, peer: Peer, close_packet: ClosePacket) -> bool {
        reliable::part_with(&mut self.0, peer, close_packet)
    }

    pub fn hang_up(&mut self, guest: Peer) {
        self.0.dismiss(guest);
        self.0.link_mut().forget(guest);
    }

    pub fn retransmitted(&self, peer: Peer) -> u64 {
        self.0.retransmitted(peer)
    }

    pub fn address_of(&self, peer: Peer) -> Option<SocketAddr> {
        self.0.link().paths.get(peer)?.address
    }

    pub fn drops(&self) -> [(&'static str, u64); 6] {
        reliable::drops(self.0.counters())
    }

    /// The socket is readable. If it has no datagram, that is for an error.
    pub fn event(&mut self) {
        self.0.link_mut().socket.has_errors = true;
    }

    pub fn poll(&mut self, inbox: &mut impl Inbox, losses: &mut Vec<Loss>) {
        let mut recorder = Recorder { inbox, lost: Vec::new() };
        self.0.poll(&mut recorder);
        if self.read_errors() {
            self.0.poll(&mut recorder);
        }
        for (peer, fault) in recorder.lost {
            if losses.iter().any(|loss| loss.peer == peer) {
                continue;
            }
            let context = &self.0.link().context;
            let tried = || devices::tried(context, peer, port(context, peer));
            let loss = reliable::loss(&self.0, context, peer, fault, tried);
            losses.push(loss.with_undelivered(self.0.has_undelivered(peer)));
        }
    }

    pub fn serve(&mut self) -> bool {
        self.0.link_mut().heard = false;
        self.0.serve();
        self.event();
        self.read_errors();
        // An acknowledgement may be the room that a send of the engine's waits for.
        self.0.has_news() || self.0.link().heard
    }

    /// Acts on what the network has sent back, and returns whether that ended a connection.
    fn read_errors(&mut self) -> bool {
        let mut ended = Vec::new();
        let Wire { context, socket, paths, .. } = self.0.link_mut();
        while socket.has_errors
            && let Some((to, error)) = socket.take_error()
        {
            for path in paths
                .values_mut()
                .iter_mut()
                .filter(|path| path.address.is_none_or(|address| address == to))
            {
                match (error, path.address) {
                    (libc::EMSGSIZE, _) => path.measure(context),
                    (libc::ECONNREFUSED, Some(_)) => ended.push((path.peer, Fault::Died)),
                    (libc::ECONNREFUSED, None) if port(context, path.peer) == to.port() => {
                        let all = candidates(context, path.peer);
                        path.refused |= all
                            .iter()
                            .position(|candidate| candidate.ip == to.ip())
                            .map_or(0, |place| 1 << place);
                        let waited = path.refused != 0
                            && sys::now() - path.since >= devices::refusal_counts_after(context);
                        ended.extend(
                            (waited || path.refused.count_ones() as usize == all.len())
                                .then_some((path.peer, Fault::Gone)),
                        );
                    }
                    _ => {}
                }
            }
        }
        if !ended.is_empty() {
            // A peer's last datagrams, with its close packet, come before the news that it has gone.
            self.0.serve();
        }
        ended.iter().for_each(|&(peer, fault)| self.0.abort(peer, fault));
        !ended.is_empty()
    }

    pub fn deadline(&self) -> Nanos {
        self.0.deadline()
    }

    pub fn close(&mut self, close_packet: ClosePacket) -> bool {
        let peers: Vec<_> = self.0.link().paths.values().iter().map(|path| path.peer).collect();
        peers.into_iter().fold(true, |done, peer| self.part_with(peer, close_packet) & done)
    }

    pub fn counts(&self) -> String {
        reliable::counts(self.0.counters())
    }
}

/// Passes everything on, and notes the losses.
struct Recorder<'a, I> {
    inbox: &'a mut I,
    lost: Vec<(Peer, Fault)>,
}

impl<I: Inbox> Inbox for Recorder<'_, I> {
    fn packet(&mut self, from: Peer, front: &[u8], back: Foreign<'_>) -> Intake {
        self.inbox.packet(from, front, back)
    }

    fn lost(&mut self, peer: Peer, fault: Fault) {
        self.lost.push((peer, fault));
        self.inbox.lost(peer, fault);
    }

    /// The ranks of a job do not restart, and one that came back would have missed messages.
    fn returned(&mut self, _: Peer) {}

    fn landing(&mut self, from: Peer, header: &[u8]) -> Option<ReceiveBuffer> {
        self.inbox.landing(from, header)
    }

    fn landed(&mut self, from: Peer, header: &[u8], length: usize) {
        self.inbox.landed(from, header, length);
    }
}
