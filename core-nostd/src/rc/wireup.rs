//! How far two peers are in connecting their cards, and in leaving a port that has failed.
//!
//! Each side says hello once, with its queue pair for packets. Credits follow only when that is ready, so neither
//! side sends too soon, whichever began. Reads and writes have paths of their own, which are opened on first use.
//!
//! Packets and accesses use each side's first port. If those cannot talk, each side stops posting and says so. The
//! other then has all that it will ever get, and says how much that is. The rest goes over their `ud` connection, which
//! finds [its own route](super::Routes). It also says how far its card had come with their puts, which
//! [`Psns`] counts. So no packet is lost or comes twice, and no write that had landed is done again.

use super::PATHS;
use crate::wire::{Malformed, WireUp};

/// The state of one of our paths for reads and writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum PathState {
    #[default]
    Closed,
    Opening,
    Open,
    Unusable,
}

/// How far one direction of a connection is in leaving the first ports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Failover {
    /// It has not begun.
    #[default]
    None,
    /// The sender posts nothing new, and waits for its accesses to end or fail.
    Stopping,
    /// It has said that it has stopped.
    Stopped,
    /// The receiver has said how far it had come.
    Resumed,
}

/// One side's view of the wire-up with one peer.
#[derive(Debug, Default)]
pub struct WireUpState {
    /// The ticket of our hello, which the peer's packets must show.
    pub our_ticket: Option<u32>,
    /// On RC, the only queue pair that they may come through.
    pub our_qp: Option<u32>,
    /// The ticket of its hello, once that has come.
    pub their_ticket: Option<u32>,
    /// By number.
    pub paths: [PathState; PATHS],
    /// For each, how many answers are still to come that we no longer want.
    unwanted: [u8; PATHS],
    /// Of what we send.
    pub sending: Failover,
    /// Of what the peer sends.
    pub receiving: Failover,
    /// A bit for each of its rails that it has said is down.
    pub their_down: u8,
}

impl WireUpState {
    /// Takes the peer's next message, unless it is out of turn. Returns whether it still calls for anything.
    pub fn accept(&mut self, message: WireUp) -> Result<bool, Malformed> {
        let (has_stopped, has_begun) =
            (self.receiving != Failover::None, self.their_ticket.is_some());
        match message {
            WireUp::PortsDown(rails) => self.their_down = rails,
            WireUp::Stopped if has_stopped => return Err(Malformed),
            WireUp::Stopped => self.receiving = Failover::Stopped,
            WireUp::Resume { .. } if self.sending != Failover::Stopped => return Err(Malformed),
            WireUp::Resume { .. } => self.sending = Failover::Resumed,
            WireUp::Hello(..) if has_begun || has_stopped => return Err(Malformed),
            WireUp::Hello(_, ticket) => {
                self.their_ticket = Some(ticket);
                return Ok(self.sending == Failover::None);
            }
            _ if !has_begun && !has_stopped => return Err(Malformed),
            WireUp::CreditUpdate(_) => return Ok(self.sending == Failover::None),
            WireUp::Opened(path, _) => {
                let unwanted = self.unwanted.get_mut(usize::from(path)).ok_or(Malformed)?;
                if *unwanted > 0 {
                    *unwanted -= 1;
                    return Ok(false);
                } else if self.paths[usize::from(path)] != PathState::Opening {
                    return Err(Malformed);
                }
            }
            WireUp::Open { .. } | WireUp::WantParts(_) | WireUp::Part(..) => {}
        }
        Ok(true)
    }

    /// Gives a path up, whether or not the peer has answered for it.
    pub fn close(&mut self, path: usize, next: PathState) {
        if core::mem::replace(&mut self.paths[path], next) == PathState::Opening {
            self.unwanted[path] = self.unwanted[path].saturating_add(1);
        }
    }

    /// Whether a packet with this ticket, which came through `qp`, is the peer's.
    #[inline]
    pub fn is_authentic(&self, ticket: u32, qp: u32) -> bool {
        self.our_ticket == Some(ticket) && self.our_qp.is_none_or(|ours| ours == qp)
    }
}

/// Counts the 24-bit sequence numbers that an RC queue pair uses. The peer's next then shows which work entries it has
/// carried out, even if their acknowledgements have been lost.
///
/// A DC target keeps no such number for one peer. There each write has a [mark](crate::wire::put_mark) for the peer
/// to count, and takes one number from 0 on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Psns {
    first: u32,
    /// The logarithm of the MTU.
    shift: u8,
    /// How many have been used, and how many of those are known to have been carried out.
    used: u64,
    settled: u64,
}

impl Psns {
    /// For a queue pair that starts at `first`. An MTU is a power of two.
    pub fn new(first: u32, mtu: u16) -> Psns {
        Psns { first, shift: mtu.max(1).ilog2() as u8, used: 0, settled: 0 }
    }

    /// Counts an entry that moves `length` bytes, and returns how many packets there are up to its end.
    #[inline]
    pub fn post(&mut self, length: usize) -> u64 {
        self.count((length.saturating_sub(1) >> self.shift) as u64 + 1)
    }

    /// The same, for an entry that takes so many `numbers`.
    #[inline]
    pub fn count(&mut self, numbers: u64) -> u64 {
        self.used += numbers;
        self.used
    }

    /// The last entries, which took so many `numbers`, will never be carried out.
    pub fn take_back(&mut self, numbers: u64) {
        self.used = self.used.saturating_sub(numbers).max(self.settled);
    }

    /// Every entry so far has completed.
    #[inline]
    pub fn settle(&mut self) {
        self.settled = self.used;
    }

    /// How many packets a peer has carried out that expects `psn` next, unless no peer could.
    pub fn carried_out(&self, psn: u32) -> Option<u64> {
        let next = u64::from(self.first) + self.used;
        let behind = next.wrapping_sub(psn.into()) & 0xff_ffff;
        self.used.checked_sub(behind).filter(|&done| done >= self.settled)
    }
}
