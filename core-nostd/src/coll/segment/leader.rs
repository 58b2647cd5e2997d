//! A node's leader in a collective by levels, which takes turns at its node's rounds and at messages to the other leaders.

use super::run::signature;
use super::{Run, TeamSegment};
use crate::coll::{self, Algorithm, Call, Failure, Verdict};
use crate::engine::{Engine, Fabric};
use crate::table::Storage;

impl Run {
    /// As [`Run::advance`], for a rank that also follows the schedule of `leaders`, with `messages`. A failure on either
    /// side is passed to the other, so it reaches this node and the others.
    #[inline(never)]
    pub fn lead<F: Fabric, S: Storage>(
        &mut self,
        (leaders, messages): (&Algorithm, &mut coll::Run),
        segment: &mut TeamSegment,
        engine: &mut Engine<F, S>,
        call: &Call<'_>,
    ) -> Option<Result<(), Failure>> {
        // Calls of different lengths may have stripes of the same.
        let network = &Call { algorithm: leaders, digest: signature(call), ..*call };
        loop {
            let outcome = messages.advance(engine, network);
            self.failure = self.failure.or(messages.failure());
            let (until, mut rounds) = (messages.awaited_rounds(), Ok(()));
            if !self.has_ended && (until.is_some() || self.failure.is_some()) {
                rounds =
                    self.advance_until::<true, _, _>(segment, engine, call, until.unwrap_or(0))?;
            }
            if until.is_none() {
                return outcome;
            }
            messages.take_back(rounds.map(|()| Verdict::Fit));
        }
    }
}
