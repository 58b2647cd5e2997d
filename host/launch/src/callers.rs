//! A parent's side of the tree: it takes callers, reads their subtrees' claims, and passes the outcome down.
//!
//! It sends each caller a challenge, and the caller answers with its sealed claim. Neither side acts on anything that
//! is not sealed with the job's key.

use crate::key::Key;
use crate::round::Round;
use crate::socket::{OVERTIME, frame, local_name, send};
use sinew_base::sys::accept::{Acceptor, Step};
use sinew_base::sys::poller::{Poller, Source, Token, Watched};
use sinew_base::sys::{self, local, now};
use sinew_base::{AddressTable, Error, Result};
use sinew_core::Nanos;
use sinew_core::connection::accept::GRACE;
use sinew_core::join::Children;
use sinew_core::wire::{
    Claim, Greeting, JoinHeader, MAX_HANDSHAKE, NO_CHALLENGE, Nonce, Purpose, next_challenge,
    unseal,
};
use socket2::Socket;
use std::collections::HashMap;
use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

/// The ticket in a refusal that is for every rank.
pub const EVERYONE: u64 = 0;

/// The address table and the file that it lies in, or why there is none.
pub type Outcome = Result<(AddressTable, Option<OwnedFd>)>;

struct Connection {
    stream: Watched,
    /// `None` on a Unix socket.
    from: Option<IpAddr>,
    /// What its next message is sealed for.
    challenge: Nonce,
    /// What ours are, once it has joined.
    nonce: Option<Nonce>,
    /// What it has sent that is not whole yet.
    bytes: Vec<u8>,
    /// Where it takes callers.
    listener: Option<String>,
}

pub struct Callers<'a> {
    key: &'a Key,
    round: &'a Round<'a>,
    pub poller: Poller,
    /// By descriptor.
    acceptor: Acceptor<Connection>,
    /// By Unix socket, by loopback and from other hosts. A caller is sent only to a child that has come its own way.
    children: [Children; 3],
    /// The connection by which each claim has come.
    routes: HashMap<u64, u32>,
    /// The claims and withdrawals that the owner has yet to take.
    pub claims: Vec<u8>,
    pub has_seen_another_key: bool,
}

impl<'a> Callers<'a> {
    pub fn new(listeners: Vec<Socket>, key: &'a Key, round: &'a Round<'a>) -> io::Result<Self> {
        let (poller, mut acceptor) = (Poller::new()?, Acceptor::new(GRACE));
        for listener in listeners {
            acceptor.listen(poller.watch_changes(&listener.into(), Token(Source::LISTENER, 0))?);
        }
        let (children, routes, claims, has_seen_another_key) = Default::default();
        Ok(Callers { key, round, poller, acceptor, children, routes, claims, has_seen_another_key })
    }

    /// Serves whoever speaks before `deadline`. Returns whether a socket of the owner's has news.
    pub fn serve_until(&mut self, deadline: Nanos) -> io::Result<bool> {
        let mut ready = Vec::new();
        self.poller.wait(deadline.min(self.acceptor.deadline) - now(), |token| ready.push(token));
        for token in ready.iter().filter(|token| token.0 == Source::HANDSHAKE) {
            self.serve(token.1);
        }
        self.accept().map(|()| ready.iter().any(|token| token.0 == Source::NUDGE))
    }

    fn accept(&mut self) -> io::Result<()> {
        while let Some(step) = self.acceptor.next() {
            match step {
                // If that fails, a rank calls again.
                Step::Accepted(socket) => _ = self.challenge(socket),
                Step::Evict(descriptor) => {
                    self.serve(descriptor);
                    let kept = self.acceptor.connections.get(&descriptor);
                    if kept.is_some_and(|kept| kept.nonce.is_none()) {
                        self.close(descriptor);
                    }
                }
                Step::Failed(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                    return Err(error);
                }
                Step::Failed(_) => break,
            }
        }
        Ok(())
    }

    pub fn challenge(&mut self, socket: Socket) -> io::Result<()> {
        let from = socket.peer_addr()?.as_socket().map(|address| address.ip().to_canonical());
        // Any user of the machine can reach an abstract socket.
        if from.is_none() && local::same_user(&socket).is_none() {
            return Ok(());
        }
        let (descriptor, challenge) = (socket.as_raw_fd() as u32, sys::nonce()?);
        // The address table follows the welcome, and must not wait for that to be acknowledged.
        let _ = socket.set_tcp_nodelay(true);
        send(&socket, Purpose::Challenge, &challenge)?;
        let stream =
            self.poller.watch_input(&socket.into(), Token(Source::HANDSHAKE, descriptor))?;
        let (nonce, bytes, listener) = Default::default();
        self.acceptor
            .hold(descriptor, Connection { stream, from, challenge, nonce, bytes, listener });
        Ok(())
    }

    pub fn serve(&mut self, descriptor: u32) {
        if self.read_and_answer(descriptor).is_err() {
            self.close(descriptor);
        }
    }

    fn read_and_answer(&mut self, descriptor: u32) -> io::Result<()> {
        while let Some(caller) = self.acceptor.connections.get_mut(&descriptor)
            && let Some((purpose, mut sealed)) = caller.read(self.round.longest())?
        {
            let unsealed = unseal(&self.key.secret, purpose, caller.challenge, &mut sealed);
            caller.challenge = next_challenge(caller.challenge);
            match (purpose, caller.nonce, unsealed) {
                (Purpose::Join, None, Some((nonce, body))) => self.join(descriptor, nonce, body)?,
                (Purpose::Join, None, None) => {
                    self.has_seen_another_key = true;
                    send(&caller.stream.socket, Purpose::Refusal, &[])?;
                    return Err(ErrorKind::PermissionDenied.into());
                }
                (Purpose::Claims, Some(_), Some((_, mut body))) => {
                    while !body.is_empty() {
                        let (claim, rest) = Claim::split(body).map_err(io::Error::other)?;
                        self.take(descriptor, claim);
                        body = rest;
                    }
                }
                _ => return Err(ErrorKind::InvalidData.into()),
            }
        }
        Ok(())
    }

    /// Keeps a caller, or sends it further down and fails.
    fn join(&mut self, descriptor: u32, nonce: Nonce, body: &[u8]) -> io::Result<()> {
        let (header, claim) = JoinHeader::parse(body).map_err(io::Error::other)?;
        self.acceptor.authenticate(descriptor);
        let connections = &mut self.acceptor.connections;
        let from = connections[&descriptor].from;
        let children = &mut self.children[from.map_or(0, |ip| 1 + usize::from(!ip.is_loopback()))];
        let child = if header.insists == 0 { children.redirect() } else { None };
        let further = child.and_then(|child| connections[&child].listener.clone());
        let caller = connections.get_mut(&descriptor).ok_or(ErrorKind::NotFound)?;
        caller.nonce = Some(nonce);
        if let Some(further) = further {
            caller.answer(self.key, Purpose::Redirect, further.as_bytes())?;
            caller.nonce = None;
            return Err(ErrorKind::ConnectionAborted.into());
        }
        if let listener @ 1.. = header.listener.get() {
            let on_host = |ip| SocketAddr::new(ip, listener as u16).to_string();
            caller.listener = Some(from.map_or_else(|| local_name(listener), on_host));
            children.keep(descriptor);
        }
        caller.answer(self.key, Purpose::Welcome, &[])?;
        self.take(descriptor, claim);
        Ok(())
    }

    fn take(&mut self, descriptor: u32, claim: Claim<'_>) {
        match claim.address {
            [] => self.routes.remove(&claim.ticket),
            _ => self.routes.insert(claim.ticket, descriptor),
        };
        claim.write(&mut self.claims);
    }

    /// Its whole subtree is withdrawn. Those below it find that it has hung up, and call again.
    fn close(&mut self, descriptor: u32) {
        if self.acceptor.remove(descriptor).is_some_and(|caller| caller.nonce.is_some()) {
            self.children.iter_mut().for_each(|children| children.remove(descriptor));
            for (ticket, _) in self.routes.extract_if(|_, route| *route == descriptor) {
                Claim { ticket, address: &[] }.write(&mut self.claims);
            }
        }
    }

    /// Passes a refusal towards the process that has made this claim.
    pub fn refuse(&self, ticket: u64, reason: &str) {
        let route = self.routes.get(&ticket).and_then(|route| self.acceptor.connections.get(route));
        let _ = route.map(|caller| caller.refuse(self.key, ticket, reason));
    }

    /// Gives every child the outcome. Those on this machine get the file that the table lies in, where that can be done.
    pub fn finish(mut self, mut outcome: Outcome) -> Result<AddressTable> {
        // No rank's next exchange may reach this one's listener.
        self.acceptor.stop_listening();
        let joined = || self.acceptor.connections.values().filter(|caller| caller.nonce.is_some());
        if let Ok((table, file @ None)) = &mut outcome
            && joined().any(|caller| caller.from.is_none())
        {
            *file = table.share();
        }
        let mut sealed = None;
        for child in joined() {
            // A rank that has died meanwhile is found out when it is first needed.
            let socket = &child.stream.socket;
            let _ = socket.set_nonblocking(false);
            let _ = socket.set_write_timeout(Some(self.round.time_left() + OVERTIME));
            let _ = match &outcome {
                Ok((_, Some(file))) if child.pass_file(self.key, file).is_ok() => Ok(()),
                Ok((table, _)) => {
                    let seal =
                        || self.key.seal(Purpose::AddressTable, NO_CHALLENGE, table.as_bytes());
                    let sealed = sealed.get_or_insert_with(seal).as_ref();
                    sealed.map_or(Ok(()), |sealed| send(socket, Purpose::AddressTable, &sealed.1))
                }
                Err(Error::Join(reason)) => child.refuse(self.key, EVERYONE, reason),
                Err(error) => {
                    let reason = format!("rank {} failed: {error}", self.round.rank);
                    child.refuse(self.key, EVERYONE, &reason)
                }
            };
        }
        outcome.map(|(table, _)| table)
    }
}

impl Connection {
    fn seal(&self, key: &Key, purpose: Purpose, body: &[u8]) -> io::Result<Vec<u8>> {
        Ok(key.seal(purpose, self.nonce.ok_or(ErrorKind::NotConnected)?, body)?.1)
    }

    fn answer(&self, key: &Key, purpose: Purpose, body: &[u8]) -> io::Result<()> {
        send(&self.stream.socket, purpose, &self.seal(key, purpose, body)?)
    }

    fn refuse(&self, key: &Key, ticket: u64, reason: &str) -> io::Result<()> {
        self.answer(key, Purpose::Refusal, &[&ticket.to_le_bytes(), reason.as_bytes()].concat())
    }

    fn pass_file(&self, key: &Key, file: &OwnedFd) -> io::Result<()> {
        if self.from.is_some() {
            return Err(ErrorKind::Unsupported.into());
        }
        let message = frame(Purpose::SharedTable, &self.seal(key, Purpose::SharedTable, &[])?);
        Ok(local::send(&self.stream.socket, &message, Some(file.as_fd()))?)
    }

    /// Gives a sealed message once it is whole. It fails if the caller hangs up, or says too much.
    fn read(&mut self, longest: usize) -> io::Result<Option<(Purpose, Vec<u8>)>> {
        let longest = self.nonce.map_or(MAX_HANDSHAKE, |_| longest);
        loop {
            let mut whole = Greeting::SIZE;
            if self.bytes.len() >= whole {
                let greeting = Greeting::parse(&self.bytes).map_err(io::Error::other)?;
                if greeting.length > longest as u64 {
                    return Err(ErrorKind::InvalidData.into());
                }
                whole += greeting.length as usize;
                if self.bytes.len() == whole {
                    let body = std::mem::take(&mut self.bytes).split_off(Greeting::SIZE);
                    return Ok(Some((greeting.purpose, body)));
                }
            }
            let mut rest = (&*self.stream.socket).take((whole - self.bytes.len()) as u64);
            match rest.read_to_end(&mut self.bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                _ if self.bytes.len() < whole => return Err(ErrorKind::ConnectionAborted.into()),
                _ => {}
            }
        }
    }
}
