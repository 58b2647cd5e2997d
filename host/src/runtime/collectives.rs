//! Waiting for a collective, giving one up, and saying why one failed.

use super::{Driver, Subject};
use crate::coll::{Failed, Owner, Task, TaskId};
use crate::{Error, Result};
use sinew_core::coll::{Failure, Scheduler};
use std::collections::BTreeSet;

impl Driver {
    /// Waits for a collective to end. Its outcome can be had once.
    #[inline]
    pub fn finish_collective(&mut self, id: TaskId) -> Result<()> {
        if self.tasks.is_running(id) {
            self.await_collective(id);
        }
        if self.tasks.take_if_clean(id) { Ok(()) } else { self.take_failure(id) }
    }

    #[inline(never)]
    pub fn await_collective(&mut self, id: TaskId) {
        let ended = |driver: &mut Driver| (!driver.tasks.is_running(id)).then_some(());
        self.wait_until(Subject::Collective(id), ended, |_| None);
    }

    /// Makes collectives fail here and on the ranks that wait for them, and returns once their
    /// buffers are no longer in use.
    #[cold]
    pub fn abandon_collectives(&mut self, ids: &[TaskId]) {
        for &id in ids {
            self.tasks.fail(id, Failure::Abandoned(self.engine.me()));
        }
        self.poll();
        for &id in ids {
            if self.tasks.running(id).is_some_and(Task::is_busy) {
                self.await_collective(id);
            }
            self.tasks.set_owner(id, Owner::Nobody);
        }
    }

    /// Abandons every collective, and advances none from here on.
    pub(super) fn halt_collectives(&mut self) {
        self.abandon_collectives(&self.tasks.select(|_| true));
        self.tasks.scheduler = Scheduler::default();
    }

    /// What a collective waits for, in words.
    pub fn describe_collective(&self, id: TaskId) -> Option<String> {
        let task @ Task { call, .. } = self.tasks.running(id)?;
        let votes = task.offload().map(|offload| offload.borrow().pending()).unwrap_or_default();
        let transfers = task.messages().pending().chain(votes);
        let mut peers = BTreeSet::from_iter(transfers.filter_map(|it| self.engine.counterpart(it)));
        peers.extend(task.on_segment.awaited().map(|place| call.peer(call.shape.neighbour(place))));
        let names = Vec::from_iter(peers.into_iter().map(|peer| self.context.name(peer)));
        let names = if names.is_empty() { "other ranks".into() } else { names.join(", ") };
        if task.is_setup {
            return Some(format!("{names} to take part in making a team of {}", call.shape.size));
        }
        Some(format!(
            "{names} in {} ({} {}). SINEW_COLL_CHECK=y shows whether they made the same call",
            call.shape.collective.name(),
            call.algorithm.provider().name(),
            call.algorithm.name()
        ))
    }

    #[cold]
    fn take_failure(&mut self, id: TaskId) -> Result<()> {
        let Some(Failed { collective, failure, difference }) = self.tasks.take(id) else {
            return Ok(());
        };
        let (call, name) = (collective.name(), |peer| self.context.name(peer));
        Err(match (failure, difference) {
            (_, Some(difference)) => Error::Mismatch(difference),
            (Failure::Lost(peer, fault), _) => self.lost(peer, fault),
            (Failure::NoRoom(peer), _) => {
                Error::system(format!("finish {call} on {}", name(peer)), rustix::io::Errno::NOMEM)
            }
            (Failure::Mismatch(peer), _) => Error::Mismatch(format!(
                "{call}: the call of {} does not fit that of another rank; all must make the same call with matching counts, root, operation and type, and SINEW_COLL_CHECK=y shows who called what",
                name(peer)
            )),
            (Failure::Function(peer), _) => Error::Abandoned(format!(
                "{call}: the reduction function panicked on {}",
                name(peer)
            )),
            (Failure::Abandoned(peer), _) => Error::Abandoned(format!(
                "{call}: {} gave it up, because of an error there or because it left the job",
                name(peer)
            )),
        })
    }
}
