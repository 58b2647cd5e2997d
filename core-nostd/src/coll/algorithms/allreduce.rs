//! Allreduce on a hypercube. Operands are always combined in rank order, and every rank gets its
//! result from the same tree of operations, so floating-point results agree to the bit.

use crate::coll::schedule::{Actions, Area, Shape, Span, Steps};

/// The largest power of two of the ranks. Each of the others is paired with a neighbour in the
/// cube, which works for both.
struct Cube<'a> {
    shape: &'a Shape,
    dimensions: u32,
    /// How many pairs there are. They are the lowest ranks, and the even one of each sits out.
    pairs: u32,
    corner: u32,
    paired: bool,
    output: Span,
    /// Where this rank's contribution is when the cube starts.
    own: Span,
}

impl<'a> Cube<'a> {
    fn new(shape: &'a Shape) -> Self {
        let dimensions = shape.size.ilog2();
        let pairs = shape.size - (1 << dimensions);
        let paired = shape.rank < 2 * pairs;
        let corner = if paired { shape.rank / 2 } else { shape.rank - pairs };
        let output = Area::Output.span(0, shape.bytes());
        let own = if paired { output } else { shape.input().span(0, shape.bytes()) };
        Cube { shape, dimensions, pairs, corner, paired, output, own }
    }

    fn neighbour(&self, dimension: u32) -> u32 {
        let corner = self.corner ^ 1 << dimension;
        if corner < self.pairs { 2 * corner + 1 } else { corner + self.pairs }
    }

    /// Combines our values with those of the neighbour across `dimension`, the lower rank's first.
    fn combine(&self, dimension: u32, ours: Span, theirs: Span, step: &mut dyn Actions) {
        let to = Span { area: Area::Output, ..ours };
        match self.corner >> dimension & 1 {
            0 => step.reduce(ours, theirs, to),
            _ => step.reduce(theirs, ours, to),
        }
    }

    /// Where our values are before the exchange across `dimension`, and where the neighbour's
    /// land: in the output while that is free, which saves a pass over memory.
    fn operands(&self, dimension: u32) -> (Span, Span) {
        let ours = if dimension == 0 { self.own } else { self.output };
        (ours, if ours == self.output { Span { area: Area::Scratch, ..ours } } else { self.output })
    }

    /// Wraps the cube's phases in those of the pairs.
    fn run(&self, steps: &mut Steps<'_>, inside: impl FnOnce(&mut Steps<'_>)) {
        let Shape { rank, size, .. } = *self.shape;
        let input = self.shape.input().span(0, self.output.length);
        let scratch = Area::Scratch.span(0, self.output.length);
        if self.paired && rank % 2 == 0 {
            steps.once_if(true, |step| step.send(rank + 1, input));
            return steps.once_if(true, |step| step.receive(rank + 1, self.output));
        }
        steps.once_if(size == 1, |step| step.copy(input, self.output));
        steps.once_if(self.paired, |step| step.receive(rank - 1, scratch));
        steps.once_if(self.paired, |step| step.reduce(scratch, input, self.output));
        inside(steps);
        steps.once_if(self.paired, |step| step.send(rank - 1, self.output));
    }

    /// The part of `vector` that `corner` is left with after halving `times` times.
    fn share(&self, vector: Span, corner: u32, times: u32) -> Span {
        let (mut first, mut count) = (0, self.shape.count);
        for dimension in 0..times {
            let lower = count / 2;
            (first, count) = if corner >> dimension & 1 == 0 {
                (first, lower)
            } else {
                (first + lower, count - lower)
            };
        }
        vector.part(first * self.shape.unit, count * self.shape.unit)
    }
}

/// Exchanges the whole vector in each dimension: the fewest steps.
pub(super) fn doubling(shape: &Shape, steps: &mut Steps<'_>) {
    let cube = Cube::new(shape);
    cube.run(steps, |steps| {
        steps.phase(2 * cube.dimensions, |number, step| {
            let dimension = number / 2;
            let (ours, theirs) = cube.operands(dimension);
            if number % 2 == 1 {
                return cube.combine(dimension, ours, theirs, step);
            }
            step.send(cube.neighbour(dimension), ours);
            step.receive(cube.neighbour(dimension), theirs);
        });
    });
}

/// Scatter-reduce by halving, then allgather by doubling: the fewest bytes.
pub(super) fn halving(shape: &Shape, steps: &mut Steps<'_>) {
    let cube = Cube::new(shape);
    let kept = |vector, dimension| cube.share(vector, cube.corner, dimension + 1);
    let given =
        |vector, dimension: u32| cube.share(vector, cube.corner ^ 1 << dimension, dimension + 1);
    cube.run(steps, |steps| {
        steps.phase(2 * cube.dimensions, |number, step| {
            let dimension = number / 2;
            let (ours, theirs) = cube.operands(dimension);
            if number % 2 == 1 {
                return cube.combine(
                    dimension,
                    kept(ours, dimension),
                    kept(theirs, dimension),
                    step,
                );
            }
            step.send(cube.neighbour(dimension), given(ours, dimension));
            step.receive(cube.neighbour(dimension), kept(theirs, dimension));
        });
        steps.phase(cube.dimensions, |number, step| {
            let dimension = cube.dimensions - 1 - number;
            step.send(cube.neighbour(dimension), kept(cube.output, dimension));
            step.receive(cube.neighbour(dimension), given(cube.output, dimension));
        });
    });
}
