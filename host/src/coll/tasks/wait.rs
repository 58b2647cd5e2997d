//! Waiting for a collective, giving one up, and saying why one failed.

use super::{Orphan, Task, TaskId, Tasks};
use crate::coll::Group;
use crate::runtime::{Driver, Subject};
use crate::{Error, Result};
use sinew_core::coll::{Collective, Failure};
use std::rc::{Rc, Weak};

/// How a collective has failed.
#[derive(PartialEq)]
struct Failed {
    collective: Collective,
    failure: Failure,
    /// What `SINEW_COLL_CHECK` found.
    story: Option<String>,
}

/// The failure of a collective whose owner was dropped.
pub(super) struct Unreported {
    team: Weak<Group>,
    failed: Failed,
}

impl Task {
    fn take_failure(&mut self) -> Option<Failed> {
        let failure = self.outcome?.err()?;
        Some(Failed { collective: self.call.shape.collective, failure, story: self.story.take() })
    }

    /// Whether it is a step in making its team.
    fn is_setup(&self, id: TaskId) -> bool {
        self.group.as_ref().is_some_and(|group| group.setup_step.get() == Some(id))
    }
}

impl Tasks {
    /// Frees a task that has ended with nobody to ask how.
    #[cold]
    pub(super) fn release_orphan(&mut self, index: u32) {
        let task = self.task(index);
        if task.orphaned.as_ref().is_some_and(|orphan| orphan.keeps_error)
            && let Some(failed) = task.take_failure()
            && let Some(team) = task.group.as_ref().map(Rc::downgrade)
        {
            let is_same = |kept: &Unreported| kept.team.ptr_eq(&team) && kept.failed == failed;
            self.unreported.retain(|kept| kept.team.strong_count() > 0 && !is_same(kept));
            self.unreported.push(Unreported { team, failed });
        }
        self.release(index);
    }

    /// The task's own failure, or else the first that its team's dropped collectives have left.
    fn take_failure(&mut self, id: TaskId) -> Option<Failed> {
        let task = &mut self.all[id.index as usize];
        task.take_failure().or_else(|| {
            let team = Rc::as_ptr(task.group.as_ref().filter(|_| !task.is_setup(id))?);
            self.unreported.retain(|kept| kept.team.strong_count() > 0);
            let place = self.unreported.iter().position(|kept| kept.team.as_ptr() == team)?;
            Some(self.unreported.remove(place).failed)
        })
    }
}

impl Driver {
    /// Waits for a collective to end. Its outcome can be had once.
    #[inline]
    pub fn finish_collective(&mut self, id: TaskId) -> Result<()> {
        if self.tasks.is_running(id) {
            self.await_collective(id);
        }
        let Some(task) = self.tasks.find(id) else { return Ok(()) };
        if matches!(task.outcome, Some(Err(_))) || !self.tasks.unreported.is_empty() {
            return self.finish_with_error(id);
        }
        self.tasks.release(id.index);
        Ok(())
    }

    #[cold]
    fn finish_with_error(&mut self, id: TaskId) -> Result<()> {
        let failed = self.tasks.take_failure(id);
        self.tasks.release(id.index);
        let Some(Failed { collective, failure, story }) = failed else { return Ok(()) };
        Err(story.map_or_else(|| self.failed(collective, failure), Error::Mismatch))
    }

    /// Makes collectives fail here and on the ranks that wait for them, and returns once their
    /// buffers are no longer in use.
    #[cold]
    pub fn abandon_collectives(&mut self, ids: &[TaskId]) {
        let failure = Failure::Abandoned(self.engine.me());
        ids.iter().for_each(|&id| self.tasks.fail(id, failure));
        self.poll();
        for &id in ids {
            if self.tasks.find(id).is_some_and(|task| task.is_busy()) {
                self.await_collective(id);
            }
            self.tasks.orphan(id, Orphan { _buffers: Box::new(()), keeps_error: false });
        }
    }

    /// Abandons every collective, and advances none from here on.
    pub fn halt_collectives(&mut self) {
        self.abandon_collectives(&Vec::from_iter(self.tasks.running().map(|(id, _)| id)));
        self.tasks.polled.clear();
        (self.tasks.parked, self.tasks.unfinished) = Default::default();
    }

    #[inline(never)]
    pub fn await_collective(&mut self, id: TaskId) {
        self.wait_until(
            Subject::Collective(id),
            |driver| (!driver.tasks.is_running(id)).then_some(()),
            |_| None,
        );
    }

    /// What a collective waits for, in words.
    pub fn describe_collective(&self, id: TaskId) -> Option<String> {
        let task = self.tasks.all.get(id.index as usize)?;
        let (call, context) = (&task.call, self.context());
        let votes = task.offload().map(|offload| offload.borrow().pending()).unwrap_or_default();
        let awaited = task
            .on_messages
            .pending()
            .chain(votes)
            .filter_map(|handle| self.engine.counterpart(handle));
        let awaited = std::collections::BTreeSet::from_iter(
            awaited.chain(task.on_segment.awaited().map(|rank| call.peer(rank))),
        );
        let names =
            Some(Vec::from_iter(awaited.into_iter().map(|peer| context.name(peer))).join(", "))
                .filter(|names| !names.is_empty());
        let (collective, algorithm) = (call.shape.collective.name(), call.algorithm);
        let names = names.unwrap_or("other ranks".into());
        if task.is_setup(id) {
            return Some(format!("{names} to take part in making a team of {}", call.shape.size));
        }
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
                "{name}: the call of rank {peer} does not fit that of another rank; all must make the same call with matching counts, root, operation and type, and SINEW_COLL_CHECK=y shows who called what"
            )),
            Failure::Function(peer) => {
                Error::Abandoned(format!("{name}: the reduction function panicked on rank {peer}"))
            }
            Failure::Abandoned(peer) => Error::Abandoned(format!(
                "{name}: rank {peer} gave it up, because of an error there or because it left the job"
            )),
            other => Error::Abandoned(format!("{name}: {other}")),
        }
    }
}
