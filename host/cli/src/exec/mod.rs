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
/// It runs the MPI's collectives on Sinew, loads Sinew in place of libucp and libucc, and tells Open MPI and MPICH
/// to use those, unless you have set otherwise; `sinew info mpi` lists what it sets. Signals are passed on, and the exit code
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
    let mut supervisor = crate::run::Supervisor::new(None)?;
    supervisor.start(&mut child, None)?;
    let code = supervisor.wait()?;
    // Where a launcher has started it for each rank, the first speaks for all.
    let speaks = outer.is_none() && notes::rank().is_none_or(|rank| rank == 0);
    let lines = fs::read(&report).unwrap_or_default();
    if speaks && let Some(why) = why_unused(&String::from_utf8_lossy(&lines), command) {
        say(why);
    }
    exit(code)
}

fn why_unused(report: &str, command: &[OsString]) -> Option<String> {
    if report.lines().any(|line| line == "used") {
        return None;
    }
    let failure = report.lines().find_map(|line| line.strip_prefix("failed "));
    if report.lines().any(|line| line == "collectives") {
        return failure.map(|error| format!("only collectives used Sinew: {error}"));
    }
    let is_against =
        |value: &str| !value.is_empty() && value.contains("ucx") == value.starts_with('^');
    let is_pml =
        |words: &[OsString]| words[0].to_string_lossy().ends_with("mca") && words[1] == "pml";
    let argued = command.windows(3).find(|words| is_pml(words));
    let mut choices = Vec::from_iter(argued.map(|words| ("--mca pml ".into(), words[2].clone())));
    for name in ["OMPI_MCA_pml", "MPIR_CVAR_CH4_NETMOD"] {
        choices.extend(given(name).map(|value| (format!("{name}="), value)));
    }
    let against = choices.iter().find(|(_, value)| value.to_str().is_some_and(is_against));
    let why = if let Some(error) = failure {
        format!("it could not start: {error}")
    } else if let Some((name, value)) = against {
        format!("`{name}{}` chooses another layer; remove it", value.display())
    } else if report.is_empty() {
        "no process opened libucp or libucc. The command may have started no MPI program, or one whose MPI lacks UCX (see `ompi_info` or \
         `mpichversion`) or is linked statically. Other nodes must share the files that `sinew info mpi` names".into()
    } else if report.lines().any(|line| line == "mpich") {
        "MPICH sends within a node through its own shared memory, and through Sinew only between nodes, and no collective ran on Sinew. With MPIR_CVAR_NOLOCAL=1 it takes each rank for a node".into()
    } else {
        "it was opened, but no rank addressed another; the job had one rank, or its MPI preferred a layer of its own".into()
    };
    Some(format!("nothing used Sinew: {why}"))
}

/// What `sinew exec` would load and set.
pub fn describe() -> Report {
    let mut report = Report::new(&["variable", "value", "why"], Vec::new());
    match libraries::find() {
        Ok(files) => {
            for (file, name) in files.iter().zip(libraries::NAMES) {
                report.add(&[&"LD_PRELOAD", &file.display(), &format!("stands in for {name}")]);
            }
        }
        Err(failure) => report.add(&[&"LD_PRELOAD", &"", &failure]),
    }
    for (name, value, why) in defaults("mpiexec".as_ref()) {
        let (value, why) = given(name).map_or((value.into(), why), |own| (own, "you set it"));
        report.add(&[&name, &value.display(), &why]);
    }
    report
}
