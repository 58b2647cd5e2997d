//! `sinew exec`: runs a command with the stand-ins for libucp and libucc loaded.

mod environment;
pub mod install;
mod libraries;

use crate::failure::{Result, say};
use environment::{DEFAULTS, Environment, given};
use libraries::cannot;
use sinew::Report;
use std::ffi::OsString;
use std::fs;
use std::process::{Command, ExitCode};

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

pub fn main(Options { command }: &Options) -> Result<ExitCode> {
    // A bad setting is reported once, here, and not by every rank.
    sinew::Job::builder().is_launched()?;
    let (libraries, cache) = (libraries::find()?, libraries::cache()?);
    let folder =
        tempfile::TempDir::with_prefix_in("job-", &cache).map_err(cannot("write in", &cache))?;
    let (report, forwarded) = (folder.path().join("report"), folder.path().join("forwarded"));
    let mut added = Environment::new(&libraries, &report);
    fs::write(&forwarded, added.forward(&forwarded)).map_err(cannot("write", &forwarded))?;
    fs::write(&report, "").map_err(cannot("write", &report))?;
    let code = crate::run::alone(Command::new(&command[0]).args(&command[1..]).envs(added.0))?;
    let lines = fs::read(&report).unwrap_or_default();
    if let Some(why) = why_unused(&String::from_utf8_lossy(&lines), command) {
        say(format_args!("nothing used Sinew: {why}"));
    }
    Ok(code)
}

fn why_unused(report: &str, command: &[OsString]) -> Option<String> {
    if report.lines().any(|line| line == "used") {
        return None;
    }
    let is_against = |value: &OsString| {
        value.to_str().is_some_and(|text| text.contains("ucx") == text.starts_with('^'))
    };
    let argued = command
        .windows(3)
        .find(|words| words[0].to_string_lossy().ends_with("mca") && words[1] == "pml");
    let choices = ["OMPI_MCA_pml", "MPIR_CVAR_CH4_NETMOD"]
        .into_iter()
        .filter_map(|name| Some((format!("{name}="), given(name)?)));
    let mut choices =
        argued.map(|words| ("--mca pml ".into(), words[2].clone())).into_iter().chain(choices);
    Some(if let Some(error) = report.lines().find_map(|line| line.strip_prefix("failed ")) {
        format!("it could not start: {error}")
    } else if let Some((name, value)) = choices.find(|(_, value)| is_against(value)) {
        format!("`{name}{}` chooses another layer; remove it", value.display())
    } else if report.is_empty() {
        "no process opened libucp or libucc. The command may have started no MPI program, or one whose MPI lacks UCX (see `ompi_info` or \
         `mpichversion`) or is linked statically. Other nodes must share the files that `sinew info mpi` names".into()
    } else {
        "it was opened, but no rank addressed another; the job had one rank, or its MPI preferred a layer of its own, as MPICH does with MPIR_CVAR_NOLOCAL=0".into()
    })
}

/// What `sinew exec` would load and set.
pub fn describe() -> Report {
    let loaded = match libraries::find() {
        Ok(files) => Vec::from_iter(
            files
                .iter()
                .zip(libraries::NAMES)
                .map(|(file, name)| (file.display().to_string(), format!("stands in for {name}"))),
        ),
        Err(failure) => vec![(String::new(), failure.to_string())],
    };
    let loaded = loaded.into_iter().map(|(file, why)| vec!["LD_PRELOAD".into(), file, why]);
    let set = DEFAULTS.iter().map(|&(name, value, why)| match given(name) {
        Some(value) => vec![name.into(), value.display().to_string(), "you set it".into()],
        None => vec![name.into(), value.into(), why.into()],
    });
    Report::new(&["variable", "value", "why"], loaded.chain(set).collect())
}
