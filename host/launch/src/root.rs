//! Rank 0's side of the rendezvous: it collects every address, and sends back the table.
//!
//! It sends each caller a challenge, and the caller answers with its sealed address. Neither side
//! acts on anything that is not sealed with the job's key.

use crate::key::Key;
use crate::round::Round;
use crate::socket::{OVERTIME, receive, resolve, send};
use sinew_base::sys::accept::{self, Acceptor, Step};
use sinew_base::sys::poller::{Poller, Source, Token, Watched};
use sinew_base::sys::{self, local, now};
use sinew_base::{AddressTable, Error, Result};
use sinew_core::connection::accept::GRACE;
use sinew_core::join::Members;
use sinew_core::wire::{Address, MAX_HANDSHAKE, NO_CHALLENGE, Nonce, Purpose, unseal};
use sinew_core::{Nanos, Peer};
use socket2::{SockAddr, Socket, Type};
use std::io::{self, ErrorKind, Read};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

/// A connection to rank 0.
struct Connection {
    stream: Watched,
    /// Our challenge until it has joined, and then its own.
    nonce: Nonce,
    /// What it has sent so far, and its address once it has joined.
    bytes: Vec<u8>,
    rank: Option<Peer>,
}

pub struct Root<'a> {
    key: &'a Key,
    poller: Poller,
    /// By descriptor.
    callers: Acceptor<Connection>,
    pub members: Members<'a>,
    has_seen_another_key: bool,
}

pub fn listen(root: &str) -> io::Result<Socket> {
    // On its own machine a host's name often stands for a loopback address.
    let is_named = root.parse::<SocketAddr>().is_err() && !root.starts_with("localhost:");
    let listen = |address: &SockAddr| {
        let socket = match address.as_socket() {
            Some(address) if is_named => accept::bind_any(address.port(), Type::STREAM, true)?,
            _ => accept::bind(address.clone(), Type::STREAM, true)?,
        };
        socket.listen(i32::MAX).map(|()| socket)
    };
    let nowhere = Err(ErrorKind::AddrNotAvailable.into());
    resolve(root)?.iter().fold(nowhere, |found, address| found.or_else(|_| listen(address)))
}

/// Serves `listener`, which is at `root`, until every rank has joined or the time is up.
pub fn host(listener: Socket, root: &str, key: &Key, round: &Round<'_>) -> Result<AddressTable> {
    let mut table = vec![None; round.size as usize];
    let failed = |error| Error::system("wait for ranks", error);
    let mut server = Root::new(key, Members::new(&mut table)).map_err(failed)?;
    let listener = server.poller.watch_changes(&listener.into(), Token(Source::LISTENER, 0));
    server.callers.listen(listener.map_err(failed)?);
    let table = server.collect(root, round);
    // No rank's next exchange may reach this one's listener.
    server.callers.stop_listening();
    let outcome = table.and_then(|table| {
        let sealed = key.seal(Purpose::AddressTable, NO_CHALLENGE, table.as_bytes());
        Ok((sealed.map_err(failed)?.1, table))
    });
    for joined in server.callers.connections.values().filter(|caller| caller.rank.is_some()) {
        // A rank that has died meanwhile is found out when it is first needed.
        let _ = joined.stream.socket.set_nonblocking(false);
        let _ = joined.stream.socket.set_write_timeout(Some(round.time_left() + OVERTIME));
        let _ = match &outcome {
            Ok((sealed, _)) => send(&joined.stream.socket, Purpose::AddressTable, sealed),
            Err(Error::Join(reason)) => joined.answer(key, Purpose::Refusal, reason),
            Err(error) => joined.answer(key, Purpose::Refusal, &format!("rank 0 failed: {error}")),
        };
    }
    outcome.map(|(_, table)| table)
}

impl<'a> Root<'a> {
    pub fn new(key: &'a Key, members: Members<'a>) -> io::Result<Root<'a>> {
        let (poller, callers) = (Poller::new()?, Acceptor::new(GRACE));
        Ok(Root { key, poller, callers, members, has_seen_another_key: false })
    }

    fn collect(&mut self, root: &str, round: &Round<'_>) -> Result<AddressTable> {
        let mut ready = Vec::new();
        loop {
            for Token(source, descriptor) in ready.drain(..) {
                if source == Source::HANDSHAKE {
                    self.serve(descriptor);
                }
            }
            self.accept(root.starts_with('@'))?;
            if self.members.is_complete() {
                let joined = (1..round.size).filter_map(|rank| self.members.connection(Peer(rank)));
                let others = joined.map(|id| &self.callers.connections[&id].bytes[..]);
                return AddressTable::of([round.address].into_iter().chain(others));
            }
            let left = Nanos(round.time_left().as_nanos() as u64);
            if left.0 == 0 {
                let mut reason =
                    round.describe_missing(&Vec::from_iter(self.members.missing()), root);
                if self.has_seen_another_key {
                    reason += &format!(". If a rank has another key, {}", self.key.advice());
                }
                return Err(Error::Join(reason));
            }
            self.poller.wait(left.min(self.callers.deadline - now()), |token| ready.push(token));
        }
    }

    fn accept(&mut self, is_abstract: bool) -> Result<()> {
        while let Some(step) = self.callers.next() {
            match step {
                // Any user of the machine can reach an abstract socket.
                Step::Accepted(socket) if is_abstract && local::same_user(&socket).is_none() => {}
                // If that fails, a rank calls again.
                Step::Accepted(socket) => _ = self.challenge(socket),
                Step::Evict(descriptor) => {
                    self.serve(descriptor);
                    let kept = self.callers.connections.get(&descriptor);
                    if kept.is_some_and(|kept| kept.rank.is_none()) {
                        self.close(descriptor);
                    }
                }
                Step::Failed(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                    return Err(Error::system("accept another rank", error));
                }
                Step::Failed(_) => break,
            }
        }
        Ok(())
    }

    pub fn challenge(&mut self, socket: Socket) -> io::Result<()> {
        let (descriptor, nonce) = (socket.as_raw_fd() as u32, sys::nonce()?);
        // The address table follows the welcome, and must not wait for that to be acknowledged.
        let _ = socket.set_tcp_nodelay(true);
        send(&socket, Purpose::Challenge, &nonce)?;
        let stream =
            self.poller.watch_input(&socket.into(), Token(Source::HANDSHAKE, descriptor))?;
        self.callers.hold(descriptor, Connection { stream, nonce, bytes: Vec::new(), rank: None });
        Ok(())
    }

    pub fn serve(&mut self, descriptor: u32) {
        if self.read_and_answer(descriptor).is_err() {
            self.close(descriptor);
        }
    }

    fn read_and_answer(&mut self, descriptor: u32) -> io::Result<()> {
        let Some(caller) = self.callers.connections.get_mut(&descriptor) else { return Ok(()) };
        let Some(mut request) = caller.read_request()? else { return Ok(()) };
        let unsealed = unseal(&self.key.secret, Purpose::Join, caller.nonce, &mut request);
        let Some((nonce, body)) = unsealed else {
            self.has_seen_another_key = true;
            send(&caller.stream.socket, Purpose::Refusal, &[])?;
            return Err(ErrorKind::PermissionDenied.into());
        };
        let claim = Address::parse(body).map_err(io::Error::other)?.header;
        let rank = Peer(claim.rank.get());
        (caller.nonce, caller.bytes, caller.rank) = (nonce, body.into(), Some(rank));
        self.callers.authenticate(descriptor);
        // Whoever holds the rank may have hung up.
        if let Some(holder) = self.members.connection(rank) {
            self.serve(holder);
        }
        match self.members.admit(&claim, descriptor) {
            Ok(Some(earlier)) => self.close(earlier),
            Ok(None) => {}
            Err(why) => {
                let caller = &self.callers.connections[&descriptor];
                caller.answer(self.key, Purpose::Refusal, &why.to_string())?;
                return Err(ErrorKind::PermissionDenied.into());
            }
        }
        self.callers.connections[&descriptor].answer(self.key, Purpose::Welcome, "")
    }

    fn close(&mut self, descriptor: u32) {
        if let Some(Connection { rank: Some(rank), .. }) = self.callers.remove(descriptor) {
            self.members.hang_up(rank, descriptor);
        }
    }
}

impl Connection {
    fn answer(&self, key: &Key, purpose: Purpose, text: &str) -> io::Result<()> {
        send(&self.stream.socket, purpose, &key.seal(purpose, self.nonce, text.as_bytes())?.1)
    }

    /// Gives the sealed request once it is whole. It fails if the caller hangs up, or says too much.
    fn read_request(&mut self) -> io::Result<Option<Vec<u8>>> {
        let room = self.rank.map_or(MAX_HANDSHAKE - self.bytes.len(), |_| 0);
        let read = (&*self.stream.socket).take(room as u64 + 1).read_to_end(&mut self.bytes);
        if !read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            return Err(ErrorKind::ConnectionAborted.into());
        }
        match receive(&self.bytes[..], MAX_HANDSHAKE) {
            _ if self.rank.is_some() => Ok(None),
            Ok((Purpose::Join, request)) => Ok(Some(request)),
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(None),
            _ => Err(ErrorKind::InvalidData.into()),
        }
    }
}
