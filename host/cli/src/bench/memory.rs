//! The two buffers of a test, and the data that goes in them.

use crate::failure::Result;
use crate::ranks::require_memory;
use sinew::{Buffer, Job};

const PAGE: usize = 4096;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Kind {
    /// The ordinary allocator
    Heap,
    /// `Job::buffer`, which neighbours copy directly
    Buffer,
}

pub enum Memory {
    Heap([Vec<u8>; 2]),
    Buffer([Buffer<u8>; 2]),
}

impl Memory {
    pub fn new(job: &Job, kind: Kind, room: usize) -> Result<Memory> {
        require_memory(room.saturating_mul(2), 1, "--sizes")?;
        Ok(match kind {
            Kind::Heap => Memory::Heap([vec![0; room + 2 * PAGE], vec![0; room + 2 * PAGE]]),
            Kind::Buffer => Memory::Buffer([job.buffer(room + PAGE)?, job.buffer(room + PAGE)?]),
        })
    }

    /// As in `SINEW_PROTO_TUNE`.
    pub fn name(&self) -> &'static str {
        if matches!(self, Memory::Heap(_)) { "heap" } else { "buffer" }
    }

    /// The buffers to send from and to receive into, each aligned to a page.
    pub fn both(&mut self) -> (&mut [u8], &mut [u8]) {
        fn aligned(bytes: &mut [u8]) -> &mut [u8] {
            let skip = bytes.as_ptr().addr().wrapping_neg() % PAGE;
            &mut bytes[skip..]
        }
        match self {
            Memory::Heap([outgoing, incoming]) => (aligned(outgoing), aligned(incoming)),
            Memory::Buffer([outgoing, incoming]) => (outgoing, incoming),
        }
    }
}

fn pattern(rank: usize, at: usize) -> u8 {
    (rank * 37 + at * 7 + (at >> 8)) as u8
}

/// Puts the rank's pattern in `outgoing`, and clears `incoming`.
pub fn fill(rank: usize, outgoing: &mut [u8], incoming: &mut [u8]) {
    for (at, byte) in outgoing.iter_mut().enumerate() {
        *byte = pattern(rank, at);
    }
    incoming.fill(0);
}

/// Whether `bytes` are the rank's pattern from position `from` on.
pub fn holds(bytes: &[u8], rank: usize, from: usize) -> bool {
    bytes.iter().enumerate().all(|(at, &byte)| byte == pattern(rank, from + at))
}
