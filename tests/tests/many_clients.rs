//! A server with 1,000 clients. It is alone in its program, as it counts the process's memory and descriptors.

use sinew::{Admission, Endpoint};
use sinew_tests::heap::{self, Counting};
use sinew_tests::on;
use std::cell::Cell;
use std::process::{Command, Stdio};
use std::rc::Rc;

const ADDRESS: &str = "TEST_SERVER_ADDRESS";
const PROCESSES: usize = 10;
const EACH: usize = 100;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Descriptors, mappings of shared memory, and KiB of heap and shared memory.
fn holdings() -> [usize; 3] {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let field = |name| {
        status
            .lines()
            .find_map(|line| line.strip_prefix(name))
            .unwrap()
            .trim_end_matches("kB")
            .trim()
            .parse::<usize>()
            .unwrap()
    };
    let mappings = std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:").count();
    [
        std::fs::read_dir("/proc/self/fd").unwrap().count(),
        mappings,
        heap::bytes() / 1024 + field("RssShmem:"),
    ]
}

/// Each client leaves a message unreceived and a long one unsent, and waits to be killed.
fn be_clients(address: &str) -> sinew::Result<()> {
    let worker = on(&std::env::var("TEST_LANES").unwrap()).worker()?;
    let calls = Vec::from_iter((0..EACH).map(|_| worker.connect(address, Some(b"secret"))));
    let servers = calls.into_iter().map(|call| call.wait()).collect::<sinew::Result<Vec<_>>>()?;
    let long: &'static [u8] = vec![0; 1 << 20].leak();
    for server in &servers {
        server.send(1, &[0u8; 2000])?;
        drop(server.start_send(2, long));
        server.send_active(1, &[], b"here")?;
    }
    Err(servers[0].ended().wait())
}

#[test]
#[ignore = "takes long"]
fn a_server_is_as_it_began_once_its_1000_clients_are_killed() {
    if let Ok(address) = std::env::var(ADDRESS) {
        return be_clients(&address).unwrap();
    }
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: limit.maximum, ..limit },
    )
    .unwrap();
    // On `udp` the dead are found by a ping, after a quarter of the time-out.
    let (worker, heard) =
        (on("all").set("TIMEOUT", "10s").worker().unwrap(), Rc::new(Cell::new(0)));
    let (listener, theirs) =
        (worker.listen("127.0.0.1:0", Admission::Secret(b"secret")).unwrap(), heard.clone());
    worker.set_handler(1, move |_| theirs.update(|heard| heard + 1));
    let round = |processes: usize| {
        let start = |number: usize| {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command
                .arg("--include-ignored")
                .env(ADDRESS, listener.local_addr().to_string())
                .env("TEST_LANES", ["all", "tcp", "udp", "all"][number % 4]);
            command.stdout(Stdio::null()).spawn().unwrap()
        };
        let (mut children, mut clients) =
            (Vec::from_iter((0..processes).map(start)), Vec::<Endpoint>::new());
        heard.set(0);
        worker.wait_until(|| {
            clients.extend(
                std::iter::from_fn(|| listener.try_next_caller())
                    .map(|caller| caller.accept().unwrap()),
            );
            heard.get() == processes * EACH
        });
        assert!(clients.iter().all(|client| client.check().is_ok()));
        let peak = holdings();
        children.iter_mut().for_each(|child| _ = child.kill().and(child.wait()).unwrap());
        worker
            .wait_until(|| (clients.retain(|client| client.check().is_ok()), clients.is_empty()).1);
        (peak, holdings())
    };
    // The first clients start the network lanes, which stay.
    let (_, before) = round(3);
    let rounds = [(); 4].map(|()| round(PROCESSES));
    println!(
        "descriptors, mappings and KiB: before {before:?}; at the peak and after each round {rounds:?}"
    );
    for (peak, after) in rounds {
        assert!(peak[0] > before[0] + 1000 && after[..2] == before[..2]);
        // Buffers go. A client's row in each table stays, for the next one.
        assert!(after[2] <= before[2] + 2 * PROCESSES * EACH);
    }
    // A table may first fill in any round, but a leak would show in all.
    assert!(rounds.windows(2).any(|pair| pair[1].1[2] <= pair[0].1[2] + 128));
}
