//! `sinew sim algorithms`: each collective's default choice against all the others.

use super::micros;
use crate::arguments::or_all;
use crate::failure::{Failure, Result};
use crate::output::{Format, Printer};
use serde_json::{Value, json};
use sinew_core::Bytes;
use sinew_core::coll::{Collective, Provider};
use sinew_core::select::Choice;
use sinew_sim::Options;

/// How much slower than the best a default may be.
const BOUND: f64 = 1.15;
/// The longest vector or buffer of blocks, when no size is given.
const LONGEST: u32 = 2 << 20;

fn name(choice: &Choice) -> String {
    let radix = choice.algorithm.has_radix().then(|| format!("/{}", choice.radix));
    format!("{}{}", choice.algorithm.name(), radix.unwrap_or_default())
}

/// By default powers of two, for the vector or for each block.
fn sizes(collective: Collective, options: &Options) -> Vec<usize> {
    let blocks = if collective.gathers() || collective.scatters() { options.ranks } else { 1 };
    match options.size {
        _ if !collective.has_data() => vec![0],
        Some(size) => vec![size],
        None => (3..=(LONGEST / blocks).max(8).ilog2()).map(|bits| 1 << bits).collect(),
    }
}

pub fn run(options: &Options, collectives: &[Collective], format: Format) -> Result {
    let usual = Vec::from_iter(Collective::ALL.iter().copied().filter(|collective| {
        let p2p = collective.algorithms().iter().filter(|one| one.provider() == Provider::P2p);
        p2p.count() > 1 || !collective.has_data()
    }));
    let line = |[collective, size, default, time, best, least, ratio]: [&str; 7]| match format {
        Format::Tsv => [collective, size, default, time, best, least, ratio].join("\t") + "\n",
        _ => format!(
            "{collective:<16}{size:>6}  {default:<20}{time:>10}  {best:<20}{least:>10}{ratio:>7}\n"
        ),
    };
    let heading = line(["collective", "size", "default", "us", "best", "us", "ratio"]);
    let (mut printer, mut misses) = (Printer::new(format), 0);
    for &collective in or_all(collectives, &usual) {
        for size in sizes(collective, options) {
            let title = collective.name();
            let Some(times) = sinew_sim::compare(options, collective, size) else {
                let problem = format!("{title} of {size} bytes did not finish on this network");
                return Err(Failure::Failed(problem));
            };
            let fastest = times.iter().min_by_key(|timed| timed.1).unwrap_or(&times[0]);
            let ratio = times[0].1.0 as f64 / fastest.1.0.max(1) as f64;
            misses += usize::from(ratio > BOUND);
            let [default, best] = [&times[0], fastest].map(|timed| name(&timed.0));
            if format == Format::Json {
                let all = Value::from_iter(times.iter().map(|one| (name(&one.0), micros(one.1))));
                printer.object(json!({ "collective": title, "bytes": size, "default": default, "best": best, "ratio": ratio, "us": all }))?;
                continue;
            }
            let [time, least] = [&times[0], fastest].map(|timed| format!("{:.1}", micros(timed.1)));
            let (size, ratio) = (Bytes(size as u64).to_string(), format!("{ratio:.2}"));
            printer.row(&heading, line([title, &size, &default, &time, &best, &least, &ratio]))?;
        }
    }
    let problem =
        format!("the default takes over {BOUND} times as long as the best in {misses} rows");
    if misses == 0 { Ok(()) } else { Err(Failure::Failed(problem)) }
}
