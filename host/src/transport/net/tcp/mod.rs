//! The `tcp` lane: one connection for each pair of ranks that talk.

mod connect;
mod connection;

use crate::sys::accept::Acceptor;
use crate::sys::poller::{Poller, Source, Token};
use crate::sys::{self, stream};
use crate::transport::{Loss, WorkerContext};
use connect::Handshake;
use connection::{Connection, Stage};
use sinew_core::engine::{Carry, Fault, Inbox};
use sinew_core::memory::SendBuffer;
use sinew_core::proto::Profile;
use sinew_core::wire::{ClosePacket, Header};
use sinew_core::{Nanos, Peer};
use socket2::Socket;
use std::collections::btree_map::{BTreeMap, Entry};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

/// How long a close packet that has no data before it waits for its connection.
const LINGER: Nanos = Nanos::millis(2000);

pub(super) fn profile() -> Profile {
    let mut profile = Profile::packets(4 << 20, 6000, 4000);
    // Whatever the kernel leaves of an eager message has to be copied, so those are kept short.
    (profile.max_eager, profile.max_whole) = (256 << 10, 256 << 10);
    profile
}

pub(super) struct Tcp {
    context: Arc<WorkerContext>,
    listeners: Vec<Socket>,
    /// Has the handshakes whose peer is unknown, by descriptor.
    acceptor: Acceptor<i32>,
    /// Whether the last caller could not be accepted.
    is_starved: bool,
    /// Watches what can be done without the engine: accepting, handshakes, and writing.
    chores: Poller,
    has_chores: bool,
    handshakes: Vec<Handshake>,
    connections: BTreeMap<Peer, Connection>,
    /// Peers with bytes to write, and peers that may have bytes to read.
    unflushed: Vec<Peer>,
    readable: Vec<Peer>,
    /// The peer that a receive last waited for. It is read without asking the poller.
    favourite: Option<Peer>,
    departing: Vec<Loss>,
    spill: Vec<u8>,
    /// When the timers are next looked at.
    due: Nanos,
    closing: Option<Nanos>,
    pub strangers: u64,
}

impl AsFd for Tcp {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.chores.as_fd()
    }
}

impl Tcp {
    pub fn new(context: Arc<WorkerContext>) -> io::Result<Tcp> {
        Ok(Tcp {
            context,
            listeners: Vec::new(),
            acceptor: Acceptor::new(sinew_core::accept::GRACE),
            is_starved: false,
            chores: Poller::new()?,
            has_chores: false,
            handshakes: Vec::new(),
            connections: BTreeMap::new(),
            unflushed: Vec::new(),
            readable: Vec::new(),
            favourite: None,
            departing: Vec::new(),
            spill: vec![0; 16 << 10],
            due: Nanos::NEVER,
            closing: None,
            strangers: 0,
        })
    }

    pub fn listen_on(&mut self, listener: Socket) -> io::Result<()> {
        self.chores.watch_changes(&listener, Token(Source::TcpListener, 0))?;
        self.listeners.push(listener);
        Ok(())
    }

    fn connection(&mut self, peer: Peer) -> &mut Connection {
        if let Entry::Vacant(place) = self.connections.entry(peer) {
            place.insert(Connection::new(sys::now()));
            self.dial(peer);
        }
        self.connections.entry(peer).or_insert_with(|| Connection::new(Nanos(0)))
    }

    pub fn send<H: Header>(
        &mut self,
        to: Peer,
        header: &H,
        payload: SendBuffer,
        carry: Carry,
        hold: bool,
    ) -> bool {
        let connection = self.connection(to);
        let taken = connection.send(header, payload, carry, hold);
        if connection.is_blocked() && !self.unflushed.contains(&to) {
            self.unflushed.push(to);
        }
        taken
    }

    pub fn expect(&mut self, from: Peer) {
        self.connection(from);
        self.favourite = Some(from);
    }

    pub fn flush(&mut self) {
        self.unflushed.retain(|peer| {
            self.connections.get_mut(peer).is_some_and(|connection| !connection.flush(&self.chores))
        });
    }

    pub fn event(&mut self, Token(source, number): Token) {
        match source {
            Source::TcpPeer if !self.readable.contains(&Peer(number)) => {
                self.readable.push(Peer(number))
            }
            Source::TcpPeer => {}
            _ => self.has_chores = true,
        }
    }

    pub fn polls_directly(&self) -> bool {
        self.connections.len() == 1 && self.favourite.is_some() && self.handshakes.is_empty()
    }

    pub fn poll(&mut self, inbox: &mut impl Inbox, losses: &mut Vec<Loss>) {
        self.tend();
        self.readable.extend(self.favourite.filter(|peer| !self.readable.contains(peer)));
        self.readable.retain(|&peer| {
            let Some(connection) = self.connections.get_mut(&peer) else { return false };
            connection.read(peer, &mut self.spill, inbox).unwrap_or_else(|end| {
                if end.is_ok() && !self.context.is_rank(peer) {
                    // It may still be listening, and would take a bare hang-up for our death.
                    connection.send_close(ClosePacket::default());
                    connection.flush(&self.chores);
                }
                let loss = match end {
                    Ok(close_packet) => Loss::ended(peer, Some(close_packet)),
                    Err(Fault::Died) => Loss::ended(peer, None),
                    Err(fault) => Loss::on_network(&self.context, peer, fault),
                };
                self.departing.push(loss.with_undelivered(connection.has_undelivered()));
                connection.end(&self.context.poller, &self.chores);
                false
            })
        });
        for loss in self.departing.drain(..) {
            inbox.lost(loss.peer, loss.fault);
            losses.push(loss);
        }
    }

    /// Returns whether there is news for the engine.
    pub fn serve(&mut self) -> bool {
        // Each is told only once, and may be the room that a send of the engine's waits for.
        let progressed = self.do_chores();
        self.tend();
        progressed || !self.departing.is_empty()
    }

    fn tend(&mut self) {
        if std::mem::take(&mut self.has_chores) {
            self.do_chores();
        }
        if sys::now() >= self.due {
            self.check_timers();
        }
        self.flush();
    }

    fn check_timers(&mut self) {
        let (now, timeout) = (sys::now(), self.context.settings.timeout());
        self.due = now + Nanos(timeout.0 / 16).min(Nanos::millis(5000));
        self.expire_handshakes(now - timeout);
        if self.acceptor.deadline() != Nanos::NEVER {
            self.accept();
        }
        for peer in self.connections.keys().copied().collect::<Vec<_>>() {
            match self.connections.get_mut(&peer).map(|connection| &mut connection.stage) {
                Some(Stage::Dialling { .. }) => self.dial(peer),
                // The kernel may have sent its probe a moment ago, so it must be seen unanswered twice.
                Some(Stage::Open { socket, suspect }) => {
                    let silent = stream::unanswered_for(&*socket)
                        .is_some_and(|silence| silence.0 >= timeout.0 / 16 * 13);
                    if std::mem::replace(suspect, silent) && silent {
                        self.lose(Loss::on_network(&self.context, peer, Fault::Silent));
                    }
                }
                _ => {}
            }
        }
    }

    fn lose(&mut self, loss: Loss) {
        if let Some(connection) = self.connections.get_mut(&loss.peer) {
            self.departing.push(loss.with_undelivered(connection.has_undelivered()));
            connection.end(&self.context.poller, &self.chores);
        }
    }

    pub fn deadline(&self) -> Nanos {
        self.due
    }

    pub fn close(&mut self, close_packet: ClosePacket) -> bool {
        let lingered = sys::now() - *self.closing.get_or_insert(sys::now()) >= LINGER;
        let mut done = self.departing.is_empty();
        for connection in self.connections.values_mut() {
            connection.send_close(close_packet);
            connection.flush(&self.chores);
            done &= connection.is_delivered(lingered);
        }
        done
    }

    pub fn part_with(&mut self, guest: Peer) -> bool {
        // A poll must report the loss first, or the close would pass for a success.
        if self.departing.iter().any(|loss| loss.peer == guest) {
            return false;
        }
        self.connections.get_mut(&guest).is_none_or(|connection| {
            connection.send_close(ClosePacket::default());
            connection.flush(&self.chores);
            connection.is_delivered(false)
        })
    }

    pub fn hang_up(&mut self, guest: Peer) {
        self.connections
            .remove(&guest)
            .into_iter()
            .for_each(|mut connection| connection.end(&self.context.poller, &self.chores));
        self.drop_handshakes_with(guest);
        self.departing.retain(|loss| loss.peer != guest);
        self.favourite.take_if(|favourite| *favourite == guest);
    }

    pub fn retransmitted(&self, peer: Peer) -> u64 {
        self.connections.get(&peer).map_or(0, Connection::retransmitted)
    }

    pub fn address_of(&self, peer: Peer) -> Option<std::net::SocketAddr> {
        let Stage::Open { socket, .. } = &self.connections.get(&peer)?.stage else { return None };
        socket.peer_addr().ok()?.as_socket()
    }

    pub fn counts(&self) -> String {
        format!(
            "connected to {} peers; dropped {} strangers",
            self.connections.len(),
            self.strangers
        )
    }
}
