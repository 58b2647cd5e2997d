//! Blocking sockets at start-up, and the messages between a parent and its callers.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::{self, SendFlags};
use sinew_base::sys::{accept, local};
use sinew_core::wire::{Greeting, Purpose};
use socket2::{SockAddr, Socket, Type};
use std::io::{self, ErrorKind, Read};
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

/// The other ranks wait this much longer than rank 0, so that they hear from it who is missing.
pub const OVERTIME: Duration = Duration::from_secs(2);

/// A socket whose reads fail with [`ErrorKind::TimedOut`] at a deadline. A socket's own time-out
/// would start afresh with each signal and each byte.
pub struct TimedSocket {
    pub socket: Socket,
    /// How long the answer to each [question](TimedSocket::ask) is waited for.
    pub patience: Duration,
    pub deadline: Instant,
    /// The last that has been passed with what was read.
    pub file: Option<OwnedFd>,
}

impl TimedSocket {
    pub fn new(socket: Socket, patience: Duration) -> TimedSocket {
        TimedSocket { socket, patience, deadline: Instant::now() + patience, file: None }
    }

    /// Writes `question`, and moves the deadline.
    pub fn ask(&mut self, question: &[u8]) -> io::Result<()> {
        self.deadline = Instant::now() + self.patience;
        write_all(&self.socket, question)
    }
}

impl Read for TimedSocket {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        let left = Timespec::try_from(self.deadline.saturating_duration_since(Instant::now()));
        match poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], left.ok().as_ref())? {
            0 => Err(ErrorKind::TimedOut.into()),
            _ => {
                let (length, file) = local::receive(&self.socket, room)?;
                self.file = file.or(self.file.take());
                Ok(length)
            }
        }
    }
}

/// Writes all of `bytes`, through any signal and without raising one.
fn write_all(socket: &Socket, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[retry_on_intr(|| net::send(socket, bytes, SendFlags::NOSIGNAL))?..];
    }
    Ok(())
}

pub fn frame(purpose: Purpose, body: &[u8]) -> Vec<u8> {
    let greeting = Greeting { length: body.len() as u64, ..Greeting::new(purpose) };
    [&greeting.to_bytes(), body].concat()
}

pub fn send(socket: &Socket, purpose: Purpose, body: &[u8]) -> io::Result<()> {
    write_all(socket, &frame(purpose, body))
}

/// A message that is cut short, or is over `longest`, is [`ErrorKind::UnexpectedEof`].
pub fn receive(mut from: impl Read, longest: usize) -> io::Result<(Purpose, Vec<u8>)> {
    let (mut head, mut body) = ([0; Greeting::SIZE], Vec::new());
    from.read_exact(&mut head)?;
    let Greeting { purpose, length, .. } = Greeting::parse(&head).map_err(io::Error::other)?;
    if from.take(length.min(longest as u64)).read_to_end(&mut body)? as u64 != length {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    Ok((purpose, body))
}

/// The addresses that `host:port` or `@name` stands for.
pub fn resolve(root: &str) -> io::Result<Vec<SockAddr>> {
    match root.strip_prefix('@') {
        Some(name) => Ok(vec![SockAddr::unix(format!("\0{name}"))?]),
        None => Ok(root.to_socket_addrs()?.map(SockAddr::from).collect()),
    }
}

/// The `@name` of a listener that is known by a number.
pub fn local_name(number: u64) -> String {
    format!("@sinew-join-{number:016x}")
}

/// Listens at `host:port` or `@name`.
pub fn listen(name: &str) -> io::Result<Socket> {
    // On its own machine a host's name often stands for a loopback address.
    let is_named = name.parse::<SocketAddr>().is_err() && !name.starts_with("localhost:");
    let listen = |address: &SockAddr| {
        let socket = match address.as_socket() {
            Some(address) if is_named => accept::bind_any(address.port(), Type::STREAM, true)?,
            _ => accept::bind(address.clone(), Type::STREAM, true)?,
        };
        socket.listen(i32::MAX).map(|()| socket)
    };
    let nowhere = Err(ErrorKind::AddrNotAvailable.into());
    resolve(name)?.iter().fold(nowhere, |found, address| found.or_else(|_| listen(address)))
}
