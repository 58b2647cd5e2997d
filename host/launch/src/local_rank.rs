//! A process's index among the ranks of its node.

use crate::Launcher;
use crate::environment::variable;
use sinew_base::settings::Settings;
use sinew_core::config;

/// That index, if `SINEW_LOCAL_RANK` or the innermost launcher says.
pub fn local_rank(settings: &Settings) -> Option<u32> {
    let names: &[&str] = match Launcher::find(settings) {
        Some(Launcher::Plain) => &[],
        Some(Launcher::Torch) => &["LOCAL_RANK"],
        // An MPI's launcher may start its daemons as a step of Slurm's, whose variable then describes those.
        _ => &["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"],
    };
    let said = || names.iter().find_map(|name| variable(name)?.parse().ok());
    settings.count(&config::LOCAL_RANK).or_else(said)
}
