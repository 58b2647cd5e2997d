//! Collectives for a job that another library has put together.
//!
//! Making a team takes no traffic and waits for nobody, as that library's threads make theirs in any
//! order. A team's first ordered call sets its providers up, and calls queue until that is done.

use super::RawWorker;
use crate::api::team::Team;
use crate::coll::plan::Untyped;
use crate::coll::{Order, Owner, Plan, Reducer, Task};
use crate::runtime::{Hold, Subject};
use crate::sys::machine::digest;
use crate::{Error, Result, sys};
use sinew_base::AddressTable;
use sinew_core::coll::segment::Geometry;
use sinew_core::coll::{Collective, Datatype, Op};
use sinew_core::memory::{ReceiveBuffer, Segment, SendBuffer};
use sinew_core::{Context, Nanos, Peer, config};
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::Range;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{self, Poll, Waker};
use std::time::Duration;
use zerocopy::IntoBytes;

/// Teams with ids of the caller's have the numbers below this, and others those up to twice this.
const IDS: u32 = 1 << 28;
/// A team's number stands for two contexts of ordered calls, and two of keyed ones.
const CONTEXTS: u32 = 4;
const _: () = assert!(CONTEXTS * (2 * IDS + 1) <= Context::SHRINK.0, "those above are reserved");
/// A team does without a team segment if a member has this many others to set up, as each holds a descriptor.
const MOST_SETUPS: usize = 32;
/// The clock is read once in this many polls, and stalls are looked for once in this long.
const POLLS_PER_REVIEW: u32 = 64;
const REVIEW_EVERY: Nanos = Nanos::millis(50);

/// The keys of [`CollectiveContext::start`] are below this.
pub const KEYS: u32 = 1 << 27;

/// A call's token, and its outcome.
type Ended = (usize, Result<()>);
/// It gives those of its team's queued calls that ended as soon as they were started.
type Setup = Pin<Box<dyn Future<Output = Vec<Ended>>>>;

/// A rank of such a job. It is for one thread at a time.
pub struct CollectiveContext {
    hold: Rc<Hold>,
    rank: u32,
    /// The peer of each rank.
    peers: Rc<[Peer]>,
    /// Whether ranks may differ on the signedness of the integers that they reduce.
    pub mixes_signs: bool,
    /// Whether the settings could leave a call without a provider.
    is_tuned: bool,
    /// How many teams have been made, by the digest of their members and id.
    made: RefCell<HashMap<u64, u64>>,
    setups: RefCell<Vec<Setup>>,
    ended: RefCell<VecDeque<Ended>>,
    idle: Cell<u32>,
    polls: Cell<u32>,
    next_review: Cell<Nanos>,
}

/// A team of a [`CollectiveContext`]. Dropping it lets its calls run on.
pub struct Communicator {
    /// For the calls that match in the order that they start.
    pub team: Team,
    /// For calls that ranks may start in any order, which rules out all providers but `p2p`.
    keyed: OnceCell<Team>,
    /// Where the sequence numbers start. It differs from that of an earlier team with the same id,
    /// whose messages may still be on their way.
    first: u32,
    /// How setting `team` up has gone, and until then the calls that wait for it, with their tokens.
    setup: OnceCell<Result<()>>,
    queued: RefCell<Vec<(Call, usize)>>,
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
    /// As [`CollectiveContext::start`].
    #[inline(always)]
    unsafe fn start(&self, team: &Team, token: usize) -> Option<Result<()>> {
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
    fn keyed(&self) -> &Team {
        self.keyed.get_or_init(|| {
            let (hold, group) = (self.team.hold().clone(), self.team.group());
            let context = Context(group.context.0 + 1);
            let keyed = Team::bare(hold, group.rank, group.members.clone(), context);
            keyed.group().mixes_signs.set(group.mixes_signs.get());
            keyed
        })
    }

    async fn set_up(self: Rc<Self>, is_busy: bool) -> Vec<Ended> {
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
fn not_set_up(call: &Call, why: &Error) -> Error {
    Error::Abandoned(format!("{}: its team could not be set up: {why}", call.collective.name()))
}

impl CollectiveContext {
    /// Joins the workers that have these `addresses`, in rank order. No other context may ever use `worker`.
    pub fn join(worker: &RawWorker, rank: u32, addresses: &[Vec<u8>]) -> Result<Self> {
        let table = AddressTable::of(addresses.iter().map(Vec::as_slice))?;
        worker.context.settings.require_shared(&table, Peer(rank))?;
        let peers = addresses.iter().map(|address| worker.learn(address)).collect::<Result<_>>()?;
        let hold = worker.hold.clone();
        // The addresses say more than the launcher did: which processors each rank may use.
        if table.oversubscribed()[rank as usize] {
            hold.enter().set_oversubscribed();
        }
        let is_given = |&setting| hold.enter().context().settings.entry(setting).is_given();
        let (is_tuned, mixes_signs) = (config::SHARED.iter().any(is_given), false);
        let (made, setups, ended, idle, polls, next_review) = Default::default();
        Ok(Self {
            hold,
            rank,
            peers,
            mixes_signs,
            is_tuned,
            made,
            setups,
            ended,
            idle,
            polls,
            next_review,
        })
    }

    /// Makes a team of these ranks, which can be used at once. Its `id` must differ from that of every
    /// other living team of any member. Without one, teams of the same ranks must be made in the same order.
    pub fn form(&self, ranks: &[u32], id: Option<u64>) -> Result<Rc<Communicator>> {
        let members: Option<_> =
            ranks.iter().map(|&it| self.peers.get(it as usize).copied()).collect();
        let are_distinct = ranks.iter().collect::<HashSet<_>>().len() == ranks.len();
        let rank = ranks.iter().position(|&rank| rank == self.rank);
        let (Some(members), Some(rank), true) = (members, rank, are_distinct) else {
            return Err(Error::Argument(format!(
                "a team's members must be different ranks of the {} of its context, with this one among them",
                self.peers.len()
            )));
        };
        let kind = digest(&[ranks.as_bytes(), id.unwrap_or(u64::MAX).as_bytes()]);
        let count = *self.made.borrow_mut().entry(kind).and_modify(|it| *it += 1).or_default();
        let unique = digest(&[kind.as_bytes(), count.as_bytes()]);
        let number =
            id.filter(|&id| id < IDS.into()).map_or(IDS + unique as u32 % IDS, |id| id as u32);
        // Context 0 is that of a job's world.
        let (context, first) = (Context(CONTEXTS * (number + 1)), (unique >> 32) as u32);
        let team = Team::bare(self.hold.clone(), rank as u32, members, context);
        team.group().sequence.set(first);
        team.group().mixes_signs.set(self.mixes_signs);
        let (keyed, setup, queued) = Default::default();
        Ok(Rc::new(Communicator { team, keyed, first, setup, queued }))
    }

    /// Refuses a call that the settings leave no provider for. One whose provider then cannot be set
    /// up fails in the same way once it is started.
    #[inline]
    pub fn check(&self, on: &Communicator, call: &Call, is_keyed: bool) -> Result<()> {
        if self.is_tuned { self.check_tuned(on, call, is_keyed) } else { Ok(()) }
    }

    fn check_tuned(&self, on: &Communicator, call: &Call, is_keyed: bool) -> Result<()> {
        let group = if is_keyed { on.keyed() } else { &on.team }.group();
        // SAFETY: only the lengths of the buffers are read.
        let query = unsafe { call.with_order(|order| Task::new().measure(group, &order))? };
        if is_keyed || on.setup.get().is_some() {
            return group.choose(self.hold.enter().context(), &query).map(drop);
        }
        let mut hoped = group.layout();
        hoped.segment = Geometry::new(hoped.ranks).filter(|_| hoped.nodes == 1);
        (hoped.has_mcast, hoped.has_mlx5) = (true, true);
        group.choose_in(self.hold.enter().context(), &hoped, &query).map(drop)
    }

    /// Starts a collective, and gives its outcome if it ends at once. Otherwise
    /// [`next_ended`](Self::next_ended) will, with `token`.
    ///
    /// Calls with a `key` match those of the same key. The rest match in the order that they start.
    ///
    /// # Safety
    /// The team must be of this context, and the buffers valid until the call has ended or the
    /// context has been dropped.
    #[inline]
    pub unsafe fn start(
        &self,
        on: &Rc<Communicator>,
        call: &Call,
        key: Option<u32>,
        token: usize,
    ) -> Option<Result<()>> {
        let team = match (key, on.setup.get()) {
            (Some(key), _) => {
                on.keyed().group().sequence.set(on.first.wrapping_add(2 * (key % KEYS)));
                on.keyed()
            }
            (None, Some(Ok(()))) => &on.team,
            (None, Some(Err(why))) => return Some(Err(not_set_up(call, why))),
            (None, None) => {
                self.queue(on, call, token);
                return None;
            }
        };
        // SAFETY: the caller's contract.
        unsafe { call.start(team, token) }
    }

    #[cold]
    fn queue(&self, on: &Rc<Communicator>, call: &Call, token: usize) {
        let (mut queued, mut setups) = (on.queued.borrow_mut(), self.setups.borrow_mut());
        if queued.is_empty() {
            let is_busy = setups.len() >= MOST_SETUPS;
            setups.push(Box::pin(on.clone().set_up(is_busy)));
        }
        queued.push((call.clone(), token));
    }

    /// Does what it can without waiting.
    #[inline(always)]
    pub fn progress(&self) {
        let mut idle = self.idle.get();
        self.hold.enter().spin(&mut idle);
        self.idle.set(idle);
        self.polls.update(|polls| polls.wrapping_add(1));
        if !self.setups.borrow().is_empty() || self.polls.get().is_multiple_of(POLLS_PER_REVIEW) {
            self.do_chores();
        }
    }

    /// Advances the set-ups, and reports a stall: the caller only polls, and never says what it waits for.
    #[inline(never)]
    fn do_chores(&self) {
        let context = &mut task::Context::from_waker(Waker::noop());
        self.setups.borrow_mut().retain_mut(|setup| {
            let Poll::Ready(ended) = setup.as_mut().poll(context) else { return true };
            self.ended.borrow_mut().extend(ended);
            false
        });
        let (driver, now) = (&mut *self.hold.enter(), sys::roughly_now());
        if now >= self.next_review.get() {
            self.next_review.set(now + REVIEW_EVERY);
            let limit = driver.context().settings.duration(&config::STALL_WARN);
            let stalled = driver.tasks.scheduler.review(now, limit);
            if let Some(story) = stalled.and_then(|id| driver.describe(Subject::Collective(id))) {
                driver.report_stall(&story);
            }
        }
    }

    /// The token and the outcome of a call that has ended.
    #[inline]
    pub fn next_ended(&self) -> Option<Ended> {
        self.ended.borrow_mut().pop_front().or_else(|| {
            let driver = &mut *self.hold.enter();
            let (id, token) = driver.tasks.ended.pop_front()?;
            Some((token, driver.finish_collective(id)))
        })
    }

    /// The value of `SINEW_STALL_WARN`.
    pub fn stall_warning_after(&self) -> Duration {
        Duration::from_nanos(self.hold.enter().context().settings.duration(&config::STALL_WARN).0)
    }

    /// Whether its ranks outnumber its processors.
    #[inline]
    pub fn is_oversubscribed(&self) -> bool {
        self.hold.enter().context().is_oversubscribed()
    }
}

/// Gives the caller its buffers back, though the worker may live on.
impl Drop for CollectiveContext {
    fn drop(&mut self) {
        if let Some(mut driver) = self.hold.try_enter().filter(|driver| !driver.is_forked()) {
            let running = driver.tasks.select(|task| !task.is_setup);
            driver.abandon_collectives(&running);
            driver.tasks.ended.clear();
            self.peers.iter().for_each(|&peer| driver.release(peer));
        }
    }
}
