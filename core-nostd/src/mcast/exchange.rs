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
use crate::memory::ReceiveBuffer;
use crate::table::Storage;
use crate::wire::Label;

/// After this many waits in a row with nothing from other nodes, it waits no more until something comes.
const DEAF: u32 = 2;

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
    Parting,
}

/// The progress of what the `mcast` provider's algorithms hand over.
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
    silences: u32,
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
            silences: 0,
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

    /// Grows whenever it gets anywhere.
    pub fn moves(&self) -> usize {
        self.moves + self.vote.steps()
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
        let is_own = |sender| home(call, sender) == node;
        loop {
            if self.failure.is_some() {
                self.stop_receiving(channel);
                self.repairs.collect(engine, &mut self.failure);
                self.repairs.is_idle().then_some(())?;
                self.let_go(engine, channel);
            }
            match self.stage {
                Stage::Starting | Stage::Stepping | Stage::Repairing if self.failure.is_some() => {
                    self.call_vote(call, channel)
                }
                // SAFETY: the caller's contract.
                Stage::Starting => unsafe { self.start(engine, call, channel) },
                Stage::Stepping => self.take_step(call, channel, &is_own)?,
                Stage::Repairing => self.repair(engine, call, channel, &is_own)?,
                Stage::Voting | Stage::Parting => {
                    self.listen(channel, &is_own);
                    self.failure.inspect(|&failure| self.vote.fail(failure));
                    // SAFETY: the caller's contract.
                    match unsafe { self.vote.advance(engine, call, &channel.leaders) }? {
                        Err(failure) if self.stage == Stage::Voting => {
                            self.fail(failure);
                            self.call_vote(call, channel);
                            self.stage = Stage::Parting;
                        }
                        Ok(Verdict::Fit) if self.step < self.schedule.turns() => {
                            self.step += 1;
                            self.enter_step(channel);
                        }
                        outcome => {
                            self.stop_receiving(channel);
                            self.let_go(engine, channel);
                            return Some(self.failure.map_or(outcome, Err));
                        }
                    }
                }
            }
            self.moves += 1;
        }
    }

    /// # Safety
    /// As [`Exchange::advance`].
    unsafe fn start<F: Fabric, S: Storage, M: Medium + ?Sized>(
        &mut self,
        engine: &mut Engine<F, S>,
        call: &Call<'_>,
        channel: &mut Channel<'_, M>,
    ) {
        let (output, total) = (call.buffers.output, self.schedule.total());
        let fits = output.len() >= total
            && channel.room.len() >= Receiver::room(&self.schedule)
            && channel.regions.len() == channel.leaders.peers.len();
        let Some(medium) = &mut channel.medium else { return self.call_vote(call, channel) };
        let Some(base) = output.contiguous().filter(|_| fits) else {
            return self.fail(Failure::NoRoom(engine.me()));
        };
        let (label, region) = (
            Label::new(channel.key, call.sequence),
            channel.regions[channel.leaders.node as usize].varied(call.sequence),
        );
        // SAFETY: the output is the call's until it ends, and both are undone before that.
        unsafe {
            engine.rebind(region, base, Grant { length: total as u64, rights: Rights::READ });
            self.receiver =
                Some(Receiver::begin(self.schedule, label, base, *medium, channel.room));
        }
        self.enter_step(channel);
    }

    fn enter_step<M: Medium + ?Sized>(&mut self, channel: &Channel<'_, M>) {
        (self.stage, self.queued) = (Stage::Stepping, 0);
        self.heard = channel.medium.as_ref().map_or(Nanos(0), |medium| medium.now());
    }

    fn listen<M: Medium + ?Sized>(
        &mut self,
        channel: &mut Channel<'_, M>,
        is_own: &impl Fn(u32) -> bool,
    ) {
        let (Some(receiver), Some(medium)) = (&mut self.receiver, &mut channel.medium) else {
            return;
        };
        let before = receiver.counts.received;
        if receiver.poll(*medium, channel.room, is_own) {
            (self.heard, self.moves) = (medium.now(), self.moves + 1);
        }
        if receiver.counts.received != before {
            self.silences = 0;
        }
    }

    /// Sends this step's packets, and posts the next step's receives once the queue has room for them.
    fn take_step<M: Medium + ?Sized>(
        &mut self,
        call: &Call<'_>,
        channel: &mut Channel<'_, M>,
        is_own: &impl Fn(u32) -> bool,
    ) -> Option<()> {
        let has_sent = self.send(Label::new(channel.key, call.sequence), channel, is_own);
        self.listen(channel, is_own);
        let (Some(receiver), Some(medium)) = (&mut self.receiver, &mut channel.medium) else {
            self.call_vote(call, channel);
            return Some(());
        };
        let is_last = self.step == self.schedule.turns();
        let due = if is_last { self.step } else { self.step.saturating_sub(1) };
        if !has_sent {
            self.heard = medium.now();
        }
        if !receiver.is_past(due, channel.room) {
            (self.silences >= DEAF
                || medium.is_broken()
                || medium.now() >= self.heard + channel.patience)
                .then_some(())?;
            self.silences += 1;
            receiver.skip(due, channel.room);
        }
        receiver.open(self.step + 1);
        self.listen(channel, is_own);
        has_sent.then_some(())?;
        match (&mut self.receiver, &mut channel.medium) {
            (Some(receiver), Some(medium)) if is_last => {
                receiver.end(*medium, channel.room);
                self.stage = Stage::Repairing;
            }
            _ => self.call_vote(call, channel),
        }
        Some(())
    }

    /// Returns whether all of this node's packets of the step have left.
    fn send<M: Medium + ?Sized>(
        &mut self,
        label: Label,
        channel: &mut Channel<'_, M>,
        is_own: &impl Fn(u32) -> bool,
    ) -> bool {
        let (Some(receiver), Some(medium)) = (&self.receiver, &mut channel.medium) else {
            return true;
        };
        let bursts = self.schedule.sends(self.step).filter(|burst| is_own(burst.sender));
        let packets = bursts
            .flat_map(|burst| burst.packets.map(move |index| (burst.group, burst.sender, index)));
        for (group, sender, index) in packets.skip(self.queued) {
            let payload = receiver.place(sender, index);
            // SAFETY: nothing writes to this node's own blocks, and the medium is ended before the call is.
            if !unsafe { medium.send(group, &label.of(sender, index), payload) } {
                medium.flush();
                return medium.is_broken();
            }
            (self.queued, self.moves) = (self.queued + 1, self.moves + 1);
            (self.counts.sent, self.counts.bytes_sent) =
                (self.counts.sent + 1, self.counts.bytes_sent + payload.length as u64);
        }
        medium.flush()
    }

    fn repair<F: Fabric, S: Storage, M: Medium + ?Sized>(
        &mut self,
        engine: &mut Engine<F, S>,
        call: &Call<'_>,
        channel: &mut Channel<'_, M>,
        is_own: &impl Fn(u32) -> bool,
    ) -> Option<()> {
        self.repairs.collect(engine, &mut self.failure);
        while self.failure.is_none()
            && self.repairs.has_room()
            && let Some(receiver) = &self.receiver
            && let Some((sender, range)) = receiver.next_gap(&mut self.cursor, channel.room, is_own)
        {
            let (node, offset) = (home(call, sender) as usize, range.start as u64);
            let room: ReceiveBuffer = call.buffers.output.after(range.start).first(range.len());
            let gap = Gap {
                owner: channel.leaders.peers[node],
                key: channel.regions[node].varied(call.sequence),
                offset,
                room,
            };
            self.failure = self.repairs.start(engine, gap).err();
            (self.counts.repairs, self.moves) = (self.counts.repairs + 1, self.moves + 1);
            self.counts.bytes_repaired += range.len() as u64;
            // One from a peer that is lost has ended already, and no progress would say so.
            self.repairs.collect(engine, &mut self.failure);
        }
        self.repairs.is_idle().then(|| self.call_vote(call, channel))
    }

    fn call_vote<M: Medium + ?Sized>(&mut self, call: &Call<'_>, channel: &Channel<'_, M>) {
        self.moves += self.vote.steps();
        self.vote.begin(
            call,
            &channel.leaders,
            channel.medium.as_ref().is_some_and(|medium| !medium.is_broken()),
        );
        self.stage = Stage::Voting;
    }

    fn stop_receiving<M: Medium + ?Sized>(&mut self, channel: &mut Channel<'_, M>) {
        if let Some(mut receiver) = self.receiver.take() {
            channel.medium.iter_mut().for_each(|medium| receiver.end(*medium, channel.room));
            self.counts += receiver.counts;
        }
    }

    /// No peer reads the buffer after this.
    fn let_go<F: Fabric, S: Storage, M: ?Sized>(
        &self,
        engine: &mut Engine<F, S>,
        channel: &Channel<'_, M>,
    ) {
        if let Some(&region) = channel.regions.get(channel.leaders.node as usize) {
            // SAFETY: it has no bytes.
            unsafe {
                engine.rebind(
                    region,
                    core::ptr::dangling_mut(),
                    Grant { length: 0, rights: Rights::READ },
                )
            };
        }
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
