//! Pipelined trees. A vector moves in pieces through a tree in which each rank has `radix`
//! children, so that every level works at once.

use super::parts::{fold, pieces, scratch, whole};
use crate::coll::Shape;
use crate::coll::schedule::Steps;

/// The bytes in a piece, and how many there are.
pub(super) fn cut(shape: &Shape<'_>) -> (usize, u32) {
    // Steps are counted in 32 bits.
    let piece = whole(shape, shape.segment.max(shape.bytes() >> 28)).min(shape.bytes());
    (piece, pieces(shape.bytes(), piece))
}

pub(super) fn room(shape: &Shape<'_>) -> usize {
    cut(shape).0.saturating_mul(2 * shape.radix as usize + 1)
}

fn parent(shape: &Shape<'_>) -> Option<u32> {
    shape.place().checked_sub(1).map(|place| shape.at(place / shape.radix))
}

fn children(shape: &Shape<'_>) -> impl ExactSizeIterator<Item = u32> {
    let first = shape.place().saturating_mul(shape.radix).saturating_add(1).min(shape.size);
    (first..first.saturating_add(shape.radix).min(shape.size)).map(|place| shape.at(place))
}

pub(super) fn bcast(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let (piece, count) = cut(shape);
    steps.phase(count + 1, |number, step| {
        if let Some(parent) = parent(shape).filter(|_| number < count) {
            step.receive(parent, shape.output().piece(piece, number));
        }
        if let Some(last) = number.checked_sub(1) {
            children(shape).for_each(|child| step.send(child, shape.output().piece(piece, last)));
        }
    });
}

pub(super) fn reduce(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let (piece, count) = cut(shape);
    let input = |number| shape.input().piece(piece, number);
    // A piece is combined while the next arrives, so there are two rooms for each child.
    let from_child =
        |number: u32, at: u32| scratch(0, piece).nth(2 * at - 1 + number % 2).like(input(number));
    steps.phase(count + 1, |number, step| {
        for (child, at) in children(shape).zip(1..).filter(|_| number < count) {
            step.receive(child, from_child(number, at));
        }
        let Some(last) = number.checked_sub(1) else { return };
        let (own, children) = (input(last), children(shape).len() as u32);
        let sum = match children {
            _ if shape.is_root() => shape.output().piece(piece, last),
            0 => own,
            _ => scratch(0, own.length),
        };
        let operand = |at| if at == 0 { own } else { from_child(last, at) };
        if sum != own || children > 0 {
            fold(step, (0..children + 1).map(operand), sum, sum);
        }
        if let Some(parent) = parent(shape) {
            step.send(parent, sum);
        }
    });
}

pub(super) fn allreduce(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    reduce(shape, steps);
    bcast(shape, steps);
}
