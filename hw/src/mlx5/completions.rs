//! Reads completion entries. The card flips an entry's owner bit on each lap of the queue.

use super::bus::{Record, Register, flush_stores, loads_from_card};
use crate::abi::*;
use crate::{Completion, Failure};
use zerocopy::FromBytes;

const ENTRY: usize = size_of::<mlx5_cqe64>();

/// A completion queue.
pub struct CompletionRing {
    /// An entry of 128 bytes has the entry proper in its second half.
    cq: mlx5dv_cq,
    /// How many entries have been read. The first doorbell record has this count.
    consumed: u32,
    /// How many events have come. The card ignores a request that does not know of them all.
    events: u32,
}

/// What an entry of 64 or 128 bytes says, and the message itself if the card has put it there.
/// `None` if it is of a kind that Sinew's queues do not have, or cannot hold that message.
#[inline(always)]
pub fn decode(bytes: &[u8]) -> Option<(Completion, Option<&[u8]>)> {
    let (front, own) = bytes.split_at_checked(bytes.len().checked_sub(ENTRY)?)?;
    let entry = mlx5_cqe64::ref_from_bytes(own).ok()?;
    let mut completion = Completion {
        qp: entry.sop_drop_qpn.get() & 0xff_ffff,
        is_receive: false,
        mark: entry.wqe_counter.get(),
        length: 0,
        immediate: entry.imm_inval_pkey.get(),
        outcome: Ok(()),
    };
    match entry.op_own >> 4 {
        MLX5_CQE_REQ => Some((completion, None)),
        MLX5_CQE_RESP_WR_IMM..=MLX5_CQE_RESP_SEND_INV => {
            (completion.is_receive, completion.length) = (true, entry.byte_cnt.get());
            let room = match entry.op_own & (MLX5_INLINE_SCATTER_32 | MLX5_INLINE_SCATTER_64) {
                0 => return Some((completion, None)),
                MLX5_INLINE_SCATTER_32 => &own[..32],
                MLX5_INLINE_SCATTER_64 => front,
                // Both together mark a compressed entry.
                _ => return None,
            };
            Some((completion, Some(room.get(..completion.length as usize)?)))
        }
        kind @ (MLX5_CQE_REQ_ERR | MLX5_CQE_RESP_ERR) => {
            completion.is_receive = kind == MLX5_CQE_RESP_ERR;
            completion.outcome =
                Err(Failure::from_syndrome(mlx5_err_cqe::ref_from_bytes(own).ok()?.syndrome));
            Some((completion, None))
        }
        _ => None,
    }
}

impl CompletionRing {
    /// # Safety
    /// The queue must be new and stay valid, with a power of two of entries of 64 or 128 bytes.
    pub unsafe fn new(cq: &mlx5dv_cq) -> CompletionRing {
        CompletionRing { cq: *cq, consumed: 0, events: 0 }
    }

    /// The entry that comes next.
    #[inline(always)]
    fn next(&self) -> *mut u8 {
        let place = (self.consumed & (self.cq.cqe_cnt - 1)) as usize;
        self.cq.buf.wrapping_add(place * self.cq.cqe_size as usize)
    }

    /// Whether the card has written an entry that has not been polled.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        // SAFETY: it lies within the queue.
        let op_own = unsafe { self.next().add(self.cq.cqe_size as usize - 1).read_volatile() };
        (op_own & MLX5_CQE_OWNER_MASK != 0) == (self.consumed & self.cq.cqe_cnt != 0)
            && op_own >> 4 != MLX5_CQE_INVALID
    }

    /// The next completion, as [`decode`] gives it. An entry that it refuses is passed over.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<(Completion, Option<&[u8]>)> {
        loop {
            if !self.is_ready() {
                return None;
            }
            let (index, entry, stride) = (self.consumed, self.next(), self.cq.cqe_size as usize);
            // The rest of the entry, and the data that it is about, must not be read before that byte.
            loads_from_card();
            self.consumed = index.wrapping_add(1);
            // SAFETY: the contract of `new`. The card is given back only the entries before this
            // one, so it stays as it is for as long as it is borrowed.
            let bytes = unsafe {
                (*self.cq.dbrec.cast::<Record>()).set((index & 0xff_ffff).to_be());
                core::hint::assert_unchecked(stride >= ENTRY);
                core::slice::from_raw_parts(entry, stride)
            };
            if let Some(found) = decode(bytes) {
                return Some(found);
            }
        }
    }

    /// Asks for an event when there is an entry that has not been polled.
    pub fn arm(&mut self) {
        let request = (self.events & 3) << 28 | MLX5_CQ_DB_REQ_NOT | self.consumed & 0xff_ffff;
        // SAFETY: the contract of `new`. The second record has the request.
        let (record, register): (&Record, &Register) = unsafe {
            (&*self.cq.dbrec.add(1).cast(), &*self.cq.cq_uar.add(MLX5_CQ_DOORBELL).cast())
        };
        record.set(request.to_be());
        flush_stores();
        register.set((u64::from(request) << 32 | u64::from(self.cq.cqn)).to_be());
        flush_stores();
    }

    /// Call it for each event.
    pub fn count_event(&mut self) {
        self.events = self.events.wrapping_add(1);
    }
}
