//! `SINEW_COLL_CHECK`: before a collective, every rank tells every other what it has called, in words.

use super::{Buffers, Call, Collective, Failure, MAX_RADIX, Provider, Run, Shape};
use crate::engine::{Engine, Fabric};
use crate::memory::ReceiveBuffer;
use crate::table::{Full, Storage, Table};
use core::fmt::{self, Write};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// More than the longest description of a call.
const TEXT: usize = 176;

/// What one rank tells another.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Summary {
    /// The same on every rank, and padded with zeros.
    call: [u8; TEXT],
    /// The bytes that go to that rank and those that come from it, where only the two know them.
    sends: U64,
    expects: U64,
}

impl Summary {
    /// The call, in words.
    pub fn call(&self) -> &str {
        str::from_utf8(&self.call).map_or("something else", |text| text.trim_end_matches('\0'))
    }
}

/// Names all that every rank's shape must have alike.
impl fmt::Display for Shape<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.collective.name())?;
        if self.collective.has_lists() && !self.collective.is_asymmetric() {
            let blocks = self.sends.iter().chain(self.receives);
            let digest = blocks.fold(0, |seed, block| {
                xxhash_rust::xxh3::xxh3_64_with_seed((block.len() * self.unit).as_bytes(), seed)
            });
            write!(f, " of {} bytes in all (digest of their counts {digest:x})", self.total())?;
        } else if self.collective.has_data() && !self.collective.has_lists() {
            write!(f, " of {} bytes", self.bytes())?;
        }
        if self.collective.has_root() { write!(f, ", root {}", self.root) } else { Ok(()) }
    }
}

/// One rank's exchange of summaries.
pub struct Check<S: Storage> {
    /// Its messages.
    pub run: Run,
    /// One for each rank, and then one from each.
    summaries: S::Requests<Summary>,
}

impl<S: Storage> Check<S> {
    /// Prepares to tell the others that this rank has made the call that `description` names.
    pub fn new(shape: &Shape<'_>, description: impl fmt::Display) -> Result<Self, Full> {
        let (mut text, mut summary) = (heapless::String::<TEXT>::new(), Summary::new_zeroed());
        write!(text, "{description}").map_err(|_| Full)?;
        summary.call[..text.len()].copy_from_slice(text.as_bytes());
        let mut summaries = S::Requests::default();
        for rank in (0..shape.size).chain(0..shape.size) {
            let (sends, expects) = shape.traffic(rank);
            (summary.sends, summary.expects) = (U64::new(sends as u64), U64::new(expects as u64));
            summaries.append(summary)?;
        }
        Ok(Check { run: Run::default(), summaries })
    }

    /// As [`Run::advance`]. It takes the sequence number before that of `call`.
    ///
    /// # Safety
    /// It must not move or be dropped until it has returned a result.
    pub unsafe fn advance<F: Fabric>(
        &mut self,
        engine: &mut Engine<F, S>,
        call: &Call<'_>,
    ) -> Option<Result<Option<Difference<'_>>, Failure>> {
        let (rank, size) = (call.shape.rank, self.summaries.len() / 2);
        let mut shape =
            Shape::new(Collective::Alltoall, rank, size as u32, 1, size_of::<Summary>());
        shape.radix = MAX_RADIX;
        let algorithm = Collective::Alltoall.algorithm(Provider::P2p, "pairwise")?;
        let base = self.summaries.as_mut_ptr();
        // SAFETY: these are the two halves of the table, and the rest is the caller's contract.
        let [ours, output] = [0, size]
            .map(|first| unsafe { ReceiveBuffer::new(base.add(first).cast(), shape.total()) });
        let buffers = Buffers { input: ours.as_source(), output, scratch: ReceiveBuffer::EMPTY };
        let sequence = call.sequence.wrapping_sub(1);
        let exchange = Call { algorithm, shape, buffers, kernel: None, sequence, ..*call };
        let outcome = self.run.advance(engine, &exchange)?;
        let (ours, theirs) = self.summaries.split_at(size);
        Some(outcome.map(|()| Difference::find(ours, theirs, rank)))
    }
}

/// How the ranks' calls differ. It displays as a sentence for the user.
#[derive(Clone, Copy, Debug)]
pub enum Difference<'a> {
    /// In these summaries, one from each rank. Every rank knows, so none starts the call.
    Calls(&'a [Summary]),
    /// In the length of one block. Only its two ranks know, so they must start the call and fail it.
    Block {
        /// Our summary for the other rank.
        ours: &'a Summary,
        /// The rank that sends it, and how many bytes.
        from: (u32, u64),
        /// The rank that receives it, and how many bytes it expects.
        to: (u32, u64),
    },
}

impl<'a> Difference<'a> {
    /// What rank `me` finds in the summaries that it has sent and received.
    pub fn find(ours: &'a [Summary], theirs: &'a [Summary], me: u32) -> Option<Self> {
        if theirs.iter().any(|summary| summary.call != theirs[0].call) {
            return Some(Difference::Calls(theirs));
        }
        ours.iter().zip(theirs).zip(0..).find_map(|((ours, theirs), rank)| {
            let sent = ((me, ours.sends.get()), (rank, theirs.expects.get()));
            let received = ((rank, theirs.sends.get()), (me, ours.expects.get()));
            let (from, to) = [sent, received].into_iter().find(|(from, to)| from.1 != to.1)?;
            Some(Difference::Block { ours, from, to })
        })
    }
}

impl fmt::Display for Difference<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = match *self {
            Difference::Calls(all) => all,
            Difference::Block { ours, from: (from, sends), to: (to, expects) } => {
                write!(f, "{}: rank {from} sends rank {to} {sends} bytes", ours.call())?;
                return write!(f, ", but that rank expects {expects}");
            }
        };
        f.write_str("the ranks made different calls")?;
        for (first, summary) in all.iter().enumerate() {
            let agrees = |rank: usize| all.get(rank).is_some_and(|it| it.call == summary.call);
            if (0..first).any(agrees) {
                continue;
            }
            let noun = if (first + 1..all.len()).any(agrees) { "ranks" } else { "rank" };
            write!(f, "{} {noun} {first}", if first == 0 { ':' } else { ';' })?;
            // Such as `0-2, 5`.
            for rank in (first + 1..all.len()).filter(|&rank| agrees(rank)) {
                match (agrees(rank - 1), agrees(rank + 1)) {
                    (false, _) => write!(f, ", {rank}")?,
                    (true, false) => write!(f, "-{rank}")?,
                    (true, true) => {}
                }
            }
            write!(f, " called {}", summary.call())?;
        }
        Ok(())
    }
}
