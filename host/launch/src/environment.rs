//! What launchers say in environment variables.

use sinew_base::{Error, Result};
use std::str::FromStr;
use std::sync::OnceLock;

pub const MAX_RANKS: u32 = 1 << 24;

/// Slurm numbers its own steps, such as an interactive shell, from here.
const SPECIAL_STEPS: u32 = 0xffff_fff0;

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// A variable that the launcher must have set.
pub fn required<T: FromStr>(name: &str) -> Result<T> {
    let value =
        variable(name).ok_or_else(|| Error::Join(format!("the launcher did not set {name}")))?;
    value.parse().map_err(|_| Error::setting(name.into(), value, "expected a whole number".into()))
}

fn first_of<T: FromStr>(names: &[&str]) -> Option<T> {
    names.iter().find_map(|name| variable(name)?.parse().ok())
}

/// This process's rank in a job that another library has joined, if its launcher says.
pub fn foreign_rank() -> Option<u32> {
    first_of(&["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"])
}

/// How many ranks that job has.
pub fn foreign_size() -> Option<usize> {
    first_of(&["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
        .filter(|ranks| (1..=MAX_RANKS as usize).contains(ranks))
}

/// How many ranks of that job are on this node.
pub fn ranks_on_node() -> Option<usize> {
    first_of(&["OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"])
        .filter(|ranks| (1..=MAX_RANKS as usize).contains(ranks))
}

/// A batch script has a rank and a task count too, but it is not a task.
pub fn is_slurm_task() -> bool {
    variable("SLURM_STEP_NUM_TASKS").is_some()
        && required::<u32>("SLURM_STEP_ID").is_ok_and(|step| step < SPECIAL_STEPS)
}

/// Whether the step has just one node, if this is a task of one.
pub fn is_slurm_on_one_node() -> Option<bool> {
    required::<u32>("SLURM_STEP_NUM_NODES").ok().filter(|_| is_slurm_task()).map(|nodes| nodes == 1)
}

/// Whether all ranks of the job are on one node, if an MPI's launcher or Slurm says.
pub fn is_on_one_node() -> Option<bool> {
    // `mpirun` may start its daemons as a step of Slurm's, whose variables then describe those.
    match ranks_on_node() {
        Some(local) => Some(local == foreign_size()?),
        None => is_slurm_on_one_node(),
    }
}

static MPI_SIZE: OnceLock<usize> = OnceLock::new();

/// The MPI in this process says how many ranks its job has. It knows that even with no launcher.
pub fn set_mpi_size(ranks: usize) {
    MPI_SIZE.get_or_init(|| ranks);
}

/// Whether this is a rank of an MPI job on one node. A lone task of Slurm's may be any server.
pub fn is_mpi_on_one_node() -> bool {
    if MPI_SIZE.get() == Some(&ranks_on_node().unwrap_or(1)) {
        return true;
    }
    let has_pmi = ["PMI_RANK", "PMIX_RANK"].into_iter().any(|name| variable(name).is_some());
    let has_tasks = first_of::<u32>(&["SLURM_STEP_NUM_TASKS"]).is_some_and(|tasks| tasks > 1);
    is_on_one_node() == Some(true) && (ranks_on_node().is_some() || has_pmi && has_tasks)
}
