//! `sinew info`.

mod schedule;
mod topology;

use crate::arguments::named;
use crate::exec::describe;
use crate::failure::Result;
use crate::output::{Format, json, print, render};
use clap::builder::PossibleValue;
use sinew::Job;
use sinew::Topic::{self, *};
use topology::Picture;

/// Show what was found, what was chosen, and why
#[derive(clap::Args)]
pub struct Options {
    /// What to show [default: all but `measured`]
    #[arg(ignore_case = true, value_parser = named(&TOPICS, |it| PossibleValue::new(it.0).help(it.1)))]
    topic: Option<Section>,
    /// How to print it
    #[arg(long, default_value = "table", ignore_case = true)]
    format: Format,
    #[command(flatten)]
    schedule: schedule::Options,
}

/// A name, what it shows, and the library's topic if it is one of those.
type Section = (&'static str, &'static str, Option<Topic>);

const TOPICS: [Section; 10] = [
    ("devices", "The lanes, and what each can do here", Some(Devices)),
    ("topology", "The sockets, NUMA domains and caches, and where each rank is", Some(Topology)),
    ("config", "Every setting, its value, and where that came from", Some(Config)),
    ("protocols", "The protocol for each range of message sizes", Some(Protocols)),
    ("collectives", "The algorithm for each collective and range of sizes", Some(Collectives)),
    ("algorithms", "Every algorithm of every collective", Some(Algorithms)),
    ("counters", "What each lane and peer has carried so far", Some(Counters)),
    ("profile", "What `sinew tune` has found for this hardware", Some(Profile)),
    ("mpi", "What `sinew exec` loads and sets", None),
    ("measured", "What two ranks time and choose, in a second of traffic", Some(Measured)),
];

pub fn main(Options { topic, format, schedule }: Options) -> Result {
    if let Some((.., Some(Measured))) = topic {
        return crate::bench::measured::main(format);
    }
    // The last takes a job, so it is shown only when it is asked for.
    let [sections @ .., _] = TOPICS;
    // Under a launcher it describes the real job. The table is ours to print, and only once.
    let job = match topic {
        Some((.., Some(Protocols))) => Job::builder().set("PROTO_INFO", "n").join()?,
        _ => Job::join()?,
    };
    // Only this topic talks to the others. The rest must work when they cannot be reached.
    let ranks = match topic {
        Some((.., Some(Topology))) => topology::gather(&job.world(), job.report(Topology))?,
        _ => job.report(Topology),
    };
    if job.world().rank() != 0 {
        return Ok(());
    }
    let picture = Picture::new(ranks);
    let report = |topic| match topic {
        Some(Topology) => picture.report(),
        Some(topic) => job.report(topic),
        None => describe(),
    };
    let show = |topic| match (topic, format) {
        (Some(Topology), Format::Table) => picture.draw(),
        _ => render(report(topic), format),
    };
    Ok(print(match (schedule.collective, topic) {
        (Some(collective), _) => schedule::describe(collective, &schedule, format)?,
        (None, Some((.., topic))) => show(topic),
        (None, None) if format == Format::Json => {
            let sections = sections.map(|(name, _, topic)| (name, json(&report(topic))));
            format!("{:#}\n", serde_json::Value::from_iter(sections))
        }
        (None, None) => {
            let text = |(name, _, topic)| format!("# {name}\n{}", show(topic));
            sections.map(text).join("\n")
        }
    })?)
}
