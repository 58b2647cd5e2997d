//! Requests. The caller's pointer is to the byte after one, where its own annex begins.

use crate::data::{BYTES, Data, Stage};
use crate::endpoint::Endpoint;
use crate::generic::Staged;
use crate::params::{Params, REMOTE_FIELDS, older};
use crate::status::{self, INVALID, NO_REQUEST, pointer};
use crate::worker::Worker;
use sinew::raw::{Progress, Token};
use sinew_cabi::ucp::*;
use sinew_cabi::{answer, export, given};
use sinew_core::engine::{Completion, End};
use sinew_core::handoff::Verdict;
use sinew_core::memory::SendBuffer;
use sinew_core::table::Handle;
use std::mem::transmute;
use std::ptr::null_mut;

/// What a callback is told besides the status. An older callback takes fewer arguments, which C allows.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Plain,
    Tagged,
    Payload,
}

type Untyped = unsafe extern "C" fn();
type OnEnd = unsafe extern "C" fn(Any, Status, Any);
type OnReceived<Info> = unsafe extern "C" fn(Any, Status, Info, Any);

/// Who has a request.
#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    /// The caller, in memory of its own.
    Outside,
    /// The caller, until it frees it.
    Caller,
    /// The caller has freed it, and it goes to the pool once its callback has returned.
    Operation,
    Pool,
}

/// The longest data that is copied, so that its operation can end at once.
const LONGEST_COPIED: usize = 8 << 10;

#[repr(C)]
pub struct Request {
    worker: *const Worker,
    callback: Callback,
    user_data: Any,
    info: ucp_tag_recv_info_t,
    pub stage: Stage,
    /// Where an atomic's earlier value goes. It is `width` bytes long.
    pub reply: Any,
    /// What cancelling it goes by: a tagged receive's handle, or the serial number of an operation's endpoint, or 0.
    pub subject: u64,
    /// How many operations it stands for.
    pub parts: u32,
    pub width: u8,
    kind: Kind,
    pub owner: Owner,
    /// Whether its operation or its callback has yet to end.
    is_busy: bool,
    pub worst: Status,
    /// Any thread may read it. Once it is final, the request may be gone.
    status: Verdict,
}

// The annex is then aligned as `malloc` would have it.
const _: () = assert!(size_of::<Request>().is_multiple_of(16));

#[inline(always)]
fn info_of(ended: Completion) -> ucp_tag_recv_info_t {
    ucp_tag_recv_info_t { sender_tag: ended.tag, length: ended.length as usize }
}

/// Makes a request, has `begin` start its operation, and returns what the C function does.
/// `is_immediate` says whether it would end at once, and is asked only if the caller insists on that.
///
/// `UCP_OP_ATTR_FLAG_FAST_CMPL`, `UCP_OP_ATTR_FLAG_MULTI_SEND` and a memory handle only hint at a protocol.
#[inline(always)]
pub unsafe fn start(
    worker: &Worker,
    params: Params,
    kind: Kind,
    is_immediate: impl FnOnce() -> bool,
    begin: impl FnOnce(&mut Request, Token) -> Result<Progress, Status>,
) -> StatusPtr {
    if params.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL | REMOTE_FIELDS) {
        if let Some(status) = params.refusal() {
            return pointer(status);
        } else if !is_immediate() {
            return pointer(UCS_ERR_NO_RESOURCE);
        }
    }
    let (Params(given), is_pooled) = (params, !params.has(UCP_OP_ATTR_FIELD_REQUEST));
    let request = match is_pooled {
        true => match worker.pool.take() {
            Some(request) => request,
            None => return pointer(UCS_ERR_NO_MEMORY),
        },
        false if (*given).request.is_null() => return NO_REQUEST,
        false => of((*given).request),
    };
    request.write(Request {
        worker,
        callback: given!(given.op_attr_mask & UCP_OP_ATTR_FIELD_CALLBACK => cb).flatten(),
        user_data: given!(given.op_attr_mask & UCP_OP_ATTR_FIELD_USER_DATA => user_data)
            .unwrap_or(null_mut()),
        info: Default::default(),
        stage: None,
        reply: null_mut(),
        subject: 0,
        parts: 1,
        width: 0,
        kind,
        owner: if is_pooled { Owner::Caller } else { Owner::Outside },
        is_busy: true,
        worst: UCS_OK,
        status: Verdict::new(UCS_INPROGRESS as u32),
    });
    let status = match begin(&mut *request, request.cast()) {
        Ok(None) => return request.add(1).cast(),
        Ok(Some(outcome)) if params.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) => {
            if (*request).callback.is_some() {
                // MPICH finishes setting a receive up after this call, and its callback needs that.
                (*request).settle(outcome);
                let driver = &mut *worker.raw.driver();
                driver.disarm();
                let queued = driver.engine.report_ended(outcome, request.expose_provenance());
                queued.expect("there is memory for one more request");
            } else {
                complete(request, outcome);
            }
            return request.add(1).cast();
        }
        Ok(Some(outcome)) => (*request).settle(outcome),
        Err(status) => status,
    };
    match (kind, params.recv_info()) {
        (Kind::Tagged, Some(wanted)) => *wanted.cast() = (*request).info,
        (Kind::Payload, Some(wanted)) => *wanted.cast() = (*request).info.length,
        _ => {}
    }
    // Open MPI tests a request of its own without a look at what the call returned.
    ((*request).stage, (*request).status) = (None, Verdict::new(status as u32));
    if is_pooled {
        worker.pool.put(request);
    }
    pointer(status)
}

/// As [`start`], for a tagged receive that has ended well. A request of the caller's gets only what a test reads.
#[inline(always)]
pub unsafe fn received_at_once(worker: &Worker, params: Params, ended: Completion) {
    let (Params(given), info) = (params, info_of(ended));
    if let Some(own) = given!(given.op_attr_mask & UCP_OP_ATTR_FIELD_REQUEST => request) {
        let request = of(own);
        ((*request).worker, (*request).info, (*request).subject) = (worker, info, 0);
        ((*request).kind, (*request).owner) = (Kind::Tagged, Owner::Outside);
        (*request).status = Verdict::new(UCS_OK as u32);
    }
    if let Some(wanted) = params.recv_info() {
        *wanted.cast() = info;
    }
}

/// As [`start`], for an operation of an endpoint's that ends when `data` has left. If the caller insists that it
/// end at once, short data is copied, and the operation goes on unwatched.
#[inline(always)]
pub unsafe fn send(
    endpoint: &Endpoint,
    params: Params,
    data: Data,
    begin: impl FnOnce(SendBuffer, Token) -> Progress,
) -> StatusPtr {
    let worker = &*endpoint.worker;
    if params.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
        if let Some(status) = params.refusal() {
            return pointer(status);
        }
        let bytes = data.as_slice().filter(|bytes| bytes.len() < LONGEST_COPIED);
        let is_clear = || worker.raw.driver().engine.is_clear(endpoint.peer.get());
        let Some(bytes) = bytes.filter(|_| is_clear()) else { return pointer(UCS_ERR_NO_RESOURCE) };
        let begin = |request: &mut Request, token| {
            request.bind(endpoint);
            Ok(begin(Staged::copy(bytes, &mut request.stage), token))
        };
        let started = start(worker, Params(&older(BYTES, None, 0)), Kind::Plain, || false, begin);
        return pointer(detach(started).min(UCS_OK));
    }
    let begin = |request: &mut Request, token| {
        request.bind(endpoint);
        Ok(begin(data.cursor(&mut request.stage)?, token))
    };
    start(worker, params, Kind::Plain, || false, begin)
}

impl Request {
    /// Has a forced close of `endpoint` cancel its operation.
    #[inline(always)]
    pub fn bind(&mut self, endpoint: &Endpoint) {
        self.subject = endpoint.serial;
    }

    pub fn is_bound(&self, endpoint: &Endpoint) -> bool {
        self.kind == Kind::Plain && self.subject == endpoint.serial
    }

    #[inline(always)]
    unsafe fn settle(&mut self, ended: Completion) -> Status {
        (self.info, self.subject) = (info_of(ended), 0);
        let is_simple = ended.end == End::Done && self.width == 0 && self.stage.is_none();
        if is_simple { self.worst } else { self.settle_otherwise(ended.end, ended.tag) }
    }

    #[inline(never)]
    unsafe fn settle_otherwise(&mut self, end: End, tag: u64) -> Status {
        let mut status = status::of(end);
        match self.width {
            _ if status != UCS_OK => {}
            4 => self.reply.cast::<u32>().write_unaligned(tag as u32),
            8 => self.reply.cast::<u64>().write_unaligned(tag),
            _ => {}
        }
        if let Some(staged) = self.stage.take().filter(|_| status == UCS_OK) {
            status = staged.conclude();
        }
        self.worst = self.worst.min(status);
        self.worst
    }
}

/// Ends one of a request's operations, and with the last of them the request.
#[inline(always)]
pub unsafe fn complete(request: *mut Request, outcome: Completion) {
    let status = (*request).settle(outcome);
    (*request).parts -= 1;
    let Request { worker, callback, user_data: user, parts: 0, kind, owner, .. } = *request else {
        return;
    };
    (*request).status.give(status as u32);
    if let Some(call) = callback {
        let (handle, info) = (request.add(1).cast(), info_of(outcome));
        match kind {
            Kind::Plain => transmute::<Untyped, OnEnd>(call)(handle, status, user),
            Kind::Tagged => transmute::<Untyped, OnReceived<_>>(call)(handle, status, &info, user),
            Kind::Payload => {
                transmute::<Untyped, OnReceived<_>>(call)(handle, status, info.length, user)
            }
        }
    }
    // One of the caller's own may be gone by now. One of ours cannot be, as freeing takes the lock.
    if owner != Owner::Outside {
        (*request).is_busy = false;
        if (*request).owner == Owner::Operation {
            (*worker).pool.put(request);
        }
    }
}

#[inline(always)]
unsafe fn of(handle: Any) -> *mut Request {
    handle.cast::<Request>().sub(1)
}

#[inline(always)]
unsafe fn test(handle: Any, info: *mut ucp_tag_recv_info_t) -> Status {
    let status = (*of(handle)).status.read() as Status;
    if status != UCS_INPROGRESS && !info.is_null() && (*of(handle)).kind == Kind::Tagged {
        *info = (*of(handle)).info;
    }
    status
}

#[inline(always)]
unsafe fn release(handle: Any, keeps_callback: bool) {
    if status::of_pointer(handle).is_some() {
        return;
    }
    let (request, worker) = (of(handle), &*(*of(handle)).worker);
    let _held = worker.lock.hold();
    match (*request).owner {
        // MPICH releases some requests twice.
        Owner::Outside | Owner::Pool => {}
        _ if (*request).is_busy => {
            (*request).owner = Owner::Operation;
            (*request).callback = (*request).callback.filter(|_| keeps_callback);
        }
        _ => worker.pool.put(request),
    }
}

/// Waits for what an operation has returned.
pub unsafe fn wait(worker: &Worker, started: StatusPtr) -> Status {
    status::of_pointer(started).unwrap_or_else(|| {
        while test(started, null_mut()) == UCS_INPROGRESS {
            worker.progress();
        }
        (test(started, null_mut()), release(started, false)).0
    })
}

/// Lets an operation go on unwatched. Returns its status, which may be `UCS_INPROGRESS`.
#[inline(always)]
pub unsafe fn detach(started: StatusPtr) -> Status {
    release(started, false);
    status::of_pointer(started).unwrap_or(UCS_INPROGRESS)
}

export! {
    fn ucp_request_check_status(request: Any) -> Status, needs(request), else INVALID => test(request, null_mut());
    fn ucp_request_is_completed(request: Any) -> i32, needs(request), else 1 => (test(request, null_mut()) != UCS_INPROGRESS).into();
    fn ucp_request_test(request: Any, info: *mut ucp_tag_recv_info_t) -> Status, needs(request), else INVALID => test(request, info);
    fn ucp_tag_recv_request_test(request: Any, info: *mut ucp_tag_recv_info_t) -> Status, needs(request), else INVALID => test(request, info);
    fn ucp_request_free(request: Any), else () => release(request, false);
    fn ucp_request_release(request: Any), else () => release(request, true);
    fn ucp_request_cancel(worker: *const Worker, request: Any), needs(worker, request), else () => {
        let (_held, request) = ((*worker).lock.hold(), of(request));
        if (*request).kind == Kind::Tagged && (*worker).raw.driver().engine.retract(Handle((*request).subject)) {
            complete(request, Completion::bare(End::Cancelled));
        }
    };
    fn ucp_request_query(request: Any, attr: *mut ucp_request_attr_t) -> Status, needs(request, attr), else INVALID => {
        if let Some(text) = given!(attr.field_mask & UCP_REQUEST_ATTR_FIELD_INFO_STRING => debug_string) {
            let Some(size) = given!(attr.field_mask & UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE => debug_string_size) else { return INVALID };
            libc::snprintf(text, size, c"a request of Sinew's".as_ptr());
        }
        answer!(attr.field_mask: UCP_REQUEST_ATTR_FIELD_STATUS => status = test(request, null_mut()), UCP_REQUEST_ATTR_FIELD_MEM_TYPE => mem_type = UCS_MEMORY_TYPE_HOST);
        UCS_OK
    };
}
