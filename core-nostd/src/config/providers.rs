//! What the names in settings stand for, UCC's among them.

use super::{List, one_of};
use crate::coll::{Algorithm, Collective, Provider};
use core::fmt;

/// UCC's transports and layers that Sinew does not have.
const ELSEWHERE: &[&str] = &["cuda", "nccl", "rccl", "sharp", "doca_urom"];

pub(super) fn provider(name: &str) -> Option<Provider> {
    let ours = Provider::ALL.iter().copied().find(|provider| one_of(name, &[provider.name()]));
    ours.or(one_of(name, &["ucp"]).then_some(Provider::P2p))
}

/// The algorithms of UCC's `ucp`, in the order that it numbers them, each with the nearest of ours.
fn of_ucc(collective: Collective) -> &'static [(&'static str, &'static str)] {
    const KNOMIAL: (&str, &str) = ("knomial", "knomial");
    const RING: (&str, &str) = ("ring", "ring");
    const BRUCK: (&str, &str) = ("bruck", "bruck");
    const LINEAR: (&str, &str) = ("linear", "linear");
    const PAIRWISE: (&str, &str) = ("pairwise", "pairwise");
    const DOUBLE_TREE: (&str, &str) = ("dbt", "pipelined");
    match collective {
        Collective::Allgather => &[
            ("knomial", "bruck"),
            RING,
            ("neighbor", "ring"),
            BRUCK,
            ("sparbit", "bruck"),
            LINEAR,
            ("batched", "linear"),
        ],
        Collective::Allgatherv => &[RING, ("knomial", "bruck")],
        Collective::Allreduce => &[
            KNOMIAL,
            ("sra_knomial", "sra_knomial"),
            DOUBLE_TREE,
            ("sliding_window", "pipelined"),
            RING,
        ],
        Collective::Alltoall => &[PAIRWISE, BRUCK, ("onesided", "pairwise")],
        Collective::Alltoallv => &[PAIRWISE, ("hybrid", "pairwise"), ("onesided", "pairwise")],
        Collective::Bcast => &[KNOMIAL, ("sag_knomial", "sag_knomial"), DOUBLE_TREE],
        Collective::Gatherv | Collective::Scatterv => &[LINEAR],
        Collective::Reduce => &[KNOMIAL, DOUBLE_TREE, ("srg", "srg")],
        Collective::ReduceScatter | Collective::ReduceScatterv => &[RING, KNOMIAL],
        _ => &[KNOMIAL],
    }
}

pub(super) fn algorithm(
    collective: Collective,
    provider: Provider,
    name: &str,
) -> Option<&'static Algorithm> {
    collective.algorithm(provider, name).or_else(|| {
        let mut theirs = of_ucc(collective).iter().zip(0..);
        let (nearest, _) = theirs
            .find(|(known, number)| one_of(name, &[known.0]) || name.parse() == Ok(*number))?;
        collective.algorithm(provider, nearest.1)
    })
}

/// Says that an algorithm does not exist, and which do.
pub(super) struct Lacking<'a>(pub Option<Collective>, pub &'a str);

impl fmt::Display for Lacking<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Lacking(Some(collective), name) = self else {
            return write!(
                f,
                "no collective has an algorithm @{}; `sinew info algorithms` lists them",
                self.1
            );
        };
        write!(f, "{} has no algorithm @{name} there; it has", collective.name())?;
        collective
            .algorithms()
            .iter()
            .try_for_each(|known| write!(f, " {}:@{}", known.provider.name(), known.name))
    }
}

/// The value of `SINEW_COLL_PROVIDERS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Providers<'a>(List<'a>);

impl Default for Providers<'_> {
    fn default() -> Self {
        Providers(List::new("all"))
    }
}

impl<'a> Providers<'a> {
    /// `None` if the list is empty, or has a name that nobody uses.
    pub fn parse(text: &'a str) -> Option<Self> {
        let list = List::new(text);
        let known = |name| {
            provider(name).is_some() || one_of(name, &["all", "self"]) || one_of(name, ELSEWHERE)
        };
        (list.names().next().is_some() && list.names().all(known)).then_some(Providers(list))
    }

    /// Whether it lets `provider` be used.
    pub fn allows(self, wanted: Provider) -> bool {
        let covers =
            |named| named == wanted || (named, wanted) == (Provider::Mlx5, Provider::Mcast);
        self.0.names().any(|name| provider(name).is_some_and(covers) || one_of(name, &["all"]))
            != self.0.excludes
    }

    /// Whether it asks by name for a provider that takes only some calls, and needs messages itself.
    pub fn names_offload(self) -> bool {
        !self.0.excludes && self.0.names().filter_map(provider).any(Provider::offloads)
    }

    /// The names that were asked for and that Sinew does not have.
    pub fn skipped(self) -> impl Iterator<Item = &'a str> {
        self.0.names().filter(move |name| !self.0.excludes && one_of(name, ELSEWHERE))
    }
}

/// When the two-level algorithms are used: the value of `SINEW_COLL_LAYERS`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layers {
    /// Where they are expected to be faster.
    #[default]
    Auto,
    /// Only where a tuning entry names one.
    Basic,
    /// Wherever they can be.
    Hier,
}

impl Layers {
    /// `None` if the list is empty, or has a name that nobody uses.
    pub fn parse(text: &str) -> Option<Layers> {
        let list = List::new(text);
        let known = |name| one_of(name, &["basic", "hier", "all"]) || one_of(name, ELSEWHERE);
        match list.names().next() {
            _ if one_of(text, &["auto"]) => Some(Layers::Auto),
            Some(_) if list.names().all(known) => {
                Some(if list.allows("hier") { Layers::Hier } else { Layers::Basic })
            }
            _ => None,
        }
    }
}
