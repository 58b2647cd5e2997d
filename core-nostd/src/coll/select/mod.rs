//! Which provider and algorithm a call gets.
//!
//! Each provider offers its algorithms with scores. The highest that can take the call runs, and
//! the rest are its fall-backs. Everything that goes into the choice is the same on every rank.

mod defaults;
mod names;
mod tune;

pub use names::{Layers, Providers};
pub use tune::{Mistake, Tune};

use super::board::Geometry;
use super::{Algorithm, Collective, Provider, Shape};
use crate::config::{self, List, Setting};

/// The score of `p2p`, which is that of UCC's `ucp`.
const PLAIN: u32 = 10;
/// That of `shm`, where it is expected to be faster than `p2p` and where it is not.
const BETTER: u32 = 20;
const WORSE: u32 = 5;
/// That of an algorithm that an entry names without a score.
const NAMED: u32 = 50;

/// What the settings say. Every rank of a team must have the same.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Tuning<'a> {
    /// [`config::COLL_PROVIDERS`].
    pub providers: Providers<'a>,
    /// [`config::COLL_LAYERS`].
    pub layers: Layers,
    /// [`config::COLL_TUNE`].
    pub all: Tune<'a>,
    /// [`config::COLL_P2P_TUNE`].
    pub p2p: Tune<'a>,
    /// [`config::COLL_RADIX`].
    pub radix: Option<u32>,
    /// [`config::COLL_SEGMENT`].
    pub segment: Option<usize>,
}

impl Default for Tuning<'_> {
    fn default() -> Self {
        let (providers, layers, all, p2p) =
            (Providers(List::new("all")), Layers::Auto, Tune::default(), Tune::default());
        Tuning { providers, layers, all, p2p, radix: None, segment: None }
    }
}

/// What a team is like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layout {
    /// How many ranks it has.
    pub ranks: u32,
    /// How many nodes they are on.
    pub nodes: u32,
    /// Whether ranks share processors, so that the number of messages matters more than their depth.
    pub crowded: bool,
    /// The highest radix that pays: about how many messages a rank can send in the time that one
    /// takes to arrive.
    pub breadth: u32,
    /// Its board, if every rank has mapped one.
    pub board: Option<Geometry>,
}

impl Layout {
    /// Ranks with processors of their own and cheap sends, and no board.
    pub const fn new(ranks: u32, nodes: u32) -> Layout {
        Layout { ranks, nodes, crowded: false, breadth: super::MAX_RADIX, board: None }
    }

    /// Whether it has several nodes, and any has several ranks.
    const fn has_levels(&self) -> bool {
        1 < self.nodes && self.nodes < self.ranks
    }
}

/// What the choice depends on in a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Query {
    /// What is asked.
    pub collective: Collective,
    /// Its [`Shape::message_size`].
    pub bytes: u64,
    /// The bytes that cannot be split: an element of a reduction, and otherwise 1.
    pub unit: usize,
    /// Whether the order of operands is free.
    pub commutative: bool,
}

impl Query {
    /// A call on bytes, in any order.
    pub const fn new(collective: Collective, bytes: u64) -> Query {
        Query { collective, bytes, unit: 1, commutative: true }
    }

    /// The query of a call.
    #[inline]
    pub fn of(shape: &Shape<'_>) -> Query {
        let unit = if shape.collective.reduces() { shape.unit } else { 1 };
        Query {
            collective: shape.collective,
            bytes: shape.message_size(),
            unit,
            commutative: shape.commutative,
        }
    }
}

/// An algorithm and its parameters.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Choice {
    /// What runs.
    pub algorithm: &'static Algorithm,
    /// For [`Shape::radix`].
    pub radix: u32,
    /// For [`Shape::segment`].
    pub segment: usize,
}

impl Choice {
    /// Gives `shape` the parameters.
    #[inline]
    pub fn apply(&self, shape: &mut Shape<'_>) {
        (shape.radix, shape.segment) = (self.radix, self.segment);
    }
}

/// Why a candidate cannot take a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Obstacle {
    /// This setting excludes its provider, or gives it a score of 0.
    Setting(&'static Setting),
    /// Its provider does not have the collective.
    Unsupported,
    /// The team has no board.
    NoBoard,
    /// An element is longer than its part of a slot.
    LongElement,
    /// It would take the operands out of order.
    Order,
    /// The team has one node, or one rank on each.
    OneLevel,
}

/// One way that a call might be done.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Candidate {
    /// Whose it is.
    pub provider: Provider,
    /// `None` if the provider has no algorithm for the collective.
    pub choice: Option<Choice>,
    /// `u32::MAX` is `inf`.
    pub score: u32,
    /// The setting that gave it its score or named it.
    pub tuned_by: Option<&'static Setting>,
    /// Why it cannot run, if it cannot.
    pub obstacle: Option<Obstacle>,
}

/// Every candidate for a call, from the highest score down.
pub type Candidates = heapless::Vec<Candidate, 8>;

/// A value, and the setting that gave it.
type Given<T> = Option<(T, &'static Setting)>;

impl Tuning<'_> {
    /// What runs, unless every candidate has an obstacle.
    pub fn choose(&self, layout: &Layout, query: &Query) -> Option<Choice> {
        self.candidates(layout, query).iter().find(|candidate| candidate.obstacle.is_none())?.choice
    }

    /// The first with no obstacle runs.
    pub fn candidates(&self, layout: &Layout, query: &Query) -> Candidates {
        let mut all = Candidates::new();
        for &provider in Provider::ALL {
            self.offer(provider, layout, query, &mut |candidate| {
                let _ = all
                    .insert(all.partition_point(|known| known.score >= candidate.score), candidate);
            });
        }
        all
    }

    /// The sizes at which a collective's candidates may differ from those of one byte less.
    pub fn boundaries(&self, layout: &Layout, collective: Collective, mut each: impl FnMut(u64)) {
        for &provider in Provider::ALL {
            let entries = self.entries(collective, provider, layout.ranks);
            for (first, last) in entries.flat_map(|(entry, _)| entry.sizes()) {
                [first, first.saturating_add(1), last.saturating_add(1)]
                    .into_iter()
                    .for_each(&mut each);
            }
        }
        for blocks in [1, defaults::blocks(collective, layout)] {
            (0..32).for_each(|bits| each((blocks << bits) + 1));
        }
    }

    fn entries(
        &self,
        collective: Collective,
        provider: Provider,
        ranks: u32,
    ) -> impl Iterator<Item = (tune::Entry<'_>, &'static Setting)> {
        let own = if provider == Provider::P2p { self.p2p } else { Tune::default() };
        [(own, &config::COLL_P2P_TUNE), (self.all, &config::COLL_TUNE)].into_iter().flat_map(
            move |(tune, setting)| {
                tune.entries(collective, provider, ranks).map(move |entry| (entry, setting))
            },
        )
    }

    /// The score and the algorithm that the entries give. A later entry overrides an earlier one,
    /// but as in UCC not at the size where its range starts and the earlier one's ends.
    fn tuned(
        &self,
        provider: Provider,
        layout: &Layout,
        query: &Query,
    ) -> (Given<u32>, Given<&'static Algorithm>) {
        let (mut score, mut algorithm, mut ended) = (None, None, false);
        for (entry, setting) in self.entries(query.collective, provider, layout.ranks) {
            let range = entry.sizes().find(|&(first, last)| (first..=last).contains(&query.bytes));
            if let Some((_, last)) =
                range.filter(|&(first, last)| !(ended && first == query.bytes && first < last))
            {
                ended = last == query.bytes;
                score = entry.score.map(|score| (score, setting));
                algorithm = entry
                    .algorithm(query.collective, provider)
                    .map(|named| (named, setting))
                    .or(algorithm);
            }
        }
        (score, algorithm)
    }

    /// What an entry names, then what is expected to be fastest, then what takes any call.
    fn offer(
        &self,
        provider: Provider,
        layout: &Layout,
        query: &Query,
        each: &mut dyn FnMut(Candidate),
    ) {
        let (score, named) = self.tuned(provider, layout, query);
        // A team of one sends nothing, and so needs no provider's leave.
        let allowed = self.providers.allows(provider) || layout.ranks == 1;
        let ruled_out = match score {
            _ if !allowed => Some(&config::COLL_PROVIDERS),
            Some((0, setting)) if layout.ranks > 1 => Some(setting),
            _ => None,
        };
        let usual_score = defaults::score(provider, layout, query);
        let mut offer = |choice: Option<Choice>, usual, named_by: Option<&'static Setting>| {
            let obstacle =
                ruled_out.map(Obstacle::Setting).or_else(|| obstacle(choice, layout, query));
            let tuned_by = named_by.or(score.map(|score| score.1));
            each(Candidate {
                provider,
                choice,
                score: score.map_or(usual, |score| score.0),
                tuned_by,
                obstacle,
            });
            // Only an obstacle of the algorithm's own calls for another of the same provider.
            obstacle
                .is_some_and(|obstacle| matches!(obstacle, Obstacle::Order | Obstacle::OneLevel))
        };
        let usual = defaults::algorithms(provider, self.layers, layout, query);
        if usual.iter().all(Option::is_none) {
            offer(None, usual_score, None);
        }
        let named = named.map(|(algorithm, setting)| (algorithm, NAMED, Some(setting)));
        let mut last = None;
        for (algorithm, score, by) in named
            .into_iter()
            .chain(usual.into_iter().flatten().map(|algorithm| (algorithm, usual_score, None)))
        {
            let repeated =
                last.replace(algorithm).is_some_and(|last| core::ptr::eq(last, algorithm));
            if !repeated && !offer(Some(self.parameters(algorithm, layout, query)), score, by) {
                break;
            }
        }
    }

    /// The radix and the segment that `algorithm` runs a call with.
    pub fn parameters(
        &self,
        algorithm: &'static Algorithm,
        layout: &Layout,
        query: &Query,
    ) -> Choice {
        let (radix, segment) = defaults::parameters(algorithm, layout, query);
        let segment = match algorithm.provider {
            Provider::P2p => self.segment.unwrap_or(segment),
            // A call of several rounds must use banks, and an element must fit.
            Provider::Shm => (self.segment.unwrap_or(segment).max(8192))
                .max(query.unit.saturating_mul(layout.ranks as usize))
                .min(layout.board.map_or(usize::MAX, Geometry::slot)),
        };
        Choice { algorithm, radix: self.radix.unwrap_or(radix).clamp(2, super::MAX_RADIX), segment }
    }
}

fn obstacle(choice: Option<Choice>, layout: &Layout, query: &Query) -> Option<Obstacle> {
    let Some(Choice { algorithm, segment, .. }) = choice else {
        return Some(Obstacle::Unsupported);
    };
    let columns = if query.collective.scatters() { layout.ranks as usize - 1 } else { 1 };
    match algorithm.provider {
        Provider::Shm if layout.board.is_none() => Some(Obstacle::NoBoard),
        Provider::Shm if query.unit.saturating_mul(columns) > segment => {
            Some(Obstacle::LongElement)
        }
        _ if algorithm.is_two_level() && !layout.has_levels() => Some(Obstacle::OneLevel),
        _ => (!query.commutative && !algorithm.keeps_order()).then_some(Obstacle::Order),
    }
}
