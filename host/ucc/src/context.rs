//! Contexts: joining through the caller's allgather, and progress.

use crate::collective::Request;
use crate::communicator::Ended;
use crate::library::Library;
use crate::oob::exchange;
use crate::open_mpi::OpenMpi;
use crate::team::Team;
use crate::{INVALID, attempt, only, tell, unsynchronised};
use sinew::raw::collectives::Caller;
use sinew::raw::{DriverCell, JobSize, RawWorker, ranks_on_node};
use sinew::{Builder, Error};
use sinew_base::sys;
use sinew_cabi::ucc::*;
use sinew_cabi::{Lock, answer, export, given};
use sinew_core::{Nanos, Peer, config};
use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{self, Poll, Waker};
use std::time::Instant;

/// An idle context is polled once in this many calls: its caller is waiting for something else.
const IDLE_TURNS: u8 = 64;
/// A busy one is polled this often in one call, if that ends nothing and its ranks have a processor each.
const BUSY_POLLS: u32 = 64;
/// The clock is read once in this many polls, and stalls are looked for once in this long.
const POLLS_PER_REVIEW: u32 = 64;
const REVIEW_EVERY: Nanos = Nanos::millis(50);

/// Teams of two contexts could have the same numbers, so only one context may share a worker.
static HAS_SHARED: AtomicBool = AtomicBool::new(false);

type Setup = Pin<Box<dyn Future<Output = Vec<Ended>>>>;

pub struct Context {
    pub lock: Lock,
    pub hold: Rc<DriverCell>,
    pub rank: u32,
    /// The peer of each rank.
    pub peers: Vec<Peer>,
    /// Whether it is exclusive or shared. Either may have any number of teams.
    kind: u32,
    pub open_mpi: Option<OpenMpi>,
    /// Whether the settings could leave a call without a provider.
    pub is_tuned: bool,
    pub teams: RefCell<BTreeSet<*mut Team>>,
    /// How many teams have been made, by the digest of their members and id.
    pub made: RefCell<HashMap<u64, u64>>,
    pub setups: RefCell<Vec<Setup>>,
    pub requests: Requests,
    pace: Pace,
}

#[derive(Default)]
pub struct Requests {
    /// How many are in flight.
    pub running: Cell<usize>,
    /// Those that ended as their team was set up.
    ended: RefCell<VecDeque<Ended>>,
    pub deadlines: RefCell<BTreeSet<(Instant, *mut Request)>>,
    /// Those that were finalised after their time-outs, and are still in flight.
    pub orphans: RefCell<BTreeSet<*mut Request>>,
    #[allow(clippy::vec_box, reason = "a request is handed out by its address")]
    pub spare: RefCell<Vec<Box<Request>>>,
}

#[derive(Default)]
struct Pace {
    turns: Cell<u8>,
    idle: Cell<u32>,
    polls: Cell<u32>,
    next_review: Cell<Nanos>,
}

impl Context {
    /// Joins the workers of all ranks. No other context may ever use `worker`.
    unsafe fn join(
        oob: ucc_oob_coll_t,
        kind: u32,
        worker: RawWorker,
        lock: &Lock,
    ) -> sinew::Result<Box<Context>> {
        let addresses = exchange(oob, worker.address()).map_err(|status| {
            Error::Join(format!("the caller's allgather failed with status {status}"))
        })?;
        // Declared after the guard, it is dropped under the lock.
        let (_held, worker) = (lock.hold(), worker);
        let (rank, settings) = (oob.oob_ep, &worker.context.settings);
        let peers = worker.join(&Vec::from_iter(addresses.iter().map(Vec::as_slice)), rank)?;
        Ok(Box::new(Context {
            lock: lock.clone(),
            hold: worker.hold.clone(),
            rank,
            peers,
            kind,
            open_mpi: None,
            is_tuned: config::shared().any(|setting| settings.entry(setting).is_given()),
            teams: RefCell::default(),
            made: RefCell::default(),
            setups: RefCell::default(),
            requests: Requests::default(),
            pace: Pace::default(),
        }))
    }

    #[inline(always)]
    fn poll(&self) {
        let Pace { idle, polls, .. } = &self.pace;
        let mut count = idle.get();
        self.hold.enter().spin(&mut count);
        idle.set(count);
        polls.update(|polls| polls.wrapping_add(1));
        if !self.setups.borrow().is_empty() || polls.get().is_multiple_of(POLLS_PER_REVIEW) {
            self.do_chores();
        }
    }

    /// Advances the set-ups, and reports a stall: the caller only polls, and never says what it waits for.
    #[inline(never)]
    fn do_chores(&self) {
        let context = &mut task::Context::from_waker(Waker::noop());
        self.setups.borrow_mut().retain_mut(|setup| {
            let Poll::Ready(ended) = setup.as_mut().poll(context) else { return true };
            self.requests.ended.borrow_mut().extend(ended);
            false
        });
        let now = sys::roughly_now();
        if now >= self.pace.next_review.get() {
            self.pace.next_review.set(now + REVIEW_EVERY);
            self.hold.enter().review_calls(now);
        }
    }

    #[inline]
    fn next_ended(&self) -> Option<Ended> {
        self.requests
            .ended
            .borrow_mut()
            .pop_front()
            .or_else(|| self.hold.enter().next_ended_call(Caller::Ucc))
    }

    #[inline(always)]
    unsafe fn progress(&self) {
        let _held = self.lock.hold();
        if self.requests.running.get() > 0 {
            return self.advance();
        }
        self.pace.turns.update(|turns| turns.wrapping_add(1));
        if self.pace.turns.get().is_multiple_of(IDLE_TURNS) {
            self.poll();
        }
    }

    #[inline(never)]
    unsafe fn advance(&self) {
        let is_oversubscribed = self.hold.enter().context.is_oversubscribed();
        for _ in 0..if is_oversubscribed { 1 } else { BUSY_POLLS } {
            self.poll();
            let mut any = false;
            // A callback may start and end others.
            while let Some((token, outcome)) = self.next_ended() {
                self.requests.running.update(|count| count - 1);
                Request::complete(std::ptr::with_exposed_provenance_mut(token), outcome);
                any = true;
            }
            if any {
                break;
            }
        }
        while let Some((deadline, request)) = { self.requests.deadlines.borrow().first().copied() }
            && deadline <= Instant::now()
        {
            Request::time_out(request);
        }
    }
}

export! {
    fn ucc_context_create(library: *const Library, params: *const ucc_context_params_t, config: *const Builder, made: *mut *mut Context) -> Status,
        needs(library, params, config, made), else INVALID => attempt(|| {
        only((*params).mask, CONTEXT_PARAMS, "the mask of ucc_context_params_t")?;
        unsynchronised(given!(params.mask & UCC_CONTEXT_PARAM_FIELD_SYNC_TYPE => sync_type))?;
        let kind = given!(params.mask & UCC_CONTEXT_PARAM_FIELD_TYPE => kind).unwrap_or(UCC_CONTEXT_SHARED);
        if kind > UCC_CONTEXT_SHARED {
            return Err(INVALID);
        }
        let Some(oob) = given!(params.mask & UCC_CONTEXT_PARAM_FIELD_OOB => oob) else {
            sinew_cabi::regret("a context without an out-of-band allgather");
            return Err(UCC_ERR_NOT_SUPPORTED);
        };
        oob.allgather.and(oob.req_test).filter(|_| oob.oob_ep < oob.n_oob_eps).ok_or(INVALID)?;
        let (needs_lock, open_mpi) = ((*library).thread_mode == UCC_THREAD_MULTIPLE, OpenMpi::find(&oob));
        // Settings that were given to libucc alone need a worker of their own.
        let may_share = open_mpi.is_some() && (*config).is_default() && !HAS_SHARED.swap(true, Ordering::Relaxed);
        let join = |worker: RawWorker, lock: &Lock| Context::join(oob, kind, worker, lock);
        let shared = if may_share { sinew_ucp::worker_of_open_mpi(needs_lock) } else { None };
        let open = || RawWorker::open((*config).clone(), JobSize { ranks: oob.n_oob_eps as usize, local_ranks: ranks_on_node() }, Some(oob.oob_ep), "libucc");
        let mut context = shared.map_or_else(|| join(open()?, &Lock::new(needs_lock)), |(worker, lock)| join(worker, &lock)).map_err(tell)?;
        context.open_mpi = open_mpi;
        *made = Box::into_raw(context);
        Ok(())
    });
    fn ucc_context_destroy(context: *mut Context) -> Status, needs(context), else INVALID => {
        let lock = (*context).lock.clone();
        let _held = lock.hold();
        // Open MPI destroys the teams of the communicators that were never freed after this.
        for team in (*context).teams.take() {
            (*team).detach();
        }
        // The worker may live on under libucp.
        if let Some(mut driver) = (*context).hold.try_enter().filter(|driver| !driver.is_forked()) {
            driver.abandon_calls();
            for &peer in &(*context).peers {
                driver.release(peer);
            }
        }
        let orphans = (*context).requests.orphans.take();
        drop(Box::from_raw(context));
        for request in orphans {
            drop(Box::from_raw(request));
        }
        UCC_OK
    };
    fn ucc_context_progress(context: *const Context) -> Status, needs(context), else INVALID => {
        (*context).progress();
        UCC_OK
    };
    fn ucc_context_get_attr(context: *const Context, attr: *mut ucc_context_attr_t) -> Status, needs(context, attr), else INVALID => attempt(|| {
        only((*attr).mask, CONTEXT_ATTRIBUTES, "the mask of ucc_context_attr_t")?;
        answer!(attr.mask:
            UCC_CONTEXT_ATTR_FIELD_TYPE => kind = (*context).kind,
            UCC_CONTEXT_ATTR_FIELD_SYNC_TYPE => sync_type = UCC_NO_SYNC_COLLECTIVES,
            UCC_CONTEXT_ATTR_FIELD_WORK_BUFFER_SIZE => global_work_buffer_size = 0);
        Ok(())
    });
}
