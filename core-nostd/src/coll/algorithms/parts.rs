//! What many schedules are made of.

use crate::coll::Shape;
use crate::coll::schedule::{Actions, Area, Span};

#[inline]
pub(super) fn scratch(offset: usize, length: usize) -> Span {
    Area::Scratch.span(offset, length)
}

/// Sends `span` to `rank`, or receives it from there.
#[inline(always)]
pub(super) fn transfer(step: &mut dyn Actions, is_send: bool, rank: u32, span: Span) {
    if is_send { step.send(rank, span) } else { step.receive(rank, span) }
}

pub(super) fn none(_: &Shape<'_>) -> usize {
    0
}

/// Room for a vector from each rank of a step.
pub(super) fn vectors(shape: &Shape<'_>) -> usize {
    shape.bytes().saturating_mul(shape.radix.min(shape.size) as usize)
}

/// Combines `operands` from left to right into `to`, keeping partial results in `spare`. That must
/// be apart from every operand but the first two.
#[inline]
pub(super) fn fold(
    step: &mut dyn Actions,
    mut operands: impl ExactSizeIterator<Item = Span>,
    spare: Span,
    to: Span,
) {
    let Some(mut sum) = operands.next() else { return };
    if operands.len() == 0 {
        step.copy(sum, to);
    }
    while let Some(operand) = operands.next() {
        let target = if operands.len() == 0 { to } else { spare };
        step.reduce(sum, operand, target);
        sum = target;
    }
}

/// `count` places from `first` on, around a ring of `size`: one run, or two if it passes the end.
#[inline]
pub(super) fn runs(size: u32, first: u32, count: u32) -> impl Iterator<Item = (u32, u32)> {
    let before_end = count.min(size - first);
    [(first, first + before_end), (0, count - before_end)].into_iter().filter(|run| run.0 < run.1)
}

/// The bytes in one piece of at most `most`: whole elements where they are combined, and one at least.
#[inline]
pub(super) fn whole(shape: &Shape<'_>, most: usize) -> usize {
    match shape.collective.reduces() && !most.is_multiple_of(shape.unit) {
        true => (most - most % shape.unit.max(1)).max(shape.unit),
        false => most.max(1),
    }
}

/// How many pieces of `piece` bytes cover `bytes`. Even no bytes take one.
#[inline]
pub(super) fn pieces(bytes: usize, piece: usize) -> u32 {
    if bytes <= piece { 1 } else { bytes.div_ceil(piece.max(1)) as u32 }
}
