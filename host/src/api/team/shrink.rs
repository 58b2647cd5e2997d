//! Making a team of a team's survivors.

use super::Team;
use crate::runtime::Subject;
use crate::{Error, Result, memory};
use sinew_core::coll::Agreement;
use sinew_core::engine::{End, Mode};
use sinew_core::tag::Pattern;
use sinew_core::{Context, Peer};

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
            if let Some(outcome) = set_up.filter(|_| survivors.len() == team.size()) {
                let elsewhere = || {
                    Error::Abandoned("shrink: another rank could not set the team up; see its own output for why".into())
                };
                return outcome
                    .and_then(|()| if any_unready { Err(elsewhere()) } else { Ok(team) });
            }
            let rank = survivors.binary_search(&team.rank()).map_err(|_| {
                Error::Abandoned("shrink: the others have given this rank up for lost; if it was only slow, raise SINEW_TIMEOUT".into())
            })?;
            let (members, context) = (
                survivors.iter().filter_map(|&rank| team.peer_of(rank)).collect(),
                team.take_context(highest)?,
            );
            team = Team::bare(
                self.0.driver.clone(),
                rank as u32,
                survivors.len() as u32,
                members,
                context,
            );
            set_up = Some(team.block_on(team.set_up()));
            if let Some(Err(Error::PeerLost { rank, fault, .. })) = set_up {
                team.driver().revoke_team(context, (Peer(rank as u32), fault), team.others());
            }
        }
    }

    /// The ranks that every other has heard from, the highest of their unused contexts, and whether any is unready.
    fn count_survivors(&self, is_unready: bool) -> Result<(Vec<usize>, u64, bool)> {
        let mut partners = Vec::from_iter((0..self.size()).filter(|&rank| rank != self.rank()));
        let mut answers = self.exchange(&partners, &[], true)?.into_iter();
        let mut absent =
            Vec::from_iter(partners.extract_if(.., |_| answers.next().flatten().is_none()));
        // It may have answered before it died. Messages have been thrown away for it, so the team cannot go on.
        absent.extend(
            self.driver().revocations.of(self.0.context).and_then(|loss| self.rank_of(loss.0)),
        );
        let (mut view, unused) =
            (vec![0; Agreement::words(self.size() + 1)], self.driver().unused_context);
        // The bit beyond the last rank says that one is unready.
        let mut agreement = Agreement::new(
            &mut view,
            unused.into(),
            absent.into_iter().chain(is_unready.then_some(self.size())),
        );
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
            [0, 1]
                .into_iter()
                .for_each(|step| driver.discard_all(Context(self.0.context.0 + step)));
            driver.revocations.end(self.0.context);
            driver.revocations.unmade = None;
        }
        Ok((survivors, agreement.highest(), agreement.is_absent(self.size())))
    }

    /// Sends `words` to each of `ranks`, and gives what each has sent, unless it is lost. In the first
    /// round, the loss of any member fetches the others out of their waits.
    fn exchange(
        &self,
        ranks: &[usize],
        words: &[u64],
        is_first: bool,
    ) -> Result<Vec<Option<Vec<u64>>>> {
        let (driver, context, mut handles) = (&mut *self.driver(), self.0.context, Vec::new());
        // If an operation cannot be started, they are leaked: the others are still using them.
        let mut buffers =
            std::mem::ManuallyDrop::new((words.to_vec(), vec![words.to_vec(); ranks.len()]));
        let (ours, theirs) = &mut *buffers;
        for (peer, room) in ranks.iter().filter_map(|&rank| self.peer_of(rank)).zip(theirs) {
            let (tag, pattern) =
                (context.0.into(), Pattern::new(Context::SHRINK, Some(peer), context.0.into(), !0));
            // SAFETY: both are left alone until the operations have ended.
            let (room, data) = unsafe { (memory::sink(room), memory::source(ours)) };
            let receive = driver.post_receive(pattern, room)?;
            let send = driver.engine.send(peer, Context::SHRINK, tag, data, Mode::Synchronous);
            handles.push([receive, send.map_err(|_| Error::out_of_memory())?]);
        }
        let mut revocations = true;
        for &handle in handles.iter().flatten() {
            driver.wait_until(
                Subject::Operation(handle),
                |driver| {
                    let losses =
                        driver.engine.fabric().losses.iter().map(|loss| (loss.peer, loss.fault));
                    let loss = driver
                        .revocations
                        .of(context)
                        .into_iter()
                        .chain(losses)
                        .find(|loss| self.rank_of(loss.0).is_some());
                    if let Some(loss) = loss.filter(|_| is_first) {
                        std::mem::take(&mut revocations)
                            .then(|| driver.revoke_team(context, loss, self.others()));
                        driver.discard_revoked();
                    }
                    (!driver.engine.is_pending(handle)).then_some(())
                },
                |_| None,
            );
        }
        let mut is_heard = |[receive, send]: [_; 2]| {
            driver.engine.take(send);
            driver.engine.take(receive).is_some_and(|completion| completion.end == End::Done)
        };
        let theirs = std::mem::ManuallyDrop::into_inner(buffers).1;
        Ok(handles
            .into_iter()
            .zip(theirs)
            .map(|(pair, words)| is_heard(pair).then_some(words))
            .collect())
    }
}
