//! The tests of a whole team. Collectives that take lists are given even blocks.

use super::memory::{fill, holds};
use super::timing::{Measured, Setup};
use sinew::{Collective, Op, Result, Team};
use std::ops::Range;
use zerocopy::FromBytes;

fn blocks(team: &Team, count: usize) -> Vec<Range<usize>> {
    (0..team.size()).map(|rank| rank * count..(rank + 1) * count).collect()
}

pub fn exchange(setup: Setup, size: usize) -> Result<Measured> {
    let Setup { team, clock, outgoing: input, incoming: output } = setup;
    let (rank, ranks, list) = (team.rank(), team.size(), blocks(team, size));
    let others = || (1..ranks).map(|ahead| (rank + ahead) % ranks);
    let seconds = clock.time(team, || {
        let mut rest = &mut *output;
        team.scope(|scope| {
            for from in 0..ranks {
                if let Some(room) = rest.split_off_mut(..size).filter(|_| from != rank) {
                    scope.recv(from, 4, room)?;
                }
            }
            others().try_for_each(|to| scope.send(to, 4, &input[list[to].clone()]).map(drop))
        })
    })?;
    Ok((seconds, others().all(|from| holds(&output[list[from].clone()], from, rank * size))))
}

/// A collective that has a root is called with each in turn.
fn roots(team: &Team, collective: Collective) -> usize {
    if collective.has_root() { team.size() } else { 1 }
}

pub fn movement(setup: Setup, collective: Collective, size: usize) -> Result<Measured> {
    let Setup { team, clock, outgoing, incoming } = setup;
    let (rank, ranks, list) = (team.rank(), team.size(), blocks(team, size));
    let input = if collective.scatters() { outgoing } else { &mut outgoing[..size] };
    let output = if collective.gathers() { incoming } else { &mut incoming[..size] };
    fill(rank, input, output);
    let mut call = |root| match collective {
        Collective::Barrier => team.barrier(),
        Collective::Fanin => team.fanin(root),
        Collective::Fanout => team.fanout(root),
        Collective::Bcast => {
            team.bcast(root, if root == rank { &mut *input } else { &mut *output })
        }
        Collective::Gather => team.gather(root, input, output),
        Collective::Gatherv => team.gatherv(root, input, output, &list),
        Collective::Scatter => team.scatter(root, input, output),
        Collective::Scatterv => team.scatterv(root, input, &list, output),
        Collective::Allgather => team.allgather(input, output),
        Collective::Allgatherv => team.allgatherv(input, output, &list),
        Collective::Alltoall => team.alltoall(input, output),
        _ => team.alltoallv(input, &list, output, &list),
    };
    let roots = roots(team, collective);
    let seconds = clock.time(team, || (0..roots).try_for_each(&mut call))? / roots as f64;
    let from = if collective.scatters() { rank * size } else { 0 };
    let intact = match collective {
        _ if collective.gathers() => {
            list.into_iter().zip(0..).all(|(block, sender)| holds(&output[block], sender, from))
        }
        Collective::Bcast => {
            (0..ranks).rfind(|&root| root != rank).is_none_or(|root| holds(output, root, 0))
        }
        _ => holds(output, ranks - 1, from),
    };
    Ok((seconds, intact))
}

pub fn reduction(setup: Setup, collective: Collective, size: usize) -> Result<Measured> {
    let Setup { team, clock, outgoing, incoming } = setup;
    let floats = |bytes| <[f32]>::mut_from_prefix(bytes).expect("it is aligned to a page").0;
    let count = size / size_of::<f32>();
    let (rank, list) = (team.rank(), blocks(team, count));
    let (length, from) =
        if collective.scatters() { (count * team.size(), count * rank) } else { (count, 0) };
    let (input, output) = (&mut floats(outgoing)[..length], &mut floats(incoming)[..count]);
    for (at, value) in input.iter_mut().enumerate() {
        *value = (rank + at % 64) as f32;
    }
    output.fill(-1.0);
    let mut call = |root| match collective {
        Collective::Reduce => team.reduce(root, input, output, Op::Sum),
        Collective::Allreduce => team.allreduce(input, output, Op::Sum),
        Collective::ReduceScatter => team.reduce_scatter(input, output, Op::Sum),
        Collective::ReduceScatterv => team.reduce_scatterv(input, &list, output, Op::Sum),
        Collective::Scan => team.scan(input, output, Op::Sum),
        _ => team.exscan(input, output, Op::Sum),
    };
    let roots = roots(team, collective);
    let seconds = clock.time(team, || (0..roots).try_for_each(&mut call))? / roots as f64;
    let summed = match collective {
        Collective::Scan => rank + 1,
        Collective::Exscan => rank,
        _ => team.size(),
    };
    let sum = |at: usize| {
        summed.checked_sub(1).map_or(-1.0, |last| (summed * last / 2 + summed * (at % 64)) as f32)
    };
    Ok((seconds, output.iter().zip(from..).all(|(&value, at)| value == sum(at))))
}
