//! Collectives for a job that another library has put together.
//!
//! Making a team takes no traffic and waits for nobody, as that library's threads make theirs in any
//! order. Its team segment and its offloads are set up in the background, and calls that would use them
//! queue until then.

use crate::api::job::Origin;
use crate::coll::plan::Untyped;
use crate::coll::{Order, Plan, Reducer, StallWatch};
use crate::runtime::Hold;
use crate::sys::machine::digest;
use crate::{Builder, Collective, Datatype, Error, Op, Result, Team};
use sinew_core::coll::Shape;
use sinew_core::coll::select::Query;
use sinew_core::memory::{ReceiveBuffer, Segment, SendBuffer};
use sinew_core::{Context, Peer, config};
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{self, Poll, Waker};
use std::time::Duration;
use zerocopy::IntoBytes;

/// Teams with ids of the caller's have the numbers below this, and others those up to twice this.
const IDS: u64 = 1 << 28;
/// A team's number stands for two contexts of ordered calls, and two of keyed ones.
const CONTEXTS: u32 = 4;
/// A team does without a team segment if a member has this many others to set up, as each holds a descriptor.
const MOST_SETUPS: usize = 32;
/// Stalls are looked for once in this many polls.
const POLLS_PER_REVIEW: u32 = 64;

/// The keys of [`Crew::start`] are below this.
pub const KEYS: u32 = 1 << 27;

/// A rank of such a job. It is for one thread at a time.
pub struct Crew {
    hold: Rc<Hold>,
    /// How many teams have been made, by the digest of their members and id.
    made: RefCell<HashMap<u64, u64>>,
    setups: RefCell<Vec<Setup>>,
    /// The queued calls that ended as soon as they were started, by their tokens.
    ended: RefCell<VecDeque<(usize, Result<()>)>>,
    idle: Cell<u32>,
    polls: Cell<u32>,
    stalls: RefCell<StallWatch>,
    /// Whether the settings could leave a call without a provider.
    is_tuned: bool,
}

/// A team of a [`Crew`]. Dropping it lets its calls run on.
pub struct Communicator(Rc<Teams>);

struct Teams {
    ordered: Team,
    /// For calls that ranks may start in any order, which rules out all providers but `p2p`.
    keyed: OnceCell<Team>,
    members: Rc<[Peer]>,
    context: Context,
    /// Where the sequence numbers start. It differs from that of an earlier team with the same id,
    /// whose messages may still be on their way.
    first: u32,
    state: RefCell<State>,
}

/// How far the set-up of the ordered team is.
enum State {
    Unstarted,
    /// With the calls that wait for it, and their tokens.
    Running(Vec<(Call, usize)>),
    Ready,
    Failed(String),
}

struct Setup {
    teams: Rc<Teams>,
    work: Pin<Box<dyn Future<Output = Result<()>>>>,
}

/// What is asked of a new [`Communicator`].
#[derive(Clone, Copy)]
pub struct TeamOptions {
    /// It must differ from that of every other living team of any member. Without one, teams of
    /// the same members must be made in the same order.
    pub id: Option<u64>,
    /// Whether calls without a key are expected, so that their providers are worth setting up early.
    pub is_ordered: bool,
    /// Whether ranks may differ on the signedness of the integers that they reduce.
    pub mixes_signs: bool,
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

    /// Gives its outcome if it ends at once, and otherwise has its worker report `token`.
    ///
    /// # Safety
    /// As [`Crew::start`].
    #[inline(always)]
    unsafe fn start(&self, team: &Team, token: usize) -> Option<Result<()>> {
        let (plan, Segment { base, length }) = (&self.plan(), self.output);
        // Every element's size is a power of two.
        let bits = plan.unit.trailing_zeros();
        // SAFETY: the caller's contract.
        let started = unsafe {
            let input = self
                .input
                .map(|Segment { base, length }| (SendBuffer::new(base, length), length >> bits));
            let output = (ReceiveBuffer::new(base, length), length >> bits);
            team.start(Order { plan, input, output, setup: false })
        };
        let driver = &mut *team.driver();
        match started {
            Ok(id) if driver.tasks.is_running(id) => {
                driver.tasks.report(id, token);
                None
            }
            Ok(id) => Some(driver.finish_collective(id)),
            Err(refused) => Some(Err(refused)),
        }
    }
}

impl Communicator {
    /// This process's rank in it.
    #[inline]
    pub fn rank(&self) -> usize {
        self.0.ordered.rank()
    }

    /// How many ranks it has.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.ordered.size()
    }
}

impl Teams {
    fn keyed(&self) -> &Team {
        self.keyed.get_or_init(|| {
            let (rank, size) = (self.ordered.rank() as u32, self.ordered.size() as u32);
            let (hold, context) = (self.ordered.hold().clone(), Context(self.context.0 + 2));
            let team = Team::bare(hold, rank, size, self.members.clone(), context);
            team.group().mixes_signs.set(self.ordered.group().mixes_signs.get());
            team
        })
    }

    fn could_have_segment(&self) -> bool {
        self.ordered.group().layout().nodes == 1
    }
}

impl Setup {
    fn new(teams: &Rc<Teams>, is_busy: bool) -> Setup {
        let (team, could_have_segment) = (teams.ordered.clone(), teams.could_have_segment());
        let work = async move {
            // It also shows that every member has made the team, before any is sent a descriptor.
            let mut is_any_busy = [u64::from(is_busy)];
            if could_have_segment {
                team.for_setup(&Plan::allreduce(Op::Max), &mut is_any_busy).await?;
                if is_any_busy != [0] {
                    return Ok(());
                }
            }
            team.set_up().await
        };
        Setup { teams: teams.clone(), work: Box::pin(work) }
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
        let is_tuned = config::SHARED
            .iter()
            .any(|setting| driver.context().settings.entry(setting).is_given());
        let (made, setups, ended, idle, polls, stalls) = Default::default();
        Ok(Crew { hold: Hold::local(driver), made, setups, ended, idle, polls, stalls, is_tuned })
    }

    /// Makes a team of these ranks of the job, which can be used at once.
    pub fn form(&self, members: &[u32], options: TeamOptions) -> Result<Communicator> {
        let me = self.hold.enter().context().me;
        let ranks = self.hold.enter().context().address_table.len();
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
        let kind = digest(&[members.as_bytes(), options.id.unwrap_or(u64::MAX).as_bytes()]);
        let count =
            *self.made.borrow_mut().entry(kind).and_modify(|count| *count += 1).or_default();
        let unique = digest(&[kind.as_bytes(), count.as_bytes()]);
        let number = options.id.filter(|&id| id < IDS).unwrap_or(IDS + unique % IDS);
        let (context, first) = (Context(CONTEXTS * number as u32), (unique >> 32) as u32);
        let (size, members) =
            (members.len() as u32, Rc::from_iter(members.iter().copied().map(Peer)));
        let ordered = Team::bare(self.hold.clone(), rank as u32, size, members.clone(), context);
        ordered.group().set_sequence(first);
        ordered.group().mixes_signs.set(options.mixes_signs);
        let (keyed, state) = (OnceCell::new(), RefCell::new(State::Unstarted));
        let teams = Rc::new(Teams { ordered, keyed, members, context, first, state });
        // Offloads wait for the first call: trying multicast out needs all leaders to attend to it.
        if options.is_ordered && teams.could_have_segment() {
            self.set_up(&teams);
        }
        Ok(Communicator(teams))
    }

    fn set_up(&self, teams: &Rc<Teams>) {
        teams.state.replace(State::Running(Vec::new()));
        let mut setups = self.setups.borrow_mut();
        let mut setup = Setup::new(teams, setups.len() >= MOST_SETUPS);
        if !self.advance(&mut setup) {
            setups.push(setup);
        }
    }

    /// Returns whether it has ended. The calls that waited for it have then been started.
    fn advance(&self, Setup { teams, work }: &mut Setup) -> bool {
        let Poll::Ready(outcome) =
            work.as_mut().poll(&mut task::Context::from_waker(Waker::noop()))
        else {
            return false;
        };
        let state =
            outcome.map_or_else(|error| State::Failed(error.to_string()), |()| State::Ready);
        if let State::Running(queued) = teams.state.replace(state) {
            for (call, token) in queued {
                // SAFETY: the contract of `start`, which queued it.
                if let Some(outcome) = unsafe { self.start_ordered(teams, &call, token) } {
                    self.ended.borrow_mut().push_back((token, outcome));
                }
            }
        }
        true
    }

    /// Refuses a call that the settings leave no provider for. Until the team has been set up that
    /// is not known, and the call fails in the same way once it is started.
    #[inline]
    pub fn check(&self, team: &Communicator, call: &Call, is_keyed: bool) -> Result<()> {
        if !self.is_tuned {
            return Ok(());
        }
        let team = match *team.0.state.borrow() {
            _ if is_keyed => team.0.keyed(),
            State::Ready => &team.0.ordered,
            _ => return Ok(()),
        };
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
        team.group().choose(team.driver().context(), &Query::of(&shape)).map(drop)
    }

    /// Starts a collective, and gives its outcome if it ends at once. Otherwise [`Crew::next_ended`]
    /// will, with `token`.
    ///
    /// Calls with a `key` match those of the same key. The rest match in the order that they start.
    ///
    /// # Safety
    /// The team must be of this crew, and the buffers valid until the call has ended or the crew
    /// and all its teams have been dropped.
    #[inline]
    pub unsafe fn start(
        &self,
        Communicator(teams): &Communicator,
        call: &Call,
        key: Option<u32>,
        token: usize,
    ) -> Option<Result<()>> {
        let team = match key {
            None if matches!(*teams.state.borrow(), State::Ready) => &teams.ordered,
            // SAFETY: the caller's contract.
            None => return unsafe { self.start_ordered(teams, call, token) },
            Some(key) => {
                teams.keyed().group().set_sequence(teams.first.wrapping_add(2 * (key % KEYS)));
                teams.keyed()
            }
        };
        // SAFETY: the caller's contract.
        unsafe { call.start(team, token) }
    }

    /// # Safety
    /// As [`Crew::start`].
    #[cold]
    unsafe fn start_ordered(
        &self,
        teams: &Rc<Teams>,
        call: &Call,
        token: usize,
    ) -> Option<Result<()>> {
        if matches!(*teams.state.borrow(), State::Unstarted) {
            self.set_up(teams);
        }
        match &mut *teams.state.borrow_mut() {
            State::Running(queued) => {
                queued.push((call.clone(), token));
                None
            }
            State::Failed(why) => Some(Err(Error::Abandoned(format!(
                "{}: its team could not be set up: {why}",
                call.collective.name()
            )))),
            // SAFETY: the caller's contract.
            _ => unsafe { call.start(&teams.ordered, token) },
        }
    }

    /// Does what it can without waiting.
    #[inline(always)]
    pub fn progress(&self) {
        let mut idle = self.idle.get();
        self.hold.enter().spin(&mut idle);
        self.idle.set(idle);
        self.polls.update(|polls| polls.wrapping_add(1));
        if self.is_setting_up() || self.polls.get().is_multiple_of(POLLS_PER_REVIEW) {
            self.do_chores();
        }
    }

    #[inline(never)]
    fn do_chores(&self) {
        self.setups.borrow_mut().retain_mut(|setup| !self.advance(setup));
        let driver = &mut *self.hold.enter();
        if !driver.tasks.is_idle() {
            self.stalls.borrow_mut().review(driver);
        }
    }

    /// Whether a team's set-up needs [`Crew::progress`].
    #[inline]
    pub fn is_setting_up(&self) -> bool {
        !self.setups.borrow().is_empty()
    }

    /// The token and the outcome of a call that has ended.
    #[inline]
    pub fn next_ended(&self) -> Option<(usize, Result<()>)> {
        self.ended.borrow_mut().pop_front().or_else(|| {
            let driver = &mut *self.hold.enter();
            let (id, token) = driver.tasks.next_ended()?;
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
        self.hold.enter().context().oversubscribed
    }
}
