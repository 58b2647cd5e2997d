//! Node-aware forms. One leader speaks for each node, so each byte crosses the network once for a
//! node and not once for each of its ranks.

use super::tree::{self, Tree};
use super::{bruck, cube, vectors};
use crate::coll::schedule::{Area, Span, Steps};
use crate::coll::{Nodes, Shape};

/// From this size on, the leaders split the vector among themselves.
const LONG: usize = 32 << 10;

struct Levels<'a> {
    shape: &'a Shape<'a>,
    nodes: Nodes<'a>,
    node: u32,
}

impl<'a> Levels<'a> {
    /// With no nodes there is no schedule: selection never lets that happen.
    fn with(shape: &'a Shape<'a>, phases: impl FnOnce(Levels<'a>)) {
        if let Some(nodes) = shape.nodes {
            phases(Levels { shape, nodes, node: nodes.of(shape.rank) });
        }
    }

    fn root_node(&self) -> u32 {
        self.nodes.of(self.shape.root)
    }

    /// The root leads its node, and the lowest rank leads each other.
    fn leader(&self, node: u32) -> u32 {
        if node == self.root_node() {
            self.shape.root
        } else {
            self.nodes.ranks()[self.nodes.start(node)]
        }
    }

    /// Phases of the ranks of this node, with their leader as the root.
    fn within(&self, steps: &mut Steps<'_>, phases: impl FnOnce(&Shape<'_>, &mut Steps<'_>)) {
        let ranks =
            &self.nodes.ranks()[self.nodes.start(self.node)..self.nodes.start(self.node + 1)];
        let place = |rank| ranks.partition_point(|&other| other < rank) as u32;
        let (rank, root) = (place(self.shape.rank), place(self.leader(self.node)));
        let shape = Shape { rank, root, size: ranks.len() as u32, ..*self.shape };
        steps.among(&|place| ranks[place as usize], |steps| phases(&shape, steps));
    }

    /// Phases of the leaders, whose data is in place by then.
    fn between(&self, steps: &mut Steps<'_>, phases: impl FnOnce(&Shape<'_>, &mut Steps<'_>)) {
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

pub(super) fn bcast(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    Levels::with(shape, |levels| {
        levels.between(steps, if shape.bytes() < LONG { tree::bcast } else { bruck::bcast });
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

/// The blocks are gathered in scratch, in the order of their nodes.
pub(super) fn allgather(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let run = |first: usize, end: usize| -> Span {
        Area::Scratch.span(first * shape.bytes(), (end - first) * shape.bytes())
    };
    Levels::with(shape, |levels| {
        levels.within(steps, |node, steps| {
            let at = |place: u32| levels.nodes.start(levels.node) + place as usize;
            steps.once_if(true, |step| {
                step.copy(shape.contribution(), run(at(node.rank), at(node.rank + 1)))
            });
            Tree::new(node).up(steps, |place, extent| [run(at(place), at(place + extent))]);
        });
        levels.between(steps, |leaders, steps| {
            let leaders = Shape { root: 0, ..*leaders };
            bruck::spread(&leaders, steps, false, |first, end| {
                run(levels.nodes.start(first), levels.nodes.start(end))
            });
        });
        levels.within(steps, |node, steps| {
            Tree::new(node).down(steps, |_, _| [run(0, shape.size as usize)])
        });
        steps.once_if(true, |step| {
            levels
                .nodes
                .ranks()
                .iter()
                .zip(0..)
                .for_each(|(&rank, at)| step.copy(run(at, at + 1), shape.incoming(rank)));
        });
    });
}
