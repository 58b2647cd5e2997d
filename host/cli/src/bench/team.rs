//! The tests of a whole team. Collectives that take lists are given even blocks.

use super::memory::{fill, holds};
use super::test::Measured;
use super::timing::Clock;
use sinew::{Collective, Op, Result, Team};
use std::ops::Range;
use zerocopy::FromBytes;

fn blocks(team: &Team, count: usize) -> Vec<Range<usize>> {
    (0..team.size()).map(|rank| rank * count..(rank + 1) * count).collect()
}

/// The seconds for one call, with each root in turn if it has one.
fn seconds(
    team: &Team,
    clock: &mut Clock,
    collective: Collective,
    mut call: impl FnMut(usize) -> Result<()>,
) -> Result<f64> {
    let roots = if collective.has_root() { team.size() } else { 1 };
    Ok(clock.seconds_per(team, || (0..roots).try_for_each(&mut call))? / roots as f64)
}

pub fn exchange(
    team: &Team,
    clock: &mut Clock,
    size: usize,
    outgoing: &mut [u8],
    incoming: &mut [u8],
) -> Result<Measured> {
    let (rank, ranks, list) = (team.rank(), team.size(), blocks(team, size));
    let (input, output) = (&mut outgoing[..size * ranks], &mut incoming[..size * ranks]);
    fill(rank, input, output);
    let others = || (1..ranks).map(|ahead| (rank + ahead) % ranks);
    let seconds = clock.seconds_per(team, || {
        let mut rest = &mut *output;
        team.scope(|scope| {
            for from in 0..ranks {
                let room = rest.split_off_mut(..size).filter(|_| from != rank);
                room.map(|room| scope.recv(from, 4, room)).transpose()?;
            }
            others().try_for_each(|to| scope.send(to, 4, &input[list[to].clone()]).map(drop))
        })
    })?;
    Ok(Measured {
        seconds,
        intact: others().all(|from| holds(&output[list[from].clone()], from, rank * size)),
    })
}

pub fn measure(
    team: &Team,
    clock: &mut Clock,
    collective: Collective,
    size: usize,
    outgoing: &mut [u8],
    incoming: &mut [u8],
) -> Result<Measured> {
    if collective.reduces() {
        let floats = |bytes| {
            <[f32]>::mut_from_prefix(bytes)
                .map(|(floats, _)| floats)
                .expect("the buffers are aligned to a page")
        };
        return reduction(
            team,
            clock,
            collective,
            size / size_of::<f32>(),
            floats(outgoing),
            floats(incoming),
        );
    }
    let (rank, ranks, list) = (team.rank(), team.size(), blocks(team, size));
    let length = |has_blocks| if has_blocks { size * ranks } else { size };
    let (input, output) = (
        &mut outgoing[..length(collective.scatters())],
        &mut incoming[..length(collective.gathers())],
    );
    fill(rank, input, output);
    let seconds = seconds(team, clock, collective, |root| match collective {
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
    })?;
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
    Ok(Measured { seconds, intact })
}

fn reduction(
    team: &Team,
    clock: &mut Clock,
    collective: Collective,
    count: usize,
    input: &mut [f32],
    output: &mut [f32],
) -> Result<Measured> {
    let (rank, list) = (team.rank(), blocks(team, count));
    let (length, from) =
        if collective.scatters() { (count * team.size(), count * rank) } else { (count, 0) };
    let (input, output) = (&mut input[..length], &mut output[..count]);
    input.iter_mut().enumerate().for_each(|(at, value)| *value = (rank + at % 64) as f32);
    output.fill(-1.0);
    let seconds = seconds(team, clock, collective, |root| match collective {
        Collective::Reduce => team.reduce(root, input, output, Op::Sum),
        Collective::Allreduce => team.allreduce(input, output, Op::Sum),
        Collective::ReduceScatter => team.reduce_scatter(input, output, Op::Sum),
        Collective::ReduceScatterv => team.reduce_scatterv(input, &list, output, Op::Sum),
        Collective::Scan => team.scan(input, output, Op::Sum),
        _ => team.exscan(input, output, Op::Sum),
    })?;
    let summed = match collective {
        Collective::Scan => rank + 1,
        Collective::Exscan => rank,
        _ => team.size(),
    };
    let sum = |at: usize| {
        summed.checked_sub(1).map_or(-1.0, |last| (summed * last / 2 + summed * (at % 64)) as f32)
    };
    Ok(Measured { seconds, intact: output.iter().zip(from..).all(|(&value, at)| value == sum(at)) })
}
