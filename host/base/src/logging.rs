//! The log. Sinew installs no global logger: lines go where the settings say, or, if those say
//! nothing and the application has a logger of the `log` crate, to that.

use crate::Result;
use crate::settings::Settings;
use crate::sys::machine::host_name;
use log::Level;
use sinew_core::config;
use std::fmt::Display;
use std::fs::File;
use std::io::Write;

enum Sink {
    Stderr,
    Stdout,
    File(File),
    Facade,
}

pub struct Log {
    /// As [`config::level`] gives it.
    level: usize,
    sink: Sink,
    origin: String,
}

impl Log {
    pub fn open(settings: &Settings) -> Result<Log> {
        let unset = !settings.entry(&config::LOG_LEVEL).is_given();
        let sink = match settings.text(&config::LOG_FILE) {
            None if unset && log::max_level() != log::LevelFilter::Off => Sink::Facade,
            None => Sink::Stderr,
            Some(name) if name.eq_ignore_ascii_case("stderr") => Sink::Stderr,
            Some(name) if name.eq_ignore_ascii_case("stdout") => Sink::Stdout,
            Some(name) => {
                let process = std::process::id().to_string();
                let path = name.replace("%h", &host_name()).replace("%p", &process);
                let file = File::options().create(true).append(true).open(&path);
                Sink::File(file.map_err(|error| {
                    settings.entry(&config::LOG_FILE).refuse(format!("cannot open {path}: {error}"))
                })?)
            }
        };
        let level = config::level(&settings.entry(&config::LOG_LEVEL).text).unwrap_or_default();
        Ok(Log { level, sink, ..Log::plain() })
    }

    /// Warnings to the standard error.
    pub fn plain() -> Log {
        let origin = format!("{}:{}", host_name(), std::process::id());
        Log { level: Level::Warn as usize, sink: Sink::Stderr, origin }
    }

    pub fn set_rank(&mut self, rank: u32) {
        self.origin = format!("{} rank {rank}", self.origin);
    }

    pub fn warn(&self, message: impl Display) {
        self.line(Level::Warn, &message);
    }

    pub fn info(&self, message: impl Display) {
        self.line(Level::Info, &message);
    }

    pub fn debug(&self, message: impl Display) {
        self.line(Level::Debug, &message);
    }

    /// A line that the user asked to see, whatever the level.
    pub fn tell(&self, message: impl Display) {
        self.print(format_args!("[sinew {}] {message}\n", self.origin));
    }

    fn line(&self, level: Level, message: &dyn Display) {
        if let Sink::Facade = self.sink {
            // It is the application's code, and may run while buffers are lent.
            crate::contained(|| log::log!(target: "sinew", level, "{message}"));
        } else if level as usize <= self.level {
            self.tell(format_args!("{level} {message}"));
        }
    }

    /// Writes what the user asked to see, whatever the level. One write, so ranks do not interleave.
    pub fn print(&self, text: impl Display) {
        let text = text.to_string();
        // A log that cannot be written must not fail the job.
        let _ = match &self.sink {
            Sink::Stderr | Sink::Facade => std::io::stderr().write_all(text.as_bytes()),
            Sink::Stdout => std::io::stdout().write_all(text.as_bytes()),
            Sink::File(file) => { file }.write_all(text.as_bytes()),
        };
    }
}
