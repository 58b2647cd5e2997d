//! Queue pairs of each transport, and the states that they go through.

use super::posting::{PIECES, Posting};
use super::receives::Owner;
use super::{
    Access, Completions, Domain, Error, Group, Mode, Path, Receives, completions, done, made,
    receives,
};
use crate::Work;
use crate::abi::*;
use crate::mlx5::{Doorbell, Job, ReceiveRing, SendRing};
use alloc::sync::Arc;
use core::ptr::null_mut;
use core::sync::atomic::AtomicUsize;

/// How much inline data is asked for, until the card agrees.
const INLINE: [u32; 3] = [128, 48, 0];
/// The turn of registers that are used without BlueFlame, which stays 0.
static NO_TURN: AtomicUsize = AtomicUsize::new(0);

/// What a queue pair is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// UD, with this many receives of its own, for senders that know the key.
    Datagram {
        /// How many receives it takes.
        receives: u16,
        /// The key. Its top bit must be clear.
        qkey: u32,
    },
    /// UD, attached to a group. Its receives have several pieces, so it needs [`Mode::Verbs`].
    Multicast {
        /// How many receives it takes.
        receives: u16,
        /// What it hears.
        group: Group,
    },
    /// RC.
    Reliable,
    /// DC, sending to any target.
    Initiator,
    /// DC, receiving from initiators that know this key.
    Target(u64),
}

/// All that a queue pair is told as it starts. Each transport uses a part.
#[derive(Clone, Copy, Debug, Default)]
pub struct QpAttributes {
    /// For RC, the way to its peer. For the others, the way to their own port.
    pub path: Path,
    /// The place of the partition key in the port's table.
    pub pkey_index: u16,
    /// The most payload in one packet: a power of two from 256 to 4,096.
    pub mtu: u16,
    /// For RC, the peer's queue pair.
    pub peer: u32,
    /// For RC, the 24-bit sequence number of its first packet, and of its peer's. The peer has them swapped.
    pub first_psns: [u32; 2],
    /// For RC and a DC target, what peers may do through it besides sending, whatever keys they show.
    pub rights: Access,
    /// The most reads in flight, which must be the same at both ends.
    pub reads: u8,
    /// A packet is tried eight times, and each try waits 4.096 µs times two to this power.
    pub patience: u8,
    /// How often a send is repeated, 0.64 ms apart, if the peer has no receive. 7 means for ever.
    pub receive_retries: u8,
}

pub(super) struct Shared {
    pub raw: *mut ibv_qp,
    completions: Arc<completions::Shared>,
    _receives: Option<Arc<receives::Shared>>,
    _domain: Option<Arc<Domain>>,
    group: Option<Group>,
}

impl Transport {
    /// For UD, how many receives it takes, in how many pieces, and its key.
    fn datagrams(self) -> Option<(u16, usize, u32)> {
        match self {
            Transport::Datagram { receives, qkey } => Some((receives, 1, qkey)),
            Transport::Multicast { receives, group } => Some((receives, PIECES, group.qkey)),
            _ => None,
        }
    }
}

impl Group {
    fn address(&self) -> (u128, u16) {
        (u128::from_ne_bytes(self.path.global.unwrap_or_default().1), self.path.lid)
    }
}

// SAFETY: the calls of libibverbs may be made from any thread.
unsafe impl Send for Shared {}
// SAFETY: as above.
unsafe impl Sync for Shared {}

enum Sends {
    Direct(SendRing),
    Verbs(Posting),
}

/// A queue pair, and its send queue.
pub struct QueuePair {
    sends: Sends,
    shared: Arc<Shared>,
    transport: Transport,
    depth: u16,
    inline: u32,
}

// SAFETY: the ring's memory is kept by `shared`, and used only through `&mut self`.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// One with room for `depth` work entries. It receives into `receives`, a shared queue, if it is given one.
    pub fn new(
        completions: &Completions,
        transport: Transport,
        depth: u16,
        receives: Option<&Receives>,
    ) -> Result<QueuePair, Error> {
        QueuePair::create(completions, None, transport, depth, receives)
    }

    /// An RC queue pair that only answers its peer's reads, writes and atomics. Those reach the memory of
    /// `domain`, or else of the device's own.
    pub fn responder(
        completions: &Completions,
        domain: Option<&Arc<Domain>>,
    ) -> Result<QueuePair, Error> {
        QueuePair::create(completions, domain, Transport::Reliable, 0, None)
    }

    fn create(
        completions: &Completions,
        domain: Option<&Arc<Domain>>,
        transport: Transport,
        depth: u16,
        receives: Option<&Receives>,
    ) -> Result<QueuePair, Error> {
        let (queue, device) = (&completions.shared, &completions.shared.device);
        let pd = device.domain_or_own(domain)?;
        let receives = receives.and_then(|receives| {
            if let Owner::Shared(shared) = &receives.owner { Some(shared.clone()) } else { None }
        });
        if receives.as_ref().is_some_and(|shared| !Arc::ptr_eq(&shared.completions, queue)) {
            return Err(Error {
                step: "use the receive queue of another completion queue",
                code: libc::EINVAL,
            });
        }
        let srq = receives.as_ref().map_or(null_mut(), |shared| shared.raw);
        let create = |inline| {
            let (own, pieces, _) = transport.datagrams().unwrap_or_default();
            let mut cap = ibv_qp_cap {
                // A ring frees an entry only at the next completion.
                max_send_wr: u32::from(depth) + 1,
                max_recv_wr: own.into(),
                max_send_sge: PIECES as u32,
                max_recv_sge: if own > 0 { pieces as u32 } else { 0 },
                max_inline_data: inline,
            };
            let (send_cq, recv_cq) = (queue.raw, queue.raw);
            let verbs = |qp_type| {
                let mut wanted =
                    ibv_qp_init_attr { send_cq, recv_cq, srq, cap, qp_type, ..Default::default() };
                // SAFETY: the domain and the queues are valid.
                made("create a queue pair", unsafe {
                    (device.library.verbs.ibv_create_qp)(pd, &mut wanted)
                })
            };
            let (dc_type, dct_access_key) = match transport {
                Transport::Datagram { .. } | Transport::Multicast { .. } => {
                    return verbs(IBV_QPT_UD);
                }
                Transport::Reliable => return verbs(IBV_QPT_RC),
                Transport::Initiator => (MLX5DV_DCTYPE_DCI, 0),
                Transport::Target(key) => {
                    cap = ibv_qp_cap::default();
                    (MLX5DV_DCTYPE_DCT, key)
                }
            };
            let (qp_type, comp_mask) = (IBV_QPT_DRIVER, IBV_QP_INIT_ATTR_PD);
            let mut wanted = ibv_qp_init_attr_ex {
                send_cq,
                recv_cq,
                srq,
                cap,
                qp_type,
                comp_mask,
                pd,
                ..Default::default()
            };
            let mut extra = mlx5dv_qp_init_attr {
                comp_mask: MLX5DV_QP_INIT_ATTR_MASK_DC,
                dc_type,
                dct_access_key,
                ..Default::default()
            };
            // SAFETY: as above.
            made("create a DC queue pair", unsafe {
                (device.direct()?.mlx5dv_create_qp)(device.context, &mut wanted, &mut extra)
            })
        };
        if transport == Transport::Initiator && queue.mode != Mode::Direct {
            return Err(Error {
                step: "post to a DC initiator through verbs",
                code: libc::EOPNOTSUPP,
            });
        }
        if matches!(transport, Transport::Multicast { .. }) && queue.mode != Mode::Verbs {
            return Err(Error {
                step: "post a multicast receive directly",
                code: libc::EOPNOTSUPP,
            });
        }
        let attempt = |inline| create(inline).map(|raw| (raw, inline));
        let (raw, inline) = INLINE[1..]
            .iter()
            .fold(attempt(INLINE[0]), |outcome, &inline| outcome.or_else(|_| attempt(inline)))?;
        let mut shared = Shared {
            raw,
            completions: queue.clone(),
            _receives: receives,
            _domain: domain.cloned(),
            group: None,
        };
        if let Transport::Multicast { group, .. } = transport {
            let (gid, lid) = group.address();
            // SAFETY: it is valid.
            done("attach to a multicast group", unsafe {
                (device.library.verbs.ibv_attach_mcast)(raw, &gid, lid)
            })?;
            shared.group = Some(group);
        }
        let shared = Arc::new(shared);
        Ok(QueuePair {
            sends: Sends::Verbs(Posting::new(raw, 0)),
            shared,
            transport,
            depth,
            inline,
        })
    }

    /// Its number. A DC target has one only once it has started.
    pub fn number(&self) -> u32 {
        // SAFETY: it is valid.
        unsafe { (*self.shared.raw).qp_num }
    }

    /// The most bytes of inline data in one entry.
    #[inline]
    pub fn inline(&self) -> usize {
        self.inline as usize
    }

    fn modify(&self, state: u32, mut attributes: ibv_qp_attr, mask: u32) -> Result<(), Error> {
        attributes.qp_state = state;
        let modify = self.shared.completions.device.library.verbs.ibv_modify_qp;
        // SAFETY: it is valid.
        done("start a queue pair", unsafe {
            modify(self.shared.raw, &mut attributes, (IBV_QP_STATE | mask) as i32)
        })
    }

    /// Takes it from reset to ready. Until then nothing can be posted. UD returns its receive queue.
    pub fn start(&mut self, link: &QpAttributes) -> Result<Option<Receives>, Error> {
        let device = &self.shared.completions.device;
        let rights =
            if device.limits().atomics { link.rights } else { link.rights - Access::ATOMIC };
        let attributes = ibv_qp_attr {
            path_mtu: (link.mtu / 128).max(2).ilog2().min(IBV_MTU_4096),
            qkey: self.transport.datagrams().unwrap_or_default().2,
            dest_qp_num: link.peer & 0xff_ffff,
            sq_psn: link.first_psns[0] & 0xff_ffff,
            rq_psn: link.first_psns[1] & 0xff_ffff,
            qp_access_flags: (rights - Access::LOCAL_WRITE).bits(),
            ah_attr: link.path.attributes(),
            pkey_index: link.pkey_index,
            max_rd_atomic: link.reads,
            max_dest_rd_atomic: link.reads,
            min_rnr_timer: 12,
            rnr_retry: link.receive_retries.min(7),
            port_num: link.path.port,
            timeout: link.patience.clamp(1, 31),
            retry_cnt: 7,
            ..Default::default()
        };
        let (port, path) = (IBV_QP_PKEY_INDEX | IBV_QP_PORT, IBV_QP_AV | IBV_QP_PATH_MTU);
        let retries = IBV_QP_SQ_PSN
            | IBV_QP_TIMEOUT
            | IBV_QP_RETRY_CNT
            | IBV_QP_RNR_RETRY
            | IBV_QP_MAX_QP_RD_ATOMIC;
        let peer = IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC;
        let masks: &[u32] = match self.transport {
            Transport::Datagram { .. } | Transport::Multicast { .. } => {
                &[port | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN]
            }
            Transport::Reliable => {
                &[port | IBV_QP_ACCESS_FLAGS, path | peer | IBV_QP_MIN_RNR_TIMER, retries]
            }
            Transport::Initiator => &[port, path, retries],
            Transport::Target(_) => &[port | IBV_QP_ACCESS_FLAGS, path | IBV_QP_MIN_RNR_TIMER],
        };
        [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS]
            .into_iter()
            .zip(masks)
            .try_for_each(|(state, &mask)| self.modify(state, attributes, mask))?;
        let ring = match (self.transport, self.shared.completions.mode) {
            (Transport::Target(_), _) => None,
            (_, Mode::Verbs) => {
                self.sends = Sends::Verbs(Posting::new(self.shared.raw, self.depth));
                None
            }
            (_, Mode::Direct) => Some(self.take_over()?),
        };
        let has_own = self.transport.datagrams().is_some();
        Ok(has_own.then(|| Receives { ring, owner: Owner::Pair(self.shared.clone()) }))
    }

    fn take_over(&mut self) -> Result<ReceiveRing, Error> {
        let (device, mut found) = (&self.shared.completions.device, mlx5dv_qp::default());
        // SAFETY: the queue pair is valid and has just left reset. `shared` keeps it, and the device.
        unsafe {
            device.reveal(
                mlx5dv_obj { qp: self.shared.raw, qp_out: &mut found, ..Default::default() },
                MLX5DV_OBJ_QP,
            )?;
            let blocks = u16::try_from(found.sq_count)
                .map_err(|_| Error { step: "use so long a send queue", code: libc::E2BIG })?;
            let (turn, half) = device
                .turn(found.bf_reg.addr())
                .map_or((&NO_TURN, 0), |turn| (turn, found.bf_size as usize / 8));
            let doorbell = Doorbell::new(
                found.dbrec.add(MLX5_SND_DBR).cast(),
                found.bf_reg.cast(),
                half,
                turn,
            );
            self.sends =
                Sends::Direct(SendRing::new(found.sq_buf, blocks, self.number(), doorbell));
            Ok(ReceiveRing::own(&found))
        }
    }

    /// Stops it. What it has not done, and any receive that it has begun, completes as flushed.
    pub fn halt(&mut self) {
        let _ = self.modify(IBV_QPS_ERR, Default::default(), 0);
    }

    /// Empties its queues and keeps its number, so that it can be started again. Poll away its
    /// completions before that.
    pub fn reset(&mut self) -> Result<(), Error> {
        self.sends = Sends::Verbs(Posting::new(self.shared.raw, 0));
        self.modify(IBV_QPS_RESET, Default::default(), 0)
    }

    /// Posts an entry, and returns the mark that its completion will have. `None` if there is no room, or
    /// its mode cannot ask for the entry's order.
    ///
    /// # Safety
    /// Registered data must be left to the card until the entry has completed or the queue pair is
    /// dropped, with its own receive queue if it has one. Inline data must have at most three pieces and [`QueuePair::inline`] bytes. A
    /// destination must be of the same device and outlive the entry, and is given exactly if the transport has no one
    /// peer. Queue pairs of one device must not post at the same time.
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

impl Drop for Shared {
    fn drop(&mut self) {
        let verbs = &self.completions.device.library.verbs;
        // SAFETY: it is ours. One that is attached cannot be destroyed.
        unsafe {
            self.group
                .map(|group| group.address())
                .map(|(gid, lid)| (verbs.ibv_detach_mcast)(self.raw, &gid, lid));
            (verbs.ibv_destroy_qp)(self.raw);
        }
    }
}
