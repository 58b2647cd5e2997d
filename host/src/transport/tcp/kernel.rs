//! What the kernel knows about a TCP connection, and reading one into the user's memory.

use rustix::io::Errno;
use sinew_core::Nanos;
use sinew_core::memory::ReceiveBuffer;
use socket2::{Socket, TcpKeepalive};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

/// Has the kernel probe the peer often enough for its silence to show within `timeout`.
pub fn configure(socket: &Socket, timeout: Nanos, is_loopback: bool) -> io::Result<()> {
    const TCP_RTO_MAX_MS: libc::c_int = 44;
    let share = |part: u64| Duration::from_secs((timeout.0 / part / 1_000_000_000).clamp(1, 600));
    let probes = TcpKeepalive::new().with_time(share(4)).with_interval(share(16));
    socket.set_tcp_keepalive(&probes.with_retries(127))?;
    socket.set_tcp_nodelay(true)?;
    let (file, millis) = (socket.as_raw_fd(), share(16).as_millis().min(120_000) as libc::c_int);
    // SAFETY: the option reads one `int`. It limits the back-off, and does nothing before Linux 6.15.
    unsafe { libc::setsockopt(file, libc::SOL_TCP, TCP_RTO_MAX_MS, (&raw const millis).cast(), 4) };
    if is_loopback {
        // Loopback has no congestion to control and no delay to cover. Pacing only holds it
        // back, and a deeper queue only falls out of the cache.
        let _ = (socket.set_recv_buffer_size(512 << 10), socket.set_tcp_congestion(b"reno"));
    }
    Ok(())
}

fn info(socket: impl AsFd) -> libc::tcp_info {
    let (file, mut length) = (socket.as_fd().as_raw_fd(), size_of::<libc::tcp_info>() as _);
    // SAFETY: all zeros is a valid `tcp_info`, and the kernel writes at most `length` bytes of it.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        libc::getsockopt(file, libc::SOL_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut length);
        info
    }
}

/// How many segments the kernel has sent again.
pub fn retransmitted(socket: impl AsFd) -> u64 {
    info(socket).tcpi_total_retrans.into()
}

/// How long the other host has been silent, if the kernel has asked it twice with no answer.
pub fn unanswered_for(socket: impl AsFd) -> Option<Nanos> {
    let info = info(socket);
    let silence = Nanos::millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into());
    (info.tcpi_probes > 1 || info.tcpi_retransmits > 1).then_some(silence)
}

/// Whether the other host has acknowledged everything that was written.
pub fn is_delivered(socket: impl AsFd) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the request writes one `int`.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    bytes == 0
}

/// Reads into the first piece of `room`, and then into `spill`. Returns how much went to each.
pub fn read(from: &Socket, mut room: ReceiveBuffer, spill: &mut [u8]) -> Result<[usize; 2], Errno> {
    let piece = room.piece(usize::MAX);
    if piece.length == 0 {
        // Not through the C library, whose wrapper is a cancellation point and takes two atomics.
        return Ok([0, rustix::net::recv(from, spill, rustix::net::RecvFlags::empty())?.0]);
    }
    // What follows the piece in the stream may belong in the rest of `room`; the caller copies it.
    let parts = [
        libc::iovec { iov_base: piece.base.cast(), iov_len: piece.length },
        libc::iovec { iov_base: spill.as_mut_ptr().cast(), iov_len: spill.len() },
    ];
    // SAFETY: the piece is writable by the cursor's contract, and `spill` is borrowed.
    let length = unsafe { libc::readv(from.as_raw_fd(), parts.as_ptr(), 2) };
    let failure = |_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO);
    let length = usize::try_from(length).map_err(failure)?;
    Ok([length.min(piece.length), length.saturating_sub(piece.length)])
}
