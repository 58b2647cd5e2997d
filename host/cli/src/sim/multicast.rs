//! `sinew sim mcast-allgather` and `mcast-bcast`: multicast beside the algorithms on messages.

use sinew::Report;
use sinew_core::coll::{Collective, Provider};
use sinew_sim::{Options, Scenario};

/// A row for each algorithm, and the first failure.
pub fn run(mut options: Options, alone: bool) -> (Report, Option<String>) {
    let (collective, ring, tree) = match options.scenario {
        // A bcast's nearest to a ring scatters the vector, and has the ranks pass the pieces on.
        Scenario::McastBcast => (Collective::Bcast, "sag_knomial", "knomial"),
        _ => (Collective::Allgather, "ring", "tree"),
    };
    let mut all = vec![("multicast", options.algorithm)];
    if !alone {
        all.extend([ring, tree].map(|name| (name, collective.algorithm(Provider::P2p, name))));
        all.push(("default", None));
    }
    let (mut rows, mut failure) = (Vec::new(), None);
    for (name, algorithm) in all {
        options.algorithm = algorithm;
        let report = sinew_sim::run(&options);
        let (counts, rounds) = (report.multicast, u64::from(options.workload().0));
        let per_rank = |total: u64| (total / u64::from(options.ranks)).to_string();
        let mut row = vec![name.into(), format!("{:.1}", super::micros(report.time))];
        row.extend([report.bytes_out, report.bytes_in].map(per_rank));
        let totals =
            [counts.bytes_sent, counts.bytes_in_place, counts.bytes_copied, counts.bytes_repaired];
        row.extend(totals.map(|total| per_rank(total / rounds)));
        row.push(if report.failure.is_some() { "FAILED" } else { "passed" }.into());
        rows.push(row);
        failure = failure.or(report.failure.map(|failure| format!("{name}: {failure}")));
    }
    let columns = "algorithm,us,link out,link in,multicast,in place,copied,repaired,result";
    (Report::new(&Vec::from_iter(columns.split(',')), rows), failure)
}
