//! The collectives that a worker has in flight. Each advances whenever the worker does.

use super::{Engine, Failed, Group, Order, Placements, SegmentPool, Task, TaskId};
use crate::tables::Growing;
use crate::{Error, Result};
use sinew_core::coll::{Failure, Provider, Scheduler};
use std::any::Any;
use std::collections::VecDeque;
use std::rc::Rc;

/// Who takes a task's outcome.
#[derive(Default)]
pub(crate) enum Owner {
    /// Whoever has its id.
    #[default]
    Caller,
    /// The same, once [`Tasks::ended`] has given it with this word.
    Token(usize),
    /// The next collective of its team to succeed. The buffers are kept until it has ended.
    Dropped(#[allow(dead_code)] Rc<dyn Any>),
    Nobody,
}

#[derive(Default, derive_more::Deref)]
pub(crate) struct Tasks {
    #[deref]
    pub scheduler: Scheduler<Growing>,
    all: Vec<Task>,
    /// Those with a token that have ended, in that order: the even tokens, and the odd ones.
    pub ended: [VecDeque<(TaskId, usize)>; 2],
    /// How many the user has started.
    pub started: u64,
    /// What its teams share.
    pub segments: Rc<SegmentPool>,
    pub placements: Placements,
}

impl Tasks {
    /// A task that is running.
    pub fn running(&self, id: TaskId) -> Option<&Task> {
        self.all.get(id.index()).filter(|_| self.is_running(id))
    }

    /// Starts a collective, and does what needs no waiting.
    ///
    /// # Safety
    /// The buffers must stay borrowed until it has ended, or has been abandoned.
    #[inline]
    pub unsafe fn start(
        &mut self,
        engine: &mut Engine,
        group: &Rc<Group>,
        order: &Order<'_>,
    ) -> Result<TaskId> {
        let id = self.scheduler.add().map_err(|_| Error::out_of_memory())?;
        if id.index() == self.all.len() {
            self.grow();
        }
        let task = &mut self.all[id.index()];
        if let Err(refused) = task.prepare(&engine.fabric().context, group, order) {
            self.free(id);
            return Err(refused);
        }
        let provider = task.call.algorithm.provider();
        let queue = &group.queues[provider as usize];
        if queue.get().is_some() || !task.advance(engine) {
            self.scheduler.start(id, queue.replace((provider != Provider::P2p).then_some(id)));
        }
        self.started += u64::from(!order.is_setup);
        Ok(id)
    }

    #[cold]
    fn grow(&mut self) {
        self.all.push(Task::default());
    }

    /// Returns whether any got anywhere.
    #[inline(never)]
    pub fn advance(&mut self, engine: &mut Engine) -> bool {
        self.scheduler.wake(engine);
        let (mut progressed, mut next) = (false, self.scheduler.first());
        while let Some(id) = next {
            let task = &mut self.all[id.index()];
            let before = task.progress();
            if !task.advance(engine) {
                progressed |= task.progress() != before;
                next = self.scheduler.wait(id, task.messages(), engine);
                continue;
            }
            if let Some(group) = &task.group {
                group.queues[task.call.algorithm.provider() as usize]
                    .update(|it| it.filter(|&it| it != id));
            }
            (progressed, next) = (true, self.scheduler.end(id));
            self.hand_over(id);
        }
        progressed || engine.has_woken()
    }

    /// Gives a task another owner, unless it has been dropped.
    #[inline]
    pub fn set_owner(&mut self, id: TaskId, owner: Owner) {
        let task = &mut self.all[id.index()];
        if self.scheduler.holds(id) && !matches!(task.owner, Owner::Dropped(_)) {
            task.owner = owner;
            if !self.is_running(id) {
                self.hand_over(id);
            }
        }
    }

    /// Passes on the outcome of a task that has ended.
    #[inline]
    fn hand_over(&mut self, id: TaskId) {
        let task = &mut self.all[id.index()];
        match task.owner {
            Owner::Caller => {}
            Owner::Token(token) => self.ended[token % 2].push_back((id, token)),
            Owner::Dropped(_) | Owner::Nobody => {
                if let (Some(failed), Owner::Dropped(_), Some(group)) =
                    (task.take_failure(), &task.owner, &task.group)
                {
                    group.unreported.borrow_mut().retain(|kept| *kept != failed);
                    group.unreported.borrow_mut().push_back(failed);
                }
                self.free(id);
            }
        }
    }

    /// Frees a task that has ended, if it has nothing to report.
    #[inline(always)]
    pub fn take_if_clean(&mut self, id: TaskId) -> bool {
        let is_clean = self.scheduler.holds(id) && self.all[id.index()].is_clean();
        if is_clean {
            self.free(id);
        }
        is_clean
    }

    /// Frees a task that has ended. Returns its failure, or else one of a dropped task of its team.
    pub fn take(&mut self, id: TaskId) -> Option<Failed> {
        let task = self.all.get_mut(id.index()).filter(|_| self.scheduler.holds(id))?;
        let failed = task.take_failure().or_else(|| {
            task.group.as_ref().filter(|_| !task.is_setup)?.unreported.borrow_mut().pop_front()
        });
        self.free(id);
        failed
    }

    #[inline]
    fn free(&mut self, id: TaskId) {
        self.all[id.index()].reset(self.scheduler.is_idle());
        self.scheduler.free(id);
    }

    /// Makes a running task fail here, and on the ranks that depend on it.
    pub fn fail(&mut self, id: TaskId, failure: Failure) {
        if self.is_running(id) {
            self.all[id.index()].fail(failure);
            self.scheduler.unpark(id);
        }
    }

    /// The running tasks that are `wanted`.
    pub fn select(&self, wanted: impl Fn(&Task) -> bool) -> Vec<TaskId> {
        self.scheduler.running().filter(|id| wanted(&self.all[id.index()])).collect()
    }

    /// Arms or disarms the team segments that are waited on.
    pub fn set_asleep(&mut self, asleep: bool) {
        for id in std::iter::successors(self.scheduler.first(), |&id| self.scheduler.after(id)) {
            let Task { call, group: Some(group), .. } = &self.all[id.index()] else {
                continue;
            };
            if let (Provider::Shm, Some(mapped)) = (call.algorithm.provider(), group.segment()) {
                let segment = &mut mapped.borrow_mut();
                if asleep { segment.arm() } else { segment.disarm() }
            }
        }
    }
}
