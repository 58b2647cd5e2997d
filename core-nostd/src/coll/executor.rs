//! Carries out any schedule on an engine.
//!
//! A rank whose collective fails does not just stop, or those waiting for it would hang. It walks
//! the rest of its schedule, sending in place of each message an empty one that names the culprit,
//! and throwing away each message that it was due. So the failure reaches every rank that depends
//! on it, and no message is left over.

use super::{Actions, Algorithm, Area, Kernel, MAX_TRANSFERS, Shape, Span};
use crate::engine::{End, Engine, Fabric, Fault, Mode};
use crate::memory::{ReceiveBuffer, SendBuffer};
use crate::table::{Handle, Storage};
use crate::tag::Pattern;
use crate::{Context, Peer};

/// The bits of a tag that hold the call's sequence number. The rest are zero, or a failure.
const SEQUENCE: u64 = (1 << 28) - 1;

/// Why a collective failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// A peer that this rank depends on, directly or not, was lost.
    #[error("peer {0} {1}")]
    Lost(Peer, Fault),
    /// This peer's message was not of the length that its receiver's call implies.
    #[error("peer {0} made a different call")]
    Mismatch(Peer),
    /// This peer's tables were full, or its buffers too small for the schedule.
    #[error("peer {0} had no room for the call")]
    NoRoom(Peer),
}

impl Failure {
    fn to_tag(self) -> u64 {
        let (peer, code) = match self {
            Failure::Mismatch(peer) => (peer, 1),
            Failure::NoRoom(peer) => (peer, 2),
            Failure::Lost(peer, fault) => (peer, 3 + fault as u64),
        };
        u64::from(peer.0) << 32 | code << 28
    }

    fn from_tag(tag: u64) -> Option<Failure> {
        let peer = Peer((tag >> 32) as u32);
        Some(match tag as u32 >> 28 {
            0 => return None,
            1 => Failure::Mismatch(peer),
            2 => Failure::NoRoom(peer),
            code => Failure::Lost(
                peer,
                Fault::ALL.get(code as usize - 3).copied().unwrap_or(Fault::Malformed),
            ),
        })
    }
}

/// The memory of a call. Each buffer must be contiguous.
#[derive(Clone, Copy, Debug)]
pub struct Buffers {
    /// [`Area::Input`].
    pub input: SendBuffer,
    /// [`Area::Output`].
    pub output: ReceiveBuffer,
    /// [`Area::Scratch`].
    pub scratch: ReceiveBuffer,
}

/// One rank's part in one collective.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Call<'a> {
    /// The same on every rank.
    pub algorithm: &'a Algorithm,
    /// What is asked.
    pub shape: Shape,
    /// They are in use until the run has ended.
    pub buffers: Buffers,
    /// The reduction, where there is one.
    pub kernel: Option<Kernel>,
    /// The peer of each rank. If it is empty, each rank is the peer of that number.
    pub members: &'a [Peer],
    /// Used by this team's collectives and nothing else.
    pub context: Context,
    /// How many collectives the team has started before this one.
    pub sequence: u32,
}

impl<'a> Call<'a> {
    /// A call with no reduction, on the team in which each rank is the peer of that number.
    #[inline]
    pub fn new(
        algorithm: &'a Algorithm,
        shape: Shape,
        buffers: Buffers,
        context: Context,
        sequence: u32,
    ) -> Self {
        Call { algorithm, shape, buffers, kernel: None, members: &[], context, sequence }
    }

    /// The same call, reducing with `kernel`.
    #[inline]
    #[must_use]
    pub fn reducing(self, kernel: Option<Kernel>) -> Self {
        Call { kernel, ..self }
    }
}

/// The progress of a [`Call`].
#[derive(Debug, Default)]
pub struct Run {
    step: usize,
    exhausted: bool,
    /// The step's transfers, each receive with the length that it should have.
    pending: heapless::Vec<(Handle, Option<u64>), MAX_TRANSFERS>,
    failure: Option<Failure>,
    /// A peer that we could not send to. Our own data is still good, and if that peer gave up
    /// because of another, a message that names the other may yet come.
    unsent: Option<Failure>,
}

impl Run {
    /// Does all that can be done without waiting, and returns the result once there is one. Pass
    /// the same call each time, and make the engine progress in between.
    #[inline]
    pub fn advance<F: Fabric, S: Storage>(
        &mut self,
        engine: &mut Engine<F, S>,
        call: &Call<'_>,
    ) -> Option<Result<(), Failure>> {
        loop {
            self.collect(engine);
            if !self.pending.is_empty() {
                return None;
            }
            if self.exhausted {
                return Some(self.failure.or(self.unsent).map_or(Ok(()), Err));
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
    fn collect<F: Fabric, S: Storage>(&mut self, engine: &mut Engine<F, S>) {
        for place in (0..self.pending.len()).rev() {
            let (handle, length) = self.pending[place];
            let Some(completion) = engine.take(handle) else { continue };
            self.pending.swap_remove(place);
            let failure = match completion.end {
                End::Lost(fault) if length.is_none() => {
                    self.unsent.get_or_insert(Failure::Lost(completion.peer, fault));
                    None
                }
                End::Lost(fault) => Some(Failure::Lost(completion.peer, fault)),
                End::Done if length.is_none_or(|length| length == completion.length) => {
                    Failure::from_tag(completion.tag)
                }
                _ => Failure::from_tag(completion.tag).or(Some(Failure::Mismatch(completion.peer))),
            };
            self.failure = self.failure.or(failure);
        }
        if self.failure.is_some() {
            self.pending.retain(|transfer| !engine.abandon(transfer.0));
        }
    }
}

struct Step<'a, F, S: Storage> {
    run: &'a mut Run,
    engine: &'a mut Engine<F, S>,
    call: &'a Call<'a>,
}

impl<F: Fabric, S: Storage> Step<'_, F, S> {
    #[inline]
    fn peer(&self, rank: u32) -> Peer {
        self.call.members.get(rank as usize).copied().unwrap_or(Peer(rank))
    }

    #[cold]
    fn no_room(&mut self) {
        self.run.failure.get_or_insert(Failure::NoRoom(self.engine.me()));
    }

    /// The address of `span`, unless the run has failed or the span is out of bounds.
    #[inline]
    fn locate(&mut self, span: Span, writing: bool) -> Option<*mut u8> {
        let buffers = &self.call.buffers;
        let buffer = match span.area {
            Area::Input if writing => SendBuffer::EMPTY,
            Area::Input => buffers.input,
            Area::Output => buffers.output.as_source(),
            Area::Scratch => buffers.scratch.as_source(),
        };
        let inside = span.offset <= buffer.len() && span.length <= buffer.len() - span.offset;
        let base = buffer.contiguous().filter(|_| inside || span.length == 0);
        if base.is_none() {
            self.no_room();
        }
        base.filter(|_| self.run.failure.is_none()).map(|base| base.wrapping_add(span.offset))
    }

    #[inline]
    fn track(&mut self, transfer: Handle, length: Option<u64>) {
        // `has_room` was asked before the transfer was started.
        let _ = self.run.pending.push((transfer, length));
    }

    /// Whether another transfer can be tracked.
    #[inline]
    fn has_room(&mut self) -> bool {
        if self.run.pending.is_full() {
            self.no_room();
        }
        self.run.failure.is_none()
    }
}

impl<F: Fabric, S: Storage> Actions for Step<'_, F, S> {
    fn send(&mut self, to: u32, data: Span) {
        let (to, context) = (self.peer(to), self.call.context);
        let tag = u64::from(self.call.sequence) & SEQUENCE;
        if let Some(base) = self.locate(data, false).filter(|_| self.has_room()) {
            // SAFETY: it lies in one of the call's buffers, and no receive of this step writes to it.
            if self.engine.try_send(to, context, tag, unsafe {
                core::slice::from_raw_parts(base, data.length)
            }) {
                return;
            }
            // SAFETY: it lies in one of the call's buffers, and the run does not end before the send.
            let buffer = unsafe { SendBuffer::new(base, data.length) };
            match self.engine.send(to, context, tag, buffer, Mode::Standard) {
                Ok(handle) => return self.track(handle, None),
                Err(_) => self.no_room(),
            }
        }
        let tag = tag | self.run.failure.map_or(0, Failure::to_tag);
        if let Ok(handle) = self.engine.send(to, context, tag, SendBuffer::EMPTY, Mode::Buffered) {
            self.engine.detach(handle);
        }
    }

    fn receive(&mut self, from: u32, room: Span) {
        let pattern = Pattern::new(
            self.call.context,
            Some(self.peer(from)),
            self.call.sequence.into(),
            SEQUENCE,
        );
        if let Some(base) = self.locate(room, true).filter(|_| self.has_room()) {
            // SAFETY: it lies in a writable buffer of the call, and the run does not end before the
            // receive has ended or given up its buffer.
            let buffer = unsafe { ReceiveBuffer::new(base, room.length) };
            match self.engine.receive(pattern, buffer) {
                Ok(handle) => return self.track(handle, Some(room.length as u64)),
                Err(_) => self.no_room(),
            }
        }
        if let Ok(handle) = self.engine.receive(pattern, ReceiveBuffer::EMPTY) {
            self.engine.detach(handle);
        }
    }

    fn copy(&mut self, from: Span, to: Span) {
        if let (Some(source), Some(target)) = (self.locate(from, false), self.locate(to, true))
            && source != target
        {
            // SAFETY: both lie in the call's buffers, and the target in a writable one.
            unsafe { core::ptr::copy(source, target, from.length.min(to.length)) };
        }
    }

    fn reduce(&mut self, left: Span, right: Span, to: Span) {
        let length = to.length.min(left.length).min(right.length);
        let Some(kernel) = self.call.kernel else { return self.no_room() };
        if let (Some(left), Some(right), Some(to)) =
            (self.locate(left, false), self.locate(right, false), self.locate(to, true))
        {
            // SAFETY: all lie in the call's buffers, and the result in a writable one.
            unsafe { kernel.apply(left, right, to, length) };
        }
    }
}
