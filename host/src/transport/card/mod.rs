//! The lanes of RDMA cards.
//!
//! Every peer has a connection of the core's `ud` on one UD queue pair. On the UD lanes that carries the
//! engine's packets. On RC and DC it carries only wire-up messages and signs of life, and the packets go through
//! `connected`. A verbs lane and its mlx5 twin differ in nothing but the mode of their queues.

mod buffers;
mod connected;
mod counts;
mod datagrams;
mod pins;
mod profile;
mod rail;
mod sender;
mod sorter;
pub(crate) mod survey;

pub(crate) use buffers::Buffers;
pub(crate) use connected::Local;
pub(crate) use datagrams::GLOBAL_HEADER;
pub(crate) use pins::{Pin, Pins};
pub(crate) use profile::Tables;
pub(crate) use rail::Rail;
pub(crate) use sender::Sender;
pub(crate) use survey::{Hardware, Survey};

use super::net::reliable;
use super::{Loss, WorkerContext};
use crate::sys::poller::{Poller, Source, Token};
use crate::tables::Growing;
use connected::Connected;
use datagrams::Wire;
use rustix::process::{Resource, getrlimit};
use sinew_core::engine::{Fabric, Fault, Inbox, Transfer};
use sinew_core::memory::SendBuffer;
use sinew_core::route::Lane;
use sinew_core::table::Handle;
use sinew_core::ud::{Phase, Reliable};
use sinew_core::wire::{ClosePacket, Header};
use sinew_core::{Bytes, Nanos, Peer};
use sinew_hw::verbs::{Completions, Error, Event};
use sorter::{Away, Sorter};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

/// A step that failed, with its fix where that is known.
pub(crate) fn explain(Error { step, code }: Error) -> String {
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

pub(crate) struct Card {
    context: Arc<WorkerContext>,
    reliable: Reliable<Wire, Growing>,
    connected: Option<Connected>,
    /// Has the descriptors of the completion queues, and then those of the devices.
    events: Poller,
    /// Whether every completion queue has been asked for an event since its last.
    armed: bool,
    /// Whether the application has polled it since the thread last came by for the sockets' sake.
    pub is_attended: bool,
    /// Losses that the engine has yet to hear of, with the story of those that the card found.
    lost: Vec<(Peer, Fault)>,
    stories: Vec<Loss>,
}

impl AsFd for Card {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

impl Card {
    pub fn new(
        context: &Arc<WorkerContext>,
        Hardware { datagrams, mut connected }: Hardware,
        routes: &[Option<Lane>],
    ) -> std::io::Result<Card> {
        let (options, table) = (
            reliable::options(context, datagrams.depth() / 2),
            Tables::new(&context.cards, context).datagrams,
        );
        let peers = context
            .address_table
            .peers()
            .filter(|peer| routes[peer.index()].is_some_and(Lane::is_connected));
        peers.for_each(|peer| connected.iter_mut().for_each(|connected| connected.admit(peer)));
        let reliable = Reliable::new(Wire::new(context.clone(), datagrams), table, options);
        let mut card = Card {
            context: context.clone(),
            reliable,
            connected,
            events: Poller::new()?,
            armed: false,
            is_attended: false,
            lost: Vec::new(),
            stories: Vec::new(),
        };
        let queues = Vec::from_iter(card.queues().map(|queue| queue.events()));
        let files =
            queues.into_iter().chain(context.cards.rails.iter().map(|rail| rail.device.events()));
        for (number, file) in (0..).zip(files) {
            // SAFETY: the card and its site keep these open.
            let file = unsafe { BorrowedFd::borrow_raw(file) };
            match card.events.watch(file, Token(Source::Card, number)) {
                // Two ports of one device have the same.
                Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {}
                outcome => outcome?,
            }
        }
        Ok(card)
    }

    fn queues(&mut self) -> impl Iterator<Item = &mut Completions> {
        [&mut self.reliable.link_mut().queues.completions]
            .into_iter()
            .chain(self.connected.iter_mut().flat_map(Connected::queues))
    }

    #[inline]
    pub fn send<H: Header>(
        &mut self,
        lane: Lane,
        to: Peer,
        header: &H,
        payload: SendBuffer,
    ) -> bool {
        let Some(connected) = self.connected.as_mut().filter(|_| lane.is_connected()) else {
            return self.reliable.send(to, header, payload, sinew_core::engine::Carry::Copied);
        };
        connected.greet(&self.context, to);
        let sent = connected.send(to, header, payload);
        self.send_wire_ups();
        sent
    }

    pub fn transfer(
        &mut self,
        peer: Peer,
        request: Handle,
        transfer: Transfer,
        rails: usize,
        pin: impl FnOnce(Local) -> Option<Arc<Pin>>,
    ) -> bool {
        let taken = self
            .connected
            .as_mut()
            .is_some_and(|connected| connected.transfer(peer, request, transfer, rails, pin));
        self.send_wire_ups();
        taken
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
            !self.reliable.queue(to, &wire_up.seal(), SendBuffer::EMPTY)
                && matches!(self.reliable.phase(to), Phase::Connecting | Phase::Open)
        });
        self.reliable.flush();
    }

    pub fn expect(&mut self, from: Peer) {
        self.reliable.expect(from);
        self.connected.iter_mut().for_each(|connected| connected.expect(from));
    }

    pub fn introduce(&mut self, lane: Lane, guest: Peer) {
        reliable::introduce(&mut self.reliable, &self.context, guest);
        self.connected
            .iter_mut()
            .filter(|_| lane.is_connected())
            .for_each(|connected| connected.admit(guest));
    }

    /// The close packet follows the last packet on RC or DC. Returns whether the peer has had it.
    pub fn part_with(&mut self, peer: Peer, close_packet: ClosePacket) -> bool {
        self.lost.iter().all(|&(lost, fault)| lost != peer || fault == Fault::Left)
            && self.connected.as_mut().is_none_or(|connected| connected.is_delivered(peer))
            && reliable::part_with(&mut self.reliable, peer, close_packet)
    }

    pub fn close(&mut self, close_packet: ClosePacket) -> bool {
        (0..self.context.population() as u32)
            .map(Peer)
            .fold(true, |done, peer| self.part_with(peer, close_packet) & done)
    }

    /// Once this returns, nothing that the guest has posted or posts reaches our memory.
    pub fn hang_up(&mut self, guest: Peer) {
        self.connected.iter_mut().for_each(|connected| connected.forget(guest));
        self.context.cards.rails.iter().for_each(|rail| rail.forget(guest));
        self.reliable.dismiss(guest);
        self.reliable.link_mut().forget(guest);
        self.lost.retain(|lost| lost.0 != guest);
        self.stories.retain(|story| story.peer != guest);
    }

    /// Takes the events that make the descriptor readable, and returns whether there were any.
    pub fn event(&mut self) -> bool {
        let mut ready = 0u32;
        self.events.wait(Nanos(0), |token| ready |= 1 << token.1);
        self.armed &= ready == 0;
        let mut bits = (0..).map(|number| ready >> number & 1 == 1);
        for (queue, _) in self.queues().zip(&mut bits).filter(|(_, is_ready)| *is_ready) {
            queue.take_events();
        }
        for (rail, _) in self.context.cards.rails.iter().zip(bits).filter(|(_, is_ready)| *is_ready)
        {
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

    /// Has the descriptor become readable at the next completion. Poll before sleeping.
    pub fn arm(&mut self) {
        if !std::mem::replace(&mut self.armed, true) {
            self.queues().for_each(Completions::arm);
        }
    }

    /// Takes in what has come. Returns whether anything had.
    #[inline]
    fn turn(&mut self, inbox: &mut impl Inbox) -> bool {
        let Card { context, reliable, connected, lost, .. } = self;
        reliable.poll(&mut Sorter { context, inbox, connected, lost });
        // After the losses have been heard of, so that what was sent before a close packet has been seen.
        let progressed = connected.as_mut().is_some_and(Connected::tend);
        progressed | std::mem::take(&mut reliable.link_mut().queues.progressed)
    }

    #[inline]
    fn wind_up(&mut self) {
        let Some(connected) = &mut self.connected else { return };
        connected.restock();
        connected.warnings.drain(..).for_each(|warning| self.context.log.warn(warning));
        for (peer, fault, detail) in connected.failures.drain(..) {
            self.reliable.abort(peer, fault);
            // A close packet that has come explains why its card no longer answers.
            if self.lost.iter().all(|lost| lost.0 != peer) {
                self.lost.push((peer, fault));
                self.stories.extend((!detail.is_empty()).then(|| Loss::new(peer, fault, detail)));
            }
        }
        self.send_wire_ups();
    }

    /// Returns whether anything had come.
    #[inline]
    pub fn poll(&mut self, inbox: &mut impl Inbox, losses: &mut Vec<Loss>) -> bool {
        let had_news = self.connected.as_ref().is_some_and(Connected::has_news);
        let progressed = self.turn(inbox);
        let is_delivered = self.connected.as_mut().is_none_or(|connected| connected.deliver(inbox));
        self.wind_up();
        let has_losses = is_delivered && !self.lost.is_empty();
        has_losses.then(|| self.report_losses(inbox, losses));
        had_news | progressed | has_losses
    }

    #[cold]
    fn report_losses(&mut self, inbox: &mut impl Inbox, losses: &mut Vec<Loss>) {
        for (peer, fault) in self.lost.drain(..) {
            let undelivered =
                match self.connected.as_mut().filter(|connected| connected.serves(peer)) {
                    Some(connected) => connected.has_undelivered(peer),
                    None => self.reliable.has_undelivered(peer),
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
                    &self.context.cards.rails[0].name,
                );
                let unresolved =
                    self.reliable.link().unresolved.map(|error| format!(" ({})", explain(error)));
                format!("{theirs} through {ours}{}", unresolved.unwrap_or_default())
            };
            if losses.iter().all(|loss| loss.peer != peer) {
                let loss = told.unwrap_or_else(|| {
                    reliable::loss(&self.reliable, &self.context, peer, fault, tried)
                });
                losses.push(loss.with_undelivered(undelivered));
            }
        }
    }

    /// Stands in for the application. Returns whether there is news for the engine.
    pub fn serve(&mut self) -> bool {
        let had_event = self.event();
        // Only the sockets beside this card are neglected. Arming would cost an interrupt for each packet.
        if std::mem::take(&mut self.is_attended) {
            return had_event;
        }
        self.arm();
        let mut progressed = false;
        match self.connected {
            Some(_) => progressed = self.turn(&mut Away),
            None => self.reliable.serve(),
        }
        progressed |= std::mem::take(&mut self.reliable.link_mut().queues.progressed);
        self.wind_up();
        progressed || !self.lost.is_empty() || self.reliable.has_news()
    }

    pub fn deadline(&self) -> Nanos {
        self.connected
            .iter()
            .map(Connected::deadline)
            .fold(self.reliable.deadline().min(self.reliable.link().deadline()), Nanos::min)
    }

    pub fn retransmitted(&self, peer: Peer) -> u64 {
        self.reliable.retransmitted(peer)
    }
}
