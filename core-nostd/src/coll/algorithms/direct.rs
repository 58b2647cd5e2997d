//! Schedules in which each block goes straight to its owner, to a bounded window of ranks at a time.

use super::parts::{scratch, transfer};
use crate::coll::Shape;
use crate::coll::schedule::{Actions, Steps};
use core::ops::Range;

/// How many ranks are dealt with in one step. Radix 2 means one, which never crowds a link.
fn window(shape: &Shape<'_>) -> u32 {
    (shape.radix * (shape.radix - 1) / 2).min(32).min(shape.size)
}

/// A step for each window of the numbers from `first` up to the team's size.
fn windows<A>(shape: &Shape<'_>, steps: &mut Steps<'_>, first: u32, act: A)
where
    A: FnOnce(Range<u32>, &mut dyn Actions),
{
    let window = window(shape);
    steps.phase(shape.size.saturating_sub(first).div_ceil(window), |number, step| {
        let first = first + number * window;
        act(first..first.saturating_add(window).min(shape.size), step);
    });
}

/// Gather, and scatter, which is a gather backwards.
pub(super) fn rooted(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let gathers = shape.collective.gathers();
    let own = if gathers { shape.contribution() } else { shape.portion() };
    if !shape.is_root() {
        return steps.once(|step| transfer(step, gathers, shape.root, own));
    }
    let block = |rank| if gathers { shape.incoming(rank) } else { shape.outgoing(rank) };
    steps.once_if(gathers, |step| step.copy(own, block(shape.rank)));
    windows(shape, steps, 1, |places, step| {
        for rank in places.map(|place| shape.at(place)) {
            transfer(step, !gathers, rank, block(rank));
        }
    });
    steps.once_if(!gathers, |step| step.copy(block(shape.rank), own));
}

pub(super) fn allgather(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    windows(shape, steps, 1, |distances, step| {
        for distance in distances.clone() {
            step.send(shape.ahead(distance), shape.contribution());
        }
        for rank in distances.map(|distance| shape.behind(distance)) {
            step.receive(rank, shape.incoming(rank));
        }
    });
    steps.once(|step| step.copy(shape.contribution(), shape.incoming(shape.rank)));
}

pub(super) fn alltoall_room(shape: &Shape<'_>) -> usize {
    if shape.in_place { shape.longest().saturating_mul(window(shape) as usize) } else { 0 }
}

/// In turn `t` the ranks whose numbers add up to `t` trade blocks, so a block can be replaced in place.
pub(super) fn alltoall(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    windows(shape, steps, 0, |turns, step| {
        let partners = turns.map(|turn| Shape { rank: turn, ..*shape }.behind(shape.rank));
        for (partner, at) in partners.filter(|&partner| partner != shape.rank).zip(0..) {
            let mut data = shape.outgoing(partner);
            if shape.in_place {
                let saved = scratch(0, shape.longest()).nth(at).like(data);
                step.copy(core::mem::replace(&mut data, saved), saved);
            }
            step.send(partner, data);
            step.receive(partner, shape.incoming(partner));
        }
    });
    steps.once(|step| step.copy(shape.outgoing(shape.rank), shape.incoming(shape.rank)));
}

pub(super) fn reduce_scatter_room(shape: &Shape<'_>) -> usize {
    shape.bytes().saturating_mul(window(shape) as usize + 1)
}

/// Blocks come from ever lower ranks, and then from the highest down. Each of those two series is
/// summed from its right end, which keeps the order.
pub(super) fn reduce_scatter(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let (window, lower, upper) = (window(shape), shape.portion(), scratch(0, shape.bytes()));
    steps.once(|step| step.copy(shape.outgoing(shape.rank), lower));
    steps.phase(2 * (shape.size - 1).div_ceil(window), |number, step| {
        for (distance, at) in (1 + number / 2 * window..shape.size).zip(1..=window) {
            let (from, landing) = (shape.behind(distance), upper.nth(at));
            if number % 2 == 0 {
                step.send(shape.ahead(distance), shape.outgoing(shape.ahead(distance)));
                step.receive(from, landing);
            } else if from == shape.size - 1 {
                step.copy(landing, upper);
            } else {
                let sum = if from < shape.rank { lower } else { upper };
                step.reduce(landing, sum, sum);
            }
        }
    });
    steps.once_if(shape.rank < shape.size - 1, |step| step.reduce(lower, upper, lower));
}
