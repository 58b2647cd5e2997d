//! The `mlx5` provider's alltoall.
//!
//! The ranks of a node share memory of two banks, which calls use in turn. So another node may write
//! the next call's blocks while this one's ranks still read the last's.

mod transposer;
mod writer;

pub(crate) use writer::{Card, Writer};

use super::{Turn, counters};
use crate::driver::{Engine, tally};
use crate::sys::mapping::Mapping;
use sinew_core::Peer;
use sinew_core::coll::tiles::LONGEST_BLOCK;
use sinew_core::coll::{Call, Failure, Leaders, Nodes, Provider, Run, Tiles, Vote};
use sinew_core::memory::ReceiveBuffer;

pub(crate) struct Aggregator {
    /// Only a leader has one. It goes before the memory that it has registered.
    writer: Option<Writer>,
    memory: Mapping,
    /// How it runs, in words.
    pub story: String,
    /// Why the writer was closed.
    trouble: Option<String>,
    calls: usize,
    /// How many calls in a row this rank has left while its leader might still read its row.
    abandoned: u8,
    vote: Vote,
    is_voting: bool,
}

/// The bytes of one of a node's banks.
pub(crate) fn bank(nodes: Nodes<'_>, node: u32) -> usize {
    let longest =
        (3..=LONGEST_BLOCK.ilog2()).map(|bits| Tiles::padded(nodes, node, 1 << bits).room());
    longest.max().unwrap_or(0).next_multiple_of(64)
}

impl Aggregator {
    pub fn new(memory: Mapping, writer: Option<Writer>) -> Aggregator {
        let story = writer.as_ref().map_or("through its leader's card".into(), Writer::describe);
        Aggregator {
            writer,
            memory,
            story,
            trouble: None,
            calls: 0,
            abandoned: 0,
            vote: Vote::default(),
            is_voting: false,
        }
    }

    /// Gives a call whose turn has come its bank.
    pub(super) fn begin(&mut self, run: &mut Run, call: &mut Call<'_>) {
        let length = self.memory.len() / 2;
        self.calls += 1;
        // SAFETY: it lies within the mapping, which the call's team keeps.
        call.buffers.scratch =
            unsafe { ReceiveBuffer::new(self.memory.base().add(self.calls % 2 * length), length) };
        if self.abandoned > 1 {
            run.fail(Failure::Abandoned(call.peer(call.shape.rank)));
        }
    }

    pub(super) fn end(&mut self, outcome: Result<(), Failure>, me: Peer) {
        match outcome {
            Ok(()) => self.abandoned = 0,
            Err(failure) => {
                self.abandoned =
                    self.abandoned.saturating_add((failure == Failure::Abandoned(me)).into())
            }
        }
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
            if let Some((writer, nodes)) =
                self.writer.as_mut().zip(call.shape.nodes).filter(|_| failure.is_none())
            {
                let tiles = Tiles::padded(nodes, leaders.node, call.shape.bytes());
                match writer.advance(&tiles, self.calls % 2, &mut moves) {
                    None => return Turn { outcome: None, moves, is_polling: true },
                    Some(Err(why)) => self.stop(why),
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
            self.is_voting = true;
        }
        failure.inspect(|&failure| self.vote.fail(failure));
        let before = self.vote.steps();
        // SAFETY: the caller's contract.
        let outcome = unsafe { self.vote.advance(engine, call, &leaders) };
        self.is_voting = outcome.is_none();
        if let Some(Err(failure)) = outcome {
            // Writes of this call may still be on their way, and must not land in a later one.
            self.stop(format!("closed its queues after a call that failed ({failure})"));
        }
        Turn { outcome, moves: moves + self.vote.steps() - before, is_polling: false }
    }

    fn stop(&mut self, why: String) {
        self.writer = None;
        self.trouble.get_or_insert(why);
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
