//! What a stand-in logs, and tells `sinew exec`, whether or not it has a worker.

pub use crate::environment::foreign_rank as rank;

use sinew_base::logging::Log;
use sinew_base::settings::Settings;
use sinew_core::config;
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
