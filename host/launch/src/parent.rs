//! A rank's connection to its parent in the tree: the call that makes it, and the wait for the address table.

use crate::callers::{Callers, EVERYONE, Outcome};
use crate::key::Key;
use crate::round::Round;
use crate::socket::{OVERTIME, TimedSocket, listen, local_name, receive, resolve, send};
use sinew_base::sys::poller::{Source, Token};
use sinew_base::sys::{self, accept, local, now};
use sinew_base::{AddressTable, Error, Result};
use sinew_core::join::Batch;
use sinew_core::wire::{
    Claim, JoinHeader, MAX_HANDSHAKE, NO_CHALLENGE, Nonce, Purpose, next_challenge, unseal,
};
use sinew_core::{Nanos, Peer};
use socket2::{SockAddr, Socket, Type};
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

/// No tree of the most ranks is this deep.
const REDIRECTS: usize = 16;

/// Whoever is called has `patience` to prove the key.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub key: &'a Key,
    pub round: &'a Round<'a>,
    pub patience: Duration,
    /// Whether this rank offers to take the callers that its parent has no room for.
    pub relays: bool,
}

pub struct Parent {
    stream: TimedSocket,
    ticket: u64,
    /// What our next message is sealed for, and what the parent's are.
    challenge: Nonce,
    nonce: Nonce,
    listener: Option<Socket>,
}

pub enum Answer {
    Welcome(Parent),
    Redirect(String),
    OtherKey,
}

impl Call<'_> {
    /// Joins at `first`, or wherever that sends us. `None` if whoever answers does not have our key.
    pub fn attach(&self, first: &SockAddr) -> io::Result<Option<Parent>> {
        let (mut here, mut answer) = (first.clone(), self.call(first, false)?);
        for _ in 0..REDIRECTS {
            answer = match answer {
                Answer::Welcome(parent) => return Ok(Some(parent)),
                Answer::OtherKey => return Ok(None),
                Answer::Redirect(further) => {
                    let further = resolve(&further)?.pop().ok_or(ErrorKind::InvalidData)?;
                    match self.call(&further, false) {
                        // It may have ended, or be behind a firewall.
                        Err(_) | Ok(Answer::OtherKey) => self.call(&here, true)?,
                        Ok(answer) => (answer, here = further).0,
                    }
                }
            };
        }
        Err(ErrorKind::InvalidData.into())
    }

    fn call(&self, to: &SockAddr, insists: bool) -> io::Result<Answer> {
        let (socket, left) =
            (Socket::new(to.domain(), Type::STREAM, None)?, self.round.time_left());
        socket.connect_timeout(to, left.clamp(Duration::from_millis(1), Duration::from_secs(3)))?;
        if to.is_unix() && local::same_user(&socket).is_none() {
            return Err(io::Error::new(ErrorKind::PermissionDenied, "another user listens there"));
        }
        let _ = socket.set_tcp_nodelay(true);
        self.join(TimedSocket::new(socket, self.patience.min(left + OVERTIME)), insists)
    }

    pub fn join(&self, mut stream: TimedSocket, insists: bool) -> io::Result<Answer> {
        let (purpose, nonce) = receive(&mut stream, 16)?;
        let challenge = nonce.try_into().ok().filter(|_| purpose == Purpose::Challenge);
        let (challenge, ticket) = (challenge.ok_or(ErrorKind::InvalidData)?, sys::random()? | 1);
        let offer = if self.relays { listen_beside(&stream.socket).ok() } else { None };
        let (listener, number) = offer.unzip();
        let header = JoinHeader { listener: number.unwrap_or(0).into(), insists: insists.into() };
        let mut body = Vec::new();
        header.write(Claim { ticket, address: self.round.address }, &mut body);
        let (nonce, request) = self.key.seal(Purpose::Join, challenge, &body)?;
        send(&stream.socket, Purpose::Join, &request)?;
        let ((purpose, mut sealed), challenge) =
            (receive(&mut stream, MAX_HANDSHAKE)?, next_challenge(challenge));
        Ok(match (purpose, unseal(&self.key.secret, purpose, nonce, &mut sealed)) {
            (_, None) => Answer::OtherKey,
            (Purpose::Redirect, Some((_, to))) => {
                Answer::Redirect(String::from_utf8_lossy(to).into())
            }
            (Purpose::Welcome, _) => {
                Answer::Welcome(Parent { stream, ticket, challenge, nonce, listener })
            }
            _ => return Err(ErrorKind::InvalidData.into()),
        })
    }
}

/// A listener that those who reach this socket's other end are likely to reach too, with its port or its name.
fn listen_beside(socket: &Socket) -> io::Result<(Socket, u64)> {
    let Some(mut address) = accept::local_address(socket) else {
        let name = sys::random()? | 1;
        return Ok((listen(&local_name(name))?, name));
    };
    address.set_port(0);
    let listener = accept::bind(address, Type::STREAM, false)?;
    listener.listen(i32::MAX)?;
    let port = accept::port(std::slice::from_ref(&listener));
    Ok((listener, port.into()))
}

/// What has come down the tree.
enum News {
    Outcome(Outcome),
    /// The refusal of one claim, with its ticket.
    Refusal(u64, String),
}

impl Parent {
    /// Passes its children's claims up, and the outcome down. If the parent hangs up, so does this rank, and its whole
    /// subtree calls again: that way nobody comes to be its own ancestor.
    pub fn serve(
        mut self,
        mut listeners: Vec<Socket>,
        key: &Key,
        round: &Round<'_>,
    ) -> io::Result<Result<AddressTable>> {
        // Rank 0 may have only just started, and its time-out with it.
        let patience = round.patience + OVERTIME;
        self.stream.deadline = Instant::now() + patience;
        listeners.extend(self.listener.take());
        if listeners.is_empty() {
            return Ok(match self.hear(key, round)? {
                News::Outcome(outcome) => outcome.map(|(table, _)| table),
                News::Refusal(_, reason) => Err(Error::Join(reason)),
            });
        }
        let (mut callers, mut batch) = (Callers::new(listeners, key, round)?, Batch::default());
        callers.poller.watch(&self.stream.socket, Token(Source::NUDGE, 0))?;
        self.stream.socket.set_write_timeout(Some(patience))?;
        let end = now() + Nanos(patience.as_nanos() as u64);
        while now() < end {
            let before = callers.claims.len();
            if callers.serve_until(batch.deadline().min(end))? {
                match self.hear(key, round)? {
                    News::Outcome(outcome) => return Ok(callers.finish(outcome)),
                    News::Refusal(ticket, reason) if ticket == self.ticket => {
                        return Ok(Err(Error::Join(reason)));
                    }
                    News::Refusal(ticket, reason) => callers.refuse(ticket, &reason),
                }
            }
            if callers.claims.len() > before {
                batch.add(now());
            }
            if batch.take(now()) {
                let claims = std::mem::take(&mut callers.claims);
                let (_, sealed) = key.seal(Purpose::Claims, self.challenge, &claims)?;
                self.challenge = next_challenge(self.challenge);
                // A parent that has hung up may have sent the table first.
                let _ = send(&self.stream.socket, Purpose::Claims, &sealed);
            }
        }
        Err(ErrorKind::TimedOut.into())
    }

    fn hear(&mut self, key: &Key, round: &Round<'_>) -> io::Result<News> {
        let (purpose, mut sealed) = receive(&mut self.stream, round.longest())?;
        let challenge = if purpose == Purpose::AddressTable { NO_CHALLENGE } else { self.nonce };
        let unsealed = unseal(&key.secret, purpose, challenge, &mut sealed);
        let (body, file) = (unsealed.ok_or(ErrorKind::InvalidData)?.1, self.stream.file.take());
        let table = match (purpose, body.split_first_chunk()) {
            (Purpose::AddressTable, _) => AddressTable::parse(body).map_err(io::Error::other)?,
            (Purpose::SharedTable, _) => {
                // The kernel drops a file for which we have no descriptor left.
                let file = file.as_ref().ok_or(io::Error::from_raw_os_error(libc::EMFILE));
                match file.and_then(AddressTable::open) {
                    Ok(table) => table,
                    Err(error) => {
                        return Ok(News::Outcome(Err(Error::system(
                            "map the address table",
                            error,
                        ))));
                    }
                }
            }
            (Purpose::Refusal, Some((&ticket, reason))) => {
                let reason = String::from_utf8_lossy(reason).into();
                return Ok(match u64::from_le_bytes(ticket) {
                    EVERYONE => News::Outcome(Err(Error::Join(reason))),
                    ticket => News::Refusal(ticket, reason),
                });
            }
            _ => return Err(ErrorKind::InvalidData.into()),
        };
        // Our address is random, so a table that has it is no replay.
        if table.len() != round.size as usize || table.bytes_of(Peer(round.rank)) != round.address {
            return Err(ErrorKind::InvalidData.into());
        }
        Ok(News::Outcome(Ok((table, file))))
    }
}
