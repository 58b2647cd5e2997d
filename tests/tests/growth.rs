//! Limits, the cost of growing towards them, and a soak.

use sinew::{Error, Job, Op, Rights};
use sinew_tests::{bytes, example, finish, heap, holdings, mpi, ranks, sinew};
use std::time::{Duration, Instant};

#[global_allocator]
static HEAP: heap::Counting = heap::Counting;

#[test]
#[ignore = "needs valgrind"]
fn ten_times_as_many_take_ten_times_the_memory_and_the_same_instructions() {
    // The fewer unexpected messages already overflow the sender's credit, so both take the same path.
    for (kind, count) in [("peers", 100), ("receives", 2048), ("unexpected", 5000), ("teams", 200)]
    {
        let [few, many] = [count, 10 * count].map(|count| {
            let line = format!("valgrind --tool=callgrind --callgrind-out-file=/dev/null --toggle-collect=counted {} {kind} {count}", example("growth").display());
            let done = mpi::run(&line).expect(0);
            let instructions = done.err.lines().find_map(|line| line.split_once("Collected : ")).unwrap().1;
            [done.out.trim(), instructions].map(|number| number.parse::<f64>().unwrap())
        });
        let (memory, time) = (many[0] / few[0], many[1] / few[1] / 10.0);
        println!(
            "{kind}: from {count}, {memory:.1} times the memory ({:.0} bytes each), {time:.2} times the instructions",
            many[0] / f64::from(10 * count)
        );
        // A table doubles, so its room may be up to twice what it holds.
        assert!(memory < 20.0 && time < 1.25 && few[1] > 1000.0, "{kind}");
    }
}

#[test]
fn a_rank_keeps_a_few_bytes_for_each_that_it_never_talks_to() {
    ranks(1).within(Duration::from_secs(240)).run(|_, _| {
        let held = |ranks| {
            let (before, start) = (heap::bytes(), Instant::now());
            let _world = sinew::raw::pretend::last_rank(ranks, 128).unwrap();
            let (bytes, took) = (heap::bytes() - before, start.elapsed());
            eprintln!("{ranks} ranks: {bytes} bytes of heap, {took:?}");
            bytes
        };
        let [few, _, many] = [1_000, 10_000, 100_000].map(held);
        let job = sinew_sim::Job {
            ranks: 99_000,
            ranks_per_node: 128,
            topology: "1x1x1".parse().unwrap(),
        };
        let [measured, calculated] = [many - few, job.bytes_per_rank()].map(|it| it / 99_000);
        assert!(
            measured.abs_diff(calculated) <= 1,
            "{measured} bytes, and `sinew sim job` says {calculated}"
        );
        Ok(())
    });
}

#[test]
fn what_is_beyond_a_limit_is_refused_at_once() {
    let error = Job::builder().set("RANK", 0).set("SIZE", (1 << 24) + 1).join().unwrap_err();
    assert!(error.to_string().contains("expected 1 to 16777216"), "{error}");
    finish(&mut sinew("run -n 16385 true")).expect(2).says("from 1 to 16384");
    let job = Job::builder().alone().join().unwrap();
    assert!(matches!(job.buffer::<u8>(1 << 60), Err(Error::System { .. })));
    assert!(matches!(job.worker().allocate(1 << 60, Rights::all()), Err(Error::System { .. })));
}

#[test]
fn requests_are_refused_when_memory_runs_out_and_the_rank_goes_on() {
    ranks(1).run(|_, world| {
        let size = std::fs::read_to_string("/proc/self/statm")
            .unwrap()
            .split(' ')
            .next()
            .unwrap()
            .parse::<u64>()
            .unwrap()
            * 4096;
        let most = rustix::process::Rlimit { current: Some(size + (96 << 20)), maximum: None };
        rustix::process::setrlimit(rustix::process::Resource::As, most).unwrap();
        let refusal = world
            .scope(|scope| {
                (0..1 << 26).try_for_each(|tag| scope.recv::<u8>(0, tag, &mut []).map(drop))
            })
            .unwrap_err();
        assert!(refusal.to_string().contains("ulimit -v"), "{refusal}");
        world.send(0, 1, &[1u8]).and_then(|()| world.recv(0, 1, &mut [0u8])).map(drop)
    });
}

/// `TEST_SOAK_SECONDS` makes it longer. It prints what each rank holds at ten points.
#[test]
fn a_mixed_soak_holds_memory_flat() {
    let seconds = std::env::var("TEST_SOAK_SECONDS").map_or(4, |seconds| seconds.parse().unwrap());
    let settings = || {
        // Two share memory, and the others are reached by one kind of socket each.
        let rank: usize = std::env::var("SINEW_RANK").unwrap().parse().unwrap();
        Job::builder().set("NODE", rank.max(1)).set("TLS", ["all", "all", "all", "udp"][rank])
    };
    ranks(4).within(Duration::from_secs(seconds + 200)).run_with(settings, |job, world| {
        let (me, worker, start, mut random) =
            (world.rank(), job.worker(), Instant::now(), fastrand::Rng::with_seed(1));
        let (next, last, data, mut room) =
            ((me + 1) % 4, (me + 3) % 4, bytes(0, 1 << 20), vec![0u8; 1 << 20]);
        let (mut samples, mut rounds) = (Vec::with_capacity(10), 0);
        worker.set_handler(1, |message| {
            let room = vec![0u8; message.payload_len()];
            drop(message.receive(room));
        });
        while samples.len() < 10 {
            // Every eighth is the longest, so that buffers have their full size early.
            let length =
                if rounds % 8 == 0 { 1 << 20 } else { random.usize(..1 << 20) >> random.u32(..20) };
            let (team, buffer, region) = (
                world.split(me % 2, me)?,
                job.buffer::<u8>(length)?,
                worker.allocate(4096, Rights::all())?,
            );
            let (pending, mut key) = (world.start_send(next, 1, buffer), [0; sinew::Key::SIZE]);
            world.scope(|scope| {
                scope
                    .send(next, rounds + 2, &data[..length])
                    .and_then(|_| scope.recv(last, rounds + 2, &mut room))
                    .map(drop)
            })?;
            assert!(room[..length] == data[..length]);
            drop((world.start_recv(last, 0, vec![0u8; 100]), world.matched_probe(last, 1)?));
            world
                .send(last, 1, &region.key().to_bytes())
                .and_then(|()| world.recv(next, 1, &mut key))?;
            let remote =
                world.endpoint(next)?.attach(sinew::Key::from_bytes(&key).unwrap()).wait()?;
            remote.put(0, &data[..4096]).and_then(|()| world.endpoint(next)?.fence())?;
            world.endpoint(next)?.send_active(1, &[], &data[..length.min(20_000)])?;
            team.allreduce(&data[..length], &mut room[..length], Op::Max)?;
            world.split(me / 2, me)?.bcast(0, &mut room[..length])?;
            world.alltoall(&data[..length / 4 * 4], &mut room[..length / 4 * 4])?;
            let mut tenths = [(start.elapsed().as_secs_f64() * 10.0 / seconds as f64) as usize];
            world.bcast(0, &mut tenths).and(pending.wait().0).and_then(|_| world.barrier())?;
            rounds += 1;
            if tenths[0] > samples.len() && rounds % 8 == 1 && rounds > 16 {
                samples.push((heap::bytes() >> 10, sinew_tests::peak_mebibytes(), holdings()[0]));
            }
            // It leaves the processors to others for most of a long run.
            std::thread::sleep(Duration::from_millis(seconds / 100));
        }
        // In one piece, as the ranks share the file.
        let line = format!(
            "rank {me}, {rounds} rounds; KiB of heap, peak MiB resident, descriptors: {samples:?}\n"
        );
        eprint!("{line}");
        let most = |part: &[(usize, usize, usize)]| {
            part.iter()
                .fold([0; 3], |most, at| [most[0].max(at.0), most[1].max(at.1), most[2].max(at.2)])
        };
        let (early, late) = (most(&samples[..5]), most(&samples[5..]));
        assert!(
            late[0] <= early[0] + 1536 && late[1] <= early[1] + 3 && late[2] <= early[2] + 2,
            "{samples:?}"
        );
        Ok(())
    });
}
