//! Waiting for an operation, giving up on one that can never end, and wording its outcome.

use super::{Status, Team};
use crate::coll::Engine;
use crate::runtime::{Driver, Stall, Subject};
use crate::sys;
use crate::{Error, Result};
use sinew_core::engine::{Completion, End, Fabric, Fault};
use sinew_core::route::Lane;
use sinew_core::table::Handle;
use sinew_core::tag::Pattern;
use sinew_core::{Nanos, Peer};
use std::task::{Poll, Waker};

/// A receive from any source that has waited this long starts to watch every member for its death.
const WATCH_AFTER: Nanos = Nanos::millis(50);

type Loss = (Peer, Fault);

impl Team {
    #[inline]
    pub(super) fn status(&self, peer: Peer, tag: u64, length: u64) -> Status {
        Status { source: self.rank_of(peer), tag, bytes: length as usize }
    }

    #[inline]
    pub(super) fn outcome(&self, driver: &Driver, completion: Completion) -> Result<Status> {
        let status = self.status(completion.peer, completion.tag, completion.length);
        match completion.end {
            End::Done => Ok(status),
            _ => Err(driver.failure(status, &completion)),
        }
    }

    /// Waits for an operation to end. When this returns, its buffer is no longer in use.
    #[inline(always)]
    pub(super) fn finish(&self, driver: &mut Driver, handle: Handle) -> Result<Status> {
        let (mut deadlocked, mut waiting, mut since) = (false, false, None);
        let completion = driver.wait_until(
            Subject::Operation(handle),
            #[inline(always)]
            |Driver { engine, .. }| {
                // Other traffic may keep a wait from ever stalling.
                if std::mem::replace(&mut waiting, true) && is_wildcard(engine, handle) {
                    self.review(engine, &mut since);
                }
                engine.take(handle)
            },
            |driver| {
                deadlocked |= self.reconsider(&mut driver.engine, handle);
                None
            },
        );
        if deadlocked && completion.end == End::Cancelled {
            return Err(Error::deadlock(driver.engine.me().index()));
        }
        self.outcome(driver, completion)
    }

    /// Makes progress, and says whether a message or a collective has ended. Every kind of request
    /// is a view of one of those.
    pub(super) fn test(&self, request: Subject) -> bool {
        let driver = &mut *self.driver();
        driver.engine.fabric_mut().release();
        driver.test(|driver| self.has_ended(driver, request).then_some(())).is_some()
    }

    /// As [`Team::test`], for a future.
    pub(super) fn poll_end(&self, request: Subject, stall: &mut Stall, waker: &Waker) -> Poll<()> {
        self.driver().poll_until(waker, |driver| {
            if self.has_ended(driver, request) {
                return Some(());
            }
            stall.review_and_remind(driver, request);
            None
        })
    }

    fn has_ended(&self, driver: &mut Driver, request: Subject) -> bool {
        match request {
            Subject::Operation(handle) => {
                if is_wildcard(&driver.engine, handle) {
                    self.new_death(&mut driver.engine, true);
                }
                !driver.engine.is_pending(handle)
            }
            Subject::Collective(id) => !driver.tasks.is_running(id),
            _ => true,
        }
    }

    /// Ends an operation that nothing can complete. Returns whether it waits for this very rank.
    #[cold]
    fn reconsider(&self, engine: &mut Engine, handle: Handle) -> bool {
        let counterpart = engine.counterpart(handle);
        if counterpart == Some(engine.me()) || self.size() == 1 {
            engine.cancel(handle);
            return true;
        }
        if counterpart.is_none() {
            self.all_others_gone(engine);
        }
        false
    }

    /// Ends the waits for any source if every other member is gone, and returns the last of them.
    pub(super) fn all_others_gone(&self, engine: &mut Engine) -> Option<Loss> {
        self.new_death(engine, false).or_else(|| {
            let last = self.others().try_fold(None, |_, peer| loss_of(engine, peer).map(Some))?;
            last.inspect(|&last| self.fail_wildcards(engine, last))
        })
    }

    /// [`Team::new_death`] for a blocking wait, which keeps in `since` when it was first reviewed.
    #[cold]
    pub(super) fn review(&self, engine: &mut Engine, since: &mut Option<Nanos>) -> Option<Loss> {
        let now = sys::roughly_now();
        self.new_death(engine, now - *since.get_or_insert(now) >= WATCH_AFTER)
    }

    /// A member that died may be the one that an any-source receive waits for. So each death fails
    /// those that are posted when it is first noticed, and later ones wait for the survivors.
    pub(super) fn new_death(&self, engine: &mut Engine, watch: bool) -> Option<Loss> {
        if watch && !self.0.watching.replace(true) {
            for peer in self.others() {
                engine.fabric_mut().expect(peer);
            }
        }
        let death = lost_ranks(engine).skip(self.0.losses_told.get()).find(|&(peer, fault)| {
            self.0.losses_told.update(|told| told + 1);
            // Through a card, a rank that had ended before it was first called just never answers.
            let is_on_card = engine.fabric().routes[peer.index()].is_some_and(Lane::is_card);
            let may_have_left = matches!(fault, Fault::Left | Fault::Gone)
                || fault == Fault::Unreachable && is_on_card;
            !may_have_left && self.has(peer)
        });
        death.inspect(|&death| self.fail_wildcards(engine, death))
    }

    /// Nobody has heard of the death that failed a receive from any source, so it fails the next too.
    pub(super) fn tell_again(&self, engine: &Engine, dead: Peer) {
        if let Some(place) = lost_ranks(engine).position(|loss| loss.0 == dead) {
            self.0.losses_told.update(|told| told.min(place));
        }
    }

    fn fail_wildcards(&self, engine: &mut Engine, (peer, fault): Loss) {
        let ours =
            |pattern: &Pattern| pattern.source().is_none() && pattern.context() == self.0.context;
        engine.fail_receives(peer, fault, ours);
    }
}

pub(super) fn loss_of(engine: &Engine, peer: Peer) -> Option<Loss> {
    engine.fault(peer).map(|fault| (peer, fault))
}

/// The ranks of the job that have been lost, in the order of that.
fn lost_ranks(engine: &Engine) -> impl Iterator<Item = Loss> {
    let losses = engine.fabric().losses.iter().map(|loss| (loss.peer, loss.fault));
    losses.filter(|loss| engine.fabric().context.is_rank(loss.0))
}

#[inline]
fn is_wildcard(engine: &Engine, handle: Handle) -> bool {
    engine.waits_for(handle).is_some_and(|pattern| pattern.source().is_none())
}
