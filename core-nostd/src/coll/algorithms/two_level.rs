//! Node-aware forms. One leader speaks for each node, so each byte crosses the network once for a
//! node and not once for each of its ranks.

use super::tree::{self, Tree};
use super::{bruck, cube, vectors};
use crate::coll::schedule::{Area, Span, Steps};
use crate::coll::{Nodes, Shape};

/// From this size on, the leaders split the vector among themselves.
const LONG: usize = 32 << 10;

pub(super) struct Levels<'a> {
    pub shape: &'a Shape<'a>,
    pub nodes: Nodes<'a>,
    pub node: u32,
}

impl<'a> Levels<'a> {
    /// With no nodes there is no schedule: selection never lets that happen.
    pub fn with(shape: &'a Shape<'a>, phases: impl FnOnce(Levels<'a>)) {
        if let Some(nodes) = shape.nodes {
            phases(Levels { shape, nodes, node: nodes.of(shape.rank) });
        }
    }

    fn root_node(&self) -> u32 {
        self.nodes.of(self.shape.root)
    }

    /// The root leads its node, and the lowest rank leads each other.
    pub fn leader(&self, node: u32) -> u32 {
        if node == self.root_node() { self.shape.root } else { self.nodes.members(node)[0] }
    }

    /// The ranks of this node.
    pub fn members(&self) -> &'a [u32] {
        self.nodes.members(self.node)
    }

    /// Blocks `first..end` of an allgather, as they are gathered in scratch in the order of their nodes.
    pub fn gathered(&self, first: usize, end: usize) -> Span {
        Area::Scratch.span(first * self.shape.bytes(), (end - first) * self.shape.bytes())
    }

    /// Phases of the ranks of this node, with their leader as the root.
    pub fn within(&self, steps: &mut Steps<'_>, phases: impl FnOnce(&Shape<'_>, &mut Steps<'_>)) {
        let ranks = self.members();
        let place = |rank| ranks.partition_point(|&other| other < rank) as u32;
        let (rank, root) = (place(self.shape.rank), place(self.leader(self.node)));
        let shape = Shape { rank, root, size: ranks.len() as u32, ..*self.shape };
        steps.among(&|place| ranks[place as usize], |steps| phases(&shape, steps));
    }

    /// Phases of the leaders, whose data is in place by then.
    pub fn between(&self, steps: &mut Steps<'_>, phases: impl FnOnce(&Shape<'_>, &mut Steps<'_>)) {
        let size = self.nodes.count();
        let shape =
            Shape { rank: self.node, root: self.root_node(), size, in_place: true, ..*self.shape };
        if self.leader(self.node) == self.shape.rank {
            steps.among(&|node| self.leader(node), |steps| phases(&shape, steps));
        }
    }
}

pub(super) fn barrier(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    Levels::with(shape, |levels| {
        levels.within(steps, tree::fanin);
        levels.between(steps, bruck::barrier);
        levels.within(steps, tree::bcast);
    });
}

pub(super) fn bcast_between(levels: &Levels<'_>, steps: &mut Steps<'_>) {
    levels.between(steps, if levels.shape.bytes() < LONG { tree::bcast } else { bruck::bcast });
}

pub(super) fn bcast(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    Levels::with(shape, |levels| {
        bcast_between(&levels, steps);
        levels.within(steps, tree::bcast);
    });
}

pub(super) fn reduce(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let sum = tree::partial(shape);
    Levels::with(shape, |levels| {
        levels.within(steps, |node, steps| Tree::new(node).reduce(steps, shape.input(), sum));
        levels.between(steps, |leaders, steps| Tree::new(leaders).reduce(steps, sum, sum));
    });
}

pub(super) fn room(shape: &Shape<'_>) -> usize {
    vectors(shape).max(cube::room(shape))
}

pub(super) fn allreduce(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    Levels::with(shape, |levels| {
        levels.within(steps, |node, steps| {
            Tree::new(node).reduce(steps, shape.input(), shape.output())
        });
        levels.between(steps, if shape.bytes() < LONG { cube::exchange } else { cube::allreduce });
        levels.within(steps, tree::bcast);
    });
}

pub(super) fn allgather_between(levels: &Levels<'_>, steps: &mut Steps<'_>) {
    levels.between(steps, |leaders, steps| {
        bruck::spread(&Shape { root: 0, ..*leaders }, steps, false, |first, end| {
            levels.gathered(levels.nodes.start(first), levels.nodes.start(end))
        });
    });
}

/// Copies the gathered blocks to the output.
pub(super) fn sort(levels: &Levels<'_>, steps: &mut Steps<'_>) {
    steps.once_if(true, |step| {
        for (&rank, at) in levels.nodes.ranks().iter().zip(0..) {
            step.copy(levels.gathered(at, at + 1), levels.shape.incoming(rank));
        }
    });
}

pub(super) fn allgather(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    Levels::with(shape, |levels| {
        levels.within(steps, |node, steps| {
            let at = |place: u32| levels.nodes.start(levels.node) + place as usize;
            steps.once_if(true, |step| {
                step.copy(shape.contribution(), levels.gathered(at(node.rank), at(node.rank + 1)))
            });
            Tree::new(node)
                .up(steps, |place, extent| [levels.gathered(at(place), at(place + extent))]);
        });
        allgather_between(&levels, steps);
        levels.within(steps, |node, steps| {
            Tree::new(node).down(steps, |_, _| [levels.gathered(0, shape.size as usize)])
        });
        sort(&levels, steps);
    });
}
