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
fn serve_store(
    mut client: TcpStream,
    store: &Mutex<HashMap<Vec<u8>, Vec<u8>>>,
) -> std::io::Result<()> {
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

#[test]
fn ranks_meet_in_the_store_when_torchruns_agent_has_the_port() {
    let (listener, store) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), &*Box::leak(Box::default()));
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        listener
            .incoming()
            .take(4)
            .flatten()
            .for_each(|client| _ = std::thread::spawn(|| serve_store(client, store)))
    });
    check_by_hand(|rank| torch(rank, port, "True"));
    let mut lonely = sinew("check");
    lonely
        .envs(torch(1, port, "True"))
        .env("TORCHELASTIC_RESTART_COUNT", "1")
        .env("SINEW_TIMEOUT", "1s");
    finish(&mut lonely).expect(1).says("ranks 0, 2 did not reach torchrun's store");
}

fn programs_of(package: &str) -> String {
    finish(Command::new(format!("{SYSTEM}/launcher")).arg(package)).expect(0).out.trim().to_owned()
}

fn check_under(launcher: &str) {
    for lanes in ["all", "udp"] {
        let mut command = Command::new(format!("{SYSTEM}/isolated"));
        command
            .args(launcher.split(' '))
            .arg(program())
            .args(["check", "-d", "int16"])
            .env("SINEW_TLS", lanes);
        finish(command.stdin(std::process::Stdio::null())).expect(0).says("on 3 ranks");
    }
}

#[test]
#[ignore = "needs root and micromamba"]
fn open_mpis_mpirun_launches_a_job() {
    check_under(&format!(
        "{}/mpirun --allow-run-as-root --oversubscribe -n 3",
        programs_of("openmpi")
    ));
}

#[test]
#[ignore = "needs root and micromamba"]
fn mpichs_and_intels_mpiexec_launch_a_job() {
    for (package, options) in [("mpich", ""), ("mpich", " -pmi-port"), ("impi_rt", "")] {
        let programs = programs_of(package);
        check_under(&format!(
            "env I_MPI_ROOT={programs}/.. {programs}/mpiexec -launcher fork -hosts 127.0.0.1{options} -n 3"
        ));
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
        check_under(&format!("{SYSTEM}/slurm srun -n 3 --overcommit --mpi={plugin}"));
    }
}
