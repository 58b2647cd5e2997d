//! A UDP socket that is a member of one multicast group, and scatters what it receives.

use super::interfaces::Found;
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, InterfaceIndexOrAddress, MsgHdr, SockAddr, Socket, Type};
use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

/// The most datagrams in one call, either way.
pub const BATCH: usize = 64;

pub struct Member {
    socket: Socket,
    group: SockAddr,
    /// Whether the kernel cuts a run of datagrams up for us.
    pub segments: bool,
}

impl Member {
    pub fn join(group: SocketAddr, interface: &Found) -> io::Result<Member> {
        let socket = Socket::new(Domain::for_address(group), Type::DGRAM.nonblocking(), None)?;
        let index = nix::net::if_::if_nametoindex(interface.name.as_str())?;
        socket.set_reuse_address(true)?;
        socket.bind(&group.into())?;
        match (group.ip(), interface.ip) {
            (IpAddr::V4(group), IpAddr::V4(ours)) => {
                socket.join_multicast_v4_n(&group, &InterfaceIndexOrAddress::Index(index))?;
                socket.set_multicast_if_v4(&ours)?;
            }
            (IpAddr::V6(group), IpAddr::V6(_)) => {
                socket.join_multicast_v6(&group, index)?;
                socket.set_multicast_if_v6(index)?;
            }
            _ => return Err(io::Error::from_raw_os_error(libc::EAFNOSUPPORT)),
        }
        let _ = (socket.set_recv_buffer_size(8 << 20), socket.set_send_buffer_size(8 << 20));
        Ok(Member { socket, group: group.into(), segments: false })
    }

    /// The bytes that the kernel keeps for us before it drops datagrams.
    pub fn capacity(&self) -> usize {
        self.socket.recv_buffer_size().unwrap_or(0)
    }

    /// Has a longer send cut into datagrams of `size`, or with 0 into none.
    pub fn cut_at(&mut self, size: usize) {
        self.segments =
            setsockopt(&self.socket, sockopt::UdpGsoSegment, &(size as i32)).is_ok() && size > 0;
    }

    pub fn send(&self, pieces: &[IoSlice<'_>]) -> io::Result<()> {
        self.socket.sendmsg(&MsgHdr::new().with_addr(&self.group).with_buffers(pieces), 0).map(drop)
    }

    /// Fills as many of `receives` as there are datagrams, and gives `filled` the length of each.
    ///
    /// # Safety
    /// Every piece must be valid for writing.
    pub unsafe fn receive(&self, receives: &mut [[libc::iovec; 3]], filled: impl FnMut(usize)) {
        // SAFETY: zeros are a valid header.
        let mut headers: [libc::mmsghdr; BATCH] = unsafe { std::mem::zeroed() };
        let count = receives.len().min(BATCH) as u32;
        for (header, pieces) in headers.iter_mut().zip(receives) {
            (header.msg_hdr.msg_iov, header.msg_hdr.msg_iovlen) = (pieces.as_mut_ptr(), 3);
        }
        // SAFETY: the headers outlive the call. The rest is the caller's contract.
        let taken = unsafe {
            libc::recvmmsg(
                self.socket.as_raw_fd(),
                headers.as_mut_ptr(),
                count,
                0,
                std::ptr::null_mut(),
            )
        };
        headers
            .iter()
            .take(taken.max(0) as usize)
            .map(|header| header.msg_len as usize)
            .for_each(filled);
    }

    /// Throws away what has come, unless it keeps coming.
    pub fn drain(&self) {
        for _ in 0..self.capacity() / 512 {
            if self.socket.recv(&mut []).is_err() {
                break;
            }
        }
    }
}

/// The address of ours that packets to `ip` are sent from. Nothing is sent to find out.
pub fn source_for(ip: IpAddr) -> io::Result<IpAddr> {
    let far = SocketAddr::new(ip, 9);
    let socket = Socket::new(Domain::for_address(far), Type::DGRAM, None)?;
    socket.connect(&far.into())?;
    socket.local_addr()?.as_socket().map(|ours| ours.ip()).ok_or(io::ErrorKind::Unsupported.into())
}
