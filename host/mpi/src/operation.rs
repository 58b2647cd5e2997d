//! Starting a collective, and waiting while both Sinew and the MPI make progress.

use crate::abi::{Handle, SUCCESS};
use crate::arguments::{Arguments, Declined, Prepared, Reader};
use crate::process::{Process, State, Teams};
use sinew::raw::collectives::Caller;
use sinew::raw::notes;
use sinew::{Collective, Error, Team};
use sinew_base::sys;
use sinew_core::Nanos;
use std::cell::{Cell, UnsafeCell};
use std::ffi::c_int;
use std::sync::Arc;

/// The MPI has a turn after this many polls or calls, as a peer may be waiting for one of its messages.
const TURNS: u32 = 64;
/// It has fewer until so many polls in a row have found nothing. It may yield in its turn, and among ranks that share a
/// processor that holds up a collective which is getting on.
const IDLE_POLLS: u32 = 8;
const TURNS_WHILE_BUSY: u32 = 16 * TURNS;
const REVIEW_EVERY: Nanos = Nanos::millis(50);

/// A call that has been read. Its token is its address, plus one.
pub struct Operation {
    pub ready: UnsafeCell<Prepared>,
    /// MPI's code for how it has ended. It is used under the lock.
    pub outcome: Cell<Option<c_int>>,
    /// That of a non-blocking call, until it has been completed.
    pub request: Cell<Option<Handle>>,
}

/// Runs a collective, or starts one if there is room for a `request`. `None` leaves it to the MPI.
#[inline(always)]
pub unsafe fn run(
    communicator: Handle,
    given: &Arguments,
    request: Option<*mut Handle>,
) -> Option<c_int> {
    let process = Process::get().or_else(|| Process::begin())?;
    let communicator = communicator & process.mpi.mask;
    let outcome = match request {
        None => process.run_blocking(communicator, given),
        Some(request) => process.run_nonblocking(communicator, given, request),
    };
    match outcome {
        Ok(()) => Some(SUCCESS),
        Err(Declined::ForMpi) => None,
        Err(Declined::Failed(code)) => Some(process.raise(communicator, code)),
    }
}

impl Operation {
    #[inline(always)]
    pub fn new(given: &Arguments) -> Operation {
        let ready = Prepared::new(given.collective).into();
        Operation { ready, outcome: Cell::new(None), request: Cell::new(None) }
    }

    /// Gives the caller its result.
    #[inline(always)]
    pub unsafe fn unpack(&self, process: &Process, code: c_int) -> Result<(), c_int> {
        let Some(stage) = &mut (*self.ready.get()).output else { return crate::abi::checked(code) };
        let unpacked = crate::abi::checked(code).and_then(|()| stage.copy(process.mpi, false));
        stage.free_types(process.mpi);
        unpacked
    }
}

impl Process {
    /// A communicator's teams, unless it has yet to be set up. They stay where they are while a call uses them.
    #[inline(always)]
    pub fn teams(&self, communicator: Handle) -> Option<Option<*const Teams>> {
        let state = self.enter();
        let communicators = state.communicators.borrow();
        Some(communicators.get(&communicator)?.as_deref().map(std::ptr::from_ref))
    }

    #[inline(never)]
    unsafe fn run_blocking(&self, communicator: Handle, given: &Arguments) -> Result<(), Declined> {
        let teams = match self.teams(communicator) {
            Some(teams) => teams,
            None if communicator == self.mpi.no_communicator || communicator == 0 => None,
            None => self
                .meet(communicator)
                .map(|()| self.teams(communicator).flatten())
                .map_err(Declined::Failed)?,
        };
        let (team, operation) =
            (&(*teams.ok_or(Declined::ForMpi)?).blocking, Operation::new(given));
        self.start(team, given, &operation, |_| Ok(()))?;
        let code = self.wait(|state| operation.outcome.get().filter(|_| self.is_settled(state)));
        if given.collective == Collective::Barrier {
            self.mpi.take_arrivals();
        }
        operation.unpack(self, code).map_err(Declined::Failed)
    }

    /// Reads the arguments, calls `before`, and starts. `operation` must stay where it is until it has its outcome.
    #[inline(always)]
    pub unsafe fn start(
        &self,
        team: &Team,
        given: &Arguments,
        operation: &Operation,
        before: impl Fn(&mut Prepared) -> Result<(), c_int>,
    ) -> Result<(), Declined> {
        let mut reader =
            Reader { mpi: self.mpi, rank: team.rank(), ranks: team.size(), stages_lists: false };
        let (ready, token) =
            (&mut *operation.ready.get(), std::ptr::from_ref(operation).expose_provenance() + 1);
        loop {
            reader.read(given, ready)?;
            before(ready).map_err(Declined::Failed)?;
            let entered = self.enter();
            let refusal = match ready.call.start(team, token) {
                Some(Err(error @ Error::Unsupported(_))) => error,
                Some(Err(error @ Error::Argument(_)))
                    if given.collective.has_lists() && !reader.stages_lists =>
                {
                    error
                }
                started => {
                    let code = |outcome: sinew::Result<()>| {
                        outcome.map_or_else(|it| self.code_of(it), |()| SUCCESS)
                    };
                    operation.outcome.set(started.map(code));
                    return Ok(());
                }
            };
            drop(entered);
            if let Some(stage) = &mut ready.output {
                stage.free_types(self.mpi);
            }
            // The settings leave no provider for it, on any rank.
            if let Error::Unsupported(why) = refusal {
                notes::info(why);
                return Err(Declined::ForMpi);
            }
            (*ready, reader.stages_lists) = (Prepared::new(given.collective), true);
        }
    }

    /// Polls until `ready`, which is asked under the lock, has an answer.
    #[inline(always)]
    pub unsafe fn wait<T>(&self, mut ready: impl FnMut(&State) -> Option<T>) -> T {
        loop {
            let state = self.enter();
            let answer = ready(&state);
            if answer.is_none() {
                self.poll(&state);
            }
            let is_mpis_turn = take_turn(&state);
            drop(state);
            if is_mpis_turn {
                self.mpi.make_progress();
            }
            if let Some(answer) = answer {
                return answer;
            }
        }
    }

    /// Makes progress, and gives each call that has ended its outcome.
    #[inline(never)]
    pub unsafe fn poll(&self, state: &State) {
        let worker = state.worker.borrow();
        let Some(mut driver) = worker.as_ref().and_then(|it| it.hold.try_enter()) else { return };
        let mut idle = state.idle.get();
        driver.spin(&mut idle);
        state.idle.set(idle);
        while let Some((token, outcome)) = driver.next_ended_call(Caller::Mpi) {
            let operation = std::ptr::with_exposed_provenance::<Operation>(token - 1);
            (*operation)
                .outcome
                .set(Some(outcome.map_or_else(|error| self.code_of(error), |()| SUCCESS)));
            if (*operation).request.get().is_some() {
                Arc::increment_strong_count(operation);
                state.ended.borrow_mut().push(Arc::from_raw(operation));
            }
        }
        if idle % 1024 == 1023 && sys::roughly_now() >= state.next_review.get() {
            state.next_review.set(sys::roughly_now() + REVIEW_EVERY);
            driver.review_calls(sys::roughly_now());
        }
    }

    /// Whether the program may go on. Nothing polls a worker of our own between calls, so the last call to end
    /// must leave no packet behind that a peer needs.
    #[inline(always)]
    pub fn is_settled(&self, state: &State) -> bool {
        self.shares_worker || state.worker.borrow().as_ref().is_none_or(|it| it.driver().may_rest())
    }

    /// A code cannot name the cause, so the error is logged too.
    #[cold]
    pub fn code_of(&self, error: Error) -> c_int {
        notes::warn(&error);
        self.mpi.truncated + c_int::from(!matches!(error, Error::Mismatch(_)))
    }

    /// Calls the communicator's error handler, and gives the code to return if that does.
    #[cold]
    pub unsafe fn raise(&self, communicator: Handle, code: c_int) -> c_int {
        (self.mpi.call.comm_call_errhandler)(communicator, code);
        code
    }
}

/// Returns whether the MPI is due a turn.
#[inline(always)]
pub fn take_turn(state: &State) -> bool {
    state.turns.update(|turns| turns.wrapping_add(1));
    state.turns.get().is_multiple_of(if state.idle.get() < IDLE_POLLS {
        TURNS_WHILE_BUSY
    } else {
        TURNS
    })
}
