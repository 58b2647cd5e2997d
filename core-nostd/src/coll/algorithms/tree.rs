//! K-nomial trees: a rank's parent is its distance from the root with the lowest digit cleared.
//! Each subtree is a run of places, so blocks travel in runs and reductions keep their order.

use super::{fold, runs};
use crate::coll::Shape;
use crate::coll::schedule::{Area, Span, Steps};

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
        Tree {
            shape,
            place,
            levels,
            parent,
            extent: weight.min((shape.size - place).into()) as u32,
        }
    }

    /// The place of each child, and the extent of its subtree.
    fn children(&self, level: u32) -> impl Iterator<Item = (u32, u32)> + Clone {
        let (rest, weight) = (self.shape.size - self.place, self.shape.radix.pow(level));
        let strides = self.shape.strides(level).take_while(move |&stride| stride < rest);
        strides.map(move |stride| (self.place + stride, weight.min(rest - stride)))
    }

    /// Moves data towards the root. `parts` has the spans of the subtree at a place and of an extent.
    pub fn up<P: IntoIterator<Item = Span>>(
        &self,
        steps: &mut Steps<'_>,
        parts: impl Fn(u32, u32) -> P,
    ) {
        steps.phase(self.levels, |level, step| {
            for (child, extent) in self.children(level) {
                parts(child, extent)
                    .into_iter()
                    .for_each(|room| step.receive(self.shape.at(child), room));
            }
        });
        steps.once_if(self.place != 0, |step| {
            parts(self.place, self.extent)
                .into_iter()
                .for_each(|data| step.send(self.shape.at(self.parent), data));
        });
    }

    /// Moves data away from the root.
    pub fn down<P: IntoIterator<Item = Span>>(
        &self,
        steps: &mut Steps<'_>,
        parts: impl Fn(u32, u32) -> P,
    ) {
        steps.once_if(self.place != 0, |step| {
            parts(self.place, self.extent)
                .into_iter()
                .for_each(|room| step.receive(self.shape.at(self.parent), room));
        });
        // The farthest children have the deepest subtrees, so they go first.
        steps.phase(self.levels, |done, step| {
            for (child, extent) in self.children(self.levels - 1 - done) {
                parts(child, extent)
                    .into_iter()
                    .for_each(|data| step.send(self.shape.at(child), data));
            }
        });
    }

    /// Reduces everyone's `own` into the root's `sum`. Other ranks may use their `sum`, and all use
    /// the scratch after its first vector.
    pub fn reduce(&self, steps: &mut Steps<'_>, own: Span, sum: Span) {
        let from_child = |number: u32| Area::Scratch.span(0, own.length).nth(number);
        steps.phase(2 * self.levels, |number, step| {
            let (children, ours) = (self.children(number / 2), if number < 2 { own } else { sum });
            if number % 2 == 0 {
                return children.zip(1..).for_each(|((child, _), at)| {
                    step.receive(self.shape.at(child), from_child(at))
                });
            }
            let operands = (0..children.count() as u32 + 1)
                .map(|at| if at == 0 { ours } else { from_child(at) });
            fold(step, operands, sum, sum);
        });
        steps.once_if(self.shape.size == 1, |step| step.copy(own, sum));
        steps.once_if(self.place != 0, |step| {
            step.send(self.shape.at(self.parent), if self.levels == 0 { own } else { sum });
        });
    }

    /// Where the blocks of a subtree are: in the root's `all`, in a leaf's `own`, or else in scratch.
    fn blocks(&self, all: Span, own: Span, place: u32, extent: u32) -> impl Iterator<Item = Span> {
        let (shape, block) = (self.shape, own.length);
        runs(shape.size, shape.at(place), extent).map(move |(first, end)| {
            let length = (end - first) as usize * block;
            let into_subtree = if first < shape.rank {
                first + (shape.size - shape.rank)
            } else {
                first - shape.rank
            };
            match self.levels {
                _ if self.place == 0 => all.part(first as usize * block, length),
                0 => own,
                _ => Area::Scratch.span(into_subtree as usize * block, length),
            }
        })
    }

    /// Copies between this rank's own block and its place among those of its subtree.
    fn copy_own(&self, all: Span, own: Span, copy: impl FnMut(Span)) {
        self.blocks(all, own, self.place, 1).filter(|&home| home != own).for_each(copy);
    }
}

/// Where a rank of a reduce keeps its partial result.
pub(super) fn partial(shape: &Shape<'_>) -> Span {
    if shape.is_root() { shape.output() } else { Area::Scratch.span(0, shape.bytes()) }
}

pub(super) fn fanin(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    Tree::new(shape).up(steps, |_, _| [Span::NOTHING]);
}

pub(super) fn bcast(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    Tree::new(shape).down(steps, |_, _| [shape.output()]);
}

pub(super) fn barrier(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    fanin(shape, steps);
    bcast(shape, steps);
}

/// Only the tree of rank 0 has the ranks in order, so an operation that does not commute goes there first.
pub(super) fn reduce(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let top = if shape.commutative { shape.root } else { 0 };
    Tree::new(&Shape { root: top, ..*shape }).reduce(steps, shape.input(), partial(shape));
    steps.once_if(shape.rank == top && !shape.is_root(), |step| {
        step.send(shape.root, partial(shape))
    });
    steps.once_if(shape.rank != top && shape.is_root(), |step| step.receive(top, shape.output()));
}

/// The fewest messages, for ranks that share processors.
pub(super) fn allreduce(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    Tree::new(shape).reduce(steps, shape.input(), shape.output());
    bcast(shape, steps);
}

pub(super) fn subtree_room(shape: &Shape<'_>) -> usize {
    let tree = Tree::new(shape);
    if tree.place == 0 || tree.levels == 0 {
        0
    } else {
        shape.bytes().saturating_mul(tree.extent as usize)
    }
}

pub(super) fn gather(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let (tree, all, own) = (Tree::new(shape), shape.incoming(0), shape.contribution());
    steps.once_if(true, |step| tree.copy_own(all, own, |home| step.copy(own, home)));
    tree.up(steps, |place, extent| tree.blocks(all, own, place, extent));
}

pub(super) fn scatter(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let (tree, all, own) = (Tree::new(shape), shape.outgoing(0), shape.portion());
    tree.down(steps, |place, extent| tree.blocks(all, own, place, extent));
    steps.once_if(true, |step| tree.copy_own(all, own, |home| step.copy(home, own)));
}

pub(super) fn allgather(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let tree = Tree::new(shape);
    let run = |first, count: u32| [shape.incoming(first).part(0, count as usize * shape.bytes())];
    steps.once_if(true, |step| step.copy(shape.contribution(), shape.incoming(shape.rank)));
    tree.up(steps, run);
    tree.down(steps, |_, _| run(0, shape.size));
}
