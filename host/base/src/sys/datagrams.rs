//! UDP sockets that move many datagrams in one system call, and let the kernel cut and join them
//! where it can. There is one for each address that is bound, and usually just one.

use super::accept::local_address;
use super::interfaces::socket_address;
use nix::sys::socket::ControlMessageOwned::{Ipv4RecvErr, Ipv6RecvErr};
use nix::sys::socket::{MsgFlags, recvmsg, setsockopt, sockopt};
use rustix::net::sockopt::{ip_mtu, ipv6_mtu};
use socket2::{SockAddr, Socket};
use std::collections::HashMap;
use std::io::{self, IoSliceMut};
use std::mem::zeroed;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr::null_mut;

/// The most bytes in one datagram, or in one run that the kernel cuts up.
pub const LONGEST: usize = 65_000;
const SEGMENTS: usize = 64;
const SEND_BATCH: usize = 32;
const RECEIVE_BATCH: usize = 8;
const SLOT: usize = 1 << 16;

/// Datagrams to one address, all of `size` bytes but perhaps the last.
struct Run {
    to: SocketAddr,
    /// The socket that they leave from.
    from: usize,
    start: usize,
    length: usize,
    size: usize,
}

/// A control message with one small value.
#[derive(Clone, Copy)]
#[repr(C)]
struct Control {
    header: libc::cmsghdr,
    value: [u8; 8],
}

/// Headers for one call. All zeros is a valid value.
#[repr(C)]
struct Headers<const N: usize> {
    messages: [libc::mmsghdr; N],
    parts: [libc::iovec; N],
    names: [libc::sockaddr_in6; N],
    controls: [Control; N],
}

struct Bound {
    socket: Socket,
    ip: IpAddr,
}

#[derive(Default)]
pub struct Datagrams {
    sockets: Vec<Bound>,
    /// The socket that leads to each address, where there is a choice.
    sources: HashMap<IpAddr, usize>,
    segments: bool,
    outgoing: Vec<u8>,
    runs: Vec<Run>,
    incoming: Vec<u8>,
    /// Whether the network has sent back an error that has not been read.
    pub has_errors: bool,
}

/// An address as the rest of the host sees it: IPv4 is not mapped into IPv6.
fn canonical(address: SocketAddr) -> SocketAddr {
    (address.ip().to_canonical(), address.port()).into()
}

impl Bound {
    fn name(&self, to: SocketAddr) -> SockAddr {
        let (IpAddr::V4(ip), true) = (to.ip(), self.ip.is_ipv6()) else { return to.into() };
        SocketAddr::new(ip.to_ipv6_mapped().into(), to.port()).into()
    }
}

impl Datagrams {
    /// Each option is a gain where the kernel has it, and no loss where it has not.
    pub fn add(&mut self, socket: Socket) {
        if self.sockets.is_empty() {
            (self.outgoing, self.incoming) = (vec![0; 4 * SLOT], vec![0; RECEIVE_BATCH * SLOT]);
            self.segments = true;
        }
        let _ = (socket.set_recv_buffer_size(8 << 20), socket.set_send_buffer_size(8 << 20));
        let _ = setsockopt(&socket, sockopt::Ipv4RecvErr, &true);
        let _ = setsockopt(&socket, sockopt::Ipv6RecvErr, &true);
        let _ = setsockopt(&socket, sockopt::UdpGroSegment, &true);
        self.segments &= setsockopt(&socket, sockopt::UdpGsoSegment, &0).is_ok();
        let ip = local_address(&socket).map_or([0; 4].into(), |address| address.ip());
        self.sockets.push(Bound { socket, ip });
        self.sources.clear();
    }

    pub fn is_bound(&self) -> bool {
        !self.sockets.is_empty()
    }

    pub fn is_loopback(&self) -> bool {
        self.sockets.iter().all(|bound| bound.ip.is_loopback())
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.sockets.iter().map(|bound| bound.socket.as_fd())
    }

    /// The bytes that the kernel keeps for us before it drops datagrams.
    pub fn capacity(&self) -> usize {
        self.sockets[0].socket.recv_buffer_size().unwrap_or(0)
    }

    /// The socket on the address that the kernel would send from, or else the likeliest.
    #[cold]
    fn source(&mut self, to: SocketAddr) -> usize {
        *self.sources.entry(to.ip()).or_insert_with(|| {
            let routed = source_for(to.ip());
            let misfit = |ip: IpAddr| {
                let is_alike = |test: fn(&IpAddr) -> bool| test(&ip) == test(&to.ip());
                let is_routed = Some(ip) == routed || ip.is_unspecified();
                (!is_routed, !is_alike(IpAddr::is_ipv4), !is_alike(IpAddr::is_loopback))
            };
            (0..self.sockets.len()).min_by_key(|&at| misfit(self.sockets[at].ip)).unwrap_or(0)
        })
    }

    /// Room for a datagram that goes with the next [`Datagrams::flush`].
    pub fn stage(&mut self, to: SocketAddr, length: usize) -> &mut [u8] {
        let end = |runs: &[Run]| runs.last().map_or(0, |run| run.start + run.length);
        if self.runs.len() == SEND_BATCH || end(&self.runs) + length > self.outgoing.len() {
            self.flush();
        }
        let start = end(&self.runs);
        let continues = |run: &&mut Run| {
            run.to == to
                && run.length.is_multiple_of(run.size)
                && length <= run.size
                && run.length + length <= LONGEST.min(SEGMENTS * run.size)
        };
        match self.runs.last_mut().filter(continues).filter(|_| self.segments) {
            Some(run) => run.length += length,
            None => {
                let from = if self.sockets.len() == 1 { 0 } else { self.source(to) };
                self.runs.push(Run { to, from, start, length, size: length });
            }
        }
        &mut self.outgoing[start..start + length]
    }

    /// What cannot be sent is dropped, as the network might have dropped it.
    pub fn flush(&mut self) {
        let (mut sent, mut retried) = (0, false);
        while sent < self.runs.len() {
            let error = match self.send(&self.runs[sent..]) {
                Ok(count) => {
                    (sent, retried) = (sent + count, false);
                    continue;
                }
                Err(error) => error.raw_os_error(),
            };
            self.has_errors = true;
            // The error may be an earlier datagram's, which the kernel reports once.
            if !std::mem::replace(&mut retried, true) {
                continue;
            }
            let Run { to, from, start, length, size } = self.runs[sent];
            if length > size && matches!(error, Some(libc::EIO | libc::EINVAL | libc::EMSGSIZE)) {
                // The device cannot cut runs, or the path has narrowed.
                self.segments &= error != Some(libc::EIO);
                let bound = &self.sockets[from];
                for datagram in self.outgoing[start..start + length].chunks(size) {
                    let _ = bound.socket.send_to(datagram, &bound.name(to));
                }
            }
            (sent, retried) = (sent + 1, false);
        }
        self.runs.clear();
    }

    /// Sends the first runs, as far as they leave from one socket.
    fn send(&self, runs: &[Run]) -> io::Result<usize> {
        let from = runs[0].from;
        let bound = &self.sockets[from];
        let runs = &runs[..runs.iter().take_while(|run| run.from == from).count()];
        if let [run] = runs
            && run.length == run.size
        {
            let datagram = &self.outgoing[run.start..][..run.length];
            return bound.socket.send_to(datagram, &bound.name(run.to)).map(|_| 1);
        }
        // SAFETY: zeros are valid headers. Each message points into `headers` and `outgoing`, which
        // outlive the call, and an IP address fits a `sockaddr_in6`.
        let sent = unsafe {
            let mut headers: Headers<SEND_BATCH> = zeroed();
            for (at, run) in runs.iter().enumerate() {
                let (name, message) = (bound.name(run.to), &mut headers.messages[at].msg_hdr);
                let place = (&raw mut headers.names[at]).cast::<u8>();
                place.copy_from_nonoverlapping(name.as_ptr().cast(), name.len() as usize);
                let iov_base = self.outgoing[run.start..].as_ptr().cast_mut().cast();
                headers.parts[at] = libc::iovec { iov_base, iov_len: run.length };
                (message.msg_name, message.msg_namelen) = (place.cast(), name.len());
                (message.msg_iov, message.msg_iovlen) = (&raw mut headers.parts[at], 1);
                if run.length > run.size {
                    let Control { header, value } = &mut headers.controls[at];
                    (header.cmsg_len, header.cmsg_level, header.cmsg_type) =
                        (libc::CMSG_LEN(2) as _, libc::SOL_UDP, libc::UDP_SEGMENT);
                    value[..2].copy_from_slice(&(run.size as u16).to_ne_bytes());
                    (message.msg_control, message.msg_controllen) =
                        ((&raw mut headers.controls[at]).cast(), size_of::<Control>() as _);
                }
            }
            let messages = headers.messages.as_mut_ptr();
            libc::sendmmsg(bound.socket.as_raw_fd(), messages, runs.len() as u32, 0)
        };
        usize::try_from(sent).map_err(|_| io::Error::last_os_error())
    }

    /// Hands over a batch from each socket, each datagram with its source. Returns whether more may be waiting.
    pub fn receive(&mut self, mut each: impl FnMut(&[u8], SocketAddr)) -> bool {
        (0..self.sockets.len()).fold(false, |more, place| self.receive_on(place, &mut each) | more)
    }

    fn receive_on(&mut self, place: usize, mut each: impl FnMut(&[u8], SocketAddr)) -> bool {
        let bound = &self.sockets[place];
        // SAFETY: zeros are valid headers.
        let mut headers: Headers<RECEIVE_BATCH> = unsafe { zeroed() };
        for (at, slot) in self.incoming.chunks_mut(SLOT).enumerate() {
            let message = &mut headers.messages[at].msg_hdr;
            headers.parts[at] = libc::iovec { iov_base: slot.as_mut_ptr().cast(), iov_len: SLOT };
            (message.msg_name, message.msg_namelen) =
                ((&raw mut headers.names[at]).cast(), size_of::<libc::sockaddr_in6>() as _);
            (message.msg_iov, message.msg_iovlen) = (&raw mut headers.parts[at], 1);
            (message.msg_control, message.msg_controllen) =
                ((&raw mut headers.controls[at]).cast(), size_of::<Control>() as _);
        }
        let (file, messages) = (bound.socket.as_raw_fd(), headers.messages.as_mut_ptr());
        // SAFETY: each message points to memory of the stated size that outlives the call.
        let count = unsafe { libc::recvmmsg(file, messages, RECEIVE_BATCH as u32, 0, null_mut()) };
        let Ok(count) = usize::try_from(count) else {
            let failed = io::Error::last_os_error().kind() != io::ErrorKind::WouldBlock;
            self.has_errors |= failed;
            return failed;
        };
        for (at, slot) in self.incoming.chunks(SLOT).enumerate().take(count) {
            let (name, Control { header, value }) = (&headers.names[at], &headers.controls[at]);
            let is_joined = (header.cmsg_level, header.cmsg_type) == (libc::SOL_UDP, libc::UDP_GRO);
            let size = value.first_chunk().filter(|_| is_joined);
            let size = size.map_or(SLOT, |&size| u32::from_ne_bytes(size).max(1) as usize);
            // In a `sockaddr_in` the address lies where the flow label does here.
            let ip = if bound.ip.is_ipv6() {
                IpAddr::from(name.sin6_addr.s6_addr)
            } else {
                name.sin6_flowinfo.to_ne_bytes().into()
            };
            for datagram in slot[..headers.messages[at].msg_len as usize].chunks(size) {
                each(datagram, canonical((ip, u16::from_be(name.sin6_port)).into()));
            }
        }
        count == RECEIVE_BATCH
    }

    /// The next error that the network sent back: where the datagram was going, and the error.
    pub fn take_error(&mut self) -> Option<(SocketAddr, i32)> {
        self.has_errors = false;
        self.sockets.iter().find_map(|Bound { socket, .. }| {
            let (mut room, mut byte) = (nix::cmsg_space!([u8; 256]), [0]);
            let (parts, flags) = (&mut [IoSliceMut::new(&mut byte)], MsgFlags::MSG_ERRQUEUE);
            let message = recvmsg(socket.as_raw_fd(), parts, Some(&mut room), flags).ok()?;
            self.has_errors = true;
            let error = message.cmsgs().ok()?.find_map(|control| match control {
                Ipv4RecvErr(error, _) | Ipv6RecvErr(error, _) => Some(error.ee_errno as i32),
                _ => None,
            })?;
            Some((canonical(socket_address(message.address?)?), error))
        })
    }
}

/// A socket that has the kernel's route to `to`, and has sent nothing.
fn probe(to: SocketAddr) -> Option<Socket> {
    let probe = Socket::new(socket2::Domain::for_address(to), socket2::Type::DGRAM, None).ok()?;
    probe.connect(&to.into()).ok().map(|()| probe)
}

/// The address of ours that packets to `ip` are sent from.
pub fn source_for(ip: IpAddr) -> Option<IpAddr> {
    Some(local_address(&probe((ip, 9).into())?)?.ip())
}

/// The longest IP packet that the kernel knows to reach `to`.
pub fn path_mtu(to: SocketAddr) -> Option<usize> {
    let probe = probe(to)?;
    let mtu = if to.is_ipv4() { ip_mtu(&probe) } else { ipv6_mtu(&probe) };
    mtu.ok().map(|mtu| mtu as usize)
}
