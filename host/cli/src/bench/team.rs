//! The tests of collectives.

use super::Measured;
use super::memory::{fill, holds};
use super::timing::seconds_per;
use sinew::{Op, Result, Team};
use zerocopy::FromBytes;

pub fn barrier(team: &Team) -> Result<Measured> {
    Ok(Measured { seconds: seconds_per(team, || team.barrier())?, intact: true })
}

fn floats(bytes: &mut [u8]) -> &mut [f32] {
    <[f32]>::mut_from_prefix(bytes)
        .map(|(floats, _)| floats)
        .expect("the buffers are aligned to a page")
}

pub fn allreduce(team: &Team, outgoing: &mut [u8], incoming: &mut [u8]) -> Result<Measured> {
    let (input, output, ranks) = (floats(outgoing), floats(incoming), team.size());
    input.iter_mut().enumerate().for_each(|(at, value)| *value = (team.rank() + at % 64) as f32);
    output.fill(-1.0);
    let seconds = seconds_per(team, || team.allreduce(input, output, Op::Sum))?;
    let sum = |at: usize| (ranks * (ranks - 1) / 2 + ranks * (at % 64)) as f32;
    Ok(Measured { seconds, intact: output.iter().enumerate().all(|(at, &value)| value == sum(at)) })
}

pub fn bcast(team: &Team, outgoing: &mut [u8], incoming: &mut [u8]) -> Result<Measured> {
    let (rank, ranks) = (team.rank(), team.size());
    fill(rank, outgoing, incoming);
    let round = seconds_per(team, || {
        (0..ranks).try_for_each(|root| {
            team.bcast(root, if root == rank { &mut *outgoing } else { &mut *incoming })
        })
    })?;
    let last_other_root = (0..ranks).rfind(|&root| root != rank);
    Ok(Measured {
        seconds: round / ranks as f64,
        intact: last_other_root.is_none_or(|root| holds(incoming, root, 0)),
    })
}

/// Whether each rank's block of `blocks` is its pattern from position `from` on.
fn has_all_blocks(team: &Team, blocks: &[u8], from: usize) -> bool {
    let block = blocks.len() / team.size();
    (0..team.size()).all(|rank| holds(&blocks[rank * block..][..block], rank, from))
}

pub fn allgather(team: &Team, outgoing: &mut [u8], incoming: &mut [u8]) -> Result<Measured> {
    fill(team.rank(), outgoing, incoming);
    let seconds = seconds_per(team, || team.allgather(outgoing, incoming))?;
    Ok(Measured { seconds, intact: has_all_blocks(team, incoming, 0) })
}

pub fn alltoall(team: &Team, outgoing: &mut [u8], incoming: &mut [u8]) -> Result<Measured> {
    fill(team.rank(), outgoing, incoming);
    let seconds = seconds_per(team, || team.alltoall(outgoing, incoming))?;
    Ok(Measured {
        seconds,
        intact: has_all_blocks(team, incoming, team.rank() * incoming.len() / team.size()),
    })
}
