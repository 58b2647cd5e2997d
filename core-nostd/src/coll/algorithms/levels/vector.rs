//! The signals, bcast and the reductions, by levels. A stripe is a few pieces of the vector, each of one slot.

use super::{Node, Pace, Stages, Stripes};
use crate::coll::Collective::{self, *};
use crate::coll::algorithms::parts::{pieces, scratch, whole};
use crate::coll::algorithms::two_level::{ByNode, LONG};
use crate::coll::schedule::{Actions, Area, Span, Steps};
use crate::coll::{Algorithm, Provider, Shape};
use core::ops::Range;

/// At most this many ranks of a group share the work on a piece, so that none waits for many stamps to read a few bytes.
const GRAINS: usize = 32;
const LEAST_STRIPE: usize = 128 << 10;

/// A group's leader reduces all that its group has, or with `SPLIT` each of its ranks reduces a share.
pub(in crate::coll) struct Vector<const SPLIT: bool>;

impl<const SPLIT: bool> Stages for Vector<SPLIT> {
    type Of<'a> = Cut<'a, SPLIT>;
}

/// The leader's scratch has a piece for [`Cut::split`], two stripes of sums unless they lie in the output, and then the
/// room of the leaders' algorithm.
pub(in crate::coll) struct Cut<'a, const SPLIT: bool> {
    node: Node<'a>,
    shape: &'a Shape<'a>,
    input: Span,
    piece: usize,
    /// The pieces in a stripe.
    width: u32,
}

impl<'a, const SPLIT: bool> Stripes<'a> for Cut<'a, SPLIT> {
    fn new(node: Node<'a>) -> Self {
        let shape = node.team.shape;
        let input = match shape.collective {
            ReduceScatter => shape.outgoing(0).part(0, shape.total()),
            _ => shape.input(),
        };
        let piece = whole(shape, shape.segment).min(input.length);
        // The leaders of an allreduce take more steps among more nodes, and longer stripes pay for those.
        let width = match shape.collective {
            Allreduce | ReduceScatter => 2 * node.team.nodes.count().ilog2(),
            _ => 1,
        };
        // Nor do short slots make for short messages.
        let width = width.max(if node.team.nodes.count() > 1 {
            pieces(LEAST_STRIPE, piece).min(8)
        } else {
            1
        });
        Cut { node, shape, input, piece, width: width.clamp(1, pieces(input.length, piece)) }
    }

    fn pace(&self) -> Pace {
        let collective = self.shape.collective;
        let ups = if matches!(collective, Fanout | Bcast) { 0 } else { self.rounds_of_piece() };
        let downs = u32::from(!matches!(collective, Fanin | Reduce));
        Pace { stripes: self.stripes(), ups: ups * self.width, downs: downs * self.width }
    }

    fn up(&self, stripe: u32, round: u32, step: &mut dyn Actions) {
        let (number, round) = match SPLIT {
            true => (round / self.rounds_of_piece(), round % self.rounds_of_piece()),
            false => (round, 0),
        };
        let own = self.input.piece(self.piece, stripe * self.width + number);
        let sum = self.sum(stripe).piece(self.piece, number);
        if SPLIT { self.split(step, own, sum, round) } else { self.climb(step, own, sum) }
    }

    fn across(&self, stripe: u32, steps: &mut Steps<'_>) {
        let sum = self.sum(stripe);
        let Some((algorithm, shape)) = self.among_leaders(sum.length) else { return };
        let place = |span: Span| match span.area {
            Area::Scratch => scratch(self.reserved() + span.offset, span.length),
            _ => sum.part(span.offset, span.length),
        };
        let team = ByNode { shape: &shape, ..self.node.team };
        steps.placed(&place, |steps| team.between(steps, algorithm.schedule));
    }

    fn down(&self, stripe: u32, round: u32, step: &mut dyn Actions) {
        let found = self.node.relay(step, self.sum(stripe).piece(self.piece, round));
        let piece = self.input.piece(self.piece, stripe * self.width + round);
        if self.shape.collective != ReduceScatter {
            return step.copy(found, Span { area: Area::Output, ..piece });
        }
        let block = self.shape.outgoing(self.shape.rank);
        let start = piece.offset.max(block.offset);
        let end = (piece.offset + piece.length).min(block.offset + block.length);
        // Even with nothing to take it waits for the stamp, so as to hear of any failure.
        let length = end.saturating_sub(start);
        step.copy(
            found.part(start - piece.offset, length),
            self.shape.portion().part(start - block.offset, length),
        );
    }

    fn slot_room(&self) -> usize {
        self.piece
    }

    fn leader_room(&self) -> usize {
        let leaders = self.among_leaders(self.stripe());
        let size = self.node.team.nodes.count();
        let room = |(algorithm, shape): (&Algorithm, _)| algorithm.room(&Shape { size, ..shape });
        self.reserved() + leaders.map_or(0, room)
    }

    fn network(&self) -> &'static str {
        self.choice().1
    }
}

impl<'a, const SPLIT: bool> Cut<'a, SPLIT> {
    /// The bytes of a whole stripe.
    fn stripe(&self) -> usize {
        (self.piece * self.width as usize).min(self.input.length)
    }

    fn stripes(&self) -> u32 {
        pieces(self.input.length, self.stripe())
    }

    fn rounds_of_piece(&self) -> u32 {
        if SPLIT { self.node.hierarchy.depth() + 1 } else { 1 }
    }

    fn sums_in_scratch(&self) -> bool {
        self.shape.collective == ReduceScatter
            || self.shape.collective == Reduce && !self.shape.is_root()
    }

    fn reserved(&self) -> usize {
        self.piece + if self.sums_in_scratch() { 2 * self.stripe() } else { 0 }
    }

    /// Where the leader has a stripe.
    fn sum(&self, stripe: u32) -> Span {
        let span = self.input.piece(self.stripe(), stripe);
        match self.sums_in_scratch() {
            true => scratch(self.piece, self.stripe()).nth(stripe % 2).like(span),
            false => Span { area: Area::Output, ..span },
        }
    }

    /// What the leaders do with each stripe, by which algorithm of `p2p`, and with which radix.
    fn choice(&self) -> (Collective, &'static str, u32) {
        let (nodes, radix) = (self.node.team.nodes.count(), self.shape.radix);
        let is_short = self.stripe() < LONG.min(self.shape.segment);
        match self.shape.collective {
            Barrier => (Barrier, "dissemination", radix),
            Allreduce | ReduceScatter if is_short => (Allreduce, "knomial", radix),
            Allreduce | ReduceScatter => (Allreduce, "sra_knomial", radix),
            rooted if is_short || nodes <= 3 => (rooted, "knomial", radix),
            // One stripe follows another through a binary tree, if there are enough to fill it.
            rooted if self.stripes() >= nodes.ilog2() => (rooted, "pipelined", 2),
            Bcast => (Bcast, "sag_knomial", radix),
            _ => (Reduce, "srg", radix),
        }
    }

    /// That algorithm, and the team's shape for a stripe of `length` bytes.
    fn among_leaders(&self, length: usize) -> Option<(&'static Algorithm, Shape<'a>)> {
        let (collective, name, radix) = self.choice();
        let unit = if collective.reduces() { self.shape.unit } else { 1 };
        let (count, segment) = (length.checked_div(unit).unwrap_or(0), length);
        let shape = Shape { collective, count, unit, radix, segment, ..*self.shape };
        collective.algorithm(Provider::P2p, name).map(|algorithm| (algorithm, shape))
    }

    /// Reduces `own` and what the children have, into this rank's slot or at the leader into `sum`.
    fn climb(&self, step: &mut dyn Actions, own: Span, sum: Span) {
        let node = &self.node;
        let to = if node.leads() { sum } else { node.slot(node.position, own.length) };
        let mut partial = own;
        for (child, _) in node.children() {
            match self.shape.collective.reduces() {
                true => step.reduce(partial, node.slot(child, own.length), to),
                false => step.copy(node.slot(child, 0), Span::NOTHING),
            }
            partial = to;
        }
        if partial != to {
            step.copy(own, to);
        }
        if let Some((parent, _)) = node.parent() {
            node.publish(step, [parent]);
        }
    }

    /// In round `level` each group of that level has its sum in shares, one with each of its ranks. They publish those, and
    /// the ranks of the group above each reduce a share of theirs. In the last round the leader collects the node's.
    fn split(&self, step: &mut dyn Actions, own: Span, sum: Span, level: u32) {
        let (node, is_last) = (&self.node, level == self.node.hierarchy.depth());
        if node.hierarchy.depth() == 0 {
            return step.copy(own, sum);
        }
        let grain = whole(self.shape, self.piece.div_ceil(GRAINS).max(self.shape.unit));
        let shares = |group| Shares::new(group, own.length, grain);
        let part = |span: Span, bytes: &Range<usize>| span.part(bytes.start, bytes.len());
        let (partial, slot) = (scratch(0, own.length), |holder| node.slot(holder, own.length));
        let ours = shares(node.hierarchy.group(level, node.position));
        let above = shares(match is_last {
            true => node.head..node.head + 1,
            false => node.hierarchy.group(level + 1, node.position),
        });
        let held = ours.of(node.position);
        // An empty piece has one holder in each group all the same, so that its ranks hear of each other.
        if let Some(bytes) = &held {
            step.copy(
                part(if level == 0 { own } else { partial }, bytes),
                part(slot(node.position), bytes),
            );
            node.publish(step, above.holders(bytes.clone()).map(|holder| holder.0));
        }
        let Some(wanted) = above.of(node.position) else { return };
        if is_last {
            return ours.holders(wanted).for_each(|(holder, bytes)| {
                step.copy(part(slot(holder), &bytes), part(sum, &bytes));
            });
        }
        for (group, number) in node.hierarchy.parts(level + 1, node.position).zip(0..) {
            for (holder, bytes) in shares(group).holders(wanted.clone()) {
                let (theirs, to) = (part(slot(holder), &bytes), part(partial, &bytes));
                if number == 0 { step.copy(theirs, to) } else { step.reduce(to, theirs, to) }
            }
        }
    }
}

/// How a group's ranks hold a piece: equal runs of whole grains, from its first rank on.
#[derive(Clone, Copy)]
struct Shares {
    first: u32,
    each: usize,
    length: usize,
}

impl Shares {
    fn new(group: Range<u32>, length: usize, grain: usize) -> Shares {
        let each = length.div_ceil(grain).div_ceil(group.len()).max(1) * grain;
        Shares { first: group.start, each, length }
    }

    /// The bytes that the rank at `position` holds, if it is a holder.
    fn of(self, position: u32) -> Option<Range<usize>> {
        let start = position.checked_sub(self.first)? as usize * self.each;
        (start < self.length.max(1)).then(|| start..self.length.min(start + self.each))
    }

    /// The position of each rank that holds any of `bytes`, and which.
    fn holders(self, bytes: Range<usize>) -> impl Iterator<Item = (u32, Range<usize>)> {
        (bytes.start / self.each..bytes.end.div_ceil(self.each).max(1)).map(move |share| {
            let start = share * self.each;
            (self.first + share as u32, bytes.start.max(start)..bytes.end.min(start + self.each))
        })
    }
}
