//! Heat spreading through a square plate whose top edge is hot: `sinew run -n 4 ./heat`.
//!
//! Each rank holds a band of rows, with a halo row on either side that mirrors its neighbour's
//! edge. The result is the same for any number of ranks.

use sinew::{Job, Op, Team};
use std::process::ExitCode;

const SIDE: usize = 64;
const TOLERANCE: f64 = 0.01;

type Row = [f64; SIDE + 2];

fn main() -> ExitCode {
    simulate()
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn simulate() -> Result<(), Box<dyn std::error::Error>> {
    let job = Job::join()?;
    let world = job.world();
    if world.size() > SIDE {
        return Err(format!("the plate has {SIDE} rows; use that many ranks at most").into());
    }
    let rows = (world.rank() + 1) * SIDE / world.size() - world.rank() * SIDE / world.size();
    let mut band = vec![[0.0; SIDE + 2]; rows + 2];
    if world.rank() == 0 {
        band[0].fill(100.0);
    }

    let (mut next, mut change, mut steps) = (band.clone(), [f64::INFINITY], 0);
    while change[0] > TOLERANCE {
        exchange_halos(&world, &mut band)?;
        world.allreduce(&[relax(&band, &mut next)], &mut change, Op::Max)?;
        std::mem::swap(&mut band, &mut next);
        steps += 1;
    }

    let mut total = [0.0];
    world.allreduce(&[band[1..=rows].iter().flatten().sum()], &mut total, Op::Sum)?;
    if world.rank() == 0 {
        println!(
            "settled after {steps} steps at a mean of {:.4} degrees",
            total[0] / (SIDE * SIDE) as f64
        );
    }
    Ok(())
}

fn exchange_halos(world: &Team, band: &mut [Row]) -> sinew::Result<()> {
    let [above, own @ .., below] = band else { return Ok(()) };
    let rank = world.rank();
    world.scope(|scope| {
        if rank > 0 {
            scope.recv(rank - 1, 0, above)?;
            scope.send(rank - 1, 0, &own[0])?;
        }
        if rank + 1 < world.size() {
            scope.recv(rank + 1, 0, below)?;
            scope.send(rank + 1, 0, &own[own.len() - 1])?;
        }
        Ok(())
    })
}

/// Sets each cell to the mean of its four neighbours, and returns the largest change.
fn relax(band: &[Row], next: &mut [Row]) -> f64 {
    let mut change = 0f64;
    for (rows, new) in band.windows(3).zip(&mut next[1..]) {
        for at in 1..=SIDE {
            new[at] = (rows[0][at] + rows[2][at] + rows[1][at - 1] + rows[1][at + 1]) / 4.0;
            change = change.max((new[at] - rows[1][at]).abs());
        }
    }
    change
}
