//! Non-blocking collectives, as generalised requests.
//!
//! MPI has them advance whenever the program waits for anything. Open MPI calls us in its progress. MPICH polls only
//! the requests that are waited for, so there a thread of ours advances the others.

use crate::abi::{Any, Family, Handle, SUCCESS, checked, not_cancelled};
use crate::arguments::{Arguments, Declined, Prepared};
use crate::operation::{Operation, take_turn};
use crate::process::Process;
use sinew_base::sys::signal;
use sinew_cabi::guarded;
use std::ffi::c_int;
use std::sync::atomic::{
    AtomicBool,
    Ordering::{Relaxed, SeqCst},
};
use std::sync::{Arc, Once, OnceLock};
use std::thread::{self, Thread};
use std::time::Duration;

/// The thread looks in this often, and parks after so many looks that find no call.
const TICK: Duration = Duration::from_millis(1);
const TICKS: u32 = 100;

static IS_PARKED: AtomicBool = AtomicBool::new(false);

impl Process {
    /// One that comes before its communicator's first blocking call is left to the MPI.
    #[inline(never)]
    pub unsafe fn run_nonblocking(
        &'static self,
        communicator: Handle,
        given: &Arguments,
        request: *mut Handle,
    ) -> Result<(), Declined> {
        let team = self
            .teams(communicator)
            .flatten()
            .map(|teams| &raw const (*teams).nonblocking)
            .filter(|_| !request.is_null())
            .ok_or(Declined::ForMpi)?;
        #[allow(clippy::arc_with_non_send_sync, reason = "any thread may end it, under the lock")]
        let operation = Arc::new(Operation::new(given));
        let keep_types = |ready: &mut Prepared| {
            ready.output.as_mut().map_or(Ok(()), |it| it.keep_types(self.mpi))
        };
        self.start(&*team, given, &operation, keep_types)?;
        // One reference is the MPI's, until it frees the request. The other lasts until we have completed that.
        let state = Arc::into_raw(operation.clone()).cast_mut().cast();
        let operation = &*Arc::into_raw(operation);
        let started = match &self.mpi.family {
            Family::OpenMpi(_) => {
                (self.mpi.call.grequest_start)(query, free, not_cancelled, state, request)
            }
            Family::Mpich(mpich) => {
                (mpich.grequest_start)(query, free, not_cancelled, poll, wait, state, request)
            }
        };
        checked(started).map_err(Declined::Failed)?;
        let (handle, state) = (self.mpi.handle_at(request.cast(), 0), self.enter_locked());
        if operation.outcome.get().is_some() && self.is_settled(&state) {
            drop(state);
            self.complete(operation, handle);
            return Ok(());
        }
        operation.request.set(Some(handle));
        self.outstanding.fetch_add(1, SeqCst);
        if operation.outcome.get().is_some() {
            Arc::increment_strong_count(operation);
            state.ended.borrow_mut().push(Arc::from_raw(operation));
        }
        drop(state);
        self.keep_going();
        Ok(())
    }

    unsafe fn keep_going(&'static self) {
        static REGISTERED: Once = Once::new();
        static THREAD: OnceLock<Option<Thread>> = OnceLock::new();
        if let Family::OpenMpi(open_mpi) = &self.mpi.family {
            return REGISTERED.call_once(|| _ = (open_mpi.progress_register)(progress));
        }
        let spawn = || {
            let regret = |error: &_| {
                sinew::raw::notes::warn(format_args!(
                    "cannot start a thread ({error}), so a non-blocking collective advances only while some collective is waited for"
                ))
            };
            signal::spawn("sinew-mpi", || self.serve())
                .inspect_err(regret)
                .ok()
                .map(|it| it.thread().clone())
        };
        if let Some(thread) = THREAD.get_or_init(spawn).as_ref().filter(|_| IS_PARKED.load(SeqCst))
        {
            thread.unpark();
        }
    }

    /// The thread's whole life. It never calls the MPI.
    fn serve(&self) {
        let mut idle_ticks = 0;
        loop {
            thread::sleep(TICK);
            idle_ticks += 1;
            loop {
                let state = self.enter_locked();
                // With none outstanding, the program's thread takes no lock.
                if self.outstanding.load(Relaxed) == 0 {
                    break;
                }
                idle_ticks = 0;
                if !state.worker.borrow().as_ref().is_some_and(|worker| worker.driver().poll()) {
                    break;
                }
            }
            if idle_ticks >= TICKS {
                IS_PARKED.store(true, SeqCst);
                if self.outstanding.load(SeqCst) == 0 {
                    thread::park();
                }
                IS_PARKED.store(false, SeqCst);
            }
        }
    }

    /// Completes the request of a call that has ended, unless that has been done. Returns whether it has now.
    unsafe fn try_complete(&self, operation: &Operation) -> bool {
        let state = self.enter_locked();
        if operation.outcome.get().is_none() || !self.is_settled(&state) {
            return false;
        }
        if let Some(request) = operation.request.take() {
            self.outstanding.fetch_sub(1, SeqCst);
            drop(state);
            self.complete(operation, request);
        }
        true
    }

    /// No other thread uses an operation that has ended, and has no request left to complete.
    unsafe fn complete(&self, operation: &Operation, request: Handle) {
        let unpacked = operation.unpack(self, operation.outcome.get().unwrap_or(SUCCESS));
        operation.outcome.set(Some(unpacked.err().unwrap_or(SUCCESS)));
        (self.mpi.call.grequest_complete)(request);
        Arc::decrement_strong_count(operation);
    }
}

/// Completes the requests of the calls that have ended, and counts them. Open MPI's progress calls it.
pub unsafe extern "C" fn progress() -> c_int {
    let Some(process) = Process::get().filter(|it| it.outstanding.load(Relaxed) > 0) else {
        return 0;
    };
    guarded(0, || {
        let state = process.enter();
        process.poll(&state);
        let mut ended = state.ended.take();
        drop(state);
        let count = ended.len();
        ended.retain(|operation| !process.try_complete(operation));
        let completed = count - ended.len();
        if !ended.is_empty() {
            process.enter().ended.borrow_mut().extend(ended);
        }
        completed as c_int
    })
}

/// Returns whether the call's request is complete. MPICH makes no progress of its own while it waits for one.
unsafe fn advance(operation: Any) -> bool {
    let Some(process) = Process::get() else { return true };
    guarded(true, || {
        progress();
        let state = process.enter();
        let (is_mpis_turn, request) =
            (take_turn(&state), (*operation.cast::<Operation>()).request.get());
        drop(state);
        if is_mpis_turn {
            process.mpi.make_progress();
        }
        request.is_none()
    })
}

unsafe extern "C" fn poll(operation: Any, _status: Any) -> c_int {
    advance(operation);
    SUCCESS
}

unsafe extern "C" fn wait(
    count: c_int,
    operations: *mut Any,
    _timeout: f64,
    _status: Any,
) -> c_int {
    for index in 0..count as usize {
        while !advance(*operations.add(index)) {}
    }
    SUCCESS
}

unsafe extern "C" fn query(operation: Any, status: Any) -> c_int {
    if let Some(Process { mpi, .. }) = Process::get().filter(|it| status != it.mpi.no_status()) {
        (mpi.call.status_set_elements)(status, mpi.byte, 0);
        (mpi.call.status_set_cancelled)(status, 0);
    }
    (*operation.cast::<Operation>()).outcome.get().unwrap_or(SUCCESS)
}

unsafe extern "C" fn free(operation: Any) -> c_int {
    Arc::decrement_strong_count(operation.cast::<Operation>());
    SUCCESS
}
