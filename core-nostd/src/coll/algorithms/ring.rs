//! Rings: each rank talks only to its two neighbours, and sends each byte once.

use super::parts::scratch;
use crate::coll::Shape;
use crate::coll::schedule::{Span, Steps};

/// Passes each rank's `block` all the way round.
fn circulate(shape: &Shape<'_>, steps: &mut Steps<'_>, block: impl Fn(u32) -> Span) {
    steps.phase(shape.size - 1, |done, step| {
        step.send(shape.ahead(1), block(shape.behind(done)));
        step.receive(shape.behind(1), block(shape.behind(done + 1)));
    });
}

/// Each block goes round gathering contributions, and ends at its owner's `result`.
fn accumulate(shape: &Shape<'_>, steps: &mut Steps<'_>, own: impl Fn(u32) -> Span, result: Span) {
    let ours = |number: u32| own(shape.behind(number + 1));
    let landing = |number: u32| scratch(0, longest(shape)).nth(number % 2).like(ours(number));
    steps.phase(shape.size, |number, step| {
        let is_last = number + 1 == shape.size;
        let mut sum = ours(number);
        if number > 0 {
            sum = if is_last { result } else { landing(number) };
            // Of two ranks the lower goes first, as in every algorithm that keeps order.
            match (shape.size, shape.rank) {
                (2, 0) => step.reduce(ours(number), landing(number), sum),
                _ => step.reduce(landing(number), ours(number), sum),
            }
        }
        if !is_last {
            step.send(shape.ahead(1), sum);
            step.receive(shape.behind(1), landing(number + 1));
        } else if number == 0 {
            step.copy(sum, result);
        }
    });
}

pub(super) fn allgather(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let own = shape.contribution();
    circulate(shape, steps, |rank| if rank == shape.rank { own } else { shape.incoming(rank) });
    steps.once(|step| step.copy(own, shape.incoming(shape.rank)));
}

fn share(shape: &Shape<'_>, vector: Span, rank: u32) -> Span {
    vector.shares(shape.unit, shape.size, rank, rank + 1)
}

/// The bytes of the longest block of a reduction.
fn longest(shape: &Shape<'_>) -> usize {
    if shape.collective.scatters() {
        shape.longest()
    } else {
        share(shape, shape.input(), 0).length
    }
}

pub(super) fn room(shape: &Shape<'_>) -> usize {
    longest(shape).saturating_mul(2)
}

pub(super) fn reduce_scatter(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    accumulate(shape, steps, |rank| shape.outgoing(rank), shape.portion());
}

pub(super) fn allreduce(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let result = |rank| share(shape, shape.output(), rank);
    accumulate(shape, steps, |rank| share(shape, shape.input(), rank), result(shape.rank));
    circulate(shape, steps, result);
}
