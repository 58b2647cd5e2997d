//! Each system call and each allocation of a rank's set-up fails in turn.
//!
//! Unless `TEST_WHOLE` is set, only a sample does.

use sinew_tests::mpi::command;
use sinew_tests::{Finished, example, finish_within};
use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;
use std::time::Duration;

/// Runs two ranks, one of them behind `wrapper` and with `argument`. The other must end by itself, and cleanly.
fn pair(lane: &str, victim: usize, wrapper: &str, argument: &str) -> Finished {
    let root = format!("@set-up-{}", fastrand::u64(..));
    let rank = |rank: usize, wrapper: &str, argument: &str| {
        let line = format!(
            "SINEW_TLS={lane} SINEW_TIMEOUT=1500ms SINEW_SIZE=2 SINEW_RANK={rank} SINEW_ROOT={root} {wrapper} {} {argument}",
            example("starter").display()
        );
        finish_within(Duration::from_secs(60), command(&line).env("RUST_BACKTRACE", "0"))
    };
    std::thread::scope(|scope| {
        let other = scope.spawn(|| rank(1 - victim, "", ""));
        let (own, other) = (rank(victim, wrapper, argument), other.join().unwrap());
        assert_eq!(other.code, Some(0), "{lane} {victim} {wrapper} {argument}: {other:?}");
        Finished { out: own.out.replace("loaded\n", ""), ..own }
    })
}

/// Runs the trials side by side, as most of them wait for a time-out, and prints their outcomes.
fn tally<T: Send>(trials: Vec<T>, sample: usize, run: impl Fn(T) -> &'static str + Sync) {
    let step = if sinew_tests::is_whole() { 1 } else { sample };
    let (trials, outcomes) =
        (Mutex::new(trials.into_iter().step_by(step)), Mutex::new(BTreeMap::new()));
    std::thread::scope(|scope| {
        for _ in 0..24 {
            scope.spawn(|| {
                while let Some(trial) = { trials.lock().unwrap().next() } {
                    let outcome = run(trial);
                    *outcomes.lock().unwrap().entry(outcome).or_insert(0) += 1;
                }
            });
        }
    });
    println!("{:?}", outcomes.lock().unwrap());
    assert!(outcomes.into_inner().unwrap().keys().any(|&outcome| outcome != "went on"));
}

const SIDES: [(&str, usize); 4] = [("shm", 0), ("shm", 1), ("tcp", 0), ("udp", 1)];

#[test]
#[ignore = "needs strace"]
fn whichever_system_call_fails_the_rank_goes_on_or_says_why() {
    // These cannot fail, or belong to the heap and to threads.
    const SURE: &str = "close munmap brk futex getpid gettid getppid geteuid uname sysinfo prlimit64 rt_sigprocmask rt_sigaction sched_yield clock_nanosleep clock_gettime";
    let mut trials = Vec::new();
    for (lane, victim) in SIDES {
        let (trace, mut seen, mut marks) =
            (pair(lane, victim, "strace", "").err, HashMap::new(), 0);
        for name in trace.lines().filter_map(|line| Some(line.split_once('(')?.0)) {
            let count = *seen.entry(name).and_modify(|count| *count += 1).or_insert(1);
            marks += usize::from(name == "getppid");
            // A wait repeats its calls as often as it takes.
            if marks == 1 && count <= 40 && !SURE.split(' ').any(|sure| sure == name) {
                trials.push((lane, victim, format!("strace -qqq -o /dev/null -e trace={name} -e inject={name}:error=ENOMEM:when={count}")));
            }
        }
    }
    tally(trials, 5, |(lane, victim, wrapper)| {
        let done = pair(lane, victim, &wrapper, "");
        match done.code {
            Some(0) if done.out.starts_with("done") => "went on",
            Some(0) if done.out.starts_with("failed: ") => "said why",
            // The count may reach past the set-up, into the program's own calls.
            Some(101)
                if done.err.contains("panicked at tests/") && done.err.contains("OutOfMemory")
                    || done.err.contains("failed printing") =>
            {
                "outside Sinew"
            }
            _ => panic!("{lane} {victim} {wrapper}: {done:?}"),
        }
    });
}

#[test]
#[ignore = "takes a while"]
fn whichever_allocation_fails_nobody_hangs() {
    let count = |lane, victim| {
        pair(lane, victim, "", "").out.split(' ').nth(2).unwrap().parse::<usize>().unwrap()
    };
    let trials = SIDES.into_iter().flat_map(|(lane, victim)| {
        (0..count(lane, victim)).map(move |number| (lane, victim, number))
    });
    tally(trials.collect(), 13, |(lane, victim, number)| {
        let done = pair(lane, victim, "prlimit --core=0", &number.to_string());
        match done.code {
            Some(0) if done.out.starts_with("done") => "went on",
            Some(0) if done.out.starts_with("failed: ") => "said why",
            None if done.err.starts_with("memory allocation of") => "ended by Rust's runtime",
            _ => panic!("{lane} {victim} {number}: {done:?}"),
        }
    });
}
