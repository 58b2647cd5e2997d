//! The providers that have the network do part of a collective: `mcast` and `mlx5`.
//!
//! Their schedules run as messages, but for one step that a node's leader hands over to this module.
//! A team's calls of one provider take turns, in the order that they were made.

pub(crate) mod alltoall;
pub(crate) mod multicast;

use crate::runtime::{Counters, Engine};
use crate::sys;
use alltoall::Aggregator;
use multicast::MulticastEndpoint;
use sinew_core::coll::{Call, Failure, Leaders, Provider, Run, Shape, Verdict};
use sinew_core::table::Handle;
use sinew_core::{Nanos, Peer};

/// Nothing that a sleeper watches tells of a card's or a group's news, so it looks this often.
const NAP: Nanos = Nanos::millis(1);

#[allow(clippy::large_enum_variant, reason = "a team has two at most, and they never move")]
pub(crate) enum Means {
    Multicast(MulticastEndpoint),
    Alltoall(Aggregator),
}

pub(crate) struct Offload {
    /// Grows whenever a call gets anywhere.
    pub moves: usize,
    leaders: Vec<Peer>,
    node: u32,
    breadth: u32,
    means: Means,
    /// Why the leaders have gone over to messages.
    trouble: Option<String>,
}

impl Offload {
    pub fn new(leaders: Leaders<'_>, means: Means) -> Offload {
        let Leaders { peers, node, breadth } = leaders;
        Offload { moves: 0, leaders: peers.into(), node, breadth, means, trouble: None }
    }

    /// As [`Run::advance`], for the call whose turn it is.
    ///
    /// # Safety
    /// It must not move or be dropped until it has returned a result.
    pub unsafe fn advance(
        &mut self,
        engine: &mut Engine,
        run: &mut Run,
        call: &mut Call<'_>,
    ) -> Option<Result<(), Failure>> {
        if let Means::Alltoall(aggregator) = &self.means {
            call.buffers.scratch = aggregator.scratch();
        }
        loop {
            if let Some(outcome) = run.advance(engine, call) {
                return Some(outcome);
            }
            run.has_handed_over().then_some(())?;
            let leaders = Leaders { peers: &self.leaders, node: self.node, breadth: self.breadth };
            // SAFETY: the caller's contract.
            let Turn { outcome, moves, is_polling } = unsafe {
                match &mut self.means {
                    Means::Multicast(multicast_endpoint) => {
                        multicast_endpoint.advance(engine, call, leaders, run.failure())
                    }
                    Means::Alltoall(aggregator) => {
                        aggregator.advance(engine, call, leaders, run.failure())
                    }
                }
            };
            self.moves += moves;
            is_polling.then(|| engine.fabric_mut().remind_at(sys::now() + NAP));
            let outcome = outcome?;
            if let Ok(Verdict::Unfit(culprit)) = outcome {
                self.fall_back(engine, call.algorithm.provider(), culprit);
            }
            run.take_back(outcome);
        }
    }

    #[cold]
    fn fall_back(&mut self, engine: &Engine, provider: Provider, culprit: Peer) {
        let story = match &mut self.means {
            Means::Multicast(multicast_endpoint) => multicast_endpoint.close(),
            Means::Alltoall(aggregator) => aggregator.close(),
        };
        let context = &engine.fabric().context;
        let why = format!(
            "{} {}",
            context.name(culprit),
            story
                .filter(|_| culprit == context.me)
                .as_deref()
                .unwrap_or("could not go on, and its log says why")
        );
        if culprit == context.me && self.trouble.is_none() {
            context.log.warn(format_args!(
                "a team's {} provider has gone over to messages: {why}",
                provider.name()
            ));
        }
        self.trouble.get_or_insert(why);
    }

    /// Whether the call whose turn it is has lent its buffers out.
    pub fn is_busy(&self) -> bool {
        matches!(&self.means, Means::Multicast(multicast_endpoint) if multicast_endpoint.is_busy())
    }

    /// The messages that its leaders' vote waits for.
    pub fn pending(&self) -> Vec<Handle> {
        match &self.means {
            Means::Multicast(multicast_endpoint) => {
                multicast_endpoint.vote().into_iter().flat_map(|vote| vote.pending()).collect()
            }
            Means::Alltoall(aggregator) => aggregator.vote().pending().collect(),
        }
    }

    /// How it runs a call, for the trace.
    pub fn describe(&self, shape: &Shape<'_>) -> String {
        match (&self.trouble, &self.means) {
            (Some(trouble), _) => format!("in messages, as {trouble}"),
            (None, Means::Multicast(multicast_endpoint)) => multicast_endpoint.describe(shape),
            (None, Means::Alltoall(aggregator)) => aggregator.story.clone(),
        }
    }

    /// Gives back what it has of the engine's.
    pub fn retire(&self, engine: &mut Engine) {
        if let Means::Multicast(multicast_endpoint) = &self.means {
            multicast_endpoint
                .regions
                .get(self.node as usize)
                .filter(|_| self.leaders[self.node as usize] == engine.me())
                .inspect(|&&key| engine.deregister(key));
        }
    }
}

/// What a leader's means have come to.
struct Turn {
    outcome: Option<Result<Verdict, Failure>>,
    /// How much they got done.
    moves: usize,
    /// Whether they wait for something other than the engine.
    is_polling: bool,
}

/// A provider's row among the worker's counters.
fn counters(engine: &mut Engine, provider: Provider) -> &mut Counters {
    let lane = provider.name();
    engine
        .fabric_mut()
        .offloaded
        .entry(lane)
        .or_insert_with(|| Counters { lane, ..Counters::default() })
}
