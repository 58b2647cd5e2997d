//! Schedules in which every rank sends and receives in every step.

use super::doublings;
use crate::coll::schedule::{Area, MAX_TRANSFERS, Shape, Span, Steps};

pub(super) fn dissemination(shape: &Shape, steps: &mut Steps<'_>) {
    steps.phase(doublings(shape.size), |round, step| {
        step.send(shape.ahead(1 << round), Span::NOTHING);
        step.receive(shape.behind(1 << round), Span::NOTHING);
    });
}

/// Each round doubles the run of blocks, from its own on, that a rank holds. Blocks go straight
/// to their places, so a run that wraps around the end is two messages.
pub(super) fn allgather_bruck(shape: &Shape, steps: &mut Steps<'_>) {
    let block = shape.bytes();
    let run = |first: u32, count: u32| {
        let before_end = count.min(shape.size - first);
        let parts =
            [(first, before_end), (0, count - before_end)].into_iter().filter(|part| part.1 > 0);
        parts.map(move |(first, count)| {
            Area::Output.span(first as usize * block, count as usize * block)
        })
    };
    let home = Area::Output.span(shape.rank as usize * block, block);
    let own = if shape.in_place { home } else { Area::Input.span(0, block) };
    steps.once_if(shape.size == 1, |step| step.copy(own, home));
    steps.phase(doublings(shape.size), |round, step| {
        let distance = 1 << round;
        let count = (shape.size - distance).min(distance);
        match round {
            0 => step.send(shape.behind(1), own),
            _ => run(shape.rank, count).for_each(|data| step.send(shape.behind(distance), data)),
        }
        run(shape.ahead(distance), count)
            .for_each(|room| step.receive(shape.ahead(distance), room));
        if round == 0 {
            step.copy(own, home);
        }
    });
}

/// Sends to the ranks ahead and receives from those behind, a window of them at a time.
pub(super) fn alltoall_pairwise(shape: &Shape, steps: &mut Steps<'_>) {
    const WINDOW: u32 = MAX_TRANSFERS as u32 / 2;
    let block = |area: Area, rank: u32| area.span(rank as usize * shape.bytes(), shape.bytes());
    steps.phase((shape.size - 1).div_ceil(WINDOW).max(1), |window, step| {
        for distance in (1 + window * WINDOW..shape.size).take(WINDOW as usize) {
            step.send(shape.ahead(distance), block(Area::Input, shape.ahead(distance)));
            step.receive(shape.behind(distance), block(Area::Output, shape.behind(distance)));
        }
        if window == 0 {
            step.copy(block(Area::Input, shape.rank), block(Area::Output, shape.rank));
        }
    });
}
