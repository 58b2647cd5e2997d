//! The variables that make an MPI choose the stand-ins, on every node.

use std::collections::BTreeSet;
use std::env::{var_os, vars_os};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;

/// A name, its value and the reason.
type Variable = (&'static str, &'static str, &'static str);

/// One that the user has given is left alone.
///
/// None names a component that the MPI may lack, as it would then refuse to start.
const DEFAULTS: [Variable; 13] = [
    ("OMPI_MCA_pml", "", "Open MPI may choose any layer, whatever its administrator has ruled out"),
    ("OMPI_MCA_pml_ucx_priority", "100", "and prefers to send through libucp"),
    ("OMPI_MCA_pml_ucx_tls", "any", "or else it wants a card"),
    ("OMPI_MCA_pml_ucx_devices", "any", "or else it wants a card"),
    ("OMPI_MCA_osc", "", "its windows may use any component"),
    ("OMPI_MCA_osc_ucx_priority", "1", "libucp last, as that accumulates derived types wrongly"),
    ("OMPI_MCA_osc_ucx_tls", "any", "or else it wants a card"),
    ("OMPI_MCA_osc_ucx_devices", "any", "or else it wants a card"),
    ("OMPI_MCA_coll_ucc_enable", "1", "its collectives go through libucc"),
    ("OMPI_MCA_coll_ucc_priority", "100", "in place of its own"),
    (
        "OMPI_MCA_coll_ucc_cts",
        // A name that an Open MPI does not know turns them all on, and version 4 knows no other reduction.
        "barrier,allreduce,reduce,ibarrier,iallreduce,ireduce",
        "those whose ranks must all name one type; in others some ranks may pass libucc by",
    ),
    ("UCX_ERROR_SIGNALS", "", "the real libucs, still loaded, installs no signal handlers"),
    ("UCX_DEBUG_SIGNO", "0", "nor its debugging one"),
];

/// The same, for an MPICH that has libucp but would not choose it.
const NETMOD: Variable =
    ("MPIR_CVAR_CH4_NETMOD", "ucx", "MPICH sends through libucp between nodes");

/// Whether the MPICH beside `launcher`, or else the one on the path, lists `ucx` after another network module.
fn needs_netmod(launcher: &OsStr) -> bool {
    let version = Command::new(Path::new(launcher).with_file_name("mpichversion")).output();
    let version = version.or_else(|_| Command::new("mpichversion").output());
    let text = version.map(|version| version.stdout).unwrap_or_default();
    let text = String::from_utf8_lossy(&text);
    let list = text.lines().find_map(|line| line.strip_prefix("MPICH Device:")?.split_once("ch4:"));
    list.is_some_and(|(_, list)| list.split([' ', ',']).skip(1).any(|module| module == "ucx"))
}

/// The defaults for a command that starts with `launcher`. MPICH is not asked if the user has chosen.
pub fn defaults(launcher: &OsStr) -> impl Iterator<Item = Variable> {
    let has_netmod = given(NETMOD.0).is_some() || needs_netmod(launcher);
    DEFAULTS.into_iter().chain(has_netmod.then_some(NETMOD))
}

/// What Open MPI's launchers are told to pass on. The others pass on everything.
const FORWARDED: [&str; 5] = ["LD_PRELOAD", "SINEW_", "UCX_", "UCC_", "MPIR_CVAR_"];

/// The user's own value, from the environment or from Open MPI's file of settings.
pub fn given(name: &str) -> Option<OsString> {
    var_os(name).or_else(|| {
        let key = name.strip_prefix("OMPI_MCA_")?;
        let path = Path::new(&var_os("HOME")?).join(".openmpi/mca-params.conf");
        let file = std::fs::read_to_string(path).ok()?;
        let mut pairs = file.lines().filter_map(|line| line.split_once('='));
        pairs.rfind(|pair| pair.0.trim() == key).map(|pair| pair.1.trim().into())
    })
}

/// Sets up `command`'s environment. Open MPI 5 is told what to forward by patterns, and version 4 by a file,
/// `forwarded`, whose text is returned.
pub fn apply(command: &mut Command, libraries: &[PathBuf], forwarded: &Path) -> String {
    let unset = defaults(command.get_program()).filter(|(name, ..)| given(name).is_none());
    command.envs(Vec::from_iter(unset.map(|(name, value, _)| (name, value))));
    let patterns = format!("OMPI_*,{}*", FORWARDED.join("*,"));
    for (name, separator, more) in [
        ("LD_PRELOAD", ":", Vec::from_iter(libraries.iter().map(|file| file.as_os_str()))),
        ("PMIX_MCA_pmdl_ompi_include_envars", ",", vec![patterns.as_ref()]),
        ("OMPI_MCA_mca_base_envar_file_prefix", ",", vec![forwarded.as_ref()]),
    ] {
        let before = var_os(name).filter(|before| !before.is_empty());
        let parts = Vec::from_iter(before.as_deref().into_iter().chain(more));
        command.env(name, parts.join(separator.as_ref()));
    }
    let names = vars_os().map(|pair| pair.0).chain(command.get_envs().map(|pair| pair.0.into()));
    let mut names = BTreeSet::from_iter(names.filter_map(|name| name.into_string().ok()));
    names.retain(|name| FORWARDED.iter().any(|start| name.starts_with(start)));
    names.iter().map(|name| format!("-x {name}\n")).collect()
}
