//! Prints each row as it is measured.

use crate::output::{Format, print};
use sinew_core::Bytes;
use std::io;

pub struct Row {
    pub test: String,
    pub size: usize,
    pub seconds: f64,
    /// The bytes that bandwidth is reckoned on; 0 if it has no meaning.
    pub moved: usize,
    pub route: String,
}

pub struct Printer {
    format: Format,
    started: bool,
}

/// Four significant digits, with no exponent.
pub fn figure(value: f64) -> String {
    format!("{value:.*}", (3.0 - value.log10().floor()).clamp(0.0, 9.0) as usize)
}

impl Printer {
    pub fn new(format: Format) -> Printer {
        Printer { format, started: false }
    }

    pub fn row(&mut self, row: &Row) -> io::Result<()> {
        let Row { test, size, seconds, moved, route } = row;
        let (micros, speed) = (seconds * 1e6, (*moved > 0).then(|| *moved as f64 / seconds / 1e6));
        let first = !std::mem::replace(&mut self.started, true);
        match self.format {
            Format::Tsv => print(format_args!("{test}\t{size}\t{}\tus\n", figure(micros))),
            Format::Json => {
                let object = serde_json::json!({ "test": test, "bytes": size, "value": micros, "unit": "us", "mb_per_s": speed, "protocol": route });
                print(format_args!("{}\n  {object}", if first { "[" } else { "," }))
            }
            Format::Table => {
                let line = |cells: [&str; 5]| {
                    print(format_args!(
                        "{:<16}{:>9}{:>12}{:>10}  {}\n",
                        cells[0], cells[1], cells[2], cells[3], cells[4]
                    ))
                };
                if first {
                    line(["TEST", "SIZE", "TIME (us)", "MB/s", "PROTOCOL"])?;
                }
                line([
                    test,
                    &Bytes(*size as u64).to_string(),
                    &figure(micros),
                    &speed.map_or("-".into(), figure),
                    route,
                ])
            }
        }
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
    assert_eq!(
        [0.012345, 0.5, 12.345678, 98765.4].map(figure),
        ["0.01235", "0.5000", "12.35", "98765"]
    );
}
