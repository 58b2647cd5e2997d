//! Adds to the core's words for a choice what only the host knows: the settings, and what set-up found.

use super::Group;
use crate::transport::WorkerContext;
use sinew_core::coll::Shape;
use sinew_core::select::{Candidate, Choice, Obstacle, Query};

pub(crate) fn score(candidate: &Candidate) -> String {
    if candidate.score == u32::MAX { "inf".into() } else { candidate.score.to_string() }
}

/// The candidates that cannot run, each with why.
pub(crate) fn obstacles<'a>(
    context: &WorkerContext,
    group: &Group,
    candidates: impl IntoIterator<Item = &'a Candidate>,
) -> String {
    let words = |candidate: &Candidate| {
        let why = match candidate.obstacle? {
            Obstacle::Setting(name) => format!("ruled out by {}", context.settings.entry(name)),
            Obstacle::NotSetUp => group.lack(candidate.provider).into(),
            other => other.to_string(),
        };
        Some(format!("{candidate} (score {}): {why}", score(candidate)))
    };
    Vec::from_iter(candidates.into_iter().filter_map(words)).join("; ")
}

pub(super) fn subject(group: &Group, query: &Query) -> String {
    let sized = query.collective.has_data() && !query.collective.is_asymmetric();
    let size = if sized { format!(" of {} bytes", query.bytes) } else { String::new() };
    format!("{}{size} on {} ranks", query.collective.name(), group.members.len())
}

/// The provider of each level of this rank's, if the algorithm has levels.
fn levels(shape: &Shape<'_>, choice: Choice) -> Option<String> {
    let network = choice.algorithm.network_name(shape)?;
    let mut levels =
        Vec::from_iter(shape.hierarchy?.tiers().map(|it| format!("{}: shm", it.name())));
    levels.dedup();
    if shape.nodes?.count() > 1 {
        levels.push(format!("network: p2p {network}"));
    }
    Some(levels.join(", "))
}

/// Logs a line of `SINEW_COLL_TRACE`.
#[cold]
pub(super) fn trace(context: &WorkerContext, group: &Group, shape: &Shape<'_>, choice: Choice) {
    let (query, layout) = (&Query::of(shape), &group.layout());
    let all = group.tuning(context, layout).candidates(layout, query);
    let Some(place) = all.iter().position(|candidate| candidate.obstacle.is_none()) else { return };
    let provider = choice.algorithm.provider();
    let chosen = &Candidate { provider, choice: Some(choice), ..all[place] };
    let mut details =
        vec![group.grounds(context, query).unwrap_or(format!("score {}", score(chosen)))];
    details.extend(chosen.tuned_by.map(|name| format!("by {}", context.settings.entry(name))));
    if chosen.is_last_resort {
        details.push("as no provider that is allowed can take it".into());
    }
    details.extend(chosen.choice.map(|choice| choice.to_string()).filter(|it| !it.is_empty()));
    details.extend(group.offload(chosen.provider).map(|offload| offload.borrow().describe(shape)));
    details.extend(levels(shape, choice));
    // A provider with a score of 0 sorts last, but would have been ahead.
    let ruled_out =
        all[place..].iter().filter(|it| it.score == 0 && it.provider != chosen.provider);
    let passed = obstacles(context, group, all[..place].iter().chain(ruled_out));
    let lead = if passed.is_empty() { "" } else { "; passed over " };
    let (call, details) = (subject(group, query), details.join(", "));
    context.log.tell(format_args!("{call}: {chosen} ({details}){lead}{passed}"));
}
