//! Pipelined trees. A vector moves in pieces through a tree in which each rank has `radix`
//! children, so that every level works at once.

use super::{fold, pieces, whole};
use crate::coll::Shape;
use crate::coll::schedule::{Area, Span, Steps};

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
    let scratch = Area::Scratch.span(0, piece);
    // A piece is combined while the next arrives, so there are two rooms for each child.
    let from_child = |number: u32, child: u32| -> Span {
        scratch.nth(1 + 2 * child + number % 2).like(shape.input().piece(piece, number))
    };
    steps.phase(count + 1, |number, step| {
        if number < count {
            children(shape)
                .zip(0..)
                .for_each(|(child, at)| step.receive(child, from_child(number, at)));
        }
        let Some(last) = number.checked_sub(1) else { return };
        let (own, children) = (shape.input().piece(piece, last), children(shape).len() as u32);
        let sum = match children {
            _ if shape.is_root() => shape.output().piece(piece, last),
            0 => own,
            _ => scratch.like(own),
        };
        if sum != own || children > 0 {
            let operands =
                (0..children + 1).map(|at| if at == 0 { own } else { from_child(last, at - 1) });
            fold(step, operands, sum, sum);
        }
        parent(shape).inspect(|&parent| step.send(parent, sum));
    });
}

pub(super) fn allreduce(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    reduce(shape, steps);
    bcast(shape, steps);
}
