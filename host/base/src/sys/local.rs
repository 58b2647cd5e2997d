//! Sockets between processes of one machine. Their names are abstract, so they leave no file.

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

fn name(id: u64) -> Result<SocketAddrUnix, Errno> {
    SocketAddrUnix::new_abstract_name(format!("sinew-{id:016x}").as_bytes())
}

fn socket(id: u64) -> Result<(OwnedFd, SocketAddrUnix), Errno> {
    Ok((net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?, name(id)?))
}

/// A socket that any process can make readable without a connection, and that can do so to others.
pub fn bind_for_wake_ups(id: u64) -> Result<OwnedFd, Errno> {
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, FLAGS, None)?;
    net::bind(&socket, &name(id)?).map(|()| socket)
}

/// It fails if too many of the receiver's are unread, or too many of ours.
pub fn send_wake_up(socket: impl AsFd, id: u64) -> Result<(), Errno> {
    let name = name(id)?;
    retry_on_intr(|| net::sendto(&socket, &[0], SendFlags::NOSIGNAL, &name)).map(drop)
}

pub fn listen(id: u64) -> Result<OwnedFd, Errno> {
    let (socket, name) = socket(id)?;
    net::bind(&socket, &name)?;
    net::listen(&socket, i32::MAX)?;
    Ok(socket)
}

/// Takes a name, which is free again once the result is closed.
pub fn claim(id: u64) -> Result<OwnedFd, Errno> {
    let (socket, name) = socket(id)?;
    net::bind(&socket, &name).map(|()| socket)
}

/// Whether nobody is known to listen under a name. Unlike a call, asking wakes nobody.
pub fn is_free(id: u64) -> bool {
    claim(id).is_ok()
}

/// Succeeds as soon as the kernel has queued the connection, whatever the listener is doing.
pub fn connect(id: u64) -> Result<OwnedFd, Errno> {
    let (socket, name) = socket(id)?;
    retry_on_intr(|| net::connect(&socket, &name))?;
    Ok(socket)
}

/// The other end's process id, if it is of our user. It is 0 if we cannot see that process.
pub fn same_user(socket: impl AsFd) -> Option<i32> {
    let peer = getsockopt(&socket, PeerCredentials).ok()?;
    (peer.uid() == rustix::process::geteuid().as_raw()).then_some(peer.pid())
}

/// Sends one message, and with it a copy of `file`.
pub fn send(socket: impl AsFd, bytes: &[u8], file: Option<BorrowedFd<'_>>) -> Result<(), Errno> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut extra = SendAncillaryBuffer::new(&mut room);
    if file.is_some() {
        extra.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    retry_on_intr(|| net::sendmsg(&socket, &[IoSlice::new(bytes)], &mut extra, SendFlags::NOSIGNAL))
        .map(drop)
}

/// Receives one message, and the file that came with it. A length of 0 means that the peer closed.
pub fn receive(socket: impl AsFd, bytes: &mut [u8]) -> Result<(usize, Option<OwnedFd>), Errno> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut extra = RecvAncillaryBuffer::new(&mut room);
    let received = retry_on_intr(|| {
        net::recvmsg(&socket, &mut [IoSliceMut::new(bytes)], &mut extra, RecvFlags::CMSG_CLOEXEC)
    })?;
    let file = extra.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Ok((received.bytes, file))
}

/// Whether a process is known to have ended, even if its parent has yet to wait for it.
pub fn has_ended(process: i32) -> bool {
    Pid::from_raw(process).is_some_and(|process| match pidfd_open(process, PidfdFlags::empty()) {
        Ok(file) => {
            poll(&mut [PollFd::new(&file, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
        }
        Err(error) => error == Errno::SRCH,
    })
}
