//! The collectives that a worker has in flight. Each advances whenever the worker does.

mod parked;
mod wait;

use super::agreement::{Agreement, Verdict};
use super::plan::Untyped;
use super::reduction::Reducer;
use super::{Group, explain};
use crate::offload::Offload;
use crate::runtime::Engine;
use crate::transport::WorkerContext;
use crate::{Result, memory};
use sinew_core::Context;
use sinew_core::coll::select::Query;
use sinew_core::coll::{Blocks, Buffers, Call, Collective, Failure, Provider, Run, Shape, segment};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use std::any::Any;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

/// A task that ends while others run gives back scratch beyond this.
const KEPT_SCRATCH: usize = 64 << 10;
const PAGE: usize = 4096;

/// A plan with its buffers.
pub(crate) struct Order<'a> {
    pub plan: &'a Untyped<'a>,
    /// `None` in place.
    pub input: Option<(SendBuffer, usize)>,
    pub output: (ReceiveBuffer, usize),
    /// Whether it is Sinew's own, for making a team.
    pub setup: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TaskId {
    index: u32,
    serial: u32,
}

/// Every field is written in place: copying a whole call would wait for the last store to the team segment.
struct Task {
    /// Changes whenever the task is freed.
    serial: u32,
    /// It refers to `group`, `reducer`, `lists` and `scratch`, which are left alone meanwhile.
    call: Call<'static>,
    group: Option<Rc<Group>>,
    reducer: Option<Reducer>,
    lists: Vec<Range<usize>>,
    scratch: Vec<u8>,
    agreement: Option<Box<Agreement>>,
    /// What the agreement found wrong, and whether the call is therefore not made.
    story: Option<String>,
    skipped: bool,
    /// Its place in its provider's queue, if that has one.
    ticket: Option<u64>,
    on_messages: Run,
    on_segment: segment::Run,
    outcome: Option<Result<(), Failure>>,
    /// Set once nobody will ask for the outcome.
    orphaned: Option<Orphan>,
    /// What [`Tasks::next_ended`] will give for it.
    token: Option<usize>,
    /// Its place among those that did not end as they were started.
    number: u64,
    /// Whether it is left out of the polls until one of its transfers has ended.
    awaits_report: bool,
}

/// What is left of a task's owner.
struct Orphan {
    /// They must live until the task has ended.
    _buffers: Box<dyn Any>,
    /// Whether a failure is passed on to the team's next collective.
    keeps_error: bool,
}

#[derive(Default)]
pub(crate) struct Tasks {
    all: Vec<Task>,
    free: Vec<u32>,
    /// How many have yet to end. Each of those is either polled or parked.
    unfinished: usize,
    polled: Vec<u32>,
    parked: parked::Parked,
    /// Those with a token that have ended, in that order.
    ended: VecDeque<(TaskId, usize)>,
    /// The failures of dropped collectives, until their teams' next ones end.
    unreported: Vec<wait::Unreported>,
    /// How many the user has started.
    pub started: u64,
    /// How many did not end as they were started.
    pub delayed: u64,
}

impl Task {
    #[cold]
    fn new() -> Task {
        let (algorithm, nothing) = (&Collective::Barrier.algorithms()[0], ReceiveBuffer::EMPTY);
        let buffers = Buffers { input: SendBuffer::EMPTY, output: nothing, scratch: nothing };
        Task {
            serial: u32::MAX - 7,
            call: Call::new(
                algorithm,
                Shape::new(Collective::Barrier, 0, 1, 0, 1),
                buffers,
                Context(0),
                0,
            ),
            group: None,
            reducer: None,
            lists: Vec::new(),
            scratch: Vec::new(),
            agreement: None,
            story: None,
            skipped: false,
            ticket: None,
            on_messages: Run::default(),
            on_segment: segment::Run::default(),
            outcome: None,
            orphaned: None,
            token: None,
            number: 0,
            awaits_report: false,
        }
    }

    fn progress(&self) -> usize {
        self.on_messages.steps()
            + self.on_segment.actions()
            + self.offload().map_or(0, |offload| offload.borrow().moves)
            + self.agreement.as_ref().map_or(0, |agreement| agreement.steps())
    }

    /// The means of its provider, while it is its turn to use them.
    fn offload(&self) -> Option<&RefCell<Offload>> {
        let offload = self.group.as_ref()?.offload(self.call.algorithm.provider())?;
        (self.ticket == Some(offload.borrow().turns.serving)).then_some(offload)
    }

    #[inline(never)]
    fn advance_offloaded(
        &mut self,
        engine: &mut Engine,
        skip: Option<Result<(), Failure>>,
    ) -> Option<Result<(), Failure>> {
        self.offload()?;
        let offload =
            &mut *self.group.as_ref()?.offload(self.call.algorithm.provider())?.borrow_mut();
        // SAFETY: it lies in the group, which the task keeps until it has ended.
        let outcome = skip
            .or_else(|| unsafe { offload.advance(engine, &mut self.on_messages, &mut self.call) });
        outcome.inspect(|_| offload.turns.serving += 1)
    }

    /// Whether the engine, a card or the kernel may still touch its buffers.
    fn is_busy(&self) -> bool {
        self.on_messages.pending().next().is_some()
            || self.offload().is_some_and(|offload| offload.borrow().is_busy())
    }

    fn fail(&mut self, failure: Failure) {
        self.on_messages.fail(failure);
        self.on_segment.fail(failure);
    }

    /// Returns whether it has ended.
    #[inline]
    fn advance(&mut self, engine: &mut Engine) -> bool {
        if self.agreement.is_some() && !self.agree(engine) {
            return false;
        }
        let (call, Some(group)) = (&self.call, &self.group) else { return true };
        let skip = self.skipped.then(|| Err(Failure::Mismatch(engine.me())));
        self.outcome = match self.ticket.zip(group.shared_segment()) {
            None if self.ticket.is_some() => self.advance_offloaded(engine, skip),
            None => skip.or_else(|| self.on_messages.advance(engine, call)),
            Some((ticket, shared)) => {
                let shared = &mut *shared.borrow_mut();
                if shared.turns.serving != ticket {
                    return false;
                }
                let outcome =
                    skip.or_else(|| self.on_segment.advance(&mut shared.segment, engine, call));
                shared.turns.serving += u64::from(outcome.is_some());
                outcome.inspect(|_| shared.segment.disarm())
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
    fn keep_lists(&mut self, plan: &Untyped<'_>) {
        self.lists.clear();
        self.lists.extend(plan.sends.iter().chain(plan.receives).cloned());
        // SAFETY: the vector is left alone until `forget` has dropped these references.
        let (sends, receives) =
            unsafe { &*std::ptr::from_ref(&self.lists[..]) }.split_at(plan.sends.len());
        (self.call.shape.sends, self.call.shape.receives) =
            (Blocks::listed(sends), Blocks::listed(receives));
    }

    /// Lets go of all that the call refers to.
    #[inline]
    fn forget(&mut self) {
        let shape = &mut self.call.shape;
        (shape.sends, shape.receives, shape.nodes) = (Blocks::EVEN, Blocks::EVEN, None);
        self.call.members = &[];
        self.group = None;
        self.reducer = None;
    }

    /// Chooses the algorithm, and readies all that it needs.
    #[inline]
    fn prepare(
        &mut self,
        context: &WorkerContext,
        group: &Rc<Group>,
        order: &Order<'_>,
    ) -> Result<()> {
        let (plan, rank) = (order.plan, group.rank as usize);
        let count = plan.count(
            rank,
            group.size() as usize,
            order.input.map(|input| input.1),
            order.output.1,
        )?;
        self.call.kernel = None;
        if let Some(reducer) = &plan.reducer {
            // SAFETY: the task keeps a clone of a function.
            let kernel = unsafe { reducer.kernel()? };
            self.call.kernel =
                Some(if group.mixes_signs.get() { kernel.of_either_sign() } else { kernel });
            if let Reducer::Function { .. } = reducer {
                self.reducer = Some(reducer.clone());
            }
        }
        if plan.collective.has_lists() && plan.has_all(rank) {
            self.keep_lists(plan);
        }
        let shape = &mut self.call.shape;
        (shape.collective, shape.rank, shape.size, shape.root) =
            (plan.collective, group.rank, group.size(), plan.root as u32);
        (shape.count, shape.unit, shape.in_place) = (count, plan.unit, order.input.is_none());
        shape.commutative = plan.reducer.as_ref().is_none_or(Reducer::is_commutative);
        let query = Query::of(shape);
        let choice = if order.setup {
            group.choose_for_setup(&query)
        } else {
            group.choose(context, &query)?
        };
        choice.apply(shape);
        if group.traces && !order.setup {
            explain::trace(context, group, shape);
        }
        if group.checks {
            self.agreement =
                Some(Box::new(Agreement::new(group, shape, plan.reducer.as_ref(), order.setup)));
        }
        let provider = choice.algorithm.provider();
        self.ticket = match provider {
            Provider::P2p => None,
            Provider::Shm => {
                group.shared_segment().map(|shared| shared.borrow_mut().turns.take_ticket())
            }
            _ => group.offload(provider).map(|offload| offload.borrow_mut().turns.take_ticket()),
        };
        // SAFETY: the task keeps the group until `forget` has dropped the references to it.
        let group = unsafe { &*Rc::as_ptr(self.group.insert(group.clone())) };
        shape.nodes = Some(group.nodes());
        // The ranks of a node have that provider's scratch between them.
        let room = if provider == Provider::Mlx5 { 0 } else { choice.algorithm.room(shape) };
        // Without room the run fails, and tells the other ranks so.
        memory::make_room(
            &mut self.scratch,
            room.saturating_add(if room > PAGE { PAGE } else { 0 }),
        );
        let call = &mut self.call;
        (call.algorithm, call.members) = (choice.algorithm, &group.members);
        (call.context, call.sequence) = (group.context, group.next_sequence());
        call.buffers.input = order.input.map_or(SendBuffer::EMPTY, |input| input.0);
        call.buffers.output = order.output.0;
        // SAFETY: it is left alone until the task has ended, and a schedule writes each byte before reading it.
        call.buffers.scratch = unsafe { memory::spare(&mut self.scratch) };
        if room > PAGE {
            // The kernel's copy is several times slower between buffers that are a few bytes out of step.
            let output = order.output.0.contiguous().map_or(0, |base| base.addr());
            call.buffers.scratch = call
                .buffers
                .scratch
                .after(output.wrapping_sub(self.scratch.as_ptr().addr()) % PAGE);
        }
        Ok(())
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
        self.unfinished == 0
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
        order: &Order<'_>,
    ) -> Result<TaskId> {
        let index = self.free.pop().unwrap_or_else(|| {
            self.all.push(Task::new());
            self.all.len() as u32 - 1
        });
        let task = self.task(index);
        if let Err(refused) = task.prepare(&engine.fabric().context, group, order) {
            self.release(index);
            return Err(refused);
        }
        let id = TaskId { index, serial: task.serial };
        if !task.advance(engine) {
            self.task(index).number = self.delayed;
            self.delayed += 1;
            self.unfinished += 1;
            self.polled.push(index);
        }
        self.started += u64::from(!order.setup);
        Ok(id)
    }

    /// Returns whether any got anywhere.
    #[inline(never)]
    pub fn advance(&mut self, engine: &mut Engine) -> bool {
        if self.parked.expects_reports() {
            self.take_reports(engine);
        }
        let (mut progressed, mut place, mut kept) = (false, 0, 0);
        // A task that ends may add the next in its provider's queue.
        while let Some(&index) = self.polled.get(place) {
            place += 1;
            let task = self.task(index);
            let before = task.progress();
            let ended = task.advance(engine);
            progressed |= ended || task.progress() != before;
            if ended {
                self.end(index);
            } else if self.unfinished <= parked::MOST_POLLED || !self.park(engine, index) {
                self.polled[kept] = index;
                kept += 1;
            }
        }
        self.polled.truncate(kept);
        progressed || (self.parked.expects_reports() && engine.has_tracked())
    }

    #[inline]
    fn end(&mut self, index: u32) {
        self.unfinished -= 1;
        self.pass_turn(index);
        let task = self.task(index);
        if let Some(token) = task.token.take() {
            let id = TaskId { index, serial: task.serial };
            self.ended.push_back((id, token));
        } else if task.orphaned.is_some() {
            self.release_orphan(index);
        }
    }

    /// Has [`Tasks::next_ended`] give `token` once a running task has ended.
    #[inline]
    pub fn report(&mut self, id: TaskId, token: usize) {
        self.task(id.index).token = Some(token);
    }

    /// The reported task that ended first, whose outcome has yet to be taken.
    #[inline]
    pub fn next_ended(&mut self) -> Option<(TaskId, usize)> {
        self.ended.pop_front()
    }

    /// Those that have yet to end.
    fn running(&self) -> impl Iterator<Item = (TaskId, &Task)> {
        let numbered = self.all.iter().zip(0..);
        numbered
            .filter(|(task, _)| task.group.is_some() && task.outcome.is_none())
            .map(|(task, index)| (TaskId { index, serial: task.serial }, task))
    }

    /// The oldest running task, leaving out the first `skipped` that were delayed. It takes linear time.
    pub fn oldest(&self, skipped: u64) -> Option<TaskId> {
        self.running()
            .filter(|(_, task)| task.number >= skipped)
            .min_by_key(|(_, task)| task.number)
            .map(|(id, _)| id)
    }

    fn fail(&mut self, id: TaskId, failure: Failure) {
        if let Some(task) = self.find(id) {
            task.fail(failure);
            self.unpark(id.index);
        }
    }

    /// Fails those of one team.
    pub fn fail_all(&mut self, context: Context, failure: Failure) {
        if self.is_idle() {
            return;
        }
        let ours = self.running().filter(|(_, task)| task.call.context == context);
        for id in Vec::from_iter(ours.map(|(id, _)| id)) {
            self.fail(id, failure);
        }
    }

    /// Arms or disarms the team segments that are waited on.
    pub fn set_asleep(&mut self, asleep: bool) {
        for place in 0..self.polled.len() {
            let task = self.task(self.polled[place]);
            if let Some(shared) =
                task.ticket.and(task.group.as_ref()).and_then(|group| group.shared_segment())
            {
                let segment = &mut shared.borrow_mut().segment;
                if asleep { segment.arm() } else { segment.disarm() }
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
        task.forget();
        (task.serial, task.ticket, task.outcome) = (task.serial.wrapping_add(1), None, None);
        (task.skipped, task.orphaned, task.story) = (false, None, None);
        task.on_segment = segment::Run::default();
        task.on_messages.reset();
        self.free.push(index);
    }

    /// Lets a task run on, and keeps `buffers` until it has ended. If it fails, the next collective
    /// of its team to end gives the error.
    pub fn detach(&mut self, id: TaskId, buffers: Box<dyn Any>) {
        self.orphan(id, Orphan { _buffers: buffers, keeps_error: true });
    }

    fn orphan(&mut self, id: TaskId, orphan: Orphan) {
        let Some(task) = self.find(id) else { return };
        task.orphaned.get_or_insert(orphan);
        if task.outcome.is_some() {
            self.release_orphan(id.index);
        }
    }
}
