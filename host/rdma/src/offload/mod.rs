//! The providers that have the network do part of a collective: `mcast` and `mlx5`.
//!
//! Their schedules run as messages, but for one step that a node's leader hands over to this module. It is given
//! one call of a team at a time.

mod alltoall;
mod multicast;
mod setup;

pub use setup::{Attempt, History, Setup, Team, Worker, Writes};

use alltoall::Alltoall;
use multicast::Multicast;
use setup::Stop;
use sinew_base::sys;
use sinew_base::tables::Growing;
use sinew_base::transport::WorkerContext;
use sinew_core::coll::{Call, Failure, Leaders, Provider, Run, Shape, Verdict};
use sinew_core::engine::Engine;
use sinew_core::mcast::Channel;
use sinew_core::table::Handle;
use sinew_core::{Nanos, Peer};
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

/// No descriptor tells of a provider's completions, so a worker that sleeps polls for them this often.
const POLL_EVERY: Nanos = Nanos::millis(1);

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
        let outcome = match provider {
            Provider::Mcast => self.multicast().await.map(Kind::Multicast),
            _ => self.alltoall().await.map(Kind::Alltoall),
        };
        let kind = match outcome {
            Ok(kind) => kind,
            Err(Stop::GoWithout(why)) => return Ok(Err(why)),
            Err(Stop::Failed(error)) => return Err(error),
        };
        let (context, history) = (self.context.clone(), self.history.clone());
        let leaders = (self.leaders(), self.node(), self.layout.breadth);
        Ok(Ok(Offload { kind, context, history, leaders, moves: 0, fallback: None }))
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
            let (leaders, mut history) =
                (Leaders { peers, node, breadth }, self.history.borrow_mut());
            let outcome = match &mut self.kind {
                Kind::Multicast(Multicast { medium, regions, exchange, .. }) => {
                    let (medium, counts) = (medium.as_deref_mut(), &mut history.packets);
                    let channel = &mut Channel { engine, call, medium, leaders, regions, counts };
                    // SAFETY: the caller's contract.
                    let outcome = unsafe { exchange.advance(channel, run.failure()) };
                    if outcome.is_some() || !exchange.is_lent() {
                        let key = regions[node as usize].varied(call.sequence);
                        engine.fabric().each_transport(|transport| transport.withdraw(key));
                    }
                    self.moves = exchange.moves();
                    if exchange.deadline().is_some() {
                        engine.fabric_mut().remind_at(sys::now() + POLL_EVERY);
                    }
                    outcome?
                }
                Kind::Alltoall(alltoall) => {
                    let sums = &mut history.writes;
                    if !alltoall.write(call, &leaders, run.failure(), sums, &mut self.moves) {
                        engine.fabric_mut().remind_at(sys::now() + POLL_EVERY);
                        return None;
                    }
                    let before = alltoall.vote.run.steps();
                    // SAFETY: the caller's contract.
                    let outcome = unsafe { alltoall.vote.advance(engine, call, &leaders) };
                    self.moves += alltoall.vote.run.steps() - before;
                    outcome.inspect(|_| alltoall.is_voting = false)?
                }
            };
            drop(history);
            if let Ok(Verdict::Unfit(culprit)) = outcome {
                self.fall_back(call.algorithm.provider().name(), culprit, culprit == call.me());
            }
            run.take_back(outcome);
        }
    }

    /// Frees all that it has of the network, and says why.
    #[cold]
    fn fall_back(&mut self, provider: &str, culprit: Peer, is_us: bool) {
        let ours = match &mut self.kind {
            Kind::Multicast(it) => it.medium.take().and_then(|it| it.failure().map(String::from)),
            Kind::Alltoall(it) => it.writer.take().and_then(Result::err),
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
        matches!(&self.kind, Kind::Multicast(multicast) if multicast.exchange.is_busy())
    }

    /// The messages that the leaders' vote waits for.
    pub fn pending(&self) -> Vec<Handle> {
        match &self.kind {
            Kind::Multicast(multicast) => multicast.exchange.vote().run.pending().collect(),
            Kind::Alltoall(alltoall) => alltoall.vote.run.pending().collect(),
        }
    }

    /// How it runs a call, for the trace.
    pub fn describe(&self, shape: &Shape<'_>) -> String {
        match (&self.fallback, &self.kind) {
            (Some(why), _) => format!("in messages, as {why}"),
            (_, Kind::Multicast(multicast)) => match multicast.exchange.schedule(shape) {
                Ok(schedule) => format!("{schedule}, on {}", multicast.place),
                Err(why) => format!("{why}, on {}", multicast.place),
            },
            (_, Kind::Alltoall(Alltoall { writer: Some(Ok(writer)), .. })) => writer.describe(),
            (_, Kind::Alltoall(_)) => "through its leader's card".into(),
        }
    }

    /// Gives back what it has of the engine's.
    pub fn retire<F: Worker>(&self, engine: &mut Engine<F, Growing>) {
        if let Kind::Multicast(Multicast { own_region: Some(key), .. }) = self.kind {
            engine.deregister(key);
        }
    }
}
