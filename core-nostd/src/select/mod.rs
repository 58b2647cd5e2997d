//! Which provider and algorithm a call gets.
//!
//! Each provider offers its algorithms with scores. The highest that can take the call runs, and
//! the rest are its fall-backs. Everything that goes into the choice is the same on every rank.

mod candidate;
mod defaults;
mod layout;
mod ways;

pub use candidate::{Candidate, Candidates, Choice, Obstacle, Query};
pub use layout::Layout;
pub use ways::Ways;

use crate::coll::segment::Geometry;
use crate::coll::{Algorithm, Collective, MAX_RADIX, Provider};
use crate::config::{self, Entry, Layers, Providers, Setting, Tune};
use crate::mcast;
use candidate::Obstacle::{OneNode, OneRankEach, Order, SeveralNodes};
use candidate::obstacle;

/// The score of `p2p`, which is that of UCC's `ucp`.
const PLAIN: u32 = 10;
/// That of another provider, where it is expected to be faster than `p2p` and where it is not.
const BETTER: u32 = 20;
const WORSE: u32 = 5;
/// That of `shm` across nodes, which gives way to a provider that offloads if that is wished for.
const ACROSS: u32 = 15;
/// That of an algorithm that an entry names without a score.
const NAMED: u32 = 50;

/// What the settings say. Every rank of a team must have the same.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tuning<'a> {
    /// [`config::COLL_PROVIDERS`].
    pub providers: Providers<'a>,
    /// [`config::COLL_LAYERS`].
    pub layers: Layers,
    /// [`config::COLL_TUNE`].
    pub all: Tune<'a>,
    /// [`config::COLL_P2P_TUNE`].
    pub p2p: Tune<'a>,
    /// [`config::COLL_MLX5_TUNE`].
    pub mlx5: Tune<'a>,
    /// [`config::MCAST`], and the settings that follow it.
    pub mcast: mcast::Options,
    /// [`config::COLL_RADIX`].
    pub radix: Option<u32>,
    /// [`config::COLL_SEGMENT`].
    pub segment: Option<usize>,
    /// [`config::MEASURE`].
    pub measures: bool,
    /// What [`config::PROFILE`] has for the team: entries that each start with one collective. They
    /// count for a collective that the settings say nothing about.
    pub measured: &'a str,
}

impl<'a> Tuning<'a> {
    /// Reads the [shared](config::shared) settings from their texts, which have been checked.
    pub fn read(text: impl Fn(&Setting) -> &'a str) -> Tuning<'a> {
        let tune = |setting| Tune::parse(text(setting), Provider::ALL).unwrap_or_default();
        let is_on = |setting| config::switch(text(setting)) == Some(true);
        let number = |setting| config::number(text(setting));
        let [_, from] = config::thresholds(text(&config::MCAST_ZCOPY_THRESH)).unwrap_or_default();
        let usual = mcast::Options::default();
        Tuning {
            providers: Providers::parse(text(&config::COLL_PROVIDERS)).unwrap_or_default(),
            layers: Layers::parse(text(&config::COLL_LAYERS)).unwrap_or_default(),
            all: tune(&config::COLL_TUNE),
            p2p: tune(&config::COLL_P2P_TUNE),
            mlx5: tune(&config::COLL_MLX5_TUNE),
            mcast: mcast::Options {
                wanted: config::wish(text(&config::MCAST)).flatten(),
                allowed: [&config::MCAST_ALLGATHER, &config::MCAST_BCAST].map(is_on),
                zero_copy: [&config::MCAST_ZCOPY_ALLGATHER, &config::MCAST_ZCOPY_BCAST].map(is_on),
                zero_copy_from: from.unwrap_or(usual.zero_copy_from),
                bucket: number(&config::MCAST_BUCKET),
                concurrency: number(&config::MCAST_CONCURRENCY).unwrap_or(usual.concurrency),
                depth: number(&config::MCAST_DEPTH).unwrap_or(usual.depth),
            },
            radix: number(&config::COLL_RADIX),
            segment: config::parse_size(text(&config::COLL_SEGMENT)).map(|bytes| bytes as usize),
            measures: is_on(&config::MEASURE),
            measured: "",
        }
    }
}

/// A value, and the setting that gave it.
type Given<T> = Option<(T, &'static Setting)>;
/// What entries are looked up by: a collective, a provider, and the team's size.
type Subject = (Collective, Provider, u32);
type Sourced<'a> = (Entry<'a>, &'static Setting);
type Tuned = (Given<u32>, Given<&'static Algorithm>);

impl Tuning<'_> {
    /// What runs, unless every candidate has an obstacle.
    pub fn choose(&self, layout: &Layout, query: &Query) -> Option<Choice> {
        self.candidates(layout, query).iter().find(|candidate| candidate.obstacle.is_none())?.choice
    }

    /// The first with no obstacle runs.
    pub fn candidates(&self, layout: &Layout, query: &Query) -> Candidates {
        let mut all = Candidates::new();
        for offer in Provider::ALL.iter().flat_map(|&it| self.offers(it, layout, query)) {
            _ = all.insert(all.partition_point(|known| known.score >= offer.score), offer);
        }
        if self.providers.names_offload() && all.iter().all(|known| known.obstacle.is_some()) {
            all.retain(|known| known.provider != Provider::P2p);
            let Tuning { layers, radix, segment, .. } = *self;
            let untuned = Tuning { layers, radix, segment, ..Tuning::default() };
            for offer in untuned.offers(Provider::P2p, layout, query) {
                _ = all.push(Candidate { score: 0, is_last_resort: true, ..offer });
            }
        }
        all
    }

    /// Whether any call of these would go to a provider that [offloads](Provider::offloads), if it were set up.
    pub fn would_use(&self, provider: Provider, layout: &Layout, calls: &[Collective]) -> bool {
        let (has_mcast, has_mlx5) = (provider == Provider::Mcast, provider == Provider::Mlx5);
        let (ready, mut used) = (Layout { has_mcast, has_mlx5, ..*layout }, false);
        let is_its = |algorithm: &Algorithm| algorithm.provider == provider;
        let has = |call: &&Collective| layout.nodes > 1 && call.algorithms().iter().any(is_its);
        for &call in calls.iter().filter(has) {
            let choice = |bytes| self.choose(&ready, &Query::new(call, bytes));
            let wins = |bytes| choice(bytes).is_some_and(|choice| is_its(choice.algorithm));
            used = used || wins(0);
            self.boundaries(layout, call, |bytes| used = used || wins(bytes));
        }
        used
    }

    /// The sizes at which a collective's candidates may differ from those of one byte less.
    pub fn boundaries(&self, layout: &Layout, collective: Collective, mut each: impl FnMut(u64)) {
        for &provider in Provider::ALL {
            let entries = self.entries((collective, provider, layout.ranks));
            for (first, last) in entries.flat_map(|(entry, _)| entry.sizes()) {
                each(first);
                each(first.saturating_add(1));
                each(last.saturating_add(1));
            }
        }
        let edges = (0..32).map(|bits| 1u64 << bits);
        for blocks in [1, defaults::blocks(collective, layout)] {
            edges.clone().for_each(|edge| each(edge.saturating_mul(blocks).saturating_add(1)));
        }
    }

    /// The profile's entries, unless the settings have a say, and then those of the settings.
    fn entries(&self, subject: Subject) -> impl Iterator<Item = Sourced<'_>> {
        let (call, by, ranks) = subject;
        let is_open = !self.measured.is_empty()
            && self.layers == Layers::Auto
            && self.mcast.wanted != Some(true)
            && Provider::ALL.iter().all(|&any| self.given((call, any, ranks)).next().is_none());
        let measured = Tune::measured(if is_open { self.measured } else { "" }, call, by);
        measured.map(|entry| (entry, &config::PROFILE)).chain(self.given(subject))
    }

    fn given(&self, (call, by, ranks): Subject) -> impl Iterator<Item = Sourced<'_>> {
        let own = match (by, self.mcast.wanted) {
            (Provider::P2p, _) => (self.p2p, &config::COLL_P2P_TUNE),
            (Provider::Mlx5, _) | (Provider::Mcast, Some(true)) => {
                (self.mlx5, &config::COLL_MLX5_TUNE)
            }
            _ => (Tune::default(), &config::COLL_TUNE),
        };
        [own, (self.all, &config::COLL_TUNE)].into_iter().flat_map(move |(tune, setting)| {
            tune.entries(call, by, ranks).map(move |entry| (entry, setting))
        })
    }

    /// The score and the algorithm that the entries give. A later entry overrides an earlier one,
    /// but as in UCC not at the size where its range starts and the earlier one's ends.
    fn tuned(&self, by: Provider, ranks: u32, query: &Query) -> Tuned {
        let Query { collective, bytes, .. } = *query;
        let (mut score, mut algorithm, mut ended) = (None, None, false);
        for (entry, setting) in self.entries((collective, by, ranks)) {
            if let Some((first, last)) = entry.sizes().find(|it| (it.0..=it.1).contains(&bytes))
                && !(ended && first == bytes && first < last)
            {
                (ended, score) = (last == bytes, entry.score.zip(Some(setting)));
                algorithm = entry.algorithm(collective, by).zip(Some(setting)).or(algorithm);
            }
        }
        (score, algorithm)
    }

    /// What an entry names, then what is expected to be fastest, then what takes any call.
    fn offers(&self, provider: Provider, layout: &Layout, query: &Query) -> Candidates {
        let usual = defaults::algorithms(provider, self.layers, layout, query);
        let (has_none, mut all) = (usual.iter().all(Option::is_none), Candidates::new());
        if has_none && provider.offloads() {
            return all;
        }
        let (score, named) = self.tuned(provider, layout.ranks, query);
        let mcast = if provider == Provider::Mcast { self.mcast } else { Default::default() };
        let is_bcast = query.collective == Collective::Bcast;
        let is_wished = mcast.wanted == Some(true);
        // A team of one sends nothing, and so needs no provider's leave.
        let is_allowed = self.providers.allows(provider) || layout.ranks == 1;
        let ruled_out = match score {
            _ if !is_allowed => Some(&config::COLL_PROVIDERS),
            _ if mcast.wanted == Some(false) => Some(&config::MCAST),
            _ if is_bcast && !mcast.allowed[1] => Some(&config::MCAST_BCAST),
            _ if !is_bcast && !mcast.allowed[0] => Some(&config::MCAST_ALLGATHER),
            Some((0, setting)) if layout.ranks > 1 => Some(setting),
            _ => None,
        };
        let lacks_messages = provider == Provider::Shm
            && layout.has_levels()
            && !self.providers.allows(Provider::P2p);
        let ruled_out =
            ruled_out.map(Obstacle::Setting).or(lacks_messages.then_some(Obstacle::NoMessages));
        let usual_score = if is_wished { BETTER } else { defaults::score(provider, layout, query) };
        let scored_by = score.map(|score| score.1).or(is_wished.then_some(&config::MCAST));
        let named = named.map(|(algorithm, setting)| (Some(algorithm), NAMED, Some(setting)));
        let usual = usual.into_iter().filter(|it| has_none || it.is_some());
        let usual = usual.map(|algorithm| (algorithm, usual_score, scored_by));
        let mut last = None;
        for (algorithm, usual, tuned_by) in named.into_iter().chain(usual) {
            let name = algorithm.map(Algorithm::name);
            if last.replace(name) == Some(name) {
                continue;
            }
            let choice = algorithm.map(|algorithm| self.parameters(algorithm, layout, query));
            let obstacle = ruled_out.or_else(|| obstacle(choice, layout, query));
            let (score, is_last_resort) = (score.map_or(usual, |score| score.0), false);
            _ = all.push(Candidate { provider, choice, score, tuned_by, obstacle, is_last_resort });
            // Only an obstacle of the algorithm's own calls for another of the same provider.
            if !matches!(obstacle, Some(Order | OneNode | OneRankEach | SeveralNodes(_))) {
                break;
            }
        }
        all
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
            // A call of several rounds must use banks, and an element must fit.
            Provider::Shm => (self.segment.unwrap_or(segment).max(8192))
                .max(query.unit.saturating_mul(layout.fullest as usize))
                .min(layout.segment.map_or(usize::MAX, Geometry::slot)),
            _ => self.segment.unwrap_or(segment),
        };
        Choice { algorithm, radix: self.radix.unwrap_or(radix).clamp(2, MAX_RADIX), segment }
    }
}
