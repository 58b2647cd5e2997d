//! Teams that a rank has begun to shrink. Each [`Revocation`] is passed on, and whatever waits in a team that it
//! covers fails, so that this rank joins in.

use super::{Driver, Members};
use sinew_core::active::REVOKE;
use sinew_core::coll::agreement::AgreementId;
use sinew_core::coll::{Failure, Making, Revocation};
use sinew_core::engine::{Fault, Mode};
use sinew_core::memory::ReceiveBuffer;
use sinew_core::table::{Full, Handle};
use sinew_core::tag::Pattern;
use sinew_core::{Context, Peer};
use std::collections::HashMap;
use std::rc::Rc;
use zerocopy::{FromBytes, IntoBytes};

/// A rank keeps this many revocations. Beyond them it takes only the first loss of a team.
const KEPT: usize = 1024;

type Loss = (Peer, Fault);

struct LivingTeam {
    rank: u32,
    members: Rc<Members>,
    making: Option<Making>,
    /// How many of its agreements all ranks have begun, and how many this one has finished.
    begun: u32,
    finished: u32,
}

#[derive(Default)]
pub(crate) struct Revocations {
    /// Each with the ranks that it has been passed to.
    received: Vec<(Revocation, Vec<u32>)>,
    teams: HashMap<Context, LivingTeam>,
    /// The teams that are covered, each with the loss that fails its waits.
    revoked: Vec<(Context, Loss)>,
    /// The calls that have failed to make a team here since the last shrink: the first of each team.
    unmade: Vec<Making>,
    /// How many of the worker's losses had been found when they were last spread, unless there has been news since.
    spread_after: Option<usize>,
}

impl Revocations {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.revoked.is_empty()
    }

    /// The loss for which a team has been revoked, if it has.
    #[inline]
    pub fn of(&self, team: Context) -> Option<Loss> {
        self.revoked.iter().find(|entry| entry.0 == team).map(|entry| entry.1)
    }

    pub(super) fn losses(&self) -> impl Iterator<Item = Loss> {
        self.received.iter().filter_map(|it| it.0.loss())
    }

    pub fn remove_team(&mut self, team: Context) {
        self.teams.remove(&team);
        self.received.retain(|it| it.0.id().team != team);
        self.review();
    }

    /// Other ranks may have the team, and the next revocation must end their waits in it.
    pub fn note_unmade(&mut self, making: Making) {
        if self.unmade.iter().all(|earlier| earlier.0 != making.0) {
            self.unmade.push(making);
            self.spread_after = None;
        }
    }

    /// With this rank's place in the team.
    pub(super) fn next_agreement(&self, team: Context) -> (AgreementId, u32, Rc<Members>) {
        let LivingTeam { rank, members, finished, .. } = &self.teams[&team];
        (AgreementId { team, number: *finished }, *rank, members.clone())
    }

    /// Whether this rank's part is over. A team that it does not have is gone, or else has yet to be made.
    pub(super) fn is_over(&self, id: AgreementId, unused: u32) -> bool {
        self.teams.get(&id.team).map_or(id.team.0 < unused, |team| id.number < team.finished)
    }

    /// Whether any rank may have yet to begin it.
    fn is_open(&self, id: AgreementId) -> bool {
        self.teams.get(&id.team).is_none_or(|team| id.number >= team.begun)
    }

    /// Every rank has begun it, so its revocations need spread no further.
    pub(super) fn close(&mut self, id: AgreementId) {
        self.teams.entry(id.team).and_modify(|team| team.begun = id.number + 1);
    }

    /// A revocation stays in force until its lost rank has been left out, as messages may have been thrown away for it.
    pub(super) fn finish(&mut self, id: AgreementId, is_absent: impl Fn(Peer) -> bool) {
        self.close(id);
        self.teams.entry(id.team).and_modify(|team| team.finished = team.begun);
        let mut received = std::mem::take(&mut self.received);
        received.retain(|(it, _)| {
            self.is_open(it.id()) || it.loss().is_some_and(|it| !is_absent(it.0))
        });
        self.received = received;
        self.review();
    }

    /// A shrink has left a rank out, so the teams that may be missing have been dropped.
    pub fn forget_unmade(&mut self) {
        self.unmade.clear();
    }

    fn add(&mut self, revocation: Revocation) {
        let mut same = self.received.iter().filter(|it| it.0.id() == revocation.id());
        let is_known = same.clone().any(|known| revocation.is_implied_by(&known.0));
        let is_spare = self.received.len() >= KEPT && same.any(|it| it.0.loss().is_some());
        if !is_known && !is_spare && self.is_open(revocation.id()) {
            self.received.push((revocation, Vec::new()));
            self.review();
        }
    }

    fn review(&mut self) {
        self.revoked.clear();
        self.spread_after = None;
        // One that comes before its team has been made here waits for that.
        let is_made = |it: &&Revocation| self.teams.contains_key(&it.id().team);
        for revocation in self.received.iter().map(|it| &it.0).filter(is_made) {
            let Some(loss) = revocation.loss() else { continue };
            let is_covered = |it: &LivingTeam| revocation.covers(it.making, &it.members.peers);
            let covered = self.teams.iter().filter(|team| is_covered(team.1));
            self.revoked.extend(covered.map(|(&team, _)| (team, loss)));
        }
    }
}

impl Driver {
    pub(crate) fn add_team(
        &mut self,
        team: Context,
        rank: u32,
        members: Rc<Members>,
        making: Option<Making>,
    ) {
        let living = LivingTeam { rank, members, making, begun: 0, finished: 0 };
        self.revocations.teams.insert(team, living);
        self.revocations.review();
        self.spread_revocations();
    }

    /// Calls a team's ranks to its next agreement. With no `loss` they go on until any of them finds one.
    pub fn revoke_team(&mut self, team: Context, loss: Option<Loss>) {
        let (id, ..) = self.revocations.next_agreement(team);
        self.revocations.add(Revocation::new(id, loss, None));
        self.spread_revocations();
    }

    /// Returns whether `bytes` are a revocation that `from` may send.
    #[cold]
    pub(super) fn take_revocation(&mut self, from: Peer, bytes: &[u8]) -> bool {
        let Ok(revocation) = Revocation::read_from_bytes(bytes) else { return false };
        let is_rank = |peer| self.context.is_rank(peer);
        let is_sound = is_rank(from) && revocation.loss().is_none_or(|loss| is_rank(loss.0));
        if is_sound && !self.revocations.is_over(revocation.id(), self.unused_context) {
            self.revocations.add(revocation);
            self.spread_revocations();
        }
        is_sound
    }

    /// Adds what this rank knows to the revocations of each team, and passes them to those that have not had them.
    pub(super) fn spread_revocations(&mut self) {
        let found = Some(self.engine.fabric().losses.len());
        if self.revocations.received.is_empty() || self.revocations.spread_after == found {
            return;
        }
        let mut open = Vec::from_iter(self.revocations.received.iter().map(|it| it.0.id()));
        open.sort_unstable_by_key(|id| (id.team.0, id.number));
        open.dedup();
        open.retain(|&id| self.revocations.is_open(id));
        for id in open {
            self.spread(id);
        }
        self.revocations.spread_after = found;
    }

    fn spread(&mut self, id: AgreementId) {
        let (revocations, engine) = (&mut self.revocations, &self.engine);
        let Some(team) = revocations.teams.get(&id.team) else { return };
        let (rank, members) = (team.rank, team.members.clone());
        let told = revocations.received.iter().filter(|it| it.0.id() == id);
        let found = engine.fabric().losses.iter().map(|loss| (loss.peer, loss.fault));
        let losses = told.filter_map(|it| it.0.loss()).chain(revocations.losses()).chain(found);
        let losses = Vec::from_iter(losses.filter(|loss| members.find(loss.0).is_some()));
        if let Some(&loss) = losses.first() {
            for unmade in revocations.unmade.clone().into_iter().map(Some).chain([None]) {
                revocations.add(Revocation::new(id, Some(loss), unmade));
            }
        }
        let is_lost = |rank: u32| losses.iter().any(|loss| loss.0 == members.peers[rank as usize]);
        let targets =
            Vec::from_iter(Revocation::targets(rank, members.peers.len() as u32, is_lost));
        let mut due = Vec::new();
        for (revocation, told) in revocations.received.iter_mut().filter(|it| it.0.id() == id) {
            // One with a loss does all that one without would.
            for &target in
                targets.iter().filter(|_| losses.is_empty() || revocation.loss().is_some())
            {
                if !told.contains(&target) {
                    told.push(target);
                    due.push((members.peers[target as usize], *revocation));
                }
            }
        }
        for (peer, revocation) in due {
            self.watch(peer);
            _ = self.tell(peer, REVOKE, revocation.as_bytes().into());
        }
    }

    /// Sends an active message of Sinew's own, whose failure is reported to nobody.
    pub(super) fn tell(
        &mut self,
        to: Peer,
        tag: u64,
        bytes: Vec<u8>,
    ) -> Result<Option<Handle>, Full> {
        if self.engine.fault(to).is_some() {
            return Ok(None);
        }
        self.disarm();
        let send = self.send_copy(to, Context::ACTIVE, tag, bytes, Mode::Standard).or(Err(Full))?;
        self.engine.detach(send);
        Ok(Some(send))
    }

    /// Returns whether any receive has been failed.
    pub(super) fn enforce_revocations(&mut self) -> bool {
        let mut failed = 0;
        for &(team, (lost, fault)) in &self.revocations.revoked {
            if !self.tasks.is_idle() {
                for id in self.tasks.select(|task| task.call.context.0 == team.0 + 1) {
                    self.tasks.fail(id, Failure::Lost(lost, fault));
                }
            }
            failed += self.engine.fail_receives(lost, fault, |pattern| pattern.context() == team);
        }
        failed > 0
    }

    /// Throws away the messages of every revoked team, so that their senders go on.
    pub(super) fn discard_revoked(&mut self) {
        for (team, _) in self.revocations.revoked.clone() {
            self.discard_all(team);
            self.discard_all(Context(team.0 + 1));
        }
    }

    /// Throws away the messages that wait in a context, which gives their senders their credit back.
    pub fn discard_all(&mut self, context: Context) {
        let anything = Pattern::new(context, None, 0, 0);
        while self.engine.probe(&anything).is_some()
            && let Ok(receive) = self.engine.receive(anything, ReceiveBuffer::EMPTY)
        {
            self.engine.detach(receive);
        }
    }
}
