//! How a figure is taken.

use sinew::{Op, Result, Team};
use std::time::Instant;

const BATCHES: usize = 7;
const SECONDS_PER_BATCH: f64 = 0.01;

/// The seconds that one `step` takes: the median over batches of the slowest rank's mean.
pub fn seconds_per(team: &Team, mut step: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut batch = |steps: u64| -> Result<f64> {
        team.barrier()?;
        let start = Instant::now();
        for _ in 0..steps {
            step()?;
        }
        let mut slowest = [0.0];
        team.allreduce(&[start.elapsed().as_secs_f64()], &mut slowest, Op::Max)?;
        Ok(slowest[0])
    };
    batch(2)?;
    let mut steps = 1;
    while batch(steps)? < SECONDS_PER_BATCH && steps < 1 << 24 {
        steps *= 2;
    }
    let mut times = [0.0; BATCHES];
    for time in &mut times {
        *time = batch(steps)? / steps as f64;
    }
    times.sort_by(f64::total_cmp);
    Ok(times[BATCHES / 2])
}
