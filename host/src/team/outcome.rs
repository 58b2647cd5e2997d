//! Waiting for an operation, giving up on one that can never end, and wording its outcome.

use super::Team;
use crate::worker::Worker;
use crate::{Error, Result};
use sinew_core::engine::{Completion, End, Fabric, Fault};
use sinew_core::table::Handle;
use sinew_core::tag::Pattern;
use sinew_core::{Nanos, Peer};

/// A receive from any source that has waited this long starts to watch every member for its death.
const WATCH_AFTER: Nanos = Nanos::millis(50);

/// What is known about a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The rank that sent it; for a send, the rank that it went to.
    pub source: usize,
    /// Its tag.
    pub tag: u64,
    /// Its length in bytes.
    pub bytes: usize,
}

impl Status {
    /// Its length in whole elements of `T`.
    pub fn count<T>(&self) -> usize {
        self.bytes.checked_div(size_of::<T>()).unwrap_or(0)
    }
}

impl Team {
    #[inline]
    pub(super) fn status(&self, peer: Peer, tag: u64, length: u64) -> Status {
        Status { source: self.rank_of(peer).unwrap_or(peer.index()), tag, bytes: length as usize }
    }

    #[inline]
    pub(super) fn outcome(&self, worker: &Worker, completion: Completion) -> Result<Status> {
        let status = self.status(completion.peer, completion.tag, completion.length);
        if completion.end == End::Done {
            Ok(status)
        } else {
            Err(failure(worker, status, completion))
        }
    }

    /// Waits for an operation to end. When this returns, its buffer is no longer in use.
    #[inline(always)]
    pub(super) fn finish(&self, worker: &mut Worker, handle: Handle) -> Result<Status> {
        let mut deadlocked = false;
        let completion = worker.wait(
            |engine| engine.take(handle),
            |worker, idle| {
                deadlocked |= self.reconsider(worker, handle, idle);
                None
            },
        );
        if deadlocked && completion.end == End::Cancelled {
            return Err(Error::Deadlock { rank: worker.engine.me().index() });
        }
        self.outcome(worker, completion)
    }

    /// Makes progress, and says whether the operation has ended.
    pub(super) fn test(&self, handle: Handle) -> bool {
        let mut worker = self.worker();
        if worker.engine.is_pending(handle) {
            worker.poll();
        }
        if worker.engine.waits_for(handle).is_some_and(|pattern| pattern.source().is_none()) {
            self.new_death(&mut worker, true);
        }
        !worker.engine.is_pending(handle)
    }

    /// Ends an operation that nothing can complete. Returns whether it waits for this very rank.
    #[cold]
    fn reconsider(&self, worker: &mut Worker, handle: Handle, idle: Nanos) -> bool {
        let counterpart = worker.engine.counterpart(handle);
        if counterpart == Some(worker.engine.me()) || self.size() == 1 {
            worker.engine.cancel(handle);
            return true;
        }
        if counterpart.is_none() {
            self.hopeless(worker, idle);
        }
        false
    }

    /// The loss that ends a blocking wait for any source: a new death, or the last member's leaving.
    pub(super) fn hopeless(&self, worker: &mut Worker, idle: Nanos) -> Option<(Peer, Fault)> {
        self.new_death(worker, idle >= WATCH_AFTER).or_else(|| {
            let mut faults =
                self.others().map(|peer| worker.engine.fault(peer).map(|fault| (peer, fault)));
            let last = faults.try_fold(None, |_, fault| fault.map(Some))??;
            self.fail_wildcards(worker, last);
            Some(last)
        })
    }

    /// A member that died may be the one that an any-source receive waits for. So each death fails
    /// those that are posted when it is first noticed, and later ones wait for the survivors.
    pub(super) fn new_death(&self, worker: &mut Worker, watch: bool) -> Option<(Peer, Fault)> {
        if watch && !self.0.watching.replace(true) {
            self.others().for_each(|peer| worker.engine.fabric_mut().expect(peer));
        }
        let losses = &worker.engine.fabric().losses;
        let mut fresh = losses[self.0.losses_told.replace(losses.len())..].iter();
        let death =
            fresh.find(|loss| loss.fault != Fault::Left && self.rank_of(loss.peer).is_some())?;
        let death = (death.peer, death.fault);
        self.fail_wildcards(worker, death);
        Some(death)
    }

    fn fail_wildcards(&self, worker: &mut Worker, (peer, fault): (Peer, Fault)) {
        let ours =
            |pattern: &Pattern| pattern.source().is_none() && pattern.context() == self.0.context;
        worker.engine.fail_receives(peer, fault, ours);
    }
}

#[cold]
fn failure(worker: &Worker, status: Status, completion: Completion) -> Error {
    match completion.end {
        End::Lost(fault) => worker.lost(completion.peer, fault),
        End::Truncated => Error::Truncated {
            from: status.source,
            tag: status.tag,
            length: status.bytes,
            capacity: completion.kept as usize,
        },
        _ => Error::Cancelled,
    }
}
