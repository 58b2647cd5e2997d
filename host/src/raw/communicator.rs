//! A team of another library's job, and the calls that are made on it.

use crate::api::team::Team;
use crate::coll::plan::Untyped;
use crate::coll::{Order, Owner, Plan, Reducer, Task};
use crate::{Error, Result};
use sinew_core::Context;
use sinew_core::coll::segment::Geometry;
use sinew_core::coll::{Collective, Datatype, Op};
use sinew_core::memory::{ReceiveBuffer, Segment, SendBuffer};
use std::cell::{OnceCell, RefCell};
use std::ops::Range;
use std::rc::Rc;

/// The keys of calls are below this.
pub const KEYS: u32 = 1 << 27;

/// A call's token, and its outcome.
pub(super) type Ended = (usize, Result<()>);

/// A team of a [`CollectiveContext`](super::CollectiveContext). Dropping it lets its calls run on.
pub struct Communicator {
    /// For the calls that match in the order that they start.
    pub team: Team,
    /// For calls that ranks may start in any order, which rules out all providers but `p2p`.
    keyed: OnceCell<Team>,
    /// Where the sequence numbers start. It differs from that of an earlier team with the same id,
    /// whose messages may still be on their way.
    first: u32,
    /// How setting `team` up has gone, and until then the calls that wait for it, with their tokens.
    pub(super) setup: OnceCell<Result<()>>,
    pub(super) queued: RefCell<Vec<(Call, usize)>>,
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

    /// # Safety
    /// As [`CollectiveContext::start`](super::CollectiveContext::start).
    #[inline(always)]
    pub(super) unsafe fn start(&self, team: &Team, token: usize) -> Option<Result<()>> {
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

impl Communicator {
    pub(super) fn new(team: Team, first: u32) -> Rc<Self> {
        team.group().sequence.set(first);
        let (keyed, setup, queued) = Default::default();
        Rc::new(Communicator { team, keyed, first, setup, queued })
    }

    fn keyed(&self) -> &Team {
        self.keyed.get_or_init(|| {
            let (hold, group) = (self.team.hold().clone(), self.team.group());
            let context = Context(group.context.0 + 1);
            let keyed = Team::bare(hold, group.rank, group.members.clone(), context);
            keyed.group().mixes_signs.set(group.mixes_signs.get());
            keyed
        })
    }

    /// The team whose next call matches the other ranks' calls of this key.
    pub(super) fn for_key(&self, key: u32) -> &Team {
        self.keyed().group().sequence.set(self.first.wrapping_add(2 * (key % KEYS)));
        self.keyed()
    }

    /// Before the team is set up, it assumes that every provider can be.
    pub(super) fn check(&self, call: &Call, is_keyed: bool) -> Result<()> {
        let group = if is_keyed { self.keyed() } else { &self.team }.group();
        // SAFETY: only the lengths of the buffers are read.
        let query = unsafe { call.with_order(|order| Task::new().measure(group, &order))? };
        if is_keyed || self.setup.get().is_some() {
            return group.choose(self.team.driver().context(), &query).map(drop);
        }
        let mut hoped = group.layout();
        hoped.segment = Geometry::new(hoped.ranks).filter(|_| hoped.nodes == 1);
        (hoped.has_mcast, hoped.has_mlx5) = (true, true);
        group.choose_in(self.team.driver().context(), &hoped, &query).map(drop)
    }

    /// Sets the providers up, starts the queued calls, and gives those that end at once.
    pub(super) async fn set_up(self: Rc<Self>, is_busy: bool) -> Vec<Ended> {
        let work = async {
            // It also shows that every member has made the team, before any is sent a descriptor.
            let mut is_any_busy = [0];
            if self.team.group().layout().nodes == 1 {
                is_any_busy = [u64::from(is_busy)];
                self.team.for_setup(&Plan::allreduce(Op::Max), &mut is_any_busy).await?;
            }
            if is_any_busy == [0] { self.team.set_up().await } else { Ok(()) }
        };
        let outcome = work.await;
        let outcome = self.setup.get_or_init(|| outcome);
        let start = |(call, token): (Call, usize)| match outcome {
            // SAFETY: the contract of `start`, which queued it.
            Ok(()) => Some((token, unsafe { call.start(&self.team, token) }?)),
            Err(why) => Some((token, Err(not_set_up(&call, why)))),
        };
        self.queued.take().into_iter().filter_map(start).collect()
    }
}

#[cold]
pub(super) fn not_set_up(call: &Call, why: &Error) -> Error {
    Error::Abandoned(format!("{}: its team could not be set up: {why}", call.collective.name()))
}
