//! One of the ends of a queue that packets go into.

use super::{Mark, NOTICE, PairWords, Queue, RINGS, SHORT};
use crate::memory::{ReceiveBuffer, SendBuffer};
use crate::ring::INLINE;
use crate::sync::Ordering::{Relaxed, Release};

/// So many owners share a cache line. Writers start their search for a short block on different ones.
const OWNERS_PER_LINE: u32 = 16;

/// Writes packets into a queue.
pub struct QueueWriter<'a> {
    queue: Queue<'a>,
    number: u32,
}

impl<'a> QueueWriter<'a> {
    /// `None` if the queue has no such writer, or that has been [used](PairWords::set_used): nothing of one connection may reach the next.
    pub fn new(queue: Queue<'a>, number: u32) -> Option<Self> {
        let is_new = queue.pair(number)?.is_used.load(Relaxed) == 0;
        is_new.then_some(QueueWriter { queue, number })
    }

    /// The queue.
    #[inline]
    pub fn queue(&self) -> &Queue<'a> {
        &self.queue
    }

    /// The words that this writer shares with the reader.
    #[inline]
    pub fn words(&self) -> &'a PairWords {
        &self.queue.pairs[self.number as usize]
    }

    /// Writes one packet, with its payload in the cell if `inline` and it fits. Returns `false`, having written
    /// nothing, if there is no room. The reader then has a packet of this writer's, and rings its bell after that.
    ///
    /// # Panics
    /// If the header is longer than [`INLINE`], or the payload than [`max_payload`](super::Dimensions::max_payload).
    #[must_use]
    pub fn push(&mut self, header: &[u8], mut payload: SendBuffer, inline: bool) -> bool {
        let (mut front, mut length) = ([0; INLINE], header.len());
        front[..length].copy_from_slice(header);
        if inline && payload.len() <= INLINE - length {
            length += payload.read(&mut front[length..]);
            payload = SendBuffer::EMPTY;
        }
        let (back, dimensions) = (payload.len(), self.queue.dimensions);
        assert!(back <= dimensions.max_payload(), "{back} bytes can never fit a queue's block");
        let Some(cell) = self.take_cell(back).or_else(|| self.take_reserve()) else { return false };
        // SAFETY: the block is within the queue, is long enough, and is ours.
        payload.copy_to(&mut unsafe {
            ReceiveBuffer::new(self.queue.data.add(dimensions.block(cell).start), back)
        });
        let words = &self.queue.cells[cell as usize].words[..length.div_ceil(8)];
        for (word, bytes) in words.iter().zip(front.as_chunks().0) {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        self.publish(cell, length as u8, back as u32);
        true
    }

    /// Takes one of the reader's rings, which is all zeros, and says that this writer's next packets are there. `None`
    /// if none is free, or the reader has yet to finish with this writer's last.
    pub fn borrow_ring(&mut self) -> Option<usize> {
        let rings = &self.queue.head.rings;
        if rings.iter().any(|owner| owner.is(self.number)) {
            return None;
        }
        let ring = (0..RINGS).find(|&ring| rings[ring].take(self.number))?;
        let Some(cell) = self.take_reserve().or_else(|| self.take_cell(0)) else {
            rings[ring].free();
            return None;
        };
        self.publish(cell, NOTICE, ring as u32 + 1);
        Some(ring)
    }

    /// Says that this writer's next packets are in the queue again, unless there is no room to. After `true` it
    /// must not touch the ring. It leaves the reserve for a packet.
    #[must_use]
    pub fn return_ring(&mut self) -> bool {
        self.take_cell(0).map(|cell| self.publish(cell, NOTICE, 0)).is_some()
    }

    /// Takes a shared cell whose block has room for `length` bytes.
    fn take_cell(&self, length: usize) -> Option<u32> {
        let dimensions = self.queue.dimensions;
        let take = |&cell: &u32| self.queue.owners[cell as usize].take(self.number);
        let search = |first: u32, count: u32, turn: u32| {
            let start = first + turn.checked_rem(count)?;
            (start..first + count).chain(first..start).find(take)
        };
        let short = if length <= SHORT { dimensions.short } else { 0 };
        search(0, short, self.number * OWNERS_PER_LINE)
            .or_else(|| search(dimensions.short, dimensions.long, self.number))
    }

    fn take_reserve(&self) -> Option<u32> {
        let cell = self.queue.dimensions.reserve(self.number);
        self.queue.owners[cell as usize].take(self.number).then_some(cell)
    }

    fn publish(&self, cell: u32, front: u8, back: u32) {
        let (youngest, writer) = (&self.queue.head.youngest, self.number as u16);
        let mut older = youngest.load(Relaxed);
        loop {
            let mark = Mark { cell: older as u16, writer, front, back };
            self.queue.cells[cell as usize].mark.store(mark.pack(), Relaxed);
            // Release: a reader that fetches the cell sees its words and its block.
            match youngest.compare_exchange(older, cell + 1, Release, Relaxed) {
                Ok(_) => return,
                Err(other) => older = other,
            }
        }
    }
}
