//! Words for what a stalled operation waits for, and for the messages that nearly match it.

use crate::engine::{Engine, Fabric, Waiting};
use crate::table::Storage;
use crate::tag::{Envelope, Pattern};
use crate::{Context, Peer};
use core::fmt::{Display, Formatter, Result};

/// How many near misses are listed.
const LISTED: usize = 5;

/// Where an MPI keeps the parts of its envelope in a 64-bit tag. Each is a mask.
#[derive(Clone, Copy, PartialEq)]
pub struct TagLayout {
    /// The sender's rank in the communicator.
    pub rank: u64,
    /// The communicator's id.
    pub communicator: u64,
    /// The program's tag.
    pub tag: u64,
    /// Bits that are set only in the MPI's own messages.
    pub internal: u64,
}

impl TagLayout {
    /// Describes a message or a receive, which looks at the bits of `mask`.
    fn write(self, f: &mut Formatter<'_>, (tag, mask): (u64, u64)) -> Result {
        let part = |bits: u64| (mask & bits != 0).then(|| (tag & bits) >> bits.trailing_zeros());
        match part(self.rank) {
            Some(rank) => write!(f, "from rank {rank}")?,
            None => write!(f, "from any rank")?,
        }
        write!(f, " of communicator {} ", part(self.communicator).unwrap_or(0))?;
        match part(self.tag) {
            _ if tag & self.internal != 0 => write!(f, "inside a call of the MPI's"),
            Some(tag) => write!(f, "with tag {tag}"),
            None => write!(f, "with any tag"),
        }
    }

    /// Whether a message misses a receive in just one part of the envelope.
    fn is_near(self, message: u64, (tag, mask): (u64, u64)) -> bool {
        let parts = [self.rank, self.communicator, self.tag | self.internal];
        parts.iter().filter(|&&bits| (message ^ tag) & mask & bits != 0).count() == 1
    }
}

/// Displays what is awaited. `name` gives the names of peers.
pub struct StallReport<'a, F, S: Storage, N> {
    pub engine: &'a Engine<F, S>,
    pub waiting: Waiting,
    pub layout: Option<TagLayout>,
    pub name: &'a dyn Fn(Peer) -> N,
}

impl<F: Fabric, S: Storage, N: Display> Display for StallReport<'_, F, S, N> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let name = self.name;
        match (self.waiting, self.layout) {
            (Waiting::Message(pattern), layout) => {
                let layout = layout.filter(|_| pattern.context() == Context::ENDPOINT);
                self.write_receive(f, pattern, layout)?;
                self.write_near_misses(f, pattern, layout)
            }
            (Waiting::Receive(peer, tag), Some(layout)) => {
                write!(f, "{} to receive the message ", name(peer))?;
                layout.write(f, (tag, u64::MAX))
            }
            (Waiting::Receive(peer, tag), None) => {
                write!(f, "{} to receive the message with tag {tag}", name(peer))
            }
            (Waiting::Room(peer), _) => {
                write!(f, "room on the lane to {}, which takes nothing in", name(peer))
            }
            (Waiting::Answer(peer), _) => {
                write!(f, "data or an answer from {}, which must be making progress", name(peer))
            }
        }
    }
}

impl<F: Fabric, S: Storage, N: Display> StallReport<'_, F, S, N> {
    fn write_receive(&self, f: &mut Formatter, of: Pattern, layout: Option<TagLayout>) -> Result {
        f.write_str(match of.context() {
            Context::STREAM => "bytes of a stream ",
            Context::PAYLOAD | Context::ACTIVE => "an active message ",
            _ => "a message ",
        })?;
        match (layout, of.source()) {
            (Some(layout), _) => return layout.write(f, of.tag()),
            (None, Some(peer)) => write!(f, "from {}", (self.name)(peer))?,
            (None, None) => write!(f, "from anyone")?,
        }
        match of.tag() {
            _ if of.context() > Context::ENDPOINT => Ok(()),
            (_, 0) => write!(f, " with any tag"),
            (tag, u64::MAX) => write!(f, " with tag {tag}"),
            (tag, mask) => write!(f, " with tag {tag:#x} under mask {mask:#x}"),
        }
    }

    fn write_near_misses(&self, f: &mut Formatter, of: Pattern, mpi: Option<TagLayout>) -> Result {
        let is_near = |&(Envelope { context, tag, .. }, _): &(Envelope, u64)| match mpi {
            Some(layout) => context == Context::ENDPOINT && layout.is_near(tag, of.tag()),
            // The odd contexts are those of collectives.
            None => context.0.is_multiple_of(2) && context <= Context::ENDPOINT,
        };
        let near = || self.engine.near_misses(of).filter(is_near);
        match near().count() {
            0 => write!(f, ". No unexpected message nearly matches")?,
            count => write!(f, ". Unexpected messages that nearly match ({count})")?,
        }
        for (place, (miss, length)) in near().take(LISTED).enumerate() {
            write!(f, "{} {length} bytes ", if place == 0 { ':' } else { ';' })?;
            match mpi {
                Some(layout) => layout.write(f, (miss.tag, u64::MAX))?,
                None => write!(f, "from {} with tag {}", (self.name)(miss.source), miss.tag)?,
            }
            if miss.context != of.context() {
                write!(f, ", on another team or an endpoint")?;
            }
        }
        Ok(())
    }
}
