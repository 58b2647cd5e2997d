//! The catalogue of schedules.

mod aggregated;
mod bruck;
mod cube;
mod direct;
mod levels;
mod parts;
mod pipeline;
mod ring;
mod scan;
mod shared;
mod tree;
mod two_level;

use super::schedule::{Algorithm, Provider, Uses};
use super::{Collective, Shape};
use levels::{Blocks, Listed, Vector};
use parts::{none, vectors};

/// Each line is a provider, a name, a schedule, the room that it needs, and its `Uses`. Those that work by levels
/// come last, each with its stages in place of the schedule and the room.
macro_rules! list {
    ($($provider:ident $name:literal $schedule:path, $room:path $(, $uses:ident)*;)* $(+ $levels:literal $stages:ty $(, $needs:ident)*;)*) => {
        const { &[$(Algorithm {
            provider: Provider::$provider,
            name: $name,
            uses: Uses::empty()$(.union(Uses::$uses))*,
            schedule: $schedule,
            room: |shape| $room(shape),
            network: None,
        },)* $(levels::algorithm::<$stages>($levels, Uses::empty()$(.union(Uses::$needs))*),)*] }
    };
}

impl Collective {
    /// Every way of doing it. Each provider's first takes any call that the provider does.
    pub fn algorithms(self) -> &'static [Algorithm] {
        match self {
            Collective::Barrier => list! {
                P2p "dissemination" bruck::barrier, none, RADIX;
                P2p "knomial" tree::barrier, none, RADIX;
                P2p "two_level" two_level::barrier, none, RADIX, NODES;
                Shm "direct" shared::signals, none;
                + "levels" Vector<false>, RADIX;
            },
            Collective::Fanin => list! {
                P2p "knomial" tree::fanin, none, RADIX;
                Shm "direct" shared::signals, none;
                + "levels" Vector<false>, RADIX;
            },
            Collective::Fanout => list! {
                P2p "knomial" tree::bcast, none, RADIX;
                Shm "direct" shared::signals, none;
                + "levels" Vector<false>, RADIX;
            },
            Collective::Bcast => list! {
                P2p "knomial" tree::bcast, none, RADIX;
                P2p "sag_knomial" bruck::bcast, none, RADIX;
                P2p "pipelined" pipeline::bcast, none, RADIX, SEGMENT;
                P2p "two_level" two_level::bcast, none, RADIX, NODES;
                Shm "direct" shared::bcast, shared::piece, SEGMENT;
                Shm "streamed" shared::bcast, shared::piece, SEGMENT, STREAMS;
                Mcast "multicast" two_level::multicast_bcast, none;
                + "levels" Vector<false>, RADIX, SEGMENT;
            },
            Collective::Reduce => list! {
                P2p "knomial" tree::reduce, vectors, RADIX;
                P2p "srg" cube::reduce, cube::room, RADIX;
                P2p "pipelined" pipeline::reduce, pipeline::room, RADIX, SEGMENT, COMMUTING;
                P2p "two_level" two_level::reduce, vectors, RADIX, NODES, COMMUTING;
                Shm "direct" shared::reduce, shared::piece, SEGMENT;
                Shm "streamed" shared::reduce, shared::piece, SEGMENT, STREAMS;
                + "levels" Vector<false>, RADIX, SEGMENT, COMMUTING;
                + "levels_split" Vector<true>, RADIX, SEGMENT, COMMUTING;
            },
            Collective::Allreduce => list! {
                P2p "knomial" cube::exchange, vectors, RADIX;
                P2p "recursive_doubling" cube::doubling, Shape::bytes;
                P2p "sra_knomial" cube::allreduce, cube::room, RADIX;
                P2p "ring" ring::allreduce, ring::room, COMMUTING, ORDERS_TWO;
                P2p "tree" tree::allreduce, vectors, RADIX;
                P2p "pipelined" pipeline::allreduce, pipeline::room, RADIX, SEGMENT, COMMUTING;
                P2p "two_level" two_level::allreduce, two_level::room, RADIX, NODES, COMMUTING;
                Shm "direct" shared::reduce, shared::piece, SEGMENT;
                Shm "split" shared::split, shared::piece, SEGMENT;
                Shm "streamed" shared::reduce, shared::piece, SEGMENT, STREAMS;
                Shm "split_streamed" shared::split, shared::piece, SEGMENT, STREAMS;
                + "levels" Vector<false>, RADIX, SEGMENT, COMMUTING;
                + "levels_split" Vector<true>, RADIX, SEGMENT, COMMUTING;
            },
            Collective::Gather => list! {
                P2p "knomial" tree::rooted, tree::subtree_room, RADIX;
                P2p "linear" direct::rooted, none, RADIX;
                Shm "direct" shared::gather, shared::piece, SEGMENT;
                Shm "streamed" shared::gather, shared::piece, SEGMENT, STREAMS;
                + "levels" Blocks, RADIX, SEGMENT;
            },
            Collective::Scatter => list! {
                P2p "knomial" tree::rooted, tree::subtree_room, RADIX;
                P2p "linear" direct::rooted, none, RADIX;
                Shm "direct" shared::scatter, shared::row, SEGMENT;
                Shm "streamed" shared::scatter, shared::row, SEGMENT, STREAMS;
                + "levels" Blocks, RADIX, SEGMENT;
            },
            Collective::Gatherv | Collective::Scatterv => list! {
                P2p "linear" direct::rooted, none, RADIX;
            },
            Collective::Allgather => list! {
                P2p "bruck" bruck::allgather, none, RADIX;
                P2p "ring" ring::allgather, none;
                P2p "linear" direct::allgather, none, RADIX;
                P2p "tree" tree::allgather, none, RADIX;
                P2p "two_level" two_level::allgather, Shape::total, RADIX, NODES;
                Shm "direct" shared::allgather, shared::piece, SEGMENT, TRADES;
                Shm "streamed" shared::gather, shared::piece, SEGMENT, STREAMS;
                Mcast "multicast" two_level::multicast_allgather, Shape::total;
                + "levels" Blocks, RADIX, SEGMENT;
            },
            Collective::Allgatherv => list! {
                P2p "bruck" bruck::allgather, Shape::total, RADIX;
                P2p "ring" ring::allgather, none;
                P2p "linear" direct::allgather, none, RADIX;
                Shm "direct" shared::gather, shared::piece, SEGMENT;
                Shm "streamed" shared::gather, shared::piece, SEGMENT, STREAMS;
                + "levels" Listed, RADIX, SEGMENT;
            },
            Collective::Alltoall => list! {
                P2p "pairwise" direct::alltoall, direct::alltoall_room, RADIX;
                P2p "bruck" bruck::alltoall, bruck::alltoall_room, RADIX;
                P2p "two_level" aggregated::alltoall, aggregated::room, NODES;
                Shm "direct" shared::alltoall, shared::row, SEGMENT, TRADES;
                Shm "streamed" shared::exchange, shared::row, SEGMENT, STREAMS;
                Mlx5 "transpose" aggregated::shared, aggregated::shared_room, RADIX, NODES;
            },
            Collective::Alltoallv => list! {
                P2p "pairwise" direct::alltoall, direct::alltoall_room, RADIX;
            },
            Collective::ReduceScatter => list! {
                P2p "pairwise" direct::reduce_scatter, direct::reduce_scatter_room, RADIX;
                P2p "knomial" cube::reduce_scatter, cube::reduce_scatter_room, RADIX, COMMUTING;
                P2p "ring" ring::reduce_scatter, ring::room, COMMUTING, ORDERS_TWO;
                Shm "direct" shared::reduce_scatter, shared::row, SEGMENT;
                Shm "streamed" shared::reduce_scatter, shared::row, SEGMENT, STREAMS;
                + "levels" Vector<false>, RADIX, SEGMENT, COMMUTING;
                + "levels_split" Vector<true>, RADIX, SEGMENT, COMMUTING;
            },
            Collective::ReduceScatterv => list! {
                P2p "pairwise" direct::reduce_scatter, direct::reduce_scatter_room, RADIX;
                P2p "knomial" cube::reduce_scatter, cube::reduce_scatter_room, RADIX, COMMUTING;
                P2p "ring" ring::reduce_scatter, ring::room, COMMUTING, ORDERS_TWO;
                Shm "direct" shared::reduce_scatter, shared::row, SEGMENT;
                Shm "streamed" shared::reduce_scatter, shared::row, SEGMENT, STREAMS;
            },
            Collective::Scan | Collective::Exscan => list! {
                P2p "knomial" scan::knomial, vectors, RADIX;
                P2p "pipelined" scan::chain, pipeline::room, SEGMENT;
                Shm "direct" shared::reduce, shared::piece, SEGMENT;
                Shm "streamed" shared::reduce, shared::piece, SEGMENT, STREAMS;
            },
        }
    }

    /// The provider's algorithm of this name, in any letter case.
    pub fn algorithm(self, provider: Provider, name: &str) -> Option<&'static Algorithm> {
        let mut all = self.algorithms().iter();
        all.find(|known| known.provider == provider && known.name.eq_ignore_ascii_case(name))
    }
}
