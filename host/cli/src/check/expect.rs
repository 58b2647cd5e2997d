//! One rank's buffers for a case, and what its output should become.

use super::cases::Case;
use super::values::scramble;
use sinew::Collective::*;
use std::ops::Range;

/// A block repeats after this many elements. It is prime, so no piece lines up with it.
const PERIOD: usize = 251;

/// Ranges of elements.
type Blocks = Vec<Range<usize>>;

pub struct Expected {
    /// `None` in place.
    pub input: Option<Vec<u8>>,
    pub before: Vec<u8>,
    pub after: Vec<u8>,
    pub sends: Blocks,
    pub receives: Blocks,
}

impl Case {
    /// The elements that `from` has for `to`.
    fn length(&self, from: usize, to: usize) -> usize {
        let (from, to) = match (self.collective.scatters(), self.collective.gathers()) {
            _ if !self.collective.has_lists() => return self.count,
            (true, true) if self.in_place => (from.min(to), from.max(to)),
            (true, true) => (from, to),
            (true, false) => (0, to),
            (false, _) => (from, 0),
        };
        let count = self.count;
        let lengths = [0, count, count, count.div_ceil(3), count.saturating_sub(1)];
        lengths[scramble(&[self.seed, from, to]) as usize % lengths.len()]
    }

    /// Fills `room` with the reduction of what `sources` have for `to`, or with one rank's block.
    fn fill(&self, room: &mut [u8], sources: Range<usize>, to: usize) {
        let to = if self.collective.scatters() { to } else { 0 };
        let random = |from, at| scramble(&[self.seed, from, to, at]);
        let mut period = vec![0; room.len().min(PERIOD * self.datatype.size())];
        fastrand::Rng::with_seed(random(sources.start, 0)).fill(&mut period);
        if let Some(reducer) = self.reducer {
            for (at, element) in period.chunks_mut(self.datatype.size()).enumerate() {
                let operands = Vec::from_iter(sources.clone().map(|from| (from, random(from, at))));
                element.copy_from_slice(&reducer.reduce(self.datatype, &operands));
            }
        }
        for chunk in room.chunks_mut(period.len().max(1)) {
            chunk.copy_from_slice(&period[..chunk.len()]);
        }
    }

    /// Places blocks of these lengths in a new buffer. Most lists are shuffled and have gaps,
    /// differently on each rank.
    fn lay_out(&self, rank: usize, listed: bool, lengths: &[usize]) -> (Blocks, Vec<u8>) {
        let loose = self.collective.has_lists() && listed && !self.seed.is_multiple_of(7);
        let chance = |block| if loose { scramble(&[self.seed, rank, block, 1, 1]) } else { 0 };
        let mut order = Vec::from_iter(0..lengths.len());
        order.sort_by_key(|&block| chance(block));
        let (mut ranges, mut end) = (vec![0..0; lengths.len()], 0);
        for block in order {
            ranges[block] = end..end + lengths[block];
            end += lengths[block] + chance(block) as usize % 3;
        }
        (ranges, vec![0x22; end * self.datatype.size()])
    }
}

impl Expected {
    pub fn new(case: &Case, rank: usize, size: usize) -> Self {
        let Case { collective, root, .. } = *case;
        let (scatters, gathers) = (collective.scatters(), collective.gathers());
        let to_root = matches!(collective, Reduce | Gather | Gatherv);
        let from_root = collective.has_root() && !to_root;
        let targets = match scatters {
            _ if from_root && rank != root => 0..0,
            true => 0..size,
            false => root..root + 1,
        };
        let sources = match collective {
            _ if to_root && rank != root => 0..0,
            _ if from_root => root..root + 1,
            Scan => 0..rank + 1,
            Exscan => 0..rank,
            _ => 0..size,
        };
        let blocks = if gathers { sources.len() } else { usize::from(!to_root || rank == root) };
        let lengths = Vec::from_iter(targets.clone().map(|to| case.length(rank, to)));
        let (sends, mut input) = case.lay_out(rank, scatters, &lengths);
        let lengths = Vec::from_iter((0..blocks).map(|at| case.length(sources.start + at, rank)));
        let (receives, mut before) = case.lay_out(rank, gathers, &lengths);

        let unit = case.datatype.size();
        let bytes = |block: &Range<usize>| block.start * unit..block.end * unit;
        for (to, block) in targets.zip(&sends) {
            case.fill(&mut input[bytes(block)], rank..rank + 1, to);
        }
        let mut after = before.clone();
        for (from, block) in sources.clone().zip(&receives) {
            let sources = if gathers { from..from + 1 } else { sources.clone() };
            case.fill(&mut after[bytes(block)], sources, rank);
            for (before, after) in before[bytes(block)].iter_mut().zip(&after[bytes(block)]) {
                *before = !after;
            }
        }
        if !case.in_place && collective != Bcast {
            return Expected { input: Some(input), before, after, sends, receives };
        }
        match (scatters, gathers) {
            _ if sends.is_empty() => {}
            _ if sources.is_empty() => (before, after) = (input.clone(), input),
            (false, true) => before[bytes(&receives[rank])].copy_from_slice(&input),
            (true, false) => {
                before = input.clone();
                input[bytes(&sends[rank])].copy_from_slice(&after);
                after = input;
            }
            _ => before = input,
        }
        Expected { input: (!case.in_place).then(Vec::new), before, after, sends, receives }
    }
}
