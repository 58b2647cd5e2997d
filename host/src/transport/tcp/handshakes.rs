//! TCP connections during their [`Handshake`]: the calls that we make, and those that come to our sockets. The `tcp`
//! lane and a worker's listeners both use it.

use crate::sys::accept::{self, Acceptor, Step};
use crate::sys::poller::{Poller, Source, Token};
use crate::{Error, sys};
use sinew_base::transport::WorkerContext;
use sinew_core::connection::{Handshake, Heard, accept::GRACE};
use sinew_core::wire::{Greeting, Offer};
use sinew_core::{Nanos, Peer, config};
use socket2::{Domain, Socket, Type};
use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::Arc;

/// One connection.
pub(crate) struct Conversation {
    pub socket: Socket,
    /// Its other end.
    pub address: SocketAddr,
    pub state: Handshake,
    secret: Vec<u8>,
    input: Vec<u8>,
    deadline: Nanos,
}

impl Conversation {
    pub fn local_ip(&self) -> Option<IpAddr> {
        accept::local_address(&self.socket).map(|address| address.ip().to_canonical())
    }

    /// A fresh socket's buffer holds any message.
    fn say(&self, message: &[u8]) -> io::Result<()> {
        let sent = self.socket.send_with_flags(message, libc::MSG_NOSIGNAL)?;
        if sent == message.len() { Ok(()) } else { Err(ErrorKind::WriteZero.into()) }
    }

    /// Sends our request or our acceptance, with our offer to `peer`.
    pub fn offer(&mut self, context: &WorkerContext, peer: Peer) -> io::Result<()> {
        let (nonce, entry) = (sys::nonce()?, context.entry(peer).ok_or(ErrorKind::NotConnected)?);
        let number = entry.credentials().map_or(Peer::UNKNOWN, |credentials| credentials.1);
        let message = self.state.offer(&self.secret, number, entry.offer(peer), nonce);
        drop(entry);
        self.say(&message.ok_or(ErrorKind::InvalidInput)?)
    }

    pub fn refuse(&self, reason: &str) {
        let _ = self.say(&Handshake::refusal(reason));
    }

    /// Whether a caller that waits for its answer has gone, as it has nothing else to say, or has waited too long.
    pub fn has_hung_up(&self) -> bool {
        accept::is_readable(&self.socket) || sys::now() >= self.deadline
    }

    /// A whole message, once it has come. It reads no further, as packets may follow.
    fn read(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            let nonsense = |_| {
                io::Error::new(ErrorKind::InvalidData, "it does not speak this version of Sinew")
            };
            let missing = Greeting::missing(&self.input).map_err(nonsense)? as u64;
            if missing == 0 {
                return Ok(Some(std::mem::take(&mut self.input)));
            }
            match (&self.socket).take(missing).read_to_end(&mut self.input) {
                Ok(length) if length as u64 == missing => {}
                Ok(_) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "it hung up")),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error),
            }
        }
    }
}

/// What has come of a connection. `T` is the owner's note on one of its calls.
pub(crate) enum Outcome<T> {
    /// The owner is to send the [request](Conversation::offer) of the call that has this id.
    Challenged(i32),
    /// A caller has proved the secret for the number that it names, and makes this offer.
    Request(Conversation, Peer, Vec<u8>),
    /// A call has been accepted with this offer.
    Accepted(T, Conversation, Vec<u8>),
    /// A call has failed. A refusal has the kind `PermissionDenied`.
    Failed(T, Conversation, io::Error),
}

/// Whether a call has failed only as its callee had no room for it, or has chosen another. It may be made again.
pub(crate) fn is_turned_down(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe
    )
}

pub(crate) struct Handshakes<T> {
    context: Arc<WorkerContext>,
    listeners: Vec<Arc<Socket>>,
    /// Has the callers, which are all unauthenticated. It is made with the first listener.
    acceptor: Option<Acceptor<i32>>,
    /// By descriptor. Ours have their notes.
    pub all: BTreeMap<i32, (Conversation, Option<T>)>,
    ready: VecDeque<i32>,
    has_callers: bool,
    is_starved: bool,
    /// No conversation times out before this.
    expiry: Nanos,
    /// Callers that were dropped for a wrong secret, nonsense or silence.
    pub turned_away: u64,
}

impl<T> Handshakes<T> {
    pub fn new(context: &Arc<WorkerContext>) -> Self {
        let (listeners, acceptor, all, ready, has_callers, is_starved, turned_away) =
            Default::default();
        let (context, expiry) = (context.clone(), Nanos::NEVER);
        Handshakes {
            context,
            listeners,
            acceptor,
            all,
            ready,
            has_callers,
            is_starved,
            expiry,
            turned_away,
        }
    }

    /// Takes the callers of a bound socket, which may start to listen at any time.
    pub fn listen(&mut self, poller: &Poller, socket: Arc<Socket>) -> io::Result<()> {
        poller.watch_changes(&socket, Token(Source::LISTENER, 0))?;
        self.acceptor.get_or_insert_with(|| Acceptor::new(GRACE));
        self.listeners.push(socket);
        Ok(())
    }

    /// How many callers may wait at once.
    pub fn capacity(&self) -> usize {
        self.acceptor.as_ref().map_or(0, Acceptor::capacity)
    }

    pub fn call(
        &mut self,
        poller: &Poller,
        address: SocketAddr,
        secret: &[u8],
        note: T,
    ) -> io::Result<()> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        match socket.connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => self
                .begin(poller, socket, address, (Handshake::Calling, secret), Some(note))
                .map(drop),
        }
    }

    fn begin(
        &mut self,
        poller: &Poller,
        socket: Socket,
        address: SocketAddr,
        (state, secret): (Handshake, &[u8]),
        note: Option<T>,
    ) -> io::Result<i32> {
        let (id, deadline) = (socket.as_raw_fd(), sys::now() + self.context.settings.timeout());
        poller.watch_changes(&socket, Token(Source::HANDSHAKE, id as u32))?;
        let conversation = Conversation {
            socket,
            address,
            state,
            secret: secret.into(),
            input: Vec::new(),
            deadline,
        };
        self.all.insert(id, (conversation, note));
        self.expiry = self.expiry.min(deadline);
        Ok(id)
    }

    fn challenge(&mut self, poller: &Poller, socket: Socket) -> io::Result<()> {
        let address = socket.peer_addr()?.as_socket().ok_or(ErrorKind::InvalidData)?;
        let (state, challenge) = Handshake::challenge(sys::nonce()?);
        let id = self.begin(poller, socket, address, (state, &[]), None)?;
        if let Some(acceptor) = &mut self.acceptor {
            acceptor.hold(id);
        }
        // One that has spoken out of turn must not take an honest one's place meanwhile.
        self.ready.push_back(id);
        // If this fails, so does the next read.
        self.all[&id].0.say(&challenge)
    }

    pub fn remove(&mut self, poller: &Poller, id: i32) -> Option<(Conversation, Option<T>)> {
        let removed = self.all.remove(&id)?;
        poller.forget(&removed.0.socket);
        if let Some(acceptor) = &mut self.acceptor {
            acceptor.release(id);
        }
        Some(removed)
    }

    /// Hangs up on the calls whose notes are `chosen`, and returns those.
    pub fn cancel(&mut self, poller: &Poller, chosen: impl Fn(&T) -> bool) -> Vec<T> {
        let ids = self.all.iter().filter(|(_, (_, note))| note.as_ref().is_some_and(&chosen));
        let ids = Vec::from_iter(ids.map(|(&id, _)| id));
        ids.into_iter().filter_map(|id| self.remove(poller, id)?.1).collect()
    }

    /// Frees a descriptor for a call of our own, if a caller has one.
    pub fn evict_one(&mut self, poller: &Poller) -> bool {
        let callers = self.all.iter().filter(|(_, (_, note))| note.is_none());
        let oldest = callers.min_by_key(|(_, (caller, _))| caller.deadline).map(|(&id, _)| id);
        oldest.map(|id| self.turn_away(poller, id, &"its descriptor is needed")).is_some()
    }

    /// It gets no refusal, so an honest one calls again.
    fn turn_away(&mut self, poller: &Poller, id: i32, why: &dyn std::fmt::Display) {
        if let Some((caller, _)) = self.remove(poller, id) {
            self.turned_away += 1;
            self.context
                .log
                .info(format_args!("turned away a caller from {}: {why}", caller.address));
        }
    }

    /// Stops listening, and tells the callers so.
    pub fn close(mut self, poller: &Poller, reason: &str) {
        for listener in &self.listeners {
            poller.forget(listener);
        }
        while let Some((caller, _)) =
            self.all.keys().next().copied().and_then(|id| self.remove(poller, id))
        {
            caller.refuse(reason);
        }
    }

    /// Notes an event, which may be another table's.
    pub fn event(&mut self, Token(source, id): Token) {
        self.has_callers |= source == Source::LISTENER;
        if source == Source::HANDSHAKE && self.all.contains_key(&(id as i32)) {
            self.ready.push_back(id as i32);
        }
    }

    /// When [`Handshakes::next`] has more to do, though no event will say so.
    pub fn deadline(&self) -> Nanos {
        self.acceptor.as_ref().map_or(Nanos::NEVER, Acceptor::deadline).min(self.expiry)
    }

    /// Goes on with the connections until one has an outcome. `secret` gives what a caller must prove.
    pub fn next(
        &mut self,
        poller: &Poller,
        secret: &dyn Fn(Peer) -> Vec<u8>,
    ) -> Option<Outcome<T>> {
        loop {
            let outcome = if let Some(id) = self.ready.pop_front() {
                self.converse(poller, id, secret)
                    .unwrap_or_else(|error| self.fail(poller, id, error))
            } else if let Some(id) = self.overdue() {
                let why = format!(
                    "there was no answer within {}",
                    self.context.settings.entry(&config::TIMEOUT)
                );
                // We may be the ones who have stood still.
                let last = self.converse(poller, id, secret).ok().flatten();
                last.or_else(|| self.fail(poller, id, io::Error::new(ErrorKind::TimedOut, why)))
            } else {
                match self.accept()? {
                    Step::Accepted(socket) => self.challenge(poller, socket).ok().and(None),
                    Step::Evict(id) => {
                        let last = self.converse(poller, id, secret).ok().flatten();
                        self.turn_away(poller, id, &"too many have yet to show the secret");
                        last
                    }
                    Step::Failed(error) if !std::mem::replace(&mut self.is_starved, true) => {
                        self.context.log.warn(Error::system("accept a TCP connection", error));
                        None
                    }
                    Step::Failed(_) => None,
                }
            };
            if outcome.is_some() {
                return outcome;
            }
        }
    }

    fn accept(&mut self) -> Option<Step<i32>> {
        let acceptor = self.acceptor.as_mut()?;
        let is_due = self.has_callers || acceptor.can_resume() || sys::now() >= acceptor.deadline();
        let step = if is_due { acceptor.next(&self.listeners) } else { None };
        self.has_callers = matches!(step, Some(Step::Accepted(_) | Step::Evict(_)));
        self.is_starved &= !matches!(step, Some(Step::Accepted(_)));
        step.filter(|step| !(self.is_starved && matches!(step, Step::Failed(_))))
    }

    fn overdue(&mut self) -> Option<i32> {
        let now = if self.expiry == Nanos::NEVER { return None } else { sys::now() };
        if now < self.expiry {
            return None;
        }
        let first =
            self.all.iter().map(|(&id, (conversation, _))| (conversation.deadline, id)).min();
        self.expiry = first.map_or(Nanos::NEVER, |first| first.0);
        first.filter(|first| first.0 <= now).map(|first| first.1)
    }

    fn fail(&mut self, poller: &Poller, id: i32, error: io::Error) -> Option<Outcome<T>> {
        let (conversation, note) = self.all.get(&id)?;
        if note.is_some() {
            return self
                .remove(poller, id)
                .and_then(|(call, note)| Some(Outcome::Failed(note?, call, error)));
        }
        // A peer hangs up unheard when another of its calls has been accepted.
        if is_turned_down(&error) && conversation.input.is_empty() {
            self.remove(poller, id);
        } else {
            conversation.refuse(&error.to_string());
            self.turn_away(poller, id, &error);
        }
        None
    }

    fn converse(
        &mut self,
        poller: &Poller,
        id: i32,
        secret: &dyn Fn(Peer) -> Vec<u8>,
    ) -> io::Result<Option<Outcome<T>>> {
        let Some((conversation, note)) = self.all.get_mut(&id) else { return Ok(None) };
        let Some(mut message) = conversation.read()? else { return Ok(None) };
        let Conversation { state, secret: known, .. } = conversation;
        let choose = |number| {
            if note.is_none() {
                *known = secret(number);
            }
            known.clone()
        };
        let (number, offer) = match state.hear(&mut message, choose).map_err(io::Error::other)? {
            Heard::Challenge => {
                // A hang-up may have come with it, and will raise no other event.
                self.ready.push_back(id);
                return Ok(Some(Outcome::Challenged(id)));
            }
            Heard::Refusal(reason) => {
                return Err(io::Error::new(
                    ErrorKind::PermissionDenied,
                    reason.replace(char::is_control, " "),
                ));
            }
            Heard::Offer(number, offer) => (number, to_bytes(offer)),
        };
        Ok(self.remove(poller, id).map(|(conversation, note)| match note {
            Some(note) => Outcome::Accepted(note, conversation, offer),
            None => Outcome::Request(conversation, number, offer),
        }))
    }
}

pub(crate) fn to_bytes(offer: Offer<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    offer.write(&mut bytes);
    bytes
}
