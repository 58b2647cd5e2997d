//! The `udp` lane: the core's reliable connections, on one socket for all peers.

mod link;

use super::bindings::Bindings;
use crate::Result;
use crate::sys::poller::{Source, Token};
use link::SocketLink;
use sinew_base::transport::datagram::DatagramLane;
use sinew_base::transport::{Description, Listen, Loss, Open, Packet, Reach};
use sinew_base::transport::{Transport, WorkerContext, devices};
use sinew_core::config::Lanes;
use sinew_core::engine::{Fabric, Inbox};
use sinew_core::memory::Kind;
use sinew_core::proto::{Profile, Table};
use sinew_core::route::Lane;
use sinew_core::wire::{AddressHeader, ClosePacket, Header};
use sinew_core::{Nanos, Peer};
use socket2::Type;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

const PROFILE: Profile = Profile::packets(64 << 10, 5000, 2500);

pub(super) struct Udp {
    context: Arc<WorkerContext>,
    bindings: Bindings,
    /// It is made with the first socket.
    lane: Option<DatagramLane<SocketLink>>,
}

/// Does all that needs no engine. Returns whether the network has said that a peer has ended.
fn tend(lane: &mut DatagramLane<SocketLink>) -> bool {
    let is_greeted = !lane.take_greetings().is_empty();
    let ended = lane.link_mut().read_errors();
    if !ended.is_empty() {
        // A peer's last datagrams, with its close packet, come before the news that it has gone.
        lane.reliable.serve();
    }
    for &(peer, fault) in &ended {
        lane.reliable.abort(peer, fault);
    }
    is_greeted || !ended.is_empty()
}

impl Open for Udp {
    fn open(context: &Arc<WorkerContext>, _: Reach) -> Result<Option<Udp>> {
        Ok(Some(Udp { context: context.clone(), bindings: Bindings::default(), lane: None }))
    }
}

// SAFETY: it copies each payload before it returns.
unsafe impl Transport for Udp {
    fn lanes(&self) -> Lanes {
        Lanes::UDP
    }

    fn describe(&self, description: &mut Description<'_>) {
        description.interfaces(Lane::Udp, "over");
        description.protocols(Lane::Udp, |kind| self.table(Lane::Udp, kind));
    }

    fn table(&self, _: Lane, _: Kind) -> Table {
        self.context.table(PROFILE, Lanes::UDP, Kind::Ordinary)
    }

    fn advertise(&mut self, listen: &Listen<'_>, header: &mut AddressHeader) {
        let (context, allowed) = (&self.context, self.context.settings.lanes());
        // A datagram socket cannot wait to listen as `tcp`'s do, so it leaves such a worker's callers to that lane.
        if !allowed.contains(Lanes::UDP)
            || listen.reach == Reach::LoopbackFirst && allowed.contains(Lanes::TCP)
        {
            return;
        }
        let (port, sockets) = self.bindings.cover(listen, Type::DGRAM);
        header.udp_port = port.into();
        for socket in sockets {
            if self.context.poller.watch(&socket, Token(Source::of(Lane::Udp), 0)).is_err() {
                header.udp_port = 0.into();
            } else if let Some(lane) = &mut self.lane {
                lane.link_mut().socket.add(socket);
            } else {
                let link = SocketLink::new(self.context.clone(), socket);
                let window = link.window();
                self.lane = Some(DatagramLane::new(context, Lanes::UDP, link, PROFILE, window));
            }
        }
    }

    fn connect(&mut self, _: Lane, peer: Peer) {
        if let Some(lane) = &mut self.lane {
            lane.reliable.expect(peer);
        }
    }

    fn send<H: Header>(&mut self, _: Lane, packet: Packet<'_, H>, may_delay: bool) -> bool {
        let Some(lane) = &mut self.lane else { return false };
        let queued = lane.reliable.queue(packet.to, packet.header, packet.payload);
        if !(queued && may_delay) {
            lane.reliable.flush();
        }
        queued
    }

    fn flush(&mut self) {
        if let Some(lane) = &mut self.lane {
            lane.reliable.flush();
        }
    }

    fn poll(&mut self, inbox: &mut impl Inbox, losses: &mut Vec<Loss>) {
        let Some(lane) = &mut self.lane else { return };
        let mut lost = Vec::new();
        lane.poll(&mut lost, |from, front, back| inbox.packet(from, front, back));
        if tend(lane) {
            lane.poll(&mut lost, |from, front, back| inbox.packet(from, front, back));
            tend(lane);
        }
        for (peer, fault) in lost {
            inbox.lost(peer, fault);
            if losses.iter().all(|loss| loss.peer != peer) {
                let tried = || devices::tried(&self.context, peer, link::port(&self.context, peer));
                let loss = lane.loss(peer, fault, tried);
                losses.push(loss.with_undelivered(lane.reliable.has_undelivered(peer)));
            }
        }
    }

    fn close(&mut self, peer: Peer, packet: ClosePacket) -> bool {
        self.lane.as_mut().is_none_or(|lane| lane.close(peer, packet))
    }

    fn abort(&mut self, peer: Peer) {
        if let Some(lane) = &mut self.lane {
            lane.abort(peer);
            lane.link_mut().forget(peer);
        }
    }

    /// The socket is readable. If it has no datagram, that is for an error.
    fn event(&mut self, _: u32) {
        if let Some(lane) = &mut self.lane {
            lane.link_mut().socket.has_errors = true;
        }
    }

    fn deadline(&self) -> Nanos {
        self.lane.as_ref().map_or(Nanos::NEVER, DatagramLane::deadline)
    }

    fn serve(&mut self) -> bool {
        self.event(0);
        let Some(lane) = &mut self.lane else { return false };
        lane.link_mut().has_heard = false;
        lane.reliable.serve();
        tend(lane);
        // An acknowledgement may be the room that a send of the engine's waits for.
        lane.reliable.has_news() || lane.link().has_heard
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.lane.iter().flat_map(|lane| lane.link().socket.descriptors()).collect()
    }

    fn retransmitted(&self, peer: Peer) -> u64 {
        self.lane.as_ref().map_or(0, |lane| lane.reliable.retransmitted(peer))
    }

    fn drops(&self) -> Vec<(Lane, &'static str, u64)> {
        let drops = self.lane.iter().flat_map(DatagramLane::drops);
        drops.map(|(reason, count)| (Lane::Udp, reason, count)).collect()
    }

    fn summary(&self) -> Vec<(Lane, String)> {
        self.lane.iter().map(|lane| (Lane::Udp, lane.summary())).collect()
    }

    fn ip_of(&self, peer: Peer) -> Option<IpAddr> {
        self.lane.as_ref()?.link().ip_of(peer)
    }
}
