//! The map from collectives and sizes to algorithms, and the list of algorithms.

use super::Report;
use crate::coll::{Group, explain};
use crate::transport::WorkerContext;
use sinew_core::Bytes;
use sinew_core::coll::Collective;
use sinew_core::coll::segment::Geometry;
use sinew_core::coll::select::{Layout, Query};
use std::collections::BTreeSet;

/// A job of one rank chooses nothing, so it shows what two on this node would get.
pub(super) fn map(context: &WorkerContext, group: &Group) -> Report {
    let mut layout = group.layout();
    if layout.ranks == 1 {
        layout = Layout::new(2, 1);
        (layout.segment, layout.pulls_faster) = (Geometry::new(2), group.layout().pulls_faster);
    }
    let tuning = group.tuning(context, &layout);
    let mut rows: Vec<Vec<String>> = Vec::new();
    for &collective in Collective::ALL {
        let mut starts = BTreeSet::from([0]);
        if collective.has_data() && !collective.is_asymmetric() {
            tuning.boundaries(&layout, collective, |first| _ = starts.insert(first));
        }
        let mut ranges: Vec<(u64, [String; 7])> = Vec::new();
        for first in starts.into_iter().filter(|&first| first != u64::MAX) {
            let query = Query::new(collective, first);
            let all = tuning.candidates(&layout, &query);
            let mut usable = all.iter().filter(|candidate| candidate.obstacle.is_none());
            let mut cells = ["none", "", "", "", "", "", ""].map(String::from);
            if let Some((best, choice)) = usable.next().and_then(|best| Some((best, best.choice?)))
            {
                let tuned =
                    best.tuned_by.map(|setting| context.settings.entry(setting).name().to_owned());
                let rest = Vec::from_iter(usable.map(ToString::to_string)).join(", ");
                let names = [best.provider.name(), choice.algorithm.name()].map(String::from);
                let [provider, algorithm] = names;
                cells = [
                    provider,
                    algorithm,
                    choice.to_string(),
                    explain::score(best),
                    tuned.unwrap_or_default(),
                    rest,
                    String::new(),
                ];
            }
            cells[6] = explain::obstacles(context, group, &all);
            ranges
                .extend(ranges.last().is_none_or(|last| last.1 != cells).then_some((first, cells)));
        }
        let lasts: Vec<_> =
            ranges.iter().skip(1).map(|next| next.0 - 1).chain([u64::MAX]).collect();
        for ((first, cells), last) in ranges.into_iter().zip(lasts) {
            let range =
                [collective.name().into(), Bytes(first).to_string(), Bytes(last).to_string()];
            rows.push(range.into_iter().chain(cells).collect());
        }
    }
    let columns = [
        "collective",
        "from",
        "to",
        "provider",
        "algorithm",
        "parameters",
        "score",
        "set by",
        "fall-backs",
        "not usable",
    ];
    Report { columns: columns.into(), rows }
}

pub(super) fn algorithms() -> Report {
    let rows = Collective::ALL.iter().flat_map(|collective| {
        collective.algorithms().iter().map(|algorithm| {
            let listed = |facts: [(bool, &str); 2]| {
                Vec::from_iter(facts.iter().filter(|fact| fact.0).map(|fact| fact.1)).join(", ")
            };
            let parameters =
                listed([(algorithm.has_radix(), "radix"), (algorithm.has_segments(), "segment")]);
            let needs = listed([
                (!algorithm.keeps_order(), "a commutative operation"),
                (algorithm.is_two_level() || algorithm.provider().offloads(), "several nodes"),
            ]);
            [collective.name(), algorithm.provider().name(), algorithm.name(), &parameters, &needs]
                .map(String::from)
                .to_vec()
        })
    });
    Report {
        columns: vec!["collective", "provider", "algorithm", "parameters", "needs"],
        rows: rows.collect(),
    }
}
