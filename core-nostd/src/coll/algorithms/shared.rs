//! The schedules of the `shm` provider. In each step a rank copies one piece to its slot, and
//! copies or reduces straight out of the slots of others. Reductions are in rank order.

use super::parts::{fold, pieces, scratch, whole};
use crate::coll::schedule::{Actions, Area, Span, Steps};
use crate::coll::{Collective, Shape};

/// The bytes of a slot that holds one piece of a vector or a block.
#[inline]
pub(super) fn piece(shape: &Shape<'_>) -> usize {
    let longest = shape.longest();
    if longest <= shape.segment { longest } else { whole(shape, shape.segment) }
}

/// The bytes of a piece of a block, where a slot holds one for each other rank.
#[inline]
fn column(shape: &Shape<'_>) -> usize {
    let (longest, others) = (shape.longest(), shape.size as usize - 1);
    let fits = longest.saturating_mul(others) <= shape.segment;
    if fits { longest } else { whole(shape, shape.segment / others) }
}

#[inline]
pub(super) fn row(shape: &Shape<'_>) -> usize {
    column(shape) * (shape.size as usize - 1)
}

#[inline]
fn slot(rank: u32, like: Span) -> Span {
    Area::Slot(rank).span(0, like.length)
}

/// Where `from` puts its piece for `to`.
#[inline]
fn addressed(from: u32, to: u32, column: usize, like: Span) -> Span {
    Area::Slot(from).span(0, column).nth(to - u32::from(to > from)).like(like)
}

#[inline]
fn post(shape: &Shape<'_>, step: &mut dyn Actions, data: Span) {
    step.copy(data, slot(shape.rank, data));
    step.publish();
}

/// Copies each other rank's slot to its `home`.
fn collect(shape: &Shape<'_>, step: &mut dyn Actions, home: impl Fn(u32) -> Span) {
    for rank in shape.others() {
        step.copy(slot(rank, home(rank)), home(rank));
    }
}

#[inline]
fn post_row(shape: &Shape<'_>, step: &mut dyn Actions, column: usize, number: u32) {
    for to in shape.others() {
        let data = shape.outgoing(to).piece(column, number);
        step.copy(data, addressed(shape.rank, to, column, data));
    }
    step.publish();
}

/// Reduces the pieces of the first `ranks` ranks into `to`. In place, partial results there
/// would overwrite `own`, so they go to scratch.
#[inline]
fn combine(
    shape: &Shape<'_>,
    step: &mut dyn Actions,
    ranks: u32,
    own: Span,
    theirs: impl Fn(u32) -> Span,
    to: Span,
) {
    let operand = |rank| if rank == shape.rank { own } else { theirs(rank) };
    let spare = if own == to { scratch(0, to.length) } else { to };
    fold(step, (0..ranks).map(operand), spare, to);
}

/// Two ranks exchange `data`. Each refills the slot that it empties, and then publishes that.
fn swap(shape: &Shape<'_>, steps: &mut Steps<'_>, own: Span, data: Span) {
    let (piece, other) = (piece(shape), shape.ahead(1));
    let count = pieces(shape.bytes(), piece);
    steps.phase(count, |number, step| {
        let home = |rank| shape.incoming(rank).piece(piece, number);
        match number {
            0 => post(shape, step, data.piece(piece, 0)),
            _ => step.publish(),
        }
        step.copy(own.piece(piece, number), home(shape.rank));
        let theirs = home(other);
        match number + 1 < count {
            true => step.trade(slot(other, theirs), theirs, data.piece(piece, number + 1)),
            false => step.copy(slot(other, theirs), theirs),
        }
    });
}

/// Barrier, fanin and fanout.
pub(super) fn signals(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let hear = |step: &mut dyn Actions, rank| step.copy(slot(rank, Span::NOTHING), Span::NOTHING);
    steps.once(|step| match (shape.collective, shape.is_root()) {
        (Collective::Fanin, false) | (Collective::Fanout, true) => step.publish(),
        (Collective::Fanout, false) => hear(step, shape.root),
        (collective, _) => {
            if collective == Collective::Barrier {
                step.publish();
            }
            shape.others().for_each(|rank| hear(step, rank));
        }
    });
}

pub(super) fn bcast(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let piece = piece(shape);
    steps.phase(pieces(shape.bytes(), piece), |number, step| {
        let data = shape.output().piece(piece, number);
        match shape.is_root() {
            true => post(shape, step, data),
            false => step.copy(slot(shape.root, data), data),
        }
    });
}

/// Reduce, allreduce, scan and exscan: whoever wants a result works it out alone.
pub(super) fn reduce(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let (piece, ranks) = (piece(shape), shape.reduced().map_or(0, |reduced| reduced.1));
    let wanted = match shape.collective {
        Collective::Allreduce => true,
        Collective::Reduce => !shape.is_root(),
        _ => shape.rank + 1 < shape.size,
    };
    steps.phase(pieces(shape.bytes(), piece), |number, step| {
        let (own, result) =
            (shape.input().piece(piece, number), shape.output().piece(piece, number));
        if wanted {
            post(shape, step, own);
        }
        combine(shape, step, ranks, own, |rank| slot(rank, own), result);
    });
}

/// Each rank reduces one share of a piece, and then all copy each other's.
pub(super) fn split(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let (piece, me) = (piece(shape), shape.rank);
    let shares = |span: Span, first, end| span.shares(shape.unit, shape.size, first, end);
    let share = |span, rank| shares(span, rank, rank + 1);
    steps.phase(2 * pieces(shape.bytes(), piece), |number, step| {
        let (own, result) =
            (shape.input().piece(piece, number / 2), shape.output().piece(piece, number / 2));
        if number % 2 == 1 {
            post(shape, step, share(result, me));
            return collect(shape, step, |rank| share(result, rank));
        }
        for (first, end) in [(0, me), (me + 1, shape.size)] {
            step.copy(shares(own, first, end), shares(slot(me, own), first, end));
        }
        step.publish();
        let theirs = |rank| share(slot(rank, own), me);
        combine(shape, step, shape.size, share(own, me), theirs, share(result, me));
    });
}

/// Gather, allgather and allgatherv.
pub(super) fn gather(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let (piece, rooted) = (piece(shape), shape.collective.has_root());
    steps.phase(pieces(shape.longest(), piece), |number, step| {
        let own = shape.contribution().piece(piece, number);
        let home = |rank| shape.incoming(rank).piece(piece, number);
        if !(rooted && shape.is_root()) {
            post(shape, step, own);
        }
        if !rooted || shape.is_root() {
            step.copy(own, home(shape.rank));
            collect(shape, step, home);
        }
    });
}

pub(super) fn allgather(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    match shape.size {
        2 => swap(shape, steps, shape.contribution(), shape.contribution()),
        _ => gather(shape, steps),
    }
}

pub(super) fn scatter(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let column = column(shape);
    steps.phase(pieces(shape.bytes(), column), |number, step| {
        let room = shape.portion().piece(column, number);
        if !shape.is_root() {
            return step.copy(addressed(shape.root, shape.rank, column, room), room);
        }
        post_row(shape, step, column, number);
        step.copy(shape.outgoing(shape.rank).piece(column, number), room);
    });
}

pub(super) fn alltoall(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    match shape.size {
        2 => swap(shape, steps, shape.outgoing(shape.rank), shape.outgoing(shape.ahead(1))),
        _ => exchange(shape, steps),
    }
}

/// An alltoall in which no slot is traded.
pub(super) fn exchange(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let column = column(shape);
    steps.phase(pieces(shape.bytes(), column), |number, step| {
        let home = |rank| shape.incoming(rank).piece(column, number);
        post_row(shape, step, column, number);
        let own = shape.outgoing(shape.rank).piece(column, number);
        step.copy(own, home(shape.rank));
        for rank in shape.others() {
            step.copy(addressed(rank, shape.rank, column, home(rank)), home(rank));
        }
    });
}

pub(super) fn reduce_scatter(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let column = column(shape);
    steps.phase(pieces(shape.longest(), column), |number, step| {
        let own = shape.outgoing(shape.rank).piece(column, number);
        let theirs = |rank| addressed(rank, shape.rank, column, own);
        post_row(shape, step, column, number);
        combine(shape, step, shape.size, own, theirs, shape.portion().piece(column, number));
    });
}
