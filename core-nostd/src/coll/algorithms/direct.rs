//! Schedules in which each block goes straight to its owner, to a bounded window of ranks at a time.

use crate::coll::Shape;
use crate::coll::schedule::{Actions, Area, Steps};
use core::ops::Range;

/// How many ranks are dealt with in one step. Radix 2 means one, which never crowds a link.
fn window(shape: &Shape<'_>) -> u32 {
    (shape.radix * (shape.radix - 1) / 2).min(32).min(shape.size)
}

/// A step for each window of `all`.
fn windows(
    shape: &Shape<'_>,
    steps: &mut Steps<'_>,
    all: Range<u32>,
    act: impl FnOnce(Range<u32>, &mut dyn Actions),
) {
    let window = window(shape);
    steps.phase((all.len() as u32).div_ceil(window), |number, step| {
        let first = all.start + number * window;
        act(first..first.saturating_add(window).min(all.end), step);
    });
}

pub(super) fn gather(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    if !shape.is_root() {
        return steps.once_if(true, |step| step.send(shape.root, shape.contribution()));
    }
    steps.once_if(true, |step| step.copy(shape.contribution(), shape.incoming(shape.rank)));
    windows(shape, steps, 1..shape.size, |places, step| {
        places
            .map(|place| shape.at(place))
            .for_each(|rank| step.receive(rank, shape.incoming(rank)));
    });
}

pub(super) fn scatter(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    if !shape.is_root() {
        return steps.once_if(true, |step| step.receive(shape.root, shape.portion()));
    }
    windows(shape, steps, 1..shape.size, |places, step| {
        places.map(|place| shape.at(place)).for_each(|rank| step.send(rank, shape.outgoing(rank)));
    });
    steps.once_if(true, |step| step.copy(shape.outgoing(shape.rank), shape.portion()));
}

pub(super) fn allgather(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    windows(shape, steps, 1..shape.size, |distances, step| {
        distances
            .clone()
            .for_each(|distance| step.send(shape.ahead(distance), shape.contribution()));
        distances
            .map(|distance| shape.behind(distance))
            .for_each(|rank| step.receive(rank, shape.incoming(rank)));
    });
    steps.once_if(true, |step| step.copy(shape.contribution(), shape.incoming(shape.rank)));
}

pub(super) fn alltoall_room(shape: &Shape<'_>) -> usize {
    if shape.in_place { shape.longest().saturating_mul(window(shape) as usize) } else { 0 }
}

/// In turn `t` the ranks whose numbers add up to `t` trade blocks, so a block can be replaced in place.
pub(super) fn alltoall(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    windows(shape, steps, 0..shape.size, |turns, step| {
        let partners = turns.map(|turn| Shape { rank: turn, ..*shape }.behind(shape.rank));
        for (partner, at) in partners.filter(|&partner| partner != shape.rank).zip(0..) {
            let mut data = shape.outgoing(partner);
            if shape.in_place {
                let saved = Area::Scratch.span(0, shape.longest()).nth(at).like(data);
                step.copy(core::mem::replace(&mut data, saved), saved);
            }
            step.send(partner, data);
            step.receive(partner, shape.incoming(partner));
        }
    });
    steps.once_if(true, |step| step.copy(shape.outgoing(shape.rank), shape.incoming(shape.rank)));
}

pub(super) fn reduce_scatter_room(shape: &Shape<'_>) -> usize {
    shape.bytes().saturating_mul(window(shape) as usize + 1)
}

/// Blocks come from ever lower ranks, and then from the highest down. Each of those two series is
/// summed from its right end, which keeps the order.
pub(super) fn reduce_scatter(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let (window, lower, upper) =
        (window(shape), shape.portion(), Area::Scratch.span(0, shape.bytes()));
    steps.once_if(true, |step| step.copy(shape.outgoing(shape.rank), lower));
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
