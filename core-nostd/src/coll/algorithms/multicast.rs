//! What a team does around a multicast among its leaders, which are the lowest rank of each node.

use super::tree::{self, Tree};
use super::two_level::{self, Levels};
use crate::coll::Shape;
use crate::coll::schedule::{Area, Steps};

pub(super) fn bcast(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let Some(root_node) = shape.nodes.map(|nodes| nodes.of(shape.root)) else { return };
    Levels::with(shape, |levels| {
        if levels.node == root_node {
            levels.within(steps, tree::bcast);
        }
    });
    let led = Shape { root: shape.nodes.map_or(0, |nodes| nodes.members(root_node)[0]), ..*shape };
    Levels::with(&led, |levels| {
        if levels.members()[0] == shape.rank {
            steps.hand_over(|steps| two_level::bcast_between(&levels, steps));
        }
        if levels.node != root_node {
            levels.within(steps, tree::bcast);
        }
    });
}

pub(super) fn allgather(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    Levels::with(shape, |levels| {
        let members = levels.members();
        if members[0] != shape.rank {
            steps.once_if(true, |step| step.send(members[0], shape.contribution()));
        } else {
            steps.windows(0..members.len() as u32, |place, step| match members[place as usize] {
                rank if place == 0 => step.copy(shape.contribution(), shape.incoming(rank)),
                rank => step.receive(rank, shape.incoming(rank)),
            });
            steps.hand_over(|steps| {
                steps.once_if(true, |step| {
                    let gathered = members.iter().zip(levels.nodes.start(levels.node)..);
                    gathered.for_each(|(&rank, at)| {
                        step.copy(shape.incoming(rank), levels.gathered(at, at + 1))
                    });
                });
                two_level::allgather_between(&levels, steps);
                two_level::sort(&levels, steps);
            });
        }
        levels.within(steps, |node, steps| {
            Tree::new(node).down(steps, |_, _| [Area::Output.span(0, shape.total())])
        });
    });
}
