//! Requests for collectives. Any of them may be posted again once it has ended.

use crate::arguments::{self, NOTHING};
use crate::communicator::Communicator;
use crate::context::Context;
use crate::team::{State, Team};
use crate::timeout::Timeout;
use crate::{INVALID, attempt, tell};
use sinew::raw::collectives::Call;
use sinew::raw::notes;
use sinew::{Collective, Error};
use sinew_cabi::ucc::*;
use sinew_cabi::{export, given};
use std::rc::Rc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Instant;

#[repr(C)]
pub struct Request {
    /// `ucc_collective_test` is inline in C, and reads it.
    status: AtomicI32,
    /// Whether its collective is in flight, which it may be after its time-out.
    is_running: bool,
    context: *const Context,
    team: *const Rc<Communicator>,
    call: Call,
    /// What matches it with the other ranks' requests, unless the order of posting does.
    key: Option<u32>,
    callback: Option<(unsafe extern "C" fn(Any, Status), Any)>,
    timeout: Option<Box<Timeout>>,
}

impl Request {
    #[cold]
    fn new(context: &Context) -> Box<Request> {
        let (root, reduction, sends, receives, input) = Default::default();
        let (collective, output) = (Collective::Barrier, NOTHING);
        let call = Call { collective, root, reduction, sends, receives, input, output };
        let (status, is_running, team, key, callback, timeout) = Default::default();
        Box::new(Request { status, is_running, context, team, call, key, callback, timeout })
    }

    /// Its owner may free it as soon as it sees the status, or in the callback.
    #[inline(always)]
    unsafe fn announce(request: *mut Request, status: Status) {
        let callback = (*request).callback;
        (*request).status.store(status, Ordering::Release);
        if let Some((call, data)) = callback {
            call(data, status);
        }
    }

    /// Its collective has ended.
    #[inline(always)]
    pub unsafe fn complete(request: *mut Request, outcome: sinew::Result<()>) {
        (*request).is_running = false;
        if (*request).timeout.is_none() || Request::stop_timer(request, outcome.is_ok()) {
            Request::announce(request, outcome.map_or_else(tell, |()| UCC_OK));
        }
    }

    /// Gives the call that is to run.
    #[cold]
    unsafe fn start_timer<'a>(request: *mut Request) -> &'a Call {
        let Some(timeout) = &mut (*request).timeout else { return &(*request).call };
        timeout.copy_in(&(*request).call);
        let deadline = *timeout.deadline.insert(Instant::now() + timeout.limit);
        (*(*request).context).requests.deadlines.borrow_mut().insert((deadline, request));
        &timeout.call
    }

    /// Returns whether its owner still waits for it.
    #[cold]
    unsafe fn stop_timer(request: *mut Request, has_result: bool) -> bool {
        let context = &*(*request).context;
        let Some(timeout) = &mut (*request).timeout else { return true };
        let Some(deadline) = timeout.deadline.take() else {
            if context.requests.orphans.borrow_mut().remove(&request) {
                drop(Box::from_raw(request));
            }
            return false;
        };
        context.requests.deadlines.borrow_mut().remove(&(deadline, request));
        if has_result {
            timeout.copy_out(&(*request).call);
        }
        true
    }

    /// Its deadline has passed.
    #[cold]
    pub unsafe fn time_out(request: *mut Request) {
        Request::stop_timer(request, false);
        let seconds = (*request).timeout.as_ref().map_or(0.0, |it| it.limit.as_secs_f64());
        let name = (*request).call.collective.name();
        notes::warn(format_args!("{name} has timed out after {seconds} s"));
        Request::announce(request, UCC_ERR_TIMED_OUT);
    }
}

export! {
    fn ucc_collective_init(args: *const ucc_coll_args_t, made: *mut *mut Request, team: *const Team) -> Status, needs(args, made, team), else INVALID => attempt(|| {
        let communicator = match &(*team).state {
            State::Ready(communicator) => communicator,
            State::SeveralJobs => return Err(UCC_ERR_NOT_SUPPORTED),
            _ => return Err(INVALID),
        };
        let context = &*(*team).context;
        let _held = context.lock.hold();
        let mut request = context.requests.spare.borrow_mut().pop().unwrap_or_else(|| Request::new(context));
        let (rank, is_from_open_mpi) = (communicator.team.rank(), context.open_mpi.is_some());
        let flags = arguments::read(args, rank, communicator.team.size(), is_from_open_mpi, &mut request.call)?;
        if flags & UCC_COLL_ARGS_FLAG_TIMEOUT != 0 {
            request.timeout = Timeout::new((*args).timeout, &request.call, rank)?;
        }
        request.callback = given!(args.mask & UCC_COLL_ARGS_FIELD_CB => callback).flatten().map(|call| (call, (*args).data));
        let tag = given!(args.mask & UCC_COLL_ARGS_FIELD_TAG => tag);
        // Open MPI's non-blocking collectives are those with a callback.
        let is_keyed = tag.is_some() || !(*team).is_posted_in_order || (is_from_open_mpi && request.callback.is_some());
        if context.is_tuned {
            communicator.check(&request.call, is_keyed).map_err(tell)?;
        }
        request.key = if is_keyed { Some((*team).key(tag)) } else { None };
        (request.status, request.team) = (UCC_OPERATION_INITIALIZED.into(), communicator);
        *made = Box::into_raw(request);
        Ok(())
    });
    fn ucc_collective_post(request: *mut Request) -> Status, needs(request), else INVALID => {
        let (context, _held) = (&*(*request).context, (*(*request).context).lock.hold());
        if (*request).is_running {
            return INVALID;
        }
        let call = if (*request).timeout.is_none() { &(*request).call } else { Request::start_timer(request) };
        match (*(*request).team).start(context, call, (*request).key, request.expose_provenance()) {
            // It has not started, so there is no callback.
            Some(Err(refused @ (Error::Argument(_) | Error::Unsupported(_)))) => {
                let status = tell(refused);
                Request::stop_timer(request, false);
                (*request).status.store(status, Ordering::Release);
                return status;
            }
            Some(outcome) => Request::complete(request, outcome),
            None => {
                (*request).is_running = true;
                (*request).status.store(UCC_INPROGRESS, Ordering::Relaxed);
                context.requests.running.update(|count| count + 1);
            }
        }
        UCC_OK
    };
    fn ucc_collective_init_and_post(args: *const ucc_coll_args_t, made: *mut *mut Request, team: *const Team) -> Status, else INVALID => {
        let status = match ucc_collective_init(args, made, team) { UCC_OK => ucc_collective_post(*made), failed => return failed };
        if status != UCC_OK {
            ucc_collective_finalize(*made);
        }
        status
    };
    fn ucc_collective_finalize(request: *mut Request) -> Status, needs(request), else INVALID => {
        let (context, _held) = (&*(*request).context, (*(*request).context).lock.hold());
        if !(*request).is_running {
            (*request).timeout = None;
            context.requests.spare.borrow_mut().push(Box::from_raw(request));
        } else if (*request).status.load(Ordering::Relaxed) == UCC_ERR_TIMED_OUT {
            context.requests.orphans.borrow_mut().insert(request);
        } else {
            return INVALID;
        }
        UCC_OK
    };
}
