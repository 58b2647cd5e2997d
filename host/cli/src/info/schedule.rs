//! `sinew info collectives --schedule`: a multicast, step by step.

use crate::bench::size;
use crate::check::named;
use crate::failure::{Failure, Result};
use crate::output::{Format, render};
use sinew::{Job, Report, Topic};
use sinew_core::coll::select::Tuning;
use sinew_core::coll::{Collective, Shape};
use sinew_core::config;
use sinew_core::mcast::Burst;

const LONGEST: u64 = 100_000;

#[derive(clap::Args)]
#[group(id = "multicast")]
#[command(next_help_heading = "Multicast schedule")]
pub struct Options {
    /// Print the steps of this multicast, under the SINEW_MCAST_* settings
    #[arg(long, value_name = "COLL", ignore_case = true, value_parser = named(&[Collective::Allgather, Collective::Bcast], Collective::name))]
    schedule: Option<Collective>,
    /// How many ranks take part
    #[arg(short = 'n', long, default_value = "4", value_name = "N", requires = "schedule", value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    ranks: u32,
    /// The bytes of each rank's block, or of the bcast
    #[arg(long, default_value = "64K", requires = "schedule", value_parser = size)]
    size: usize,
    /// The payload of a packet: the MTU, less 24 bytes on a card or 52 on IPv4
    #[arg(long, default_value = "4072", requires = "schedule", value_parser = size)]
    packet: usize,
}

fn list(bursts: impl Iterator<Item = Burst>, is_bcast: bool) -> String {
    let each = bursts.map(|Burst { sender, group, packets, .. }| {
        let sender = if is_bcast { "root".into() } else { format!("rank {sender}") };
        format!("{sender} packets {}-{} on group {group}", packets.start, packets.end - 1)
    });
    Vec::from_iter(each).join(", ")
}

/// `None` unless it was asked for.
pub fn describe(job: &Job, options: &Options, format: Format) -> Result<Option<String>> {
    let Some(collective) = options.schedule else { return Ok(None) };
    let (settings, mut tuning) = (job.report(Topic::Config), Tuning::default());
    for row in &settings.rows {
        let shared = config::SHARED.iter().find(|setting| setting.name == row[0]);
        shared.inspect(|setting| {
            setting.kind.parse(&row[1]).into_iter().for_each(|value| tuning.set(setting, value))
        });
    }
    let (shape, limits) = (
        Shape::new(collective, 0, options.ranks, options.size, 1),
        tuning.mcast.limits(options.packet, u32::MAX),
    );
    let schedule =
        tuning.mcast.schedule(&shape, limits).map_err(|why| Failure::Usage(why.to_string()))?;
    if schedule.steps() > LONGEST {
        return Err(Failure::Usage(format!(
            "it has {} steps, and {LONGEST} at most are printed; lower --size or --ranks",
            schedule.steps()
        )));
    }
    let is_bcast = collective == Collective::Bcast;
    let row = |step: u64| {
        vec![
            step.to_string(),
            list(schedule.posts(step), is_bcast),
            list(schedule.sends(step), is_bcast),
        ]
    };
    let report = Report::new(
        &["step", "everyone posts", "multicast"],
        (0..schedule.steps()).map(row).collect(),
    );
    let title = format!("{} packets in a block; {schedule}\n", schedule.packets());
    Ok(Some(if format == Format::Table { title } else { String::new() } + &render(report, format)))
}
