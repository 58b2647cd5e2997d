//! A collective, apart from its buffers.

use super::reduction::{Reducer, Reduction};
use sinew_core::coll::Collective;
use std::marker::PhantomData;
use std::ops::Range;

/// A collective on elements of `T`, apart from its buffers. Each constructor takes what the
/// [`Team`](crate::Team) method of its name does.
///
/// | to run it | on two buffers | in place |
/// |---|---|---|
/// | and wait | [`Team::collective`](crate::Team::collective) | [`Team::collective_in_place`](crate::Team::collective_in_place) |
/// | without waiting | [`Scope::collective`](crate::Scope::collective) | [`Scope::collective_in_place`](crate::Scope::collective_in_place) |
/// | again and again | [`Team::persistent`](crate::Team::persistent) | [`Team::persistent_in_place`](crate::Team::persistent_in_place) |
///
/// In place, a rank gives the larger of its two buffers, and the smaller is its own block of that.
/// A rank that uses only one of the two gives that one.
#[derive(Clone, Debug)]
#[must_use]
pub struct Plan<'a, T>(pub(crate) Untyped<'a>, PhantomData<fn(T) -> T>);

#[derive(Clone, Debug)]
pub(crate) struct Untyped<'a> {
    pub collective: Collective,
    pub unit: usize,
    pub root: usize,
    pub reducer: Option<Reducer>,
    pub sends: &'a [Range<usize>],
    pub receives: &'a [Range<usize>],
}

macro_rules! constructors {
    ($($name:ident $collective:ident ($($argument:ident: $type:ty),*) { $($field:ident: $value:expr),* })*) => {$(
        #[doc = concat!("See [`Team::", stringify!($name), "`](crate::Team::", stringify!($name), ").")]
        #[inline]
        pub fn $name($($argument: $type),*) -> Self {
            Plan(Untyped { $($field: $value,)* ..Self::bare(Collective::$collective) }, PhantomData)
        }
    )*};
}

/// These move no data, so their buffers are ignored.
impl Plan<'_, u8> {
    constructors! {
        barrier Barrier() { root: 0 }
        fanin Fanin(root: usize) { root: root }
        fanout Fanout(root: usize) { root: root }
    }
}

impl<'a, T> Plan<'a, T> {
    #[inline]
    fn bare(collective: Collective) -> Untyped<'a> {
        let unit = size_of::<T>();
        Untyped { collective, unit, root: 0, reducer: None, sends: &[], receives: &[] }
    }

    constructors! {
        bcast Bcast(root: usize) { root: root }
        reduce Reduce(root: usize, op: impl Into<Reduction<T>>) { root: root, reducer: Some(op.into().0) }
        allreduce Allreduce(op: impl Into<Reduction<T>>) { reducer: Some(op.into().0) }
        gather Gather(root: usize) { root: root }
        gatherv Gatherv(root: usize, blocks: &'a [Range<usize>]) { root: root, receives: blocks }
        scatter Scatter(root: usize) { root: root }
        scatterv Scatterv(root: usize, blocks: &'a [Range<usize>]) { root: root, sends: blocks }
        allgather Allgather() { root: 0 }
        allgatherv Allgatherv(blocks: &'a [Range<usize>]) { receives: blocks }
        alltoall Alltoall() { root: 0 }
        alltoallv Alltoallv(sends: &'a [Range<usize>], receives: &'a [Range<usize>]) { sends: sends, receives: receives }
        reduce_scatter ReduceScatter(op: impl Into<Reduction<T>>) { reducer: Some(op.into().0) }
        reduce_scatterv ReduceScatterv(blocks: &'a [Range<usize>], op: impl Into<Reduction<T>>) { sends: blocks, reducer: Some(op.into().0) }
        scan Scan(op: impl Into<Reduction<T>>) { reducer: Some(op.into().0) }
        exscan Exscan(op: impl Into<Reduction<T>>) { reducer: Some(op.into().0) }
    }
}
