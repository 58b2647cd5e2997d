//! Teams that another rank has begun to shrink. Whatever waits in one fails, so that this rank comes too.
//!
//! So does whatever waits in any other team that has the lost rank, or that the recaller failed to make.

use super::Driver;
use crate::memory;
use sinew_core::coll::Failure;
use sinew_core::engine::{Fault, Mode};
use sinew_core::memory::ReceiveBuffer;
use sinew_core::tag::Pattern;
use sinew_core::wire::{ActiveTag, RevokeTeam};
use sinew_core::{Context, Peer};
use std::collections::HashMap;
use std::rc::Rc;
use zerocopy::{FromBytes, IntoBytes};

/// A rank that never answers them keeps this many.
const KEPT: usize = 1024;

type Loss = (Peer, Fault);

#[derive(Clone, Copy, PartialEq)]
struct Heard {
    context: Context,
    loss: Loss,
    /// A rank, and the first context of the teams that it lacks.
    unmade: Option<(Peer, u32)>,
}

#[derive(Default)]
pub(crate) struct Revocations {
    heard: Vec<Heard>,
    /// The members of each living team. The world's list is empty.
    teams: HashMap<Context, Rc<[Peer]>>,
    doomed: Vec<(Context, Loss)>,
    /// The first context of the teams that this rank has failed to make since its last shrink.
    pub unmade: Option<u32>,
}

impl Revocations {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.doomed.is_empty()
    }

    /// The loss for which a team has been recalled, if it has.
    #[inline]
    pub fn of(&self, context: Context) -> Option<Loss> {
        self.doomed.iter().find(|doomed| doomed.0 == context).map(|doomed| doomed.1)
    }

    pub fn enrol(&mut self, context: Context, members: Rc<[Peer]>) {
        self.teams.insert(context, members);
        self.review();
    }

    pub fn strike_off(&mut self, context: Context) {
        self.teams.remove(&context);
        self.end(context);
    }

    pub fn end(&mut self, context: Context) {
        self.heard.retain(|heard| heard.context != context);
        self.review();
    }

    fn review(&mut self) {
        self.doomed.clear();
        for &Heard { context, loss, unmade } in &self.heard {
            // One that comes before its team has been made here waits for that.
            let teams = self.teams.iter().filter(|_| self.teams.contains_key(&context));
            self.doomed.extend(teams.filter_map(|(&team, members)| {
                let has = |peer| members.is_empty() || members.contains(&peer);
                (has(loss.0) || unmade.is_some_and(|(rank, first)| team.0 >= first && has(rank)))
                    .then_some((team, loss))
            }));
        }
    }
}

impl Driver {
    /// Recalls a team here, and at its other members.
    pub fn revoke_team(
        &mut self,
        context: Context,
        (lost, fault): Loss,
        others: impl Iterator<Item = Peer>,
    ) {
        let (loss, unmade) = (
            Failure::Lost(lost, fault).to_tag().into(),
            self.revocations.unmade.map_or(!0, u64::from).into(),
        );
        let revoke_team = RevokeTeam { context: u64::from(context.0).into(), loss, unmade };
        self.take_revocation(self.engine.me(), revoke_team.as_bytes());
        for peer in others {
            let _ = memory::copy_of(revoke_team.as_bytes()).map(|bytes| {
                self.send_copy(peer, Context::ACTIVE, ActiveTag::REVOKE, bytes, Mode::Standard)
            });
        }
    }

    /// Returns whether it is one.
    #[cold]
    pub(super) fn take_revocation(&mut self, from: Peer, bytes: &[u8]) -> bool {
        let Ok(RevokeTeam { context, loss, unmade }) = RevokeTeam::read_from_bytes(bytes) else {
            return false;
        };
        let (Ok(context), Some(Failure::Lost(lost, fault))) =
            (u32::try_from(context.get()).map(Context), Failure::from_tag(loss.get()))
        else {
            return false;
        };
        let heard = Heard {
            context,
            loss: (lost, fault),
            unmade: u32::try_from(unmade.get()).ok().map(|first| (from, first)),
        };
        let (is_sound, revocations) =
            (self.context().is_rank(from) && self.context().is_rank(lost), &mut self.revocations);
        if is_sound && !revocations.heard.contains(&heard) {
            (revocations.heard.len() == KEPT).then(|| revocations.heard.remove(0));
            revocations.heard.push(heard);
            revocations.review();
        }
        is_sound
    }

    /// Returns whether any operation has been failed.
    pub(super) fn enforce_revocations(&mut self) -> bool {
        self.revocations.doomed.iter().fold(false, |any, &(context, (lost, fault))| {
            self.tasks.fail_all(Context(context.0 + 1), Failure::Lost(lost, fault));
            any | (self.engine.fail_receives(lost, fault, |pattern| pattern.context() == context)
                > 0)
        })
    }

    /// Throws away the messages of every team that has been recalled, so that their senders go on.
    pub fn discard_revoked(&mut self) {
        for (context, _) in self.revocations.doomed.clone() {
            [0, 1].into_iter().for_each(|step| self.discard_all(Context(context.0 + step)));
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
