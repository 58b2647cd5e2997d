//! Collectives with bad arguments, ranks that disagree, and ranks that die.

use sinew::{Complex32, Error, Fault, Job, Located, Op, Plan, Reduction};
use sinew_tests::{PROVIDERS, announce, assert_lost, await_event, die, eventually, forbid, ranks};

#[track_caller]
fn assert_says<T>(outcome: sinew::Result<T>, text: &str) {
    let message = outcome.err().expect("an error").to_string();
    assert!(message.contains(text), "{message}");
}

/// Only rank 1 calls, so anything that it sent would spoil the calls that follow.
#[test]
fn bad_arguments_are_refused_before_anything_is_sent() {
    ranks(2).under(PROVIDERS).run(|_, world| {
        if world.rank() == 1 {
            let (two, four, room) = ([0i32; 2], [0i32; 4], &mut [0i32; 4]);
            assert_says(
                world.reduce(1, &two, &mut [], Op::Sum),
                "reduce: the output has 0 elements, but needs 2",
            );
            assert_says(world.scan(&two, room, Op::Sum), "the output has 4 elements, but needs 2");
            assert_says(world.gather(1, &four, room), "the output has 4 elements, but needs 8");
            assert_says(world.scatter(1, &two, room), "the input has 2 elements, but needs 8");
            assert_says(
                world.reduce_scatter(&two, room, Op::Sum),
                "the input has 2 elements, but needs 8",
            );
            assert_says(
                world.collective_in_place(&Plan::allgather(), &mut room[..3]),
                "an equal block for each rank",
            );
            assert_says(world.collective(&Plan::bcast(0), &two, room), "it uses only the output");

            assert_says(
                world.allgatherv(&two, room, &[0..2, 3..5]),
                "rank 1's block 3..5 is not within the output, which has 4",
            );
            assert_says(
                world.scatterv(1, &two, &[0..3, 0..0], &mut []),
                "rank 0's block 0..3 is not within the input",
            );
            #[allow(clippy::reversed_empty_ranges, reason = "it is the bad input")]
            assert_says(world.gatherv(1, &two, room, &[2..1, 0..2]), "block 2..1 is not within");
            assert_says(world.allgatherv(&two, room, &[]), "0 blocks listed, but needs 2");
            assert_says(
                world.allgatherv(&two, room, &[0..2, 2..3]),
                "the input has 2 elements, but needs 1",
            );
            assert_says(
                world.reduce_scatterv(&four, &[0..1, 1..4], room, Op::Sum),
                "the output has 4 elements, but needs 3",
            );
            assert_says(
                world.gatherv(1, &two, room, &[1..4, 0..2]),
                "rank 1's block 0..2 overlaps rank 0's 1..4",
            );
            assert_says(world.alltoallv(&four, &[0..2, 0..2], room, &[0..2, 1..3]), "overlaps");
            assert_says(
                world.collective_in_place(&Plan::alltoallv(&[0..1, 2..4], &[1..2, 2..4]), room),
                "must be those to receive",
            );

            assert!(matches!(world.fanin(2), Err(Error::Rank { rank: 2, size: 2, .. })));
            assert!(matches!(
                world.scatter(usize::MAX, &four, &mut room[..2]),
                Err(Error::Rank { .. })
            ));

            assert_says(
                world.allreduce(&[1.0], &mut [0.0f32], Op::BitXor),
                "float32 has no operation bxor; it has sum, prod, min, max, avg",
            );
            assert_says(world.allreduce(&four, room, Op::Average), "int32 has no operation avg");
            assert_says(world.allreduce(&four, room, Op::MinLoc), "no operation minloc");
            assert_says(
                world.allreduce::<Complex32>(&[], &mut [], Op::Max),
                "float32_complex has no operation max",
            );
            assert_says(
                world.allreduce::<Located<f64>>(&[], &mut [], Op::Sum),
                "it has minloc, maxloc",
            );

            let mut short = world.persistent(&Plan::alltoall(), vec![1u8; 2], vec![]);
            assert_says(short.start(), "the output has 0 elements");
            assert_eq!(short.finish().1, Some(vec![1, 1]));
            let outsider = Job::builder().alone().join()?.world();
            assert_says(
                world.scope(|scope| {
                    scope.collective(&outsider, &Plan::barrier(), &[], &mut []).map(drop)
                }),
                "not of the job",
            );
        }
        let mut sum = [0];
        world.allreduce(&[1], &mut sum, Op::Sum)?;
        assert_eq!(sum, [2]);
        Ok(())
    });
}

#[test]
fn with_the_check_on_ranks_that_disagree_learn_who_called_what() {
    ranks(4).under(&["SINEW_COLL_CHECK=y", "SINEW_COLL_CHECK=y SINEW_COLL_PROVIDERS=p2p"]).run(|_, world| {
        let (odd_one, mut data) = (world.rank() == 2, vec![0i32; 1 << 20]);
        assert_says(
            if odd_one { world.bcast(1, &mut data[..2]) } else { world.barrier() },
            "ranks 0-1, 3 called barrier; rank 2 called bcast of 8 bytes, root 1",
        );
        assert_says(world.bcast(world.rank() / 2, &mut data), "ranks 0-1 called bcast of 4194304 bytes, root 0; ranks 2-3 called bcast of 4194304 bytes, root 1");
        assert_says(
            world.collective_in_place(&Plan::allreduce(Op::Sum), &mut data[..if odd_one { 1 << 20 } else { 1 }]),
            "called allreduce of 4 bytes with sum on int32; rank 2 called allreduce of 4194304 bytes",
        );
        assert_says(world.collective_in_place(&Plan::scan(if odd_one { Op::Max } else { Op::Min }), &mut data), "rank 2 called scan of 4194304 bytes with max");
        assert_says(if odd_one { world.duplicate().map(drop) } else { world.fanin(0) }, "rank 2 called split, subset or duplicate");
        let blocks = if odd_one { [0..2, 2..2, 2..3, 3..4] } else { [0..1, 1..2, 2..3, 3..4] };
        assert_says(world.collective_in_place(&Plan::allgatherv(&blocks), &mut data), "rank 2 called allgatherv of 16 bytes in all");

        let gathered = world.gatherv(0, &[0; 2][..if odd_one { 2 } else { 1 }], &mut data, &blocks);
        match world.rank() {
            0 | 2 => assert_says(gathered, "rank 2 sends rank 0 8 bytes, but that rank expects 4"),
            _ => gathered?,
        }
        world.barrier()
    });
}

#[test]
fn a_segment_is_in_step_again_after_ranks_disagreed_on_the_number_of_rounds() {
    ranks(2).run(|_, world| {
        for counts in [[1 << 20, 3], [0, 1 << 20], [1 << 20, 1 << 21]] {
            let mut data = vec![1u32; counts[world.rank()]];
            assert!(matches!(
                world.collective_in_place(&Plan::allreduce(Op::Sum), &mut data),
                Err(Error::Mismatch(_))
            ));
            let mut data = vec![1u32; 1 << 20];
            world.collective_in_place(&Plan::allreduce(Op::Sum), &mut data)?;
            assert!(data.iter().all(|&sum| sum == 2));
        }
        Ok(())
    });
}

#[test]
fn a_death_fails_every_kind_of_collective_on_every_rank_that_waits_for_it() {
    const FORCED: [&str; 3] =
        ["SINEW_COLL_TUNE=@ring", "SINEW_COLL_TUNE=@pipelined", "SINEW_COLL_CHECK=y"];
    ranks(9).losing(3).under(&[PROVIDERS, &FORCED].concat()).run(|_, world| {
        world.barrier()?;
        if world.rank() == 3 {
            std::thread::sleep(std::time::Duration::from_millis(50));
            die();
        }
        let (lost, rank) =
            (|outcome: sinew::Result<()>| assert_lost(outcome, 3, Fault::Died), world.rank());
        // A rank that does not need its data may or may not hear of it.
        let lost_if = |waits, outcome: sinew::Result<()>| {
            if waits || outcome.is_err() {
                lost(outcome)
            }
        };
        for count in [9, 900_000] {
            let mut data = vec![1u32; count];
            let mut run = |plan: Plan<'_, u32>| world.collective_in_place(&plan, &mut data);
            let blocks: Vec<_> =
                (0..9).map(|rank| rank * count / 9..(rank + 1) * count / 9).collect();
            lost(run(Plan::allreduce(Op::Sum)));
            lost(run(Plan::bcast(3)));
            lost(run(Plan::allgather()));
            lost(run(Plan::allgatherv(&blocks)));
            lost(run(Plan::alltoall()));
            lost(run(Plan::alltoallv(&blocks, &blocks)));
            lost(run(Plan::reduce_scatter(Op::Sum)));
            lost(run(Plan::scatter(3)));
            lost_if(rank == 5, run(Plan::reduce(5, Op::Sum)));
            lost_if(rank > 3, run(Plan::scan(Op::Sum)));
        }
        lost_if(rank == 0, world.fanin(0));
        lost(world.duplicate().map(drop));
        let mut polled = world.persistent(&Plan::barrier(), vec![], vec![]);
        polled.start()?;
        eventually("the barrier to fail", || polled.test());
        lost(polled.wait());
        // Nobody leaves before all have heard, or that would be another loss.
        announce(&format!("heard-{rank}"));
        (0..9).filter(|&other| other != 3).for_each(|other| {
            eventually("the others", || {
                world.try_probe(rank, 0).is_ok()
                    && sinew_tests::shared_file(&format!("heard-{other}")).exists()
            });
        });
        Ok(())
    });
}

#[test]
fn a_handler_may_shrink_and_other_messages_wait_until_it_has_returned() {
    ranks(4).losing(3).run(|job, world| {
        let (worker, seen) = (job.worker(), std::rc::Rc::new(std::cell::RefCell::new(Vec::new())));
        let (team, log) = (world.clone(), seen.clone());
        worker.set_handler(1, move |message| {
            if message.header() == [0] {
                announce("inside");
                team.shrink().unwrap().barrier().unwrap();
            }
            log.borrow_mut().push(message.header()[0]);
        });
        world.barrier()?;
        match world.rank() {
            0 => worker.wait_until(|| seen.borrow().len() == 2),
            3 => {
                await_event("inside");
                die();
            }
            rank => {
                if rank == 1 {
                    let endpoint = world.endpoint(0)?;
                    (0..2).try_for_each(|mark| endpoint.send_active(1, &[mark], b""))?;
                }
                await_event("inside");
                let survivors = world.shrink()?;
                assert_eq!(survivors.size(), 3);
                survivors.barrier()?;
            }
        }
        assert!(world.rank() != 0 || *seen.borrow() == [0, 1]);
        Ok(())
    });
}

#[test]
fn a_rank_that_only_tests_hears_of_a_death() {
    ranks(3).losing(2).run(|_, world| {
        if world.rank() == 2 {
            await_event("started");
            die();
        }
        let mut barrier = world.persistent(&Plan::barrier(), vec![], vec![]);
        barrier.start()?;
        announce("started");
        eventually("the barrier to fail", || barrier.test());
        assert_lost(barrier.wait(), 2, Fault::Died);
        Ok(())
    });
}

#[test]
fn a_root_that_only_writes_hears_of_a_dead_reader() {
    ranks(2).losing(1).run(|_, world| {
        if world.rank() == 1 {
            die();
        }
        assert_lost((0..1000).try_for_each(|_| world.bcast(0, &mut [0u8])), 1, Fault::Died);
        Ok(())
    });
}

#[test]
fn a_function_that_panics_fails_the_collective_and_nothing_else() {
    ranks(3).under(PROVIDERS).run(|_, world| {
        std::panic::set_hook(Box::new(|_| {}));
        let outcome =
            world.allreduce(&[1u8; 100_000], &mut [0; 100_000], Reduction::new(|_, _| panic!()));
        drop(std::panic::take_hook());
        assert_says(outcome, "the reduction function panicked on rank");
        world.barrier()
    });
}

#[test]
fn a_scope_that_fails_does_not_leave_the_others_waiting() {
    ranks(3).under(&[PROVIDERS[0], PROVIDERS[1], "SINEW_COLL_CHECK=y"]).run(|_, world| {
        let mut data = [0u8; 64];
        if world.rank() == 0 {
            let failed = world.scope(|scope| {
                scope.collective(world, &Plan::barrier(), &[], &mut [])?;
                scope.collective_in_place(world, &Plan::bcast(1), &mut data)?;
                scope.send(9, 0, &[0u8]).map(drop)
            });
            assert!(matches!(failed, Err(Error::Rank { .. })));
            announce("failed");
        } else {
            await_event("failed");
            for outcome in [world.barrier(), world.bcast(1, &mut [7u8; 64])] {
                assert!(matches!(outcome, Ok(()) | Err(Error::Abandoned(_))), "{outcome:?}");
            }
        }
        world.barrier()?;
        assert_eq!(data, [0; 64], "an abandoned buffer was written");
        Ok(())
    });
}

/// Rank 1 makes its call only once rank 0 is past its own.
#[test]
fn giving_up_a_long_collective_waits_for_nobody_and_fails_it_for_the_others() {
    ranks(2).under(&[PROVIDERS[0], PROVIDERS[1], "SINEW_TLS=tcp", "SINEW_COLL_CHECK=y"]).run(
        |_, world| {
            let mut data = vec![0u32; 1 << 20];
            if world.rank() == 1 {
                world.recv::<u8>(0, 0, &mut [])?;
                let outcome = world.collective_in_place(&Plan::allreduce(Op::Sum), &mut data);
                assert!(matches!(outcome, Err(Error::Abandoned(_))), "{outcome:?}");
                return world.send::<u8>(0, 0, &[]);
            }
            let failed = world.scope(|scope| {
                scope.collective_in_place(world, &Plan::allreduce(Op::Sum), &mut data)?;
                Err::<(), _>(Error::Cancelled)
            });
            assert!(failed.is_err());
            world.send::<u8>(1, 0, &[]).and(world.recv::<u8>(1, 0, &mut [])).map(drop)
        },
    );
}

#[test]
fn a_rank_can_leave_with_a_collective_that_nobody_else_has_started() {
    ranks(2).under(&[PROVIDERS[0], PROVIDERS[1], "SINEW_COLL_CHECK=y"]).run(|_, world| {
        match world.rank() {
            0 => {
                world.persistent_in_place(&Plan::allreduce(Op::Sum), vec![0u32; 1 << 20]).start()?
            }
            _ => assert_lost(world.recv(0, 0, &mut [0u8]), 0, Fault::Left),
        }
        Ok(())
    });
}

#[test]
fn a_provider_that_fails_on_one_rank_is_dropped_by_all() {
    ranks(3).run(|_, world| {
        assert_eq!(world.algorithm(sinew::Collective::Barrier, 0)?, "shm direct");
        // Every ring that will be needed is made first.
        world.alltoallv::<u8>(&[], &[0..0, 0..0, 0..0], &mut [], &[0..0, 0..0, 0..0])?;
        world.barrier()?;
        if world.rank() == 1 {
            forbid(&[libc::SYS_fcntl]);
        }
        let team = world.duplicate()?;
        assert!(team.algorithm(sinew::Collective::Barrier, 0)?.starts_with("p2p"));
        team.barrier()
    });
}

#[test]
fn ranks_that_differ_on_a_reductions_operation_or_type_get_an_error() {
    ranks(3).under(PROVIDERS).run(|_, world| {
        fn sum<T: sinew::Element + Default>(
            world: &sinew::Team,
            count: usize,
        ) -> sinew::Result<()> {
            world.collective_in_place(&Plan::allreduce(Op::Sum), &mut vec![T::default(); count])
        }
        for count in [3, 300_000] {
            let mut data = vec![0i32; count];
            for case in 0..4 {
                let outcome = match case {
                    _ if world.rank() != 1 => sum::<i32>(world, count),
                    0 => world.collective_in_place(&Plan::allreduce(Op::Max), &mut data),
                    1 => sum::<f32>(world, count),
                    2 => sum::<u32>(world, count),
                    _ => {
                        let own = Reduction::commutative(i32::wrapping_add);
                        world.collective_in_place(&Plan::allreduce(own), &mut data)
                    }
                };
                assert!(matches!(outcome, Err(Error::Mismatch(_))), "{count} {case}: {outcome:?}");
            }
        }
        // Data that is only moved may have any type.
        let mut bytes = [0u8; 4];
        match world.rank() {
            0 => world.bcast(0, &mut [u32::MAX]),
            _ => world.bcast(0, &mut bytes).inspect(|()| assert_eq!(bytes, [255; 4])),
        }
    });
}

#[test]
fn the_error_of_a_dropped_collective_comes_from_its_teams_next() {
    ranks(2).under(PROVIDERS).run(|_, world| {
        let other = world.duplicate()?;
        let plan = Plan::allreduce([Op::Sum, Op::Max][world.rank()]);
        // Rank 0 drops its own before it can fail, and rank 1 after it has.
        if world.rank() == 1 {
            await_event("dropped");
        }
        let mut dropped = world.persistent_in_place(&plan, vec![0u32]);
        dropped.start()?;
        eventually("its end", || world.rank() == 0 || dropped.test());
        drop(dropped);
        announce("dropped");
        other.barrier()?;
        world.duplicate()?;
        assert_says(world.barrier(), "allreduce: the call of rank");
        world.barrier()
    });
}

#[test]
fn a_death_fails_each_of_many_pending_collectives() {
    ranks(2).losing(1).under(PROVIDERS).run(|_, world| {
        if world.rank() == 1 {
            await_event("started");
            die();
        }
        let mut barriers =
            Vec::from_iter((0..50).map(|_| world.persistent(&Plan::barrier(), vec![], vec![])));
        barriers.iter_mut().try_for_each(|barrier| barrier.start())?;
        assert!(!barriers[49].test());
        announce("started");
        barriers.iter_mut().rev().for_each(|barrier| assert_lost(barrier.wait(), 1, Fault::Died));
        Ok(())
    });
}

#[test]
fn a_scope_that_fails_gives_up_each_of_many_pending_collectives() {
    ranks(2).under(PROVIDERS).run(|_, world| {
        let mut vectors = vec![vec![1u32; 100_000]; 30];
        let plan = Plan::allreduce(Op::Sum);
        if world.rank() == 1 {
            world.recv::<u8>(0, 0, &mut [])?;
            for vector in &mut vectors {
                let outcome = world.collective_in_place(&plan, vector);
                assert!(matches!(outcome, Err(Error::Abandoned(_))), "{outcome:?}");
            }
            return world.barrier();
        }
        let failed = world.scope(|scope| {
            for vector in &mut vectors {
                assert!(!scope.collective_in_place(world, &plan, vector)?.test());
            }
            Err::<(), _>(Error::Cancelled)
        });
        assert!(failed.is_err());
        world.send::<u8>(1, 0, &[]).and(world.barrier())
    });
}
