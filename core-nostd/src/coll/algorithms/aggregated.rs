//! Alltoall in which one leader speaks for each node, so that a pair of nodes trades one message.

use super::bruck;
use super::parts::scratch;
use super::two_level::ByNode;
use crate::coll::schedule::{Area, Span, Steps};
use crate::coll::{Shape, Tiles};

/// The leader's processor transposes the rows, and the leaders trade them in messages.
fn trade(levels: &ByNode<'_>, tiles: &Tiles<'_>, steps: &mut Steps<'_>) {
    let (nodes, me, block) = (levels.nodes.count(), levels.node, levels.shape.bytes());
    let outgoing = |to| scratch(tiles.outgoing(to).start, tiles.outgoing(to).len());
    steps.windows(0..nodes, |distance, step| {
        let (to, from) = ((me + distance) % nodes, (me + nodes - distance) % nodes);
        tiles.transpose(to, |from, to| step.copy(scratch(from, block), scratch(to, block)));
        if to == me {
            return step.copy(outgoing(me), tiles.incoming(me));
        }
        step.send(levels.leader(to), outgoing(to));
        step.receive(levels.leader(from), tiles.incoming(from));
    });
}

pub(super) fn room(shape: &Shape<'_>) -> usize {
    let led = ByNode::of(shape).filter(|levels| levels.members()[0] == shape.rank);
    led.map_or(shape.total(), |led| Tiles::dense(led.nodes, led.node, shape.bytes()).room())
}

/// The rows reach the leader in messages, and so do the results leave it.
pub(super) fn alltoall(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let Some(levels) = ByNode::of(shape) else { return };
    let tiles = Tiles::dense(levels.nodes, levels.node, shape.bytes());
    let (members, all) = (levels.members(), Area::Output.span(0, shape.total()));
    if members[0] != shape.rank {
        return steps.once(|step| {
            tiles.pack(step, shape.input(), 0);
            step.send(members[0], scratch(0, all.length));
            step.receive(members[0], all);
        });
    }
    let row = |place: u32| scratch(tiles.row(place as usize), all.length);
    steps.windows(0..members.len() as u32, |place, step| match place {
        0 => tiles.pack(step, shape.input(), tiles.row(0)),
        _ => step.receive(members[place as usize], row(place)),
    });
    trade(&levels, &tiles, steps);
    steps.windows(1..members.len() as u32, |place, step| {
        tiles.unpack(step, place as usize, row(place));
        step.send(members[place as usize], row(place));
    });
    steps.once(|step| tiles.unpack(step, 0, all));
}

pub(super) fn shared_room(shape: &Shape<'_>) -> usize {
    shape.nodes.map_or(0, |nodes| Tiles::padded(nodes, nodes.of(shape.rank), shape.bytes()).room())
}

/// The ranks of a node have one scratch between them, and the leader hands the trading over to its card.
///
/// A rank writes its row only when its leader has begun the call, and a card writes only when all
/// leaders have their rows. So nothing is overwritten that an earlier call may still read, however that ended.
pub(super) fn shared(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let Some(levels) = ByNode::of(shape) else { return };
    let tiles = Tiles::padded(levels.nodes, levels.node, shape.bytes());
    let (members, ranks) = (levels.members(), levels.members().len() as u32);
    let place = members.partition_point(|&rank| rank < shape.rank);
    let signal = |steps: &mut Steps<'_>| match place {
        0 => steps.windows(1..ranks, |to, step| step.send(members[to as usize], Span::NOTHING)),
        _ => steps.once(|step| step.receive(members[0], Span::NOTHING)),
    };
    signal(steps);
    steps.once(|step| tiles.pack(step, shape.input(), tiles.row(place)));
    // A block says that the row is ready, and shows that both ranks have the same length.
    if place > 0 {
        steps.once(|step| step.send(members[0], shape.outgoing(0)));
    } else {
        let room = scratch(tiles.outgoing(0).start, shape.bytes());
        steps.windows(1..ranks, |from, step| step.receive(members[from as usize], room.nth(from)));
        levels.between(steps, bruck::barrier);
        steps.hand_over(|steps| trade(&levels, &tiles, steps));
    }
    signal(steps);
    steps.once(|step| tiles.unpack(step, place, shape.output()));
}
