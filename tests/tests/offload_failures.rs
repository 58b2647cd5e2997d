//! The `mcast` and `mlx5` providers when ranks overlap their calls, disagree, give up or die.

use sinew::{Builder, Error, Job, Plan, Team};
use sinew_tests::{Model, announce, await_event, die, is_on_model, ranks};

/// Ranks 0 and 2 are a node, and ranks 1 and 3 another. Rank 4 is alone.
fn on_three_nodes() -> Builder {
    let rank: usize = std::env::var("SINEW_RANK").unwrap().parse().unwrap();
    let builder = Job::builder().set("NODE", if rank < 4 { rank % 2 } else { 2 }).set("MCAST", "y");
    builder
        .set("MCAST_DEPTH", 24)
        .set("COLL_MLX5_TUNE", if is_on_model() { "alltoall:inf" } else { "" })
}

fn block(rank: usize, round: usize, length: usize) -> Vec<u8> {
    (0..length).map(|at| (at % 251 + 7 * rank + round) as u8).collect()
}

fn all(world: &Team, round: usize, length: usize) -> Vec<u8> {
    (0..world.size()).flat_map(|rank| block(rank, round, length)).collect()
}

/// One call of each kind, which must all be right.
fn assert_sound(world: &Team) -> sinew::Result<()> {
    let (mut gathered, mut traded) = (vec![0; 5 * 40_000], [0; 5]);
    world.allgather(&block(world.rank(), 1, 40_000), &mut gathered)?;
    world.alltoall(&[0, 1, 2, 3, 4].map(|to| 10 * world.rank() + to), &mut traded)?;
    assert!(
        gathered == all(world, 1, 40_000)
            && traded == [0, 10, 20, 30, 40].map(|from| from + world.rank())
    );
    Ok(())
}

fn overlap(job: &Job, world: &Team) -> sinew::Result<()> {
    let (other, rank, length) =
        (world.duplicate()?, world.rank(), |round: usize| [30_000, 17, 0][round % 3]);
    let inputs = Vec::from_iter(
        (0..24).map(|round| (block(rank, round, length(round)), [(10 * round + rank) as u16; 5])),
    );
    let mut outputs = Vec::from_iter((0..24).map(|round| (vec![0; 5 * length(round)], [0; 5])));
    world.scope(|scope| {
        for (round, (input, output)) in inputs.iter().zip(&mut outputs).enumerate() {
            let team = if round % 4 == 0 { &other } else { world };
            scope.collective(team, &Plan::allgather(), &input.0, &mut output.0).map(drop)?;
            scope.collective(team, &Plan::alltoall(), &input.1, &mut output.1).map(drop)?;
        }
        Ok(())
    })?;
    for (round, (gathered, traded)) in outputs.iter_mut().enumerate() {
        assert!(
            *gathered == all(world, round, length(round))
                && *traded == [0, 1, 2, 3, 4].map(|from| 10 * round as u16 + from)
        );
        gathered.fill(0);
    }
    // No packet that was late, and no receive that was left, may touch them now.
    assert_sound(world)?;
    assert!(outputs.iter().all(|output| output.0.iter().all(|&byte| byte == 0)));
    let counters = job.worker().counters();
    let cast = counters.iter().find(|counters| counters.lane == "mcast");
    let own = 40_000 + 8 * (30_000 + 17);
    assert_eq!(
        cast.map_or(0, |cast| cast.bytes_sent),
        own * [2, 2, 0, 0, 1][rank],
        "a leader sends each block of its node once"
    );
    Ok(())
}

fn disagree_and_give_up(_: &Job, world: &Team) -> sinew::Result<()> {
    let (length, room) =
        (if world.rank() == 4 { 90_000 } else { 50_000 }, &mut vec![0u8; 5 * 90_000]);
    assert!(matches!(
        world.allgather(&block(0, 0, length), &mut room[..5 * length]),
        Err(Error::Mismatch(_))
    ));
    assert_sound(world)?;
    // The first still goes to the same provider as the others' call, and the second does not.
    for odd in [16, 200] {
        let (length, room) = (5 * if world.rank() == 2 { odd } else { 8 }, &mut [0u8; 1000]);
        let outcome = world.collective_in_place(&Plan::alltoall(), &mut room[..length]);
        assert!(matches!(outcome, Err(Error::Mismatch(_))), "{outcome:?}");
        assert_sound(world)?;
    }
    for quitter in [1, 2] {
        let (input, mut traded, mut again) = (block(0, 0, 90_000), [0u8; 5], [0u8; 5]);
        if world.rank() == quitter {
            let gave_up = world.scope(|scope| {
                scope.collective(world, &Plan::alltoall(), &[1; 5], &mut traded).map(drop)?;
                scope.collective(world, &Plan::alltoall(), &[1; 5], &mut again).map(drop)?;
                scope.collective(world, &Plan::allgather(), &input, room).map(drop)?;
                Err::<(), _>(Error::Cancelled)
            });
            assert!(gave_up.is_err());
            room.fill(0);
            announce(&format!("{quitter} gave up"));
        } else {
            await_event(&format!("{quitter} gave up"));
            // What the quitter had sent by then may be enough for the others.
            let outcomes = [
                world.alltoall(&[1; 5], &mut traded),
                world.alltoall(&[1; 5], &mut again),
                world.allgather(&input, room),
            ];
            assert!(
                outcomes.iter().all(|outcome| matches!(outcome, Ok(()) | Err(Error::Abandoned(_)))),
                "{outcomes:?}"
            );
            assert!(quitter == 2 || outcomes.iter().all(Result::is_err));
        }
        assert_sound(world)?;
        assert!(world.rank() != quitter || room.iter().all(|&byte| byte == 0));
    }
    Ok(())
}

fn lose_a_leader(_: &Job, world: &Team) -> sinew::Result<()> {
    assert_sound(world)?;
    world.barrier()?;
    if world.rank() == 4 {
        std::thread::sleep(std::time::Duration::from_millis(100));
        die();
    }
    let outcomes = [
        world.bcast(4, &mut vec![0u8; 500_000]),
        world.allgather(&[0u8], &mut [0; 5]),
        world.alltoall(&[0u8; 5], &mut [0; 5]),
    ];
    assert!(
        outcomes.iter().all(|outcome| matches!(outcome, Err(Error::PeerLost { rank: 4, .. }))),
        "{outcomes:?}"
    );
    Ok(())
}

macro_rules! on_sockets_and_the_model {
    ($($name:ident: $ranks:expr, $body:ident;)*) => {
        $(#[test]
        fn $name() {
            $ranks.run_with(on_three_nodes, $body);
        })*

        mod on_a_lossy_model {
            use super::*;

            $(#[test]
            #[ignore = "needs libibverbs, libmlx5 and librdmacm"]
            fn $name() {
                match is_on_model() {
                    true => $ranks.run_with(on_three_nodes, $body),
                    false => _ = Model::new("multicast_drop=0.1,duplicate=0.1,reorder=0.1").run("shm,rc", "TIMEOUT=5s"),
                }
            })*
        }
    };
}

on_sockets_and_the_model! {
    calls_overlap_on_two_teams_and_leave_their_buffers_alone: ranks(5), overlap;
    ranks_that_disagree_or_give_up_fail_one_call_and_no_more: ranks(5), disagree_and_give_up;
    a_dead_leader_is_named_by_all: ranks(5).losing(4), lose_a_leader;
}
