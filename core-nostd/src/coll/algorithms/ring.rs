//! Rings: each rank talks only to its two neighbours, and sends each byte once.

use crate::coll::Shape;
use crate::coll::schedule::{Area, Span, Steps};

/// Passes each rank's `block` all the way round.
fn circulate(shape: &Shape<'_>, steps: &mut Steps<'_>, block: impl Fn(u32) -> Span) {
    steps.phase(shape.size - 1, |done, step| {
        step.send(shape.ahead(1), block(shape.behind(done)));
        step.receive(shape.behind(1), block(shape.behind(done + 1)));
    });
}

/// Each block goes round gathering contributions, and ends at its owner's `result`.
fn accumulate(
    shape: &Shape<'_>,
    steps: &mut Steps<'_>,
    longest: usize,
    own: impl Fn(u32) -> Span,
    result: Span,
) {
    let landing = |number: u32| {
        Area::Scratch.span(0, longest).nth(number % 2).like(own(shape.behind(number + 1)))
    };
    steps.phase(shape.size, |number, step| {
        let (ours, last) = (own(shape.behind(number + 1)), number + 1 == shape.size);
        let sum = if last {
            result
        } else if number == 0 {
            ours
        } else {
            landing(number)
        };
        if number > 0 {
            step.reduce(landing(number), ours, sum);
        } else if last {
            step.copy(ours, sum);
        }
        if !last {
            step.send(shape.ahead(1), sum);
            step.receive(shape.behind(1), landing(number + 1));
        }
    });
}

pub(super) fn allgather(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let own = shape.contribution();
    circulate(shape, steps, |rank| if rank == shape.rank { own } else { shape.incoming(rank) });
    steps.once_if(true, |step| step.copy(own, shape.incoming(shape.rank)));
}

pub(super) fn reduce_scatter_room(shape: &Shape<'_>) -> usize {
    shape.longest().saturating_mul(2)
}

pub(super) fn reduce_scatter(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    accumulate(shape, steps, shape.longest(), |rank| shape.outgoing(rank), shape.portion());
}

fn share(shape: &Shape<'_>, vector: Span, rank: u32) -> Span {
    vector.shares(shape.unit, shape.size, rank, rank + 1)
}

pub(super) fn allreduce_room(shape: &Shape<'_>) -> usize {
    share(shape, shape.output(), 0).length.saturating_mul(2)
}

pub(super) fn allreduce(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let result = |rank| share(shape, shape.output(), rank);
    accumulate(
        shape,
        steps,
        result(0).length,
        |rank| share(shape, shape.input(), rank),
        result(shape.rank),
    );
    circulate(shape, steps, result);
}
