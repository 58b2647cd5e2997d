//! Making a team of a team's survivors.

use super::Team;
use crate::{Error, Result};
use sinew_core::Peer;
use sinew_core::coll::agreement::Outcome;

const UNREADY: &str = "shrink: another rank could not set the team up; see its own output for why";
const LEFT_OUT: &str =
    "shrink: the others have given this rank up for lost; if it was only slow, raise SINEW_TIMEOUT";

impl Team {
    /// Makes a team of the ranks that are still there, in the same order. Each of them must call it,
    /// and all get the same team, even if more die meanwhile.
    ///
    /// If a rank has been lost, the others need not know: their waits in any team that has that rank
    /// fail with [`Error::PeerLost`], as a call to join in. Messages that have not been received are
    /// thrown away, and this team takes no more collectives. Survivors may have finished different calls,
    /// so agree in the new team on where to go on from. Make anew any teams that were made from this one.
    ///
    /// ```
    /// let mut team = sinew::Job::join()?.world();
    /// while let Err(sinew::Error::PeerLost { .. }) = team.barrier() {
    ///     team = team.shrink()?;
    /// }
    /// # Ok::<(), sinew::Error>(())
    /// ```
    pub fn shrink(&self) -> Result<Team> {
        self.0.group.check_in_use()?;
        let (mut team, mut set_up) = (self.clone(), None::<Result<()>>);
        // A death can fail a new team's set-up on some ranks alone, so that takes an agreement too.
        loop {
            let (survivors, highest, any_unready) =
                team.count_survivors(matches!(set_up, Some(Err(_))))?;
            match set_up.filter(|_| survivors.len() == team.size()) {
                Some(Ok(())) if any_unready => return Err(Error::Abandoned(UNREADY.into())),
                Some(outcome) => return outcome.map(|()| team),
                None => {}
            }
            let context = team.take_context(highest)?;
            team = team
                .bare_part(&survivors, context, None)
                .ok_or(Error::Abandoned(LEFT_OUT.into()))?;
            set_up = Some(team.block_on(team.set_up()));
            if let Some(Err(Error::PeerLost { rank, fault, .. })) = set_up {
                team.driver().revoke_team(context, Some((Peer(rank as u32), fault)));
            }
        }
    }

    /// The ranks that are left, the highest of their unused contexts, and whether any is unready.
    fn count_survivors(&self, is_unready: bool) -> Result<(Vec<usize>, u64, bool)> {
        let (driver, context) = (&mut *self.driver(), self.0.context);
        let agreement = driver.agree(context, is_unready)?;
        if agreement.outcome() != Some(Outcome::Decided) {
            return Err(Error::Abandoned(LEFT_OUT.into()));
        }
        let is_left = |&rank: &usize| agreement.absent().binary_search(&(rank as u32)).is_err();
        let survivors = Vec::from_iter((0..self.size()).filter(is_left));
        driver.poll();
        if survivors.len() < self.size() {
            self.0.group.retire();
            driver.discard_all(context);
            driver.discard_all(self.0.group.context);
            driver.revocations.forget_unmade();
        }
        Ok((survivors, agreement.highest().into(), agreement.is_any_unready()))
    }
}
