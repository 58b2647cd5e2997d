//! Which of the collectives in flight are polled, so that a poll costs the same however many wait.
//!
//! A task that needs a team segment or an offload is queued until the task before it ends. One that
//! waits for messages is parked until one of them ends.

use super::Run;
use crate::Nanos;
use crate::engine::{Engine, Fabric};
use crate::table::{Full, Handle, List, NONE, Slab, Storage, Table};

/// Up to this many tasks are all polled, which is quicker than parking them.
const MOST_POLLED: usize = 8;

/// Names a collective until it is freed, and no other after that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaskId(Handle);

impl TaskId {
    /// Its place in the owner's table of tasks. A new place is always the next unused one.
    #[inline]
    pub fn index(self) -> usize {
        self.0.index() as usize
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    /// Not started, or ended.
    #[default]
    Idle,
    Queued,
    Polled,
    Parked,
}

#[derive(Default)]
struct Entry {
    state: State,
    /// The task that is queued behind it.
    successor: u32,
    /// When a review first saw it running. It is `NEVER` once a stall has been reported.
    since: Option<Nanos>,
}

/// The states of one engine's collectives. Its owner keeps the calls, and advances them.
#[derive(smart_default::SmartDefault)]
pub struct Scheduler<S: Storage> {
    tasks: Slab<Entry, S>,
    polled: List,
    running: usize,
    /// The task that each transfer wakes, by the index of its handle.
    waiters: S::Requests<u32>,
}

impl<S: Storage> Scheduler<S> {
    /// Makes a task that is not yet running.
    #[inline]
    pub fn add(&mut self) -> Result<TaskId, Full> {
        self.tasks.take().map(|(handle, _)| TaskId(handle))
    }

    /// Frees a task that is not running.
    #[inline]
    pub fn free(&mut self, id: TaskId) {
        self.tasks.free(id.0.index());
    }

    /// Whether a task has yet to be freed.
    #[inline]
    pub fn holds(&self, id: TaskId) -> bool {
        self.tasks.get(id.0).is_some()
    }

    /// Whether a task has been started, and has yet to end.
    #[inline]
    pub fn is_running(&self, id: TaskId) -> bool {
        self.tasks.get(id.0).is_some_and(|task| task.state != State::Idle)
    }

    /// Whether none is running.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.running == 0
    }

    /// The running tasks.
    pub fn running(&self) -> impl Iterator<Item = TaskId> {
        let all = self.tasks.indices().filter_map(|index| self.id(index));
        all.filter(|&id| self.is_running(id))
    }

    /// Has a new task polled: now, or once the running task `behind` which it queues has ended.
    #[inline]
    pub fn start(&mut self, id: TaskId, behind: Option<TaskId>) {
        let task = &mut self.tasks[id.0.index()];
        (task.state, task.successor, task.since) = (State::Queued, NONE, None);
        self.running += 1;
        match behind {
            Some(last) => self.tasks[last.0.index()].successor = id.0.index(),
            None => self.poll(id.0.index()),
        }
    }

    /// The first task to poll.
    #[inline]
    pub fn first(&self) -> Option<TaskId> {
        self.id(self.polled.head)
    }

    /// The task to poll after a polled one.
    #[inline]
    pub fn after(&self, id: TaskId) -> Option<TaskId> {
        self.id(self.tasks.link(id.0.index()).next)
    }

    /// Ends a polled task, and returns the next to poll.
    #[inline]
    pub fn end(&mut self, id: TaskId) -> Option<TaskId> {
        self.running -= 1;
        let successor = self.tasks[id.0.index()].successor;
        if successor != NONE {
            self.poll(successor);
        }
        self.stop_polling(id, State::Idle)
    }

    /// Parks a polled task if many are running, and it waits only for the transfers of `run`.
    /// Returns the next to poll.
    #[inline]
    pub fn wait<F: Fabric>(
        &mut self,
        id: TaskId,
        run: &Run,
        engine: &mut Engine<F, S>,
    ) -> Option<TaskId> {
        let watch = |transfer: Handle| {
            let place = transfer.index() as usize;
            self.waiters.reach(place + 1, || NONE).is_ok() && {
                self.waiters[place] = id.0.index();
                engine.wake_on_end(transfer)
            }
        };
        if self.running > MOST_POLLED && run.pending().next().is_some() && run.pending().all(watch)
        {
            return self.stop_polling(id, State::Parked);
        }
        self.after(id)
    }

    /// Polls the parked tasks whose transfers have ended.
    #[inline]
    pub fn wake<F: Fabric>(&mut self, engine: &mut Engine<F, S>) {
        while let Some(transfer) = engine.next_woken() {
            if let Some(id) = self.waiters.get(transfer as usize).and_then(|&task| self.id(task)) {
                self.unpark(id);
            }
        }
    }

    /// Polls a task again if it is parked.
    pub fn unpark(&mut self, id: TaskId) {
        if self.tasks.get(id.0).is_some_and(|task| task.state == State::Parked) {
            self.poll(id.0.index());
        }
    }

    /// A task that reviews have seen running for `limit`. The others that are running then are
    /// never reported. It takes linear time.
    pub fn review(&mut self, now: Nanos, limit: Nanos) -> Option<TaskId> {
        for index in self.tasks.indices() {
            self.tasks[index].since.get_or_insert(now);
        }
        let task = |id: &TaskId| &self.tasks[id.0.index()];
        let is_due = |id: &TaskId| task(id).since.is_some_and(|at| at <= now && now - at >= limit);
        let stalled = self.running().filter(is_due);
        let oldest = stalled.min_by_key(|id| (task(id).since, task(id).state == State::Queued))?;
        for index in self.tasks.indices() {
            self.tasks[index].since = Some(Nanos::NEVER);
        }
        Some(oldest)
    }

    #[inline]
    fn id(&self, index: u32) -> Option<TaskId> {
        self.tasks.at(index).map(|_| TaskId(self.tasks.handle(index)))
    }

    #[inline]
    fn poll(&mut self, index: u32) {
        self.tasks[index].state = State::Polled;
        self.tasks.push(&mut self.polled, index);
    }

    #[inline]
    fn stop_polling(&mut self, id: TaskId, state: State) -> Option<TaskId> {
        self.tasks[id.0.index()].state = state;
        self.tasks.remove(&mut self.polled, id.0.index());
        self.after(id)
    }
}
