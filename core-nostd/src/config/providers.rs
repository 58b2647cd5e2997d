//! What the names in settings stand for, UCC's among them.

use super::{List, one_of};
use crate::coll::{Algorithm, Collective, Provider};

/// UCC's transports and layers that Sinew does not have.
const ELSEWHERE: &[&str] = &["cuda", "nccl", "rccl", "sharp", "doca_urom"];

pub(super) fn provider(name: &str) -> Option<Provider> {
    let ours = Provider::ALL.iter().copied().find(|provider| one_of(name, &[provider.name()]));
    ours.or(one_of(name, &["ucp"]).then_some(Provider::P2p))
}

/// The algorithms of UCC's `ucp`, in the order that it numbers them.
fn of_ucc(collective: Collective) -> &'static str {
    match collective {
        Collective::Allgather => "knomial ring neighbor bruck sparbit linear batched",
        Collective::Allreduce => "knomial sra_knomial dbt sliding_window ring",
        Collective::Alltoall => "pairwise bruck onesided",
        Collective::Alltoallv => "pairwise hybrid onesided",
        Collective::Bcast => "knomial sag_knomial dbt",
        Collective::Gatherv | Collective::Scatterv => "linear",
        Collective::Reduce => "knomial dbt srg",
        Collective::Allgatherv | Collective::ReduceScatter | Collective::ReduceScatterv => {
            "ring knomial"
        }
        _ => "knomial",
    }
}

/// Our algorithm of this name, or else the nearest to UCC's of this name or number.
pub(super) fn algorithm(call: Collective, by: Provider, name: &str) -> Option<&'static Algorithm> {
    call.algorithm(by, name).or_else(|| {
        let is_named = |it: &(usize, &str)| one_of(name, &[it.1]) || name.parse() == Ok(it.0);
        let nearest = match of_ucc(call).split(' ').enumerate().find(is_named)?.1 {
            "knomial" if matches!(call, Collective::Allgather | Collective::Allgatherv) => "bruck",
            "sparbit" => "bruck",
            "neighbor" => "ring",
            "batched" => "linear",
            "dbt" | "sliding_window" => "pipelined",
            "onesided" | "hybrid" => "pairwise",
            same => same,
        };
        call.algorithm(by, nearest)
    })
}

/// The value of `SINEW_COLL_PROVIDERS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, smart_default::SmartDefault)]
pub struct Providers<'a>(#[default(List::new("all"))] List<'a>);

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
