//! Walks a buffer of any layout.

use super::copy::{Foreign, copy};
use core::ptr::{self, NonNull};
use smart_default::SmartDefault;

/// One piece of a vectored buffer, laid out as POSIX's `iovec`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Segment {
    /// The first byte.
    pub base: *mut u8,
    /// How many bytes.
    pub length: usize,
}

/// Data that is not in memory as its bytes: they are made, or taken, a piece at a time.
pub trait Packer {
    /// The `length` bytes from `offset` on, which stay as they are until the next call. `None` if
    /// they cannot be had. Pieces are asked for in order, but the last one may be asked for again.
    fn pack(&self, offset: usize, length: usize) -> Option<SendBuffer>;

    /// Takes the bytes that belong at `offset`. Pieces come in order, and may end anywhere.
    fn unpack(&self, offset: usize, bytes: Foreign<'_>);
}

/// The most bytes that a [`Packer`] is asked for at once.
pub const PACKED_PIECE: usize = 32 << 10;

/// The part of a buffer that has not been consumed yet. `WRITABLE` tells a receive's buffer from
/// a send's.
#[derive(Clone, Copy, Debug, SmartDefault)]
pub struct Cursor<const WRITABLE: bool> {
    /// For a packer, the offset.
    #[default(NonNull::dangling().as_ptr())]
    at: *mut u8,
    /// Bytes left in the piece that `at` points into; never more than `left`.
    run: usize,
    left: usize,
    /// With its lowest bit set, it leads to a packer.
    next: *const Segment,
}

/// Bytes to send.
pub type SendBuffer = Cursor<false>;
/// Room to receive into.
pub type ReceiveBuffer = Cursor<true>;

impl<const WRITABLE: bool> Cursor<WRITABLE> {
    /// No bytes.
    pub const EMPTY: Self =
        Cursor { at: NonNull::dangling().as_ptr(), run: 0, left: 0, next: ptr::null() };

    /// `length` bytes from `base`.
    ///
    /// # Safety
    /// For as long as this value or a copy is in use, the bytes must stay valid and nothing else
    /// may write them, nor read those of a [`ReceiveBuffer`]. An engine uses a buffer until the
    /// operation that was given it has ended.
    #[inline]
    pub const unsafe fn new(base: *const u8, length: usize) -> Self {
        Cursor { at: base.cast_mut(), run: length, left: length, next: ptr::null() }
    }

    /// The segments, end to end. `None` if their total length overflows.
    ///
    /// # Safety
    /// As [`Cursor::new`], for every segment and for the list itself.
    pub unsafe fn vectored(segments: &[Segment]) -> Option<Self> {
        let left = segments.iter().try_fold(0usize, |sum, piece| sum.checked_add(piece.length))?;
        Some(match segments {
            [only] => Cursor { at: only.base, run: left, left, next: ptr::null() },
            _ => Cursor { left, next: segments.as_ptr(), ..Self::EMPTY },
        })
    }

    /// `length` bytes that go through a packer. Only an engine can use such a buffer.
    ///
    /// # Safety
    /// The packer, and the pointer to it, must stay valid for as long as this value or a copy is
    /// in use. It must not unwind.
    pub unsafe fn packed(packer: &*const dyn Packer, length: usize) -> Self {
        let next = ptr::from_ref(packer).map_addr(|address| address | 1).cast();
        Cursor { at: ptr::null_mut(), run: 0, left: length, next }
    }

    #[inline]
    pub(crate) fn packer(&self) -> Option<&dyn Packer> {
        let packer = self.next.map_addr(|address| address & !1).cast::<*const dyn Packer>();
        // SAFETY: the contract of `packed`.
        (self.next.addr() & 1 == 1).then(|| unsafe { &**packer })
    }

    /// How many bytes are left.
    #[inline]
    pub fn len(&self) -> usize {
        self.left
    }

    /// Whether no byte is left.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.left == 0
    }

    /// The address of the remaining bytes, if they are in one piece.
    #[inline]
    pub fn contiguous(&self) -> Option<*mut u8> {
        (self.run == self.left).then_some(self.at)
    }

    /// The address of the segment list and how many of its entries hold the remaining bytes, if
    /// the cursor stands between two segments.
    pub fn segments(&self) -> Option<(*const Segment, usize)> {
        if self.run != 0 || self.packer().is_some() {
            return None;
        }
        let (mut count, mut covered) = (0, 0);
        while covered < self.left {
            // SAFETY: the segments from `next` on hold at least `left` bytes.
            covered += unsafe { (*self.next.add(count)).length };
            count += 1;
        }
        Some((self.next, count))
    }

    /// The first `length` bytes, or all if there are fewer.
    #[inline]
    #[must_use]
    pub fn first(mut self, length: usize) -> Self {
        self.left = self.left.min(length);
        self.run = self.run.min(length);
        self
    }

    /// What follows the first `length` bytes.
    #[inline]
    #[must_use]
    pub fn after(mut self, mut length: usize) -> Self {
        if self.packer().is_some() {
            length = length.min(self.left);
            return Cursor { at: self.at.wrapping_add(length), left: self.left - length, ..self };
        }
        while length > 0 && !self.is_empty() {
            length -= self.piece(length).length;
        }
        self
    }

    /// Consumes the next contiguous piece, of at most `most` bytes. It is empty only at the end.
    #[inline]
    pub fn piece(&mut self, most: usize) -> Segment {
        while self.run == 0 && self.left > 0 {
            if self.packer().is_some() {
                // It has no memory to point to.
                *self = Self::EMPTY;
                break;
            }
            // SAFETY: the segments from `next` on hold at least `left` bytes, so there is one.
            let segment = unsafe { self.next.read() };
            self.next = self.next.wrapping_add(1);
            (self.at, self.run) = (segment.base, segment.length.min(self.left));
        }
        let piece = Segment { base: self.at, length: self.run.min(most) };
        self.at = self.at.wrapping_add(piece.length);
        self.run -= piece.length;
        self.left -= piece.length;
        piece
    }
}

impl SendBuffer {
    /// The remaining bytes, if they are in one piece.
    #[inline]
    pub fn as_slice(&self) -> Option<&[u8]> {
        match self.left {
            0 => Some(&[]),
            // SAFETY: by the cursor's contract they are readable and unchanging while it is in use.
            _ => self
                .contiguous()
                .map(|base| unsafe { core::slice::from_raw_parts(base, self.left) }),
        }
    }

    /// The first `length` bytes, or fewer, as memory. `None` if a packer fails.
    #[inline]
    pub(crate) fn staged(self, length: usize) -> Option<SendBuffer> {
        let Some(packer) = self.packer() else { return Some(self.first(length)) };
        let length = length.min(self.left).min(PACKED_PIECE);
        packer
            .pack(self.at.addr(), length)
            .filter(|piece| piece.len() == length && piece.packer().is_none())
    }

    /// Copies as many bytes as both have into `room`, and consumes them on both sides.
    #[inline]
    pub fn copy_to(&mut self, room: &mut ReceiveBuffer) {
        while !self.is_empty() && !room.is_empty() {
            let piece = self.piece(room.len());
            // SAFETY: the piece is readable by the cursor's contract.
            room.fill(unsafe { Foreign::new(piece.base, piece.length) });
        }
    }

    /// Copies as many bytes as fit into `room`. Unlike [`Cursor::copy_to`] it takes them from a
    /// packer too, and returns `false` if that fails.
    #[inline(always)]
    pub fn deliver(mut self, mut room: ReceiveBuffer) -> bool {
        if let Some(base) = self.contiguous() {
            // SAFETY: the bytes are readable by the cursor's contract.
            room.fill(unsafe { Foreign::new(base, self.left) });
            return true;
        }
        while !self.is_empty() && !room.is_empty() {
            let Some(mut piece) = self.staged(room.len()) else { return false };
            self = self.after(piece.len());
            piece.copy_to(&mut room);
        }
        true
    }

    /// Copies the first bytes into `room`, and returns how many.
    #[inline]
    pub fn read(mut self, room: &mut [u8]) -> usize {
        let length = self.len().min(room.len());
        // SAFETY: `room` is borrowed exclusively for as long as the cursor lives.
        self.copy_to(&mut unsafe { ReceiveBuffer::new(room.as_mut_ptr(), length) });
        length
    }
}

impl ReceiveBuffer {
    /// Copies in as much of `bytes` as fits.
    #[inline(always)]
    pub fn fill(&mut self, bytes: Foreign<'_>) {
        if bytes.length > self.run {
            return self.fill_pieces(bytes);
        }
        // SAFETY: `bytes` is readable, and the current piece is writable and long enough.
        unsafe { copy(bytes.base, self.at, bytes.length) };
        self.at = self.at.wrapping_add(bytes.length);
        self.run -= bytes.length;
        self.left -= bytes.length;
    }

    #[cold]
    fn fill_pieces(&mut self, mut bytes: Foreign<'_>) {
        if let Some(packer) = self.packer() {
            packer.unpack(self.at.addr(), bytes.first(self.left));
            return *self = self.after(bytes.len());
        }
        while !bytes.is_empty() && !self.is_empty() {
            let piece = self.piece(bytes.length);
            // SAFETY: the piece is writable, and no longer than `bytes`.
            unsafe { copy(bytes.base, piece.base, piece.length) };
            bytes = bytes.after(piece.length);
        }
    }

    /// The same bytes, to be read.
    #[inline]
    pub(crate) fn as_source(self) -> SendBuffer {
        Cursor { at: self.at, run: self.run, left: self.left, next: self.next }
    }

    /// Lets one field hold either kind of buffer.
    ///
    /// # Safety
    /// The result must never be written through.
    #[inline]
    pub(crate) unsafe fn holding(data: SendBuffer) -> Self {
        Cursor { at: data.at, run: data.run, left: data.left, next: data.next }
    }
}
