//! Pinned buffers of one size, and a receive queue that is kept filled with them.

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
use sinew_hw::verbs::{Access, Device, Error, Receives, Registration};
use sinew_hw::{Completion, Slice};
use std::sync::Arc;

/// How many receives share a doorbell, unless they are needed sooner.
const BATCH: usize = 16;

struct Pages(*mut u8, usize);

// SAFETY: it is plain memory, owned by this value.
unsafe impl Send for Pages {}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: they were mapped for this value, and are no longer registered.
        let _ = unsafe { munmap(self.0.cast(), self.1) };
    }
}

/// Each is known by its number, its slot. No peer can reach them but by sending.
pub struct Buffers {
    registration: Registration,
    pages: Pages,
    pub size: usize,
    /// The slots that neither the card nor a caller has.
    pub free: Vec<u16>,
}

impl Buffers {
    pub fn new(device: &Arc<Device>, count: u16, size: usize) -> Result<Buffers, Error> {
        let length = usize::from(count) * size;
        let refused = |code| Error { step: "map buffers", code };
        sinew_base::sys::mapping::leave_room(length).map_err(|_| refused(libc::ENOMEM))?;
        // SAFETY: the pages are new, and outlive their registration.
        unsafe {
            let base = mmap_anonymous(
                std::ptr::null_mut(),
                length,
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::PRIVATE,
            );
            let pages = Pages(base.map_err(|error| refused(error.raw_os_error()))?.cast(), length);
            // Before Linux 5.12 a child could be left with the pinned page, and we with a copy.
            let _ = madvise(pages.0.cast(), length, Advice::LinuxDontFork);
            let registration = Registration::new(device, pages.0, length, Access::LOCAL_WRITE)?;
            Ok(Buffers { registration, pages, size, free: (0..count).rev().collect() })
        }
    }

    pub fn count(&self) -> usize {
        self.pages.1 / self.size
    }

    #[inline]
    pub fn slice(&self, slot: u16, length: usize) -> Slice {
        let address = (self.pages.0.addr() + usize::from(slot) * self.size) as u64;
        Slice { address, length: length.min(self.size) as u32, key: self.registration.local_key }
    }

    /// A buffer that the card does not have.
    pub fn read(&self, slot: u16) -> &[u8] {
        let start = usize::from(slot) * self.size;
        assert!(start < self.pages.1);
        // SAFETY: it lies within the pages.
        unsafe { std::slice::from_raw_parts(self.pages.0.add(start), self.size) }
    }

    /// The start of a buffer that the card does not have.
    #[inline]
    pub fn bytes(&mut self, slot: u16, length: usize) -> &mut [u8] {
        let start = usize::from(slot) * self.size;
        assert!(start < self.pages.1);
        // SAFETY: it lies within the pages.
        unsafe { std::slice::from_raw_parts_mut(self.pages.0.add(start), length.min(self.size)) }
    }
}

/// A message in a buffer.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    pub slot: u16,
    pub length: u32,
}

pub(super) struct Inlet {
    pub receives: Receives,
    pub buffers: Buffers,
}

impl Inlet {
    /// Posts the free buffers if they are `needed` or are many. Returns how many it did.
    #[inline]
    pub fn post(&mut self, needed: bool) -> u32 {
        let Inlet { receives, buffers } = self;
        if buffers.free.is_empty() || !needed && buffers.free.len() < BATCH.min(buffers.count() / 4)
        {
            return 0;
        }
        // SAFETY: a slot is used again only after its completion.
        let posted = unsafe {
            receives.post(buffers.free.iter().map(|&slot| (slot, buffers.slice(slot, usize::MAX))))
        };
        buffers.free.drain(..posted);
        posted as u32
    }

    /// Takes the completion of a receive. One that failed has no bytes. Give the slot back to `buffers`.
    #[inline]
    pub fn land(&mut self, completion: &Completion, scattered: Option<&[u8]>) -> Option<Arrival> {
        // SAFETY: it is this queue's completion.
        let slot = unsafe { self.receives.take(completion.mark) }?;
        if let Some(bytes) = scattered {
            self.buffers.bytes(slot, bytes.len()).copy_from_slice(bytes);
        }
        Some(Arrival {
            slot,
            length: if completion.outcome.is_ok() { completion.length } else { 0 },
        })
    }
}
