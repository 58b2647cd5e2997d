//! Tagged sends, receives and probes.

use crate::data::Stage;
use crate::endpoint::Endpoint;
use crate::params::{Params, Span, older};
use crate::request::{self, Kind};
use crate::status::{self, INVALID, NO_REQUEST, pointer};
use crate::worker::Worker;
use sinew::raw::{follow, from_anyone, listen_everywhere};
use sinew_cabi::export;
use sinew_cabi::ucp::*;
use sinew_core::engine::Mode;
use sinew_core::memory::{Cursor, ReceiveBuffer};
use sinew_core::table::Handle;
use std::ptr::null_mut;

/// Whether a short operation is tried first, with no lock and no request.
#[inline(always)]
fn is_usual(worker: &Worker, (buffer, _): Span) -> bool {
    !worker.lock.is_shared() && !buffer.is_null()
}

/// Sends a short message at once, if it can.
#[inline(always)]
unsafe fn try_send(endpoint: &Endpoint, span: Span, tag: u64, params: Params) -> bool {
    let bytes = params.plain_bytes(span);
    bytes.is_some_and(|bytes| (*endpoint.worker).raw.try_send(endpoint.peer.get(), tag, bytes))
}

/// Nothing on its way to the lane leaves the registers: a reload would wait for the last packet's stores.
#[inline(always)]
unsafe fn send(endpoint: &Endpoint, span: Span, tag: u64, params: Params) -> StatusPtr {
    if is_usual(&*endpoint.worker, span) && try_send(endpoint, span, tag, params) {
        return null_mut();
    }
    send_otherwise(endpoint, span, tag, params)
}

#[inline(never)]
unsafe fn send_otherwise(endpoint: &Endpoint, span: Span, tag: u64, params: Params) -> StatusPtr {
    let (worker, _held) = (&*endpoint.worker, (*endpoint.worker).lock.hold());
    if !is_usual(worker, span) && try_send(endpoint, span, tag, params) {
        return null_mut();
    }
    let (peer, will_wait) = (endpoint.peer.get(), !params.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL));
    let begin = |data, token| worker.raw.send(peer, tag, data, Mode::Standard, token, will_wait);
    let data = params.data(span);
    data.map_or_else(pointer, |data| request::send(endpoint, params, data, begin))
}

#[inline(always)]
unsafe fn receive(worker: &Worker, span: Span, tag: u64, mask: u64, params: Params) -> StatusPtr {
    if is_usual(worker, span)
        && params.may_end_at_once()
        && let Some(length) = params.unchecked(span).length()
    {
        if !params.has(UCP_OP_ATTR_FIELD_REQUEST) {
            return receive_plainly(worker, (span.0, length), tag, mask, params);
        }
        // Open MPI brings a request of its own only to a blocking receive.
        let (room, will_wait) = (Cursor::new(span.0.cast(), length), worker.is_of_open_mpi);
        if let Some(ended) = worker.raw.try_receive(tag, mask, room, will_wait) {
            request::received_at_once(worker, params, ended);
            return null_mut();
        }
    }
    receive_otherwise(worker, span, tag, mask, params)
}

/// A receive of so many bytes in one piece, on a worker that has no lock.
#[inline(never)]
unsafe fn receive_plainly(
    worker: &Worker,
    bytes: Span,
    tag: u64,
    mask: u64,
    params: Params,
) -> StatusPtr {
    post_receive(worker, tag, mask, params, |_| Ok(Cursor::new(bytes.0.cast(), bytes.1)))
}

#[inline(never)]
unsafe fn receive_otherwise(
    worker: &Worker,
    span: Span,
    tag: u64,
    mask: u64,
    params: Params,
) -> StatusPtr {
    let _held = worker.lock.hold();
    post_receive(worker, tag, mask, params, |stage| params.data(span)?.cursor(stage))
}

#[inline(always)]
unsafe fn post_receive(
    worker: &Worker,
    tag: u64,
    mask: u64,
    params: Params,
    room: impl FnOnce(&mut Stage) -> Result<ReceiveBuffer, Status>,
) -> StatusPtr {
    #[cold]
    fn has_arrived(worker: &Worker, tag: u64, mask: u64) -> bool {
        let found = worker.raw.probe(from_anyone(tag, mask), false);
        found.is_some_and(|found| worker.raw.driver().engine.has_arrived(found.handle))
    }
    request::start(
        worker,
        params,
        Kind::Tagged,
        #[inline(always)]
        || has_arrived(worker, tag, mask),
        #[inline(always)]
        |request, token| {
            let room = room(&mut request.stage)?;
            // MPICH's `MPI_Comm_accept`, and so its `MPI_Comm_spawn`, waits for a process whose address it does not
            // have yet. Its tag has 30 bits of its own, then the number 2, then zeros.
            if tag >> 30 == 2 && mask == u64::MAX {
                listen_everywhere();
            }
            let ended = worker.raw.receive(from_anyone(tag, mask), room, token);
            Ok(ended.map_err(|handle| request.subject = handle.0).ok())
        },
    )
}

fn with_request(datatype: u64, request: Any, more: u32) -> ucp_request_param_t {
    ucp_request_param_t { request, ..older(datatype, None, UCP_OP_ATTR_FIELD_REQUEST | more) }
}

export! {
    fn ucp_tag_send_nbx(endpoint: *const Endpoint, buffer: Any, count: usize, tag: u64, params: *const ucp_request_param_t) -> StatusPtr, needs(endpoint, params), else NO_REQUEST =>
        send(&*endpoint, (buffer, count), tag, Params(params));
    fn ucp_tag_send_nb(endpoint: *const Endpoint, buffer: Any, count: usize, datatype: u64, tag: u64, callback: Callback) -> StatusPtr, needs(endpoint), else NO_REQUEST =>
        send(&*endpoint, (buffer, count), tag, Params(&older(datatype, callback, 0)));
    fn ucp_tag_send_nbr(endpoint: *const Endpoint, buffer: Any, count: usize, datatype: u64, tag: u64, request: Any) -> Status, else INVALID =>
        status::of_pointer(ucp_tag_send_nbx(endpoint, buffer, count, tag, &with_request(datatype, request, 0))).unwrap_or(UCS_INPROGRESS);
    fn ucp_tag_send_sync_nbx(endpoint: *const Endpoint, buffer: Any, count: usize, tag: u64, params: *const ucp_request_param_t) -> StatusPtr, needs(endpoint, params), else NO_REQUEST => {
        let (worker, params, _held) = (&*(*endpoint).worker, Params(params), (*(*endpoint).worker).lock.hold());
        request::start(worker, params, Kind::Plain, || false, |request, token| {
            request.bind(&*endpoint);
            Ok(worker.raw.send((*endpoint).peer.get(), tag, params.data((buffer, count))?.cursor(&mut request.stage)?, Mode::Synchronous, token, false))
        })
    };
    fn ucp_tag_send_sync_nb(endpoint: *const Endpoint, buffer: Any, count: usize, datatype: u64, tag: u64, callback: Callback) -> StatusPtr, else NO_REQUEST =>
        ucp_tag_send_sync_nbx(endpoint, buffer, count, tag, &older(datatype, callback, 0));

    fn ucp_tag_recv_nbx(worker: *const Worker, buffer: Any, count: usize, tag: u64, mask: u64, params: *const ucp_request_param_t) -> StatusPtr, needs(worker, params), else NO_REQUEST =>
        receive(&*worker, (buffer, count), tag, mask, Params(params));
    fn ucp_tag_recv_nb(worker: *const Worker, buffer: Any, count: usize, datatype: u64, tag: u64, mask: u64, callback: Callback) -> StatusPtr, else NO_REQUEST =>
        ucp_tag_recv_nbx(worker, buffer, count, tag, mask, &older(datatype, callback, UCP_OP_ATTR_FLAG_NO_IMM_CMPL));
    fn ucp_tag_recv_nbr(worker: *const Worker, buffer: Any, count: usize, datatype: u64, tag: u64, mask: u64, request: Any) -> Status, else INVALID =>
        status::of_pointer(ucp_tag_recv_nbx(worker, buffer, count, tag, mask, &with_request(datatype, request, UCP_OP_ATTR_FLAG_NO_IMM_CMPL))).unwrap_or(UCS_OK);

    fn ucp_tag_probe_nb(worker: *const Worker, tag: u64, mask: u64, remove: i32, info: *mut ucp_tag_recv_info_t) -> u64, needs(worker, info), else 0 => {
        let _held = (*worker).lock.hold();
        (*worker).raw.probe(from_anyone(tag, mask), remove != 0).map_or(0, |found| {
            *info = ucp_tag_recv_info_t { sender_tag: found.tag, length: found.length as usize };
            found.handle.0
        })
    };
    fn ucp_tag_msg_recv_nbx(worker: *const Worker, buffer: Any, count: usize, message: u64, params: *const ucp_request_param_t) -> StatusPtr, needs(worker, params), else NO_REQUEST => {
        let (worker, params, _held) = (&*worker, Params(params), (*worker).lock.hold());
        let message = Handle(message);
        request::start(worker, params, Kind::Tagged, || worker.raw.driver().engine.has_arrived(message), |request, token| {
            let (room, driver) = (params.data((buffer, count))?.cursor(&mut request.stage)?, &mut *worker.raw.driver());
            driver.disarm();
            if driver.engine.receive_claimed(message, room) { Ok(follow(driver, Ok(message), token.expose_provenance())) } else { Err(INVALID) }
        })
    };
    fn ucp_tag_msg_recv_nb(worker: *const Worker, buffer: Any, count: usize, datatype: u64, message: u64, callback: Callback) -> StatusPtr, else NO_REQUEST =>
        ucp_tag_msg_recv_nbx(worker, buffer, count, message, &older(datatype, callback, UCP_OP_ATTR_FLAG_NO_IMM_CMPL));
}
