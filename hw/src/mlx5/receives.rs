//! Posts receives. A queue pair's own queue is used in order. A shared one is a linked list, as its
//! entries complete in any order.

use super::bus::{Record, stores_to_card};
use crate::Slice;
use crate::abi::*;
use alloc::boxed::Box;
use alloc::vec;

#[derive(Clone, Copy)]
struct Entry {
    /// Whose buffer it holds, while the card has it.
    slot: Option<u16>,
    next: u16,
}

/// A receive queue, of one buffer for each entry.
pub struct ReceiveRing {
    base: *mut u8,
    stride: usize,
    record: *const Record,
    entries: Box<[Entry]>,
    /// The next entry to post, and how many have been.
    head: u16,
    posted: u16,
    /// The last entry of a shared queue's list, which is never posted.
    tail: Option<u16>,
}

impl ReceiveRing {
    /// # Safety
    /// The queue must be new, and stay valid.
    pub unsafe fn own(qp: &mlx5dv_qp) -> ReceiveRing {
        let record = qp.dbrec.wrapping_add(MLX5_RCV_DBR);
        Self::new(qp.rq_buf, qp.rq_stride, record, qp.rq_count as usize, None)
    }

    /// # Safety
    /// The queue must be new, and stay valid. `libmlx5` has linked its entries in order.
    pub unsafe fn shared(srq: &mlx5dv_srq) -> ReceiveRing {
        Self::new(srq.buf, srq.stride, srq.dbrec, srq.tail as usize + 1, Some(srq.tail as u16))
    }

    fn new(
        base: *mut u8,
        stride: u32,
        record: *mut u32,
        count: usize,
        tail: Option<u16>,
    ) -> ReceiveRing {
        let mut entries = vec![Entry { slot: None, next: 0 }; count].into_boxed_slice();
        (1..).zip(&mut entries).for_each(|(next, entry)| entry.next = (next % count) as u16);
        ReceiveRing {
            base,
            stride: stride as usize,
            record: record.cast(),
            entries,
            head: 0,
            posted: 0,
            tail,
        }
    }

    #[inline(always)]
    fn entry(&self, index: u16) -> *mut u8 {
        self.base.wrapping_add(usize::from(index) * self.stride)
    }

    /// Posts as many of the buffers as there is room for, with one doorbell, and returns how many.
    ///
    /// # Safety
    /// The card may write to each until its completion has been polled.
    #[inline]
    pub unsafe fn post(&mut self, buffers: impl Iterator<Item = (u16, Slice)>) -> usize {
        let (before, skip) =
            (self.posted, self.tail.map_or(0, |_| size_of::<mlx5_wqe_srq_next_seg>()));
        for (slot, buffer) in buffers {
            let (index, segment) =
                (self.head, self.entry(self.head).wrapping_add(skip).cast::<mlx5_wqe_data_seg>());
            let free = |entry: &&mut Entry| entry.slot.is_none() && Some(index) != self.tail;
            let Some(entry) = self.entries.get_mut(usize::from(index)).filter(free) else { break };
            (entry.slot, self.head, self.posted) =
                (Some(slot), entry.next, self.posted.wrapping_add(1));
            // SAFETY: the entry is ours, and has room for a second segment if one is written.
            unsafe {
                segment.write(buffer.into());
                if self.stride > skip + size_of::<mlx5_wqe_data_seg>() {
                    segment
                        .add(1)
                        .write(Slice { key: MLX5_INVALID_LKEY, ..Slice::default() }.into());
                }
            }
        }
        // The card must see the entries before the count that covers them.
        stores_to_card();
        // SAFETY: the constructors' contract.
        unsafe { &*self.record }.set(u32::from(self.posted).to_be());
        self.posted.wrapping_sub(before).into()
    }

    /// The slot of the receive that has completed with this mark. `None` if none is posted there.
    ///
    /// # Safety
    /// The mark must be from a completion of this queue, or else the card may write to a slot twice.
    #[inline]
    pub unsafe fn take(&mut self, mark: u16) -> Option<u16> {
        let Some(tail) = self.tail else {
            let mask = self.entries.len().wrapping_sub(1);
            return self.entries.get_mut(usize::from(mark) & mask)?.slot.take();
        };
        let slot = self.entries.get_mut(usize::from(mark))?.slot.take()?;
        (self.entries[usize::from(tail)].next, self.tail) = (mark, Some(mark));
        // SAFETY: the card does not read the last entry.
        unsafe { (*self.entry(tail).cast::<mlx5_wqe_srq_next_seg>()).next_wqe_index = mark.into() };
        Some(slot)
    }
}
