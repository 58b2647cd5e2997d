//! `sinew sim algorithms`: each collective's default choice against all the others.

use crate::failure::{Failure, Result};
use crate::output::{Format, print};
use serde_json::json;
use sinew_core::coll::select::Choice;
use sinew_core::coll::{Collective, Provider};
use sinew_core::{Bytes, Nanos};
use sinew_sim::Network;
use std::process::ExitCode;

/// How much slower than the best a default may be.
const BOUND: f64 = 1.15;
/// The longest vector or buffer of blocks, when no size is given.
const LONGEST: usize = 2 << 20;

fn name(choice: &Choice) -> String {
    let radix = choice.algorithm.has_radix().then(|| format!("/{}", choice.radix));
    format!("{}{}", choice.algorithm.name(), radix.unwrap_or_default())
}

/// Powers of two, for the vector or for each block.
fn sizes(collective: Collective, ranks: u32) -> Vec<usize> {
    let blocks = if collective.gathers() || collective.scatters() { ranks as usize } else { 1 };
    let longest = if collective.has_data() { (LONGEST / blocks).max(8) } else { return vec![0] };
    std::iter::successors(Some(8), |size| Some(size * 2))
        .take_while(|&size| size <= longest)
        .collect()
}

pub fn run(
    collectives: &[Collective],
    ranks: u32,
    size: Option<usize>,
    network: &Network,
    format: Format,
) -> Result<ExitCode> {
    let has_choice = |collective: &Collective| {
        collective.algorithms().iter().filter(|known| known.provider() == Provider::P2p).count() > 1
    };
    let usual: Vec<_> = Collective::ALL
        .iter()
        .copied()
        .filter(|collective| has_choice(collective) || !collective.has_data())
        .collect();
    let (mut rows, mut misses) = (Vec::new(), 0);
    let line = |[collective, size, default, time, best, least, ratio]: [&str; 7]| match format {
        Format::Table => format!(
            "{collective:<16}{size:>6}  {default:<20}{time:>10}  {best:<20}{least:>10}{ratio:>7}\n"
        ),
        Format::Tsv => [collective, size, default, time, best, least, ratio].join("\t") + "\n",
        Format::Json => String::new(),
    };
    print(line(["collective", "size", "default", "us", "best", "us", "ratio"]))?;
    for &collective in if collectives.is_empty() { &usual } else { collectives } {
        for size in size
            .filter(|_| collective.has_data())
            .map_or_else(|| sizes(collective, ranks), |size| vec![size])
        {
            let failed = || {
                Failure::Failed(format!(
                    "{} of {size} bytes did not finish on this network",
                    collective.name()
                ))
            };
            let times =
                sinew_sim::compare(collective, ranks, size, network).ok_or_else(failed)?.times;
            let (default, best) =
                (times[0], times.iter().copied().min_by_key(|timed| timed.1).ok_or_else(failed)?);
            let (ratio, micros) =
                (default.1.0 as f64 / best.1.0.max(1) as f64, |time: Nanos| time.0 as f64 / 1e3);
            misses += usize::from(ratio > BOUND);
            let [time, least] = [default.1, best.1].map(|time| format!("{:.1}", micros(time)));
            print(line([
                collective.name(),
                &Bytes(size as u64).to_string(),
                &name(&default.0),
                &time,
                &name(&best.0),
                &least,
                &format!("{ratio:.2}"),
            ]))?;
            let all: serde_json::Map<_, _> =
                times.iter().map(|(choice, time)| (name(choice), micros(*time).into())).collect();
            rows.push(json!({ "collective": collective.name(), "bytes": size, "default": name(&default.0), "best": name(&best.0), "ratio": ratio, "us": all }));
        }
    }
    if format == Format::Json {
        print(format!("{:#}\n", serde_json::Value::from(rows)))?;
    }
    match misses {
        0 => Ok(ExitCode::SUCCESS),
        _ => Err(Failure::Failed(format!(
            "the default takes over {BOUND} times as long as the best in {misses} rows"
        ))),
    }
}
