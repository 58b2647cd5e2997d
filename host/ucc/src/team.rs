//! Teams, made from an endpoint map or by the caller's allgather.

use crate::context::{Context, Gathering, numbers};
use crate::{INVALID, attempt, tell};
use sinew::raw::{Forming, notes};
use sinew_cabi::ucc::*;
use sinew_cabi::{answer, export, given};

pub enum State {
    /// Its members are telling each other their ranks in the context.
    Gathering(Gathering, Option<u64>),
    Forming(Forming),
    Ready(sinew::Team),
    Failed(Status),
}

pub struct Team {
    pub context: *const Context,
    pub state: State,
}

unsafe fn members(map: ucc_ep_map_t) -> Option<Vec<u32>> {
    let ucc_ep_map_t { kind, ep_num, first, second } = map;
    let array = std::ptr::with_exposed_provenance::<u8>(first);
    let member = |index: u64| match (kind, second) {
        (UCC_EP_MAP_FULL, _) => Some(index),
        (UCC_EP_MAP_STRIDED, stride) => {
            Some((first as u64).wrapping_add(index.wrapping_mul(stride as u64)))
        }
        _ if first == 0 => None,
        (UCC_EP_MAP_ARRAY, 4) => {
            Some(array.cast::<u32>().add(index as usize).read_unaligned().into())
        }
        (UCC_EP_MAP_ARRAY, 8) => Some(array.cast::<u64>().add(index as usize).read_unaligned()),
        (UCC_EP_MAP_CB, argument) => Some(std::mem::transmute::<
            *const u8,
            unsafe extern "C" fn(u64, usize) -> u64,
        >(array)(index, argument)),
        _ => None,
    };
    (0..u32::try_from(ep_num).ok()?).map(|index| member(index.into())?.try_into().ok()).collect()
}

impl Team {
    unsafe fn advance(&mut self) -> Result<State, Status> {
        let context = &*self.context;
        Ok(match std::mem::replace(&mut self.state, State::Failed(INVALID)) {
            // The caller's allgather makes progress of its own, which may take the lock on another thread.
            State::Gathering(gathering, id) if gathering.test()? => {
                let _held = context.lock.hold();
                State::Forming(
                    context
                        .crew
                        .form(&Vec::from_iter(numbers(&gathering.all)), id)
                        .map_err(tell)?,
                )
            }
            State::Forming(forming) => {
                let _held = context.lock.hold();
                match context.crew.test(forming) {
                    Ok(made) => State::Ready(made.map_err(tell)?),
                    Err(forming) => State::Forming(forming),
                }
            }
            unchanged => unchanged,
        })
    }
}

export! {
    fn ucc_team_create_post(contexts: *const *const Context, count: u32, params: *const ucc_team_params_t, made: *mut *mut Team) -> Status,
        needs(contexts, params, made), else INVALID => attempt(|| {
        let context = match count {
            0 => return Err(INVALID),
            1 => (*contexts).as_ref().ok_or(INVALID)?,
            _ => return Err(UCC_ERR_NOT_SUPPORTED),
        };
        let id = given!(params.mask & UCC_TEAM_PARAM_FIELD_ID => id);
        let state = match (given!(params.mask & UCC_TEAM_PARAM_FIELD_EP_MAP => ep_map), given!(params.mask & UCC_TEAM_PARAM_FIELD_OOB => oob)) {
            (Some(map), _) => {
                let (members, _held) = (members(map).ok_or(INVALID)?, context.lock.hold());
                State::Forming(context.crew.form(&members, id).map_err(tell)?)
            }
            (None, Some(oob)) => State::Gathering(Gathering::begin(oob, context.rank.to_le_bytes().into())?, id),
            (None, None) => return Err(INVALID),
        };
        notes::record_use();
        *made = Box::into_raw(Team { context, state }.into());
        Ok(())
    });
    fn ucc_team_create_test(team: *mut Team) -> Status, needs(team), else INVALID => {
        (*team).state = (*team).advance().unwrap_or_else(State::Failed);
        match (*team).state {
            State::Ready(_) => UCC_OK,
            State::Failed(status) => status,
            _ => UCC_INPROGRESS,
        }
    };
    fn ucc_team_destroy(team: *mut Team) -> Status, needs(team), else INVALID => {
        let (State::Ready(_) | State::Failed(_)) = (*team).state else { return INVALID };
        let _held = (*(*team).context).lock.hold();
        drop(Box::from_raw(team));
        UCC_OK
    };
    fn ucc_team_get_attr(team: *const Team, attr: *mut ucc_team_attr_t) -> Status, needs(team, attr), else INVALID => {
        let State::Ready(team) = &(*team).state else { return INVALID };
        if (*attr).mask & !(UCC_TEAM_ATTR_FIELD_EP | UCC_TEAM_ATTR_FIELD_SIZE) != 0 {
            sinew_cabi::regret("any attribute of a team but its size and endpoint");
            return UCC_ERR_NOT_SUPPORTED;
        }
        answer!(attr.mask: UCC_TEAM_ATTR_FIELD_EP => ep = team.rank() as u64, UCC_TEAM_ATTR_FIELD_SIZE => size = team.size() as u32);
        UCC_OK
    };
}
