//! Why a command stopped, and the exit code for it.

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Failed(String),
    #[error("another rank has said why")]
    Reported,
    #[error(transparent)]
    Sinew(#[from] sinew::Error),
    #[error("cannot write the output: {0}")]
    Output(#[from] std::io::Error),
}

impl Failure {
    /// Whether all that happened is that the reader of our output has seen enough.
    pub fn is_closed_pipe(&self) -> bool {
        matches!(self, Failure::Output(error) if error.kind() == ErrorKind::BrokenPipe)
    }

    pub fn report(self) -> ExitCode {
        if self.is_closed_pipe() {
            return ExitCode::SUCCESS;
        }
        if !matches!(self, Failure::Reported) {
            say(&self);
        }
        let usage = matches!(
            self,
            Failure::Usage(_)
                | Failure::Sinew(sinew::Error::Setting { .. } | sinew::Error::File { .. })
        );
        ExitCode::from(if usage { 2 } else { 1 })
    }
}

/// Writes a line to standard error in one piece, so that ranks do not interleave.
pub fn say(message: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("sinew: {message}\n").as_bytes());
}
