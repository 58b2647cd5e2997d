//! Runs a test's body as several processes, and runs the `sinew` command.

mod beds;
mod command;
pub mod heap;
pub mod mpi;
pub mod queues;
mod ranks;
mod workers;

pub use beds::{Model, compile, guess_keys, is_on_model, set_port, suite, system};
pub use command::{Finished, example, finish, finish_within, program, sinew};
pub use ranks::{Ranks, ranks};
pub use workers::{Pair, block_on, card_lane, connected, lanes, on};

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use sinew::Fault;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use zerocopy::IntoBytes;

/// Bytes that depend on `seed`, and repeat nowhere.
pub fn bytes(seed: usize, length: usize) -> Vec<u8> {
    // This crate is not optimised, and would take ten times as long through iterators.
    let words = &mut vec![0u64; length.div_ceil(8)][..];
    let (mut state, mut at) = (fastrand::Rng::with_seed(seed as u64).u64(1..), 0);
    while at < words.len() {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        words[at] = state;
        at += 1;
    }
    words.as_bytes()[..length].to_vec()
}

/// Whether `TEST_WHOLE` asks for the long form of the system suites.
pub fn is_whole() -> bool {
    std::env::var_os("TEST_WHOLE").is_some()
}

fn sysfs() -> PathBuf {
    std::env::var_os("SYSFS_PATH").map_or("/sys".into(), PathBuf::from)
}

/// Ends this process as `kill -9` does.
pub fn die() -> ! {
    // SAFETY: it takes no pointers.
    unsafe { libc::raise(libc::SIGKILL) };
    unreachable!()
}

/// Makes these system calls fail with `EPERM` on this thread from now on, as a container does.
pub fn forbid(calls: &[i64]) {
    filter(calls, SeccompAction::Allow, SeccompAction::Errno(libc::EPERM as u32));
}

/// Has any system call of this thread but its own exit kill the process.
pub fn forbid_all() {
    filter(&[libc::SYS_exit], SeccompAction::KillProcess, SeccompAction::Allow);
}

fn filter(calls: &[i64], others: SeccompAction, these: SeccompAction) {
    let rules = calls.iter().map(|&call| (call, Vec::new())).collect();
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(rules, others, these, architecture);
    // It is not freed, as that might take a system call.
    seccompiler::apply_filter(BpfProgram::try_from(filter.unwrap()).unwrap().leak()).unwrap();
}

/// The two calls of cross-memory attach.
pub const ATTACH: [i64; 2] = [libc::SYS_process_vm_readv, libc::SYS_process_vm_writev];

/// The most memory that this process has had resident, in MiB.
pub fn peak_mebibytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() / 1024
}

/// A file in a folder that the ranks of this test share.
pub fn shared_file(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os(ranks::FOLDER).expect("called from a rank")).join(name)
}

/// Tells the other ranks of an event, without Sinew.
pub fn announce(event: &str) {
    std::fs::write(shared_file(event), "").unwrap();
}

/// Stays out of Sinew until another rank has announced `event`.
pub fn await_event(event: &str) {
    eventually(event, || shared_file(event).exists());
}

/// Waits for `condition`, and fails the test if that takes a minute.
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(60), "gave up waiting for: {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Settings under which collectives on one machine use the `shm` provider, and `p2p`.
pub const PROVIDERS: &[&str] = &["SINEW_COLL_TUNE=shm:inf", "SINEW_COLL_PROVIDERS=p2p"];

/// Fails the test unless `outcome` is the loss of rank `culprit`.
#[track_caller]
pub fn assert_lost(outcome: sinew::Result<impl std::fmt::Debug>, culprit: usize, how: Fault) {
    let error = outcome.unwrap_err();
    // A card does not tell a death from a silence.
    let is_alike = |fault| {
        card_lane().is_some()
            && how == Fault::Died
            && matches!(fault, Fault::Silent | Fault::Unreachable)
    };
    assert!(
        matches!(error, sinew::Error::PeerLost { rank, fault, .. } if rank == culprit && (fault == how || is_alike(fault))),
        "{error}"
    );
    assert!(error.to_string().starts_with(&format!("rank {culprit} (")), "{error}");
}

/// What this process holds: its descriptors, threads and mappings.
pub fn holdings() -> [usize; 3] {
    let count = |folder| std::fs::read_dir(folder).unwrap().count();
    [
        count("/proc/self/fd"),
        count("/proc/self/task"),
        std::fs::read_to_string("/proc/self/maps").unwrap().lines().count(),
    ]
}
