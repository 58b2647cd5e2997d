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

/// Returns a [`Failure::Usage`] with a formatted message.
macro_rules! refuse {
    ($($message:tt)*) => { return Err($crate::failure::Failure::Usage(format!($($message)*))) };
}
pub(crate) use refuse;

impl Failure {
    pub fn report(self) -> ExitCode {
        use sinew::Error::{File, Setting};
        let code = match &self {
            // The reader of our output has seen enough.
            Failure::Output(error) if error.kind() == ErrorKind::BrokenPipe => return 0.into(),
            Failure::Reported => return ExitCode::FAILURE,
            Failure::Usage(_) | Failure::Sinew(Setting { .. } | File { .. }) => 2,
            _ => 1,
        };
        say(self);
        code.into()
    }
}

/// Writes a line to standard error in one piece, so that ranks do not interleave.
pub fn say(message: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("sinew: {message}\n").as_bytes());
}
