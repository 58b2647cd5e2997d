//! `sinew check` under each launcher.

use sinew_tests::{finish, program, sinew};
use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::Mutex;

const SYSTEM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/system");

/// Runs the check on three ranks, each with the variables that `place` gives it.
fn check_by_hand(place: impl Fn(usize) -> Vec<(&'static str, String)> + Sync) {
    std::thread::scope(|scope| {
        for rank in 0..3 {
            let mut check = sinew("check -d int16");
            check.envs(place(rank));
            scope.spawn(move || {
                finish(&mut check).expect(0).says(if rank == 0 { "on 3 ranks" } else { "" })
            });
        }
    });
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

#[test]
fn plain_variables_are_enough() {
    let root = format!("127.0.0.1:{}", free_port());
    check_by_hand(|rank| {
        vec![
            ("SINEW_RANK", rank.to_string()),
            ("SINEW_SIZE", "3".into()),
            ("SINEW_ROOT", root.clone()),
        ]
    });
}

fn torch(rank: usize, port: u16, store: &str) -> Vec<(&'static str, String)> {
    let fixed = [
        ("WORLD_SIZE", "3"),
        ("MASTER_ADDR", "127.0.0.1"),
        ("TORCHELASTIC_RUN_ID", "none"),
        ("TORCHELASTIC_USE_AGENT_STORE", store),
    ];
    let fixed = fixed.map(|(name, value)| (name, value.to_owned()));
    fixed
        .into_iter()
        .chain([("RANK", rank.to_string()), ("MASTER_PORT", port.to_string())])
        .collect()
}

#[test]
fn torchruns_variables_are_enough() {
    let port = free_port();
    check_by_hand(|rank| torch(rank, port, "False"));
}

/// The four queries of PyTorch's store that we use.
fn serve_store(mut client: TcpStream, store: &Entries) -> std::io::Result<()> {
    let mut reply = client.try_clone()?;
    let mut take = |length: usize| {
        let mut bytes = vec![0; length];
        client.read_exact(&mut bytes).map(|()| bytes)
    };
    assert_eq!(take(5)?, [&[0][..], &0x3c85_f7ce_u32.to_ne_bytes()].concat());
    loop {
        let query = take(1)?[0];
        take(if query == 5 { 8 } else { 0 })?;
        let mut text =
            || take(8).and_then(|length| take(usize::from_ne_bytes(length.try_into().unwrap())));
        let key = text()?;
        let found = store.lock().unwrap().get(&key).cloned();
        match query {
            1 => _ = text().map(|value| store.lock().unwrap().insert(key, value))?,
            3 => reply.write_all(
                &[&found.as_ref().unwrap().len().to_ne_bytes(), &found.unwrap()[..]].concat(),
            )?,
            _ => reply.write_all(&[u8::from(found.is_none())])?,
        }
    }
}

type Entries = Mutex<HashMap<Vec<u8>, Vec<u8>>>;

/// Serves a store to this many clients, and gives its port.
fn open_store(clients: usize) -> (u16, &'static Entries) {
    let (listener, store) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), &*Box::leak(Box::default()));
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        listener
            .incoming()
            .take(clients)
            .flatten()
            .for_each(|client| _ = std::thread::spawn(|| serve_store(client, store)))
    });
    (port, store)
}

#[test]
fn what_an_earlier_attempt_left_in_torchruns_store_misleads_no_rank() {
    let (port, _) = open_store(10);
    check_by_hand(|rank| torch(rank, port, "True"));
    let mut lonely = sinew("check");
    lonely.envs(torch(1, port, "True")).env("SINEW_TIMEOUT", "300ms");
    finish(&mut lonely).expect(1).says("rank 0 did not reach torchrun's store");
    // Each agent counts its own restarts.
    for counts in [[0, 0, 1], [2, 1, 1]] {
        check_by_hand(|rank| {
            let count = ("TORCHELASTIC_RESTART_COUNT", counts[rank].to_string());
            torch(rank, port, "True").into_iter().chain([count]).collect()
        });
    }
}

#[test]
fn whoever_else_reaches_torchruns_store_learns_no_address_and_gets_no_rank() {
    let (port, store) = open_store(9);
    check_by_hand(|rank| torch(rank, port, "True"));
    // Every address lists it.
    let loopback = std::net::Ipv4Addr::LOCALHOST.to_ipv6_mapped().octets();
    for value in store.lock().unwrap().values_mut() {
        assert!(!value.windows(16).any(|part| part == loopback));
        *value = sinew_tests::bytes(value.len(), 5000);
    }
    let rank = |rank, key, timeout| {
        let mut check = sinew("check -c barrier");
        check.envs(torch(rank, port, "True")).env("WORLD_SIZE", "2");
        finish(check.env("SINEW_JOB_KEY", key).env("SINEW_TIMEOUT", timeout))
    };
    std::thread::scope(|scope| {
        scope.spawn(|| rank(0, "ours", "60s").expect(0));
        rank(1, "theirs", "1s").expect(1).says("the same SINEW_JOB_KEY");
        rank(1, "ours", "60s").expect(0);
    });
    check_by_hand(|rank| torch(rank, port, "True"));
}

/// Runs `agents`, a script in which `agent NAME OPTION...` is torchrun. On its first attempt each rank
/// joins, and then the first of agent `a` fails.
fn restart_under_torchrun(agents: &str) -> sinew_tests::Finished {
    let rank = r#"
        "$SINEW" check -c barrier || { echo "a join failed" && exit 2; }
        mkdir "$MARKS/$AGENT$LOCAL_RANK" 2>/dev/null || exec echo "$AGENT passed after $TORCHELASTIC_RESTART_COUNT restarts"
        [ "$AGENT$LOCAL_RANK" = a0 ] || exec sleep 100
        for _ in $(seq 300); do [ "$(ls "$MARKS" | wc -l)" = "$WORLD_SIZE" ] || sleep 0.1; done
        exit 1"#;
    let agent = r#"agent() { AGENT=$1 "$TORCHRUN" --max-restarts 1 --no-python "${@:2}" sh -c "$SCRIPT"; }"#;
    let (marks, mut command) =
        (tempfile::tempdir().unwrap(), Command::new(format!("{SYSTEM}/isolated")));
    command.args(["bash", "-ec", &format!("{agent}\n{agents}")]).env("SCRIPT", rank);
    command.env("TORCHRUN", programs_of("pytorch") + "/torchrun").env("SINEW", program());
    let done = finish(command.env("MARKS", marks.path()).env("SINEW_TIMEOUT", "30s")).expect(0);
    assert!(!done.out.contains("a join failed"), "{done:?}");
    done
}

#[test]
#[ignore = "needs root and micromamba"]
fn torchrun_restarts_a_job_on_one_agent() {
    restart_under_torchrun("agent a --standalone --nproc-per-node 3")
        .says("on 3 ranks")
        .says("a passed after 1 restarts");
}

#[test]
#[ignore = "needs root and micromamba"]
fn torchrun_restarts_a_job_on_two_agents_that_count_differently() {
    let options = "--nnodes 2 --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:29400 --rdzv-id job";
    restart_under_torchrun(&format!("agent b {options} & agent a {options}; wait $!"))
        .says("on 4 ranks")
        .says("a passed after 1 restarts")
        .says("b passed after 0 restarts");
}

fn programs_of(package: &str) -> String {
    finish(Command::new(format!("{SYSTEM}/launcher")).arg(package)).expect(0).out.trim().to_owned()
}

/// In the larger job the ranks meet in a tree.
fn check_under(launcher: &str) {
    for (lanes, ranks, check) in
        [("all", "3", "-d int16"), ("udp", "3", "-d int16"), ("all", "12", "-c barrier")]
    {
        let mut command = Command::new(format!("{SYSTEM}/isolated"));
        command.args(launcher.split(' ')).args(["-n", ranks]).arg(program());
        command.arg("check").args(check.split(' ')).env("SINEW_TLS", lanes);
        let done = finish(command.stdin(std::process::Stdio::null())).expect(0);
        assert!(!done.says(&format!("on {ranks} ranks")).err.contains("asks the launcher"));
    }
}

#[test]
#[ignore = "needs root and micromamba"]
fn open_mpis_mpirun_launches_a_job() {
    check_under(&format!("{}/mpirun --allow-run-as-root --oversubscribe", programs_of("openmpi")));
}

#[test]
#[ignore = "needs root and micromamba"]
fn mpichs_and_intels_mpiexec_launch_a_job() {
    for (package, options) in [("mpich", ""), ("mpich", " -pmi-port"), ("impi_rt", "")] {
        let programs = programs_of(package);
        check_under(&format!(
            "env I_MPI_ROOT={programs}/.. {programs}/mpiexec -launcher fork -hosts 127.0.0.1{options}"
        ));
    }
}

#[test]
#[ignore = "needs root, Open MPI and MPICH"]
fn under_pmi_and_pmix_the_tree_spans_two_hosts() {
    for (stack, flags) in [("mpich", "-hosts near:6,far:6"), ("openmpi", "--host near:6,far:6")] {
        let mut job =
            sinew_tests::mpi::command(&format!("pair run {stack} 12 sinew check -c barrier"));
        let done = finish(job.env("LAUNCHER_FLAGS", flags));
        assert!(!done.expect(0).says("on 12 ranks").err.contains("asks the launcher"));
    }
}

#[test]
#[ignore = "needs root and micromamba"]
fn a_rank_that_never_joins_is_named_under_pmi_and_pmix() {
    let script = format!(
        "[ ${{PMI_RANK:-$PMIX_RANK}} = 2 ] && exec sleep 8; {} info; sleep 2",
        program().display()
    );
    for (package, launcher) in [
        ("mpich", "mpiexec -launcher fork -hosts 127.0.0.1"),
        ("openmpi", "mpirun --allow-run-as-root --oversubscribe"),
    ] {
        let mut command = Command::new(format!("{SYSTEM}/isolated"));
        command
            .args(format!("{}/{launcher} -n 3 sh -c", programs_of(package)).split(' '))
            .arg(&script);
        finish(command.env("SINEW_TIMEOUT", "3s").stdin(std::process::Stdio::null()))
            .says("rank 2 did not reach");
    }
}

#[test]
#[ignore = "needs root and Slurm"]
fn srun_launches_a_job_with_each_of_its_plugins() {
    for plugin in ["none", "pmi2", "pmix"] {
        check_under(&format!("{SYSTEM}/slurm srun --overcommit --mpi={plugin}"));
    }
}
