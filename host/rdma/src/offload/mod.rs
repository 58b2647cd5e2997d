//! The providers that have the network do part of a collective: `mcast` and `mlx5`.
//!
//! Their schedules run as messages, but for one step that a node's leader hands over to this module. It is given
//! one call of a team at a time.

mod alltoall;
mod multicast;
mod setup;
mod step;

pub use setup::{Attempt, Setup, Team};
pub use step::{History, Worker};

use alltoall::Alltoall;
use multicast::Multicast;
use setup::Stop;
use sinew_base::tables::Growing;
use sinew_base::transport::WorkerContext;
use sinew_core::coll::{Call, Failure, Leaders, Provider, Run, Shape, Verdict};
use sinew_core::engine::Engine;
use sinew_core::table::Handle;
use sinew_core::{Peer, mcast};
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use step::Step;

#[allow(clippy::large_enum_variant, reason = "a team has two at most, and they never move")]
enum Kind {
    Multicast(Multicast),
    Alltoall(Alltoall),
}

/// One provider, as one rank of a team has it.
pub struct Offload {
    kind: Kind,
    context: Arc<WorkerContext>,
    history: Rc<RefCell<History>>,
    /// The fields of [`Leaders`].
    leaders: (Vec<Peer>, u32, u32),
    /// Grows whenever a call makes progress.
    pub moves: usize,
    /// Why the leaders have fallen back to messages.
    fallback: Option<String>,
}

impl<T: Team> Setup<'_, T> {
    /// Every rank must call it.
    pub async fn run(&self, provider: Provider) -> Attempt<Offload> {
        let kind = match provider {
            Provider::Mcast => self.multicast().await.map(Kind::Multicast),
            _ => self.alltoall().await.map(Kind::Alltoall),
        };
        let (context, history) = (self.context.clone(), self.history.clone());
        let leaders = (self.leaders(), self.node(), self.layout.breadth);
        match kind {
            Ok(kind) => {
                Ok(Ok(Offload { kind, context, history, leaders, moves: 0, fallback: None }))
            }
            Err(Stop::GoWithout(why)) => Ok(Err(why)),
            Err(Stop::Failed(error)) => Err(error),
        }
    }
}

impl Offload {
    /// As [`Run::advance`].
    ///
    /// # Safety
    /// It must not move or be dropped until it has returned a result.
    pub unsafe fn advance<F: Worker>(
        &mut self,
        engine: &mut Engine<F, Growing>,
        run: &mut Run,
        call: &mut Call<'_>,
    ) -> Option<Result<(), Failure>> {
        if let Kind::Alltoall(alltoall) = &self.kind {
            call.buffers.scratch = alltoall.scratch();
        }
        loop {
            let outcome = run.advance(engine, call);
            if outcome.is_some() || !run.has_handed_over() {
                return outcome;
            }
            let (ref peers, node, breadth) = self.leaders;
            let (leaders, failure) = (Leaders { peers, node, breadth }, run.failure());
            let mut history = self.history.borrow_mut();
            let step = Step {
                engine,
                call,
                leaders,
                failure,
                history: &mut history,
                moves: &mut self.moves,
            };
            // SAFETY: the caller's contract.
            let outcome = unsafe {
                match &mut self.kind {
                    Kind::Multicast(multicast) => multicast.advance(step)?,
                    Kind::Alltoall(alltoall) => alltoall.advance(step)?,
                }
            };
            drop(history);
            if let Ok(Verdict::Unfit(culprit)) = outcome {
                self.fall_back(call.algorithm.provider().name(), culprit, culprit == call.me());
            }
            run.take_back(outcome);
        }
    }

    #[cold]
    fn fall_back(&mut self, provider: &str, culprit: Peer, is_us: bool) {
        let ours = match &mut self.kind {
            Kind::Multicast(multicast) => multicast.close(),
            Kind::Alltoall(alltoall) => alltoall.close(),
        };
        let why = ours.filter(|_| is_us).unwrap_or("could not go on, and its log says why".into());
        let why = format!("{} {why}", self.context.name(culprit));
        if is_us && self.fallback.is_none() {
            let log = &self.context.log;
            log.warn(format_args!("a team's {provider} provider has gone over to messages: {why}"));
        }
        self.fallback.get_or_insert(why);
    }

    /// Whether the running call has lent its buffers out.
    pub fn is_busy(&self) -> bool {
        matches!(&self.kind, Kind::Multicast(Multicast { exchange: Some(it), .. }) if it.is_busy())
    }

    /// The messages that the leaders' vote waits for.
    pub fn pending(&self) -> Vec<Handle> {
        let vote = match &self.kind {
            Kind::Multicast(multicast) => multicast.exchange.as_ref().map(mcast::Exchange::vote),
            Kind::Alltoall(alltoall) => Some(&alltoall.vote),
        };
        vote.into_iter().flat_map(|vote| vote.run.pending()).collect()
    }

    /// How it runs a call, for the trace.
    pub fn describe(&self, shape: &Shape<'_>) -> String {
        match (&self.fallback, &self.kind) {
            (Some(why), _) => format!("in messages, as {why}"),
            (None, Kind::Multicast(multicast)) => multicast.describe(shape),
            (None, Kind::Alltoall(alltoall)) => alltoall.describe(),
        }
    }

    /// Gives back what it has of the engine's.
    pub fn retire<F: Worker>(&self, engine: &mut Engine<F, Growing>) {
        if let Kind::Multicast(Multicast { own_region: Some(key), .. }) = self.kind {
            engine.deregister(key);
        }
    }
}
