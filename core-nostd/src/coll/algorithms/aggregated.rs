//! Alltoall in which one leader speaks for each node, so that a pair of nodes trades one message.

use super::bruck;
use super::two_level::Levels;
use crate::coll::schedule::{Actions, Area, Span, Steps};
use crate::coll::{Shape, Tiles};
use core::ops::Range;

fn scratch(range: Range<usize>) -> Span {
    Area::Scratch.span(range.start, range.len())
}

fn pack(shape: &Shape<'_>, tiles: &Tiles<'_>, row: usize, step: &mut dyn Actions) {
    tiles.pack(shape.input().area, |blocks, at| {
        step.copy(blocks, Area::Scratch.span(row + at, blocks.length))
    });
}

/// Copies the blocks for the node's rank at `place` into `all`, in rank order.
fn unpack(tiles: &Tiles<'_>, place: usize, all: Span, step: &mut dyn Actions) {
    tiles.unpack(place, all.area, |blocks, at| {
        step.copy(Area::Scratch.span(at, blocks.length), all.part(blocks.offset, blocks.length))
    });
}

/// The leader's processor transposes the rows, and the leaders trade them in messages.
fn trade(levels: &Levels<'_>, tiles: &Tiles<'_>, steps: &mut Steps<'_>) {
    let (nodes, me, block) = (levels.nodes.count(), levels.node, levels.shape.bytes());
    steps.windows(0..nodes, |distance, step| {
        let (to, from) = ((me + distance) % nodes, (me + nodes - distance) % nodes);
        tiles.transpose(to, |from, to| {
            step.copy(Area::Scratch.span(from, block), Area::Scratch.span(to, block))
        });
        if to == me {
            return step.copy(scratch(tiles.outgoing(me)), scratch(tiles.incoming(me)));
        }
        step.send(levels.leader(to), scratch(tiles.outgoing(to)));
        step.receive(levels.leader(from), scratch(tiles.incoming(from)));
    });
}

pub(super) fn room(shape: &Shape<'_>) -> usize {
    match shape.nodes.map(|nodes| (nodes, nodes.of(shape.rank))) {
        Some((nodes, node)) if nodes.members(node)[0] == shape.rank => {
            Tiles::dense(nodes, node, shape.bytes()).room()
        }
        _ => shape.total(),
    }
}

/// The rows reach the leader in messages, and so do the results leave it.
pub(super) fn alltoall(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    Levels::with(shape, |levels| {
        let (tiles, members) =
            (Tiles::dense(levels.nodes, levels.node, shape.bytes()), levels.members());
        let all = Area::Output.span(0, shape.total());
        if members[0] != shape.rank {
            return steps.once_if(true, |step| {
                pack(shape, &tiles, 0, step);
                step.send(members[0], Area::Scratch.span(0, all.length));
                step.receive(members[0], all);
            });
        }
        let row = |place: u32| Area::Scratch.span(tiles.row(place as usize), all.length);
        steps.windows(0..members.len() as u32, |place, step| match place {
            0 => pack(shape, &tiles, tiles.row(0), step),
            _ => step.receive(members[place as usize], row(place)),
        });
        trade(&levels, &tiles, steps);
        steps.windows(1..members.len() as u32, |place, step| {
            unpack(&tiles, place as usize, row(place), step);
            step.send(members[place as usize], row(place));
        });
        steps.once_if(true, |step| unpack(&tiles, 0, all, step));
    });
}

pub(super) fn shared_room(shape: &Shape<'_>) -> usize {
    shape.nodes.map_or(0, |nodes| Tiles::padded(nodes, nodes.of(shape.rank), shape.bytes()).room())
}

/// The ranks of a node have one scratch between them, and the leader hands the trading over to its card.
///
/// A rank writes its row only when its leader has begun the call, and a card writes only when all
/// leaders have their rows. So nothing is overwritten that an earlier call may still read, however that ended.
pub(super) fn shared(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    Levels::with(shape, |levels| {
        let (tiles, members) =
            (Tiles::padded(levels.nodes, levels.node, shape.bytes()), levels.members());
        let (place, others) =
            (members.partition_point(|&rank| rank < shape.rank), 1..members.len() as u32);
        let signal = |steps: &mut Steps<'_>| match place {
            0 => steps.windows(others.clone(), |place, step| {
                step.send(members[place as usize], Span::NOTHING)
            }),
            _ => steps.once_if(true, |step| step.receive(members[0], Span::NOTHING)),
        };
        signal(steps);
        steps.once_if(true, |step| pack(shape, &tiles, tiles.row(place), step));
        // A block says that the row is ready, and shows that both ranks have the same length.
        if place > 0 {
            steps.once_if(true, |step| step.send(members[0], shape.outgoing(0)));
        } else {
            let unused = Area::Scratch.span(tiles.outgoing(0).start, shape.bytes());
            steps.windows(others.clone(), |place, step| {
                step.receive(members[place as usize], unused.nth(place))
            });
            levels.between(steps, bruck::barrier);
            steps.hand_over(|steps| trade(&levels, &tiles, steps));
        }
        signal(steps);
        steps
            .once_if(true, |step| unpack(&tiles, place, Area::Output.span(0, shape.total()), step));
    });
}
