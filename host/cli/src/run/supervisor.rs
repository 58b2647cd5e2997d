//! Watches the ranks: passes signals on, notes the first failure, and leaves no process behind.

use super::Launch;
use crate::failure::say;
use nix::libc::WNOHANG;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigHandler, SigSet, Signal, kill, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use std::collections::HashMap;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

/// How long ranks get to end by themselves, and then to obey `SIGTERM`.
const GRACE: Duration = Duration::from_secs(2);
/// A rank's peers can see it die, and fail, before the kernel tells us of it.
const CAUSE_LAG: Duration = Duration::from_millis(200);
const PASSED_ON: [Signal; 6] = [
    Signal::SIGINT,
    Signal::SIGTERM,
    Signal::SIGHUP,
    Signal::SIGQUIT,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
];

pub struct Supervisor<'a> {
    /// `None` for a command that looks after its own processes: it only gets our signals.
    launch: Option<&'a Launch>,
    signals: SignalFd,
    running: HashMap<Pid, usize>,
    /// The exit code, when it was learnt, and whether a signal caused it.
    failure: Option<(u8, Instant, bool)>,
    /// The signal that the remaining ranks will get, and when.
    ultimatum: Option<(Signal, Instant)>,
    /// Whether the ranks have been told to stop, so that their deaths are no news.
    stopping: bool,
}

impl<'a> Supervisor<'a> {
    pub fn new(launch: Option<&'a Launch>) -> nix::Result<Self> {
        // Orphans become our children, so that we can find them.
        nix::sys::prctl::set_child_subreaper(launch.is_some())?;
        // SAFETY: no handler is installed. If we inherited "ignore", no exit code would reach us.
        unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl)? };
        let watched: SigSet = PASSED_ON.into_iter().chain([Signal::SIGCHLD]).collect();
        watched.thread_block()?;
        let signals =
            SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        Ok(Supervisor {
            launch,
            signals,
            running: HashMap::new(),
            failure: None,
            ultimatum: None,
            stopping: false,
        })
    }

    /// Takes charge of the next rank.
    pub fn adopt(&mut self, process: u32) {
        self.running.insert(Pid::from_raw(process as i32), self.running.len());
    }

    pub fn wait(&mut self) -> nix::Result<ExitCode> {
        while !self.running.is_empty() {
            let left = self.ultimatum.map(|(_, at)| at.saturating_duration_since(Instant::now()));
            let timeout =
                left.and_then(|left| PollTimeout::try_from(left).ok()).unwrap_or(PollTimeout::NONE);
            let _ = poll(&mut [PollFd::new(self.signals.as_fd(), PollFlags::POLLIN)], timeout);
            while let Some(received) = self.signals.read_signal()? {
                let signal = Signal::try_from(received.ssi_signo as i32)?;
                // The terminal sends its signals to the ranks as well as to us.
                let by_terminal =
                    received.ssi_code == nix::libc::SI_KERNEL && signal != Signal::SIGHUP;
                self.pass_on(signal, by_terminal);
            }
            while let Some((process, status)) =
                reap(ANY, WNOHANG).filter(|ended| ended.0.as_raw() > 0)
            {
                if let Some(rank) = self.running.remove(&process) {
                    self.ended(rank, status);
                }
            }
            if let Some((signal, _)) = self.ultimatum.take_if(|(_, at)| *at <= Instant::now()) {
                self.stopping = true;
                self.tell_ranks(signal);
                self.ultimatum = Some((Signal::SIGKILL, Instant::now() + GRACE));
            }
        }
        Ok(self.failure.map_or(ExitCode::SUCCESS, |failure| failure.0.into()))
    }

    fn pass_on(&mut self, signal: Signal, delivered: bool) {
        if signal == Signal::SIGCHLD {
            return;
        }
        if !delivered {
            self.tell_ranks(signal);
        }
        // Ranks may take their time over the first request to stop, but not over a second.
        if self.launch.is_some()
            && !matches!(signal, Signal::SIGUSR1 | Signal::SIGUSR2)
            && std::mem::replace(&mut self.stopping, true)
        {
            self.ultimatum = Some((Signal::SIGKILL, Instant::now() + GRACE));
        }
    }

    fn tell_ranks(&self, signal: Signal) {
        self.running.keys().for_each(|&process| _ = kill(process, signal));
    }

    fn ended(&mut self, rank: usize, status: ExitStatus) {
        let (code, killer) = match (status.code(), status.signal()) {
            (Some(code @ 1..), _) => (code as u8, None),
            (_, Some(number)) => (
                128 + number as u8,
                Some(
                    Signal::try_from(number)
                        .map_or(format!("signal {number}"), |known| known.to_string()),
                ),
            ),
            _ => return,
        };
        let is_cause = |(_, at, killed): (u8, Instant, bool)| {
            killer.is_some() && !killed && !self.stopping && at.elapsed() < CAUSE_LAG
        };
        if !self.failure.is_none_or(is_cause) {
            return;
        }
        self.failure = Some((code, Instant::now(), killer.is_some()));
        let Some(launch) = self.launch else { return };
        match killer {
            _ if self.stopping => {}
            Some(signal) => say(format_args!("rank {rank} was killed by {signal}")),
            None if launch.announce_exits => {
                say(format_args!("rank {rank} exited with code {code}"))
            }
            None => {}
        }
        if !launch.keep_going {
            self.ultimatum.get_or_insert((Signal::SIGTERM, Instant::now() + GRACE));
        }
    }
}

impl Drop for Supervisor<'_> {
    /// Kills our children. Theirs then become ours, and are killed in turn.
    fn drop(&mut self) {
        self.tell_ranks(Signal::SIGKILL);
        while self.launch.is_some() && reap(ANY, WNOHANG).is_some() {
            let killed = children()
                .filter(|&child| kill(child, Signal::SIGKILL).is_ok())
                .collect::<Vec<_>>();
            if killed.is_empty() {
                break;
            }
            killed.into_iter().for_each(|child| _ = reap(child, 0));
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
        let parent = String::from_utf8_lossy(&stat)
            .rsplit_once(") ")?
            .1
            .split(' ')
            .nth(1)?
            .parse::<u32>()
            .ok()?;
        (parent == std::process::id()).then(|| Pid::from_raw(process))
    })
}
