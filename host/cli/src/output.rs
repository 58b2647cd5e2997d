//! The forms that results are printed in.

use std::io::{self, Write};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Aligned columns, for people
    #[default]
    Table,
    /// Tab-separated rows
    Tsv,
    /// One array of objects
    Json,
}

/// Prints at once. Unlike `print!`, it does not panic when the reader has gone.
pub fn print(text: impl std::fmt::Display) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text.to_string().as_bytes())?;
    out.flush()
}
