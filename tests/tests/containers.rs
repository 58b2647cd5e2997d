//! Containers and limits. In each, a job works by another route, or fails at once naming the limit.

use sinew_tests::mpi::{self, command};
use sinew_tests::{Finished, finish, program};

const CHECK: &str = "check -c allreduce,alltoall,bcast -t world -d int32 -m 1:100000:10";
const YARDSTICK: &str = "yardstick.c echo allreduce --sizes 8,1M";

/// Runs `line` in a shell after `prelude`. `$SINEW` is the command.
fn after(wrapper: &str, prelude: &str, line: &str) -> Finished {
    let line = command(line);
    finish(
        command(&format!("{wrapper} bash -ec"))
            .arg(format!("{prelude}\nexec env \"$@\""))
            .arg("-")
            .args(line.get_args())
            .env("SINEW", program()),
    )
}

/// Three ranks, each behind `wrapper`, must pass with their messages on `lane`.
fn passes_behind(wrapper: &str, lane: &str) {
    let mut job = command("SINEW_STATS=y sinew run -n 3 bash -c");
    let done = finish(job.arg(format!("{wrapper} \"$0\" {CHECK}")).arg(program()))
        .expect(0)
        .says("on 3 ranks");
    assert!(mpi::sent(&done, lane) > 0, "{wrapper}: {}", done.err);
}

const FULL: &str = "for folder in /dev/shm /tmp; do mount -t tmpfs -o size=4k none $folder; head -c 4096 /dev/zero >$folder/filler; done";

#[test]
#[ignore = "needs root and Open MPI"]
fn a_tiny_full_or_read_only_dev_shm_and_tmp_change_nothing() {
    // The programs may lie in the folders that are about to be covered.
    let (each, own) = ("for folder in /dev/shm /tmp; do mount -t tmpfs", "exec 3<$SINEW; ");
    for prelude in [
        format!("{each} -o size=4k none $folder; done"),
        FULL.into(),
        format!("{each} -o ro none $folder; done"),
    ] {
        let system_v = "echo 0 | tee /proc/sys/kernel/shm{mni,max,all} >/dev/null";
        after(
            "unshare --mount --ipc",
            &format!("{own}{prelude}; {system_v}"),
            &format!("/proc/self/fd/3 {CHECK} -n 3"),
        )
        .expect(0)
        .says("on 3 ranks");
    }
    let prelude = "mount -t tmpfs -o ro none /dev/shm; echo 0 >/proc/sys/kernel/shmmni";
    after("unshare --mount --ipc", prelude, &format!("sinew exec run openmpi 2 {YARDSTICK}"))
        .expect(0)
        .says("allreduce\t1048576");
}

#[test]
#[ignore = "needs root"]
fn ranks_in_separate_namespaces_share_memory() {
    for kinds in [
        "--pid --fork --mount-proc",
        "--ipc",
        "--mount",
        "--user --map-root-user",
        "--user",
        "--pid --fork --ipc --mount --uts --user --map-root-user",
    ] {
        passes_behind(&format!("exec unshare {kinds}"), "shm");
    }
    // They see themselves as different users, so none trusts another with its memory.
    passes_behind("exec unshare --user --map-user=100$SINEW_RANK", "tcp");
}

#[test]
#[ignore = "needs root and Open MPI"]
fn mpi_ranks_in_separate_namespaces_share_memory() {
    let built = mpi::run("run openmpi 0 yardstick.c --path").expect(0).out;
    let done = mpi::run(&format!(
        "SINEW_STATS=y sinew exec run openmpi 2 unshare --pid --fork --ipc --mount {built} echo allreduce --sizes 8,1M"
    ));
    assert!(mpi::sent(&done.expect(0).says("allreduce\t1048576"), "shm") > 100);
}

#[test]
#[ignore = "needs root"]
fn a_hosts_name_decides_nothing() {
    passes_behind(r#"exec unshare --uts bash -c 'hostname "host$SINEW_RANK"; exec "$@"' -"#, "shm");
    // The four hosts of that script have one name.
    let done = finish(
        std::process::Command::new(sinew_tests::system("hosts"))
            .arg(program())
            .args(CHECK.split(' '))
            .env("SINEW_STATS", "y"),
    )
    .expect(0);
    assert!(mpi::sent(&done, "tcp") > 0 && mpi::sent(&done, "shm") == 0, "{}", done.err);
}

#[test]
#[ignore = "needs root"]
fn a_user_with_no_privileges_and_no_home_runs_a_job() {
    for nodes in [1, 3] {
        let line = format!(
            "HOME=/nowhere setpriv --reuid=65534 --regid=65534 --clear-groups /proc/self/fd/3 {CHECK} -n 3 --nodes {nodes}"
        );
        after("", "exec 3<$SINEW; cd /", &line).expect(0).says("on 3 ranks");
    }
}

#[test]
fn sixty_four_ranks_fit_in_256_descriptors_and_fewer_are_named() {
    let job = "sinew check -c alltoall,barrier -t world -d int32 -m 1:1 -n 64";
    for nodes in [1, 8] {
        after("", "ulimit -n 256", &format!("{job} --nodes {nodes}")).expect(0).says("on 64 ranks");
    }
    for (most, nodes) in [(32, 1), (100, 1), (32, 64), (6, 1)] {
        let done = after(
            "",
            &format!("ulimit -n {most}"),
            &format!("SINEW_COLL_TUNE=alltoall:@direct {job} --nodes {nodes}"),
        );
        assert!(
            done.code == Some(0) && nodes == 1 && most > 6
                || done.code == Some(1) && done.err.contains("ulimit -n"),
            "{most} {nodes}: {done:?}"
        );
    }
}

#[test]
fn low_limits_on_memory_are_done_without_or_named() {
    for nodes in [1, 3] {
        after("", "ulimit -l 0", &format!("sinew {CHECK} -n 3 --nodes {nodes}")).expect(0);
        let mut outcomes = std::collections::BTreeSet::new();
        // From where the program cannot be loaded, to where it has long worked.
        for kibibytes in (4 << 10..22 << 10).step_by(96) {
            let (limit, starter) = (
                format!("prlimit --as={}", kibibytes << 10),
                sinew_tests::example("starter").display().to_string(),
            );
            let done = mpi::run(&format!(
                "SINEW_TIMEOUT=2s sinew run -n 3 --nodes {nodes} {limit} {starter}"
            ));
            if done.out.matches("loaded").count() == 3 {
                let done = done.expect(0);
                let is_done = done.out.matches("done").count() == 3;
                assert!(is_done || done.out.contains("ulimit -v"), "{kibibytes}: {done:?}");
                outcomes.insert(is_done);
            }
        }
        assert_eq!(outcomes.len(), 2);
    }
}

#[test]
fn many_ranks_on_one_processor_pull_what_is_longer_than_a_packet() {
    for (ranks, protocol) in [(2, "eager-multi"), (8, "rndv-get")] {
        let command = format!("sinew bench exchange -n {ranks} --sizes 48K");
        after("", "taskset -p 1 $$", &command).expect(0).says(protocol);
    }
}

#[test]
fn ranks_that_share_one_processor_know_not_to_spin() {
    for nodes in [1, 2] {
        after(
            "",
            "taskset -p 1 $$",
            &format!("SINEW_LOG_LEVEL=info sinew {CHECK} -n 2 --nodes {nodes}"),
        )
        .says("waits do not spin")
        .expect(0)
        .says("on 2 ranks");
    }
}
