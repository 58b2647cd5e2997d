//! Nodes of so many ranks that they share a segment: what a rank holds, and the queues there.

use sinew::{Error, Fault, Job, Result, Rights, Source, Team};
use sinew_tests::{
    announce, assert_lost, await_event, bytes, die, eventually, forbid, holdings, mpi, ranks,
    shared_file,
};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Enough for a segment, and for more senders than a rank has rings.
const RANKS: usize = 12;

fn own_rank() -> usize {
    std::env::var("SINEW_RANK").unwrap().parse().unwrap()
}

fn mappings(name: &str) -> usize {
    std::fs::read_to_string("/proc/self/maps").unwrap().matches(name).count()
}

/// The bytes of memory that the node's segment has.
fn segment_bytes() -> usize {
    let paths = std::fs::read_dir("/proc/self/fd").unwrap().flatten().map(|entry| entry.path());
    let is_segment = |path: &_| {
        std::fs::read_link(path).is_ok_and(|it| it.to_string_lossy().contains("memfd:sinew-node"))
    };
    paths.filter(is_segment).map(|it| it.metadata().unwrap().blocks() as usize * 512).max().unwrap()
}

/// Polls for some periods of the segment's upkeep.
fn idle(job: &Job) {
    for _ in 0..20 {
        std::thread::sleep(Duration::from_millis(20));
        job.worker().progress();
    }
}

/// Every rank sends to every other in three ways, from ordinary memory and from a `Buffer`.
fn all_to_all(job: &Job, world: &Team) -> Result<()> {
    let (me, size) = (world.rank(), world.size());
    for length in [8, 3000, 100_000] {
        let (ordinary, mut room) = (bytes(me, length).repeat(size), vec![0u8; length * size]);
        let mut buffer = job.buffer::<u8>(ordinary.len())?;
        buffer.copy_from_slice(&ordinary);
        let wanted = Vec::from_iter((0..size).map(|rank| bytes(rank, length))).concat();
        let blocks = Vec::from_iter((0..size).map(|rank| rank * length..(rank + 1) * length));
        for (way, data) in [&ordinary[..], &buffer].repeat(3).into_iter().enumerate() {
            room.fill(0);
            match way / 2 {
                0 => world.alltoall(data, &mut room)?,
                1 => world.alltoallv(data, &blocks, &mut room, &blocks)?,
                _ => world.scope(|scope| {
                    room.chunks_mut(length).enumerate().try_for_each(|(rank, room)| {
                        scope.recv(rank, 0, room)?;
                        scope.send(rank, 0, &data[..length]).map(drop)
                    })
                })?,
            }
            assert!(room == wanted, "{length} bytes, way {way}");
        }
    }
    Ok(())
}

/// Takes the lines `holds DESCRIPTORS MAPPINGS BYTES` of the jobs of 16 and of 64 ranks. The bytes are a rank's share of
/// the segment.
fn assert_flat(mut job: impl FnMut(usize) -> String) {
    let [few, many] = [16, 64].map(|size| {
        let said = job(size);
        let lines = Vec::from_iter(said.lines().filter_map(|line| line.strip_prefix("holds ")));
        assert_eq!(lines.len(), size, "{said}");
        let number = |line: &&str, at| line.split(' ').nth(at).unwrap().parse::<usize>().unwrap();
        [0, 1, 2].map(|at| lines.iter().map(|line| number(line, at)).max().unwrap())
    });
    println!("descriptors, mappings and bytes: {few:?} at 16 ranks, {many:?} at 64");
    assert!(many[0] < 48 && many[0] <= few[0] && many[1] <= few[1]);
    // Pages are taken as they are used, so a smaller job may not have touched all the blocks of a queue.
    assert!([few[2], many[2]].iter().all(|bytes| (1..1400 << 10).contains(bytes)));
}

#[test]
fn one_rank_that_may_not_make_so_long_a_file_still_reads_its_queue() {
    let check =
        format!("{} check -c alltoallv -t world -d int32 -m 1:8", sinew_tests::program().display());
    let mut job = sinew_tests::sinew("run -n 12 bash -c");
    job.arg(format!("[ $SINEW_RANK = 5 ] && ulimit -f 8000; exec {check}"));
    sinew_tests::finish(&mut job).expect(0).says("passed, 0 failed");
}

#[test]
#[ignore = "starts 64 ranks"]
fn a_rank_holds_no_more_among_64_than_among_16() {
    let body = |job: &Job, world: &Team| {
        all_to_all(job, world)?;
        // Only the larger job's address table is long enough to be shared.
        let tables = mappings("memfd:sinew-addresses");
        assert!(tables <= 1);
        let (descriptors, mapped) = (holdings()[0], mappings("memfd:sinew") - tables);
        // The only ring outside the segment is the one to itself, at both its ends.
        assert_eq!(mappings("memfd:sinew-ring"), 2);
        (0..2).try_for_each(|_| world.barrier().map(|()| idle(job)))?;
        let line = format!("holds {descriptors} {mapped} {}\n", segment_bytes() / world.size());
        let folder = std::env::var("HOLDINGS").unwrap();
        std::fs::write(format!("{folder}/{}", world.rank()), line).unwrap();
        world.barrier()
    };
    if std::env::var_os("HOLDINGS").is_some() {
        return ranks(0).run(body);
    }
    assert_flat(|size| {
        let folder = tempfile::tempdir().unwrap();
        ranks(size).under(&[format!("HOLDINGS={}", folder.path().display()).leak()]).run(body);
        let files = std::fs::read_dir(&folder).unwrap().flatten();
        files.map(|file| std::fs::read_to_string(file.path()).unwrap()).collect()
    });
}

#[test]
#[ignore = "needs Open MPI"]
fn nor_does_a_rank_of_an_mpi() {
    assert_flat(|size| {
        mpi::run(&format!("sinew exec run openmpi {size} holdings.c")).expect(0).out
    });
}

#[test]
fn ranks_that_cannot_open_the_segment_or_attach_still_reach_all() {
    let settings = || {
        match own_rank() % 3 {
            // It cannot list another's descriptors.
            0 => forbid(&[libc::SYS_getdents64]),
            1 => forbid(&sinew_tests::ATTACH),
            _ => {}
        }
        Job::builder()
    };
    ranks(RANKS).run_with(settings, |job, world| {
        all_to_all(job, world)?;
        let mut with_rings = [0];
        let has_rings = usize::from(mappings("memfd:sinew-ring") > RANKS);
        world.allreduce(&[has_rings], &mut with_rings, sinew::Op::Sum)?;
        // One of the four may be the rank whose file all take.
        assert!((3..=4).contains(&with_rings[0]), "{with_rings:?}");
        Ok(())
    });
}

#[test]
#[ignore = "needs root"]
fn so_do_ranks_in_pid_namespaces_of_their_own() {
    let check = "check -c alltoall,bcast -t world -d int32 -m 1:100000:100";
    let (program, wrapper) = (sinew_tests::program(), "unshare --pid --fork --mount-proc");
    mpi::run(&format!("sinew run -n {RANKS} {wrapper} {} {check}", program.display()))
        .expect(0)
        .says("on 12 ranks");
}

static PAGE: AtomicUsize = AtomicUsize::new(0);

/// Two pages of `bytes(seed)`. Whoever reads the second first runs `interruption`.
fn with_trap(seed: usize, interruption: fn()) -> &'static [u8] {
    static INTERRUPTION: std::sync::OnceLock<fn()> = std::sync::OnceLock::new();
    extern "C" fn handle(_: i32) {
        INTERRUPTION.get().unwrap()();
        // SAFETY: it is the page that was protected.
        unsafe { libc::mprotect(PAGE.load(Relaxed) as *mut _, 1, libc::PROT_READ) };
    }
    INTERRUPTION.get_or_init(|| interruption);
    let (page, access) = (rustix::param::page_size(), libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: the mapping is new and is never unmapped. The handler runs only within a copy, which holds no lock.
    unsafe {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let second = libc::mmap(std::ptr::null_mut(), 2 * page, access, flags, -1, 0).add(page);
        let data = std::slice::from_raw_parts_mut(second.cast::<u8>().sub(1000), 2000);
        data.copy_from_slice(&bytes(seed, 2000));
        PAGE.store(second as usize, Relaxed);
        libc::signal(libc::SIGSEGV, handle as extern "C" fn(i32) as usize);
        libc::mprotect(second, page, libc::PROT_NONE);
        data
    }
}

#[test]
fn writers_that_are_killed_or_stopped_in_mid_packet_hold_up_no_other() {
    ranks(RANKS).losing(1).run(|_, world| {
        let (me, mut room) = (world.rank(), [0u8; 2000]);
        world.barrier()?;
        match me {
            0 => {
                for round in 0..50 {
                    for rank in 3..RANKS {
                        world.recv(rank, 0, &mut room)?;
                        assert!(room[..] == bytes(rank * round, 2000));
                    }
                }
                world.recv(1, 0, &mut room).map(|_| assert_eq!(room[0], 1))?;
                assert_lost(world.recv(1, 0, &mut room), 1, Fault::Died);
                assert_eq!(world.try_probe(2, 0)?, None);
                announce("go on");
                world.recv(2, 0, &mut room).map(|_| assert!(room[..] == bytes(2, 2000)))
            }
            1 => {
                world.send(0, 0, &[1u8])?;
                world.send(
                    0,
                    0,
                    with_trap(1, || {
                        announce("killed");
                        die()
                    }),
                )
            }
            2 => world.send(0, 0, with_trap(2, || (announce("stopped"), await_event("go on")).0)),
            _ => {
                ["killed", "stopped"].into_iter().for_each(await_event);
                (0..50).try_for_each(|round| world.send(0, 0, &bytes(me * round, 2000)))
            }
        }
    });
}

#[test]
fn order_is_kept_as_rings_are_borrowed_and_given_back() {
    const BURSTS: usize = 4;
    const EACH: usize = 300;
    let settings = || {
        let log = std::fs::File::create(shared_file(&format!("log-{}", own_rank()))).unwrap();
        // SAFETY: it takes no pointers.
        (own_rank() > 0).then(|| unsafe { libc::dup2(log.as_raw_fd(), 2) });
        Job::builder().set("LOG_LEVEL", if own_rank() > 0 { "debug" } else { "warn" })
    };
    let length = |number: usize| [1, 1, 9, 80][number % 4];
    ranks(RANKS).run_with(settings, |job, world| {
        if world.rank() > 0 {
            for burst in 0..BURSTS {
                let mut numbers = burst * EACH..(burst + 1) * EACH;
                numbers.try_for_each(|number| world.send(0, 0, &vec![number; length(number)]))?;
                idle(job);
            }
            return world.barrier();
        }
        // It is away at first, so that a ring and the packets on both sides of it wait together.
        std::thread::sleep(Duration::from_millis(500));
        let (mut next, mut room) = ([0; RANKS], [0usize; 80]);
        for _ in 0..BURSTS * EACH * (RANKS - 1) {
            let status = world.recv(Source::Any, 0, &mut room)?;
            let number = next[status.source];
            assert_eq!(room[..length(number)], vec![number; length(number)]);
            next[status.source] += 1;
        }
        world.barrier()?;
        let log = |rank| std::fs::read_to_string(shared_file(&format!("log-{rank}"))).unwrap();
        let logs = String::from_iter((1..RANKS).map(log));
        let counts = ["borrowed", "returned"]
            .map(|it| logs.matches(&format!("{it} a ring of rank 0")).count());
        // There are eight, so some have been lent again.
        assert!(counts.iter().all(|&count| count > 8), "{counts:?}");
        Ok(())
    });
}

/// Fails unless a good part are well below the longest sleep, which is how long a lost wake-up takes.
fn assert_prompt(mut delays: Vec<Duration>) {
    delays.sort();
    assert!(delays[delays.len() / 4] < Duration::from_millis(40), "{delays:?}");
}

#[test]
fn a_reader_asleep_on_its_queue_is_woken_and_so_is_a_writer_that_waits_for_room() {
    ranks(RANKS).run(|_, world| {
        let mut room = [0u8; 8000];
        if world.rank() > 0 {
            world.recv(0, 0, &mut room)?;
            world.send(0, 0, &[0u8])?;
            // More than the queue has long blocks, and too few to earn a ring.
            (0..50).try_for_each(|_| world.send(0, 1, &room))?;
            return world.barrier();
        }
        let (mut readers, mut writers) = (Vec::new(), Vec::new());
        for rank in 1..RANKS {
            std::thread::sleep(Duration::from_millis(10));
            let start = Instant::now();
            world.send(rank, 0, &[0u8]).and_then(|()| world.recv(rank, 0, &mut room))?;
            readers.push(start.elapsed());
            std::thread::sleep(Duration::from_millis(20));
            let start = Instant::now();
            (0..50).try_for_each(|_| world.recv(rank, 1, &mut room).map(drop))?;
            writers.push(start.elapsed());
        }
        [readers, writers].into_iter().for_each(assert_prompt);
        world.barrier()
    });
}

#[test]
fn a_first_message_needs_nothing_of_a_reader_whose_queue_others_have_filled() {
    ranks(RANKS).run(|job, world| {
        let (me, mut room) = (world.rank(), [0u8; 8000]);
        world.barrier()?;
        match me {
            0 => {
                announce("away");
                (2..RANKS).for_each(|rank| await_event(&format!("sent-{rank}")));
                for rank in (1..RANKS).chain([1; 49]) {
                    world.recv(rank, 0, &mut room)?;
                    assert!(room[..] == bytes(rank, 8000));
                }
            }
            1 => {
                await_event("away");
                let sends = [(); 50].map(|()| world.start_send(0, 0, bytes(1, 8000)));
                job.worker().progress();
                assert!(!sends[49].test(), "the queue is full");
                announce("full");
                sends.into_iter().try_for_each(|send| send.wait().0.map(drop))?;
            }
            _ => {
                await_event("full");
                world.send(0, 0, &bytes(me, 8000))?;
                announce(&format!("sent-{me}"));
            }
        }
        Ok(())
    });
}

#[test]
fn a_death_is_named_to_all_that_wait_or_talk_though_a_child_lives_and_leaving_is_no_death() {
    ranks(RANKS).losing(10).losing(11).run(|job, world| {
        world.barrier()?;
        let (me, victim) = (world.rank(), 10 + world.rank() % 2);
        match me {
            0 | 1 => assert_lost(world.recv(victim, 0, &mut [0u8]), victim, Fault::Died),
            2 | 3 => {
                assert_lost(world.send_sync(victim, 0, &bytes(0, 1 << 20)), victim, Fault::Died)
            }
            4 | 5 => {
                let flood = (0..1 << 24).try_for_each(|_| world.send(victim, 0, &[0u8]));
                assert_lost(flood, victim, Fault::Died);
            }
            6 => {
                let request = world.start_recv(victim, 0, vec![0u8]);
                eventually("the receive to fail", || request.test());
                assert_lost(request.wait().0, victim, Fault::Died);
            }
            7 => {
                let ended = sinew_tests::block_on(world.endpoint(victim)?.ended());
                assert_lost(Err::<(), _>(ended), victim, Fault::Died);
            }
            8 => (0..8)
                .for_each(|rank| assert_lost(world.recv(rank, 0, &mut [0u8]), rank, Fault::Left)),
            9 => {
                await_event("8 is done");
                (0..9).for_each(|rank| {
                    assert_lost(world.recv(rank, 0, &mut [0u8]), rank, Fault::Left)
                });
            }
            _ => {
                idle(job);
                // SAFETY: the child only looks at a file, and sleeps.
                if me == 11 && unsafe { libc::fork() } == 0 {
                    eventually("the others", || !shared_file("").exists());
                }
                die();
            }
        }
        (me == 8).then(|| announce("8 is done"));
        Ok(())
    });
}

#[test]
fn every_rank_reaches_every_region_directly_until_that_is_withdrawn() {
    ranks(RANKS).run(|job, world| {
        let (me, region) = (world.rank(), job.worker().allocate(RANKS, Rights::all())?);
        let mut keys = [[0; sinew::Key::SIZE]; RANKS];
        world.allgather(&region.key().to_bytes(), keys.as_flattened_mut())?;
        let mut remotes = Vec::new();
        for rank in (0..RANKS).filter(|&rank| rank != me) {
            let key = sinew::Key::from_bytes(&keys[rank]).unwrap();
            let remote = world.endpoint(rank)?.attach(key).wait()?;
            remote.put(me, &[me as u8]).and_then(|()| world.endpoint(rank)?.flush().wait())?;
            assert!(remote.is_direct());
            remotes.push(remote);
        }
        let mut found = [0u8; RANKS];
        world.barrier().and(region.write(me, &[me as u8])).and(region.read(0, &mut found))?;
        assert_eq!(found, std::array::from_fn(|rank| rank as u8));
        assert_eq!(mappings("memfd:sinew-ring"), 0);
        drop(region);
        world.barrier()?;
        assert!(remotes.iter().all(|it| matches!(it.put(0, &[1u8]), Err(Error::Denied(_)))));
        world.barrier()
    });
}
