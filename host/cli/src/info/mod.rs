//! `sinew info`.

mod schedule;

use crate::failure::Result;
use crate::output::{Format, json, print, render};
use clap::ValueEnum;
use serde_json::{Map, Value};
use sinew::{Job, Report};
use std::process::ExitCode;

/// Show what was found, what was chosen, and why
#[derive(clap::Args)]
pub struct Options {
    /// What to show [default: everything]
    #[arg(ignore_case = true)]
    topic: Option<Topic>,
    #[arg(long, default_value = "table", ignore_case = true)]
    /// How to print it
    format: Format,
    #[command(flatten)]
    schedule: schedule::Options,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Topic {
    /// The lanes, and what each can do here
    Devices,
    /// Every setting, its value, and where that came from
    Config,
    /// The protocol for each range of message sizes
    Protocols,
    /// The algorithm for each collective and range of sizes
    Collectives,
    /// Every algorithm of every collective
    Algorithms,
    /// What each lane and peer has carried so far
    Counters,
    /// What `sinew tune` has found for this hardware
    Profile,
    /// What `sinew exec` loads and sets
    Mpi,
}

pub fn main(options: &Options) -> Result<ExitCode> {
    // Under a launcher it describes the real job. The table is ours to print, and only once.
    let job = Job::builder().set("PROTO_INFO", "n");
    let job = if options.topic == Some(Topic::Protocols) { job } else { Job::builder() }.join()?;
    if job.world().rank() != 0 {
        return Ok(ExitCode::SUCCESS);
    }
    if let Some(text) = schedule::describe(&job, &options.schedule, options.format)? {
        return Ok(print(text).map(|()| ExitCode::SUCCESS)?);
    }
    let topics = options.topic.as_ref().map_or(Topic::value_variants(), std::slice::from_ref);
    let reports =
        topics.iter().map(|&topic| (format!("{topic:?}").to_lowercase(), report(&job, topic)));
    let titled = options.topic.is_none();
    let text = match options.format {
        Format::Json => {
            let mut all: Map<_, _> = reports.map(|(name, report)| (name, json(&report))).collect();
            let value = if titled {
                Value::Object(all)
            } else {
                all.values_mut().next().map(Value::take).unwrap_or_default()
            };
            format!("{value:#}\n")
        }
        format => {
            let sections = reports.map(|(name, report)| {
                let title = if titled { format!("# {name}\n") } else { String::new() };
                title + &render(report, format)
            });
            sections.collect::<Vec<_>>().join("\n")
        }
    };
    print(text)?;
    Ok(ExitCode::SUCCESS)
}

fn report(job: &Job, topic: Topic) -> Report {
    job.report(match topic {
        Topic::Devices => sinew::Topic::Devices,
        Topic::Config => sinew::Topic::Config,
        Topic::Protocols => sinew::Topic::Protocols,
        Topic::Collectives => sinew::Topic::Collectives,
        Topic::Algorithms => sinew::Topic::Algorithms,
        Topic::Counters => sinew::Topic::Counters,
        Topic::Profile => sinew::Topic::Profile,
        Topic::Mpi => return crate::exec::describe(),
    })
}
