//! What this process keeps between calls: its worker, its communicators' teams, and the lock over both.

use crate::abi::{Family, Handle, Mpi, THREAD_MULTIPLE, answer};
use crate::loader::{self, Symbol};
use crate::operation::Operation;
use parking_lot::ReentrantMutexGuard;
use sinew::raw::{JobSize, RawWorker, notes, ranks_on_node};
use sinew::{Builder, Team};
use sinew_cabi::Lock;
use sinew_core::{Nanos, Peer};
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

/// A communicator's teams, unless it is left to the MPI.
pub type Served = Option<Box<Teams>>;

/// The standard has all ranks make their calls in one order. The MPIs ask that only among the blocking calls and among
/// the non-blocking ones, and programs rely on it, as mpi4py's `Iagree` does. So each kind has a team.
pub struct Teams {
    pub blocking: Team,
    /// It has no team segment, which would double a communicator's memory.
    pub nonblocking: Team,
    /// The first of their matching contexts.
    pub context: u32,
}

pub struct Process {
    pub mpi: &'static Mpi,
    lock: Lock,
    /// Whether threads of the program may call at once. If not, the lock is needed only against our own.
    is_multiple: bool,
    /// Whether the worker is that of the MPI's messages, so that the MPI's progress is ours too.
    pub shares_worker: bool,
    /// How many non-blocking calls have yet to end. It changes under the lock.
    pub outstanding: AtomicUsize,
    state: State,
}

// SAFETY: `state` is used only through `enter`, which holds the lock wherever two threads could meet.
unsafe impl Send for Process {}
// SAFETY: as above.
unsafe impl Sync for Process {}

#[derive(Default)]
pub struct State {
    /// `None` if it could not be opened, and once the MPI has been finalised.
    pub worker: RefCell<Option<RawWorker>>,
    pub communicators: RefCell<BTreeMap<Handle, Served>>,
    /// The peer of each rank of the job that has been in a team. They are kept until the job ends.
    pub peers: RefCell<Vec<Peer>>,
    /// The matching contexts in use.
    pub contexts: RefCell<BTreeSet<u32>>,
    /// Non-blocking calls that have ended, and whose requests have yet to be completed.
    pub ended: RefCell<Vec<Arc<Operation>>>,
    /// The polls that have found nothing, and the polls and calls since the MPI last had a turn.
    pub idle: Cell<u32>,
    pub turns: Cell<u32>,
    pub next_review: Cell<Nanos>,
}

/// The use of the [`State`].
#[derive(derive_more::Deref)]
pub struct Entered<'a>(#[deref] &'a State, #[allow(dead_code)] Option<ReentrantMutexGuard<'a, ()>>);

static PROCESS: OnceLock<Process> = OnceLock::new();

impl Process {
    /// If any collective has been called, and the MPI has not been finalised.
    #[inline]
    pub fn get() -> Option<&'static Process> {
        PROCESS.get().filter(|_| !IS_FINALIZED.load(Relaxed))
    }

    /// `None` before `MPI_Init`, and in a program that has only sessions.
    #[cold]
    pub unsafe fn begin() -> Option<&'static Process> {
        let mpi = initialized()?;
        PROCESS.get_or_init(|| Process::new(mpi));
        Process::get()
    }

    unsafe fn new(mpi: &'static Mpi) -> Process {
        libc::atexit(end_if_finalized);
        let is_multiple = answer(|level| (mpi.call.query_thread)(level)) == Ok(THREAD_MULTIPLE);
        let shared = sinew_ucp::worker_of_open_mpi(is_multiple)
            .filter(|_| matches!(mpi.family, Family::OpenMpi(_)));
        let shares_worker = shared.is_some();
        let (worker, lock) = match shared {
            Some((worker, lock)) => (Some(worker), lock),
            None => (open(mpi), Lock::new(true)),
        };
        // The lock of a shared worker is there only if it is needed.
        let (is_multiple, state) =
            (is_multiple || shares_worker, State { worker: worker.into(), ..State::default() });
        Process { mpi, lock, is_multiple, shares_worker, outstanding: 0.into(), state }
    }

    #[inline(always)]
    pub fn enter(&self) -> Entered<'_> {
        let is_needed = self.is_multiple || self.outstanding.load(Relaxed) > 0;
        Entered(&self.state, if is_needed { self.lock.hold() } else { None })
    }

    /// For whoever is about to change `outstanding`, or is not a thread of the program's.
    pub fn enter_locked(&self) -> Entered<'_> {
        Entered(&self.state, self.lock.hold())
    }
}

/// The MPI, from `MPI_Init` until it has been finalised.
pub unsafe fn initialized() -> Option<&'static Mpi> {
    type Initialized = unsafe extern "C" fn(*mut i32) -> i32;
    static ASK: OnceLock<Option<Initialized>> = OnceLock::new();
    let find = || {
        loader::next("PMPI_Initialized").map(|it| std::mem::transmute::<Symbol, Initialized>(it))
    };
    let is_initialized = ASK.get_or_init(find).is_some_and(|ask| answer(|flag| ask(flag)) == Ok(1));
    (is_initialized && !IS_FINALIZED.load(Relaxed)).then(Mpi::get)?
}

static IS_FINALIZED: AtomicBool = AtomicBool::new(false);

/// The MPI has been finalised, so every rank is done with its collectives.
pub fn end() {
    IS_FINALIZED.store(true, Relaxed);
    let Some(state) = PROCESS.get().map(Process::enter_locked) else { return };
    state.communicators.take();
    state.worker.take();
}

/// OpenSHMEM finalises Open MPI with no call of `MPI_Finalize`.
extern "C" fn end_if_finalized() {
    // SAFETY: this may be asked at any time.
    let is_finalized =
        |it: &Process| answer(|flag| unsafe { (it.mpi.call.finalized)(flag) }) == Ok(1);
    if Process::get().is_some_and(is_finalized) {
        sinew_cabi::guarded((), end);
    }
}

unsafe fn open(mpi: &Mpi) -> Option<RawWorker> {
    let [rank, ranks] =
        [mpi.call.comm_rank, mpi.call.comm_size].map(|ask| answer(|it| ask(mpi.world, it)).ok());
    let size = JobSize { ranks: ranks? as usize, local_ranks: ranks_on_node() };
    sinew::raw::set_mpi_size(size.ranks);
    let opened = RawWorker::open(Builder::default(), size, Some(rank? as u32), "MPI's collectives");
    let regret = |error: &sinew::Error| {
        notes::warn(format_args!("the MPI keeps its collectives: {error}"));
        notes::record(format_args!("failed {error}"));
    };
    opened.inspect_err(regret).ok()
}
