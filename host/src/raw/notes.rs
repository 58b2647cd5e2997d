//! What a stand-in says, whether or not it has a worker.

pub use crate::launch::foreign_rank as rank;

use crate::logging::Log;
use crate::settings::Settings;
use crate::transport::WorkerContext;
use crate::{Error, Result};
use sinew_core::config;
use sinew_core::route::Lane;
use std::fmt::Display;
use std::io::Write;
use std::sync::{Once, OnceLock};

/// With settings that do not parse it still writes, so as to say so.
fn log() -> &'static Log {
    static LOG: OnceLock<Log> = OnceLock::new();
    LOG.get_or_init(|| {
        let log = Settings::load(&[]).and_then(|settings| Log::open(&settings));
        let mut log = log.unwrap_or_else(|_| Log::plain());
        if let Some(rank) = rank() {
            log.set_rank(rank);
        }
        log
    })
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
    let Some(path) = std::env::var_os(config::EXEC_REPORT.name) else { return };
    let file = std::fs::File::options().append(true).open(path);
    let _ = file.and_then(|mut file| file.write_all(format!("{line}\n").as_bytes()));
}

/// Records, once, that this process has turned to another.
pub fn record_use() {
    static USED: Once = Once::new();
    USED.call_once(|| record("used"));
}

fn open_lanes(context: &WorkerContext) -> Vec<&'static str> {
    let (header, allowed) = (context.own().header, context.settings.lanes());
    let is_open = |lane: &Lane| match lane {
        Lane::Shm | Lane::Tcp | Lane::Udp => allowed.intersects(lane.flags()),
        _ => header.card.lanes.get() & lane.flags().bits() != 0,
    };
    let lanes = Lane::by_preference(context.address_table().len()).into_iter();
    lanes.filter(is_open).map(Lane::name).collect()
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
    let (version, lanes) = (env!("CARGO_PKG_VERSION"), open_lanes(context).join(", "));
    let line = format!("Sinew {version} stands in for {library}; lanes {lanes}");
    SAID.call_once(|| context.log.info(line));
}
