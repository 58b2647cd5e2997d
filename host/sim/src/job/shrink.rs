//! A shrink after the death of rank 0, which is the root of its tree. All messages of a round arrive together.

use super::{Cost, Job, Tally};
use crate::memory::Metered;
use sinew_core::Context;
use sinew_core::coll::agreement::{AgreementId, Message, Outcome};
use sinew_core::coll::{Agreement, Revocation};

const ID: AgreementId = AgreementId { team: Context(0), number: 0 };

impl Job {
    /// From when rank 1 finds the death until the survivors have their team: a revocation and an agreement in the old
    /// team, and the same in the new one. The new team's set-up, which comes between, is left out.
    pub fn shrink(&self) -> Result<Cost, String> {
        let mut tally = Tally::new(self.ranks);
        agree(&mut tally, self.ranks, &[0], 0)?;
        agree(&mut tally, self.ranks - 1, &[], 1)?;
        Ok(tally.cost())
    }
}

/// The team's ranks are the job's from `first` up. With a loss one rank begins, and else all do.
fn agree(tally: &mut Tally, size: u32, dead: &[u32], first: u32) -> Result<(), String> {
    let mut ranks = Vec::from_iter((0..size).map(|_| None::<Agreement<Metered>>));
    let beginners = if dead.is_empty() { 0..size } else { 1..2 };
    // A revocation has no bytes here.
    let mut arrivals = Vec::from_iter(beginners.map(|rank| (rank, rank, None::<Vec<u8>>)));
    while !arrivals.is_empty() {
        let (mut next, round) = (Vec::new(), tally.1 + 1);
        for (from, me, bytes) in arrivals {
            let mut send = |to: u32, bytes: Option<Vec<u8>>| {
                let length = bytes.as_ref().map_or(size_of::<Revocation>(), Vec::len);
                tally.count(first + me, first + to, length, round);
                next.extend((!dead.contains(&to)).then_some((me, to, bytes)));
            };
            let agreement = match &mut ranks[me as usize] {
                Some(_) if bytes.is_none() => continue,
                Some(agreement) => agreement,
                place => {
                    let mut targets =
                        Vec::from_iter(Revocation::targets(me, size, |it| dead.contains(&it)));
                    targets.dedup();
                    targets.into_iter().for_each(|to| send(to, None));
                    let agreement = place.insert(Agreement::new(ID, me, size, 0, false));
                    dead.iter()
                        .try_for_each(|&rank| agreement.lose(rank))
                        .map_err(|it| it.to_string())?;
                    agreement
                }
            };
            if let Some(Ok(message)) = bytes.as_deref().map(Message::parse) {
                agreement.hear(from, &message).map_err(|it| it.to_string())?;
            }
            let mut bytes = Vec::new();
            while let Ok(Some(to)) = agreement.poll(&mut bytes) {
                send(to, Some(std::mem::take(&mut bytes)));
            }
        }
        arrivals = next;
    }
    let has_agreed =
        |it: &&Agreement<_>| it.outcome() == Some(Outcome::Decided) && it.absent() == dead;
    let agreed = ranks.iter().flatten().filter(has_agreed).count();
    if agreed + dead.len() == size as usize {
        Ok(())
    } else {
        Err("the survivors do not agree".into())
    }
}
