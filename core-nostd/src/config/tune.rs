//! UCC's grammar for scores: entries between `#`, each of qualifiers between `:`, in any order.

use super::{one_of, providers, range, size_range, unless_inf};
use crate::coll::{Algorithm, Collective, Provider};
use core::fmt;

/// What is wrong with a tuning text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "its message describes each")]
pub enum Mistake<'a> {
    #[error(
        "{0:?} is not a list of collectives (allreduce,bcast), of sizes (0-4k,1M-inf) or of team sizes ([2-8,64]), a provider (p2p, shm, mcast, mlx5), a memory type (host), a score (0 to inf) or an @algorithm"
    )]
    Unknown(&'a str),
    #[error("{0:?} is the second qualifier of its kind in its entry; put # between entries")]
    Repeated(&'a str),
    #[error("{0:?} has neither a score nor an @algorithm")]
    NoEffect(&'a str),
    #[error("{0:?} is about another provider; put it in SINEW_COLL_TUNE")]
    OtherProvider(&'a str),
    #[error(fmt = lacking)]
    NoAlgorithm(Option<Collective>, &'a str),
}

/// Says that an algorithm does not exist, and which do.
fn lacking(call: &Option<Collective>, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let Some(call) = call else {
        let advice = "`sinew info algorithms` lists them";
        return write!(f, "no collective has an algorithm @{name}; {advice}");
    };
    write!(f, "{} has no algorithm @{name} there; it has", call.name())?;
    call.algorithms().iter().try_for_each(|it| write!(f, " {}:@{}", it.provider.name(), it.name))
}

/// The value of a `*_TUNE` setting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tune<'a>(&'a str);

/// One entry. A qualifier that is left out stands for everything.
#[derive(Clone, Copy, Default)]
pub(crate) struct Entry<'a> {
    /// One bit for each.
    collectives: Option<u32>,
    provider: Option<Provider>,
    sizes: Option<&'a str>,
    teams: Option<&'a str>,
    host: Option<bool>,
    pub score: Option<u32>,
    algorithm: Option<&'a str>,
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim)
}

fn number(text: &str) -> Option<u64> {
    text.parse().ok()
}

fn team_range(text: &str) -> Option<(u64, u64)> {
    number(text).map(|size| (size, size)).or_else(|| range(text, number))
}

fn collective_bit(name: &str) -> Option<u32> {
    Some(1 << *Collective::ALL.iter().find(|known| one_of(name, &[known.name()]))? as u32)
}

fn is_memory_type(name: &str) -> bool {
    one_of(name, &["host"])
        || one_of(name, &["cuda", "cuda-managed", "cuda_managed", "cudamanaged"])
        || one_of(name, &["rocm", "rocm-managed", "rocm_managed", "rocmmanaged"])
}

impl<'a> Entry<'a> {
    fn parse(text: &'a str) -> Result<Entry<'a>, Mistake<'a>> {
        let mut entry = Entry::default();
        for word in text.split(':').map(str::trim).filter(|word| !word.is_empty()) {
            let teams = word.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
            let repeated = if let Some(bits) =
                items(word).try_fold(0, |bits, name| Some(bits | collective_bit(name)?))
            {
                entry.collectives.replace(bits).is_some()
            } else if let Some(provider) = providers::provider(word) {
                entry.provider.replace(provider).is_some()
            } else if items(word).all(is_memory_type) {
                entry.host.replace(items(word).any(|name| one_of(name, &["host"]))).is_some()
            } else if let Some(score) = unless_inf(word, number) {
                entry.score.replace(score.try_into().unwrap_or(u32::MAX)).is_some()
            } else if items(word).all(|sizes| size_range(sizes).is_some()) {
                entry.sizes.replace(word).is_some()
            } else if let Some(teams) =
                teams.filter(|teams| items(teams).all(|sizes| team_range(sizes).is_some()))
            {
                entry.teams.replace(teams).is_some()
            } else if let Some(name) = word.strip_prefix('@') {
                entry.algorithm.replace(name.trim()).is_some()
            } else {
                return Err(Mistake::Unknown(word));
            };
            if repeated {
                return Err(Mistake::Repeated(word));
            }
        }
        Ok(entry)
    }

    fn covers(&self, collective: Collective) -> bool {
        self.collectives.is_none_or(|bits| bits >> collective as u32 & 1 == 1)
    }

    pub fn algorithm(&self, call: Collective, by: Provider) -> Option<&'static Algorithm> {
        providers::algorithm(call, by, self.algorithm?)
    }

    /// Whether it speaks of this provider's part in this collective. One that names an algorithm
    /// speaks only of the providers that have it.
    fn concerns(&self, collective: Collective, provider: Provider) -> bool {
        self.covers(collective)
            && self.provider.is_none_or(|named| named == provider)
            && (self.algorithm.is_none() || self.algorithm(collective, provider).is_some())
    }

    /// Each collective that is listed must have the algorithm, and some must if none is listed.
    fn check_algorithm(&self, only: &[Provider]) -> Result<(), Mistake<'a>> {
        let Some(name) = self.algorithm.filter(|_| self.host != Some(false)) else { return Ok(()) };
        let has = |collective: &Collective| {
            only.iter().any(|&provider| self.concerns(*collective, provider))
        };
        let mut listed =
            Collective::ALL.iter().copied().filter(|&collective| self.covers(collective));
        let lacking = match self.collectives {
            Some(_) => listed.find(|collective| !has(collective)).map(Some),
            None => (!listed.any(|collective| has(&collective))).then_some(None),
        };
        lacking.map_or(Ok(()), |collective| Err(Mistake::NoAlgorithm(collective, name)))
    }

    /// Its ranges of sizes. Both ends are included.
    pub fn sizes(&self) -> impl Iterator<Item = (u64, u64)> + use<'a> {
        items(self.sizes.unwrap_or("0-inf")).filter_map(size_range)
    }

    /// Its ranges of team sizes.
    pub fn teams(&self) -> impl Iterator<Item = (u64, u64)> + use<'a> {
        items(self.teams.unwrap_or("0-inf")).filter_map(team_range)
    }
}

impl<'a> Tune<'a> {
    /// Reads a text that is about these providers.
    pub fn parse(text: &'a str, only: &[Provider]) -> Result<Tune<'a>, Mistake<'a>> {
        for text in Tune(text).texts() {
            let entry = Entry::parse(text)?;
            if entry.score.is_none() && entry.algorithm.is_none() {
                return Err(Mistake::NoEffect(text));
            }
            if entry.provider.is_some_and(|named| !only.contains(&named)) {
                return Err(Mistake::OtherProvider(text));
            }
            entry.check_algorithm(only)?;
        }
        Ok(Tune(text))
    }

    fn texts(self) -> impl Iterator<Item = &'a str> {
        self.0.split('#').map(str::trim).filter(|text| !text.is_empty())
    }

    /// The entries of a profile for one collective. Each starts with its name, so the rest are not read.
    pub(crate) fn measured(
        text: &'a str,
        collective: Collective,
        provider: Provider,
    ) -> impl Iterator<Item = Entry<'a>> {
        let is_about = move |name: &str| one_of(name.trim(), &[collective.name()]);
        let texts = Tune(text).texts().filter(move |it| it.split(':').next().is_some_and(is_about));
        texts.flat_map(move |text| Tune(text).entries(collective, provider, 0))
    }

    /// The entries for a provider's part in a collective.
    pub(super) fn concerning(
        self,
        call: Collective,
        by: Provider,
    ) -> impl Iterator<Item = Entry<'a>> {
        let entries = self.texts().filter_map(|text| Entry::parse(text).ok());
        entries.filter(move |entry| entry.concerns(call, by) && entry.host != Some(false))
    }

    /// Those of them that are for a team of `ranks`.
    pub(crate) fn entries(
        self,
        call: Collective,
        by: Provider,
        ranks: u32,
    ) -> impl Iterator<Item = Entry<'a>> {
        let covers = move |(first, last)| (first..=last).contains(&u64::from(ranks));
        self.concerning(call, by).filter(move |entry| entry.teams().any(covers))
    }
}
