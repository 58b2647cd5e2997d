//! Node-aware forms. One leader speaks for each node, so each byte crosses the network once for a
//! node and not once for each of its ranks. The `mcast` provider hands the leaders' part over to the network.

use super::parts::{scratch, vectors};
use super::tree::{self, DOWN, Tree, UP};
use super::{bruck, cube};
use crate::coll::schedule::{Actions, Area, Span, Steps};
use crate::coll::{Nodes, Shape};

/// From this size on, the leaders split the vector among themselves.
pub(super) const LONG: usize = 32 << 10;

#[derive(Clone, Copy)]
pub(in crate::coll) struct ByNode<'a> {
    pub shape: &'a Shape<'a>,
    pub nodes: Nodes<'a>,
    pub node: u32,
}

impl<'a> ByNode<'a> {
    /// With no nodes there is no schedule: selection never lets that happen.
    pub fn of(shape: &'a Shape<'a>) -> Option<Self> {
        shape.nodes.map(|nodes| ByNode { shape, nodes, node: nodes.of(shape.rank) })
    }

    fn root_node(&self) -> u32 {
        self.nodes.of(self.shape.root)
    }

    pub fn leader(&self, node: u32) -> u32 {
        self.nodes.leader(node, self.shape.root)
    }

    /// The ranks of this node.
    pub fn members(&self) -> &'a [u32] {
        self.nodes.members(self.node)
    }

    /// Blocks `first..end` of an allgather, as they are gathered in scratch in the order of their nodes.
    fn gathered(&self, first: usize, end: usize) -> Span {
        scratch(first * self.shape.bytes(), (end - first) * self.shape.bytes())
    }

    /// Phases of the ranks of this node, with their leader as the root.
    pub fn within(&self, steps: &mut Steps<'_>, phases: impl FnOnce(&Shape<'_>, &mut Steps<'_>)) {
        let ranks = self.members();
        let [rank, root] = [self.shape.rank, self.leader(self.node)].map(|it| self.nodes.place(it));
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

    fn bcast_between(&self, steps: &mut Steps<'_>) {
        self.between(steps, if self.shape.bytes() < LONG { tree::bcast } else { bruck::bcast });
    }

    fn bcast_within(&self, steps: &mut Steps<'_>, data: Span) {
        self.within(steps, |node, steps| Tree::new(node).walk(steps, DOWN, |_, _| [data]));
    }

    fn allgather_between(&self, steps: &mut Steps<'_>) {
        let run = |first, end| self.gathered(self.nodes.start(first), self.nodes.start(end));
        self.between(steps, |leaders, steps| {
            bruck::spread(&Shape { root: 0, ..*leaders }, steps, false, run)
        });
    }

    /// Copies the gathered blocks to the output.
    fn sort(&self, step: &mut dyn Actions) {
        for (&rank, at) in self.nodes.ranks().iter().zip(0..) {
            step.copy(self.gathered(at, at + 1), self.shape.incoming(rank));
        }
    }
}

pub(super) fn barrier(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let Some(levels) = ByNode::of(shape) else { return };
    levels.within(steps, tree::fanin);
    levels.between(steps, bruck::barrier);
    levels.within(steps, tree::bcast);
}

pub(super) fn bcast(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let Some(levels) = ByNode::of(shape) else { return };
    levels.bcast_between(steps);
    levels.within(steps, tree::bcast);
}

/// The lowest rank of each node leads it, so the root's node comes first.
pub(super) fn multicast_bcast(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let Some(levels) = ByNode::of(shape) else { return };
    let led = Shape { root: levels.nodes.members(levels.root_node())[0], ..*shape };
    if levels.node == levels.root_node() {
        levels.within(steps, tree::bcast);
    }
    if levels.members()[0] == shape.rank {
        steps.hand_over(|steps| ByNode { shape: &led, ..levels }.bcast_between(steps));
    }
    if levels.node != levels.root_node() {
        levels.within(steps, tree::bcast);
    }
}

pub(super) fn reduce(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let (Some(levels), sum) = (ByNode::of(shape), tree::partial(shape)) else { return };
    levels.within(steps, |node, steps| Tree::new(node).reduce(steps, shape.input(), sum));
    levels.between(steps, |leaders, steps| Tree::new(leaders).reduce(steps, sum, sum));
}

pub(super) fn room(shape: &Shape<'_>) -> usize {
    vectors(shape).max(cube::room(shape))
}

pub(super) fn allreduce(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let (Some(levels), sum) = (ByNode::of(shape), shape.output()) else { return };
    levels.within(steps, |node, steps| Tree::new(node).reduce(steps, shape.input(), sum));
    levels.between(steps, if shape.bytes() < LONG { cube::exchange } else { cube::allreduce });
    levels.within(steps, tree::bcast);
}

pub(super) fn allgather(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let Some(levels) = ByNode::of(shape) else { return };
    let at = |place: u32| levels.nodes.start(levels.node) + place as usize;
    let run = |place, extent| levels.gathered(at(place), at(place + extent));
    levels.within(steps, |node, steps| {
        steps.once(|step| step.copy(shape.contribution(), run(node.rank, 1)));
        Tree::new(node).walk(steps, UP, |place, extent| [run(place, extent)]);
    });
    levels.allgather_between(steps);
    levels.bcast_within(steps, scratch(0, shape.total()));
    steps.once(|step| levels.sort(step));
}

pub(super) fn multicast_allgather(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let Some(levels) = ByNode::of(shape) else { return };
    let members = levels.members();
    if members[0] != shape.rank {
        steps.once(|step| step.send(members[0], shape.contribution()));
    } else {
        steps.windows(0..members.len() as u32, |place, step| match members[place as usize] {
            rank if place == 0 => step.copy(shape.contribution(), shape.incoming(rank)),
            rank => step.receive(rank, shape.incoming(rank)),
        });
        steps.hand_over(|steps| {
            steps.once(|step| {
                for (&rank, at) in members.iter().zip(levels.nodes.start(levels.node)..) {
                    step.copy(shape.incoming(rank), levels.gathered(at, at + 1));
                }
            });
            levels.allgather_between(steps);
            steps.once(|step| levels.sort(step));
        });
    }
    levels.bcast_within(steps, Area::Output.span(0, shape.total()));
}
