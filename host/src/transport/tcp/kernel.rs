//! What the kernel knows about a TCP connection, and reading one into the user's memory.

use sinew_core::Nanos;
use sinew_core::memory::ReceiveBuffer;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

fn info(socket: impl AsFd) -> libc::tcp_info {
    // SAFETY: all zeros is a valid `tcp_info`, and the kernel writes at most `length` bytes of it.
    unsafe {
        let (mut info, mut length): (libc::tcp_info, _) =
            (std::mem::zeroed(), size_of::<libc::tcp_info>() as libc::socklen_t);
        libc::getsockopt(
            socket.as_fd().as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &mut length,
        );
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

/// Keeps the kernel's probes and repeats at most this far apart. Before Linux 6.15 it does nothing.
pub fn limit_backoff(socket: impl AsFd, longest: std::time::Duration) {
    const TCP_RTO_MAX_MS: libc::c_int = 44;
    let millis = longest.as_millis().clamp(1_000, 120_000) as libc::c_int;
    // SAFETY: the option reads one `int`.
    unsafe {
        libc::setsockopt(
            socket.as_fd().as_raw_fd(),
            libc::IPPROTO_TCP,
            TCP_RTO_MAX_MS,
            (&raw const millis).cast(),
            4,
        )
    };
}

/// Whether the other host has acknowledged everything that was written.
pub fn is_delivered(socket: impl AsFd) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the request writes one `int`.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    bytes == 0
}

/// Reads into the first piece of `room`, and then into `spill`. Returns how much went to each.
pub fn read(
    socket: impl AsFd,
    mut room: ReceiveBuffer,
    spill: &mut [u8],
) -> io::Result<(usize, usize)> {
    let piece = room.piece(usize::MAX);
    if piece.length == 0 {
        // Not through the C library, whose wrapper is a cancellation point and takes two atomics.
        return Ok((0, rustix::net::recv(socket, spill, rustix::net::RecvFlags::empty())?.0));
    }
    // What follows the piece in the stream may belong in the rest of `room`; the caller copies it.
    let parts = [
        libc::iovec { iov_base: piece.base.cast(), iov_len: piece.length },
        libc::iovec { iov_base: spill.as_mut_ptr().cast(), iov_len: spill.len() },
    ];
    // SAFETY: the piece is writable by the cursor's contract, and `spill` is borrowed.
    let length = unsafe { libc::readv(socket.as_fd().as_raw_fd(), parts.as_ptr(), 2) };
    let length = usize::try_from(length).map_err(|_| io::Error::last_os_error())?;
    Ok((length.min(piece.length), length.saturating_sub(piece.length)))
}
