//! A group of ranks, and everything that they can do together.

mod collectives;
mod filter;
mod messages;
mod offload;
mod outcome;
mod owned;
mod persistent;
mod probe;
mod scope;
mod segment;
mod setup;
mod shrink;
mod split;

pub use filter::{Source, Tag};
pub use outcome::Status;
pub use owned::OwnedRequest;
pub use persistent::Persistent;
pub use probe::Message;
pub use scope::{Pending, Request, Scope};

use crate::coll::Group;
use crate::runtime::{Driver, Guard, Hold, Home};
use crate::{Endpoint, Error, Result, Worker};
use sinew_core::{Context, Peer};
use std::cell::Cell;
use std::rc::Rc;

/// A group of ranks, numbered from 0, with its own space of tags. Clones are the same team.
///
/// Messages from one rank to another match in the order that they were sent, as in MPI. Every rank
/// of a team must make the same collective calls in the same order.
#[derive(Clone)]
pub struct Team(Rc<Shared>);

struct Shared {
    driver: Rc<Hold>,
    rank: u32,
    size: u32,
    /// The peer of each rank, and the rank of each peer in order of peers. Both are empty in the world.
    members: Rc<[Peer]>,
    ranks: Vec<(Peer, u32)>,
    /// Of the user's messages. The one after it is that of collectives.
    context: Context,
    group: Rc<Group>,
    /// How many of the worker's losses this team's any-source receives have been told of.
    losses_told: Cell<usize>,
    /// Whether every member is watched for its death.
    watching: Cell<bool>,
}

impl Team {
    /// Every member must call it.
    fn new(
        driver: Rc<Hold>,
        rank: u32,
        size: u32,
        members: Rc<[Peer]>,
        context: Context,
    ) -> Result<Team> {
        let team = Team::bare(driver, rank, size, members, context);
        team.block_on(team.set_up()).map(|()| team)
    }

    /// One that has only the `p2p` provider, which takes no traffic to make.
    pub(crate) fn bare(
        driver: Rc<Hold>,
        rank: u32,
        size: u32,
        members: Rc<[Peer]>,
        context: Context,
    ) -> Team {
        let group = Rc::new(Group::new(
            driver.enter().context(),
            rank,
            size,
            members.clone(),
            Context(context.0 + 1),
        ));
        driver.enter().revocations.enrol(context, members.clone());
        let mut ranks: Vec<_> = members.iter().copied().zip(0..).collect();
        ranks.sort_unstable();
        let (losses_told, watching) = Default::default();
        Team(Rc::new(Shared {
            driver,
            rank,
            size,
            members,
            ranks,
            context,
            group,
            losses_told,
            watching,
        }))
    }

    /// Adds the other providers, before any collective but Sinew's own. Every member must call it.
    pub(crate) async fn set_up(&self) -> Result<()> {
        self.set_up_segment().await?;
        self.set_up_offloads().await
    }

    pub(crate) fn world(driver: Driver) -> Result<Team> {
        let (rank, size) = (driver.context().me.0, driver.context().address_table().len() as u32);
        Team::new(Hold::local(driver), rank, size, Rc::default(), Context(0))
    }

    pub(crate) fn worker(&self) -> Worker {
        Worker::of(self.0.driver.clone())
    }

    /// The endpoint that leads to a rank, for active messages, streams and one-sided access. It is
    /// the same from every team, and its tagged messages are apart from any team's.
    pub fn endpoint(&self, rank: usize) -> Result<Endpoint> {
        Ok(Endpoint::to(&Home::local(self.0.driver.clone()), self.peer(rank)?))
    }

    pub(crate) fn hold(&self) -> &Rc<Hold> {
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
        self.0.size as usize
    }

    #[inline]
    pub(crate) fn driver(&self) -> Guard<'_> {
        self.0.driver.enter()
    }

    #[inline]
    pub(crate) fn peer(&self, rank: usize) -> Result<Peer> {
        match self.peer_of(rank) {
            Some(peer) => Ok(peer),
            None => Err(Error::rank(rank, self.size())),
        }
    }

    #[inline]
    fn peer_of(&self, rank: usize) -> Option<Peer> {
        (rank < self.size()).then(|| self.0.members.get(rank).copied().unwrap_or(Peer(rank as u32)))
    }

    #[inline]
    fn rank_of(&self, peer: Peer) -> Option<usize> {
        if self.0.ranks.is_empty() {
            return (peer.0 < self.0.size).then_some(peer.index());
        }
        self.0
            .ranks
            .binary_search_by_key(&peer, |entry| entry.0)
            .ok()
            .map(|place| self.0.ranks[place].1 as usize)
    }

    /// The members other than this rank.
    fn others(&self) -> impl Iterator<Item = Peer> {
        (0..self.size()).filter(|&rank| rank != self.rank()).filter_map(|rank| self.peer(rank).ok())
    }
}

impl std::fmt::Debug for Team {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Team").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
