//! Scan and exscan.

use super::parts::{fold, scratch};
use super::pipeline;
use crate::coll::schedule::Steps;
use crate::coll::{Collective, Shape};

/// After round `d` a rank has the reduction of the `radix^(d+1)` inputs that end with its own.
pub(super) fn knomial(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let (exclusive, output) = (shape.collective == Collective::Exscan, shape.output());
    let vector = scratch(0, shape.bytes());
    // What a rank passes on includes its own input, and so is not the result of an exscan.
    let running = if exclusive { vector } else { output };
    steps.phase(2 * shape.digits(), |number, step| {
        let (first, strides) = (number < 2, shape.strides(number / 2));
        let ours = if first || shape.rank == 0 { shape.input() } else { running };
        let sources = strides.clone().take_while(|&stride| stride <= shape.rank);
        if number % 2 == 0 {
            for stride in strides.take_while(|&stride| stride < shape.size - shape.rank) {
                step.send(shape.rank + stride, ours);
            }
            for (stride, at) in sources.zip(1..) {
                step.receive(shape.rank - stride, vector.nth(at));
            }
            return;
        }
        let count = sources.count() as u32;
        if count == 0 {
            return;
        }
        let before = vector.nth(count);
        fold(step, (1..count + 1).rev().map(|at| vector.nth(at)), before, before);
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
    let exclusive = shape.collective == Collective::Exscan;
    let (piece, count) = pipeline::cut(shape);
    let room = |at, number| scratch(0, piece).nth(at).like(shape.input().piece(piece, number));
    steps.phase(count + 1, |number, step| {
        if shape.rank > 0 && number < count {
            step.receive(shape.rank - 1, room(number % 2, number));
        }
        let Some(last) = number.checked_sub(1) else { return };
        let (own, result) = (shape.input().piece(piece, last), shape.output().piece(piece, last));
        let (before, mut running) = (room(last % 2, last), own);
        if shape.rank > 0 {
            running = if exclusive { room(2, last) } else { result };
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
