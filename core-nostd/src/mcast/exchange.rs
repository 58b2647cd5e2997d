//! One leader's part in one multicast collective.
//!
//! Each step ends in a vote, which tells the next senders that everyone has posted. The last vote comes
//! after the repairs, so no sender leaves while its buffer may still be read.

use super::repair::{Gap, Repairs};
use super::{Counts, Medium, Receiver, Schedule};
use crate::Nanos;
use crate::access::{Grant, Key, Rights};
use crate::coll::{Call, Collective, Failure, Leaders, Verdict, Vote};
use crate::engine::{Engine, Fabric};
use crate::table::Storage;
use crate::wire::Label;

/// After this many timeouts in a row, it stops waiting for packets until one comes from another node.
const MOST_TIMEOUTS: u32 = 2;

/// What a leader keeps for all of a team's multicast collectives.
pub struct Channel<'a, M: ?Sized> {
    /// `None` once it has been closed. Every exchange then ends in [`Verdict::Unfit`].
    pub medium: Option<&'a mut M>,
    /// Who votes.
    pub leaders: Leaders<'a>,
    /// For each leader, a region with the right to read. An exchange binds this one's to its buffer, under
    /// the key [varied](Key::varied) by its call's sequence number, so that a late repair reads no later call's.
    pub regions: &'a [Key],
    /// The team's random key.
    pub key: u64,
    /// How long a packet that is due is waited for.
    pub patience: Nanos,
    /// [`Receiver::room`] words, which are left alone until the exchange has ended.
    pub room: &'a mut [u64],
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Starting,
    Stepping,
    Repairing,
    Voting,
    /// It has failed. A leader that passed the vote in which it did is told in one more.
    Aborting,
}

/// The state of one allgather or bcast, which the `mcast` provider's algorithms hand over to it.
#[derive(Debug)]
pub struct Exchange {
    schedule: Schedule,
    stage: Stage,
    step: u64,
    /// How many packets of this step have been queued.
    queued: usize,
    receiver: Option<Receiver>,
    counts: Counts,
    /// When the step began, or a packet last came.
    heard: Nanos,
    timeouts: u32,
    cursor: u64,
    repairs: Repairs,
    vote: Vote,
    failure: Option<Failure>,
    moves: usize,
}

/// The node that has a sender's block.
fn home(call: &Call<'_>, sender: u32) -> u32 {
    let rank = if call.shape.collective == Collective::Bcast { call.shape.root } else { sender };
    call.shape.nodes.map_or(rank, |nodes| nodes.of(rank))
}

impl Exchange {
    /// One that has done nothing yet.
    pub fn new(schedule: Schedule) -> Exchange {
        Exchange {
            schedule,
            stage: Stage::Starting,
            step: 0,
            queued: 0,
            receiver: None,
            counts: Counts::default(),
            heard: Nanos(0),
            timeouts: 0,
            cursor: 0,
            repairs: Repairs::default(),
            vote: Vote::default(),
            failure: None,
            moves: 0,
        }
    }

    /// Makes it fail, here and on every other leader. It must still be advanced to its end.
    pub fn fail(&mut self, failure: Failure) {
        self.failure.get_or_insert(failure);
    }

    /// What became of its packets. They are whole once it has ended.
    pub fn counts(&self) -> Counts {
        self.counts
    }

    /// A count that grows whenever it makes progress.
    pub fn moves(&self) -> usize {
        self.moves + self.vote.run.steps()
    }

    /// If it waits for the medium and not for the engine, when it stops waiting.
    pub fn deadline(&self, patience: Nanos) -> Option<Nanos> {
        (self.stage == Stage::Stepping).then(|| self.heard + patience)
    }

    /// Its vote, to say what it waits for.
    pub fn vote(&self) -> &Vote {
        &self.vote
    }

    /// Does all that can be done without waiting, and returns the result once there is one. Unless
    /// that is [`Verdict::Fit`], the output may hold anything outside this node's own blocks.
    ///
    /// # Safety
    /// From the first call until the result it must not move or be dropped, and must be given the same
    /// call and channel, which nothing else uses.
    pub unsafe fn advance<F: Fabric, S: Storage, M: Medium + ?Sized>(
        &mut self,
        engine: &mut Engine<F, S>,
        call: &Call<'_>,
        channel: &mut Channel<'_, M>,
    ) -> Option<Result<Verdict, Failure>> {
        let node = channel.leaders.node;
        let is_own = &|sender| home(call, sender) == node;
        // SAFETY: the caller's contract.
        unsafe { Advance { state: self, engine, call, channel, is_own }.run() }
    }

    /// Whether peers may still read the call's buffer.
    pub fn is_lent(&self) -> bool {
        self.failure.is_none() || self.is_busy()
    }

    /// Whether the engine or the medium may still touch the call's buffer.
    pub fn is_busy(&self) -> bool {
        self.receiver.is_some() || !self.repairs.is_idle()
    }
}

/// An exchange with the arguments of one [`Exchange::advance`]. A method returns `None` to wait.
struct Advance<'a, 'b, F: Fabric, S: Storage, M: ?Sized, O> {
    state: &'a mut Exchange,
    engine: &'a mut Engine<F, S>,
    call: &'a Call<'a>,
    channel: &'a mut Channel<'b, M>,
    /// Whether a sender's block is this node's.
    is_own: &'a O,
}

impl<F: Fabric, S: Storage, M: Medium + ?Sized, O: Fn(u32) -> bool> Advance<'_, '_, F, S, M, O> {
    /// # Safety
    /// As [`Exchange::advance`].
    unsafe fn run(&mut self) -> Option<Result<Verdict, Failure>> {
        loop {
            if self.state.failure.is_some() {
                self.stop_receiving();
                self.state.repairs.collect(self.engine, &mut self.state.failure);
                self.state.repairs.is_idle().then_some(())?;
                self.unbind();
            }
            match self.state.stage {
                Stage::Voting | Stage::Aborting => {
                    self.listen();
                    let Advance { state, engine, call, channel, .. } = self;
                    if let Some(failure) = state.failure {
                        state.vote.run.fail(failure);
                    }
                    // SAFETY: the caller's contract.
                    match unsafe { state.vote.advance(engine, call, &channel.leaders) }? {
                        Err(failure) if state.stage == Stage::Voting => {
                            state.fail(failure);
                            self.call_vote();
                            self.state.stage = Stage::Aborting;
                        }
                        Ok(Verdict::Fit) if state.step < state.schedule.turns() => {
                            state.step += 1;
                            self.enter_step();
                        }
                        outcome => {
                            self.stop_receiving();
                            self.unbind();
                            return Some(self.state.failure.map_or(outcome, Err));
                        }
                    }
                }
                _ if self.state.failure.is_some() => self.call_vote(),
                // SAFETY: the caller's contract.
                Stage::Starting => unsafe { self.start() },
                Stage::Stepping => self.take_step()?,
                Stage::Repairing => self.repair()?,
            }
            self.state.moves += 1;
        }
    }

    /// # Safety
    /// As [`Exchange::advance`].
    unsafe fn start(&mut self) {
        let Advance { state, engine, call, channel, .. } = self;
        let (output, schedule) = (call.buffers.output, state.schedule);
        let fits = output.len() >= schedule.total()
            && channel.room.len() >= Receiver::room(&schedule)
            && channel.regions.len() == channel.leaders.peers.len();
        let Some(medium) = &mut channel.medium else { return self.call_vote() };
        let Some(base) = output.contiguous().filter(|_| fits) else {
            return state.fail(Failure::NoRoom(engine.me()));
        };
        let label = Label::new(channel.key, call.sequence);
        let region = channel.regions[channel.leaders.node as usize].varied(call.sequence);
        let grant = Grant { length: schedule.total() as u64, rights: Rights::READ };
        // SAFETY: the output is the call's until it ends, and both are undone before that.
        unsafe {
            engine.rebind(region, base, grant);
            state.receiver = Some(Receiver::begin(schedule, label, base, *medium, channel.room));
        }
        self.enter_step();
    }

    fn enter_step(&mut self) {
        (self.state.stage, self.state.queued) = (Stage::Stepping, 0);
        self.state.heard = self.channel.medium.as_ref().map_or(Nanos(0), |medium| medium.now());
    }

    fn listen(&mut self) {
        let Advance { state, channel: Channel { medium, room, .. }, is_own, .. } = self;
        let (Some(receiver), Some(medium)) = (&mut state.receiver, medium) else { return };
        let before = receiver.counts.received;
        if receiver.poll(*medium, room, is_own) {
            (state.heard, state.moves) = (medium.now(), state.moves + 1);
        }
        if receiver.counts.received != before {
            state.timeouts = 0;
        }
    }

    /// Sends this step's packets, and posts the next step's receives once the queue has room for them.
    fn take_step(&mut self) -> Option<()> {
        let has_sent = self.send();
        self.listen();
        let Advance { state, channel, .. } = self;
        let (Some(receiver), Some(medium)) = (&mut state.receiver, &mut channel.medium) else {
            self.call_vote();
            return Some(());
        };
        let is_last = state.step == state.schedule.turns();
        let due = if is_last { state.step } else { state.step.saturating_sub(1) };
        if !has_sent {
            state.heard = medium.now();
        }
        if !receiver.is_past(due, channel.room) {
            let may_come = state.timeouts < MOST_TIMEOUTS && !medium.is_broken();
            if may_come && medium.now() < state.heard + channel.patience {
                return None;
            }
            state.timeouts += 1;
            receiver.skip(due, channel.room);
        }
        receiver.open(state.step + 1);
        self.listen();
        match (&mut self.state.receiver, &mut self.channel.medium) {
            _ if !has_sent => return None,
            (Some(receiver), Some(medium)) if is_last => {
                receiver.end(*medium, self.channel.room);
                self.state.stage = Stage::Repairing;
            }
            _ => self.call_vote(),
        }
        Some(())
    }

    /// Returns whether all of this node's packets of the step have left.
    fn send(&mut self) -> bool {
        let Advance { state, call, channel: Channel { medium, key, .. }, is_own, .. } = self;
        let (Some(receiver), Some(medium)) = (&state.receiver, medium) else { return true };
        let label = Label::new(*key, call.sequence);
        let bursts = state.schedule.sends(state.step).filter(|burst| is_own(burst.sender));
        let packets = bursts
            .flat_map(|burst| burst.packets.map(move |index| (burst.group, burst.sender, index)));
        for (group, sender, index) in packets.skip(state.queued) {
            let payload = receiver.place(sender, index);
            // SAFETY: nothing writes to this node's own blocks, and the medium is ended before the call is.
            if !unsafe { medium.send(group, &label.of(sender, index), payload) } {
                medium.flush();
                return medium.is_broken();
            }
            (state.queued, state.moves) = (state.queued + 1, state.moves + 1);
            state.counts.sent += 1;
            state.counts.bytes_sent += payload.length as u64;
        }
        medium.flush()
    }

    fn repair(&mut self) -> Option<()> {
        let Advance { state, engine, call, channel, is_own } = self;
        state.repairs.collect(engine, &mut state.failure);
        while state.failure.is_none()
            && state.repairs.has_room()
            && let Some(receiver) = &state.receiver
            && let Some((sender, range)) =
                receiver.next_gap(&mut state.cursor, channel.room, is_own)
        {
            let (node, offset) = (home(call, sender) as usize, range.start as u64);
            let room = call.buffers.output.after(range.start).first(range.len());
            let key = channel.regions[node].varied(call.sequence);
            let gap = Gap { owner: channel.leaders.peers[node], key, offset, room };
            state.failure = state.repairs.start(engine, gap).err();
            (state.counts.repairs, state.moves) = (state.counts.repairs + 1, state.moves + 1);
            state.counts.bytes_repaired += range.len() as u64;
            // One from a peer that is lost has ended already, and no progress would say so.
            state.repairs.collect(engine, &mut state.failure);
        }
        state.repairs.is_idle().then(|| self.call_vote())
    }

    fn call_vote(&mut self) {
        let is_fit = self.channel.medium.as_ref().is_some_and(|medium| !medium.is_broken());
        self.state.moves += self.state.vote.run.steps();
        self.state.vote.begin(self.call, &self.channel.leaders, is_fit);
        self.state.stage = Stage::Voting;
    }

    fn stop_receiving(&mut self) {
        let Some(mut receiver) = self.state.receiver.take() else { return };
        if let Some(medium) = &mut self.channel.medium {
            receiver.end(*medium, self.channel.room);
        }
        self.state.counts += receiver.counts;
    }

    /// No peer reads the buffer after this.
    fn unbind(&mut self) {
        if let Some(&region) = self.channel.regions.get(self.channel.leaders.node as usize) {
            let grant = Grant { length: 0, rights: Rights::READ };
            // SAFETY: it has no bytes.
            unsafe { self.engine.rebind(region, core::ptr::dangling_mut(), grant) };
        }
    }
}
