//! Bad arguments, floods, and ranks that die or leave.

use sinew::{Error, Fault, Job, Op, Source, Tag};
use sinew_tests::{
    PROVIDERS, announce, assert_lost, await_event, bytes, card_lane, die, peak_mebibytes, ranks,
};
use std::time::Duration;

#[test]
fn a_bad_rank_or_count_is_named_and_the_team_still_works() {
    ranks(2).run(|job, world| {
        let message = |outcome: sinew::Result<()>| outcome.unwrap_err().to_string();
        assert_eq!(
            message(world.send(2, 0, &[0u8])),
            "rank 2 is out of range: the team has ranks 0 to 1"
        );
        assert!(
            message(world.recv(usize::MAX, 0, &mut [0u8]).map(drop))
                .contains(&usize::MAX.to_string())
        );
        assert!(message(world.bcast(9, &mut [0u8])).starts_with("rank 9 "));
        assert!(
            message(world.allreduce(&[0; 3], &mut [0; 2], Op::Sum))
                .contains("output has 2 elements, but needs 3")
        );
        assert!(
            message(world.allgather(&[0; 3], &mut [0; 3]))
                .contains("output has 3 elements, but needs 6")
        );
        assert!(
            message(world.alltoall(&[0; 3], &mut [0; 3]))
                .contains("input has 3 elements, but needs 4")
        );
        assert!(
            message(job.buffer::<u64>(usize::MAX).map(drop)).contains("cannot allocate a buffer")
        );
        let (outcome, data) = world.start_send(5, 0, vec![1u8, 2]).wait();
        assert!(matches!(outcome, Err(Error::Rank { rank: 5, .. })) && data == [1, 2]);
        world.barrier()
    });
}

#[test]
fn ranks_that_disagree_on_a_count_get_an_error() {
    ranks(3).under(PROVIDERS).run(|_, world| {
        let count = if world.rank() == 1 { 5 } else { 4 };
        assert!(matches!(
            world.allreduce(&vec![1; count], &mut vec![0; count], Op::Sum),
            Err(Error::Mismatch(_))
        ));
        world.barrier()
    });
}

#[test]
fn waiting_for_oneself_is_an_error_and_not_a_hang() {
    let world = Job::builder().alone().join().unwrap().world();
    assert!(matches!(world.recv(0, 0, &mut [0u8]), Err(Error::Deadlock { .. })));
    assert!(matches!(world.probe(Source::Any, Tag::ANY), Err(Error::Deadlock { .. })));
    assert!(matches!(world.send_sync(0, 0, &[0u8]), Err(Error::Deadlock { .. })));
}

#[test]
fn a_killed_rank_fails_every_kind_of_pending_operation() {
    ranks(7).losing(6).run(|_, world| {
        // Through a card, a rank that dies before it is first called is not known to have died.
        match world.rank() {
            2 if card_lane().is_some() => world.recv::<u8>(6, 2, &mut []).map(drop)?,
            6 if card_lane().is_some() => world.send_sync::<u8>(2, 2, &[])?,
            _ => {}
        }
        match world.rank() {
            0 => assert_lost(world.recv(6, 0, &mut [0u8]), 6, Fault::Died),
            1 => assert_lost(world.send_sync(6, 0, &bytes(0, 1 << 20)), 6, Fault::Died),
            2 => assert_lost(world.recv(Source::Any, 0, &mut [0u8]), 6, Fault::Died),
            3 => assert_lost(world.probe(6, 0), 6, Fault::Died),
            4 => {
                assert_lost((0..1 << 24).try_for_each(|_| world.send(6, 0, &[0u8])), 6, Fault::Died)
            }
            5 => {
                let request = world.start_recv(6, 0, vec![0u8]);
                sinew_tests::eventually("the receive to fail", || request.test());
                assert_lost(request.wait().0, 6, Fault::Died);
            }
            _ => {
                std::thread::sleep(Duration::from_millis(300));
                die();
            }
        }
        // The survivors go on among themselves.
        let mut room = [0];
        world.send((world.rank() + 1) % 6, 1, &[world.rank()])?;
        world.recv((world.rank() + 5) % 6, 1, &mut room)?;
        assert_eq!(room, [(world.rank() + 5) % 6]);
        Ok(())
    });
}

#[test]
fn a_killed_rank_fails_a_collective_on_ranks_that_never_talk_to_it() {
    ranks(13).losing(5).under(PROVIDERS).run(|_, world| {
        world.barrier()?;
        if world.rank() == 5 {
            die();
        }
        assert_lost(
            world.allreduce(&vec![1.0; 100_000], &mut vec![0.0; 100_000], Op::Sum),
            5,
            Fault::Died,
        );
        assert_lost(world.barrier(), 5, Fault::Died);
        Ok(())
    });
}

#[test]
fn a_rank_that_leaves_because_of_a_death_passes_on_whose() {
    ranks(3).losing(2).run(|_, world| {
        if world.rank() == 2 {
            die();
        }
        let error = world.recv(world.rank() + 1, 0, &mut [0u8]).unwrap_err().to_string();
        assert!(
            error.contains(
                ["after losing rank 2", if card_lane().is_some() { "rank 2 (" } else { "died" }]
                    [world.rank()]
            ),
            "{error}"
        );
        Ok(())
    });
}

#[test]
fn a_wait_for_any_source_hears_of_each_death_amid_other_traffic() {
    ranks(4).losing(2).losing(3).run(|_, world| {
        world.barrier()?;
        match world.rank() {
            0 => {
                let mut dead = [0; 2].map(|_| {
                    world.recv(Source::Any, 1, &mut [0u8]).unwrap_err().to_string()[..6].to_owned()
                });
                dead.sort();
                assert_eq!(dead, ["rank 2", "rank 3"]);
                announce("heard");
                world.recv::<u8>(1, 2, &mut []).map(drop)
            }
            1 => {
                let chatter = || {
                    world.send(0, 0, &[0u8]).is_ok() && sinew_tests::shared_file("heard").exists()
                };
                sinew_tests::eventually("both deaths to be heard of", chatter);
                world.send::<u8>(0, 2, &[])
            }
            _ => die(),
        }
    });
}

#[test]
fn a_limit_on_file_sizes_is_an_error_that_names_it() {
    let script = format!("ulimit -f 100; exec {} check", sinew_tests::program().display());
    sinew_tests::finish(std::process::Command::new("sh").args(["-c", &script]))
        .expect(1)
        .says("ulimit -f");
}

#[test]
fn a_rank_killed_in_mid_transfer_fails_its_peer() {
    ranks(2)
        .losing(1)
        .under(&[
            "",
            "UCC_TLS=ucp",
            "UCC_TLS=ucp SINEW_ZCOPY_THRESH=inf",
            "UCC_TLS=ucp SINEW_RNDV_THRESH=inf",
        ])
        .run(|_, world| {
            let mut data = vec![1u8; 16 << 20];
            world.barrier()?;
            if world.rank() == 1 {
                std::thread::spawn(|| {
                    std::thread::sleep(Duration::from_millis(150));
                    die()
                });
            }
            assert_lost(
                (0..1 << 20).try_for_each(|round| world.bcast(round % 2, &mut data)),
                1,
                Fault::Died,
            );
            Ok(())
        });
}

#[test]
fn shared_memory_has_no_name_that_a_kill_could_leave_behind() {
    ranks(2).run(|job, world| {
        let mut buffer = job.buffer::<u8>(1 << 20)?;
        world.bcast(0, &mut buffer)?;
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let shared: Vec<_> = maps.lines().filter(|line| line.contains(" rw-s ")).collect();
        assert!(
            shared.len() >= 3 && shared.iter().all(|line| line.contains("/memfd:sinew")),
            "{shared:?}"
        );
        // Past the three that we were started with, no descriptor is of a file with a name.
        for entry in std::fs::read_dir("/proc/self/fd").unwrap().flatten().skip(3) {
            let target = std::fs::read_link(entry.path()).unwrap_or_default();
            assert!(!target.starts_with("/dev/shm") && !target.starts_with("/tmp"), "{target:?}");
        }
        let sockets = std::fs::read_to_string("/proc/net/unix").unwrap();
        assert!(
            sockets
                .lines()
                .filter(|line| line.contains("sinew-"))
                .all(|line| line.contains(" @sinew-"))
        );
        world.barrier()
    });
}

#[test]
fn ranks_may_finish_in_any_order() {
    ranks(4).run(|_, world| {
        match world.rank() {
            0 => {
                await_event("1 is done");
                std::thread::sleep(Duration::from_millis(200));
                let mut room = [0u8];
                world.recv(1, 0, &mut room)?;
                assert_eq!(room, [1]);
                assert_lost(world.recv(1, 0, &mut room), 1, Fault::Left);
                // Rank 2 left without a word, which does not fail a wait that rank 3 can end.
                announce("0 waits");
                assert_eq!(world.recv(Source::Any, 0, &mut room)?.source, 3);
                assert_lost(world.recv(Source::Any, 0, &mut room), 3, Fault::Left);
            }
            1 => world.send(0, 0, &[1u8]).map(|()| announce("1 is done"))?,
            2 => {}
            _ => {
                await_event("0 waits");
                std::thread::sleep(Duration::from_millis(400));
                world.send(0, 0, &[3u8])?;
            }
        }
        Ok(())
    });
}

#[test]
fn ranks_that_leave_with_unreceived_sends_to_each_other_do_not_hang() {
    ranks(2).run(|_, world| {
        let request = world.start_send_sync(1 - world.rank(), 0, bytes(0, 1 << 20));
        world.barrier()?;
        assert_eq!(world.try_probe(world.rank(), 0)?, None);
        drop(request);
        Ok(())
    });
}

#[test]
fn a_flood_is_held_back_and_both_sides_stay_small() {
    ranks(2)
        .under(&[
            "LENGTH=64",
            "LENGTH=8000",
            "LENGTH=8000 SINEW_TLS=tcp",
            "LENGTH=8000 SINEW_TLS=udp",
        ])
        .run(|_, world| {
            let length: usize = std::env::var("LENGTH").unwrap().parse().unwrap();
            let (count, mut data) = (200_000_000 / (length + 256), vec![0usize; length / 8]);
            let before = peak_mebibytes();
            if world.rank() == 1 {
                // It keeps polling, for a message that does not come, while the flood runs.
                let until = std::time::Instant::now() + Duration::from_secs(1);
                while std::time::Instant::now() < until {
                    assert_eq!(world.try_probe(0, 1)?, None);
                }
            }
            for number in 0..count {
                if world.rank() == 0 {
                    data[0] = number;
                    world.send(1, 0, &data)?;
                } else {
                    world.recv(0, 0, &mut data)?;
                    assert_eq!(data[0], number);
                }
            }
            // A second earns the sender a loan of 4 MiB, which costs twice that in small messages.
            let grown = peak_mebibytes() - before;
            assert!(grown < 13, "{grown} MiB");
            Ok(())
        });
}

#[test]
fn the_last_of_100_000_pending_sends_can_be_received_first() {
    ranks(2).under(&["", "SYNCHRONOUS=y"]).run(|_, world| {
        let (data, mut room) = (bytes(0, 101_000), [0u8; 1000]);
        let is_synchronous = std::env::var_os("SYNCHRONOUS").is_some();
        if world.rank() == 0 {
            world.scope(|scope| {
                (0..100_000).try_for_each(|tag| match &data[tag..][..1000] {
                    data if is_synchronous => scope.send_sync(1, tag as u64, data).map(drop),
                    data => scope.send(1, tag as u64, data).map(drop),
                })
            })?;
        } else {
            for tag in (0..100_000).rev() {
                world.recv(0, tag as u64, &mut room)?;
                assert_eq!(room, data[tag..][..1000]);
            }
        }
        // A receiver that is kept waiting may take standard sends early.
        let may_borrow = world.rank() == 1 && !is_synchronous;
        assert!(may_borrow || peak_mebibytes() < 64, "{} MiB", peak_mebibytes());
        Ok(())
    });
}
