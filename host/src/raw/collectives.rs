//! Collectives for a job that another library has put together.
//!
//! Making a team takes no traffic and waits for nobody, as that library's threads make theirs in any
//! order. A team's first ordered call sets its providers up, and calls queue until that is done.

use super::RawWorker;
use super::communicator::{Call, Communicator, Ended, not_set_up};
use crate::api::team::Team;
use crate::runtime::{DriverCell, Subject};
use crate::sys::machine::digest;
use crate::{Error, Result, sys};
use sinew_base::AddressTable;
use sinew_core::{Context, Nanos, Peer, config};
use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet, VecDeque};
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

type Setup = Pin<Box<dyn Future<Output = Vec<Ended>>>>;

/// A rank of such a job. It is for one thread at a time.
pub struct CollectiveContext {
    hold: Rc<DriverCell>,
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
        team.group().mixes_signs.set(self.mixes_signs);
        Ok(Communicator::new(team, first))
    }

    /// Refuses a call that the settings leave no provider for. One whose provider then cannot be set
    /// up fails in the same way once it is started.
    #[inline]
    pub fn check(&self, on: &Communicator, call: &Call, is_keyed: bool) -> Result<()> {
        if self.is_tuned { on.check(call, is_keyed) } else { Ok(()) }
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
            (Some(key), _) => on.for_key(key),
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
