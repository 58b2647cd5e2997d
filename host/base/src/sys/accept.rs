//! Listening on several addresses, and accepting callers without letting them use up the descriptors.

use super::now;
use super::poller::Watched;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Resource, getrlimit};
use sinew_core::Nanos;
use sinew_core::connection::accept::{self, BATCH, RETRY};
use socket2::{SockAddr, Socket, Type};
use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// How many of this process's acceptors listen.
static ACCEPTORS: AtomicUsize = AtomicUsize::new(0);

/// A socket that does not block. IPv6's wildcard covers IPv4 too.
pub fn bind(address: impl Into<SockAddr>, kind: Type, reuse: bool) -> io::Result<Socket> {
    let address = address.into();
    let socket = Socket::new(address.domain(), kind.nonblocking(), None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(reuse && !address.is_unix())?;
    socket.bind(&address)?;
    Ok(socket)
}

/// On every address of the machine.
pub fn bind_any(port: u16, kind: Type, reuse: bool) -> io::Result<Socket> {
    let on = |ip: IpAddr| bind(SocketAddr::new(ip, port), kind, reuse);
    on(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| on(Ipv4Addr::UNSPECIFIED.into()))
}

/// One free port on each of these addresses. Those that cannot be bound are left out, unless all are.
pub fn bind_each(ips: &[IpAddr], kind: Type) -> io::Result<Vec<Socket>> {
    let mut failure = io::Error::other("no interface has an address; bring up `lo`");
    // The port that the first one gets may be taken on another.
    'ports: for _ in 0..16 {
        let mut sockets = Vec::new();
        for &ip in ips {
            match bind(SocketAddr::new(ip, port(&sockets)), kind, false) {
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
pub enum Step {
    /// It gives the connection an id, and has it [held](Acceptor::hold).
    Accepted(Socket),
    /// It reads this connection one last time, and removes it if it is still unauthenticated.
    Evict(u32),
    Failed(io::Error),
}

/// Some listeners and their connections, of which only so many may be unauthenticated.
pub struct Acceptor<T> {
    listeners: Vec<Watched>,
    /// By id. Those that the owner inserts itself do not count against the limit.
    pub connections: BTreeMap<u32, T>,
    /// The oldest first, with when each was accepted.
    unauthenticated: VecDeque<(u32, Nanos)>,
    grace: Nanos,
    /// When [`Acceptor::next`] has more to give, though no event will say so.
    pub deadline: Nanos,
    batch: usize,
}

impl<T> Acceptor<T> {
    /// A caller is not evicted until it has had `grace` to authenticate.
    pub fn new(grace: Nanos) -> Acceptor<T> {
        let (listeners, connections, unauthenticated, batch) = Default::default();
        Acceptor { listeners, connections, unauthenticated, grace, deadline: Nanos::NEVER, batch }
    }

    /// Takes the callers of a bound socket, which may start to listen at any time.
    pub fn listen(&mut self, listener: Watched) {
        ACCEPTORS.fetch_add(self.listeners.is_empty().into(), Relaxed);
        self.listeners.push(listener);
    }

    pub fn is_listening(&self) -> bool {
        !self.listeners.is_empty()
    }

    pub fn stop_listening(&mut self) {
        ACCEPTORS.fetch_sub(self.is_listening().into(), Relaxed);
        self.listeners.clear();
    }

    pub fn capacity(&self) -> usize {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        accept::capacity(limit, ACCEPTORS.load(Relaxed))
    }

    /// Adds an unauthenticated connection.
    pub fn hold(&mut self, id: u32, connection: T) {
        self.connections.insert(id, connection);
        self.unauthenticated.push_back((id, now()));
    }

    /// The connection no longer counts against the limit.
    pub fn authenticate(&mut self, id: u32) {
        self.unauthenticated.retain(|held| held.0 != id);
    }

    pub fn remove(&mut self, id: u32) -> Option<T> {
        self.authenticate(id);
        self.connections.remove(&id)
    }

    /// The connection that has been unauthenticated for longest.
    pub fn oldest(&self) -> Option<u32> {
        self.unauthenticated.front().map(|oldest| oldest.0)
    }

    /// Call it until it gives `None` or a failure.
    #[allow(clippy::should_implement_trait, reason = "the owner changes it between steps")]
    pub fn next(&mut self) -> Option<Step> {
        self.deadline = Nanos::NEVER;
        let mut batch = std::mem::take(&mut self.batch);
        let step = loop {
            let listener = self.listeners.iter().find(|listener| is_readable(&listener.socket))?;
            if batch >= BATCH {
                self.deadline = now();
                return None;
            }
            if self.unauthenticated.len() >= self.capacity() {
                break self.evict()?;
            }
            let error = match listener.socket.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) {
                Ok((socket, _)) => break Step::Accepted(socket),
                Err(error) => error,
            };
            match error.raw_os_error() {
                Some(libc::EAGAIN | libc::EINTR | libc::ECONNABORTED) => batch += 1,
                Some(libc::EMFILE | libc::ENFILE) if self.oldest().is_some() => {
                    break self.evict()?;
                }
                _ => {
                    self.deadline = now() + RETRY;
                    return Some(Step::Failed(error));
                }
            }
        };
        self.batch = batch + 1;
        Some(step)
    }

    fn evict(&mut self) -> Option<Step> {
        let end = self.unauthenticated.front()?.1 + self.grace;
        if now() < end {
            self.deadline = end;
            return None;
        }
        self.unauthenticated.pop_front().map(|oldest| Step::Evict(oldest.0))
    }
}

impl<T> Drop for Acceptor<T> {
    fn drop(&mut self) {
        self.stop_listening();
    }
}

/// Whether a caller or a message waits, or the kernel will not say. A socket that does not listen yet has none.
pub fn is_readable(socket: impl AsFd) -> bool {
    let mut watched = [PollFd::new(&socket, PollFlags::IN)];
    retry_on_intr(|| poll(&mut watched, Some(&Timespec::default()))).is_err()
        || watched[0].revents().contains(PollFlags::IN)
}
