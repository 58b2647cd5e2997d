//! The end of a ring that packets go into.

use super::{Control, Geometry, INLINE, Mark, Ring};
use crate::memory::{ReceiveBuffer, SendBuffer};
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::wire::Header;

/// Writes packets into a ring.
pub struct Writer<'a> {
    ring: Ring<'a>,
    cells: u32,
    data: u32,
    /// The reader's progress when we last looked, which we do only when out of room.
    cells_freed: u32,
    data_freed: u32,
}

impl<'a> Writer<'a> {
    /// The writer of a ring that nothing has been written to.
    pub fn new(ring: Ring<'a>) -> Self {
        Writer { ring, cells: 0, data: 0, cells_freed: 0, data_freed: 0 }
    }

    /// The ring's shared words.
    #[inline]
    pub fn control(&self) -> &Control {
        self.ring.control
    }

    /// The ring's dimensions.
    pub fn geometry(&self) -> Geometry {
        self.ring.geometry
    }

    /// Writes one packet, with its payload in the cell if `inline` and it fits. Returns `false`,
    /// having written nothing, if there is no room for it.
    #[inline(always)]
    #[must_use]
    pub fn push<H: Header>(&mut self, header: &H, mut payload: SendBuffer, inline: bool) -> bool {
        const { assert!(size_of::<H>() <= INLINE && size_of::<H>().is_multiple_of(8)) };
        if !(self.has_cell() || self.look() && self.has_cell()) {
            return false;
        }
        let cell = self.ring.cell(self.cells);
        let (mut front, mut back) = (size_of::<H>() + payload.len(), 0);
        if front > INLINE || !inline {
            if !self.push_data(payload) {
                return false;
            }
            (front, back, payload) = (size_of::<H>(), payload.len(), SendBuffer::EMPTY);
        }
        let (header_words, payload_words) = cell.words.split_at(size_of::<H>() / 8);
        for (word, bytes) in header_words.iter().zip(header.as_bytes().as_chunks().0) {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        for word in payload_words {
            if payload.is_empty() {
                break;
            }
            word.store(payload.word(), Relaxed);
        }
        self.cells = self.cells.wrapping_add(1);
        // Release: a reader that sees the mark sees the words and the data before it.
        let mark = Mark { sequence: self.cells, front: front as u32, back: back as u32 };
        cell.mark.store(mark.pack(), Release);
        true
    }

    fn push_data(&mut self, mut payload: SendBuffer) -> bool {
        let geometry = self.ring.geometry;
        if payload.len() > geometry.max_payload() {
            return false;
        }
        let (start, end) = geometry.place(self.data, payload.len() as u32);
        let fits = |writer: &Self| end.wrapping_sub(writer.data_freed) <= geometry.data;
        if !(fits(self) || self.look() && fits(self)) {
            return false;
        }
        // SAFETY: `place` keeps the payload inside the data area, and the reader is done with it.
        payload.copy_to(&mut unsafe { ReceiveBuffer::new(self.ring.data(start), payload.len()) });
        self.data = end;
        true
    }

    #[inline]
    fn has_cell(&self) -> bool {
        self.cells.wrapping_sub(self.cells_freed) < self.ring.geometry.cells
    }

    /// Reads the reader's progress, and says whether it has made any.
    #[cold]
    fn look(&mut self) -> bool {
        // Acquire: the reader has finished with whatever it reports as consumed.
        let consumed = self.ring.control.consumed.0.load(Acquire);
        let before = self.cells_freed;
        (self.cells_freed, self.data_freed) = (consumed as u32, (consumed >> 32) as u32);
        self.cells_freed != before
    }
}
