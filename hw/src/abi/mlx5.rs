//! From `infiniband/mlx5dv.h`: how a queue's memory is found.

use super::*;
use core::ffi::{c_int, c_void};

layouts! {
    mlx5dv_qp {
        dbrec: *mut u32,
        sq_buf = "sq.buf": *mut u8, sq_count = "sq.wqe_cnt": u32, sq_stride = "sq.stride": u32,
        rq_buf = "rq.buf": *mut u8, rq_count = "rq.wqe_cnt": u32, rq_stride = "rq.stride": u32,
        bf_reg = "bf.reg": *mut u8, bf_size = "bf.size": u32,
        comp_mask: u64, _a: [u64; 4],
    }
    // The last two are `max_dc_rd_atom` and `max_dc_init_rd_atom`, which older headers lack.
    mlx5dv_context[..] {
        version: u8, flags: u64, comp_mask: u64, _a: [u32; 15], dc_odp_caps: u32, hca_core_clock: usize, num_lag_ports: u8,
        _b: [u64; 6], _dc_reads: [u64; 2],
    }
    mlx5dv_cq { buf: *mut u8, dbrec: *mut u32, cqe_cnt: u32, cqe_size: u32, cq_uar: *mut u8, cqn: u32, comp_mask: u64 }
    mlx5dv_srq { buf: *mut u8, dbrec: *mut u32, stride: u32, head: u32, tail: u32, comp_mask: u64, srqn: u32 }
    mlx5dv_ah { av: *mut mlx5_wqe_av, comp_mask: u64 }
    mlx5dv_obj[..] {
        qp = "qp.in": *mut ibv_qp, qp_out = "qp.out": *mut mlx5dv_qp,
        cq = "cq.in": *mut ibv_cq, cq_out = "cq.out": *mut mlx5dv_cq,
        srq = "srq.in": *mut ibv_srq, srq_out = "srq.out": *mut mlx5dv_srq, _a: [usize; 4],
        ah = "ah.in": *mut ibv_ah, ah_out = "ah.out": *mut mlx5dv_ah,
    }
    mlx5dv_alloc_dm_attr { kind = "type": u32, comp_mask: u64 }
    mlx5dv_mkey_init_attr { pd: *mut ibv_pd, create_flags: u32, max_entries: u16 }
    mlx5dv_mkey { lkey: u32, rkey: u32 }
    mlx5dv_qp_init_attr {
        comp_mask: u64, create_flags: u32, _a: u32, dc_type = "dc_init_attr.dc_type": u32,
        dct_access_key = "dc_init_attr.dct_access_key": u64, send_ops_flags: u64,
    }
}

values! {
    u64: MLX5DV_OBJ_QP = 1, MLX5DV_OBJ_CQ = 2, MLX5DV_OBJ_SRQ = 4, MLX5DV_OBJ_AH = 32, MLX5DV_QP_INIT_ATTR_MASK_DC = 2;
    u64: MLX5DV_CONTEXT_MASK_DC_ODP_CAPS = 1 << 7, MLX5DV_CONTEXT_MASK_NUM_LAG_PORTS = 1 << 9;
    u32: MLX5DV_DCTYPE_DCT = 1, MLX5DV_DCTYPE_DCI = 2;
    u32: MLX5DV_DM_TYPE_MEMIC = 0, MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT = 1;
    u8: MLX5_OPCODE_UMR = 0x25, MLX5_WQE_CTRL_INITIATOR_SMALL_FENCE = 0x20, MLX5_WQE_UMR_CTRL_FLAG_INLINE = 0x80;
    u64: MLX5_WQE_UMR_CTRL_MKEY_MASK_LEN = 1, MLX5_WQE_UMR_CTRL_MKEY_MASK_MKEY = 1 << 13,
        MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_LOCAL_WRITE = 1 << 18, MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_REMOTE_READ = 1 << 19,
        MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_REMOTE_WRITE = 1 << 20, MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_ATOMIC = 1 << 21,
        MLX5_WQE_UMR_CTRL_MKEY_MASK_FREE = 1 << 29;
    usize: MLX5_RCV_DBR = 0, MLX5_SND_DBR = 1, MLX5_SEND_WQE_BB = 64, MLX5_CQ_DOORBELL = 0x20;
    u32: MLX5_INLINE_SEG = 1 << 31, MLX5_EXTENDED_UD_AV = 1 << 31, MLX5_INVALID_LKEY = 0x100, MLX5_CQ_DB_REQ_NOT = 0;
    u8: MLX5_OPCODE_RDMA_WRITE = 0x08, MLX5_OPCODE_SEND = 0x0a, MLX5_OPCODE_RDMA_READ = 0x10,
        MLX5_OPCODE_ATOMIC_CS = 0x11, MLX5_OPCODE_ATOMIC_FA = 0x12, MLX5_WQE_CTRL_CQ_UPDATE = 8,
        MLX5_OPCODE_RDMA_WRITE_IMM = 0x09, MLX5_WQE_CTRL_FENCE = 0x80;
    u8: MLX5_CQE_OWNER_MASK = 1, MLX5_INLINE_SCATTER_32 = 4, MLX5_INLINE_SCATTER_64 = 8, MLX5_CQE_REQ = 0,
        MLX5_CQE_RESP_WR_IMM = 1, MLX5_CQE_RESP_SEND_INV = 4, MLX5_CQE_REQ_ERR = 13, MLX5_CQE_RESP_ERR = 14,
        MLX5_CQE_INVALID = 15;
    u8: MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR = 0x01, MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR = 0x02,
        MLX5_CQE_SYNDROME_LOCAL_PROT_ERR = 0x04, MLX5_CQE_SYNDROME_WR_FLUSH_ERR = 0x05,
        MLX5_CQE_SYNDROME_MW_BIND_ERR = 0x06, MLX5_CQE_SYNDROME_BAD_RESP_ERR = 0x10,
        MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR = 0x11, MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR = 0x12,
        MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR = 0x13, MLX5_CQE_SYNDROME_REMOTE_OP_ERR = 0x14,
        MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR = 0x15, MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR = 0x16,
        MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR = 0x22;
}

/// Older headers lack it, and their libraries leave it out of their answer.
pub const MLX5DV_CONTEXT_MASK_MAX_DC_RD_ATOM: u64 = 1 << 14;

functions! { Direct:
    mlx5dv_query_device(*mut ibv_context, *mut mlx5dv_context) -> c_int = "int(struct ibv_context *, struct mlx5dv_context *)";
    mlx5dv_is_supported(*mut ibv_device) -> bool = "bool(struct ibv_device *)";
    mlx5dv_init_obj(*mut mlx5dv_obj, u64) -> c_int = "int(struct mlx5dv_obj *, uint64_t)";
    mlx5dv_alloc_dm(*mut ibv_context, *mut ibv_alloc_dm_attr, *mut mlx5dv_alloc_dm_attr) -> *mut ibv_dm = "struct ibv_dm *(struct ibv_context *, struct ibv_alloc_dm_attr *, struct mlx5dv_alloc_dm_attr *)";
    mlx5dv_create_mkey(*mut mlx5dv_mkey_init_attr) -> *mut mlx5dv_mkey = "struct mlx5dv_mkey *(struct mlx5dv_mkey_init_attr *)";
    mlx5dv_destroy_mkey(*mut mlx5dv_mkey) -> c_int = "int(struct mlx5dv_mkey *)";
    mlx5dv_create_qp(*mut ibv_context, *mut ibv_qp_init_attr_ex, *mut mlx5dv_qp_init_attr) -> *mut ibv_qp = "struct ibv_qp *(struct ibv_context *, struct ibv_qp_init_attr_ex *, struct mlx5dv_qp_init_attr *)";
}
