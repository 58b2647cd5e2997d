//! Requests for collectives. Any of them may be posted again once it has ended.

use crate::arguments::{self, NOTHING};
use crate::context::Context;
use crate::team::{State, Team};
use crate::{INVALID, attempt, tell};
use sinew::Collective;
use sinew::raw::{Call, Task};
use sinew_cabi::ucc::*;
use sinew_cabi::{export, given};
use std::sync::atomic::{AtomicI32, Ordering};

#[repr(C)]
pub struct Request {
    /// `ucc_collective_test` is inline in C, and reads it.
    status: AtomicI32,
    context: *const Context,
    team: *const sinew::Team,
    call: Call,
    callback: Option<(unsafe extern "C" fn(Any, Status), Any)>,
    pub task: Option<Task>,
}

impl Request {
    /// Its owner may free it as soon as it sees the status, or in the callback.
    #[inline(always)]
    pub unsafe fn complete(request: *mut Request, outcome: sinew::Result<()>) {
        let (status, callback) = (outcome.map_or_else(tell, |()| UCC_OK), (*request).callback);
        (*request).task = None;
        (*request).status.store(status, Ordering::Release);
        callback.inspect(|(call, data)| call(*data, status));
    }
}

export! {
    fn ucc_collective_init(args: *const ucc_coll_args_t, made: *mut *mut Request, team: *const Team) -> Status, needs(args, made, team), else INVALID => attempt(|| {
        let (context, State::Ready(team)) = (&*(*team).context, &(*team).state) else { return Err(INVALID) };
        let _held = context.lock.hold();
        let mut request = context.spare.borrow_mut().pop().unwrap_or_else(|| {
            let call = Call { collective: Collective::Barrier, root: 0, reduction: None, sends: vec![], receives: vec![], input: None, output: NOTHING };
            Box::new(Request { status: 0.into(), context, team, call, callback: None, task: None })
        });
        arguments::read(args, team.rank(), team.size(), &mut request.call)?;
        context.crew.check(team, &request.call).map_err(tell)?;
        (request.status, request.team) = (UCC_OPERATION_INITIALIZED.into(), team);
        request.callback = given!(args.mask & UCC_COLL_ARGS_FIELD_CB => callback).flatten().map(|call| (call, (*args).data));
        *made = Box::into_raw(request);
        Ok(())
    });
    fn ucc_collective_post(request: *mut Request) -> Status, needs(request), else INVALID => attempt(|| {
        let (context, _held) = (&*(*request).context, (*(*request).context).lock.hold());
        if (*request).task.is_some() {
            return Err(INVALID);
        }
        let task = context.crew.start(&*(*request).team, &(*request).call).map_err(tell)?;
        match context.crew.finish(task) {
            Some(outcome) => Request::complete(request, outcome),
            None => {
                ((*request).task, (*request).status) = (Some(task), UCC_INPROGRESS.into());
                context.running.borrow_mut().push(request);
            }
        }
        Ok(())
    });
    fn ucc_collective_init_and_post(args: *const ucc_coll_args_t, made: *mut *mut Request, team: *const Team) -> Status, else INVALID =>
        match ucc_collective_init(args, made, team) {
            UCC_OK => ucc_collective_post(*made),
            failed => failed,
        };
    fn ucc_collective_finalize(request: *mut Request) -> Status, needs(request), else INVALID => {
        let (context, _held) = (&*(*request).context, (*(*request).context).lock.hold());
        if let Some(task) = (*request).task.take() {
            context.running.borrow_mut().retain(|&other| other != request);
            context.crew.abandon(task);
        }
        context.spare.borrow_mut().push(Box::from_raw(request));
        UCC_OK
    };
}
