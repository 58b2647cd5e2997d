//! K-nomial trees: a rank's parent is its distance from the root with the lowest digit cleared.
//! Each subtree is a run of places, so blocks travel in runs and reductions keep their order.

use super::parts::{fold, runs, scratch, transfer};
use crate::coll::Shape;
use crate::coll::schedule::{Actions, Span, Steps};

/// The directions of [`Tree::walk`].
pub(super) const UP: bool = true;
pub(super) const DOWN: bool = false;

pub(super) struct Tree<'a> {
    shape: &'a Shape<'a>,
    place: u32,
    /// How many digits this rank has children in.
    levels: u32,
    /// The parent's place, and how many places this rank's subtree has.
    parent: u32,
    extent: u32,
}

impl<'a> Tree<'a> {
    pub fn new(shape: &'a Shape<'a>) -> Self {
        let (place, radix) = (shape.place(), u64::from(shape.radix));
        let (mut levels, mut weight) = (0, 1);
        while u64::from(place) % (weight * radix) == 0 && weight < shape.size.into() {
            levels += u32::from(u64::from(place) + weight < shape.size.into());
            weight *= radix;
        }
        let parent = place - (u64::from(place) % (weight * radix)) as u32;
        let extent = weight.min((shape.size - place).into()) as u32;
        Tree { shape, place, levels, parent, extent }
    }

    /// The place of each child, and the extent of its subtree.
    fn children(&self, level: u32) -> impl Iterator<Item = (u32, u32)> + Clone {
        let (rest, weight) = (self.shape.size - self.place, self.shape.radix.pow(level));
        let strides = self.shape.strides(level).take_while(move |&stride| stride < rest);
        strides.map(move |stride| (self.place + stride, weight.min(rest - stride)))
    }

    /// Moves data `up` to the root, or down from it. `parts` has the spans of the subtree at a
    /// place and of an extent.
    #[inline(always)]
    pub fn walk<P>(&self, steps: &mut Steps<'_>, up: bool, parts: impl Fn(u32, u32) -> P)
    where
        P: IntoIterator<Item = Span>,
    {
        let with_parent = |step: &mut dyn Actions| {
            for part in parts(self.place, self.extent) {
                transfer(step, up, self.shape.at(self.parent), part);
            }
        };
        steps.once_if(self.place != 0 && !up, with_parent);
        steps.phase(self.levels, |done, step| {
            // The farthest children have the deepest subtrees, so they are sent to first.
            for (child, extent) in self.children(if up { done } else { self.levels - 1 - done }) {
                for part in parts(child, extent) {
                    transfer(step, !up, self.shape.at(child), part);
                }
            }
        });
        steps.once_if(self.place != 0 && up, with_parent);
    }

    /// Reduces everyone's `own` into the root's `sum`. Other ranks may use their `sum`, and all use
    /// the scratch after its first vector.
    pub fn reduce(&self, steps: &mut Steps<'_>, own: Span, sum: Span) {
        let from_child = |number: u32| scratch(0, own.length).nth(number);
        steps.phase(2 * self.levels, |number, step| {
            let (children, ours) = (self.children(number / 2), if number < 2 { own } else { sum });
            if number % 2 == 1 {
                let operand = |at| if at == 0 { ours } else { from_child(at) };
                return fold(step, (0..children.count() as u32 + 1).map(operand), sum, sum);
            }
            for ((child, _), at) in children.zip(1..) {
                step.receive(self.shape.at(child), from_child(at));
            }
        });
        steps.once_if(self.shape.size == 1, |step| step.copy(own, sum));
        steps.once_if(self.place != 0, |step| {
            step.send(self.shape.at(self.parent), if self.levels == 0 { own } else { sum });
        });
    }
}

/// Where a rank of a reduce keeps its partial result.
pub(super) fn partial(shape: &Shape<'_>) -> Span {
    if shape.is_root() { shape.output() } else { scratch(0, shape.bytes()) }
}

pub(super) fn fanin(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    Tree::new(shape).walk(steps, UP, |_, _| [Span::NOTHING]);
}

pub(super) fn bcast(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    Tree::new(shape).walk(steps, DOWN, |_, _| [shape.output()]);
}

pub(super) fn barrier(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    fanin(shape, steps);
    bcast(shape, steps);
}

/// Only the tree of rank 0 has the ranks in order, so an operation that does not commute goes there first.
pub(super) fn reduce(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let top = if shape.commutative { shape.root } else { 0 };
    let sum = partial(shape);
    Tree::new(&Shape { root: top, ..*shape }).reduce(steps, shape.input(), sum);
    steps.once_if(shape.rank == top && !shape.is_root(), |step| step.send(shape.root, sum));
    steps.once_if(shape.rank != top && shape.is_root(), |step| step.receive(top, sum));
}

/// The fewest messages, for ranks that share processors.
pub(super) fn allreduce(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    Tree::new(shape).reduce(steps, shape.input(), shape.output());
    bcast(shape, steps);
}

pub(super) fn subtree_room(shape: &Shape<'_>) -> usize {
    let Tree { place, levels, extent, .. } = Tree::new(shape);
    if place == 0 || levels == 0 { 0 } else { shape.bytes().saturating_mul(extent as usize) }
}

/// Gather, and scatter, which is a gather backwards.
pub(super) fn rooted(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let (tree, up) = (Tree::new(shape), shape.collective.gathers());
    let own = if up { shape.contribution() } else { shape.portion() };
    // The blocks of a subtree are in the root's buffer, in a leaf's own, or else in scratch.
    let run = |(first, end): (u32, u32)| {
        let start = match tree.levels {
            _ if tree.place == 0 && up => shape.incoming(first),
            _ if tree.place == 0 => shape.outgoing(first),
            0 => own,
            _ => scratch(0, own.length).nth(Shape { rank: first, ..*shape }.behind(shape.rank)),
        };
        start.part(0, (end - first) as usize * own.length)
    };
    let home = run((shape.rank, shape.rank + 1));
    steps.once_if(up && home != own, |step| step.copy(own, home));
    tree.walk(steps, up, |place, extent| runs(shape.size, shape.at(place), extent).map(run));
    steps.once_if(!up && home != own, |step| step.copy(home, own));
}

pub(super) fn allgather(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let run = |first, count: u32| [shape.incoming(first).part(0, count as usize * shape.bytes())];
    steps.once(|step| step.copy(shape.contribution(), shape.incoming(shape.rank)));
    Tree::new(shape).walk(steps, UP, run);
    Tree::new(shape).walk(steps, DOWN, |_, _| run(0, shape.size));
}
