//! IP multicast. A posted receive is where the kernel is told to put the group's next datagram.

use super::Joined;
use crate::sys;
use crate::sys::datagrams::LONGEST;
use crate::sys::interfaces::Found;
use crate::sys::multicast::{BATCH, Member};
use sinew_core::Nanos;
use sinew_core::mcast::{Limits, Medium};
use sinew_core::memory::Segment;
use sinew_core::wire::Label;
use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice};
use std::net::SocketAddr;
use zerocopy::IntoBytes;

/// Loopback would take more, but the slots would be too large.
const WIDEST: u32 = 9000;

struct Group {
    member: Member,
    posted: VecDeque<[libc::iovec; 3]>,
    filled: VecDeque<usize>,
}

pub(super) struct Sockets {
    groups: Vec<Group>,
    /// The bytes of a slot, and of the longest datagram.
    stride: usize,
    slots: Vec<u8>,
    /// Packets for one group, of which only the last may be short.
    run: Vec<(Label, Segment)>,
    run_group: usize,
    trouble: Option<String>,
}

impl Sockets {
    pub fn new(interface: &Found, groups: &[SocketAddr]) -> io::Result<Sockets> {
        let join = |&group| {
            Member::join(group, interface).map(|member| Group {
                member,
                posted: VecDeque::new(),
                filled: VecDeque::new(),
            })
        };
        Ok(Sockets {
            groups: groups.iter().map(join).collect::<io::Result<_>>()?,
            stride: interface.mtu.clamp(256, WIDEST) as usize
                - if interface.ip.is_ipv4() { 28 } else { 48 },
            slots: Vec::new(),
            run: Vec::with_capacity(BATCH),
            run_group: 0,
            trouble: None,
        })
    }
}

impl Joined for Sockets {
    fn capacity(&self) -> (usize, u32) {
        // The kernel counts what it has allocated for a datagram, which is up to twice its length.
        let kept = self.groups.iter().map(|group| group.member.capacity()).min().unwrap_or(0);
        (self.stride - Label::SIZE, (kept / (2 * self.stride + 512)).max(2) as u32)
    }

    fn settle(&mut self, limits: Limits) {
        self.stride = Label::SIZE + limits.packet;
        self.slots = vec![0; self.stride * limits.depth as usize];
        self.groups.iter_mut().for_each(|group| group.member.cut_at(self.stride));
    }

    fn trouble(&self) -> Option<String> {
        self.trouble.clone()
    }
}

impl Medium for Sockets {
    fn now(&self) -> Nanos {
        sys::now()
    }

    /// Unlike a card, a socket keeps what comes while no receive is posted.
    unsafe fn begin(&mut self, _: Option<Segment>) {
        self.groups.iter().for_each(|group| group.member.drain());
    }

    unsafe fn post(&mut self, group: u32, slot: u32, place: Segment) {
        let (start, skipped) = (slot as usize * self.stride, Label::SIZE + place.length);
        assert!(start + self.stride <= self.slots.len() && skipped <= self.stride);
        let base = self.slots.as_mut_ptr().wrapping_add(start);
        let pieces = [
            (base, Label::SIZE),
            (place.base, place.length),
            (base.wrapping_add(skipped), self.stride - skipped),
        ];
        self.groups[group as usize].posted.push_back(
            pieces.map(|(base, iov_len)| libc::iovec { iov_base: base.cast(), iov_len }),
        );
    }

    unsafe fn send(&mut self, group: u32, label: &Label, payload: Segment) -> bool {
        let continues = self.run_group == group as usize
            && self.groups[self.run_group].member.segments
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
        let member = &mut self.groups[self.run_group].member;
        while !self.run.is_empty() && self.trouble.is_none() {
            let (count, mut pieces) =
                (if member.segments { self.run.len() } else { 1 }, [IoSlice::new(&[]); 2 * BATCH]);
            for ((label, payload), pair) in self.run[..count].iter().zip(pieces.chunks_mut(2)) {
                // SAFETY: the contract of `send`.
                let payload = unsafe { std::slice::from_raw_parts(payload.base, payload.length) };
                pair.copy_from_slice(&[IoSlice::new(label.as_bytes()), IoSlice::new(payload)]);
            }
            match member.send(&pieces[..2 * count]) {
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    return false;
                }
                // A full queue or a filter has dropped it, as the network might have.
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOBUFS | libc::EPERM)) => {
                    _ = self.run.drain(..count)
                }
                Err(_) if count > 1 => member.cut_at(0),
                Err(error) => {
                    self.trouble = Some(format!("cannot send to a multicast group: {error}"))
                }
                Ok(()) => _ = self.run.drain(..count),
            }
        }
        self.run.clear();
        true
    }

    fn poll(&mut self, group: u32) -> Option<usize> {
        let Group { member, posted, filled } = &mut self.groups[group as usize];
        if filled.is_empty() && !posted.is_empty() {
            // SAFETY: the contract of `post`, and the slots are ours.
            unsafe { member.receive(posted.as_mut_slices().0, |length| filled.push_back(length)) };
            posted.drain(..filled.len());
        }
        filled.pop_front()
    }

    fn slot(&self, slot: u32) -> &[u8] {
        &self.slots[slot as usize * self.stride..][..self.stride]
    }

    fn end(&mut self) {
        self.run.clear();
        self.groups.iter_mut().for_each(|group| _ = (group.posted.clear(), group.filled.clear()));
    }

    fn is_broken(&self) -> bool {
        self.trouble.is_some()
    }
}
