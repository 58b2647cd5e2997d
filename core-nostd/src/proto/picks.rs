//! Protocols that are named for ranges of sizes: entries between `#`, each of qualifiers between
//! `:`, in any order, as for collectives.

use super::Protocol;
use crate::lane::Lanes;
use crate::memory::Kind;
use crate::text::{one_of, size_range};

/// What is wrong with a text of [`Picks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "its message describes each")]
pub enum Mistake<'a> {
    #[error(
        "{0:?} is not a list of lanes (shm,tcp), a range of sizes (8K-64K, 1M-inf), heap, buffer, or one of @eager-short, @eager-copy, @eager-multi, @eager-streamed, @rndv-pipeline, @rndv-streamed, @rndv-get and @rndv-split"
    )]
    Unknown(&'a str),
    #[error("{0:?} is the second qualifier of its kind in its entry; put # between entries")]
    Repeated(&'a str),
    #[error("{0:?} names no @protocol")]
    NoEffect(&'a str),
}

/// The value of `SINEW_PROTO_TUNE`, such as `shm:16K-128K:@eager-multi`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Picks<'a>(&'a str);

const KINDS: [(&str, Kind); 2] = [("heap", Kind::Ordinary), ("buffer", Kind::Shared)];

/// A qualifier that is left out stands for everything.
#[derive(Default)]
struct Entry {
    lanes: Option<Lanes>,
    kind: Option<Kind>,
    sizes: Option<(u64, u64)>,
    protocol: Option<Protocol>,
}

impl Entry {
    fn parse(text: &str) -> Result<Entry, Mistake<'_>> {
        let mut entry = Entry::default();
        for word in text.split(':').map(str::trim).filter(|word| !word.is_empty()) {
            let name = word.trim_start_matches('@').trim();
            let repeated = if let Some(&protocol) =
                Protocol::ALL.iter().find(|known| one_of(name, &[known.name()]))
            {
                entry.protocol.replace(protocol).is_some()
            } else if let Some(&(_, kind)) = KINDS.iter().find(|known| one_of(word, &[known.0])) {
                entry.kind.replace(kind).is_some()
            } else if let Some(sizes) = size_range(word) {
                entry.sizes.replace(sizes).is_some()
            } else if let Some(lanes) = Lanes::parse(word) {
                entry.lanes.replace(lanes).is_some()
            } else {
                return Err(Mistake::Unknown(word));
            };
            if repeated {
                return Err(Mistake::Repeated(word));
            }
        }
        entry.protocol.ok_or(Mistake::NoEffect(text)).map(|_| entry)
    }
}

impl<'a> Picks<'a> {
    /// Reads a text.
    pub fn parse(text: &'a str) -> Result<Picks<'a>, Mistake<'a>> {
        Picks(text).entries().try_for_each(|entry| entry.map(drop)).map(|()| Picks(text))
    }

    fn entries(self) -> impl Iterator<Item = Result<Entry, Mistake<'a>>> {
        self.0.split('#').map(str::trim).filter(|text| !text.is_empty()).map(Entry::parse)
    }

    /// The first size, the last size and the protocol of each entry for any of these lanes, and for
    /// this kind of memory. A later one overrides an earlier.
    pub fn of(self, lanes: Lanes, kind: Kind) -> impl Iterator<Item = (u64, u64, Protocol)> {
        self.entries().flatten().filter_map(move |entry| {
            let (first, last) = entry.sizes.unwrap_or((0, u64::MAX));
            let applies = entry.lanes.is_none_or(|named| named.intersects(lanes))
                && entry.kind.is_none_or(|named| named == kind);
            Some((first, last, entry.protocol.filter(|_| applies)?))
        })
    }
}
