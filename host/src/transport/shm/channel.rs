//! The two ends of one direction between two workers.

use crate::sys::local;
use crate::sys::mapping::Mapping;
use crate::sys::poller::{Poller, Source, Token, Watched};
use rustix::io::Errno;
use sinew_core::Peer;
use sinew_core::engine::{Inbox, Intake};
use sinew_core::memory::Foreign;
use sinew_core::proto::PairChoices;
use sinew_core::ring::node::Member;
use sinew_core::ring::queue::{Head, PairWords};
use sinew_core::ring::{Gate, Geometry, Reader, Ring, Writer};
use sinew_core::route::Lane;
use sinew_core::wire::Locality;
use socket2::Socket;
use std::collections::VecDeque;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use zerocopy::IntoBytes;

/// How many packets are taken from one ring before the next has its turn.
const BURST: usize = 64;
/// How many files of each kind are kept for a peer until they are mapped.
const MOST_PASSED: usize = 64;

/// What a file that a peer passes is.
#[derive(Clone, Copy)]
pub(super) enum Passed {
    Heap,
    /// Its label is its team's.
    TeamSegment,
    /// Its label is its key's secret.
    Region,
}

/// What is sent with a file: its kind, its label and an offset in it.
pub(super) type Trailer = [u64; 3];

/// The files of each kind that a peer has passed, each with its label and an offset in it, the latest first.
#[derive(Default)]
pub(super) struct Files([VecDeque<([u64; 2], OwnedFd)>; 3]);

impl Files {
    pub fn keep(&mut self, [kind, label, offset]: Trailer, file: Option<OwnedFd>) {
        if let (Some(file), Some(kept)) = (file, self.0.get_mut(kind as usize)) {
            kept.push_front(([label, offset], file));
            kept.truncate(MOST_PASSED);
        }
    }

    pub fn take(&mut self, kind: Passed, label: u64) -> Option<(OwnedFd, u64)> {
        let files = &mut self.0[kind as usize];
        let ([_, offset], file) =
            files.remove(files.iter().position(|file| file.0[0] == label)?)?;
        Some((file, offset))
    }

    pub fn heap(&self) -> Option<&OwnedFd> {
        self.0[Passed::Heap as usize].front().map(|(_, file)| file)
    }

    pub fn drop_heap(&mut self) {
        self.0[Passed::Heap as usize].clear();
    }
}

/// Wakes a member of a node segment, from the one socket that we have for that.
#[derive(Clone)]
pub(super) struct Doorbell {
    pub socket: Arc<Socket>,
    pub member: &'static Member,
    /// That of its queue.
    pub head: &'static Head,
}

impl Doorbell {
    /// Where a datagram cannot go, a call and a hang-up will do.
    #[cold]
    pub fn ring(&self) {
        if self.member.wake_name().is_none_or(|it| local::send_wake_up(&self.socket, it).is_err()) {
            drop(local::connect(self.member.id()));
        }
    }

    /// Rings if the member is asleep.
    #[inline]
    pub fn notify(&self, light: bool) {
        if self.head.bell.must_ring(light) {
            self.ring();
        }
    }

    /// Call it after writing a close packet for the member.
    pub fn announce_close(&self) {
        self.head.closes.announce();
        self.notify(false);
    }
}

/// The socket beside a ring. A worker's ring to itself has none, and nor has one whose other end is gone. One in a node
/// segment has a doorbell in its place.
#[derive(Default)]
pub(super) struct LocalSocket {
    pub socket: Option<Arc<Socket>>,
    watched: Option<Watched>,
    pub doorbell: Option<Doorbell>,
    /// The other process, or 0 if we cannot see it.
    pub process: i32,
}

impl LocalSocket {
    /// `None` if the other end is another user's.
    pub fn new(socket: Socket) -> Option<LocalSocket> {
        let process = local::same_user(&socket)?;
        Some(LocalSocket { socket: Some(socket.into()), watched: None, doorbell: None, process })
    }

    /// Its events have this number from now on.
    pub fn watch(&mut self, poller: &Poller, number: u32) -> io::Result<()> {
        let token = Token(Source::of(Lane::Shm), number);
        self.watched = None;
        self.watched = self.socket.as_ref().map(|it| poller.watch_input(it, token)).transpose()?;
        Ok(())
    }

    pub fn send(&self, bytes: &[u8], file: Option<BorrowedFd<'_>>) -> Result<(), Errno> {
        local::send(self.socket.as_ref().ok_or(Errno::NOTCONN)?, bytes, file)
    }

    /// Wakes the other side. If this fails, it has wake-ups unread or is gone.
    #[cold]
    pub fn wake(&self) {
        match &self.doorbell {
            Some(doorbell) => doorbell.ring(),
            None => _ = self.send(&[0], None),
        }
    }

    /// Reads the wake-ups, and keeps the files that come. Returns whether it is still open.
    pub fn drain(&self, files: &mut Files) -> bool {
        let Some(socket) = &self.socket else { return true };
        // Bounded, so that a peer cannot keep us here.
        for _ in 0..256 {
            let mut trailer = Trailer::default();
            match local::receive(socket, trailer.as_mut_bytes()) {
                Ok((1.., file)) => files.keep(trailer, file),
                other => return matches!(other, Err(Errno::AGAIN)),
            }
        }
        true
    }
}

/// The ring comes before its memory, so that it is dropped first.
pub(super) struct Outbound {
    pub writer: Writer<'static>,
    pub link: LocalSocket,
    /// The one that our accesses to the peer's regions pass.
    pub gate: &'static Gate,
    /// What has been measured, once there is anything, and whether this side leads.
    pub choices: Option<Box<(PairChoices, bool)>>,
    /// `None` if it is in a node segment.
    _memory: Option<Mapping>,
}

pub(super) struct Inbound {
    pub reader: Reader<'static>,
    pub peer: Peer,
    pub link: LocalSocket,
    /// The reader's count at the last sweep for idle rings.
    pub swept_at: u32,
    /// Whether the ring has held nonsense, or its writer is lost. It is then kept only for its claims.
    pub broken: bool,
    /// If it is in a node segment: the index of that, and which of our rings it is.
    pub lent: Option<(usize, usize)>,
    _memory: Option<Mapping>,
}

/// # Safety
/// The ring must not outlive the mapping, and this process must make one end of it at most.
unsafe fn map(file: &OwnedFd, geometry: Geometry) -> io::Result<(Ring<'static>, Mapping)> {
    let memory = Mapping::new(file, 0, geometry.size())?;
    // SAFETY: the mapping is page-aligned and long enough. The rest is the caller's contract.
    Ok((unsafe { Ring::from_raw(memory.base(), geometry) }, memory))
}

impl Outbound {
    /// `reader` says where the ring's memory should lie.
    pub fn new(
        file: &OwnedFd,
        geometry: Geometry,
        reader: Locality,
        light: bool,
    ) -> io::Result<Outbound> {
        // SAFETY: the writer is stored with its mapping, and never moved out.
        let (ring, memory) = unsafe { map(file, geometry)? };
        memory.prefer(reader);
        Ok(Outbound::on(ring, None, Some(memory), light))
    }

    /// A ring in a node segment. The gate is the pair's, as that outlasts the ring.
    pub fn borrowed(ring: Ring<'static>, words: &'static PairWords, light: bool) -> Outbound {
        Outbound::on(ring, Some(&words.gate), None, light)
    }

    fn on(
        ring: Ring<'static>,
        gate: Option<&'static Gate>,
        _memory: Option<Mapping>,
        light: bool,
    ) -> Outbound {
        let (writer, link) = (Writer::new(ring), LocalSocket::default());
        writer.control().writer_bell.disarm(light);
        let gate = gate.unwrap_or(&writer.control().gate);
        Outbound { writer, link, gate, choices: None, _memory }
    }

    /// Wakes the reader if it is asleep. Call it after publishing a packet or settling a claim.
    #[inline(always)]
    pub fn notify(&self, light: bool) {
        if self.writer.control().reader_bell.must_ring(light) {
            self.link.wake();
        }
    }
}

impl Inbound {
    pub fn new(file: &OwnedFd, geometry: Geometry, peer: Peer) -> io::Result<Inbound> {
        // SAFETY: the reader is stored with its mapping, and never moved out.
        let (ring, memory) = unsafe { map(file, geometry)? };
        Ok(Inbound { _memory: Some(memory), ..Inbound::lent(ring, peer) })
    }

    /// A ring in a node segment.
    pub fn lent(ring: Ring<'static>, peer: Peer) -> Inbound {
        let (reader, (link, swept_at, broken, lent, _memory)) =
            (Reader::new(ring), Default::default());
        Inbound { reader, peer, link, swept_at, broken, lent, _memory }
    }

    /// Shows `take` the next packet, and gives its room back if it is taken. Returns `false` if the ring holds nonsense.
    #[inline(always)]
    pub fn pop(
        &mut self,
        light: bool,
        take: impl FnOnce(Peer, &[u8], Foreign<'_>) -> bool,
    ) -> bool {
        let popped = self.reader.pop(
            #[inline(always)]
            |front, back| take(self.peer, front, back),
        );
        if self.reader.release() && self.reader.control().writer_bell.must_ring(light) {
            self.link.wake();
        }
        popped.is_ok()
    }

    /// Hands over the packets that are waiting. Returns `false` if the ring holds nonsense.
    #[inline(always)]
    pub fn drain(&mut self, inbox: &mut impl Inbox, light: bool) -> bool {
        for taken in 0..BURST {
            let mut intake = Intake::Later;
            let popped = self.pop(
                light,
                #[inline(always)]
                |peer, front, back| {
                    intake = inbox.packet(peer, front, back);
                    matches!(intake, Intake::Taken | Intake::Enough)
                },
            );
            match intake {
                Intake::Taken if taken > 0 => self.reader.read_ahead(),
                Intake::Taken => {}
                Intake::Broken => return false,
                Intake::Enough | Intake::Later => return popped,
            }
        }
        true
    }
}
