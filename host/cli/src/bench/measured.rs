//! `sinew info measured`: gives a job some traffic, and shows what it has made of it.

use super::memory::{Kind, Memory};
use super::test::Test;
use super::timing::{Clock, Setup};
use crate::failure::Result;
use crate::output::{Format, print, render};
use crate::ranks::Ranks;
use sinew::Collective::{Allreduce, Bcast};
use sinew::Topic;

const TESTS: [Test; 3] = [Test::Echo, Test::Team(Allreduce), Test::Team(Bcast)];
const SIZES: [usize; 5] = [4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20];
const ROUNDS: usize = 6;

pub fn main(format: Format) -> Result {
    Ranks::default().each(|job| {
        let (team, memory) = (&job.world(), &mut Memory::new(job, Kind::Heap, 1 << 20)?);
        for (test, size) in TESTS.into_iter().flat_map(|test| SIZES.map(|size| (test, size))) {
            let clock = &mut Clock::Settled(0);
            for _ in 0..if team.size() > 1 { ROUNDS } else { 0 } {
                let [outgoing, incoming] = test.buffers(team, size, memory);
                test.verify(
                    team,
                    size,
                    test.measure(Setup { team, clock, outgoing, incoming }, size)?,
                )?;
            }
        }
        if team.rank() == 0 {
            print(render(job.report(Topic::Measured), format))?;
        }
        Ok(())
    })
}
