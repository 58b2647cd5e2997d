//! IP multicast, with a socket for each group. A posted receive is where the kernel is told to put the group's
//! next datagram.

use nix::sys::socket::{setsockopt, sockopt::UdpGsoSegment};
use sinew_base::sys::datagrams::LONGEST;
use sinew_base::sys::interfaces::Found;
use sinew_core::Nanos;
use sinew_core::mcast::{Limits, Medium};
use sinew_core::memory::Segment;
use sinew_core::wire::Label;
use socket2::{Domain, InterfaceIndexOrAddress, SockAddr, Socket, Type};
use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use zerocopy::IntoBytes;

/// Loopback would take more, but the slots would be too large.
const WIDEST: u32 = 9000;
/// The most datagrams in one system call, either way.
const BATCH: usize = 64;

struct Group {
    socket: Socket,
    address: SockAddr,
    /// Whether the kernel cuts a run of datagrams up for us.
    has_gso: bool,
    posted: VecDeque<[libc::iovec; 3]>,
    /// The address of each one's slot, and its length.
    filled: VecDeque<(usize, usize)>,
}

impl Group {
    fn join(group: SocketAddr, interface: &Found) -> io::Result<Group> {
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
        let (posted, filled) = Default::default();
        Ok(Group { socket, address: group.into(), has_gso: false, posted, filled })
    }

    /// The bytes that the kernel keeps for us before it drops datagrams.
    fn capacity(&self) -> usize {
        self.socket.recv_buffer_size().unwrap_or(0)
    }

    /// Has a longer send cut into datagrams of `size`, or with 0 into none.
    fn set_gso(&mut self, size: usize) {
        self.has_gso = setsockopt(&self.socket, UdpGsoSegment, &(size as i32)).is_ok() && size > 0;
    }
}

pub struct Sockets {
    groups: Vec<Group>,
    /// The bytes of a slot, and of the longest datagram.
    stride: usize,
    slots: Vec<u8>,
    /// Packets for one group, of which only the last may be short.
    run: Vec<(Label, Segment)>,
    run_group: usize,
    failure: Option<String>,
}

impl Sockets {
    pub fn new(interface: &Found, groups: &[SocketAddr]) -> io::Result<Sockets> {
        let groups =
            groups.iter().map(|&it| Group::join(it, interface)).collect::<io::Result<_>>()?;
        let headers = if interface.ip.is_ipv4() { 28 } else { 48 };
        let stride = interface.mtu.clamp(256, WIDEST) as usize - headers;
        let run = Vec::with_capacity(BATCH);
        Ok(Sockets { groups, stride, slots: Vec::new(), run, run_group: 0, failure: None })
    }

    /// The most payload in a packet, and the most receives, that it could take.
    pub fn capacity(&self) -> (usize, u32) {
        // The kernel counts what it has allocated for a datagram, which is up to twice its length.
        let kept = self.groups.iter().map(Group::capacity).min().unwrap_or(0);
        (self.stride - Label::SIZE, (kept / (2 * self.stride + 512)).max(2) as u32)
    }
}

impl Medium for Sockets {
    fn set_limits(&mut self, limits: Limits) {
        self.stride = Label::SIZE + limits.packet;
        self.slots = vec![0; self.stride * limits.depth as usize];
        for group in &mut self.groups {
            group.set_gso(self.stride);
        }
    }

    fn now(&self) -> Nanos {
        sinew_base::sys::now()
    }

    /// Unlike a card, a socket keeps what comes while no receive is posted. That is dropped, unless it keeps coming.
    unsafe fn begin(&mut self, _: Option<Segment>) {
        for group in &self.groups {
            let mut left = group.capacity() / 512;
            while left > 0 && group.socket.recv(&mut []).is_ok() {
                left -= 1;
            }
        }
    }

    unsafe fn post(&mut self, group: u32, slot: u32, place: Segment) {
        let (start, skipped) = (slot as usize * self.stride, Label::SIZE + place.length);
        assert!(start + self.stride <= self.slots.len() && skipped <= self.stride);
        let piece = |base: *mut u8, iov_len| libc::iovec { iov_base: base.cast(), iov_len };
        let base = self.slots.as_mut_ptr().wrapping_add(start);
        let rest = piece(base.wrapping_add(skipped), self.stride - skipped);
        let pieces = [piece(base, Label::SIZE), piece(place.base, place.length), rest];
        self.groups[group as usize].posted.push_back(pieces);
    }

    unsafe fn send(&mut self, group: u32, label: &Label, payload: Segment) -> bool {
        let continues = self.run_group == group as usize
            && self.groups[self.run_group].has_gso
            && self.run.len() < BATCH.min(LONGEST / self.stride)
            && self.run.last().is_some_and(|last| Label::SIZE + last.1.length == self.stride);
        let has_room = continues || self.flush();
        if has_room {
            self.run_group = group as usize;
            self.run.push((*label, payload));
        }
        has_room
    }

    fn flush(&mut self) -> bool {
        let group = &mut self.groups[self.run_group];
        while !self.run.is_empty() && self.failure.is_none() {
            let count = if group.has_gso { self.run.len() } else { 1 };
            let mut pieces = [IoSlice::new(&[]); 2 * BATCH];
            for ((label, payload), pair) in self.run[..count].iter().zip(pieces.chunks_mut(2)) {
                // SAFETY: the contract of `send`.
                let payload = unsafe { std::slice::from_raw_parts(payload.base, payload.length) };
                pair.copy_from_slice(&[IoSlice::new(label.as_bytes()), IoSlice::new(payload)]);
            }
            let error = group.socket.send_to_vectored(&pieces[..2 * count], &group.address).err();
            match (error.as_ref().and_then(io::Error::raw_os_error), error) {
                (Some(libc::EAGAIN | libc::EINTR), _) => return false,
                // A full queue or a filter may drop it, as the network might have.
                (Some(libc::ENOBUFS | libc::EPERM), _) | (_, None) => _ = self.run.drain(..count),
                _ if count > 1 => group.set_gso(0),
                (_, Some(why)) => {
                    self.failure = Some(format!("cannot send to a multicast group: {why}"))
                }
            }
        }
        self.run.clear();
        true
    }

    fn poll(&mut self, group: u32) -> Option<&[u8]> {
        let Group { socket, posted, filled, .. } = &mut self.groups[group as usize];
        if filled.is_empty() && !posted.is_empty() {
            // SAFETY: zeros are a valid header.
            let mut headers: [libc::mmsghdr; BATCH] = unsafe { std::mem::zeroed() };
            let (file, count) = (socket.as_raw_fd(), posted.len().min(BATCH) as u32);
            for (header, pieces) in headers.iter_mut().zip(&mut *posted) {
                (header.msg_hdr.msg_iov, header.msg_hdr.msg_iovlen) = (pieces.as_mut_ptr(), 3);
            }
            // SAFETY: the contract of `post`. The slots are ours, and the headers outlive the call.
            let taken = unsafe {
                libc::recvmmsg(file, headers.as_mut_ptr(), count, 0, std::ptr::null_mut())
            };
            let taken = posted.drain(..taken.max(0) as usize).zip(&headers);
            filled
                .extend(taken.map(|(pieces, it)| (pieces[0].iov_base.addr(), it.msg_len as usize)));
        }
        let (start, length) = filled.pop_front()?;
        Some(&self.slots[start - self.slots.as_ptr().addr()..][..length])
    }

    fn end(&mut self) {
        self.run.clear();
        for group in &mut self.groups {
            group.posted.clear();
            group.filled.clear();
        }
    }

    fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }
}
