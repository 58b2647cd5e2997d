//! Finds out whether a network delivers multicast.
//!
//! In each round every leader listens, and once all do, the first two send on every group. The probe has
//! succeeded for a leader when it has heard another on each.

use super::{Limits, Medium, NOWHERE};
use crate::Nanos;
use crate::memory::Segment;
use crate::wire::Label;

/// One leader's part. Between rounds, [end](Medium::end) the medium's call.
#[derive(Debug)]
pub struct Probe {
    label: Label,
    share: u32,
    groups: u32,
    /// A bit for each group on which nobody else has been heard.
    silent: u64,
}

impl Probe {
    /// How long to listen in each round. A switch may take a while to learn of a new member.
    pub fn rounds() -> impl Iterator<Item = Nanos> {
        (0..14).map(|round| Nanos::millis(1 << round.min(5)))
    }

    /// For the leader of `node`, in a team of `ranks`.
    pub fn new(key: u64, node: u32, ranks: u32, limits: Limits) -> Probe {
        let groups = limits.groups(ranks).min(super::MAX_GROUPS);
        let (label, share) = (Label::new(!key, 0).of(node, 0), limits.depth / groups);
        Probe { label, share, groups, silent: u64::MAX >> (64 - groups) }
    }

    /// Begins a round.
    pub fn listen(&self, medium: &mut dyn Medium) {
        // SAFETY: no memory is lent.
        unsafe {
            medium.begin(None);
            for slot in 0..self.groups * self.share {
                medium.post(slot / self.share, slot, NOWHERE);
            }
        }
    }

    /// Sends, if this leader is one of the first two. `filler` should be as long as a packet's payload, so
    /// that a link which is too narrow for those is found out.
    ///
    /// # Safety
    /// `filler` must outlive the round.
    pub unsafe fn call(&self, medium: &mut dyn Medium, filler: &[u8]) {
        let payload = Segment { base: filler.as_ptr().cast_mut(), length: filler.len() };
        for group in (0..self.groups).filter(|_| self.label.sender < 2) {
            // SAFETY: the caller's contract.
            while !unsafe { medium.send(group, &self.label, payload) } && medium.failure().is_none()
            {
                medium.flush();
            }
        }
        medium.flush();
    }

    /// Takes what has come, and returns whether another leader has been heard on every group.
    pub fn hear(&mut self, medium: &mut dyn Medium) -> bool {
        for group in 0..self.groups {
            while let Some(packet) = medium.poll(group) {
                if self.label.find(packet).is_some_and(|label| label.sender != self.label.sender) {
                    self.silent &= !(1 << group);
                }
            }
        }
        self.silent == 0
    }
}
