//! Memory that any number of ports may let their peers use.

use super::Port;
use crate::api::worker::region::PREAMBLE;
use crate::sys::mapping::{self, Mapping};
use crate::transport::shm::SharedRegion;
use crate::{Error, Key, Result, Rights, sys};
use sinew_core::access::Grant;
use std::os::fd::OwnedFd;

/// The caller's memory, or some that neighbours can map.
pub struct Memory {
    /// Its first byte.
    pub base: *mut u8,
    /// Its bytes.
    pub length: usize,
    allocated: Option<(OwnedFd, Mapping)>,
}

impl Memory {
    /// The caller's own.
    pub fn given(base: *mut u8, length: usize) -> Memory {
        Memory { base, length, allocated: None }
    }

    /// `length` zero bytes, at `place` if that is given.
    ///
    /// # Safety
    /// Whatever is mapped at `place` is replaced.
    pub unsafe fn allocate(length: usize, place: Option<*mut u8>) -> Result<Memory> {
        let allocate = || {
            let size = length.max(1);
            let file = mapping::afford(size)
                .and_then(|()| mapping::create("sinew-region", (PREAMBLE + size) as u64))?;
            // SAFETY: the caller's contract.
            let memory = unsafe { Mapping::at(place, &file, PREAMBLE as u64, size, true) }?;
            std::io::Result::Ok(Memory {
                base: memory.base(),
                length,
                allocated: Some((file, memory)),
            })
        };
        allocate()
            .map_err(|error| Error::system(format!("allocate a region of {length} bytes"), error))
    }

    /// Whether neighbours can map it.
    pub fn is_allocated(&self) -> bool {
        self.allocated.is_some()
    }
}

impl Port {
    /// Lets peers that have the key use `memory`.
    ///
    /// # Safety
    /// It must be valid until [`Port::withdraw`], or until the port is dropped.
    pub unsafe fn expose(&self, memory: &Memory, rights: Rights) -> Result<Key> {
        let (engine, grant) =
            (&mut self.hold.enter().engine, Grant { length: memory.length as u64, rights });
        let secret = sys::random().map_err(|error| Error::system("draw a random key", error))?;
        // SAFETY: the caller's contract.
        let key = unsafe { engine.register(memory.base, grant, secret) }
            .map_err(|_| Error::out_of_memory())?;
        // Whoever has the file can do anything with it.
        let file = memory
            .allocated
            .as_ref()
            .filter(|_| rights == Rights::all())
            .and_then(|(file, _)| file.try_clone().ok());
        let shared = file.map(|file| (key, SharedRegion { file, movable: None }));
        engine.fabric_mut().shm.regions.extend(shared);
        Ok(key)
    }

    /// Makes a key stale.
    pub fn withdraw(&self, key: Key) {
        self.hold.enter().withdraw(key);
    }

    /// What tells it from every other port.
    pub fn id(&self) -> u64 {
        self.id
    }
}
