//! Allgatherv by levels. Each block is cut into as many parts as there are stripes, whatever its length.
//!
//! A rank's part goes straight to its node's leader, whose scratch has two stripes, each packed node by node.

use super::{Node, Pace, Stages, Stripes};
use crate::coll::Shape;
use crate::coll::algorithms::bruck;
use crate::coll::algorithms::parts::{pieces, scratch};
use crate::coll::schedule::{Actions, Area, Span, Steps};

pub(in crate::coll) struct Listed;

impl Stages for Listed {
    type Of<'a> = Parts<'a>;
}

pub(in crate::coll) struct Parts<'a> {
    node: Node<'a>,
    shape: &'a Shape<'a>,
    stripes: u32,
    /// The bytes of the first stripe, which is the longest.
    stripe: usize,
}

impl<'a> Stripes<'a> for Parts<'a> {
    fn new(node: Node<'a>) -> Self {
        let shape = node.team.shape;
        let stripes =
            pieces(shape.total(), shape.segment.saturating_mul(node.team.nodes.count() as usize));
        let parts = Parts { node, shape, stripes, stripe: 0 };
        Parts { stripe: parts.before(0, shape.size as usize), ..parts }
    }

    fn pace(&self) -> Pace {
        let longest = self.shape.longest().div_ceil(self.stripes as usize);
        let [ups, downs] = [longest, self.stripe].map(|bytes| pieces(bytes, self.shape.segment));
        Pace { stripes: self.stripes, ups, downs }
    }

    fn up(&self, stripe: u32, round: u32, step: &mut dyn Actions) {
        let (node, team) = (&self.node, &self.node.team);
        let own = self.part(self.shape.contribution(), stripe).piece(self.shape.segment, round);
        if !node.leads() {
            step.copy(own, node.slot(node.position, own.length));
            return node.publish(step, [node.head]);
        }
        let mut offset = self.before(stripe, team.nodes.start(team.node));
        for (&rank, place) in team.members().iter().zip(0..) {
            let length = self.part(self.shape.incoming(rank), stripe).length;
            let to = self.gathered(stripe, offset, length).piece(self.shape.segment, round);
            step.copy(
                if rank == self.shape.rank { own } else { Area::Slot(place).span(0, to.length) },
                to,
            );
            offset += length;
        }
    }

    fn across(&self, stripe: u32, steps: &mut Steps<'_>) {
        let start = |node| self.before(stripe, self.node.team.nodes.start(node));
        let run = |first, end| self.gathered(stripe, start(first), start(end) - start(first));
        self.node.team.between(steps, |leaders, steps| bruck::spread(leaders, steps, false, run));
    }

    fn down(&self, stripe: u32, round: u32, step: &mut dyn Actions) {
        let all = self.gathered(stripe, 0, self.before(stripe, self.shape.size as usize));
        let piece = all.piece(self.shape.segment, round);
        let (found, start) = (self.node.relay(step, piece), piece.offset - all.offset);
        // Even with nothing to take it waits for the stamp, so as to hear of any failure.
        step.copy(found.part(0, 0), Span::NOTHING);
        let mut offset = 0;
        for home in self.homes(stripe) {
            let (first, end) =
                (start.max(offset), (start + piece.length).min(offset + home.length));
            if first < end {
                step.copy(
                    found.part(first - start, end - first),
                    home.part(first - offset, end - first),
                );
            }
            offset += home.length;
        }
    }

    fn slot_room(&self) -> usize {
        self.stripe.min(self.shape.segment)
    }

    fn leader_room(&self) -> usize {
        self.stripe * self.stripes.min(2) as usize
    }

    fn network(&self) -> &'static str {
        "bruck"
    }
}

impl Parts<'_> {
    fn part(&self, block: Span, stripe: u32) -> Span {
        block.piece(block.length.div_ceil(self.stripes as usize), stripe)
    }

    /// Where each rank's part lies in the output, node by node.
    fn homes(&self, stripe: u32) -> impl Iterator<Item = Span> {
        let ranks = self.node.team.nodes.ranks().iter();
        ranks.map(move |&rank| self.part(self.shape.incoming(rank), stripe))
    }

    /// The bytes of the first so many of those.
    fn before(&self, stripe: u32, count: usize) -> usize {
        self.homes(stripe).take(count).map(|home| home.length).sum()
    }

    fn gathered(&self, stripe: u32, offset: usize, length: usize) -> Span {
        scratch(0, self.stripe).nth(stripe % 2).part(offset, length)
    }
}
