//! A receive queue: a UD queue pair's own, or one that many share.

use super::completions::{CompletionQueue, RECEIVE};
use super::posting::{PIECES, piece_list};
use super::queue_pair::PairHandle;
use super::{Completions, Error, Mode, Object};
use crate::Slice;
use crate::abi::*;
use crate::mlx5::{ReceiveEntry, ReceiveRing};
use alloc::{boxed::Box, sync::Arc};
use core::ptr::null_mut;

/// How many receives go to the library in one call.
const BATCH: usize = 32;

/// What the queue pairs that use a shared queue keep alive.
pub(super) struct SharedQueue {
    pub srq: Object<ibv_srq>,
    pub completions: Arc<CompletionQueue>,
}

pub(super) enum Owner {
    Shared(Arc<SharedQueue>),
    Pair(Arc<PairHandle>),
}

/// A receive queue. Each buffer is posted with a number, its slot.
pub struct Receives {
    pub(super) ring: Option<ReceiveRing<Box<[ReceiveEntry]>>>,
    pub(super) owner: Owner,
}

// SAFETY: the ring's memory is kept by `owner`, and used only through `&mut self`.
unsafe impl Send for Receives {}

pub(super) fn ring_table(length: usize) -> Box<[ReceiveEntry]> {
    alloc::vec![ReceiveEntry::default(); length].into()
}

fn request(slot: u16, sg_list: *mut ibv_sge, num_sge: i32) -> ibv_recv_wr {
    ibv_recv_wr { wr_id: RECEIVE | u64::from(slot), next: null_mut(), sg_list, num_sge }
}

impl Receives {
    /// A shared queue with room for at least `depth` buffers, for queue pairs that use `completions`.
    pub fn shared(completions: &Completions, depth: u16) -> Result<Receives, Error> {
        let (device, completions) = (&completions.queue.device, completions.queue.clone());
        let mut wanted =
            ibv_srq_init_attr { max_wr: depth.into(), max_sge: 1, ..Default::default() };
        let (step, mut found, mut ring) =
            ("create a shared receive queue", mlx5dv_srq::default(), None);
        // SAFETY: the domain is valid, and is kept. The queue is checked before it is used.
        unsafe {
            let raw = (device.verbs.ibv_create_srq)(device.domain.raw, &mut wanted);
            let srq = Object::new(step, raw, device.verbs.ibv_destroy_srq)?;
            if completions.mode == Mode::Direct {
                let object = mlx5dv_obj { srq: raw, srq_out: &mut found, ..Default::default() };
                device.describe(object, MLX5DV_OBJ_SRQ)?;
                ring = Some(ReceiveRing::shared(&found, ring_table));
            }
            Ok(Receives { ring, owner: Owner::Shared(Arc::new(SharedQueue { srq, completions })) })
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
            let mut pieces = [ibv_sge::default(); BATCH];
            let (mut requests, mut count) = ([ibv_recv_wr::default(); BATCH], 0);
            for (piece, (slot, buffer)) in pieces.iter_mut().zip(&mut buffers) {
                *piece = ibv_sge { addr: buffer.address, length: buffer.length, lkey: buffer.key };
                (requests[count], count) = (request(slot, piece, 1), count + 1);
            }
            // SAFETY: the pieces outlive the call. The rest is the caller's contract.
            let taken = unsafe { self.post_requests(&mut requests[..count]) };
            posted += taken;
            if taken < BATCH {
                return posted;
            }
        }
    }

    /// Links the requests and posts them through the library. Returns how many it took.
    unsafe fn post_requests(&self, requests: &mut [ibv_recv_wr]) -> usize {
        let (first, count, mut refused) = (requests.as_mut_ptr(), requests.len(), null_mut());
        // SAFETY: the queue is valid, and the links stay within `requests`. Callers vouch for the buffers.
        unsafe {
            for index in 1..count {
                (*first.add(index - 1)).next = first.add(index);
            }
            let (post, queue) = match &self.owner {
                Owner::Shared(own) => ((*(*own.srq.raw).context).post_srq_recv, own.srq.raw.cast()),
                Owner::Pair(own) => ((*(*own.qp.raw).context).post_recv, own.qp.raw.cast()),
            };
            if count == 0 || post.is_some_and(|post| post(queue, first, &mut refused) == 0) {
                return count;
            }
            (0..count).position(|index| first.add(index) == refused).unwrap_or(0)
        }
    }

    /// Posts one receive of a [multicast](super::Transport::Multicast) queue pair, whose pieces are filled in
    /// turn. Returns whether it was taken.
    ///
    /// # Safety
    /// As [`Receives::post`].
    pub unsafe fn post_pieces(&mut self, slot: u16, pieces: [Slice; PIECES]) -> bool {
        let (None, Owner::Pair(_)) = (&self.ring, &self.owner) else { return false };
        let (mut list, count) = piece_list(pieces);
        // SAFETY: the list outlives the call. The rest is the caller's contract.
        unsafe { self.post_requests(&mut [request(slot, list.as_mut_ptr(), count)]) == 1 }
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
