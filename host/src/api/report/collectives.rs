//! The map from collectives and sizes to algorithms, and the list of algorithms.

use super::Report;
use crate::coll::{Group, explain};
use crate::transport::WorkerContext;
use sinew_core::Bytes;
use sinew_core::coll::Collective;
use sinew_core::coll::segment::Geometry;
use sinew_core::select::{Candidate, Layout, Query};
use std::collections::BTreeSet;

/// A job of one rank chooses nothing, so it shows what two on this node would get.
pub(super) fn map(context: &WorkerContext, group: &Group) -> Report {
    let mut layout = group.layout();
    if layout.ranks == 1 {
        layout = Layout::new(2, 1);
        layout.segment = Geometry::new(2);
    }
    let tuning = group.tuning(context, &layout);
    let range = ["collective", "from", "to"];
    let choice = ["provider", "algorithm", "parameters", "score", "set by", "fall-backs"];
    let mut report = Report::new(&[&range[..], &choice, &["not usable"]].concat(), Vec::new());
    for &collective in Collective::ALL {
        let mut starts = BTreeSet::from([0]);
        if collective.has_data() && !collective.is_asymmetric() {
            tuning.boundaries(&layout, collective, |first| _ = starts.insert(first));
        }
        let mut ranges = Vec::new();
        for first in starts.into_iter().filter(|&first| first != u64::MAX) {
            let query = Query::new(collective, first);
            let all = tuning.candidates(&layout, &query);
            let none = ["none", "", "", "", "", ""].map(String::from);
            let mut cells = Vec::from(describe(context, &all).unwrap_or(none));
            if tuning.ways(&layout, &query).is_some() {
                cells[4] = "measuring".into();
            }
            cells.push(explain::obstacles(context, group, &all));
            ranges.push((first, cells));
        }
        ranges.dedup_by(|next, last| next.1 == last.1);
        for (index, (first, cells)) in ranges.iter().enumerate() {
            let last = ranges.get(index + 1).map_or(u64::MAX, |next| next.0 - 1);
            let range =
                [collective.name().into(), Bytes(*first).to_string(), Bytes(last).to_string()];
            report.rows.push([&range[..], cells].concat());
        }
    }
    report
}

/// The cells about the best candidate that can run, and its fall-backs.
fn describe(context: &WorkerContext, candidates: &[Candidate]) -> Option<[String; 6]> {
    let mut usable = candidates.iter().filter(|candidate| candidate.obstacle.is_none());
    let best = usable.next()?;
    Some([
        best.provider.name().into(),
        best.choice?.algorithm.name().into(),
        best.choice?.to_string(),
        explain::score(best),
        best.tuned_by.map_or("", |setting| context.settings.entry(setting).name()).into(),
        Vec::from_iter(usable.map(ToString::to_string)).join(", "),
    ])
}

pub(super) fn algorithms() -> Report {
    let listed = |facts: [(bool, &str); 2]| {
        Vec::from_iter(facts.iter().filter(|fact| fact.0).map(|fact| fact.1)).join(", ")
    };
    let columns = ["collective", "provider", "algorithm", "parameters", "needs"];
    let mut report = Report::new(&columns, Vec::new());
    for collective in Collective::ALL {
        for each in collective.algorithms() {
            let parameters =
                listed([(each.has_radix(), "radix"), (each.has_segments(), "segment")]);
            let needs = listed([
                (!each.keeps_order(), "a commutative operation"),
                (each.is_two_level() || each.provider().offloads(), "several nodes"),
            ]);
            let provider = each.provider().name();
            report.add(&[&collective.name(), &provider, &each.name(), &parameters, &needs]);
        }
    }
    report
}
