//! A team's two sequences of calls: those that match in the order that they start, and those that match by key.
//!
//! Making a team takes no traffic and waits for nobody, as the caller's threads make theirs in any order. Its first
//! ordered call sets its providers up, and calls queue until that is done.

use crate::context::Context;
use sinew::raw::collectives::{self, Call};
use sinew::{Error, Result, Team};
use sinew_base::sys::machine::digest;
use sinew_core::Peer;
use std::cell::{LazyCell, OnceCell, RefCell};
use std::collections::HashSet;
use std::rc::Rc;
use zerocopy::IntoBytes;

/// The keys of calls are below this.
pub const KEYS: u32 = 1 << 27;
/// Teams with ids of the caller's have the numbers below this, and others those up to twice this.
const IDS: u32 = 1 << 28;
/// A team's number stands for two matching contexts of ordered calls, and two of keyed ones.
const CONTEXTS: u32 = 4;
const _: () = assert!(CONTEXTS * (2 * IDS + 1) <= sinew_core::Context::TEAMS_END.0);
/// A team does without a team segment if a member has this many others to set up, as each holds a descriptor.
const MOST_SETUPS: usize = 32;

/// A call's token, and its outcome.
pub type Ended = (usize, Result<()>);

/// Dropping it lets its calls run on.
pub struct Communicator {
    /// For the ordered calls.
    pub team: Team,
    /// For the keyed ones. Ranks may start those in any order, which rules out all providers but `p2p`.
    keyed: LazyCell<Team, Box<dyn FnOnce() -> Team>>,
    /// Where the sequence numbers start. It differs from that of an earlier team with the same id,
    /// whose messages may still be on their way.
    first: u32,
    /// How setting `team` up has gone, and until then the calls that wait for it, with their tokens.
    setup: OnceCell<Result<()>>,
    queued: RefCell<Vec<(Call, usize)>>,
}

impl Communicator {
    /// Its `id` must differ from that of every other living team of any member. Without one, teams of the same
    /// `ranks` must be made in the same order.
    pub fn new(context: &Context, ranks: &[u32], id: Option<u64>) -> Result<Rc<Communicator>> {
        let peer = |&rank: &u32| context.peers.get(rank as usize).copied();
        let members: Option<Rc<[Peer]>> = ranks.iter().map(peer).collect();
        let are_distinct = ranks.iter().collect::<HashSet<_>>().len() == ranks.len();
        let rank = ranks.iter().position(|&rank| rank == context.rank);
        let (Some(members), Some(rank), true) = (members, rank, are_distinct) else {
            return Err(Error::Argument(format!(
                "a team's members must be different ranks of the {} of its context, with this one among them",
                context.peers.len()
            )));
        };
        let kind = digest(&[ranks.as_bytes(), id.unwrap_or(u64::MAX).as_bytes()]);
        let count = *context.made.borrow_mut().entry(kind).and_modify(|it| *it += 1).or_default();
        let unique = digest(&[kind.as_bytes(), count.as_bytes()]);
        let given = id.filter(|&id| id < IDS.into());
        let number = given.map_or(IDS + unique as u32 % IDS, |id| id as u32);
        // MPI forbids mixed signs, but Open MPI's own collectives let them pass.
        let (hold, is_lenient) = (context.hold.clone(), context.open_mpi.is_some());
        let make = move |offset, members: Rc<[Peer]>| {
            // Matching context 0 is that of a job's world.
            let matching = sinew_core::Context(CONTEXTS * (number + 1) + offset);
            collectives::team(&hold, rank as u32, &members, matching, is_lenient)
        };
        let (team, first, (setup, queued)) =
            (make(0, members), (unique >> 32) as u32, Default::default());
        collectives::set_sequence(&team, first);
        let members = collectives::members(&team);
        let keyed = LazyCell::new(Box::new(move || make(2, members)) as Box<_>);
        Ok(Rc::new(Communicator { team, keyed, first, setup, queued }))
    }

    /// Refuses a call that the settings leave no provider for. One whose provider then cannot be set
    /// up fails in the same way once it is started.
    #[inline(never)]
    pub fn check(&self, call: &Call, is_keyed: bool) -> Result<()> {
        let team = if is_keyed { &*self.keyed } else { &self.team };
        call.check(team, !is_keyed && self.setup.get().is_none())
    }

    /// Gives the outcome of a call that ends at once. Otherwise the context's progress finds it, with `token`.
    #[inline]
    pub unsafe fn start(
        self: &Rc<Self>,
        context: &Context,
        call: &Call,
        key: Option<u32>,
        token: usize,
    ) -> Option<Result<()>> {
        let team = match (key, self.setup.get()) {
            (Some(key), _) => {
                collectives::set_sequence(&self.keyed, self.first.wrapping_add(2 * (key % KEYS)));
                &self.keyed
            }
            (None, Some(Ok(()))) => &self.team,
            (None, _) => return self.defer(context, call, token).err().map(Err),
        };
        call.start(team, token)
    }

    /// Queues an ordered call of a team that is not set up, unless that has failed.
    #[cold]
    fn defer(self: &Rc<Self>, context: &Context, call: &Call, token: usize) -> Result<()> {
        if let Some(Err(why)) = self.setup.get() {
            return Err(not_set_up(call, why));
        }
        let (mut queued, mut setups) = (self.queued.borrow_mut(), context.setups.borrow_mut());
        if queued.is_empty() {
            let is_busy = setups.len() >= MOST_SETUPS;
            setups.push(Box::pin(self.clone().set_up(is_busy)));
        }
        queued.push((call.clone(), token));
        Ok(())
    }

    /// Sets the providers up, starts the queued calls, and gives those that end at once.
    async fn set_up(self: Rc<Self>, is_busy: bool) -> Vec<Ended> {
        let outcome = collectives::set_up(&self.team, is_busy).await;
        let outcome = self.setup.get_or_init(|| outcome);
        let start = |(call, token): (Call, usize)| match outcome {
            // SAFETY: the contract of `start`, which queued it.
            Ok(()) => Some((token, unsafe { call.start(&self.team, token) }?)),
            Err(why) => Some((token, Err(not_set_up(&call, why)))),
        };
        self.queued.take().into_iter().filter_map(start).collect()
    }
}

fn not_set_up(call: &Call, why: &Error) -> Error {
    Error::Abandoned(format!("{}: its team could not be set up: {why}", call.collective.name()))
}
