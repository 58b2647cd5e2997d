//! From `ucp/api/ucp.h`, as of UCX 1.22. A structure that ends in `..` may have more members there.

use std::ffi::{c_char, c_int, c_uint, c_void};

pub type Status = i8;
/// A request, or null, or a [`Status`].
pub type StatusPtr = *mut c_void;
pub type Any = *mut c_void;
pub type Hook = Option<unsafe extern "C" fn(Any)>;
/// A callback of an operation. What it is called with depends on that.
pub type Callback = Option<unsafe extern "C" fn()>;
pub type Start = Option<unsafe extern "C" fn(Any, *const c_void, usize) -> Any>;
pub type OnError = Option<unsafe extern "C" fn(Any, Any, Status)>;
pub type OnWhole = Option<unsafe extern "C" fn(Any, Any, usize, Any, c_uint) -> Status>;
pub type OnActive =
    Option<unsafe extern "C" fn(Any, Any, usize, Any, usize, &ucp_am_recv_param_t) -> Status>;
pub type Name = [c_char; UCP_ENTITY_NAME_MAX];

sinew_hw::layouts! {
    ucp_params_t[..] {
        field_mask: u64, features: u64, request_size: usize, request_init: Hook, request_cleanup: Hook, tag_sender_mask: u64,
        mt_workers_shared: c_int, estimated_num_eps: usize, estimated_num_ppn: usize, name: *const c_char,
    }
    ucp_lib_attr_t { field_mask: u64, max_thread_level: u32 }
    ucp_context_attr_t[..] { field_mask: u64, request_size: usize, thread_mode: u32, memory_types: u64, name: Name }
    ucp_worker_params_t[..] {
        field_mask: u64, thread_mode: u32, cpu_mask: [u64; 16], events: c_uint, user_data: Any, event_fd: c_int, flags: u64,
        name: *const c_char, am_alignment: usize,
    }
    ucp_worker_attr_t {
        field_mask: u64, thread_mode: u32, address_flags: u32, address: Any, address_length: usize, max_am_header: usize,
        name: Name, max_debug_string: usize,
    }
    ucp_ep_params_t[..] {
        field_mask: u64, address: *const u8, err_mode: u32, on_error = "err_handler.cb": OnError, error_argument = "err_handler.arg": Any,
        user_data: Any, flags: c_uint, _a: [usize; 3], name: *const c_char,
    }
    ucp_transport_entry_t { transport_name: *const c_char, device_name: *const c_char }
    ucp_ep_attr_t {
        field_mask: u64, name: Name, _a: [u64; 32], entries = "transports.entries": *mut ucp_transport_entry_t,
        num_entries = "transports.num_entries": c_uint, entry_size = "transports.entry_size": usize, user_data: Any,
    }
    ucp_tag_recv_info_t { sender_tag: u64, length: usize }
    ucp_request_param_t[..] {
        op_attr_mask: u32, flags: u32, request: Any, cb: Callback, datatype: u64, user_data: Any, reply_buffer: Any,
        memory_type: u32, recv_info: Any,
    }
    ucp_request_attr_t { field_mask: u64, debug_string: *mut c_char, debug_string_size: usize, status: Status, mem_type: u32 }
    ucp_dt_iov_t { buffer: Any, length: usize }
    ucp_generic_dt_ops_t {
        start_pack: Start, start_unpack: Start, packed_size: Option<unsafe extern "C" fn(Any) -> usize>,
        pack: Option<unsafe extern "C" fn(Any, usize, Any, usize) -> usize>,
        unpack: Option<unsafe extern "C" fn(Any, usize, *const c_void, usize) -> Status>, finish: Hook,
    }
    ucp_mem_map_params_t[..] { field_mask: u64, address: Any, length: usize, flags: c_uint, prot: c_uint, memory_type: u32 }
    ucp_mem_attr_t { field_mask: u64, address: Any, length: usize, mem_type: u32 }
    ucp_mem_advise_params_t { field_mask: u64, address: Any, length: usize, advice: u32 }
    ucp_memh_pack_params_t { field_mask: u64, flags: u64 }
    ucp_am_handler_param_t { field_mask: u64, id: c_uint, flags: u32, cb: OnActive, arg: Any }
    ucp_am_recv_param_t { recv_attr: u64, reply_ep: Any }
}

sinew_hw::values! {
    usize: UCP_ENTITY_NAME_MAX = 32;
    u32: UCP_API_MAJOR = 1;
    Status: UCS_OK = 0, UCS_INPROGRESS = 1, UCS_ERR_NO_RESOURCE = -2, UCS_ERR_IO_ERROR = -3, UCS_ERR_NO_MEMORY = -4,
        UCS_ERR_INVALID_PARAM = -5, UCS_ERR_UNREACHABLE = -6, UCS_ERR_INVALID_ADDR = -7, UCS_ERR_MESSAGE_TRUNCATED = -9,
        UCS_ERR_NO_DEVICE = -14, UCS_ERR_BUSY = -15, UCS_ERR_CANCELED = -16, UCS_ERR_UNSUPPORTED = -22,
        UCS_ERR_NOT_CONNECTED = -24, UCS_ERR_CONNECTION_RESET = -25, UCS_ERR_ENDPOINT_TIMEOUT = -80, UCS_ERR_LAST = -100;
    u32: UCS_THREAD_MODE_SINGLE = 0, UCS_THREAD_MODE_MULTI = 2;
    u32: UCS_MEMORY_TYPE_HOST = 0, UCS_MEMORY_TYPE_RDMA = 5, UCS_MEMORY_TYPE_UNKNOWN = 10;
    u64: UCP_PARAM_FIELD_FEATURES = 1, UCP_PARAM_FIELD_REQUEST_SIZE = 2, UCP_PARAM_FIELD_REQUEST_INIT = 4,
        UCP_PARAM_FIELD_REQUEST_CLEANUP = 8, UCP_PARAM_FIELD_TAG_SENDER_MASK = 16, UCP_PARAM_FIELD_MT_WORKERS_SHARED = 32,
        UCP_PARAM_FIELD_ESTIMATED_NUM_EPS = 64, UCP_PARAM_FIELD_ESTIMATED_NUM_PPN = 128, UCP_PARAM_FIELD_NAME = 256;
    u64: UCP_FEATURE_TAG = 1, UCP_FEATURE_RMA = 2, UCP_FEATURE_AMO32 = 4, UCP_FEATURE_AMO64 = 8, UCP_FEATURE_WAKEUP = 16, UCP_FEATURE_AM = 64;
    u64: UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL = 1;
    u64: UCP_ATTR_FIELD_REQUEST_SIZE = 1, UCP_ATTR_FIELD_THREAD_MODE = 2, UCP_ATTR_FIELD_MEMORY_TYPES = 4, UCP_ATTR_FIELD_NAME = 8,
        UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE = 16;
    u64: UCP_WORKER_PARAM_FIELD_THREAD_MODE = 1, UCP_WORKER_PARAM_FIELD_EVENTS = 4, UCP_WORKER_PARAM_FIELD_EVENT_FD = 16, UCP_WORKER_PARAM_FIELD_NAME = 64,
        UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT = 128;
    u64: UCP_WORKER_ATTR_FIELD_THREAD_MODE = 1, UCP_WORKER_ATTR_FIELD_ADDRESS = 2, UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER = 8,
        UCP_WORKER_ATTR_FIELD_NAME = 16, UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING = 32;
    u64: UCP_EP_PARAM_FIELD_REMOTE_ADDRESS = 1, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE = 2, UCP_EP_PARAM_FIELD_ERR_HANDLER = 4,
        UCP_EP_PARAM_FIELD_USER_DATA = 8, UCP_EP_PARAM_FIELD_SOCK_ADDR = 16, UCP_EP_PARAM_FIELD_FLAGS = 32, UCP_EP_PARAM_FIELD_CONN_REQUEST = 64,
        UCP_EP_PARAM_FIELD_NAME = 128, UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR = 256;
    u32: UCP_EP_PARAMS_FLAGS_CLIENT_SERVER = 1, UCP_EP_PARAMS_FLAGS_NO_LOOPBACK = 2, UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID = 4;
    u32: UCP_ERR_HANDLING_MODE_FAILOVER = 2;
    u64: UCP_EP_ATTR_FIELD_NAME = 1, UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR = 2, UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR = 4,
        UCP_EP_ATTR_FIELD_TRANSPORTS = 8, UCP_EP_ATTR_FIELD_USER_DATA = 16;
    u32: UCP_EP_CLOSE_FLAG_FORCE = 1, UCP_EP_CLOSE_MODE_FORCE = 0, UCP_EP_CLOSE_MODE_FLUSH = 1;
    u32: UCP_OP_ATTR_FIELD_REQUEST = 1, UCP_OP_ATTR_FIELD_CALLBACK = 2, UCP_OP_ATTR_FIELD_USER_DATA = 4, UCP_OP_ATTR_FIELD_DATATYPE = 8,
        UCP_OP_ATTR_FIELD_FLAGS = 16, UCP_OP_ATTR_FIELD_REPLY_BUFFER = 32, UCP_OP_ATTR_FIELD_MEMORY_TYPE = 64,
        UCP_OP_ATTR_FIELD_RECV_INFO = 128, UCP_OP_ATTR_FIELD_REMOTE_DATATYPE = 1 << 9, UCP_OP_ATTR_FIELD_REMOTE = 1 << 10,
        UCP_OP_ATTR_FIELD_REMOTE_COUNT = 1 << 11, UCP_OP_ATTR_FLAG_NO_IMM_CMPL = 1 << 16, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL = 1 << 18;
    u64: UCP_REQUEST_ATTR_FIELD_INFO_STRING = 1, UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE = 2, UCP_REQUEST_ATTR_FIELD_STATUS = 4,
        UCP_REQUEST_ATTR_FIELD_MEM_TYPE = 8;
    u64: UCP_DATATYPE_CONTIG = 0, UCP_DATATYPE_IOV = 2, UCP_DATATYPE_SGL = 4, UCP_DATATYPE_GENERIC = 7, UCP_DATATYPE_SHIFT = 3, UCP_DATATYPE_CLASS_MASK = 7;
    u64: UCP_MEM_MAP_PARAM_FIELD_ADDRESS = 1, UCP_MEM_MAP_PARAM_FIELD_LENGTH = 2, UCP_MEM_MAP_PARAM_FIELD_FLAGS = 4,
        UCP_MEM_MAP_PARAM_FIELD_PROT = 8, UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE = 16, UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER = 32;
    u64: UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS = 1, UCP_MEM_ADVISE_PARAM_FIELD_LENGTH = 2, UCP_MEM_ADVISE_PARAM_FIELD_ADVICE = 4;
    u32: UCP_MEM_MAP_NONBLOCK = 1, UCP_MEM_MAP_ALLOCATE = 2, UCP_MEM_MAP_FIXED = 4, UCP_MEM_MAP_LOCK = 16,
        UCP_MEM_MAP_PROT_REMOTE_READ = 256, UCP_MEM_MAP_PROT_REMOTE_WRITE = 512;
    u64: UCP_MEM_ATTR_FIELD_ADDRESS = 1, UCP_MEM_ATTR_FIELD_LENGTH = 2, UCP_MEM_ATTR_FIELD_MEM_TYPE = 4;
    u64: UCP_MEMH_PACK_PARAM_FIELD_FLAGS = 1, UCP_MEMH_PACK_FLAG_EXPORT = 1;
    u32: UCP_ATOMIC_OP_ADD = 0, UCP_ATOMIC_OP_SWAP = 1, UCP_ATOMIC_OP_CSWAP = 2, UCP_ATOMIC_OP_AND = 3, UCP_ATOMIC_OP_OR = 4, UCP_ATOMIC_OP_XOR = 5;
    u32: UCP_ATOMIC_POST_OP_ADD = 0, UCP_ATOMIC_POST_OP_AND = 1, UCP_ATOMIC_POST_OP_OR = 2, UCP_ATOMIC_POST_OP_XOR = 3;
    u32: UCP_ATOMIC_FETCH_OP_FADD = 0, UCP_ATOMIC_FETCH_OP_SWAP = 1, UCP_ATOMIC_FETCH_OP_CSWAP = 2, UCP_ATOMIC_FETCH_OP_FAND = 3,
        UCP_ATOMIC_FETCH_OP_FOR = 4, UCP_ATOMIC_FETCH_OP_FXOR = 5;
    u64: UCP_AM_HANDLER_PARAM_FIELD_ID = 1, UCP_AM_HANDLER_PARAM_FIELD_FLAGS = 2, UCP_AM_HANDLER_PARAM_FIELD_CB = 4, UCP_AM_HANDLER_PARAM_FIELD_ARG = 8;
    u32: UCP_WAKEUP_EDGE = 1 << 16, UCP_CB_PARAM_FLAG_DATA = 1;
    u32: UCP_AM_FLAG_PERSISTENT_DATA = 2, UCP_AM_SEND_FLAG_EAGER = 2, UCP_AM_SEND_FLAG_RNDV = 4;
    u64: UCP_AM_RECV_ATTR_FIELD_REPLY_EP = 1, UCP_AM_RECV_ATTR_FLAG_DATA = 1 << 16, UCP_AM_RECV_ATTR_FLAG_RNDV = 1 << 17;
}
