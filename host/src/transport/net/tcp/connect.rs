//! Finding the one connection that a pair of ranks will use.
//!
//! Either may call, on several addresses at once. Call and answer each carry a digest of the two
//! ranks' keys, which proves that the address leads to that very rank. The lower rank then declares
//! the first proven connection chosen, and the others are closed.

use super::Tcp;
use super::connection::{Connection, Stage};
use crate::Error;
use crate::sys;
use crate::sys::accept::Step;
use crate::sys::poller::{Source, Token};
use crate::transport::route;
use crate::transport::{Loss, devices};
use sinew_core::engine::Fault;
use sinew_core::route::Lane;
use sinew_core::wire::{Greeting, Purpose};
use sinew_core::{Nanos, Peer, config};
use socket2::{Domain, Socket, TcpKeepalive, Type};
use std::io::{self, ErrorKind, Read};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

/// How often a call that has not led anywhere yet is looked at again.
const REDIAL: Nanos = Nanos::millis(20);

pub(super) struct Handshake {
    socket: Socket,
    /// Unknown until a caller has greeted us.
    peer: Option<Peer>,
    /// For our own calls, which candidate address this is.
    candidate: Option<usize>,
    greeted: bool,
    heard: heapless::Vec<u8, { Greeting::SIZE }>,
    since: Nanos,
}

enum Outcome {
    Pending,
    Chosen(Peer),
}

/// Shows that the speaker knows both keys, and gives neither to whoever is at a wrong address.
fn proof(speaker: u64, listener: u64) -> u64 {
    sys::machine::digest(&[&speaker.to_le_bytes(), &listener.to_le_bytes()])
}

impl Tcp {
    /// Calls each of the peer's addresses whose turn has come, or gives the peer up.
    pub(super) fn dial(&mut self, peer: Peer) {
        let Some(Stage::Dialling { since, failed, refused }) =
            self.connections.get(&peer).map(|connection| &connection.stage)
        else {
            return;
        };
        let (waited, failed, refused) = (sys::now() - *since, *failed, *refused);
        let (candidates, port) = (
            devices::candidates(&self.context, peer),
            self.context.contact(peer).header.tcp_port.get(),
        );
        let in_talks = self
            .handshakes
            .iter()
            .any(|handshake| handshake.peer == Some(peer) && handshake.greeted);
        let hopeless = failed.count_ones() as usize == candidates.len()
            || waited >= devices::refusal_counts_after(&self.context);
        if refused != 0 && hopeless && !in_talks {
            return self.lose(Loss::on_network(&self.context, peer, Fault::Gone));
        }
        if waited >= self.context.settings.timeout() {
            let story = format!(
                "no answer from {} within {}",
                devices::tried(&self.context, peer, port),
                self.context.settings.entry(&config::TIMEOUT)
            );
            return self.lose(Loss::new(
                peer,
                Fault::Unreachable,
                route::explain(&self.context, peer, Some((Lane::Tcp, story))),
            ));
        }
        self.due = self.due.min(sys::now() + REDIAL.max(Nanos(waited.0 / 16)));
        for (place, candidate) in candidates.into_iter().enumerate() {
            let calling = self.handshakes.iter().any(|handshake| {
                (handshake.peer, handshake.candidate) == (Some(peer), Some(place))
            });
            if calling || candidate.delay > waited && place > failed.trailing_ones() as usize {
                continue;
            }
            let address = SocketAddr::new(candidate.ip, port);
            match Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None) {
                Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                    if self.evict_stranger() {
                        continue;
                    }
                    return self.lose(Loss::new(
                        peer,
                        Fault::Unreachable,
                        Error::system("open a connection", error),
                    ));
                }
                Err(error) => self.note_failure(peer, place, &error),
                Ok(socket) => match socket.connect(&address.into()) {
                    Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => {
                        self.note_failure(peer, place, &error)
                    }
                    _ => self.begin(socket, Some(peer), Some(place)),
                },
            }
        }
    }

    fn note_failure(&mut self, peer: Peer, place: usize, error: &io::Error) {
        if let Some(Stage::Dialling { failed, refused, .. }) =
            self.connections.get_mut(&peer).map(|connection| &mut connection.stage)
        {
            // A peer that hangs up has chosen another connection, or will refuse the next call.
            *failed |= u32::from(!matches!(
                error.kind(),
                ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset
            )) << place;
            *refused |= u32::from(error.kind() == ErrorKind::ConnectionRefused) << place;
        }
    }

    fn begin(&mut self, socket: Socket, peer: Option<Peer>, candidate: Option<usize>) {
        if self
            .chores
            .watch_changes(&socket, Token(Source::TcpHandshake, socket.as_raw_fd() as u32))
            .is_ok()
        {
            if peer.is_none() {
                self.acceptor.hold(socket.as_raw_fd());
            }
            self.handshakes.push(Handshake {
                socket,
                peer,
                candidate,
                greeted: false,
                heard: heapless::Vec::new(),
                since: sys::now(),
            });
            self.due = self.due.min(sys::now() + REDIAL);
        }
    }

    /// Returns whether there were any.
    pub(super) fn do_chores(&mut self) -> bool {
        let mut events = Vec::new();
        let progressed = self.chores.wait(Nanos(0), |token| events.push(token));
        for Token(source, file) in events {
            match source {
                Source::TcpListener => self.accept(),
                Source::TcpHandshake => self.continue_handshake(file as i32),
                _ => {}
            }
        }
        if self.acceptor.can_resume() {
            self.accept();
        }
        progressed
    }

    /// A peer whose call is evicted sees a hang-up, and calls again.
    pub(super) fn accept(&mut self) {
        while let Some(step) = self.acceptor.next(&self.listeners) {
            match step {
                Step::Accepted(socket) => {
                    let file = socket.as_raw_fd();
                    self.is_starved = false;
                    self.begin(socket, None, None);
                    self.continue_handshake(file);
                }
                Step::Evict(file) => {
                    self.continue_handshake(file);
                    let place = self.place_of(file);
                    if let Some(place) = place.filter(|&at| self.handshakes[at].peer.is_none()) {
                        self.drop_handshake(place);
                        self.strangers += 1;
                    }
                }
                Step::Failed(error) => {
                    if !std::mem::replace(&mut self.is_starved, true) {
                        self.context.log.warn(Error::system("accept a TCP connection", error));
                    }
                    break;
                }
            }
        }
        self.due = self.due.min(self.acceptor.deadline());
    }

    fn place_of(&self, file: i32) -> Option<usize> {
        self.handshakes.iter().position(|handshake| handshake.socket.as_raw_fd() == file)
    }

    /// Frees a descriptor for a call of our own.
    fn evict_stranger(&mut self) -> bool {
        let oldest = self.handshakes.iter().position(|handshake| handshake.peer.is_none());
        self.strangers += u64::from(oldest.is_some());
        oldest.map(|place| self.drop_handshake(place)).is_some()
    }

    pub(super) fn expire_handshakes(&mut self, before: Nanos) {
        while let Some(place) =
            self.handshakes.iter().position(|handshake| handshake.since < before)
        {
            self.strangers += u64::from(self.drop_handshake(place).peer.is_none());
        }
    }

    pub(super) fn drop_handshakes_with(&mut self, peer: Peer) {
        while let Some(place) =
            self.handshakes.iter().position(|handshake| handshake.peer == Some(peer))
        {
            self.drop_handshake(place);
        }
    }

    fn drop_handshake(&mut self, place: usize) -> Handshake {
        let handshake = self.handshakes.remove(place);
        self.chores.forget(&handshake.socket);
        self.acceptor.release(handshake.socket.as_raw_fd());
        handshake
    }

    fn continue_handshake(&mut self, file: i32) {
        let Some(place) = self.place_of(file) else { return };
        match self.converse(place) {
            Ok(Outcome::Pending) => {}
            Ok(Outcome::Chosen(peer)) => {
                let chosen = self.drop_handshake(place);
                self.drop_handshakes_with(peer);
                if let Err(error) = self.open(peer, chosen.socket) {
                    self.lose(Loss::new(
                        peer,
                        Fault::Unreachable,
                        Error::system("set up the connection", error),
                    ));
                }
            }
            Err(error) => {
                // A rank hangs up unheard when another of its connections has been chosen.
                let (unknown, silent) = (
                    self.handshakes[place].peer.is_none(),
                    self.handshakes[place].heard.is_empty(),
                );
                let rival = unknown && silent && error.kind() == ErrorKind::UnexpectedEof;
                self.strangers += u64::from(unknown && !rival);
                if let Handshake { peer: Some(peer), candidate: Some(candidate), .. } =
                    self.drop_handshake(place)
                {
                    self.note_failure(peer, candidate, &error);
                }
            }
        }
    }

    fn converse(&mut self, place: usize) -> io::Result<Outcome> {
        let (context, handshake) = (&self.context, &mut self.handshakes[place]);
        let say = |socket: &Socket, purpose, to: Peer| {
            let to = context.contact(to);
            let greeting = Greeting {
                purpose,
                from: to.alias,
                count: 0,
                length: 0,
                key: proof(to.own_key, to.header.key.get()),
            };
            socket.send_with_flags(&greeting.to_bytes(), libc::MSG_NOSIGNAL)
        };
        if let Some(peer) = handshake.peer.filter(|_| !handshake.greeted) {
            match say(&handshake.socket, Purpose::Stream, peer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(Outcome::Pending),
                said => handshake.greeted = said? > 0,
            }
        }
        while !handshake.heard.is_full() {
            let mut bytes = [0; Greeting::SIZE];
            match (&handshake.socket).read(&mut bytes[handshake.heard.len()..]) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(length) => {
                    handshake.heard.extend(bytes[handshake.heard.len()..][..length].iter().copied())
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(Outcome::Pending),
                Err(error) => return Err(error),
            }
        }
        let genuine = |greeting: &Greeting| {
            context
                .find(greeting.from)
                .is_some_and(|from| greeting.key == proof(from.header.key.get(), from.own_key))
                && handshake.peer.map_or(greeting.from != context.me, |peer| peer == greeting.from)
        };
        let greeting = Greeting::parse(&std::mem::take(&mut handshake.heard))
            .ok()
            .filter(genuine)
            .ok_or(ErrorKind::InvalidData)?;
        let (peer, called) = (greeting.from, handshake.peer.replace(greeting.from).is_none());
        self.acceptor.release(handshake.socket.as_raw_fd());
        let wanted = match self.connections.get(&peer) {
            Some(connection) => matches!(connection.stage, Stage::Dialling { .. }),
            // A guest is called as soon as it is known, so one that we have no call to has been hung up on.
            None => self.closing.is_none() && context.is_rank(peer),
        };
        if !wanted {
            return Err(ErrorKind::AlreadyExists.into());
        }
        self.connections.entry(peer).or_insert_with(|| Connection::new(sys::now()));
        match greeting.purpose {
            Purpose::Stream if context.contact(peer).leads => {
                say(&handshake.socket, Purpose::Chosen, peer).map(|_| Outcome::Chosen(peer))
            }
            Purpose::Stream if called => self.converse(place),
            Purpose::Chosen if !context.contact(peer).leads => Ok(Outcome::Chosen(peer)),
            _ => Err(ErrorKind::InvalidData.into()),
        }
    }

    fn open(&mut self, peer: Peer, socket: Socket) -> io::Result<()> {
        // The kernel only asks. Whether the peer is lost is for `check_timers` to say, as the
        // kernel's own time-out would also end a connection whose reader is merely busy.
        let share = |part: u64| {
            Duration::from_secs(
                (self.context.settings.timeout().0 / part / 1_000_000_000).clamp(1, 600),
            )
        };
        socket.set_tcp_keepalive(
            &TcpKeepalive::new().with_time(share(4)).with_interval(share(16)).with_retries(127),
        )?;
        socket.set_tcp_nodelay(true)?;
        sys::stream::limit_backoff(&socket, share(16));
        let address = socket.peer_addr().ok().and_then(|address| address.as_socket());
        if address.is_some_and(|address| address.ip().to_canonical().is_loopback()) {
            // Loopback has no congestion to control and no delay to cover. Pacing only holds it
            // back, and a deeper queue only falls out of the cache.
            let _ = socket.set_recv_buffer_size(512 << 10);
            let _ = socket.set_tcp_congestion(b"reno");
        }
        self.context.poller.watch(&socket, Token(Source::TcpPeer, peer.0))?;
        address.inspect(|address| {
            self.context
                .log
                .debug(format_args!("tcp: rank {peer} is at {}", address.ip().to_canonical()))
        });
        if let Some(connection) = self.connections.get_mut(&peer) {
            connection.stage = Stage::Open { socket, suspect: false };
        }
        Ok(())
    }
}
