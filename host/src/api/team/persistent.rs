//! Collectives that own their buffers, and can be started any number of times.

use super::Team;
use crate::coll::plan::Untyped;
use crate::coll::{Order, Owner, Plan, TaskId};
use crate::memory::Owned;
use crate::runtime::{Stall, Subject};
use crate::{Error, Result};
use std::ops::Range;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

const UNSHARED: &str = "only consuming it shares the buffers";

/// A collective with its buffers. [`start`](Persistent::start) it and [`wait`](Persistent::wait)
/// for it, once or many times; in between it advances during any call that waits or tests.
///
/// Dropping one that has been started lets it finish in the background, unless the rank leaves
/// the job first. So the other ranks get their results, and only its own buffers are gone. If it
/// fails, the next collective of its team to succeed on this rank gives that error instead. That one
/// has done its part all the same, so the ranks stay in step.
///
/// ```
/// let world = sinew::Job::join()?.world();
/// let mut sum = world.persistent(&sinew::Plan::allreduce(sinew::Op::Sum), vec![0], vec![0]);
/// for round in 0..3 {
///     sum.input_mut()?[0] = round;
///     sum.start()?;
///     sum.wait()?;
///     assert_eq!(sum.output()?, [round * world.size()]);
/// }
/// # Ok::<(), sinew::Error>(())
/// ```
#[derive(derive_more::Debug)]
#[debug("Persistent {{ collective: {:?}, started: {}, .. }}", plan.collective, started.is_some())]
#[must_use = "it does nothing until it is started"]
pub struct Persistent<B: Owned> {
    team: Team,
    /// Without its lists, which follow.
    plan: Untyped<'static>,
    lists: [Vec<Range<usize>>; 2],
    /// The input, unless it is in place, and the output. Unlike a `Box`, moving an `Rc` claims no sole
    /// access to memory that the collective is using. It is cloned only as this is consumed.
    buffers: Rc<(Option<B>, B)>,
    started: Option<TaskId>,
    stall: Stall,
}

impl Team {
    /// Prepares a collective. Nothing is checked or sent until it is started, so ranks may prepare
    /// theirs in any order.
    pub fn persistent<B: Owned>(
        &self,
        plan: &Plan<'_, B::Element>,
        input: B,
        output: B,
    ) -> Persistent<B> {
        Persistent::new(self, &plan.0, (Some(input), output))
    }

    /// As [`Team::persistent`], on one buffer, which counts as both the input and the output.
    pub fn persistent_in_place<B: Owned>(
        &self,
        plan: &Plan<'_, B::Element>,
        data: B,
    ) -> Persistent<B> {
        Persistent::new(self, &plan.0, (None, data))
    }
}

impl<B: Owned> Persistent<B> {
    fn new(team: &Team, plan: &Untyped<'_>, buffers: (Option<B>, B)) -> Self {
        let lists = [plan.sends.into(), plan.receives.into()];
        let plan = Untyped { sends: &[], receives: &[], reducer: plan.reducer.clone(), ..*plan };
        let (team, buffers) = (team.clone(), buffers.into());
        Persistent { team, plan, lists, buffers, started: None, stall: Stall::default() }
    }

    fn subject(&self) -> Subject {
        self.started.map_or(Subject::Nothing, Subject::Collective)
    }

    fn at_rest(&self) -> Result<()> {
        let name = self.plan.collective.name();
        let refusal =
            || Error::Argument(format!("this {name} has been started; wait for it first"));
        self.started.map_or(Ok(()), |_| Err(refusal()))
    }

    fn buffers(&mut self) -> Result<&mut (Option<B>, B)> {
        self.at_rest().map(|()| Rc::get_mut(&mut self.buffers).expect(UNSHARED))
    }

    /// Starts it. Every rank must start the team's collectives in the same order.
    pub fn start(&mut self) -> Result<()> {
        self.at_rest()?;
        let [sends, receives] = &self.lists;
        let plan = Untyped { sends, receives, ..self.plan.clone() };
        let (input, output) = Rc::get_mut(&mut self.buffers).expect(UNSHARED);
        // SAFETY: the buffers are untouched until it has ended, and `drop` hands them to the task.
        self.started =
            Some(unsafe { self.team.start(Order::new(&plan, input.as_deref(), output))? });
        Ok(())
    }

    /// Makes progress without waiting, and says whether [`wait`](Persistent::wait) would return at once.
    pub fn test(&self) -> bool {
        self.team.test(self.subject())
    }

    /// Waits for it to end, if it has been started.
    pub fn wait(&mut self) -> Result<()> {
        let Some(id) = self.started else { return Ok(()) };
        let outcome = self.team.driver().finish_collective(id);
        (self.started, self.stall) = (None, Stall::default());
        outcome
    }

    /// The input. It is an error between starting and waiting.
    pub fn input_mut(&mut self) -> Result<&mut [B::Element]> {
        self.buffers().map(|(input, output)| &mut **input.as_mut().unwrap_or(output))
    }

    /// The output. It is an error between starting and waiting.
    pub fn output(&self) -> Result<&[B::Element]> {
        self.at_rest().map(|()| &*self.buffers.1)
    }

    /// As [`Persistent::output`], to change.
    pub fn output_mut(&mut self) -> Result<&mut [B::Element]> {
        self.buffers().map(|buffers| &mut *buffers.1)
    }

    /// Waits for it to end, and returns its outcome, its input unless it is in place, and its output.
    pub fn finish(mut self) -> (Result<()>, Option<B>, B) {
        let (outcome, buffers) = (self.wait(), self.buffers.clone());
        drop(self);
        let (input, output) = Rc::into_inner(buffers).expect(UNSHARED);
        (outcome, input, output)
    }
}

impl<B: Owned> Drop for Persistent<B> {
    fn drop(&mut self) {
        let Some(id) = self.started else { return };
        match self.team.0.driver.try_enter() {
            Some(mut driver) => driver.tasks.set_owner(id, Owner::Dropped(self.buffers.clone())),
            None => std::mem::forget(self.buffers.clone()),
        }
    }
}

/// `(&mut persistent).await` is [`Persistent::wait`] for a task. Dropping that future loses nothing:
/// the collective goes on, and the next wait gives its outcome.
impl<B: Owned> Future for Persistent<B> {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let (request, this) = (self.subject(), &mut *self);
        this.team.poll_end(request, &mut this.stall, context.waker()).map(|()| this.wait())
    }
}
