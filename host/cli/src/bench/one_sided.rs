//! The tests of one-sided access and of active messages, between ranks 0 and 1.

use super::memory::{fill, holds};
use super::test::{Measured, Test};
use super::timing::Clock;
use sinew::{Atomic, Error, Job, Key, Result, Rights};
use std::cell::{Cell, RefCell};
use std::rc::Rc;

/// The others only take part in the timing.
fn partner(job: &Job) -> Option<usize> {
    1usize.checked_sub(job.world().rank())
}

pub fn access(
    job: &Job,
    test: Test,
    outgoing: &mut [u8],
    incoming: &mut [u8],
    route: &mut String,
) -> Result<Measured> {
    let (world, worker, rank) = (job.world(), job.worker(), job.world().rank());
    let (region, last) =
        (worker.allocate(outgoing.len(), Rights::all())?, outgoing.len().saturating_sub(1));
    fill(rank, outgoing, incoming);
    if test == Test::Get {
        region.write(0, outgoing)?;
    }
    let mut keys = vec![[0; Key::SIZE]; world.size()];
    world.allgather(&[region.key().to_bytes()], &mut keys)?;
    let other = partner(job).unwrap_or(rank);
    let key = Key::from_bytes(&keys[other]).map_err(|error| Error::Argument(error.to_string()))?;
    let endpoint = world.endpoint(other)?;
    let remote = endpoint.attach(key).wait()?;
    *route = format!(
        "{} {}",
        endpoint.lane(),
        if remote.is_direct() {
            "direct"
        } else if remote.is_offloaded() {
            "card"
        } else {
            "packets"
        }
    );

    let (mut round, mut intact) = (0u64, true);
    // The last byte of a put carries the round.
    let arrival = |round: u8| {
        let has_come = || {
            let mut mark = [0];
            region.read(last, &mut mark).is_err() || mark == [round]
        };
        if !(remote.is_direct() && (0..10_000).any(|_| has_come())) {
            while !has_come() && endpoint.check().is_ok() {
                if !worker.progress() && remote.is_direct() {
                    std::thread::yield_now();
                }
            }
        }
    };
    let seconds = Clock::Full.seconds_per(&world, || {
        round += 1;
        match (test, rank) {
            (Test::Put, 0 | 1) => {
                outgoing[last] = round as u8;
                (rank == 1).then(|| arrival(round as u8));
                remote.put(0, outgoing)?;
                (rank == 0).then(|| arrival(round as u8));
            }
            (Test::Get, 0) => remote.get(0, incoming)?,
            (Test::Atomic, 0) => intact &= remote.fetch(0, Atomic::Add(1u64))? == round - 1,
            _ => {}
        }
        Ok(())
    })?;
    match (test, rank) {
        (Test::Put, 0 | 1) => {
            intact = region.read(0, incoming).is_ok() && holds(&incoming[..last], other, 0)
        }
        (Test::Get, 0) => intact = holds(incoming, 1, 0),
        _ => {}
    }
    Ok(Measured { seconds: seconds / if test == Test::Put { 2.0 } else { 1.0 }, intact })
}

/// Each side copies the payload to a buffer of its own.
pub fn active(
    job: &Job,
    outgoing: &mut [u8],
    incoming: &mut [u8],
    route: &mut String,
) -> Result<Measured> {
    let (world, worker, rank) = (job.world(), job.worker(), job.world().rank());
    fill(rank, outgoing, incoming);
    let shared = Rc::new((Cell::new(0u64), RefCell::new(incoming.to_vec())));
    let theirs = shared.clone();
    worker.set_handler(0, move |message| match message.payload() {
        Some(bytes) => {
            theirs.1.borrow_mut().copy_from_slice(bytes);
            theirs.0.update(|count| count + 1);
        }
        None => {
            let theirs = theirs.clone();
            message.receive(theirs.1.take()).then(move |(_, room)| {
                theirs.1.replace(room);
                theirs.0.update(|count| count + 1);
            });
        }
    });
    let other = partner(job).unwrap_or(rank);
    let (endpoint, mut round) = (world.endpoint(other)?, 0);
    *route = format!("{} active", endpoint.lane());
    let arrival =
        |round| worker.wait_until(|| shared.0.get() == round || endpoint.check().is_err());
    let seconds = Clock::Full.seconds_per(&world, || {
        round += 1;
        match rank {
            0 => endpoint.send_active(0, &[], outgoing).map(|()| arrival(round)),
            1 => {
                arrival(round);
                endpoint.send_active(0, &[], outgoing)
            }
            _ => Ok(()),
        }
    })?;
    worker.remove_handler(0);
    Ok(Measured { seconds: seconds / 2.0, intact: rank > 1 || holds(&shared.1.borrow(), other, 0) })
}
