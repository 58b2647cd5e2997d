//! Listening, admitting, closing, and clients that misbehave or die.

use sinew::{Admission, Endpoint, Error, Fault, Result, Rights, Worker};
use sinew_tests::{bytes, connected, eventually, example, finish, on};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::sync::Barrier;
use std::time::{Duration, Instant};

fn worker() -> Worker {
    on("all").worker().unwrap()
}

#[track_caller]
fn fault<T: std::fmt::Debug>(outcome: Result<T>) -> Fault {
    match outcome {
        Err(Error::Disconnected { fault, .. }) => fault,
        other => panic!("{other:?}"),
    }
}

/// One worker is both sides, so that one thread can step both.
fn call_self(
    worker: &Worker,
    admission: Admission<'_>,
    secret: Option<&[u8]>,
    answer: impl Fn(sinew::Caller) -> Option<Endpoint>,
) -> Result<Endpoint> {
    let listener = worker.listen("127.0.0.1:0", admission)?;
    let (mut call, mut _accepted) = (worker.connect(listener.local_addr(), secret), None);
    while !call.test() {
        _accepted = listener.try_next_caller().and_then(&answer).or(_accepted);
    }
    call.wait()
}

#[test]
fn only_a_client_with_the_secret_is_seen_by_the_server() {
    let (worker, secret) = (worker(), Admission::Secret(b"right"));
    assert!(call_self(&worker, secret, Some(b"right"), |caller| caller.accept().ok()).is_ok());
    for (admission, given) in
        [(secret, Some(&b"wrong"[..])), (secret, None), (Admission::Loopback, Some(b"right"))]
    {
        let refused =
            call_self(&worker, admission, given, |_| panic!("it was admitted")).unwrap_err();
        assert!(
            matches!(&refused, Error::Rejected { reason, .. } if reason.contains("secret")),
            "{refused}"
        );
    }
    assert!(worker.counters().iter().any(|lane| lane.drops.get("caller turned away") == Some(&3)));
}

#[test]
fn listening_beyond_loopback_takes_a_secret_or_a_choice() {
    for address in ["0.0.0.0:0", "[::]:0", "192.0.2.1:0"] {
        assert!(
            worker()
                .listen(address, Admission::Loopback)
                .unwrap_err()
                .to_string()
                .contains("Admission::Anyone")
        );
    }
    assert!(worker().listen("127.0.0.1:0", Admission::Secret(b"")).is_err());
    assert!(worker().listen("no port", Admission::Anyone).is_err());
}

#[test]
fn a_client_hears_why_it_was_not_connected() {
    let worker = worker();
    let rejected = call_self(&worker, Admission::Anyone, None, |caller| {
        (caller.reject("we are full"), None).1
    });
    assert!(rejected.unwrap_err().to_string().ends_with("rejected the connection: we are full"));
    assert!(matches!(
        call_self(&worker, Admission::Anyone, None, |_| None),
        Err(Error::Rejected { .. })
    ));

    let closed = worker.listen("127.0.0.1:0", Admission::Loopback).unwrap().local_addr();
    assert!(worker.connect(closed, None).wait().unwrap_err().to_string().contains("refused"));
    let mute = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let impatient = on("all").set("TIMEOUT", "200ms").worker().unwrap();
    assert!(
        impatient
            .connect(mute.local_addr().unwrap(), None)
            .wait()
            .unwrap_err()
            .to_string()
            .contains("SINEW_TIMEOUT=200ms")
    );

    let (ours, theirs) = (
        on("tcp").worker().unwrap().invite().unwrap(),
        on("udp").worker().unwrap().invite().unwrap(),
    );
    assert!(
        ours.connect(theirs.as_bytes())
            .unwrap_err()
            .to_string()
            .contains("excluded by SINEW_TLS=tcp")
    );
    assert!(theirs.connect(b"nonsense").is_err());
}

#[test]
fn workers_connect_through_invitations_and_one_may_send_before_the_other_is_ready() {
    for (lanes, _) in sinew_tests::lanes() {
        let (first, second) = (on(lanes).worker().unwrap(), on(lanes).worker().unwrap());
        let (ours, theirs) = (first.invite().unwrap(), second.invite().unwrap());
        let our_bytes = ours.as_bytes().to_vec();
        let ours = ours.connect(theirs.as_bytes()).unwrap();
        ours.send(1, b"early").unwrap();
        (0..20).for_each(|_| _ = (second.progress(), std::thread::sleep(Duration::from_millis(1))));
        let theirs = theirs.connect(&our_bytes).unwrap();
        let mut receive = theirs.start_recv(1, vec![0u8; 5]);
        eventually("the message", || (first.progress(), receive.test()).1);
        assert_eq!(receive.wait().1, b"early");
        (ours.abort(), theirs.abort()).0
    }
}

#[test]
fn a_caller_that_is_silent_or_talks_nonsense_holds_nothing_past_the_time_out() {
    let worker = on("all").set("TIMEOUT", "300ms").worker().unwrap();
    let listener = worker.listen("127.0.0.1:0", Admission::Loopback).unwrap();
    let mut callers = [&[][..], b"SINW", &bytes(1, 5000)].map(|said| {
        let mut socket = TcpStream::connect(listener.local_addr()).unwrap();
        socket.write_all(said).unwrap();
        socket
    });
    let start = Instant::now();
    worker.wait_until(|| {
        worker.counters().iter().any(|lane| lane.drops.get("caller turned away") == Some(&3))
    });
    assert!(start.elapsed() >= Duration::from_millis(300) && listener.try_next_caller().is_none());
    for socket in &mut callers[..2] {
        let mut heard = Vec::new();
        socket.read_to_end(&mut heard).unwrap();
        assert!(String::from_utf8_lossy(&heard).contains("no answer within"));
    }
}

#[test]
fn a_graceful_close_delivers_everything_first() {
    for (lanes, _) in sinew_tests::lanes() {
        let server = |_: &Worker, client: Endpoint| {
            let mut room = vec![0u8; 3 << 20];
            client.recv(1, &mut room)?;
            assert!(
                room == bytes(1, 3 << 20)
                    && fault(Err::<(), _>(client.ended().wait())) == Fault::Left
            );
            let mut rest = Vec::new();
            client.stream().read_to_end(&mut rest).unwrap();
            assert_eq!((client.recv(2, &mut room)?.bytes, &rest[..]), (4, &b"last words"[..]));
            assert_eq!(
                [fault(client.recv(2, &mut room)), fault(client.send(0, b"late"))],
                [Fault::Left; 2]
            );
            client.close().wait()
        };
        connected(&on(lanes), server, |_, server| {
            let (unmatched, send, clone) = (
                server.start_recv(9, vec![0u8]),
                server.start_send(1, bytes(1, 3 << 20)),
                server.clone(),
            );
            server.send(2, b"tiny")?;
            server.stream().write_all(b"last words").unwrap();
            server.close().wait().and(send.wait().0)?;
            assert!(
                matches!(unmatched.wait().0, Err(Error::Cancelled))
                    && matches!(fault(clone.send(0, b"late")), Fault::Closed | Fault::Left)
            );
            Ok(())
        });
    }
}

#[test]
fn a_close_that_the_peer_never_serves_ends_at_the_time_out() {
    let done = Barrier::new(2);
    let server = |_: &Worker, _client: Endpoint| Ok(_ = done.wait());
    connected(&on("all").set("TIMEOUT", "500ms"), server, |_, server| {
        let send = server.start_send(1, vec![0u8; 4 << 20]);
        assert_eq!([fault(server.close().wait()), fault(send.wait().0)], [Fault::Silent; 2]);
        Ok(_ = done.wait())
    });
}

#[test]
fn a_forced_close_fails_what_is_in_flight_on_both_sides() {
    for (lanes, _) in sinew_tests::lanes() {
        let server = |worker: &Worker, client: Endpoint| {
            let region = worker.register(vec![0u8; 8], Rights::READ)?;
            let (send, receive) =
                (client.start_send(1, vec![0u8; 4 << 20]), client.start_recv(2, vec![0u8]));
            client.send(0, &region.key().to_bytes())?;
            assert!(![fault(send.wait().0), fault(receive.wait().0)].contains(&Fault::Left));
            assert!(client.check().unwrap_err().to_string().contains("closed it by force"));
            Ok(())
        };
        connected(&on(lanes), server, |_, server| {
            let mut key = [0; sinew::Key::SIZE];
            server.recv(0, &mut key)?;
            let remote = server.attach(sinew::Key::from_bytes(&key).unwrap()).wait()?;
            let (send, receive) =
                (server.start_send(3, vec![0u8; 4 << 20]), server.start_recv(2, vec![0u8]));
            server.abort();
            assert_eq!(
                [fault(send.wait().0), fault(receive.wait().0), fault(remote.get(0, &mut [0u8]))],
                [Fault::Closed; 3]
            );
            Ok(())
        });
    }
}

#[test]
fn a_new_client_gets_nothing_of_the_one_whose_number_it_takes() {
    for (lanes, _) in sinew_tests::lanes() {
        let server = on(lanes).worker().unwrap();
        let listener = server.listen("127.0.0.1:0", Admission::Loopback).unwrap();
        let address = listener.local_addr();
        let clients = std::thread::spawn(move || {
            let worker = on(lanes).worker().unwrap();
            for number in 0..30u8 {
                let server = worker.connect(address, None).wait().unwrap();
                (0..2).for_each(|_| server.send(1, &[number]).unwrap());
                drop(server.start_send(2, vec![0u8; 1 << 20]));
                server.recv::<u8>(0, &mut []).unwrap();
                server.abort();
            }
        });
        for number in 0..30u8 {
            let (client, mut room) = (listener.next_caller().wait().accept().unwrap(), [0]);
            client.recv(1, &mut room).and(client.send::<u8>(0, &[])).unwrap();
            assert_eq!((room, client.id()), ([number], 1));
            client.ended().wait();
        }
        clients.join().unwrap();
    }
}

#[test]
fn the_key_value_example_serves_on_each_lane_and_restarts_on_its_port() {
    let mut address = "127.0.0.1:0".to_owned();
    for lanes in ["all", "tcp", "udp"] {
        let command = |words: &[&str]| {
            let mut command = Command::new(example("key_value"));
            command.args(words).envs([
                ("SINEW_TLS", lanes),
                ("SINEW_NET_DEVICES", "lo"),
                ("KEY_VALUE_SECRET", "sesame"),
            ]);
            command
        };
        let mut server = command(&["serve", &address]).stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        address = line.strip_prefix("listening on ").unwrap().into();
        for (key, value) in [("colour", "red"), ("shape", "round"), ("colour", "green")] {
            finish(&mut command(&["set", &address, key, value])).expect(0);
        }
        assert_eq!(finish(&mut command(&["get", &address, "colour"])).expect(0).out, "green\n");
        finish(&mut command(&["get", &address, "size"])).expect(1).says("no such key");
        finish(command(&["stop", &address]).env("KEY_VALUE_SECRET", "guess"))
            .expect(1)
            .says("rejected");
        if lanes == "tcp" {
            server.kill().unwrap();
        } else {
            finish(&mut command(&["stop", &address])).expect(0);
        }
        assert_eq!(server.wait().unwrap().success(), lanes != "tcp");
    }
}

#[test]
fn the_other_examples_run() {
    for lanes in ["all", "tcp", "udp"] {
        finish(
            Command::new(example("tokio_echo"))
                .envs([("SINEW_TLS", lanes), ("SINEW_NET_DEVICES", "lo")]),
        )
        .expect(0)
        .says("8008008 bytes came back");
    }
    finish(&mut Command::new(example("lossy_link")))
        .expect(0)
        .says("100000 bytes arrived whole")
        .says("the counter reads 42");
}

#[test]
fn silent_callers_that_use_up_the_descriptors_give_way_to_a_real_one() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    use sinew_tests::{announce, await_event, shared_file};
    sinew_tests::ranks(2).run(|_, world| {
        let worker = on("tcp").worker()?;
        if world.rank() == 0 {
            let listener = worker.listen("127.0.0.1:0", Admission::Loopback)?;
            std::fs::write(shared_file("address"), listener.local_addr().to_string()).unwrap();
            let (limit, open) =
                (getrlimit(Resource::Nofile), std::fs::read_dir("/proc/self/fd").unwrap().count());
            announce("listening");
            setrlimit(Resource::Nofile, Rlimit { current: Some(open as u64 + 8), ..limit })
                .unwrap();
            let caller = listener.next_caller().wait();
            setrlimit(Resource::Nofile, limit).unwrap();
            assert!(
                worker
                    .counters()
                    .iter()
                    .any(|lane| lane.drops.get("caller turned away") > Some(&10))
            );
            return caller.accept()?.recv(1, &mut [0u8]).map(drop);
        }
        await_event("listening");
        let address = std::fs::read_to_string(shared_file("address")).unwrap();
        let _silent = [(); 40].map(|()| TcpStream::connect(&address).unwrap());
        worker.connect(&*address, None).wait()?.send(1, &[1u8])
    });
}
