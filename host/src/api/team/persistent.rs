//! Collectives that own their buffers, and can be started any number of times.

use super::Team;
use super::collectives::order;
use crate::coll::plan::Untyped;
use crate::coll::{Plan, TaskId};
use crate::runtime::{Stall, Subject};
use crate::{Error, Owned, Result};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll};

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
#[must_use = "it does nothing until it is started"]
pub struct Persistent<B: Owned> {
    team: Team,
    /// Without its lists, which follow.
    plan: Untyped<'static>,
    sends: Vec<Range<usize>>,
    receives: Vec<Range<usize>>,
    /// The input, unless it is in place, and the output. They are there until this is consumed.
    buffers: Option<Parked<(Option<B>, B)>>,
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
        let Untyped { collective, unit, root, ref reducer, sends, receives } = *plan;
        Persistent {
            team: team.clone(),
            plan: Untyped {
                collective,
                unit,
                root,
                reducer: reducer.clone(),
                sends: &[],
                receives: &[],
            },
            sends: sends.into(),
            receives: receives.into(),
            buffers: Some(Parked::new(buffers)),
            started: None,
            stall: Stall::default(),
        }
    }

    fn at_rest(&self) -> Result<()> {
        self.started.map_or(Ok(()), |_| {
            Err(Error::Argument(format!(
                "this {} has been started; wait for it first",
                self.plan.collective.name()
            )))
        })
    }

    fn buffers(&mut self) -> Result<&mut (Option<B>, B)> {
        self.at_rest()?;
        Ok(self.buffers.as_mut().expect("only consuming it takes them").get_mut())
    }

    /// Starts it. Every rank must start the team's collectives in the same order.
    pub fn start(&mut self) -> Result<()> {
        self.at_rest()?;
        let plan = Untyped { sends: &self.sends, receives: &self.receives, ..self.plan.clone() };
        if let Some((input, output)) = self.buffers.as_mut().map(Parked::get_mut) {
            // SAFETY: the buffers are untouched until it has ended, and `drop` hands them to the task.
            self.started =
                Some(unsafe { self.team.start(order(&plan, input.as_deref(), output))? });
        }
        Ok(())
    }

    /// Makes progress without waiting, and says whether [`wait`](Persistent::wait) would return at once.
    pub fn test(&self) -> bool {
        self.started.is_none_or(|id| self.team.test_collective(id))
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
        self.at_rest()?;
        Ok(self.buffers.as_ref().map_or(&[], |buffers| &buffers.get().1))
    }

    /// As [`Persistent::output`], to change.
    pub fn output_mut(&mut self) -> Result<&mut [B::Element]> {
        self.buffers().map(|buffers| &mut *buffers.1)
    }

    /// Waits for it to end, and returns its outcome, its input unless it is in place, and its output.
    pub fn finish(mut self) -> (Result<()>, Option<B>, B) {
        let outcome = self.wait();
        let (input, output) =
            self.buffers.take().expect("only consuming it takes them").into_inner();
        (outcome, input, output)
    }
}

impl<B: Owned> Drop for Persistent<B> {
    fn drop(&mut self) {
        let Some(id) = self.started else { return };
        let buffers = Box::new(self.buffers.take());
        match self.team.0.driver.try_enter() {
            Some(mut driver) => driver.tasks.detach(id, buffers),
            None => std::mem::forget(buffers),
        }
    }
}

/// Its elements are behind pointers.
impl<B: Owned> Unpin for Persistent<B> {}

/// `(&mut persistent).await` is [`Persistent::wait`] for a task. Dropping that future loses nothing:
/// the collective goes on, and the next wait gives its outcome.
impl<B: Owned> Future for Persistent<B> {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        if let Some(id) = self.started {
            let Persistent { team, stall, .. } = &mut *self;
            std::task::ready!(team.driver().poll_until(context.waker(), |driver| {
                if !driver.tasks.is_running(id) {
                    return Some(());
                }
                stall.review_and_remind(driver, Subject::Collective(id));
                None
            }));
        }
        Poll::Ready(self.wait())
    }
}

impl<B: Owned> std::fmt::Debug for Persistent<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Persistent")
            .field("collective", &self.plan.collective)
            .field("started", &self.started.is_some())
            .finish_non_exhaustive()
    }
}

/// A buffer that is out of the compiler's sight, so that moving it claims no sole access to memory
/// that an operation is using.
struct Parked<B>(MaybeUninit<B>);

impl<B> Parked<B> {
    fn new(buffer: B) -> Self {
        Parked(MaybeUninit::new(buffer))
    }

    fn get(&self) -> &B {
        // SAFETY: it is always initialised.
        unsafe { self.0.assume_init_ref() }
    }

    fn get_mut(&mut self) -> &mut B {
        // SAFETY: it is always initialised.
        unsafe { self.0.assume_init_mut() }
    }

    fn into_inner(self) -> B {
        // SAFETY: it is initialised, and will not be dropped here.
        unsafe { ManuallyDrop::new(self).0.assume_init_read() }
    }
}

impl<B> Drop for Parked<B> {
    fn drop(&mut self) {
        // SAFETY: it is made only from an initialised buffer.
        unsafe { self.0.assume_init_drop() }
    }
}
