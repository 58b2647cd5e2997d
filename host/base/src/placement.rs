//! Which processors `sinew run` gives each rank.

use crate::sys::processors::Processors;
use crate::sys::topology::Machine;

/// The parts of a machine that ranks can be spread over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spread {
    Socket,
    Numa,
    Cache,
}

impl Spread {
    pub const ALL: &[Spread] = &[Spread::Socket, Spread::Numa, Spread::Cache];

    pub fn name(self) -> &'static str {
        match self {
            Spread::Socket => "socket",
            Spread::Numa => "numa",
            Spread::Cache => "cache",
        }
    }
}

/// The allowed cores that share a cache and a NUMA domain. Either may be the larger.
type Group = Vec<Processors>;

/// The processors of each rank, among those that are `allowed`. Neighbouring ranks are near each other.
pub fn place(
    machine: &Machine,
    allowed: &Processors,
    ranks: usize,
    spread: Option<Spread>,
) -> Vec<Processors> {
    let groups = groups(machine, allowed);
    if ranks == 1 || groups.is_empty() {
        return vec![allowed.clone(); ranks];
    }
    let Some(spread) = spread else {
        // Each group takes a pair before any takes more, so that even two ranks share a cache.
        let mut left = ranks;
        let pairs = groups.iter().map(|cores| {
            let count = if cores.len() < 2 { 0 } else { left.min(2) };
            left -= count;
            count
        });
        return in_groups(&groups, pairs.collect(), ranks);
    };
    let part = |cores: &Group| {
        let found = machine.locality(&cores[0]);
        match spread {
            Spread::Socket => (found.socket, 0),
            Spread::Numa => (found.socket, found.domain),
            Spread::Cache => (found.socket, found.cache),
        }
    };
    let parts = Vec::from_iter(groups.chunk_by(|a, b| part(a) == part(b)));
    if ranks <= parts.len() {
        return (0..ranks)
            .map(|rank| union(share(&parts, rank, ranks)[0].iter().flatten()))
            .collect();
    }
    let counts =
        deal(&Vec::from_iter(parts.iter().map(|part| part.concat())), vec![1; parts.len()], ranks);
    let in_part = |(groups, ranks): (&[Group], usize)| match ranks <= groups.len() {
        true => (0..ranks).map(|rank| union(share(groups, rank, ranks).iter().flatten())).collect(),
        false => in_groups(groups, vec![1; groups.len()], ranks),
    };
    parts.into_iter().zip(counts).flat_map(in_part).collect()
}

/// Those of one socket, one domain or one cache come together.
fn groups(machine: &Machine, allowed: &Processors) -> Vec<Group> {
    let mut cores = machine.cores(allowed);
    let place = |core: &Processors| {
        let found = machine.locality(core);
        (found.socket, found.domain, found.cache)
    };
    cores.sort_by_cached_key(place);
    cores.chunk_by(|a, b| place(a) == place(b)).map(Vec::from).collect()
}

/// Raises the groups' `counts` until they hold all ranks. Each goes where it then has the most cores, or once the cores
/// have run out the most threads.
fn deal(groups: &[Group], mut counts: Vec<usize>, ranks: usize) -> Vec<usize> {
    let mut sizes = Vec::from_iter(groups.iter().map(Vec::len));
    if ranks > sizes.iter().sum() {
        counts.clone_from(&sizes);
        sizes = groups.iter().map(|cores| cores.iter().map(Processors::len).sum()).collect();
    }
    for _ in counts.iter().sum()..ranks {
        let by_load = |&a: &usize, &b: &usize| {
            ((counts[a] + 1) * sizes[b]).cmp(&((counts[b] + 1) * sizes[a]))
        };
        let lightest = (0..groups.len()).min_by(by_load).expect("there is a group");
        counts[lightest] += 1;
    }
    counts
}

/// Places ranks so that none straddles groups. Each group gets its count at least.
fn in_groups(groups: &[Group], counts: Vec<usize>, ranks: usize) -> Vec<Processors> {
    let counts = deal(groups, counts, ranks);
    groups.iter().zip(counts).flat_map(|(cores, ranks)| on_cores(cores, ranks)).collect()
}

/// Whole cores while there are enough, and else the threads of one.
fn on_cores(cores: &[Processors], ranks: usize) -> Vec<Processors> {
    if ranks <= cores.len() {
        return (0..ranks).map(|rank| union(share(cores, rank, ranks))).collect();
    }
    let each = Vec::from_iter(cores.iter().map(|core| vec![core.clone()]));
    let on_core = |(core, ranks): (&Processors, usize)| {
        let threads = Vec::from_iter(core.iter());
        (0..ranks).map(move |rank| share(&threads, rank, ranks).iter().copied().collect())
    };
    cores.iter().zip(deal(&each, Vec::new(), ranks)).flat_map(on_core).collect()
}

fn share<T>(all: &[T], rank: usize, ranks: usize) -> &[T] {
    let first = rank * all.len() / ranks;
    &all[first..((rank + 1) * all.len() / ranks).max(first + 1)]
}

fn union<'a>(cores: impl IntoIterator<Item = &'a Processors>) -> Processors {
    cores.into_iter().flat_map(Processors::iter).collect()
}
