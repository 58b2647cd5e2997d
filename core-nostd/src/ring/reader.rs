//! The end of a ring that packets come out of.

use super::{Control, INLINE, LINE, Mark, Ring};
use crate::memory::{Foreign, MOST_WATCHED, prefetch};
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use zerocopy::IntoBytes;

const CELLS_AHEAD: u32 = 4;

/// A cell claims a length that no writer would give it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the ring holds a packet of an impossible length")]
pub struct Corrupt;

/// Reads packets from a ring.
pub struct Reader<'a> {
    ring: Ring<'a>,
    cells: u32,
    data: u32,
    /// The length of the last packet's payload in the data area.
    last_back: u32,
    /// The progress that the writer has been told of.
    cells_reported: u32,
    data_reported: u32,
}

impl<'a> Reader<'a> {
    /// The reader of a ring that nothing has been read from.
    pub fn new(ring: Ring<'a>) -> Self {
        Reader { ring, cells: 0, data: 0, last_back: 0, cells_reported: 0, data_reported: 0 }
    }

    #[cfg(test)]
    pub(super) fn skip_to(&mut self, at: u32) {
        (self.cells, self.data, self.cells_reported, self.data_reported) = (at, at, at, at);
    }

    /// The ring's shared words.
    #[inline]
    pub fn control(&self) -> &'a Control {
        self.ring.control
    }

    /// How many packets have been consumed, wrapping around.
    pub fn count(&self) -> u32 {
        self.cells
    }

    /// Whether a packet is waiting.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        // If the next payload is as short as the last, watching its lines too brings them over
        // beside the mark, not after it.
        if (1..=MOST_WATCHED as u32).contains(&self.last_back) {
            for at in (0..self.last_back).step_by(LINE as usize) {
                prefetch::<false>(self.ring.data(self.data.wrapping_add(at)));
            }
        }
        let mark = Mark::unpack(self.ring.cell(self.cells).mark.load(Relaxed));
        mark.sequence == self.cells.wrapping_add(1)
    }

    /// Starts fetching the packets behind the next one. That pays only in a burst.
    #[inline]
    pub fn read_ahead(&self) {
        for ahead in 1..=CELLS_AHEAD {
            let cell = self.ring.cell(self.cells.wrapping_add(ahead));
            prefetch::<false>(core::ptr::from_ref(cell).cast());
        }
    }

    /// Shows `consume` the next packet, as a private copy of its front and a view of its back.
    /// The packet stays in the ring unless `consume` returns `true`. Returns whether one was taken.
    #[inline(always)]
    pub fn pop(
        &mut self,
        consume: impl FnOnce(&[u8], Foreign<'_>) -> bool,
    ) -> Result<bool, Corrupt> {
        let cell = self.ring.cell(self.cells);
        // Acquire: pairs with the writer's release of the mark.
        let mark = Mark::unpack(cell.mark.load(Acquire));
        if mark.sequence != self.cells.wrapping_add(1) {
            return Ok(false);
        }
        if mark.front as usize > INLINE {
            return Err(Corrupt);
        }
        let words: [u64; INLINE / 8] = core::array::from_fn(|i| cell.words[i].load(Relaxed));
        let (mut back, mut end) = (Foreign::EMPTY, self.data);
        if mark.back > 0 {
            if mark.back as usize > self.ring.geometry.max_payload() {
                return Err(Corrupt);
            }
            let start;
            (start, end) = self.ring.geometry.place(self.data, mark.back);
            // SAFETY: `place` keeps the payload inside the data area.
            back = unsafe { Foreign::new(self.ring.data(start), mark.back as usize) };
        }
        if !consume(&words.as_bytes()[..mark.front as usize], back) {
            return Ok(false);
        }
        (self.cells, self.data) = (mark.sequence, end);
        self.last_back = mark.back;
        Ok(true)
    }

    /// Gives consumed room back once there is a quarter of the ring to give, so that the writer's
    /// view of this word stays cached. Call it after popping; if it returns `true`, ring the
    /// writer's bell.
    #[inline(always)]
    #[must_use]
    pub fn release(&mut self) -> bool {
        let geometry = self.ring.geometry;
        if self.cells.wrapping_sub(self.cells_reported) <= geometry.cells / 4
            && self.data.wrapping_sub(self.data_reported) < geometry.data / 4
        {
            return false;
        }
        (self.cells_reported, self.data_reported) = (self.cells, self.data);
        let consumed = u64::from(self.data) << 32 | u64::from(self.cells);
        // Release: our reads of the room happen before the writer fills it again.
        self.ring.control.consumed.0.store(consumed, Release);
        true
    }
}
