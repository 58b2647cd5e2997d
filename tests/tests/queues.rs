//! The software card against the vendor's programs, and our work entries against the vendor's.

use sinew_hw::mlx5::Job;
use sinew_hw::mlx5::SHORT;
use sinew_hw::verbs::{Access, Event, IndirectKey, Mode, Path, QpAttributes, Registration};
use sinew_hw::{Data, Failure, Operation, Order, Remote, Slice, Work};
use sinew_tests::queues::{BASE, KEY, LENGTH, Loop, peek};
use sinew_tests::{Model, compile, eventually, finish, is_on_model, system};

#[test]
#[ignore = "needs ibverbs-utils, and root for a network namespace"]
fn the_vendors_pingpongs_run_on_the_model_with_their_data_checked() {
    for (options, flags) in [("", ""), ("", "-e"), ("roce", "-g 4")] {
        for (program, sends) in [("ud", "ud-send"), ("rc", "rc-send"), ("srq", "rc-send")] {
            let (model, run) = (Model::new(options), format!("ibv_{program}_pingpong -c {flags}"));
            let script = format!(
                "{run} & until ss -Hltn | grep -q 18515; do sleep 0.05; done; {run} 127.0.0.1 && wait $!"
            );
            let printed =
                finish(model.command("", system("isolated")).args(["bash", "-c", &script]))
                    .expect(0)
                    .out;
            assert!(
                printed.matches("1000 iters").count() == 2 && !printed.contains("invalid data"),
                "{printed}"
            );
            assert!(model.ledger()(sends) >= 2000 && model.ledger()("leaked") == 0);
        }
    }
}

/// The same as `tests/system/dc.c`. The queue is small, so entries wrap at every block.
fn post_every_kind(transport: &str, mode: Mode) {
    let mut queues = Loop::new(transport, mode, 400, 1024);
    let text = |length: usize| vec![b'a' + length as u8 % 26; length];
    for round in 0..40 {
        for (place, length) in
            [0, 1, 8, 12, 13, 44, 45, 100 + round as usize % 29].into_iter().enumerate()
        {
            let text = text(length);
            let pieces = [&text[..length / 3], &text[length / 3..]];
            if let (1..=SHORT, true) = (length, queues.qp.takes_short() && round % 2 == 1) {
                // SAFETY: it has just been checked.
                unsafe { queues.qp.post_short(&[text[0]; SHORT], length, place % 2 == 1) }.unwrap();
            } else {
                queues.post(Operation::Send, Data::Inline(&pieces), place % 2 == 1);
            }
            (place % 2 == 1).then(|| queues.next(false).outcome.unwrap());
        }
        queues.run(Operation::Send, Data::Registered(queues.slice(0, 300))).outcome.unwrap();
        if transport == "ud" {
            continue;
        }
        queues.post(Operation::Write(queues.remote(1024)), Data::Inline(&[&text(24)]), false);
        queues.post(Operation::Write(Remote::default()), Data::Inline(&[]), false);
        if transport == "rc" {
            let write =
                Operation::WriteWithImmediate(queues.remote(1100), 0x0102_0300 + round as u32);
            queues.post(write, Data::Inline(&[&text(8)]), false);
            assert_eq!(queues.next(true).immediate, 0x0102_0300 + round as u32);
        }
        for (operation, offset, length) in [
            (Operation::Write(queues.remote(2048)), 3000, 700),
            (Operation::Read(queues.remote(1024)), 4096, 24),
            (Operation::FetchAdd(queues.remote(512), 3), 520, 8),
            (Operation::CompareSwap(queues.remote(512), 4 * round + 3, 4 * round + 4), 520, 8),
        ] {
            queues.run(operation, Data::Registered(queues.slice(offset, length))).outcome.unwrap();
        }
        assert_eq!(
            (peek(4096), [512, 520].map(|at| u64::from_ne_bytes(peek(at)))),
            ([b'y'; 24], [4 * round + 4, 4 * round + 3])
        );
    }
}

/// An entry of the trace, less what no card reads and keeps whatever the queue held before: the padding
/// behind inline data, in both writers; and in `libmlx5` the comparand of an addition, and on DC the
/// immediate of an entry that has none. We write zeros to those two.
fn significant(line: &str) -> String {
    let (transport, entry) = line.split_once(' ').unwrap();
    let (mut entry, address) = (entry.to_owned(), if transport == "rc" { 0 } else { 96 });
    let data = 32 + address + if &entry[6..8] == "0a" { 0 } else { 32 };
    if &entry[6..8] == "12" {
        entry.replace_range(data + 16..data + 32, "");
    } else if entry.get(data..data + 2) == Some("80") {
        entry.truncate(
            data + 8 + 2 * usize::from_str_radix(&entry[data + 2..data + 8], 16).unwrap(),
        );
    }
    if transport == "dc" {
        entry.replace_range(24..32, "");
    }
    entry
}

#[test]
#[ignore = "needs a C compiler and libibverbs-dev"]
fn every_kind_of_work_entry_equals_that_of_libmlx5() {
    if let Ok(transport) = std::env::var("TEST_CARD_LANE") {
        return post_every_kind(
            &transport,
            if std::env::var_os("TEST_VERBS").is_some() { Mode::Verbs } else { Mode::Direct },
        );
    }
    let folder = tempfile::tempdir().unwrap();
    for (transport, options, entries) in
        [("ud", "", 360), ("rc", "", 640), ("dc", "", 600), ("ud", "roce", 360)]
    {
        let [ours, theirs] = [(); 2].map(|()| Model::new(&format!("trace,slot=7,{options}")));
        ours.run(transport, "");
        match transport {
            "dc" => finish(&mut theirs.command("", compile("dc", folder.path())))
                .expect(0)
                .says("360 messages arrived whole"),
            _ => finish(theirs.this_test(transport, "").env("TEST_VERBS", "y")).expect(0),
        };
        // The last datagrams may still be on their way when their program ends.
        let receives = [&ours, &theirs].map(|model| {
            Vec::from_iter(model.read("receives").lines().take(350).map(String::from))
        });
        assert_eq!([receives[0].len(), receives[1].len()], [350; 2], "on {transport}");
        receives[0].iter().zip(&receives[1]).for_each(|(ours, theirs)| assert_eq!(ours, theirs));
        // On RoCE libmlx5 draws a UDP port for each address handle, in the place of the LID.
        let port = if options == "roce" { 60..64 } else { 0..0 };
        let [ours, theirs] = [ours, theirs].map(|model| {
            Vec::from_iter(
                model
                    .read("trace")
                    .lines()
                    .map(significant)
                    .map(|entry| [&entry[..port.start], &entry[port.end..]].concat()),
            )
        });
        assert_eq!((ours.len(), theirs.len()), (entries, entries));
        ours.iter()
            .zip(&theirs)
            .for_each(|(ours, theirs)| assert_eq!(ours, theirs, "on {transport}"));
    }
}

#[test]
#[ignore = "needs libibverbs and libmlx5"]
fn the_model_refuses_what_a_card_would_and_both_modes_say_so_alike() {
    if !is_on_model() {
        return drop(Model::new("").run("rc", ""));
    }
    type Case = fn(&mut Loop) -> (Operation, Slice);
    let cases: [(&str, Failure, Case); 12] = [
        ("rc", Failure::LocalProtection, |queues| {
            (Operation::Send, Slice { key: 7, ..queues.slice(0, 8) })
        }),
        ("rc", Failure::LocalProtection, |queues| {
            (Operation::Send, queues.slice(LENGTH as u64 - 4, 8))
        }),
        ("rc", Failure::LocalProtection, |queues| {
            (Operation::Read(queues.remote(0)), Slice { key: 7, ..queues.slice(0, 8) })
        }),
        ("rc", Failure::RemoteAccess, |queues| {
            (Operation::Read(Remote { key: 7, address: BASE }), queues.slice(0, 8))
        }),
        ("dc", Failure::RemoteAccess, |queues| {
            (Operation::Write(queues.remote(LENGTH as u64 - 4)), queues.slice(0, 8))
        }),
        ("rc", Failure::RemoteAccess, |queues| {
            // SAFETY: the memory is never freed.
            let read_only = Box::leak(Box::new(
                unsafe { Registration::new(&queues.device, BASE as _, 64, Access::READ) }.unwrap(),
            ));
            (
                Operation::Write(Remote { key: read_only.remote_key, address: BASE }),
                queues.slice(0, 8),
            )
        }),
        ("rc", Failure::RemoteRequest, |queues| {
            (Operation::FetchAdd(queues.remote(4), 1), queues.slice(0, 8))
        }),
        ("rc", Failure::RemoteRequest, |queues| (Operation::Send, queues.slice(0, 513))),
        ("ud", Failure::LocalLength, |queues| (Operation::Send, queues.slice(0, 4097))),
        ("rc", Failure::ReceiverNotReady, |queues| {
            queues.run(Operation::Send, Data::Inline(&[]));
            (Operation::Send, queues.slice(0, 8))
        }),
        ("rc", Failure::RetryExceeded, |queues| {
            (queues.other.halt(), (Operation::Send, queues.slice(0, 8))).1
        }),
        ("dc", Failure::RetryExceeded, |queues| {
            queues.to = Some(queues.way.to_target(queues.other.number(), u64::from(KEY) + 1));
            (Operation::Send, queues.slice(0, 8))
        }),
    ];
    for (number, (transport, failure, case)) in cases.into_iter().enumerate() {
        for mode in [Mode::Direct, Mode::Verbs]
            .into_iter()
            .filter(|&mode| transport != "dc" || mode == Mode::Direct)
        {
            let mut queues = Loop::new(transport, mode, 1, 16);
            let (operation, slice) = case(&mut queues);
            assert_eq!(
                queues.run(operation, Data::Registered(slice)).outcome,
                Err(failure),
                "case {number}"
            );
            assert_eq!(
                queues.run(Operation::Send, Data::Inline(&[])).outcome,
                Err(Failure::Flushed)
            );
        }
    }

    let started = Loop::new("ud", Mode::Verbs, 0, 16).qp.start(&QpAttributes {
        path: Path { port: 1, ..Path::default() },
        ..QpAttributes::default()
    });
    assert_eq!(started.err().map(|error| error.code), Some(libc::EINVAL), "it was ready already");

    // Only a direct queue can be given an operation that its transport does not have.
    let mut queues = Loop::new("ud", Mode::Direct, 1, 16);
    assert_eq!(
        queues.run(Operation::Read(queues.remote(0)), Data::Registered(queues.slice(0, 8))).outcome,
        Err(Failure::LocalOperation)
    );

    let mut queues = Loop::new("ud", Mode::Direct, 0, 3);
    (0..12).for_each(|_| _ = queues.post(Operation::Send, Data::Inline(&[]), true));
    eventually("the completion queue's overrun", || {
        queues.device.next_event() == Some(Event::Fatal)
    });

    // A send queue that is told of a completion which has not come overwrites entries in flight.
    let mut queues = Loop::new("rc", Mode::Direct, 0, 1024);
    for _ in 0..200 {
        let mark = queues.post(Operation::Send, Data::Inline(&[]), false);
        // SAFETY: it is not, but only the model reads the queue.
        unsafe { queues.qp.retire(mark) };
    }
    assert_eq!(queues.next(false).outcome, Err(Failure::LocalOperation));
}

#[test]
#[ignore = "needs libibverbs and libmlx5"]
fn queues_wrap_many_times_and_short_messages_come_in_their_completions() {
    if !is_on_model() {
        for size in ["64", "128"] {
            finish(Model::new("").this_test("rc", "").env("MLX5_CQE_SIZE", size))
                .expect(0)
                .says("1 passed");
        }
        return;
    }
    let (mut queues, mut scattered) =
        (Loop::new("rc", Mode::Direct, 16, 63), std::collections::BTreeSet::new());
    // Past 2^16, where the counters of all three queues wrap.
    for burst in 0..9000usize {
        let text = |place| sinew_tests::bytes(burst + place, 1 + (burst + place) % 100);
        (0..8).for_each(|place| {
            _ = queues.post(Operation::Send, Data::Inline(&[&text(place)]), place == 7)
        });
        let (mut place, mut slots) = (0, Vec::new());
        while place < 8 {
            let Some((completion, inside)) = queues.completions.poll() else {
                std::thread::yield_now();
                continue;
            };
            assert!(completion.is_receive && completion.outcome.is_ok());
            // SAFETY: it is this queue's completion.
            let slot = unsafe { queues.receives.take(completion.mark) }.unwrap();
            let (buffer, length) =
                (peek::<100>(8192 + 512 * u64::from(slot)), completion.length as usize);
            assert_eq!(inside.unwrap_or(&buffer[..length]), text(place));
            scattered.extend(inside.map(<[u8]>::len));
            slots.push((slot, queues.slice(8192 + 512 * u64::from(slot), 512)));
            place += 1;
        }
        queues.next(false).outcome.unwrap();
        // SAFETY: the memory is never freed.
        assert_eq!(unsafe { queues.receives.post(slots.into_iter().rev()) }, 8);
    }
    assert_eq!(
        scattered.len(),
        std::env::var("MLX5_CQE_SIZE").unwrap().parse::<usize>().unwrap() / 2
    );
}

#[test]
#[ignore = "needs QEMU and Debian's kernel"]
fn every_operation_works_through_verbs_on_soft_roce() {
    if std::env::var_os("TEST_CARD_LANE").is_some() {
        return ["ud", "rc"]
            .into_iter()
            .for_each(|transport| post_every_kind(transport, Mode::Verbs));
    }
    let mut guest = std::process::Command::new(system("softroce"));
    guest.args(["env", "TEST_CARD_LANE=rc"]).arg(std::env::current_exe().unwrap());
    finish(guest.args(["--ignored", "--exact", std::thread::current().name().unwrap()]))
        .expect(0)
        .says("1 passed");
}

/// Ours is the same as `tests/system/umr.c`.
#[test]
#[ignore = "needs a C compiler and libibverbs-dev"]
fn a_umr_entry_and_the_write_behind_it_equal_those_of_libmlx5() {
    if is_on_model() {
        let mut queues = Loop::new("rc", Mode::Direct, 1, 1024);
        let indirect = IndirectKey::new(&queues.device, 8).unwrap();
        let (key, rows) =
            (indirect.local_key, Vec::from_iter((0..8).map(|row| queues.slice(100 * row, 5))));
        for count in 1..=8 {
            let (data, remote) =
                (Slice { address: 0, length: 15 * count as u32, key }, queues.remote(2048));
            let job = Job::Interleave { key, rows: &rows[..count], pieces: 3 };
            let write = Work::new(Operation::Write(remote), Data::Registered(data));
            // SAFETY: the memory is never freed.
            unsafe { queues.qp.post_job(&job, true) }.unwrap();
            queues.next(false).outcome.unwrap();
            // SAFETY: as above.
            unsafe { queues.qp.post(&Work { signal: true, order: Order::Jobs, ..write }) }.unwrap();
            queues.next(false).outcome.unwrap();
        }
        return;
    }
    let (folder, [ours, theirs]) =
        (tempfile::tempdir().unwrap(), [(); 2].map(|()| Model::new("trace,slot=7")));
    ours.run("rc", "");
    finish(&mut theirs.command("", compile("umr", folder.path())))
        .expect(0)
        .says("8 keys read rightly");
    // The two number their queue pairs and their indirect keys differently.
    let [ours, theirs] = [ours, theirs].map(|model| {
        let trace = model.read("trace");
        let (qp, key) = (&trace[11..17], &trace[27..35]);
        Vec::from_iter(trace.lines().map(|entry| entry.replace(key, "key").replacen(qp, "qp", 1)))
    });
    assert_eq!((ours.len(), ours), (16, theirs));
}
