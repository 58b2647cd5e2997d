//! Workers: progress, addresses, flushing and sleep.

use crate::context::{Context, OPEN_MPI, name};
use crate::data::BYTES;
use crate::endpoint::Endpoints;
use crate::request::{self, Kind, Params, Pool, older};
use crate::status::{INVALID, NO_REQUEST, attempt, attempt_start, tell, unsupported};
use libc::FILE;
use sinew::raw::RawWorker;
use sinew_cabi::ucp::*;
use sinew_cabi::{Lock, answer, export, given, print, text};
use sinew_core::engine::{Completion, Flush};
use sinew_core::handoff::Signal;
use sinew_core::wire::VERSION;
use std::ffi::{c_int, c_uint};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

/// Sinew has no such limit. Callers size buffers by it.
const LONGEST_HEADER: usize = 8000;

/// What an address starts with, so that one of the real UCX is not read beyond its end.
pub const MAGIC: [u8; 4] = [b'S', b'N', b'P', VERSION];

pub struct Worker {
    pub lock: Lock,
    /// It goes before the requests that it points to.
    pub raw: RawWorker,
    pub pool: Pool,
    pub endpoints: Endpoints,
    pub itself: Weak<Worker>,
    /// Whether the payloads of active messages must be aligned.
    pub aligns: bool,
    context: *const Context,
    thread_mode: u32,
    name: Name,
    signal: Signal,
    /// Whether its address has been asked for.
    pub is_known: AtomicBool,
}

// SAFETY: it is used under its lock, or else the caller has promised one thread at a time.
unsafe impl Send for Worker {}
// SAFETY: as above.
unsafe impl Sync for Worker {}

impl Worker {
    /// It takes the lock.
    #[inline(always)]
    pub unsafe fn progress(&self) -> c_uint {
        let _held = self.lock.hold();
        let (progressed, has_losses) = self.raw.progress(
            #[inline(always)]
            |token, ended| request::complete(token.cast(), ended),
        );
        c_uint::from(progressed)
            + if has_losses { self.endpoints.report_losses(&self.raw) } else { 0 }
    }

    unsafe fn flush(&self, params: Params) -> StatusPtr {
        let _held = self.lock.hold();
        attempt_start(|| {
            request::start(
                self,
                params,
                Kind::Plain,
                || self.raw.unflushed().is_empty(),
                |request, token| {
                    let (mut worst, mut pending) = (Completion::DONE, 0);
                    for peer in self.raw.unflushed() {
                        match self.raw.flush(peer, Flush::Sends, token) {
                            Some(outcome) if outcome.end != Completion::DONE.end => worst = outcome,
                            outcome => pending += u32::from(outcome.is_none()),
                        }
                    }
                    request.parts = pending.max(1);
                    request.worst = crate::status::of(worst.end);
                    Ok((pending == 0).then_some(worst))
                },
            )
        })
    }

    /// The caller frees it.
    unsafe fn address(&self) -> Result<(Any, usize), Status> {
        self.is_known.store(true, Ordering::Relaxed);
        copy_out(&[&MAGIC, self.raw.address()].concat())
    }

    unsafe fn arm(&self) -> Status {
        let _held = self.lock.hold();
        let has_losses = self.endpoints.report_losses(&self.raw) > 0;
        // A signal is looked for after arming, so that one is either seen here or wakes the sleeper.
        self.raw.arm().map_or_else(tell, |is_armed| {
            if self.signal.take() || has_losses || !is_armed { UCS_ERR_BUSY } else { UCS_OK }
        })
    }
}

/// The worker of Open MPI's messages, until libucc takes it.
static OF_OPEN_MPI: parking_lot::Mutex<Weak<Worker>> = parking_lot::Mutex::new(Weak::new());

/// Has `join` run collectives on the worker of Open MPI's messages, with its lock. That is offered once, and only if
/// it has a lock where one `is_needed`.
pub fn share_worker<T>(is_needed: bool, join: impl FnOnce(&RawWorker, Lock) -> T) -> Option<T> {
    let worker = std::mem::take(&mut *OF_OPEN_MPI.lock()).upgrade();
    worker
        .filter(|worker| worker.lock.is_shared() || !is_needed)
        .map(|worker| join(&worker.raw, worker.lock.clone()))
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _held = self.lock.hold();
        self.raw.abandon_operations();
    }
}

/// A copy for `free` to take back.
pub unsafe fn copy_out(bytes: &[u8]) -> Result<(Any, usize), Status> {
    let copy = std::ptr::NonNull::new(libc::malloc(bytes.len())).ok_or(UCS_ERR_NO_MEMORY)?.as_ptr();
    copy.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len());
    Ok((copy, bytes.len()))
}

export! {
    fn ucp_worker_create(context: *const Context, params: *const ucp_worker_params_t, made: *mut *const Worker) -> Status, needs(context, params, made), else INVALID => attempt(|| {
        let thread_mode = given!(params.field_mask & UCP_WORKER_PARAM_FIELD_THREAD_MODE => thread_mode).unwrap_or(UCS_THREAD_MODE_SINGLE);
        let alignment = given!(params.field_mask & UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT => am_alignment).unwrap_or(1);
        let given_name = given!(params.field_mask & UCP_WORKER_PARAM_FIELD_NAME => name).and_then(|given| text(given));
        let name = given_name.map_or_else(|| name(&format!("sinew:{}", std::process::id())), name);
        // A mask of processors is a preference, and an armed worker wakes for any new event, whatever `events` says.
        if thread_mode > UCS_THREAD_MODE_MULTI || !alignment.is_power_of_two() {
            return Err(INVALID);
        } else if alignment > 16 || (*params).field_mask & UCP_WORKER_PARAM_FIELD_EVENT_FD != 0 {
            return Err(unsupported("a worker with `event_fd`, or with `am_alignment` above 16,"));
        }
        if given!(params.field_mask & UCP_WORKER_PARAM_FIELD_EVENTS => events).is_some_and(|events| events & UCP_WAKEUP_EDGE != 0) {
            return Err(unsupported("UCP_WAKEUP_EDGE"));
        }
        let raw = RawWorker::open((*context).builder.clone(), (*context).size, (*context).tag_layout).map_err(tell)?;
        raw.introduce("libucp");
        let worker = Arc::new_cyclic(|itself| Worker {
            lock: Lock::new(thread_mode == UCS_THREAD_MODE_MULTI || (*context).shares_workers),
            raw,
            pool: Pool::new((*context).annex),
            endpoints: Endpoints::default(),
            itself: itself.clone(),
            aligns: alignment > 1,
            context,
            thread_mode,
            name,
            signal: Signal::default(),
            is_known: false.into(),
        });
        *made = Arc::as_ptr(&worker);
        if (*context).tag_layout == Some(OPEN_MPI) {
            *OF_OPEN_MPI.lock() = Arc::downgrade(&worker);
        }
        (*context).workers.lock().push(worker);
        Ok(())
    });
    fn ucp_worker_destroy(worker: *const Worker), needs(worker), else () => {
        let gone = Vec::from_iter((*(*worker).context).workers.lock().extract_if(.., |other| Arc::as_ptr(other) == worker));
        drop(gone);
    };
    fn ucp_worker_query(worker: *const Worker, attr: *mut ucp_worker_attr_t) -> Status, needs(worker, attr), else INVALID => attempt(|| {
        // One address serves every peer, so there is no shorter one for `UCP_WORKER_ADDRESS_FLAG_NET_ONLY`.
        if (*attr).field_mask & UCP_WORKER_ATTR_FIELD_ADDRESS != 0 {
            ((*attr).address, (*attr).address_length) = (*worker).address()?;
        }
        answer!(attr.field_mask:
            UCP_WORKER_ATTR_FIELD_THREAD_MODE => thread_mode = (*worker).thread_mode,
            UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER => max_am_header = LONGEST_HEADER,
            UCP_WORKER_ATTR_FIELD_NAME => name = (*worker).name,
            UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING => max_debug_string = 64);
        Ok(())
    });
    fn ucp_worker_get_address(worker: *const Worker, address: *mut Any, length: *mut usize) -> Status, needs(worker, address, length), else INVALID =>
        attempt(|| (*worker).address().map(|copy| (*address, *length) = copy));
    fn ucp_worker_release_address(_worker: Any, address: Any), else () => libc::free(address);
    fn ucp_worker_print_info(_worker: Any, stream: *mut FILE), else () => print(stream, "SINEW_STATS=y prints a worker's counters");
    fn ucp_worker_progress(worker: *const Worker) -> c_uint, needs(worker), else 0 => (*worker).progress();

    fn ucp_worker_flush_nbx(worker: *const Worker, params: *const ucp_request_param_t) -> StatusPtr, needs(worker, params), else NO_REQUEST => (*worker).flush(Params(params));
    fn ucp_worker_flush_nb(worker: *const Worker, _flags: c_uint, callback: Callback) -> StatusPtr, else NO_REQUEST => ucp_worker_flush_nbx(worker, &older(BYTES, callback, 0));
    fn ucp_worker_flush(worker: *const Worker) -> Status, needs(worker), else INVALID => request::wait(&*worker, ucp_worker_flush_nb(worker, 0, None));
    fn ucp_worker_fence(worker: *const Worker) -> Status, needs(worker), else INVALID => {
        let _held = (*worker).lock.hold();
        (*worker).raw.fence().map_or_else(tell, |()| UCS_OK)
    };

    fn ucp_worker_get_efd(worker: *const Worker, fd: *mut c_int) -> Status, needs(worker, fd), else INVALID => {
        *fd = (*worker).raw.descriptor();
        UCS_OK
    };
    fn ucp_worker_arm(worker: *const Worker) -> Status, needs(worker), else INVALID => (*worker).arm();
    fn ucp_worker_wait(worker: *const Worker) -> Status, needs(worker), else INVALID => match (*worker).arm() {
        UCS_OK => {
            libc::poll(&mut libc::pollfd { fd: (*worker).raw.descriptor(), events: libc::POLLIN, revents: 0 }, 1, -1);
            UCS_OK
        }
        UCS_ERR_BUSY => UCS_OK,
        failed => failed,
    };
    fn ucp_worker_wait_mem(_worker: Any, _address: Any), else () => std::hint::spin_loop();
    fn ucp_worker_signal(worker: *const Worker) -> Status, needs(worker), else INVALID => {
        (*worker).signal.raise();
        (*worker).raw.wake();
        UCS_OK
    };
}
