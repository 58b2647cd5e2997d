//! `sinew info collectives --schedule`: a multicast, step by step.

use crate::arguments::{named, size};
use crate::failure::{Failure, Result, refuse};
use crate::output::{Format, render};
use sinew::Report;
use sinew_base::settings::Settings;
use sinew_core::coll::{Collective, Shape};
use sinew_core::mcast::Burst;

const MAX_STEPS: u64 = 100_000;

#[derive(clap::Args)]
#[group(id = "multicast")]
#[command(next_help_heading = "Multicast schedule")]
pub struct Options {
    /// Print the steps of this multicast, under the SINEW_MCAST_* settings
    #[arg(id = "schedule", long, value_name = "COLL", ignore_case = true, value_parser = named(&[Collective::Allgather, Collective::Bcast], Collective::name))]
    pub collective: Option<Collective>,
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

pub fn describe(collective: Collective, options: &Options, format: Format) -> Result<String> {
    let mcast = Settings::load(&[])?.tuning().mcast;
    let shape = Shape::new(collective, 0, options.ranks, options.size, 1);
    let schedule = mcast.schedule(&shape, mcast.limits(options.packet, u32::MAX));
    let schedule = schedule.map_err(|why| Failure::Usage(why.to_string()))?;
    let (steps, is_bcast) = (schedule.steps(), collective == Collective::Bcast);
    if steps > MAX_STEPS {
        refuse!(
            "it has {steps} steps, and {MAX_STEPS} at most are printed; lower --size or --ranks"
        );
    }
    let rows = (0..steps).map(|step| {
        let (posts, sends) = (schedule.posts(step), schedule.sends(step));
        vec![step.to_string(), list(posts, is_bcast), list(sends, is_bcast)]
    });
    let table =
        render(Report::new(&["step", "everyone posts", "multicast"], rows.collect()), format);
    let title = format!("{} packets in a block; {schedule}\n", schedule.packets());
    Ok(if format == Format::Table { title + &table } else { table })
}
