//! The binary interface of `libucp.so.0`, on Sinew. `docs/mpi.md` is its manual.
//!
//! A handle is a pointer to one of the types here. Every `unsafe` function asks for what `ucp.h` does of
//! the arguments that it is passed, and for the worker's lock where it takes a worker.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function is a caller's pointers from end to end")]

mod access;
mod active;
mod context;
mod data;
mod endpoint;
mod generic;
mod memory;
mod params;
mod pool;
mod request;
mod status;
mod tagged;
mod worker;

pub use worker::worker_of_open_mpi;

use sinew_cabi::ucp::*;

sinew_cabi::unsupported! {
    Status = UCS_ERR_UNSUPPORTED =>
        ucp_conn_request_query ucp_dt_query ucp_ep_evaluate_perf ucp_listener_create ucp_listener_query ucp_listener_reject
        ucp_rkey_compare ucp_stream_recv_request_test ucp_worker_address_query
        ucp_device_counter_init ucp_device_local_mem_list_create ucp_device_remote_mem_list_create;
    StatusPtr = status::pointer(UCS_ERR_UNSUPPORTED) =>
        ucp_ep_modify_nb ucp_stream_recv_data_nb ucp_stream_recv_nb ucp_stream_recv_nbx ucp_stream_send_nb ucp_stream_send_nbx;
    isize = UCS_ERR_UNSUPPORTED.into() => ucp_stream_worker_poll;
    usize = 0 => ucp_device_counter_read ucp_device_get_mem_list_length ucp_request_alloc;
    () = () => ucp_device_mem_list_release ucp_listener_destroy ucp_mem_print_info ucp_stream_data_release;
}
