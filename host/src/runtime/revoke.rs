//! Teams that another rank has begun to shrink. Whatever waits in a team that its [`Revocation`]
//! covers fails, so that this rank joins in.

use super::Driver;
use sinew_core::active::REVOKE;
use sinew_core::coll::{Failure, Revocation};
use sinew_core::engine::{Fault, Mode};
use sinew_core::memory::ReceiveBuffer;
use sinew_core::tag::Pattern;
use sinew_core::{Context, Peer};
use std::collections::HashMap;
use std::rc::Rc;
use zerocopy::{FromBytes, IntoBytes};

/// A rank that never shrinks keeps this many revocations; the oldest is evicted.
const KEPT: usize = 1024;

#[derive(Default)]
pub(crate) struct Revocations {
    received: Vec<Revocation>,
    /// The members of each living team.
    teams: HashMap<Context, Rc<[Peer]>>,
    /// The teams that are covered, each with the loss that fails its waits.
    revoked: Vec<(Context, (Peer, Fault))>,
    /// The first context of the teams that this rank has failed to make since its last shrink.
    pub unmade: Option<Context>,
}

impl Revocations {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.revoked.is_empty()
    }

    /// The loss for which a team has been revoked, if it has.
    #[inline]
    pub fn of(&self, team: Context) -> Option<(Peer, Fault)> {
        self.revoked.iter().find(|entry| entry.0 == team).map(|entry| entry.1)
    }

    pub fn add_team(&mut self, team: Context, members: Rc<[Peer]>) {
        self.teams.insert(team, members);
        self.review();
    }

    pub fn remove_team(&mut self, team: Context) {
        self.teams.remove(&team);
        self.settle(team);
    }

    /// Forgets the revocations that asked for this team to be shrunk.
    pub fn settle(&mut self, team: Context) {
        self.received.retain(|revocation| revocation.team() != team);
        self.review();
    }

    fn review(&mut self) {
        self.revoked.clear();
        // One that comes before its team has been made here waits for that.
        for revocation in self.received.iter().filter(|it| self.teams.contains_key(&it.team())) {
            let covered = self.teams.iter().filter(|team| revocation.covers(*team.0, team.1));
            self.revoked.extend(covered.map(|(&team, _)| (team, revocation.loss())));
        }
    }
}

impl Driver {
    /// Revokes a team here, and at its `others`.
    pub fn revoke_team(
        &mut self,
        team: Context,
        loss: (Peer, Fault),
        others: impl Iterator<Item = Peer>,
    ) {
        let me = self.engine.me();
        let revocation = Revocation::new(team, loss, self.revocations.unmade.map(|it| (me, it)));
        self.take_revocation(me, revocation.as_bytes());
        for peer in others {
            let bytes = revocation.as_bytes().to_vec();
            _ = self.send_copy(peer, Context::ACTIVE, REVOKE, bytes, Mode::Standard);
        }
    }

    /// Returns whether `bytes` are a revocation that `from` may send.
    #[cold]
    pub(super) fn take_revocation(&mut self, from: Peer, bytes: &[u8]) -> bool {
        let Ok(revocation) = Revocation::read_from_bytes(bytes) else { return false };
        let is_sound = self.context.is_rank(from) && self.context.is_rank(revocation.loss().0);
        let received = &mut self.revocations.received;
        if is_sound && !received.contains(&revocation) {
            received.push(revocation);
            received.drain(..received.len().saturating_sub(KEPT));
            self.revocations.review();
        }
        is_sound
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
    pub fn discard_revoked(&mut self) {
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
