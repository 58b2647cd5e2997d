//! Teams that another rank has begun to shrink. Whatever waits in one fails, so that this rank comes too.

use super::Driver;
use crate::data;
use sinew_core::coll::Failure;
use sinew_core::engine::{Fault, Mode};
use sinew_core::memory::ReceiveBuffer;
use sinew_core::tag::Pattern;
use sinew_core::wire::{ActiveTag, Recall};
use sinew_core::{Context, Peer};
use zerocopy::{FromBytes, IntoBytes};

/// A rank that never answers them keeps this many.
const KEPT: usize = 1024;

/// A team's context, and the loss that it has had.
pub(super) type Recalled = (Context, (Peer, Fault));

impl Driver {
    /// Recalls a team here, and at its other members.
    pub fn recall(
        &mut self,
        context: Context,
        (lost, fault): (Peer, Fault),
        others: impl Iterator<Item = Peer>,
    ) {
        let recall = Recall {
            context: u64::from(context.0).into(),
            loss: Failure::Lost(lost, fault).to_tag().into(),
        };
        self.take_recall(self.engine.me(), recall.as_bytes());
        for peer in others {
            let _ = data::copy_of(recall.as_bytes()).map(|bytes| {
                self.send_copy(peer, Context::ACTIVE, ActiveTag::RECALL, bytes, Mode::Standard)
            });
        }
    }

    /// Returns whether it is one.
    #[cold]
    pub(super) fn take_recall(&mut self, from: Peer, bytes: &[u8]) -> bool {
        let Ok(Recall { context, loss }) = Recall::read_from_bytes(bytes) else { return false };
        let (Ok(context), Some(Failure::Lost(lost, fault))) =
            (u32::try_from(context.get()).map(Context), Failure::from_tag(loss.get()))
        else {
            return false;
        };
        let is_sound = self.site().is_rank(from)
            && self.site().is_rank(lost)
            && context.0 < super::contexts::SHRINK.0;
        if is_sound && self.recalled(context).is_none() {
            (self.recalls.len() == KEPT).then(|| self.recalls.remove(0));
            self.recalls.push((context, (lost, fault)));
        }
        is_sound
    }

    /// The loss for which a team has been recalled, if it has.
    pub fn recalled(&self, context: Context) -> Option<(Peer, Fault)> {
        self.recalls.iter().find(|recall| recall.0 == context).map(|recall| recall.1)
    }

    pub fn end_recall(&mut self, context: Context) {
        self.recalls.retain(|recall| recall.0 != context);
    }

    /// Returns whether any operation has been failed.
    pub(super) fn enforce_recalls(&mut self) -> bool {
        self.recalls.iter().fold(false, |any, &(context, (lost, fault))| {
            self.tasks.fail_all(Context(context.0 + 1), Failure::Lost(lost, fault));
            any | (self.engine.fail_receives(lost, fault, |pattern| pattern.context() == context)
                > 0)
        })
    }

    /// Throws away the messages that wait in a context, which gives their senders their credit back.
    pub fn discard_all(&mut self, context: Context) {
        let anything = Pattern::new(context, None, 0, 0);
        while self.engine.probe(&anything).is_some()
            && let Ok(receive) = self.engine.receive(anything, ReceiveBuffer::EMPTY)
        {
            self.engine.detach(receive);
        }
    }
}
