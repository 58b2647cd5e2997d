//! Jobs that are too large for rank 0 to meet every rank, and what no rank does for every other.

use sinew::{Job, Op, Team};
use sinew_tests::{Finished, die, eventually, finish, ranks, sinew};
use std::collections::{BTreeSet, HashMap};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Barrier, Mutex};
use std::time::Duration;

const BARRIER: &str = "check -c barrier -t world";

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// The inodes of the address tables that this process has mapped.
fn mapped_tables() -> BTreeSet<u64> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let tables = maps.lines().filter(|line| line.contains("sinew-addresses"));
    tables.map(|line| line.split_whitespace().nth(4).unwrap().parse().unwrap()).collect()
}

/// Joins the ranks of `world` again. Gives how many tables they have between them, and the most descriptors that any has
/// held while it waited for the last.
fn join_again(world: &Team, root: &str, node: usize) -> sinew::Result<(usize, usize)> {
    let (before, earlier, is_done) = (descriptors(), mapped_tables(), AtomicBool::new(false));
    let builder = Job::builder().set("ROOT", root).set("NODE", node);
    if world.rank() == world.size() - 1 {
        std::thread::sleep(Duration::from_secs(2));
    }
    let (job, held) = std::thread::scope(|scope| {
        let counter = scope.spawn(|| {
            let mut most = before;
            while !is_done.load(Relaxed) && mapped_tables() == earlier {
                most = most.max(descriptors());
                std::thread::sleep(Duration::from_millis(300));
            }
            most - before
        });
        let job = builder.join();
        is_done.store(true, Relaxed);
        (job, counter.join().unwrap())
    });
    let (job, mut most, mut tables) = (job?, [0], vec![0; world.size()]);
    let own = mapped_tables().difference(&earlier).next().copied().unwrap_or(0);
    job.world().allgather(&[own], &mut tables)?;
    job.world().allreduce(&[held as u64], &mut most, Op::Max)?;
    assert!(!tables.contains(&0));
    Ok((BTreeSet::from_iter(tables).len(), most[0] as usize))
}

#[test]
fn a_node_holds_one_table_and_no_rank_a_descriptor_for_each_other() {
    ranks(64).under(&["SINEW_COLL_PROVIDERS=p2p"]).run(|_, world| {
        let mut port = [free_port()];
        world.bcast(0, &mut port)?;
        let (tables, held) = join_again(world, &format!("@start-up-{}", port[0]), 0)?;
        assert!(tables == 1 && held < 32, "{tables} {held}");
        // One node has half of the ranks, and sixteen have two each.
        let node = world.rank().saturating_sub(30) / 2;
        let (tables, held) = join_again(world, &format!("127.0.0.1:{}", port[0]), node)?;
        // A rank of rank 0's node may have called it just as it began to listen.
        assert!((17..=18).contains(&tables) && held < 40, "{tables} {held}");
        Ok(())
    });
}

#[test]
fn where_no_file_can_hold_the_table_each_rank_is_sent_a_copy() {
    let mut job = sinew("run -n 40 prlimit --fsize=4000");
    job.arg(sinew_tests::program()).args(BARRIER.split(' ')).env("SINEW_TLS", "tcp");
    finish(&mut job).expect(0).says("on 40 ranks");
}

#[test]
fn a_shrink_does_not_connect_a_rank_to_every_other() {
    ranks(96).under(&["SINEW_TLS=tcp"]).losing(0).losing(1).losing(40).run(|_, world| {
        let before = descriptors();
        match world.rank() {
            0 | 1 | 40 => die(),
            // The others notice nothing by themselves.
            7 => {}
            _ => assert!(world.recv(7, 0, &mut [0u8]).is_err()),
        }
        let team = world.shrink()?;
        // Those that wait for rank 7 have called it.
        assert!(world.rank() == 7 || descriptors() - before < 64, "{}", descriptors() - before);
        assert_eq!(team.size(), 93);
        team.barrier()
    });
}

fn finish_all(commands: impl Iterator<Item = Command>) -> Vec<Finished> {
    let start = |mut command| std::thread::spawn(move || finish(&mut command));
    Vec::from_iter(commands.map(start)).into_iter().map(|it| it.join().unwrap()).collect()
}

fn plain(rank: usize, root: &str) -> Command {
    let mut command = sinew(BARRIER);
    command.env("SINEW_RANK", rank.to_string()).env("SINEW_SIZE", "20");
    command.env("SINEW_ROOT", root).env("SINEW_JOB_KEY", "key");
    command
}

#[test]
fn the_subtree_of_a_parent_that_dies_joins_again_and_a_twin_deep_in_it_is_refused() {
    let port = free_port();
    for root in [format!("@start-up-{port}"), format!("127.0.0.1:{port}")] {
        // Under a name it is the parent of ranks 9 to 16, and under a port the leader of all but rank 0.
        let rank = |rank| {
            let mut command = plain(rank, &root);
            command.env("SINEW_NODE", rank.min(1).to_string());
            command
        };
        let mut parent = rank(1).spawn().unwrap();
        let is_listening = || {
            let files = std::fs::read_dir(format!("/proc/{}/fd", parent.id())).unwrap().flatten();
            let links = Vec::from_iter(files.flat_map(|file| std::fs::read_link(file.path())));
            let table = std::fs::read_to_string("/proc/net/unix").unwrap();
            let rows = table.lines().map(|row| Vec::from_iter(row.split_whitespace()));
            let mut streams = rows.filter(|row| row[3] == "00010000" && row[4] == "0001");
            streams.any(|row| links.contains(&format!("socket:[{}]", row[6]).into()))
        };
        eventually("its listener", is_listening);
        std::thread::scope(|scope| {
            let others =
                scope.spawn(|| finish_all((0..19).filter(|it| ![1, 12].contains(it)).map(rank)));
            let mut twins = [12, 12].map(|it| rank(it).stderr(Stdio::piped()).spawn().unwrap());
            eventually("a refusal", || twins.iter_mut().any(|it| it.try_wait().unwrap().is_some()));
            parent.kill().and_then(|()| parent.wait()).unwrap();
            let last = finish_all([1, 19].into_iter().map(rank));
            let mut twins = twins.map(|twin| twin.wait_with_output().unwrap());
            twins.sort_by_key(|twin| twin.status.success());
            assert!(
                String::from_utf8_lossy(&twins[0].stderr).contains("two processes claim rank 12")
            );
            assert!(twins[1].status.success(), "{twins:?}");
            others.join().unwrap().into_iter().chain(last).for_each(|done| _ = done.expect(0));
        });
    }
}

#[test]
fn only_the_parent_that_never_comes_is_named_and_not_its_subtree() {
    let root = format!("@start-up-{}", free_port());
    let present = (0..20).filter(|&rank| rank != 1).map(|rank| plain(rank, &root));
    for done in finish_all(present.map(|mut it| (_ = it.env("SINEW_TIMEOUT", "4s"), it).1)) {
        done.expect(1).says("rank 1 did not reach");
    }
}

#[test]
fn the_leaders_of_slurms_hosts_call_their_parents_and_not_rank_0() {
    let port = free_port();
    let task = |rank: usize| {
        let mut command = sinew(BARRIER);
        let (node, list) = ((rank / 2).to_string(), "127.0.0.[1-9],127.0.1.[1-3]");
        command.envs([("SLURM_JOB_ID", "7"), ("SLURM_STEP_ID", "0"), ("SINEW_JOB_KEY", "key")]);
        command.envs([("SLURM_STEP_NUM_TASKS", "24"), ("SLURM_STEP_NUM_NODES", "12")]);
        command.envs([("SLURM_STEP_NODELIST", list), ("SINEW_NET_DEVICES", "lo")]);
        command
            .env("SLURM_STEP_RESV_PORTS", port.to_string())
            .env("SLURM_PROCID", rank.to_string());
        command.env("SLURM_NODEID", &node).env("SINEW_NODE", node);
        command
    };
    std::thread::scope(|scope| {
        // The last host's parent is the second.
        let parent = TcpListener::bind(("127.0.0.2", port)).unwrap();
        let last = scope.spawn(|| finish_all((22..24).map(task)));
        parent.set_nonblocking(true).unwrap();
        eventually("its call", || parent.accept().is_ok());
        drop(parent);
        for done in finish_all((0..22).map(task)).into_iter().chain(last.join().unwrap()) {
            done.expect(0);
        }
    });
}

const PMI_RANKS: usize = 12;

/// A PMI server, which counts the keys that are got.
struct Pmi {
    entries: Mutex<HashMap<String, String>>,
    fence: Barrier,
    gets: AtomicUsize,
    /// Whether it hides where rank 0 listens from rank 5, as a firewall would.
    misleads: bool,
}

impl Pmi {
    fn serve(&self, client: TcpStream) {
        let mut rank = String::new();
        for line in BufReader::new(&client).lines().map_while(Result::ok) {
            let fields =
                HashMap::<_, _>::from_iter(line.split(' ').flat_map(|it| it.split_once('=')));
            let answer = match fields["cmd"] {
                "initack" => {
                    rank = fields["pmiid"].into();
                    format!(
                        "cmd=initack\ncmd=set size={PMI_RANKS}\ncmd=set rank={rank}\ncmd=set debug=0"
                    )
                }
                "put" => {
                    self.entries
                        .lock()
                        .unwrap()
                        .insert(fields["key"].into(), fields["value"].into());
                    "rc=0".into()
                }
                "get" if self.misleads && rank == "5" && fields["key"].contains("root") => {
                    format!("rc=0 value={}", "00".repeat(18))
                }
                "get" => {
                    self.gets.fetch_add(1, Relaxed);
                    format!("rc=0 value={}", self.entries.lock().unwrap()[fields["key"]])
                }
                "barrier_in" => (self.fence.wait(), "cmd=barrier_out".into()).1,
                _ => "rc=0 kvsname=job".into(),
            };
            (&client).write_all(format!("{answer}\n").as_bytes()).unwrap();
        }
    }

    /// Runs a job with `local` ranks on each node. Gives the number of gets, and what rank 0 has said.
    fn run(local: usize, misleads: bool) -> (usize, Finished) {
        let (entries, gets) = Default::default();
        let server = &Pmi { entries, fence: Barrier::new(PMI_RANKS), gets, misleads };
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let rank = |rank: usize| {
            let mut command = sinew(BARRIER);
            let numbers = [("PMI_ID", rank), ("PMI_SIZE", PMI_RANKS), ("MPI_LOCALNRANKS", local)];
            command.envs(numbers.map(|(name, number)| (name, number.to_string())));
            command.env("PMI_PORT", &address).env("SINEW_NODE", (rank / local).to_string());
            command
                .env("SINEW_NET_DEVICES", "lo")
                .env("SINEW_TIMEOUT", if misleads { "4s" } else { "60s" });
            command
        };
        let mut all = std::thread::scope(|scope| {
            scope.spawn(|| {
                for client in listener.incoming().take(PMI_RANKS).flatten() {
                    scope.spawn(move || server.serve(client));
                }
            });
            Vec::from_iter(finish_all((0..PMI_RANKS).map(rank)).into_iter().map(|it| it.expect(0)))
        });
        (server.gets.load(Relaxed), all.swap_remove(0))
    }
}

#[test]
fn under_pmi_a_rank_gets_two_keys() {
    for local in [PMI_RANKS, 3, 1] {
        assert_eq!(Pmi::run(local, false).0, 2 * (PMI_RANKS - 1));
    }
}

#[test]
fn under_pmi_ranks_that_cannot_meet_get_every_key() {
    let (gets, root) = Pmi::run(PMI_RANKS, true);
    assert!(gets > PMI_RANKS * PMI_RANKS);
    root.says("each asks the launcher").says("rank 5 did not reach");
}

#[test]
fn the_simulator_counts_a_job_and_refuses_one_that_is_too_large() {
    finish(&mut sinew("sim job -n 1000 --ranks-per-node 100 -c bcast --size 1M"))
        .expect(0)
        .says("on 10 nodes")
        .says("bcast 1M")
        .says("shrink");
    finish(&mut sinew("sim wireup -n 100000")).expect(2).says("`sinew sim job` counts larger jobs");
}
