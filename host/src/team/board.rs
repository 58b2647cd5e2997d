//! Gives a new team its board. If any rank cannot map it, all go without.

use super::Team;
use crate::coll::{Plan, SharedBoard};
use crate::sys::mapping::{self, Mapping};
use crate::{Error, Op, Result};
use rustix::io::Errno;
use sinew_core::coll::Provider;
use sinew_core::coll::board::{Geometry, MAX_RANKS};
use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;

impl Team {
    pub(super) fn set_up_board(&self) -> Result<()> {
        let layout = self.0.group.layout();
        let allowed = self.driver().site().settings.tuning().providers.allows(Provider::Shm);
        let board = match Geometry::new(layout.ranks) {
            _ if layout.ranks == 1 => Err("a team of one has nothing to share".into()),
            _ if layout.nodes > 1 => {
                Err(format!("the team's ranks are in {} groups that share no memory", layout.nodes))
            }
            None => Err(format!("the team has more than {MAX_RANKS} ranks")),
            Some(_) if !allowed => Err("it is not allowed".into()),
            Some(geometry) => self.share_board(geometry, layout.crowded)?.map(RefCell::new),
        };
        self.0.group.board.get_or_init(|| board);
        Ok(())
    }

    fn share_board(
        &self,
        geometry: Geometry,
        crowded: bool,
    ) -> Result<Result<SharedBoard, String>> {
        let made = (self.rank() == 0).then(|| self.hand_out(geometry));
        self.for_setup(&Plan::fanout(0), &mut [])?;
        let leader = self.peer(0)?;
        let file = made.unwrap_or_else(|| self.driver().engine.fabric_mut().shm.take_board(leader));
        let memory = file.and_then(|file| Mapping::new(file, 0, geometry.size()));
        // SAFETY: it is the file that rank 0 has just made for this team.
        let board = memory
            .map(|memory| unsafe { SharedBoard::new(memory, geometry, self.0.rank, crowded) });

        // The lowest rank that failed gives the highest word, and is the one to name.
        let code = |error: &io::Error| {
            Errno::from_io_error(error).unwrap_or(Errno::INVAL).raw_os_error() as u32
        };
        let failure = board
            .as_ref()
            .err()
            .map_or(0, |error| u64::from(!self.0.rank) << 32 | u64::from(code(error)));
        let mut worst = [failure, u64::from(!self.driver().engine.fabric().shm.is_light())];
        self.for_setup(&Plan::allreduce(Op::Max), &mut worst)?;
        let (0, Ok(mut shared)) = (worst[0], board) else {
            let error = Error::system(
                "map the team's shared memory",
                io::Error::from_raw_os_error(worst[0] as i32),
            );
            let story = format!("rank {} {error}", !(worst[0] >> 32) as u32);
            if self.rank() == 0 {
                self.driver().site().log.warn(format_args!(
                    "a team of {} does without the shm provider: {story}",
                    self.size()
                ));
            }
            return Ok(Err(story));
        };
        if worst[1] == 0 {
            shared.board.go_light();
        }
        Ok(Ok(shared))
    }

    fn hand_out(&self, geometry: Geometry) -> io::Result<OwnedFd> {
        let file = mapping::create("sinew-board", geometry.size() as u64)?;
        self.others()
            .try_for_each(|peer| self.driver().engine.fabric_mut().shm.give_board(peer, &file))?;
        Ok(file)
    }
}
