//! One collective in flight, with all that its call refers to.

use super::plan::Untyped;
use super::{Engine, Group, Owner, Reducer, explain};
use crate::memory::{self, Plain};
use crate::tables::Growing;
use crate::transport::WorkerContext;
use crate::{Error, Result};
use sinew_core::coll::{Call, Check, Collective, Difference, Failure};
use sinew_core::coll::{Provider, Run, Shape, segment};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use sinew_core::select::Query;
use sinew_rdma::offload::Offload;
use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

/// A task that ends while others run gives back scratch beyond this.
const KEPT_SCRATCH: usize = 64 << 10;
const PAGE: usize = 4096;

/// A plan with its buffers, and the elements in each.
pub(crate) struct Order<'a> {
    pub plan: &'a Untyped<'a>,
    /// `None` in place.
    pub input: Option<(SendBuffer, usize)>,
    pub output: (ReceiveBuffer, usize),
    /// Whether it is Sinew's own, for making a team.
    pub is_setup: bool,
}

impl<'a> Order<'a> {
    /// # Safety
    /// The buffers must stay borrowed for as long as the order, and any task made of it, is in use.
    #[inline]
    pub unsafe fn new<T: Plain>(plan: &'a Untyped, input: Option<&[T]>, output: &mut [T]) -> Self {
        // SAFETY: the caller's contract.
        unsafe {
            let input = input.map(|input| (memory::source(input), input.len()));
            Order { plan, input, output: (memory::sink(output), output.len()), is_setup: false }
        }
    }
}

/// How a collective has failed.
#[derive(PartialEq)]
pub(crate) struct Failed {
    pub collective: Collective,
    pub failure: Failure,
    /// What `SINEW_COLL_CHECK` found.
    pub difference: Option<String>,
}

/// Tasks are reused, and every field is written in place: copying a whole call would wait for the
/// last store to the team segment.
#[derive(Default)]
pub(crate) struct Task {
    /// It refers to `group`, `reducer`, `lists` and `scratch`, which are left alone meanwhile.
    pub call: Call<'static>,
    pub group: Option<Rc<Group>>,
    reducer: Option<Reducer>,
    /// A copy, so that a task whose caller has given up can still walk its schedule.
    lists: Vec<Range<usize>>,
    /// Working room for checking them.
    sorted: Vec<u32>,
    scratch: Vec<u8>,
    /// It comes before the call.
    check: Option<Box<Check<Growing>>>,
    difference: Option<String>,
    on_messages: Run,
    pub on_segment: segment::Run,
    failure: Option<Failure>,
    pub is_setup: bool,
    pub owner: Owner,
}

impl Task {
    /// Checks the arguments, gives the call its shape, and returns what the choice depends on.
    #[inline(always)]
    pub fn measure(&mut self, group: &Group, order: &Order<'_>) -> Result<Query> {
        let (plan, shape, size) = (order.plan, &mut self.call.shape, group.members.len());
        if plan.root >= size {
            return Err(Error::rank(plan.root, size));
        }
        (shape.collective, shape.root, shape.unit) = (plan.collective, plan.root as u32, plan.unit);
        (shape.rank, shape.size) = (group.rank, size as u32);
        shape.commutative = plan.reducer.as_ref().is_none_or(Reducer::is_commutative);
        if plan.collective.has_lists() && shape.has_all() {
            self.sorted.resize(size, 0);
            self.lists.extend(plan.sends.iter().chain(plan.receives).cloned());
            // SAFETY: the vector is left alone until `reset` has dropped these references.
            let lists = unsafe { &*std::ptr::from_ref(&self.lists[..]) };
            let (sends, receives) = lists.split_at(plan.sends.len());
            shape.set_blocks(sends, receives);
        }
        match shape.fit(order.input.map(|input| input.1), order.output.1, &mut self.sorted) {
            Ok(()) => Ok(Query::of(shape)),
            Err(misfit) => Err(Error::Argument(format!("{}: {misfit}", plan.collective.name()))),
        }
    }

    /// Chooses the algorithm, and readies all that it needs.
    #[inline]
    pub(super) fn prepare(
        &mut self,
        context: &WorkerContext,
        group: &Rc<Group>,
        order: &Order<'_>,
    ) -> Result<()> {
        let query = self.measure(group, order)?;
        let call = &mut self.call;
        (call.kernel, self.is_setup) = (None, order.is_setup);
        if let Some(reducer) = &order.plan.reducer {
            // SAFETY: the task keeps a clone of a function.
            let kernel = unsafe { reducer.kernel()? };
            call.kernel =
                Some(if group.is_lenient.get() { kernel.of_either_sign() } else { kernel });
            if let Reducer::Function { .. } = reducer {
                self.reducer = Some(reducer.clone());
            }
        }
        let choice = match order.is_setup {
            true => group.choose_for_setup(&query),
            false => group.choose(context, &query)?,
        };
        choice.apply(&mut call.shape);
        if group.checks {
            self.check = Some(new_check(&call.shape, order)?);
            group.next_sequence();
        }
        // SAFETY: the task keeps the group until `reset` has dropped the references to it.
        let group = unsafe { &*Rc::as_ptr(self.group.insert(group.clone())) };
        (call.algorithm, call.members) = (choice.algorithm, &group.members);
        (call.context, call.sequence) = (group.context, group.next_sequence());
        (call.shape.nodes, call.takes_short) = (Some(group.nodes()), group.is_lenient.get());
        if choice.algorithm.has_levels() {
            call.shape.hierarchy = Some(group.hierarchy());
        }
        if group.traces && !order.is_setup {
            explain::trace(context, group, &call.shape, choice);
        }
        call.buffers.input = order.input.map_or(SendBuffer::EMPTY, |input| input.0);
        call.buffers.output = order.output.0;
        let room = match choice.algorithm.provider() {
            // The ranks of a node have that provider's scratch between them.
            Provider::Mlx5 => 0,
            _ => choice.algorithm.room(&call.shape),
        };
        // Without room the run fails, and tells the other ranks so.
        memory::make_room(&mut self.scratch, room.saturating_add(PAGE * usize::from(room > PAGE)));
        // SAFETY: it is left alone until the task has ended, and a schedule writes each byte before reading it.
        call.buffers.scratch = unsafe { memory::spare(&mut self.scratch) };
        if room > PAGE {
            // The kernel's copy is several times slower between buffers that are a few bytes out of step.
            let output = order.output.0.contiguous().map_or(0, |base| base.addr());
            let offset = output.wrapping_sub(self.scratch.as_ptr().addr()) % PAGE;
            call.buffers.scratch = call.buffers.scratch.after(offset);
        }
        Ok(())
    }

    /// Returns whether it has ended. It must be first in its provider's queue.
    #[inline]
    pub(super) fn advance(&mut self, engine: &mut Engine) -> bool {
        if self.check.is_some() && !self.advance_check(engine) {
            return self.failure.is_some();
        }
        let (call, Some(group)) = (&mut self.call, &self.group) else { return true };
        let outcome = match call.algorithm.provider() {
            Provider::P2p => self.on_messages.advance(engine, call),
            Provider::Shm => group.segment().and_then(|mapped| {
                let (segment, run) = (&mut mapped.borrow_mut(), &mut self.on_segment);
                let outcome = match call.algorithm.among_leaders(&call.shape) {
                    None => run.advance(segment, engine, call),
                    Some(leaders) => {
                        run.lead((leaders, &mut self.on_messages), segment, engine, call)
                    }
                };
                outcome.inspect(|_| segment.disarm())
            }),
            // SAFETY: it lies in the group, which the task keeps until it has ended.
            provider => group.offload(provider).and_then(|offload| unsafe {
                offload.borrow_mut().advance(engine, &mut self.on_messages, call)
            }),
        };
        if let Some(Err(failure)) = outcome {
            self.failure = Some(failure);
        }
        outcome.is_some()
    }

    /// Returns whether the call is now to be made.
    #[cold]
    fn advance_check(&mut self, engine: &mut Engine) -> bool {
        let Some(check) = &mut self.check else { return true };
        // SAFETY: it is in a box, which is kept until it has ended.
        let Some(found) = (unsafe { check.advance(engine, &self.call) }) else { return false };
        self.difference = found.ok().flatten().map(|difference| difference.to_string());
        let mismatch = Failure::Mismatch(self.call.me());
        match found {
            Ok(None) => {}
            Ok(Some(Difference::Calls(_))) => self.failure = Some(mismatch),
            Ok(Some(_)) => self.fail(mismatch),
            Err(failure) => self.fail(failure),
        }
        self.check = None;
        self.failure.is_none()
    }

    /// Makes it fail here, and on the ranks that depend on it.
    pub(super) fn fail(&mut self, failure: Failure) {
        self.on_messages.fail(failure);
        self.on_segment.fail(failure);
    }

    /// Whether it has neither failed, nor the failure of a dropped task of its team to give.
    #[inline]
    pub(super) fn is_clean(&self) -> bool {
        self.failure.is_none()
            && self.group.as_ref().is_none_or(|it| it.unreported.borrow().is_empty())
    }

    pub(super) fn take_failure(&mut self) -> Option<Failed> {
        let (collective, failure) = (self.call.shape.collective, self.failure?);
        Some(Failed { collective, failure, difference: self.difference.take() })
    }

    /// The messages that it waits for.
    #[inline]
    pub fn messages(&self) -> &Run {
        self.check.as_ref().map_or(&self.on_messages, |check| &check.run)
    }

    /// Its provider's offload, once its turn has come.
    #[inline]
    pub fn offload(&self) -> Option<&RefCell<Offload>> {
        let offload = self.group.as_ref()?.offload(self.call.algorithm.provider());
        offload.filter(|_| self.on_messages.steps() > 0)
    }

    /// It changes whenever the task gets anywhere.
    #[inline]
    pub(super) fn progress(&self) -> usize {
        let moves = self.offload().map_or(0, |offload| offload.borrow().moves);
        self.messages().steps() + self.on_segment.actions() + moves
    }

    /// Whether the engine, a card or the kernel may still touch the buffers of a running task.
    pub fn is_busy(&self) -> bool {
        self.on_messages.pending().next().is_some()
            || self.offload().is_some_and(|offload| offload.borrow().is_busy())
    }

    /// Lets go of all that the call refers to.
    #[inline]
    pub(super) fn reset(&mut self, is_alone: bool) {
        if !is_alone && self.scratch.capacity() > KEPT_SCRATCH {
            self.scratch = Vec::new();
        }
        if !self.lists.is_empty() {
            self.call.shape.set_blocks(&[], &[]);
            self.lists.clear();
        }
        (self.call.shape.nodes, self.call.shape.hierarchy) = (None, None);
        (self.call.members, self.group) = (&[], None);
        if self.reducer.is_some() {
            self.reducer = None;
        }
        (self.failure, self.owner) = (None, Owner::Caller);
        self.on_segment = segment::Run::default();
        self.on_messages.reset();
    }
}

#[cold]
fn new_check(shape: &Shape<'_>, order: &Order<'_>) -> Result<Box<Check<Growing>>> {
    let description = match &order.plan.reducer {
        _ if order.is_setup => "split, subset or duplicate".into(),
        None => shape.to_string(),
        Some(Reducer::Builtin(of, op)) => format!("{shape} with {} on {}", op.name(), of.name()),
        Some(Reducer::Function { commutative, .. }) => {
            let kind = if *commutative { "commutative " } else { "" };
            format!("{shape} with a {kind}function on elements of {} bytes", shape.unit)
        }
    };
    Check::new(shape, description).map(Box::new).map_err(|_| Error::out_of_memory())
}
