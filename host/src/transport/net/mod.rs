//! The lanes between nodes, and the thread that speaks for them while the application computes.
//!
//! Their state is behind a lock, which is free unless the thread takes a turn, and it does so only when
//! the application has stayed away for a while. It acknowledges, retransmits, connects and flushes. It
//! never touches the engine, nor a user's buffer that has not been lent to a card.

pub(super) mod reliable;
pub(super) mod routed;
mod tcp;
mod udp;

use super::card::{self, Card};
use super::{Loss, WorkerContext};
use crate::sys;
use crate::sys::poller::{Source, Token};
use crate::sys::signal::{self, Nudge};
use crate::{Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sinew_core::config::Lanes;
use sinew_core::engine::{Carry, Inbox};
use sinew_core::memory::{Kind, SendBuffer};
use sinew_core::proto::Table;
use sinew_core::route::Lane;
use sinew_core::wire::{ClosePacket, Header};
use sinew_core::{Nanos, Peer};
use socket2::Socket;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;
use tcp::Tcp;
use udp::Udp;

/// The protocol tables of these lanes.
pub(crate) struct Tables {
    pub tcp: Table,
    pub udp: Table,
    pub card: card::Tables,
}

impl Tables {
    pub fn new(context: &WorkerContext) -> Tables {
        Tables {
            tcp: context.table(tcp::profile(), Lanes::TCP, Kind::Ordinary),
            udp: context.table(udp::profile(), Lanes::UDP, Kind::Ordinary),
            card: card::Tables::new(&context.cards, context),
        }
    }
}

#[derive(Default)]
pub(crate) struct Sockets {
    udp: Option<Udp>,
    tcp: Option<Tcp>,
    pub card: Option<Card>,
    /// Counts the application's polls. A send alone does not listen to the peer, so is not one.
    polls: u64,
    /// The application sleeps on these sockets itself.
    pub watched: bool,
    stopped: bool,
}

#[derive(Default)]
struct Shared {
    sockets: Mutex<Sockets>,
    /// The thread has taken in something that the application should see.
    news: AtomicBool,
}

#[derive(Default)]
pub(crate) struct Net {
    shared: Arc<Shared>,
    progress_thread: Option<JoinHandle<()>>,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Sockets> {
        self.sockets.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn stand_in(&self, context: &WorkerContext, files: &[OwnedFd], tick: Duration) {
        let mut seen = 0;
        loop {
            let mut sockets = self.lock();
            if sockets.stopped {
                return;
            }
            if std::mem::replace(&mut seen, sockets.polls) != seen || sockets.watched {
                drop(sockets);
                std::thread::park_timeout(tick);
                continue;
            }
            if sockets.serve() && !self.news.swap(true, Relaxed) {
                context.nudge.get().into_iter().for_each(Nudge::give);
            }
            let wait = Duration::from_nanos((sockets.deadline() - sys::now()).0).min(tick);
            drop(sockets);
            let mut watched: Vec<_> =
                files.iter().map(|file| PollFd::new(file, PollFlags::IN)).collect();
            let _ = poll(&mut watched, Timespec::try_from(wait).ok().as_ref());
        }
    }
}

impl Net {
    /// Starts these lanes, beside any that run already. One that does gets the sockets as well as its own.
    pub fn start(
        &mut self,
        context: &Arc<WorkerContext>,
        udp: Vec<Socket>,
        tcp: Vec<Socket>,
        card: Option<std::io::Result<Card>>,
    ) -> Result<()> {
        if udp.is_empty() && tcp.is_empty() && card.is_none() && self.progress_thread.is_some() {
            return Ok(());
        }
        self.stop_thread();
        let start = || -> std::io::Result<()> {
            let mut sockets = self.shared.lock();
            for socket in udp {
                context.poller.watch(&socket, Token(Source::Udp, 0))?;
                match &mut sockets.udp {
                    Some(udp) => udp.datagrams().add(socket),
                    None => sockets.udp = Some(Udp::new(context.clone(), socket)),
                }
            }
            if !tcp.is_empty() && sockets.tcp.is_none() {
                let lane = Tcp::new(context.clone())?;
                context.poller.watch(sockets.tcp.insert(lane), Token(Source::TcpChores, 0))?;
            }
            if let Some(lane) = &mut sockets.tcp {
                tcp.into_iter().try_for_each(|listener| lane.listen_on(listener))?;
            }
            if let Some(card) = card.transpose()? {
                context.poller.watch(sockets.card.insert(card), Token(Source::Card, 0))?;
            }
            sockets.stopped = false;
            let Sockets { udp, tcp, card, .. } = &mut *sockets;
            let files = udp
                .iter_mut()
                .flat_map(|udp| udp.datagrams().descriptors())
                .chain(tcp.iter().map(Tcp::as_fd))
                .chain(card.iter().map(Card::as_fd));
            let files =
                files.map(|file| file.try_clone_to_owned()).collect::<std::io::Result<Vec<_>>>()?;
            let tick = Nanos::millis(if context.oversubscribed { 100 } else { 10 })
                .min(Nanos(context.settings.timeout().0 / 16));
            let (shared, context) = (self.shared.clone(), context.clone());
            self.progress_thread = Some(signal::spawn("sinew-net", move || {
                shared.stand_in(&context, &files, Duration::from_nanos(tick.0))
            })?);
            Ok(())
        };
        start().map_err(|error| Error::system("start the network lanes", error))
    }

    fn stop_thread(&mut self) {
        self.visit().stopped = true;
        if let Some(progress_thread) = self.progress_thread.take() {
            progress_thread.thread().unpark();
            let _ = progress_thread.join();
        }
    }

    #[inline]
    pub fn visit(&self) -> MutexGuard<'_, Sockets> {
        self.shared.lock()
    }

    pub fn take_news(&self) -> bool {
        self.shared.news.load(Relaxed) && self.shared.news.swap(false, Relaxed)
    }
}

impl Drop for Net {
    fn drop(&mut self) {
        self.stop_thread();
    }
}

impl Sockets {
    /// With `hold`, the packet may wait for others to share its system call.
    pub fn send<H: Header>(
        &mut self,
        lane: Lane,
        to: Peer,
        header: &H,
        payload: SendBuffer,
        carry: Carry,
        hold: bool,
    ) -> bool {
        match (lane, &mut self.tcp, &mut self.udp) {
            (Lane::Tcp, Some(tcp), _) => tcp.send(to, header, payload, carry, hold),
            (Lane::Udp, _, Some(udp)) => udp.send(to, header, payload, hold),
            _ => self
                .card
                .as_mut()
                .filter(|_| lane.is_card())
                .is_some_and(|card| card.send(lane, to, header, payload)),
        }
    }

    pub fn flush(&mut self) {
        self.tcp.iter_mut().for_each(Tcp::flush);
        self.udp.iter_mut().for_each(Udp::flush);
    }

    pub fn expect(&mut self, lane: Lane, from: Peer) {
        match (lane, &mut self.tcp, &mut self.udp) {
            (Lane::Tcp, Some(tcp), _) => tcp.expect(from),
            (Lane::Udp, _, Some(udp)) => udp.expect(from),
            _ => self.card.iter_mut().filter(|_| lane.is_card()).for_each(|card| card.expect(from)),
        }
    }

    pub fn introduce(&mut self, lane: Lane, guest: Peer) {
        self.udp.iter_mut().filter(|_| lane == Lane::Udp).for_each(|udp| udp.introduce(guest));
        self.card
            .iter_mut()
            .filter(|_| lane.is_card())
            .for_each(|card| card.introduce(lane, guest));
    }

    /// As [`Sockets::close`], for one guest.
    pub fn part_with(&mut self, lane: Lane, guest: Peer) -> bool {
        match (lane, &mut self.tcp, &mut self.udp) {
            (Lane::Tcp, Some(tcp), _) => tcp.part_with(guest),
            (Lane::Udp, _, Some(udp)) => udp.part_with(guest, ClosePacket::default()),
            _ => {
                self.card.as_mut().is_none_or(|card| card.part_with(guest, ClosePacket::default()))
            }
        }
    }

    pub fn hang_up(&mut self, guest: Peer) {
        self.tcp.iter_mut().for_each(|tcp| tcp.hang_up(guest));
        self.udp.iter_mut().for_each(|udp| udp.hang_up(guest));
        self.card.iter_mut().for_each(|card| card.hang_up(guest));
    }

    pub fn retransmitted(&self, lane: Lane, peer: Peer) -> u64 {
        match (lane, &self.tcp, &self.udp) {
            (Lane::Tcp, Some(tcp), _) => tcp.retransmitted(peer),
            (Lane::Udp, _, Some(udp)) => udp.retransmitted(peer),
            _ => self.card.as_ref().map_or(0, |card| card.retransmitted(peer)),
        }
    }

    /// The address at which a peer has answered, if one has.
    pub fn address_of(&self, peer: Peer) -> Option<IpAddr> {
        let found = self.tcp.as_ref().and_then(|tcp| tcp.address_of(peer));
        found
            .or_else(|| self.udp.as_ref()?.address_of(peer))
            .map(|address| address.ip().to_canonical())
    }

    /// What has been dropped before it was known whose it was, by reason.
    pub fn drops(&self) -> Vec<(Lane, &'static str, u64)> {
        let udp =
            self.udp.iter().flat_map(Udp::drops).map(|(reason, count)| (Lane::Udp, reason, count));
        self.tcp
            .iter()
            .map(|tcp| (Lane::Tcp, "stranger", tcp.strangers))
            .chain(udp)
            .chain(self.card.iter().flat_map(Card::drops))
            .collect()
    }

    pub fn event(&mut self, token: Token) {
        match token.0 {
            Source::Udp => self.udp.iter_mut().for_each(Udp::event),
            Source::Card => self.card.iter_mut().for_each(|card| _ = card.event()),
            _ => self.tcp.iter_mut().for_each(|tcp| tcp.event(token)),
        }
    }

    /// Whether a poll sees everything, with no need to ask the poller first.
    pub fn polls_directly(&self) -> bool {
        self.tcp.as_ref().is_none_or(Tcp::polls_directly)
    }

    pub fn poll(&mut self, inbox: &mut impl Inbox, losses: &mut Vec<Loss>) {
        self.polls += 1;
        self.tcp.iter_mut().for_each(|tcp| tcp.poll(inbox, losses));
        self.udp.iter_mut().for_each(|udp| udp.poll(inbox, losses));
    }

    /// Returns whether anything had come.
    #[inline]
    pub fn poll_card(&mut self, inbox: &mut impl Inbox, losses: &mut Vec<Loss>) -> bool {
        let Some(card) = &mut self.card else { return false };
        // Sockets that are not polled still need the thread.
        card.is_attended = self.tcp.is_some() || self.udp.is_some();
        self.polls += u64::from(!card.is_attended);
        card.poll(inbox, losses)
    }

    /// Returns whether there is news for the engine.
    fn serve(&mut self) -> bool {
        self.tcp.as_mut().is_some_and(Tcp::serve)
            | self.udp.as_mut().is_some_and(Udp::serve)
            | self.card.as_mut().is_some_and(Card::serve)
    }

    /// When a poll is next needed if no event comes.
    pub fn deadline(&self) -> Nanos {
        self.tcp
            .iter()
            .map(Tcp::deadline)
            .chain(self.udp.iter().map(Udp::deadline))
            .chain(self.card.iter().map(Card::deadline))
            .min()
            .unwrap_or(Nanos::NEVER)
    }

    /// Says close packet to every peer that we have talked to. Returns whether all have had it.
    pub fn close(&mut self, close_packet: ClosePacket) -> bool {
        self.stopped = self.tcp.as_mut().is_none_or(|tcp| tcp.close(close_packet))
            & self.udp.as_mut().is_none_or(|udp| udp.close(close_packet))
            & self.card.as_mut().is_none_or(|card| card.close(close_packet));
        self.stopped
    }

    /// What each lane has sent and dropped, in words.
    pub fn counts(&self) -> Vec<(Lane, String)> {
        let tcp = self.tcp.iter().map(|tcp| (Lane::Tcp, tcp.counts()));
        tcp.chain(self.udp.iter().map(|udp| (Lane::Udp, udp.counts())))
            .chain(self.card.iter().flat_map(Card::counts))
            .collect()
    }
}
