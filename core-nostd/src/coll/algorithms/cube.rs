//! Reductions on a cube whose sides have `radix` ranks: recursive k-ing, and its halving forms.
//!
//! Every rank gets its result from the same tree of operations, so floating-point results agree to
//! the bit. Going through the dimensions from the lowest keeps the operands in rank order.

use super::parts::{fold, scratch};
use super::tree;
use crate::coll::Shape;
use crate::coll::schedule::{Span, Steps};

/// More than half of the ranks: the last side is as long as fits. Each rank that is left over is
/// paired with a neighbour in the cube, which works for both.
struct Cube<'a> {
    shape: &'a Shape<'a>,
    dimensions: u32,
    corners: u32,
    /// How many pairs there are. They are the lowest ranks, and the even one of each sits out.
    pairs: u32,
    corner: u32,
    paired: bool,
    sits_out: bool,
}

/// The ranks that differ from ours in one dimension.
#[derive(Clone, Copy)]
struct Side {
    weight: u32,
    length: u32,
    /// Our place along it.
    digit: u32,
}

impl Side {
    /// The other places, starting with the next, so that no rank is everyone's first.
    fn others(self) -> impl Iterator<Item = u32> {
        (self.digit + 1..self.length).chain(0..self.digit)
    }
}

impl<'a> Cube<'a> {
    fn new(shape: &'a Shape<'a>) -> Self {
        let full = shape.size.ilog(shape.radix);
        let volume = shape.radix.pow(full);
        let (corners, last_side) = (shape.size - shape.size % volume, shape.size / volume);
        let (pairs, dimensions) = (shape.size - corners, full + u32::from(last_side > 1));
        let paired = shape.rank < 2 * pairs;
        let sits_out = paired && shape.rank.is_multiple_of(2);
        let cube = Cube { shape, dimensions, corners, pairs, corner: 0, paired, sits_out };
        Cube { corner: cube.corner_of(shape.rank), ..cube }
    }

    fn corner_of(&self, rank: u32) -> u32 {
        if rank < 2 * self.pairs { rank / 2 } else { rank - self.pairs }
    }

    /// The lowest rank that a corner works for.
    fn first_rank(&self, corner: u32) -> u32 {
        corner + corner.min(self.pairs)
    }

    fn side(&self, corner: u32, dimension: u32) -> Side {
        let weight = self.shape.radix.pow(dimension);
        let length = self.shape.radix.min(self.corners / weight);
        Side { weight, length, digit: corner / weight % length }
    }

    fn corner_at(&self, side: Side, digit: u32) -> u32 {
        self.corner - side.digit * side.weight + digit * side.weight
    }

    fn rank_at(&self, side: Side, digit: u32) -> u32 {
        self.first_rank(self.corner_at(side, digit) + 1) - 1
    }

    /// Reduces the `part` of everyone's `own` that a corner is left with in each dimension, into
    /// that part of `sum`. What arrives lands in scratch from `spare` on.
    fn reduce(
        &self,
        steps: &mut Steps<'_>,
        (mut own, sum, spare): (Span, Span, usize),
        descending: bool,
        part: impl Fn(Span, u32, u32) -> Span,
    ) {
        let (rank, landing) = (self.shape.rank, scratch(spare, own.length));
        if self.sits_out {
            return steps.once(|step| step.send(rank + 1, own));
        }
        steps.once_if(self.shape.size == 1, |step| step.copy(own, sum));
        if self.paired {
            steps.once(|step| step.receive(rank - 1, landing));
            steps.once(|step| step.reduce(landing, own, sum));
            own = sum;
        }
        steps.phase(2 * self.dimensions, |number, step| {
            let dimension = if descending { self.dimensions - 1 - number / 2 } else { number / 2 };
            let (side, ours) =
                (self.side(self.corner, dimension), if number < 2 { own } else { sum });
            let kept = part(ours, self.corner, dimension);
            let theirs = |digit: u32| landing.like(kept).nth(digit - u32::from(digit > side.digit));
            if number % 2 == 1 {
                let operands = (0..side.length)
                    .map(|digit| if digit == side.digit { kept } else { theirs(digit) });
                return fold(step, operands, landing.like(kept), part(sum, self.corner, dimension));
            }
            for digit in side.others() {
                let data = part(ours, self.corner_at(side, digit), dimension);
                step.send(self.rank_at(side, digit), data);
            }
            side.others().for_each(|digit| step.receive(self.rank_at(side, digit), theirs(digit)));
        });
    }

    /// The part of `vector` that `corner` is left with after splitting it in each dimension up to this.
    fn share(&self, vector: Span, corner: u32, dimension: u32) -> Span {
        (0..=dimension).map(|lower| self.side(corner, lower)).fold(vector, |rest, side| {
            rest.shares(self.shape.unit, side.length, side.digit, side.digit + 1)
        })
    }

    /// Scatter-reduces into `sum`, and then gathers the shares at the corner `goal`, or at all.
    #[inline(always)]
    fn halve(&self, steps: &mut Steps<'_>, sum: Span, spare: usize, goal: Option<u32>) {
        let share = |vector, corner, dimension| self.share(vector, corner, dimension);
        self.reduce(steps, (self.shape.input(), sum, spare), false, share);
        steps.phase(if self.sits_out { 0 } else { self.dimensions }, |done, step| {
            let dimension = self.dimensions - 1 - done;
            let (side, ours) =
                (self.side(self.corner, dimension), share(sum, self.corner, dimension));
            let above = |corner: u32| corner / side.weight / side.length;
            match goal.map(|goal| (goal, self.side(goal, dimension).digit)) {
                None => side.others().for_each(|digit| step.send(self.rank_at(side, digit), ours)),
                Some((goal, _)) if above(goal) != above(self.corner) => return,
                Some((_, digit)) if digit == side.digit => {}
                Some((_, digit)) => return step.send(self.rank_at(side, digit), ours),
            }
            for digit in side.others() {
                let room = share(sum, self.corner_at(side, digit), dimension);
                step.receive(self.rank_at(side, digit), room);
            }
        });
    }

    /// Gives the rank that sat out its result.
    fn hand_back(&self, steps: &mut Steps<'_>, data: Span, room: Span) {
        steps.once_if(self.paired, |step| match self.sits_out {
            true => step.receive(self.shape.rank + 1, room),
            false => step.send(self.shape.rank - 1, data),
        });
    }
}

/// Exchanges the whole vector in each dimension: the fewest steps.
pub(super) fn exchange(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let (cube, output) = (Cube::new(shape), shape.output());
    cube.reduce(steps, (shape.input(), output, 0), false, |vector, _, _| vector);
    cube.hand_back(steps, output, output);
}

pub(super) fn doubling(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    exchange(&Shape { radix: 2, ..*shape }, steps);
}

/// A partial result, and the shares that arrive in one step.
pub(super) fn room(shape: &Shape<'_>) -> usize {
    shape.bytes().saturating_mul(2).saturating_add(shape.unit * shape.radix as usize)
}

/// Scatter-reduce, then allgather: the fewest bytes.
pub(super) fn allreduce(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let (cube, output) = (Cube::new(shape), shape.output());
    cube.halve(steps, output, 0, None);
    cube.hand_back(steps, output, output);
}

/// Scatter-reduce, then gather.
pub(super) fn reduce(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let (cube, sum) = (Cube::new(shape), tree::partial(shape));
    cube.halve(steps, sum, shape.bytes(), Some(cube.corner_of(shape.root)));
    if shape.root.is_multiple_of(2) && shape.rank / 2 == shape.root / 2 {
        cube.hand_back(steps, sum, sum);
    }
}

/// The blocks of the ranks of the corners that agree with `corner` from `dimension` up.
fn blocks(cube: &Cube<'_>, vector: Span, corner: u32, dimension: u32) -> Span {
    let weight = cube.side(corner, dimension).weight;
    let [start, end] =
        [0, weight].map(|past| cube.shape.before(cube.first_rank(corner - corner % weight + past)));
    vector.part(start, end - start)
}

pub(super) fn reduce_scatter_room(shape: &Shape<'_>) -> usize {
    let (cube, all) = (Cube::new(shape), scratch(0, shape.total()));
    let arriving = |dimension| {
        let others = cube.side(cube.corner, dimension).length as usize - 1;
        blocks(&cube, all, cube.corner, dimension).length.saturating_mul(others)
    };
    (0..cube.dimensions).map(arriving).fold(all.length, usize::max).saturating_add(all.length)
}

/// Splits from the highest dimension, which leaves each corner with its own blocks.
pub(super) fn reduce_scatter(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let (cube, sum) = (Cube::new(shape), scratch(0, shape.total()));
    let listed = !shape.sends.is_empty();
    steps.once_if(listed, |step| {
        (0..shape.size).map(|rank| shape.outgoing(rank)).fold(0, |at, block| {
            step.copy(block, sum.part(at, block.length));
            at + block.length
        });
    });
    let own = if listed { sum } else { shape.outgoing(0).like(sum) };
    let part = |vector, corner, dimension| blocks(&cube, vector, corner, dimension);
    cube.reduce(steps, (own, sum, sum.length), true, part);
    let result = |rank| sum.part(shape.before(rank), shape.outgoing(rank).length);
    cube.hand_back(steps, result(shape.rank.saturating_sub(1)), shape.portion());
    steps.once_if(!cube.sits_out, |step| step.copy(result(shape.rank), shape.portion()));
}
