//! Workers: progress, addresses, flushing and sleep.

use crate::context::{Context, OPEN_MPI, name};
use crate::data::BYTES;
use crate::endpoint::Endpoints;
use crate::params::{Params, older};
use crate::pool::Pool;
use crate::request::{self, Kind, Request};
use crate::status::{INVALID, NO_REQUEST, attempt, tell, unsupported};
use libc::FILE;
use sinew::raw::{Driver, Progress, RawWorker, Token, follow};
use sinew_cabi::ucp::*;
use sinew_cabi::{Lock, answer, export, given, print, text};
use sinew_core::Peer;
use sinew_core::engine::{Completion, Flush};
use sinew_core::handoff::Signal;
use sinew_core::table::Handle;
use sinew_core::wire::VERSION;
use std::cell::Cell;
use std::ffi::{c_int, c_uint};
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

/// Sinew has no such limit. Callers size buffers by it.
const LONGEST_HEADER: usize = 8000;

/// How many idle polls yield, after one by another thread.
const YIELDS: u32 = 4096;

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
    /// The longest header and payload that travel together, within a node and between nodes.
    pub eager_below: [u64; 2],
    pub is_of_open_mpi: bool,
    /// The thread that last found nothing to do, and how many more such polls offer their processor to the others.
    waiter: Cell<(libc::pthread_t, u32)>,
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
        let held = self.lock.hold();
        let (progressed, has_losses) = self.raw.progress(
            #[inline(always)]
            |token, ended| request::complete(token.cast(), ended),
        );
        let reported = if has_losses { self.endpoints.report_losses(&self.raw) } else { 0 };
        if held.is_some() && !progressed && self.has_other_waiters() {
            drop(held);
            std::thread::yield_now();
        }
        c_uint::from(progressed) + reported
    }

    /// Whether another thread has polled lately. It may share this one's processor, and have the work that our peer
    /// waits for.
    #[inline(never)]
    unsafe fn has_other_waiters(&self) -> bool {
        let (me, (last, left)) = (libc::pthread_self(), self.waiter.get());
        let left = if last == me || last == 0 { left.saturating_sub(1) } else { YIELDS };
        self.waiter.set((me, left));
        left > 0
    }

    /// The peers whose flush would not end at once.
    fn unflushed(&self) -> Vec<Peer> {
        sinew_core::direct::flush();
        let engine = &self.raw.driver().engine;
        let peers = (0..engine.fabric().routes.len() as u32).map(Peer);
        peers.filter(|&peer| !engine.is_flushed(peer, Flush::Sends)).collect()
    }

    /// Starts a flush of what has been started with `peer`.
    #[inline]
    pub fn flush_peer(&self, peer: Peer, flush: Flush, token: Token) -> Progress {
        sinew_core::direct::flush();
        let driver = &mut *self.raw.driver();
        if driver.engine.is_flushed(peer, flush) {
            return Some(Completion::DONE);
        }
        driver.disarm();
        let started = driver.engine.flush(peer, flush);
        follow(driver, started, token.expose_provenance())
    }

    unsafe fn flush(&self, params: Params) -> StatusPtr {
        let _held = self.lock.hold();
        let begin = |request: &mut Request, token| {
            let (mut worst, mut pending) = (Completion::DONE, 0);
            for peer in self.unflushed() {
                match self.flush_peer(peer, Flush::Sends, token) {
                    Some(outcome) if outcome.end != Completion::DONE.end => worst = outcome,
                    outcome => pending += u32::from(outcome.is_none()),
                }
            }
            (request.parts, request.worst) = (pending.max(1), crate::status::of(worst.end));
            Ok((pending == 0).then_some(worst))
        };
        request::start(self, params, Kind::Plain, || self.unflushed().is_empty(), begin)
    }

    /// The caller frees it.
    unsafe fn address(&self) -> Result<(Any, usize), Status> {
        self.is_known.store(true, Ordering::Relaxed);
        copy_out(&[&MAGIC, self.raw.address()].concat())
    }

    unsafe fn arm(&self) -> Status {
        let _held = self.lock.hold();
        let has_losses = self.endpoints.report_losses(&self.raw) > 0;
        let driver = &mut *self.raw.driver();
        // A signal is looked for after arming, so that one is either seen here or wakes the sleeper.
        driver.arm().map_or_else(tell, |is_armed| {
            let has_news = self.signal.take() || has_losses || driver.has_new_losses;
            let has_work = driver.engine.has_reported() || driver.engine.has_active();
            let is_busy = !is_armed || has_news || has_work || driver.has_whole_message();
            if is_busy { UCS_ERR_BUSY } else { UCS_OK }
        })
    }
}

/// The caller's operations that have yet to end, and have a peer. Odd tokens are the raw worker's own.
pub fn operations(driver: &Driver) -> Vec<(Handle, Peer, Token)> {
    let pending = driver.engine.pending_reports().filter(|pending| pending.1 % 2 == 0);
    Vec::from_iter(pending.filter_map(|(handle, word)| {
        Some((handle, driver.engine.counterpart(handle)?, with_exposed_provenance_mut(word)))
    }))
}

static OF_OPEN_MPI: parking_lot::Mutex<Weak<Worker>> = parking_lot::Mutex::new(Weak::new());

/// The worker of Open MPI's messages and its lock, for collectives to share. It must have a lock if one `is_needed`.
pub fn worker_of_open_mpi(is_needed: bool) -> Option<(RawWorker, Lock)> {
    let worker = OF_OPEN_MPI.lock().upgrade().filter(|it| it.lock.is_shared() || !is_needed)?;
    let _held = worker.lock.hold();
    Some((worker.raw.share(), worker.lock.clone()))
}

/// Ends the connections that the caller's operations are on. Nothing will be reported any more, so no peer is waited
/// for on their behalf.
impl Drop for Worker {
    fn drop(&mut self) {
        let _held = self.lock.hold();
        let driver = &mut *self.raw.driver();
        if !driver.is_forked() {
            for (_, peer, _) in operations(driver) {
                driver.abort(peer);
            }
            // Collectives may keep the driver going.
            for (receive, _) in Vec::from_iter(driver.engine.pending_reports()) {
                driver.engine.retract(receive);
            }
        }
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
        let raw = RawWorker::open((*context).builder.clone(), (*context).size, None, "libucp").map_err(tell)?;
        raw.driver().tag_layout = (*context).tag_layout;
        let threshold = |within_node| raw.context.settings.thresholds(within_node).rendezvous;
        let eager_below = [true, false].map(|near| threshold(near).unwrap_or(sinew_core::active::INLINE as u64));
        let worker = Arc::new_cyclic(|itself| Worker {
            lock: Lock::new(thread_mode == UCS_THREAD_MODE_MULTI || (*context).shares_workers),
            raw,
            pool: Pool::new((*context).annex),
            endpoints: Endpoints::default(),
            itself: itself.clone(),
            eager_below,
            aligns: alignment > 1,
            is_of_open_mpi: (*context).tag_layout == Some(OPEN_MPI),
            waiter: Cell::default(),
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
        // Collectives on another thread may share its driver.
        let lock = (*worker).lock.clone();
        let _held = lock.hold();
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
        let fence = |peer| {
            let driver = &mut *(*worker).raw.driver();
            driver.disarm();
            driver.engine.fence(peer).map_err(|_| tell(sinew::Error::out_of_memory()))
        };
        attempt(|| (*worker).unflushed().into_iter().try_for_each(fence))
    };

    fn ucp_worker_get_efd(worker: *const Worker, fd: *mut c_int) -> Status, needs(worker, fd), else INVALID => {
        *fd = (&*worker).raw.context.poller.as_fd().as_raw_fd();
        UCS_OK
    };
    fn ucp_worker_arm(worker: *const Worker) -> Status, needs(worker), else INVALID => (*worker).arm();
    fn ucp_worker_wait(worker: *const Worker) -> Status, needs(worker), else INVALID => match (*worker).arm() {
        UCS_OK => {
            let fd = (&*worker).raw.context.poller.as_fd().as_raw_fd();
            libc::poll(&mut libc::pollfd { fd, events: libc::POLLIN, revents: 0 }, 1, -1);
            UCS_OK
        }
        UCS_ERR_BUSY => UCS_OK,
        failed => failed,
    };
    fn ucp_worker_wait_mem(_worker: Any, _address: Any), else () => std::hint::spin_loop();
    fn ucp_worker_signal(worker: *const Worker) -> Status, needs(worker), else INVALID => {
        (*worker).signal.raise();
        if let Some(nudge) = (&*worker).raw.context.nudge.get() {
            nudge.give();
        }
        UCS_OK
    };
}
