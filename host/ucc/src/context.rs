//! Contexts: joining through the caller's allgather, and progress.

use crate::collective::Request;
use crate::library::Library;
use crate::open_mpi::OpenMpi;
use crate::team::Team;
use crate::{INVALID, attempt, only, tell, unsynchronised};
use sinew::raw::{CollectiveContext, RawWorker};
use sinew::{Builder, Error};
use sinew_cabi::ucc::*;
use sinew_cabi::{Lock, answer, export, given};
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::ptr::null_mut;
use std::time::Instant;

/// An idle context is polled once in this many calls: its caller is waiting for something else.
const IDLE_TURNS: u8 = 64;
/// A busy one is polled this often in one call, if that ends nothing and its ranks have a processor each.
const BUSY_POLLS: u32 = 64;

/// The id only names a context, and no memory needs to be attached to one before it is used.
const PARAMS: u64 = UCC_CONTEXT_PARAM_FIELD_TYPE
    | UCC_CONTEXT_PARAM_FIELD_SYNC_TYPE
    | UCC_CONTEXT_PARAM_FIELD_OOB
    | UCC_CONTEXT_PARAM_FIELD_ID
    | UCC_CONTEXT_PARAM_FIELD_MEM_PARAMS;
const ATTRIBUTES: u64 = UCC_CONTEXT_ATTR_FIELD_TYPE
    | UCC_CONTEXT_ATTR_FIELD_SYNC_TYPE
    | UCC_CONTEXT_ATTR_FIELD_WORK_BUFFER_SIZE;

pub struct Context {
    pub lock: Lock,
    pub collectives: CollectiveContext,
    pub rank: u32,
    pub size: u32,
    /// Whether it is exclusive or shared. Either may have any number of teams.
    kind: u32,
    pub open_mpi: Option<OpenMpi>,
    pub teams: RefCell<BTreeSet<*mut Team>>,
    /// How many collectives are in flight.
    pub running: Cell<usize>,
    pub deadlines: RefCell<BTreeSet<(Instant, *mut Request)>>,
    /// The requests that were finalised after their time-outs, and are still in flight.
    pub orphans: RefCell<BTreeSet<*mut Request>>,
    #[allow(clippy::vec_box, reason = "a request is handed out by its address")]
    pub spare: RefCell<Vec<Box<Request>>>,
    turns: Cell<u8>,
}

/// An allgather of the caller's, in flight.
pub struct Gathering {
    oob: ucc_oob_coll_t,
    request: Any,
    _own: Vec<u8>,
    pub all: Vec<u8>,
}

impl Gathering {
    pub unsafe fn begin(oob: ucc_oob_coll_t, mut own: Vec<u8>) -> Result<Gathering, Status> {
        let is_sound = oob.req_test.is_some() && oob.oob_ep < oob.n_oob_eps;
        let allgather = oob.allgather.filter(|_| is_sound).ok_or(INVALID)?;
        let (mut all, mut request) = (vec![0; own.len() * oob.n_oob_eps as usize], null_mut());
        let (from, to) = (own.as_mut_ptr().cast(), all.as_mut_ptr().cast());
        match allgather(from, to, own.len(), oob.coll_info, &mut request) {
            UCC_OK => Ok(Gathering { oob, request, _own: own, all }),
            failed => Err(failed),
        }
    }

    /// Whether it has ended. It must not be asked again then.
    pub unsafe fn test(&self) -> Result<bool, Status> {
        let status = self.oob.req_test.map_or(INVALID, |test| test(self.request));
        if let Some(free) = self.oob.req_free.filter(|_| status != UCC_INPROGRESS) {
            free(self.request);
        }
        if status < UCC_OK { Err(status) } else { Ok(status == UCC_OK) }
    }
}

/// Everyone's bytes, which differ in length.
unsafe fn exchange(oob: ucc_oob_coll_t, own: &[u8]) -> Result<Vec<Vec<u8>>, Status> {
    let gather = |own| {
        let gathering = Gathering::begin(oob, own)?;
        while !gathering.test()? {}
        Ok::<_, Status>(gathering.all)
    };
    let lengths = gather((own.len() as u32).to_le_bytes().into())?;
    let (mut padded, longest) = (own.to_vec(), numbers(&lengths).fold(1, u32::max) as usize);
    padded.resize(longest, 0);
    let unpad = |(bytes, length): (&[u8], u32)| bytes[..length as usize].to_vec();
    Ok(gather(padded)?.chunks(longest).zip(numbers(&lengths)).map(unpad).collect())
}

pub fn numbers(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes)
}

unsafe fn join(
    oob: ucc_oob_coll_t,
    worker: &RawWorker,
    lock: Lock,
) -> sinew::Result<(CollectiveContext, Lock)> {
    let failed =
        |status| Error::Join(format!("the caller's allgather failed with status {status}"));
    let addresses = exchange(oob, worker.address()).map_err(failed)?;
    worker.introduce("libucc");
    let _held = lock.hold();
    Ok((CollectiveContext::join(worker, oob.oob_ep, &addresses)?, lock.clone()))
}

impl Context {
    #[inline(always)]
    unsafe fn progress(&self) {
        let _held = self.lock.hold();
        if self.running.get() > 0 {
            return self.advance();
        }
        self.turns.update(|turns| turns.wrapping_add(1));
        if self.turns.get().is_multiple_of(IDLE_TURNS) {
            self.collectives.progress();
        }
    }

    #[inline(never)]
    unsafe fn advance(&self) {
        for _ in 0..if self.collectives.is_oversubscribed() { 1 } else { BUSY_POLLS } {
            self.collectives.progress();
            let mut any = false;
            // A callback may start and end others.
            while let Some((token, outcome)) = self.collectives.next_ended() {
                self.running.update(|count| count - 1);
                Request::complete(std::ptr::with_exposed_provenance_mut(token), outcome);
                any = true;
            }
            if any {
                break;
            }
        }
        while let Some((deadline, request)) = { self.deadlines.borrow().first().copied() }
            && deadline <= Instant::now()
        {
            Request::time_out(request);
        }
    }
}

export! {
    fn ucc_context_create(library: *const Library, params: *const ucc_context_params_t, config: *const Builder, made: *mut *mut Context) -> Status,
        needs(library, params, config, made), else INVALID => attempt(|| {
        only((*params).mask, PARAMS, "the mask of ucc_context_params_t")?;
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
        let may_share = open_mpi.is_some() && (*config).is_default();
        let shared = if may_share { sinew_ucp::share_worker(needs_lock, |worker, lock| join(oob, worker, lock)) } else { None };
        let (mut collectives, lock) = shared.unwrap_or_else(|| {
            join(oob, &RawWorker::open_rank((*config).clone(), oob.oob_ep, oob.n_oob_eps as usize)?, Lock::new(needs_lock))
        }).map_err(tell)?;
        // MPI forbids it, but Open MPI's own collectives let it pass.
        collectives.mixes_signs = open_mpi.is_some();
        let (teams, running, deadlines, orphans, spare, turns) = Default::default();
        let (rank, size) = (oob.oob_ep, oob.n_oob_eps);
        *made = Box::into_raw(Context { lock, collectives, rank, size, kind, open_mpi, teams, running, deadlines, orphans, spare, turns }.into());
        Ok(())
    });
    fn ucc_context_destroy(context: *mut Context) -> Status, needs(context), else INVALID => {
        let lock = (*context).lock.clone();
        let _held = lock.hold();
        // Open MPI destroys the teams of the communicators that were never freed after this.
        for team in (*context).teams.take() {
            (*team).detach();
        }
        let orphans = (*context).orphans.take();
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
        only((*attr).mask, ATTRIBUTES, "the mask of ucc_context_attr_t")?;
        answer!(attr.mask:
            UCC_CONTEXT_ATTR_FIELD_TYPE => kind = (*context).kind,
            UCC_CONTEXT_ATTR_FIELD_SYNC_TYPE => sync_type = UCC_NO_SYNC_COLLECTIVES,
            UCC_CONTEXT_ATTR_FIELD_WORK_BUFFER_SIZE => global_work_buffer_size = 0);
        Ok(())
    });
}
