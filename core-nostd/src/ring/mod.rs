//! A queue of packets from one writer to one reader, in memory that both can see.
//!
//! A packet takes one 64-byte cell. The cell holds its ready mark, its header and, if that leaves
//! room, its payload, so a small message costs one cache line. A longer payload goes in the data
//! area, where both sides work out the same position without exchanging it.
//!
//! Each side keeps its positions in private memory. What it reads from the ring is checked or
//! masked, so the other side can garble its own packets and nothing else.
//!
//! On a node of many ranks, most pairs have no ring: they share the reader's [`queue`], in the [`node`] segment.

mod bell;
mod claim;
mod close;
mod gate;
pub mod node;
pub mod queue;
mod reader;
mod sweep;
mod writer;

pub use bell::Bell;
pub use claim::{Claim, ClaimState};
pub use close::{Changes, CloseWord};
pub use gate::Gate;
pub use reader::{Corrupt, Reader};
pub use sweep::{Sweep, Traffic};
pub use writer::Writer;

use crate::measure::Advice;
use crate::sync::AtomicU64;
use core::cell::UnsafeCell;

/// The bytes of header and payload that fit in a cell beside its mark.
pub const INLINE: usize = 56;
/// How many copies the reader can have on offer to the writer at once.
pub const CLAIMS: usize = if cfg!(loom) { 1 } else { 16 };
const LINE: u32 = 64;

/// A value that has two cache lines to itself, as processors fetch them in pairs.
#[derive(Default, derive_more::Deref)]
#[repr(C, align(128))]
pub struct Apart<T>(T);

/// The words that the two sides share besides packets. All zeros is the starting state.
#[derive(Default)]
#[repr(C)]
pub struct Control {
    /// The reader's progress: cells in the low half, data bytes in the high half.
    consumed: Apart<AtomicU64>,
    /// Rung for the reader when a packet is written or a claim is settled.
    pub reader_bell: Apart<Bell>,
    /// Rung for the writer when room is made.
    pub writer_bell: Apart<Bell>,
    /// Written by whichever side leaves on purpose.
    pub close: Apart<CloseWord>,
    claims: [Apart<Claim>; CLAIMS],
    /// Guards the writer's direct accesses to the reader's regions.
    pub gate: Apart<Gate>,
    /// The writer's protocols, if it leads its pair.
    pub advice: Apart<Advice>,
}

impl Control {
    /// The claim that `ticket` refers to.
    #[inline]
    pub fn claim(&self, ticket: u32) -> &Claim {
        &self.claims[ticket as usize % CLAIMS].0
    }
}

#[derive(Default)]
#[repr(C, align(64))]
struct Cell {
    mark: AtomicU64,
    words: [AtomicU64; INLINE / 8],
}

#[cfg(not(loom))]
mod layout {
    use super::{Cell, Control};
    use static_assertions::const_assert_eq;

    const_assert_eq!(size_of::<Cell>(), 64);
    const_assert_eq!(memoffset::offset_of!(Cell, words), 8);
    const_assert_eq!(memoffset::offset_of!(Control, claims), 512);
    const_assert_eq!(size_of::<Control>(), 2816);
}

/// What a cell's first word says: which packet it holds, and where that packet's bytes are.
struct Mark {
    /// One more than the number of packets before it, so that zeroed memory holds none.
    sequence: u32,
    /// Bytes in the cell.
    front: u32,
    /// Bytes in the data area.
    back: u32,
}

impl Mark {
    #[inline]
    fn pack(self) -> u64 {
        u64::from(self.sequence) | u64::from(self.front | self.back << 8) << 32
    }

    #[inline]
    fn unpack(word: u64) -> Mark {
        Mark { sequence: word as u32, front: (word >> 32) as u32 & 0xff, back: (word >> 40) as u32 }
    }
}

/// A ring's dimensions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    cells: u32,
    data: u32,
}

impl Geometry {
    /// `None` unless both are powers of two, with 2 to 65,536 cells and 256 bytes to 16 MiB of data.
    pub const fn new(cells: u32, data: u32) -> Option<Geometry> {
        let powers = cells.is_power_of_two() && data.is_power_of_two();
        let fits = cells >= 2 && cells <= 1 << 16 && data >= 256 && data <= 1 << 24;
        if powers && fits { Some(Geometry { cells, data }) } else { None }
    }

    /// Rings shrink as `neighbours` multiply, so that a rank that talks to all holds 4 MiB or so. A ring
    /// that is larger than a core's own cache is twice as fast, as the reader no longer holds the lines to be written.
    pub fn among(neighbours: usize) -> Geometry {
        let data = ((4 << 20) / neighbours.min(1 << 20).next_power_of_two())
            .clamp(32 << 10, 2 << 20) as u32;
        Geometry { cells: (data / 256).min(1024), data }
    }

    /// For a rank's ring to itself, which is best within the cache.
    pub fn for_self(self) -> Geometry {
        if self.data > 256 << 10 { Geometry { cells: 1024, data: 256 << 10 } } else { self }
    }

    /// How many packets fit.
    pub const fn cells(self) -> u32 {
        self.cells
    }

    /// The size of the data area.
    pub const fn data(self) -> u32 {
        self.data
    }

    /// The longest payload. A quarter of the area may be unreported and a quarter skipped at its
    /// end, so one of this size always fits in a ring that has been drained.
    pub const fn max_payload(self) -> usize {
        self.data as usize / 4
    }

    /// The bytes of memory that the ring takes.
    pub const fn size(self) -> usize {
        size_of::<Control>() + self.cells as usize * size_of::<Cell>() + self.data as usize
    }

    /// Where a payload of `length` bytes that follows position `at` starts and ends. It never
    /// wraps around the area's end.
    #[inline]
    fn place(self, at: u32, length: u32) -> (u32, u32) {
        let length = length.next_multiple_of(LINE);
        let to_end = self.data - (at & (self.data - 1));
        let start = if length > to_end { at.wrapping_add(to_end) } else { at };
        (start, start.wrapping_add(length))
    }
}

/// A view of a ring's memory, from which one [`Writer`] and one [`Reader`] are made.
#[derive(Clone, Copy)]
pub struct Ring<'a> {
    control: &'a Control,
    cells: &'a [Cell],
    data: *mut u8,
    geometry: Geometry,
}

// SAFETY: the view holds only atomics, and a data area that is copied to and from but never
// referred to.
unsafe impl Send for Ring<'_> {}

impl<'a> Ring<'a> {
    /// # Safety
    /// `base` must be aligned to 128 bytes and point to `geometry.size()` bytes that stay
    /// readable and writable for `'a`, and that this process touches only through one writer and
    /// one reader. They must start as zeros.
    #[cfg(not(loom))]
    pub unsafe fn from_raw(base: *mut u8, geometry: Geometry) -> Ring<'a> {
        let count = geometry.cells as usize;
        // SAFETY: the three parts lie end to end within the caller's bytes, each aligned, and any
        // bit pattern is a valid atomic.
        unsafe {
            let cells = base.add(size_of::<Control>()).cast::<Cell>();
            Ring {
                control: &*base.cast::<Control>(),
                cells: core::slice::from_raw_parts(cells, count),
                data: cells.add(count).cast(),
                geometry,
            }
        }
    }

    #[inline]
    fn cell(&self, count: u32) -> &'a Cell {
        // SAFETY: there are `geometry.cells` cells, a power of two.
        unsafe { self.cells.get_unchecked((count & (self.geometry.cells - 1)) as usize) }
    }

    #[inline]
    fn data(&self, position: u32) -> *mut u8 {
        self.data.wrapping_add((position & (self.geometry.data - 1)) as usize)
    }
}

/// A ring's memory as an ordinary value, for two ends in one address space.
#[derive(smart_default::SmartDefault)]
pub struct Inline<const CELLS: usize, const DATA: usize> {
    control: Control,
    #[default(core::array::from_fn(|_| Cell::default()))]
    cells: [Cell; CELLS],
    #[default(UnsafeCell::new([0; DATA]))]
    data: UnsafeCell<[u8; DATA]>,
}

impl<const CELLS: usize, const DATA: usize> Inline<CELLS, DATA> {
    /// Empties the ring and returns its two ends. It does not compile for dimensions that
    /// [`Geometry::new`] refuses.
    pub fn split(&mut self) -> (Writer<'_>, Reader<'_>) {
        let geometry = const {
            assert!(CELLS <= 1 << 16 && DATA <= 1 << 24);
            Geometry::new(CELLS as u32, DATA as u32).unwrap()
        };
        *self = Self::default();
        let data = self.data.get().cast();
        let ring = Ring { control: &self.control, cells: &self.cells, data, geometry };
        (Writer::new(ring), Reader::new(ring))
    }
}

#[cfg(all(test, not(loom)))]
#[test]
fn positions_wrap_around() {
    use crate::sync::Ordering::Relaxed;
    let (mut memory, start) = (Inline::<4, 512>::default(), 0u32.wrapping_sub(64));
    let (mut writer, mut reader) = memory.split();
    writer.skip_to(start);
    reader.skip_to(start);
    reader.control().consumed.0.store(u64::from(start) << 32 | u64::from(start), Relaxed);
    let (header, mut sent, mut read) = (crate::wire::Whole::new(0, 0), 0u8, 0u8);
    while read < 200 {
        while writer.push(&header, &[sent; 100], false) {
            sent += 1;
        }
        assert!(sent > read && sent - read <= 4);
        while reader
            .pop(|_, back| {
                let mut first = [0];
                back.read(&mut first);
                back.len() == 100 && first == [read]
            })
            .unwrap()
        {
            read += 1;
            let _ = reader.release();
        }
        assert_eq!(read, sent);
    }
    assert!(reader.count() < start);
}
