//! Collectives for a job that another library has put together.

use super::notes;
use crate::coll::plan::Untyped;
use crate::coll::{Order, Plan, Reducer, TaskId};
use crate::driver::Hold;
use crate::job::Origin;
use crate::sys::machine::digest;
use crate::{Builder, Collective, Datatype, Error, Op, Result, Team, data};
use sinew_core::coll::Shape;
use sinew_core::coll::select::Query;
use sinew_core::memory::{ReceiveBuffer, Segment, SendBuffer};
use sinew_core::{Context, Peer, config};
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;
use zerocopy::IntoBytes;

/// Teams with ids of the caller's have the contexts below twice this, and others those above.
const IDS: u64 = 1 << 29;

/// A rank of such a job. It is for one thread at a time.
pub struct Crew {
    hold: Rc<Hold>,
    /// How many teams without an id have been made, by the digest of their members.
    made: RefCell<HashMap<u64, u64>>,
    forming: Cell<usize>,
    idle: Cell<u32>,
    /// Whether the settings could leave a call without a provider.
    is_tuned: bool,
}

/// A team whose members have not all come yet.
pub struct Forming {
    team: Team,
    task: Task,
    /// Whether any member is making another team too. It is leaked if the task is never finished.
    is_busy: *mut [u64; 1],
}

/// A collective in flight.
#[derive(Clone, Copy)]
pub struct Task(TaskId);

/// A collective, as [`Plan`] describes it. Lists are in elements of the reduction, or else in bytes.
pub struct Call {
    /// What is asked.
    pub collective: Collective,
    /// Its root, or 0.
    pub root: usize,
    /// What it combines.
    pub reduction: Option<(Datatype, Op)>,
    /// The blocks of the input, where they are listed.
    pub sends: Vec<Range<usize>>,
    /// Those of the output.
    pub receives: Vec<Range<usize>>,
    /// `None` in place.
    pub input: Option<Segment>,
    /// The output, or in place the one buffer.
    pub output: Segment,
}

impl Call {
    #[inline(always)]
    fn plan(&self) -> Untyped<'_> {
        let (unit, reducer) = self.reduction.map_or((1, None), |(datatype, op)| {
            (datatype.size(), Some(Reducer::Builtin(datatype, op)))
        });
        Untyped {
            collective: self.collective,
            unit,
            root: self.root,
            reducer,
            sends: &self.sends,
            receives: &self.receives,
        }
    }
}

impl Crew {
    /// `exchange` gives every rank our bytes, and returns everyone's in rank order.
    pub fn join(
        builder: Builder,
        rank: u32,
        size: u32,
        mut exchange: impl FnMut(&[u8]) -> Result<Vec<Vec<u8>>>,
    ) -> Result<Crew> {
        let driver = builder.driver(Origin::Given(rank, size, &mut exchange))?;
        let is_tuned =
            config::SHARED.iter().any(|setting| driver.site().settings.entry(setting).is_given());
        let (made, forming, idle) = Default::default();
        Ok(Crew { hold: Hold::local(driver), made, forming, idle, is_tuned })
    }

    /// Logs the version and the lanes, for a process that has no port to do so.
    pub fn introduce(&self) {
        notes::introduce(self.hold.enter().site(), "libucc");
    }

    /// Begins a team of these ranks of the job. An `id` must differ from that of every other living
    /// team of any member. Without one, teams of the same members must be begun in the same order.
    pub fn form(&self, members: &[u32], id: Option<u64>) -> Result<Forming> {
        let me = self.hold.enter().site().me;
        let ranks = self.hold.enter().site().roster.len();
        let mut sorted = members.to_vec();
        sorted.sort_unstable();
        let is_sound = sorted.is_sorted_by(|a, b| a < b)
            && sorted.last().is_some_and(|&last| (last as usize) < ranks);
        let Some(rank) = members.iter().position(|&member| member == me.0).filter(|_| is_sound)
        else {
            return Err(Error::Argument(format!(
                "a team's members must be different ranks of the {ranks} of its context, with this one among them"
            )));
        };
        let number = id.filter(|&id| id < IDS).unwrap_or_else(|| {
            let (key, made) = (
                digest(&[members.as_bytes(), id.unwrap_or(0).as_bytes()]),
                &mut *self.made.borrow_mut(),
            );
            let count = made.entry(key).and_modify(|count| *count += 1).or_default();
            IDS + digest(&[key.as_bytes(), count.as_bytes()]) % IDS
        });
        let peers = members.iter().copied().map(Peer).collect();
        let team = Team::bare(
            self.hold.clone(),
            rank as u32,
            members.len() as u32,
            peers,
            Context(2 * number as u32),
        );
        let (is_busy, plan) = (
            Box::into_raw(Box::new([u64::from(self.forming.get() > 0)])),
            Plan::<u64>::allreduce(Op::Max),
        );
        // SAFETY: it is freed only once the task has ended.
        let task = unsafe {
            team.start(Order {
                plan: &plan.0,
                input: None,
                output: (data::sink(&mut *is_busy), 1),
                setup: true,
            })
        }?;
        self.forming.update(|count| count + 1);
        Ok(Forming { team, task: Task(task), is_busy })
    }

    /// Gives the team once all its members have come, and until then gives `forming` back.
    ///
    /// Its other providers are then set up, which waits for those members. If one of them is making
    /// another team too, two might wait for each other, so the team goes without.
    pub fn test(&self, forming: Forming) -> Result<Result<Team>, Forming> {
        self.progress();
        let Some(outcome) = self.finish(forming.task) else { return Err(forming) };
        // SAFETY: the task has ended.
        let is_busy = unsafe { Box::from_raw(forming.is_busy) }[0] != 0;
        let outcome = outcome.and_then(|()| if is_busy { Ok(()) } else { forming.team.set_up() });
        self.forming.update(|count| count - 1);
        Ok(outcome.map(|()| forming.team))
    }

    /// Refuses a call that the settings leave no provider for, as every rank then does.
    #[inline]
    pub fn check(&self, team: &Team, call: &Call) -> Result<()> {
        if !self.is_tuned {
            return Ok(());
        }
        let (plan, elements) = (call.plan(), |buffer: Segment, unit| buffer.length / unit);
        let count = plan.count(
            team.rank(),
            team.size(),
            call.input.map(|input| elements(input, plan.unit)),
            elements(call.output, plan.unit),
        )?;
        let mut shape =
            Shape::new(call.collective, team.rank() as u32, team.size() as u32, count, plan.unit);
        (shape.sends, shape.receives) = (
            sinew_core::coll::Blocks::listed(plan.sends),
            sinew_core::coll::Blocks::listed(plan.receives),
        );
        team.group().choose(team.driver().site(), &Query::of(&shape)).map(drop)
    }

    /// Starts a collective.
    ///
    /// # Safety
    /// Its buffers must be valid until it has ended or been abandoned.
    #[inline]
    pub unsafe fn start(&self, team: &Team, call: &Call) -> Result<Task> {
        let (plan, Segment { base, length }) = (&call.plan(), call.output);
        // Every element's size is a power of two.
        let bits = plan.unit.trailing_zeros();
        // SAFETY: the caller's contract.
        unsafe {
            let input = call
                .input
                .map(|Segment { base, length }| (SendBuffer::new(base, length), length >> bits));
            team.start(Order {
                plan,
                input,
                output: (ReceiveBuffer::new(base, length), length >> bits),
                setup: false,
            })
            .map(Task)
        }
    }

    /// Does what it can without waiting, and returns whether anything happened.
    #[inline(always)]
    pub fn progress(&self) -> bool {
        let mut idle = self.idle.get();
        let stirred = self.hold.enter().spin(&mut idle);
        self.idle.set(idle);
        stirred
    }

    /// How a collective has ended, if it has. That can be had once.
    #[inline]
    pub fn finish(&self, Task(id): Task) -> Option<Result<()>> {
        let driver = &mut *self.hold.enter();
        (!driver.tasks.is_running(id)).then(|| driver.finish_collective(id))
    }

    /// Fails a collective, and returns once its buffers are free.
    pub fn abandon(&self, Task(id): Task) {
        self.hold.enter().abandon_collectives(&[id]);
    }

    /// Whether its ranks outnumber its processors.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.hold.enter().site().crowded
    }
}
