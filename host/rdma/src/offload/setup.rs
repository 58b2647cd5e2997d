//! What the providers are given of a worker and a team, and how the ranks agree on a set-up. If any rank cannot
//! have a provider, all go without.

use sinew_base::sys::mapping::Mapping;
use sinew_base::tables::Growing;
use sinew_base::transport::{Transport, WorkerContext};
use sinew_base::{Error, Result};
use sinew_core::coll::Nodes;
use sinew_core::engine::{Engine, Fabric};
use sinew_core::select::{Layout, Tuning};
use sinew_core::{Nanos, Peer, mcast};
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The outer error is a failed collective, and the inner one is why the team goes without.
pub type Attempt<T> = Result<Result<T, String>>;

/// What the providers need of a worker's fabric.
pub trait Worker: Fabric {
    /// The worker must not sleep past this time.
    fn remind_at(&mut self, time: Nanos);
    /// Visits the transports that are in use.
    fn each_transport(&self, visit: impl FnMut(&mut dyn Transport));
}

/// What the providers have done and found in all of a worker's teams.
#[derive(Default)]
pub struct History {
    pub packets: mcast::Counts,
    pub writes: Writes,
    /// Whether a team has found that multicast is not delivered.
    pub(super) lacks_multicast: bool,
}

/// What a leader has written, with the tiles that its card has transposed and the bytes that its processor has.
#[derive(Clone, Copy, Default)]
pub struct Writes {
    pub count: u64,
    pub bytes: u64,
    pub tiles: u64,
    pub copied: u64,
}

/// A team that is being set up.
#[allow(async_fn_in_trait, reason = "a team stays on its thread")]
pub trait Team {
    type Fabric: Worker;

    fn with_engine<T>(&self, work: impl FnOnce(&mut Engine<Self::Fabric, Growing>) -> T) -> T;

    /// Gives every rank the failure of the lowest that has one, and leaves the highest of each word.
    async fn agree<T>(&self, ours: Result<T, String>, words: &mut [u64]) -> Attempt<T>;

    /// Has the first rank of each node make `size` bytes, which all its ranks map.
    async fn share(&self, name: &str, size: usize) -> Attempt<Mapping>;
}

pub struct Setup<'a, T> {
    pub team: &'a T,
    pub context: &'a Arc<WorkerContext>,
    pub history: &'a Rc<RefCell<History>>,
    pub rank: u32,
    /// The peer of each rank.
    pub members: &'a [Peer],
    pub nodes: Nodes<'a>,
    pub layout: Layout,
    pub tuning: &'a Tuning<'a>,
}

pub(crate) type Agreed<T> = Result<T, Stop>;

/// Why set-up has stopped, on every rank.
pub(crate) enum Stop {
    Failed(Error),
    GoWithout(String),
}

impl<T: Team> Setup<'_, T> {
    pub(super) fn node(&self) -> u32 {
        self.nodes.of(self.rank)
    }

    pub(super) fn is_leader(&self) -> bool {
        self.nodes.members(self.node())[0] == self.rank
    }

    pub(super) fn leaders(&self) -> Vec<Peer> {
        let leader = |node| self.members[self.nodes.members(node)[0] as usize];
        (0..self.nodes.count()).map(leader).collect()
    }

    pub(super) async fn agree<V>(&self, ours: Result<V, String>, words: &mut [u64]) -> Agreed<V> {
        self.team.agree(ours, words).await.map_err(Stop::Failed)?.map_err(Stop::GoWithout)
    }

    /// Gives every rank the `count` values of each leader, in the order of their nodes.
    pub(super) async fn gather<V: FromBytes + IntoBytes + Immutable>(
        &self,
        ours: Option<Result<Vec<V>, String>>,
        count: usize,
    ) -> Agreed<Vec<V>> {
        let (length, stride) = (count * size_of::<V>(), (count * size_of::<V>()).div_ceil(8));
        let mut words = vec![0; stride * self.nodes.count() as usize];
        if let Some(Ok(ours)) = &ours {
            let row = words[stride * self.node() as usize..].as_mut_bytes();
            row[..length].copy_from_slice(ours.as_bytes());
        }
        self.agree(ours.transpose(), &mut words).await?;
        let all =
            words.chunks(stride).flat_map(|row| row.as_bytes()[..length].chunks(size_of::<V>()));
        Ok(all.flat_map(V::read_from_bytes).collect())
    }
}
