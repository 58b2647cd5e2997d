//! A receive queue: a UD queue pair's own, or one that many share.

use super::completions::RECEIVE;
use super::posting::PIECES;
use super::{Completions, Error, Mode, completions, made, queue_pair};
use crate::Slice;
use crate::abi::*;
use crate::mlx5::ReceiveRing;
use alloc::sync::Arc;
use core::ptr::null_mut;

/// How many receives go to the library in one call.
const BATCH: usize = 32;

pub(super) struct Shared {
    pub completions: Arc<completions::Shared>,
    pub raw: *mut ibv_srq,
}

// SAFETY: the calls of libibverbs may be made from any thread.
unsafe impl Send for Shared {}
// SAFETY: as above.
unsafe impl Sync for Shared {}

pub(super) enum Owner {
    Shared(Arc<Shared>),
    Pair(Arc<queue_pair::Shared>),
}

/// A receive queue. Each buffer is posted with a number, its slot.
pub struct Receives {
    pub(super) ring: Option<ReceiveRing>,
    pub(super) owner: Owner,
}

// SAFETY: the ring's memory is kept by `owner`, and used only through `&mut self`.
unsafe impl Send for Receives {}

impl Receives {
    /// A shared queue with room for at least `depth` buffers, for queue pairs that use `completions`.
    pub fn shared(completions: &Completions, depth: u16) -> Result<Receives, Error> {
        let device = &completions.shared.device;
        let mut wanted =
            ibv_srq_init_attr { max_wr: depth.into(), max_sge: 1, ..Default::default() };
        // SAFETY: the domain is valid, and the queue is checked before it is used.
        unsafe {
            let raw = made(
                "create a shared receive queue",
                (device.library.verbs.ibv_create_srq)(device.domain, &mut wanted),
            )?;
            let mut receives = Receives {
                ring: None,
                owner: Owner::Shared(Arc::new(Shared {
                    completions: completions.shared.clone(),
                    raw,
                })),
            };
            if completions.shared.mode == Mode::Direct {
                let mut found = mlx5dv_srq::default();
                device.reveal(
                    mlx5dv_obj { srq: raw, srq_out: &mut found, ..Default::default() },
                    MLX5DV_OBJ_SRQ,
                )?;
                receives.ring = Some(ReceiveRing::shared(&found));
            }
            Ok(receives)
        }
    }

    /// Posts as many of the buffers as there is room for, and returns how many.
    ///
    /// # Safety
    /// The card may write to each until its completion has been polled, or its registration dropped.
    /// The queue pair must not have been reset since it gave out this queue.
    #[inline]
    pub unsafe fn post(&mut self, mut buffers: impl Iterator<Item = (u16, Slice)>) -> usize {
        if let Some(ring) = &mut self.ring {
            // SAFETY: the caller's contract.
            return unsafe { ring.post(buffers) };
        }
        let mut posted = 0;
        loop {
            let mut storage = [<(ibv_recv_wr, ibv_sge)>::default(); BATCH];
            let (batch, mut count) = (storage.as_mut_ptr(), 0);
            // SAFETY: each request points into the batch, which outlives the call. The rest is the caller's contract.
            unsafe {
                for (slot, Slice { address, length, key }) in buffers.by_ref().take(BATCH) {
                    let (entry, next) =
                        (batch.add(count), &raw mut (*batch.wrapping_add(count + 1)).0);
                    let request = ibv_recv_wr {
                        wr_id: RECEIVE | u64::from(slot),
                        next,
                        sg_list: &raw mut (*entry).1,
                        num_sge: 1,
                    };
                    entry.write((request, ibv_sge { addr: address, length, lkey: key }));
                    count += 1;
                }
                if count == 0 {
                    return posted;
                }
                (*batch.add(count - 1)).0.next = null_mut();
                let (post, queue) = match &self.owner {
                    Owner::Shared(shared) => {
                        ((*shared.completions.device.context).post_srq_recv, shared.raw.cast())
                    }
                    Owner::Pair(pair) => ((*(*pair.raw).context).post_recv, pair.raw.cast()),
                };
                let (first, mut refused) = (&raw mut (*batch).0, null_mut());
                if post.is_none_or(|post| post(queue, first, &mut refused) != 0) {
                    return posted
                        + (0..count)
                            .position(|index| &raw mut (*batch.add(index)).0 == refused)
                            .unwrap_or(0);
                }
            }
            posted += count;
        }
    }

    /// Posts one receive of a [multicast](super::Transport::Multicast) queue pair, whose pieces are filled in
    /// turn. Returns whether it was taken.
    ///
    /// # Safety
    /// As [`Receives::post`].
    pub unsafe fn post_pieces(&mut self, slot: u16, pieces: [Slice; PIECES]) -> bool {
        let (None, Owner::Pair(pair)) = (&self.ring, &self.owner) else { return false };
        let (mut list, mut num_sge) = ([ibv_sge::default(); PIECES], 0);
        for Slice { address, length, key } in pieces.into_iter().filter(|piece| piece.length > 0) {
            list[num_sge as usize] = ibv_sge { addr: address, length, lkey: key };
            num_sge += 1;
        }
        let mut request = ibv_recv_wr {
            wr_id: RECEIVE | u64::from(slot),
            next: null_mut(),
            sg_list: list.as_mut_ptr(),
            num_sge,
        };
        // SAFETY: the queue pair is valid. The rest is the caller's contract.
        unsafe {
            (*(*pair.raw).context)
                .post_recv
                .is_some_and(|post| post(pair.raw.cast(), &mut request, &mut null_mut()) == 0)
        }
    }

    /// The slot of the receive that has completed with this mark.
    ///
    /// # Safety
    /// Call it once for each completion of these receives, and with no other mark.
    #[inline]
    pub unsafe fn take(&mut self, mark: u16) -> Option<u16> {
        // SAFETY: the caller's contract.
        self.ring.as_mut().map_or(Some(mark), |ring| unsafe { ring.take(mark) })
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: no queue pair is left.
        unsafe { (self.completions.device.library.verbs.ibv_destroy_srq)(self.raw) };
    }
}
