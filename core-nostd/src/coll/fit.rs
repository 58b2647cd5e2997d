//! Checks a call against the lengths of its buffers, before anything is sent.

use super::nodes::sort_ranks;
use super::{Collective, Shape};
use core::ops::Range;

/// Why a call's buffers and lists do not fit together. The first field names the buffer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "its message describes each")]
pub enum Misfit {
    #[error("the {0} has {1} elements, but needs {2}: {3}")]
    Length(&'static str, usize, usize, &'static str),
    #[error("the {0} has {1} blocks listed, but needs {2}: one for each rank")]
    List(&'static str, usize, usize),
    #[error("rank {2}'s block {3:?} is not within the {0}, which has {1} elements")]
    Outside(&'static str, usize, usize, Range<usize>),
    #[error("rank {1}'s block {2:?} overlaps rank {3}'s {4:?} in the {0}, which is written to")]
    Overlap(&'static str, u32, Range<usize>, u32, Range<usize>),
    #[error("the blocks of the {0} add up to more than 63 bits hold")]
    TooLong(&'static str),
    #[error("in place, the blocks to send must be those to receive")]
    InPlace,
}

/// A buffer's name, and its length in elements.
type Named = (&'static str, usize);

#[inline(always)]
fn require((name, has): Named, needs: usize, why: &'static str) -> Result<usize, Misfit> {
    if has == needs { Ok(has) } else { Err(Misfit::Length(name, has, needs, why)) }
}

impl Shape<'_> {
    /// Sets `count` and `in_place` from the elements in each buffer. With no `input` it is in place.
    ///
    /// # Panics
    /// If this rank has lists, and `sorted`, which is working room, is shorter than the team.
    #[inline]
    pub fn fit(
        &mut self,
        input: Option<usize>,
        output: usize,
        sorted: &mut [u32],
    ) -> Result<(), Misfit> {
        let (collective, ranks) = (self.collective, self.size as usize);
        let source = input.unwrap_or(output);
        let for_all = |block: usize| block.saturating_mul(ranks);
        self.in_place = input.is_none();
        self.count = match (collective.scatters(), collective.gathers()) {
            _ if !collective.has_data() => 0,
            _ if collective == Collective::Bcast => {
                require(("input", input.unwrap_or(0)), 0, "it uses only the output")?;
                output
            }
            (true, _) if !self.has_all() => output,
            _ if !self.has_all() => source,
            _ if collective.has_lists() => self.fit_lists(source, output, sorted)?,
            (false, false) => require(("output", output), source, "as many as the input")?,
            (false, true) if !self.in_place => {
                require(("output", output), for_all(source), "one input for each rank")?;
                source
            }
            (true, false) if !self.in_place => {
                require(("input", source), for_all(output), "one output for each rank")?;
                output
            }
            _ => {
                let block = source.div_ceil(ranks);
                let name = if self.in_place { "buffer" } else { "input" };
                require((name, source), for_all(block), "an equal block for each rank")?;
                require(("output", output), source, "as many as the input")?;
                block
            }
        };
        Ok(())
    }

    /// Returns the length of this rank's own block.
    #[inline(never)]
    fn fit_lists(&self, input: usize, output: usize, sorted: &mut [u32]) -> Result<usize, Misfit> {
        let (sends, receives) = (self.sends, self.receives);
        let names = if self.in_place { ["buffer"; 2] } else { ["input", "output"] };
        let (mut sent, mut received) = ((names[0], input), (names[1], output));
        if self.collective.scatters() {
            self.fit_blocks(sends, sent, self.in_place.then_some(&mut *sorted))?;
            sent = ("input's block for this rank", sends[self.rank as usize].len());
        }
        if self.collective.gathers() {
            self.fit_blocks(receives, received, Some(sorted))?;
            received = ("output's block from this rank", receives[self.rank as usize].len());
        }
        match (self.collective.scatters(), self.collective.gathers()) {
            (true, true) if self.in_place && sends != receives => Err(Misfit::InPlace),
            (true, false) if self.in_place => Ok(sent.1),
            (false, true) if self.in_place => Ok(received.1),
            (true, _) => require(received, sent.1, "as many as the input's block for this rank"),
            _ => require(sent, received.1, "as many as the output's block from this rank"),
        }
    }

    /// Checks that each rank has a block inside the buffer. With `sorted`, they must not overlap.
    fn fit_blocks(
        &self,
        blocks: &[Range<usize>],
        (name, length): Named,
        sorted: Option<&mut [u32]>,
    ) -> Result<(), Misfit> {
        if blocks.len() != self.size as usize {
            return Err(Misfit::List(name, blocks.len(), self.size as usize));
        }
        let (mut ascends, mut end, mut total) = (true, 0, 0usize);
        for (rank, block) in blocks.iter().enumerate().filter(|(_, it)| it.start != it.end) {
            if block.start > block.end || block.end > length {
                return Err(Misfit::Outside(name, length, rank, block.clone()));
            }
            ascends &= end <= block.start;
            (end, total) = (block.end, total.saturating_add(block.len()));
        }
        if total.saturating_mul(self.unit.max(1)) > isize::MAX as usize {
            return Err(Misfit::TooLong(name));
        }
        let Some(sorted) = sorted.filter(|_| !ascends) else { return Ok(()) };
        let block = |rank: u32| blocks[rank as usize].clone();
        let sorted = sort_ranks(&mut sorted[..blocks.len()], |rank| block(rank).start);
        let used = sorted.iter().copied().filter(|&rank| !block(rank).is_empty());
        match used.clone().zip(used.skip(1)).find(|&(a, b)| block(a).end > block(b).start) {
            Some((a, b)) => Err(Misfit::Overlap(name, a, block(a), b, block(b))),
            None => Ok(()),
        }
    }
}
