//! `sinew exec`: runs a command with the stand-ins for libucp and libucc loaded.

mod environment;
pub mod install;
mod libraries;

use crate::failure::{Result, cannot, exit, say};
use environment::{defaults, given};
use sinew::Report;
use sinew::raw::notes;
use sinew_core::config::EXEC_REPORT;
use std::env::var_os;
use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

/// Run an unmodified MPI program on Sinew, as in `sinew exec mpirun -n 4 ./app`
///
/// It loads Sinew in place of libucp and libucc, and tells Open MPI and MPICH to use them, unless you
/// have set otherwise; `sinew info mpi` lists what it sets. Signals are passed on, and the exit code
/// is the command's. If nothing has used Sinew when the command ends, it says so.
#[derive(clap::Args)]
pub struct Options {
    /// A launcher or a script, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub fn main(Options { command }: &Options) -> Result {
    // A bad setting is reported once, here, and not by every rank.
    sinew::Job::builder().is_launched()?;
    let (libraries, cache) = (libraries::find()?, libraries::cache()?);
    let folder =
        tempfile::TempDir::with_prefix_in("job-", &cache).map_err(cannot("write in", &cache))?;
    // Under another `sinew exec`, that one has the last word.
    let outer = var_os(EXEC_REPORT.name).map(PathBuf::from).filter(|report| report.exists());
    let report = outer.clone().unwrap_or_else(|| folder.path().join("report"));
    let forwarded = folder.path().join("forwarded");
    let mut child = Command::new(&command[0]);
    child.args(&command[1..]).env(EXEC_REPORT.name, &report);
    let names = environment::apply(&mut child, &libraries, &forwarded);
    fs::write(&forwarded, names).map_err(cannot("write", &forwarded))?;
    if outer.is_none() {
        fs::write(&report, "").map_err(cannot("write", &report))?;
    }
    let code = crate::run::alone(&mut child)?;
    // Where a launcher has started it for each rank, the first speaks for all.
    let speaks = outer.is_none() && notes::rank().is_none_or(|rank| rank == 0);
    let lines = fs::read(&report).unwrap_or_default();
    if speaks && let Some(why) = why_unused(&String::from_utf8_lossy(&lines), command) {
        say(format_args!("nothing used Sinew: {why}"));
    }
    exit(code)
}

fn why_unused(report: &str, command: &[OsString]) -> Option<String> {
    if report.lines().any(|line| line == "used") {
        return None;
    }
    let is_against =
        |value: &str| !value.is_empty() && value.contains("ucx") == value.starts_with('^');
    let mut choices = Vec::new();
    let is_pml =
        |words: &&[OsString]| words[0].to_string_lossy().ends_with("mca") && words[1] == "pml";
    choices.extend(command.windows(3).find(is_pml).map(|it| ("--mca pml ".into(), it[2].clone())));
    for name in ["OMPI_MCA_pml", "MPIR_CVAR_CH4_NETMOD"] {
        choices.extend(given(name).map(|value| (format!("{name}="), value)));
    }
    let against = choices.iter().find(|(_, value)| value.to_str().is_some_and(is_against));
    Some(if let Some(error) = report.lines().find_map(|line| line.strip_prefix("failed ")) {
        format!("it could not start: {error}")
    } else if let Some((name, value)) = against {
        format!("`{name}{}` chooses another layer; remove it", value.display())
    } else if report.is_empty() {
        "no process opened libucp or libucc. The command may have started no MPI program, or one whose MPI lacks UCX (see `ompi_info` or \
         `mpichversion`) or is linked statically. Other nodes must share the files that `sinew info mpi` names".into()
    } else if report.lines().any(|line| line == "mpich") {
        "MPICH sends within a node through its own shared memory, and through Sinew only between nodes. With MPIR_CVAR_NOLOCAL=1 it takes each rank for a node".into()
    } else {
        "it was opened, but no rank addressed another; the job had one rank, or its MPI preferred a layer of its own".into()
    })
}

/// What `sinew exec` would load and set.
pub fn describe() -> Report {
    let row = |file: String, why: String| vec!["LD_PRELOAD".into(), file, why];
    let loaded =
        match libraries::find() {
            Ok(files) => Vec::from_iter(files.iter().zip(libraries::NAMES).map(|(file, name)| {
                row(file.display().to_string(), format!("stands in for {name}"))
            })),
            Err(failure) => vec![row(String::new(), failure.to_string())],
        };
    let set = defaults("mpiexec".as_ref()).map(|(name, value, why)| match given(name) {
        Some(value) => vec![name.into(), value.display().to_string(), "you set it".into()],
        None => vec![name.into(), value.into(), why.into()],
    });
    Report::new(&["variable", "value", "why"], loaded.into_iter().chain(set).collect())
}
