//! Draws one panel of a plot: time or bandwidth by size, over shaded ranges of sizes.

use plotters::coord::Shift;
use plotters::prelude::*;
use sinew_core::Bytes;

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
const FONT: &str = "sans-serif";

/// A run's name, and its bytes and microseconds in order of size.
type Curve<'a> = (&'a str, Vec<(usize, f64)>);

/// Sizes are drawn as powers of two, and times as powers of ten. A band is the size at which a
/// protocol or algorithm starts, and its name.
pub fn draw(
    panel: &DrawingArea<SVGBackend<'_>, Shift>,
    test: &str,
    curves: &[Curve],
    bands: &[(usize, String)],
    is_time: bool,
) -> Result<(), DrawingAreaErrorKind<std::io::Error>> {
    let place = |&(size, micros): &(usize, f64)| {
        ((size as f64).log2(), if is_time { micros.log10() } else { size as f64 / micros / 1e3 })
    };
    let (mut left, mut right, mut low, mut high) = (f64::MAX, f64::MIN, f64::MAX, f64::MIN);
    for (x, y) in curves.iter().flat_map(|(_, points)| points).map(place) {
        (left, right) = (left.min(x.floor()), right.max(x.ceil()));
        (low, high) = (low.min(y), high.max(y));
    }
    if left > right {
        return Ok(());
    }
    let right = right.max(left + 1.0);
    let (title, low, high) = match is_time {
        true => ("time in µs (lower is better)", low.floor(), (high + 0.1).ceil()),
        false => ("bandwidth in GB/s (higher is better)", 0.0, high * 1.1),
    };
    let mut chart = ChartBuilder::on(panel);
    chart.caption(format!("{test}: {title}"), (FONT, 18)).margin(14);
    chart.x_label_area_size(40).y_label_area_size(44);
    let mut chart = chart.build_cartesian_2d(left..right, low..high)?;

    let edge = |at| {
        bands.get(at).map_or(right, |band: &(usize, _)| (band.0 as f64).log2().clamp(left, right))
    };
    let bands = (0..bands.len()).map(|at| (edge(at), edge(at + 1), bands[at].1.as_str()));
    // One that is too narrow to see would leave its neighbours with one shade.
    let visible = bands.filter(|(from, to, _)| to - from > (right - left) / 200.0);
    for ((from, to, _), shade) in visible.clone().zip(SHADES.iter().cycle()) {
        chart.draw_series([Rectangle::new([(from, low), (to, high)], shade.filled())])?;
    }
    let is_whole = |value: f64| (value - value.round()).abs() < 1e-6;
    let size_label = |&x: &f64| match is_whole(x) {
        true => Bytes(x.exp2().round() as u64).to_string(),
        false => String::new(),
    };
    let height_label = |&y: &f64| match is_time {
        true if is_whole(y) => 10f32.powi(y.round() as i32).to_string(),
        true => String::new(),
        false => (y as f32).to_string(),
    };
    let mut mesh = chart.configure_mesh();
    mesh.max_light_lines(0).bold_line_style(BLACK.mix(0.08)).label_style((FONT, 14));
    mesh.x_desc("bytes").x_labels(12).x_label_formatter(&size_label);
    mesh.y_labels(7).y_label_formatter(&height_label).draw()?;
    let upright = (FONT, 13).into_font().transform(FontTransform::Rotate90).color(&COLOURS[4]);
    for (from, _, name) in visible.filter(|(from, to, _)| to - from > (right - left) / 40.0) {
        let text = Text::new(name.to_owned(), (13, 4), upright.clone());
        chart.draw_series([EmptyElement::at((from, high)) + text])?;
    }

    for ((name, points), colour) in curves.iter().zip(COLOURS.iter().cycle()) {
        if !points.is_empty() {
            let line = LineSeries::new(points.iter().map(place), colour.filled().stroke_width(2));
            let key = move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(2));
            chart.draw_series(line.point_size(2))?.label(*name).legend(key);
        }
    }
    if is_time {
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::LowerRight).background_style(WHITE.mix(0.85));
        legend.label_font((FONT, 14)).draw()?;
    }
    Ok(())
}
