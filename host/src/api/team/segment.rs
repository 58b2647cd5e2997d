//! Gives a new team its team segment. If any rank cannot map it, all go without.

use super::Team;
use super::setup::Attempt;
use crate::Result;
use crate::coll::MappedSegment;
use sinew_core::coll::Provider;
use sinew_core::coll::segment::{Geometry, MAX_RANKS};
use std::cell::RefCell;

impl Team {
    pub(super) async fn set_up_segment(&self) -> Result<()> {
        let layout = self.0.group.layout();
        let allowed = self.driver().context().settings.tuning().providers.allows(Provider::Shm);
        let segment = match Geometry::new(layout.ranks) {
            _ if layout.ranks == 1 => Err("a team of one has nothing to share".into()),
            _ if layout.nodes > 1 => {
                Err(format!("the team's ranks are in {} groups that share no memory", layout.nodes))
            }
            None => Err(format!("the team has more than {MAX_RANKS} ranks")),
            Some(_) if !allowed => Err("it is not allowed".into()),
            Some(geometry) => {
                self.share_segment(geometry, layout.oversubscribed).await?.map(RefCell::new)
            }
        };
        self.0.group.segment.get_or_init(|| segment);
        Ok(())
    }

    async fn share_segment(
        &self,
        geometry: Geometry,
        oversubscribed: bool,
    ) -> Attempt<MappedSegment> {
        let memory = self.share("sinew-board", geometry.size()).await?;
        // SAFETY: it is the file that rank 0 has just made for this team.
        let segment = memory.map(|memory| unsafe {
            MappedSegment::new(memory, geometry, self.0.rank, oversubscribed)
        });
        let mut is_heavy = [u64::from(!self.driver().engine.fabric().shm.is_light())];
        let mut segment = self
            .agree(segment, &mut is_heavy)
            .await?
            .inspect_err(|why| self.regret(Provider::Shm, why));
        segment.iter_mut().filter(|_| is_heavy == [0]).for_each(|shared| shared.segment.go_light());
        Ok(segment)
    }
}
