//! Letting a rank into our heap, and mapping a few of theirs.
//!
//! A rank that we have a ring of our own to is passed the heap's file, and keeps it. One that we write to in a node
//! segment opens it through `/proc` when it has use for it, and keeps no descriptor.

use super::Shm;
use super::channel::Passed;
use crate::sys::mapping::{self, Mapping};
use sinew_core::Peer;
use sinew_core::ring::queue::RINGS;
use sinew_core::wire::Region;
use std::os::fd::{AsRawFd, OwnedFd};

/// How many heaps that were opened through `/proc` are mapped at once. The others are read by cross-memory attach.
const MOST_OPENED: usize = RINGS;

fn map_whole(file: &OwnedFd) -> Option<Mapping> {
    Mapping::new(file, 0, mapping::size(file).ok()? as usize).ok()
}

impl Shm {
    /// Returns whether `peer` has been given our heap, which only a rank is.
    pub(super) fn share_heap(&mut self, peer: Peer) -> Option<bool> {
        if self.pair(peer).is_some_and(|pair| pair.shares_heap) {
            return Some(true);
        }
        let is_neighbour = self.context.is_rank(peer) && peer != self.context.me;
        let file = self.heap.arena.file().filter(|_| is_neighbour)?.clone();
        self.ensure_way(peer);
        // If we cannot see its process, it is unlikely to see ours.
        let can_open = self.pair(peer)?.process != 0;
        match (self.queue_to(peer), u16::try_from(file.as_raw_fd())) {
            (Some(queue), Ok(descriptor)) if can_open => queue.writer.words().set_heap(descriptor),
            _ => self.pass(peer, Passed::Heap, [0; 2], file).ok()?,
        }
        self.ensure_pair(peer).shares_heap = true;
        Some(true)
    }

    /// Where so many bytes at `offset` into a region of the peer's heap are mapped here. It is good until the next call.
    pub(super) fn mapped(
        &mut self,
        peer: Peer,
        region: Region,
        offset: u64,
        bytes: usize,
    ) -> Option<*mut u8> {
        let offset = region.key.get().checked_sub(1)?.checked_add(offset)?;
        let end = offset.checked_add(bytes as u64)?;
        let covers = |heap: &&Mapping| end <= heap.len() as u64;
        if self.pair(peer)?.heap.as_ref().filter(covers).is_none() {
            self.ensure_pair(peer).heap = Some(self.map_heap(peer)?);
        }
        let pair = self.neighbours[peer.index()].pair.as_mut()?;
        pair.heap_used = self.segments.period;
        Some(pair.heap.as_ref().filter(covers)?.base().wrapping_add(offset as usize))
    }

    #[cold]
    fn map_heap(&mut self, peer: Peer) -> Option<Mapping> {
        let Some(descriptor) = self.queue_from(peer).and_then(|from| from.words.heap()) else {
            if self.pair(peer)?.files.heap().is_none() {
                // The file was sent before the packet that refers to it.
                self.collect_files(peer);
            }
            return map_whole(self.pair(peer)?.files.heap()?);
        };
        let is_new = !self.opened_heaps.contains(&peer);
        if is_new && self.opened_heaps.len() >= MOST_OPENED {
            let age =
                |it: Peer| self.pair(it).map(|it| self.segments.period.wrapping_sub(it.heap_used));
            let oldest = self.opened_heaps.iter().copied().max_by_key(|&it| age(it))?;
            // Mapping a heap for each message would be slower than the kernel's copy.
            if age(oldest) < Some(2) && self.may_attach(peer) {
                return None;
            }
            self.unmap_heap(oldest);
        }
        let process = self.pair(peer).filter(|pair| !pair.is_gone)?.process;
        let heap = map_whole(&mapping::open_in(process, descriptor).ok()?)?;
        self.opened_heaps.extend(is_new.then_some(peer));
        Some(heap)
    }

    pub(super) fn unmap_heap(&mut self, peer: Peer) {
        self.opened_heaps.retain(|&other| other != peer);
        if let Some(pair) = &mut self.neighbours[peer.index()].pair {
            pair.heap = None;
        }
    }
}
