//! What reaches memory through a card, and in which order, on a model that reorders and a peer that guesses.

use sinew::raw::{JobSize, RawWorker, from_anyone};
use sinew::{Admission, Atomic, Endpoint, Job, Key, Region, Remote, Result, Rights, Worker};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use sinew_tests::{
    Model, announce, await_event, bytes, card_lane, eventually, finish, guess_keys, is_on_model,
    on, ranks,
};
use std::process::Command;

const CONNECTED: [&str; 3] = ["rc_verbs", "rc_mlx5", "dc_mlx5"];
const ROUNDS: u64 = 40;
/// Inline, staged and registered.
const WORDS: [usize; 3] = [2, 500, 5000];

/// Runs `body` on two ranks whose cards place data out of order, with a region of rank 0's.
fn out_of_order(body: impl FnOnce(&Job, &Region<()>, &Remote) -> Result<()>) {
    if !is_on_model() {
        for lane in CONNECTED {
            let model = Model::new("adaptive,global_atomics");
            model.run(lane, "ZCOPY_THRESH=16K");
            assert!(model.ledger()("delayed") >= ROUNDS, "on {lane}");
        }
        return;
    }
    ranks(2).run(|job, world| {
        let region = job.worker().allocate(1 << 20, Rights::all())?;
        let mut key = region.key().to_bytes();
        world.bcast(0, &mut key)?;
        let remote = world.endpoint(0)?.attach(Key::from_bytes(&key).unwrap()).wait()?;
        assert!(world.rank() == 0 || remote.is_offloaded());
        world.barrier()?;
        body(job, &region, &remote)?;
        world.barrier()
    });
}

#[track_caller]
fn assert_holds(region: &Region<()>, round: u64) {
    let mut data = vec![0u64; WORDS[round as usize % 3]];
    region.read(8, &mut data).unwrap();
    assert_eq!(data.iter().find(|&&word| word != round), None, "in round {round}");
}

#[test]
#[ignore = "needs libibverbs and libmlx5"]
fn a_flag_that_is_put_or_added_behind_data_never_lands_before_it() {
    out_of_order(|job, region, remote| {
        for round in 1..=ROUNDS {
            if job.world().rank() == 0 {
                while region.fetch(0, Atomic::Add(0u64))? != round {
                    std::thread::yield_now();
                }
                assert_holds(region, round);
            } else {
                let data = remote.start_put(8, vec![round; WORDS[round as usize % 3]]);
                match round % 2 {
                    0 => remote.put(0, &[round])?,
                    _ => remote.update(0, Atomic::Add(1u64))?,
                }
                data.wait().0?;
            }
            job.world().barrier()?;
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs libibverbs and libmlx5"]
fn the_later_of_two_puts_wins_and_a_get_or_an_atomic_sees_it() {
    out_of_order(|job, _, remote| {
        for round in (1..=ROUNDS).filter(|_| job.world().rank() == 1) {
            let puts = [!round, round].map(|word| remote.start_put(0, vec![word]));
            let mut seen = [0u64];
            match round % 3 {
                0 => remote.get(0, &mut seen)?,
                1 => seen[0] = remote.fetch(0, Atomic::Add(0u64))?,
                _ => job.world().endpoint(0)?.fence().and_then(|()| remote.get(0, &mut seen))?,
            }
            assert_eq!(seen, [round]);
            puts.into_iter().try_for_each(|put| put.wait().0.map(drop))?;
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs libibverbs and libmlx5"]
fn no_message_flush_or_completion_overtakes_the_data_before_it() {
    out_of_order(|job, region, remote| {
        let world = job.world();
        for round in 1..=ROUNDS {
            let (event, long) = (format!("flushed {round}"), bytes(round as usize, 100_000));
            if world.rank() == 0 {
                match round % 2 {
                    0 => world.recv::<u8>(1, 0, &mut []).map(drop)?,
                    _ => await_event(&event),
                }
                assert_holds(region, round);
                assert!(world.start_recv(1, 1, vec![0u8; long.len()]).wait().1 == long);
            } else {
                let put = remote.start_put(8, vec![round; WORDS[round as usize % 3]]);
                match round % 2 {
                    0 => world.send::<u8>(0, 0, &[])?,
                    _ => world.endpoint(0)?.flush().wait().map(|()| announce(&event))?,
                }
                put.wait().0?;
                // Once a rendezvous has ended, its buffer is the sender's again.
                let mut long = long;
                world.send(0, 1, &long)?;
                std::hint::black_box(&mut long).fill(0);
            }
        }
        Ok(())
    });
}

/// Long enough for a rendezvous. The guesser reports it by its name.
fn named(name: &[u8; 8]) -> Vec<u8> {
    [&name[..], &[0; 64 << 10]].concat()
}

fn grant(worker: &Worker, to: &Endpoint, name: &[u8; 8]) -> Result<Region<Vec<u8>>> {
    let region = worker.register(named(name), Rights::all())?;
    to.send(0, &region.key().to_bytes())?;
    Ok(region)
}

fn attach(owner: &Endpoint) -> Result<Remote> {
    let mut key = [0; Key::SIZE];
    owner.recv(0, &mut key)?;
    let remote = owner.attach(Key::from_bytes(&key).unwrap()).wait()?;
    remote.put(100, b"honestly")?;
    owner.flush().wait().map(|()| remote)
}

/// Runs `server` with a client in a process of its own, where [`the_server`] leads back here.
fn with_client(worker: &Worker, server: impl FnOnce(Endpoint) -> Result<()>) -> Result<()> {
    let listener = worker.listen("127.0.0.1:0", Admission::Loopback)?;
    let mut client = Command::new(std::env::current_exe().unwrap());
    client.args(std::env::args().skip(1)).env("TEST_SERVER", listener.local_addr().to_string());
    let client = std::thread::spawn(move || finish(&mut client));
    server(listener.next_caller().wait().accept()?)?;
    eventually("the client's end", || {
        worker.progress();
        client.is_finished()
    });
    client.join().unwrap().expect(0).says("1 passed");
    Ok(())
}

fn the_server() -> Option<Endpoint> {
    let address = std::env::var("TEST_SERVER").ok()?;
    let worker = on(card_lane().unwrap()).worker().unwrap();
    Some(worker.connect(address, None).wait().unwrap())
}

#[test]
#[ignore = "needs libibverbs and libmlx5"]
fn a_client_that_guesses_keys_reaches_only_what_it_was_granted() -> Result<()> {
    if !is_on_model() {
        for lane in CONNECTED {
            let model = Model::new("guess,cards=2");
            model.run(lane, "ZCOPY_THRESH=16K");
            let reached = model.read("reached");
            let reached = Vec::from_iter(std::collections::BTreeSet::from_iter(reached.lines()));
            let granted: &[&str] = match lane {
                "dc_mlx5" => &[],
                _ => &["read own mail", "read own area", "write own area"],
            };
            assert!(
                reached.len() == granted.len() && granted.iter().all(|one| reached.contains(one)),
                "on {lane}: {reached:?}"
            );
            assert_eq!(model.ledger()("leaked"), 0);
        }
        return Ok(());
    }
    if let Some(server) = the_server() {
        // Each kind of queue pair comes to be: for packets, and for the transfers of either side.
        let remote = attach(&server)?;
        assert_eq!(remote.is_offloaded(), server.lane().starts_with("rc"));
        server.send(1, &named(b"incoming"))?;
        server.probe(2).wait()?;
        guess_keys();
        assert!(server.start_recv(2, named(b"anything")).wait().1 == named(b"own mail"));
        return server.close().wait();
    }
    ranks(2).run(|job, world| {
        let (worker, rank) = (job.worker(), world.endpoint(1 - world.rank())?);
        if world.rank() == 1 {
            assert!(attach(&rank)?.is_offloaded());
            let (second, mut theirs) = (on(card_lane().unwrap()).worker()?, [0; 4096]);
            let (invitation, length) = (second.invite()?, rank.recv(3, &mut theirs)?.bytes);
            rank.send(3, invitation.as_bytes())?;
            let server = invitation.connect(&theirs[..length])?;
            attach(&server)?;
            server.send::<u8>(4, &[])?;
            world.barrier()?;
            for from in [&rank, &rank, &server] {
                from.recv(2, &mut named(b"anything"))?;
            }
            return Ok(());
        }
        // A rank and another client each have a region, and messages that wait for them.
        let _for_rank = grant(&worker, &rank, b"job area")?;
        let (invitation, mut theirs) = (worker.invite()?, [0; 4096]);
        rank.send(3, invitation.as_bytes())?;
        let length = rank.recv(3, &mut theirs)?.bytes;
        let other = invitation.connect(&theirs[..length])?;
        let _for_other = grant(&worker, &other, b"2nd area")?;
        other.recv::<u8>(4, &mut [])?;
        let mut buffer = job.buffer(64 << 10)?;
        buffer[..8].copy_from_slice(b"job heap");
        let from_buffer = rank.start_send(2, buffer);
        let waiting = [(&rank, b"job mail"), (&other, b"2nd mail")]
            .map(|(to, name)| to.start_send(2, named(name)));
        with_client(&worker, |client| {
            let _granted = grant(&worker, &client, b"own area")?;
            client.recv(1, &mut named(b"anything"))?;
            client.send(2, &named(b"own mail"))?;
            client.ended().wait();
            Ok(())
        })?;
        world.barrier()?;
        from_buffer.wait().0?;
        waiting.into_iter().try_for_each(|send| send.wait().0.map(drop))
    });
    Ok(())
}

#[test]
#[ignore = "needs libibverbs and libmlx5"]
fn once_abort_returns_nothing_that_the_client_has_posted_or_posts_lands() -> Result<()> {
    if !is_on_model() {
        for lane in CONNECTED.into_iter().chain(["ud_mlx5"]) {
            let model = Model::new("guess,adaptive");
            model.run(lane, "ZCOPY_THRESH=16K");
            assert_eq!(model.read("reached"), "", "on {lane}");
        }
        return Ok(());
    }
    if let Some(server) = the_server() {
        let remote = attach(&server)?;
        server.probe(2).wait()?;
        eventually("the abort", || {
            let puts = Vec::from_iter((1..50).map(|at| remote.start_put(at << 10, vec![1u8; 999])));
            puts.into_iter().any(|put| put.wait().0.is_err())
        });
        guess_keys();
        return Ok(());
    }
    let (worker, mut kept) = (on(card_lane().unwrap()).worker()?, None);
    with_client(&worker, |client| {
        let region = kept.insert(grant(&worker, &client, b"own area")?);
        let _unread = client.start_send(2, named(b"own mail"));
        eventually("the first puts", || {
            worker.progress();
            let mut first = [0u8];
            region.read(2 << 10, &mut first).is_ok() && first == [1]
        });
        client.clone().abort();
        region.write(0, &named(b"own area"))?;
        Ok(())
    })?;
    assert!(kept.unwrap().deregister() == named(b"own area"), "the client still wrote");
    Ok(())
}

/// libucp's worker has no address table, but is told the size of its job.
#[test]
#[ignore = "needs libibverbs and libmlx5"]
fn the_ranks_of_a_large_mpi_job_choose_dc_and_read_through_it() -> Result<()> {
    if !is_on_model() {
        let model = Model::new("");
        model.run("^shm", "ZCOPY_THRESH=16K");
        assert_eq!(model.ledger()("dc-read"), 1);
        return Ok(());
    }
    let open = |ranks| {
        RawWorker::open(on("^shm"), JobSize { ranks, local_ranks: Some(1) }, None, "a test")
    };
    let (small, workers) = (open(2)?, [open(1000)?, open(1000)?]);
    let peer = small.learn(open(2)?.address())?;
    small.driver().need_lane(peer)?;
    assert_eq!(small.driver().lanes().name(peer), "rc_mlx5");
    let peer = workers[0].learn(workers[1].address())?;
    let (data, mut room, token) =
        (named(b"job mail"), named(b"anything"), std::ptr::dangling_mut::<u64>().cast());
    // SAFETY: the buffers are left alone until both operations have ended.
    unsafe {
        workers[0].send(
            peer,
            7,
            SendBuffer::new(data.as_ptr(), data.len()),
            sinew_core::engine::Mode::Standard,
            token,
            false,
        );
        let _ = workers[1].receive(
            from_anyone(7, !0),
            ReceiveBuffer::new(room.as_mut_ptr(), room.len()),
            token,
        );
    }
    let mut ended = 0;
    eventually("the message", || {
        for worker in &workers {
            worker.progress(|_, _| ended += 1);
        }
        ended == 2
    });
    assert_eq!(workers[0].driver().lanes().name(peer), "dc_mlx5");
    assert!(room == data);
    Ok(())
}

#[test]
#[ignore = "needs libibverbs, libmlx5 and userfaultfd"]
fn on_dc_a_kept_key_is_void_once_a_peer_that_was_told_it_is_aborted() -> Result<()> {
    let deregistered = || {
        // SAFETY: the model defines it so.
        let write: extern "C" fn() = unsafe {
            std::mem::transmute(libc::dlsym(
                libc::RTLD_DEFAULT,
                c"mlx5_model_write_ledger".as_ptr(),
            ))
        };
        write();
        let ledger = std::fs::read_to_string(std::env::var("MLX5_MODEL_DIR").unwrap() + "/ledger");
        ledger.unwrap().contains("deregistered")
    };
    if !is_on_model() {
        ["", "odp"].into_iter().for_each(|options| drop(Model::new(options).run("^shm", "")));
        return Ok(());
    }
    let size = JobSize { ranks: 1000, local_ranks: Some(1) };
    let workers = [(); 3].map(|()| RawWorker::open(on("^shm"), size, None, "a test").unwrap());
    let peers = [workers[0].learn(workers[1].address())?, workers[0].learn(workers[2].address())?];
    let back = workers[2].learn(workers[0].address())?;
    // Each half is too long to be taken before its receive.
    let (mut data, mut room, answer) = (bytes(1, 2 << 20), vec![0; 2 << 20], bytes(2, 1 << 20));
    let token = std::ptr::dangling_mut::<u64>().cast();
    // SAFETY: each buffer outlives the workers' progress, and is left alone until its operation has ended.
    let (send, receive) = unsafe {
        (
            |from: usize, to, data: &[u8]| {
                let data = SendBuffer::new(data.as_ptr(), data.len());
                workers[from].send(to, 7, data, sinew_core::engine::Mode::Standard, token, false);
            },
            |at: usize, room: &mut [u8]| {
                let room = ReceiveBuffer::new(room.as_mut_ptr(), room.len());
                let _ = workers[at].receive(from_anyone(7, !0), room, token);
            },
        )
    };
    let await_ends = |mut left: usize| {
        eventually("the messages", || {
            for worker in [&workers[0], &workers[2]] {
                worker.progress(|_, _| left -= 1);
            }
            left == 0
        })
    };
    // From here on, one key that is kept covers both halves.
    send(0, peers[1], &data);
    receive(2, &mut room);
    await_ends(2);

    let (first, second) = data.split_at_mut(1 << 20);
    peers.into_iter().for_each(|peer| send(0, peer, first));
    send(2, back, &answer);
    for _ in 0..100 {
        workers.iter().for_each(|worker| _ = worker.progress(|_, _| ()));
        std::thread::sleep(std::time::Duration::from_millis(3));
    }
    receive(0, second);
    workers[0].progress(|_, _| panic!("the read has only just been started"));
    // Neither the other peer's send nor our own read keeps the key alive.
    assert!(!deregistered());
    workers[0].driver().abort(peers[0]);
    assert!(deregistered());
    room.fill(0);
    receive(2, &mut room);
    // Those are the aborted send, and both ends of two messages.
    await_ends(5);
    assert!(room[..1 << 20] == *first && *second == *answer);
    Ok(())
}
