//! One leader's part in a team's multicast collectives.
//!
//! Each step ends in a vote, which tells the next senders that everyone has posted. The last vote comes
//! after the repairs, so no sender leaves while its buffer may still be read.

use super::repair::{self, Repairs};
use super::{Counts, Limits, Medium, Nonsense, Options, Receiver, Schedule};
use crate::Nanos;
use crate::access::{Grant, Key, Rights};
use crate::coll::{Call, Collective, Failure, Leaders, Shape, Verdict, Vote};
use crate::engine::{Engine, Fabric};
use crate::table::{Storage, Table};
use crate::wire::Label;

/// After this many timeouts in a row, it stops waiting for packets until one comes from another node.
const MOST_TIMEOUTS: u32 = 2;

/// What an exchange is lent each time that it is advanced.
pub struct Channel<'a, F: Fabric, S: Storage> {
    /// Carries the votes and the repairs.
    pub engine: &'a mut Engine<F, S>,
    /// The allgather or bcast that has been handed over.
    pub call: &'a Call<'a>,
    /// `None` once it has been closed. Every call then ends in [`Verdict::Unfit`].
    pub medium: Option<&'a mut (dyn Medium + 'static)>,
    /// Who votes.
    pub leaders: Leaders<'a>,
    /// For each leader, a region with the right to read. A call binds this one's to its buffer, under
    /// the key [varied](Key::varied) by its sequence number, so that a late repair reads no later call's.
    pub regions: &'a [Key],
    /// What becomes of the packets is added to these by the end of the call.
    pub counts: &'a mut Counts,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Starting,
    Stepping,
    Repairing,
    Voting,
    /// It has failed. A leader that passed the vote in which it did is told in one more.
    Aborting,
}

/// How far the running call is.
#[derive(Default)]
struct Progress {
    stage: Stage,
    step: u64,
    last_step: u64,
    /// How many packets of this step have been queued.
    queued: usize,
    /// It borrows the exchange's room.
    receiver: Option<Receiver<'static>>,
    /// When the step began, or a packet last came.
    heard: Nanos,
    timeouts: u32,
    cursor: u64,
    repairs: Repairs,
    failure: Option<Failure>,
}

/// Runs the calls that the `mcast` provider's algorithms hand over, one at a time.
pub struct Exchange<S: Storage> {
    options: Options,
    limits: Limits,
    key: u64,
    patience: Nanos,
    state: Progress,
    room: S::Chunks<u64>,
    vote: Vote,
    moves: usize,
}

/// The node that has a sender's block.
fn home(call: &Call<'_>, sender: u32) -> u32 {
    let rank = if call.shape.collective == Collective::Bcast { call.shape.root } else { sender };
    call.shape.nodes.map_or(rank, |nodes| nodes.of(rank))
}

impl<S: Storage> Exchange<S> {
    /// `key` is the team's, and random. A packet that is due is waited for as long as `patience`.
    pub fn new(options: Options, limits: Limits, key: u64, patience: Nanos) -> Self {
        let (state, room, vote, moves) = Default::default();
        Exchange { options, limits, key, patience, state, room, vote, moves }
    }

    /// The schedule that a call would have.
    pub fn schedule(&self, shape: &Shape<'_>) -> Result<Schedule, Nonsense> {
        self.options.schedule(shape, self.limits)
    }

    /// A count that grows whenever it makes progress.
    pub fn moves(&self) -> usize {
        self.moves + self.vote.run.steps()
    }

    /// If it waits for the medium and not for the engine, when it stops waiting.
    pub fn deadline(&self) -> Option<Nanos> {
        (self.state.stage == Stage::Stepping).then(|| self.state.heard + self.patience)
    }

    /// Its vote, to say what it waits for.
    pub fn vote(&self) -> &Vote {
        &self.vote
    }

    /// Whether peers may still read the call's buffer.
    pub fn is_lent(&self) -> bool {
        self.state.failure.is_none() || self.is_busy()
    }

    /// Whether the engine or the medium may still touch the call's buffer.
    pub fn is_busy(&self) -> bool {
        self.state.receiver.is_some() || !self.state.repairs.is_empty()
    }

    /// Does all that can be done without waiting, and returns the call's result once there is one. Unless
    /// that is [`Verdict::Fit`], the output may hold anything outside this node's own blocks. A `failure` makes the
    /// call fail, here and on every other leader. It must still be advanced to its end.
    ///
    /// # Safety
    /// From a call's start until its result it must not move or be dropped, and must be given the same
    /// channel, whose medium nothing else uses.
    pub unsafe fn advance<F: Fabric>(
        &mut self,
        channel: &mut Channel<'_, F, S>,
        failure: Option<Failure>,
    ) -> Option<Result<Verdict, Failure>> {
        self.state.failure = self.state.failure.or(failure);
        loop {
            if self.state.failure.is_some() {
                repair::collect(&mut self.state.repairs, channel.engine, &mut self.state.failure);
                self.let_go(channel)?;
            }
            match self.state.stage {
                Stage::Voting | Stage::Aborting => {
                    self.listen(channel);
                    if let Some(failure) = self.state.failure {
                        self.vote.run.fail(failure);
                    }
                    let Channel { engine, call, leaders, .. } = channel;
                    // SAFETY: the caller's contract.
                    match unsafe { self.vote.advance(engine, call, leaders) }? {
                        Err(failure) if self.state.stage == Stage::Voting => {
                            self.state.failure.get_or_insert(failure);
                            self.call_vote(channel);
                            self.state.stage = Stage::Aborting;
                        }
                        Ok(Verdict::Fit) if self.state.step < self.state.last_step => {
                            self.enter_step(self.state.step + 1, channel)
                        }
                        outcome => {
                            self.let_go(channel);
                            if let Ok(Verdict::Unfit(_)) = outcome {
                                self.room = Default::default();
                            }
                            let ended = core::mem::take(&mut self.state);
                            return Some(ended.failure.map_or(outcome, Err));
                        }
                    }
                }
                _ if self.state.failure.is_some() || channel.medium.is_none() => {
                    self.call_vote(channel)
                }
                // SAFETY: the caller's contract.
                Stage::Starting => match unsafe { self.start(channel) } {
                    Some(()) => self.enter_step(0, channel),
                    None => self.state.failure = Some(Failure::NoRoom(channel.engine.me())),
                },
                Stage::Stepping => self.take_step(channel)?,
                Stage::Repairing => self.repair(channel)?,
            }
            self.moves += 1;
        }
    }

    /// Lends the buffer to the medium and to the other leaders. `None` if there is no room for the call.
    ///
    /// # Safety
    /// As [`Exchange::advance`].
    unsafe fn start<F: Fabric>(&mut self, channel: &mut Channel<'_, F, S>) -> Option<()> {
        let Channel { engine, call, medium, leaders, regions, counts } = channel;
        let (output, schedule) = (call.buffers.output, self.schedule(&call.shape).ok()?);
        *if schedule.is_staged() { &mut counts.staged } else { &mut counts.zero_copy } += 1;
        let fits = output.len() >= schedule.total() && regions.len() == leaders.peers.len();
        let (base, medium) = (output.contiguous().filter(|_| fits)?, medium.as_deref_mut()?);
        self.room.reach(Receiver::room(&schedule), || 0).ok()?;
        let (label, room) = (Label::new(self.key, call.sequence), &raw mut *self.room);
        let grant = Grant { length: schedule.total() as u64, rights: Rights::READ };
        let is_own = |sender| home(call, sender) == leaders.node;
        // SAFETY: the output is the call's until it ends, and both are undone before that. The room is left alone
        // until the receiver has been dropped.
        let receiver = unsafe {
            engine.rebind(regions[leaders.node as usize].varied(call.sequence), base, grant);
            Receiver::begin(schedule, label, base, medium, &mut *room, is_own)
        };
        (self.state.receiver, self.state.last_step) = (Some(receiver), schedule.turns());
        Some(())
    }

    fn enter_step<F: Fabric>(&mut self, step: u64, channel: &Channel<'_, F, S>) {
        (self.state.stage, self.state.step, self.state.queued) = (Stage::Stepping, step, 0);
        self.state.heard = channel.medium.as_ref().map_or(Nanos(0), |medium| medium.now());
    }

    fn listen<F: Fabric>(&mut self, channel: &mut Channel<'_, F, S>) {
        if let (Some(receiver), Some(medium)) = (&mut self.state.receiver, &mut channel.medium) {
            let before = receiver.counts.received;
            if receiver.poll(*medium) {
                (self.state.heard, self.moves) = (medium.now(), self.moves + 1);
            }
            if receiver.counts.received != before {
                self.state.timeouts = 0;
            }
        }
    }

    /// Sends this step's packets, and posts the next step's receives once the queue has room for them. `None` is to wait.
    fn take_step<F: Fabric>(&mut self, channel: &mut Channel<'_, F, S>) -> Option<()> {
        let has_sent = self.send(channel) == Some(true);
        self.listen(channel);
        let (state, medium) = (&mut self.state, channel.medium.as_deref()?);
        let (receiver, is_last) = (state.receiver.as_mut()?, state.step == state.last_step);
        let due = if is_last { state.step } else { state.step.saturating_sub(1) };
        if !has_sent {
            state.heard = medium.now();
        }
        if !receiver.is_past(due) {
            let may_come = state.timeouts < MOST_TIMEOUTS && medium.failure().is_none();
            if may_come && medium.now() < state.heard + self.patience {
                return None;
            }
            state.timeouts += 1;
            receiver.skip(due);
        }
        receiver.open = state.step + 1;
        self.listen(channel);
        if has_sent && is_last {
            self.state.receiver.as_mut()?.end(channel.medium.as_deref_mut()?);
            self.state.stage = Stage::Repairing;
        } else if has_sent {
            self.call_vote(channel);
        }
        has_sent.then_some(())
    }

    /// Returns whether all of this node's packets of the step have left.
    fn send<F: Fabric>(&mut self, channel: &mut Channel<'_, F, S>) -> Option<bool> {
        let (receiver, medium) = (self.state.receiver.as_ref()?, channel.medium.as_deref_mut()?);
        let bursts =
            receiver.schedule.sends(self.state.step).filter(|it| receiver.is_own(it.sender));
        let packets =
            bursts.flat_map(|it| it.packets.map(move |index| (it.group, it.sender, index)));
        for (group, sender, index) in packets.skip(self.state.queued) {
            let payload = receiver.place(sender, index);
            // SAFETY: nothing writes to this node's own blocks, and the medium is ended before the call is.
            if !unsafe { medium.send(group, &receiver.label.of(sender, index), payload) } {
                medium.flush();
                return Some(medium.failure().is_some());
            }
            (self.state.queued, self.moves) = (self.state.queued + 1, self.moves + 1);
            channel.counts.sent += 1;
            channel.counts.bytes_sent += payload.length as u64;
        }
        Some(medium.flush())
    }

    /// Reads what did not come. `None` is to wait.
    fn repair<F: Fabric>(&mut self, channel: &mut Channel<'_, F, S>) -> Option<()> {
        let Channel { engine, call, leaders, regions, counts, .. } = channel;
        let Progress { receiver, cursor, repairs, failure, .. } = &mut self.state;
        repair::collect(repairs, engine, failure);
        while failure.is_none()
            && !repairs.is_full()
            && let Some((sender, range)) = receiver.as_ref()?.next_gap(cursor)
        {
            let node = home(call, sender) as usize;
            let from =
                (leaders.peers[node], regions[node].varied(call.sequence), range.start as u64);
            let gap = call.buffers.output.after(range.start).first(range.len());
            *failure = repair::start(engine, from, gap).map(|read| repairs.extend([read])).err();
            (counts.repairs, self.moves) = (counts.repairs + 1, self.moves + 1);
            counts.bytes_repaired += range.len() as u64;
            // One from a peer that is lost has ended already, and no progress would say so.
            repair::collect(repairs, engine, failure);
        }
        repairs.is_empty().then(|| self.call_vote(channel))
    }

    fn call_vote<F: Fabric>(&mut self, channel: &Channel<'_, F, S>) {
        let is_fit = channel.medium.as_ref().is_some_and(|medium| medium.failure().is_none());
        self.moves += self.vote.run.steps();
        self.vote.begin(channel.call, &channel.leaders, is_fit);
        self.state.stage = Stage::Voting;
    }

    /// Stops receiving, and then lets no peer read the buffer. `None` is to wait for the repairs first.
    fn let_go<F: Fabric>(&mut self, channel: &mut Channel<'_, F, S>) -> Option<()> {
        if let (Some(mut receiver), Some(medium)) =
            (self.state.receiver.take(), &mut channel.medium)
        {
            receiver.end(*medium);
            *channel.counts += receiver.counts;
        }
        self.state.repairs.is_empty().then_some(())?;
        if let Some(&region) = channel.regions.get(channel.leaders.node as usize) {
            let grant = Grant { length: 0, rights: Rights::READ };
            // SAFETY: it has no bytes.
            unsafe { channel.engine.rebind(region, core::ptr::dangling_mut(), grant) };
        }
        Some(())
    }
}
