//! The end of a queue that packets come out of.

use super::{MAX_CELLS, MAX_WRITERS, Mark, NOTICE, Queue, READER, RINGS};
use crate::memory::Foreign;
use crate::ring::{Corrupt, INLINE};
use crate::sync::Ordering::{Acquire, Relaxed};
use core::ops::Range;

/// What a cell holds.
pub enum Item<'a> {
    /// A private copy of a packet's front, and a view of its back.
    Packet(heapless::Vec<u8, INLINE>, Foreign<'a>),
    /// The writer's next packets are in this ring.
    BorrowsRing(usize),
    /// The writer's next packets follow those in its ring.
    ReturnsRing,
    /// A length that no writer would give it.
    Corrupt,
}

/// A cell that has been fetched.
pub struct Entry<'a> {
    /// Whose it is. The queue has such a writer.
    pub writer: u32,
    /// What it holds.
    pub item: Item<'a>,
}

/// Reads packets from a queue, each writer's in their order.
///
/// A pass [fetches](QueueReader::fetch), and then [takes](QueueReader::take) or [skips](QueueReader::skip) each
/// [entry](QueueReader::entry). It may stop at any point.
pub struct QueueReader<'a> {
    queue: Queue<'a>,
    /// The cells that have been fetched and not taken: `count` from `oldest` on, wrapping around.
    fetched: [Mark; MAX_CELLS],
    oldest: usize,
    count: usize,
    /// How many of them this pass has left behind, and a bit for each of their writers.
    skipped: usize,
    held: [u64; MAX_WRITERS as usize / 64],
    is_corrupt: bool,
}

impl<'a> QueueReader<'a> {
    /// The reader of a queue that nothing has been read from.
    pub fn new(queue: Queue<'a>) -> Self {
        let (fetched, held) = ([Mark::default(); _], [0; _]);
        QueueReader { queue, fetched, oldest: 0, count: 0, skipped: 0, held, is_corrupt: false }
    }

    /// The queue.
    #[inline]
    pub fn queue(&self) -> &Queue<'a> {
        &self.queue
    }

    /// Whether a pass would find anything.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.count > 0 || self.is_corrupt || self.queue.head.youngest.load(Relaxed) != 0
    }

    #[inline]
    fn place(&self, position: usize) -> usize {
        (self.oldest + position) % MAX_CELLS
    }

    /// Begins a pass. After an error, packets of any writer may be missing.
    pub fn fetch(&mut self) -> Result<(), Corrupt> {
        if core::mem::take(&mut self.skipped) > 0 {
            self.held.fill(0);
        }
        if core::mem::take(&mut self.is_corrupt) { Err(Corrupt) } else { self.follow_list() }
    }

    fn follow_list(&mut self) -> Result<(), Corrupt> {
        let (youngest, dimensions) = (&self.queue.head.youngest, self.queue.dimensions);
        // Acquire: pairs with each writer's release of its cell.
        let mut next = if youngest.load(Relaxed) == 0 { 0 } else { youngest.swap(0, Acquire) };
        let mut end = self.count;
        while let Some(cell) = next.checked_sub(1) {
            let word = &self.queue.cells.get(cell as usize).ok_or(Corrupt)?.mark;
            let mark = Mark::unpack(word.load(Relaxed));
            if end == self.queue.cells.len() || u32::from(mark.writer) >= dimensions.writers {
                return Err(Corrupt);
            }
            self.fetched[self.place(end)] = Mark { cell: cell as u16, ..mark };
            (next, end) = (mark.cell.into(), end + 1);
        }
        // They came youngest first.
        for turn in 0..(end - self.count) / 2 {
            let (first, last) = (self.place(self.count + turn), self.place(end - 1 - turn));
            self.fetched.swap(first, last);
        }
        self.count = end;
        Ok(())
    }

    /// The oldest cell whose writer has not been skipped in this pass.
    #[inline]
    pub fn entry(&mut self) -> Option<Entry<'a>> {
        let Mark { cell, writer, front, back } = loop {
            let mark =
                (self.skipped < self.count).then(|| self.fetched[self.place(self.skipped)])?;
            if self.held[usize::from(mark.writer) / 64] >> (mark.writer % 64) & 1 == 0 {
                break mark;
            }
            self.skipped += 1;
        };
        let (block, back) = (self.queue.dimensions.block(cell.into()), back as usize);
        let item = match (front, back) {
            (NOTICE, 0) => Item::ReturnsRing,
            (NOTICE, 1..=RINGS) => Item::BorrowsRing(back - 1),
            _ if usize::from(front) > INLINE || back > block.len() => Item::Corrupt,
            _ => {
                let words = &self.queue.cells[usize::from(cell)].words;
                let words: [u64; INLINE / 8] = core::array::from_fn(|i| words[i].load(Relaxed));
                let mut copy = heapless::Vec::from_array::<INLINE>(zerocopy::transmute!(words));
                copy.truncate(front.into());
                // SAFETY: the block is within the queue, and has so many bytes.
                Item::Packet(copy, unsafe { Foreign::new(self.queue.data.add(block.start), back) })
            }
        };
        Some(Entry { writer: writer.into(), item })
    }

    /// Leaves the last entry for a later pass, and with it all that follow from its writer.
    pub fn skip(&mut self) {
        if self.skipped < self.count {
            let writer = self.fetched[self.place(self.skipped)].writer;
            self.held[usize::from(writer) / 64] |= 1 << (writer % 64);
            self.skipped += 1;
        }
    }

    /// Frees the last entry. If it returns `true`, that was its writer's reserve: ring that writer's bell.
    #[inline]
    #[must_use]
    pub fn take(&mut self) -> bool {
        if self.skipped == self.count {
            return false;
        }
        let cell = self.fetched[self.place(self.skipped)].cell;
        for position in (0..self.skipped).rev() {
            self.fetched[self.place(position + 1)] = self.fetched[self.place(position)];
        }
        (self.oldest, self.count) = (self.place(1), self.count - 1);
        self.queue.owners[usize::from(cell)].free();
        u32::from(cell) >= self.queue.dimensions.reserve(0)
    }

    /// Whether anything of `writer` has yet to be taken, or may have been lost, which the next pass then reports.
    pub fn has_from(&mut self, writer: u32) -> bool {
        self.is_corrupt |= self.follow_list().is_err();
        let is_theirs = |at| u32::from(self.fetched[self.place(at)].writer) == writer;
        self.is_corrupt || (0..self.count).any(is_theirs)
    }

    /// The ring that `writer` has borrowed, whether or not it has said so.
    pub fn ring_of(&self, writer: u32) -> Option<usize> {
        self.queue.head.rings.iter().position(|owner| owner.is(writer))
    }

    /// Lets another writer borrow a ring, which must be all zeros again.
    pub fn free_ring(&self, ring: usize) {
        self.queue.head.rings[ring].free();
    }

    /// Frees the cell that a writer was filling when it ended. All its others must have been taken.
    pub fn reclaim(&self, writer: u32) {
        for owner in self.queue.owners.iter().filter(|owner| owner.is(writer)) {
            owner.free();
        }
    }

    /// Keeps a writer out of its reserve, if that is free, while `empty` gives the memory of those bytes of the queue
    /// back. Ring the writer's bell afterwards.
    pub fn empty_reserve(&self, writer: u32, empty: impl FnOnce(Range<usize>)) {
        let dimensions = self.queue.dimensions;
        let cell = dimensions.reserve(writer);
        if let Some(owner) = self.queue.owners.get(cell as usize).filter(|it| it.take(READER)) {
            let Range { start, end } = dimensions.block(cell);
            empty(dimensions.words() + start..dimensions.words() + end);
            owner.free();
        }
    }
}
