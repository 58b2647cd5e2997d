//! The `tcp` and `udp` lanes over loopback: choosing them, and peers that are busy, dead or strange.

use sinew::{Error, Fault, Job, Topic};
use sinew_tests::{
    announce, await_event, bytes, die, eventually, finish, peak_mebibytes, ranks, sinew,
};
use std::io::Write;
use std::net::{TcpStream, UdpSocket};
use std::time::Duration;

const LANES: &[&str] = &["SINEW_TLS=tcp", "SINEW_TLS=udp"];
const IMPATIENT: &[&str] = &["SINEW_TLS=tcp SINEW_TIMEOUT=2s", "SINEW_TLS=udp SINEW_TIMEOUT=2s"];

#[test]
#[ignore = "takes long"]
fn check_passes_on_mixed_lanes() {
    for (lanes, used) in
        [("all", "self, shm, tcp"), ("^tcp", "self, shm, udp"), ("ud,udp", "self, udp")]
    {
        let mut check = sinew("check -n 7 --nodes 3 -d int32");
        finish(check.env("SINEW_TLS", lanes).env("SINEW_LOG_LEVEL", "info"))
            .expect(0)
            .says(&format!("lanes {used};"));
    }
}

#[test]
#[ignore = "starts 192 processes"]
fn alltoall_passes_on_192_processes_over_udp() {
    finish(sinew("check -n 192 -c alltoall -m 8:8").env("SINEW_TLS", "udp"))
        .expect(0)
        .says("on 192 ranks");
}

#[test]
#[ignore = "takes long"]
fn a_peer_that_sleeps_for_three_timeouts_survives() {
    ranks(3).under(IMPATIENT).run(|_, world| {
        let data = bytes(0, 16 << 20);
        match world.rank() {
            // Its sends are the first that it does, so even the connection is made while it is away.
            0 => world.scope(|scope| {
                (0..3).try_for_each(|tag| scope.send(1, tag, &data[..8]).map(drop))?;
                await_event("received");
                std::thread::sleep(Duration::from_secs(6));
                assert!(world.start_recv(2, 0, vec![0; data.len()]).wait().1 == data);
                (0..200).try_for_each(|_| world.recv(1, 0, &mut [0u8; 60_000]).map(drop))
            }),
            1 => {
                (0..3).try_for_each(|tag| world.recv(0, tag, &mut [0u8; 8]).map(drop))?;
                announce("received");
                // Enough to close the sleeper's window.
                (0..200).try_for_each(|_| world.send(0, 0, &data[..60_000]))
            }
            _ => world.send(0, 0, &data),
        }
    });
}

#[test]
fn a_rank_that_only_ever_sends_is_heard() {
    ranks(2).under(IMPATIENT).run(|_, world| {
        (0..600u64).try_for_each(|tag| match world.rank() {
            0 => world.send(1, tag, &[tag]).map(|()| std::thread::sleep(Duration::from_millis(4))),
            _ => world.recv(0, tag, &mut [0u64]).map(drop),
        })
    });
}

#[test]
fn a_killed_peer_is_reported_with_its_lane_long_before_the_timeout() {
    ranks(3).losing(2).under(&["SINEW_TLS=tcp SINEW_TIMEOUT=1h", "SINEW_TLS=udp SINEW_TIMEOUT=1h"]).run(|_, world| {
        world.alltoall(&[0u8; 3], &mut [0; 3])?;
        world.barrier().ok();
        if world.rank() == 2 {
            std::thread::sleep(Duration::from_millis(200));
            die();
        }
        let error = world.recv(2, 0, &mut [0u8]).unwrap_err();
        let lanes = std::env::var("SINEW_TLS").unwrap();
        assert!(matches!(error, Error::PeerLost { rank: 2, fault: Fault::Died, lane, .. } if lane == lanes), "{error}");
        world.send(1 - world.rank(), 0, &[1u8])?;
        world.recv(1 - world.rank(), 0, &mut [0u8]).map(drop)
    });
}

#[test]
fn a_rank_that_leaves_waits_for_a_receiver_that_is_busy_beyond_the_timeout() {
    ranks(2).under(IMPATIENT).run(|_, world| {
        // More datagrams than any window.
        if world.rank() == 0 {
            return (0..300u64).try_for_each(|tag| world.send(1, tag, &[tag]));
        }
        std::thread::sleep(Duration::from_secs(3));
        (0..300).try_for_each(|tag| world.recv(0, tag, &mut [0u64]).map(drop))
    });
}

#[test]
fn what_a_rank_sends_just_before_leaving_arrives() {
    ranks(2).under(LANES).run(|_, world| {
        if world.rank() == 0 {
            return (0..100).try_for_each(|seed| world.send(1, 0, &bytes(seed, 2000)));
        }
        std::thread::sleep(Duration::from_millis(500));
        (0..100).for_each(|seed| {
            assert!(world.start_recv(0, 0, vec![0; 2000]).wait().1 == bytes(seed, 2000))
        });
        assert!(matches!(
            world.recv(0, 0, &mut [0u8]),
            Err(Error::PeerLost { fault: Fault::Left, .. })
        ));
        Ok(())
    });
}

/// The port of this process's one listening TCP socket, or of its one UDP socket.
fn own_port(protocol: &str) -> u16 {
    let files = std::fs::read_dir("/proc/self/fd")
        .unwrap()
        .flatten()
        .filter_map(|file| std::fs::read_link(file.path()).ok());
    let files: Vec<_> = files.map(|target| target.display().to_string()).collect();
    let table = std::fs::read_to_string(format!("/proc/net/{protocol}")).unwrap();
    let mut rows = table.lines().skip(1).map(|row| row.split_whitespace().collect::<Vec<_>>());
    let ours = rows
        .find(|row| row[2] == "00000000:0000" && files.contains(&format!("socket:[{}]", row[9])))
        .unwrap();
    u16::from_str_radix(
        ours[1].strip_prefix("0100007F:").expect("a job on one host listens on loopback only"),
        16,
    )
    .unwrap()
}

#[test]
fn outsiders_are_counted_and_dropped_and_leave_nothing_behind() {
    ranks(2).under(LANES).run(|job, world| {
        let limit = rustix::process::Rlimit { current: Some(512), maximum: Some(512) };
        rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
        let lane = std::env::var("SINEW_TLS").unwrap();
        let (target, mut silent) = (("127.0.0.1", own_port(&lane)), Vec::new());
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        world.barrier()?;
        let (socket, before) = (UdpSocket::bind("127.0.0.1:0").unwrap(), descriptors());
        for round in 0..300 {
            match (lane.as_str(), round % 2) {
                ("udp", _) => _ = socket.send_to(&bytes(round, 1 + round * 5), target).unwrap(),
                (_, 0) => silent.push(TcpStream::connect(target).unwrap()),
                _ => TcpStream::connect(target).unwrap().write_all(&bytes(round, round)).unwrap(),
            }
            let mut gathered = [0; 2];
            world.allgather(&[round], &mut gathered)?;
            assert_eq!(gathered, [round; 2]);
        }
        let counted = if lane == "udp" { "dropped 300 foreign" } else { "dropped 23" };
        // Of the 150 silent callers, 64 are left to wait for their time-out.
        eventually(counted, || {
            world.try_probe(0, 0).is_ok()
                && job.report(Topic::Devices).to_string().contains(counted)
        });
        assert!(descriptors() <= before + silent.len() + 66 && peak_mebibytes() < 32);
        world.barrier()
    });
}

#[test]
fn with_no_lane_the_error_lists_each_and_why() {
    let refused = finish(sinew("check --nodes 2").env("SINEW_TLS", "sm,self")).expect(1);
    let why = "shm: on another node of this host; tcp: excluded by SINEW_TLS=sm,self; udp: excluded by SINEW_TLS=sm,self. Add";
    refused.says("is unreachable").says(why);
    let mut info = sinew("run -n 2 --nodes 2");
    finish(info.arg(sinew_tests::program()).args(["info", "devices"]).env("SINEW_TLS", "sm,self"))
        .expect(0)
        .says(why);
    finish(sinew("check --nodes 2").env("SINEW_NET_DEVICES", "mlx5_0:1"))
        .expect(1)
        .says("no interface mlx5_0:1")
        .says("SINEW_NET_DEVICES");
}

#[test]
fn ucxs_names_narrow_the_lanes() {
    let usable = |lanes: &str| {
        let rows = Job::builder()
            .alone()
            .set("TLS", lanes)
            .set("LOG_LEVEL", "off")
            .join()
            .unwrap()
            .report(Topic::Devices)
            .rows;
        let allowed = |lane: &str, device: &str| {
            rows.iter().any(|row| row[..2] == [lane, device] && !row[3].contains("excluded"))
        };
        [
            allowed("shm", "memory"),
            allowed("shm", "cma"),
            allowed("tcp", "lo"),
            allowed("udp", "lo"),
        ]
    };
    assert_eq!(usable(" SM , self"), [true, true, false, false]);
    assert_eq!(usable("posix,tcp,rc,dc_x,ud_v:aux"), [true, false, true, false]);
    assert_eq!(usable("^posix,cma,udp"), [true, false, true, false]);
    assert_eq!(usable("^posix,sysv"), [false, false, true, true]);
    finish(sinew("check -c barrier").env("UCX_TLS", "sm,cuda"))
        .expect(0)
        .says("no lane cuda, so it is skipped");
    finish(sinew("check").env("SINEW_TLS", "tpc")).expect(2).says("SINEW_TLS=\"tpc\" is not valid");
}
