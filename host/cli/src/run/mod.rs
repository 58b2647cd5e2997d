//! `sinew run`: starts ranks on this machine.

mod supervisor;

use crate::arguments;
use crate::failure::{Result, exit, refuse};
use sinew_base::placement::{Spread, place};
use sinew_base::sys::processors::Processors;
use sinew_base::sys::topology::Machine;
use std::ffi::OsString;
use std::process::{Command, Stdio};
pub use supervisor::Supervisor;

/// Start N ranks of a program on this machine
///
/// Each rank is pinned to cores of one last-level cache, which it shares with its neighbours. It
/// writes straight to this command's output; rank 0 gets its input. Signals are passed on. When a
/// rank fails, the others have two seconds to end before they are stopped, and the exit code is
/// that rank's (128 plus the signal's number if it was killed). Processes that the ranks leave
/// behind are stopped too.
#[derive(Default, clap::Args)]
pub struct Launch {
    /// How many ranks to start
    #[arg(short = 'n', long = "ranks", value_name = "N", value_parser = arguments::ranks)]
    pub ranks: u32,
    /// Split them into K pretend nodes, which talk over the network lanes
    #[arg(long, default_value = "1", value_name = "K", value_parser = arguments::ranks)]
    pub nodes: u32,
    /// Let every rank run on any processor
    #[arg(long)]
    pub no_pin: bool,
    /// Spread the ranks evenly over these parts of the machine, and share each part among its ranks
    #[arg(long, value_name = "PARTS", conflicts_with = "no_pin", ignore_case = true)]
    #[arg(value_parser = arguments::named(Spread::ALL, Spread::name))]
    pub spread: Option<Spread>,
    /// Print each rank's processors before it starts
    #[arg(long)]
    pub report_bindings: bool,
    /// Let the other ranks run on when one fails
    #[arg(long)]
    pub keep_going: bool,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    pub command: Vec<OsString>,
    /// Do not say which rank exited with an error. One that is killed is always named.
    #[arg(skip)]
    pub quiet: bool,
}

impl Launch {
    pub fn run(&self) -> Result {
        let Launch { ranks, nodes, .. } = *self;
        // A bad setting is reported once, here, and not by every rank.
        if !self.quiet {
            sinew::Job::builder().is_launched()?;
        }
        if nodes > ranks {
            refuse!("--nodes {nodes} is more than the {ranks} ranks; raise -n");
        }
        let random = || match sinew_base::sys::random() {
            Ok(number) => Ok(format!("{number:016x}")),
            Err(error) => Err(sinew::Error::system("make the job's key", error)),
        };
        let (root, key) = (format!("@sinew-job-{}", random()?), random()? + &random()?);
        let shares = self.bindings();
        let mut supervisor = Supervisor::new(Some(self))?;
        for rank in 0..ranks {
            let mut child = Command::new(&self.command[0]);
            child.args(&self.command[1..]);
            child.stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
            child.env("SINEW_RANK", rank.to_string()).env("SINEW_SIZE", ranks.to_string());
            child.env("SINEW_ROOT", &root).env("SINEW_JOB_KEY", &key);
            let node = rank * nodes / ranks;
            if nodes > 1 {
                child.env("SINEW_NODE", node.to_string());
            }
            child.env("SINEW_LOCAL_RANK", (rank - (node * ranks).div_ceil(nodes)).to_string());
            supervisor.start(&mut child, Some(&shares[rank as usize]).filter(|_| !self.no_pin))?;
        }
        exit(supervisor.wait()?)
    }

    /// The processors of each rank.
    fn bindings(&self) -> Vec<Processors> {
        let (allowed, ranks) = (Processors::allowed(), self.ranks as usize);
        let machine = Machine::find(&allowed);
        let shares = match self.no_pin {
            true => vec![allowed; ranks],
            false => place(&machine, &allowed, ranks, self.spread),
        };
        if self.report_bindings {
            for (rank, share) in shares.iter().enumerate() {
                eprintln!("rank {rank}: {}, processors {share}", machine.locality(share));
            }
        }
        shares
    }
}
