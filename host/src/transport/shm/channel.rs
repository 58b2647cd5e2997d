//! The two ends of one direction between two workers.

use super::direct::PeerHeap;
use crate::sys::local;
use crate::sys::mapping::Mapping;
use rustix::io::Errno;
use sinew_core::Peer;
use sinew_core::ring::{Geometry, Reader, Ring, Writer};
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use zerocopy::IntoBytes;

/// The socket beside a ring. A worker's ring to itself has none.
pub(super) struct LocalSocket {
    pub socket: Option<OwnedFd>,
    /// The other process, or 0 if we cannot see it.
    pub process: i32,
}

/// What a file that comes down a line is.
#[derive(Clone, Copy)]
pub(super) enum PassedDescriptor {
    Heap,
    /// With the label of its team.
    TeamSegment(u64),
    /// With its key's secret.
    Region(u64),
}

impl LocalSocket {
    pub const OWN: LocalSocket = LocalSocket { socket: None, process: 0 };

    /// Wakes the other side. If this fails, it has wake-ups unread or is gone.
    #[cold]
    pub fn ring(&self) {
        if let Some(socket) = &self.socket {
            let _ = local::send(socket, &[0], None);
        }
    }

    /// Sends a file, which the other side finds when it next listens.
    pub fn pass(&self, passed: PassedDescriptor, file: impl AsFd) -> Result<(), Errno> {
        let label: [u64; 2] = match passed {
            PassedDescriptor::Heap => [0, 0],
            PassedDescriptor::TeamSegment(label) => [1, label],
            PassedDescriptor::Region(secret) => [2, secret],
        };
        local::send(
            self.socket.as_ref().ok_or(Errno::NOTCONN)?,
            label.as_bytes(),
            Some(file.as_fd()),
        )
    }

    /// Reads the wake-ups, and gives `keep` each file that comes. Returns whether it is still open.
    pub fn listen(&self, mut keep: impl FnMut(PassedDescriptor, OwnedFd)) -> bool {
        let Some(socket) = &self.socket else { return true };
        // Bounded, so that a peer cannot keep us here.
        for _ in 0..256 {
            let mut label = [0u64; 2];
            match local::receive(socket, label.as_mut_bytes()) {
                Ok((1.., None)) => {}
                Ok((1.., Some(file))) => match label {
                    [0, _] => keep(PassedDescriptor::Heap, file),
                    [1, label] => keep(PassedDescriptor::TeamSegment(label), file),
                    [_, secret] => keep(PassedDescriptor::Region(secret), file),
                },
                Err(Errno::AGAIN) => break,
                _ => return false,
            }
        }
        true
    }
}

/// The ring comes before its memory, so that it is dropped first.
pub(super) struct Outbound {
    pub writer: Writer<'static>,
    pub line: LocalSocket,
    pub is_blocked: bool,
    /// Whether the peer has been sent our heap.
    pub shares_heap: bool,
    _memory: Mapping,
}

pub(super) struct Inbound {
    pub reader: Reader<'static>,
    pub peer: Peer,
    pub line: LocalSocket,
    /// The reader's count at the last sweep for idle rings.
    pub swept_at: u32,
    /// Whether cross-memory attach to the peer has been refused.
    pub refused: bool,
    /// Whether the ring has held nonsense. It is then kept only for its claims.
    pub broken: bool,
    pub heap: PeerHeap,
    /// The team segments of the teams that are being made, by their labels.
    pub segments: VecDeque<(u64, OwnedFd)>,
    /// The files of regions that we have asked about, by their secrets.
    pub regions: VecDeque<(u64, OwnedFd)>,
    _memory: Mapping,
}

/// # Safety
/// The ring must not outlive the mapping, and this process must make one end of it at most.
unsafe fn map(file: impl AsFd, geometry: Geometry) -> io::Result<(Ring<'static>, Mapping)> {
    let memory = Mapping::new(file, 0, geometry.size())?;
    // SAFETY: the mapping is page-aligned and long enough. The rest is the caller's contract.
    Ok((unsafe { Ring::from_raw(memory.base(), geometry) }, memory))
}

impl Outbound {
    /// Wakes the reader if it is asleep. Call it after publishing a packet or settling a claim.
    #[inline(always)]
    pub fn notify(&self, light: bool) {
        if self.writer.control().reader_bell().must_ring(light) {
            self.line.ring();
        }
    }

    pub fn new(
        file: impl AsFd,
        geometry: Geometry,
        line: LocalSocket,
        light: bool,
    ) -> io::Result<Outbound> {
        // SAFETY: the writer is stored with its mapping, and never moved out.
        let (ring, memory) = unsafe { map(file, geometry)? };
        let writer = Writer::new(ring);
        writer.control().writer_bell().disarm(light);
        Ok(Outbound { writer, line, is_blocked: false, shares_heap: false, _memory: memory })
    }
}

impl Inbound {
    pub fn new(
        file: impl AsFd,
        geometry: Geometry,
        peer: Peer,
        line: LocalSocket,
    ) -> io::Result<Inbound> {
        // SAFETY: the reader is stored with its mapping, and never moved out.
        let (ring, memory) = unsafe { map(file, geometry)? };
        let (reader, heap) = (Reader::new(ring), PeerHeap::default());
        Ok(Inbound {
            reader,
            peer,
            line,
            swept_at: u32::MAX,
            refused: false,
            broken: false,
            heap,
            segments: VecDeque::new(),
            regions: VecDeque::new(),
            _memory: memory,
        })
    }
}
