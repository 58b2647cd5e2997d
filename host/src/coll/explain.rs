//! Puts the choice of an algorithm into words.

use super::Group;
use crate::Error;
use crate::lane::Site;
use sinew_core::Bytes;
use sinew_core::coll::select::{Candidate, Candidates, Choice, Obstacle, Query};

pub(crate) fn candidates(site: &Site, group: &Group, query: &Query) -> Candidates {
    site.settings.tuning().candidates(&group.layout(), query)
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
    site: &Site,
    board: &str,
    query: &Query,
    candidates: &[Candidate],
) -> String {
    let words = |candidate: &Candidate| {
        let why = match candidate.obstacle? {
            Obstacle::Setting(setting) => format!("ruled out by {}", site.settings.entry(setting)),
            Obstacle::Unsupported => format!("it has no {}", query.collective.name()),
            Obstacle::NoBoard => board.into(),
            Obstacle::LongElement => {
                format!("an element of {} bytes is too long for its slots", query.unit)
            }
            Obstacle::Order => "it needs an operation that commutes".into(),
            _ => "it needs several nodes, and several ranks on one of them".into(),
        };
        Some(format!("{} (score {}): {why}", name(candidate), score(candidate)))
    };
    Vec::from_iter(candidates.iter().filter_map(words)).join("; ")
}

/// Why the team has no board, if it has none.
pub(crate) fn no_board(group: &Group) -> &str {
    group.board.get().and_then(|board| board.as_ref().err()).map_or("", String::as_str)
}

fn subject(group: &Group, query: &Query) -> String {
    let sized = query.collective.has_data() && !query.collective.is_asymmetric();
    let size = if sized { format!(" of {} bytes", query.bytes) } else { String::new() };
    format!("{}{size} on {} ranks", query.collective.name(), group.size())
}

pub(super) fn unsupported(site: &Site, group: &Group, query: &Query) -> Error {
    let reasons = obstacles(site, no_board(group), query, &candidates(site, group, query));
    Error::Unsupported(format!(
        "no provider may run {}: {reasons}. Allow p2p, which has every collective",
        subject(group, query)
    ))
}

#[cold]
pub(super) fn trace(site: &Site, group: &Group, query: &Query) {
    let all = candidates(site, group, query);
    let Some(place) = all.iter().position(|candidate| candidate.obstacle.is_none()) else { return };
    let chosen = &all[place];
    let tuned = chosen.tuned_by.map(|setting| format!("by {}", site.settings.entry(setting)));
    let details = [Some(format!("score {}", score(chosen))), tuned, chosen.choice.map(parameters)];
    let details = Vec::from_iter(details.into_iter().flatten().filter(|detail| !detail.is_empty()))
        .join(", ");
    // A provider with a score of 0 sorts last, but would have been ahead.
    let ruled_out =
        |candidate: &&Candidate| candidate.score == 0 && candidate.provider != chosen.provider;
    let passed: Vec<_> =
        all[..place].iter().chain(all[place..].iter().filter(ruled_out)).copied().collect();
    let passed =
        Some(obstacles(site, no_board(group), query, &passed)).filter(|passed| !passed.is_empty());
    let passed = passed.map(|passed| format!("; passed over {passed}")).unwrap_or_default();
    site.log.tell(format_args!("{}: {} ({details}){passed}", subject(group, query), name(chosen)));
}
