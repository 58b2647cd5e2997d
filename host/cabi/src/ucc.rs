//! From `ucc/api/ucc.h`, as of UCC 1.8. A structure that ends in `..` may have more members there.

use std::ffi::c_void;

pub type Status = i32;
pub type Any = *mut c_void;
pub type Allgather = Option<unsafe extern "C" fn(Any, Any, usize, Any, *mut Any) -> Status>;
pub type OnRequest = Option<unsafe extern "C" fn(Any) -> Status>;
pub type Callback = Option<unsafe extern "C" fn(Any, Status)>;

sinew_hw::layouts! {
    ucc_lib_params_t { mask: u64, thread_mode: u32, coll_types: u64, reduction_types: u64, sync_type: u32 }
    ucc_lib_attr_t { mask: u64, thread_mode: u32, coll_types: u64, reduction_types: u64, sync_type: u32 }
    ucc_oob_coll_t { allgather: Allgather, req_test: OnRequest, req_free: OnRequest, coll_info: Any, n_oob_eps: u32, oob_ep: u32 }
    ucc_context_params_t[..] { mask: u64, kind = "type": u32, sync_type: u32, oob: ucc_oob_coll_t }
    ucc_context_attr_t { mask: u64, kind = "type": u32, sync_type: u32, ctx_addr: Any, ctx_addr_len: usize, global_work_buffer_size: u64 }
    // Its last two members are a union: a start and a stride, an array and its elements' size, or a function and its argument.
    ucc_ep_map_t { kind = "type": u32, ep_num: u64, first = "strided.start": usize, second = "cb.cb_ctx": usize }
    ucc_team_params_t {
        mask: u64, flags: u64, ordering: u32, outstanding_colls: u64, ep: u64, ep_list: *const u64, ep_range: u32, team_size: u64,
        sync_type: u32, oob: ucc_oob_coll_t, _a: [usize; 7], ep_map: ucc_ep_map_t, id: u64,
    }
    ucc_team_attr_t[..] { mask: u64, ordering: u32, outstanding_colls: u64, ep: u64, ep_range: u32, sync_type: u32, _a: [usize; 2], size: u32 }
    ucc_coll_buffer_info_t { buffer: Any, count: u64, datatype: u64, mem_type: u32 }
    ucc_coll_buffer_info_v_t { buffer: Any, counts: Any, displacements: Any, datatype: u64, mem_type: u32 }
    // `src` and `dst` are unions of those two.
    ucc_coll_args_t[..] {
        mask: u64, coll_type: u32, src: ucc_coll_buffer_info_v_t, dst: ucc_coll_buffer_info_v_t, op: u32, flags: u64, root: u64,
        error_type: u32, tag: u16, global_work_buffer: Any, callback = "cb.cb": Callback, data = "cb.data": Any, timeout: f64,
    }
    ucc_coll_req_t { status: Status }
}

/// Declares constants as `values!` does. With the bits of a mask it defines their union, which is all that is
/// supported there, and with the codes of a type the function that decodes them.
macro_rules! constants {
    (masks { $($union:ident: $($bit:ident = $bits:expr),*;)* }
     codes { $($decode:ident($raw:ty) -> $type:ident: $($code:ident = $value:expr => $variant:ident),*;)* }
     $($others:tt)*) => {
        sinew_hw::values! { $(u64: $($bit = $bits),*;)* $($raw: $($code = $value),*;)* $($others)* }
        $(pub const $union: u64 = $($bit)|*;)*
        $(#[inline(always)]
        pub fn $decode(code: $raw) -> Option<sinew::$type> {
            match code { $($code => Some(sinew::$type::$variant),)* _ => None }
        })*
    };
}

constants! {
    masks {
        LIB_PARAMS: UCC_LIB_PARAM_FIELD_THREAD_MODE = 1, UCC_LIB_PARAM_FIELD_COLL_TYPES = 2, UCC_LIB_PARAM_FIELD_REDUCTION_TYPES = 4,
            UCC_LIB_PARAM_FIELD_SYNC_TYPE = 8;
        LIB_ATTRIBUTES: UCC_LIB_ATTR_FIELD_THREAD_MODE = 1, UCC_LIB_ATTR_FIELD_COLL_TYPES = 2, UCC_LIB_ATTR_FIELD_REDUCTION_TYPES = 4,
            UCC_LIB_ATTR_FIELD_SYNC_TYPE = 8;
        // The id only names a context, and no memory needs to be attached to one before it is used.
        CONTEXT_PARAMS: UCC_CONTEXT_PARAM_FIELD_TYPE = 1, UCC_CONTEXT_PARAM_FIELD_SYNC_TYPE = 2, UCC_CONTEXT_PARAM_FIELD_OOB = 4,
            UCC_CONTEXT_PARAM_FIELD_ID = 8, UCC_CONTEXT_PARAM_FIELD_MEM_PARAMS = 16;
        CONTEXT_ATTRIBUTES: UCC_CONTEXT_ATTR_FIELD_TYPE = 1, UCC_CONTEXT_ATTR_FIELD_SYNC_TYPE = 2, UCC_CONTEXT_ATTR_FIELD_WORK_BUFFER_SIZE = 16;
        // A team has no limit on its collectives, knows its members' addresses, and needs no memory attached.
        TEAM_PARAMS: UCC_TEAM_PARAM_FIELD_ORDERING = 1, UCC_TEAM_PARAM_FIELD_OUTSTANDING_COLLS = 1 << 1, UCC_TEAM_PARAM_FIELD_EP = 1 << 2,
            UCC_TEAM_PARAM_FIELD_EP_LIST = 1 << 3, UCC_TEAM_PARAM_FIELD_EP_RANGE = 1 << 4, UCC_TEAM_PARAM_FIELD_TEAM_SIZE = 1 << 5,
            UCC_TEAM_PARAM_FIELD_SYNC_TYPE = 1 << 6, UCC_TEAM_PARAM_FIELD_OOB = 1 << 7, UCC_TEAM_PARAM_FIELD_P2P_CONN = 1 << 8,
            UCC_TEAM_PARAM_FIELD_MEM_PARAMS = 1 << 9, UCC_TEAM_PARAM_FIELD_EP_MAP = 1 << 10, UCC_TEAM_PARAM_FIELD_ID = 1 << 11,
            UCC_TEAM_PARAM_FIELD_FLAGS = 1 << 12;
        TEAM_ATTRIBUTES: UCC_TEAM_ATTR_FIELD_EP = 4, UCC_TEAM_ATTR_FIELD_SIZE = 64;
        // No algorithm needs a work buffer. `error_type` has no bit, so it cannot be read: errors are always local.
        COLL_FIELDS: UCC_COLL_ARGS_FIELD_FLAGS = 1, UCC_COLL_ARGS_FIELD_TAG = 2, UCC_COLL_ARGS_FIELD_CB = 4, UCC_COLL_ARGS_FIELD_GLOBAL_WORK_BUFFER = 8;
        // Hints change no result: any request may be posted again, and any buffer is as good as another.
        COLL_FLAGS: UCC_COLL_ARGS_FLAG_IN_PLACE = 1, UCC_COLL_ARGS_FLAG_PERSISTENT = 2, UCC_COLL_ARGS_FLAG_COUNT_64BIT = 4,
            UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT = 8, UCC_COLL_ARGS_FLAG_CONTIG_SRC_BUFFER = 16, UCC_COLL_ARGS_FLAG_CONTIG_DST_BUFFER = 32,
            UCC_COLL_ARGS_FLAG_TIMEOUT = 64, UCC_COLL_ARGS_FLAG_MEM_MAPPED_BUFFERS = 128, UCC_COLL_ARGS_HINT_OPTIMIZE_OVERLAP_CPU = 1 << 24,
            UCC_COLL_ARGS_HINT_OPTIMIZE_OVERLAP_GPU = 1 << 25, UCC_COLL_ARGS_HINT_OPTIMIZE_LATENCY = 1 << 26;
    }
    codes {
        collective(u32) -> Collective: UCC_COLL_TYPE_ALLGATHER = 1 => Allgather, UCC_COLL_TYPE_ALLGATHERV = 1 << 1 => Allgatherv,
            UCC_COLL_TYPE_ALLREDUCE = 1 << 2 => Allreduce, UCC_COLL_TYPE_ALLTOALL = 1 << 3 => Alltoall,
            UCC_COLL_TYPE_ALLTOALLV = 1 << 4 => Alltoallv, UCC_COLL_TYPE_BARRIER = 1 << 5 => Barrier, UCC_COLL_TYPE_BCAST = 1 << 6 => Bcast,
            UCC_COLL_TYPE_FANIN = 1 << 7 => Fanin, UCC_COLL_TYPE_FANOUT = 1 << 8 => Fanout, UCC_COLL_TYPE_GATHER = 1 << 9 => Gather,
            UCC_COLL_TYPE_GATHERV = 1 << 10 => Gatherv, UCC_COLL_TYPE_REDUCE = 1 << 11 => Reduce,
            UCC_COLL_TYPE_REDUCE_SCATTER = 1 << 12 => ReduceScatter, UCC_COLL_TYPE_REDUCE_SCATTERV = 1 << 13 => ReduceScatterv,
            UCC_COLL_TYPE_SCATTER = 1 << 14 => Scatter, UCC_COLL_TYPE_SCATTERV = 1 << 15 => Scatterv;
        op(u32) -> Op: UCC_OP_SUM = 0 => Sum, UCC_OP_PROD = 1 => Product, UCC_OP_MAX = 2 => Max, UCC_OP_MIN = 3 => Min,
            UCC_OP_LAND = 4 => LogicalAnd, UCC_OP_LOR = 5 => LogicalOr, UCC_OP_LXOR = 6 => LogicalXor, UCC_OP_BAND = 7 => BitAnd,
            UCC_OP_BOR = 8 => BitOr, UCC_OP_BXOR = 9 => BitXor, UCC_OP_AVG = 12 => Average;
        datatype(u64) -> Datatype: UCC_DT_INT8 = 0 => Int8, UCC_DT_INT16 = 8 => Int16, UCC_DT_INT32 = 16 => Int32, UCC_DT_INT64 = 24 => Int64,
            UCC_DT_INT128 = 32 => Int128, UCC_DT_UINT8 = 40 => Uint8, UCC_DT_UINT16 = 48 => Uint16, UCC_DT_UINT32 = 56 => Uint32,
            UCC_DT_UINT64 = 64 => Uint64, UCC_DT_UINT128 = 72 => Uint128, UCC_DT_FLOAT16 = 80 => Float16, UCC_DT_FLOAT32 = 88 => Float32,
            UCC_DT_FLOAT64 = 96 => Float64, UCC_DT_BFLOAT16 = 104 => Bfloat16, UCC_DT_FLOAT32_COMPLEX = 120 => Complex32,
            UCC_DT_FLOAT64_COMPLEX = 128 => Complex64;
    }
    u32: UCC_API_MAJOR = 1;
    Status: UCC_OK = 0, UCC_INPROGRESS = 1, UCC_OPERATION_INITIALIZED = 2, UCC_ERR_NOT_SUPPORTED = -1, UCC_ERR_INVALID_PARAM = -3,
        UCC_ERR_NO_MEMORY = -4, UCC_ERR_NO_RESOURCE = -5, UCC_ERR_NO_MESSAGE = -6, UCC_ERR_TIMED_OUT = -8;
    u32: UCC_THREAD_SINGLE = 0, UCC_THREAD_MULTIPLE = 2, UCC_NO_SYNC_COLLECTIVES = 0, UCC_CONTEXT_SHARED = 1;
    u32: UCC_COLLECTIVE_POST_ORDERED = 0, UCC_COLLECTIVE_POST_UNORDERED = 1, UCC_COLLECTIVE_INIT_ORDERED = 2, UCC_COLLECTIVE_INIT_UNORDERED = 3,
        UCC_COLLECTIVE_INIT_AND_POST_ORDERED = 4, UCC_COLLECTIVE_INIT_AND_POST_UNORDERED = 5;
    u32: UCC_EP_MAP_FULL = 1, UCC_EP_MAP_STRIDED = 2, UCC_EP_MAP_ARRAY = 3, UCC_EP_MAP_CB = 4;
    u32: UCC_MEMORY_TYPE_HOST = 0, UCC_MEMORY_TYPE_UNKNOWN = 5;
    u64: UCC_TEAM_FLAG_COLL_WORK_BUFFER = 1, UCC_DT_FLOAT128 = 112, UCC_DT_FLOAT128_COMPLEX = 136;
}
