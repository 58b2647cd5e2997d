//! Carries out any schedule of messages on an engine.
//!
//! A rank whose collective fails does not just stop, or those waiting for it would hang. It walks
//! the rest of its schedule, sending in place of each message an empty one that names the culprit,
//! and throwing away each message that it was due. So the failure reaches every rank that depends
//! on it, and no message is left over.

use super::call::{Local, SEQUENCE};
use super::{Actions, Call, Failure, MAX_TRANSFERS, Span, Verdict};
use crate::Peer;
use crate::engine::{End, Engine, Fabric, Mode};
use crate::memory::{ReceiveBuffer, SendBuffer};
use crate::table::{Handle, Storage};
use crate::tag::Pattern;

/// The progress of a [`Call`].
#[derive(Debug, Default)]
pub struct Run {
    step: usize,
    exhausted: bool,
    /// The step's transfers, each receive with the length that it should have.
    pending: heapless::Vec<(Handle, Option<u64>), MAX_TRANSFERS>,
    failure: Option<Failure>,
    /// Whether its announced sends have been asked back.
    revoked: bool,
    /// A peer that we could not send to. Our own data is still good, and if that peer gave up
    /// because of another, a message that names the other may yet come.
    unsent: Option<Failure>,
    /// Whether it waits for [`Run::take_back`], and whether that brought the work done.
    handed_over: bool,
    taken: bool,
    /// How many of its node's rounds it has handed over for, if that is why.
    until: u32,
}

impl Run {
    /// Makes a run that has ended ready for another call.
    #[inline]
    pub fn reset(&mut self) {
        (self.step, self.exhausted, self.failure, self.unsent) = (0, false, None, None);
        (self.revoked, self.handed_over, self.taken) = (false, false, false);
        self.pending.clear();
    }

    /// How many steps it has begun.
    #[inline]
    pub fn steps(&self) -> usize {
        self.step
    }

    /// Makes it fail, and tell the ranks that depend on it. It must still be advanced to its end.
    pub fn fail(&mut self, failure: Failure) {
        self.failure.get_or_insert(failure);
    }

    /// Why it has failed, if it has.
    pub fn failure(&self) -> Option<Failure> {
        self.failure
    }

    /// Whether it has [handed over](Actions::hand_over), and waits for [`Run::take_back`].
    pub fn has_handed_over(&self) -> bool {
        self.handed_over
    }

    /// How many [rounds](Actions::rounds) must have ended before it is taken back, if it waits for that.
    pub(super) fn awaited_rounds(&self) -> Option<u32> {
        self.handed_over.then_some(self.until)
    }

    /// Goes on after the provider's own means have had their turn.
    pub fn take_back(&mut self, outcome: Result<Verdict, Failure>) {
        (self.handed_over, self.taken) = (false, outcome == Ok(Verdict::Fit));
        self.failure = self.failure.or(outcome.err());
    }

    /// Does all that can be done without waiting, and returns the result once there is one. Until
    /// then pass the same call each time, and make the engine progress in between.
    #[inline]
    pub fn advance<F: Fabric, S: Storage>(
        &mut self,
        engine: &mut Engine<F, S>,
        call: &Call<'_>,
    ) -> Option<Result<(), Failure>> {
        loop {
            self.collect(engine, call);
            if !self.pending.is_empty() | self.handed_over {
                return None;
            }
            if self.exhausted {
                let failure = self.failure.or(self.unsent);
                return Some(failure.map_or(Ok(()), Err).map(|()| call.conclude()));
            }
            let number = self.step;
            self.step += 1;
            let steps =
                call.algorithm.step(&call.shape, number, &mut Step { run: self, engine, call });
            self.exhausted = self.step >= steps;
        }
    }

    /// The transfers that it waits for.
    pub fn pending(&self) -> impl Iterator<Item = Handle> {
        self.pending.iter().map(|transfer| transfer.0)
    }

    #[inline]
    fn collect<F: Fabric, S: Storage>(&mut self, engine: &mut Engine<F, S>, call: &Call<'_>) {
        if self.failure.is_some() {
            self.let_go(engine);
        }
        for place in (0..self.pending.len()).rev() {
            let Some(completion) = engine.take(self.pending[place].0) else { continue };
            let ((_, expected), peer) = (self.pending.swap_remove(place), completion.peer);
            match (completion.end, expected) {
                (End::Done, None) => {}
                (End::Done, Some(length))
                    if length == completion.length && completion.tag == call.tag() => {}
                (End::Done, Some(_))
                    if call.takes_short
                        && call.shape.collective.is_asymmetric()
                        && completion.tag == call.tag() => {}
                (End::Lost(fault), None) => {
                    _ = self.unsent.get_or_insert(Failure::Lost(peer, fault))
                }
                (End::Lost(fault), Some(_)) => self.fail(Failure::Lost(peer, fault)),
                (End::Cancelled, None) => send_failure(engine, call, peer, self.failure),
                _ => self.fail(call.decode(completion.tag).unwrap_or(Failure::Mismatch(peer))),
            }
        }
        if self.failure.is_some() {
            self.let_go(engine);
        }
    }

    /// Waits no longer for peers that may never make this call.
    #[cold]
    fn let_go<F: Fabric, S: Storage>(&mut self, engine: &mut Engine<F, S>) {
        self.pending.retain(|transfer| !engine.abandon(transfer.0));
        if !core::mem::replace(&mut self.revoked, true) {
            for transfer in self.pending() {
                engine.cancel(transfer);
            }
        }
    }
}

/// Sends the empty message that stands for one which a failed run owes.
#[cold]
fn send_failure<F: Fabric, S: Storage>(
    engine: &mut Engine<F, S>,
    call: &Call<'_>,
    to: Peer,
    failure: Option<Failure>,
) {
    let tag = u64::from(call.sequence) & SEQUENCE | failure.map_or(0, |it| call.encode(it));
    if let Ok(handle) = engine.send(to, call.context, tag, SendBuffer::EMPTY, Mode::Buffered) {
        engine.detach(handle);
    }
}

struct Step<'a, F, S: Storage> {
    run: &'a mut Run,
    engine: &'a mut Engine<F, S>,
    call: &'a Call<'a>,
}

impl<F: Fabric, S: Storage> Local for Step<'_, F, S> {
    #[inline]
    fn locate(&mut self, span: Span, writing: bool) -> Option<*mut u8> {
        let found = self.call.locate(span, writing);
        if found.is_none() {
            self.fail_here(Failure::NoRoom);
        }
        found.filter(|_| self.run.failure.is_none())
    }

    #[cold]
    fn fail_here(&mut self, failure: fn(Peer) -> Failure) {
        self.run.fail(failure(self.call.me()));
    }
}

impl<F: Fabric, S: Storage> Step<'_, F, S> {
    #[inline]
    fn track(&mut self, transfer: Handle, length: Option<u64>) {
        // `has_room` was asked before the transfer was started.
        let _ = self.run.pending.push((transfer, length));
    }

    /// Whether another transfer can be tracked.
    #[inline]
    fn has_room(&mut self) -> bool {
        if self.run.pending.is_full() {
            self.fail_here(Failure::NoRoom);
        }
        self.run.failure.is_none()
    }
}

impl<F: Fabric, S: Storage> Actions for Step<'_, F, S> {
    fn send(&mut self, to: u32, data: Span) {
        let (to, context) = (self.call.peer(to), self.call.context);
        let tag = self.call.tag();
        if let Some(base) = self.locate(data, false).filter(|_| self.has_room()) {
            // SAFETY: it lies in one of the call's buffers, and no receive of this step writes to it.
            let bytes = unsafe { core::slice::from_raw_parts(base, data.length) };
            if self.engine.try_send(to, context, tag, bytes) {
                return;
            }
            // SAFETY: it lies in one of the call's buffers, and the run does not end before the send.
            let buffer = unsafe { SendBuffer::new(base, data.length) };
            match self.engine.send(to, context, tag, buffer, Mode::Standard) {
                Ok(handle) => return self.track(handle, None),
                Err(_) => self.fail_here(Failure::NoRoom),
            }
        }
        send_failure(self.engine, self.call, to, self.run.failure);
    }

    fn receive(&mut self, from: u32, room: Span) {
        let call = self.call;
        let pattern =
            Pattern::new(call.context, Some(call.peer(from)), call.sequence.into(), SEQUENCE);
        if let Some(base) = self.locate(room, true).filter(|_| self.has_room()) {
            // SAFETY: it lies in a writable buffer of the call, and the run does not end before the
            // receive has ended or given up its buffer.
            let buffer = unsafe { ReceiveBuffer::new(base, room.length) };
            match self.engine.receive(pattern, buffer) {
                Ok(handle) => return self.track(handle, Some(room.length as u64)),
                Err(_) => self.fail_here(Failure::NoRoom),
            }
        }
        if let Ok(handle) = self.engine.receive(pattern, ReceiveBuffer::EMPTY) {
            self.engine.detach(handle);
        }
    }

    /// There is no team segment here. A schedule that trades slots has published first.
    fn publish(&mut self) {
        self.fail_here(Failure::NoRoom);
    }

    fn hand_over(&mut self) {
        self.run.handed_over = true;
    }

    fn rounds(&mut self, until: u32) {
        (self.run.handed_over, self.run.until) = (true, until);
    }

    fn was_taken(&self) -> bool {
        self.run.taken
    }

    fn copy(&mut self, from: Span, to: Span) {
        self.copy_spans(from, to);
    }

    fn reduce(&mut self, left: Span, right: Span, to: Span) {
        self.reduce_spans(&self.call.kernel, left, right, to);
    }
}
