//! The two ends of one direction between two workers.

use crate::sys::local;
use crate::sys::mapping::{self, Mapping};
use crate::sys::poller::{Poller, Source, Token, Watched};
use rustix::io::Errno;
use sinew_core::Peer;
use sinew_core::engine::{Inbox, Intake};
use sinew_core::memory::Foreign;
use sinew_core::proto::PairChoices;
use sinew_core::ring::{Geometry, Reader, Ring, Writer};
use sinew_core::route::Lane;
use socket2::Socket;
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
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

/// The files of each kind that a peer has passed, each with its label and an offset in it, the latest first.
pub(super) type Files = [VecDeque<([u64; 2], OwnedFd)>; 3];

/// The socket beside a ring. A worker's ring to itself has none, and nor has one whose other end is gone.
#[derive(Default)]
pub(super) struct LocalSocket {
    pub socket: Option<Arc<Socket>>,
    watched: Option<Watched>,
    /// The other process, or 0 if we cannot see it.
    pub process: i32,
}

impl LocalSocket {
    /// `None` if the other end is another user's.
    pub fn new(socket: Socket) -> Option<LocalSocket> {
        let process = local::same_user(&socket)?;
        Some(LocalSocket { socket: Some(socket.into()), watched: None, process })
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
        let _ = self.send(&[0], None);
    }

    /// Reads the wake-ups, and keeps the files that come. Returns whether it is still open.
    pub fn drain(&self, files: &mut Files) -> bool {
        let Some(socket) = &self.socket else { return true };
        // Bounded, so that a peer cannot keep us here.
        for _ in 0..256 {
            let mut message = [0u64; 3];
            let file = match local::receive(socket, message.as_mut_bytes()) {
                Ok((1.., file)) => file,
                other => return matches!(other, Err(Errno::AGAIN)),
            };
            if let (Some(file), Some(kept)) = (file, files.get_mut(message[0] as usize)) {
                kept.push_front(([message[1], message[2]], file));
                kept.truncate(MOST_PASSED);
            }
        }
        true
    }
}

/// The ring comes before its memory, so that it is dropped first.
pub(super) struct Outbound {
    pub writer: Writer<'static>,
    pub link: LocalSocket,
    /// Whether the peer has been sent our heap.
    pub shares_heap: bool,
    /// What has been measured, once there is anything, and whether this side leads.
    pub choices: Option<Box<(PairChoices, bool)>>,
    _memory: Mapping,
}

pub(super) struct Inbound {
    pub reader: Reader<'static>,
    pub peer: Peer,
    pub link: LocalSocket,
    /// The reader's count at the last sweep for idle rings.
    pub swept_at: u32,
    /// Whether cross-memory attach to the peer has been refused.
    pub refused: bool,
    /// Whether the ring has held nonsense, or its writer is lost. It is then kept only for its claims.
    pub broken: bool,
    pub files: Files,
    /// The peer's heap, as far as we have mapped it.
    pub heap: Option<Mapping>,
    _memory: Mapping,
}

/// # Safety
/// The ring must not outlive the mapping, and this process must make one end of it at most.
unsafe fn map(file: &OwnedFd, geometry: Geometry) -> io::Result<(Ring<'static>, Mapping)> {
    let memory = Mapping::new(file, 0, geometry.size())?;
    // SAFETY: the mapping is page-aligned and long enough. The rest is the caller's contract.
    Ok((unsafe { Ring::from_raw(memory.base(), geometry) }, memory))
}

impl Outbound {
    pub fn new(file: &OwnedFd, geometry: Geometry, light: bool) -> io::Result<Outbound> {
        // SAFETY: the writer is stored with its mapping, and never moved out.
        let (ring, _memory) = unsafe { map(file, geometry)? };
        let (writer, link) = (Writer::new(ring), LocalSocket::default());
        writer.control().writer_bell.disarm(light);
        Ok(Outbound { writer, link, shares_heap: false, choices: None, _memory })
    }

    /// Wakes the reader if it is asleep. Call it after publishing a packet or settling a claim.
    #[inline(always)]
    pub fn notify(&self, light: bool) {
        if self.writer.control().reader_bell.must_ring(light) {
            self.link.wake();
        }
    }

    /// Sends a file, which the reader finds when it next drains its socket.
    pub fn pass(
        &self,
        kind: Passed,
        [label, offset]: [u64; 2],
        file: impl AsFd,
    ) -> Result<(), Errno> {
        self.link.send([kind as u64, label, offset].as_bytes(), Some(file.as_fd()))
    }
}

impl Inbound {
    pub fn new(file: &OwnedFd, geometry: Geometry, peer: Peer) -> io::Result<Inbound> {
        // SAFETY: the reader is stored with its mapping, and never moved out.
        let (ring, _memory) = unsafe { map(file, geometry)? };
        let (reader, (link, swept_at, refused, broken, files, heap)) =
            (Reader::new(ring), Default::default());
        Ok(Inbound { reader, peer, link, swept_at, refused, broken, files, heap, _memory })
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

    /// The address of `length` bytes at `offset` in the peer's heap. It is good until the next call.
    pub fn locate(&mut self, offset: u64, length: usize) -> Option<*mut u8> {
        let end = offset.checked_add(length as u64)?;
        let covers = |heap: &&Mapping| end <= heap.len() as u64;
        if self.heap.as_ref().filter(covers).is_none() {
            let (_, file) = self.files[Passed::Heap as usize].front()?;
            self.heap = Mapping::new(file, 0, mapping::size(file).ok()? as usize).ok();
        }
        Some(self.heap.as_ref().filter(covers)?.base().wrapping_add(offset as usize))
    }
}
