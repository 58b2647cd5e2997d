//! The forms that results are printed in.

use serde_json::{Map, Value};
use sinew::Report;
use std::io::{self, Write};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Aligned columns, for people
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

/// Four significant digits, with no exponent.
pub fn figure(value: f64) -> String {
    format!("{value:.*}", (3.0 - value.log10().floor()).clamp(0.0, 9.0) as usize)
}

pub fn render(mut report: Report, format: Format) -> String {
    match format {
        Format::Json => format!("{:#}\n", json(&report)),
        Format::Tsv => {
            tsv(&report.columns) + &String::from_iter(report.rows.iter().map(|row| tsv(row)))
        }
        // A last column of help is too wide for a terminal, so it goes under its row.
        Format::Table if report.columns.last() == Some(&"help") => {
            report.columns.pop();
            let help = report.rows.iter_mut().filter_map(Vec::pop);
            let mut below = vec![String::new()];
            below.extend(help.map(|help| format!("    {help}\n")));
            let table = report.to_string();
            table.lines().zip(below).map(|(row, help)| format!("{row}\n{help}")).collect()
        }
        Format::Table => report.to_string(),
    }
}

fn tsv(cells: &[impl AsRef<str>]) -> String {
    let cells = cells.iter().map(|cell| cell.as_ref().replace(['\t', '\n'], " "));
    Vec::from_iter(cells).join("\t") + "\n"
}

pub fn json(report: &Report) -> Value {
    let names = || report.columns.iter().map(|name| name.to_string());
    let object =
        |row: &Vec<String>| Map::from_iter(names().zip(row.iter().cloned().map(Value::from)));
    report.rows.iter().map(object).collect()
}

/// Prints each row of a long run as soon as it is known.
pub struct Printer {
    pub format: Format,
    started: bool,
}

impl Printer {
    pub fn new(format: Format) -> Printer {
        Printer { format, started: false }
    }

    /// Prints the heading too, before the first row.
    pub fn row(&mut self, heading: &str, row: String) -> io::Result<()> {
        let heading = if std::mem::replace(&mut self.started, true) { "" } else { heading };
        print(format_args!("{heading}{row}"))
    }

    pub fn object(&mut self, object: Value) -> io::Result<()> {
        self.row("[", format!("{}\n  {object}", if self.started { "," } else { "" }))
    }
}

impl Drop for Printer {
    /// Closes the array, so that the rows before a failure are still valid JSON.
    fn drop(&mut self) {
        if self.format == Format::Json {
            let _ = print(if self.started { "\n]\n" } else { "[]\n" });
        }
    }
}

#[test]
fn figures_have_four_significant_digits() {
    let figures = [0.012345, 0.5, 12.345678, 98765.4].map(figure);
    assert_eq!(figures, ["0.01235", "0.5000", "12.35", "98765"]);
}
