//! Settings under the names that UCX and UCC have for them.

use crate::regret;
use sinew::raw::notes::{info, rank};
use sinew::{Builder, Result};
use sinew_core::config;
use std::ffi::c_char;

/// The variables that `sinew exec` sets for the real `libucs`, which programs still load.
const FOR_LIBUCS: [&str; 2] = ["UCX_ERROR_SIGNALS", "UCX_DEBUG_SIGNO"];

fn ignore(name: &str) {
    info(format_args!("{name} has no meaning in Sinew, and is ignored"));
}

/// Reads the environment for a library whose variables start with `family`, such as `UCX`. Those of
/// `scope`, such as `UCX_MPI_TLS`, come before the rest.
pub fn read(family: &str, scope: Option<&str>) -> Result<Builder> {
    let prefixes = scope.map(|scope| [format!("{family}_{scope}_"), format!("{scope}_{family}_")]);
    let mut builder = Builder::default();
    for (name, value) in std::env::vars_os() {
        let (Some(name), Some(value)) = (name.to_str(), value.to_str()) else { continue };
        let mut scoped = prefixes.iter().flatten().filter_map(|prefix| name.strip_prefix(prefix));
        let scoped = scoped.find_map(|rest| config::find_alias(&format!("{family}_{rest}")));
        let is_known = config::find_alias(name).is_some() || FOR_LIBUCS.contains(&name);
        if let Some(setting) = scoped.filter(|setting| std::env::var_os(setting.name).is_none()) {
            builder = builder.set(setting.name, value);
        } else if name.starts_with(&format!("{family}_")) && !is_known && rank().unwrap_or(0) == 0 {
            ignore(name);
        }
    }
    builder.is_launched().map(|_| builder)
}

/// Gives a setting a value by the name that the other library has for it, if there is such a one.
pub fn modify(builder: &mut Builder, name: &str, value: &str) -> Result<()> {
    if let Some(setting) = config::find_alias(name) {
        let changed = builder.clone().set(setting.name, value);
        *builder = changed.is_launched().map(|_| changed)?;
    } else {
        ignore(name);
    }
    Ok(())
}

/// Fails with `status` if the caller names a file of the other library's settings that exists.
///
/// # Safety
/// `path` must be null, or end in a zero byte.
pub unsafe fn refuse_file<S>(family: &str, path: *const c_char, status: S) -> Result<(), S> {
    // SAFETY: the caller's contract.
    if path.is_null() || unsafe { libc::access(path, libc::F_OK) } != 0 {
        return Ok(());
    }
    regret(&format!("a file of {family}'s settings"));
    Err(status)
}
