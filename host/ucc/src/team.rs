//! Teams. One that is made from an endpoint map is ready at once, and waits for no other member.

use crate::communicator::{Communicator, KEYS};
use crate::context::Context;
use crate::oob::{Gathering, numbers};
use crate::{INVALID, attempt, only, tell, unsynchronised};
use sinew::raw::notes;
use sinew_cabi::ucc::*;
use sinew_cabi::{answer, export, given};
use std::cell::Cell;
use std::mem::transmute;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// The keys below this are the caller's tags.
const TAGS: u32 = 1 << u16::BITS;

type Params = *const ucc_team_params_t;

pub enum State {
    /// Its members are telling each other their ranks in the context. With its id, and when that is overdue.
    Gathering(Gathering, Option<u64>, Option<Instant>),
    Ready(Rc<Communicator>),
    /// It has processes that the context cannot reach, so each of its collectives is refused.
    SeveralJobs,
    Failed(Status),
}

pub struct Team {
    /// It is null once the context has been destroyed.
    pub context: *const Context,
    pub state: State,
    /// Whether collectives without a tag match in the order of posting, and not that of initialising.
    pub is_posted_in_order: bool,
    initialised: Cell<u32>,
}

unsafe fn members(map: ucc_ep_map_t) -> Option<Vec<u32>> {
    type Mapper = unsafe extern "C" fn(usize, usize) -> usize;
    let ucc_ep_map_t { kind, ep_num, first, second } = map;
    let array = std::ptr::with_exposed_provenance::<u8>(first);
    let member = |index: usize| match (kind, second) {
        (UCC_EP_MAP_FULL, _) => Some(index),
        (UCC_EP_MAP_STRIDED, stride) => Some(first.wrapping_add(index.wrapping_mul(stride))),
        _ if first == 0 => None,
        (UCC_EP_MAP_ARRAY, 4) => Some(array.cast::<u32>().add(index).read_unaligned() as usize),
        (UCC_EP_MAP_ARRAY, 8) => Some(array.cast::<usize>().add(index).read_unaligned()),
        (UCC_EP_MAP_CB, argument) => Some(transmute::<*const u8, Mapper>(array)(index, argument)),
        _ => None,
    };
    (0..u32::try_from(ep_num).ok()?).map(|index| member(index as usize)?.try_into().ok()).collect()
}

/// Checks the fields that say again what a team's size and this member's rank are.
unsafe fn check_numbering(params: Params, rank: usize, size: usize) -> Result<(), Status> {
    let (rank, size) = (rank as u64, size as u64);
    let oob = given!(params.mask & UCC_TEAM_PARAM_FIELD_OOB => oob);
    let team_size = given!(params.mask & UCC_TEAM_PARAM_FIELD_TEAM_SIZE => team_size);
    let differs = |oob: ucc_oob_coll_t| (oob.oob_ep.into(), oob.n_oob_eps.into()) != (rank, size);
    if oob.is_some_and(differs) || team_size.is_some_and(|given| given != size) {
        return Err(INVALID);
    }
    let ep = given!(params.mask & UCC_TEAM_PARAM_FIELD_EP => ep);
    let list = given!(params.mask & UCC_TEAM_PARAM_FIELD_EP_LIST => ep_list);
    let is_ranks = |it: *const u64| !it.is_null() && (0..size).all(|at| *it.add(at as usize) == at);
    if ep.is_some_and(|ep| ep != rank) || !list.is_none_or(is_ranks) {
        sinew_cabi::regret("an endpoint that is not its member's rank in the team");
        return Err(UCC_ERR_NOT_SUPPORTED);
    }
    Ok(())
}

/// With no `ordering`, UCC matches collectives in the order that they are initialised.
unsafe fn is_posted_in_order(params: Params, context: &Context) -> Result<bool, Status> {
    match given!(params.mask & UCC_TEAM_PARAM_FIELD_ORDERING => ordering) {
        None => Ok(context.open_mpi.is_some()),
        Some(UCC_COLLECTIVE_POST_ORDERED | UCC_COLLECTIVE_INIT_UNORDERED) => Ok(true),
        Some(UCC_COLLECTIVE_POST_UNORDERED | UCC_COLLECTIVE_INIT_ORDERED) => Ok(false),
        Some(UCC_COLLECTIVE_INIT_AND_POST_ORDERED) => Ok(true),
        Some(UCC_COLLECTIVE_INIT_AND_POST_UNORDERED) => Ok(false),
        Some(_) => Err(INVALID),
    }
}

unsafe fn from_map(context: &Context, params: Params, id: Option<u64>) -> Result<State, Status> {
    let map = (*params).ep_map;
    let members = members(map).ok_or(INVALID)?;
    let communicator = std::ptr::with_exposed_provenance_mut(map.second);
    let open_mpi = context.open_mpi.as_ref().filter(|_| map.kind == UCC_EP_MAP_CB);
    if open_mpi.is_some_and(|it| !it.is_in_job(communicator, &members, context.peers.len() as u32))
    {
        notes::info("a communicator spans several jobs, so Open MPI runs its collectives");
        return Ok(State::SeveralJobs);
    }
    if let Some(rank) = members.iter().position(|&member| member == context.rank) {
        check_numbering(params, rank, members.len())?;
    }
    let _held = context.lock.hold();
    Communicator::new(context, &members, id).map(State::Ready).map_err(tell)
}

impl Team {
    /// The key of a new request: its tag, or else its place in the order of initialising.
    pub fn key(&self, tag: Option<u16>) -> u32 {
        let next = || TAGS + self.initialised.replace((self.initialised.get() + 1) % (KEYS - TAGS));
        tag.map_or_else(next, u32::from)
    }

    /// Lets go of a context that is being destroyed.
    pub fn detach(&mut self) {
        self.context = std::ptr::null();
        let state = std::mem::replace(&mut self.state, State::Failed(INVALID));
        if let State::Gathering(gathering, ..) = state {
            // The caller's allgather may still write to it.
            std::mem::forget(gathering);
        }
    }

    /// Becomes ready once the caller's allgather has ended.
    unsafe fn advance(&mut self) -> Result<(), Status> {
        let State::Gathering(gathering, id, overdue) = &mut self.state else { return Ok(()) };
        // It makes progress of its own, which may take the lock on another thread.
        if !gathering.test()? {
            if overdue.take_if(|time| *time <= Instant::now()).is_some() {
                notes::warn(
                    "after SINEW_STALL_WARN a new team still waits for its out-of-band allgather; every member must call ucc_team_create_post",
                );
            }
            return Ok(());
        }
        let (context, members) = (&*self.context, Vec::from_iter(numbers(&gathering.all)));
        let _held = context.lock.hold();
        self.state = State::Ready(Communicator::new(context, &members, *id).map_err(tell)?);
        Ok(())
    }
}

export! {
    fn ucc_team_create_post(contexts: *const *const Context, count: u32, params: Params, made: *mut *mut Team) -> Status,
        needs(contexts, params, made), else INVALID => attempt(|| {
        let context = match count {
            0 => return Err(INVALID),
            1 => (*contexts).as_ref().ok_or(INVALID)?,
            _ => return Err(UCC_ERR_NOT_SUPPORTED),
        };
        only((*params).mask, TEAM_PARAMS, "the mask of ucc_team_params_t")?;
        only(given!(params.mask & UCC_TEAM_PARAM_FIELD_FLAGS => flags).unwrap_or(0), UCC_TEAM_FLAG_COLL_WORK_BUFFER, "the flags of ucc_team_params_t")?;
        unsynchronised(given!(params.mask & UCC_TEAM_PARAM_FIELD_SYNC_TYPE => sync_type))?;
        let is_posted_in_order = is_posted_in_order(params, context)?;
        let id = given!(params.mask & UCC_TEAM_PARAM_FIELD_ID => id);
        let state = if (*params).mask & UCC_TEAM_PARAM_FIELD_EP_MAP != 0 {
            from_map(context, params, id)?
        } else {
            let oob = given!(params.mask & UCC_TEAM_PARAM_FIELD_OOB => oob).ok_or(INVALID)?;
            check_numbering(params, oob.oob_ep as usize, oob.n_oob_eps as usize)?;
            let gathering = Gathering::begin(oob, context.rank.to_le_bytes().into())?;
            let _held = context.lock.hold();
            let limit = context.hold.enter().context.settings.duration(&sinew_core::config::STALL_WARN);
            State::Gathering(gathering, id, Instant::now().checked_add(Duration::from_nanos(limit.0)))
        };
        notes::record_use();
        *made = Box::into_raw(Team { context, state, is_posted_in_order, initialised: Cell::new(0) }.into());
        let _held = context.lock.hold();
        context.teams.borrow_mut().insert(*made);
        Ok(())
    });
    fn ucc_team_create_test(team: *mut Team) -> Status, needs(team), else INVALID => {
        if let Err(status) = (*team).advance() {
            (*team).state = State::Failed(status);
        }
        match (*team).state {
            State::Ready(_) | State::SeveralJobs => UCC_OK,
            State::Failed(status) => status,
            State::Gathering(..) => UCC_INPROGRESS,
        }
    };
    fn ucc_team_destroy(team: *mut Team) -> Status, needs(team), else INVALID => {
        if let State::Gathering(..) = (*team).state {
            return INVALID;
        }
        let context = (*team).context.as_ref();
        let _held = context.map(|context| context.lock.hold());
        if let Some(context) = context {
            context.teams.borrow_mut().remove(&team);
        }
        drop(Box::from_raw(team));
        UCC_OK
    };
    fn ucc_team_get_attr(team: *const Team, attr: *mut ucc_team_attr_t) -> Status, needs(team, attr), else INVALID => attempt(|| {
        let State::Ready(communicator) = &(*team).state else { return Err(INVALID) };
        let team = &communicator.team;
        only((*attr).mask, TEAM_ATTRIBUTES, "the mask of ucc_team_attr_t")?;
        answer!(attr.mask: UCC_TEAM_ATTR_FIELD_EP => ep = team.rank() as u64, UCC_TEAM_ATTR_FIELD_SIZE => size = team.size() as u32);
        Ok(())
    });
}
