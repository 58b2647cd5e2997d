//! From `rdma/rdma_cma.h`: how a multicast group is joined.

use super::{ibv_ah_attr, ibv_context};
use core::ffi::{c_int, c_void};

layouts! {
    rdma_event_channel { fd: c_int }
    rdma_cm_id[..] { verbs: *mut ibv_context }
    rdma_cm_event[..] {
        id: *mut rdma_cm_id, _a: usize, event: u32, status: c_int, _b: [usize; 2],
        ah_attr = "param.ud.ah_attr": ibv_ah_attr, qp_num = "param.ud.qp_num": u32, qkey = "param.ud.qkey": u32,
    }
}

values! {
    u32: RDMA_PS_UDP = 0x111, RDMA_CM_EVENT_MULTICAST_JOIN = 12;
}

functions! { Manager:
    rdma_create_event_channel() -> *mut rdma_event_channel = "struct rdma_event_channel *(void)";
    rdma_destroy_event_channel(*mut rdma_event_channel) = "void(struct rdma_event_channel *)";
    rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, u32) -> c_int = "int(struct rdma_event_channel *, struct rdma_cm_id **, void *, enum rdma_port_space)";
    rdma_destroy_id(*mut rdma_cm_id) -> c_int = "int(struct rdma_cm_id *)";
    rdma_bind_addr(*mut rdma_cm_id, *mut c_void) -> c_int = "int(struct rdma_cm_id *, struct sockaddr *)";
    rdma_join_multicast(*mut rdma_cm_id, *mut c_void, *mut c_void) -> c_int = "int(struct rdma_cm_id *, struct sockaddr *, void *)";
    rdma_leave_multicast(*mut rdma_cm_id, *mut c_void) -> c_int = "int(struct rdma_cm_id *, struct sockaddr *)";
    rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int = "int(struct rdma_event_channel *, struct rdma_cm_event **)";
    rdma_ack_cm_event(*mut rdma_cm_event) -> c_int = "int(struct rdma_cm_event *)";
}
