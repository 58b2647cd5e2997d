//! Scan and exscan.

use super::{fold, pipeline};
use crate::coll::schedule::{Area, Steps};
use crate::coll::{Collective, Shape};

/// After round `d` a rank has the reduction of the `radix^(d+1)` inputs that end with its own.
pub(super) fn knomial(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let (exclusive, output) = (shape.collective == Collective::Exscan, shape.output());
    let scratch = Area::Scratch.span(0, shape.bytes());
    // What a rank passes on includes its own input, and so is not the result of an exscan.
    let running = if exclusive { scratch } else { output };
    steps.phase(2 * shape.digits(), |number, step| {
        let (first, strides) = (number < 2, shape.strides(number / 2));
        let ours = if first || shape.rank == 0 { shape.input() } else { running };
        let sources = strides.clone().take_while(|&stride| stride <= shape.rank);
        if number % 2 == 0 {
            strides
                .take_while(|&stride| stride < shape.size - shape.rank)
                .for_each(|stride| step.send(shape.rank + stride, ours));
            return sources
                .zip(1..)
                .for_each(|(stride, at)| step.receive(shape.rank - stride, scratch.nth(at)));
        }
        let count = sources.count() as u32;
        if count == 0 {
            return;
        }
        let before = scratch.nth(count);
        fold(step, (1..count + 1).rev().map(|at| scratch.nth(at)), before, before);
        step.reduce(before, ours, running);
        match (exclusive, first) {
            (true, true) => step.copy(before, output),
            (true, false) => step.reduce(before, output, output),
            (false, _) => {}
        }
    });
    steps.once_if(shape.rank == 0 && !exclusive, |step| step.copy(shape.input(), output));
}

/// Pieces flow from each rank to the next, and each byte is sent once.
pub(super) fn chain(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let (exclusive, (piece, count)) =
        (shape.collective == Collective::Exscan, pipeline::cut(shape));
    let scratch = |room, number| {
        Area::Scratch.span(0, piece).nth(room).like(shape.input().piece(piece, number))
    };
    steps.phase(count + 1, |number, step| {
        if shape.rank > 0 && number < count {
            step.receive(shape.rank - 1, scratch(number % 2, number));
        }
        let Some(last) = number.checked_sub(1) else { return };
        let (own, result) = (shape.input().piece(piece, last), shape.output().piece(piece, last));
        let (before, mut running) = (scratch(last % 2, last), own);
        if shape.rank > 0 {
            running = if exclusive { scratch(2, last) } else { result };
            step.reduce(before, own, running);
        }
        if exclusive == (shape.rank > 0) {
            step.copy(if exclusive { before } else { own }, result);
        }
        if shape.rank + 1 < shape.size {
            step.send(shape.rank + 1, running);
        }
    });
}
