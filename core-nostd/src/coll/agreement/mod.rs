//! How the survivors of a team come to one view of it, though more of them die meanwhile.
//!
//! Four waves run along a binomial tree that mends itself. Views are merged on the way up, the root proposes the result,
//! the ranks accept it from the leaves up, and the root commits it. So nobody decides before every living rank has the
//! view, and a rank that has decided may leave. A new root proposes the view that it has accepted, if it has, under its
//! own rank as a higher ballot.
//!
//! Each message lists the ranks that its sender knows to be lost, so both ends of an edge come to see the same tree.

mod message;
mod tree;

pub use message::{AgreementId, Kind, Message};

use crate::table::{Full, NONE, Storage, Table};
use message::Header;
use tree::{RankSet, Tree, first_parent};
use zerocopy::IntoBytes;

/// How a rank's part has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Every survivor has the same view.
    Decided,
    /// The others have given this rank up for lost.
    LeftOut,
}

/// What has passed between this rank and another.
#[derive(Clone, Copy)]
struct Edge {
    rank: u32,
    has_reported: bool,
    /// The ballot that its subtree has accepted.
    accepted: Option<u32>,
    /// The last message to it, and its ballot.
    told: Option<(Kind, Option<u32>)>,
    /// It may be alive and waiting, though it counts as lost.
    is_excluded: bool,
}

/// One rank's part. Give it each message and each loss, and after that [poll](Agreement::poll) it until it is silent.
pub struct Agreement<S: Storage> {
    id: AgreementId,
    tree: Tree<S>,
    edges: S::Peers<Edge>,
    /// The root whose view this rank has accepted. Until then the view is that of its subtree so far.
    ballot: Option<u32>,
    highest: u32,
    is_unready: bool,
    absent: RankSet<S>,
    outcome: Option<Outcome>,
}

impl<S: Storage> Agreement<S> {
    /// Begins as `rank` of `size`, with a number of its own and a flag.
    pub fn new(id: AgreementId, rank: u32, size: u32, number: u32, is_unready: bool) -> Self {
        let (lost, edges, absent, ballot, outcome) = Default::default();
        let tree = Tree { rank, size, lost };
        Agreement { id, tree, edges, ballot, highest: number, is_unready, absent, outcome }
    }

    /// Takes the loss of a rank, which needs no telling.
    pub fn lose(&mut self, rank: u32) -> Result<(), Full> {
        if self.outcome.is_some() || rank >= self.tree.size {
            Ok(())
        } else if rank == self.tree.rank {
            self.outcome = Some(Outcome::LeftOut);
            Ok(())
        } else {
            self.tree.lost.insert(rank)
        }
    }

    /// Takes another rank's word for a loss. If only a link has broken, the lost rank may be waiting for this one.
    pub fn believe_lost(&mut self, rank: u32) -> Result<(), Full> {
        if !self.tree.lost.has(rank) && self.tree.neighbours().any(|it| it == rank) {
            self.edge_mut(rank)?.is_excluded = true;
        }
        self.lose(rank)
    }

    /// Takes a message of this agreement.
    pub fn hear(&mut self, from: u32, message: &Message<'_>) -> Result<(), Full> {
        let Header { kind, is_unready, ballot, highest, .. } = message.header;
        let ballot = Some(ballot.get()).filter(|&ballot| ballot != NONE);
        match kind {
            _ if self.outcome.is_some() || from >= self.tree.size => return Ok(()),
            Kind::Commit => {
                self.edge_mut(from)?.told = Some((Kind::Commit, None));
                self.outcome = Some(self.ballot.map_or(Outcome::LeftOut, |_| Outcome::Decided));
                return Ok(());
            }
            Kind::Withdraw => return self.lose(from),
            // Of two ranks that accuse each other, the one that is heard first is believed.
            _ if self.tree.lost.has(from) => {
                self.edge_mut(from)?.is_excluded |= kind != Kind::Exclude;
                return Ok(());
            }
            Kind::Exclude => return self.lose(self.tree.rank),
            _ => message.lost.iter().try_for_each(|rank| self.believe_lost(rank.get()))?,
        }
        if kind == Kind::Report {
            let edge = self.edge_mut(from)?;
            (edge.has_reported, edge.accepted) = (true, edge.accepted.max(ballot));
            if self.ballot.is_none() {
                self.highest = self.highest.max(highest.get());
                self.is_unready |= is_unready;
            }
        } else if kind == Kind::Propose && ballot > self.ballot {
            (self.ballot, self.highest, self.is_unready) = (ballot, highest.get(), is_unready);
            self.absent = RankSet::default();
            message.absent.iter().try_for_each(|rank| self.absent.insert(rank.get()))?;
        }
        Ok(())
    }

    /// Appends the next message to `out`, and says whom it is for.
    pub fn poll(&mut self, out: &mut impl Extend<u8>) -> Result<Option<u32>, Full> {
        if self.outcome.is_none() && self.tree.root() == self.tree.rank {
            self.lead()?;
        }
        let Some((to, kind, ballot)) = self.due() else { return Ok(None) };
        self.edge_mut(to)?.told = Some((kind, ballot));
        let absent = if kind == Kind::Propose { self.absent.as_slice() } else { &[] };
        let is_last = matches!(kind, Kind::Commit | Kind::Exclude | Kind::Withdraw);
        let lost = if is_last { &[] } else { self.tree.lost.as_slice() };
        let mut header = Header::new(self.id, kind);
        (header.ballot, header.highest) = (ballot.unwrap_or(NONE).into(), self.highest.into());
        (header.is_unready, header.absent) = (self.is_unready, (absent.len() as u32).into());
        out.extend(header.as_bytes().iter().copied());
        out.extend(absent.iter().chain(lost).flat_map(|rank| rank.to_le_bytes()));
        Ok(Some(to))
    }

    /// The root's steps: it proposes once it has a view, and commits once all have accepted that.
    fn lead(&mut self) -> Result<(), Full> {
        if !self.has_view() {
            return Ok(());
        }
        if self.ballot.replace(self.tree.rank).is_none() {
            self.tree.lost.as_slice().iter().try_for_each(|&rank| self.absent.insert(rank))?;
        }
        self.outcome = self.accepted_below().map(|_| Outcome::Decided);
        Ok(())
    }

    /// A message that has not been sent yet.
    fn due(&self) -> Option<(u32, Kind, Option<u32>)> {
        let is_new = |&(to, kind, ballot): &(u32, Kind, Option<u32>)| {
            self.edge(to).is_none_or(|edge| edge.told != Some((kind, ballot)))
        };
        let excluded = self.edges.iter().filter(|edge| edge.is_excluded);
        let mut excluded = excluded.filter(|edge| self.tree.lost.has(edge.rank));
        if let Some(due) =
            excluded.find_map(|edge| Some((edge.rank, Kind::Exclude, None)).filter(is_new))
        {
            return Some(due);
        }
        if let Some(outcome) = self.outcome {
            let kind = if outcome == Outcome::Decided { Kind::Commit } else { Kind::Withdraw };
            // The largest subtree goes first.
            return self.tree.neighbours().map(|to| (to, kind, None)).filter(is_new).last();
        }
        let down = |child| match self.ballot {
            Some(_) => Some((child, Kind::Propose, self.ballot)),
            None if first_parent(child) == self.tree.rank || self.has_reported(child) => None,
            None => Some((child, Kind::Query, None)),
        };
        let up = |parent| {
            let accepted = self.accepted_below();
            let is_first = self.edge(parent).is_none_or(|edge| edge.told.is_none());
            (accepted.is_some() || is_first && self.has_view()).then_some((
                parent,
                Kind::Report,
                accepted,
            ))
        };
        let to_child = self.tree.children().filter_map(down).filter(is_new).last();
        to_child.or_else(|| self.tree.parent().and_then(up).filter(is_new))
    }

    /// Whether the view has all that this rank's subtree began with.
    fn has_view(&self) -> bool {
        self.ballot.is_some() || self.tree.children().all(|child| self.has_reported(child))
    }

    fn has_reported(&self, child: u32) -> bool {
        self.edge(child).is_some_and(|edge| edge.has_reported)
    }

    /// This rank's ballot, if its whole subtree has accepted that.
    fn accepted_below(&self) -> Option<u32> {
        let has_accepted = |child| self.edge(child).is_some_and(|it| it.accepted == self.ballot);
        self.ballot.filter(|_| self.tree.children().all(has_accepted))
    }

    fn edge(&self, rank: u32) -> Option<&Edge> {
        self.edges.iter().find(|edge| edge.rank == rank)
    }

    fn edge_mut(&mut self, rank: u32) -> Result<&mut Edge, Full> {
        let place = self.edges.iter().position(|edge| edge.rank == rank);
        if place.is_none() {
            let (has_reported, accepted, told, is_excluded) = Default::default();
            self.edges.append(Edge { rank, has_reported, accepted, told, is_excluded })?;
        }
        let place = place.unwrap_or(self.edges.len() - 1);
        Ok(&mut self.edges[place])
    }

    /// The ranks whose loss must not go unnoticed. Finding one may take a time-out, so a rank that looks for the root
    /// tries as many at once as have turned out to be lost.
    pub fn watched(&self) -> impl Iterator<Item = u32> {
        let root = self.tree.root();
        let last = if self.tree.parent() == Some(root) { root.saturating_mul(2) } else { 0 };
        let successors = (root..last.min(self.tree.rank)).filter(|&rank| !self.tree.lost.has(rank));
        self.tree.neighbours().chain(successors)
    }

    /// A neighbour that this rank is waiting for.
    pub fn awaited(&self) -> u32 {
        let is_behind = |&child: &u32| {
            self.edge(child).is_none_or(|edge| !edge.has_reported || edge.accepted < self.ballot)
        };
        self.tree.children().find(is_behind).or(self.tree.parent()).unwrap_or(self.tree.rank)
    }

    /// Whether it has ended, and `rank` counts on hearing so from here.
    pub fn is_outcome_awaited_by(&self, rank: u32) -> bool {
        self.outcome.is_some() && self.tree.children().any(|child| child == rank)
    }

    /// Whether the root's view has come, which shows that every living rank has begun.
    pub fn has_proposal(&self) -> bool {
        self.ballot.is_some()
    }

    /// How it has ended, if it has. Its last messages may still have to be polled.
    pub fn outcome(&self) -> Option<Outcome> {
        self.outcome
    }

    /// The highest number that a survivor began with, or higher.
    pub fn highest(&self) -> u32 {
        self.highest
    }

    /// Whether any survivor began with its flag set.
    pub fn is_any_unready(&self) -> bool {
        self.is_unready
    }

    /// The ranks that are left out, from the lowest up.
    pub fn absent(&self) -> &[u32] {
        self.absent.as_slice()
    }
}
