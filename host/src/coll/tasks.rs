//! The collectives that a worker has in flight. Each advances whenever the worker does.

use super::agreement::{Agreement, Verdict};
use super::plan::Untyped;
use super::reduction::Reducer;
use super::{Group, explain};
use crate::worker::{Engine, Worker};
use crate::{Error, Result, data};
use sinew_core::coll::select::Query;
use sinew_core::coll::{Blocks, Buffers, Call, Collective, Failure, Provider, Run, Shape, board};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use std::any::Any;
use std::ops::Range;
use std::rc::Rc;

/// A task that ends while others run gives back scratch beyond this.
const KEPT_SCRATCH: usize = 64 << 10;

/// A plan with its buffers.
pub(crate) struct Order<'a> {
    pub plan: &'a Untyped<'a>,
    /// `None` in place.
    pub input: Option<(SendBuffer, usize)>,
    pub output: (ReceiveBuffer, usize),
    /// Whether it is Sinew's own, for making a team.
    pub setup: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct TaskId {
    index: u32,
    serial: u32,
}

#[derive(Default)]
struct Task {
    /// Changes whenever the task is freed.
    serial: u32,
    /// It refers to `group`, `reducer`, `lists` and `scratch`, which are left alone meanwhile.
    call: Option<Call<'static>>,
    group: Option<Rc<Group>>,
    reducer: Option<Reducer>,
    lists: Vec<Range<usize>>,
    scratch: Vec<u8>,
    agreement: Option<Box<Agreement>>,
    /// What the agreement found wrong, and whether the call is therefore not made.
    story: Option<String>,
    skipped: bool,
    /// Its place in the board's queue, if it runs there.
    ticket: Option<u64>,
    on_messages: Run,
    on_board: board::Run,
    outcome: Option<Result<(), Failure>>,
    /// Set once nobody will ask for the outcome, to whatever must live until there is one.
    orphaned: Option<Box<dyn Any>>,
}

#[derive(Default)]
pub(crate) struct Tasks {
    all: Vec<Task>,
    free: Vec<u32>,
    /// In the order that they started.
    running: Vec<u32>,
}

impl Task {
    fn progress(&self) -> usize {
        self.on_messages.steps()
            + self.on_board.actions()
            + self.agreement.as_ref().map_or(0, |agreement| agreement.steps())
    }

    fn fail(&mut self, failure: Failure) {
        self.on_messages.fail(failure);
        self.on_board.fail(failure);
    }

    /// Returns whether it has ended.
    #[inline]
    fn advance(&mut self, engine: &mut Engine) -> bool {
        if self.agreement.is_some() && !self.agree(engine) {
            return false;
        }
        let (Some(call), Some(group)) = (&self.call, &self.group) else { return true };
        let skip = self.skipped.then(|| Err(Failure::Mismatch(engine.me())));
        self.outcome = match self.ticket.zip(group.shared_board()) {
            None => skip.or_else(|| self.on_messages.advance(engine, call)),
            Some((ticket, shared)) => {
                let shared = &mut *shared.borrow_mut();
                if shared.serving != ticket {
                    return false;
                }
                let outcome =
                    skip.or_else(|| self.on_board.advance(&mut shared.board, engine, call));
                shared.serving += u64::from(outcome.is_some());
                outcome.inspect(|_| shared.board.disarm())
            }
        };
        self.outcome.is_some()
    }

    #[cold]
    fn agree(&mut self, engine: &mut Engine) -> bool {
        let (Some(agreement), Some(group)) = (&mut self.agreement, &self.group) else {
            return true;
        };
        match agreement.advance(engine, group) {
            None => return false,
            Some(Verdict::Agreed) => {}
            Some(Verdict::Differ(story)) => (self.story, self.skipped) = (Some(story), true),
            Some(Verdict::Spoilt(failure, story)) => {
                self.story = story;
                self.fail(failure);
            }
        }
        self.agreement = None;
        true
    }

    /// Copies the lists, so that a task whose caller has given up can still walk its schedule.
    #[inline]
    fn keep(&mut self, shape: Shape<'_>, group: &Group) -> Shape<'static> {
        let mut shape: Shape<'_> = shape;
        if shape.collective.has_lists() {
            self.lists.clear();
            self.lists.extend(shape.sends.ranges().iter().chain(shape.receives.ranges()).cloned());
            let (sends, receives) = self.lists.split_at(shape.sends.ranges().len());
            (shape.sends, shape.receives) = (Blocks::listed(sends), Blocks::listed(receives));
        }
        shape.nodes = Some(group.nodes());
        // SAFETY: it refers to the task's lists and its group, and is dropped before either changes.
        unsafe { std::mem::transmute::<Shape<'_>, Shape<'static>>(shape) }
    }
}

impl Tasks {
    #[inline]
    fn task(&mut self, index: u32) -> &mut Task {
        &mut self.all[index as usize]
    }

    #[inline]
    fn find(&mut self, id: TaskId) -> Option<&mut Task> {
        Some(self.task(id.index)).filter(|task| task.serial == id.serial)
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    /// Whether the outcome has yet to be taken.
    pub fn holds(&mut self, id: TaskId) -> bool {
        self.find(id).is_some()
    }

    #[inline]
    pub fn is_running(&mut self, id: TaskId) -> bool {
        self.find(id).is_some_and(|task| task.outcome.is_none())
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
        order: Order<'_>,
    ) -> Result<TaskId> {
        let Order { plan, input, output, setup } = order;
        let mut shape =
            plan.shape(group.rank, group.size(), input.map(|input| input.1), output.1)?;
        // SAFETY: the task keeps a clone.
        let kernel =
            plan.reducer.as_ref().map(|reducer| unsafe { reducer.kernel() }).transpose()?;
        let (site, query) = (&engine.fabric().site, Query::of(&shape));
        let choice =
            if setup { group.choose_for_setup(&query) } else { group.choose(site, &query)? };
        if group.traces && !setup {
            explain::trace(site, group, &query);
        }
        choice.apply(&mut shape);

        let index = self.free.pop().unwrap_or_else(|| {
            self.all.push(Task::default());
            self.all.len() as u32 - 1
        });
        let task = self.task(index);
        let shape = task.keep(shape, group);
        if group.checks {
            task.agreement =
                Some(Box::new(Agreement::new(group, &shape, plan.reducer.as_ref(), setup)));
        }
        if let Some(shared) =
            group.shared_board().filter(|_| choice.algorithm.provider() == Provider::Shm)
        {
            let next = &mut shared.borrow_mut().next_ticket;
            task.ticket = Some(std::mem::replace(next, *next + 1));
        }
        // Without room the run fails, and tells the other ranks so.
        let _ = task.scratch.try_reserve(choice.algorithm.room(&shape));
        // SAFETY: a schedule writes each byte of its scratch before reading it.
        let buffers = Buffers {
            input: input.map_or(SendBuffer::EMPTY, |input| input.0),
            output: output.0,
            scratch: unsafe { data::spare(&mut task.scratch) },
        };
        let mut call =
            Call::new(choice.algorithm, shape, buffers, group.context, group.next_sequence())
                .reducing(kernel);
        // SAFETY: the task keeps the group.
        call.members = unsafe { &*Rc::as_ptr(&group.members) };
        (task.call, task.group, task.reducer) =
            (Some(call), Some(group.clone()), plan.reducer.clone());
        let id = TaskId { index, serial: task.serial };
        if !task.advance(engine) {
            self.running.push(index);
        }
        Ok(id)
    }

    /// Returns whether any got anywhere.
    #[inline(never)]
    pub fn advance(&mut self, engine: &mut Engine) -> bool {
        let (mut stirred, mut kept) = (false, 0);
        for place in 0..self.running.len() {
            let index = self.running[place];
            let task = self.task(index);
            let before = task.progress();
            let ended = task.advance(engine);
            stirred |= ended || task.progress() != before;
            if !ended {
                self.running[kept] = index;
                kept += 1;
            } else if task.orphaned.is_some() {
                self.release(index);
            }
        }
        self.running.truncate(kept);
        stirred
    }

    /// Arms or disarms the boards that are waited on.
    pub fn set_asleep(&mut self, asleep: bool) {
        for place in 0..self.running.len() {
            let task = self.task(self.running[place]);
            if let Some(shared) =
                task.ticket.and(task.group.as_ref()).and_then(|group| group.shared_board())
            {
                let board = &mut shared.borrow_mut().board;
                if asleep { board.arm() } else { board.disarm() }
            }
        }
    }

    #[inline]
    fn release(&mut self, index: u32) {
        let alone = self.is_idle();
        let task = self.task(index);
        if !alone && task.scratch.capacity() > KEPT_SCRATCH {
            task.scratch = Vec::new();
        }
        task.call = None;
        (task.group, task.reducer, task.ticket, task.outcome, task.orphaned) =
            (None, None, None, None, None);
        (task.serial, task.skipped, task.story) = (task.serial.wrapping_add(1), false, None);
        task.on_board = board::Run::default();
        task.on_messages.reset();
        self.free.push(index);
    }

    /// Lets a task run on, and keeps `buffers` until it has ended.
    pub fn detach(&mut self, id: TaskId, buffers: Box<dyn Any>) {
        match self.find(id) {
            Some(task) if task.outcome.is_none() => task.orphaned = Some(buffers),
            Some(_) => self.release(id.index),
            None => {}
        }
    }
}

impl Worker {
    /// Waits for a collective to end. Its outcome can be had once.
    #[inline]
    pub fn finish_collective(&mut self, id: TaskId) -> Result<()> {
        if self.tasks.is_running(id) {
            self.await_collective(id);
        }
        let Some(task) = self.tasks.find(id) else { return Ok(()) };
        let failed = task.outcome.and_then(Result::err).zip(task.call.as_ref());
        let failed =
            failed.map(|(failure, call)| (failure, call.shape.collective, task.story.take()));
        self.tasks.release(id.index);
        failed.map_or(Ok(()), |(failure, collective, story)| {
            Err(story.map_or_else(|| self.failed(collective, failure), Error::Mismatch))
        })
    }

    /// Makes collectives fail here and on the ranks that wait for them, and returns once their
    /// buffers are no longer in use.
    #[cold]
    pub fn abandon_collectives(&mut self, ids: &[TaskId]) {
        let failure = Failure::Abandoned(self.engine.me());
        ids.iter().for_each(|&id| _ = self.tasks.find(id).map(|task| task.fail(failure)));
        self.poll();
        for &id in ids {
            if self.tasks.find(id).is_some_and(|task| task.on_messages.pending().next().is_some()) {
                self.await_collective(id);
            }
            self.tasks.detach(id, Box::new(()));
        }
    }

    #[inline(never)]
    fn await_collective(&mut self, id: TaskId) {
        self.wait_until(|worker| (!worker.tasks.is_running(id)).then_some(()), |_| None);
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
                "{name}: rank {peer} gave it up, as its scope ended in an error or a panic"
            )),
            other => Error::Abandoned(format!("{name}: {other}")),
        }
    }
}
