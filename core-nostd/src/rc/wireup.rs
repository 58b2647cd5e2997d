//! How far two peers are in connecting their cards.
//!
//! Each side says hello once, with its queue pair for packets. Credits follow only when that is ready, so neither
//! side sends too soon, whichever began. Reads and writes have a path on each rail, which is opened on first use.

use super::RAILS;
use crate::wire::{Malformed, WireUp};

/// The state of our path for reads and writes on one rail.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum PathState {
    #[default]
    Closed,
    Opening,
    Open,
    Unusable,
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
    /// By rail.
    pub paths: [PathState; RAILS],
}

impl WireUpState {
    /// Takes the peer's next message, unless it is out of turn.
    pub fn accept(&mut self, message: WireUp) -> Result<(), Malformed> {
        let is_asked = |rail: u8| self.paths.get(usize::from(rail)) == Some(&PathState::Opening);
        match (message, self.their_ticket) {
            (WireUp::Hello(_, ticket), None) => self.their_ticket = Some(ticket),
            (WireUp::Hello(..), Some(_)) | (_, None) => return Err(Malformed),
            (WireUp::Opened(rail, _), _) if !is_asked(rail) => return Err(Malformed),
            _ => {}
        }
        Ok(())
    }

    /// Whether a packet with this ticket, which came through `qp`, is the peer's.
    #[inline]
    pub fn is_authentic(&self, ticket: u32, qp: u32) -> bool {
        self.our_ticket == Some(ticket) && self.our_qp.is_none_or(|ours| ours == qp)
    }
}
