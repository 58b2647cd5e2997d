//! Talking at start-up, under signals. A socket's own time-out would start afresh with each.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::Socket;
use std::io::{self, ErrorKind, Read};
use std::time::{Duration, Instant};

/// A socket, and how long each read waits before it fails with [`ErrorKind::WouldBlock`].
pub(super) struct Patient(pub Socket, pub Duration);

impl Read for Patient {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        let start = Instant::now();
        while let Some(left) = self.1.checked_sub(start.elapsed()) {
            match poll(
                &mut [PollFd::new(&self.0, PollFlags::IN)],
                Timespec::try_from(left).ok().as_ref(),
            ) {
                Ok(0) | Err(rustix::io::Errno::INTR) => {}
                ready => return ready.map_err(Into::into).and_then(|_| self.0.read(room)),
            }
        }
        Err(ErrorKind::WouldBlock.into())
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
