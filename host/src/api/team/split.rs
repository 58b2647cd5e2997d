//! Making teams from a team.

use super::Team;
use crate::coll::Plan;
use crate::{Error, Result};
use sinew_core::Context;
use sinew_core::coll::split::{self, Wish};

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
        let (wishes, context) = self.gather_wishes(colour as u64, key as u64)?;
        let table = &mut vec![0; self.size()];
        let ranks = split::members(&wishes, colour as u64, table).iter().map(|&rank| rank as usize);
        Ok(self.team_of(&Vec::from_iter(ranks), context)?.expect("this rank has its own colour"))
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
        let (lists, context) = self.gather_wishes(digest, ranks.len() as u64)?;
        let differs = |list: &Wish| (list.colour, list.key) != (lists[0].colour, lists[0].key);
        let Some(rank) = lists.iter().position(differs) else {
            return self.team_of(ranks, context);
        };
        let why = format!("subset: ranks 0 and {rank} gave different lists");
        Err(Error::Mismatch(why + "; every rank must give the same"))
    }

    /// Makes a team of the same ranks, with tags and collectives of its own. Every rank must call it.
    pub fn duplicate(&self) -> Result<Team> {
        self.split(0, 0)
    }

    /// Everyone's wish, and a context that none of them has used.
    fn gather_wishes(&self, colour: u64, key: u64) -> Result<(Vec<Wish>, Context)> {
        self.0.group.check_in_use()?;
        let unused = self.driver().unused_context;
        let mut all = vec![Wish { colour, key, unused: unused.into() }; self.size()];
        self.make(Context(unused), self.for_setup(&Plan::allgather(), &mut all))?;
        let highest = all.iter().map(|wish| wish.unused).max().unwrap_or(0);
        Ok((all, self.take_context(highest)?))
    }

    pub(super) fn take_context(&self, highest: u64) -> Result<Context> {
        let refusal = "a rank can take part in making 2^31 - 4 teams; keep some for reuse";
        let context = split::take_context(highest, &mut self.driver().unused_context);
        context.ok_or_else(|| Error::Argument(refusal.into()))
    }

    /// A [bare](Team::bare) team of `ranks`, if this is one of them.
    pub(super) fn bare_part(&self, ranks: &[usize], context: Context) -> Option<Team> {
        let rank = ranks.iter().position(|&rank| rank == self.rank())?;
        let members = ranks.iter().map(|&rank| self.0.members[rank]).collect();
        Some(Team::bare(self.0.driver.clone(), rank as u32, members, context))
    }

    fn team_of(&self, ranks: &[usize], context: Context) -> Result<Option<Team>> {
        let Some(team) = self.bare_part(ranks, context) else { return Ok(None) };
        team.make(context, team.set_up()).map(|()| Some(team))
    }

    /// Runs a step in making the team of `context`. If it fails only here, other ranks have the team,
    /// and the next revocation must end their waits in it.
    fn make(&self, context: Context, step: impl Future<Output = Result<()>>) -> Result<()> {
        self.block_on(step)
            .inspect_err(|_| _ = self.driver().revocations.unmade.get_or_insert(context))
    }
}
