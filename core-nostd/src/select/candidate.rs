//! The ways that a call might be done, and what can stand in the way of each.

use super::Layout;
use crate::Bytes;
use crate::coll::tiles::LONGEST_BLOCK;
use crate::coll::{Algorithm, Collective, Provider, Shape};
use crate::config::Setting;
use core::fmt;

/// What the choice depends on in a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Query {
    /// What is asked.
    pub collective: Collective,
    /// Its [`Shape::message_size`].
    pub bytes: u64,
    /// The bytes that cannot be split: an element of a reduction, and otherwise 1.
    pub unit: usize,
    /// Whether the order of operands is free.
    pub commutative: bool,
}

impl Query {
    /// A call on bytes, in any order.
    pub const fn new(collective: Collective, bytes: u64) -> Query {
        Query { collective, bytes, unit: 1, commutative: true }
    }

    /// The query of a call.
    #[inline]
    pub fn of(shape: &Shape<'_>) -> Query {
        let Shape { collective, commutative, .. } = *shape;
        let unit = if collective.reduces() { shape.unit } else { 1 };
        Query { collective, bytes: shape.message_size(), unit, commutative }
    }
}

/// An algorithm and its parameters.
#[derive(Clone, Copy, Debug)]
pub struct Choice {
    /// What runs.
    pub algorithm: &'static Algorithm,
    /// For [`Shape::radix`].
    pub radix: u32,
    /// For [`Shape::segment`].
    pub segment: usize,
}

impl Choice {
    /// Gives `shape` the parameters.
    #[inline]
    pub fn apply(&self, shape: &mut Shape<'_>) {
        (shape.radix, shape.segment) = (self.radix, self.segment);
    }
}

/// The parameters that the algorithm reads, such as `radix 4`.
impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (radix, segment) = (self.radix, Bytes(self.segment as u64));
        match (self.algorithm.has_radix(), self.algorithm.has_segments()) {
            (true, true) => write!(f, "radix {radix}, segment {segment}"),
            (true, false) => write!(f, "radix {radix}"),
            (false, true) => write!(f, "segment {segment}"),
            (false, false) => Ok(()),
        }
    }
}

/// Why a candidate cannot take a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "its message describes each")]
pub enum Obstacle {
    #[error("ruled out by {}", .0.name)]
    Setting(&'static Setting),
    #[error("it has no {}", .0.name())]
    Unsupported(Collective),
    #[error("an element of {0} bytes is too long for its slots")]
    LongElement(usize),
    #[error("it needs an operation that commutes")]
    Order,
    #[error("the team has one node")]
    OneNode,
    #[error("the team's ranks are in {0} groups that share no memory")]
    SeveralNodes(u32),
    #[error("between nodes it needs p2p, which the list of providers leaves out")]
    NoMessages,
    #[error("the team has one rank per node")]
    OneRankEach,
    #[error("its blocks are over {LONGEST_BLOCK} bytes")]
    LongBlock,
    #[error("it is not set up")]
    NotSetUp,
}

/// One way that a call might be done.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    /// Whose it is.
    pub provider: Provider,
    /// `None` if the provider has no algorithm for the collective.
    pub choice: Option<Choice>,
    /// `u32::MAX` is `inf`.
    pub score: u32,
    /// The setting that gave it its score or named it.
    pub tuned_by: Option<&'static Setting>,
    /// Why it cannot run, if it cannot.
    pub obstacle: Option<Obstacle>,
    /// Whether the settings rule it out, but leave nothing else that can take the call.
    pub is_last_resort: bool,
}

/// Its name, such as `p2p ring`.
impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.provider.name())?;
        self.choice.map_or(Ok(()), |choice| write!(f, " {}", choice.algorithm.name()))
    }
}

/// Every candidate for a call, from the highest score down.
pub type Candidates = heapless::Vec<Candidate, 12>;

pub(super) fn obstacle(choice: Option<Choice>, layout: &Layout, query: &Query) -> Option<Obstacle> {
    let Some(Choice { algorithm, segment, .. }) = choice else {
        return Some(Obstacle::Unsupported(query.collective));
    };
    let has_columns = query.collective.scatters() && !algorithm.has_levels();
    let columns = if has_columns { layout.ranks as usize - 1 } else { 1 };
    match algorithm.provider {
        Provider::Shm if layout.nodes > 1 && !(algorithm.has_levels() && layout.has_levels()) => {
            Some(Obstacle::SeveralNodes(layout.nodes))
        }
        Provider::Shm if layout.segment.is_none() => Some(Obstacle::NotSetUp),
        Provider::Shm if query.unit.saturating_mul(columns) > segment => {
            Some(Obstacle::LongElement(query.unit))
        }
        provider if layout.nodes == 1 && (provider.offloads() || algorithm.is_two_level()) => {
            Some(Obstacle::OneNode)
        }
        _ if algorithm.is_two_level() && !layout.has_levels() => Some(Obstacle::OneRankEach),
        Provider::Mlx5 if query.bytes > LONGEST_BLOCK as u64 * u64::from(layout.ranks) => {
            Some(Obstacle::LongBlock)
        }
        Provider::Mlx5 if !layout.has_mlx5 => Some(Obstacle::NotSetUp),
        Provider::Mcast if !layout.has_mcast => Some(Obstacle::NotSetUp),
        _ => (!query.commutative && !algorithm.keeps_order()).then_some(Obstacle::Order),
    }
}
