//! Start-up through rank 0, which collects every address and sends back the lot.
//!
//! Rank 0 sends each caller a challenge, and the caller answers with its sealed request. Neither side
//! acts on anything that is not sealed with the job's key, so a stranger can only be ignored.

use crate::{AddressTable, Patient, Round, patient};
use sinew_base::sys::accept::{self, Acceptor, Step};
use sinew_base::sys::poller::{Poller, Source, Token};
use sinew_base::sys::{self, local, now};
use sinew_base::{Error, Result};
use sinew_core::connection::accept::GRACE;
use sinew_core::wire::{Greeting, Join, Nonce, Purpose};
use sinew_core::{Nanos, Peer, config};
use socket2::{SockAddr, Socket, Type};
use std::collections::HashMap;
use std::io::{self, ErrorKind, Read};
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::time::Duration;

/// The others wait this much longer than rank 0, so that they hear from it who is missing.
const OVERTIME: Duration = Duration::from_secs(2);

struct Rendezvous<'a> {
    root: &'a str,
    round: &'a Round<'a>,
    deadline: Nanos,
}

pub(super) fn meet(root: &str, round: &Round<'_>) -> Result<AddressTable> {
    let rendezvous = Rendezvous { root, round, deadline: now() + round.settings.timeout() };
    if round.rank == 0 { rendezvous.host() } else { rendezvous.attend() }
}

/// A connection to rank 0.
struct Caller {
    socket: Socket,
    /// Our challenge until it has joined, and then its own.
    nonce: Nonce,
    /// What it has sent so far, and its address once it has joined.
    bytes: Vec<u8>,
    rank: Option<usize>,
}

/// Rank 0's connections.
struct Callers {
    poller: Poller,
    acceptor: Acceptor<u32>,
    by_descriptor: HashMap<u32, Caller>,
    /// The descriptor of each rank that has joined.
    joined: HashMap<usize, u32>,
    has_seen_another_key: bool,
}

/// How a call to rank 0 has ended.
enum Answer {
    AddressTable(AddressTable),
    Refusal(String),
    /// Whoever answered does not have our key.
    OtherKey,
}

fn send(socket: &Socket, purpose: Purpose, body: &[u8]) -> io::Result<()> {
    let greeting = Greeting { purpose, from: Peer(0), count: 0, length: body.len() as u64, key: 0 };
    patient::say(socket, &[&greeting.to_bytes(), body].concat())
}

fn receive(socket: &mut Patient, longest: u64) -> io::Result<(Purpose, Vec<u8>)> {
    let (mut head, mut body) = ([0; Greeting::SIZE], Vec::new());
    socket.read_exact(&mut head)?;
    let greeting = Greeting::parse(&head).map_err(io::Error::other)?;
    socket.take(greeting.length.min(longest)).read_to_end(&mut body)?;
    if body.len() as u64 != greeting.length {
        return Err(ErrorKind::InvalidData.into());
    }
    Ok((greeting.purpose, body))
}

impl Rendezvous<'_> {
    fn is_local(&self) -> bool {
        self.root.starts_with('@')
    }

    /// The addresses that the root's name stands for.
    fn resolve(&self) -> Result<Vec<SockAddr>> {
        let found = match self.root.strip_prefix('@') {
            Some(name) => SockAddr::unix(format!("\0{name}")).map(|address| vec![address]),
            None => self.root.to_socket_addrs().map(|all| all.map(SockAddr::from).collect()),
        };
        found.map_err(|error| {
            let entry = self.round.settings.entry(&config::ROOT);
            entry.refuse(format!("{error}; expected host:port or @name"))
        })
    }

    fn time_left(&self) -> Option<Duration> {
        Some(Duration::from_nanos((self.deadline - now()).0)).filter(|left| left.as_micros() > 0)
    }

    fn listen(&self) -> Result<Socket> {
        // On its own machine a host's name often stands for a loopback address.
        let is_named =
            self.root.parse::<SocketAddr>().is_err() && !self.root.starts_with("localhost:");
        let listen = |address: &SockAddr| {
            let socket = match address.as_socket() {
                Some(address) if is_named => accept::bind_any(address.port(), Type::STREAM, true)?,
                Some(address) => accept::bind(address, Type::STREAM, true)?,
                None => {
                    let socket = Socket::new(address.domain(), Type::STREAM.nonblocking(), None)?;
                    socket.bind(address).map(|()| socket)?
                }
            };
            socket.listen(i32::MAX).map(|()| socket)
        };
        let nowhere = Err(io::Error::from(ErrorKind::AddrNotAvailable));
        let listener = self
            .resolve()?
            .iter()
            .fold(nowhere, |found, address| found.or_else(|_| listen(address)));
        listener
            .map_err(|error| Error::system(format!("listen on SINEW_ROOT={}", self.root), error))
    }

    fn host(&self) -> Result<AddressTable> {
        let mut callers = Callers::new().map_err(|error| Error::system("wait for ranks", error))?;
        let outcome = self.collect(&mut callers).and_then(|()| {
            let others = (1..self.round.size as usize)
                .map(|rank| &callers.by_descriptor[&callers.joined[&rank]].bytes[..]);
            let address_table = AddressTable::of([self.round.address].into_iter().chain(others))?;
            Ok((self.round.seal_address_table(&address_table)?, address_table))
        });
        for caller in callers.by_descriptor.values().filter(|caller| caller.rank.is_some()) {
            // A rank that has died meanwhile is found out when it is first needed.
            let patience = self.time_left().unwrap_or_default() + OVERTIME;
            let _ = caller.socket.set_nonblocking(false);
            let _ = caller.socket.set_write_timeout(Some(patience));
            let _ = match &outcome {
                Ok((sealed, _)) => send(&caller.socket, Purpose::AddressTable, sealed),
                Err(Error::Join(reason)) => self.tell(caller, Purpose::Refusal, reason),
                Err(error) => {
                    self.tell(caller, Purpose::Refusal, &format!("rank 0 failed: {error}"))
                }
            };
        }
        outcome.map(|(_, address_table)| address_table)
    }

    fn tell(&self, caller: &Caller, purpose: Purpose, text: &str) -> io::Result<()> {
        let (_, sealed) = self.round.key.seal(purpose, caller.nonce, text.as_bytes())?;
        send(&caller.socket, purpose, &sealed)
    }

    fn collect(&self, callers: &mut Callers) -> Result<()> {
        let (listener, size) = (self.listen()?, self.round.size as usize);
        let watched = callers.poller.watch_changes(&listener, Token(Source::LISTENER, 0));
        watched.map_err(|error| Error::system("wait for ranks", error))?;
        while callers.joined.len() < size - 1 {
            if self.time_left().is_none() {
                let missing = (1..size).filter(|rank| !callers.joined.contains_key(rank));
                let (missing, other_key) = (Vec::from_iter(missing), callers.has_seen_another_key);
                return Err(self.round.absent(&missing, self.root, other_key));
            }
            self.accept(&listener, callers)?;
            let (wait, mut events) =
                (self.deadline.min(callers.acceptor.deadline()) - now(), Vec::new());
            if callers.joined.len() < size - 1 {
                callers.poller.wait(wait, |token| events.push(token));
            }
            for Token(source, descriptor) in events {
                if source == Source::HANDSHAKE {
                    self.serve(descriptor, callers);
                }
            }
        }
        Ok(())
    }

    fn accept(&self, listener: &Socket, callers: &mut Callers) -> Result<()> {
        while let Some(step) = callers.acceptor.next(&[listener]) {
            match step {
                // Any user of the machine can reach an abstract socket.
                Step::Accepted(socket)
                    if self.is_local() && local::same_user(&socket).is_none() => {}
                // If that fails, a rank calls again.
                Step::Accepted(socket) => _ = callers.challenge(socket),
                Step::Evict(descriptor) => {
                    self.serve(descriptor, callers);
                    let caller = callers.by_descriptor.get(&descriptor);
                    if caller.is_some_and(|caller| caller.rank.is_none()) {
                        callers.remove(descriptor);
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

    /// A rank that hangs up after it has joined gives up its place, so that its successor can have it.
    fn serve(&self, descriptor: u32, callers: &mut Callers) {
        if self.admit(descriptor, callers).is_err() {
            callers.remove(descriptor);
        }
    }

    fn admit(&self, descriptor: u32, callers: &mut Callers) -> io::Result<()> {
        let Some(caller) = callers.by_descriptor.get_mut(&descriptor) else { return Ok(()) };
        let Some(mut request) = caller.read_request()? else { return Ok(()) };
        let Some((nonce, body)) = self.round.key.unseal(Purpose::Join, caller.nonce, &mut request)
        else {
            callers.has_seen_another_key = true;
            send(&caller.socket, Purpose::Refusal, &[])?;
            return Err(ErrorKind::PermissionDenied.into());
        };
        let join = Join::parse(body).map_err(io::Error::other)?;
        let rank = join.rank.index();
        (caller.nonce, caller.bytes) = (nonce, join.address.into());
        if let Some(&earlier) = callers.joined.get(&rank) {
            self.serve(earlier, callers);
            // The same process calls again if it has not heard from us in time.
            if callers.by_descriptor.get(&earlier).is_some_and(|same| same.bytes == join.address) {
                callers.remove(earlier);
            }
        }
        let caller = callers.by_descriptor.get_mut(&descriptor).ok_or(ErrorKind::NotFound)?;
        let refusal = if join.size != self.round.size {
            format!(
                "rank {rank} says that the job has {} ranks, and rank 0 says {}",
                join.size, self.round.size
            )
        } else if !(1..join.size as usize).contains(&rank) || callers.joined.contains_key(&rank) {
            format!("two processes claim rank {rank}; give each its own SINEW_RANK")
        } else {
            caller.rank = Some(rank);
            callers.joined.insert(rank, descriptor);
            callers.acceptor.release(descriptor);
            return self.tell(caller, Purpose::Welcome, "");
        };
        self.tell(caller, Purpose::Refusal, &refusal)?;
        Err(ErrorKind::PermissionDenied.into())
    }

    fn attend(&self) -> Result<AddressTable> {
        let (mut pause, mut patience) = (Duration::from_micros(200), Duration::from_secs(2));
        let (mut failure, mut has_other_key) = (io::Error::from(ErrorKind::TimedOut), false);
        let has_port =
            self.root.rsplit_once(':').is_some_and(|parts| parts.1.parse::<u16>().is_ok());
        while self.time_left().is_some() {
            // A host's name may come into being after we do, but a missing port will not.
            let roots = match self.resolve() {
                Err(error) if has_port => {
                    failure = io::Error::other(error);
                    Vec::new()
                }
                roots => roots?,
            };
            for root in &roots {
                match self.call(root, patience) {
                    Ok(Answer::AddressTable(address_table)) => return Ok(address_table),
                    Ok(Answer::Refusal(reason)) => return Err(Error::Join(reason)),
                    // It may be a stranger that rank 0 has yet to take the address from.
                    Ok(Answer::OtherKey) if has_other_key => {}
                    Ok(Answer::OtherKey) => {
                        has_other_key = true;
                        self.round.log.warn(self.round.other_key(self.root));
                    }
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {
                        patience = patience.saturating_mul(2);
                        failure = ErrorKind::TimedOut.into();
                    }
                    Err(error) => failure = error,
                }
            }
            std::thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(if has_other_key { 250 } else { 20 }));
        }
        if has_other_key {
            return Err(Error::Join(self.round.other_key(self.root)));
        }
        let timeout = self.round.settings.entry(&config::TIMEOUT);
        Err(Error::Join(format!(
            "rank 0 did not answer at {} within {timeout} ({failure}); check that it started, or raise the time-out",
            self.root
        )))
    }

    /// Whoever is at `root` has `patience` to prove that it is rank 0.
    fn call(&self, root: &SockAddr, patience: Duration) -> io::Result<Answer> {
        let (socket, left) = (Socket::new(root.domain(), Type::STREAM, None)?, self.time_left());
        let left = left.unwrap_or(Duration::from_millis(1));
        socket.connect_timeout(root, left.min(Duration::from_secs(3)))?;
        if self.is_local() && local::same_user(&socket).is_none() {
            return Err(io::Error::other("another user listens there"));
        }
        self.converse(Patient::new(socket, patience.min(left + OVERTIME)))
    }

    fn converse(&self, mut socket: Patient) -> io::Result<Answer> {
        let Round { key, settings, .. } = self.round;
        let (Purpose::Challenge, challenge) = receive(&mut socket, 16)? else {
            return Err(ErrorKind::InvalidData.into());
        };
        let challenge = challenge.try_into().or(Err(ErrorKind::InvalidData))?;
        let (nonce, request) = self.round.seal_join(challenge)?;
        send(&socket.socket, Purpose::Join, &request)?;
        let mut longest = Join::MAX as u64;
        loop {
            let (purpose, mut body) = receive(&mut socket, longest)?;
            if purpose == Purpose::AddressTable {
                let address_table =
                    self.round.unseal_address_table(&mut body).ok_or(ErrorKind::InvalidData)?;
                return Ok(Answer::AddressTable(address_table));
            }
            match key.unseal(purpose, nonce, &mut body) {
                None => return Ok(Answer::OtherKey),
                Some((_, reason)) if purpose == Purpose::Refusal => {
                    return Ok(Answer::Refusal(String::from_utf8_lossy(reason).into()));
                }
                // Rank 0 may have only just started, and its time-out with it.
                Some(_) => socket.allow(super::patience(settings) + OVERTIME),
            }
            longest = self.round.longest_address_table();
        }
    }
}

impl Callers {
    fn new() -> io::Result<Callers> {
        Ok(Callers {
            poller: Poller::new()?,
            acceptor: Acceptor::new(GRACE),
            by_descriptor: HashMap::new(),
            joined: HashMap::new(),
            has_seen_another_key: false,
        })
    }

    fn challenge(&mut self, socket: Socket) -> io::Result<()> {
        let (descriptor, nonce) = (socket.as_raw_fd() as u32, sys::nonce()?);
        // The address table follows the welcome, and must not wait for that to be acknowledged.
        let _ = socket.set_tcp_nodelay(true);
        send(&socket, Purpose::Challenge, &nonce)?;
        self.poller.watch(&socket, Token(Source::HANDSHAKE, descriptor))?;
        self.by_descriptor
            .insert(descriptor, Caller { socket, nonce, bytes: Vec::new(), rank: None });
        self.acceptor.hold(descriptor);
        Ok(())
    }

    fn remove(&mut self, descriptor: u32) {
        let Some(caller) = self.by_descriptor.remove(&descriptor) else { return };
        self.poller.forget(&caller.socket);
        self.acceptor.release(descriptor);
        if let Some(rank) = caller.rank {
            self.joined.remove(&rank);
        }
    }
}

impl Caller {
    /// Reads what has come. Gives the sealed request once it is whole, unless the caller has hung up since.
    fn read_request(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut chunk = [0; Greeting::SIZE + Join::MAX];
        loop {
            match self.socket.read(&mut chunk) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(length) if self.rank.is_none() && self.bytes.len() + length <= chunk.len() => {
                    self.bytes.extend(&chunk[..length])
                }
                Ok(_) => return Err(ErrorKind::InvalidData.into()),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        let Some(body) = self.bytes.get(Greeting::SIZE..).filter(|_| self.rank.is_none()) else {
            return Ok(None);
        };
        let greeting = Greeting::parse(&self.bytes).map_err(io::Error::other)?;
        if greeting.purpose != Purpose::Join {
            return Err(ErrorKind::InvalidData.into());
        }
        Ok((body.len() as u64 >= greeting.length).then(|| body.into()))
    }
}

/// Nothing that was said without the key may be believed.
#[cfg(feature = "fuzzing")]
pub(super) fn fuzz(socket: Socket, is_root: bool, round: &Round<'_>, said: &[u8]) {
    let rendezvous = Rendezvous { root: "@fuzz", round, deadline: now() };
    if !is_root {
        let answer = rendezvous.converse(Patient::new(socket, OVERTIME));
        return assert!(matches!(answer, Err(_) | Ok(Answer::OtherKey)));
    }
    // This caller stays, as one that has hung up is not listened to.
    let (ours, theirs) =
        Socket::pair(socket2::Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap();
    let (descriptor, mut callers) = (ours.as_raw_fd() as u32, Callers::new().unwrap());
    callers.challenge(ours).and_then(|()| theirs.send(said)).unwrap();
    rendezvous.serve(descriptor, &mut callers);
    assert!(callers.joined.is_empty());
}
