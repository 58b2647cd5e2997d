//! Several cards: which a rank takes, what it asks of them, and what happens when a port fails.

use sinew::{Atomic, Error, Job, Key, Rights, Team};
use sinew_tests::{
    Finished, Model, announce, await_event, bytes, finish, is_on_model, program, ranks, set_port,
};

const M: usize = 1 << 20;

/// No rank has warned twice, and one at least has.
#[track_caller]
fn assert_warned_once(ran: &Finished) {
    let warnings = Vec::from_iter(ran.err.lines().filter(|line| line.contains("WARN")));
    let of_rank = |rank| {
        warnings.iter().filter(|line| line.split("WARN").next().unwrap().contains(rank)).count()
    };
    assert!(matches!(["rank 0", "rank 1"].map(of_rank), [1, 0 | 1] | [0, 1]), "{}", ran.err);
}

/// Both ranks send messages of sizes that `seed` draws, several at a time, and check each of the other's.
fn trade(world: &Team, seed: u64, rounds: usize) -> sinew::Result<()> {
    let (mut rng, rank, other) = (fastrand::Rng::with_seed(seed), world.rank(), 1 - world.rank());
    for round in 0..rounds {
        let sizes =
            [(); 8].map(|()| rng.usize(1..[100, 9000, 70_000, 600_000][rng.clone().usize(..4)]));
        let message = |from: usize, nth: usize| bytes((round * 8 + nth) * 2 + from, sizes[nth]);
        let ours = Vec::from_iter((0..8).map(|nth| message(rank, nth)));
        world.scope(|scope| {
            ours.iter().try_for_each(|data| scope.send(other, 0, data).map(drop))?;
            (0..8).try_for_each(|nth| {
                let mut room = vec![0; 600_000];
                let length = world.recv(other, 0, &mut room)?.bytes;
                assert!(room[..length] == message(other, nth), "message {nth} of round {round}");
                Ok(())
            })
        })?;
    }
    Ok(())
}

/// Rank 1 puts to each of so many words. Their owner clears each as it comes, so a put that was done again would be
/// counted twice.
fn put_each_word_once(job: &Job, world: &Team, words: usize) -> sinew::Result<()> {
    let region = job.worker().register(vec![0u64; words], Rights::all())?;
    let mut key = region.key().to_bytes();
    world.bcast(0, &mut key)?;
    if world.rank() == 1 {
        let owner = world.endpoint(0)?;
        let remote = owner.attach(Key::from_bytes(&key).unwrap()).wait()?;
        let puts = Vec::from_iter((0..words).map(|nth| remote.start_put(8 * nth, vec![1u64])));
        owner.flush().wait()?;
        puts.into_iter().try_for_each(|put| put.wait().0.map(drop))?;
        return owner.send(1, &[0u8]);
    }
    let (mut flushed, mut counts, mut is_over) =
        (world.endpoint(1)?.start_recv(1, vec![0u8]), vec![0; words], false);
    while !is_over {
        for (nth, count) in counts.iter_mut().enumerate() {
            *count += region.fetch(8 * nth, Atomic::Swap(0u64))?;
        }
        is_over = flushed.test();
        std::thread::yield_now();
    }
    for (nth, count) in counts.into_iter().enumerate() {
        assert_eq!(count + region.fetch(8 * nth, Atomic::Swap(0u64))?, 1, "word {nth}");
    }
    Ok(())
}

#[test]
#[ignore = "needs libibverbs and libmlx5"]
fn in_100_seeded_runs_with_a_port_pulled_all_data_arrives_once() {
    if !is_on_model() {
        let run = |seed: usize| {
            let lane = ["rc_mlx5", "dc_mlx5", "rc_verbs"][seed % 3];
            // In one run of four there is no other card.
            let (cards, lanes) =
                if seed % 4 == 3 { (1, format!("{lane},tcp")) } else { (2, lane.into()) };
            let (pull, pulled) =
                (fastrand::Rng::with_seed(seed as u64).usize(1..70), seed / 4 % cards);
            // Each rank is a node, so both start with the first card, and the second has only stripes.
            let pull = if pulled == 0 { pull } else { 1 + pull % 4 };
            let model =
                Model::new(&format!("cards={cards},pull={pull},pulled={pulled},seed={seed}"));
            let settings = format!(
                "TLS={lanes} NET_DEVICES=lo,mlx5_0{}",
                if cards == 2 { ",mlx5_1" } else { "" }
            );
            let ran = finish(model.this_test(lane, &settings).env("TEST_SEED", seed.to_string()));
            assert!(ran.code == Some(0) && model.ledger()("pulled") > 0, "seed {seed}: {ran:?}");
            assert_warned_once(&ran);
        };
        let name = std::thread::current().name().unwrap().to_owned();
        return std::thread::scope(|scope| {
            for half in [0..50, 50..100] {
                let thread = std::thread::Builder::new().name(name.clone());
                thread.spawn_scoped(scope, move || half.for_each(run)).unwrap();
            }
        });
    }
    let seed = std::env::var("TEST_SEED").unwrap().parse().unwrap();
    let settings = || sinew::Job::builder().set("NODE", std::env::var("SINEW_RANK").unwrap());
    ranks(2).run_with(settings, |job, world| {
        put_each_word_once(job, world, 40)?;
        trade(world, seed, 5)?;
        // These are striped, whichever sizes the seed has drawn.
        for round in 0..4 {
            let mut data = bytes(round + world.rank(), 200_000);
            world.bcast(0, &mut data).map(|()| assert!(data == bytes(round, 200_000)))?;
        }
        world.barrier()
    });
}

/// There are more puts before the port goes than the owner's card has receives to count them with.
#[test]
#[ignore = "needs libibverbs and libmlx5"]
fn on_dc_no_put_is_written_twice_or_lost_after_refused_ones_and_while_its_owner_computes() {
    if !is_on_model() {
        let model = Model::new("cards=2,pull=1700");
        model.run("dc_mlx5", "");
        let counts = ["pulled", "syndrome-0x13"].map(model.ledger());
        return assert!(counts == [1, 1] && model.ledger()("dc-write") > 1500, "{counts:?}");
    }
    let settings = || sinew::Job::builder().set("NODE", std::env::var("SINEW_RANK").unwrap());
    ranks(2).run_with(settings, |job, world| {
        let region = job.worker().register(vec![0u64], Rights::all())?;
        let (mut key, other) = (region.key().to_bytes(), world.endpoint(1 - world.rank())?);
        world.bcast(0, &mut key)?;
        if world.rank() == 0 {
            world.barrier()?;
            await_event("put");
            drop(region);
            announce("dropped");
        } else {
            let remote = other.attach(Key::from_bytes(&key).unwrap()).wait()?;
            let put = |count| Vec::from_iter((0..count).map(|_| remote.start_put(0, vec![1u64])));
            remote.put(0, &[1u64]).and(world.barrier())?;
            put(1500).into_iter().try_for_each(|put| put.wait().0.map(drop))?;
            announce("put");
            await_event("dropped");
            let refused = put(5);
            assert!(other.flush().wait().is_err());
            drop(refused);
        }
        world.barrier()?;
        put_each_word_once(job, world, 400).and(world.barrier())
    });
}

#[test]
#[ignore = "needs libibverbs and libmlx5"]
fn messages_that_go_both_ways_return_their_credit_with_no_packet_of_its_own() {
    // Each rank sends three windows' worth.
    const ROUNDS: u64 = 400;
    if !is_on_model() {
        for (lane, sends, reads) in
            [("rc_mlx5", "rc-send", "rc-read"), ("dc_mlx5", "dc-send", "dc-read")]
        {
            let model = Model::new("");
            model.run(lane, "");
            assert_eq!([sends, reads].map(model.ledger()), [2 * ROUNDS, 0]);
        }
        return;
    }
    ranks(2).run(|_, world| {
        let (other, mut data) = (1 - world.rank(), [0u8; 8 << 10]);
        (0..2 * ROUNDS).try_for_each(|turn| match turn as usize % 2 == world.rank() {
            true => world.send(other, 0, &data),
            false => world.recv(other, 0, &mut data).map(drop),
        })
    });
}

#[test]
#[ignore = "needs libibverbs and libmlx5"]
fn an_atomic_whose_answer_is_lost_with_the_port_is_an_error_and_is_never_done_twice() {
    if !is_on_model() {
        for lane in ["rc_mlx5", "dc_mlx5"] {
            Model::new("cards=2,pci_atomics,pull=30").run(lane, "TIMEOUT=3s");
        }
        return;
    }
    let settings = || sinew::Job::builder().set("NODE", std::env::var("SINEW_RANK").unwrap());
    ranks(2).run_with(settings, |job, world| {
        let region = job.worker().register(vec![0u64], Rights::all())?;
        let mut key = region.key().to_bytes();
        world.bcast(0, &mut key)?;
        if world.rank() == 0 {
            assert!(world.recv(1, 0, &mut [0u8]).is_err());
            await_event(&format!("began {}", region.fetch(0, Atomic::Add(0u64))?));
            return Ok(());
        }
        let remote = world.endpoint(0)?.attach(Key::from_bytes(&key).unwrap()).wait()?;
        let add = |nth| Some((nth, remote.fetch(0, Atomic::Add(1u64)).err()?));
        let (begun, error) = (1..100).find_map(add).unwrap();
        assert!(
            matches!(error, Error::PeerLost { .. })
                && error.to_string().contains("an atomic operation"),
            "{error}"
        );
        announce(&format!("began {begun}"));
        Ok(())
    });
}

#[test]
#[ignore = "needs libibverbs and libmlx5"]
fn traffic_goes_from_card_to_card_to_ip_and_back_as_ports_fail_and_recover() {
    if !is_on_model() {
        for lane in ["rc_mlx5", "ud_verbs"] {
            let model = Model::new("cards=2");
            assert_warned_once(
                &model
                    .run(lane, &format!("TLS={lane},tcp NET_DEVICES=lo,mlx5_0,mlx5_1"))
                    .says("has gone down; its traffic moves to"),
            );
            // The last messages are far longer than all before them.
            let ledger = model.ledger();
            assert!(
                ledger("send-bytes-0") + ledger("read-bytes-0") > 30 * M as u64,
                "{}",
                model.read("ledger")
            );
        }
        return;
    }
    ranks(2).run(|_, world| {
        for (step, (card, is_up)) in
            [(1, true), (0, false), (1, false), (0, true)].into_iter().enumerate()
        {
            (world.rank() == 0).then(|| set_port(card, is_up));
            trade(world, step as u64, 2)?;
        }
        std::thread::sleep(std::time::Duration::from_millis(1100));
        let mut data = bytes(world.rank(), 40 * M);
        world.barrier().and(world.bcast(0, &mut data))?;
        assert!(data == bytes(0, 40 * M));
        world.barrier()
    });
}

#[test]
#[ignore = "needs libibverbs and libmlx5"]
fn a_node_whose_first_port_is_dead_stays_on_its_other_card() {
    let script = format!(
        "((SINEW_RANK)) && export SINEW_NET_DEVICES=^mlx5_0; exec {:?} check -c bcast -d int32",
        program()
    );
    let model = Model::new("cards=2");
    let ran = finish(
        model
            .command("", program())
            .args(["run", "-n", "2", "--nodes", "2", "bash", "-c", &script]),
    );
    assert_eq!(ran.expect(0).err, "");
    assert!(model.ledger()("rc-send") > 100 && model.ledger()("rc-read") > 0);
}

#[test]
#[ignore = "needs libibverbs and libmlx5"]
fn a_peer_that_no_card_reaches_is_named_as_the_job_falls_back() {
    for (theirs, why) in [
        ("SINEW_NET_DEVICES=lo", "rank 1 has no RDMA lane in common"),
        ("SINEW_IB_PKEY=0x7fff", "share no partition"),
    ] {
        let script =
            format!("((SINEW_RANK)) && export {theirs}; exec {:?} check -c barrier", program());
        let model = Model::new("partition");
        finish(
            model
                .command("", program())
                .args(["run", "-n", "2", "--nodes", "2", "bash", "-c", &script]),
        )
        .expect(0)
        .says("falling back to tcp")
        .says(why);
    }
}

#[test]
#[ignore = "needs libibverbs and libmlx5"]
fn a_nodes_traffic_is_spread_over_four_cards_within_a_tenth_of_even() {
    if !is_on_model() {
        for (size, per_node) in [(8, 4), (M, 4), (M, 3), (M, 1)] {
            let model = Model::new("cards=4");
            let mut job = model.this_test("rc_mlx5", "");
            finish(
                job.env("TEST_SIZE", size.to_string()).env("TEST_PER_NODE", per_node.to_string()),
            )
            .expect(0);
            let ledger = model.ledger();
            let moved = [0, 1, 2, 3].map(|card| {
                (ledger(&format!("send-bytes-{card}")) + ledger(&format!("read-bytes-{card}")))
                    as f64
            });
            let even = moved.iter().sum::<f64>() / 4.0;
            println!("{per_node} ranks a node, messages of {size}: {moved:?}");
            assert!(even > 0.0 && moved.iter().all(|bytes| (bytes / even - 1.0).abs() < 0.1));
        }
        return;
    }
    let number = |name| std::env::var(name).unwrap().parse::<usize>().unwrap();
    let (size, per_node) = (number("TEST_SIZE"), number("TEST_PER_NODE"));
    ranks(2 * per_node).run_with(
        || sinew::Job::builder().set("NODE", number("SINEW_RANK") / per_node),
        |_, world| {
            let (other, mut data) = ((world.rank() + per_node) % world.size(), vec![0u8; size]);
            for round in 0..if size == 8 { 1000 } else { 20 } {
                match (world.rank() < other) == (round % 2 == 0) {
                    true => world.send(other, 0, &data)?,
                    false => _ = world.recv(other, 0, &mut data)?,
                }
            }
            Ok(())
        },
    );
}

#[test]
#[ignore = "needs libibverbs, libmlx5 and two processors"]
fn a_bound_rank_takes_the_cards_of_its_own_numa_node() {
    let (model, last) =
        (Model::new("cards=4,numa=2"), std::thread::available_parallelism().unwrap().get() - 1);
    for (processor, cards) in [(0, "mlx5_0:1, mlx5_1:1"), (last, "mlx5_2:1, mlx5_3:1")] {
        let mut info = model.command("", "taskset");
        info.args(["-c", &processor.to_string()])
            .arg(program())
            .args(["info", "devices", "--format", "tsv"]);
        finish(&mut info).expect(0).says(&format!("rc_mlx5\t{cards}\tyes"));
    }
}

const JOB: &str = "check --nodes 2 -c bcast -d int32 -t world --modes blocking";

#[test]
#[ignore = "needs libibverbs and libmlx5"]
fn roce_traffic_is_in_the_lossless_class() {
    for (options, settings, class) in [
        ("roce", "TLS=rc", 106),
        ("roce,class=96", "TLS=dc", 96),
        ("roce,class=96", "IB_TRAFFIC_CLASS=4", 4),
    ] {
        let model = Model::new(options);
        model.sinew(settings, JOB).expect(0);
        let ledger = model.read("ledger");
        let classes = Vec::from_iter(ledger.lines().filter(|line| line.starts_with("class-")));
        assert!(
            !classes.is_empty()
                && classes.iter().all(|line| line.starts_with(&format!("class-{class} "))),
            "{classes:?}"
        );
    }
}

#[test]
#[ignore = "needs libibverbs and libmlx5"]
fn ndr_and_a_bond_are_read_through_two_paths() {
    let pairs = |options| {
        let model = Model::new(options);
        model.sinew("", "bench latency --nodes 2 --sizes 1M").expect(0);
        model.ledger()("made-rc")
    };
    // Each rank has a queue pair for trial and one for packets, and each path has one at each end.
    assert_eq!(["speed=hdr", "speed=ndr", "roce,bond"].map(pairs), [2 * 4, 2 * 6, 2 * 6]);
}

#[test]
#[ignore = "needs libibverbs, libmlx5, micromamba and two processors"]
fn a_job_asks_for_relaxed_ordering_compact_vectors_and_spread_interrupts_and_joins_no_group() {
    let model = Model::new("dc_reads=4");
    // Debian's `libmlx5` is too old to ask for DC's own limit on reads.
    let mut job = model.command("TLS=dc", program());
    job.env("LD_LIBRARY_PATH", sinew_tests::mpi::programs("openmpi").join("../lib"));
    finish(job.args(JOB.replace("--nodes 2", "-n 3 --nodes 3").split(' '))).expect(0);
    let ledger = model.ledger();
    assert!(ledger("registered") > 12 && ledger("registered-relaxed") == ledger("registered"));
    assert!(
        ledger("dc-read") > 0
            && ledger("compact-av") >= ledger("dc-send") + ledger("dc-read") + ledger("ud-send")
    );
    assert_eq!((ledger("opened"), ledger("ud-multicast")), (3, 0));

    let model = Model::new("");
    model.sinew("IB_RELAXED_ORDERING=n", "bench latency --nodes 2 --sizes 8").expect(0);
    let vectors = model
        .read("ledger")
        .lines()
        .filter(|line| line.starts_with("vector-"))
        .map(String::from)
        .collect::<std::collections::BTreeSet<_>>();
    assert!(vectors.len() > 1 && model.ledger()("registered-relaxed") == 0, "{vectors:?}");
}

#[test]
#[ignore = "needs libibverbs and libmlx5"]
fn a_region_has_strict_ordering_and_a_card_with_pcie_atomics_does_its_atomics() {
    if !is_on_model() {
        let model = Model::new("pci_atomics");
        model.run("rc_mlx5", "");
        let ledger = model.ledger();
        return assert_eq!(
            (ledger("rc-atomic"), ledger("registered") - ledger("registered-relaxed")),
            (1, 1)
        );
    }
    ranks(2).run(|job, world| {
        let region = job.worker().register(vec![5u64], Rights::all())?;
        let mut key = region.key().to_bytes();
        world.bcast(0, &mut key)?;
        if world.rank() == 1 {
            let remote = world.endpoint(0)?.attach(Key::from_bytes(&key).unwrap()).wait()?;
            assert_eq!(remote.fetch(0, Atomic::Add(1u64))?, 5);
        }
        world.barrier()
    });
}

#[test]
#[ignore = "needs libibverbs and libmlx5"]
fn with_250_connected_peers_a_busy_pair_has_a_full_window() {
    if !is_on_model() {
        return drop(Model::new("no_rnr").run("rc_mlx5", ""));
    }
    let settings = sinew_tests::on("rc_mlx5");
    let server = settings.clone().worker().unwrap();
    let (crowd, busy) = (settings.clone().worker().unwrap(), settings.worker().unwrap());
    let connect = |client: &sinew::Worker| {
        let [ours, theirs] = [&server, client].map(|worker| worker.invite().unwrap());
        let addresses = [ours.as_bytes().to_vec(), theirs.as_bytes().to_vec()];
        [ours.connect(&addresses[1]).unwrap(), theirs.connect(&addresses[0]).unwrap()]
    };
    let turn = || ([&server, &crowd, &busy].map(sinew::Worker::progress), std::thread::yield_now());
    let pass = |[to_client, to_server]: &[sinew::Endpoint; 2], count: usize| {
        let sends = Vec::from_iter((0..count).map(|_| to_server.start_send(0, vec![0u8; 8])));
        for _ in &sends {
            let mut receive = to_client.start_recv(0, vec![0u8; 8]);
            while !receive.test() {
                turn();
            }
            receive.wait().0.unwrap();
        }
    };
    let mut pairs = Vec::from_iter((0..249).map(|_| connect(&crowd)));
    pairs.push(connect(&busy));
    pairs.iter().for_each(|pair| pass(pair, 1));
    // Its window grows each time that it runs out, which it does only while the server is slower.
    let mut window = 0;
    for _ in 0..12 {
        let (start, to_server) = (std::time::Instant::now(), &pairs[249][1]);
        let mut sends = Vec::from_iter((0..600).map(|_| to_server.start_send(0, vec![0u8; 8])));
        // The server gives credit only as it takes packets, so this is what the client can send without an answer.
        while start.elapsed().as_millis() < 150 {
            busy.progress();
            std::thread::yield_now();
        }
        window =
            window.max(sends.iter_mut().map(|send| send.test()).filter(|&is_sent| is_sent).count());
        for _ in &sends {
            let mut receive = pairs[249][0].start_recv(0, vec![0u8; 8]);
            while !receive.test() {
                turn();
            }
            receive.wait().0.unwrap();
        }
    }
    println!("the window is {window}");
    assert_eq!(window, 512);
    pairs.into_iter().flatten().for_each(sinew::Endpoint::abort);
}
