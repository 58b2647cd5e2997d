//! Posts work entries through the card's own library.

use crate::abi::*;
use crate::{Data, Operation, Order, Remote, Slice, Work};
use core::ptr::null_mut;

/// The most pieces of an entry's data.
pub(super) const PIECES: usize = 3;

/// The pieces that are not empty as the library takes them, and their number.
#[inline(always)]
pub(super) fn piece_list(pieces: impl IntoIterator<Item = Slice>) -> ([ibv_sge; PIECES], i32) {
    let (mut list, mut count) = ([ibv_sge::default(); PIECES], 0);
    for Slice { address: addr, length, key: lkey } in pieces {
        if length > 0 && count < PIECES {
            (list[count], count) = (ibv_sge { addr, length, lkey }, count + 1);
        }
    }
    (list, count as i32)
}

/// A send queue. Its marks count entries.
pub(super) struct Posting {
    raw: *mut ibv_qp,
    head: u16,
    limit: u16,
    depth: u16,
}

impl Posting {
    pub fn new(raw: *mut ibv_qp, depth: u16) -> Posting {
        Posting { raw, head: 0, limit: depth, depth }
    }

    /// # Safety
    /// As [`QueuePair::post`](super::QueuePair::post).
    #[inline(always)]
    pub unsafe fn post(&mut self, work: &Work<'_>) -> Option<u16> {
        if self.head == self.limit {
            return None;
        }
        let (mut list, num_sge) = match work.data {
            Data::Inline(pieces) => piece_list(pieces.iter().map(|piece| Slice {
                address: piece.as_ptr().expose_provenance() as u64,
                length: piece.len() as u32,
                key: 0,
            })),
            Data::Registered(slice) => piece_list([slice]),
            Data::Gathered(slices) => piece_list(*slices),
        };
        let (wr_id, sg_list) = (self.head.into(), list.as_mut_ptr());
        let mut request = ibv_send_wr { wr_id, sg_list, num_sge, ..Default::default() };
        let fence = match work.order {
            Order::Relaxed => 0,
            Order::Fence => IBV_SEND_FENCE,
            Order::Strong | Order::Jobs => return None,
        };
        let inline = if let Data::Inline(_) = work.data { IBV_SEND_INLINE } else { 0 };
        request.send_flags = (u32::from(work.signal) * IBV_SEND_SIGNALED) | fence | inline;
        let rdma =
            |Remote { address, key }| Operands { rdma: Rdma { remote_addr: address, rkey: key } };
        let atomic = |Remote { address, key }, compare_add, swap| Operands {
            atomic: AtomicOperands { remote_addr: address, compare_add, swap, rkey: key },
        };
        (request.opcode, request.wr) = match (work.operation, work.to) {
            (Operation::Send, None) => (IBV_WR_SEND, request.wr),
            (Operation::Send, Some(to)) => (IBV_WR_SEND, Operands { ud: to.datagram }),
            (Operation::Write(remote), _) => (IBV_WR_RDMA_WRITE, rdma(remote)),
            (Operation::WriteWithImmediate(remote, immediate), _) => {
                request.imm_data = immediate.to_be();
                (IBV_WR_RDMA_WRITE_WITH_IMM, rdma(remote))
            }
            (Operation::Read(remote), _) => (IBV_WR_RDMA_READ, rdma(remote)),
            (Operation::FetchAdd(remote, addend), _) => {
                (IBV_WR_ATOMIC_FETCH_AND_ADD, atomic(remote, addend, 0))
            }
            (Operation::CompareSwap(remote, expected, new), _) => {
                (IBV_WR_ATOMIC_CMP_AND_SWP, atomic(remote, expected, new))
            }
        };
        let qp = self.raw;
        // SAFETY: the queue pair is valid. The rest is the caller's contract.
        if unsafe { (*(*qp).context).post_send?(qp.cast(), &mut request, &mut null_mut()) } != 0 {
            return None;
        }
        self.head = self.head.wrapping_add(1);
        Some(request.wr_id as u16)
    }

    #[inline(always)]
    pub fn retire(&mut self, mark: u16) {
        self.limit = mark.wrapping_add(1).wrapping_add(self.depth);
    }
}
