//! The processor's copies and prefetches.

use core::marker::PhantomData;
use core::mem::MaybeUninit;
use core::ptr::{self, NonNull};

/// `ptr::copy`, without the call for the sizes of a word or two.
///
/// # Safety
/// As [`ptr::copy`].
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, length: usize) {
    /// Copies the first and the last `T`, which cover `length` bytes between them.
    unsafe fn ends<T>(from: *const u8, to: *mut u8, length: usize) {
        let last = length - size_of::<T>();
        // SAFETY: both lie within the caller's `length` bytes.
        unsafe {
            let pair =
                (from.cast::<T>().read_unaligned(), from.add(last).cast::<T>().read_unaligned());
            to.cast::<T>().write_unaligned(pair.0);
            to.add(last).cast::<T>().write_unaligned(pair.1);
        }
    }
    // SAFETY: the caller's contract, and each arm's range is at least its word's size.
    unsafe {
        match length {
            0 => {}
            4..8 => ends::<MaybeUninit<u32>>(from, to, length),
            8..=16 => ends::<MaybeUninit<u64>>(from, to, length),
            _ => ptr::copy(from, to, length),
        }
    }
}

/// Whether this processor has stores that bypass its cache. Without them a streamed copy is an ordinary one.
pub const CAN_STREAM: bool = cfg!(all(target_arch = "x86_64", not(miri)));

/// Copies with stores that bypass the cache, so that a distant reader fetches the lines from memory, and not from
/// this core. They are ordered as ordinary stores are by the time that it returns.
///
/// # Safety
/// As [`ptr::copy_nonoverlapping`].
#[inline]
pub(crate) unsafe fn stream(from: *const u8, to: *mut u8, length: usize) {
    // A line that is streamed only in part has to be read first.
    let start = (to.addr().wrapping_neg() % 64).min(length);
    let end = if CAN_STREAM { length - (length - start) % 64 } else { start };
    // SAFETY: the caller's contract. The three parts make up the length, and the middle one is aligned.
    unsafe {
        copy(from, to, start);
        copy(from.add(end), to.add(end), length - end);
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        if start < end {
            // In assembly, as the bytes may be uninitialised, and as no other store may come before the fence.
            core::arch::asm!(
                "2:",
                "movups {a}, [{from} + {at}]",
                "movups {b}, [{from} + {at} + 16]",
                "movups {c}, [{from} + {at} + 32]",
                "movups {d}, [{from} + {at} + 48]",
                "movntps [{to} + {at}], {a}",
                "movntps [{to} + {at} + 16], {b}",
                "movntps [{to} + {at} + 32], {c}",
                "movntps [{to} + {at} + 48], {d}",
                "add {at}, 64",
                "cmp {at}, {end}",
                "jb 2b",
                // A release store does not order streamed ones.
                "sfence",
                from = in(reg) from, to = in(reg) to, end = in(reg) end, at = inout(reg) start => _,
                a = out(xmm_reg) _, b = out(xmm_reg) _, c = out(xmm_reg) _, d = out(xmm_reg) _,
                options(nostack),
            );
        }
    }
}

/// Copies `shared` out to `to` and refills it from `next`, a cache line at a time, so that each line
/// crosses between two cores once and not twice. Each of the two has its address and its length.
///
/// # Safety
/// All must be valid for their lengths, and `shared` for that of `to`, which is no less than `next`'s.
pub(crate) unsafe fn trade(shared: *mut u8, to: (*mut u8, usize), next: (*const u8, usize)) {
    type CacheLine = MaybeUninit<[u8; 64]>;
    let done = next.1 - next.1 % size_of::<CacheLine>();
    // SAFETY: the caller's contract; the lines and the rests make up the lengths.
    unsafe {
        for at in (0..done).step_by(size_of::<CacheLine>()) {
            let line = shared.add(at).cast::<CacheLine>();
            to.0.add(at).cast::<CacheLine>().write(line.read());
            line.write(next.0.add(at).cast::<CacheLine>().read());
        }
        ptr::copy(shared.add(done), to.0.add(done), to.1 - done);
        ptr::copy(next.0.add(done), shared.add(done), next.1 - done);
    }
}

/// Bytes that a peer may be changing. They can be copied out, and never referred to or parsed in
/// place, so a misbehaving peer can garble only its own message.
#[derive(Clone, Copy, Debug)]
pub struct Foreign<'a> {
    pub(super) base: *const u8,
    pub(super) length: usize,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> Foreign<'a> {
    /// No bytes.
    pub const EMPTY: Foreign<'static> =
        Foreign { base: NonNull::dangling().as_ptr(), length: 0, borrow: PhantomData };

    /// # Safety
    /// The bytes must stay readable for `'a`.
    #[inline]
    pub const unsafe fn new(base: *const u8, length: usize) -> Self {
        Foreign { base, length, borrow: PhantomData }
    }

    /// How many bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// The first `length` bytes, or all if there are fewer.
    #[inline]
    #[must_use]
    pub fn first(self, length: usize) -> Self {
        Foreign { length: self.length.min(length), ..self }
    }

    /// What follows the first `length` bytes.
    #[inline]
    #[must_use]
    pub fn after(self, length: usize) -> Self {
        let length = length.min(self.length);
        Foreign { base: self.base.wrapping_add(length), length: self.length - length, ..self }
    }

    /// Copies the first bytes into `room`, and returns how many.
    #[inline]
    pub fn read(self, room: &mut [u8]) -> usize {
        let length = self.length.min(room.len());
        // SAFETY: both sides have `length` bytes.
        unsafe { copy(self.base, room.as_mut_ptr(), length) };
        length
    }
}

impl<'a> From<&'a [u8]> for Foreign<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Foreign { base: bytes.as_ptr(), length: bytes.len(), borrow: PhantomData }
    }
}

/// Asks for a cache line to be fetched, for writing if `WRITE`. Any address is harmless.
#[inline(always)]
pub(crate) fn prefetch<const WRITE: bool>(address: *const u8) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: a prefetch never faults and changes nothing that the program can see.
    unsafe {
        use core::arch::asm;
        if WRITE {
            asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        } else {
            asm!("prefetcht0 [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        }
    }
    let _ = address;
}

/// The most bytes that are worth fetching again and again while their writer is awaited.
pub(crate) const MOST_WATCHED: usize = 256;

/// As [`prefetch`], for each line of `length` bytes that start with one.
#[inline(always)]
pub(crate) fn prefetch_lines<const WRITE: bool>(start: *const u8, length: usize) {
    (0..length).step_by(64).for_each(|at| prefetch::<WRITE>(start.wrapping_add(at)));
}
