//! Starts and watches ranks: passes signals on, notes the first failure, and leaves no process behind.

use super::Launch;
use crate::failure::{Failure, Result, say};
use nix::libc::{EACCES, EMFILE, ENOENT, EPERM, SI_KERNEL, WNOHANG};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::prctl;
use nix::sys::signal::Signal::*;
use nix::sys::signal::{SigHandler, SigSet, Signal, kill, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getppid};
use sinew_base::sys::processors::Processors;
use std::collections::HashMap;
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

/// How long ranks get to end by themselves, and then to obey `SIGTERM`.
const GRACE: Duration = Duration::from_secs(2);
/// A rank's peers can see it die, and fail, before the kernel tells us of it.
const CAUSE_LAG: Duration = Duration::from_millis(200);
const PASSED_ON: [Signal; 6] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2];

pub struct Supervisor<'a> {
    /// `None` for a command that looks after its own processes: it only gets our signals.
    launch: Option<&'a Launch>,
    signals: SignalFd,
    running: HashMap<Pid, usize>,
    /// The exit code, when it was learnt, and whether a signal caused it.
    failure: Option<(u8, Instant, bool)>,
    /// The signal that the remaining ranks will get, and when.
    next_signal: Option<(Signal, Instant)>,
    /// Whether the ranks have been told to stop, so that their deaths are not reported.
    stopping: bool,
}

impl<'a> Supervisor<'a> {
    pub fn new(launch: Option<&'a Launch>) -> nix::Result<Self> {
        // Orphans become our children, so that we can find them. An emulator may refuse, and the job still works.
        let _ = prctl::set_child_subreaper(launch.is_some());
        // SAFETY: no handler is installed. If we inherited "ignore", no exit code would reach us.
        unsafe { signal(SIGCHLD, SigHandler::SigDfl)? };
        let watched: SigSet = PASSED_ON.into_iter().chain([SIGCHLD]).collect();
        watched.thread_block()?;
        let signals =
            SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        let (running, failure, next_signal, stopping) = Default::default();
        Ok(Supervisor { launch, signals, running, failure, next_signal, stopping })
    }

    /// Starts the next rank on its share of the processors. It dies with this process.
    pub fn start(&mut self, child: &mut Command, share: Option<&Processors>) -> Result {
        let share = share.map(|share| {
            let mut set = CpuSet::new();
            for cpu in share.iter() {
                let _ = set.set(cpu.into());
            }
            set
        });
        let launcher = Pid::this();
        let prepare = move || {
            prctl::set_pdeathsig(SIGKILL)?;
            if getppid() != launcher {
                return Err(std::io::ErrorKind::BrokenPipe.into());
            }
            // A rank that cannot be pinned still works.
            if let Some(share) = &share {
                let _ = sched_setaffinity(Pid::from_raw(0), share);
            }
            Ok(SigSet::empty().thread_set_mask()?)
        };
        // SAFETY: `prepare` makes only system calls, and allocates nothing.
        let process = unsafe { child.pre_exec(prepare) }.spawn().map_err(|error| {
            let problem = format!("cannot start {}: {error}", child.get_program().display());
            match error.raw_os_error() {
                Some(ENOENT) => Failure::Usage(problem + "; give its path, such as ./app"),
                Some(EACCES | EPERM) => Failure::Usage(problem + "; is it executable?"),
                Some(EMFILE) => {
                    Failure::Failed(problem + "; raise the limit on open files (ulimit -n)")
                }
                _ => Failure::Failed(problem),
            }
        })?;
        self.running.insert(Pid::from_raw(process.id() as i32), self.running.len());
        Ok(())
    }

    /// Returns the exit code of the first rank to fail, or 0.
    pub fn wait(mut self) -> nix::Result<u8> {
        while !self.running.is_empty() {
            let left = self.next_signal.map(|(_, at)| at.saturating_duration_since(Instant::now()));
            let timeout =
                left.and_then(|left| PollTimeout::try_from(left).ok()).unwrap_or(PollTimeout::NONE);
            let _ = poll(&mut [PollFd::new(self.signals.as_fd(), PollFlags::POLLIN)], timeout);
            while let Some(received) = self.signals.read_signal()? {
                match Signal::try_from(received.ssi_signo as i32)? {
                    SIGCHLD => {}
                    signal => self.pass_on(signal, received.ssi_code == SI_KERNEL),
                }
            }
            while let Some((process, status)) = reap(ANY, WNOHANG)
                && process.as_raw() > 0
            {
                if let Some(rank) = self.running.remove(&process) {
                    self.ended(rank, status);
                }
            }
            if let Some((signal, _)) = self.next_signal.take_if(|(_, at)| *at <= Instant::now()) {
                self.stopping = true;
                self.tell_ranks(signal);
                self.next_signal = Some((SIGKILL, Instant::now() + GRACE));
            }
        }
        Ok(self.failure.map_or(0, |failure| failure.0))
    }

    fn pass_on(&mut self, signal: Signal, by_terminal: bool) {
        // The terminal sends its signals to the ranks as well as to us.
        if !by_terminal || signal == SIGHUP {
            self.tell_ranks(signal);
        }
        // Ranks may take their time over the first request to stop, but not over a second.
        let stops = self.launch.is_some() && !matches!(signal, SIGUSR1 | SIGUSR2);
        if stops && std::mem::replace(&mut self.stopping, true) {
            self.next_signal = Some((SIGKILL, Instant::now() + GRACE));
        }
    }

    fn tell_ranks(&self, signal: Signal) {
        for &process in self.running.keys() {
            let _ = kill(process, signal);
        }
    }

    fn ended(&mut self, rank: usize, status: ExitStatus) {
        let killer = status.signal();
        let code = killer.map_or(status.code().unwrap_or(0), |number| 128 + number) as u8;
        let is_cause = |(_, at, killed): (u8, Instant, bool)| {
            killer.is_some() && !killed && !self.stopping && at.elapsed() < CAUSE_LAG
        };
        if code == 0 || !self.failure.is_none_or(is_cause) {
            return;
        }
        self.failure = Some((code, Instant::now(), killer.is_some()));
        let Some(launch) = self.launch else { return };
        match killer.map(|number| Signal::try_from(number).map_err(|_| number)) {
            _ if self.stopping => {}
            Some(Ok(signal)) => say(format!("rank {rank} was killed by {signal}")),
            Some(Err(number)) => say(format!("rank {rank} was killed by signal {number}")),
            None if launch.quiet => {}
            None => say(format!("rank {rank} exited with code {code}")),
        }
        if !launch.keep_going {
            self.next_signal.get_or_insert((SIGTERM, Instant::now() + GRACE));
        }
    }
}

impl Drop for Supervisor<'_> {
    /// Kills our children. Theirs then become ours, and are killed in turn.
    fn drop(&mut self) {
        self.tell_ranks(SIGKILL);
        while self.launch.is_some() && reap(ANY, WNOHANG).is_some() {
            let killed = Vec::from_iter(children().filter(|&child| kill(child, SIGKILL).is_ok()));
            if killed.is_empty() {
                break;
            }
            for child in killed {
                reap(child, 0);
            }
        }
    }
}

const ANY: Pid = Pid::from_raw(-1);

/// `None` if there is no such child. nix's own call loses a child that a real-time signal killed.
fn reap(child: Pid, flags: i32) -> Option<(Pid, ExitStatus)> {
    let mut status = 0;
    // SAFETY: it writes one `int`.
    let ended = unsafe { nix::libc::waitpid(child.as_raw(), &raw mut status, flags) };
    (ended >= 0).then(|| (Pid::from_raw(ended), ExitStatus::from_raw(status)))
}

fn children() -> impl Iterator<Item = Pid> {
    let processes = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    processes.filter_map(|entry| {
        let process = entry.file_name().to_str()?.parse().ok()?;
        let stat = std::fs::read(entry.path().join("stat")).ok()?;
        // The parent is the second field after the name, which may itself hold anything.
        let stat = String::from_utf8_lossy(&stat);
        let parent = stat.rsplit_once(") ")?.1.split(' ').nth(1)?;
        (parent.parse() == Ok(std::process::id())).then(|| Pid::from_raw(process))
    })
}
