//! A completion queue, and the descriptor to sleep on.

use super::{Device, Error, Object, unblock};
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
pub(super) struct CompletionQueue {
    pub cq: Object<ibv_cq>,
    channel: Object<ibv_comp_channel>,
    pub device: Arc<Device>,
    pub mode: Mode,
}

/// A completion queue.
pub struct Completions {
    ring: Option<CompletionRing>,
    pub(super) queue: Arc<CompletionQueue>,
    batch: [ibv_wc; BATCH],
    unread: core::ops::Range<usize>,
}

// SAFETY: the ring's memory is kept by `queue`, and used only through `&mut self`.
unsafe impl Send for Completions {}

impl Completions {
    /// One with room for `depth` completions. More than that are fatal to every queue pair that uses it.
    pub fn new(device: &Arc<Device>, depth: u16, mode: Mode) -> Result<Completions, Error> {
        let (verbs, context) = (device.verbs, device.context.raw);
        let (mut found, mut ring) = (mlx5dv_cq::default(), None);
        // SAFETY: the context is open, and is kept. Each object is checked before it is used.
        let queue = unsafe {
            let (step, raw) =
                ("create a completion channel", (verbs.ibv_create_comp_channel)(context));
            let channel = Object::new(step, raw, verbs.ibv_destroy_comp_channel)?;
            unblock((*raw).fd)?;
            // A ring holds on to the entry that was polled last.
            let (entries, vector) = (i32::from(depth) + 1, device.vector());
            let raw = (verbs.ibv_create_cq)(context, entries, null_mut(), raw, vector);
            let cq = Object::new("create a completion queue", raw, verbs.ibv_destroy_cq)?;
            if mode == Mode::Direct {
                let object = mlx5dv_obj { cq: raw, cq_out: &mut found, ..Default::default() };
                device.describe(object, MLX5DV_OBJ_CQ)?;
                ring = Some(CompletionRing::new(&found));
            }
            Arc::new(CompletionQueue { cq, channel, device: device.clone(), mode })
        };
        Ok(Completions { ring, queue, batch: Default::default(), unread: 0..0 })
    }

    /// Whether a poll is sure to find nothing. Only [`Mode::Direct`] can tell.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.ring.as_ref().is_some_and(|ring| !ring.is_ready())
    }

    /// As [`Completions::poll`], but it finds nothing unless it is in [`Mode::Direct`].
    #[inline(always)]
    pub fn poll_directly(&mut self) -> Option<(Completion, Option<&[u8]>)> {
        self.ring.as_mut()?.poll()
    }

    /// The next completion. A short message may come with it, and is then not in its receive's buffer.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<(Completion, Option<&[u8]>)> {
        if let Some(ring) = &mut self.ring {
            return ring.poll();
        }
        if self.unread.is_empty() {
            let (cq, batch) = (self.queue.cq.raw, self.batch.as_mut_ptr());
            // SAFETY: the queue is valid, and the batch has that much room.
            let count = unsafe { (*(*cq).context).poll_cq?(cq, BATCH as i32, batch) };
            self.unread = 0..count.max(0) as usize;
        }
        let ibv_wc { wr_id, status, qp_num: qp, byte_len: length, imm_data, .. } =
            *self.batch.get(self.unread.next()?)?;
        let outcome =
            if status == IBV_WC_SUCCESS { Ok(()) } else { Err(Failure::from_status(status)) };
        let (is_receive, mark) = (wr_id & RECEIVE != 0, wr_id as u16);
        Some((
            Completion { qp, is_receive, mark, length, immediate: u32::from_be(imm_data), outcome },
            None,
        ))
    }

    /// Has [`Completions::events`] become readable at the next completion. Poll until there is none
    /// before sleeping.
    pub fn arm(&mut self) {
        let cq = self.queue.cq.raw;
        match &mut self.ring {
            Some(ring) => ring.arm(),
            // SAFETY: the queue is valid.
            None => _ = unsafe { (*(*cq).context).req_notify_cq.map(|arm| arm(cq, 0)) },
        }
    }

    /// The descriptor to sleep on. It lives as long as the queue.
    pub fn events(&self) -> i32 {
        // SAFETY: the channel is valid.
        unsafe { (*self.queue.channel.raw).fd }
    }

    /// Makes that descriptor unreadable again.
    pub fn take_events(&mut self) {
        let (verbs, channel) = (self.queue.device.verbs, self.queue.channel.raw);
        // SAFETY: the channel is valid, and serves only this queue.
        while unsafe { (verbs.ibv_get_cq_event)(channel, &mut null_mut(), &mut null_mut()) } == 0 {
            // SAFETY: as above.
            unsafe { (verbs.ibv_ack_cq_events)(self.queue.cq.raw, 1) };
            if let Some(ring) = &mut self.ring {
                ring.count_event();
            }
        }
    }
}
