//! A completion queue, and the descriptor to sleep on.

use super::{Device, Error, made, unblock};
use crate::abi::*;
use crate::mlx5::CompletionRing;
use crate::{Completion, Failure};
use alloc::sync::Arc;
use core::ptr::null_mut;

/// Marks the id of a receive. The status of a failure does not tell.
pub(super) const RECEIVE: u64 = 1 << 16;
/// How many completions the library is asked for at once.
const BATCH: usize = 16;

/// Who posts and polls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// The card's own library.
    Verbs,
    /// [`mlx5`](crate::mlx5).
    Direct,
}

/// What the queue pairs that use a queue keep alive.
pub(super) struct Shared {
    pub device: Arc<Device>,
    channel: *mut ibv_comp_channel,
    pub raw: *mut ibv_cq,
    pub mode: Mode,
}

// SAFETY: the calls of libibverbs may be made from any thread.
unsafe impl Send for Shared {}
// SAFETY: as above.
unsafe impl Sync for Shared {}

/// A completion queue.
pub struct Completions {
    ring: Option<CompletionRing>,
    pub(super) shared: Arc<Shared>,
    batch: [ibv_wc; BATCH],
    unread: core::ops::Range<usize>,
}

// SAFETY: the ring's memory is kept by `shared`, and used only through `&mut self`.
unsafe impl Send for Completions {}

impl Completions {
    /// One with room for `depth` completions. More than that are fatal to every queue pair that uses it.
    pub fn new(device: &Arc<Device>, depth: u16, mode: Mode) -> Result<Completions, Error> {
        let verbs = &device.library.verbs;
        // SAFETY: the context is open, and each object is checked before it is used.
        let (shared, ring) = unsafe {
            let channel = made(
                "create a completion channel",
                (verbs.ibv_create_comp_channel)(device.context),
            )?;
            let mut shared = Shared { device: device.clone(), channel, raw: null_mut(), mode };
            unblock((*channel).fd)?;
            // A ring holds on to the entry that was polled last.
            let raw =
                (verbs.ibv_create_cq)(device.context, i32::from(depth) + 1, null_mut(), channel, 0);
            shared.raw = made("create a completion queue", raw)?;
            let mut found = mlx5dv_cq::default();
            if mode == Mode::Direct {
                device.reveal(
                    mlx5dv_obj { cq: raw, cq_out: &mut found, ..Default::default() },
                    MLX5DV_OBJ_CQ,
                )?;
            }
            (shared, (mode == Mode::Direct).then(|| CompletionRing::new(&found)))
        };
        Ok(Completions { ring, shared: Arc::new(shared), batch: Default::default(), unread: 0..0 })
    }

    /// The next completion. A short message may come with it, and is then not in its receive's buffer.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<(Completion, Option<&[u8]>)> {
        if let Some(ring) = &mut self.ring {
            return ring.poll();
        }
        if self.unread.is_empty() {
            // SAFETY: the queue is valid, and the batch has that much room.
            let count = unsafe {
                (*self.shared.device.context).poll_cq?(
                    self.shared.raw,
                    BATCH as i32,
                    self.batch.as_mut_ptr(),
                )
            };
            self.unread = 0..count.max(0) as usize;
        }
        let found = self.batch.get(self.unread.next()?)?;
        let outcome = if found.status == IBV_WC_SUCCESS {
            Ok(())
        } else {
            Err(Failure::from_status(found.status))
        };
        let (qp, is_receive) = (found.qp_num, found.wr_id & RECEIVE != 0);
        Some((
            Completion {
                qp,
                is_receive,
                mark: found.wr_id as u16,
                length: found.byte_len,
                outcome,
            },
            None,
        ))
    }

    /// Has [`Completions::events`] become readable at the next completion. Poll until there is none
    /// before sleeping.
    pub fn arm(&mut self) {
        match &mut self.ring {
            Some(ring) => ring.arm(),
            // SAFETY: the queue is valid.
            None => unsafe {
                _ = (*self.shared.device.context).req_notify_cq.map(|arm| arm(self.shared.raw, 0))
            },
        }
    }

    /// The descriptor to sleep on. It lives as long as the queue.
    pub fn events(&self) -> i32 {
        // SAFETY: the channel is valid.
        unsafe { (*self.shared.channel).fd }
    }

    /// Makes that descriptor unreadable again.
    pub fn take_events(&mut self) {
        let (verbs, mut queue, mut context) =
            (&self.shared.device.library.verbs, null_mut(), null_mut());
        // SAFETY: the channel is valid, and serves only this queue.
        while unsafe { (verbs.ibv_get_cq_event)(self.shared.channel, &mut queue, &mut context) }
            == 0
        {
            // SAFETY: as above.
            unsafe { (verbs.ibv_ack_cq_events)(queue, 1) };
            self.ring.iter_mut().for_each(CompletionRing::count_event);
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: no queue pair is left, and every event has been acknowledged.
        unsafe {
            if !self.raw.is_null() {
                (self.device.library.verbs.ibv_destroy_cq)(self.raw);
            }
            (self.device.library.verbs.ibv_destroy_comp_channel)(self.channel);
        }
    }
}
