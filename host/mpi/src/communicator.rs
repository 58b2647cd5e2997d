//! Gives a communicator a team, at its first blocking collective. That is the first point at which its ranks may wait
//! for each other. If any of them cannot, all leave it to the MPI.
//!
//! That takes two allreduces of a few bytes. Addresses are gathered only while some rank has yet to learn a member's.

use crate::abi::{Any, Handle, Mpi, SUCCESS, UNDEFINED, answer, checked};
use crate::loader;
use crate::process::{Process, Served, Teams};
use sinew::Error;
use sinew::raw::{collectives, notes};
use sinew_base::sys;
use sinew_core::wire::Address;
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
/// An MPI may be given pointers to these drivers' memory, which Sinew cannot read.
const DEVICE_DRIVERS: [&str; 3] = ["libcuda.so", "libamdhip64.so", "libze_loader.so"];

/// What each rank says first. They are combined by a bitwise or.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Offer {
    /// Only rank 0 has one. It gives the matching context, and the first sequence number.
    random: u64,
    /// That of its address.
    length: u32,
    declines: u16,
    /// Whether it does not know every member.
    needs_addresses: u16,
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
        let served = match ranks_in_job(self.mpi, communicator)? {
            Some(ranks) => self.join(communicator, &ranks)?,
            None => None,
        };
        self.enter().communicators.borrow_mut().insert(communicator, served);
        checked((call.comm_set_attr)(communicator, key, nothing))
    }

    /// `ranks` has each member's rank in the job.
    unsafe fn join(&self, communicator: Handle, ranks: &[c_int]) -> Result<Served, c_int> {
        let (rank, mut address) =
            (answer(|it| (self.mpi.call.comm_rank)(communicator, it))?, self.address());
        let known = self.known(ranks);
        let ours = Offer {
            random: if rank == 0 { sys::random().unwrap_or_default() } else { 0 },
            length: address.len() as u32,
            declines: address.is_empty().into(),
            needs_addresses: known.is_none().into(),
        };
        let offer = self.combine(communicator, ours)?;
        if offer.declines != 0 {
            return Ok(None);
        }
        address.resize(offer.length as usize, 0);
        let padded = if offer.needs_addresses != 0 {
            self.gather(communicator, &address)?
        } else {
            Vec::new()
        };
        let members = known.or_else(|| {
            let addresses = padded.chunks(address.len()).filter_map(|it| Address::split(it).next());
            let regret = |error: &Error| {
                notes::warn(format_args!("the MPI keeps a communicator's collectives: {error}"))
            };
            self.learn(ranks, &Vec::from_iter(addresses), rank as u32)?.inspect_err(regret).ok()
        });
        let context = FIRST_CONTEXT + 4 * (offer.random % COMMUNICATORS) as u32;
        let teams = {
            let state = self.enter();
            let (worker, mut contexts) = (state.worker.borrow(), state.contexts.borrow_mut());
            let members = worker.as_ref().filter(|_| !contexts.contains(&context)).zip(members);
            let teams = members.map(|(worker, members)| {
                let [blocking, nonblocking] = [context, context + 2].map(|context| {
                    let team = collectives::team(
                        &worker.hold,
                        rank as u32,
                        &members,
                        Context(context),
                        true,
                    );
                    collectives::set_sequence(&team, (offer.random >> 32) as u32);
                    team
                });
                Box::new(Teams { blocking, nonblocking, context })
            });
            contexts.extend(teams.as_ref().map(|_| context));
            teams
        };
        let is_agreed = self.combine(communicator, u8::from(teams.is_none())) == Ok(0);
        let Some(teams) = teams else { return Ok(None) };
        let outcome = is_agreed.then(|| self.block_on(collectives::set_up(&teams.blocking, false)));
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

    /// The peers of these ranks of the job, if all are known and none has been cut off.
    fn known(&self, ranks: &[c_int]) -> Option<Rc<[Peer]>> {
        let state = self.enter();
        let (worker, peers) = (state.worker.borrow(), state.peers.borrow());
        let driver = worker.as_ref()?.driver();
        let is_of_use = |peer: &Peer| *peer != Peer::UNKNOWN && driver.check_open(*peer).is_ok();
        ranks.iter().map(|&rank| peers.get(rank as usize).copied().filter(is_of_use)).collect()
    }

    /// The same, from their addresses. Ours is at `rank`.
    fn learn(
        &self,
        ranks: &[c_int],
        addresses: &[&[u8]],
        rank: u32,
    ) -> Option<sinew::Result<Rc<[Peer]>>> {
        let state = self.enter();
        let (worker, mut peers) = (state.worker.borrow(), state.peers.borrow_mut());
        let worker = worker.as_ref().filter(|_| addresses.len() == ranks.len())?;
        notes::info(format_args!("learnt the addresses of a communicator of {}", ranks.len()));
        Some(worker.join(addresses, rank).and_then(|members| {
            members.iter().try_for_each(|&peer| worker.driver().need_lane(peer))?;
            peers.resize(worker.context.size.ranks, Peer::UNKNOWN);
            for (&rank, &peer) in ranks.iter().zip(&members) {
                if let Some(entry) = peers.get_mut(rank as usize) {
                    *entry = peer;
                }
            }
            Ok(members.into())
        }))
    }

    /// The bitwise or of every rank's value, by the MPI's own allreduce.
    unsafe fn combine<T: Default + FromBytes + IntoBytes + Immutable>(
        &self,
        communicator: Handle,
        ours: T,
    ) -> Result<T, c_int> {
        let (mpi, bytes, mut all) = (self.mpi, size_of::<T>() as c_int, T::default());
        let (from, to) = (ours.as_bytes().as_ptr(), all.as_mut_bytes().as_mut_ptr());
        checked((mpi.call.allreduce)(from, to, bytes, mpi.byte, mpi.bit_or, communicator))
            .map(|()| all)
    }

    /// Every rank's bytes, by the MPI's own allgather.
    unsafe fn gather(&self, communicator: Handle, ours: &[u8]) -> Result<Vec<u8>, c_int> {
        let (mpi, bytes) = (self.mpi, ours.len() as c_int);
        let ranks = answer(|size| (mpi.call.comm_size)(communicator, size))?;
        let mut all = vec![0; ours.len() * ranks as usize];
        let (from, to) = (ours.as_ptr(), all.as_mut_ptr());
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

/// Each member's rank in the job, if it has several and all are of this job. Those of another may not be running under
/// Sinew. All find the same: if they are of several jobs, each sees one that is not of its own.
unsafe fn ranks_in_job(mpi: &Mpi, communicator: Handle) -> Result<Option<Vec<c_int>>, c_int> {
    let call = &mpi.call;
    let size = answer(|size| (call.comm_size)(communicator, size))?;
    if size == 1 || answer(|flag| (call.comm_test_inter)(communicator, flag))? != 0 {
        return Ok(None);
    } else if communicator == mpi.world {
        return Ok(Some((0..size).collect()));
    }
    let mut group = answer(|group| (call.comm_group)(communicator, group))?;
    let mut world = answer(|group| (call.comm_group)(mpi.world, group))?;
    let (ranks, mut found) = (Vec::from_iter(0..size), vec![UNDEFINED; size as usize]);
    (call.group_translate_ranks)(group, size, ranks.as_ptr(), world, found.as_mut_ptr());
    (call.group_free)(&mut group);
    (call.group_free)(&mut world);
    Ok(Some(found).filter(|found| !found.contains(&UNDEFINED)))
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
