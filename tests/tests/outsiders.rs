//! Whoever is not of the job gets no rank, no address, no descriptors, and no socket to call.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sinew::{Admission, Job, Worker};
use sinew_tests::{
    Finished, announce, await_event, eventually, finish, mpi, ranks, shared_file, sinew, system,
};
use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

const BARRIER: &str = "check -c barrier -t world";
const SILENT: usize = 1020;

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// A rank that has PyTorch's four variables, a home, and nothing else.
fn rank(rank: usize, size: usize, port: u16, home: &Path) -> Command {
    let mut command = sinew(BARRIER);
    command.env_clear().env("HOME", home).env("MASTER_ADDR", "127.0.0.1");
    let numbers = [("RANK", rank), ("WORLD_SIZE", size), ("MASTER_PORT", port.into())];
    command.envs(numbers.map(|(name, number)| (name, number.to_string())));
    command
}

fn start(mut command: Command) -> std::thread::JoinHandle<Finished> {
    std::thread::spawn(move || finish(&mut command))
}

#[track_caller]
fn assert_all_pass(commands: impl IntoIterator<Item = Command>) {
    for rank in Vec::from_iter(commands.into_iter().map(start)) {
        rank.join().unwrap().expect(0);
    }
}

/// A home whose key file has these bytes.
fn home_with(key: &[u8], mode: u32) -> tempfile::TempDir {
    let home = tempfile::tempdir().unwrap();
    let path = home.path().join(".sinew/job.key");
    fs::create_dir(path.parent().unwrap()).and_then(|()| fs::write(&path, key)).unwrap();
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    home
}

fn modes_in(folder: &Path) -> Vec<u32> {
    let files = folder.read_dir().unwrap().flatten();
    files.map(|file| file.metadata().unwrap().permissions().mode() & 0o777).collect()
}

fn call(port: u16) -> TcpStream {
    let mut socket = None;
    eventually("a listener", || {
        socket = TcpStream::connect(("127.0.0.1", port)).ok();
        socket.is_some()
    });
    socket.unwrap()
}

#[test]
fn ranks_that_start_at_once_make_one_private_key_file_and_join() {
    let (home, port) = (tempfile::tempdir().unwrap(), free_port());
    assert_all_pass((0..8).map(|number| rank(number, 8, port, home.path())));
    assert_eq!(modes_in(&home.path().join(".sinew")), [0o600]);
}

#[test]
fn without_a_home_the_key_file_is_in_the_temporary_folder() {
    let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
    assert_all_pass((0..2).map(|number| {
        let mut command = rank(number, 2, port, &folder.path().join("no/home"));
        command.env("TMPDIR", folder.path());
        command
    }));
    assert_eq!(modes_in(folder.path()), [0o600]);
    finish(rank(0, 2, port, "/no/home".as_ref()).env("TMPDIR", "/no/folder"))
        .expect(1)
        .says("give every rank the same SINEW_JOB_KEY");
}

#[test]
fn a_key_reads_the_same_however_its_file_was_saved() {
    let saved: [&[u8]; 4] =
        [b"key", b"key\n", b"\xef\xbb\xbfkey\r\n", b"\xff\xfek\0e\0y\0\r\0\n\0"];
    let (homes, port) = (saved.map(|bytes| home_with(bytes, 0o600)), free_port());
    let mut last = rank(4, 5, port, "/no/home".as_ref());
    last.env("SINEW_JOB_KEY", "key");
    assert_all_pass((0..4).map(|number| rank(number, 5, port, homes[number].path())).chain([last]));
}

#[test]
fn a_key_file_that_is_empty_or_open_to_others_is_refused() {
    for (key, mode, advice) in
        [("key", 0o640, "chmod 600"), ("key", 0o602, "chmod 600"), ("\n", 0o600, "it is empty")]
    {
        let home = home_with(key.as_bytes(), mode);
        finish(&mut rank(0, 2, free_port(), home.path())).expect(1).says("job.key").says(advice);
    }
}

#[test]
#[ignore = "needs root"]
fn a_key_file_of_another_user_is_refused() {
    let home = home_with(b"key", 0o600);
    std::os::unix::fs::chown(home.path().join(".sinew/job.key"), Some(65_534), None).unwrap();
    finish(&mut rank(0, 2, free_port(), home.path())).expect(1).says("belongs to user 65534");
}

#[test]
#[ignore = "needs root"]
fn a_process_of_another_user_gets_no_rank() {
    let (home, port) = (tempfile::tempdir().unwrap(), free_port());
    let root = start(rank(0, 2, port, home.path()));
    // It is given rank 0's home, and a copy of the command that it may run.
    let theirs = tempfile::tempdir().unwrap();
    fs::set_permissions(theirs.path(), Permissions::from_mode(0o777)).unwrap();
    let (honest, copy) = (rank(1, 2, port, home.path()), theirs.path().join("sinew"));
    assert!(Command::new("cp").arg(honest.get_program()).arg(&copy).status().unwrap().success());
    let mut outsider = Command::new(copy);
    outsider.args(honest.get_args()).env_clear();
    outsider.envs(honest.get_envs().filter_map(|(name, value)| Some((name, value?))));
    outsider.env("TMPDIR", theirs.path()).env("SINEW_TIMEOUT", "2s").uid(65534);
    drop(call(port));
    finish(&mut outsider).expect(1).says("key");
    assert_all_pass([honest]);
    root.join().unwrap().expect(0);
}

#[test]
fn a_process_with_another_key_gets_no_rank_and_is_told_what_to_do() {
    let ([ours, theirs], port) = ([(); 2].map(|()| tempfile::tempdir().unwrap()), free_port());
    let root = start(rank(0, 2, port, ours.path()));
    drop(call(port));
    finish(rank(1, 2, port, theirs.path()).env("SINEW_TIMEOUT", "1s"))
        .expect(1)
        .says(&format!("copy {}/.sinew/job.key from rank 0's host", theirs.path().display()));
    finish(&mut rank(1, 2, port, ours.path())).expect(0);
    root.join().unwrap().expect(0).says("on 2 ranks");
}

/// Copies until `from` ends, and gives what passed.
fn relay(mut from: &TcpStream, mut to: &TcpStream) -> Vec<u8> {
    let (mut seen, mut room) = (Vec::new(), [0; 4096]);
    while let Ok(length @ 1..) = from.read(&mut room) {
        seen.extend(&room[..length]);
        let _ = to.write_all(&room[..length]);
    }
    seen
}

#[test]
fn a_recording_of_a_start_up_shows_nothing_and_disturbs_no_later_one() {
    const SECRET: &[u8] = b"the-secret-of-this-job";
    let (home, port) = (home_with(SECRET, 0o600), free_port());
    let tap = TcpListener::bind("127.0.0.1:0").unwrap();
    let tapped = tap.local_addr().unwrap().port();
    let job = [rank(0, 2, port, home.path()), rank(1, 2, tapped, home.path())].map(start);
    let (root, other) = (call(port), tap.accept().unwrap().0);
    let (request, answer) = std::thread::scope(|scope| {
        let request = scope.spawn(|| relay(&other, &root));
        let answer = relay(&root, &other);
        (request.join().unwrap(), answer)
    });
    for rank in job {
        rank.join().unwrap().expect(0);
    }
    // Every address lists it.
    let loopback = Ipv4Addr::LOCALHOST.to_ipv6_mapped().octets();
    for (bytes, telltale) in
        [&request, &answer].into_iter().flat_map(|bytes| [(bytes, SECRET), (bytes, &loopback)])
    {
        assert!(bytes.len() > 100 && !bytes.windows(telltale.len()).any(|part| part == telltale));
    }

    // Two false rank 0s have the port first: one plays the recording, and one says nothing.
    let other = start(rank(1, 2, tapped, home.path()));
    let mut false_root = tap.accept().unwrap().0;
    false_root.write_all(&answer).unwrap();
    let _mute = tap.accept().unwrap();
    drop(tap);
    let root = start(rank(0, 2, tapped, home.path()));
    let mut false_rank = call(tapped);
    let _ = false_rank.write_all(&request);
    other.join().unwrap().expect(0);
    root.join().unwrap().expect(0).says("on 2 ranks");
}

#[test]
fn a_rank_that_dies_while_the_job_starts_leaves_its_place_to_its_successor() {
    let (home, port) = (home_with(b"key", 0o600), free_port());
    let root = start(rank(0, 3, port, home.path()));
    drop(call(port));
    let mut twins = [(); 2].map(|()| {
        rank(1, 3, port, home.path()).stderr(std::process::Stdio::null()).spawn().unwrap()
    });
    // One is refused only once the other has joined.
    eventually("a refusal", || twins.iter_mut().any(|twin| twin.try_wait().unwrap().is_some()));
    for twin in &mut twins {
        twin.kill().and_then(|()| twin.wait()).unwrap();
    }
    assert_all_pass([2, 1].map(|number| rank(number, 3, port, home.path())));
    root.join().unwrap().expect(0);
}

#[test]
fn the_secret_is_never_shown() {
    const SECRET: &str = "the-secret-of-this-job";
    let (home, port) = (home_with(SECRET.as_bytes(), 0o600), free_port());
    let job = [0, 1].map(|number| {
        let (mut info, place) = (sinew("info"), rank(number, 2, port, home.path()));
        info.env_clear().envs(place.get_envs().filter_map(|(name, value)| Some((name, value?))));
        info.env("SINEW_LOG_LEVEL", "trace")
            .envs((number == 0).then_some(("SINEW_JOB_KEY", SECRET)));
        start(info)
    });
    let shown = job.map(|rank| rank.join().unwrap().expect(0));
    let shown = format!("{shown:?} {:?}", Job::builder().set("job_key", SECRET));
    assert!(shown.contains("SINEW_JOB_KEY") && !shown.contains(SECRET));
}

/// The inodes of this process's sockets.
fn own_sockets() -> Vec<String> {
    let links = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let inode = |link: fs::DirEntry| {
        let target = fs::read_link(link.path()).ok()?;
        Some(target.to_str()?.strip_prefix("socket:[")?.trim_end_matches(']').to_owned())
    };
    links.filter_map(inode).collect()
}

/// Where this process listens for `tcp` or `udp`.
fn listening(protocol: &str) -> Vec<SocketAddr> {
    let read = |suffix| fs::read_to_string(format!("/proc/self/net/{protocol}{suffix}"));
    let (own, table) = (own_sockets(), read("").unwrap() + &read("6").unwrap_or_default());
    let rows = table.lines().map(|row| Vec::from_iter(row.split_whitespace()));
    let rows = rows.filter(|row| row[2].ends_with(":0000") && own.iter().any(|own| own == row[9]));
    let address = |row: Vec<&str>| {
        let (ip, port) = row[1].split_once(':').unwrap();
        let word = |at: usize| u32::from_str_radix(&ip[8 * at..][..8], 16).unwrap().to_ne_bytes();
        let bytes = Vec::from_iter((0..ip.len() / 8).flat_map(word));
        let ip = match <[u8; 16]>::try_from(&bytes[..]) {
            Ok(bytes) => Ipv6Addr::from(bytes).into(),
            Err(_) => word(0).into(),
        };
        SocketAddr::new(ip, u16::from_str_radix(port, 16).unwrap())
    };
    rows.map(address).collect()
}

fn listening_ips() -> Vec<String> {
    let all = [listening("tcp"), listening("udp")].concat();
    let ips = std::collections::BTreeSet::from_iter(all.iter().map(|at| at.ip().to_string()));
    ips.into_iter().collect()
}

/// The abstract name at which this process takes rings.
fn ring_listener() -> String {
    let (own, table) = (own_sockets(), fs::read_to_string("/proc/net/unix").unwrap());
    let mut rows = table.lines().map(|row| Vec::from_iter(row.split_whitespace()));
    let row = rows.find(|row| row[3] == "00010000" && own.iter().any(|own| own == row[6]));
    row.unwrap()[7].into()
}

fn limit_descriptors(limit: Option<u64>) {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: limit.or(maximum), maximum }).unwrap();
}

/// Calls a TCP address or an abstract name many times, and says nothing.
fn flood(address: &str) -> Vec<OwnedFd> {
    use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};
    limit_descriptors(None);
    let call = |_| match address.strip_prefix('@') {
        Some(name) => {
            let socket = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
            let name = SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap();
            net::connect(&socket, &name).map(|()| socket).unwrap()
        }
        None => TcpStream::connect(address).unwrap().into(),
    };
    (0..SILENT).map(call).collect()
}

fn publish(name: &str, text: impl ToString) {
    fs::write(shared_file(&format!("{name}.text")), text.to_string()).unwrap();
    announce(name);
}

fn published(name: &str) -> String {
    await_event(name);
    fs::read_to_string(shared_file(&format!("{name}.text"))).unwrap()
}

#[track_caller]
fn assert_most_descriptors_are_free() {
    let files = Vec::from_iter((0..700).map_while(|_| File::open("/dev/null").ok()));
    assert_eq!(files.len(), 700);
}

#[test]
fn silent_callers_at_rank_0_keep_no_rank_out_and_take_few_descriptors() {
    ranks(2).run(|_, world| {
        let join = |root: &str| Job::builder().set("ROOT", root).join().map(drop);
        if world.rank() == 1 {
            let root = published("root");
            drop(call(root.parse::<SocketAddr>().unwrap().port()));
            let mut silent = flood(&root);
            // Rank 0 has taken the last of them once that has its challenge.
            let mut last = TcpStream::from(silent.pop().unwrap());
            last.read_exact(&mut [0]).unwrap();
            announce("flooded");
            await_event("counted");
            return join(&root);
        }
        limit_descriptors(Some(1024));
        let root = format!("127.0.0.1:{}", free_port());
        publish("root", &root);
        let counter = std::thread::spawn(|| {
            await_event("flooded");
            assert_most_descriptors_are_free();
            announce("counted");
        });
        join(&root).map(|()| counter.join().unwrap())
    });
}

#[test]
fn silent_callers_at_a_lane_keep_no_rank_out_and_take_few_descriptors() {
    let lanes =
        ["SINEW_TLS=tcp SINEW_COLL_PROVIDERS=p2p", "SINEW_TLS=shm SINEW_COLL_PROVIDERS=p2p"];
    ranks(2).under(&lanes).run(|_, world| {
        if world.rank() == 1 {
            let _silent = flood(&published("lane"));
            world.send_sync(0, 0, &[7u8])?;
            return world.recv(0, 0, &mut [0u8]).map(drop);
        }
        limit_descriptors(Some(1024));
        publish("lane", listening("tcp").first().map_or_else(ring_listener, SocketAddr::to_string));
        // A receive from any source calls nobody, so rank 1's call must get through.
        world.recv(sinew::Source::Any, 0, &mut [0u8])?;
        assert_most_descriptors_are_free();
        world.send(1, 0, &[0u8])
    });
}

#[test]
fn a_client_that_silent_callers_push_out_of_a_listener_still_gets_in() {
    ranks(2).run(|_, world| {
        let worker = Worker::new()?;
        if world.rank() == 1 {
            let address = published("listener");
            // It is first in the queue, and leaves its challenge unanswered until the flood is in.
            let call = worker.connect(&address, Some(b"secret"));
            let mut silent = flood(&address);
            let mut last = TcpStream::from(silent.pop().unwrap());
            last.read_exact(&mut [0]).unwrap();
            return call.wait()?.recv(0, &mut [0u8]).map(drop);
        }
        limit_descriptors(Some(1024));
        let listener = worker.listen("127.0.0.1:0", Admission::Secret(b"secret"))?;
        publish("listener", listener.local_addr());
        let client = listener.next_caller().wait().accept()?;
        assert_most_descriptors_are_free();
        client.send(0, &[0u8]).and_then(|()| client.close().wait())
    });
}

#[test]
fn a_standalone_worker_binds_only_where_it_listens_or_connects() {
    ranks(2).under(&["LANE=shm", "LANE=tcp", "LANE=udp"]).run(|_, world| {
        let (before, lane) = ([listening("tcp"), listening("udp")], std::env::var("LANE").unwrap());
        let lanes = if lane == "shm" { "all" } else { &lane };
        let worker = Job::builder().set("TLS", lanes).worker()?;
        assert_eq!([listening("tcp"), listening("udp")], before);
        let peer = if world.rank() == 0 {
            let listener = worker.listen("127.0.0.1:0", Admission::Loopback)?;
            publish("listener", listener.local_addr());
            listener.next_caller().wait().accept()?
        } else {
            worker.connect(published("listener"), None).wait()?
        };
        peer.send(0, &[0u8])?;
        peer.recv(0, &mut [0u8])?;
        assert_eq!((peer.lane(), listening_ips()), (&*lane, vec!["127.0.0.1".into()]));
        world.barrier()
    });
}

/// Whether this is the copy of the test that `wrapper` runs. The original only waits for that to pass.
fn is_inside(wrapper: &str) -> bool {
    if std::env::var_os("TEST_INSIDE").is_some() {
        return true;
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let mut command = mpi::command(&format!("TEST_INSIDE=1 {wrapper}"));
    command.arg(std::env::current_exe().unwrap());
    finish(command.args(["--exact", &test, "--ignored", "--nocapture"])).expect(0).says("1 passed");
    false
}

fn on_four_hosts() -> String {
    system("hosts").display().to_string()
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_job_on_one_machine_listens_on_loopback_though_its_root_is_elsewhere() {
    if !is_inside("pair") {
        return;
    }
    let both = std::sync::Barrier::new(2);
    let run = |rank: usize| {
        let place = Job::builder().set("SIZE", 2).set("RANK", rank).set("ROOT", "near:7000");
        let job = place.set("NODE", rank).join().unwrap();
        job.world().barrier().unwrap();
        let ips = listening_ips();
        both.wait();
        ips
    };
    std::thread::scope(|scope| {
        scope.spawn(|| run(1));
        assert_eq!(run(0), ["127.0.0.1"]);
    });
}

#[test]
#[ignore = "needs root and iproute2"]
fn only_the_interfaces_of_net_devices_are_bound() {
    if !is_inside(&on_four_hosts()) {
        return;
    }
    for lane in ["tcp", "udp"] {
        // The first of these leads nowhere.
        let job = Job::builder().set("TLS", lane).set("NET_DEVICES", "eth0,eth2").join().unwrap();
        let (world, host) = (job.world(), job.world().rank() + 1);
        assert_eq!(listening_ips(), [format!("10.66.0.{host}"), format!("10.9.0.{host}")]);
        world.alltoall(&[0u8; 400_000], &mut [0; 400_000]).and(world.barrier()).unwrap();
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_server_and_its_clients_bind_the_interfaces_that_they_meet_on() {
    if !is_inside(&on_four_hosts()) {
        return;
    }
    let host = std::env::var("SINEW_RANK").unwrap().parse::<usize>().unwrap() + 1;
    // The second client comes through the overlay, and the server is its own fourth.
    let network = ["127.0.0", "10.9.0", "10.244.0", "10.9.0"][host - 1];
    for (lane, port) in [("tcp", 7001), ("udp", 7002)] {
        let worker = Job::builder().set("TLS", lane).worker().unwrap();
        let listener = (host == 1).then(|| worker.listen(("0.0.0.0", port), Admission::Anyone));
        Job::join().unwrap().world().barrier().unwrap();
        let call = worker.connect(format!("{network}.1:{port}"), None);
        let clients = Vec::from_iter(listener.into_iter().flat_map(|listener| {
            let listener = listener.unwrap();
            [(); 4].map(|()| listener.next_caller().wait().accept().unwrap())
        }));
        let server = call.wait().unwrap();
        let bound = match host {
            1 => ["10.244.0.1", "10.9.0.1", "127.0.0.1"].map(String::from).into(),
            _ => vec![format!("{network}.{host}")],
        };
        assert_eq!(listening_ips(), bound);
        let sends = Vec::from_iter(clients.iter().map(|one| one.start_send(0, vec![7u8; 100_000])));
        let (status, bytes) = server.start_recv(0, vec![0u8; 100_000]).wait();
        assert!(status.is_ok() && bytes == [7; 100_000]);
        sends.into_iter().for_each(|send| _ = send.wait().0.unwrap());
        clients.into_iter().for_each(|client| _ = client.close().wait());
    }
}

const MPIS: [&str; 3] = ["openmpi", "openmpi4", "mpich"];

/// Two ranks of `listening.c` must pass under `sinew exec`, started on the first of two hosts.
fn passes_under(stack: &str, settings: &str, hosts: &str, arguments: &str) {
    let flags = match stack {
        "mpich" => format!("-hosts {hosts}"),
        // Its own network layers would listen everywhere.
        _ => format!("--host {hosts} --oversubscribe --bind-to none --mca btl self"),
    };
    let line = format!("MPIR_CVAR_NOLOCAL=1 {settings} pair sinew exec run {stack} 2 {arguments}");
    let done = finish(mpi::command(&line).env("LAUNCHER_FLAGS", flags));
    // After a spawn, Open MPI 5's launcher itself now and then aborts as it ends.
    assert_eq!(done.out.matches("listening passed").count(), 2, "{stack}: {done:?}");
}

#[test]
#[ignore = "needs root, Open MPI and MPICH"]
fn an_mpi_job_on_one_machine_listens_on_loopback_and_drops_a_silent_caller() {
    for stack in MPIS {
        let settings = "SINEW_TLS=tcp,udp SINEW_TIMEOUT=2s";
        passes_under(stack, settings, "near:2", "listening.c alone");
    }
    // Nor does it need a launcher that says so.
    let start = "OMPI_MCA_btl=self MPIR_CVAR_NOLOCAL=1 SINEW_TIMEOUT=2s pair sinew exec run";
    for (job, flags) in [("openmpi 0", ""), ("mpich 0", ""), ("mpich 2", "-hosts near:2 -pmi-port")]
    {
        let mut job = mpi::command(&format!("{start} {job} listening.c bound"));
        finish(job.env("LAUNCHER_FLAGS", flags)).expect(0).says("listening passed");
    }
}

#[test]
#[ignore = "needs root, Open MPI and MPICH"]
fn an_mpi_job_on_one_machine_can_spawn_on_another() {
    for stack in MPIS {
        passes_under(stack, "", "near:2,far:2", "listening.c spawn");
    }
}

#[test]
#[ignore = "needs root and MPICH"]
fn ranks_that_their_launcher_takes_for_neighbours_may_be_in_two_networks() {
    let folder = tempfile::tempdir().unwrap();
    let script = folder.path().join("rank");
    let line = "[ $PMI_RANK = 0 ] && exec $@; exec ip netns exec far $@";
    fs::write(&script, line).unwrap();
    let (apart, built) =
        (format!("sh {}", script.display()), mpi::run("run mpich 0 listening.c --path").expect(0));
    passes_under("mpich", "", "near:2", &format!("{apart} {} talk", built.out.trim()));
    let mut job = mpi::command(&format!("pair run mpich 2 {apart} sinew {BARRIER}"));
    finish(job.env("LAUNCHER_FLAGS", "-hosts near:2")).expect(0).says("on 2 ranks");
}
