//! Why a command stopped, and the exit code for it.

use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::path::Path;

pub type Result<T = (), E = Failure> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Failed(String),
    /// The reason has been printed already, by this process or by another.
    #[error("exit code {0}")]
    Exit(u8),
    #[error(transparent)]
    Sinew(#[from] sinew::Error),
    #[error("cannot supervise the command: {0}")]
    Supervision(#[from] nix::Error),
    #[error("cannot write the output: {0}")]
    Output(#[from] std::io::Error),
}

/// Returns a [`Failure::Usage`] with a formatted message.
macro_rules! refuse {
    ($($message:tt)*) => { return Err($crate::failure::Failure::Usage(format!($($message)*))) };
}
pub(crate) use refuse;

impl Failure {
    /// Prints it, and returns the exit code.
    pub fn report(self) -> u8 {
        use sinew::Error::{File, Setting};
        let code = match &self {
            // The reader of our output has seen enough.
            Failure::Output(error) if error.kind() == ErrorKind::BrokenPipe => return 0,
            Failure::Exit(code) => return *code,
            Failure::Usage(_) | Failure::Sinew(Setting { .. } | File { .. }) => 2,
            _ => 1,
        };
        say(self);
        code
    }
}

/// Ends as a child process has.
pub fn exit(code: u8) -> Result {
    if code == 0 { Ok(()) } else { Err(Failure::Exit(code)) }
}

pub fn cannot<E: Display>(verb: &str, file: &Path) -> impl Fn(E) -> Failure + Copy {
    move |error| Failure::Failed(format!("cannot {verb} {}: {error}", file.display()))
}

/// Writes a line to standard error in one piece, so that ranks do not interleave.
pub fn say(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("sinew: {message}\n").as_bytes());
}
