//! Checks a plan against its buffers, before anything is sent.

use super::plan::Untyped;
use crate::{Error, Result};
use sinew_core::coll::Collective;
use std::ops::Range;

/// One of a call's buffers: its name, and its length in elements.
type Named = (&'static str, usize);

impl Untyped<'_> {
    /// Whether `rank` has the buffer with everyone's blocks, and so reads the lists.
    #[inline]
    pub fn has_all(&self, rank: usize) -> bool {
        !self.collective.has_root() || self.root == rank
    }

    /// The elements in the vector or in this rank's block, if buffers of these lengths fit the plan.
    /// With no `input` the call is in place.
    #[inline]
    pub fn count(
        &self,
        rank: usize,
        ranks: usize,
        input: Option<usize>,
        output: usize,
    ) -> Result<usize> {
        let (collective, has_all, in_place) =
            (self.collective, self.has_all(rank), input.is_none());
        if self.root >= ranks {
            return Err(Error::rank(self.root, ranks));
        }
        let (source, sink) = match input {
            Some(input) => (("input", input), ("output", output)),
            None => (("buffer", output), ("buffer", output)),
        };
        Ok(match (collective.scatters(), collective.gathers()) {
            _ if !collective.has_data() => 0,
            _ if collective == Collective::Bcast => self
                .require(("input", input.unwrap_or(0)), 0, "it uses only the output")
                .map(|_| output)?,
            (true, _) if !has_all => output,
            _ if !has_all => source.1,
            _ if collective.has_lists() => self.lists(rank, ranks, in_place, source, sink)?,
            (false, false) => self.require(sink, source.1, "as many as the input")?,
            (true, true) => self.block_of(source, ranks).and_then(|block| {
                self.require(sink, source.1, "as many as the input").map(|_| block)
            })?,
            _ if in_place => self.block_of(sink, ranks)?,
            (false, true) => self
                .require(sink, source.1.saturating_mul(ranks), "one input for each rank")
                .map(|_| source.1)?,
            (true, false) => self
                .require(source, output.saturating_mul(ranks), "one output for each rank")
                .map(|_| output)?,
        })
    }

    #[cold]
    fn refuse(&self, problem: std::fmt::Arguments<'_>) -> Error {
        Error::Argument(format!("{}: {problem}", self.collective.name()))
    }

    #[inline(always)]
    fn require(&self, (name, has): Named, needs: usize, why: &str) -> Result<usize> {
        if has == needs { Ok(has) } else { Err(self.wrong_length(name, has, needs, why)) }
    }

    #[cold]
    fn wrong_length(&self, name: &str, has: usize, needs: usize, why: &str) -> Error {
        self.refuse(format_args!("the {name} has {has} elements, but needs {needs}: {why}"))
    }

    #[inline]
    fn block_of(&self, buffer: Named, ranks: usize) -> Result<usize> {
        let block = buffer.1.div_ceil(ranks);
        self.require(buffer, block.saturating_mul(ranks), "an equal block for each rank")
            .map(|_| block)
    }

    /// Checks the lists, and returns the length of this rank's own block.
    fn lists(
        &self,
        rank: usize,
        ranks: usize,
        in_place: bool,
        source: Named,
        sink: Named,
    ) -> Result<usize> {
        let (mut sent, mut received) = (source, sink);
        if self.collective.scatters() {
            self.fit(self.sends, source, ranks, in_place)?;
            sent = ("input's block for this rank", self.sends[rank].len());
        }
        if self.collective.gathers() {
            self.fit(self.receives, sink, ranks, true)?;
            received = ("output's block from this rank", self.receives[rank].len());
        }
        match (self.collective.scatters(), self.collective.gathers()) {
            (true, true) if in_place && self.sends != self.receives => {
                Err(self
                    .refuse(format_args!("in place, the blocks to send must be those to receive")))
            }
            (true, false) if in_place => Ok(sent.1),
            (false, true) if in_place => Ok(received.1),
            (true, _) => {
                self.require(received, sent.1, "as many as the input's block for this rank")
            }
            (false, _) => {
                self.require(sent, received.1, "as many as the output's block from this rank")
            }
        }
    }

    /// Checks that there is a block for each rank, inside `buffer`, and `apart` from the others.
    fn fit(
        &self,
        blocks: &[Range<usize>],
        (name, length): Named,
        ranks: usize,
        apart: bool,
    ) -> Result<()> {
        if blocks.len() != ranks {
            return Err(self.refuse(format_args!(
                "the {name} has {} blocks listed, but needs {ranks}: one for each rank",
                blocks.len()
            )));
        }
        let (mut ascending, mut end, mut total) = (true, 0, 0usize);
        for (rank, block) in blocks.iter().enumerate().filter(|(_, block)| block.start != block.end)
        {
            if block.start > block.end || block.end > length {
                return Err(self.refuse(format_args!("rank {rank}'s block {block:?} is not within the {name}, which has {length} elements")));
            }
            (ascending, end, total) =
                (ascending && end <= block.start, block.end, total.saturating_add(block.len()));
        }
        if total.saturating_mul(self.unit.max(1)) > isize::MAX as usize {
            return Err(self.refuse(format_args!(
                "the blocks of the {name} add up to more than 63 bits hold"
            )));
        }
        if ascending || !apart {
            return Ok(());
        }
        let mut order: Vec<_> = (0..ranks).filter(|&rank| !blocks[rank].is_empty()).collect();
        order.sort_by_key(|&rank| blocks[rank].start);
        order.windows(2).try_for_each(|pair| match (&blocks[pair[0]], &blocks[pair[1]]) {
            (first, second) if first.end > second.start => Err(self.refuse(format_args!(
                "rank {}'s block {first:?} overlaps rank {}'s {second:?} in the {name}, which is written to",
                pair[0], pair[1]
            ))),
            _ => Ok(()),
        })
    }
}
