//! Digests of what settings mean, which ranks compare. They depend on neither spelling, compiler nor byte order.

use super::{Entry, Tune};
use crate::coll::{Collective, Provider};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// A digest of these numbers, in their order.
pub fn digest(numbers: impl IntoIterator<Item = u64>) -> u64 {
    numbers.into_iter().fold(0, |seed, number| xxh3_64_with_seed(&number.to_le_bytes(), seed))
}

/// A digest of the entries that each provider has for each collective.
fn of_entries<'a, I: Iterator<Item = Entry<'a>>>(
    entries: impl Fn(Collective, Provider) -> I,
) -> u64 {
    let of_entry = |entry: Entry<'_>, call, by| {
        let name = entry.algorithm(call, by).map_or("", |algorithm| algorithm.name);
        let sizes = digest(entry.sizes().flat_map(<[u64; 2]>::from));
        let teams = digest(entry.teams().flat_map(<[u64; 2]>::from));
        digest([xxh3_64(name.as_bytes()), entry.score.map_or(u64::MAX, u64::from), sizes, teams])
    };
    let all =
        Collective::ALL.iter().flat_map(|&call| Provider::ALL.iter().map(move |&by| (call, by)));
    digest(all.map(|(call, by)| digest(entries(call, by).map(|entry| of_entry(entry, call, by)))))
}

impl Tune<'_> {
    /// Equal for texts whose entries say the same.
    pub fn digest(self) -> u64 {
        of_entries(|call, by| self.concerning(call, by))
    }

    /// The same for the entries of a profile.
    pub fn measured_digest(text: &str) -> u64 {
        of_entries(|call, by| Tune::measured(text, call, by))
    }
}
