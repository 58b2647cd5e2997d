//! Writes work entries. An entry is a run of 16-byte segments in 64-byte blocks, and may wrap around
//! the queue's end between any two blocks.

use super::Doorbell;
use crate::abi::*;
use crate::{Data, Operation, Remote, Slice, Work};
use core::ptr;
use zerocopy::{Immutable, IntoBytes};

const SEGMENT: usize = 16;
const BLOCK: usize = MLX5_SEND_WQE_BB;
const LEAD: usize = size_of::<mlx5_wqe_inl_data_seg>();

/// The most inline data in a send of one block, on RC.
pub const SHORT: usize = BLOCK - SEGMENT - LEAD;

/// A send queue.
pub struct SendRing {
    base: *mut u8,
    /// One less than its size in bytes.
    mask: usize,
    /// In blocks: where the next entry goes, and where it may reach to.
    head: u16,
    limit: u16,
    blocks: u16,
    /// The queue pair's number, as it stands in each entry.
    qpn: u32,
    doorbell: Doorbell,
}

impl SendRing {
    /// # Safety
    /// `base` must stay valid for `blocks` blocks, a power of two of at most 2^15, and be aligned to one.
    pub unsafe fn new(base: *mut u8, blocks: u16, qp: u32, doorbell: Doorbell) -> SendRing {
        let mask = usize::from(blocks) * BLOCK - 1;
        SendRing { base, mask, head: 0, limit: blocks, blocks, qpn: qp << 8, doorbell }
    }

    /// Posts an entry, and returns the mark that its completion will have. `None` if there is no room.
    ///
    /// # Safety
    /// Registered data must be left to the card until the entry has completed, and inline data must fit
    /// the card's longest entry. A destination is given exactly if the queue pair is UD or DC.
    #[inline(always)]
    pub unsafe fn post(&mut self, work: &Work<'_>) -> Option<u16> {
        let mut immediate = 0;
        let (opcode, remote, operands) = match work.operation {
            Operation::Send => (MLX5_OPCODE_SEND, None, None),
            Operation::Write(remote) => (MLX5_OPCODE_RDMA_WRITE, Some(remote), None),
            Operation::WriteWithImmediate(remote, number) => {
                immediate = number;
                (MLX5_OPCODE_RDMA_WRITE_IMM, Some(remote), None)
            }
            Operation::Read(remote) => (MLX5_OPCODE_RDMA_READ, Some(remote), None),
            Operation::FetchAdd(remote, addend) => {
                (MLX5_OPCODE_ATOMIC_FA, Some(remote), Some((addend, 0)))
            }
            Operation::CompareSwap(remote, expected, new) => {
                (MLX5_OPCODE_ATOMIC_CS, Some(remote), Some((new, expected)))
            }
        };
        let length = match work.data {
            Data::Inline(pieces) => pieces.iter().map(|piece| piece.len()).sum(),
            Data::Registered(slice) => slice.length as usize,
            Data::Gathered([first, second]) => first.length as usize + second.length as usize,
        };
        let data = match work.data {
            // In a data segment a length of zero would mean 2 GiB.
            _ if length == 0 => 0,
            Data::Inline(_) => (LEAD + length).div_ceil(SEGMENT),
            Data::Registered(_) => 1,
            Data::Gathered(_) => 2,
        };
        let segments = 1
            + work.to.map_or(0, |to| if to.is_extended() { 3 } else { 1 })
            + usize::from(remote.is_some())
            + usize::from(operands.is_some())
            + data;
        let flags = (u8::from(work.signal) * MLX5_WQE_CTRL_CQ_UPDATE) | work.order as u8;
        let mut at = self.begin(opcode, segments, flags, immediate)?;
        match work.to {
            Some(to) if to.is_extended() => self.put(&mut at, &to.vector),
            Some(to) => {
                let [front, _, _]: [[u8; SEGMENT]; 3] = zerocopy::transmute!(to.vector);
                self.put(&mut at, &front);
            }
            None => {}
        }
        if let Some(Remote { address, key }) = remote {
            let (raddr, rkey) = (address.into(), key.into());
            self.put(&mut at, &mlx5_wqe_raddr_seg { raddr, rkey, reserved: 0.into() });
        }
        if let Some((swap_add, compare)) = operands {
            let atomic = mlx5_wqe_atomic_seg { swap_add: swap_add.into(), compare: compare.into() };
            self.put(&mut at, &atomic);
        }
        match work.data {
            _ if length == 0 => {}
            Data::Inline(pieces) => {
                self.put(&mut at, &(length as u32 | MLX5_INLINE_SEG).to_be_bytes());
                pieces.iter().for_each(|piece| self.copy(&mut at, piece));
            }
            Data::Registered(slice) => self.put(&mut at, &mlx5_wqe_data_seg::from(slice)),
            Data::Gathered(slices) => {
                slices.iter().for_each(|&slice| self.put(&mut at, &mlx5_wqe_data_seg::from(slice)))
            }
        }
        Some(self.ring(segments))
    }

    /// A quicker [`SendRing::post`] of a send on RC, whose data is the first `length` of these `bytes`.
    ///
    /// # Safety
    /// The queue pair must be RC and take that much inline data. `length` must be from 1 to [`SHORT`].
    #[inline(always)]
    pub unsafe fn post_short(
        &mut self,
        bytes: &[u8; SHORT],
        length: usize,
        signal: bool,
    ) -> Option<u16> {
        // SAFETY: the caller's contract.
        unsafe { core::hint::assert_unchecked(length <= SHORT) };
        let segments = 2 + (LEAD + length - 1) / SEGMENT;
        let flags = u8::from(signal) * MLX5_WQE_CTRL_CQ_UPDATE;
        let block = self.begin(MLX5_OPCODE_SEND, segments, flags, 0)? - SEGMENT;
        // SAFETY: the block lies within the queue.
        unsafe {
            let lead = self.base.add((block & self.mask) + SEGMENT);
            lead.cast::<[u8; LEAD]>().write((length as u32 | MLX5_INLINE_SEG).to_be_bytes());
            lead.add(LEAD).cast::<[u8; SHORT]>().write(*bytes);
        }
        Some(self.ring(BLOCK / SEGMENT))
    }

    /// Writes the first segment of an entry if there is room for all, and returns where the second goes.
    #[inline(always)]
    pub(super) fn begin(
        &mut self,
        opcode: u8,
        segments: usize,
        fm_ce_se: u8,
        immediate: u32,
    ) -> Option<usize> {
        let mark = self.head;
        if usize::from(self.limit.wrapping_sub(mark)) * (BLOCK / SEGMENT) < segments {
            return None;
        }
        let mut at = usize::from(mark) * BLOCK;
        let control = mlx5_wqe_ctrl_seg {
            opmod_idx_opcode: (u32::from(mark) << 8 | u32::from(opcode)).into(),
            qpn_ds: (self.qpn | segments as u32).into(),
            fm_ce_se,
            imm: immediate.into(),
            ..Default::default()
        };
        self.put(&mut at, &control);
        Some(at)
    }

    /// Tells the card of the entry that has been written, and returns its mark.
    #[inline(always)]
    pub(super) fn ring(&mut self, segments: usize) -> u16 {
        let (mark, blocks) = (self.head, (segments * SEGMENT).div_ceil(BLOCK));
        let start = usize::from(mark) * BLOCK;
        self.head = mark.wrapping_add(blocks as u16);
        let (base, mask) = (self.base, self.mask);
        // SAFETY: whoever wrote the entry has vouched for its memory. A block is aligned, and lies within the queue.
        unsafe {
            self.doorbell.ring(self.head, blocks, |number| {
                base.add((start + number * BLOCK) & mask).cast::<[u64; 8]>().read()
            })
        };
        mark
    }

    /// Writes something that does not cross the end of a block.
    #[inline(always)]
    pub(super) fn put<T: IntoBytes + Immutable + Copy>(&mut self, at: &mut usize, value: &T) {
        // SAFETY: the block lies within the queue.
        unsafe { self.base.add(*at & self.mask).cast::<T>().write_unaligned(*value) };
        *at += size_of::<T>();
    }

    #[inline(always)]
    fn copy(&mut self, at: &mut usize, bytes: &[u8]) {
        let offset = *at & self.mask;
        *at += bytes.len();
        // SAFETY: the entry fits the queue, so what passes its end fits its start.
        unsafe {
            match bytes.split_at_checked(self.mask + 1 - offset) {
                None => {
                    ptr::copy_nonoverlapping(bytes.as_ptr(), self.base.add(offset), bytes.len())
                }
                Some((front, back)) => {
                    ptr::copy_nonoverlapping(front.as_ptr(), self.base.add(offset), front.len());
                    ptr::copy_nonoverlapping(back.as_ptr(), self.base, back.len());
                }
            }
        }
    }

    /// The entry with this mark has completed, so those before it may be overwritten. Its own blocks
    /// wait for the next completion, which saves keeping its size.
    ///
    /// # Safety
    /// `mark` must be that of its latest completion.
    #[inline(always)]
    pub unsafe fn retire(&mut self, mark: u16) {
        self.limit = mark.wrapping_add(self.blocks);
    }
}

impl From<Slice> for mlx5_wqe_data_seg {
    #[inline(always)]
    fn from(Slice { address, length, key }: Slice) -> Self {
        mlx5_wqe_data_seg { byte_count: length.into(), lkey: key.into(), addr: address.into() }
    }
}
