//! Collectives in flight together, persistent ones, and their bits. `sinew check` has the rest.

use sinew::{Collective, Op, Plan, Reduction};
use sinew_tests::{
    PROVIDERS, announce, await_event, eventually, finish, peak_mebibytes, ranks, sinew,
};

fn check_in_full(jobs: &[&str]) {
    for job in jobs {
        finish(&mut sinew(&format!("check {job}"))).expect(0).says("passed, 0 failed");
    }
}

#[test]
fn check_passes_in_full() {
    check_in_full(&["-n 1", "-n 2"]);
}

#[test]
#[ignore = "takes long"]
fn check_passes_in_full_on_larger_jobs() {
    check_in_full(&["-n 5", "-n 8", "-n 6 --nodes 3", "-n 7 --nodes 3"]);
}

/// Every algorithm's provider and name, once each.
fn algorithms() -> std::collections::BTreeMap<(&'static str, &'static str), Vec<&'static str>> {
    let mut all = std::collections::BTreeMap::<_, Vec<_>>::new();
    for collective in Collective::ALL {
        for algorithm in collective.algorithms() {
            all.entry((algorithm.provider().name(), algorithm.name()))
                .or_default()
                .push(collective.name());
        }
    }
    all
}

/// The trace shows that each really ran.
fn force_each(
    sizes: impl Fn(bool) -> &'static [&'static str],
    options: &str,
    settings: &[(&str, &str)],
) {
    // That provider needs a card, and has its own suite.
    for ((provider, name), collectives) in
        algorithms().into_iter().filter(|known| known.0.0 != "mlx5")
    {
        for job in sizes(provider == "shm" && !name.starts_with("levels"))
            .iter()
            .filter(|job| !matches!(name, "two_level" | "multicast") || job.contains("nodes"))
        {
            let mut check = sinew(&format!("check {job} {options} -c {}", collectives.join(",")));
            check
                .env("SINEW_COLL_TUNE", format!("{provider}:@{name}"))
                .env("SINEW_COLL_TRACE", "y");
            let trace =
                finish(check.envs(settings.iter().copied())).expect(0).says("passed, 0 failed").err;
            for collective in &collectives {
                let mut calls = trace
                    .lines()
                    .filter(|line| line.contains(&format!("] {collective} ")))
                    .peekable();
                assert!(calls.peek().is_some(), "{collective} was not traced");
                assert_eq!(
                    calls.find(|line| !line.contains(&format!("{provider} {name} (score 50"))),
                    None
                );
            }
        }
    }
}

#[test]
#[ignore = "takes long"]
fn check_passes_with_each_algorithm_forced() {
    let sizes = |shm| if shm { &["-n 2", "-n 3"][..] } else { &["-n 7 --nodes 3"] };
    force_each(
        sizes,
        "-d uint64,float32_loc -o sum,ordered,minloc -m 0:32K",
        &[("SINEW_COLL_RADIX", "3"), ("SINEW_COLL_SEGMENT", "5000")],
    );
}

#[test]
#[ignore = "takes minutes"]
fn check_passes_in_full_with_each_algorithm_forced() {
    force_each(
        |shm| if shm { &["-n 2", "-n 5", "-n 8"] } else { &["-n 2", "-n 5", "-n 7 --nodes 3"] },
        "",
        &[],
    );
}

#[test]
fn hundreds_are_in_flight_on_several_teams_and_end_in_any_order() {
    ranks(4).under(&[PROVIDERS[0], PROVIDERS[1], "SINEW_COLL_CHECK=y"]).run(|_, world| {
        let teams =
            [world.clone(), world.split(world.rank() % 2, 0)?, world.split(0, 9 - world.rank())?];
        let inputs: Vec<_> =
            (0..300).map(|call| vec![call; if call % 50 == 0 { 100_000 } else { call }]).collect();
        let mut outputs = inputs.clone();
        world.scope(|scope| {
            let mut started = Vec::new();
            // Only the calls of one team need be in the same order on every rank.
            let mut calls: Vec<_> = inputs.iter().zip(&mut outputs).enumerate().collect();
            calls.sort_by_key(|(call, _)| (call + world.rank()) % 3);
            for (call, (input, output)) in calls {
                started.push(scope.collective(
                    &teams[call % 3],
                    &Plan::allreduce(Op::Sum),
                    input,
                    output,
                )?);
            }
            world.barrier()?;
            started.into_iter().rev().step_by(2).try_for_each(|pending| pending.wait())
        })?;
        for (call, output) in outputs.iter().enumerate() {
            assert!(output.iter().all(|&sum| sum == call * teams[call % 3].size()));
        }
        Ok(())
    });
}

#[test]
fn a_collective_advances_while_its_rank_waits_for_something_else() {
    ranks(3).under(PROVIDERS).run(|_, world| {
        let mut sum = world.persistent_in_place(&Plan::allreduce(Op::Sum), vec![1u32; 1 << 20]);
        if world.rank() == 0 {
            // Starting waits for nobody.
            sum.start()?;
            assert!(
                !sum.test()
                    && sum.output().is_err()
                    && sum.input_mut().is_err()
                    && sum.start().is_err()
            );
            announce("started");
            world.recv::<u8>(2, 0, &mut [])?;
        } else {
            await_event("started");
            sum.start()?;
            eventually("the sum", || sum.test());
            world.send::<u8>(0, 0, &[])?;
        }
        let (outcome, input, output) = sum.finish();
        assert!(input.is_none() && output.iter().all(|&value| value == 3));
        outcome
    });
}

#[test]
fn a_dropped_collective_still_serves_the_others() {
    ranks(3).under(PROVIDERS).run(|job, world| {
        let team = world.duplicate()?;
        let mut input = job.buffer(1 << 19)?;
        input.fill(2u64);
        let product = Reduction::commutative(|left: u64, right| left * right);
        let mut all = team.persistent(&Plan::allreduce(product), input, job.buffer(1 << 19)?);
        all.start()?;
        if world.rank() > 0 {
            all.wait()?;
            assert!(all.output()?.iter().all(|&value| value == 8));
        }
        drop((all, team));
        world.allreduce(&[0], &mut [0], Op::Sum)
    });
}

/// A sleeper that nobody wakes naps for 100 ms.
#[test]
fn sleepers_are_woken() {
    ranks(4).run(|_, world| {
        let napped = |round: &usize| {
            let start = std::time::Instant::now();
            if round % 4 == world.rank() {
                std::thread::sleep(std::time::Duration::from_millis(3));
            }
            world.barrier().unwrap();
            start.elapsed().as_millis() >= 100
        };
        assert!((0..200).filter(napped).count() < 20);
        Ok(())
    });
}

#[test]
fn a_floating_point_allreduce_has_the_same_bits_on_every_rank_and_run() {
    let folder = tempfile::tempdir().unwrap();
    let settings = [
        "",
        "SINEW_COLL_PROVIDERS=p2p",
        "SINEW_COLL_TUNE=@ring",
        "SINEW_COLL_TUNE=allreduce:@knomial SINEW_COLL_RADIX=3",
    ];
    let variants = settings.map(|setting| {
        &*format!("{setting} BITS={}/{}", folder.path().display(), setting.len()).leak()
    });
    ranks(7).under(&[variants, variants].concat()).run(|_, world| {
        let mut rng = fastrand::Rng::with_seed(world.rank() as u64);
        let mut bits = Vec::new();
        for (count, in_place) in [(5, false), (1001, true), (300_001, world.rank() % 2 == 0)] {
            let input: Vec<f32> =
                (0..count).map(|_| rng.i32(..) as f32 / rng.u32(1..) as f32).collect();
            let mut sum = input.clone();
            std::thread::sleep(std::time::Duration::from_micros(
                u64::from(std::process::id()) % 7 * 300,
            ));
            match in_place {
                true => world.collective_in_place(&Plan::allreduce(Op::Sum), &mut sum)?,
                false => world.allreduce(&input, &mut sum, Op::Sum)?,
            }
            bits.extend(sum.iter().flat_map(|sum| sum.to_le_bytes()));
        }
        // The first rank of the first run records what all others must match.
        let record = std::env::var("BITS").unwrap();
        if world.rank() == 0 && !std::fs::exists(&record).unwrap() {
            std::fs::write(&record, &bits).unwrap();
        }
        world.barrier()?;
        assert!(std::fs::read(record).unwrap() == bits);
        Ok(())
    });
}

#[test]
fn an_element_longer_than_a_slot_is_reduced() {
    // Unoptimised code keeps many copies of an element on the stack.
    ranks(2).under(&["RUST_MIN_STACK=67108864"]).run(|_, world| {
        let join = Reduction::new(|left: [u8; 270_000], right| {
            std::array::from_fn(|at| left[at] * 3 + right[at])
        });
        let input = vec![[world.rank() as u8 + 1; 270_000]];
        let mut output = input.clone();
        world.allreduce(&input, &mut output, &join)?;
        assert!(output[0].iter().all(|&byte| byte == 5));
        Ok(())
    });
}

#[test]
#[ignore = "takes 9 GiB"]
fn counts_and_displacements_pass_32_bits() {
    ranks(2).under(PROVIDERS).run(|_, world| {
        let mut data = vec![world.rank() as u8 + 1; (1 << 32) + 9];
        world.collective_in_place(&Plan::allreduce(Op::Sum), &mut data)?;
        assert!(data.iter().all(|&sum| sum == 3));
        // Room that a schedule reserves and does not use must stay untouched.
        assert!(peak_mebibytes() < 7 << 10, "{} MiB", peak_mebibytes());
        let blocks = [(1 << 32) + 4..(1 << 32) + 6, 1..3];
        world.allgatherv(&[world.rank() as u8 + 7; 2], &mut data, &blocks)?;
        assert_eq!(
            (&data[..4], &data[(1 << 32) + 3..][..4]),
            (&[3, 8, 8, 3][..], &[3, 7, 7, 3][..])
        );
        Ok(())
    });
}

/// Rank 1 starts its own only once rank 0 has timed its polls.
#[test]
fn a_poll_costs_about_the_same_with_a_hundred_times_the_pending_collectives() {
    ranks(2).under(&[PROVIDERS[0], PROVIDERS[1], "SINEW_TLS=tcp"]).run(|_, world| {
        let mut costs = Vec::new();
        for count in [100, 10_000] {
            let mut sums = Vec::from_iter((0..count).map(|number| [number]));
            world.scope(|scope| {
                if world.rank() == 1 {
                    world.recv::<u8>(0, 0, &mut [])?;
                }
                let start = |sum| scope.collective_in_place(world, &Plan::allreduce(Op::Sum), sum);
                let pending: Vec<_> =
                    sums.iter_mut().map(|sum| start(&mut sum[..])).collect::<Result<_, _>>()?;
                if world.rank() == 0 {
                    let time = |_| {
                        let began = std::time::Instant::now();
                        assert!(!pending[0].test());
                        began.elapsed()
                    };
                    costs.extend((0..2000).map(time).min());
                    world.send::<u8>(1, 0, &[])?;
                }
                world.barrier()
            })?;
            assert!(sums.iter().enumerate().all(|(number, sum)| sum[0] == 2 * number));
        }
        assert!(world.rank() == 1 || costs[1] < 10 * costs[0], "{costs:?}");
        Ok(())
    });
}

#[test]
fn an_awaited_collective_or_receive_reports_its_stall_and_survives_a_dropped_await() {
    let log = || sinew_tests::shared_file("log");
    let settings =
        || sinew::Job::builder().set("STALL_WARN", "100ms").set("LOG_FILE", log().display());
    ranks(2).run_with(settings, |_, world| {
        let await_report = |text| {
            sinew_tests::eventually(text, || std::fs::read_to_string(log()).unwrap().contains(text))
        };
        let mut sum = world.persistent_in_place(&Plan::allreduce(Op::Sum), vec![1]);
        if world.rank() == 1 {
            await_report("for rank 1 in allreduce");
            sum.start().and(sum.wait())?;
            await_report("for a message from rank 1 with tag 7");
            return world.send(0, 7, &[0u8]);
        }
        sum.start()?;
        let mut context = std::task::Context::from_waker(std::task::Waker::noop());
        assert!(std::pin::Pin::new(&mut sum).poll(&mut context).is_pending());
        sinew_tests::block_on(&mut sum)?;
        assert_eq!(sum.output()?, [2]);
        sinew_tests::block_on(world.start_recv(1, 7, vec![0u8])).0.map(drop)
    });
}
