//! Posts receives. A queue pair's own queue is used in order. A shared one is a linked list, as its
//! entries complete in any order.

use super::bus::{Record, stores_to_card};
use crate::Slice;
use crate::abi::*;
use core::ops::DerefMut;

/// What a [`ReceiveRing`] keeps privately for one entry of its queue.
#[derive(Clone, Copy, Default)]
pub struct ReceiveEntry {
    /// Whose buffer it holds, while the card has it.
    slot: Option<u16>,
    next: u16,
}

/// A receive queue, of one buffer for each entry. `Table` is lent by the caller: a slice, or a box.
pub struct ReceiveRing<Table> {
    base: *mut u8,
    stride: usize,
    record: *const Record,
    entries: Table,
    /// The next entry to post, and how many have been.
    head: u16,
    posted: u16,
    /// The last entry of a shared queue's list, which is never posted.
    tail: Option<u16>,
}

impl<Table: DerefMut<Target = [ReceiveEntry]>> ReceiveRing<Table> {
    /// A queue pair's own queue. `lend` is told how many entries the table must have.
    ///
    /// # Safety
    /// The queue must be new, and stay valid. The table must have that length, and keep its entries.
    pub unsafe fn own(qp: &mlx5dv_qp, lend: impl FnOnce(usize) -> Table) -> Self {
        let record = qp.dbrec.wrapping_add(MLX5_RCV_DBR);
        Self::new(qp.rq_buf, qp.rq_stride as usize, record.cast(), lend(qp.rq_count as usize))
    }

    /// A shared queue.
    ///
    /// # Safety
    /// As [`ReceiveRing::own`]. The queue's entries must be linked in order, as `libmlx5` leaves them.
    pub unsafe fn shared(srq: &mlx5dv_srq, lend: impl FnOnce(usize) -> Table) -> Self {
        let entries = lend(srq.tail as usize + 1);
        let ring = Self::new(srq.buf, srq.stride as usize, srq.dbrec.cast(), entries);
        ReceiveRing { tail: Some(srq.tail as u16), ..ring }
    }

    fn new(base: *mut u8, stride: usize, record: *const Record, mut entries: Table) -> Self {
        for index in 0..entries.len() {
            entries[index] =
                ReceiveEntry { slot: None, next: ((index + 1) % entries.len()) as u16 };
        }
        ReceiveRing { base, stride, record, entries, head: 0, posted: 0, tail: None }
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
        // The stores below could change any field, as far as the compiler knows.
        let ReceiveRing { base, stride, tail, mut head, .. } = *self;
        let skip = tail.map_or(0, |_| size_of::<mlx5_wqe_srq_next_seg>());
        let (entries, mut count) = (&mut *self.entries, 0);
        for (slot, buffer) in buffers {
            let segment =
                base.wrapping_add(usize::from(head) * stride + skip).cast::<mlx5_wqe_data_seg>();
            let free = |entry: &&mut ReceiveEntry| entry.slot.is_none() && Some(head) != tail;
            let Some(entry) = entries.get_mut(usize::from(head)).filter(free) else { break };
            (entry.slot, head, count) = (Some(slot), entry.next, count + 1);
            // SAFETY: the entry is ours, and has room for a second segment if one is written.
            unsafe {
                segment.write(buffer.into());
                if stride > skip + size_of::<mlx5_wqe_data_seg>() {
                    segment.add(1).write(Slice::END.into());
                }
            }
        }
        (self.head, self.posted) = (head, self.posted.wrapping_add(count as u16));
        // The card must see the entries before the count that covers them.
        stores_to_card();
        // SAFETY: the constructors' contract.
        unsafe { &*self.record }.set(u32::from(self.posted).to_be());
        count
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
