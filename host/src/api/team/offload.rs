//! Sets the `mcast` and `mlx5` providers up for a new team, if any call would go to them.

use super::Team;
use crate::Result;
use crate::runtime::Engine;
use crate::sys::mapping::Mapping;
use crate::transport::Lanes;
use sinew_core::coll::{Collective, Provider};
use sinew_rdma::offload::{self, Attempt, Setup};
use std::cell::RefCell;

impl Team {
    pub(super) async fn set_up_offloads(&self) -> Result<()> {
        let (group, layout) = (&self.0.group, self.0.group.layout());
        let context = &self.driver().engine.fabric().context.clone();
        let (history, tuning) = (&self.driver().offloads.clone(), &group.tuning(context, &layout));
        let (team, rank, members, nodes) =
            (&NewTeam(self), group.rank, &*group.members, group.nodes());
        let setup = Setup { team, context, history, rank, members, nodes, layout, tuning };
        for provider in [Provider::Mcast, Provider::Mlx5] {
            if layout.nodes > 1 && tuning.would_use(provider, &layout, Collective::ALL) {
                let offload =
                    setup.run(provider).await?.inspect_err(|why| self.regret(provider, why));
                group.offloads(provider).get_or_init(|| offload.map(RefCell::new));
            }
        }
        Ok(())
    }
}

struct NewTeam<'a>(&'a Team);

impl offload::Team for NewTeam<'_> {
    type Fabric = Lanes;

    fn with_engine<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> T {
        work(&mut self.0.driver().engine)
    }

    async fn agree<T>(&self, ours: Result<T, String>, words: &mut [u64]) -> Attempt<T> {
        self.0.agree(ours, words).await
    }

    async fn share(&self, name: &str, size: usize) -> Attempt<Mapping> {
        self.0.share(name, size).await
    }
}
