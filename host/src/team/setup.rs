//! What the ranks of a new team do together to set a provider up. If any cannot, all go without.

use super::Team;
use crate::coll::Plan;
use crate::sys::mapping::{self, Mapping};
use crate::{Error, Op, Result};
use sinew_core::coll::Provider;

/// The longest story of a failure that is passed round.
const STORY: usize = 512;

/// What a provider needs, or why the team does without it.
pub(super) type Attempt<T> = Result<Result<T, String>>;

/// Leaves a function that returns an [`Attempt`] if this one has failed in either way.
macro_rules! attempt {
    ($attempt:expr) => {
        match $attempt? {
            Ok(value) => value,
            Err(why) => return Ok(Err(why)),
        }
    };
}

pub(super) use attempt;

impl Team {
    /// Gives every rank the failure of the lowest that has one, and leaves the highest of each word.
    pub(super) fn agree<T, const N: usize>(
        &self,
        ours: Result<T, String>,
        words: &mut [u64; N],
    ) -> Attempt<T> {
        let mut all =
            [&[if ours.is_err() { !u64::from(self.0.rank) } else { 0 }], &words[..]].concat();
        self.for_setup(&Plan::allreduce(Op::Max), &mut all)?;
        words.copy_from_slice(&all[1..]);
        if all[0] == 0 {
            return Ok(ours);
        }
        let (culprit, mut story) = (!all[0] as usize, ours.err().unwrap_or_default().into_bytes());
        story.resize(STORY, b' ');
        self.for_setup(&Plan::bcast(culprit), &mut story)?;
        Ok(Err(format!("rank {culprit} {}", String::from_utf8_lossy(&story).trim_end())))
    }

    /// Has the first rank of this node make `size` bytes, which all its ranks map.
    pub(super) fn share(&self, name: &str, size: usize) -> Attempt<Mapping> {
        let nodes = self.0.group.nodes();
        let members = Vec::from_iter(
            nodes
                .members(nodes.of(self.0.rank))
                .iter()
                .filter_map(|&rank| self.peer_of(rank as usize)),
        );
        let hand_out = || {
            let file = mapping::afford(size).and_then(|()| mapping::create(name, size as u64))?;
            members[1..].iter().try_for_each(|&peer| {
                self.driver().engine.fabric_mut().shm.give_board(peer, &file)
            })?;
            Ok(file)
        };
        let made = (self.peer_of(self.rank()) == Some(members[0])).then(hand_out);
        self.for_setup(
            &if nodes.count() == 1 { Plan::fanout(0) } else { Plan::barrier() },
            &mut [],
        )?;
        let file =
            made.unwrap_or_else(|| self.driver().engine.fabric_mut().shm.take_board(members[0]));
        let memory = file.and_then(|file| Mapping::new(file, 0, size));
        Ok(memory.map_err(|error| Error::system("map the team's shared memory", error).to_string()))
    }

    /// Says once for the team that it does without a provider.
    pub(super) fn regret(&self, provider: Provider, why: &str) {
        if self.rank() == 0 {
            let (size, name) = (self.size(), provider.name());
            self.driver()
                .site()
                .log
                .warn(format_args!("a team of {size} does without the {name} provider: {why}"));
        }
    }
}
