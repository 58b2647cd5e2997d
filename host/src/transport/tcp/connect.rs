//! Finding the one connection that a pair of workers will use. Either may call, on several addresses at once.

use super::Tcp;
use super::connection::{Connection, Stage};
use super::handshakes::{Conversation, Outcome, is_turned_down};
use super::kernel;
use crate::sys::poller::{Source, Token};
use crate::{Error, sys};
use sinew_base::transport::{Loss, devices};
use sinew_core::config::Lanes;
use sinew_core::connection::{Handshake, accepts_call};
use sinew_core::engine::Fault;
use sinew_core::route::Lane;
use sinew_core::{Nanos, Peer};
use socket2::{Socket, TcpKeepalive};
use std::io::{self, ErrorKind};
use std::time::Duration;

/// How often a peer that has not answered yet is called again.
const REDIAL: Nanos = Nanos::millis(20);

/// One of our calls: its peer, and the place of its address among the candidates.
pub(super) type Call = (Peer, usize);

impl Tcp {
    fn calls_to(&self, peer: Peer) -> impl Iterator<Item = (usize, Handshake)> {
        let calls =
            self.handshakes.all.values().filter_map(|(call, note)| Some(((*note)?, call.state)));
        calls.filter(move |call| call.0.0 == peer).map(|((_, place), state)| (place, state))
    }

    /// Calls each of the peer's addresses whose turn has come, or gives the peer up.
    pub(super) fn dial(&mut self, peer: Peer) {
        let Some(&Stage::Dialling(attempts)) =
            self.connections.get(&peer).map(|connection| &connection.stage)
        else {
            return;
        };
        let (now, timeout) = (sys::now(), self.context.settings.timeout());
        let (candidates, theirs) =
            (devices::candidates(&self.context, peer), self.context.contact(peer).header);
        let is_answering = self.calls_to(peer).any(|call| call.1 != Handshake::Calling);
        // A rank of a job on one node listens for other hosts only once it has a reason to.
        let may_be_early =
            theirs.is_local != 0 && theirs.network != self.context.own().header.network;
        if attempts.is_gone(candidates.len(), now, timeout) && !is_answering && !may_be_early {
            return self.lose(Loss::on_network(&self.context, peer, Fault::Gone));
        }
        let waited = now - attempts.since;
        if waited >= timeout {
            let tried = devices::tried(&self.context, peer, theirs.tcp_port.get());
            return self.lose(Loss::unanswered(&self.context, peer, Some(Lane::Tcp), &tried));
        }
        self.due = self.due.min(now + REDIAL.max(Nanos(waited.0 / 16)));
        for (place, candidate) in candidates.iter().enumerate() {
            if !attempts.is_due(place, candidate, now)
                || self.calls_to(peer).any(|call| call.0 == place)
            {
                continue;
            }
            let address = (candidate.ip, theirs.tcp_port.get()).into();
            match self.handshakes.call(&self.chores, address, &theirs.key.to_bytes(), (peer, place))
            {
                Ok(()) => {}
                Err(error) if error.raw_os_error() != Some(libc::EMFILE) => {
                    self.note_failure((peer, place), &error)
                }
                Err(_) if self.handshakes.evict_one(&self.chores) => {}
                Err(error) => return self.lose_for(peer, "open a connection", error),
            }
        }
    }

    fn note_failure(&mut self, (peer, place): Call, error: &io::Error) {
        if let Some(Connection { stage: Stage::Dialling(attempts), .. }) =
            self.connections.get_mut(&peer)
            && !is_turned_down(error)
        {
            attempts.fail(place, error.kind() == ErrorKind::ConnectionRefused);
        }
    }

    fn lose_for(&mut self, peer: Peer, action: &str, error: io::Error) {
        self.lose(Loss::new(peer, Fault::Unreachable, Error::system(action, error)));
    }

    /// Accepts callers, and goes on with the handshakes. Returns whether there was any event.
    pub(super) fn do_chores(&mut self) -> bool {
        let any = self.chores.wait(Nanos(0), |token| self.handshakes.event(token));
        let context = self.context.clone();
        let secret = |number| context.connections(number).key_for(number).to_vec();
        while let Some(outcome) = self.handshakes.next(&self.chores, &secret) {
            match outcome {
                Outcome::Challenged(id) => {
                    if let Some((call, Some((peer, _)))) = self.handshakes.all.get_mut(&id) {
                        // If this fails, so does the next read.
                        let _ = call.offer(&context, *peer);
                    }
                }
                Outcome::Request(caller, number, offer) => self.answer(caller, number, &offer),
                Outcome::Accepted(call @ (peer, _), conversation, offer) => {
                    match context.admit(Lanes::TCP, peer, &offer) {
                        Ok(_) => self.establish(peer, conversation),
                        Err(denied) => self.note_failure(call, &io::Error::other(denied)),
                    }
                }
                Outcome::Failed(call, _, error) => self.note_failure(call, &error),
            }
        }
        self.due = self.due.min(self.handshakes.deadline());
        any
    }

    /// A caller that is turned down sees a hang-up, and calls again unless it has another connection by then.
    fn answer(&mut self, mut caller: Conversation, number: Peer, offer: &[u8]) {
        let peer = match self.context.admit(Lanes::TCP, number, offer) {
            Ok(peer) => peer,
            Err(denied) => return caller.refuse(&denied.to_string()),
        };
        let stage = self.connections.get(&peer).map(|connection| &connection.stage);
        let has_stream = matches!(stage, Some(Stage::Open { .. } | Stage::Over));
        let leads = self.context.entry(peer).is_some_and(|entry| entry.leads());
        if accepts_call(has_stream, leads, self.calls_to(peer).map(|call| call.1)) {
            // If this fails, so does the first read.
            let _ = caller.offer(&self.context, peer);
            self.establish(peer, caller);
        }
    }

    fn establish(&mut self, peer: Peer, Conversation { socket, address, .. }: Conversation) {
        self.handshakes.cancel(&self.chores, |call| call.0 == peer);
        self.connections.entry(peer).or_insert_with(Connection::new);
        let ip = address.ip().to_canonical();
        if let Err(error) = self.configure(peer, &socket, ip.is_loopback()) {
            return self.lose_for(peer, "set up the connection", error);
        }
        self.context.log.debug(format_args!("tcp: {} is at {ip}", self.context.name(peer)));
        self.connections
            .entry(peer)
            .and_modify(|connection| connection.stage = Stage::Open { socket, suspect: false });
        self.due = self.due.min(sys::now() + REDIAL);
    }

    fn configure(&self, peer: Peer, socket: &Socket, is_loopback: bool) -> io::Result<()> {
        // The kernel only asks. Whether the peer is lost is for `check_timers` to say, as the
        // kernel's own time-out would also end a connection whose reader is merely busy.
        let timeout = self.context.settings.timeout();
        let share =
            |part: u64| Duration::from_secs((timeout.0 / part / 1_000_000_000).clamp(1, 600));
        socket.set_tcp_keepalive(
            &TcpKeepalive::new().with_time(share(4)).with_interval(share(16)).with_retries(127),
        )?;
        socket.set_tcp_nodelay(true)?;
        kernel::limit_backoff(socket, share(16));
        if is_loopback {
            // Loopback has no congestion to control and no delay to cover. Pacing only holds it
            // back, and a deeper queue only falls out of the cache.
            let _ = socket.set_recv_buffer_size(512 << 10);
            let _ = socket.set_tcp_congestion(b"reno");
        }
        self.context.poller.watch(socket, Token(Source::of(Lane::Tcp), peer.0))
    }
}
