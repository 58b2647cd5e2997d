//! Runs each hot path in `counted` on rank 0 of two, for callgrind to count, and prints its name each time.
//! Rank 1 does its part early, so that rank 0 never has to wait.

use sinew::{Job, Op, Result, Team};
use std::time::Duration;

type Step<'a> = &'a mut dyn FnMut() -> Result<()>;

#[inline(never)]
#[unsafe(no_mangle)]
fn counted(step: Step<'_>) -> Result<()> {
    step()
}

/// Rank 1 takes its step before rank 0's, or if it `follows`, after.
fn path(world: &Team, name: &str, follows: bool, step: Step<'_>) -> Result<()> {
    for _ in 0..15 {
        world.barrier()?;
        std::thread::sleep(Duration::from_millis(if world.rank() == 0 {
            8
        } else {
            16 * u64::from(follows)
        }));
        if world.rank() == 0 {
            counted(step).map(|()| println!("{name}"))?;
        } else {
            step()?;
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let job = Job::join()?;
    let (world, data, mut room) = (job.world(), [1u8; 16 << 10], [0u8; 16 << 10]);
    let (me, other) = (world.rank(), 1 - world.rank());
    for size in [8, 1024, 8192] {
        for (name, sender) in [("send", 0), ("recv", 1)] {
            path(&world, &format!("{name}-{size}"), sender == 0, &mut || match me == sender {
                true => world.send(other, 1, &data[..size]),
                false => world.recv(other, 1, &mut room).map(drop),
            })?;
        }
    }
    for (name, sender) in [("stream-send", 0), ("stream-recv", 1)] {
        path(&world, name, sender == 0, &mut || {
            world.scope(|scope| {
                room.chunks_mut(8).take(32).zip(0..).try_for_each(|(room, tag)| {
                    match me == sender {
                        true => scope.send(other, tag, &data[..8]).map(drop),
                        false => scope.recv(other, 31 - tag, room).map(drop),
                    }
                })
            })
        })?;
    }
    path(&world, "barrier", false, &mut || world.barrier())?;
    path(&world, "allreduce", false, &mut || world.allreduce(&[1f32; 2], &mut [0.0; 2], Op::Sum))?;
    path(&world, "bcast", false, &mut || world.bcast(1, &mut room[..8]))?;
    path(&world, "allgather", false, &mut || world.allgather(&data[..8], &mut room[..16]))?;
    path(&world, "alltoall", false, &mut || world.alltoall(&data[..16], &mut room[..16]))
}
