//! Bruck's pattern: in round `d` every rank deals with those at each multiple of `radix^d` from it.
//! It takes the fewest rounds at any team size.

use super::parts::{runs, scratch};
use super::tree::{DOWN, Tree};
use crate::coll::Shape;
use crate::coll::schedule::{Area, Span, Steps};

pub(super) fn barrier(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    steps.phase(shape.digits(), |digit, step| {
        shape.strides(digit).for_each(|stride| step.send(shape.ahead(stride), Span::NOTHING));
        shape.strides(digit).for_each(|stride| step.receive(shape.behind(stride), Span::NOTHING));
    });
}

/// Each round multiplies the run of blocks, from its own on, that a rank holds. `run` gives the
/// span of the blocks of places `first..end`. Nothing is sent to a root that `root_has_all`.
pub(super) fn spread(
    shape: &Shape<'_>,
    steps: &mut Steps<'_>,
    root_has_all: bool,
    run: impl Fn(u32, u32) -> Span,
) {
    let places = Shape { rank: shape.place(), ..*shape };
    let lacks = |place| place != 0 || !root_has_all;
    steps.phase(shape.digits(), |digit, step| {
        let blocks = |first, stride: u32| {
            let count = shape.radix.pow(digit).min(shape.size - stride);
            runs(shape.size, first, count).map(|(first, end)| run(first, end))
        };
        for stride in shape.strides(digit).filter(|&stride| lacks(places.behind(stride))) {
            blocks(places.rank, stride).for_each(|data| step.send(shape.behind(stride), data));
        }
        for stride in shape.strides(digit).filter(|_| lacks(places.rank)) {
            blocks(places.ahead(stride), stride)
                .for_each(|room| step.receive(shape.ahead(stride), room));
        }
    });
}

/// Gathers everyone's block end to end. Listed blocks are gathered in scratch, and then put in their places.
pub(super) fn allgather(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let all = if shape.collective.has_lists() { Area::Scratch } else { Area::Output };
    let run = |first, end| all.span(shape.before(first), shape.before(end) - shape.before(first));
    steps.once(|step| step.copy(shape.contribution(), run(shape.rank, shape.rank + 1)));
    spread(shape, steps, false, run);
    steps.once_if(all == Area::Scratch, |step| {
        (0..shape.size).map(|rank| shape.incoming(rank)).fold(0, |at, block| {
            step.copy(scratch(at, block.length), block);
            at + block.length
        });
    });
}

/// Scatters the vector down a tree, then allgathers it.
pub(super) fn bcast(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let run = |first, end| shape.output().shares(1, shape.size, first, end);
    Tree::new(shape).walk(steps, DOWN, |place, extent| [run(place, place + extent)]);
    spread(shape, steps, true, run);
}

pub(super) fn alltoall_room(shape: &Shape<'_>) -> usize {
    shape.total().saturating_mul(3)
}

/// A block makes one hop for each digit of its distance, packed with all that make the same hop.
pub(super) fn alltoall(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let [by_distance, leaving, arriving] = [0, 1, 2].map(|it| scratch(0, shape.total()).nth(it));
    let (size, block) = (shape.size as usize, shape.bytes());
    let one = |distance: u32| by_distance.part(0, block).nth(distance);
    steps.once(|step| {
        for distance in 0..shape.size {
            step.copy(shape.outgoing(shape.ahead(distance)), one(distance));
        }
    });
    steps.phase(2 * shape.digits(), |number, step| {
        let (weight, mut end) = (shape.radix.pow(number / 2) as usize, 0);
        for stride in shape.strides(number / 2) {
            let start = end;
            for first in (stride as usize..size).step_by(weight * shape.radix as usize) {
                let run = by_distance.part(first * block, weight.min(size - first) * block);
                match number % 2 {
                    0 => step.copy(run, leaving.part(end, run.length)),
                    _ => step.copy(arriving.part(end, run.length), run),
                }
                end += run.length;
            }
            if number % 2 == 0 {
                step.send(shape.ahead(stride), leaving.part(start, end - start));
                step.receive(shape.behind(stride), arriving.part(start, end - start));
            }
        }
    });
    steps.once(|step| {
        for distance in 0..shape.size {
            step.copy(one(distance), shape.incoming(shape.behind(distance)));
        }
    });
}
