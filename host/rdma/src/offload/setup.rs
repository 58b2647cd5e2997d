//! What the ranks of a new team do together to set a provider up. If any cannot, all go without.

use super::step::{History, Worker};
use sinew_base::sys::mapping::Mapping;
use sinew_base::tables::Growing;
use sinew_base::transport::WorkerContext;
use sinew_base::{Error, Result};
use sinew_core::Peer;
use sinew_core::coll::Nodes;
use sinew_core::engine::Engine;
use sinew_core::select::{Layout, Tuning};
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use zerocopy::IntoBytes;

/// The outer error is a failed collective, and the inner one is why the team goes without.
pub type Attempt<T> = Result<Result<T, String>>;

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

    /// The same, for a step that only leaders take.
    pub(super) async fn agree_on<V>(&self, ours: Option<Result<V, String>>) -> Agreed<Option<V>> {
        self.agree(ours.transpose(), &mut []).await
    }

    /// Gives every rank the `length` bytes of each leader, by node.
    pub(super) async fn gather(&self, ours: Option<&[u8]>, length: usize) -> Agreed<Vec<Vec<u8>>> {
        let stride = length.div_ceil(8);
        let mut words = vec![0; stride * self.nodes.count() as usize];
        if let Some(ours) = ours {
            words[stride * self.node() as usize..].as_mut_bytes()[..length].copy_from_slice(ours);
        }
        self.agree(Ok(()), &mut words).await?;
        Ok(words.chunks(stride).map(|row| row.as_bytes()[..length].into()).collect())
    }
}
