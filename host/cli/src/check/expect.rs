//! One rank's buffers for a case, and what its output should become.

use super::cases::Case;
use super::values::{Value, scramble};
use sinew::Collective;
use std::ops::Range;

/// A block repeats after this many elements. It is prime, so no piece lines up with it.
const PERIOD: usize = 251;

pub struct Expected<T> {
    /// `None` in place.
    pub input: Option<Vec<T>>,
    pub before: Vec<T>,
    pub after: Vec<T>,
    pub sends: Vec<Range<usize>>,
    pub receives: Vec<Range<usize>>,
}

fn tile<T: Copy>(room: &mut [T], value: impl Fn(usize) -> T) {
    let period: Vec<_> = (0..room.len().min(PERIOD)).map(value).collect();
    room.chunks_mut(PERIOD).for_each(|chunk| chunk.copy_from_slice(&period[..chunk.len()]));
}

impl Case {
    /// Tells the blocks of one rank apart, where it has different ones for different ranks.
    fn addressee(&self, to: usize) -> usize {
        if self.collective.scatters() { to } else { 0 }
    }

    /// The elements that `from` has for `to`.
    fn length(&self, from: usize, to: usize) -> usize {
        let pair = match (self.collective.scatters(), self.collective.gathers()) {
            _ if !self.collective.has_lists() => return self.count,
            (true, true) if self.in_place => [from.min(to), from.max(to)],
            (true, true) => [from, to],
            (true, false) => [0, to],
            (false, _) => [from, 0],
        };
        let random = scramble(&[self.seed, pair[0], pair[1]]) as usize;
        [0, self.count, self.count, self.count.div_ceil(3), self.count.saturating_sub(1)]
            [random % 5]
    }

    fn element<T: Value>(&self, from: usize, to: usize, at: usize) -> T {
        let random = scramble(&[self.seed, from, self.addressee(to), at]);
        self.reducer.map_or_else(|| T::of(random), |reducer| T::operand(reducer, from, random))
    }

    /// Places blocks of these lengths. Most lists are shuffled and have gaps, differently on each rank.
    fn lay_out(
        &self,
        rank: usize,
        listed: bool,
        lengths: Vec<usize>,
    ) -> (Vec<Range<usize>>, usize) {
        let loose = self.collective.has_lists() && listed && !self.seed.is_multiple_of(7);
        let chance =
            |block| if loose { scramble(&[self.seed, rank, block, 1, 1]) as usize } else { 0 };
        let mut order: Vec<_> = (0..lengths.len()).collect();
        order.sort_by_key(|&block| chance(block));
        let (mut ranges, mut end) = (vec![0..0; lengths.len()], 0);
        for block in order {
            ranges[block] = end..end + lengths[block];
            end += lengths[block] + chance(block) % 3;
        }
        (ranges, end)
    }
}

impl<T: Value> Expected<T> {
    pub fn new(case: &Case, rank: usize, size: usize) -> Self {
        let (collective, root) = (case.collective, case.root);
        let to_root =
            matches!(collective, Collective::Reduce | Collective::Gather | Collective::Gatherv);
        let from_root = collective.has_root() && !to_root;
        let targets = match collective.scatters() {
            _ if from_root && rank != root => 0..0,
            true => 0..size,
            false => root..root + 1,
        };
        let sources = match collective {
            _ if to_root && rank != root => 0..0,
            _ if from_root => root..root + 1,
            Collective::Scan => 0..rank + 1,
            Collective::Exscan => 0..rank,
            _ => 0..size,
        };
        let blocks = if collective.gathers() {
            sources.clone()
        } else {
            sources.start..sources.start + usize::from(!to_root || rank == root)
        };
        let (sends, sent) = case.lay_out(
            rank,
            collective.scatters(),
            targets.clone().map(|to| case.length(rank, to)).collect(),
        );
        let (receives, received) = case.lay_out(
            rank,
            collective.gathers(),
            blocks.clone().map(|from| case.length(from, rank)).collect(),
        );

        let filler = T::of(2);
        let (mut input, mut before, mut after) =
            (vec![filler; sent], vec![filler; received], vec![filler; received]);
        targets.zip(&sends).for_each(|(to, block)| {
            tile(&mut input[block.clone()], |at| case.element(rank, to, at))
        });
        for (from, block) in blocks.zip(&receives).filter(|_| !sources.is_empty()) {
            let value = |at| match case.reducer {
                Some(reducer) => {
                    T::reduce(reducer, sources.clone().map(|from| case.element(from, rank, at)))
                }
                None => case.element(from, rank, at),
            };
            tile(&mut after[block.clone()], value);
            tile(&mut before[block.clone()], |at| after[block.start + at].spoilt());
        }
        if !case.in_place && collective != Collective::Bcast {
            return Expected { input: Some(input), before, after, sends, receives };
        }
        match (collective.scatters(), collective.gathers()) {
            _ if sends.is_empty() => {}
            _ if sources.is_empty() => (before, after) = (input.clone(), input),
            (false, true) => {
                before[receives[rank].clone()].copy_from_slice(&input[sends[0].clone()])
            }
            (true, false) => {
                before = input.clone();
                input[sends[rank].clone()].copy_from_slice(&after[receives[0].clone()]);
                after = input;
            }
            _ => before = input,
        }
        Expected { input: (!case.in_place).then(Vec::new), before, after, sends, receives }
    }
}
