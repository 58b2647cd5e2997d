//! What a stand-in says, whether or not it has a worker, and the settings that it is given by name.

use crate::launch::foreign_rank;
use crate::logging::Log;
use crate::settings::Settings;
use crate::transport::WorkerContext;
use crate::{Builder, Error, Result};
use sinew_core::config::{self, Setting};
use sinew_core::route::Lane;
use std::fmt::Display;
use std::io::Write;
use std::sync::{Once, OnceLock};

/// The variables that `sinew exec` sets for the real `libucs`, which programs still load.
const FOR_LIBUCS: [&str; 2] = ["UCX_ERROR_SIGNALS", "UCX_DEBUG_SIGNO"];

/// With settings that do not parse it still writes, so as to say so.
fn log() -> &'static Log {
    static LOG: OnceLock<Log> = OnceLock::new();
    LOG.get_or_init(|| {
        let mut log = Settings::load(&[])
            .and_then(|settings| Log::open(&settings))
            .unwrap_or_else(|_| Log::plain());
        foreign_rank().inspect(|&rank| log.set_rank(rank));
        log
    })
}

/// This process's rank in the other library's job, if a launcher has given it one.
pub fn rank() -> Option<u32> {
    foreign_rank()
}

/// Logs a warning.
pub fn warn(message: impl Display) {
    log().warn(message);
}

/// Logs at the level `info`.
pub fn info(message: impl Display) {
    log().info(message);
}

/// Adds a line to the file of `sinew exec`, if there is one.
pub fn record(line: impl Display) {
    let file = std::env::var_os(config::EXEC_REPORT.name)
        .and_then(|path| std::fs::File::options().append(true).open(path).ok());
    file.map(|mut file| file.write_all(format!("{line}\n").as_bytes()));
}

/// Records, once, that this process has turned to another.
pub fn record_use() {
    static USED: Once = Once::new();
    USED.call_once(|| record("used"));
}

fn known_as(alias: &str) -> Option<&'static Setting> {
    config::ALL.iter().copied().find(|setting| setting.aliases.contains(&alias))
}

/// Reads the environment for a library whose variables start with `family`, such as `UCX`. Those of
/// `scope`, such as `UCX_MPI_TLS`, come before the rest.
pub fn read(family: &str, scope: Option<&str>) -> Result<Builder> {
    let (mut builder, prefixes) = (
        Builder::default(),
        scope.map(|scope| [format!("{family}_{scope}_"), format!("{scope}_{family}_")]),
    );
    for (name, value) in std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
    {
        let scoped = prefixes
            .iter()
            .flatten()
            .find_map(|prefix| known_as(&format!("{family}_{}", name.strip_prefix(prefix)?)));
        if let Some(setting) = scoped.filter(|setting| std::env::var_os(setting.name).is_none()) {
            builder = builder.set(setting.name, value);
        } else if name.starts_with(&format!("{family}_"))
            && known_as(&name).is_none()
            && !FOR_LIBUCS.contains(&name.as_str())
            && foreign_rank().unwrap_or(0) == 0
        {
            info(format_args!("{name} has no meaning in Sinew, and is ignored"));
        }
    }
    builder.is_launched().map(|_| builder)
}

/// Gives a setting a value by the name that the other library has for it, if there is such a one.
pub fn modify(builder: &mut Builder, name: &str, value: &str) -> Result<()> {
    if let Some(setting) = known_as(name) {
        let changed = builder.clone().set(setting.name, value);
        *builder = changed.is_launched().map(|_| changed)?;
    } else {
        info(format_args!("{name} has no meaning in Sinew, and is ignored"));
    }
    Ok(())
}

fn open_lanes(context: &WorkerContext) -> Vec<&'static str> {
    let (header, allowed) = (context.own().header, context.settings.lanes());
    let is_open = |lane: &Lane| match lane {
        Lane::Shm | Lane::Tcp | Lane::Udp => allowed.intersects(lane.flags()),
        _ => header.card.lanes.get() & lane.flags().bits() != 0,
    };
    Lane::by_preference(context.address_table().len())
        .into_iter()
        .filter(is_open)
        .map(Lane::name)
        .collect()
}

/// Fails if the settings ask for cards and leave no lane at all. An MPI then uses a layer of its own,
/// where a peer that turns out to be unreachable would stop it.
pub(super) fn need_a_lane(context: &WorkerContext) -> Result<()> {
    let wants_any = |lane: Lane| context.settings.lanes().intersects(lane.flags());
    if open_lanes(context).is_empty() && Lane::by_preference(2).into_iter().any(wants_any) {
        let choice = context.settings.entry(&config::TLS);
        return Err(Error::Connect(format!(
            "{choice} allows no lane that this machine has; `sinew info` lists them"
        )));
    }
    Ok(())
}

/// Says once which lanes this process has.
pub(super) fn introduce(context: &WorkerContext, library: &str) {
    static SAID: Once = Once::new();
    let lanes = open_lanes(context).join(", ");
    SAID.call_once(|| {
        context.log.info(format_args!(
            "Sinew {} stands in for {library}; lanes {lanes}",
            env!("CARGO_PKG_VERSION")
        ))
    });
}
