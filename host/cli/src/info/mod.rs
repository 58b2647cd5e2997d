//! `sinew info`.

mod schedule;

use crate::failure::Result;
use crate::output::{Format, json, print, render};
use clap::ValueEnum;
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
    let name = |topic: &Topic| format!("{topic:?}").to_lowercase();
    let (all, format) = (Topic::value_variants().iter(), options.format);
    print(match (options.schedule.collective, options.topic) {
        (Some(collective), _) => schedule::describe(&job, collective, &options.schedule, format)?,
        (None, Some(topic)) => render(report(&job, topic), format),
        (None, None) if format == Format::Json => {
            let sections = all.map(|topic| (name(topic), json(&report(&job, *topic))));
            format!("{:#}\n", serde_json::Value::from_iter(sections))
        }
        (None, None) => {
            let section =
                |topic| format!("# {}\n", name(topic)) + &render(report(&job, *topic), format);
            Vec::from_iter(all.map(section)).join("\n")
        }
    })?;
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
