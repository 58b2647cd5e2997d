//! The lanes of RDMA cards.
//!
//! Every peer has a connection of the core's `ud` on one UD queue pair. On the UD lanes that carries the
//! engine's packets. On RC and DC it carries only wire-up messages and signs of life, and the packets go through
//! `connected`. A verbs lane and its mlx5 twin differ in nothing but the mode of their queues.

#![allow(missing_docs, reason = "only Sinew's own crates use it")]

mod buffers;
mod connected;
mod datagrams;
mod pins;
mod profile;
mod rail;
mod sender;
mod sorter;
pub mod survey;

pub use buffers::Buffers;
use connected::Local;
pub use datagrams::GLOBAL_HEADER;
use pins::Pins;
pub use profile::table;
pub use rail::Rail;
pub use sender::Sender;
pub use survey::{Hardware, Survey};

use connected::Connected;
use datagrams::Wire;
use rustix::process::{Resource, getrlimit};
use sinew_base::sys::poller::{Poller, Source, Token};
use sinew_base::transport::datagram::DatagramLane;
use sinew_base::transport::{Block, Listen, Loss, Open, Reach, Transport, WorkerContext};
use sinew_core::access::{Key, Rights, Window};
use sinew_core::config::{self, Lanes};
use sinew_core::engine::{Carry, Fabric, Fault, Inbox, Transfer};
use sinew_core::memory::Kind;
use sinew_core::memory::{Segment, SendBuffer};
use sinew_core::proto::Table;
use sinew_core::route::Lane;
use sinew_core::table::Handle;
use sinew_core::ud::Phase;
use sinew_core::wire::{AddressHeader, ClosePacket, Header, Region};
use sinew_core::{Bytes, Nanos, Peer};
use sinew_hw::verbs::{Completions, Error, Event, Mode};
use sorter::{Away, Sorter};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

/// A step that failed, with its fix where that is known.
pub fn explain(Error { step, code }: Error) -> String {
    let failed = format!("cannot {step}: {}", std::io::Error::from_raw_os_error(code));
    match getrlimit(Resource::Memlock)
        .current
        .filter(|_| matches!(code, libc::ENOMEM | libc::EPERM) && step != "open the device")
    {
        Some(limit) => format!(
            "{failed}; `ulimit -l` lets a process pin {}, so raise it, or lower SINEW_IB_QUEUE_LEN",
            Bytes(limit)
        ),
        None => failed,
    }
}

fn mode(lane: Lane) -> Mode {
    if lane.is_direct() { Mode::Direct } else { Mode::Verbs }
}

pub struct Card {
    context: Arc<WorkerContext>,
    datagrams: DatagramLane<Wire>,
    connected: Option<Connected>,
    pins: Pins,
    pub survey: Survey,
    /// Has the descriptors of the completion queues, and then those of the devices.
    events: Poller,
    /// Whether every completion queue has been asked for an event since its last.
    armed: bool,
    polls: u8,
    /// Losses that the engine has yet to hear of, with the story of those that the card found.
    lost: Vec<(Peer, Fault)>,
    stories: Vec<Loss>,
}

impl Open for Card {
    fn open(context: &Arc<WorkerContext>, reach: Reach) -> sinew_base::Result<Option<Card>> {
        let settings = &context.settings;
        // A job that shared memory will carry pins nothing, and hears nothing of cards.
        let is_one_node = reach == Reach::Loopback
            && settings.text(&config::NODE).is_none()
            && settings.lanes().intersects(Lanes::SHM);
        if reach == Reach::Nobody || is_one_node {
            return Ok(None);
        }
        let (survey, hardware) = Survey::open(settings, context.size.ranks);
        let reasons = Lane::ALL
            .into_iter()
            .filter(|lane| lane.is_card())
            .map(|lane| (lane, survey.why_not(lane)));
        *context.unopened.lock() = (reasons.collect(), survey.trouble.clone());
        let card = hardware.map(|hardware| Card::new(context, survey, hardware)).transpose();
        card.map_err(|error| sinew_base::Error::system("start the network lanes", error))
    }
}

impl Card {
    fn new(
        context: &Arc<WorkerContext>,
        survey: Survey,
        Hardware { datagrams, connected }: Hardware,
    ) -> std::io::Result<Card> {
        let (window, link) = (datagrams.depth() / 2, Wire::new(context.clone(), datagrams));
        let mut card = Card {
            context: context.clone(),
            datagrams: DatagramLane::new(
                context,
                Lanes::CARD,
                link,
                profile::datagrams(&survey),
                window,
            ),
            connected,
            pins: Pins::new(context, &survey),
            survey,
            events: Poller::new()?,
            armed: false,
            polls: 0,
            lost: Vec::new(),
            stories: Vec::new(),
        };
        let queues = Vec::from_iter(card.queues().map(|queue| queue.events()));
        let files =
            queues.into_iter().chain(card.survey.rails.iter().map(|rail| rail.device.events()));
        let source = Source::of(Lane::UdVerbs);
        for (number, file) in (0..).zip(files) {
            // SAFETY: the card keeps these open.
            let file = unsafe { BorrowedFd::borrow_raw(file) };
            match card.events.watch(file, Token(source, number)) {
                // Two ports of one device have the same.
                Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {}
                outcome => outcome?,
            }
        }
        context.poller.watch(&card.events, Token(source, 0))?;
        // It is not polled until it has a peer, so a caller must raise an event.
        card.arm();
        Ok(card)
    }

    fn queues(&mut self) -> impl Iterator<Item = &mut Completions> {
        [&mut self.datagrams.link_mut().queues.completions]
            .into_iter()
            .chain(self.connected.iter_mut().flat_map(Connected::queues))
    }

    #[inline]
    fn send_wire_ups(&mut self) {
        let Some(Connected { wire_ups, .. }) =
            self.connected.as_mut().filter(|connected| !connected.wire_ups.is_empty())
        else {
            return;
        };
        // All are of one size, so none overtakes another of its peer's that has been refused.
        wire_ups.retain(|&(to, wire_up)| {
            !self.datagrams.reliable.queue(to, &wire_up.seal(), SendBuffer::EMPTY)
                && matches!(self.datagrams.reliable.phase(to), Phase::Connecting | Phase::Open)
        });
        self.datagrams.reliable.flush();
    }

    /// Takes the events that make the descriptor readable, and returns whether there were any.
    fn take_events(&mut self) -> bool {
        let mut ready = 0u32;
        self.events.wait(Nanos(0), |token| ready |= 1 << token.1);
        self.armed &= ready == 0;
        let mut bits = (0..).map(|number| ready >> number & 1 == 1);
        for (queue, _) in self.queues().zip(&mut bits).filter(|(_, is_ready)| *is_ready) {
            queue.take_events();
        }
        for (rail, _) in self.survey.rails.iter().zip(bits).filter(|(_, is_ready)| *is_ready) {
            let (name, log) = (rail.name.split(':').next().unwrap_or_default(), &self.context.log);
            while let Some(event) = rail.device.next_event() {
                match event {
                    Event::PortDown(port) => log.warn(format_args!("{name}:{port} has gone down; peers that are reached through it will time out")),
                    Event::PortUp(port) => log.info(format_args!("{name}:{port} is up again")),
                    Event::Fatal => log.warn(format_args!("{name} has failed; see the kernel's log")),
                    _ => {}
                }
            }
        }
        ready != 0
    }

    /// Peers on RC or DC that have greeted us are served there from now on.
    #[inline]
    fn take_greetings(&mut self) -> bool {
        let greeted = self.datagrams.take_greetings();
        for &peer in &greeted {
            if let Some(connected) = &mut self.connected
                && self.context.lane(peer).is_some_and(Lane::is_connected)
            {
                connected.admit(peer);
            }
        }
        !greeted.is_empty()
    }

    /// Takes in what has come. Returns whether anything had.
    #[inline]
    fn turn(&mut self, inbox: &mut impl Inbox) -> bool {
        let Card { context, datagrams, connected, lost, .. } = self;
        datagrams.reliable.poll(&mut Sorter { context, inbox, connected, lost });
        // After the losses have been heard of, so that what was sent before a close packet has been seen.
        let progressed = connected.as_mut().is_some_and(Connected::tend);
        progressed
            | std::mem::take(&mut datagrams.link_mut().queues.progressed)
            | self.take_greetings()
    }

    #[inline]
    fn wind_up(&mut self) {
        let Some(connected) = &mut self.connected else { return };
        connected.restock();
        connected.warnings.drain(..).for_each(|warning| self.context.log.warn(warning));
        for (peer, fault, detail) in connected.failures.drain(..) {
            self.datagrams.reliable.abort(peer, fault);
            // A close packet that has come explains why its card no longer answers.
            if self.lost.iter().all(|lost| lost.0 != peer) {
                self.lost.push((peer, fault));
                self.stories.extend((!detail.is_empty()).then(|| Loss::new(peer, fault, detail)));
            }
        }
        self.send_wire_ups();
    }

    #[cold]
    fn report_losses(&mut self, inbox: &mut impl Inbox, losses: &mut Vec<Loss>) {
        for (peer, fault) in self.lost.drain(..) {
            let undelivered =
                match self.connected.as_mut().filter(|connected| connected.serves(peer)) {
                    Some(connected) => connected.has_undelivered(peer),
                    None => self.datagrams.reliable.has_undelivered(peer),
                };
            self.connected.iter_mut().for_each(|connected| connected.forget(peer));
            inbox.lost(peer, fault);
            let told = self
                .stories
                .iter()
                .position(|story| story.peer == peer)
                .map(|place| self.stories.swap_remove(place));
            let tried = || {
                let (theirs, ours) = (
                    rail::place(&self.context.contact(peer).header.card.port),
                    &self.survey.rails[0].name,
                );
                let unresolved =
                    self.datagrams.link().unresolved.map(|error| format!(" ({})", explain(error)));
                format!("{theirs} through {ours}{}", unresolved.unwrap_or_default())
            };
            if losses.iter().all(|loss| loss.peer != peer) {
                let loss = told.unwrap_or_else(|| self.datagrams.loss(peer, fault, tried));
                losses.push(loss.with_undelivered(undelivered));
            }
        }
    }

    /// The lane that UD's traffic is counted under.
    fn datagram_lane(&self) -> Lane {
        let mut open = self.survey.lanes.iter().filter(|lane| lane.1.is_ok()).map(|lane| lane.0);
        open.clone().find(|lane| !lane.is_connected()).or(open.next()).unwrap_or(Lane::UdVerbs)
    }

    /// Whether packets for `peer` go on RC or DC.
    fn is_connected(&self, peer: Peer) -> bool {
        self.connected.as_ref().is_some_and(|connected| connected.serves(peer))
    }
}

// SAFETY: a card lets go of a buffer before its transfer or its peer is reported.
unsafe impl Transport for Card {
    fn lanes(&self) -> Lanes {
        Lanes::CARD
    }

    fn table(&self, lane: Lane, kind: Kind) -> Table {
        profile::table(&self.survey, &self.context, lane, kind)
    }

    fn advertise(&mut self, _: &Listen<'_>, header: &mut AddressHeader) {
        header.card = self.survey.address;
    }

    fn connect(&mut self, lane: Lane, peer: Peer) {
        self.datagrams.reliable.expect(peer);
        if let Some(connected) = self.connected.as_mut().filter(|_| lane.is_connected()) {
            connected.admit(peer);
            connected.expect(peer);
        }
    }

    #[inline]
    fn send<H: Header>(
        &mut self,
        lane: Lane,
        to: Peer,
        header: &H,
        payload: SendBuffer,
        carry: Carry,
    ) -> bool {
        let Some(connected) = self.connected.as_mut().filter(|_| lane.is_connected()) else {
            return self.datagrams.reliable.send(to, header, payload, carry);
        };
        connected.greet(&self.context, to);
        let sent = connected.send(to, header, payload);
        self.send_wire_ups();
        sent
    }

    #[inline]
    fn send_inline<H: Header>(
        &mut self,
        lane: Lane,
        to: Peer,
        header: &H,
        payload: &[u8],
        carry: Carry,
    ) -> bool {
        // SAFETY: `send` does not use the payload once it has returned.
        self.send(
            lane,
            to,
            header,
            unsafe { SendBuffer::new(payload.as_ptr(), payload.len()) },
            carry,
        )
    }

    #[inline]
    fn poll(&mut self, inbox: &mut impl Inbox, losses: &mut Vec<Loss>) {
        let had_news = self.connected.as_ref().is_some_and(Connected::has_news);
        let progressed = self.turn(inbox);
        let is_delivered = self.connected.as_mut().is_none_or(|connected| connected.deliver(inbox));
        self.wind_up();
        let has_losses = is_delivered && !self.lost.is_empty();
        if has_losses {
            self.report_losses(inbox, losses);
            // On DC a lost peer could still read a `Buffer` that had been announced to it.
            self.pins.unpin_blocks();
        }
        self.polls = self.polls.wrapping_add(1);
        if had_news || progressed || has_losses || self.polls == 0 {
            self.pins.sweep(inbox);
        }
    }

    /// The close packet follows the last packet on RC or DC.
    fn close(&mut self, peer: Peer, packet: ClosePacket) -> bool {
        self.lost.iter().all(|&(lost, fault)| lost != peer || fault == Fault::Left)
            && self.connected.as_mut().is_none_or(|connected| connected.is_delivered(peer))
            && self.datagrams.close(peer, packet)
    }

    /// Once this returns, nothing that the peer has posted or posts reaches our memory.
    fn abort(&mut self, peer: Peer) {
        if let Some(connected) = &mut self.connected {
            connected.forget(peer);
        }
        for rail in &self.survey.rails {
            rail.forget(peer);
        }
        self.datagrams.abort(peer);
        self.datagrams.link_mut().forget(peer);
        self.pins.forget(peer);
        self.lost.retain(|lost| lost.0 != peer);
        self.stories.retain(|story| story.peer != peer);
    }

    fn event(&mut self, _: u32) {
        self.take_events();
    }

    fn bypasses_kernel(&self) -> bool {
        true
    }

    fn arm(&mut self) -> Nanos {
        if !std::mem::replace(&mut self.armed, true) {
            self.queues().for_each(Completions::arm);
        }
        Nanos::NEVER
    }

    fn deadline(&self) -> Nanos {
        let deadline = self.datagrams.deadline().min(self.datagrams.link().deadline());
        self.connected.as_ref().map_or(deadline, |connected| connected.deadline().min(deadline))
    }

    fn serve(&mut self) -> bool {
        self.take_events();
        self.arm();
        let progressed = if self.connected.is_some() {
            self.turn(&mut Away)
        } else {
            self.datagrams.reliable.serve();
            std::mem::take(&mut self.datagrams.link_mut().queues.progressed) | self.take_greetings()
        };
        self.wind_up();
        progressed || !self.lost.is_empty() || self.datagrams.reliable.has_news()
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.events.as_fd()]
    }

    fn retransmitted(&self, peer: Peer) -> u64 {
        self.datagrams.reliable.retransmitted(peer)
    }

    fn drops(&self) -> Vec<(Lane, &'static str, u64)> {
        let datagrams =
            self.datagrams.drops().map(|(reason, count)| (self.datagram_lane(), reason, count));
        let strays = self
            .connected
            .iter()
            .map(|connected| (connected.lane, "stray", connected.counts.strays));
        datagrams.into_iter().chain(strays).collect()
    }

    fn summary(&self) -> Vec<(Lane, String)> {
        let connected = self.connected.iter().map(|Connected { lane, counts, .. }| {
            let connected::Counts { packets, transfers, redone, strays } = counts;
            (*lane, format!("sent {packets} packets; started {transfers} transfers, {redone} of them done again in packets; dropped {strays} strays"))
        });
        connected.chain([(self.datagram_lane(), self.datagrams.summary())]).collect()
    }

    fn share(&mut self, peer: Peer, key: Key, memory: Segment, rights: Rights) -> Option<Window> {
        if self.is_connected(peer) { self.pins.share(peer, key, memory, rights) } else { None }
    }

    fn withdraw(&mut self, key: Key) {
        self.pins.withdraw(key);
    }

    fn expose(
        &mut self,
        peer: Peer,
        request: Handle,
        data: &SendBuffer,
        block: Option<Arc<Block>>,
    ) -> Option<Region> {
        // This may be our first word to the peer.
        let is_connected =
            self.is_connected(peer) || self.context.lane(peer).is_some_and(Lane::is_connected);
        let base = data.contiguous().filter(|_| is_connected && !data.is_empty())?;
        self.pins.expose(peer, request, Segment { base, length: data.len() }, block)
    }

    fn transfer(
        &mut self,
        peer: Peer,
        request: Handle,
        transfer: Transfer,
        block: Option<Arc<Block>>,
    ) -> bool {
        let Some(connected) = &mut self.connected else { return false };
        let is_pinned =
            matches!(transfer, Transfer::Pull(..)) && block.is_some() && self.context.is_rank(peer);
        let rails = if is_pinned { sinew_core::rc::RAILS } else { self.pins.rails_to_pin };
        // SAFETY: the transfer keeps the pin, and drops it before its end is reported.
        let pin = |Local(memory, rails, access)| unsafe {
            self.pins.pin(peer, memory, block, rails, access)
        };
        let taken = connected.transfer(peer, request, transfer, rails, pin);
        self.send_wire_ups();
        taken
    }
}
