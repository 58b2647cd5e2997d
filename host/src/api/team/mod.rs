//! A group of ranks, and everything that they can do together.

mod collectives;
mod filter;
mod messages;
mod outcome;
mod owned;
mod persistent;
mod probe;
mod scope;
mod setup;
mod shrink;
mod split;

pub use filter::{Source, Tag};
pub use owned::OwnedRequest;
pub use persistent::Persistent;
pub use probe::Message;
pub use scope::{Pending, Request, Scope};

use crate::coll::Group;
use crate::runtime::{Driver, DriverCell, DriverGuard, Members, Status};
use crate::{Error, Result};
use sinew_core::coll::{Making, Provider};
use sinew_core::{Context, Peer};
use std::cell::Cell;
use std::rc::Rc;

const WORLD: Context = Context(0);

/// A group of ranks, numbered from 0, with its own space of tags. Clones are the same team.
///
/// Messages from one rank to another match in the order that they were sent, as in MPI. Every rank
/// of a team must make the same collective calls in the same order.
#[derive(Clone, derive_more::Debug)]
#[debug("Team {{ rank: {}, size: {} }}", self.rank(), self.size())]
pub struct Team(Rc<TeamState>);

struct TeamState {
    driver: Rc<DriverCell>,
    rank: u32,
    /// The peer of each rank. Teams of the same members have the same list.
    members: Rc<[Peer]>,
    ranks: Rc<Members>,
    /// How many calls have made teams from it.
    makings: Cell<u32>,
    /// Of the user's messages. The one after it is that of collectives.
    context: Context,
    group: Rc<Group>,
    /// How many of the worker's losses this team's any-source receives have been told of.
    losses_told: Cell<usize>,
    /// Whether every member is watched for its death.
    watching: Cell<bool>,
}

impl Team {
    /// A team with only the `p2p` provider, which takes no traffic to make.
    pub(crate) fn bare(
        driver: Rc<DriverCell>,
        rank: u32,
        members: Rc<[Peer]>,
        context: Context,
        making: Option<Making>,
    ) -> Team {
        let ranks = driver.enter().member_lists.share(members);
        let (members, collectives) = (ranks.peers.clone(), Context(context.0 + 1));
        let group = {
            let Driver { context, tasks, .. } = &mut *driver.enter();
            Group::new(context, &mut tasks.placements, rank, members.clone(), collectives).into()
        };
        driver.enter().add_team(context, rank, ranks.clone(), making);
        let (makings, losses_told, watching) = Default::default();
        let state = TeamState {
            driver,
            rank,
            members,
            ranks,
            makings,
            context,
            group,
            losses_told,
            watching,
        };
        Team(state.into())
    }

    pub(crate) fn world(driver: Driver) -> Result<Team> {
        let (me, members) = (driver.context.me, driver.context.address_table().peers().collect());
        let world = Team::bare(DriverCell::local(driver), me.0, members, WORLD, None);
        world.block_on(world.set_up()).map(|()| world)
    }

    pub(crate) fn hold(&self) -> &Rc<DriverCell> {
        &self.0.driver
    }

    pub(crate) fn group(&self) -> &Group {
        &self.0.group
    }

    /// This process's rank in the team.
    #[inline]
    pub fn rank(&self) -> usize {
        self.0.rank as usize
    }

    /// How many ranks the team has.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.members.len()
    }

    #[inline]
    pub(crate) fn driver(&self) -> DriverGuard<'_> {
        self.0.driver.enter()
    }

    #[inline]
    pub(crate) fn peer(&self, rank: usize) -> Result<Peer> {
        self.peer_of(rank).ok_or_else(|| Error::rank(rank, self.size()))
    }

    #[inline]
    fn peer_of(&self, rank: usize) -> Option<Peer> {
        self.0.members.get(rank).copied()
    }

    /// The rank of a peer that is a member.
    #[inline]
    fn rank_of(&self, peer: Peer) -> usize {
        self.0.ranks.rank_of(peer) as usize
    }

    fn has(&self, peer: Peer) -> bool {
        self.0.ranks.find(peer).is_some()
    }

    /// The members other than this rank.
    fn others(&self) -> impl Iterator<Item = Peer> {
        self.0.members.iter().copied().filter(|&peer| peer != self.0.members[self.rank()])
    }
}

impl Drop for TeamState {
    /// Messages that nobody can receive any more must not keep their senders' credit.
    fn drop(&mut self) {
        let Some(mut driver) = self.driver.try_enter().filter(|_| self.context != WORLD) else {
            return;
        };
        if Rc::strong_count(&self.group) == 1 {
            for offload in Provider::ALL.iter().filter_map(|&it| self.group.offload(it)) {
                offload.borrow().retire(&mut driver.engine);
            }
        }
        driver.discard_all(self.context);
        driver.revocations.remove_team(self.context);
    }
}
