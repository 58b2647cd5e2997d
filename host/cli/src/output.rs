//! The forms that results are printed in.

use serde_json::{Map, Value};
use sinew::Report;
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

/// A report in a format.
pub fn render(report: Report, format: Format) -> String {
    match format {
        Format::Table => table(report),
        Format::Tsv => tsv(&report),
        Format::Json => format!("{:#}\n", json(&report)),
    }
}

/// A last column of help is too wide for a terminal, so it goes under its row.
fn table(mut report: Report) -> String {
    if report.columns.last() != Some(&"help") {
        return report.to_string();
    }
    report.columns.pop();
    let help: Vec<_> =
        report.rows.iter_mut().filter_map(Vec::pop).map(|help| format!("    {help}\n")).collect();
    let below = [String::new()].into_iter().chain(help);
    report.to_string().lines().zip(below).map(|(row, help)| format!("{row}\n{help}")).collect()
}

fn tsv(report: &Report) -> String {
    let line = |row: &Vec<String>| {
        row.iter().map(|cell| cell.replace(['\t', '\n'], " ")).collect::<Vec<_>>().join("\t")
    };
    [report.columns.join("\t")]
        .into_iter()
        .chain(report.rows.iter().map(line))
        .map(|line| line + "\n")
        .collect()
}

pub fn json(report: &Report) -> Value {
    let object = |row: &Vec<String>| -> Map<_, _> {
        report
            .columns
            .iter()
            .zip(row)
            .map(|(&name, cell)| (name.to_owned(), cell.as_str().into()))
            .collect()
    };
    report.rows.iter().map(object).collect()
}
