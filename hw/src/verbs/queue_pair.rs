//! Queue pairs: creating and starting them, and posting to their send queues.

use super::completions::CompletionQueue;
use super::posting::{PIECES, Posting};
use super::receives::{Owner, SharedQueue, ring_table};
use super::{Completions, Domain, Error, Mode, Object, QpAttributes, Receives, Transport};
use super::{done, require};
use crate::Work;
use crate::abi::*;
use crate::mlx5::{Doorbell, Job, ReceiveRing, SHORT, SendRing};
use alloc::sync::Arc;
use core::ptr::null_mut;
use core::sync::atomic::AtomicUsize;

/// The turn of registers that are used without BlueFlame, which stays 0.
static NO_TURN: AtomicUsize = AtomicUsize::new(0);

/// What a queue pair and its own receive queue keep alive.
pub(super) struct PairHandle {
    pub qp: Object<ibv_qp>,
    /// The GID and the LID of the group that it is attached to.
    group: Option<(u128, u16)>,
    completions: Arc<CompletionQueue>,
    _parents: (Option<Arc<SharedQueue>>, Option<Arc<Domain>>),
}

enum Sends {
    Direct(SendRing),
    Verbs(Posting),
}

/// A queue pair, and its send queue.
pub struct QueuePair {
    sends: Sends,
    handle: Arc<PairHandle>,
    transport: Transport,
    depth: u16,
    inline: u32,
}

// SAFETY: the ring's memory is kept by `handle`, and used only through `&mut self`.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// One with room for `depth` work entries. It receives into `receives`, a shared queue, if it is given one.
    pub fn new(
        completions: &Completions,
        transport: Transport,
        depth: u16,
        receives: Option<&Receives>,
    ) -> Result<QueuePair, Error> {
        QueuePair::in_domain(completions, None, transport, depth, receives)
    }

    /// As [`QueuePair::new`], but its peer reaches the memory of `domain`, if given, and not the device's own.
    pub fn in_domain(
        completions: &Completions,
        domain: Option<&Arc<Domain>>,
        transport: Transport,
        depth: u16,
        receives: Option<&Receives>,
    ) -> Result<QueuePair, Error> {
        let (queue, device) = (&completions.queue, &completions.queue.device);
        let shared = match receives.map(|receives| &receives.owner) {
            Some(Owner::Shared(shared)) => Some(shared.clone()),
            _ => None,
        };
        let is_ours = shared.as_ref().is_none_or(|shared| Arc::ptr_eq(&shared.completions, queue));
        require(is_ours, "use the receive queue of another completion queue", libc::EINVAL)?;
        let refuse = |step| Err(Error { step, code: libc::EOPNOTSUPP });
        let (qp_type, dc_type, dct_access_key) = match (transport, queue.mode) {
            (Transport::Initiator, Mode::Verbs) => refuse("post to a DC initiator through verbs")?,
            (Transport::Multicast { .. }, Mode::Direct) => {
                refuse("post a multicast receive directly")?
            }
            (Transport::Datagram { .. } | Transport::Multicast { .. }, _) => (IBV_QPT_UD, 0, 0),
            (Transport::Reliable, _) => (IBV_QPT_RC, 0, 0),
            (Transport::Initiator, _) => (IBV_QPT_DRIVER, MLX5DV_DCTYPE_DCI, 0),
            (Transport::Target(key), _) => (IBV_QPT_DRIVER, MLX5DV_DCTYPE_DCT, key),
        };
        let comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC;
        let dc = mlx5dv_qp_init_attr { comp_mask, dc_type, dct_access_key, ..Default::default() };
        let (own, pieces, _) = transport.datagrams().unwrap_or_default();
        let attempt = |inline| {
            let cap = ibv_qp_cap {
                // A ring frees an entry only at the next completion.
                max_send_wr: u32::from(depth) + 1,
                max_recv_wr: own.into(),
                max_send_sge: PIECES as u32,
                max_recv_sge: if own > 0 { pieces as u32 } else { 0 },
                max_inline_data: inline,
            };
            let mut wanted = ibv_qp_init_attr_ex {
                send_cq: queue.cq.raw,
                recv_cq: queue.cq.raw,
                srq: shared.as_ref().map_or(null_mut(), |shared| shared.srq.raw),
                cap: if dc_type == MLX5DV_DCTYPE_DCT { ibv_qp_cap::default() } else { cap },
                qp_type,
                comp_mask: IBV_QP_INIT_ATTR_PD,
                pd: device.domain_or_own(domain)?,
                ..Default::default()
            };
            // SAFETY: the domain and the queues are valid, and are kept. `ibv_qp_init_attr` is the
            // start of `ibv_qp_init_attr_ex`.
            unsafe {
                let (step, raw) = if qp_type == IBV_QPT_DRIVER {
                    let create = device.direct()?.mlx5dv_create_qp;
                    ("create a DC queue pair", create(device.context.raw, &mut wanted, &mut { dc }))
                } else {
                    let create = device.verbs.ibv_create_qp;
                    ("create a queue pair", create(wanted.pd, (&raw mut wanted).cast()))
                };
                Ok((Object::new(step, raw, device.verbs.ibv_destroy_qp)?, inline))
            }
        };
        // It asks for less inline data until the card agrees.
        let (qp, inline) = attempt(128).or_else(|_: Error| attempt(48)).or_else(|_| attempt(0))?;
        let (sends, _parents) = (Sends::Verbs(Posting::new(qp.raw, 0)), (shared, domain.cloned()));
        let mut handle = PairHandle { qp, group: None, completions: queue.clone(), _parents };
        if let Transport::Multicast { group, .. } = transport {
            let gid = u128::from_ne_bytes(group.path.global.unwrap_or_default().1);
            // SAFETY: the queue pair is valid.
            let status =
                unsafe { (device.verbs.ibv_attach_mcast)(handle.qp.raw, &gid, group.path.lid) };
            done("attach to a multicast group", status)?;
            handle.group = Some((gid, group.path.lid));
        }
        Ok(QueuePair { sends, handle: Arc::new(handle), transport, depth, inline })
    }

    /// Its number. A DC target has one only once it has started.
    pub fn number(&self) -> u32 {
        // SAFETY: it is valid.
        unsafe { (*self.handle.qp.raw).qp_num }
    }

    /// The most bytes of inline data in one entry.
    #[inline]
    pub fn inline(&self) -> usize {
        self.inline as usize
    }

    fn modify(&self, state: u32, mut attributes: ibv_qp_attr, mask: u32) -> Result<(), Error> {
        attributes.qp_state = state;
        let (modify, qp) = (self.handle.completions.device.verbs.ibv_modify_qp, self.handle.qp.raw);
        let mask = (IBV_QP_STATE | mask) as i32;
        // SAFETY: the queue pair is valid.
        done("start a queue pair", unsafe { modify(qp, &mut attributes, mask) })
    }

    /// Takes it from reset to ready. Until then nothing can be posted. UD returns its receive queue.
    pub fn start(&mut self, attributes: &QpAttributes) -> Result<Option<Receives>, Error> {
        let (queue, qp) = (&self.handle.completions, self.handle.qp.raw);
        let attributes = attributes.to_verbs(self.transport, queue.device.limits.atomics);
        let states = [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS];
        for (&mask, state) in self.transport.masks().iter().zip(states) {
            self.modify(state, attributes, mask)?;
        }
        let (mut found, mut ring) = (mlx5dv_qp::default(), None);
        self.sends = match (self.transport, queue.mode) {
            (Transport::Target(_), _) => return Ok(None),
            (_, Mode::Verbs) => Sends::Verbs(Posting::new(qp, self.depth)),
            // SAFETY: the queue pair has just left reset. `handle` keeps it, and the device.
            (_, Mode::Direct) => unsafe {
                let object = mlx5dv_obj { qp, qp_out: &mut found, ..Default::default() };
                queue.device.describe(object, MLX5DV_OBJ_QP)?;
                require(found.sq_count < 1 << 16, "use so long a send queue", libc::E2BIG)?;
                let (turn, half) = match queue.device.turn(found.bf_reg.addr()) {
                    Some(turn) => (turn, found.bf_size as usize / 8),
                    None => (&NO_TURN, 0),
                };
                let record = found.dbrec.add(MLX5_SND_DBR).cast();
                let doorbell = Doorbell::new(record, found.bf_reg.cast(), half, turn);
                ring = Some(ReceiveRing::own(&found, ring_table));
                let blocks = found.sq_count as u16;
                Sends::Direct(SendRing::new(found.sq_buf, blocks, self.number(), doorbell))
            },
        };
        let owner = Owner::Pair(self.handle.clone());
        Ok(self.transport.datagrams().and(Some(Receives { ring, owner })))
    }

    /// Stops it. What it has not done, and any receive that it has begun, completes as flushed.
    pub fn halt(&mut self) {
        let _ = self.modify(IBV_QPS_ERR, Default::default(), 0);
    }

    /// On RC, the sequence number of the first packet of its peer's that it has not carried out.
    pub fn expected_psn(&self) -> Result<u32, Error> {
        let (query, qp) = (self.handle.completions.device.verbs.ibv_query_qp, self.handle.qp.raw);
        let (mut found, mut made) = (ibv_qp_attr::default(), ibv_qp_init_attr::default());
        // SAFETY: the queue pair is valid.
        let status = unsafe { query(qp, &mut found, IBV_QP_RQ_PSN as i32, &mut made) };
        done("query a queue pair", status).map(|()| found.rq_psn & 0xff_ffff)
    }

    /// Empties its queues and keeps its number, so that it can be started again. Poll away its
    /// completions before that.
    pub fn reset(&mut self) -> Result<(), Error> {
        self.sends = Sends::Verbs(Posting::new(self.handle.qp.raw, 0));
        self.modify(IBV_QPS_RESET, Default::default(), 0)
    }

    /// Posts an entry, and returns the mark that its completion will have. `None` if there is no room, or
    /// its mode cannot ask for the entry's order.
    ///
    /// # Safety
    /// Registered data must be left to the card until the entry has completed or the queue pair is
    /// dropped, with its own receive queue if it has one. Inline data must have at most three pieces and
    /// [`QueuePair::inline`] bytes. A destination is given exactly for UD and DC. It must come from an address
    /// handle of the same device, and outlive the entry. Queue pairs of one device must not post at the same time.
    #[inline(always)]
    pub unsafe fn post(&mut self, work: &Work<'_>) -> Option<u16> {
        // SAFETY: the caller's contract.
        unsafe {
            match &mut self.sends {
                Sends::Direct(ring) => ring.post(work),
                Sends::Verbs(posting) => posting.post(work),
            }
        }
    }

    /// Whether [`QueuePair::post_short`] may be used.
    pub fn takes_short(&self) -> bool {
        matches!(
            (self.transport, self.handle.completions.mode),
            (Transport::Reliable, Mode::Direct)
        ) && self.inline() >= SHORT
    }

    /// As [`SendRing::post_short`].
    ///
    /// # Safety
    /// The same, of which [`QueuePair::takes_short`] checks all but the length.
    #[inline(always)]
    pub unsafe fn post_short(
        &mut self,
        bytes: &[u8; SHORT],
        length: usize,
        signal: bool,
    ) -> Option<u16> {
        let Sends::Direct(ring) = &mut self.sends else { return None };
        // SAFETY: the caller's contract.
        unsafe { ring.post_short(bytes, length, signal) }
    }

    /// As [`QueuePair::post`], for what only an mlx5 card does. `None` too if it is not in [`Mode::Direct`].
    ///
    /// # Safety
    /// The same.
    pub unsafe fn post_job(&mut self, job: &Job<'_>, signal: bool) -> Option<u16> {
        let Sends::Direct(ring) = &mut self.sends else { return None };
        // SAFETY: the caller's contract.
        unsafe { ring.post_job(job, signal) }
    }

    /// Frees the room of the entries up to one that has completed.
    ///
    /// # Safety
    /// `mark` must be that of its latest completion.
    #[inline(always)]
    pub unsafe fn retire(&mut self, mark: u16) {
        match &mut self.sends {
            // SAFETY: the caller's contract.
            Sends::Direct(ring) => unsafe { ring.retire(mark) },
            Sends::Verbs(posting) => posting.retire(mark),
        }
    }
}

impl Drop for PairHandle {
    fn drop(&mut self) {
        if let Some((gid, lid)) = self.group {
            // SAFETY: the queue pair is valid. It cannot be destroyed while it is attached.
            unsafe { (self.completions.device.verbs.ibv_detach_mcast)(self.qp.raw, &gid, lid) };
        }
    }
}
