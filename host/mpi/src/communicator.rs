//! Gives a communicator a team, at its first blocking collective. That is the first point at which its ranks may wait
//! for each other. If any of them cannot, all leave it to the MPI.

use crate::abi::{Any, Handle, Mpi, SUCCESS, UNDEFINED, answer, checked};
use crate::loader;
use crate::process::{Process, Served, Teams};
use sinew::Error;
use sinew::raw::{RawWorker, collectives, notes};
use sinew_base::sys;
use sinew_core::{Context, Peer, config};
use std::cell::RefCell;
use std::ffi::c_int;
use std::rc::Rc;
use std::sync::{Once, OnceLock};
use std::task::{self, Poll, Waker};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Its teams' matching contexts lie above those of libucc's. Each of a communicator's two teams takes two.
const FIRST_CONTEXT: u32 = 5 << 29;
const COMMUNICATORS: u64 = 1 << 27;
const _: () = assert!(FIRST_CONTEXT + 4 * COMMUNICATORS as u32 <= Context::TEAMS_END.0);
/// Further teams do without a team segment, as a process may have only so many mappings.
const MOST_SEGMENTS: usize = 1024;
/// An MPI may be given pointers to these drivers' memory, which Sinew cannot read.
const DEVICE_DRIVERS: [&str; 3] = ["libcuda.so", "libamdhip64.so", "libze_loader.so"];

/// What each rank says first.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Offer {
    /// That of its address, or 0 if it declines.
    length: u64,
    /// Rank 0's gives the matching context, and the first sequence number.
    random: u64,
}

thread_local! {
    /// The communicators that this thread is freeing.
    static FREEING: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

/// Has the MPI `free` a communicator. The program's callbacks may make collective calls on it meanwhile, before or after
/// [`forget`], in an order that ranks need not share. So those are all left to the MPI.
pub unsafe fn freeing(communicator: Any, free: impl FnOnce() -> c_int) -> c_int {
    // Until an MPI has been initialised, or if it is not one that we know, no collective is ours.
    let Some(mpi) = crate::process::initialized().filter(|_| !communicator.is_null()) else {
        return free();
    };
    let communicator = mpi.handle_at(communicator, 0);
    forget(communicator, 0, std::ptr::null_mut(), std::ptr::null_mut());
    // A thread that is ending may have lost its list.
    let _ = FREEING.try_with(|all| all.borrow_mut().push(communicator));
    let code = free();
    let _ = FREEING.try_with(|all| all.borrow_mut().pop());
    code
}

impl Process {
    /// Sets a communicator up, and remembers how that went until it is freed.
    #[cold]
    pub unsafe fn meet(&self, communicator: Handle) -> Result<(), c_int> {
        if FREEING.try_with(|all| all.borrow().contains(&communicator)) == Ok(true) {
            return Ok(());
        }
        static KEY: OnceLock<Result<c_int, c_int>> = OnceLock::new();
        let (call, nothing) = (&self.mpi.call, std::ptr::null_mut());
        let key = (*KEY.get_or_init(|| {
            answer(|key| (call.comm_create_keyval)(pass_over, forget, key, nothing))
        }))?;
        let served =
            if is_within_job(self.mpi, communicator)? { self.join(communicator)? } else { None };
        self.enter().communicators.borrow_mut().insert(communicator, served);
        checked((call.comm_set_attr)(communicator, key, nothing))
    }

    unsafe fn join(&self, communicator: Handle) -> Result<Served, c_int> {
        let (rank, mut address) =
            (answer(|it| (self.mpi.call.comm_rank)(communicator, it))?, self.address());
        let ours =
            Offer { length: address.len() as u64, random: sys::random().unwrap_or_default() };
        let offers = self.gather(communicator, &[ours])?;
        if offers.iter().any(|offer| offer.length == 0) {
            return Ok(None);
        }
        address.resize(offers.iter().map(|offer| offer.length).max().unwrap_or(1) as usize, 0);
        let padded = self.gather(communicator, &address)?;
        let addresses = Vec::from_iter(
            padded
                .chunks(address.len())
                .zip(&offers)
                .map(|(it, offer)| &it[..offer.length as usize]),
        );
        let context = FIRST_CONTEXT + 4 * (offers[0].random % COMMUNICATORS) as u32;
        let (teams, is_busy) = {
            let state = self.enter();
            let (worker, mut contexts) = (state.worker.borrow(), state.contexts.borrow_mut());
            let members =
                worker.as_ref().filter(|_| !contexts.contains(&context)).and_then(|worker| {
                    let regret = |error: &Error| {
                        notes::warn(format_args!(
                            "the MPI keeps a communicator's collectives: {error}"
                        ))
                    };
                    Some((worker, learn(worker, &addresses, rank as u32).inspect_err(regret).ok()?))
                });
            let teams = members.map(|(worker, members)| {
                let [blocking, nonblocking] = [context, context + 2].map(|context| {
                    let team = collectives::team(
                        &worker.hold,
                        rank as u32,
                        &members,
                        Context(context),
                        true,
                    );
                    collectives::set_sequence(&team, (offers[0].random >> 32) as u32);
                    team
                });
                Box::new(Teams { blocking, nonblocking, context })
            });
            contexts.extend(teams.as_ref().map(|_| context));
            (teams, contexts.len() > MOST_SEGMENTS)
        };
        let is_agreed = self
            .gather(communicator, &[u8::from(teams.is_some())])
            .is_ok_and(|all| !all.contains(&0));
        let Some(teams) = teams else { return Ok(None) };
        let outcome =
            is_agreed.then(|| self.block_on(collectives::set_up(&teams.blocking, is_busy)));
        if let Some(Ok(())) = outcome {
            static SAID: Once = Once::new();
            SAID.call_once(|| notes::record("collectives"));
            return Ok(Some(teams));
        }
        self.release(Some(teams));
        // A peer has been lost, and some ranks may have finished their set-up.
        outcome.transpose().map(|_| None).map_err(|error| self.code_of(error))
    }

    /// This rank's address, or nothing if it declines.
    fn address(&self) -> Vec<u8> {
        let is_driver = |path: &std::ffi::CString| {
            DEVICE_DRIVERS.iter().any(|it| path.to_string_lossy().contains(it))
        };
        if loader::loaded().iter().any(is_driver) {
            notes::info("a GPU's driver is loaded, so the MPI keeps its collectives");
            return Vec::new();
        }
        if sinew_cabi::unfit::tolerates_faults() {
            notes::info("communicators may be revoked, so the MPI keeps its collectives");
            return Vec::new();
        }
        let state = self.enter();
        let worker = state.worker.borrow();
        let worker =
            worker.as_ref().filter(|it| it.context.settings.is_on(&config::MPI_COLLECTIVES));
        worker.map_or(Vec::new(), |worker| worker.address().into())
    }

    /// Every rank's values, by the MPI's own allgather.
    unsafe fn gather<T: Clone + Default + FromBytes + IntoBytes + Immutable>(
        &self,
        communicator: Handle,
        ours: &[T],
    ) -> Result<Vec<T>, c_int> {
        let (mpi, bytes) = (self.mpi, size_of_val(ours) as c_int);
        let ranks = answer(|size| (mpi.call.comm_size)(communicator, size))?;
        let mut all = vec![T::default(); ours.len() * ranks as usize];
        let (from, to) = (ours.as_bytes().as_ptr(), all.as_mut_bytes().as_mut_ptr());
        checked((mpi.call.allgather)(from, bytes, mpi.byte, to, bytes, mpi.byte, communicator))
            .map(|()| all)
    }

    unsafe fn block_on<T>(&self, setup: impl Future<Output = T>) -> T {
        let (mut setup, context) =
            (std::pin::pin!(setup), &mut task::Context::from_waker(Waker::noop()));
        self.wait(|_| {
            if let Poll::Ready(value) = setup.as_mut().poll(context) { Some(value) } else { None }
        })
    }

    /// A team's calls that are still running go on without it.
    fn release(&self, served: Served) {
        let state = self.enter();
        if let Some(served) = served {
            state.contexts.borrow_mut().remove(&served.context);
        }
    }
}

/// The peers of a team. They are all ranks of this job, so they are kept until it ends.
fn learn(worker: &RawWorker, addresses: &[&[u8]], rank: u32) -> sinew::Result<Rc<[Peer]>> {
    let members = worker.join(addresses, rank)?;
    members.iter().try_for_each(|&peer| worker.driver().need_lane(peer))?;
    Ok(members.into())
}

/// Whether it has several ranks, all of this job. Those of another may not be running under Sinew. All find the same: if
/// they are of several jobs, each sees one that is not of its own.
unsafe fn is_within_job(mpi: &Mpi, communicator: Handle) -> Result<bool, c_int> {
    let call = &mpi.call;
    let size = answer(|size| (call.comm_size)(communicator, size))?;
    if size == 1 || answer(|flag| (call.comm_test_inter)(communicator, flag))? != 0 {
        return Ok(false);
    } else if communicator == mpi.world {
        return Ok(true);
    }
    let mut group = answer(|group| (call.comm_group)(communicator, group))?;
    let mut world = answer(|group| (call.comm_group)(mpi.world, group))?;
    let (ranks, mut found) = (Vec::from_iter(0..size), vec![UNDEFINED; size as usize]);
    (call.group_translate_ranks)(group, size, ranks.as_ptr(), world, found.as_mut_ptr());
    (call.group_free)(&mut group);
    (call.group_free)(&mut world);
    Ok(!found.contains(&UNDEFINED))
}

/// A duplicate of a communicator gets a team of its own.
unsafe extern "C" fn pass_over(
    _: Handle,
    _: c_int,
    _: Any,
    _: Any,
    _: Any,
    copies: *mut c_int,
) -> c_int {
    *copies = 0;
    SUCCESS
}

/// The MPI calls it as any communicator with a team is freed, by whatever means, before its handle can be used again.
unsafe extern "C" fn forget(communicator: Handle, _: c_int, _: Any, _: Any) -> c_int {
    sinew_cabi::guarded((), || {
        let Some(process) = Process::get() else { return };
        // A later callback of the program's may yet make a collective call on one that is predefined.
        if communicator & process.mpi.mask != process.mpi.world {
            let served = process
                .enter()
                .communicators
                .borrow_mut()
                .remove(&(communicator & process.mpi.mask));
            process.release(served.flatten());
        }
    });
    SUCCESS
}
