//! The record of one message on its way, at either end.

use super::Fault;
use super::origin::Verb;
use crate::access::{Denial, Window};
use crate::memory::ReceiveBuffer;
use crate::table::{Handle, Stashed};
use crate::wire::{Flags, Refusal, Region};
use crate::{Context, Peer};

/// How an operation ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum End {
    /// The message was sent, or received whole.
    #[default]
    Done,
    /// The buffer holds the start of a message that was too long for it: see [`Completion::kept`].
    Truncated,
    /// It was cancelled before it was matched.
    Cancelled,
    /// Its peer was lost.
    Lost(Fault),
    /// The peer refused this access, or for a flush an earlier one.
    Denied(Denial),
    /// The sender's [`Packer`](crate::memory::Packer) failed, so not all the data was sent.
    Aborted,
    /// The peer did not take this payload of an active message.
    Refused(Refusal),
    /// The message went to a receive that was [given up](super::Engine::give_up), and cannot be had
    /// back: that one had a packer, or too short a buffer.
    Unpacked,
}

/// The outcome of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// How it ended.
    pub end: End,
    /// The other side. It means nothing for a cancelled receive.
    pub peer: Peer,
    /// The message's tag, or the value that an [`Ask`](super::Ask) came back with.
    pub tag: u64,
    /// The message's length as it was sent.
    pub length: u64,
    /// After [`End::Truncated`], how many bytes the buffer had room for.
    pub kept: u64,
}

impl Completion {
    /// It went well, and has nothing to tell.
    pub const DONE: Completion = Completion::bare(End::Done);

    /// With nothing to tell but its end.
    #[inline]
    pub const fn bare(end: End) -> Completion {
        Completion::new(end, 0, 0)
    }

    /// Of an operation that its owner has ended by itself.
    #[inline]
    pub const fn new(end: End, tag: u64, length: u64) -> Completion {
        Completion { end, peer: Peer::UNKNOWN, tag, length, kept: 0 }
    }

    /// Of an [`Ask::Describe`](super::Ask::Describe) that went well: the window on the region, if the lane has one.
    pub fn window(&self) -> Option<Window> {
        (self.kept != 0).then_some(Window { address: self.length, key: self.kept })
    }
}

/// Where a request stands. The stage also says which queue it is in: see `State::shift`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Stage {
    /// A send that nothing has gone out for.
    Queued,
    /// An eager send of which some fragments have gone out.
    Fragmenting,
    /// A send that waits for its receiver's answer.
    Announced,
    /// An announced send that is about to be asked back.
    Revoking,
    /// An announced send that has been offered a part to write.
    Writing,
    /// An announced send that is going out in packets.
    Streaming,
    /// A watched send whose packets have all gone, and whose receiver may still be reading.
    Streamed,

    /// A receive that waits for a message.
    Posted,
    /// An eager message without a receive. Its payload is in the stash, and may be incomplete.
    Stashed,
    /// An announced message without a receive.
    Noted,
    /// A message whose receive was given up. `remote` is at [`Stage::Kept`].
    Restored,
    /// The buffer of that receive, which is `remote`.
    Kept,
    /// A receive of such a message, which has not all arrived yet.
    Following,
    /// A receive that has part of an eager message.
    Assembling,
    /// A receive of an announced message, waiting for its turn to copy or, if it was watched, to end.
    Matched,
    /// A receive that is about to copy its own part.
    Reading,
    /// A receive that waits to learn what became of its offer.
    Awaiting,
    /// A receive that is about to ask for packets.
    Pulling,
    /// A receive that has asked for packets.
    Pulled,
    /// One that will read the rest, from `offset` on, if they stop.
    Watching,
    /// A `Done` packet that waits for room.
    Replying,

    /// A one-sided access that nothing has gone out for.
    Asking,
    /// One that waits for its `Answer`.
    Asked,
    /// A peer's get, going out in packets.
    Serving,
    /// An `Answer` packet that waits for room.
    Answering,

    /// A flush that waits for its turn.
    Flushing,
    /// A flush that waits for `offset` of the first `arrival` sends: those with the marks in `slot`.
    Draining,
    /// An operation behind a fence.
    Held,
    /// A receive or an access that the lane's card is carrying out.
    Lent,

    #[default]
    Ended,
}

impl Stage {
    /// Whether a request at this stage is a message without a receive.
    #[inline]
    pub fn is_unexpected(self) -> bool {
        matches!(self, Stage::Stashed | Stage::Noted | Stage::Restored)
    }

    /// Whether it is a send whose receiver may be copying from it.
    #[inline]
    pub fn is_announced(self) -> bool {
        matches!(self, Stage::Announced | Stage::Revoking | Stage::Writing)
    }

    /// Whether nothing more is going to happen to a request at this stage, unless the owner asks.
    pub fn is_settled(self) -> bool {
        self.is_unexpected() || matches!(self, Stage::Ended | Stage::Kept)
    }

    /// Whether a request at this stage is in its peer's outbox.
    #[inline]
    pub fn is_outgoing(self) -> bool {
        use Stage::*;
        matches!(self, Queued | Fragmenting | Revoking | Streaming | Pulling | Replying)
            || matches!(self, Asking | Flushing | Serving | Answering)
    }
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(super) struct Marks: u32 {
        /// Nobody will take the completion.
        const DETACHED = 1;
        const SYNCHRONOUS = 2;
        /// A send that flow control does not hold back, or a message that is taken before its receive.
        const BUFFERED = 4;
        /// A matched probe has taken the message out of the unexpected queue.
        const CLAIMED = 8;
        /// Part of the message is on offer to its sender, under `ticket`; or a region is to be shared.
        const OFFERED = 16;
        /// A direct copy has failed.
        const REFUSED = 32;
        /// Its sender was lost, as `end` says, before this unexpected message had all arrived.
        const STRANDED = 64;
        /// It serves a peer's access to the region at index `ticket`.
        const TARGET = 128;
        /// An active message that has yet to be offered to the engine's owner.
        const ACTIVE = 256;
        /// An access that the lane's card may be able to carry out, through the window in `region`.
        const WINDOW = 512;
        /// It joins the list of reported requests when it ends.
        const REPORTED = 1024;
        /// The two together: it joins the list of woken requests when it ends, and is then taken as usual.
        const WAKES = Self::DETACHED.bits() | Self::REPORTED.bits();
        /// A pipeline that ends with `Done`.
        const WATCHED = 2048;
        /// Its offer is of the second half.
        const LEADS = 4096;
        /// It counts towards what is held for its peer until it ends.
        const CHARGED = 8192;
        /// A send that was announced only for want of credit.
        const STARVED = 16384;
        /// A send that its receiver may take before the receive.
        const EARLY = 32768;
        /// A request of [`Engine::flush`](super::Engine::flush) or [`Engine::fence`](super::Engine::fence).
        const FLUSH = 1 << 16;
        const FENCE = 1 << 17;
        /// A send whose protocol has been measured, and is at place `slot` of [`Protocol::ALL`](crate::proto::Protocol::ALL).
        const MEASURED = 1 << 18;
        /// A send whose packets are written with stores that bypass the cache.
        const STREAMED = 1 << 19;
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Request {
    pub stage: Stage,
    /// `Held`: the stage that it goes on in.
    pub resumes: Stage,
    pub marks: Marks,
    pub end: End,
    /// `Asking`: what to send. Its key is in `ticket` and `tag`, and its update in `slot`, `part` and `remote`.
    pub verb: Verb,
    /// The flags of the `Announce` that came, or of the `Done` that is to go.
    pub flags: Flags,
    pub peer: Peer,
    pub context: Context,
    pub tag: u64,
    pub length: u64,
    /// A message's place among those of its sender, from 1. It is 0 in a receive that has matched none.
    pub arrival: u64,
    /// A send's data is kept here too, and only ever read.
    pub buffer: ReceiveBuffer,
    /// Eager or `Watching`: the bytes that have arrived. `Writing`: where the offered part starts.
    pub offset: u64,
    /// `Writing`: the length of the offered part. A matched receive: the room in its buffer. An active
    /// message that is on offer: how many completions had been reported before it.
    pub part: u64,
    /// The peer's request for the same message.
    pub remote: Handle,
    pub region: Region,
    pub ticket: u32,
    pub slot: u32,
    pub stashed: Stashed,
    /// Its owner's name for it, once it is `REPORTED`.
    pub word: usize,
}

impl Request {
    #[inline]
    pub fn completion(&self) -> Completion {
        let Request { end, peer, tag, length, part: kept, .. } = *self;
        Completion { end, peer, tag, length, kept }
    }

    /// The flags and the argument of the `Done` for a message that this receive has had.
    pub fn verdict(&self) -> (Flags, u32) {
        match self.end {
            End::Truncated => (Flags::REFUSED, Refusal::TOO_LONG.0.into()),
            _ => (Flags::empty(), 0),
        }
    }

    /// Settles whether the message fits, and cuts the buffer to what will be written.
    #[inline]
    pub fn fit(&mut self) {
        let fits = self.length <= self.buffer.len() as u64;
        self.end = if fits { End::Done } else { End::Truncated };
        self.part = self.buffer.len() as u64;
        if fits {
            self.buffer = self.buffer.first(self.length as usize);
        }
    }
}
