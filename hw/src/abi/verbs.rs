//! From `infiniband/verbs.h`.

use super::Fact;
use core::ffi::{c_char, c_int, c_void};

type Post<Request> =
    Option<unsafe extern "C" fn(*mut c_void, *mut Request, *mut *mut Request) -> c_int>;
type PollCq = Option<unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int>;
type NotifyCq = Option<unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int>;
type RegisterDm =
    Option<unsafe extern "C" fn(*mut ibv_pd, *mut ibv_dm, u64, usize, u32) -> *mut ibv_mr>;
type QueryDevice = Option<
    unsafe extern "C" fn(*mut ibv_context, *const c_void, *mut ibv_device_attr_ex, usize) -> c_int,
>;
type FreeDm = Option<unsafe extern "C" fn(*mut ibv_dm) -> c_int>;

layouts! {
    ibv_device[..] { _ops: [usize; 2], node_type: i32, transport_type: i32, name: [c_char; 64] }
    // The calls of the data path are inline in C, and go through the context.
    ibv_context[..] {
        device: *mut ibv_device, _a: [usize; 11],
        poll_cq = "ops.poll_cq" as "int(struct ibv_cq *, int, struct ibv_wc *)": PollCq,
        req_notify_cq = "ops.req_notify_cq" as "int(struct ibv_cq *, int)": NotifyCq, _b: [usize; 7],
        post_srq_recv = "ops.post_srq_recv" as "int(struct ibv_srq *, struct ibv_recv_wr *, struct ibv_recv_wr **)":
            Post<ibv_recv_wr>, _c: [usize; 4],
        post_send = "ops.post_send" as "int(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **)": Post<ibv_send_wr>,
        post_recv = "ops.post_recv" as "int(struct ibv_qp *, struct ibv_recv_wr *, struct ibv_recv_wr **)":
            Post<ibv_recv_wr>, _d: [usize; 5], cmd_fd: c_int, async_fd: c_int, num_comp_vectors: c_int,
    }
    verbs_context[..] {
        _a: [usize; 7],
        reg_dm_mr = "reg_dm_mr" as "struct ibv_mr *(struct ibv_pd *, struct ibv_dm *, uint64_t, size_t, unsigned)": RegisterDm,
        _b: usize, free_dm = "free_dm" as "int(struct ibv_dm *)": FreeDm, _c: [usize; 17],
        query_device_ex = "query_device_ex"
            as "int(struct ibv_context *, const struct ibv_query_device_ex_input *, struct ibv_device_attr_ex *, size_t)":
            QueryDevice, _d: [usize; 11], sz: usize,
        context = "context.device": *mut ibv_device,
    }
    ibv_dm[..] { context: *mut ibv_context }
    ibv_alloc_dm_attr { length: usize, log_align_req: u32, comp_mask: u32 }
    ibv_pd[..] { context: *mut ibv_context }
    ibv_ah[..] { context: *mut ibv_context }
    ibv_cq[..] { context: *mut ibv_context }
    ibv_srq[..] { context: *mut ibv_context }
    ibv_qp[..] { context: *mut ibv_context, _a: [usize; 5], handle: u32, qp_num: u32 }
    ibv_comp_channel[..] { context: *mut ibv_context, fd: c_int }
    ibv_mr[..] { _a: [usize; 4], handle: u32, lkey: u32, rkey: u32 }
    #[repr(align(8))]
    ibv_async_event { port = "element.port_num": c_int, _a: u32, event_type: u32 }
    ibv_device_attr {
        _a: [u64; 12], _b: [u32; 4], max_qp_wr: i32, _c: [u32; 4], max_cqe: i32, _d: [u32; 2],
        max_qp_rd_atom: i32, _e: [u32; 2], max_qp_init_rd_atom: i32, _f: u32, atomic_cap: u32,
        _g: [u32; 11], max_srq: i32, max_srq_wr: i32, _h: u32, _i: [u8; 3], phys_port_cnt: u8,
    }
    ibv_device_attr_ex {
        orig_attr: ibv_device_attr, comp_mask: u32, general_odp_caps = "odp_caps.general_caps": u64,
        rc_odp_caps = "odp_caps.per_transport_caps.rc_odp_caps": u32, _a: [u32; 3], _b: [u64; 15],
        pci_fetch_add = "pci_atomic_caps.fetch_add": u16, _c: u16, pci_compare_swap = "pci_atomic_caps.compare_swap": u16,
        _d: [u32; 2],
    }
    ibv_port_attr {
        state: u32, max_mtu: u32, active_mtu: u32, gid_tbl_len: i32, port_cap_flags: u32, max_msg_sz: u32,
        _a: [u32; 2], pkey_tbl_len: u16, lid: u16, _b: [u8; 7], active_width: u8, active_speed: u8,
        phys_state: u8, link_layer: u8, flags: u8, _c: u16,
    }
    #[repr(align(8))]
    ibv_gid_entry { gid: [u8; 16], gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32 }
    #[repr(align(8))]
    ibv_ah_attr {
        dgid = "grh.dgid": [u8; 16], flow_label = "grh.flow_label": u32, sgid_index = "grh.sgid_index": u8,
        hop_limit = "grh.hop_limit": u8, traffic_class = "grh.traffic_class": u8, _a: u8,
        dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8,
    }
    ibv_srq_init_attr {
        srq_context: usize, max_wr = "attr.max_wr": u32, max_sge = "attr.max_sge": u32, srq_limit = "attr.srq_limit": u32,
    }
    ibv_qp_cap { max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32 }
    ibv_qp_init_attr {
        qp_context: usize, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut ibv_srq, cap: ibv_qp_cap,
        qp_type: u32, sq_sig_all: c_int,
    }
    ibv_qp_init_attr_ex {
        qp_context: usize, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut ibv_srq, cap: ibv_qp_cap,
        qp_type: u32, sq_sig_all: c_int, comp_mask: u32, pd: *mut ibv_pd, _a: [u64; 7], send_ops_flags: u64,
    }
    ibv_qp_attr {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32, rq_psn: u32, sq_psn: u32,
        dest_qp_num: u32, qp_access_flags: u32, cap: ibv_qp_cap, ah_attr: ibv_ah_attr, alt_ah_attr: ibv_ah_attr,
        pkey_index: u16, _a: [u8; 4], max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8,
        timeout: u8, retry_cnt: u8, rnr_retry: u8, _b: [u8; 2], rate_limit: u32,
    }
    ibv_sge { addr: u64, length: u32, lkey: u32 }
    ibv_recv_wr { wr_id: u64, next: *mut ibv_recv_wr, sg_list: *mut ibv_sge, num_sge: c_int }
    ibv_send_wr {
        wr_id: u64, next: *mut ibv_send_wr, sg_list: *mut ibv_sge, num_sge: c_int, opcode: u32, send_flags: u32,
        imm_data: u32, wr: Operands, _a: [u64; 7],
    }
    ibv_wc {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32, qp_num: u32, _a: [u32; 4],
    }
}

/// The union `ibv_send_wr.wr`.
#[derive(Clone, Copy)]
#[repr(C)]
pub union Operands {
    pub rdma: Rdma,
    pub atomic: AtomicOperands,
    pub ud: Ud,
}

macro_rules! operands {
    ($($name:ident $arm:ident { $($field:ident: $type:ty),* })*) => {
        $(#[derive(Clone, Copy)] #[repr(C)] pub struct $name { $(pub $field: $type),* })*
        pub(super) const OPERANDS: &[Fact] = &[$($(Fact::Member(
            "ibv_send_wr",
            concat!("wr.", stringify!($arm), ".", stringify!($field)),
            memoffset::offset_of!(ibv_send_wr, wr) + memoffset::offset_of!($name, $field),
            size_of::<$type>(),
        ),)*)*];
    };
}

operands! {
    Rdma rdma { remote_addr: u64, rkey: u32 }
    AtomicOperands atomic { remote_addr: u64, compare_add: u64, swap: u64, rkey: u32 }
    Ud ud { ah: *mut ibv_ah, remote_qpn: u32, remote_qkey: u32 }
}

values! {
    i32: IBV_TRANSPORT_IB = 0;
    u8: IBV_LINK_LAYER_ETHERNET = 2, IBV_QPF_GRH_REQUIRED = 1;
    u32: IBV_PORT_DOWN = 1, IBV_PORT_ACTIVE = 4, IBV_MTU_256 = 1, IBV_MTU_4096 = 5;
    u32: IBV_GID_TYPE_ROCE_V1 = 1, IBV_GID_TYPE_ROCE_V2 = 2;
    u32: IBV_ATOMIC_NONE = 0, IBV_ATOMIC_GLOB = 2, IBV_ODP_SUPPORT_WRITE = 4, IBV_ODP_SUPPORT_READ = 8;
    u64: IBV_ODP_SUPPORT_IMPLICIT = 2;
    u16: IBV_PCI_ATOMIC_OPERATION_8_BYTE_SIZE_SUP = 2;
    u32: IBV_ACCESS_LOCAL_WRITE = 1, IBV_ACCESS_REMOTE_WRITE = 2, IBV_ACCESS_REMOTE_READ = 4, IBV_ACCESS_REMOTE_ATOMIC = 8,
        IBV_ACCESS_ZERO_BASED = 32, IBV_ACCESS_ON_DEMAND = 64, IBV_ACCESS_RELAXED_ORDERING = 1 << 20;
    u32: IBV_QPT_RC = 2, IBV_QPT_UD = 4, IBV_QPT_DRIVER = 0xff, IBV_QP_INIT_ATTR_PD = 1;
    u32: IBV_QPS_RESET = 0, IBV_QPS_INIT = 1, IBV_QPS_RTR = 2, IBV_QPS_RTS = 3, IBV_QPS_ERR = 6;
    u32: IBV_QP_STATE = 1, IBV_QP_ACCESS_FLAGS = 1 << 3, IBV_QP_PKEY_INDEX = 1 << 4, IBV_QP_PORT = 1 << 5,
        IBV_QP_QKEY = 1 << 6, IBV_QP_AV = 1 << 7, IBV_QP_PATH_MTU = 1 << 8, IBV_QP_TIMEOUT = 1 << 9,
        IBV_QP_RETRY_CNT = 1 << 10, IBV_QP_RNR_RETRY = 1 << 11, IBV_QP_RQ_PSN = 1 << 12,
        IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13, IBV_QP_MIN_RNR_TIMER = 1 << 15, IBV_QP_SQ_PSN = 1 << 16,
        IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17, IBV_QP_DEST_QPN = 1 << 20;
    u32: IBV_WR_RDMA_WRITE = 0, IBV_WR_SEND = 2, IBV_WR_RDMA_READ = 4, IBV_WR_ATOMIC_CMP_AND_SWP = 5,
        IBV_WR_ATOMIC_FETCH_AND_ADD = 6, IBV_WR_RDMA_WRITE_WITH_IMM = 1, IBV_SEND_FENCE = 1, IBV_SEND_SIGNALED = 2, IBV_SEND_INLINE = 8;
    u32: IBV_WC_SUCCESS = 0, IBV_WC_LOC_LEN_ERR = 1, IBV_WC_LOC_QP_OP_ERR = 2, IBV_WC_LOC_PROT_ERR = 4,
        IBV_WC_WR_FLUSH_ERR = 5, IBV_WC_MW_BIND_ERR = 6, IBV_WC_BAD_RESP_ERR = 7, IBV_WC_LOC_ACCESS_ERR = 8,
        IBV_WC_REM_INV_REQ_ERR = 9, IBV_WC_REM_ACCESS_ERR = 10, IBV_WC_REM_OP_ERR = 11, IBV_WC_RETRY_EXC_ERR = 12,
        IBV_WC_RNR_RETRY_EXC_ERR = 13, IBV_WC_REM_ABORT_ERR = 16;
    u32: IBV_EVENT_CQ_ERR = 0, IBV_EVENT_DEVICE_FATAL = 8, IBV_EVENT_PORT_ACTIVE = 9, IBV_EVENT_PORT_ERR = 10,
        IBV_EVENT_SRQ_ERR = 14;
}

functions! { Verbs:
    ibv_fork_init() -> c_int = "int(void)";
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device = "struct ibv_device **(int *)";
    ibv_free_device_list(*mut *mut ibv_device) = "void(struct ibv_device **)";
    ibv_open_device(*mut ibv_device) -> *mut ibv_context = "struct ibv_context *(struct ibv_device *)";
    ibv_close_device(*mut ibv_context) -> c_int = "int(struct ibv_context *)";
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int = "int(struct ibv_context *, uint8_t, struct _compat_ibv_port_attr *)";
    _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int = "int(struct ibv_context *, uint32_t, uint32_t, struct ibv_gid_entry *, uint32_t, size_t)";
    ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int = "int(struct ibv_context *, uint8_t, int, __be16 *)";
    ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int = "int(struct ibv_context *, struct ibv_async_event *)";
    ibv_ack_async_event(*mut ibv_async_event) = "void(struct ibv_async_event *)";
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd = "struct ibv_pd *(struct ibv_context *)";
    ibv_dealloc_pd(*mut ibv_pd) -> c_int = "int(struct ibv_pd *)";
    ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, u32) -> *mut ibv_mr = "struct ibv_mr *(struct ibv_pd *, void *, size_t, uint64_t, unsigned)";
    ibv_dereg_mr(*mut ibv_mr) -> c_int = "int(struct ibv_mr *)";
    ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah = "struct ibv_ah *(struct ibv_pd *, struct ibv_ah_attr *)";
    ibv_destroy_ah(*mut ibv_ah) -> c_int = "int(struct ibv_ah *)";
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel = "struct ibv_comp_channel *(struct ibv_context *)";
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int = "int(struct ibv_comp_channel *)";
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq = "struct ibv_cq *(struct ibv_context *, int, void *, struct ibv_comp_channel *, int)";
    ibv_destroy_cq(*mut ibv_cq) -> c_int = "int(struct ibv_cq *)";
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int = "int(struct ibv_comp_channel *, struct ibv_cq **, void **)";
    ibv_ack_cq_events(*mut ibv_cq, u32) = "void(struct ibv_cq *, unsigned)";
    ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq = "struct ibv_srq *(struct ibv_pd *, struct ibv_srq_init_attr *)";
    ibv_destroy_srq(*mut ibv_srq) -> c_int = "int(struct ibv_srq *)";
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp = "struct ibv_qp *(struct ibv_pd *, struct ibv_qp_init_attr *)";
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int = "int(struct ibv_qp *, struct ibv_qp_attr *, int)";
    ibv_attach_mcast(*mut ibv_qp, *const u128, u16) -> c_int = "int(struct ibv_qp *, const union ibv_gid *, uint16_t)";
    ibv_detach_mcast(*mut ibv_qp, *const u128, u16) -> c_int = "int(struct ibv_qp *, const union ibv_gid *, uint16_t)";
    ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr) -> c_int = "int(struct ibv_qp *, struct ibv_qp_attr *, int, struct ibv_qp_init_attr *)";
    ibv_destroy_qp(*mut ibv_qp) -> c_int = "int(struct ibv_qp *)";
}
