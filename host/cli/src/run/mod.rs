//! `sinew run`: starts ranks on this machine.

mod placement;
mod supervisor;

use crate::failure::{Failure, Result};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, getppid};
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};
use supervisor::Supervisor;

/// Start N ranks of a program on this machine
///
/// Each rank is pinned to its share of the processors, and writes straight to this command's
/// output; rank 0 gets its input. Signals are passed on. When a rank fails, the others have two
/// seconds to end before they are stopped, and the exit code is that rank's (128 plus the signal's
/// number if it was killed). Processes that the ranks leave behind are stopped too.
#[derive(clap::Args)]
pub struct Options {
    /// How many ranks to start
    #[arg(short = 'n', long = "ranks", value_name = "N", value_parser = count)]
    ranks: u32,
    /// Split them into K pretend nodes, which talk over the network lanes
    #[arg(long, default_value = "1", value_name = "K", value_parser = count)]
    nodes: u32,
    /// Let every rank run on any processor
    #[arg(long)]
    no_pin: bool,
    /// Let the other ranks run on when one fails
    #[arg(long)]
    keep_going: bool,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Reads a number of ranks.
pub fn count(text: &str) -> Result<u32, String> {
    text.trim()
        .parse()
        .ok()
        .filter(|count| (1..=16_384).contains(count))
        .ok_or_else(|| "expected a number from 1 to 16384".into())
}

pub fn main(options: &Options) -> Result<ExitCode> {
    // A bad setting is reported once, here, and not by every rank.
    sinew::Job::builder().is_launched()?;
    let Options { ranks, nodes, no_pin, keep_going, .. } = *options;
    Launch { ranks, nodes, pin: !no_pin, keep_going, announce_exits: true }.run(&options.command)
}

pub struct Launch {
    pub ranks: u32,
    pub nodes: u32,
    pub pin: bool,
    pub keep_going: bool,
    /// Whether to say which rank exited with an error. One that is killed is always named.
    pub announce_exits: bool,
}

impl Launch {
    pub fn run(&self, command: &[OsString]) -> Result<ExitCode> {
        if self.nodes > self.ranks {
            return Err(Failure::Usage(format!(
                "--nodes {} is more than the {} ranks; raise -n",
                self.nodes, self.ranks
            )));
        }
        let mut supervisor = Supervisor::new(Some(self)).map_err(unsupervised)?;
        let (root, key) = (format!("@sinew-job-{:016x}", fastrand::u64(..)), random_key()?);
        let shares = placement::shares(self.ranks as usize);
        for rank in 0..self.ranks {
            let mut child = Command::new(&command[0]);
            child.args(&command[1..]).stdin(if rank == 0 {
                Stdio::inherit()
            } else {
                Stdio::null()
            });
            child.env("SINEW_RANK", rank.to_string()).env("SINEW_SIZE", self.ranks.to_string());
            child.env("SINEW_ROOT", &root).env("SINEW_JOB_KEY", &key);
            child.envs(
                (self.nodes > 1)
                    .then(|| ("SINEW_NODE", (rank * self.nodes / self.ranks).to_string())),
            );
            let share = shares.get(rank as usize).copied().filter(|_| self.pin);
            supervisor.adopt(start(&mut child, share)?);
        }
        supervisor.wait().map_err(unsupervised)
    }
}

/// Runs one command to its end, passing signals on.
pub fn alone(command: &mut Command) -> Result<ExitCode> {
    let mut supervisor = Supervisor::new(None).map_err(unsupervised)?;
    supervisor.adopt(start(command, None)?);
    supervisor.wait().map_err(unsupervised)
}

fn unsupervised(error: nix::Error) -> Failure {
    Failure::Failed(format!("cannot supervise the command: {error}"))
}

/// Starts a process that dies with this one, on its share of the processors.
fn start(child: &mut Command, share: Option<nix::sched::CpuSet>) -> Result<u32> {
    let launcher = Pid::this();
    let prepare = move || {
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        if getppid() != launcher {
            return Err(ErrorKind::BrokenPipe.into());
        }
        // A rank that cannot be pinned still works.
        share.inspect(|share| _ = nix::sched::sched_setaffinity(Pid::from_raw(0), share));
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: `prepare` makes only system calls, and allocates nothing.
    let started = unsafe { child.pre_exec(prepare) }.spawn().map_err(|error| {
        let program = child.get_program().display();
        match error.kind() {
            ErrorKind::NotFound => Failure::Usage(format!(
                "cannot start {program}: {error}; give its path, such as ./app"
            )),
            ErrorKind::PermissionDenied => {
                Failure::Usage(format!("cannot start {program}: {error}; is it executable?"))
            }
            _ if error.raw_os_error() == Some(nix::libc::EMFILE) => Failure::Failed(format!(
                "cannot start {program}: {error}; raise the limit on open files (ulimit -n)"
            )),
            _ => Failure::Failed(format!("cannot start {program}: {error}")),
        }
    });
    Ok(started?.id())
}

fn random_key() -> Result<String> {
    use std::io::Read;
    let mut bytes = [0; 16];
    let read = std::fs::File::open("/dev/urandom").and_then(|mut file| file.read_exact(&mut bytes));
    read.map_err(|error| {
        Failure::Failed(format!("cannot read /dev/urandom for the job's key: {error}"))
    })?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}
