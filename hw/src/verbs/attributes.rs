//! The transports of queue pairs, and the attributes that each sets on its way from reset to ready.

use super::posting::PIECES;
use super::{Access, Group, Path};
use crate::abi::*;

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
    /// UD, attached to a group. Its receives have several pieces, so it needs [`Mode::Verbs`](super::Mode::Verbs).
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
    /// For RC, the path to its peer. For the others, the path to their own port.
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

impl Transport {
    /// For UD, how many receives it takes, in how many pieces, and its key.
    pub(super) fn datagrams(self) -> Option<(u16, usize, u32)> {
        match self {
            Transport::Datagram { receives, qkey } => Some((receives, 1, qkey)),
            Transport::Multicast { receives, group } => Some((receives, PIECES, group.qkey)),
            _ => None,
        }
    }

    /// The attributes to set on entering INIT, RTR and RTS. A DC target stops at RTR.
    pub(super) fn masks(self) -> &'static [u32] {
        const PORT: u32 = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
        const PATH: u32 = IBV_QP_AV | IBV_QP_PATH_MTU;
        const RETRIES: u32 = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        const SENDER: u32 = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | RETRIES;
        const PEER: u32 = IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC;
        use Transport::*;
        match self {
            Datagram { .. } | Multicast { .. } => &[PORT | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN],
            Reliable => &[PORT | IBV_QP_ACCESS_FLAGS, PATH | PEER | IBV_QP_MIN_RNR_TIMER, SENDER],
            Initiator => &[PORT, PATH, SENDER],
            Target(_) => &[PORT | IBV_QP_ACCESS_FLAGS, PATH | IBV_QP_MIN_RNR_TIMER],
        }
    }
}

impl QpAttributes {
    pub(super) fn to_verbs(self, transport: Transport, has_atomics: bool) -> ibv_qp_attr {
        let rights = if has_atomics { self.rights } else { self.rights - Access::ATOMIC };
        ibv_qp_attr {
            path_mtu: (self.mtu / 128).max(2).ilog2().min(IBV_MTU_4096),
            qkey: transport.datagrams().unwrap_or_default().2,
            dest_qp_num: self.peer & 0xff_ffff,
            sq_psn: self.first_psns[0] & 0xff_ffff,
            rq_psn: self.first_psns[1] & 0xff_ffff,
            qp_access_flags: (rights - Access::LOCAL_WRITE).bits(),
            ah_attr: self.path.attributes(),
            pkey_index: self.pkey_index,
            max_rd_atomic: self.reads,
            max_dest_rd_atomic: self.reads,
            min_rnr_timer: 12,
            rnr_retry: self.receive_retries.min(7),
            port_num: self.path.port,
            timeout: self.patience.clamp(1, 31),
            retry_cnt: 7,
            ..Default::default()
        }
    }
}
