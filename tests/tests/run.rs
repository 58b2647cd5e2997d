//! `sinew run`: output, signals, exit codes, and no process left behind.

use sinew_tests::{eventually, finish, sinew};
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

fn shell(arguments: &str, script: &str) -> Command {
    let mut command = sinew(&format!("run {arguments} sh -c"));
    command.arg(script);
    command
}

fn is_running(process: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{process}/stat"))
        .is_ok_and(|stat| !stat.contains(") Z "))
}

/// Starts two ranks of a script that prints one line, and returns those lines.
fn start(script: &str) -> (Child, Vec<String>) {
    let mut launcher = shell("-n 2", script).stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(launcher.stdout.as_mut().unwrap())
        .lines()
        .take(2)
        .map(Result::unwrap)
        .collect();
    (launcher, lines)
}

#[test]
fn output_and_arguments_are_passed_on() {
    let finished =
        finish(shell("-n 3", "echo out $SINEW_RANK/$SINEW_SIZE $0; echo err >&2").arg("--help"))
            .expect(0);
    let mut lines: Vec<_> = finished.out.lines().collect();
    lines.sort();
    assert_eq!(lines, ["out 0/3 --help", "out 1/3 --help", "out 2/3 --help"]);
    assert_eq!(finished.err, "err\n".repeat(3));
}

#[test]
fn the_first_failure_gives_the_exit_code_and_stops_the_rest() {
    let script = "case $SINEW_RANK in 0) sleep 1; exit 5;; 1) exit 7;; *) trap '' TERM; echo $$; exec sleep 1000;; esac";
    let finished = finish(&mut shell("-n 3", script)).expect(7).says("rank 1 exited with code 7");
    assert!(!is_running(finished.out.trim()));
    finish(&mut shell("-n 2", "[ $SINEW_RANK = 0 ] || kill -9 $$"))
        .expect(137)
        .says("rank 1 was killed by SIGKILL");
}

#[test]
fn a_rank_killed_by_a_signal_without_a_name_is_reported() {
    finish(&mut shell("-n 1", "kill -40 $$")).expect(168).says("killed by signal 40");
}

#[test]
fn what_the_ranks_leave_running_is_stopped() {
    let finished = finish(&mut shell("-n 2", "(sleep 1000 & echo $!) & sleep 0.3")).expect(0);
    assert!(finished.out.lines().count() == 2 && !finished.out.lines().any(is_running));
}

#[test]
fn a_signal_reaches_every_rank() {
    let (mut launcher, _) =
        start("trap 'exit 9' TERM; echo ready; for i in $(seq 600); do sleep 0.1; done");
    // SAFETY: it takes no pointers, and the process is our child.
    unsafe { libc::kill(launcher.id() as i32, libc::SIGTERM) };
    assert_eq!(launcher.wait().unwrap().code(), Some(9));
}

#[test]
fn the_ranks_die_with_their_launcher() {
    let (mut launcher, ranks) = start("echo $$; exec sleep 100");
    launcher.kill().and_then(|()| launcher.wait()).unwrap();
    eventually("the ranks to die", || !ranks.iter().any(|rank| is_running(rank)));
}

#[test]
fn a_rank_that_never_joins_is_named() {
    let script = format!(
        "case $SINEW_RANK in 2|3|5) ;; *) exec {} info;; esac",
        sinew_tests::program().display()
    );
    finish(shell("-n 6", &script).env("SINEW_TIMEOUT", "2s"))
        .expect(1)
        .says("ranks 2-3, 5 did not reach");
}
