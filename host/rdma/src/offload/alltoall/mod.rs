//! The `mlx5` provider's alltoall: the memory that a node's ranks share, and its leader's part.

mod transposer;
mod writer;

use super::setup::{Agreed, Setup, Stop, Team, Writes};
use sinew_base::sys::mapping::Mapping;
use sinew_core::coll::tiles::LONGEST_BLOCK;
use sinew_core::coll::{Call, Failure, Leaders, Tiles, Vote};
use sinew_core::config;
use sinew_core::memory::ReceiveBuffer;
use sinew_core::route::Lane;
use writer::{LeaderAddress, Writer};

/// The number of nodes from which a queue pair for each costs too much.
const DC_FROM: u32 = 128;

pub(super) struct Alltoall {
    /// Only a leader has one, or why it has failed. It goes before the memory that it has registered.
    pub writer: Option<Result<Writer, String>>,
    memory: Mapping,
    /// Whether the running call has written all, and begun its vote.
    pub is_voting: bool,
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
        let open = || unsafe { Writer::new(settings, &memory, ranks, wants_dc) };
        let writer = self.is_leader().then(open).transpose();
        let address = writer.as_ref().map(|it| it.as_ref().map(|it| vec![it.address]));
        let all = self.gather(address.map_err(String::clone).transpose(), 1).await?;
        let mut writer = writer.ok().flatten();
        let qps = writer.as_mut().map(|writer| writer.make_queue_pairs(&all));
        if LeaderAddress::allow_dc(&all) {
            self.agree(qps.transpose(), &mut []).await?;
        } else {
            let theirs = self.gather(qps, all.len()).await?;
            let theirs = theirs.into_iter().skip(node as usize).step_by(all.len());
            self.agree(writer.as_mut().map(|it| it.connect(theirs)).transpose(), &mut []).await?;
        }
        Ok(Alltoall { writer: writer.map(Ok), memory, is_voting: false, vote: Vote::default() })
    }
}

impl Alltoall {
    /// What a call has for its scratch.
    pub fn scratch(&self) -> ReceiveBuffer {
        // SAFETY: the call's team keeps the mapping.
        unsafe { ReceiveBuffer::new(self.memory.base(), self.memory.len()) }
    }

    /// Writes to every node, and then begins the vote that tells each that all have. Returns whether it is that far.
    pub fn write(
        &mut self,
        call: &Call<'_>,
        leaders: &Leaders<'_>,
        failure: Option<Failure>,
        sums: &mut Writes,
        moves: &mut usize,
    ) -> bool {
        if !self.is_voting {
            // Writes that have begun are seen to their end, so that none lands in a later call.
            if let (Some(Ok(writer)), Some(nodes)) = (&mut self.writer, call.shape.nodes)
                && (failure.is_none() || writer.has_begun())
            {
                let tiles = Tiles::padded(nodes, leaders.node, call.shape.bytes());
                match writer.advance(&tiles, sums, moves) {
                    Ok(true) => {}
                    Ok(false) => return false,
                    Err(why) => {
                        self.writer = Some(Err(format!("had {} fail: {why}", writer.rail.name)))
                    }
                }
            }
            self.vote.begin(call, leaders, matches!(self.writer, Some(Ok(_))));
            self.is_voting = true;
        }
        if let Some(failure) = failure {
            self.vote.run.fail(failure);
        }
        true
    }
}
