//! The schedules, and the choice among them.

mod allreduce;
mod exchange;
mod tree;

use super::schedule::{Algorithm, Collective, Shape, Steps};

const fn algorithm(
    collective: Collective,
    name: &'static str,
    schedule: fn(&Shape, &mut Steps<'_>),
) -> Algorithm {
    Algorithm { collective, name, schedule, scratch: |_| 0 }
}

static DISSEMINATION: Algorithm =
    algorithm(Collective::Barrier, "dissemination", exchange::dissemination);
static TREE_BARRIER: Algorithm = algorithm(Collective::Barrier, "knomial", tree::barrier);
static TREE_BCAST: Algorithm = algorithm(Collective::Bcast, "knomial", tree::bcast);
static DOUBLING: Algorithm = Algorithm {
    scratch: Shape::bytes,
    ..algorithm(Collective::Allreduce, "recursive_doubling", allreduce::doubling)
};
static HALVING: Algorithm = Algorithm {
    scratch: Shape::bytes,
    ..algorithm(Collective::Allreduce, "sra", allreduce::halving)
};
static BRUCK: Algorithm = algorithm(Collective::Allgather, "bruck", exchange::allgather_bruck);
static PAIRWISE: Algorithm =
    algorithm(Collective::Alltoall, "pairwise", exchange::alltoall_pairwise);

/// Every algorithm.
pub static ALGORITHMS: &[&Algorithm] =
    &[&DISSEMINATION, &TREE_BARRIER, &TREE_BCAST, &DOUBLING, &HALVING, &BRUCK, &PAIRWISE];

/// The algorithm for a call. Every rank reaches the same choice if all agree on `crowded`, which
/// says that ranks share cores, so that the number of messages matters more than their depth.
#[inline]
pub fn choose(collective: Collective, shape: &Shape, crowded: bool) -> &'static Algorithm {
    match collective {
        Collective::Barrier if crowded && shape.size > 2 => &TREE_BARRIER,
        Collective::Barrier => &DISSEMINATION,
        Collective::Bcast => &TREE_BCAST,
        Collective::Allreduce if shape.bytes() <= 16 << 10 => &DOUBLING,
        Collective::Allreduce => &HALVING,
        Collective::Allgather => &BRUCK,
        Collective::Alltoall => &PAIRWISE,
    }
}

/// The number of doublings that take 1 to at least `size`.
#[inline]
fn doublings(size: u32) -> u32 {
    u32::BITS - (size - 1).leading_zeros()
}
