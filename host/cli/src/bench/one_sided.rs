//! The tests of one-sided access and of active messages, between ranks 0 and 1.

use super::memory::holds;
use super::test::Test;
use super::timing::{Measured, Setup};
use sinew::{Atomic, Error, Key, Result, Rights, Worker};
use std::cell::{Cell, RefCell};
use std::rc::Rc;

/// Ranks above 1 only take part in the timing.
fn partner(rank: usize) -> usize {
    if rank < 2 { 1 - rank } else { rank }
}

/// Each of these also gives the lane and protocol that it used.
pub fn access(setup: Setup, worker: &Worker, test: Test) -> Result<(Measured, String)> {
    let Setup { team, clock, outgoing, incoming } = setup;
    let (rank, other, last) = (team.rank(), partner(team.rank()), outgoing.len().saturating_sub(1));
    let region = worker.allocate(outgoing.len(), Rights::all())?;
    if test == Test::Get {
        region.write(0, outgoing)?;
    }
    let mut keys = vec![[0; Key::SIZE]; team.size()];
    team.allgather(&[region.key().to_bytes()], &mut keys)?;
    let key = Key::from_bytes(&keys[other]).map_err(|error| Error::Argument(error.to_string()))?;
    let endpoint = team.endpoint(other)?;
    let remote = endpoint.attach(key).wait()?;
    let protocol = match (remote.is_direct(), remote.is_offloaded()) {
        (true, _) => "direct",
        (false, true) => "card",
        (false, false) => "packets",
    };
    let route = format!("{} {protocol}", endpoint.lane());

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
    let seconds = clock.time(team, || {
        round += 1;
        match (test, rank) {
            (Test::Put, 0 | 1) => {
                outgoing[last] = round as u8;
                if rank == 1 {
                    arrival(round as u8);
                }
                remote.put(0, outgoing)?;
                if rank == 0 {
                    arrival(round as u8);
                }
            }
            (Test::Get, 0) => remote.get(0, incoming)?,
            (Test::Atomic, 0) => intact &= remote.fetch(0, Atomic::Add(1u64))? == round - 1,
            _ => {}
        }
        Ok(())
    })?;
    let measured = match (test, rank) {
        (Test::Put, _) => {
            region.read(0, incoming)?;
            (seconds / 2.0, rank > 1 || holds(&incoming[..last], other, 0))
        }
        (Test::Get, 0) => (seconds, holds(incoming, 1, 0)),
        _ => (seconds, intact),
    };
    Ok((measured, route))
}

/// Each side copies the payload to a buffer of its own.
pub fn active(setup: Setup, worker: &Worker) -> Result<(Measured, String)> {
    let Setup { team, clock, outgoing, incoming } = setup;
    let (rank, other) = (team.rank(), partner(team.rank()));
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
    let (endpoint, mut round) = (team.endpoint(other)?, 0);
    let route = format!("{} active", endpoint.lane());
    let arrival =
        |round| worker.wait_until(|| shared.0.get() == round || endpoint.check().is_err());
    let seconds = clock.time(team, || {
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
    Ok(((seconds / 2.0, rank > 1 || holds(&shared.1.borrow(), other, 0)), route))
}
