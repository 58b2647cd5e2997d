//! The end of a ring that packets go into.

use super::{Control, Geometry, INLINE, LINE, Mark, Ring};
use crate::memory::{ReceiveBuffer, SendBuffer, prefetch, stream};
use crate::sync::AtomicU64;
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::wire::Header;

/// How far ahead the writer prefetches cache lines for writing, and for how long a payload at most.
const CELLS_AHEAD: u32 = 8;
const DATA_AHEAD: u32 = 4096;
const MOST_OWNED: u32 = 8192;

/// Writes packets into a ring.
pub struct Writer<'a> {
    ring: Ring<'a>,
    cells: u32,
    data: u32,
    /// The reader's progress when we last read it, which we do only when out of room.
    cells_freed: u32,
    data_freed: u32,
}

impl<'a> Writer<'a> {
    /// The writer of a ring that nothing has been written to.
    pub fn new(ring: Ring<'a>) -> Self {
        Writer { ring, cells: 0, data: 0, cells_freed: 0, data_freed: 0 }
    }

    #[cfg(test)]
    pub(super) fn skip_to(&mut self, at: u32) {
        (self.cells, self.data, self.cells_freed, self.data_freed) = (at, at, at, at);
    }

    /// The ring's shared words.
    #[inline]
    pub fn control(&self) -> &'a Control {
        self.ring.control
    }

    /// How many packets have been written, wrapping around.
    pub fn count(&self) -> u32 {
        self.cells
    }

    /// Whether the reader is so far behind that a packet may find no room.
    pub fn is_waiting(&mut self) -> bool {
        self.refresh();
        let Geometry { cells, data } = self.ring.geometry;
        self.cells.wrapping_sub(self.cells_freed) > cells / 2
            || self.data.wrapping_sub(self.data_freed) > data / 2
    }

    /// Writes one packet, with its payload in the cell if `inline` and it fits. Returns `false`,
    /// having written nothing, if there is no room for it.
    #[inline(always)]
    #[must_use]
    pub fn push<H: Header>(&mut self, header: &H, payload: &[u8], inline: bool) -> bool {
        if !(self.has_cell() || self.refresh() && self.has_cell()) {
            return false;
        }
        if inline && payload.len() <= INLINE - size_of::<H>() {
            self.publish(header, payload, 0);
            return true;
        }
        let Some(room) = self.reserve(payload.len()) else { return false };
        // SAFETY: `reserve` gave room for it.
        unsafe { core::ptr::copy_nonoverlapping(payload.as_ptr(), room, payload.len()) };
        self.publish(header, &[], payload.len() as u32);
        self.own_data_ahead(payload.len() as u32);
        true
    }

    /// As [`Writer::push`], for a payload that may be in pieces.
    ///
    /// # Panics
    /// If it is longer than [`max_payload`](super::Geometry::max_payload). An engine would offer it again for ever.
    #[inline]
    #[must_use]
    pub fn push_gathered<H: Header>(
        &mut self,
        header: &H,
        mut payload: SendBuffer,
        inline: bool,
    ) -> bool {
        if let Some(bytes) = payload.as_slice() {
            return self.push(header, bytes, inline) || self.refuse(bytes.len());
        }
        let length = payload.len();
        let has_cell = self.has_cell() || self.refresh() && self.has_cell();
        let Some(room) = has_cell.then(|| self.reserve(length)).flatten() else {
            return self.refuse(length);
        };
        // SAFETY: `reserve` gave room for it.
        payload.copy_to(&mut unsafe { ReceiveBuffer::new(room, length) });
        self.publish(header, &[], length as u32);
        true
    }

    /// As [`Writer::push_gathered`], with stores that bypass this core's cache. That is faster if the reader's core
    /// is far away, and slower if it is near.
    #[inline(never)]
    #[must_use]
    pub fn push_streamed<H: Header>(&mut self, header: &H, payload: SendBuffer) -> bool {
        let Some(base) = payload.contiguous() else {
            return self.push_gathered(header, payload, false);
        };
        let has_cell = self.has_cell() || self.refresh() && self.has_cell();
        let Some(room) = has_cell.then(|| self.reserve(payload.len())).flatten() else {
            return self.refuse(payload.len());
        };
        // SAFETY: `reserve` gave room for it, and it is readable by the cursor's contract.
        unsafe { stream(base, room, payload.len()) };
        self.publish(header, &[], payload.len() as u32);
        true
    }

    #[cold]
    fn refuse(&self, length: usize) -> bool {
        let most = self.ring.geometry.max_payload();
        assert!(
            length <= most,
            "a payload of {length} bytes can never fit a ring that takes {most}; make the ring larger, or the profile's packets smaller"
        );
        false
    }

    #[inline(always)]
    fn publish<H: Header>(&mut self, header: &H, payload: &[u8], back: u32) {
        const { assert!(size_of::<H>() <= INLINE && size_of::<H>().is_multiple_of(8)) };
        let cell = self.ring.cell(self.cells);
        let ahead = self.ring.cell(self.cells.wrapping_add(CELLS_AHEAD));
        self.cells = self.cells.wrapping_add(1);
        let mark =
            Mark { sequence: self.cells, front: (size_of::<H>() + payload.len()) as u32, back };
        let (header_words, payload_words) = cell.words.split_at(size_of::<H>() / 8);
        for (word, bytes) in header_words.iter().zip(header.as_bytes().as_chunks().0) {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        let (whole, tail) = payload.as_chunks();
        let store = |word: &AtomicU64, bytes| word.store(u64::from_ne_bytes(bytes), Relaxed);
        match whole {
            // The commonest case need not pay for setting a loop up.
            [only] => store(&payload_words[0], *only),
            _ => payload_words.iter().zip(whole).for_each(|(word, bytes)| store(word, *bytes)),
        }
        if !tail.is_empty() {
            payload_words[whole.len()].store(padded(tail), Relaxed);
        }
        // Release: a reader that sees the mark sees the words and the data before it.
        cell.mark.store(mark.pack(), Release);
        // The reader's cache still holds the cells of the last lap. Prefetching them for writing lets a
        // burst be written without waiting for each.
        prefetch::<true>(core::ptr::from_ref(ahead).cast());
    }

    /// Takes `length` bytes of the data area that the reader is done with.
    #[inline(always)]
    fn reserve(&mut self, length: usize) -> Option<*mut u8> {
        let geometry = self.ring.geometry;
        if length > geometry.max_payload() {
            return None;
        }
        let (start, end) = geometry.place(self.data, length as u32);
        let fits = |writer: &Self| end.wrapping_sub(writer.data_freed) <= geometry.data;
        if !(fits(self) || self.refresh() && fits(self)) {
            return None;
        }
        self.data = end;
        Some(self.ring.data(start))
    }

    /// As for the cells: having used `length` bytes of the data area, prefetches as many further on.
    #[inline]
    fn own_data_ahead(&self, length: u32) {
        let end = self.data.wrapping_add((2 * length.next_multiple_of(LINE)).max(DATA_AHEAD));
        if length <= MOST_OWNED && end.wrapping_sub(self.data_freed) <= self.ring.geometry.data {
            let start = end.wrapping_sub(length.next_multiple_of(LINE));
            // Past the area's end a prefetch is wasted, and harmless.
            let (first, lines) = (self.ring.data(start), length.div_ceil(LINE) as usize);
            let line = |at: usize| prefetch::<true>(first.wrapping_add(at * LINE as usize));
            for four in 0..lines / 4 {
                (4 * four..4 * four + 4).for_each(line);
            }
            (lines - lines % 4..lines).for_each(line);
        }
    }

    #[inline]
    fn has_cell(&self) -> bool {
        self.cells.wrapping_sub(self.cells_freed) < self.ring.geometry.cells
    }

    /// Reads the reader's progress, and says whether it has made any.
    #[cold]
    fn refresh(&mut self) -> bool {
        // Acquire: the reader has finished with whatever it reports as consumed.
        let consumed = self.ring.control.consumed.0.load(Acquire);
        let before = self.cells_freed;
        (self.cells_freed, self.data_freed) = (consumed as u32, (consumed >> 32) as u32);
        self.cells_freed != before
    }
}

/// Fewer than eight bytes as a word. It is built in a register: reading back a word that was stored
/// in parts would wait for every earlier store, the last packet's too, to reach the cache.
#[inline(always)]
fn padded(bytes: &[u8]) -> u64 {
    let word = match (bytes.first_chunk(), bytes.last_chunk()) {
        (Some(&first), Some(&last)) => {
            u64::from(u32::from_le_bytes(first))
                | u64::from(u32::from_le_bytes(last)) << (8 * (bytes.len() - 4))
        }
        _ => bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
    };
    word.to_le()
}
