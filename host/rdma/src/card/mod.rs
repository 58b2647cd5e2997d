//! The five lanes of a card as one transport, and the stages of its poll.

mod transport;

use crate::connected::Connected;
use crate::costs;
use crate::lanes::CardLanes;
use crate::rail::{explain, locate};
use crate::ud::UdLink;
use sinew_base::sys::poller::{Poller, Source, Token};
use sinew_base::transport::bindings::Bindings;
use sinew_base::transport::datagram::DatagramLane;
use sinew_base::transport::{Loss, Packet, Transport, WorkerContext};
use sinew_core::config::Lanes;
use sinew_core::engine::{Carry, Fabric, Fault, Inbox, Intake, Transfer};
use sinew_core::memory::{Foreign, SendBuffer};
use sinew_core::route::Lane;
use sinew_core::table::Handle;
use sinew_core::ud::Phase;
use sinew_core::wire::{Header, WireUp};
use sinew_core::{Nanos, Peer};
use sinew_hw::verbs::{Completions, Event};
use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

/// The token of the UDP sockets among a card's events.
const SOCKETS: u32 = 31;

/// While nothing comes over UD, so many polls that look at the first rail alone follow each full one.
const SHORT_POLLS: u8 = 31;

pub struct Card {
    context: Arc<WorkerContext>,
    ud: DatagramLane<UdLink>,
    connected: Option<Connected>,
    lanes: CardLanes,
    bindings: Bindings,
    /// Has the descriptors of the completion queues, then those of the devices, and the sockets.
    events: Poller,
    /// Whether every completion queue has been asked for an event since its last.
    is_armed: bool,
    /// How many more polls may be short.
    short_polls: u8,
    /// The losses that the engine has yet to hear of.
    lost: Vec<(Peer, Fault)>,
}

impl Card {
    fn new(
        context: &Arc<WorkerContext>,
        lanes: CardLanes,
        link: UdLink,
        connected: Option<Connected>,
    ) -> io::Result<Card> {
        let window = usize::from(link.rails[0].incoming.buffers.count) / 2;
        let ud =
            DatagramLane::new(context, Lanes::CARD, link, costs::ud(&lanes.ports.rails[0]), window);
        let (context, events, lost) = (context.clone(), Poller::new()?, Vec::new());
        let (bindings, short_polls) = Default::default();
        let mut card = Card {
            context,
            ud,
            connected,
            lanes,
            bindings,
            events,
            is_armed: false,
            short_polls,
            lost,
        };
        let mut files = Vec::from_iter(card.completions().map(|queue| queue.events()));
        files.extend(card.lanes.ports.rails.iter().map(|rail| rail.device.events()));
        let source = Source::of(Lane::UdVerbs);
        for (number, file) in (0..).zip(files) {
            // SAFETY: the card keeps these open.
            match card.events.watch(unsafe { BorrowedFd::borrow_raw(file) }, Token(source, number))
            {
                // Two ports of one device have the same.
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                outcome => outcome?,
            }
        }
        card.context.poller.watch(&card.events, Token(source, 0))?;
        // It is not polled until it has a peer, so a caller must raise an event.
        card.arm_queues();
        Ok(card)
    }

    /// A poll of the first rail alone, while nothing else is under way. After `false` a full one is needed.
    #[inline(always)]
    pub fn poll_briefly(&mut self, inbox: &mut impl Inbox) -> bool {
        let is_enough = self.short_polls > 0
            && self.ud.link().rails.first().is_some_and(|it| it.completions.is_empty())
            && self.connected.as_mut().is_some_and(|connected| connected.poll_first(inbox));
        self.short_polls = if is_enough { self.short_polls - 1 } else { 0 };
        is_enough
    }

    /// Starts a short access or a flush, if nothing stands in its way. It may refuse for any reason:
    /// [`Transport::transfer`] is tried next.
    #[inline(always)]
    pub fn access_at_once(&mut self, peer: Peer, request: Handle, transfer: Transfer) -> bool {
        let Some(connected) = &mut self.connected else { return false };
        connected.access_at_once(peer, request, transfer).is_some()
    }

    /// Something has begun that only a full poll attends to.
    fn poll_fully_next(&mut self) {
        self.short_polls = 0;
    }

    #[inline(never)]
    fn send_unless_short_on_rc<H: Header>(
        &mut self,
        lane: Lane,
        to: Peer,
        header: &H,
        bytes: &[u8],
    ) -> bool {
        if let (Lane::DcMlx5, Some(connected)) = (lane, &mut self.connected)
            && connected.send_short::<true>(to, header.as_bytes(), bytes).is_some()
        {
            return true;
        }
        self.send_any(lane, to, header, bytes)
    }

    #[inline(never)]
    fn send_any<H: Header>(&mut self, lane: Lane, to: Peer, header: &H, bytes: &[u8]) -> bool {
        // SAFETY: `send` does not use the payload once it has returned.
        let payload = unsafe { SendBuffer::new(bytes.as_ptr(), bytes.len()) };
        self.send(lane, Packet { to, header, payload, carry: Carry::Copied }, false)
    }

    fn completions(&mut self) -> impl Iterator<Item = &mut Completions> {
        let rails = self.connected.iter_mut().flat_map(|connected| &mut connected.rails);
        let ud = self.ud.link_mut().rails.iter_mut().map(|rail| &mut rail.completions);
        ud.chain(rails.map(|rail| &mut rail.completions))
    }

    fn arm_queues(&mut self) {
        self.poll_fully_next();
        if !std::mem::replace(&mut self.is_armed, true) {
            self.completions().for_each(Completions::arm);
            self.ud.link_mut().poll_spares_next();
        }
    }

    /// The RC or DC lane, if `peer` is on it.
    fn connected_to(&mut self, peer: Peer) -> Option<&mut Connected> {
        // This may be our first word to the peer.
        let is_on_it = |it: &Connected| {
            it.serves(peer) || self.context.lane(peer).is_some_and(Lane::is_connected)
        };
        self.connected.as_mut().filter(|connected| is_on_it(connected))
    }

    #[inline(always)]
    fn send_wire_ups(&mut self) {
        if self.connected.as_ref().is_some_and(|connected| !connected.wire_ups.is_empty()) {
            self.queue_wire_ups();
        }
    }

    #[inline(never)]
    fn queue_wire_ups(&mut self) {
        let Some(Connected { wire_ups, .. }) = &mut self.connected else { return };
        let ud = &mut self.ud.reliable;
        // All are of one size, so none overtakes another of its peer's that has been refused.
        wire_ups.retain(|&(to, wire_up)| {
            !ud.queue(to, &wire_up.seal(), SendBuffer::EMPTY)
                && matches!(ud.phase(to), Phase::Connecting | Phase::Open)
        });
        ud.flush();
        self.poll_fully_next();
    }

    #[inline(never)]
    fn poll_fully(&mut self, inbox: &mut impl Inbox, losses: &mut Vec<Loss>) {
        self.poll_ud(|from, front, back| inbox.packet(from, front, back));
        self.poll_connected();
        let is_delivered = self.connected.as_mut().is_none_or(|connected| connected.deliver(inbox));
        self.finish_poll();
        if is_delivered && !self.lost.is_empty() {
            self.report_losses(inbox, losses);
            if let Some(connected) = &mut self.connected {
                connected.memory.sweep(inbox);
            }
        }
        let is_settled = self.connected.as_ref().is_some_and(Connected::is_settled)
            && self.ud.link().is_settled()
            && !self.ud.reliable.has_news()
            && self.ud.deadline() > Nanos(0);
        self.short_polls = if is_settled { SHORT_POLLS } else { 0 };
    }

    /// The packet of a peer on a UD lane, or of one that has left the first ports.
    #[inline(never)]
    fn send_on_ud<H: Header>(&mut self, packet: Packet<'_, H>) -> bool {
        self.ud.reliable.send(packet.to, packet.header, packet.payload, packet.carry)
    }

    /// Polls UD. Wire-up messages are acted on, and the engine's packets go to `deliver`.
    #[inline]
    fn poll_ud(&mut self, mut deliver: impl FnMut(Peer, &[u8], Foreign<'_>) -> Intake) {
        self.ud.poll(&mut self.lost, |from, front, back| match &mut self.connected {
            Some(connected) if connected.serves(from) && WireUp::is_one(front) => {
                connected.hear(from, front).map_or(Intake::Broken, |()| Intake::Taken)
            }
            Some(connected) if connected.serves(from) => {
                connected.take_from_ud(from, || deliver(from, front, back))
            }
            _ => deliver(from, front, back),
        });
    }

    /// Takes in the rest of what has come. It follows the poll of UD, so what was sent before a close packet has
    /// been seen when the loss is reported. Returns whether anything had come.
    #[inline]
    fn poll_connected(&mut self) -> bool {
        let mut progressed = self.connected.as_mut().is_some_and(Connected::poll);
        for peer in self.ud.take_greetings() {
            progressed = true;
            if let Some(connected) = self.connected_to(peer) {
                connected.admit(peer);
            }
        }
        progressed | std::mem::take(&mut self.ud.link_mut().rails[0].progressed)
    }

    /// Sends what a poll has left to send, and gives up the peers that have failed.
    #[inline]
    fn finish_poll(&mut self) {
        let Some(connected) = &mut self.connected else { return };
        connected.replenish();
        if !connected.leaving.is_empty() {
            let ud = &mut self.ud.reliable;
            connected.tend_failovers(|to, header, payload| ud.queue_bytes(to, header, payload));
            ud.flush();
        }
        for (peer, fault) in connected.failures.drain(..) {
            self.ud.reliable.abort(peer, fault);
            // A close packet that has come explains why its card no longer answers.
            if self.lost.iter().all(|lost| lost.0 != peer) {
                self.lost.push((peer, fault));
            }
        }
        self.send_wire_ups();
    }

    #[cold]
    fn report_losses(&mut self, inbox: &mut impl Inbox, losses: &mut Vec<Loss>) {
        for (peer, fault) in self.lost.drain(..) {
            let (mut undelivered, mut failure) = (self.ud.reliable.has_undelivered(peer), None);
            if let Some(connected) = self.connected.as_mut().filter(|it| it.serves(peer)) {
                undelivered =
                    connected.has_undelivered(peer) || undelivered && connected.is_on_ud(peer);
                failure = connected.forget(peer).filter(|failure| failure.fault == fault);
            }
            inbox.lost(peer, fault);
            let tried = || {
                let theirs = self.context.contact(peer).rails;
                let theirs = Vec::from_iter(theirs.iter().map(|it| locate(&it.address))).join(", ");
                let why = self.ud.link().unresolved.map(|error| format!(" ({})", explain(error)));
                let ours = &self.lanes.ports.rails[0].name;
                format!("{theirs} through {ours}{}", why.unwrap_or_default())
            };
            if losses.iter().all(|loss| loss.peer != peer) {
                let loss = failure.unwrap_or_else(|| self.ud.loss(peer, fault, tried));
                losses.push(loss.with_undelivered(undelivered));
            }
        }
    }

    fn take_events(&mut self) {
        let mut ready = 0u32;
        self.poll_fully_next();
        self.is_armed &= !self.events.wait(Nanos(0), |token| ready |= 1 << token.1);
        let mut bits = (0..).map(|number| ready >> number & 1 == 1);
        for (queue, _) in self.completions().zip(&mut bits).filter(|(_, is_ready)| *is_ready) {
            queue.take_events();
        }
        if ready != 0 {
            self.ud.link_mut().poll_spares_next();
            self.ud.link_mut().ip.socket.has_errors |= ready >> SOCKETS == 1;
        }
        for (rail, _) in
            (0..self.lanes.ports.rails.len()).zip(bits).filter(|(_, is_ready)| *is_ready)
        {
            let rail = self.lanes.ports.rails[rail].clone();
            while let Some(event) = rail.device.next_event() {
                self.follow(&rail.card, event);
            }
        }
    }

    /// Moves traffic off a port that has gone down, and lets it come back.
    #[cold]
    fn follow(&mut self, card: &str, event: Event) {
        let (health, rails) = (&self.lanes.health, &self.lanes.ports.rails);
        let before = health.down();
        for (place, rail) in rails.iter().enumerate().filter(|(_, rail)| rail.card == card) {
            let (name, number) = (&rail.name, rail.attributes.path.port);
            let what = match event {
                Event::PortDown(port) if port == number => "has gone down",
                Event::Fatal => "has failed, and the kernel's log may say why",
                Event::PortUp(port) if port == number => {
                    health.set_down(place, false);
                    self.context.log.info(format_args!("{name} is up again"));
                    continue;
                }
                _ => continue,
            };
            health.set_down(place, true);
            let left = (0..rails.len()).filter(|at| health.down() >> at & 1 == 0);
            let left = Vec::from_iter(left.map(|at| rails[at].name.as_str())).join(", ");
            if left.is_empty() && !self.ud.link().ip.socket.is_bound() {
                self.context.log.warn(format_args!("{name} {what}, and no other port or lane on IP is open, so its peers will time out"));
            } else {
                let left = if left.is_empty() { "IP" } else { &left };
                health.warn(format_args!("{name} {what}; its traffic moves to {left}"));
            }
        }
        if health.down() != before {
            self.ud.link_mut().follow_health();
            if let Some(connected) = &mut self.connected {
                connected.follow_health();
            }
        }
    }

    /// The lane that UD's traffic is counted under.
    fn ud_lane(&self) -> Lane {
        self.lanes.opened().min_by_key(|lane| lane.is_connected()).unwrap_or(Lane::UdVerbs)
    }
}
