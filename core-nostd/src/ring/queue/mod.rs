//! A queue of packets from many writers to one reader, in memory that all can see.
//!
//! A writer takes a free cell, fills it and its block of data, and links it to the reader's list with one
//! compare-and-swap. Until then no other side depends on it. So one that is killed or stopped at any point holds a
//! single cell, and delays nobody.
//!
//! The writers share some short blocks and some long ones. Each also has a long one in reserve, so it waits only
//! behind a packet of its own, whatever the others do.
//!
//! The reader has [`RINGS`] rings to lend as well. A writer says in the queue when it moves to one and back, which
//! keeps its packets in order.

mod reader;
mod writer;

pub use reader::{Entry, Item, QueueReader};
pub use writer::QueueWriter;

use super::{Apart, Bell, Cell, Changes, CloseWord, Gate};
use crate::sync::AtomicU32;
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use core::ops::Range;

/// How many writers of one queue can have a ring at once.
pub const RINGS: usize = if cfg!(loom) { 1 } else { 8 };
/// The most writers that a queue can have.
pub const MAX_WRITERS: u32 = 1024;
const MAX_CELLS: usize = if cfg!(loom) { 4 } else { 2048 };
/// The bytes of a short block.
const SHORT: usize = 512;
/// The data starts at a multiple of this.
const PAGE: usize = 4096;
/// In place of a writer's number.
const READER: u32 = MAX_WRITERS;

/// Says who has a cell or a ring.
#[derive(Default)]
#[repr(transparent)]
struct Owner(AtomicU32);

impl Owner {
    #[inline]
    fn take(&self, taker: u32) -> bool {
        // Acquire: the last owner is done with the memory.
        self.0.load(Relaxed) == 0 && self.0.compare_exchange(0, taker + 1, Acquire, Relaxed).is_ok()
    }

    fn is(&self, taker: u32) -> bool {
        self.0.load(Relaxed) == taker + 1
    }

    #[inline]
    fn free(&self) {
        self.0.store(0, Release);
    }
}

/// The words that a reader shares with all its writers. All zeros is the starting state.
#[derive(Default)]
#[repr(C)]
pub struct Head {
    /// One more than the number of the youngest cell that the reader has yet to fetch, or 0.
    youngest: Apart<AtomicU32>,
    /// Rung for the reader when it has a packet, a close packet, or room in a queue that it writes to.
    pub bell: Apart<Bell>,
    /// Counts the close packets for the reader, in this queue and in those that it writes to.
    pub closes: Apart<Changes>,
    rings: Apart<[Owner; RINGS]>,
}

/// The words that a reader shares with one writer.
#[derive(Default)]
#[repr(C, align(64))]
pub struct PairWords {
    /// Guards the writer's direct accesses to the reader's regions.
    pub gate: Gate,
    /// After this the writer touches neither the queue nor a ring of it.
    pub from_writer: CloseWord,
    /// The reader drops the writer's packets.
    pub from_reader: CloseWord,
    is_used: AtomicU32,
    heap: AtomicU32,
}

impl PairWords {
    /// For the writer, once the reader is sure to hear of it: no later connection may have these words.
    pub fn set_used(&self) {
        self.is_used.store(1, Relaxed);
    }

    /// For the writer: says by which descriptor its process holds its heap.
    pub fn set_heap(&self, descriptor: u16) {
        self.heap.store(u32::from(descriptor) + 1, Relaxed);
    }

    /// That descriptor. It is set before any packet refers to the heap.
    pub fn heap(&self) -> Option<u16> {
        self.heap.load(Relaxed).checked_sub(1)?.try_into().ok()
    }
}

/// What a cell's first word says.
#[derive(Clone, Copy, Default)]
struct Mark {
    /// In the queue, one more than the number of the next older cell, or 0. In the reader's list, the cell's own.
    cell: u16,
    writer: u16,
    /// Bytes in the cell, or [`NOTICE`].
    front: u8,
    /// Bytes in the block. In a notice, one more than the ring that the writer moves to, or 0 if it leaves one.
    back: u32,
}

/// The cell has no packet, and says where the writer's next ones are.
const NOTICE: u8 = u8::MAX;

impl Mark {
    #[inline]
    fn pack(self) -> u64 {
        let lengths = u32::from(self.front) | self.back << 8;
        u64::from(self.cell) | u64::from(self.writer) << 16 | u64::from(lengths) << 32
    }

    #[inline]
    fn unpack(word: u64) -> Mark {
        let (cell, writer, front) = (word as u16, (word >> 16) as u16, (word >> 32) as u8);
        Mark { cell, writer, front, back: (word >> 40) as u32 }
    }
}

/// A queue's dimensions. Its cells are those of the short blocks, of the long ones, and of the writers' reserves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dimensions {
    short: u32,
    long: u32,
    writers: u32,
    max_payload: u32,
}

impl Dimensions {
    /// `None` unless there are 1 to [`MAX_WRITERS`] writers and at most 2,048 blocks with theirs, and the longest payload
    /// is a power of two from 512 bytes to 1 MiB.
    pub const fn new(short: u32, long: u32, writers: u32, max_payload: u32) -> Option<Dimensions> {
        let cells = short as u64 + long as u64 + writers as u64;
        let fits = writers >= 1 && writers <= MAX_WRITERS && cells <= MAX_CELLS as u64;
        let is_block = max_payload.is_power_of_two() && max_payload >= SHORT as u32;
        match fits && is_block && max_payload <= 1 << 20 {
            true => Some(Dimensions { short, long, writers, max_payload }),
            false => None,
        }
    }

    /// With 256 KiB of short blocks and 1 MiB of long ones, however many writers there are.
    pub fn among(writers: u32, max_payload: u32) -> Option<Dimensions> {
        Dimensions::new(512, (1u32 << 20).checked_div(max_payload)?, writers, max_payload)
    }

    /// How many writers it has room for.
    pub const fn writers(self) -> u32 {
        self.writers
    }

    /// The longest payload.
    pub const fn max_payload(self) -> usize {
        self.max_payload as usize
    }

    /// The bytes of the blocks that the writers share.
    pub const fn shared(self) -> usize {
        self.block(self.reserve(0)).start
    }

    /// The bytes of memory that the queue spans. A reserve is touched only when the shared blocks run out.
    pub const fn size(self) -> usize {
        self.words() + self.block(self.cells()).start
    }

    const fn cells(self) -> u32 {
        self.reserve(self.writers)
    }

    const fn reserve(self, writer: u32) -> u32 {
        self.short + self.long + writer
    }

    /// The bytes in front of the blocks.
    const fn words(self) -> usize {
        let pairs = self.writers as usize * size_of::<PairWords>();
        let cells = self.cells() as usize * (size_of::<Cell>() + size_of::<Owner>());
        (size_of::<Head>() + pairs + cells).next_multiple_of(PAGE)
    }

    /// Where a cell's block is among the blocks.
    #[inline]
    const fn block(self, cell: u32) -> Range<usize> {
        let (start, length) = match cell.checked_sub(self.short) {
            None => (cell as usize * SHORT, SHORT),
            Some(long) => {
                let start = self.short as usize * SHORT + long as usize * self.max_payload();
                (start, self.max_payload())
            }
        };
        start..start + length
    }
}

/// A view of a queue's memory, from which one [`QueueReader`] is made, and a [`QueueWriter`] for each writer.
#[derive(Clone, Copy)]
pub struct Queue<'a> {
    head: &'a Head,
    pairs: &'a [PairWords],
    cells: &'a [Cell],
    owners: &'a [Owner],
    data: *mut u8,
    dimensions: Dimensions,
}

// SAFETY: the view holds only atomics, and blocks that are copied to and from but never referred to.
unsafe impl Send for Queue<'_> {}

impl<'a> Queue<'a> {
    /// # Safety
    /// `base` must be aligned to 128 bytes and point to `dimensions.size()` bytes that stay readable and
    /// writable for `'a`, and that this process touches only through such views. They must start as zeros.
    #[cfg(not(loom))]
    pub unsafe fn from_raw(base: *mut u8, dimensions: Dimensions) -> Queue<'a> {
        use core::slice::from_raw_parts;
        let (writers, count) = (dimensions.writers as usize, dimensions.cells() as usize);
        // SAFETY: the parts lie end to end within the caller's bytes, each aligned, and any bit pattern is a
        // valid atomic.
        unsafe {
            let pairs = base.add(size_of::<Head>()).cast::<PairWords>();
            let cells = pairs.add(writers).cast::<Cell>();
            Queue {
                head: &*base.cast::<Head>(),
                pairs: from_raw_parts(pairs, writers),
                cells: from_raw_parts(cells, count),
                owners: from_raw_parts(cells.add(count).cast(), count),
                data: base.add(dimensions.words()),
                dimensions,
            }
        }
    }

    /// The words that all its writers share.
    #[inline]
    pub fn head(&self) -> &'a Head {
        self.head
    }

    /// Those of one writer, if it has room for so many.
    #[inline]
    pub fn pair(&self, writer: u32) -> Option<&'a PairWords> {
        self.pairs.get(writer as usize)
    }
}

/// A queue of two writers that share one block, for the models.
#[cfg(loom)]
#[derive(smart_default::SmartDefault)]
pub struct ModelQueue {
    head: Head,
    pairs: [PairWords; 2],
    cells: [Cell; 3],
    owners: [Owner; 3],
    #[default(core::cell::UnsafeCell::new([0; _]))]
    data: core::cell::UnsafeCell<[u8; 3 * SHORT]>,
}

#[cfg(loom)]
impl ModelQueue {
    /// Its view.
    pub fn queue(&self) -> Queue<'_> {
        let ModelQueue { head, pairs, cells, owners, data } = self;
        let dimensions = Dimensions::new(1, 0, 2, SHORT as u32).unwrap();
        Queue { head, pairs, cells, owners, data: data.get().cast(), dimensions }
    }
}
