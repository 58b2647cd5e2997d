//! One file that any number of allocations share, so that none takes a descriptor of its own.

use crate::sys::mapping;
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};
use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};

/// Shared memory that is handed out in whole pages. Whoever has its file can reach all of it.
pub struct Arena {
    name: &'static str,
    /// With the process that made it.
    file: OnceLock<(Arc<OwnedFd>, u32)>,
    /// The unused parts of the file: lengths by offset.
    gaps: Mutex<BTreeMap<u64, u64>>,
}

/// A range of an arena's file, which starts as zeros.
pub(crate) struct Extent {
    arena: Arc<Arena>,
    /// Whether it lasts as long as the file. If not, dropping it frees its pages, whoever maps them.
    pub is_kept: bool,
    pub file: Arc<OwnedFd>,
    pub offset: u64,
    pub length: usize,
}

impl Default for Arena {
    fn default() -> Arena {
        Arena::named("sinew-heap")
    }
}

impl Arena {
    pub(crate) fn named(name: &'static str) -> Arena {
        Arena { name, file: OnceLock::new(), gaps: Mutex::default() }
    }

    #[inline]
    pub(crate) fn file(&self) -> Option<&Arc<OwnedFd>> {
        self.file.get().map(|(file, _)| file)
    }

    /// At least `length` bytes.
    pub(crate) fn take(self: &Arc<Self>, length: usize) -> io::Result<Extent> {
        mapping::afford(length)?;
        let length = length.max(1).next_multiple_of(rustix::param::page_size());
        let (mut gaps, wanted) = (self.gaps.lock(), length as u64);
        let file = match self.file() {
            Some(file) => file,
            None => {
                let made = (mapping::create(self.name, 0)?.into(), std::process::id());
                &self.file.get_or_init(|| made).0
            }
        };
        loop {
            if let Some((&offset, &room)) = gaps.iter().find(|(_, room)| **room >= wanted) {
                gaps.remove(&offset);
                if room > wanted {
                    gaps.insert(offset + wanted, room - wanted);
                }
                return Ok(Extent {
                    arena: self.clone(),
                    is_kept: false,
                    file: file.clone(),
                    offset,
                    length,
                });
            }
            // Doubling keeps down the number of times that a neighbour must map it anew.
            let size = mapping::size(file)?;
            mapping::grow(file, size + size.max(wanted))?;
            add_gap(&mut gaps, size, size.max(wanted));
        }
    }
}

/// Joins it with the gaps on either side.
fn add_gap(gaps: &mut BTreeMap<u64, u64>, offset: u64, length: u64) {
    let end = offset + length + gaps.remove(&(offset + length)).unwrap_or(0);
    let before = gaps.range(..offset).next_back().filter(|(at, room)| **at + **room == offset);
    let start = before.map_or(offset, |(&at, _)| at);
    gaps.insert(start, end - start);
}

impl Drop for Extent {
    fn drop(&mut self) {
        // A forked child shares the file with its parent, which still uses the range.
        let is_ours = self.arena.file.get().is_some_and(|made| made.1 == std::process::id());
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // A range that could not be emptied is not zeros, so it is not used again.
        if is_ours
            && !self.is_kept
            && fallocate(&self.file, punch, self.offset, self.length as u64).is_ok()
        {
            add_gap(&mut self.arena.gaps.lock(), self.offset, self.length as u64);
        }
    }
}
