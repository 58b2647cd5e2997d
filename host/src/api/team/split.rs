//! Making teams from a team.

use super::Team;
use crate::coll::Plan;
use crate::{Error, Result};
use sinew_core::Context;
use sinew_core::coll::split::{self, Wish};
use sinew_core::coll::{Making, Op};

impl Team {
    /// Makes a team of each group of ranks that give the same `colour`. Ranks are numbered by `key`,
    /// and by their rank here where keys are equal. Every rank of this team must call it.
    ///
    /// ```
    /// let world = sinew::Job::join()?.world();
    /// let row = world.split(world.rank() / 4, world.rank())?;
    /// assert_eq!(row.rank(), world.rank() % 4);
    /// # Ok::<(), sinew::Error>(())
    /// ```
    pub fn split(&self, colour: usize, key: usize) -> Result<Team> {
        let (wishes, context, making) = self.gather_wishes(colour as u64, key as u64)?;
        let table = &mut vec![0; self.size()];
        let ranks = split::members(&wishes, colour as u64, table).iter().map(|&rank| rank as usize);
        Ok(self
            .team_of(&Vec::from_iter(ranks), context, making)?
            .expect("this rank has its own colour"))
    }

    /// Makes a team of `ranks`, numbered in that order. Every rank of this team must call it with
    /// the same list, and those that are not on it get `None`.
    pub fn subset(&self, ranks: &[usize]) -> Result<Option<Team>> {
        let mut listed = vec![false; self.size()];
        for &rank in ranks {
            self.peer(rank)?;
            if std::mem::replace(&mut listed[rank], true) {
                return Err(Error::Argument(format!("subset: rank {rank} is listed twice")));
            }
        }
        let digest = crate::sys::machine::digest(&[zerocopy::IntoBytes::as_bytes(ranks)]);
        let (lists, context, making) = self.gather_wishes(digest, ranks.len() as u64)?;
        let differs = |list: &Wish| (list.colour, list.key) != (lists[0].colour, lists[0].key);
        let Some(rank) = lists.iter().position(differs) else {
            return self.team_of(ranks, context, making);
        };
        let why = format!("subset: ranks 0 and {rank} gave different lists");
        Err(Error::Mismatch(why + "; every rank must give the same"))
    }

    /// Makes a team of the same ranks, with tags and collectives of its own. Every rank must call it.
    pub fn duplicate(&self) -> Result<Team> {
        let (making, mut highest) =
            (self.next_making()?, [u64::from(self.driver().unused_context)]);
        self.make(making, self.for_setup(&Plan::allreduce(Op::Max), &mut highest))?;
        let (driver, context) = (self.0.driver.clone(), self.take_context(highest[0])?);
        let team = Team::bare(driver, self.0.rank, self.0.members.clone(), context, Some(making));
        team.make(making, team.set_up()).map(|()| team)
    }

    /// Everyone's wish, and a context that none of them has used.
    fn gather_wishes(&self, colour: u64, key: u64) -> Result<(Vec<Wish>, Context, Making)> {
        let (making, unused) = (self.next_making()?, self.driver().unused_context);
        let mut all = vec![Wish { colour, key, unused: unused.into() }; self.size()];
        self.make(making, self.for_setup(&Plan::allgather(), &mut all))?;
        let highest = all.iter().map(|wish| wish.unused).max().unwrap_or(0);
        Ok((all, self.take_context(highest)?, making))
    }

    pub(super) fn take_context(&self, highest: u64) -> Result<Context> {
        let refusal = "a rank can take part in making 2^31 - 4 teams; keep some for reuse";
        let context = split::take_context(highest, &mut self.driver().unused_context);
        context.ok_or_else(|| Error::Argument(refusal.into()))
    }

    /// A [bare](Team::bare) team of `ranks`, if this is one of them.
    pub(super) fn bare_part(
        &self,
        ranks: &[usize],
        context: Context,
        making: Option<Making>,
    ) -> Option<Team> {
        let rank = ranks.iter().position(|&rank| rank == self.rank())?;
        let members = ranks.iter().map(|&rank| self.0.members[rank]).collect();
        Some(Team::bare(self.0.driver.clone(), rank as u32, members, context, making))
    }

    fn team_of(&self, ranks: &[usize], context: Context, making: Making) -> Result<Option<Team>> {
        let Some(team) = self.bare_part(ranks, context, Some(making)) else { return Ok(None) };
        team.make(making, team.set_up()).map(|()| Some(team))
    }

    fn next_making(&self) -> Result<Making> {
        self.0.group.check_in_use()?;
        Ok((self.0.context, self.0.makings.replace(self.0.makings.get().saturating_add(1))))
    }

    /// Runs a step in making a team, which may fail here alone.
    fn make(&self, making: Making, step: impl Future<Output = Result<()>>) -> Result<()> {
        self.block_on(step).inspect_err(|_| self.driver().revocations.note_unmade(making))
    }
}
