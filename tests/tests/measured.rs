//! Choices that change while a job runs. No test here asks which way is faster.

use sinew::raw::trial;
use sinew::{Collective, Job, Op, Team, Topic};
use sinew_tests::{bytes, finish, ranks, sinew};

/// Values of many magnitudes, whose sum depends on its order.
fn input(rank: usize) -> Vec<f32> {
    let mut dice = fastrand::Rng::with_seed(rank as u64);
    Vec::from_iter((0..16 << 10).map(|_| (dice.f32() - 0.5) * 2f32.powi(dice.i32(-20..20))))
}

/// A call's result must have the bits of the sum in rank order.
fn sums_in_order(world: &Team) -> impl FnMut() -> sinew::Result<()> {
    let add = |sum: Vec<f32>, next: Vec<f32>| sum.iter().zip(next).map(|(a, b)| a + b).collect();
    let wanted = (0..world.size()).map(input).reduce(add).unwrap();
    let (own, mut sum) = (input(world.rank()), vec![0f32; wanted.len()]);
    move || {
        sum.fill(0.0);
        world.allreduce(&own, &mut sum, Op::Sum)?;
        assert!(
            zerocopy::IntoBytes::as_bytes(&sum[..]) == zerocopy::IntoBytes::as_bytes(&wanted[..])
        );
        Ok(())
    }
}

/// The ways that have been timed for some traffic.
fn timed(job: &Job, traffic: &str) -> Vec<String> {
    let rows = job.report(Topic::Measured).rows;
    let times =
        rows.iter().filter(|row| row[0].starts_with(traffic)).flat_map(|row| row[5].split(", "));
    Vec::from_iter(times.filter_map(|time| Some(time.rsplit_once(' ')?.0.to_owned())))
}

/// Repeats `step` until rank 0 has timed so many ways.
fn until_timed(
    job: &Job,
    traffic: &str,
    ways: usize,
    mut step: impl FnMut() -> sinew::Result<()>,
) -> sinew::Result<()> {
    for _ in 0..5000 {
        (0..100).try_for_each(|_| step())?;
        let mut count = [timed(job, traffic).len()];
        job.world().bcast(0, &mut count)?;
        if count[0] >= ways {
            return Ok(());
        }
    }
    panic!("only {:?} were timed", timed(job, traffic));
}

#[test]
fn an_allreduce_gives_equal_bits_while_its_team_tries_every_way() {
    ranks(2).run(|job, world| {
        let ways = if cfg!(target_arch = "x86_64") { 5 } else { 3 };
        let is_measured = trial::measures_algorithm(world, Collective::Allreduce, 64 << 10);
        if is_measured {
            until_timed(job, "allreduce", ways, sums_in_order(world))
        } else {
            sums_in_order(world)()
        }
    });
}

/// So many ranks may share processors, and then measure nothing, so the changes are forced.
#[test]
fn each_way_of_a_larger_team_gives_the_same_bits() {
    ranks(5).run(|_, world| {
        let mut step = sums_in_order(world);
        for way in (1..).map_while(|way| Collective::Allreduce.way(way)) {
            trial::force_algorithms(world, &format!("allreduce:shm:inf:@{}", way.name()));
            assert_eq!(
                world.algorithm(Collective::Allreduce, 64 << 10)?,
                format!("shm {}", way.name())
            );
            step()?;
        }
        Ok(())
    });
}

#[test]
fn messages_stay_whole_and_in_order_while_their_protocols_change() {
    ranks(2).run(|job, world| {
        let (other, data, mut room, mut tag) =
            (world.rank() ^ 1, bytes(3, 30_001), vec![0; 30_001], 0);
        let step = || {
            room.fill(0);
            world.scope(|scope| {
                (tag..tag + 2).try_for_each(|tag| scope.send(other, tag, &data).map(drop)).and_then(
                    |()| {
                        (tag..tag + 2).try_for_each(|tag| {
                            assert!(
                                world.recv(other, sinew::Tag::ANY, &mut room)?.tag == tag
                                    && room == data
                            );
                            Ok(())
                        })
                    },
                )
            })?;
            tag += 2;
            Ok(())
        };
        let ways = if trial::measures_protocol(world, &data) { 3 } else { 0 };
        until_timed(job, "messages", ways, step)
    });
}

#[test]
fn info_and_the_trace_say_what_was_measured_unless_a_setting_fixes_it() {
    let report = finish(&mut sinew("info measured")).expect(0);
    assert!(
        report.out.contains("messages to rank 1") && report.out.contains("shm direct "),
        "{}",
        report.out
    );
    let trace = finish(sinew("bench bcast --sizes 1M").env("SINEW_COLL_TRACE", "y")).expect(0);
    assert!(trace.err.contains("(a trial, measured in ns per KiB: "));
    let fixed = finish(sinew("info measured").env("SINEW_MEASURE", "n")).expect(0);
    assert_eq!(fixed.out.lines().count(), 1, "{}", fixed.out);
    let mut named = sinew("info measured");
    named
        .env("SINEW_PROTO_TUNE", "shm:@rndv-streamed")
        .env("SINEW_COLL_TUNE", "bcast:shm:@streamed");
    let named = finish(&mut named).expect(0);
    assert!(
        !named.out.contains("messages")
            && !named.out.contains("bcast")
            && named.out.contains("allreduce")
    );
}
