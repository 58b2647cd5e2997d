//! From `infiniband/mlx5dv.h`: what a card reads and writes. All is big-endian.

use static_assertions::assert_eq_size;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

layouts! {
    #[derive(IntoBytes, Immutable)]
    mlx5_wqe_ctrl_seg { opmod_idx_opcode: U32, qpn_ds: U32, _a: [u8; 3], fm_ce_se: u8, imm: U32 }
    #[derive(IntoBytes, Immutable)]
    mlx5_wqe_av { key: U64, dqp_dct: U32, _a: [u8; 20], rgid: [u8; 16] }
    #[derive(IntoBytes, Immutable)]
    mlx5_wqe_raddr_seg { raddr: U64, rkey: U32, reserved: U32 }
    #[derive(IntoBytes, Immutable)]
    mlx5_wqe_atomic_seg { swap_add: U64, compare: U64 }
    #[derive(IntoBytes, Immutable)]
    mlx5_wqe_data_seg { byte_count: U32, lkey: U32, addr: U64 }
    #[derive(IntoBytes, Immutable)]
    mlx5_wqe_umr_ctrl_seg { flags: u8, _a: [u8; 3], klm_octowords: U16, translation_offset: U16, mkey_mask: U64, _b: [u8; 32] }
    #[derive(IntoBytes, Immutable)]
    mlx5_wqe_mkey_context_seg { free: u8, _a: u8, access_flags: u8, _b: u8, qpn_mkey: U32, _c: [u8; 16], len: U64, _d: [u8; 32] }
    #[derive(IntoBytes, Immutable)]
    mlx5_wqe_umr_repeat_block_seg { byte_count: U32, op: U32, repeat_count: U32, reserved: U16, num_ent: U16 }
    #[derive(IntoBytes, Immutable)]
    mlx5_wqe_umr_repeat_ent_seg { stride: U16, byte_count: U16, memkey: U32, va: U64 }
    mlx5_wqe_inl_data_seg { byte_count: U32 }
    mlx5_wqe_srq_next_seg { _a: [u8; 2], next_wqe_index: U16, _b: [u8; 12] }
    #[derive(FromBytes, Immutable, KnownLayout)]
    mlx5_cqe64 { _a: [u8; 36], imm_inval_pkey: U32, _b: [u8; 4], byte_cnt: U32, timestamp: U64, sop_drop_qpn: U32, wqe_counter: U16, signature: u8, op_own: u8 }
    #[derive(FromBytes, Immutable, KnownLayout)]
    mlx5_err_cqe { _a: [u8; 55], syndrome: u8, s_wqe_opcode_qpn: U32, wqe_counter: U16, signature: u8, op_own: u8 }
}

assert_eq_size!(
    [u8; 16],
    mlx5_wqe_ctrl_seg,
    mlx5_wqe_raddr_seg,
    mlx5_wqe_atomic_seg,
    mlx5_wqe_data_seg
);
assert_eq_size!([u8; 48], mlx5_wqe_av);
assert_eq_size!([u8; 64], mlx5_cqe64, mlx5_err_cqe);
