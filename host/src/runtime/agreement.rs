//! Carries the messages of the core's [`Agreement`], and answers for those that are over.

use super::{Driver, Members, Subject, full};
use crate::{Error, Result};
use sinew_base::tables::Growing;
use sinew_core::active::AGREE;
use sinew_core::coll::Agreement;
use sinew_core::coll::agreement::{AgreementId, Message, Outcome};
use sinew_core::table::{Full, Handle};
use sinew_core::{Context, Peer};

#[derive(Default)]
pub(super) struct Agreements {
    /// The messages of the agreement under way, and of those that this rank has yet to begin.
    inbox: Vec<(Peer, Vec<u8>)>,
    /// The last one that has ended here without a decision.
    undecided: Option<AgreementId>,
}

impl Driver {
    /// Runs a team's next agreement to its end. Each rank begins with its first unused context.
    pub fn agree(&mut self, team: Context, is_unready: bool) -> Result<Agreement<Growing>> {
        if self.actives.is_running {
            let refusal = "shrink: a handler or a callback may not call it; return from that first";
            return Err(Error::Argument(refusal.into()));
        }
        let (id, rank, members) = self.revocations.next_agreement(team);
        let size = members.peers.len() as u32;
        let mut agreement = Agreement::new(id, rank, size, self.unused_context, is_unready);
        self.revoke_team(team, None);
        let (mut sends, mut watched) = (Vec::new(), Vec::new());
        let ended = loop {
            let fed = self.feed(&mut agreement, id, &members);
            let seen = self.agreement_news();
            let sent = fed.and_then(|()| self.drain(&mut agreement, &members, &mut sends));
            if sent.is_err() || agreement.outcome().is_some() {
                break sent.map_err(full);
            } else if agreement.has_proposal() {
                self.revocations.close(id);
            }
            let before = std::mem::replace(&mut watched, Vec::from_iter(agreement.watched()));
            for &rank in watched.iter().filter(|rank| !before.contains(rank)) {
                self.watch(members.peers[rank as usize]);
            }
            let has_news = |driver: &mut Driver| {
                if !agreement.has_proposal() {
                    driver.discard_revoked();
                }
                (driver.agreement_news() != seen).then_some(())
            };
            let subject = Subject::Agreement(members.peers[agreement.awaited() as usize]);
            self.wait_until(subject, has_news, |_| None);
        };
        if agreement.outcome() != Some(Outcome::Decided) {
            self.agreements.undecided = Some(id);
        }
        let is_absent = |rank| agreement.absent().binary_search(&rank).is_ok();
        self.revocations.finish(id, |peer| members.find(peer).is_some_and(is_absent));
        for (from, bytes) in std::mem::take(&mut self.agreements.inbox) {
            self.take_agreement_message(from, &bytes);
        }
        // The caller may stay away from now on.
        let is_sent = |it: &mut Driver| !sends.iter().any(|&send| it.engine.is_pending(send));
        self.wait_until(Subject::Nothing, |driver| is_sent(driver).then_some(()), |_| None);
        ended.map(|()| agreement)
    }

    /// It changes with each message and each loss.
    fn agreement_news(&self) -> [usize; 3] {
        let losses = self.engine.fabric().losses.len();
        [self.agreements.inbox.len(), losses, self.revocations.losses().count()]
    }

    fn feed(
        &mut self,
        agreement: &mut Agreement<Growing>,
        id: AgreementId,
        members: &Members,
    ) -> Result<(), Full> {
        let is_ours = |it: &mut (_, Vec<u8>)| Message::parse(&it.1).is_ok_and(|it| it.id() == id);
        for (from, bytes) in self.agreements.inbox.extract_if(.., is_ours) {
            if let (Some(rank), Ok(message)) = (members.find(from), Message::parse(&bytes)) {
                agreement.hear(rank, &message)?;
            }
        }
        for rank in self.engine.fabric().losses.iter().filter_map(|it| members.find(it.peer)) {
            agreement.lose(rank)?;
        }
        for rank in self.revocations.losses().filter_map(|loss| members.find(loss.0)) {
            agreement.believe_lost(rank)?;
        }
        Ok(())
    }

    /// Sends its messages. `sends` gains those that others wait for once it has ended.
    fn drain(
        &mut self,
        agreement: &mut Agreement<Growing>,
        members: &Members,
        sends: &mut Vec<Handle>,
    ) -> Result<(), Full> {
        let mut bytes = Vec::new();
        while let Some(rank) = agreement.poll(&mut bytes)? {
            let send =
                self.tell(members.peers[rank as usize], AGREE, std::mem::take(&mut bytes))?;
            sends.extend(send.filter(|_| agreement.is_outcome_awaited_by(rank)));
        }
        Ok(())
    }

    /// Returns whether `bytes` are such a message, and `from` may send it.
    #[cold]
    pub(super) fn take_agreement_message(&mut self, from: Peer, bytes: &[u8]) -> bool {
        let (Ok(message), true) = (Message::parse(bytes), self.context.is_rank(from)) else {
            return false;
        };
        let has_decided = self.agreements.undecided != Some(message.id());
        if !self.revocations.is_over(message.id(), self.unused_context) {
            self.agreements.inbox.push((from, bytes.into()));
        } else if let Some(answer) = message.late_answer(has_decided) {
            _ = self.tell(from, AGREE, answer.into());
        }
        true
    }
}
