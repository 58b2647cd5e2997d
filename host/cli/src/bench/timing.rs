//! How a figure is taken.

use sinew::{Op, Result, Team};
use std::time::Instant;

const BATCHES: usize = 7;
const FULL_BATCH: f64 = 0.01;
const BRIEF_BATCH: f64 = 0.0007;
const SETTLING: u64 = 8;

/// What a test runs on. Its buffers have just the length that it needs.
pub struct Setup<'a> {
    pub team: &'a Team,
    pub clock: &'a mut Clock,
    pub outgoing: &'a mut [u8],
    pub incoming: &'a mut [u8],
}

/// The seconds of one operation, and whether this rank's data was right.
pub type Measured = (f64, bool);

#[derive(Clone, Copy)]
pub enum Clock {
    /// The median of several batches.
    Full,
    /// One short batch, for a caller that takes many. It holds the steps that fill one, or 0 at first.
    Brief(u64),
    /// The same, after several that are not timed, in which a measured choice follows the change of traffic.
    Settled(u64),
}

impl Clock {
    /// The seconds that one `step` takes on the slowest rank.
    pub fn time(&mut self, team: &Team, mut step: impl FnMut() -> Result<()>) -> Result<f64> {
        self.batches(&mut |steps| {
            team.barrier()?;
            let start = Instant::now();
            for _ in 0..steps {
                step()?;
            }
            let mut slowest = [0.0];
            team.allreduce(&[start.elapsed().as_secs_f64()], &mut slowest, Op::Max)?;
            Ok(slowest[0])
        })
    }

    /// Only the timed loop is compiled for each test. `batch` gives the seconds of so many steps.
    pub fn batches(&mut self, batch: &mut dyn FnMut(u64) -> Result<f64>) -> Result<f64> {
        let is_settling = matches!(self, Clock::Settled(_));
        if let Clock::Brief(steps) | Clock::Settled(steps) = self {
            let filling = |each: f64| ((BRIEF_BATCH / each) as u64).clamp(2, 1 << 16);
            batch(*steps / 4 + 1)?;
            if *steps == 0 {
                *steps = filling(batch(2)? / 2.0);
            }
            if is_settling {
                batch(*steps * SETTLING)?;
            }
            let each = batch(*steps)? / *steps as f64;
            *steps = filling(each);
            return Ok(each);
        }
        batch(2)?;
        let mut steps = 1;
        while batch(steps)? < FULL_BATCH && steps < 1 << 24 {
            steps *= 2;
        }
        let times = (0..BATCHES).map(|_| Ok(batch(steps)? / steps as f64));
        times.collect::<Result<_>>().map(median)
    }
}

/// Not a number if there are no values.
pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    let upper = values.get(values.len() / 2);
    upper.map_or(f64::NAN, |upper| upper.midpoint(values[(values.len() - 1) / 2]))
}
