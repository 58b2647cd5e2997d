//! Making a team of a team's survivors.

use super::Team;
use crate::runtime::{Driver, Subject};
use crate::{Error, Result, memory};
use sinew_core::coll::Agreement;
use sinew_core::engine::{End, Mode};
use sinew_core::tag::Pattern;
use sinew_core::{Context, Peer};
use std::mem::ManuallyDrop;

const UNREADY: &str = "shrink: another rank could not set the team up; see its own output for why";
const LEFT_OUT: &str =
    "shrink: the others have given this rank up for lost; if it was only slow, raise SINEW_TIMEOUT";

type Views = Vec<Option<Vec<u64>>>;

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
            team = team.bare_part(&survivors, context).ok_or(Error::Abandoned(LEFT_OUT.into()))?;
            set_up = Some(team.block_on(team.set_up()));
            if let Some(Err(Error::PeerLost { rank, fault, .. })) = set_up {
                team.driver().revoke_team(context, (Peer(rank as u32), fault), team.others());
            }
        }
    }

    /// The ranks that every other has heard from, the highest of their unused contexts, and whether any is unready.
    fn count_survivors(&self, is_unready: bool) -> Result<(Vec<usize>, u64, bool)> {
        let (mut partners, context) = (Vec::from_iter(self.others()), self.0.context);
        let mut answers = self.exchange(&partners, &[], true)?.into_iter();
        let mut lost = Vec::from_iter(partners.extract_if(.., |_| answers.next() == Some(None)));
        // It may have answered before it died. Messages have been thrown away for it, so the team cannot go on.
        let revoked = self.driver().revocations.of(context);
        lost.extend(revoked.map(|loss| loss.0).filter(|&peer| self.has(peer)));
        // The bit beyond the last rank says that one is unready.
        let absent =
            lost.iter().map(|&it| self.rank_of(it)).chain(is_unready.then_some(self.size()));
        let mut view = vec![0; Agreement::words(self.size() + 1)];
        let mut agreement = Agreement::new(&mut view, self.driver().unused_context.into(), absent);
        loop {
            let mut views = self.exchange(&partners, agreement.view(), false)?.into_iter();
            partners.retain(|_| agreement.hear(views.next().flatten().as_deref()));
            if agreement.end_round() {
                break;
            }
        }
        let survivors = Vec::from_iter((0..self.size()).filter(|&rank| !agreement.is_absent(rank)));
        let driver = &mut *self.driver();
        driver.poll();
        if survivors.len() < self.size() {
            self.0.group.retire();
            driver.discard_all(context);
            driver.discard_all(self.0.group.context);
            driver.revocations.settle(context);
            driver.revocations.unmade = None;
        }
        Ok((survivors, agreement.highest(), agreement.is_absent(self.size())))
    }

    /// Sends `view` to each of `peers`, and gives what each has sent, unless it is lost. In the first
    /// round, the loss of any member revokes the team.
    fn exchange(&self, peers: &[Peer], view: &[u64], is_first: bool) -> Result<Views> {
        let (driver, team, mut handles) = (&mut *self.driver(), self.0.context, Vec::new());
        // If an operation cannot be started, they are leaked: the others are still using them.
        let mut buffers = ManuallyDrop::new((view.to_vec(), vec![view.to_vec(); peers.len()]));
        let ((ours, theirs), tag) = (&mut *buffers, team.0.into());
        for (&peer, room) in peers.iter().zip(theirs) {
            // SAFETY: both are left alone until the operations have ended.
            let (room, data) = unsafe { (memory::sink(room), memory::source(ours)) };
            let pattern = Pattern::new(Context::SHRINK, Some(peer), tag, !0);
            let receive = driver.post_receive(pattern, room)?;
            let send = driver.engine.send(peer, Context::SHRINK, tag, data, Mode::Synchronous);
            handles.push([receive, send.map_err(|_| Error::out_of_memory())?]);
        }
        let mut has_revoked = false;
        let mut finish = |handle| {
            let ended = |driver: &mut Driver| {
                let losses = driver.engine.fabric().losses.iter().map(|it| (it.peer, it.fault));
                let loss =
                    driver.revocations.of(team).into_iter().chain(losses).find(|it| self.has(it.0));
                if let Some(loss) = loss.filter(|_| is_first) {
                    if !std::mem::replace(&mut has_revoked, true) {
                        driver.revoke_team(team, loss, self.others());
                    }
                    driver.discard_revoked();
                }
                driver.engine.take(handle)
            };
            driver.wait_until(Subject::Operation(handle), ended, |_| None).end == End::Done
        };
        let heard = Vec::from_iter(handles.into_iter().map(|pair| pair.map(&mut finish)[0]));
        let views = heard.into_iter().zip(ManuallyDrop::into_inner(buffers).1);
        Ok(views.map(|(is_heard, view)| is_heard.then_some(view)).collect())
    }
}
