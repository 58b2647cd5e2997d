//! Gather, scatter and allgather, by levels. A stripe is the same piece of every block, so that a node's fit in a slot.
//!
//! A slot has the pieces of a subtree, by their positions. A leader's scratch has two whole stripes, each node by node.

use super::{Node, Pace, Stages, Stripes};
use crate::coll::Collective::{Allgather, Gather, Scatter};
use crate::coll::Shape;
use crate::coll::algorithms::bruck;
use crate::coll::algorithms::parts::{pieces, runs, scratch};
use crate::coll::algorithms::tree::Tree;
use crate::coll::schedule::{Actions, Span, Steps};
use core::ops::Range;

pub(in crate::coll) struct Blocks;

impl Stages for Blocks {
    type Of<'a> = Columns<'a>;
}

pub(in crate::coll) struct Columns<'a> {
    node: Node<'a>,
    shape: &'a Shape<'a>,
    /// The bytes of each block in a whole stripe.
    column: usize,
}

impl<'a> Stripes<'a> for Columns<'a> {
    fn new(node: Node<'a>) -> Self {
        let shape = node.team.shape;
        let most = (shape.segment / node.team.nodes.fullest() as usize).max(1);
        Columns { node, shape, column: shape.bytes().min(most) }
    }

    fn pace(&self) -> Pace {
        let stripes = pieces(self.shape.bytes(), self.column);
        Pace { stripes, ups: 1, downs: self.shape.size.div_ceil(self.blocks_per_round()) }
    }

    fn up(&self, stripe: u32, _: u32, step: &mut dyn Actions) {
        let (shape, node) = (self.shape, &self.node);
        if shape.collective == Scatter {
            let pairs = self.homes(stripe, 0..if shape.is_root() { shape.size } else { 0 });
            return copy_runs(
                step,
                pairs.map(|(at, home)| (home, self.gathered(stripe, at..at + 1))),
            );
        }
        let own = shape.contribution().piece(self.column, stripe);
        let (subtree, slot) = (node.subtree(), node.slot(node.position, own.length));
        let to = |position: u32| match node.leads() {
            true => self.gathered_at(stripe, position),
            false => slot.nth(position - subtree.start),
        };
        step.copy(own, to(node.position));
        for (child, below) in node.children() {
            let from = node.slot(child, own.length);
            copy_runs(step, below.zip(0..).map(|(position, at)| (from.nth(at), to(position))));
        }
        if let Some((parent, _)) = node.parent() {
            node.publish(step, [parent]);
        }
    }

    fn across(&self, stripe: u32, steps: &mut Steps<'_>) {
        let start = |node| self.node.team.nodes.start(node) as u32;
        let run = |first, end| self.gathered(stripe, start(first)..start(end));
        self.node.team.between(steps, |leaders, steps| match self.shape.collective {
            Allgather => bruck::spread(leaders, steps, false, run),
            rooted => Tree::new(leaders).walk(steps, rooted == Gather, |place, extent| {
                runs(leaders.size, leaders.at(place), extent).map(|(first, end)| run(first, end))
            }),
        });
    }

    fn down(&self, stripe: u32, round: u32, step: &mut dyn Actions) {
        let (shape, first) = (self.shape, round * self.blocks_per_round());
        let blocks = first..shape.size.min(first + self.blocks_per_round());
        let gathered = self.gathered(stripe, blocks.clone());
        let found = match shape.collective {
            Scatter => return self.deal(stripe, step),
            Gather if !shape.is_root() => return,
            Gather => gathered,
            _ => self.node.relay(step, gathered),
        };
        let pairs = self.homes(stripe, blocks);
        copy_runs(step, pairs.map(|(at, home)| (found.like(home).nth(at - first), home)));
    }

    fn slot_room(&self) -> usize {
        let blocks = match self.shape.collective {
            Allgather => self.blocks_per_round(),
            _ => self.node.team.nodes.fullest(),
        };
        blocks as usize * self.column
    }

    fn leader_room(&self) -> usize {
        self.column * self.shape.size as usize * self.pace().stripes.min(2) as usize
    }

    fn network(&self) -> &'static str {
        if self.shape.collective == Allgather { "bruck" } else { "knomial" }
    }
}

impl Columns<'_> {
    fn blocks_per_round(&self) -> u32 {
        let size = self.shape.size;
        match (self.shape.collective, self.shape.segment.checked_div(self.column)) {
            (Allgather, Some(fit)) => {
                fit.clamp(self.node.team.nodes.fullest() as usize, size as usize) as u32
            }
            _ => size,
        }
    }

    /// The pieces of the ranks that come at these places, node by node.
    fn gathered(&self, stripe: u32, places: Range<u32>) -> Span {
        let length = self.shape.output().piece(self.column, stripe).length;
        let all = scratch(0, self.column * self.shape.size as usize).nth(stripe % 2);
        all.part(places.start as usize * length, places.len() * length)
    }

    /// The piece of the rank at a position of this node.
    fn gathered_at(&self, stripe: u32, position: u32) -> Span {
        let team = &self.node.team;
        let at = team.nodes.start(team.node) as u32 + self.node.hierarchy.rank_at(position);
        self.gathered(stripe, at..at + 1)
    }

    /// Each of those places, and where its rank's piece lies in the caller's buffer of all blocks.
    fn homes(&self, stripe: u32, places: Range<u32>) -> impl Iterator<Item = (u32, Span)> {
        places.map(move |at| {
            let rank = self.node.team.nodes.ranks()[at as usize];
            let block = match self.shape.collective {
                Scatter => self.shape.outgoing(rank),
                _ => self.shape.incoming(rank),
            };
            (at, block.piece(self.column, stripe))
        })
    }

    /// Passes each subtree its pieces, and takes this rank's.
    fn deal(&self, stripe: u32, step: &mut dyn Actions) {
        let (node, room) = (&self.node, self.shape.portion().piece(self.column, stripe));
        let parent = node.parent();
        let from = |position: u32| match &parent {
            Some((parent, above)) => node.slot(*parent, room.length).nth(position - above.start),
            None => self.gathered_at(stripe, position),
        };
        if node.has_children() {
            let slot = node.slot(node.position, room.length);
            copy_runs(step, node.subtree().zip(0..).map(|(it, at)| (from(it), slot.nth(at))));
            node.publish(step, node.children().map(|child| child.0));
        }
        step.copy(from(node.position), room);
    }
}

/// Copies from the first of each pair to the second, in one go where both follow those before them.
fn copy_runs(step: &mut dyn Actions, mut pairs: impl Iterator<Item = (Span, Span)>) {
    let Some(mut run) = pairs.next() else { return };
    let follows = |run: Span, next: Span| run.offset + run.length == next.offset;
    for (from, to) in pairs {
        if follows(run.0, from) && follows(run.1, to) {
            run.0.length += from.length;
            run.1.length += to.length;
        } else {
            step.copy(run.0, run.1);
            run = (from, to);
        }
    }
    step.copy(run.0, run.1);
}
