//! The test in which several threads of ranks 0 and 1 send at once, through one shared worker on each.

use super::memory::holds;
use super::timing::{Measured, Setup};
use sinew::{Endpoint, Op, Result, Shared, Team, Worker};
use std::time::Instant;

const THREADS: u64 = 4;
const WINDOW: usize = 64;
const LONGEST_OFFER: usize = 4096;

/// It also gives the lane.
pub fn exchange(Setup { team, clock, outgoing, .. }: Setup) -> Result<(Measured, String)> {
    let (endpoint, data, mut intact) = (connect(team)?, &*outgoing, true);
    let seconds = clock.batches(&mut |steps| {
        team.barrier()?;
        let start = Instant::now();
        std::thread::scope(|scope| {
            let spawn = |tag| {
                endpoint.as_ref().map(|to| scope.spawn(move || windows(to, tag, data, steps)))
            };
            for thread in Vec::from_iter((0..THREADS).filter_map(spawn)) {
                let last = thread.join().expect("no thread of the test panics")?;
                intact &= holds(&last, team.rank() ^ 1, 0);
            }
            Ok::<_, sinew::Error>(())
        })?;
        let mut slowest = [0.0];
        team.allreduce(&[start.elapsed().as_secs_f64()], &mut slowest, Op::Max)?;
        Ok(slowest[0])
    })?;
    let lane = endpoint.as_ref().map_or("none", Endpoint::lane);
    Ok(((seconds / (THREADS as f64 * WINDOW as f64), intact), lane.into()))
}

fn connect(team: &Team) -> Result<Option<Endpoint<Shared>>> {
    let Some(pair) = team.subset(&[0, 1])? else { return Ok(None) };
    let invitation = Worker::shared()?.invite()?;
    let (other, mut theirs) = (pair.rank() ^ 1, vec![0; LONGEST_OFFER]);
    pair.send(other, 0, invitation.as_bytes())?;
    let length = pair.recv(other, 0, &mut theirs)?.bytes;
    theirs.truncate(length);
    invitation.connect(&theirs).map(Some)
}

/// Returns the last message that came.
fn windows(endpoint: &Endpoint<Shared>, tag: u64, data: &[u8], count: u64) -> Result<Vec<u8>> {
    let mut room = vec![0; data.len()];
    let mut outgoing = vec![data.to_vec(); WINDOW];
    for _ in 0..count {
        let sends = Vec::from_iter(outgoing.drain(..).map(|data| endpoint.start_send(tag, data)));
        (0..WINDOW).try_for_each(|_| endpoint.recv(tag, &mut room).map(drop))?;
        for send in sends {
            let (outcome, data) = send.wait();
            outgoing.push(outcome.map(|_| data)?);
        }
    }
    Ok(room)
}
