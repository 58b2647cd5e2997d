//! The five lanes of a card as one transport, and the stages of its poll.

mod transport;

use crate::connected::Connected;
use crate::costs;
use crate::lanes::CardLanes;
use crate::rail::{explain, locate};
use crate::ud::UdLink;
use sinew_base::sys::poller::{Poller, Source, Token};
use sinew_base::transport::datagram::DatagramLane;
use sinew_base::transport::{Loss, WorkerContext};
use sinew_core::config::Lanes;
use sinew_core::engine::{Fault, Inbox, Intake};
use sinew_core::memory::{Foreign, SendBuffer};
use sinew_core::route::Lane;
use sinew_core::ud::Phase;
use sinew_core::{Nanos, Peer};
use sinew_hw::verbs::{Completions, Event};
use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

pub struct Card {
    context: Arc<WorkerContext>,
    ud: DatagramLane<UdLink>,
    connected: Option<Connected>,
    lanes: CardLanes,
    /// Has the descriptors of the completion queues, and then those of the devices.
    events: Poller,
    /// Whether every completion queue has been asked for an event since its last.
    is_armed: bool,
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
        let window = usize::from(link.queues.incoming.buffers.count) / 2;
        let ud =
            DatagramLane::new(context, Lanes::CARD, link, costs::ud(&lanes.ports.rails[0]), window);
        let (context, events, lost) = (context.clone(), Poller::new()?, Vec::new());
        let mut card = Card { context, ud, connected, lanes, events, is_armed: false, lost };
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

    fn completions(&mut self) -> impl Iterator<Item = &mut Completions> {
        let rails = self.connected.iter_mut().flat_map(|connected| &mut connected.rails);
        let ud = &mut self.ud.link_mut().queues.completions;
        [ud].into_iter().chain(rails.map(|rail| &mut rail.completions))
    }

    fn arm_queues(&mut self) {
        if !std::mem::replace(&mut self.is_armed, true) {
            self.completions().for_each(Completions::arm);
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

    #[inline]
    fn send_wire_ups(&mut self) {
        let Some(Connected { wire_ups, .. }) = &mut self.connected else { return };
        let ud = &mut self.ud.reliable;
        if !wire_ups.is_empty() {
            // All are of one size, so none overtakes another of its peer's that has been refused.
            wire_ups.retain(|&(to, wire_up)| {
                !ud.queue(to, &wire_up.seal(), SendBuffer::EMPTY)
                    && matches!(ud.phase(to), Phase::Connecting | Phase::Open)
            });
            ud.flush();
        }
    }

    /// Polls UD. The packets of peers on RC or DC are wire-up messages, and the rest go to `deliver`.
    #[inline]
    fn poll_ud(&mut self, mut deliver: impl FnMut(Peer, &[u8], Foreign<'_>) -> Intake) {
        self.ud.poll(&mut self.lost, |from, front, back| match &mut self.connected {
            Some(connected) if connected.serves(from) => {
                connected.hear(from, front).map_or(Intake::Broken, |()| Intake::Taken)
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
        progressed | std::mem::take(&mut self.ud.link_mut().queues.progressed)
    }

    /// Sends what a poll has left to send, and gives up the peers that have failed.
    #[inline]
    fn finish_poll(&mut self) {
        let Some(connected) = &mut self.connected else { return };
        connected.replenish();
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
                undelivered = connected.has_undelivered(peer);
                failure = connected.forget(peer).filter(|failure| failure.fault == fault);
                // On DC a lost peer could still read a `Buffer` that had been announced to it.
                connected.memory.unpin_blocks();
            }
            inbox.lost(peer, fault);
            let tried = || {
                let theirs = locate(&self.context.contact(peer).header.card.port);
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
        self.is_armed &= !self.events.wait(Nanos(0), |token| ready |= 1 << token.1);
        let mut bits = (0..).map(|number| ready >> number & 1 == 1);
        for (queue, _) in self.completions().zip(&mut bits).filter(|(_, is_ready)| *is_ready) {
            queue.take_events();
        }
        for (rail, _) in self.lanes.ports.rails.iter().zip(bits).filter(|(_, is_ready)| *is_ready) {
            let (name, log) = (&rail.card, &self.context.log);
            while let Some(event) = rail.device.next_event() {
                match event {
                    Event::PortDown(port) => log.warn(format_args!("{name}:{port} has gone down; peers that are reached through it will time out")),
                    Event::PortUp(port) => log.info(format_args!("{name}:{port} is up again")),
                    Event::Fatal => log.warn(format_args!("{name} has failed; see the kernel's log")),
                    Event::Other => {}
                }
            }
        }
    }

    /// The lane that UD's traffic is counted under.
    fn ud_lane(&self) -> Lane {
        self.lanes.opened().min_by_key(|lane| lane.is_connected()).unwrap_or(Lane::UdVerbs)
    }
}
