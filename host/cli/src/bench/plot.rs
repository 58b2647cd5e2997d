//! `sinew bench --plot`: our run and the others, drawn over the ranges of the protocols.

use super::chart;
use super::memory::Memory;
use super::test::Test;
use crate::failure::{Result, cannot, refuse};
use plotters::prelude::*;
use sinew::Team;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

const PANEL: (u32, u32) = (520, 340);

/// A test's name, the bytes, and the microseconds.
type Point = (String, usize, f64);

pub struct Plot {
    path: PathBuf,
    /// Those with more than one size, and the largest of each.
    tests: Vec<(Test, usize)>,
    /// Each with its name. Ours comes first.
    runs: Vec<(String, Vec<Point>)>,
}

fn parse(line: &str) -> Option<Point> {
    let cells = Vec::from_iter(line.split_whitespace().map(|cell| cell.trim_matches('"')));
    let (&[test, size, time], unit) = cells.split_first_chunk()?;
    let micros: f64 = time.replace(',', ".").parse().ok()?;
    let is_valid =
        micros.is_normal() && micros > 0.0 && unit.first().is_none_or(|&unit| unit == "us");
    is_valid.then_some((test.into(), crate::arguments::size(size).ok()?, micros))
}

/// Reads another run, which must have one of these tests.
fn read(path: &Path, tests: &[&str]) -> Result<Vec<Point>> {
    let (name, mut bytes, mut points) = (path.display(), Vec::new(), Vec::new());
    let read = File::open(path).and_then(|file| file.take(16 << 20).read_to_end(&mut bytes));
    if let Err(error) = read {
        refuse!("--against {name}: {error}");
    }
    let text = sinew_base::settings::decode(&bytes).to_lowercase();
    for (line, number) in text.lines().map(str::trim).zip(1..) {
        let is_heading = points.is_empty() && line.trim_matches('"').starts_with("test");
        match parse(line) {
            _ if line.is_empty() || line.starts_with('#') || is_heading => {}
            Some(point) => points.push(point),
            None => refuse!(
                "--against {name}: line {number} is not a test, bytes, a time and \"us\", as `sinew bench --format tsv` prints them"
            ),
        }
    }
    if !points.iter().any(|(test, ..)| tests.contains(&test.as_str())) {
        let tests = tests.join(" or ");
        refuse!("--against {name}: it has no row of {tests}; name the tests that it has");
    }
    Ok(points)
}

impl Plot {
    /// Refuses now what would otherwise be found only after the measuring.
    pub fn new(path: &Path, against: &[PathBuf], rows: &[(Test, usize)]) -> Result<Plot> {
        if path.extension().is_none_or(|ending| !ending.eq_ignore_ascii_case("svg")) {
            refuse!("--plot {}: the picture is SVG, so its name must end in .svg", path.display());
        }
        let mut tests = Vec::new();
        for rows in rows.chunk_by(|one, next| one.0 == next.0) {
            if rows.len() > 1 && rows[0].0 != Test::Match {
                tests.extend(rows.iter().copied().max_by_key(|&(_, size)| size));
            }
        }
        if tests.is_empty() {
            refuse!("--plot needs a test that moves data, at two sizes or more");
        }
        let names = Vec::from_iter(tests.iter().map(|(test, _)| test.name()));
        let mut runs = vec![("Sinew".into(), Vec::new())];
        for other in against {
            let name = other.file_stem().unwrap_or_default().to_string_lossy();
            runs.push((name.into(), read(other, &names)?));
        }
        let existed = path.exists();
        File::options().append(true).create(true).open(path).map_err(cannot("write", path))?;
        if !existed {
            let _ = fs::remove_file(path);
        }
        Ok(Plot { path: path.into(), tests, runs })
    }

    pub fn add(&mut self, test: Test, size: usize, micros: f64) {
        self.runs[0].1.push((test.name().into(), size, micros));
    }

    /// Each test has a row of two panels.
    pub fn save(self, team: &Team, memory: &mut Memory) -> Result<()> {
        let failed = cannot("write", &self.path);
        let size = (2 * PANEL.0, self.tests.len() as u32 * PANEL.1);
        let whole = SVGBackend::new(&self.path, size).into_drawing_area();
        whole.fill(&WHITE).map_err(failed)?;
        let panels = whole.split_evenly((self.tests.len(), 2));
        for (&(test, most), panels) in self.tests.iter().zip(panels.chunks(2)) {
            let mut bands = Vec::new();
            if test.has_choice() {
                for first in [test.step()].into_iter().chain(test.thresholds(team, most, memory)?) {
                    bands.push((first, test.route(team, first, memory)?));
                }
            }
            let curves = Vec::from_iter(self.runs.iter().map(|(name, points)| {
                let points = points.iter().filter(|point| point.0 == test.name() && point.1 > 0);
                let mut points = Vec::from_iter(points.map(|&(_, size, time)| (size, time)));
                points.sort_by_key(|&(size, _)| size);
                (name.as_str(), points)
            }));
            for (panel, is_time) in panels.iter().zip([true, false]) {
                chart::draw(panel, test.name(), &curves, &bands, is_time).map_err(failed)?;
            }
        }
        whole.present().map_err(failed)
    }
}
