//! `sinew bench --plot`: time and bandwidth by size, over the ranges of the protocols.

use super::Options;
use super::memory::Memory;
use super::rows::Row;
use super::test::Test;
use crate::failure::{Failure, Result};
use plotters::coord::Shift;
use plotters::prelude::*;
use sinew::Team;
use sinew_core::Bytes;
use std::io::Read;
use std::path::{Path, PathBuf};

/// These stay apart for the colour-blind.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 94, 184),
    RGBColor(213, 94, 0),
    RGBColor(0, 138, 100),
    RGBColor(170, 68, 153),
    RGBColor(90, 90, 90),
    RGBColor(200, 150, 0),
];
const SHADES: [RGBColor; 2] = [RGBColor(228, 236, 247), RGBColor(248, 244, 232)];
const PANEL: (u32, u32) = (520, 340);

struct Point {
    test: String,
    size: usize,
    micros: f64,
}

struct Run {
    name: String,
    points: Vec<Point>,
}

/// Where a protocol or algorithm starts, and its name.
type Band = (usize, String);

pub struct Plot {
    path: PathBuf,
    /// Those with more than one size, and the largest of each.
    tests: Vec<(Test, usize)>,
    /// Ours comes first.
    runs: Vec<Run>,
}

fn parse(line: &str) -> Option<Point> {
    let cells = Vec::from_iter(line.split_whitespace().map(|cell| cell.trim_matches('"')));
    let (&[test, size, time], unit) = cells.split_first_chunk()?;
    let micros =
        time.replace(',', ".").parse().ok().filter(|time: &f64| time.is_normal() && *time > 0.0)?;
    let point = Point { test: test.to_lowercase(), size: super::size(size).ok()?, micros };
    unit.first().is_none_or(|unit| unit.eq_ignore_ascii_case("us")).then_some(point)
}

impl Run {
    fn read(path: &Path, tests: &[(Test, usize)]) -> Result<Run> {
        let refuse =
            |problem: String| Failure::Usage(format!("--against {}: {problem}", path.display()));
        let mut bytes = Vec::new();
        let read =
            std::fs::File::open(path).and_then(|file| file.take(16 << 20).read_to_end(&mut bytes));
        read.map_err(|error| refuse(error.to_string()))?;
        let (text, mut points) = (sinew::raw::trial::decode(&bytes), Vec::new());
        for (line, number) in text.lines().map(str::trim).zip(1..) {
            let is_heading =
                points.is_empty() && line.trim_matches('"').to_lowercase().starts_with("test");
            if !(line.is_empty() || line.starts_with('#') || is_heading) {
                let expected = || {
                    refuse(format!(
                        "line {number} is not a test, bytes, a time and \"us\", as `sinew bench --format tsv` prints them"
                    ))
                };
                points.push(parse(line).ok_or_else(expected)?);
            }
        }
        let names = Vec::from_iter(tests.iter().map(|test| test.0.name()));
        if !points.iter().any(|point| names.contains(&point.test)) {
            return Err(refuse(format!(
                "it has no row of {}; name the tests that it has",
                names.join(" or ")
            )));
        }
        Ok(Run { name: path.file_stem().unwrap_or_default().to_string_lossy().into(), points })
    }
}

impl Plot {
    /// Refuses now what would otherwise be found only after the measuring.
    pub fn new(options: &Options, rows: &[(Test, usize)]) -> Result<Option<Plot>> {
        let Some(path) = options.plot.clone() else { return Ok(None) };
        if path.extension().is_none_or(|ending| !ending.eq_ignore_ascii_case("svg")) {
            return Err(Failure::Usage(format!(
                "--plot {}: the picture is SVG, so its name must end in .svg",
                path.display()
            )));
        }
        let each = rows
            .chunk_by(|one, next| one.0 == next.0)
            .filter(|rows| rows.len() > 1 && rows[0].0 != Test::Match);
        let tests =
            Vec::from_iter(each.filter_map(|rows| rows.iter().copied().max_by_key(|row| row.1)));
        if tests.is_empty() {
            return Err(Failure::Usage(
                "--plot needs a test that moves data, at two sizes or more".into(),
            ));
        }
        let others = options.against.iter().map(|path| Run::read(path, &tests));
        let runs = [Ok(Run { name: "Sinew".into(), points: Vec::new() })]
            .into_iter()
            .chain(others)
            .collect::<Result<_>>()?;
        let (plot, existed) =
            (Plot { path, tests, runs }, options.plot.as_deref().is_some_and(Path::exists));
        std::fs::File::options()
            .append(true)
            .create(true)
            .open(&plot.path)
            .map_err(|error| plot.failed(error))?;
        if !existed {
            let _ = std::fs::remove_file(&plot.path);
        }
        Ok(Some(plot))
    }

    fn failed(&self, error: impl std::fmt::Display) -> Failure {
        Failure::Failed(format!("cannot write {}: {error}", self.path.display()))
    }

    pub fn add(&mut self, row: &Row) {
        self.runs[0].points.push(Point {
            test: row.test.clone(),
            size: row.size,
            micros: row.seconds * 1e6,
        });
    }

    /// Each test has a row of two panels.
    pub fn save(self, team: &Team, memory: &mut Memory) -> Result<()> {
        let mut svg = String::new();
        let size = (2 * PANEL.0, self.tests.len() as u32 * PANEL.1);
        let whole = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        whole.fill(&WHITE).map_err(|error| self.failed(error))?;
        for (&(test, most), panels) in
            self.tests.iter().zip(whole.split_evenly((self.tests.len(), 2)).chunks(2))
        {
            let mut bands = Vec::new();
            if test.is_messages() || test.collective().is_some() {
                for first in [test.step()].into_iter().chain(test.thresholds(team, most, memory)?) {
                    bands.push((first, test.route(team, first, memory)?));
                }
            }
            for (panel, is_time) in panels.iter().zip([true, false]) {
                self.draw(panel, &test.name(), &bands, is_time)
                    .map_err(|error| self.failed(error))?;
            }
        }
        whole.present().map_err(|error| self.failed(error))?;
        drop(whole);
        std::fs::write(&self.path, svg).map_err(|error| self.failed(error))
    }

    /// Sizes are drawn as powers of two, and times as powers of ten.
    fn draw(
        &self,
        panel: &DrawingArea<SVGBackend<'_>, Shift>,
        test: &str,
        bands: &[Band],
        is_time: bool,
    ) -> Result<(), Box<dyn std::error::Error>> {
        let line = |run: &Run| {
            let points = run.points.iter().filter(|point| point.test == test && point.size > 0);
            let height = |point: &Point| {
                if is_time { point.micros } else { point.size as f64 / point.micros / 1e3 }
            };
            let mut line =
                Vec::from_iter(points.map(|point| ((point.size as f64).log2(), height(point))));
            line.sort_by(|one, other| one.0.total_cmp(&other.0));
            Vec::from_iter(line.into_iter().map(|(x, y)| (x, if is_time { y.log10() } else { y })))
        };
        let lines = Vec::from_iter(self.runs.iter().map(line));
        let span =
            |pick: fn(&(f64, f64)) -> f64| {
                lines.iter().flatten().map(pick).fold((f64::MAX, f64::MIN), |(low, high), value| {
                    (low.min(value), high.max(value))
                })
            };
        let ((left, right), (low, high)) = (span(|point| point.0), span(|point| point.1));
        if left > right {
            return Ok(());
        }
        let (left, right) = (left.floor(), right.ceil().max(left.floor() + 1.0));
        let (low, high) =
            if is_time { (low.floor(), (high + 0.1).ceil()) } else { (0.0, high * 1.1) };
        let title = format!(
            "{test}: {}",
            if is_time {
                "time in µs (lower is better)"
            } else {
                "bandwidth in GB/s (higher is better)"
            }
        );
        let mut chart = ChartBuilder::on(panel)
            .caption(title, ("sans-serif", 18))
            .margin(14)
            .x_label_area_size(40)
            .y_label_area_size(44)
            .build_cartesian_2d(left..right, low..high)?;
        let edge = |band: Option<&Band>| {
            band.map_or(right, |band| (band.0 as f64).log2().clamp(left, right))
        };
        // One that is too narrow to see would leave its neighbours with one shade.
        let visible = (bands.iter().enumerate())
            .map(|(at, band)| (edge(Some(band)), edge(bands.get(at + 1)), &band.1))
            .filter(|(from, to, _)| to - from > (right - left) / 200.0);
        for ((from, to, _), shade) in visible.clone().zip(SHADES.iter().cycle()) {
            chart.draw_series([Rectangle::new([(from, low), (to, high)], shade.filled())])?;
        }
        let whole = |value: f64| (value - value.round()).abs() < 1e-6;
        let size_label = |x: &f64| {
            if whole(*x) { Bytes(x.exp2().round() as u64).to_string() } else { String::new() }
        };
        let height_label = |y: &f64| match is_time {
            true if whole(*y) => format!("{}", 10f32.powi(y.round() as i32)),
            true => String::new(),
            false => format!("{}", *y as f32),
        };
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0)
            .bold_line_style(BLACK.mix(0.08))
            .label_style(("sans-serif", 14))
            .x_desc("bytes");
        mesh.x_labels(12)
            .y_labels(7)
            .x_label_formatter(&size_label)
            .y_label_formatter(&height_label)
            .draw()?;
        let upright = ("sans-serif", 13)
            .into_font()
            .transform(FontTransform::Rotate90)
            .color(&RGBColor(90, 90, 90));
        for (from, to, name) in visible {
            let name =
                EmptyElement::at((from, high)) + Text::new(name.clone(), (13, 4), upright.clone());
            chart.draw_series((to - from > (right - left) / 40.0).then_some(name))?;
        }
        for ((run, line), colour) in self.runs.iter().zip(lines).zip(COLOURS.into_iter().cycle()) {
            if !line.is_empty() {
                let drawn = chart.draw_series(
                    LineSeries::new(line, colour.filled().stroke_width(2)).point_size(2),
                )?;
                drawn.label(&run.name).legend(move |(x, y)| {
                    PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(2))
                });
            }
        }
        if is_time {
            let mut legend = chart.configure_series_labels();
            legend
                .position(SeriesLabelPosition::LowerRight)
                .background_style(WHITE.mix(0.85))
                .label_font(("sans-serif", 14))
                .draw()?;
        }
        Ok(())
    }
}
