//! Talking at start-up, under signals. A socket's own time-out would start afresh with each.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::Socket;
use std::io::{self, ErrorKind, Read};
use std::time::{Duration, Instant};

/// A socket whose reads fail with [`ErrorKind::WouldBlock`] once its time is up, however the bytes trickle.
pub(super) struct Patient {
    pub socket: Socket,
    deadline: Instant,
}

impl Patient {
    pub fn new(socket: Socket, time: Duration) -> Patient {
        Patient { socket, deadline: Instant::now() + time }
    }

    /// Gives it this long from now.
    pub fn allow(&mut self, time: Duration) {
        self.deadline = Instant::now() + time;
    }
}

impl Read for Patient {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        loop {
            let left = self.deadline.saturating_duration_since(Instant::now());
            let mut watched = [PollFd::new(&self.socket, PollFlags::IN)];
            match poll(&mut watched, Timespec::try_from(left).ok().as_ref()) {
                Ok(0) => return Err(ErrorKind::WouldBlock.into()),
                Err(rustix::io::Errno::INTR) => {}
                ready => return ready.map_err(Into::into).and_then(|_| self.socket.read(room)),
            }
        }
    }
}

/// Writes all of `bytes`, through any signal and without raising one.
pub(super) fn say(socket: &Socket, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match socket.send_with_flags(bytes, libc::MSG_NOSIGNAL) {
            Ok(sent) => bytes = &bytes[sent..],
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
