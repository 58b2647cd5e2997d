//! One place to wait for every socket of a worker.

use rustix::event::{Timespec, epoll};
use sinew_core::Nanos;
use sinew_core::route::Lane;
use socket2::Socket;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

/// Says which socket an event is for: its kind, and a number whose meaning depends on that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token(pub Source, pub u32);

/// Whose socket it is: a lane's, or one of the worker's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source(u8);

impl Source {
    pub const LISTENER: Source = Source(252);
    pub const HANDSHAKE: Source = Source(253);
    pub const NUDGE: Source = Source(254);
    pub const TIMER: Source = Source(255);

    pub const fn of(lane: Lane) -> Source {
        Source(lane as u8)
    }

    pub fn lane(self) -> Option<Lane> {
        Lane::ALL.get(usize::from(self.0)).copied()
    }
}

impl Token {
    fn data(self) -> epoll::EventData {
        epoll::EventData::new_u64(u64::from(self.0.0) << 32 | u64::from(self.1))
    }
}

/// A socket that is reported until this is dropped. Closing it is not enough if a forked child still holds it.
pub struct Watched {
    pub socket: Arc<Socket>,
    poller: Poller,
}

impl Drop for Watched {
    fn drop(&mut self) {
        let _ = epoll::delete(&self.poller, &self.socket);
    }
}

#[derive(Clone)]
pub struct Poller(Arc<OwnedFd>);

impl AsFd for Poller {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Poller {
    pub fn new() -> io::Result<Poller> {
        Ok(Poller(epoll::create(epoll::CreateFlags::CLOEXEC)?.into()))
    }

    /// Reports `file` whenever it is readable or closed, for as long as it is open.
    pub fn watch(&self, file: impl AsFd, token: Token) -> io::Result<()> {
        Ok(epoll::add(&self.0, file, token.data(), epoll::EventFlags::IN)?)
    }

    /// The same, for a socket that may go before the poller does.
    pub fn watch_input(&self, socket: &Arc<Socket>, token: Token) -> io::Result<Watched> {
        self.watch(socket, token)?;
        Ok(Watched { socket: socket.clone(), poller: self.clone() })
    }

    /// Reports `socket` each time that it becomes readable or writable.
    pub fn watch_changes(&self, socket: &Arc<Socket>, token: Token) -> io::Result<Watched> {
        use epoll::EventFlags as Flags;
        epoll::add(&self.0, socket, token.data(), Flags::IN | Flags::OUT | Flags::ET)?;
        Ok(Watched { socket: socket.clone(), poller: self.clone() })
    }

    /// Waits up to `timeout`, or until a signal comes, and hands over each event.
    pub fn wait(&self, timeout: Nanos, mut each: impl FnMut(Token)) -> bool {
        let mut room = [MaybeUninit::uninit(); 64];
        // Whole milliseconds, which every kernel takes.
        let millis = timeout.0.div_ceil(1_000_000).min(1_000_000) as i64;
        let timeout = Timespec { tv_sec: millis / 1000, tv_nsec: millis % 1000 * 1_000_000 };
        let Ok((events, _)) = epoll::wait(&self.0, &mut room, Some(&timeout)) else { return false };
        for event in events.iter() {
            let data = { event.data }.u64();
            each(Token(Source((data >> 32) as u8), data as u32));
        }
        !events.is_empty()
    }
}
