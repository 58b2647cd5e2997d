//! How `bench`, `tune` and `check` come by their ranks.

use crate::failure::{Failure, Result};
use crate::run::{self, Launch};
use sinew::{Builder, Job};
use std::process::ExitCode;

#[derive(Clone, clap::Args)]
pub struct Ranks {
    /// How many ranks to start [default: 2, or those of the launcher that started this command]
    #[arg(short = 'n', long = "ranks", value_name = "N", value_parser = run::count)]
    count: Option<u32>,
    /// Split them into K pretend nodes, which talk over the network lanes
    #[arg(long, value_name = "K", value_parser = run::count)]
    nodes: Option<u32>,
    #[arg(skip)]
    builder: Builder,
}

impl Ranks {
    /// The same ranks, with these settings over the user's.
    pub fn with(&self, builder: Builder) -> Ranks {
        Ranks { builder, ..self.clone() }
    }

    /// How many will be started, unless a launcher has done that. It reports a bad setting, so that they need not.
    pub fn to_start(&self) -> Result<Option<u32>> {
        Ok((!self.builder.is_launched()?)
            .then_some(self.count.unwrap_or(self.nodes.unwrap_or(2).max(2))))
    }

    /// Whether neither the user nor a launcher has said how many.
    pub fn is_open(&self) -> Result<bool> {
        Ok(self.count.is_none() && self.nodes.is_none() && self.to_start()?.is_some())
    }

    /// Starts ranks as copies of this process, with these arguments before its own, and waits for them.
    pub fn start(&self, ranks: u32, first: &[String]) -> Result<ExitCode> {
        let program = std::env::current_exe()
            .map_err(|error| Failure::Failed(format!("cannot find this program: {error}")))?;
        let mut command =
            Vec::from_iter([program.into()].into_iter().chain(std::env::args_os().skip(1)));
        command.splice(2..2, first.iter().map(Into::into));
        let nodes = self.nodes.unwrap_or(1);
        Launch { ranks, nodes, pin: true, keep_going: false, announce_exits: false }.run(&command)
    }

    /// Runs `body` in every rank. If this process is not one, it starts them.
    pub fn each(&self, body: impl FnOnce(&Job) -> Result<ExitCode>) -> Result<ExitCode> {
        if let Some(ranks) = self.to_start()? {
            return self.start(ranks, &[]);
        }
        if self.nodes.is_some_and(|nodes| nodes > 1) && std::env::var_os("SINEW_NODE").is_none() {
            return Err(Failure::Usage("--nodes is for ranks that this command starts; under a launcher, set SINEW_NODE in each".into()));
        }
        let job = self.builder.clone().join()?;
        let size = job.world().size();
        if let Some(count) = self.count.filter(|&count| count as usize != size) {
            return Err(Failure::Usage(format!(
                "-n {count} disagrees with the launcher, which started {size} ranks; leave -n out"
            )));
        }
        // Reported while we are still in the job, so that the cause comes before the others' errors.
        Ok(body(&job).unwrap_or_else(Failure::report))
    }
}
