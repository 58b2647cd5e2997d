//! The steps of a collective on raw buffers, for a job that another library has put together.

use crate::Result;
use crate::api::team::Team;
use crate::coll::plan::Untyped;
use crate::coll::{Order, Owner, Plan, Reducer, Task};
use crate::runtime::{Driver, DriverCell, Subject};
use sinew_core::coll::segment::Geometry;
use sinew_core::coll::{Collective, Datatype, Op};
use sinew_core::memory::{ReceiveBuffer, Segment, SendBuffer};
use sinew_core::{Context, Nanos, Peer, config};
use std::ops::Range;
use std::rc::Rc;

/// Who makes a call. Two may share a driver, so the lowest bit of a token says whose it is.
#[derive(Clone, Copy)]
pub enum Caller {
    /// Its tokens are even.
    Ucc,
    /// Its tokens are odd.
    Mpi,
}

/// A collective, as [`Plan`] describes it. Lists are in elements of the reduction, or else in bytes.
#[derive(Clone)]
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
    /// # Safety
    /// Its buffers must be valid for as long as `act` has them used.
    #[inline(always)]
    unsafe fn with_order<T>(&self, act: impl FnOnce(Order<'_>) -> T) -> T {
        let &Call { collective, root, ref sends, ref receives, input, output, .. } = self;
        let unit = self.reduction.map_or(1, |(datatype, _)| datatype.size());
        let reducer = self.reduction.map(|(datatype, op)| Reducer::Builtin(datatype, op));
        let plan = &Untyped { collective, unit, root, reducer, sends, receives };
        // Every element's size is a power of two.
        let count = |buffer: Segment| buffer.length >> unit.trailing_zeros();
        // SAFETY: the caller's contract.
        act(unsafe {
            let input = input.map(|it| (SendBuffer::new(it.base, it.length), count(it)));
            let output = (ReceiveBuffer::new(output.base, output.length), count(output));
            Order { plan, input, output, is_setup: false }
        })
    }

    /// Fails if the settings leave no provider for it. Of a team that `awaits_setup`, it assumes that every provider
    /// can be set up.
    pub fn check(&self, team: &Team, awaits_setup: bool) -> Result<()> {
        let group = team.group();
        // SAFETY: only the lengths of the buffers are read.
        let query = unsafe { self.with_order(|order| Task::default().measure(group, &order))? };
        if !awaits_setup {
            return group.kept(&team.driver().context, &query).map(drop);
        }
        let mut hoped = group.layout();
        hoped.segment = Geometry::new(hoped.fullest);
        (hoped.has_mcast, hoped.has_mlx5) = (true, true);
        group.check(&team.driver().context, &hoped, &query)
    }

    /// Gives its outcome if it ends at once. Otherwise [`Driver::next_ended_call`] will, with `token`.
    ///
    /// # Safety
    /// Its buffers must be valid until then, or until [`Driver::abandon_calls`].
    #[inline(always)]
    pub unsafe fn start(&self, team: &Team, token: usize) -> Option<Result<()>> {
        // SAFETY: the caller's contract.
        let started = unsafe { self.with_order(|order| team.start(order)) };
        let driver = &mut *team.driver();
        match started {
            Ok(id) if driver.tasks.is_running(id) => {
                driver.tasks.set_owner(id, Owner::Token(token));
                None
            }
            started => Some(started.and_then(|id| driver.finish_collective(id))),
        }
    }
}

/// Makes a team with only the `p2p` provider, which takes no traffic. It uses `context` and the one after it.
/// If it `is_lenient`, it lets pass what the MPIs do: ranks may differ on the signedness of the integers that they
/// reduce, and a listed block may have more room than its sender has data.
pub fn team(
    hold: &Rc<DriverCell>,
    rank: u32,
    members: &Rc<[Peer]>,
    context: Context,
    is_lenient: bool,
) -> Team {
    let team = Team::bare(hold.clone(), rank, members.clone(), context, None);
    team.group().is_lenient.set(is_lenient);
    team
}

/// The peer of each rank. All teams of these members share the list.
pub fn members(team: &Team) -> Rc<[Peer]> {
    team.group().members.clone()
}

/// Sets the sequence number by which the team's next call matches those of the other ranks.
#[inline]
pub fn set_sequence(team: &Team, next: u32) {
    team.group().sequence.set(next);
}

/// Sets up the team's other providers, but gives it no team segment if any member `is_busy`.
pub async fn set_up(team: &Team, is_busy: bool) -> Result<()> {
    // It also shows that every member has made the team, before any is sent a descriptor.
    let mut is_any_busy = [0];
    if team.group().layout().fullest > 1 {
        is_any_busy = [u64::from(is_busy)];
        team.for_setup(&Plan::allreduce(Op::Max), &mut is_any_busy).await?;
    }
    if is_any_busy == [0] { team.set_up().await } else { team.set_up_offloads().await }
}

impl Driver {
    /// The token and the outcome of a call that has ended.
    #[inline]
    pub fn next_ended_call(&mut self, caller: Caller) -> Option<(usize, Result<()>)> {
        let (id, token) = self.tasks.ended[caller as usize].pop_front()?;
        Some((token, self.finish_collective(id)))
    }

    /// Whether one that is polled only for its collectives may be left alone: it has nothing to send, or else has
    /// another collective that will be waited for.
    #[inline]
    pub fn may_rest(&self) -> bool {
        !self.engine.has_work() || !self.tasks.is_idle()
    }

    /// Reports a call that has stalled.
    pub fn review_calls(&mut self, now: Nanos) {
        let limit = self.context.settings.duration(&config::STALL_WARN);
        let stalled = self.tasks.scheduler.review(now, limit);
        if let Some(awaited) = stalled.and_then(|id| self.describe(Subject::Collective(id))) {
            self.report_stall(&awaited);
        }
    }

    /// Gives the caller the buffers of all its calls back.
    pub fn abandon_calls(&mut self) {
        self.abandon_collectives(&self.tasks.select(|task| !task.is_setup));
        self.tasks.ended = Default::default();
    }
}
