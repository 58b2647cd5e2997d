//! Sharing a process with an application that forks, takes signals, remaps memory, or just exits.

use sinew::{Fault, Job, Op, Result, Team};
use sinew_tests::{
    announce, assert_lost, await_event, bytes, die, finish, heap, holdings, mpi, ranks,
};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

#[global_allocator]
static HEAP: heap::Counting = heap::Counting;

const LANES: &[&str] = &["SINEW_TLS=shm", "SINEW_TLS=tcp", "SINEW_TLS=udp"];

/// Messages of every protocol, and collectives, between two ranks.
fn converse(world: &Team) -> Result<()> {
    let other = 1 - world.rank();
    for length in [8, 5000, 100_000, 3 << 20] {
        let (data, mut room, mut sum) =
            (bytes(length + world.rank(), length), vec![0u8; length], [0]);
        world.scope(|scope| {
            scope.send(other, 1, &data).and_then(|_| scope.recv(other, 1, &mut room)).map(drop)
        })?;
        world.allreduce(&[length], &mut sum, Op::Sum)?;
        assert!(room == bytes(length + other, length) && sum == [2 * length]);
    }
    Ok(())
}

/// Runs `child` in a forked copy of this process, and returns that one's id.
fn fork(child: impl FnOnce()) -> i32 {
    // SAFETY: the child has only this thread, and uses no lock that another could hold.
    unsafe {
        let id = libc::fork();
        if id == 0 {
            child();
            libc::_exit(0);
        }
        id
    }
}

#[test]
fn fork_and_system_in_mid_job_disturb_nothing() {
    ranks(2).under(LANES).run(|_, _| {
        let mut job = Some(Job::join()?);
        for _ in 0..3 {
            let world = job.as_ref().unwrap().world();
            let pending = world.start_send(1 - world.rank(), 9, bytes(1, 1 << 20));
            converse(&world)?;
            // SAFETY: it is a C string.
            assert_eq!(unsafe { libc::system(c"true".as_ptr()) }, 0);
            let mut room = vec![0u8; 1 << 20];
            world.recv(1 - world.rank(), 9, &mut room)?;
            assert!(room == bytes(1, 1 << 20) && pending.wait().0.is_ok());
            drop(world);
            let (child, mut status) = (fork(|| drop(job.take())), -1);
            // SAFETY: it writes one `int`.
            assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        }
        converse(&job.unwrap().world())
    });
}

#[test]
fn a_forked_child_does_not_hide_its_parents_death() {
    ranks(2).losing(1).under(&["SINEW_TLS=shm", "SINEW_TLS=udp SINEW_TIMEOUT=3s"]).run(
        |_, world| {
            converse(world)?;
            if world.rank() == 1 {
                fork(|| std::thread::sleep(Duration::from_secs(100)));
                die();
            }
            let (start, is_local) = (Instant::now(), world.route(1, &[0u8])?.starts_with("shm"));
            assert_lost(
                world.recv(1, 0, &mut [0u8]),
                1,
                if is_local { Fault::Died } else { Fault::Silent },
            );
            assert!(start.elapsed() < Duration::from_secs(20));
            Ok(())
        },
    );
}

static TICKS: AtomicUsize = AtomicUsize::new(0);

/// Interrupts this thread a thousand times a second, with no `SA_RESTART`.
fn tick() {
    extern "C" fn count(_: i32) {
        TICKS.fetch_add(1, Relaxed);
    }
    // SAFETY: zeros are valid for all three, and the handler touches only an atomic.
    unsafe {
        let (mut action, mut event, mut timer): (libc::sigaction, libc::sigevent, _) =
            std::mem::zeroed();
        action.sa_sigaction = count as extern "C" fn(i32) as usize;
        (event.sigev_notify, event.sigev_signo, event.sigev_notify_thread_id) =
            (libc::SIGEV_THREAD_ID, libc::SIGALRM, libc::gettid());
        let period = libc::timespec { tv_sec: 0, tv_nsec: 1_000_000 };
        assert_eq!(libc::sigaction(libc::SIGALRM, &action, std::ptr::null_mut()), 0);
        assert_eq!(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer), 0);
        libc::timer_settime(
            timer,
            0,
            &libc::itimerspec { it_interval: period, it_value: period },
            std::ptr::null_mut(),
        );
    }
}

#[test]
fn a_signal_every_millisecond_interrupts_nothing() {
    ranks(2).under(LANES).run_with(
        || (tick(), Job::builder()).1,
        |_, world| {
            while TICKS.load(Relaxed) < 20 {
                std::thread::sleep(Duration::from_millis(1));
            }
            (0..4).try_for_each(|round| {
                (world.rank() == round % 2).then(|| std::thread::sleep(Duration::from_millis(30)));
                converse(world)
            })
        },
    );
}

#[test]
fn time_outs_still_end_under_such_signals() {
    ranks(1).run(|_, _| {
        // It takes calls, and never answers.
        let mute = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let builder = || Job::builder().set("TIMEOUT", "200ms").set("SIZE", 2);
        tick();
        let error =
            builder().set("RANK", 1).set("ROOT", mute.local_addr().unwrap()).join().unwrap_err();
        assert!(error.to_string().contains("rank 0 did not answer"), "{error}");
        let error =
            builder().set("ROOT", format!("@mute-{}", std::process::id())).join().unwrap_err();
        assert!(error.to_string().contains("rank 1 did not reach"), "{error}");
        Ok(())
    });
}

/// What is done at each signal.
fn dispositions() -> Vec<usize> {
    // SAFETY: zeros are a valid action, and none is installed.
    let handler = |signal| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction
    };
    (1..=64).map(handler).collect()
}

#[test]
fn no_handler_is_installed_and_no_sigpipe_is_raised() {
    let before = std::cell::OnceCell::new();
    let prepare = || {
        // SAFETY: it installs no handler. Rust ignores this signal, and C does not.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        (before.get_or_init(dispositions), Job::builder()).1
    };
    ranks(2).losing(1).under(LANES).run_with(prepare, |_, world| {
        converse(world)?;
        assert_eq!(before.get(), Some(&dispositions()));
        if world.rank() == 1 {
            await_event("0 is ready");
            die();
        }
        announce("0 is ready");
        std::thread::sleep(Duration::from_millis(100));
        assert_lost((0..1 << 24).try_for_each(|_| world.send(1, 0, &[0u8; 1000])), 1, Fault::Died);
        Ok(())
    });
}

#[test]
fn every_descriptor_is_closed_on_exec() {
    let inherited = || finish(Command::new("ls").arg("/proc/self/fd")).expect(0).out;
    let before = inherited();
    ranks(3).under(&["", "SINEW_TLS=tcp", "SINEW_TLS=udp"]).run(|job, world| {
        let (mut buffer, worker) = (job.buffer::<u8>(1 << 20)?, job.worker());
        let _kept = (worker.allocate(4096, sinew::Rights::all())?, worker.arm()?);
        (0..3).try_for_each(|root| world.bcast(root, &mut buffer))?;
        assert!(holdings()[0] > 8);
        assert_eq!(inherited(), before);
        world.barrier()
    });
}

#[test]
fn a_buffer_that_is_mapped_anew_at_the_same_address_sends_its_new_bytes() {
    ranks(2)
        .under(if sinew_tests::card_lane().is_some() { &["SINEW_ZCOPY_THRESH=32K"] } else { LANES })
        .run(|_, world| {
            let (length, mut place) = (2 << 20, std::ptr::null_mut());
            for round in 0..6 {
                let flags = libc::MAP_PRIVATE
                    | libc::MAP_ANONYMOUS
                    | if round > 0 { libc::MAP_FIXED } else { 0 };
                // SAFETY: it replaces only our own last mapping, to which nothing refers any more.
                let memory = unsafe {
                    place =
                        libc::mmap(place, length, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
                    std::slice::from_raw_parts_mut(place.cast::<u8>(), length)
                };
                if world.rank() == 0 {
                    memory.copy_from_slice(&bytes(round, length));
                    world.send(1, 0, memory)?;
                } else {
                    world.recv(0, 0, memory)?;
                    assert!(*memory == bytes(round, length));
                }
            }
            Ok(())
        });
}

#[test]
#[ignore = "needs libibverbs and libmlx5"]
fn so_it_does_through_a_card() {
    let mut command =
        sinew_tests::Model::new("").command("TLS=rc_mlx5", std::env::current_exe().unwrap());
    finish(command.arg("a_buffer_that_is_mapped_anew").env("TEST_CARD_LANE", "rc_mlx5"))
        .expect(0)
        .says("1 passed");
}

#[test]
fn two_instances_in_one_process_keep_apart() {
    ranks(2).under(LANES).run(|_, world| {
        let (second, other, mut room) = (
            Job::builder()
                .set("ROOT", format!("{}-2", std::env::var("SINEW_ROOT").unwrap()))
                .join()?
                .world(),
            1 - world.rank(),
            [0u8],
        );
        world.send(other, 5, &[1u8]).and(second.send(other, 5, &[2u8]))?;
        assert_eq!(
            (
                second.recv(other, 5, &mut room).map(|_| room)?,
                world.recv(other, 5, &mut room).map(|_| room)?
            ),
            ([2], [1])
        );
        converse(&second)?;
        drop(second);
        converse(world)
    });
}

#[test]
#[ignore = "takes long"]
fn a_thousand_starts_and_stops_leave_nothing() {
    ranks(2).run(|_, world| {
        let mut settled = None;
        for round in 0..1000 {
            let lane = ["shm", "shm", "shm", "tcp", "udp"][round % 5];
            let root = format!("{}-{round}", std::env::var("SINEW_ROOT").unwrap());
            Job::builder().set("TLS", lane).set("ROOT", root).join()?.world().allreduce(
                &[1; 1000],
                &mut [0; 1000],
                Op::Sum,
            )?;
            world.barrier()?;
            if round % 100 == 99 {
                // A thread that has been joined may linger for a moment.
                std::thread::sleep(Duration::from_millis(20));
                let (held, heap) = *settled.get_or_insert((holdings(), heap::bytes()));
                assert!(
                    holdings() == held && heap::bytes() < heap + 4096,
                    "{held:?} {heap}, then {:?} {}",
                    holdings(),
                    heap::bytes()
                );
            }
        }
        Ok(())
    });
}

#[test]
fn a_rank_that_exits_without_leaving_is_named_and_hangs_nobody() {
    ranks(2).losing(1).under(LANES).run(|_, world| {
        converse(world)?;
        if world.rank() == 1 {
            let _pending =
                (world.start_send(0, 3, bytes(0, 1 << 20)), world.start_recv(0, 4, vec![0u8]));
            await_event("0 has conversed");
            std::process::exit(0);
        }
        announce("0 has conversed");
        assert_lost(world.recv(1, 0, &mut [0u8]), 1, Fault::Died);
        Ok(())
    });
}

#[test]
#[ignore = "needs a static C library"]
fn a_static_program_runs_on_each_lane() {
    let folder = tempfile::tempdir().unwrap();
    let (built, libraries) =
        (folder.path().join("heat"), sinew_tests::program().with_file_name(""));
    let mut rustc = mpi::command(&format!(
        "rustc --edition=2024 -Ctarget-feature=+crt-static --extern sinew={0}libsinew.rlib -L{0}deps -o",
        libraries.display()
    ));
    finish(rustc.arg(&built).arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../host/examples/heat.rs")))
        .expect(0);
    finish(Command::new("ldd").arg(&built)).says("statically linked");
    let usual =
        finish(sinew_tests::sinew("run -n 3").arg(sinew_tests::example("heat"))).expect(0).out;
    for lane in LANES {
        assert_eq!(
            finish(mpi::command(&format!("{lane} sinew run -n 3")).arg(&built)).expect(0).out,
            usual
        );
    }
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn an_mpi_program_may_do_all_that_too() {
    for (stack, lane) in [("openmpi", "shm"), ("openmpi", "tcp"), ("mpich", "udp")] {
        mpi::run(&format!(
            "MPIR_CVAR_NOLOCAL=1 SINEW_TLS={lane} sinew exec run {stack} 2 process.c"
        ))
        .expect(0)
        .says("process passed");
    }
}
