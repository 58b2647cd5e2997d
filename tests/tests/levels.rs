//! Collectives by levels, on pretend nodes with caches and sockets, and the pool of team segments.

use sinew::{Builder, Collective, Error, Fault, Job, Op, Plan, Reduction, Team};
use sinew_tests::{announce, assert_lost, await_event, die, eventually, finish, holdings, ranks};
use sinew_tests::{shared_file, sinew};
use std::time::Duration;

/// On one node, and on several, with each of the two ways to reduce.
const SHAPES: &[&str] = &[
    "TEST_NODES=1 SINEW_TOPOLOGY=2x2x2 SINEW_COLL_LAYERS=hier",
    "TEST_NODES=2 SINEW_TOPOLOGY=2x1x2 SINEW_COLL_TUNE=@levels#reduce,allreduce:@levels_split",
    "TEST_NODES=3",
];

/// Ranks are dealt to the nodes in turn.
fn dealt() -> Builder {
    let number = |name| std::env::var(name).unwrap().parse::<usize>().unwrap();
    Job::builder().set("NODE", number("SINEW_RANK") % number("TEST_NODES"))
}

fn sums_right(team: &Team, count: usize) -> sinew::Result<()> {
    let mut data = vec![team.rank() as u32 + 1; count];
    team.collective_in_place(&Plan::allreduce(Op::Sum), &mut data)?;
    assert!(data == vec![(team.size() * (team.size() + 1) / 2) as u32; count]);
    Ok(())
}

#[test]
fn the_trace_names_the_provider_of_each_level() {
    let mut check = sinew(
        "check -n 15 --nodes 2 -c barrier,bcast,allreduce -t world -d int32 -o sum -m 8:8 --modes blocking",
    );
    let trace =
        finish(check.env("SINEW_TOPOLOGY", "2x2x2").env("SINEW_COLL_TRACE", "y")).expect(0).err;
    for (collective, network) in
        [("barrier", "dissemination"), ("bcast", "knomial"), ("allreduce", "knomial")]
    {
        let line = trace.lines().find(|line| line.contains(&format!("] {collective} "))).unwrap();
        let levels = format!("cache: shm, socket: shm, node: shm, network: p2p {network})");
        assert!(line.contains("on 15 ranks: shm levels (") && line.ends_with(&levels), "{line}");
    }
}

#[test]
#[ignore = "takes long"]
fn check_passes_on_uneven_shapes() {
    for (job, topology, settings) in [
        ("-n 23 --nodes 2", "2x3x2", ""),
        ("-n 11 --nodes 4", "1x2x1", "@levels#reduce,allreduce,reduce_scatter:@levels_split"),
        ("-n 19", "1x1x32", "@levels"),
    ] {
        let calls = "barrier,fanin,fanout,bcast,reduce,allreduce,gather,scatter,allgather,allgatherv,reduce_scatter";
        let mut check = sinew(&format!(
            "check {job} -c {calls} -t world,reverse -d int32 -o sum --modes blocking"
        ));
        check
            .env("SINEW_TOPOLOGY", topology)
            .env("SINEW_COLL_TUNE", settings)
            .env("SINEW_COLL_TRACE", "y");
        finish(&mut check).expect(0).says("passed, 0 failed").says("ranks: shm levels");
    }
}

/// A slot that was written too early would give a reader a later call's data.
#[test]
fn a_root_that_runs_ahead_waits_for_its_slow_readers() {
    ranks(8).under(SHAPES).run_with(dealt, |_, world| {
        assert!(world.algorithm(Collective::Bcast, 8)?.starts_with("shm levels"));
        for call in 0..240usize {
            let (root, count) = (call / 40 * 3 % 8, [1, 300, 30_000][call / 80]);
            if call % 40 == 0 && world.rank() == (root + 5) % 8 {
                std::thread::sleep(Duration::from_millis(30));
            }
            let mut data = vec![if world.rank() == root { call } else { 0 }; count];
            world.bcast(root, &mut data)?;
            assert!(data == vec![call; count]);
            let mut sum = vec![0; count];
            if call % 40 > 20 {
                world.reduce(root, &data, &mut sum, Op::Sum)?;
                assert!(world.rank() != root || sum == vec![8 * call; count]);
            }
            // On one node this has no levels, and any rank reads any slot.
            if call % 37 == 0 {
                world.scan(&data, &mut sum, Op::Sum)?;
                assert!(sum == vec![(world.rank() + 1) * call; count]);
            }
        }
        Ok(())
    });
}

#[test]
fn lengths_that_differ_by_whole_stripes_or_within_a_list_are_a_mismatch_on_every_node() {
    ranks(6).under(&SHAPES[1..]).run_with(dealt, |_, world| {
        let nodes: usize = std::env::var("TEST_NODES").unwrap().parse().unwrap();
        for is_odd in [world.rank() % nodes == 1, world.rank() == 5] {
            let mut data = vec![1u8; if is_odd { 4 << 20 } else { 2 << 20 }];
            let outcome = world.collective_in_place(&Plan::allreduce(Op::Sum), &mut data);
            assert!(matches!(outcome, Err(Error::Mismatch(_))), "{outcome:?}");
            let outcome = world.bcast(0, &mut data);
            assert!(!is_odd || matches!(outcome, Err(Error::Mismatch(_))), "{outcome:?}");
            let blocks = Vec::from_iter((0..6).map(|rank| 2 * rank..2 * rank + 2));
            let uneven = [&[0..1, 1..4], &blocks[2..]].concat();
            let outcome = world.collective_in_place(
                &Plan::allgatherv(if is_odd { &uneven } else { &blocks }),
                &mut data,
            );
            assert!(matches!(outcome, Err(Error::Mismatch(_))), "{outcome:?}");
            sums_right(world, 300_000)?;
        }
        Ok(())
    });
}

#[test]
fn a_function_that_panics_at_a_leader_fails_the_call_on_every_node() {
    ranks(6).under(SHAPES).run_with(dealt, |_, world| {
        let me = world.rank();
        for count in [1, 300_000] {
            let function = Reduction::commutative(move |left: u32, right| {
                assert_ne!(me, 0);
                left + right
            });
            let outcome =
                world.collective_in_place(&Plan::allreduce(function), &mut vec![1; count]);
            assert!(matches!(outcome, Err(Error::Abandoned(_))), "{outcome:?}");
            sums_right(world, count)?;
        }
        Ok(())
    });
}

fn all_hear_of_the_death_of(victim: usize, world: &Team) -> sinew::Result<()> {
    world.barrier()?;
    if world.rank() == victim {
        std::thread::sleep(Duration::from_millis(50));
        die();
    }
    for count in [8, 400_000] {
        let mut data = vec![1u32; count];
        let plans = [
            Plan::allreduce(Op::Sum),
            Plan::bcast(victim),
            Plan::allgather(),
            Plan::reduce_scatter(Op::Sum),
        ];
        for plan in plans {
            assert_lost(world.collective_in_place(&plan, &mut data), victim, Fault::Died);
        }
    }
    assert_lost(world.barrier(), victim, Fault::Died);
    announce(&format!("heard-{}", world.rank()));
    for other in (0..world.size()).filter(|&other| other != victim) {
        eventually("the others", || {
            // That fails once another rank has begun to shrink.
            let _ = world.try_probe(world.rank(), 0);
            shared_file(&format!("heard-{other}")).exists()
        });
    }
    sums_right(&world.shrink()?, 100_000)
}

#[test]
fn the_death_of_a_leaf_reaches_every_node() {
    ranks(8).losing(7).under(SHAPES).run_with(dealt, |_, world| all_hear_of_the_death_of(7, world));
}

#[test]
fn the_death_of_a_leader_reaches_its_node_and_the_others() {
    ranks(8).losing(0).under(SHAPES).run_with(dealt, |_, world| all_hear_of_the_death_of(0, world));
}

/// The KiB of shared memory that this process has touched, and that are still there.
fn shared_kibibytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssShmem:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

#[test]
fn thousands_of_teams_take_no_descriptors_few_mappings_and_little_memory() {
    const TEAMS: usize = 2000;
    ranks(2).run(|_, world| {
        world.duplicate()?.barrier()?;
        let (before, memory) = (holdings(), shared_kibibytes());
        let teams = (0..TEAMS).map(|_| world.duplicate()).collect::<sinew::Result<Vec<_>>>()?;
        for team in &teams {
            assert_eq!(team.algorithm(Collective::Barrier, 0)?, "shm direct");
            (0..20).try_for_each(|_| sums_right(team, 1))?;
        }
        let after = holdings();
        assert!(after[0] <= before[0] && after[2] < before[2] + 32, "{before:?} to {after:?}");
        assert!(shared_kibibytes() < memory + 16 * TEAMS, "{} KiB", shared_kibibytes());
        // The later ones have short slots.
        let with_all = shared_kibibytes();
        teams[TEAMS - 20..].iter().try_for_each(|team| team.bcast(0, &mut vec![0u8; 1 << 20]))?;
        assert!(shared_kibibytes() < with_all + 20 * 160 + 2500, "{} KiB", shared_kibibytes());

        // Their maker lets go first, and finds them unused when it next makes a team.
        let mut teams = Some(teams);
        teams.take_if(|_| world.rank() == 0);
        world.barrier()?;
        drop(teams);
        world.duplicate()?.barrier()?;
        assert!(shared_kibibytes() < memory + 3000, "{} KiB", shared_kibibytes());
        sums_right(&world.duplicate()?, 100_000)
    });
}

#[test]
fn a_segment_outlasts_its_maker_and_is_not_reused_under_a_slow_reader() {
    ranks(3).run(|_, world| {
        let (first, pair) = (world.duplicate()?, world.subset(&[0, 1])?);
        let mut data = [[7u8; 100], [0; 100], [0; 100]][world.rank()];
        if let Some(pair) = pair {
            first.bcast(0, &mut data)?;
            drop(first);
            (0..20).try_for_each(|_| sums_right(&pair.duplicate()?, 25))?;
            if world.rank() == 0 {
                std::fs::write(shared_file("process"), std::process::id().to_string()).unwrap();
                announce("done");
            }
            return Ok(());
        }
        await_event("done");
        let maker =
            format!("/proc/{}/fd/0", std::fs::read_to_string(shared_file("process")).unwrap());
        eventually("rank 0 to end", || std::fs::symlink_metadata(&maker).is_err());
        first.bcast(0, &mut data)?;
        assert_eq!(data, [7; 100]);
        Ok(())
    });
}
