//! The memory behind `Buffer`s: one file per worker, which its neighbours can map.

use crate::sys::mapping::{self, Mapping};
use crate::transport::card::Pin;
use rustix::fs::{FallocateFlags, fallocate};
use sinew_core::memory::{Segment, SendBuffer};
use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

/// The most blocks that stay registered with a card.
const PINS: usize = 256;

#[derive(Default)]
pub(crate) struct Heap {
    file: OnceCell<OwnedFd>,
    /// The blocks in use, by address: each one's offset in the file and its length.
    blocks: RefCell<BTreeMap<usize, (u64, usize)>>,
    /// The unused parts of the file: lengths by offset.
    gaps: RefCell<BTreeMap<u64, u64>>,
    /// The blocks that a card has used, by address.
    pins: RefCell<BTreeMap<usize, Arc<Pin>>>,
}

impl Heap {
    pub(super) fn file(&self) -> Option<&OwnedFd> {
        self.file.get()
    }

    /// At least `length` zero bytes. Give the mapping to [`Heap::release`] before dropping it.
    pub fn allocate(&self, length: usize) -> io::Result<Mapping> {
        mapping::afford(length)?;
        let length = length.max(1).next_multiple_of(rustix::param::page_size());
        let file = match self.file.get() {
            Some(file) => file,
            None => mapping::create("sinew-heap", 0).map(|file| self.file.get_or_init(|| file))?,
        };
        let fitting = || {
            self.gaps
                .borrow()
                .iter()
                .map(|(&at, &room)| (at, room))
                .find(|gap| gap.1 >= length as u64)
        };
        if fitting().is_none() {
            // Doubling keeps down the number of times that a neighbour must map it anew.
            let size = mapping::size(file)?;
            let added = size.max(length as u64);
            mapping::grow(file, size + added)?;
            self.add_gap(size, added);
        }
        let (offset, room) = fitting().ok_or(rustix::io::Errno::NOMEM)?;
        let block = Mapping::new(file, offset, length)?;
        self.gaps.borrow_mut().remove(&offset);
        self.add_gap(offset + length as u64, room - length as u64);
        self.blocks.borrow_mut().insert(block.base().addr(), (offset, length));
        Ok(block)
    }

    pub fn release(&self, block: &Mapping) {
        let Some((offset, length)) = self.blocks.borrow_mut().remove(&block.base().addr()) else {
            return;
        };
        self.pins.borrow_mut().remove(&block.base().addr());
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // A part that could not be emptied is not zeros, so it is not used again.
        if self.file().is_some_and(|file| fallocate(file, punch, offset, length as u64).is_ok()) {
            self.add_gap(offset, length as u64);
        }
    }

    fn add_gap(&self, mut offset: u64, mut length: u64) {
        let mut gaps = self.gaps.borrow_mut();
        if length == 0 {
            return;
        }
        length += gaps.remove(&(offset + length)).unwrap_or(0);
        if let Some((&before, &room)) =
            gaps.range(..offset).next_back().filter(|(at, room)| **at + **room == offset)
        {
            (offset, length) = (before, room + length);
        }
        gaps.insert(offset, length);
    }

    /// The address, offset and length of the block that has these bytes.
    #[inline]
    fn block(&self, address: usize, bytes: usize) -> Option<(usize, u64, usize)> {
        self.file.get()?;
        let (&start, &(offset, length)) = self.blocks.borrow().range(..=address).next_back()?;
        (address - start + bytes <= length).then_some((start, offset, length))
    }

    /// Where `data` is in the file, if it is there.
    #[inline]
    pub fn offset_of(&self, data: &SendBuffer) -> Option<u64> {
        let address = data.contiguous()?.addr();
        self.block(address, data.len()).map(|(start, offset, _)| offset + (address - start) as u64)
    }

    pub fn holds(&self, memory: Segment) -> bool {
        self.block(memory.base.addr(), memory.length).is_some()
    }

    /// The pin of the block that has `memory`, if one does. `register` makes it the first time.
    pub fn pin(
        &self,
        memory: Segment,
        register: impl FnOnce(Segment) -> Option<Arc<Pin>>,
    ) -> Option<Arc<Pin>> {
        let ((start, _, length), mut pins) =
            (self.block(memory.base.addr(), memory.length)?, self.pins.borrow_mut());
        if !pins.contains_key(&start) {
            (pins.len() == PINS).then(|| pins.pop_first());
            pins.insert(start, register(Segment { base: memory.base.with_addr(start), length })?);
        }
        pins.get(&start).cloned()
    }

    /// Makes room for other registrations.
    pub fn unpin_all(&self) {
        self.pins.borrow_mut().clear();
    }
}

/// A neighbour's heap, as far as we have mapped it.
#[derive(Default)]
pub(super) struct PeerHeap {
    pub file: Option<OwnedFd>,
    mapping: Option<Mapping>,
}

impl PeerHeap {
    /// The address of `length` bytes at `offset`. It is good until the next call.
    pub fn locate(&mut self, offset: u64, length: usize) -> Option<*mut u8> {
        let end = offset.checked_add(length as u64)?;
        let covers = |mapping: &Mapping| end <= mapping.len() as u64;
        if !self.mapping.as_ref().is_some_and(covers) {
            let file = self.file.as_ref()?;
            self.mapping = Mapping::new(file, 0, mapping::size(file).ok()? as usize).ok();
        }
        self.mapping
            .as_ref()
            .filter(|mapping| covers(mapping))
            .map(|mapping| mapping.base().wrapping_add(offset as usize))
    }
}
