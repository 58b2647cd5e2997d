//! Listening on several addresses, and accepting callers without letting them use up the descriptors.

use super::now;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Resource, getrlimit};
use sinew_core::Nanos;
use sinew_core::connection::accept;
use socket2::{Domain, SockRef, Socket, Type};
use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// How soon a listener that could not accept tries again.
const RETRY: Nanos = Nanos::millis(100);
/// How many steps are taken before other work gets a turn: more than the kernel's queue needs by default.
const BATCH: usize = 16_384;

/// How many acceptors this process has.
static ACCEPTORS: AtomicUsize = AtomicUsize::new(0);

/// A socket that does not block. IPv6's wildcard covers IPv4 too.
pub fn bind(address: SocketAddr, kind: Type, reuse: bool) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(reuse)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

/// On every address of the machine.
pub fn bind_any(port: u16, kind: Type, reuse: bool) -> io::Result<Socket> {
    bind((Ipv6Addr::UNSPECIFIED, port).into(), kind, reuse)
        .or_else(|_| bind((Ipv4Addr::UNSPECIFIED, port).into(), kind, reuse))
}

/// One free port on each of these addresses. Those that cannot be bound are left out, unless all are.
pub fn bind_each(ips: &[IpAddr], kind: Type) -> io::Result<Vec<Socket>> {
    let mut failure = io::Error::other("no interface has an address; bring up `lo`");
    // The port that the first one gets may be taken on another.
    'ports: for _ in 0..16 {
        let mut sockets = Vec::new();
        for &ip in ips {
            match bind((ip, port(&sockets)).into(), kind, false) {
                Ok(socket) => sockets.push(socket),
                Err(error) => failure = error,
            }
            if failure.kind() == ErrorKind::AddrInUse {
                failure = io::Error::other("no port is free on all of the interfaces");
                continue 'ports;
            }
        }
        return if sockets.is_empty() { Err(failure) } else { Ok(sockets) };
    }
    Err(failure)
}

pub fn local_address(socket: &Socket) -> Option<SocketAddr> {
    socket.local_addr().ok()?.as_socket()
}

/// The port that these sockets share, or 0.
pub fn port(sockets: &[Socket]) -> u16 {
    sockets.first().and_then(local_address).map_or(0, |address| address.port())
}

/// What the owner of an [`Acceptor`] has to do next.
pub enum Step<K> {
    /// Unless it can tell at once who this is, it gives the connection a key and [holds](Acceptor::hold) it.
    Accepted(Socket),
    /// It reads this connection one last time, and closes it if it is still unauthenticated.
    Evict(K),
    Failed(io::Error),
}

/// Accepts a listener's callers, and bounds how many of them are unauthenticated.
pub struct Acceptor<K> {
    /// The oldest first, with when each was accepted.
    unauthenticated: VecDeque<(K, Nanos)>,
    grace: Nanos,
    deadline: Nanos,
    batch: usize,
}

impl<K: PartialEq> Acceptor<K> {
    /// A caller is not evicted until it has had `grace` to authenticate.
    pub fn new(grace: Nanos) -> Acceptor<K> {
        ACCEPTORS.fetch_add(1, Relaxed);
        Acceptor { unauthenticated: VecDeque::new(), grace, deadline: Nanos::NEVER, batch: 0 }
    }

    pub fn capacity(&self) -> usize {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        accept::capacity(limit, ACCEPTORS.load(Relaxed))
    }

    pub fn hold(&mut self, key: K) {
        self.unauthenticated.push_back((key, now()));
    }

    /// The connection has been authenticated or closed.
    pub fn release(&mut self, key: K) {
        self.unauthenticated.retain(|held| held.0 != key);
    }

    /// When [`Acceptor::next`] has more to give, though no event will say so.
    pub fn deadline(&self) -> Nanos {
        self.deadline
    }

    /// Call it until it gives `None` or a failure.
    pub fn next(&mut self, listeners: &[impl AsFd]) -> Option<Step<K>> {
        (self.deadline, self.batch) = (Nanos::NEVER, self.batch + 1);
        let step = self.step(listeners);
        if matches!(step, None | Some(Step::Failed(_))) {
            self.batch = 0;
        }
        step
    }

    fn step(&mut self, listeners: &[impl AsFd]) -> Option<Step<K>> {
        loop {
            let listener = listeners.iter().find(|listener| is_readable(listener))?;
            if self.batch > BATCH {
                self.deadline = now();
                return None;
            }
            if self.unauthenticated.len() >= self.capacity() {
                return self.evict();
            }
            let error =
                match SockRef::from(listener).accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) {
                    Ok((socket, _)) => return Some(Step::Accepted(socket)),
                    Err(error) => error,
                };
            match error.raw_os_error() {
                Some(libc::EAGAIN | libc::EINTR | libc::ECONNABORTED) => self.batch += 1,
                Some(libc::EMFILE | libc::ENFILE) if !self.unauthenticated.is_empty() => {
                    return self.evict();
                }
                _ => {
                    self.deadline = now() + RETRY;
                    return Some(Step::Failed(error));
                }
            }
        }
    }

    fn evict(&mut self) -> Option<Step<K>> {
        let accepted = self.unauthenticated.front()?.1;
        if let Some(end) = accept::protected_until(accepted, self.grace, now()) {
            self.deadline = end;
            return None;
        }
        self.unauthenticated.pop_front().map(|oldest| Step::Evict(oldest.0))
    }

    /// Whether callers wait in the kernel's queue for room that has been made since.
    pub fn can_resume(&self) -> bool {
        self.deadline != Nanos::NEVER && self.unauthenticated.len() < self.capacity()
    }
}

impl<K> Drop for Acceptor<K> {
    fn drop(&mut self) {
        ACCEPTORS.fetch_sub(1, Relaxed);
    }
}

/// Whether a caller or a message waits, or the kernel will not say. A socket that does not listen yet has none.
pub fn is_readable(socket: impl AsFd) -> bool {
    let mut watched = [PollFd::new(&socket, PollFlags::IN)];
    retry_on_intr(|| poll(&mut watched, Some(&Timespec::default()))).is_err()
        || watched[0].revents().contains(PollFlags::IN)
}
