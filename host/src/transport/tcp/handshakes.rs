//! The calls that we make, and those that come to our sockets, until their handshakes are over. The `tcp` lane and a
//! worker's listeners both use it.

pub(crate) use super::conversation::{Conversation, is_turned_down, to_bytes};

use super::conversation::Secrets;
use crate::sys::accept::{Acceptor, Step};
use crate::sys::poller::{Poller, Source, Token};
use crate::{Error, sys};
use sinew_base::transport::WorkerContext;
use sinew_core::connection::{Handshake, accept::GRACE};
use sinew_core::{Nanos, Peer, config};
use socket2::{Domain, Socket, Type};
use std::collections::VecDeque;
use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Several tables may share a poller, so ids are counted for the whole process.
static NEXT_ID: AtomicU32 = AtomicU32::new(0);

/// What has come of a connection. `T` is the owner's note on one of its calls.
pub(crate) enum Outcome<T> {
    /// The owner is to go on with [`Handshakes::request`].
    Challenged(T, Conversation),
    /// A caller has proved the secret for the number that it names, and makes this offer.
    Request(Conversation, Peer, Vec<u8>),
    /// A call has been accepted with this offer.
    Accepted(T, Conversation, Vec<u8>),
    /// A call has failed. A refusal has the kind `PermissionDenied`.
    Failed(T, Conversation, io::Error),
}

pub(crate) struct Handshakes<T> {
    context: Arc<WorkerContext>,
    poller: Poller,
    /// The first is the next to time out. Our own calls have their notes.
    pub table: Acceptor<(Conversation, Option<T>)>,
    ready: VecDeque<u32>,
    is_starved: bool,
    /// Callers that were dropped for a wrong secret, nonsense or silence.
    pub turned_away: u64,
}

impl<T> Handshakes<T> {
    pub fn new(context: &Arc<WorkerContext>, poller: &Poller) -> Self {
        let (context, poller, table) = (context.clone(), poller.clone(), Acceptor::new(GRACE));
        Handshakes { context, poller, table, ready: [].into(), is_starved: false, turned_away: 0 }
    }

    /// Takes the callers of a bound socket, which may start to listen at any time.
    pub fn listen(&mut self, socket: &Arc<Socket>) -> io::Result<()> {
        self.table.listen(self.poller.watch_changes(socket, Token(Source::LISTENER, 0))?);
        Ok(())
    }

    /// Our calls, with their notes.
    pub fn calls(&self) -> impl Iterator<Item = (&T, &Conversation)> {
        self.table.connections.values().filter_map(|(call, note)| Some((note.as_ref()?, call)))
    }

    pub fn call(&mut self, address: SocketAddr, secret: &[u8], note: T) -> io::Result<()> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        match socket.connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
            _ => {}
        }
        let call = Conversation { secret: secret.into(), ..self.begin(socket, address)? };
        self.table.connections.insert(call.id, (call, Some(note)));
        Ok(())
    }

    /// Goes on with a call that has been challenged, by making `peer` our offer.
    pub fn request(&mut self, note: T, mut call: Conversation, peer: Peer) {
        // If this fails, so does the next read.
        let _ = call.offer(&self.context, peer);
        // A hang-up may have come with the challenge, and will raise no other event.
        self.ready.push_back(call.id);
        self.table.connections.insert(call.id, (call, Some(note)));
    }

    fn begin(&self, socket: Socket, address: SocketAddr) -> io::Result<Conversation> {
        let (socket, id) = (Arc::new(socket), NEXT_ID.fetch_add(1, Relaxed));
        let watched = Some(self.poller.watch_changes(&socket, Token(Source::HANDSHAKE, id))?);
        let (state, deadline) = (Handshake::Calling, sys::now() + self.context.settings.timeout());
        let (secret, input) = Default::default();
        Ok(Conversation { socket, address, state, id, watched, secret, input, deadline })
    }

    fn challenge(&mut self, socket: Socket) -> io::Result<()> {
        let address = socket.peer_addr()?.as_socket().ok_or(ErrorKind::InvalidData)?;
        let (state, challenge) = Handshake::challenge(sys::nonce()?);
        let caller = Conversation { state, ..self.begin(socket, address)? };
        // If this fails, so does the next read.
        let _ = caller.say(&challenge);
        // One that has spoken out of turn must not take an honest one's place meanwhile.
        self.ready.push_back(caller.id);
        self.table.hold(caller.id, (caller, None));
        Ok(())
    }

    /// Hangs up on the calls whose notes are `chosen`, and returns those.
    pub fn cancel(&mut self, chosen: impl Fn(&T) -> bool) -> Vec<T> {
        let ids = Vec::from_iter(self.calls().filter(|call| chosen(call.0)).map(|call| call.1.id));
        ids.into_iter().filter_map(|id| self.table.remove(id)?.1).collect()
    }

    /// Frees a descriptor for a call of our own, if a caller has one.
    pub fn evict_one(&mut self) -> bool {
        let oldest = self.table.oldest().and_then(|id| self.table.remove(id));
        oldest.map(|(caller, _)| self.turn_away(&caller, &"its descriptor is needed")).is_some()
    }

    /// Unless it has been sent a refusal, an honest one calls again.
    fn turn_away(&mut self, Conversation { address, .. }: &Conversation, why: &dyn Display) {
        self.turned_away += 1;
        self.context.log.info(format_args!("turned away a caller from {address}: {why}"));
    }

    /// Stops listening, and tells the callers so.
    pub fn close(self, reason: &str) {
        for (caller, _) in self.table.connections.values() {
            caller.refuse(reason);
        }
    }

    /// Notes an event, which may be another table's.
    pub fn event(&mut self, Token(source, id): Token) {
        if source == Source::HANDSHAKE && self.table.connections.contains_key(&id) {
            self.ready.push_back(id);
        }
    }

    /// When [`Handshakes::next`] has more to do, though no event will say so.
    pub fn deadline(&self) -> Nanos {
        let first = self.table.connections.values().next();
        first.map_or(Nanos::NEVER, |first| first.0.deadline).min(self.table.deadline)
    }

    /// Goes on with the connections until one has an outcome.
    pub fn next(&mut self, secrets: Secrets<'_>) -> Option<Outcome<T>> {
        loop {
            let first = self.table.connections.values().next();
            let overdue = first.filter(|first| first.0.deadline <= sys::now()).map(|it| it.0.id);
            let outcome = match self.ready.pop_front().or(overdue) {
                Some(id) => self.converse(id, secrets),
                None => match self.table.next()? {
                    Step::Accepted(socket) => {
                        self.is_starved = false;
                        self.challenge(socket).ok().and(None)
                    }
                    Step::Evict(id) => self.converse(id, secrets).or_else(|| {
                        let (caller, _) = self.table.remove(id)?;
                        self.turn_away(&caller, &"too many have yet to show the secret");
                        None
                    }),
                    Step::Failed(error) => {
                        if !std::mem::replace(&mut self.is_starved, true) {
                            self.context.log.warn(Error::system("accept a TCP connection", error));
                        }
                        return None;
                    }
                },
            };
            if outcome.is_some() {
                return outcome;
            }
        }
    }

    /// One that is overdue is read too, since we may be the ones who have stood still.
    fn converse(&mut self, id: u32, secrets: Secrets<'_>) -> Option<Outcome<T>> {
        let (conversation, _) = self.table.connections.get_mut(&id)?;
        let mut said = conversation.hear(secrets);
        if said.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            if sys::now() < conversation.deadline {
                return None;
            }
            let timeout = self.context.settings.entry(&config::TIMEOUT);
            let why = format!("there was no answer within {timeout}");
            said = Err(io::Error::new(ErrorKind::TimedOut, why));
        }
        let (mut other, note) = self.table.remove(id)?;
        other.watched.take_if(|_| !matches!(said, Ok(None)));
        match (said, note) {
            (Ok(None), note) => Some(Outcome::Challenged(note?, other)),
            (Ok(Some((_, offer))), Some(note)) => Some(Outcome::Accepted(note, other, offer)),
            (Ok(Some((number, offer))), None) => Some(Outcome::Request(other, number, offer)),
            (Err(error), Some(note)) => Some(Outcome::Failed(note, other, error)),
            // A peer hangs up unheard when another of its calls has been accepted.
            (Err(error), None) if is_turned_down(&error) && other.input.is_empty() => None,
            (Err(error), None) => {
                other.refuse(&error.to_string());
                self.turn_away(&other, &error);
                None
            }
        }
    }
}
