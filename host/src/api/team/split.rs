//! Making teams from a team.
//!
//! A new team takes a context above any that its members have used, so no message of another team,
//! living or freed, can ever match in it.

use super::{Shared, Team};
use crate::{Error, Plan, Result};
use sinew_core::Context;
use sinew_core::coll::Provider;
use std::rc::Rc;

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
        let (wishes, context) = self.gather_wishes([colour, key])?;
        let mut ranks: Vec<_> =
            (0..self.size()).filter(|&rank| wishes[rank][0] == colour).collect();
        ranks.sort_by_key(|&rank| wishes[rank][1]);
        Ok(self.team_of(&ranks, context)?.expect("this rank has its own colour"))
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
        let (lists, context) = self.gather_wishes([digest as usize, ranks.len()])?;
        match lists.iter().position(|list| *list != lists[0]) {
            Some(rank) => Err(Error::Mismatch(format!(
                "subset: ranks 0 and {rank} gave different lists; every rank must give the same"
            ))),
            None => self.team_of(ranks, context),
        }
    }

    /// Makes a team of the same ranks, with tags and collectives of its own. Every rank must call it.
    pub fn duplicate(&self) -> Result<Team> {
        self.split(0, 0)
    }

    /// Everyone's `wish`, and a context that none of them has used.
    fn gather_wishes(&self, wish: [usize; 2]) -> Result<(Vec<[usize; 2]>, Context)> {
        self.0.group.check_in_use()?;
        let (mut all, unused) = (vec![[0; 3]; self.size()], self.driver().unused_context);
        all[self.rank()] = [wish[0], wish[1], unused as usize];
        self.block_on(self.for_setup(&Plan::allgather(), &mut all))
            .inspect_err(|_| self.note_unmade(unused))?;
        let context = all.iter().map(|entry| entry[2]).max().unwrap_or(0);
        Ok((
            all.iter().map(|entry| [entry[0], entry[1]]).collect(),
            self.take_context(context as u64)?,
        ))
    }

    /// Takes it for a new team's messages, and the next for its collectives.
    pub(super) fn take_context(&self, context: u64) -> Result<Context> {
        let next =
            u32::try_from(context.saturating_add(2)).ok().filter(|&next| next <= Context::SHRINK.0);
        self.driver().unused_context = next.ok_or_else(|| {
            Error::Argument(
                "a rank can take part in making 2^31 - 4 teams; keep some for reuse".into(),
            )
        })?;
        Ok(Context(context as u32))
    }

    fn team_of(&self, ranks: &[usize], context: Context) -> Result<Option<Team>> {
        let members = || ranks.iter().filter_map(|&rank| self.peer_of(rank)).collect();
        let team = |rank| {
            Team::new(self.0.driver.clone(), rank as u32, ranks.len() as u32, members(), context)
        };
        ranks
            .iter()
            .position(|&rank| rank == self.rank())
            .map(team)
            .transpose()
            .inspect_err(|_| self.note_unmade(context.0))
    }

    /// Other ranks may have the team, and wait in it for this one.
    fn note_unmade(&self, context: u32) {
        self.driver().revocations.unmade.get_or_insert(context);
    }
}

impl Drop for Shared {
    /// Messages that nobody can receive any more must not keep their senders' credit.
    fn drop(&mut self) {
        let Some(mut driver) = self.driver.try_enter().filter(|_| !self.members.is_empty()) else {
            return;
        };
        if Rc::strong_count(&self.group) == 1 {
            let offloads =
                Provider::ALL.iter().filter_map(|&provider| self.group.offload(provider));
            offloads.for_each(|offload| offload.borrow().retire(&mut driver.engine));
        }
        driver.discard_all(self.context);
        driver.revocations.strike_off(self.context);
    }
}

#[test]
fn the_team_beyond_the_last_is_refused() {
    let job = crate::Job::builder().alone().join().unwrap();
    let (world, made) = (job.world(), (1 << 31) - 5);
    world.driver().unused_context += 2 * made;
    world.duplicate().unwrap().barrier().unwrap();
    assert!(world.duplicate().is_err_and(|error| error.to_string().contains("2^31 - 4 teams")));
}
