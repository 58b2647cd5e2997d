//! The two buffers of a test, and the data that goes in them.

use crate::failure::Result;
use crate::ranks::require_memory;
use sinew::Job;
use std::ops::DerefMut;

const PAGE: usize = 4096;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Kind {
    /// The ordinary allocator
    Heap,
    /// `Job::buffer`, which neighbours copy directly
    Buffer,
}

pub struct Memory {
    buffers: [Box<dyn DerefMut<Target = [u8]>>; 2],
    /// As in `SINEW_PROTO_TUNE`.
    pub name: &'static str,
}

impl Memory {
    pub fn new(job: &Job, kind: Kind, room: usize) -> Result<Memory> {
        require_memory(room.saturating_mul(2), 1, "--sizes")?;
        let heap = || Box::new(vec![0; room + 2 * PAGE]);
        let shared = || job.buffer(room + 2 * PAGE).map(Box::new);
        Ok(match kind {
            Kind::Heap => Memory { buffers: [heap(), heap()], name: "heap" },
            Kind::Buffer => Memory { buffers: [shared()?, shared()?], name: "buffer" },
        })
    }

    /// The buffers to send from and to receive into, each aligned to a page.
    pub fn both(&mut self, length: usize) -> [&mut [u8]; 2] {
        self.buffers.each_mut().map(|bytes| {
            let skip = bytes.as_ptr().addr().wrapping_neg() % PAGE;
            &mut bytes[skip..][..length]
        })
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
