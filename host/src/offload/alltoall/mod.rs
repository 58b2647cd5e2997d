//! The `mlx5` provider's alltoall: the memory that a node's ranks share, and its leader's part.

mod transposer;
mod writer;

pub(crate) use writer::{Card, Writer};

use super::{Turn, counters};
use crate::runtime::{Engine, tally};
use crate::sys::mapping::Mapping;
use sinew_core::coll::tiles::LONGEST_BLOCK;
use sinew_core::coll::{Call, Failure, Leaders, Nodes, Provider, Tiles, Vote};
use sinew_core::memory::ReceiveBuffer;

pub(crate) struct Aggregator {
    /// Only a leader has one. It goes before the memory that it has registered.
    writer: Option<Writer>,
    memory: Mapping,
    /// How it runs, in words.
    pub story: String,
    /// Why the writer was closed.
    trouble: Option<String>,
    is_writing: bool,
    vote: Vote,
    is_voting: bool,
}

/// The bytes that a node's ranks share.
pub(crate) fn room(nodes: Nodes<'_>, node: u32) -> usize {
    let longest =
        (3..=LONGEST_BLOCK.ilog2()).map(|bits| Tiles::padded(nodes, node, 1 << bits).room());
    longest.max().unwrap_or(0)
}

impl Aggregator {
    pub fn new(memory: Mapping, writer: Option<Writer>) -> Aggregator {
        let story = writer.as_ref().map_or("through its leader's card".into(), Writer::describe);
        Aggregator {
            writer,
            memory,
            story,
            trouble: None,
            is_writing: false,
            vote: Vote::default(),
            is_voting: false,
        }
    }

    /// What a call has for its scratch.
    pub(super) fn scratch(&self) -> ReceiveBuffer {
        // SAFETY: the call's team keeps the mapping.
        unsafe { ReceiveBuffer::new(self.memory.base(), self.memory.len()) }
    }

    /// Writes to every node, and then votes, which tells each that all have.
    ///
    /// # Safety
    /// It must not move or be dropped until it has an outcome.
    pub(super) unsafe fn advance(
        &mut self,
        engine: &mut Engine,
        call: &Call<'_>,
        leaders: Leaders<'_>,
        failure: Option<Failure>,
    ) -> Turn {
        let mut moves = 0;
        if !self.is_voting {
            // Writes that have begun are seen to their end, so that none lands in a later call.
            self.is_writing |= failure.is_none();
            if let Some((writer, nodes)) =
                self.writer.as_mut().zip(call.shape.nodes).filter(|_| self.is_writing)
            {
                let tiles = Tiles::padded(nodes, leaders.node, call.shape.bytes());
                match writer.advance(&tiles, &mut moves) {
                    None => return Turn { outcome: None, moves, is_polling: true },
                    Some(Err(why)) => (self.writer, self.trouble) = (None, Some(why)),
                    Some(Ok(work)) => {
                        let sums = counters(engine, Provider::Mlx5);
                        (sums.messages_sent, sums.bytes_sent) =
                            (sums.messages_sent + work.writes, sums.bytes_sent + work.bytes);
                        tally(
                            &mut sums.offloaded,
                            [("tiles by the card", work.tiles), ("bytes copied", work.copied)],
                        );
                    }
                }
            }
            self.vote.begin(call, &leaders, self.writer.is_some());
            (self.is_writing, self.is_voting) = (false, true);
        }
        failure.inspect(|&failure| self.vote.fail(failure));
        let before = self.vote.steps();
        // SAFETY: the caller's contract.
        let outcome = unsafe { self.vote.advance(engine, call, &leaders) };
        self.is_voting = outcome.is_none();
        Turn { outcome, moves: moves + self.vote.steps() - before, is_polling: false }
    }

    /// Frees all that it has of the card, and returns why it could not go on.
    pub fn close(&mut self) -> Option<String> {
        self.writer = None;
        self.trouble.clone()
    }

    pub fn vote(&self) -> &Vote {
        &self.vote
    }
}
