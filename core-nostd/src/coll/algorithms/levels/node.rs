//! A rank's place in the tree of its node. A group's leader is the node's if it has that rank, and else its first.

use crate::coll::algorithms::two_level::ByNode;
use crate::coll::schedule::{Actions, Area, Span};
use crate::coll::{Hierarchy, Shape};
use core::ops::Range;

pub(in crate::coll) struct Node<'a> {
    pub team: ByNode<'a>,
    pub hierarchy: Hierarchy<'a>,
    /// The position of this rank, and that of the node's leader.
    pub position: u32,
    pub head: u32,
    /// The highest level at which this rank leads its group.
    led: u32,
}

impl<'a> Node<'a> {
    /// With no hierarchy there is no schedule: selection never lets that happen.
    pub fn of(shape: &'a Shape<'a>) -> Option<Self> {
        let (team, hierarchy) = (ByNode::of(shape)?, shape.hierarchy?);
        let position = |rank| hierarchy.position_of(team.nodes.place(rank));
        let (position, head) = (position(shape.rank), position(team.leader(team.node)));
        let mut node = Node { team, hierarchy, position, head, led: 0 };
        let leads = |&level: &u32| node.leader(hierarchy.group(level, position)) == position;
        node.led = (1..=hierarchy.depth()).take_while(leads).count() as u32;
        Some(node)
    }

    pub fn leads(&self) -> bool {
        self.position == self.head
    }

    fn leader(&self, group: Range<u32>) -> u32 {
        if group.contains(&self.head) { self.head } else { group.start }
    }

    /// The positions of this rank and of all below it.
    pub fn subtree(&self) -> Range<u32> {
        self.hierarchy.group(self.led, self.position)
    }

    /// The position of its parent, and that rank's subtree.
    pub fn parent(&self) -> Option<(u32, Range<u32>)> {
        let group = |level| self.hierarchy.group(level, self.position);
        let mut above = (self.led + 1..=self.hierarchy.depth()).map(group);
        let lowest = above.next()?;
        let parent = self.leader(lowest.clone());
        Some((
            parent,
            above.take_while(|it| self.leader(it.clone()) == parent).last().unwrap_or(lowest),
        ))
    }

    /// The position and the subtree of each child, the nearest first.
    pub fn children(&self) -> impl Iterator<Item = (u32, Range<u32>)> {
        let parts = (1..=self.led).flat_map(|level| self.hierarchy.parts(level, self.position));
        parts.filter(|part| !part.contains(&self.position)).map(|it| (self.leader(it.clone()), it))
    }

    pub fn has_children(&self) -> bool {
        self.subtree().len() > 1
    }

    /// The first `length` bytes of the slot of the rank at `position`.
    pub fn slot(&self, position: u32, length: usize) -> Span {
        Area::Slot(self.hierarchy.rank_at(position)).span(0, length)
    }

    pub fn publish(&self, step: &mut dyn Actions, positions: impl IntoIterator<Item = u32>) {
        step.publish_to(&mut positions.into_iter().map(|it| self.hierarchy.rank_at(it)));
    }

    /// Passes the leader's `data` down the tree, so that it enters each group once. Returns where this rank finds it.
    pub fn relay(&self, step: &mut dyn Actions, data: Span) -> Span {
        let source = self.parent().map_or(data, |(parent, _)| self.slot(parent, data.length));
        if !self.has_children() {
            return source;
        }
        let own = self.slot(self.position, data.length);
        step.copy(source, own);
        self.publish(step, self.children().map(|child| child.0));
        if self.leads() { data } else { own }
    }
}
