//! The `tcp` and `udp` lanes, and the thread that speaks for them while the application computes.
//!
//! Their state is behind a lock, which costs nothing beside a system call. The thread takes a turn
//! only when the application has stayed away for a while. It acknowledges, retransmits, connects
//! and flushes, and never touches the engine or a user's buffer.

mod tcp;
mod udp;

use super::route::Lane;
use super::{Loss, Site};
use crate::sys;
use crate::sys::poller::{Source, Token};
use crate::{Error, Result};
use nix::sys::signal::{SigSet, SigmaskHow};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sinew_core::engine::{Carry, Inbox};
use sinew_core::memory::SendBuffer;
use sinew_core::proto::Table;
use sinew_core::wire::{Farewell, Header};
use sinew_core::{Nanos, Peer};
use socket2::Socket;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;
use tcp::Tcp;
use udp::Udp;

/// The protocol tables of the two lanes.
pub(crate) struct Tables {
    pub tcp: Table,
    pub udp: Table,
}

impl Tables {
    pub fn new(site: &Site) -> Tables {
        let thresholds = site.settings.thresholds(false);
        Tables {
            tcp: Table::new(tcp::profile(), thresholds),
            udp: Table::new(udp::profile(), thresholds),
        }
    }
}

pub(crate) struct Sockets {
    udp: Option<Udp>,
    tcp: Option<Tcp>,
    /// Counts the application's polls. A send alone does not listen to the peer, so is not one.
    polls: u64,
    /// The application sleeps on these sockets itself.
    pub watched: bool,
    stopped: bool,
}

struct Shared {
    sockets: Mutex<Sockets>,
    /// The thread has taken in something that the application should see.
    news: AtomicBool,
}

pub(crate) struct Net {
    shared: Arc<Shared>,
    deputy: Option<JoinHandle<()>>,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Sockets> {
        self.sockets.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn stand_in(&self, files: &[OwnedFd], tick: Duration) {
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
            self.news.fetch_or(sockets.serve(), Relaxed);
            let wait = Duration::from_nanos((sockets.deadline() - sys::now()).0).min(tick);
            drop(sockets);
            let mut watched: Vec<_> =
                files.iter().map(|file| PollFd::new(file, PollFlags::IN)).collect();
            let _ = poll(&mut watched, Timespec::try_from(wait).ok().as_ref());
        }
    }
}

impl Net {
    pub fn new(site: &Arc<Site>, udp: Option<Socket>, tcp: Option<Socket>) -> Result<Net> {
        let start = || -> std::io::Result<Net> {
            let (udp, tcp) = (
                udp.map(|socket| Udp::new(site.clone(), socket)),
                tcp.map(|socket| Tcp::new(site.clone(), socket)).transpose()?,
            );
            let mut files = Vec::new();
            for (file, source) in [
                (udp.as_ref().map(Udp::as_fd), Source::Udp),
                (tcp.as_ref().map(Tcp::as_fd), Source::TcpChores),
            ] {
                if let Some(file) = file {
                    site.poller.watch(file, Token(source, 0))?;
                    files.push(file.try_clone_to_owned()?);
                }
            }
            let sockets =
                Mutex::new(Sockets { udp, tcp, polls: 0, watched: false, stopped: false });
            let shared = Arc::new(Shared { sockets, news: AtomicBool::new(false) });
            let tick = Nanos::millis(if site.crowded { 100 } else { 10 })
                .min(Nanos(site.settings.timeout().0 / 16));
            // The thread inherits a full mask, so the application's signals never land on it.
            let (theirs, mask) =
                (shared.clone(), SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?);
            let deputy = std::thread::Builder::new()
                .name("sinew-net".into())
                .spawn(move || theirs.stand_in(&files, Duration::from_nanos(tick.0)));
            mask.thread_set_mask()?;
            Ok(Net { shared, deputy: Some(deputy?) })
        };
        start().map_err(|error| Error::system("start the network lanes", error))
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
        self.visit().stopped = true;
        if let Some(deputy) = self.deputy.take() {
            deputy.thread().unpark();
            let _ = deputy.join();
        }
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
            _ => false,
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
            _ => {}
        }
    }

    pub fn event(&mut self, token: Token) {
        match token.0 {
            Source::Udp => self.udp.iter_mut().for_each(Udp::event),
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

    /// Returns whether there is news for the engine.
    fn serve(&mut self) -> bool {
        self.tcp.as_mut().is_some_and(Tcp::serve) | self.udp.as_mut().is_some_and(Udp::serve)
    }

    /// When a poll is next needed if no event comes.
    pub fn deadline(&self) -> Nanos {
        self.tcp
            .iter()
            .map(Tcp::deadline)
            .chain(self.udp.iter().map(Udp::deadline))
            .min()
            .unwrap_or(Nanos::NEVER)
    }

    /// Says farewell to every peer that we have talked to. Returns whether all have had it.
    pub fn close(&mut self, farewell: Farewell) -> bool {
        self.stopped = self.tcp.as_mut().is_none_or(|tcp| tcp.close(farewell))
            & self.udp.as_mut().is_none_or(|udp| udp.close(farewell));
        self.stopped
    }

    /// What each lane has sent and dropped, in words.
    pub fn counts(&self) -> Vec<(Lane, String)> {
        let tcp = self.tcp.iter().map(|tcp| (Lane::Tcp, tcp.counts()));
        tcp.chain(self.udp.iter().map(|udp| (Lane::Udp, udp.counts()))).collect()
    }
}
