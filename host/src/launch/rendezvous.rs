//! Start-up through rank 0, which collects every address and sends back the lot.

use super::Patient;
use super::Roster;
use crate::settings::Settings;
use crate::sys::{local, machine, now};
use crate::{Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sinew_core::wire::{Address, Greeting, Purpose};
use sinew_core::{Nanos, Peer, config};
use socket2::{SockAddr, Socket, Type};
use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

/// How many connections may be waiting to identify themselves, besides one for each rank.
const STRANGERS: usize = 64;
/// The others wait this much longer than rank 0, so that they hear from it who is missing.
const GRACE: Nanos = Nanos::millis(2000);

struct Meeting<'a> {
    root: &'a str,
    size: u32,
    key: u64,
    deadline: Nanos,
    settings: &'a Settings,
}

pub(super) fn meet(
    root: &str,
    key: &str,
    rank: u32,
    size: u32,
    address: &[u8],
    settings: &Settings,
) -> Result<Roster> {
    let key = machine::digest(&[key.as_bytes()]);
    let meeting = Meeting { root, size, key, deadline: now() + settings.timeout(), settings };
    if rank == 0 { meeting.host(address) } else { meeting.attend(rank, address) }
}

/// A connection to rank 0, and what it has sent so far.
struct Caller {
    socket: Socket,
    bytes: Vec<u8>,
}

impl Meeting<'_> {
    /// The addresses that the root's name stands for.
    fn resolve(&self, listening: bool) -> Result<Vec<SockAddr>> {
        let bad = |error: io::Error| {
            self.settings
                .entry(&config::ROOT)
                .refuse(format!("{error}; expected host:port or @name"))
        };
        if let Some(name) = self.root.strip_prefix('@') {
            return Ok(vec![SockAddr::unix(format!("\0{name}")).map_err(bad)?]);
        }
        let mut found: Vec<_> = self.root.to_socket_addrs().map_err(bad)?.collect();
        // On its own machine a host's name often stands for a loopback address.
        let named =
            self.root.parse::<SocketAddr>().is_err() && !self.root.starts_with("localhost:");
        if let Some(port) = found.first().map(SocketAddr::port).filter(|_| listening && named) {
            found = [IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()]
                .map(|any| (any, port).into())
                .into();
        }
        Ok(found.into_iter().map(SockAddr::from).collect())
    }

    fn time_left(&self, extra: Nanos) -> Option<Duration> {
        Some(Duration::from_nanos((self.deadline + extra - now()).0))
            .filter(|left| left.as_micros() > 0)
    }

    fn tell(&self, socket: &Socket, purpose: Purpose, from: u32, body: &[u8]) -> io::Result<()> {
        // Rank 0 answers strangers too, so only a request carries the key.
        let key = if purpose == Purpose::Join { self.key } else { 0 };
        let greeting = Greeting {
            purpose,
            from: Peer(from),
            count: self.size,
            length: body.len() as u64,
            key,
        };
        socket.set_nonblocking(false)?;
        socket.set_write_timeout(self.time_left(GRACE).or(Some(Duration::from_secs(1))))?;
        [&greeting.to_bytes()[..], body]
            .into_iter()
            .try_for_each(|part| super::patient::say(socket, part))
    }

    fn listen(&self) -> Result<Socket> {
        let listen = |address: &SockAddr| {
            let socket = Socket::new(address.domain(), Type::STREAM.nonblocking(), None)?;
            socket.set_reuse_address(true)?;
            if address.is_ipv6() {
                socket.set_only_v6(false)?;
            }
            socket.bind(address)?;
            socket.listen(i32::MAX).map(|()| socket)
        };
        let nowhere = Err(io::Error::from(ErrorKind::AddrNotAvailable));
        let listener = self
            .resolve(true)?
            .iter()
            .fold(nowhere, |found, address| found.or_else(|_| listen(address)));
        listener
            .map_err(|error| Error::system(format!("listen on SINEW_ROOT={}", self.root), error))
    }

    fn host(&self, own: &[u8]) -> Result<Roster> {
        let mut joined: Vec<Option<Caller>> = (0..self.size).map(|_| None).collect();
        let roster = self.collect(&mut joined).and_then(|()| {
            let others = joined.iter().flatten().map(|caller| &caller.bytes[Greeting::SIZE..]);
            Roster::of([own].into_iter().chain(others))
        });
        let refusal = match &roster {
            Err(Error::Join(reason)) => reason.clone(),
            Err(error) => format!("rank 0 failed: {error}"),
            Ok(_) => String::new(),
        };
        for caller in joined.iter().flatten() {
            // A rank that has died meanwhile is found out when it is first needed.
            let _ = match &roster {
                Ok(roster) => self.tell(&caller.socket, Purpose::Roster, 0, roster.as_bytes()),
                Err(_) => self.tell(&caller.socket, Purpose::Refusal, 0, refusal.as_bytes()),
            };
        }
        roster
    }

    fn collect(&self, joined: &mut [Option<Caller>]) -> Result<()> {
        let listener = self.listen()?;
        let (mut waiting, mut missing) = (Vec::<Caller>::new(), joined.len() - 1);
        while missing > 0 {
            let Some(left) = self.time_left(Nanos(0)) else {
                let absent: Vec<_> =
                    (1..joined.len()).filter(|&rank| joined[rank].is_none()).collect();
                return Err(super::absent(&absent, self.root, self.settings));
            };
            let sockets = waiting.iter().map(|caller| &caller.socket).chain([&listener]);
            let mut watched: Vec<_> =
                sockets.map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
            let _ = poll(
                &mut watched,
                Timespec::try_from(left.min(Duration::from_secs(60))).ok().as_ref(),
            );
            match listener.accept() {
                // Any user of the machine can reach an abstract socket.
                Ok((socket, _))
                    if self.root.starts_with('@') && local::same_user(&socket).is_none() => {}
                Ok((socket, _)) if socket.set_nonblocking(true).is_ok() => {
                    waiting.push(Caller { socket, bytes: Vec::new() })
                }
                Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                    if waiting.len() <= missing {
                        return Err(Error::system("accept another rank", error));
                    }
                    waiting.remove(0);
                }
                _ => {}
            }
            for mut caller in std::mem::take(&mut waiting) {
                match caller
                    .listen_to()
                    .map(|greeting| greeting.map(|greeting| self.vet(greeting, joined)))
                {
                    Ok(None) => waiting.push(caller),
                    Ok(Some(Ok(rank))) => (joined[rank], missing) = (Some(caller), missing - 1),
                    Ok(Some(Err(reason))) => {
                        _ = self.tell(&caller.socket, Purpose::Refusal, 0, reason.as_bytes())
                    }
                    Err(_) => {}
                }
            }
            if waiting.len() > missing + STRANGERS {
                waiting.remove(0);
            }
        }
        Ok(())
    }

    fn vet(&self, greeting: Greeting, joined: &[Option<Caller>]) -> Result<usize, String> {
        let rank = greeting.from.index();
        match joined.get(rank) {
            _ if greeting.key != self.key => Err(format!(
                "another job is at {}; give every rank the same SINEW_JOB_KEY",
                self.root
            )),
            _ if greeting.count != self.size => Err(format!(
                "rank {rank} says that the job has {} ranks, and rank 0 says {}",
                greeting.count, self.size
            )),
            Some(None) if rank > 0 => Ok(rank),
            _ => Err(format!("two processes claim rank {rank}; give each its own SINEW_RANK")),
        }
    }

    fn attend(&self, rank: u32, own: &[u8]) -> Result<Roster> {
        let mut pause = Duration::from_micros(200);
        let mut failure = io::Error::from(ErrorKind::TimedOut);
        while self.time_left(Nanos(0)).is_some() {
            // A host's name may come into being after we do, but a missing port will not.
            let has_port =
                self.root.rsplit_once(':').is_some_and(|parts| parts.1.parse::<u16>().is_ok());
            let roots = match self.resolve(false) {
                Err(error) if has_port => {
                    failure = io::Error::other(error);
                    Vec::new()
                }
                roots => roots?,
            };
            for root in &roots {
                match self.call(root, rank, own) {
                    Ok((Purpose::Roster, body)) => {
                        let roster = Roster::parse(body)?;
                        let whole = roster.len() == self.size as usize;
                        return whole.then_some(roster).ok_or_else(|| {
                            Error::Join("rank 0 sent the wrong number of addresses".into())
                        });
                    }
                    Ok((_, reason)) => {
                        return Err(Error::Join(String::from_utf8_lossy(&reason).into()));
                    }
                    Err(error) => failure = error,
                }
            }
            std::thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(20));
        }
        let timeout = self.settings.entry(&config::TIMEOUT);
        Err(Error::Join(format!(
            "rank 0 did not answer at {} within {timeout} ({failure}); check that it started, or raise the time-out",
            self.root
        )))
    }

    fn call(&self, root: &SockAddr, rank: u32, own: &[u8]) -> io::Result<(Purpose, Vec<u8>)> {
        let socket = Socket::new(root.domain(), Type::STREAM, None)?;
        socket.connect_timeout(
            root,
            self.time_left(Nanos(0)).unwrap_or_default().min(Duration::from_secs(3)),
        )?;
        self.tell(&socket, Purpose::Join, rank, own)?;
        self.hear_answer(socket)
    }

    fn hear_answer(&self, socket: Socket) -> io::Result<(Purpose, Vec<u8>)> {
        // Rank 0 may have only just started, and its time-out with it.
        let mut socket =
            Patient(socket, super::patience(self.settings) + Duration::from_nanos(GRACE.0));
        let mut head = [0; Greeting::SIZE];
        socket.read_exact(&mut head)?;
        let greeting = Greeting::parse(&head).map_err(io::Error::other)?;
        let mut body = Vec::new();
        socket
            .take(greeting.length.min((u64::from(self.size) + 8) * 2 * Address::MAX as u64))
            .read_to_end(&mut body)?;
        if body.len() as u64 != greeting.length
            || !matches!(greeting.purpose, Purpose::Roster | Purpose::Refusal)
        {
            return Err(ErrorKind::InvalidData.into());
        }
        Ok((greeting.purpose, body))
    }
}

impl Caller {
    /// Reads what has come. Gives the greeting once the whole request is here.
    fn listen_to(&mut self) -> io::Result<Option<Greeting>> {
        let mut chunk = [0; Greeting::SIZE + Address::MAX];
        loop {
            match self.socket.read(&mut chunk) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(length) => self.bytes.extend(&chunk[..length]),
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    return Ok(None);
                }
                Err(error) => return Err(error),
            }
            let Some(body) = self.bytes.get(Greeting::SIZE..) else { continue };
            let greeting = Greeting::parse(&self.bytes).map_err(io::Error::other)?;
            if greeting.purpose != Purpose::Join || greeting.length > Address::MAX as u64 {
                return Err(ErrorKind::InvalidData.into());
            }
            if body.len() as u64 >= greeting.length {
                return Address::parse(body).map(|_| Some(greeting)).map_err(io::Error::other);
            }
        }
    }
}

#[cfg(feature = "fuzzing")]
pub(super) fn fuzz(socket: Socket, is_root: bool, settings: &Settings) -> Option<Roster> {
    let meeting = Meeting { root: "@fuzz", size: 2, key: 0, deadline: now(), settings };
    if !is_root {
        return Roster::parse(meeting.hear_answer(socket).ok()?.1).ok();
    }
    let mut caller = Caller { socket, bytes: Vec::new() };
    meeting.vet(caller.listen_to().ok()??, &[None, None]).ok()?;
    Roster::of([&caller.bytes[Greeting::SIZE..]]).ok()
}
