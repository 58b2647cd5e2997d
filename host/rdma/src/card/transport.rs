//! Takes each call of the worker's to UD, or to the RC or DC lane.

use super::{Card, SOCKETS};
use crate::connected::Connected;
use crate::costs;
use crate::lanes::CardLanes;
use crate::ud::allows_ip;
use sinew_base::sys::poller::{Source, Token};
use sinew_base::transport::{Description, Holder, Listen, Loss, Open, Packet, Reach};
use sinew_base::transport::{Transport, WorkerContext};
use sinew_base::{Error, Result};
use sinew_core::access::{Key, Rights, Window};
use sinew_core::config::{self, Lanes};
use sinew_core::engine::{Fabric, Fault, Inbox, Intake, Transfer};
use sinew_core::memory::{Kind, Segment, SendBuffer};
use sinew_core::proto::Table;
use sinew_core::route::Lane;
use sinew_core::table::Handle;
use sinew_core::ud::Phase;
use sinew_core::wire::{AddressHeader, CardAddress, CardPort, ClosePacket, Header, Region};
use sinew_core::{Nanos, Peer};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

impl Open for Card {
    fn open(context: &Arc<WorkerContext>, reach: Reach) -> Result<Option<Card>> {
        let settings = &context.settings;
        // A job that shared memory will carry pins nothing, and hears nothing of cards.
        let is_one_node = reach == Reach::Loopback
            && settings.text(&config::NODE).is_none()
            && settings.lanes().intersects(Lanes::SHM);
        if reach == Reach::Nobody || is_one_node {
            return Ok(None);
        }
        let (lanes, queues) = CardLanes::open(context);
        let reasons = lanes.verdicts.iter().filter_map(|it| Some((it.0, it.1.clone().err()?)));
        *context.unopened.lock() = (reasons.collect(), lanes.ports.problem.clone());
        if let Some((link, _)) = &queues {
            let ports = link.rails.iter().map(|it| (it.rail.address, it.sends.qp.number().into()));
            context
                .rails
                .get_or_init(|| ports.map(|(address, qp)| CardPort { address, qp }).collect());
        }
        let card = queues.map(|(link, connected)| Card::new(context, lanes, link, connected));
        card.transpose().map_err(|error| Error::system("start the network lanes", error))
    }

    fn describe_unopened(description: &mut Description<'_>) {
        CardLanes::open(description.context).0.describe(description);
    }
}

// SAFETY: a card lets go of a buffer before its transfer or its peer is reported.
unsafe impl Transport for Card {
    fn lanes(&self) -> Lanes {
        Lanes::CARD
    }

    fn table(&self, lane: Lane, kind: Kind) -> Table {
        costs::table(&self.context, &self.lanes.ports.rails, lane, kind)
    }

    fn advertise(&mut self, listen: &Listen<'_>, header: &mut AddressHeader) {
        let lanes = Lanes::from_iter(self.lanes.opened().map(Lane::flags)).bits().into();
        header.card = CardAddress { lanes, udp: 0.into() };
        // A worker that expects only neighbours must not be seen to listen elsewhere.
        let is_local = listen.reach == Reach::LoopbackFirst;
        let ips =
            &Vec::from_iter(listen.ips.iter().copied().filter(|ip| !is_local || ip.is_loopback()));
        if allows_ip(&self.context) {
            let listen = &Listen { ips, ..*listen };
            let port = self.bindings.cover(listen, socket2::Type::DGRAM, |socket| {
                self.events.watch(&socket, Token(Source::of(Lane::UdVerbs), SOCKETS))?;
                self.ud.link_mut().ip.socket.add(socket);
                Ok(())
            });
            header.card.udp = port.into();
        }
    }

    fn connect(&mut self, lane: Lane, peer: Peer) {
        self.ud.reliable.expect(peer);
        if let Some(connected) = self.connected.as_mut().filter(|_| lane.is_connected()) {
            connected.admit(peer);
            connected.expect(peer);
        }
    }

    #[inline(always)]
    fn send<H: Header>(&mut self, lane: Lane, packet: Packet<'_, H>, _: bool) -> bool {
        let connected = self.connected.as_mut().filter(|_| lane.is_connected());
        let Some(connected) = connected else { return self.send_on_ud(packet) };
        let sent = connected.send(packet.to, packet.header.as_bytes(), packet.payload);
        self.send_wire_ups();
        sent.unwrap_or_else(|| self.send_on_ud(packet))
    }

    #[inline(always)]
    fn send_inline<H: Header>(&mut self, lane: Lane, packet: Packet<'_, H, &[u8]>) -> bool {
        let Packet { to, header, payload, .. } = packet;
        let is_sent = lane == Lane::RcMlx5
            && self.connected.as_mut().is_some_and(
                #[inline(always)]
                |it| it.send_short::<false>(to, header.as_bytes(), payload).is_some(),
            );
        is_sent || self.send_unless_short_on_rc(lane, to, header, payload)
    }

    #[inline(always)]
    fn poll(&mut self, inbox: &mut impl Inbox, losses: &mut Vec<Loss>) {
        if !self.poll_briefly(inbox) {
            self.poll_fully(inbox, losses);
        }
    }

    fn has_answered(&self, peer: Peer) -> bool {
        self.ud.reliable.phase(peer) == Phase::Open
    }

    /// The close packet follows the last packet on RC or DC.
    fn close(&mut self, peer: Peer, packet: ClosePacket) -> bool {
        self.poll_fully_next();
        self.lost.iter().all(|&(lost, fault)| lost != peer || fault == Fault::Left)
            && self.connected.as_mut().is_none_or(|connected| connected.is_delivered(peer))
            && self.ud.close(peer, packet)
    }

    /// Once this returns, nothing that the peer has posted or posts reaches our memory.
    fn abort(&mut self, peer: Peer) {
        if let Some(connected) = &mut self.connected {
            connected.forget(peer);
            connected.memory.forget(peer);
        }
        self.ud.abort(peer);
        self.ud.link_mut().forget(peer);
        self.lost.retain(|lost| lost.0 != peer);
    }

    fn event(&mut self, _: u32) {
        self.take_events();
    }

    fn bypasses_kernel(&self) -> bool {
        true
    }

    fn arm(&mut self) -> Nanos {
        self.arm_queues();
        if self.connected.as_ref().is_some_and(Connected::has_news) {
            Nanos(0)
        } else {
            Nanos::NEVER
        }
    }

    fn deadline(&self) -> Nanos {
        let deadline = self.ud.deadline().min(self.ud.link().deadline());
        self.connected.as_ref().map_or(deadline, |connected| connected.deadline().min(deadline))
    }

    fn serve(&mut self) -> bool {
        self.take_events();
        self.arm_queues();
        match self.connected {
            Some(_) => self.poll_ud(|_, _, _| Intake::Later),
            None => self.ud.reliable.serve(),
        }
        let progressed = self.poll_connected();
        self.finish_poll();
        if let Some(connected) = &mut self.connected {
            connected.memory.drop_unmapped();
        }
        progressed || !self.lost.is_empty() || self.ud.reliable.has_news()
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.events.as_fd()]
    }

    fn describe(&self, description: &mut Description<'_>) {
        self.lanes.describe(description);
    }

    fn retransmitted(&self, peer: Peer) -> u64 {
        self.ud.reliable.retransmitted(peer)
    }

    fn drops(&self) -> Vec<(Lane, &'static str, u64)> {
        let ud = self.ud.drops().map(|(reason, count)| (self.ud_lane(), reason, count));
        let strays = self.connected.iter().map(|it| (it.lane, "stray", it.counts.strays));
        ud.into_iter().chain(strays).collect()
    }

    fn summary(&self) -> Vec<(Lane, String)> {
        let connected = self.connected.iter().map(|it| (it.lane, it.summary()));
        connected.chain([(self.ud_lane(), self.ud.summary())]).collect()
    }

    fn share(&mut self, peer: Peer, key: Key, memory: Segment, rights: Rights) -> Option<Window> {
        self.connected_to(peer)?.memory.share(peer, key, memory, rights)
    }

    fn withdraw(&mut self, key: Key) {
        if let Some(connected) = &mut self.connected {
            connected.memory.withdraw(key);
        }
    }

    fn expose(
        &mut self,
        peer: Peer,
        request: Handle,
        data: &SendBuffer,
        block: Holder,
    ) -> Option<Region> {
        let base = data.contiguous().filter(|_| !data.is_empty())?;
        let memory = Segment { base, length: data.len() };
        self.poll_fully_next();
        self.connected_to(peer)?.memory.expose(peer, request, memory, block)
    }

    fn transfer(&mut self, peer: Peer, request: Handle, transfer: Transfer, block: Holder) -> bool {
        let Some(connected) = &mut self.connected else { return false };
        let is_taken = connected.transfer(peer, request, transfer, block).is_some();
        if let Transfer::Pull(..) = transfer {
            self.poll_fully_next();
        }
        self.send_wire_ups();
        is_taken
    }
}
