//! How the leaders of a team's nodes keep in step while a provider works outside the engine.
//!
//! A vote is a barrier that also finds a call which differs, a failure, or a leader whose means have
//! broken. Every leader that passes it has the same verdict.

use super::{Buffers, Call, Collective, Datatype, Failure, MAX_RADIX, Op, Provider, Run, Shape};
use crate::Peer;
use crate::engine::{Engine, Fabric};
use crate::memory::{ReceiveBuffer, SendBuffer};
use crate::table::Storage;

const WORDS: usize = 3;

/// The lowest rank of each node.
#[derive(Clone, Copy, Debug)]
pub struct Leaders<'a> {
    /// By node.
    pub peers: &'a [Peer],
    /// This one's place among them.
    pub node: u32,
    /// As [`Layout::breadth`](crate::select::Layout::breadth).
    pub breadth: u32,
}

/// What the leaders have found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// All could do their part.
    Fit,
    /// This one could not, so all go on with messages.
    Unfit(Peer),
}

/// One vote at a time.
#[derive(Debug, Default)]
pub struct Vote {
    /// Its messages.
    pub run: Run,
    /// The highest digest of a call, the complement of the lowest, and that of the lowest unfit node.
    words: [u64; WORDS],
    scratch: [[u64; WORDS]; MAX_RADIX as usize],
    /// The engine has pointers to both while it is borrowed anew.
    _pinned: core::marker::PhantomPinned,
}

impl Vote {
    /// Starts one.
    ///
    /// # Panics
    /// If the last has not ended.
    pub fn begin(&mut self, call: &Call<'_>, leaders: &Leaders<'_>, is_fit: bool) {
        assert!(self.run.pending().next().is_none(), "the last vote has not ended");
        let Shape { collective, root, .. } = call.shape;
        let facts = [collective as u64, root.into(), call.shape.bytes() as u64];
        let digest = xxhash_rust::xxh3::xxh3_64(zerocopy::IntoBytes::as_bytes(&facts));
        self.words = [digest, !digest, if is_fit { 0 } else { !u64::from(leaders.node) }];
        self.run.reset();
    }

    /// As [`Run::advance`]. Its messages are among those of `call`.
    ///
    /// # Safety
    /// It must not move, be dropped or have its run reset until it has returned a result.
    pub unsafe fn advance<F: Fabric, S: Storage>(
        &mut self,
        engine: &mut Engine<F, S>,
        call: &Call<'_>,
        leaders: &Leaders<'_>,
    ) -> Option<Result<Verdict, Failure>> {
        let size = leaders.peers.len() as u32;
        let mut shape = Shape::new(Collective::Allreduce, leaders.node, size, WORDS, 8);
        (shape.in_place, shape.radix) = (true, leaders.breadth.min(size).clamp(2, MAX_RADIX));
        // Among many, a tree's two messages for each leader take the least from the data's links.
        let name = if size <= shape.radix { "knomial" } else { "tree" };
        let algorithm = Collective::Allreduce.algorithm(Provider::P2p, name)?;
        // SAFETY: the caller's contract.
        let [output, scratch] =
            [&mut self.words[..], self.scratch.as_flattened_mut()].map(|words| unsafe {
                ReceiveBuffer::new(words.as_mut_ptr().cast(), size_of_val(words))
            });
        let buffers = Buffers { input: SendBuffer::EMPTY, output, scratch };
        let kernel = Datatype::Uint64.kernel(Op::Max);
        let (members, whole_team) = (leaders.peers, Some(call.members));
        let vote = Call { algorithm, shape, buffers, kernel, members, whole_team, ..*call };
        Some(self.run.advance(engine, &vote)?.and_then(|()| match self.words {
            [highest, lowest, _] if highest != !lowest => Err(Failure::Mismatch(call.me())),
            [.., 0] => Ok(Verdict::Fit),
            [.., unfit] => Ok(Verdict::Unfit(vote.peer(!unfit as u32))),
        }))
    }
}
