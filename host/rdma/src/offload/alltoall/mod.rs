//! The `mlx5` provider's alltoall: the memory that a node's ranks share, and its leader's part.

mod transposer;
mod writer;

use super::setup::{Agreed, Setup, Stop, Team};
use super::step::{Outcome, Step, Worker};
use sinew_base::sys::mapping::Mapping;
use sinew_core::coll::tiles::LONGEST_BLOCK;
use sinew_core::coll::{Tiles, Vote};
use sinew_core::config;
use sinew_core::memory::ReceiveBuffer;
use sinew_core::route::Lane;
use writer::{LeaderAddress, Writer};
use zerocopy::{FromBytes, IntoBytes};

/// The number of nodes from which a queue pair for each costs too much.
const DC_FROM: u32 = 128;

#[derive(PartialEq)]
enum Stage {
    Idle,
    Writing,
    Voting,
}

pub(super) struct Alltoall {
    /// Only a leader has one. It goes before the memory that it has registered.
    writer: Option<Writer>,
    memory: Mapping,
    /// Why the writer has failed.
    failure: Option<String>,
    stage: Stage,
    pub vote: Vote,
}

impl<T: Team> Setup<'_, T> {
    pub(super) async fn alltoall(&self) -> Agreed<Alltoall> {
        let (settings, nodes, node) = (&self.context.settings, self.nodes, self.node());
        let blocks = (3..=LONGEST_BLOCK.ilog2()).map(|bits| 1 << bits);
        let size = blocks.map(|block| Tiles::padded(nodes, node, block).room()).max().unwrap_or(0);
        let memory = self.team.share("sinew-alltoall", size).await.map_err(Stop::Failed)?;
        let memory = self.agree(memory, &mut []).await?;
        let wants_dc = nodes.count()
            >= settings.count(&config::MLX5_DC_THRESHOLD).unwrap_or(DC_FROM)
            || self.leaders().iter().any(|&peer| self.context.lane(peer) == Some(Lane::DcMlx5));
        let ranks = nodes.members(node).len();
        // SAFETY: it is declared after the memory here, and before it in the result.
        let open = || unsafe { Writer::new(settings, &memory, node, ranks, wants_dc) };
        let mut writer = self.agree_on(self.is_leader().then(open)).await?;

        let ours = writer.as_ref().map(|writer| writer.address.as_bytes());
        let all = self.gather(ours, size_of::<LeaderAddress>()).await?;
        let all =
            Vec::from_iter(all.iter().flat_map(|bytes| LeaderAddress::read_from_bytes(bytes)));
        let qps =
            self.agree_on(writer.as_mut().map(|writer| writer.make_queue_pairs(&all))).await?;
        if !LeaderAddress::allow_dc(&all) {
            let rows = self.gather(qps.as_deref().map(<[u32]>::as_bytes), 4 * all.len()).await?;
            let for_us = |row: &Vec<u8>| u32::read_from_bytes(&row[4 * node as usize..][..4]).ok();
            let theirs = rows.iter().filter_map(for_us);
            self.agree_on(writer.as_mut().map(|writer| writer.connect(theirs))).await?;
        }
        Ok(Alltoall { writer, memory, failure: None, stage: Stage::Idle, vote: Vote::default() })
    }
}

impl Alltoall {
    /// What a call has for its scratch.
    pub fn scratch(&self) -> ReceiveBuffer {
        // SAFETY: the call's team keeps the mapping.
        unsafe { ReceiveBuffer::new(self.memory.base(), self.memory.len()) }
    }

    /// Writes to every node, and then votes, which tells each that all have.
    ///
    /// # Safety
    /// It must not move or be dropped until it has an outcome.
    pub unsafe fn advance<F: Worker>(&mut self, mut step: Step<'_, F>) -> Option<Outcome> {
        let shape = &step.call.shape;
        // Writes that have begun are seen to their end, so that none lands in a later call.
        if self.stage == Stage::Idle && step.failure.is_none() {
            self.stage = Stage::Writing;
        }
        if let (Stage::Writing, Some(writer), Some(nodes)) =
            (&self.stage, &mut self.writer, shape.nodes)
        {
            let tiles = Tiles::padded(nodes, step.leaders.node, shape.bytes());
            match writer.advance(&tiles, &mut step.history.writes, step.moves) {
                Ok(true) => {}
                Ok(false) => {
                    step.keep_polling();
                    return None;
                }
                Err(why) => {
                    self.failure = Some(format!("had {} fail: {why}", writer.rail.name));
                    self.writer = None;
                }
            }
        }
        if std::mem::replace(&mut self.stage, Stage::Voting) != Stage::Voting {
            self.vote.begin(step.call, &step.leaders, self.writer.is_some());
        }
        if let Some(failure) = step.failure {
            self.vote.run.fail(failure);
        }
        let before = self.vote.run.steps();
        // SAFETY: the caller's contract.
        let outcome = unsafe { self.vote.advance(step.engine, step.call, &step.leaders) };
        *step.moves += self.vote.run.steps() - before;
        outcome.inspect(|_| self.stage = Stage::Idle)
    }

    /// Frees all that it has of the card, and returns why that failed, if it did.
    pub fn close(&mut self) -> Option<String> {
        self.writer = None;
        self.failure.clone()
    }

    pub fn describe(&self) -> String {
        self.writer.as_ref().map_or("through its leader's card".into(), Writer::describe)
    }
}
