//! Requests. The caller's pointer is to the byte after one, where its own annex begins.

use crate::context::Annex;
use crate::data::{BYTES, Data, Stage};
use crate::endpoint::Endpoint;
use crate::generic::Staged;
use crate::status::{self, INVALID, host_only, pointer, unsupported};
use crate::worker::Worker;
use sinew::raw::{Progress, Token};
use sinew_cabi::ucp::*;
use sinew_cabi::{answer, export, given};
use sinew_core::engine::{Completion, End};
use sinew_core::handoff::Verdict;
use sinew_core::memory::SendBuffer;
use sinew_core::table::Handle;
use std::cell::UnsafeCell;
use std::mem::transmute;
use std::ptr::null_mut;

/// What a callback is told besides the status. An older callback takes fewer arguments, which C allows.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Plain,
    Tagged,
    Payload,
}

/// Who has a request.
#[derive(Clone, Copy, PartialEq)]
enum Owner {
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
/// The parts of a scatter-gather list.
const REMOTE_FIELDS: u32 =
    UCP_OP_ATTR_FIELD_REMOTE_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE | UCP_OP_ATTR_FIELD_REMOTE_COUNT;

#[repr(C)]
pub struct Request {
    worker: *const Worker,
    callback: Callback,
    user_data: Any,
    info: ucp_tag_recv_info_t,
    pub stage: Stage,
    /// Where a word's earlier value goes, and below, its bytes.
    pub reply: Any,
    /// What cancelling it goes by: a tagged receive's handle, or the address of an operation's endpoint, or 0.
    pub subject: u64,
    /// How many operations it stands for.
    pub parts: u32,
    pub width: u8,
    kind: Kind,
    owner: Owner,
    /// Whether its operation or its callback has yet to end.
    is_busy: bool,
    pub worst: Status,
    /// Any thread may read it. Once it is final, the request may be gone.
    status: Verdict,
}

// The annex is then aligned as `malloc` would have it.
const _: () = assert!(size_of::<Request>().is_multiple_of(16));

/// An operation's parameters. Only those in the mask are read.
#[derive(Clone, Copy)]
pub struct Params(pub *const ucp_request_param_t);

/// Those that an older call stands for.
#[inline(always)]
pub fn older(datatype: u64, cb: Callback, more: u32) -> ucp_request_param_t {
    let (op_attr_mask, none) =
        (UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_CALLBACK | more, null_mut());
    ucp_request_param_t {
        op_attr_mask,
        flags: 0,
        request: none,
        cb,
        datatype,
        user_data: none,
        reply_buffer: none,
        memory_type: 0,
        recv_info: none,
    }
}

impl Params {
    #[inline(always)]
    pub unsafe fn has(self, bits: u32) -> bool {
        (*self.0).op_attr_mask & bits != 0
    }

    /// Whether they are plain, and let an operation end within its call.
    #[inline(always)]
    pub unsafe fn may_end_at_once(self) -> bool {
        !self.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FIELD_MEMORY_TYPE | REMOTE_FIELDS)
            && !(self.has(UCP_OP_ATTR_FIELD_REQUEST) && (*self.0).request.is_null())
    }

    pub unsafe fn flags(self) -> u32 {
        if self.has(UCP_OP_ATTR_FIELD_FLAGS) { (*self.0).flags } else { 0 }
    }

    #[inline(always)]
    pub unsafe fn data(self, buffer: Any, count: usize) -> Result<Data, Status> {
        let Params(params) = self;
        host_only(given!(params.op_attr_mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE => memory_type))?;
        Ok(Data { buffer, count, datatype: self.datatype() })
    }

    #[inline(always)]
    pub unsafe fn datatype(self) -> u64 {
        if self.has(UCP_OP_ATTR_FIELD_DATATYPE) { (*self.0).datatype } else { BYTES }
    }
}

/// A worker's requests. The caller's hooks see each once, however often it is used.
pub struct Pool {
    annex: Annex,
    free: UnsafeCell<Vec<*mut Request>>,
    all: UnsafeCell<Vec<*mut Request>>,
}

impl Pool {
    pub fn new(annex: Annex) -> Pool {
        Pool { annex, free: Default::default(), all: Default::default() }
    }

    #[cold]
    unsafe fn grow(&self) -> Result<*mut Request, Status> {
        let request =
            libc::calloc(1, size_of::<Request>().saturating_add(self.annex.size)).cast::<Request>();
        if request.is_null() {
            return Err(UCS_ERR_NO_MEMORY);
        }
        (*self.all.get()).push(request);
        self.annex.init.inspect(|init| init(request.add(1).cast()));
        Ok(request)
    }

    #[inline(always)]
    unsafe fn put(&self, request: *mut Request) {
        (*request).owner = Owner::Pool;
        (*self.free.get()).push(request);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for &request in self.all.get_mut().iter() {
            // SAFETY: `grow` made it, and the worker's port has gone.
            unsafe {
                self.annex.cleanup.inspect(|cleanup| cleanup(request.add(1).cast()));
                (*request).stage.take().into_iter().for_each(|staged| staged.abandon());
                libc::free(request.cast());
            }
        }
    }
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
) -> Result<StatusPtr, Status> {
    if params.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL | REMOTE_FIELDS) {
        check_unusual(params)?;
        if !is_immediate() {
            return Err(UCS_ERR_NO_RESOURCE);
        }
    }
    let (Params(given), is_pooled) = (params, !params.has(UCP_OP_ATTR_FIELD_REQUEST));
    let request = match is_pooled {
        true => (*worker.pool.free.get()).pop().map_or_else(|| worker.pool.grow(), Ok)?,
        false if (*given).request.is_null() => return Err(INVALID),
        false => of((*given).request),
    };
    request.write(Request {
        worker,
        callback: given!(given.op_attr_mask & UCP_OP_ATTR_FIELD_CALLBACK => cb).flatten(),
        user_data: given!(given.op_attr_mask & UCP_OP_ATTR_FIELD_USER_DATA => user_data)
            .unwrap_or(null_mut()),
        info: ucp_tag_recv_info_t { sender_tag: 0, length: 0 },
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
        Ok(None) => return Ok(request.add(1).cast()),
        Ok(Some(outcome)) if params.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) => {
            if (*request).callback.is_some() {
                // MPICH finishes setting a receive up after this call, and its callback needs that.
                (*request).settle(outcome);
                worker.raw.report_later(request.cast(), outcome);
            } else {
                complete(request, outcome);
            }
            return Ok(request.add(1).cast());
        }
        Ok(Some(outcome)) => (*request).settle(outcome),
        Err(status) => status,
    };
    let (info, wanted) =
        ((*request).info, given!(given.op_attr_mask & UCP_OP_ATTR_FIELD_RECV_INFO => recv_info));
    match (kind, wanted.filter(|wanted| !wanted.is_null())) {
        (Kind::Tagged, Some(wanted)) => *wanted.cast() = info,
        (Kind::Payload, Some(wanted)) => *wanted.cast() = info.length,
        _ => {}
    }
    // Open MPI tests a request of its own without a look at what the call returned.
    ((*request).stage, (*request).status) = (None, Verdict::new(status as u32));
    if is_pooled {
        worker.pool.put(request);
    }
    Ok(pointer(status))
}

/// As [`start`], for a tagged receive that has ended well. A request of the caller's gets only what a test reads.
#[inline(always)]
pub unsafe fn received_at_once(worker: &Worker, Params(given): Params, ended: Completion) {
    let info = ucp_tag_recv_info_t { sender_tag: ended.tag, length: ended.length as usize };
    if let Some(own) = given!(given.op_attr_mask & UCP_OP_ATTR_FIELD_REQUEST => request) {
        let request = of(own);
        ((*request).worker, (*request).info, (*request).subject) = (worker, info, 0);
        ((*request).kind, (*request).owner) = (Kind::Tagged, Owner::Outside);
        (*request).status = Verdict::new(UCS_OK as u32);
    }
    let wanted = given!(given.op_attr_mask & UCP_OP_ATTR_FIELD_RECV_INFO => recv_info);
    if let Some(wanted) = wanted.filter(|wanted| !wanted.is_null()) {
        *wanted.cast() = info;
    }
}

#[cold]
unsafe fn check_unusual(params: Params) -> Result<(), Status> {
    if params.has(REMOTE_FIELDS) {
        Err(unsupported("a scatter-gather list"))
    } else if params.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
        Err(INVALID)
    } else {
        Ok(())
    }
}

/// As [`start`], for an operation of an endpoint's, which a forced close cancels.
#[inline(always)]
pub unsafe fn start_on(
    endpoint: &Endpoint,
    params: Params,
    is_immediate: impl FnOnce() -> bool,
    begin: impl FnOnce(&mut Request, Token) -> Result<Progress, Status>,
) -> Result<StatusPtr, Status> {
    start(
        &*endpoint.worker,
        params,
        Kind::Plain,
        is_immediate,
        #[inline(always)]
        |request, token| {
            request.subject = std::ptr::from_ref(endpoint).addr() as u64;
            begin(request, token)
        },
    )
}

/// Whether a request that has yet to end is one of those.
pub unsafe fn is_on(token: Token, endpoint: *const Endpoint) -> bool {
    let request = token.cast::<Request>();
    (*request).kind == Kind::Plain && (*request).subject == endpoint.addr() as u64
}

/// As [`start_on`], for an operation that ends when `data` has left. If the caller insists that it end
/// at once, short data is copied, and the operation goes on unwatched.
#[inline(always)]
pub unsafe fn send(
    endpoint: &Endpoint,
    params: Params,
    data: Data,
    begin: impl FnOnce(SendBuffer, Token) -> Progress,
) -> Result<StatusPtr, Status> {
    if params.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
        check_unusual(params)?;
        let bytes = data.as_slice().filter(|bytes| bytes.len() < LONGEST_COPIED);
        let bytes = bytes.filter(|_| (*endpoint.worker).raw.is_clear(endpoint.peer.get()));
        let (bytes, unwatched) = (bytes.ok_or(UCS_ERR_NO_RESOURCE)?, older(BYTES, None, 0));
        let started = start_on(
            endpoint,
            Params(&unwatched),
            || false,
            |request, token| Ok(begin(Staged::copy(bytes, &mut request.stage), token)),
        );
        return Ok(pointer(detach(started?).min(UCS_OK)));
    }
    start_on(
        endpoint,
        params,
        || false,
        |request, token| Ok(begin(data.source(&mut request.stage)?, token)),
    )
}

impl Request {
    #[inline(always)]
    unsafe fn settle(&mut self, Completion { end, tag, length, .. }: Completion) -> Status {
        if end == End::Done && self.width == 0 && self.stage.is_none() {
            (self.info, self.subject) =
                (ucp_tag_recv_info_t { sender_tag: tag, length: length as usize }, 0);
            return self.worst;
        }
        self.settle_otherwise(end, tag, length)
    }

    #[inline(never)]
    unsafe fn settle_otherwise(&mut self, end: End, tag: u64, length: u64) -> Status {
        let mut status = status::of(end);
        (self.info, self.subject) =
            (ucp_tag_recv_info_t { sender_tag: tag, length: length as usize }, 0);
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
    let Request { worker, callback, user_data, parts: 0, kind, owner, .. } = *request else {
        return;
    };
    (*request).status.give(status as u32);
    let info = ucp_tag_recv_info_t { sender_tag: outcome.tag, length: outcome.length as usize };
    let (handle, user) = (request.add(1).cast(), user_data);
    type Function = unsafe extern "C" fn();
    match (callback, kind) {
        (None, _) => {}
        (Some(call), Kind::Plain) => transmute::<Function, unsafe extern "C" fn(Any, Status, Any)>(
            call,
        )(handle, status, user),
        (Some(call), Kind::Tagged) => transmute::<
            Function,
            unsafe extern "C" fn(Any, Status, &ucp_tag_recv_info_t, Any),
        >(call)(handle, status, &info, user),
        (Some(call), Kind::Payload) => transmute::<
            Function,
            unsafe extern "C" fn(Any, Status, usize, Any),
        >(call)(handle, status, info.length, user),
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

/// Lets it go on unwatched, and says whether it does.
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
        if (*request).kind == Kind::Tagged && (*worker).raw.cancel(Handle::from_bits((*request).subject)) {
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
