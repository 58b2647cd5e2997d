//! The tables that `sinew info` prints.

use std::fmt;

/// A table of text. It displays with its columns aligned.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The name of each column.
    pub columns: Vec<&'static str>,
    /// One cell for each column.
    pub rows: Vec<Vec<String>>,
}

impl Report {
    /// A table of one's own.
    pub fn new(columns: &[&'static str], rows: Vec<Vec<String>>) -> Report {
        Report { columns: columns.into(), rows }
    }

    #[doc(hidden)]
    pub fn add(&mut self, cells: &[&dyn fmt::Display]) {
        self.rows.push(cells.iter().map(|cell| cell.to_string()).collect());
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let header: Vec<String> = self.columns.iter().map(|name| name.to_uppercase()).collect();
        let lines = || [&header].into_iter().chain(&self.rows);
        let width = |column: usize| {
            lines().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max()
        };
        let widths: Vec<_> = (0..header.len()).filter_map(width).collect();
        for row in lines() {
            let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
            writeln!(f, "{}", cells.collect::<String>().trim_end())?;
        }
        Ok(())
    }
}
