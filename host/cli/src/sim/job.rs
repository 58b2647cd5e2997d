//! `sinew sim job`: the rounds, messages and bytes of a whole job's start-up, collectives and shrink.

use crate::arguments::or_all;
use crate::failure::{Failure, Result, refuse};
use crate::output::{Format, print, render};
use crate::ranks::require_memory;
use sinew::Report;
use sinew_core::Bytes;
use sinew_core::coll::Collective::{self, Allreduce, Barrier};
use sinew_sim::{Cost, Job};

/// With the most ranks, the bytes of an alltoall then still fit in 64 bits.
const MOST_BYTES: usize = 16 << 30;

pub fn run(job: Job, collectives: &[Collective], size: Option<usize>, format: Format) -> Result {
    require_memory(4 << 10, job.ranks as usize, "this simulation")?;
    let columns = ["what", "how", "rounds", "messages", "bytes", "peers"];
    let (mut report, size) = (Report::new(&columns, Vec::new()), size.unwrap_or(8));
    if size > MOST_BYTES {
        refuse!(
            "--size is {}, and at most {} can be counted",
            Bytes(size as u64),
            Bytes(MOST_BYTES as u64)
        );
    }
    let mut add = |what: &str, how: &str, cost: Result<Cost, String>| {
        let failed = |why| Failure::Failed(format!("{what} on {} ranks: {why}", job.ranks));
        cost.map_err(failed).map(|Cost { rounds, messages, bytes, peers }| {
            report.add(&[&what, &how, &rounds, &messages, &bytes, &peers])
        })
    };
    add("start-up", "from a host list", job.start(true))?;
    add("start-up", "from rank 0's address", job.start(false))?;
    for &collective in or_all(collectives, &[Barrier, Allreduce]) {
        let (counted, name) = (job.collective(collective, size), collective.name());
        let how = counted.as_ref().map_or(String::new(), |counted| counted.0.clone());
        let what = if collective.has_data() {
            format!("{name} {}", Bytes(size as u64))
        } else {
            name.into()
        };
        add(&what, &how, counted.map(|counted| counted.1))?;
    }
    add("shrink", "after rank 0's death", job.shrink())?;
    for (whose, bytes) in [("each rank", job.bytes_per_rank()), ("each node", job.table_bytes())] {
        report.add(&[&format!("memory of {whose}"), &"calculated", &"", &"", &bytes, &""]);
    }
    let Job { ranks, topology, .. } = job;
    let nodes = if job.nodes() == 1 { "one node".into() } else { format!("{} nodes", job.nodes()) };
    let title = format!("The busiest of {ranks} simulated ranks, on {nodes} of {topology}\n");
    let table = render(report, format);
    Ok(print(if format == Format::Table { title + &table } else { table })?)
}
