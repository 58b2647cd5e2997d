//! Threads, descriptors, futures, idling, and what a long wait and a closing worker report.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sinew::{Admission, Atomic, Endpoint, Op, Plan, Rights, Worker};
use sinew_tests::{block_on, bytes, connected, finish, on, ranks, sinew};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::time::Duration;

fn is_readable(worker: &Worker, seconds: i64) -> bool {
    poll(&mut [PollFd::new(worker, PollFlags::IN)], Some(&Timespec { tv_sec: seconds, tv_nsec: 0 }))
        .unwrap()
        > 0
}

/// Only the descriptor wakes either side, so one lost wake-up stops both.
#[test]
fn no_wake_up_is_lost_on_the_descriptor() {
    for (lanes, _) in sinew_tests::lanes() {
        let side = |worker: &Worker, peer: Endpoint| {
            let mut rng = fastrand::Rng::with_seed(std::ptr::from_ref(worker).addr() as u64);
            for round in 0..1500 {
                let size = if round % 100 == 0 { 1 << 20 } else { 8 };
                let mut both =
                    [peer.start_recv(1, vec![0u8; size]), peer.start_send(1, bytes(round, size))];
                while !both.iter_mut().all(|promise| promise.test()) {
                    if worker.arm()? {
                        // The lanes' own thread takes a turn when we stay away.
                        std::thread::sleep(Duration::from_micros(if rng.u8(..) == 0 {
                            25_000
                        } else {
                            0
                        }));
                        assert!(is_readable(worker, 30), "in round {round} on {lanes}");
                    }
                }
                let [received, _] = both.map(|promise| promise.wait().1);
                assert!(received == bytes(round, size));
            }
            Ok(())
        };
        // No timer comes to the rescue.
        connected(&on(lanes).set("TIMEOUT", "10m"), side, side);
    }
}

#[test]
fn an_armed_descriptor_is_quiet_until_there_is_news() {
    let turn = Barrier::new(2);
    let server = |worker: &Worker, client: Endpoint| {
        client.recv::<u8>(0, &mut []).and(client.send::<u8>(0, &[]))?;
        turn.wait();
        while !worker.arm()? {}
        assert!(!is_readable(worker, 0));
        turn.wait();
        assert!(is_readable(worker, 30));
        client.recv::<u8>(1, &mut []).map(drop)
    };
    connected(&on("all"), server, |_, server| {
        server.send::<u8>(0, &[]).and(server.recv::<u8>(0, &mut []))?;
        turn.wait();
        turn.wait();
        server.send::<u8>(1, &[])
    });
}

#[test]
fn threads_share_a_worker() {
    const THREADS: u64 = 6;
    for (lanes, _) in sinew_tests::lanes() {
        let (server, client) =
            (on(lanes).shared_worker().unwrap(), on(lanes).shared_worker().unwrap());
        let listener = server.listen("127.0.0.1:0", Admission::Loopback).unwrap();
        let (call, calls) =
            (client.connect(listener.local_addr(), None), Arc::new(AtomicUsize::new(0)));
        let (region, theirs) =
            (server.register(vec![0u64], Rights::ATOMIC).unwrap(), calls.clone());
        server.set_handler(1, move |_| _ = theirs.fetch_add(1, SeqCst));
        let connecting = std::thread::spawn(|| call.wait().unwrap());
        let (near, far) =
            (listener.next_caller().wait().accept().unwrap(), connecting.join().unwrap());
        std::thread::scope(|scope| {
            for tag in 0..THREADS {
                let (near, far, key) = (&near, &far, region.key());
                scope.spawn(move || {
                    let mut room = vec![0u8; 100_000];
                    for _ in 0..200 {
                        let length = near.recv(tag, &mut room).unwrap().bytes;
                        near.send(tag, &room[..length]).unwrap();
                    }
                });
                scope.spawn(move || {
                    let counter = far.attach(key).wait().unwrap();
                    for round in 0..200 {
                        let data = bytes(
                            round + tag as usize,
                            if round % 20 == 0 { 100_000 } else { round },
                        );
                        counter
                            .fetch(0, Atomic::Add(1u64))
                            .and(far.send_active(1, &[], b""))
                            .unwrap();
                        // Others go to sleep meanwhile.
                        std::thread::sleep(Duration::from_micros(if round % 16 == 0 {
                            2000
                        } else {
                            0
                        }));
                        let echo = far.start_recv(tag, vec![0u8; data.len()]);
                        far.send(tag, &data).unwrap();
                        assert!(block_on(echo).1 == data);
                    }
                });
            }
        });
        server.wait_until(|| calls.load(SeqCst) == 200 * THREADS as usize);
        assert_eq!(region.deregister(), [200 * THREADS]);
        (near.abort(), far.abort()).0
    }
}

#[test]
fn a_stream_and_a_condition_are_futures() {
    let (sent, seen) = (bytes(2, 3 << 20), Arc::new(AtomicUsize::new(0)));
    let server = |worker: &Worker, client: Endpoint| {
        let (stream, mut received, mut room) = (client.stream(), Vec::<u8>::new(), [0; 5000]);
        let count = seen.clone();
        worker.set_handler(1, move |_| _ = count.fetch_add(1, SeqCst));
        block_on(async {
            while let length @ 1.. = stream.read_some(&mut room).await? {
                received.extend(&room[..length]);
            }
            client.send(0, b"ready")?;
            worker.until(|| seen.load(SeqCst) == 1).await;
            assert!(received == sent);
            Ok(())
        })
    };
    connected(&on("shm"), server, |_, server| {
        let (stream, mut rest) = (server.stream(), &sent[..]);
        block_on(async {
            while !rest.is_empty() {
                rest = &rest[stream.write_some(rest).await?..];
            }
            std::future::poll_fn(|context| stream.poll_flush(context)).await
        })?;
        stream.shutdown()?;
        server.recv(0, &mut [0u8; 5])?;
        server.send_active(1, b"", b"")
    });
}

#[test]
fn a_teams_requests_are_futures_and_handlers_run_inside_its_waits() {
    ranks(3).under(&["", "SINEW_TLS=udp"]).run(|job, world| {
        let (next, worker) = ((world.rank() + 1) % 3, job.worker());
        std::thread::sleep(Duration::from_millis(20 * world.rank() as u64));
        block_on(async {
            let (send, mut sum) = (
                world.start_send(next, 0, bytes(1, 1 << 20)),
                world.persistent_in_place(&Plan::allreduce(Op::Sum), vec![1u32]),
            );
            sum.start()?;
            assert!(
                world.start_recv(sinew::Source::Any, 0, vec![0u8; 1 << 20]).await.1
                    == bytes(1, 1 << 20)
            );
            send.await.0.and((&mut sum).await)?;
            sum.output().map(|sum| assert_eq!(sum, [3]))
        })?;
        let team = world.clone();
        worker.set_handler(1, move |message| {
            team.send(message.endpoint().id(), 5, message.header()).unwrap()
        });
        world.barrier()?;
        if world.rank() == 0 {
            world.endpoint(1)?.send_active(1, b"ping", b"")?;
            world.recv(1, 5, &mut [0u8; 4])?;
        }
        world.barrier()
    });
}

/// It counts this process's own processor time, so the machine's load does not matter.
#[test]
fn an_idle_waiting_worker_does_not_spin() {
    ranks(3).run(|_, world| {
        let used = || {
            Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime))
                .unwrap()
        };
        let (waiters, lanes) = (
            Barrier::new(2),
            sinew_tests::card_lane().unwrap_or(["all", "tcp", "udp"][world.rank()]),
        );
        let server = |_: &Worker, client: Endpoint| {
            client.recv::<u8>(0, &mut [])?;
            waiters.wait();
            client.recv::<u8>(1, &mut []).and(block_on(client.start_recv(1, vec![0u8])).0).map(drop)
        };
        connected(&on(lanes), server, |_, server| {
            server.send::<u8>(0, &[]).and(server.flush().wait())?;
            waiters.wait();
            for how in ["in a call", "as a future"] {
                let before = used();
                std::thread::sleep(Duration::from_secs(3));
                // Both workers are in this process.
                let each = (used() - before) / 2;
                println!("{lanes}, {how}: {each:?} in 3 s");
                assert!(each < Duration::from_millis(300), "{each:?} on {lanes}, {how}");
                server.send::<u8>(1, &[])?;
            }
            Ok(())
        });
        Ok(())
    });
}

#[test]
fn a_long_wait_says_once_what_it_waits_for_and_what_nearly_matches() {
    let log = || {
        sinew::Job::builder()
            .set("STALL_WARN", "100ms")
            .set("LOG_FILE", sinew_tests::shared_file("log").display())
    };
    ranks(2).run_with(log, |_, world| {
        let told = |text: &str| std::fs::read_to_string(sinew_tests::shared_file("log")).unwrap().matches(text).count();
        let other = world.duplicate()?;
        if world.rank() == 0 {
            world.recv(1, 7, &mut [0u8])?;
            return world.send_sync(1, 3, &[0u8]).and(world.barrier());
        }
        world.send(0, 8, &[0u8; 5]).and(other.send(0, 7, &[0u8; 6])).and(other.send(0, 9, &[0u8; 7]))?;
        let expected = "a message from rank 1 with tag 7. Unexpected messages that nearly match (2): 5 bytes from rank 1 with tag 8; 6 bytes from rank 1 with tag 7, on another team";
        sinew_tests::eventually("the report", || told(expected) > 0);
        std::thread::sleep(Duration::from_millis(500));
        assert_eq!(told(expected), 1);
        world.send(0, 7, &[0u8])?;
        sinew_tests::eventually("the send's report", || told("for rank 1 to receive the message with tag 3") == 1);
        world.recv(0, 3, &mut [0u8])?;
        sinew_tests::eventually("the barrier's report", || told("for rank 1 in barrier (shm direct)") == 1);
        world.barrier()
    });
}

#[test]
fn counters_are_printed_at_exit_when_asked_for() {
    let printed =
        finish(sinew("bench latency --sizes 8,1M --nodes 2").env("SINEW_STATS", "y")).expect(0).err;
    assert_eq!(printed.matches("] counters\nLANE").count(), 2, "{printed}");
    assert!(
        printed.lines().any(|row| row.starts_with("tcp")
            && row.contains("rank 1")
            && row.contains("rndv-pipeline")),
        "{printed}"
    );
}

#[test]
fn datagrams_that_are_not_answered_count_as_retransmissions() {
    let turn = Barrier::new(2);
    let server = |worker: &Worker, client: Endpoint| {
        client.recv::<u8>(0, &mut []).and(client.send::<u8>(3, &[]))?;
        worker.progress();
        let before = client.counters().retransmissions;
        turn.wait();
        client.send::<u8>(1, &[])?;
        worker.wait_until(|| client.counters().retransmissions > before);
        turn.wait();
        client.recv::<u8>(2, &mut []).map(drop)
    };
    connected(&on("udp"), server, |_, server| {
        server.send::<u8>(0, &[]).and(server.recv::<u8>(3, &mut []))?;
        turn.wait();
        turn.wait();
        server.recv::<u8>(1, &mut [])?;
        server.send::<u8>(2, &[])
    });
}

#[test]
fn a_probe_and_an_await_report_their_stalls_too() {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("log");
    let told = |text: &str| std::fs::read_to_string(&log).unwrap().matches(text).count() == 1;
    connected(
        // The reminder of the connection's time-out comes first, and must not displace the report's.
        &on("all").set("TIMEOUT", "2s").set("STALL_WARN", "1200ms").set("LOG_FILE", log.display()),
        |_, client| {
            client.probe(4).wait()?;
            let error = block_on(client.start_recv(5, vec![0u8; 1])).0.unwrap_err();
            assert!(error.to_string().starts_with("the message from endpoint 1 with"), "{error}");
            Ok(())
        },
        |_, server| {
            for tag in [4, 5] {
                let report = format!("a message from endpoint 1 with tag {tag}");
                sinew_tests::eventually(&report, || told(&report));
                server.send(tag, b"late")?;
            }
            Ok(())
        },
    );
}

#[test]
fn a_waker_that_panics_costs_other_futures_nothing() {
    struct Panics(AtomicUsize);
    impl std::task::Wake for Panics {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, SeqCst);
            panic!("an executor's fault");
        }
    }
    let (woken, go) = (Arc::new(Panics(AtomicUsize::new(0))), Barrier::new(2));
    connected(
        &on("all"),
        |_, client| {
            let (mut doomed, waker) = (client.start_recv(1, vec![0u8; 1]), woken.clone().into());
            let mut context = std::task::Context::from_waker(&waker);
            assert!(std::pin::Pin::new(&mut doomed).poll(&mut context).is_pending());
            go.wait();
            sinew_tests::eventually("the wake", || woken.0.load(SeqCst) > 0);
            go.wait();
            block_on(client.start_recv(2, vec![0u8; 1])).0.map(drop)
        },
        |_, server| {
            go.wait();
            server.send(1, &[1u8])?;
            go.wait();
            std::thread::sleep(Duration::from_millis(50));
            server.send(2, &[2u8])
        },
    );
}

#[test]
fn an_awaited_send_goes_on_as_soon_as_a_reader_that_paused_does() {
    const LENGTH: usize = 64 << 20;
    // With so long a time-out, no timer of the lane's stands in for a lost wake-up for five seconds.
    connected(
        &on("tcp").set("TIMEOUT", "1h"),
        |_, client| block_on(client.start_send(1, vec![1u8; LENGTH])).0.map(drop),
        |_, server| {
            let (mut receive, mut turns) = (server.start_recv(1, vec![0u8; LENGTH]), 0);
            while !receive.test() {
                std::thread::sleep(Duration::from_millis(30));
                turns += 1;
                assert!(turns < 160, "the sender sleeps while there is room");
            }
            receive.wait().0.map(drop)
        },
    );
}
