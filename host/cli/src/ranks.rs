//! How `bench`, `tune` and `check` get their ranks.

use crate::arguments;
use crate::failure::{Failure, Result, cannot, refuse};
use crate::run::Launch;
use sinew::{Builder, Job, Team};

#[derive(Clone, Default, clap::Args)]
pub struct Ranks {
    /// How many ranks to start [default: 2, or those of the launcher that started this command]
    #[arg(short = 'n', long = "ranks", value_name = "N", value_parser = arguments::ranks)]
    count: Option<u32>,
    /// Split them into K pretend nodes, which talk over the network lanes
    #[arg(long, value_name = "K", value_parser = arguments::ranks)]
    nodes: Option<u32>,
    /// Settings that override the user's.
    #[arg(skip)]
    pub builder: Builder,
}

impl Ranks {
    /// How many will be started, unless a launcher has done that. A bad setting is reported here,
    /// once, and not by every rank.
    pub fn to_start(&self) -> Result<Option<u32>> {
        let count = self.count.unwrap_or(self.nodes.unwrap_or(2).max(2));
        Ok(if self.builder.is_launched()? { None } else { Some(count) })
    }

    /// Whether neither the user nor a launcher has said how many.
    pub fn is_unspecified(&self) -> Result<bool> {
        Ok(self.count.is_none() && self.nodes.is_none() && self.to_start()?.is_some())
    }

    /// Runs copies of this process as ranks, with `extra` before its own arguments.
    pub fn start(&self, ranks: u32, extra: &[&str]) -> Result {
        let mut command = Vec::from_iter(std::env::args_os());
        command[0] =
            std::env::current_exe().map_err(cannot("find", "this program".as_ref()))?.into();
        command.splice(2..2, extra.iter().map(Into::into));
        let nodes = self.nodes.unwrap_or(1);
        Launch { ranks, nodes, command, quiet: true, ..Launch::default() }.run()
    }

    /// Runs `body` in every rank. If this process is not one, it starts them.
    pub fn each(&self, body: impl FnOnce(&Job) -> Result) -> Result {
        if let Some(ranks) = self.to_start()? {
            return self.start(ranks, &[]);
        }
        if self.nodes.is_some_and(|nodes| nodes > 1) && std::env::var_os("SINEW_NODE").is_none() {
            refuse!(
                "--nodes is for ranks that this command starts; under a launcher, set SINEW_NODE in each"
            );
        }
        let job = self.builder.clone().join()?;
        let size = job.world().size();
        if let Some(count) = self.count.filter(|&count| count as usize != size) {
            refuse!("-n {count} disagrees with the launcher's {size} ranks; leave -n out");
        }
        // Reported while we are still in the job, so that the cause comes before the others' errors.
        body(&job).map_err(|failure| Failure::Exit(failure.report()))
    }
}

/// Refuses a run whose ranks, with this many bytes each, would be killed for want of memory.
pub fn require_memory(bytes: usize, ranks: usize, cause: &str) -> Result<()> {
    let Ok(system) = nix::sys::sysinfo::sysinfo() else { return Ok(()) };
    let have = (system.ram_total() + system.swap_total()) >> 20;
    let need = bytes.saturating_mul(ranks) as u64 >> 20;
    if need > have {
        refuse!(
            "{cause} needs {need} MiB on {ranks} ranks, and this machine has {have} MiB; use smaller sizes"
        );
    }
    Ok(())
}

/// Gives every rank the answer of rank 0.
pub fn bcast_flag(team: &Team, ours: bool) -> Result<bool> {
    let mut flag = [u8::from(ours)];
    team.bcast(0, &mut flag)?;
    Ok(flag == [1])
}

/// Gives every rank the list of rank 0.
pub fn bcast_list<T: sinew::Plain>(team: &Team, mut list: Vec<T>) -> Result<Vec<T>> {
    let mut length = [list.len()];
    team.bcast(0, &mut length)?;
    list.resize(length[0], T::new_zeroed());
    team.bcast(0, &mut list)?;
    Ok(list)
}

pub fn bcast_text(team: &Team, ours: String) -> Result<String> {
    Ok(String::from_utf8_lossy(&bcast_list(team, ours.into_bytes())?).into())
}
