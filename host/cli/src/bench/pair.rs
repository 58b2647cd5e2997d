//! The tests between ranks 0 and 1.

use super::memory::holds;
use super::timing::{Clock, Measured, Setup};
use sinew::Result;

/// An echo's payload is never already in the reader's cache, as it has just been written.
pub fn latency(Setup { team, clock, outgoing, incoming }: Setup, echo: bool) -> Result<Measured> {
    let rank = team.rank();
    let round_trip = clock.time(team, || match (rank, echo) {
        (0, false) => team.send(1, 1, outgoing).and_then(|()| team.recv(1, 1, incoming).map(drop)),
        (0, true) => team.send(1, 1, outgoing).and_then(|()| team.recv(1, 1, outgoing).map(drop)),
        (1, false) => team.recv(0, 1, incoming).and_then(|_| team.send(0, 1, outgoing)),
        (1, true) => team.recv(0, 1, incoming).and_then(|_| team.send(0, 1, incoming)),
        _ => Ok(()),
    })?;
    let (received, from) = if echo && rank == 0 { (outgoing, 0) } else { (incoming, rank ^ 1) };
    Ok((round_trip / 2.0, rank > 1 || holds(received, from, 0)))
}

/// Every receive of the window goes into the same buffer, as is usual for this test.
pub fn stream(Setup { team, clock, outgoing, incoming }: Setup) -> Result<Measured> {
    let (rank, room) = (team.rank(), &raw mut *incoming);
    let window = match clock {
        Clock::Full => 64,
        _ => ((4 << 20) / outgoing.len().max(1)).clamp(2, 64),
    };
    let all = clock.time(team, || match rank {
        0 => {
            team.scope(|scope| (0..window).try_for_each(|_| scope.send(1, 2, outgoing).map(drop)))?;
            team.recv::<u8>(1, 3, &mut []).map(drop)
        }
        1 => {
            team.scope(|scope| {
                for _ in 0..window {
                    // SAFETY: `incoming` is not touched until the scope has waited for the receives.
                    unsafe { scope.recv_raw(0, 2, room)? };
                }
                Ok(())
            })?;
            team.send::<u8>(0, 3, &[])
        }
        _ => Ok(()),
    })?;
    Ok((all / window as f64, rank != 1 || holds(incoming, 0, 0)))
}

pub fn deep_match(Setup { team, clock, .. }: Setup, depth: usize) -> Result<Measured> {
    let (mut slots, mut intact) = (vec![0u32; depth], true);
    let round = clock.time(team, || match team.rank() {
        0 => team.barrier().and_then(|()| {
            (0..depth).rev().try_for_each(|tag| team.send(1, tag as u64, &[tag as u32]))
        }),
        1 => {
            let rooms = slots.chunks_mut(1);
            team.scope(|scope| {
                for (tag, room) in rooms.enumerate() {
                    room[0] = u32::MAX;
                    scope.recv(0, tag as u64, room)?;
                }
                team.barrier()
            })?;
            intact &= slots.iter().enumerate().all(|(tag, &got)| got == tag as u32);
            Ok(())
        }
        _ => team.barrier(),
    })?;
    Ok((round / depth as f64, intact))
}
