//! Waiting for a collective, giving one up, and saying why one failed.

use super::TaskId;
use crate::driver::{Driver, Subject};
use crate::{Error, Result};
use sinew_core::coll::{Collective, Failure};

impl Driver {
    /// Waits for a collective to end. Its outcome can be had once.
    #[inline]
    pub fn finish_collective(&mut self, id: TaskId) -> Result<()> {
        if self.tasks.is_running(id) {
            self.await_collective(id);
        }
        let Some(task) = self.tasks.find(id) else { return Ok(()) };
        let Some(Err(failure)) = task.outcome else {
            self.tasks.release(id.index);
            return Ok(());
        };
        let (collective, story) = (task.call.shape.collective, task.story.take());
        self.tasks.release(id.index);
        Err(story.map_or_else(|| self.failed(collective, failure), Error::Mismatch))
    }

    /// Makes collectives fail here and on the ranks that wait for them, and returns once their
    /// buffers are no longer in use.
    #[cold]
    pub fn abandon_collectives(&mut self, ids: &[TaskId]) {
        let failure = Failure::Abandoned(self.engine.me());
        ids.iter().for_each(|&id| _ = self.tasks.find(id).map(|task| task.fail(failure)));
        self.poll();
        for &id in ids {
            if self.tasks.find(id).is_some_and(|task| task.is_busy()) {
                self.await_collective(id);
            }
            self.tasks.detach(id, Box::new(()));
        }
    }

    /// Abandons every collective, and advances none from here on.
    pub fn halt_collectives(&mut self) {
        let id = |&index: &u32| TaskId { index, serial: self.tasks.all[index as usize].serial };
        self.abandon_collectives(&Vec::from_iter(self.tasks.running.iter().map(id)));
        self.tasks.running.clear();
    }

    #[inline(never)]
    fn await_collective(&mut self, id: TaskId) {
        self.wait_until(
            Subject::Collective(id),
            |driver| (!driver.tasks.is_running(id)).then_some(()),
            |_| None,
        );
    }

    /// What a collective waits for, in words.
    pub fn describe_collective(&self, id: TaskId) -> Option<String> {
        let task = self.tasks.all.get(id.index as usize)?;
        let (call, site) = (&task.call, self.site());
        let votes = task.offload().map(|offload| offload.borrow().pending()).unwrap_or_default();
        let awaited = task
            .on_messages
            .pending()
            .chain(votes)
            .filter_map(|handle| self.engine.counterpart(handle));
        let awaited = std::collections::BTreeSet::from_iter(
            awaited.chain(task.on_board.awaited().map(|rank| call.peer(rank))),
        );
        let names =
            Some(Vec::from_iter(awaited.into_iter().map(|peer| site.name(peer))).join(", "))
                .filter(|names| !names.is_empty());
        let (collective, algorithm) = (call.shape.collective.name(), call.algorithm);
        let names = names.unwrap_or("other ranks".into());
        Some(format!(
            "{names} in {collective} ({} {}). SINEW_COLL_CHECK=y shows whether they made the same call",
            algorithm.provider().name(),
            algorithm.name()
        ))
    }

    #[cold]
    fn failed(&self, collective: Collective, failure: Failure) -> Error {
        let name = collective.name();
        match failure {
            Failure::Lost(peer, fault) => self.lost(peer, fault),
            Failure::NoRoom(peer) => {
                Error::system(format!("finish {name} on rank {peer}"), rustix::io::Errno::NOMEM)
            }
            Failure::Mismatch(peer) => Error::Mismatch(format!(
                "{name}: the call of rank {peer} does not fit that of another rank; all must make the same call with matching counts, and SINEW_COLL_CHECK=y shows who called what"
            )),
            Failure::Function(peer) => {
                Error::Abandoned(format!("{name}: the reduction function panicked on rank {peer}"))
            }
            Failure::Abandoned(peer) => Error::Abandoned(format!(
                "{name}: rank {peer} gave it up, as its scope failed or it left the job"
            )),
            other => Error::Abandoned(format!("{name}: {other}")),
        }
    }
}
