//! Puts the choice of an algorithm into words.

use super::Group;
use crate::Error;
use crate::transport::WorkerContext;
use sinew_core::Bytes;
use sinew_core::coll::Shape;
use sinew_core::coll::select::{Candidate, Candidates, Choice, Obstacle, Query};
use sinew_core::coll::tiles::LONGEST_BLOCK;

pub(crate) fn candidates(context: &WorkerContext, group: &Group, query: &Query) -> Candidates {
    let layout = group.layout();
    group.tuning(context, &layout).candidates(&layout, query)
}

pub(crate) fn score(candidate: &Candidate) -> String {
    if candidate.score == u32::MAX { "inf".into() } else { candidate.score.to_string() }
}

/// Such as `p2p ring`.
pub(crate) fn name(candidate: &Candidate) -> String {
    let algorithm = candidate.choice.map(|choice| format!(" {}", choice.algorithm.name()));
    format!("{}{}", candidate.provider.name(), algorithm.unwrap_or_default())
}

/// The parameters that the algorithm reads, such as `radix 4`.
pub(crate) fn parameters(Choice { algorithm, radix, segment, .. }: Choice) -> String {
    let radix = algorithm.has_radix().then(|| format!("radix {radix}"));
    let segment = algorithm.has_segments().then(|| format!("segment {}", Bytes(segment as u64)));
    Vec::from_iter(radix.into_iter().chain(segment)).join(", ")
}

/// The candidates that cannot run, each with why.
pub(crate) fn obstacles(
    context: &WorkerContext,
    group: &Group,
    query: &Query,
    candidates: &[Candidate],
) -> String {
    let words = |candidate: &Candidate| {
        let why = match candidate.obstacle? {
            Obstacle::Setting(setting) => {
                format!("ruled out by {}", context.settings.entry(setting))
            }
            Obstacle::Unsupported => format!("it has no {}", query.collective.name()),
            Obstacle::NoSegment | Obstacle::NotSetUp => group.lack(candidate.provider).into(),
            Obstacle::OneNode => "the team has one node".into(),
            Obstacle::OneRankEach => "the team has one rank per node".into(),
            Obstacle::LongBlock => format!("its blocks are over {LONGEST_BLOCK} bytes"),
            Obstacle::LongElement => {
                format!("an element of {} bytes is too long for its slots", query.unit)
            }
            Obstacle::Order => "it needs an operation that commutes".into(),
            _ => "it cannot take the call".into(),
        };
        Some(format!("{} (score {}): {why}", name(candidate), score(candidate)))
    };
    Vec::from_iter(candidates.iter().filter_map(words)).join("; ")
}

fn subject(group: &Group, query: &Query) -> String {
    let sized = query.collective.has_data() && !query.collective.is_asymmetric();
    let size = if sized { format!(" of {} bytes", query.bytes) } else { String::new() };
    format!("{}{size} on {} ranks", query.collective.name(), group.size())
}

pub(super) fn unsupported(context: &WorkerContext, group: &Group, query: &Query) -> Error {
    let reasons = obstacles(context, group, query, &candidates(context, group, query));
    Error::Unsupported(format!(
        "no provider may run {}: {reasons}. Allow p2p, which has every collective",
        subject(group, query)
    ))
}

#[cold]
pub(super) fn trace(context: &WorkerContext, group: &Group, shape: &Shape<'_>) {
    let query = &Query::of(shape);
    let all = candidates(context, group, query);
    let Some(place) = all.iter().position(|candidate| candidate.obstacle.is_none()) else { return };
    let chosen = &all[place];
    let tuned = chosen.tuned_by.map(|setting| format!("by {}", context.settings.entry(setting)));
    let resort = chosen.is_last_resort.then(|| "as no provider that is allowed can take it".into());
    let means = group.offload(chosen.provider).map(|offload| offload.borrow().describe(shape));
    let details = [
        Some(format!("score {}", score(chosen))),
        tuned,
        resort,
        chosen.choice.map(parameters),
        means,
    ];
    let details = Vec::from_iter(details.into_iter().flatten().filter(|detail| !detail.is_empty()))
        .join(", ");
    // A provider with a score of 0 sorts last, but would have been ahead.
    let ruled_out =
        |candidate: &&Candidate| candidate.score == 0 && candidate.provider != chosen.provider;
    let passed: Vec<_> =
        all[..place].iter().chain(all[place..].iter().filter(ruled_out)).copied().collect();
    let passed =
        Some(obstacles(context, group, query, &passed)).filter(|passed| !passed.is_empty());
    let passed = passed.map(|passed| format!("; passed over {passed}")).unwrap_or_default();
    context.log.tell(format_args!(
        "{}: {} ({details}){passed}",
        subject(group, query),
        name(chosen)
    ));
}
