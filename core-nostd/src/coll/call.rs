//! One rank's part in one collective: its memory, and the ways that it can fail.

use super::kernel::SIGNATURE_BITS;
use super::{Algorithm, Area, Kernel, Shape, Span};
use crate::engine::Fault;
use crate::memory::{self, ReceiveBuffer, SendBuffer};
use crate::{Context, Peer};

/// The bits of a tag that hold the call's sequence number. The rest are a failure, or else four
/// zeros and then the call's signature.
pub(super) const SEQUENCE: u64 = (1 << 28) - 1;

/// Marks a culprit that is not in the team, and is named by its peer. Only a revocation names one,
/// and only in a job whose ranks all number their peers alike.
const OUTSIDER: u32 = 1 << 31;

const COLLECTIVE_BITS: u32 = 5;
static_assertions::const_assert!(super::Collective::ALL.len() <= 1 << COLLECTIVE_BITS);

/// Why a collective failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    /// A peer that this rank depends on, directly or not, was lost.
    #[error("peer {0} {1}")]
    Lost(Peer, Fault),
    /// What this peer sent does not fit its receiver's call.
    #[error("peer {0} made a different call")]
    Mismatch(Peer),
    /// This peer's tables were full, or its buffers too small for the schedule.
    #[error("peer {0} had no room for the call")]
    NoRoom(Peer),
    /// This peer's own reduction function failed.
    #[error("the reduction function of peer {0} failed")]
    Function(Peer),
    /// This peer gave the call up.
    #[error("peer {0} abandoned the call")]
    Abandoned(Peer),
}

/// The memory of a call. Each buffer must be contiguous.
#[derive(Clone, Copy, Debug, Default)]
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
pub struct Call<'a> {
    /// The same on every rank.
    pub algorithm: &'a Algorithm,
    /// What is asked.
    pub shape: Shape<'a>,
    /// They are in use until the run has ended.
    pub buffers: Buffers,
    /// The reduction, where there is one.
    pub kernel: Option<Kernel>,
    /// The peer of each rank. If it is empty, each rank is the peer of that number.
    pub members: &'a [Peer],
    /// The members of the whole team, if only a part of it makes this call.
    pub whole_team: Option<&'a [Peer]>,
    /// Used by this team's collectives and nothing else.
    pub context: Context,
    /// Tells this call from the team's others that are in flight.
    pub sequence: u32,
    /// Whether a block whose length only its two ends know may have more room than data.
    pub takes_short: bool,
    /// More that all ranks must agree on, where the lengths of their messages would not show a difference.
    pub digest: u32,
}

/// The barrier of a team of one.
impl Default for Call<'_> {
    fn default() -> Self {
        let barrier = super::Collective::Barrier;
        let (algorithm, shape) = (&barrier.algorithms()[0], Shape::new(barrier, 0, 1, 0, 1));
        let (buffers, kernel, members, whole_team, context, sequence) = Default::default();
        Call {
            algorithm,
            shape,
            buffers,
            kernel,
            members,
            whole_team,
            context,
            sequence,
            takes_short: false,
            digest: 0,
        }
    }
}

impl Call<'_> {
    /// The peer of a rank.
    #[inline]
    pub fn peer(&self, rank: u32) -> Peer {
        self.members.get(rank as usize).copied().unwrap_or(Peer(rank))
    }

    /// What all ranks must agree on, apart from lengths: the collective, its root, and the operation
    /// and type of a reduction. Data that is only moved may have any type.
    #[inline]
    pub(super) fn signature(&self) -> u32 {
        let kind = self.shape.root << COLLECTIVE_BITS | self.shape.collective as u32;
        kind << SIGNATURE_BITS | self.kernel.as_ref().map_or(0, |kernel| kernel.signature)
    }

    /// The tag of its messages.
    #[inline]
    pub(super) fn tag(&self) -> u64 {
        u64::from(self.signature() ^ self.digest) << 32 | u64::from(self.sequence) & SEQUENCE
    }

    /// This rank's own peer.
    #[inline]
    pub fn me(&self) -> Peer {
        self.peer(self.shape.rank)
    }

    /// A failure as other ranks are told it, in a word whose [`SEQUENCE`] bits are clear. Each rank may
    /// number its peers in its own way, so a member is named by its rank in the team.
    #[cold]
    pub(super) fn encode(&self, failure: Failure) -> u64 {
        let (peer, code) = match failure {
            Failure::Mismatch(peer) => (peer, 1),
            Failure::NoRoom(peer) => (peer, 2),
            Failure::Function(peer) => (peer, 3),
            Failure::Abandoned(peer) => (peer, 4),
            Failure::Lost(peer, fault) => (peer, 5 + fault as u64),
        };
        let rank = self.whole_team.unwrap_or(self.members).iter().position(|&it| it == peer);
        u64::from(rank.map_or(OUTSIDER | peer.0, |rank| rank as u32)) << 32 | code << 28
    }

    /// The failure in a word from [`Call::encode`], if it holds one.
    #[cold]
    pub(super) fn decode(&self, word: u64) -> Option<Failure> {
        let (team, culprit) = (self.whole_team.unwrap_or(self.members), (word >> 32) as u32);
        let peer = team.get(culprit as usize).copied().unwrap_or(Peer(culprit & !OUTSIDER));
        Some(match word as u32 >> 28 {
            0 => return None,
            1 => Failure::Mismatch(peer),
            2 => Failure::NoRoom(peer),
            3 => Failure::Function(peer),
            4 => Failure::Abandoned(peer),
            code => Failure::Lost(peer, *Fault::ALL.get(code as usize - 5)?),
        })
    }

    /// The address of `span`, if it lies in one of the buffers.
    #[inline]
    pub(super) fn locate(&self, span: Span, writing: bool) -> Option<*mut u8> {
        let buffer = match span.area {
            _ if span.length == 0 => return Some(core::ptr::dangling_mut()),
            Area::Input if !writing => self.buffers.input,
            Area::Output => self.buffers.output.as_source(),
            Area::Scratch => self.buffers.scratch.as_source(),
            _ => return None,
        };
        let inside = span.offset <= buffer.len() && span.length <= buffer.len() - span.offset;
        buffer.contiguous().filter(|_| inside).map(|base| base.wrapping_add(span.offset))
    }

    /// Ends an average, whose schedule has left the sum.
    #[inline]
    pub(super) fn conclude(&self) {
        if let Some(divide) = self.kernel.and_then(|kernel| kernel.divide)
            && let Some((result, ranks)) = self.shape.reduced()
            && let Some(sums) = self.locate(result, true)
        {
            // SAFETY: they lie in the output.
            unsafe { divide(sums, result.length, ranks) };
        }
    }
}

/// What both executors do alike with the memory that they have found.
pub(super) trait Local {
    /// The address of `span`, valid for its length. `None` skips the action.
    fn locate(&mut self, span: Span, writing: bool) -> Option<*mut u8>;

    /// Fails the run, with this rank as the culprit.
    fn fail_here(&mut self, failure: fn(Peer) -> Failure);

    #[inline(always)]
    fn copy_spans(&mut self, from: Span, to: Span) {
        if let Some(source) = self.locate(from, false)
            && let Some(target) = self.locate(to, true)
            && source != target
        {
            // SAFETY: `locate` vouches for both.
            unsafe { memory::copy(source, target, from.length.min(to.length)) };
        }
    }

    #[inline(always)]
    fn reduce_spans(&mut self, kernel: &Option<Kernel>, left: Span, right: Span, to: Span) {
        let length = to.length.min(left.length).min(right.length);
        if let Some(left) = self.locate(left, false)
            && let Some(right) = self.locate(right, false)
            && let Some(to) = self.locate(to, true)
            // SAFETY: `locate` vouches for all three.
            && !kernel.is_some_and(|kernel| unsafe { kernel.apply(left, right, to, length) })
        {
            self.fail_here(Failure::Function);
        }
    }
}
