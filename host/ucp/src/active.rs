//! Active messages.

use crate::endpoint::Endpoint;
use crate::request::{self, Kind, Params, older};
use crate::status::{self, INVALID, NO_REQUEST, attempt, attempt_start};
use crate::worker::Worker;
use sinew::raw::{Arrival, Carriage, Outcome, RendezvousDescriptor, notes};
use sinew_cabi::ucp::*;
use sinew_cabi::{export, given};
use sinew_core::engine::End;
use sinew_core::memory::SendBuffer;
use sinew_core::wire::Refusal;
use std::ffi::c_uint;

/// What is in front of a payload that a handler may keep. A rendezvous descriptor has no bytes behind it.
#[repr(C, align(16))]
struct Kept {
    descriptor: Option<RendezvousDescriptor>,
    length: usize,
    /// Whether its handler still runs, and whether the payload has been received or released.
    is_lent: bool,
    is_taken: bool,
}

/// The sender of a rendezvous descriptor that has not been received gets `status`.
unsafe fn release(worker: &Worker, kept: *mut Kept, status: Status) {
    if let Some(descriptor) = (*kept).descriptor.take() {
        worker.port.refuse(descriptor, Refusal(status.min(UCS_OK) as u8));
    }
    (*kept).is_taken = true;
    if !(*kept).is_lent {
        libc::free(kept.cast());
    }
}

/// Calls a handler with the payload, its length and its flags.
#[inline(always)]
unsafe fn lend(
    worker: &Worker,
    payload: Result<&[u8], RendezvousDescriptor>,
    may_keep: bool,
    call: impl FnOnce(Any, usize, u64) -> Status,
) {
    let (bytes, length, flag) = match payload {
        Ok(bytes) if !may_keep && !worker.aligns => {
            call(bytes.as_ptr() as Any, bytes.len(), 0);
            return;
        }
        Ok(bytes) => (bytes, bytes.len(), UCP_AM_RECV_ATTR_FLAG_DATA),
        Err(descriptor) => (&[][..], descriptor.length(), UCP_AM_RECV_ATTR_FLAG_RNDV),
    };
    let kept = libc::malloc(size_of::<Kept>() + bytes.len()).cast::<Kept>();
    if kept.is_null() {
        if let Err(descriptor) = payload {
            worker.port.refuse(descriptor, Refusal(UCS_ERR_NO_MEMORY as u8));
        }
        return notes::warn("an active message is dropped: there is no memory to keep it in");
    }
    kept.write(Kept { descriptor: payload.err(), length, is_lent: true, is_taken: false });
    kept.add(1).cast::<u8>().copy_from(bytes.as_ptr(), bytes.len());
    let status = call(kept.add(1).cast(), length, flag);
    (*kept).is_lent = false;
    if status != UCS_INPROGRESS || (*kept).is_taken {
        release(worker, kept, status);
    }
}

export! {
    fn ucp_worker_set_am_recv_handler(worker: *const Worker, params: *const ucp_am_handler_param_t) -> Status, needs(worker, params), else INVALID => attempt(|| {
        let id = given!(params.field_mask & UCP_AM_HANDLER_PARAM_FIELD_ID => id).and_then(|id| u16::try_from(id).ok()).ok_or(INVALID)?;
        let handler = given!(params.field_mask & UCP_AM_HANDLER_PARAM_FIELD_CB => cb).ok_or(INVALID)?;
        let argument = given!(params.field_mask & UCP_AM_HANDLER_PARAM_FIELD_ARG => arg).unwrap_or(std::ptr::null_mut());
        let may_keep = given!(params.field_mask & UCP_AM_HANDLER_PARAM_FIELD_FLAGS => flags).unwrap_or(0) & UCP_AM_FLAG_PERSISTENT_DATA != 0;
        let _held = (*worker).lock.hold();
        (*worker).port.set_handler(id, handler.map(|call| move |Arrival { from, header, payload }: Arrival<'_>| {
            let reply_ep = (*worker).endpoints.for_reply(&*worker, from) as Any;
            lend(&*worker, payload, may_keep, |data, length, flag| {
                let about = ucp_am_recv_param_t { recv_attr: UCP_AM_RECV_ATTR_FIELD_REPLY_EP | flag, reply_ep };
                call(argument, header.as_ptr().cast(), header.len(), data, length, &about)
            });
        }));
        Ok(())
    });
    fn ucp_worker_set_am_handler(worker: *const Worker, id: u16, handler: OnWhole, argument: Any, flags: u32) -> Status, needs(worker), else INVALID => {
        let _held = (*worker).lock.hold();
        (*worker).port.set_handler(id, handler.map(|call| move |Arrival { from, payload, .. }: Arrival<'_>| match payload {
            Ok(_) => lend(&*worker, payload, flags & UCP_AM_FLAG_PERSISTENT_DATA != 0, |data, length, flag| {
                let reply_ep = (*worker).endpoints.for_reply(&*worker, from) as Any;
                call(argument, data, length, reply_ep, if flag == 0 { 0 } else { UCP_CB_PARAM_FLAG_DATA })
            }),
            Err(descriptor) => {
                sinew_cabi::regret("a long message of ucp_am_send_nbx for a handler of ucp_worker_set_am_handler");
                (*worker).port.refuse(descriptor, Refusal(UCS_ERR_UNSUPPORTED as u8));
            }
        }));
        UCS_OK
    };

    fn ucp_am_send_nbx(endpoint: *const Endpoint, id: c_uint, header: Any, header_length: usize, buffer: Any, count: usize, params: *const ucp_request_param_t) -> StatusPtr,
        needs(endpoint, params), else NO_REQUEST => attempt_start(|| {
        let (worker, params, _held) = (&*(*endpoint).worker, Params(params), (*(*endpoint).worker).lock.hold());
        let header = crate::data::Data { buffer: header, count: header_length, datatype: crate::data::BYTES }.as_slice();
        let front = u16::try_from(id).ok().zip(header).ok_or(INVALID)?;
        // The header is always copied, and the handler always gets an endpoint to reply on.
        let carriage = match params.flags() & (UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_RNDV) {
            0 if params.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) => Carriage::Eager,
            0 => Carriage::Auto,
            UCP_AM_SEND_FLAG_EAGER => Carriage::Eager,
            UCP_AM_SEND_FLAG_RNDV if params.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) => return Err(UCS_ERR_NO_RESOURCE),
            UCP_AM_SEND_FLAG_RNDV => Carriage::Rendezvous,
            _ => return Err(INVALID),
        };
        request::send(&*endpoint, params, params.data(buffer, count)?, |payload, token| {
            worker.port.send_active((*endpoint).link, front, payload, carriage, token)
        })
    });
    fn ucp_am_send_nb(endpoint: *const Endpoint, id: u16, buffer: Any, count: usize, datatype: u64, callback: Callback, flags: c_uint) -> StatusPtr, else NO_REQUEST => {
        let params = ucp_request_param_t { flags: flags | UCP_AM_SEND_FLAG_EAGER, ..older(datatype, callback, UCP_OP_ATTR_FIELD_FLAGS) };
        ucp_am_send_nbx(endpoint, id.into(), std::ptr::null_mut(), 0, buffer, count, &params)
    };

    fn ucp_am_recv_data_nbx(worker: *const Worker, data: *mut u8, buffer: Any, count: usize, params: *const ucp_request_param_t) -> StatusPtr, needs(worker, data, params), else NO_REQUEST => {
        let (worker, params, kept, _held) = (&*worker, Params(params), data.cast::<Kept>().sub(1), (*worker).lock.hold());
        let started = attempt_start(|| request::start(worker, params, Kind::Payload, || (*kept).descriptor.is_none(), |request, token| {
            let (room, length) = (params.data(buffer, count)?.room(&mut request.stage)?, (*kept).length);
            let progress = (*kept).descriptor.take().map_or_else(|| {
                let end = if length <= room.len() { End::Done } else { End::Truncated };
                SendBuffer::new(data, length).deliver(room);
                Some(Outcome { end, tag: 0, length: length as u64 })
            }, |descriptor| worker.port.fetch(descriptor, room, token));
            Ok(progress)
        }));
        // The descriptor is ours even if that has failed.
        release(worker, kept, status::of_pointer(started).unwrap_or(UCS_OK));
        started
    };
    fn ucp_am_data_release(worker: *const Worker, data: *mut u8), needs(worker, data), else () => {
        let _held = (*worker).lock.hold();
        release(&*worker, data.cast::<Kept>().sub(1), UCS_OK);
    };
}
