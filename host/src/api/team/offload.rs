//! Sets the `mcast` and `mlx5` providers up for a new team, if any call would go to them.

use super::Team;
use super::setup::{Attempt, attempt, pause};
use crate::coll::Plan;
use crate::offload::alltoall::{self, Aggregator, Card, Writer};
use crate::offload::multicast::{self, Joined, MulticastEndpoint};
use crate::offload::{Means, Offload};
use crate::transport::Lanes;
use crate::{Error, Op, Result, sys};
use sinew_core::access::{Grant, Key, Rights};
use sinew_core::coll::{Collective, Leaders, Provider};
use sinew_core::mcast::Probe;
use sinew_core::route::Lane;
use sinew_core::{Nanos, config};
use std::cell::RefCell;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The number of nodes from which a queue pair for each costs too much.
const DC_FROM: u32 = 128;

impl Team {
    pub(super) async fn set_up_offloads(&self) -> Result<()> {
        let (group, layout) = (&self.0.group, self.0.group.layout());
        if layout.nodes == 1 {
            return Ok(());
        }
        let peers = Vec::from_iter(self.leaders().filter_map(|rank| self.peer_of(rank)));
        let leaders =
            Leaders { peers: &peers, node: group.nodes().of(self.0.rank), breadth: layout.breadth };
        let context = self.driver().engine.fabric().context.clone();
        let tuning = group.tuning(&context, &layout);
        for provider in [Provider::Mcast, Provider::Mlx5]
            .into_iter()
            .filter(|&provider| tuning.would_use(provider, &layout, Collective::ALL))
        {
            let means = match provider {
                Provider::Mcast => self.set_up_multicast(leaders).await?.map(Means::Multicast),
                _ => self.set_up_alltoall(leaders).await?.map(Means::Alltoall),
            };
            let offload = means.map(|means| RefCell::new(Offload::new(leaders, means)));
            group
                .offloads(provider)
                .get_or_init(|| offload.inspect_err(|why| self.regret(provider, why)));
        }
        Ok(())
    }

    fn leaders(&self) -> impl Iterator<Item = usize> {
        let nodes = self.0.group.nodes();
        (0..nodes.count()).map(move |node| nodes.members(node)[0] as usize)
    }

    fn is_leader(&self, leaders: Leaders<'_>) -> bool {
        self.peer_of(self.rank()) == Some(leaders.peers[leaders.node as usize])
    }

    /// What each leader gives, by node.
    async fn gather_from_leaders<T: FromBytes + IntoBytes + Immutable + Copy + 'static>(
        &self,
        ours: Option<T>,
    ) -> Result<Vec<T>> {
        let mut all = vec![T::new_zeroed(); self.size()];
        all[self.rank()] = ours.unwrap_or(T::new_zeroed());
        self.for_setup(&Plan::allgather(), &mut all).await?;
        Ok(self.leaders().map(|rank| all[rank]).collect())
    }

    async fn set_up_multicast(&self, leaders: Leaders<'_>) -> Attempt<MulticastEndpoint> {
        let context = self.driver().engine.fabric().context.clone();
        let layout = self.0.group.layout();
        let tuning = self.0.group.tuning(&context, &layout);
        let (mut options, has_cards) = (tuning.mcast, layout.has_cards);
        if !tuning.would_use(Provider::Mcast, &layout, &[Collective::Allgather]) {
            options.concurrency = 1;
        }
        let mut key =
            [sys::random().unwrap_or_else(|_| sys::machine::digest(&[sys::now().0.as_bytes()]))];
        // Unlike a bcast, this has every leader hear from another, and so learn which interface leads there.
        self.for_setup(&Plan::allreduce(Op::BitXor), &mut key).await?;
        let ([key], groups) = (key, options.limits(1, u32::MAX).groups(self.0.size));
        // Where nobody has asked for multicast, a network that has failed once is not tried again.
        let open = || match self.driver().engine.fabric() {
            Lanes { is_deaf: true, .. } if options.wanted.is_none() => {
                Err("has found for an earlier team that multicast is not delivered".into())
            }
            lanes => multicast::open(lanes, leaders.peers, has_cards, key, groups),
        };
        // It is declared before the network, which may still be sending it if this future is dropped.
        let mut filler = Vec::new();
        let network = self.is_leader(leaders).then(open).transpose();

        // The highest complement is that of the least.
        let mut words = network.iter().flatten().next().map_or([0; 4], |network| {
            let (packet, depth) = network.medium.capacity();
            [!packet as u64, !u64::from(depth), !network.kind, network.kind]
        });
        let mut network = attempt!(self.agree(network, &mut words).await);
        if !words[2] != words[3] {
            return Ok(Err("its nodes would multicast on different kinds of network; choose with SINEW_MCAST_NET_DEVICE".into()));
        }
        let limits = options.limits((!words[0] as usize).min(u16::MAX.into()), !words[1] as u32);
        network.iter_mut().for_each(|network| network.medium.settle(limits));
        let probe = Probe::new(key, leaders.node, self.0.size, limits);
        filler.resize(limits.packet, 0);
        let leader = network.as_mut().map(|network| (&mut *network.medium, &*network.place));
        attempt!(self.try_multicast(leader, probe, &filler).await);

        let nothing = Grant { length: 0, rights: Rights::READ };
        // SAFETY: it has no bytes.
        let register = |_| unsafe {
            self.driver().engine.register(std::ptr::dangling_mut(), nothing, key.rotate_left(32))
        };
        let region = network
            .as_ref()
            .map(register)
            .transpose()
            .map_err(|_| Error::out_of_memory().to_string());
        let ours = region.clone().ok().flatten();
        let undo = || ours.into_iter().for_each(|key| self.driver().engine.deregister(key));
        attempt!(
            self.agree(region, &mut []).await.inspect(|agreed| _ = agreed.is_err().then(undo))
        );
        let regions = self.gather_from_leaders(ours.map(Key::to_bytes)).await?;
        let patience = Nanos::micros(
            context.settings.count(&config::MCAST_PATIENCE_US).unwrap_or(1000).into(),
        );
        let mut multicast_endpoint =
            MulticastEndpoint::new(network, options, limits, key, patience);
        let keys: Result<_, _> = regions.iter().map(|bytes| Key::from_bytes(bytes)).collect();
        multicast_endpoint.regions = keys.map_err(|_| {
            Error::Mismatch("a rank has sent a multicast key that is not one".into())
        })?;
        Ok(Ok(multicast_endpoint))
    }

    async fn try_multicast(
        &self,
        mut leader: Option<(&mut (dyn Joined + 'static), &str)>,
        mut probe: Probe,
        filler: &[u8],
    ) -> Attempt<()> {
        let mut verdict = Ok(());
        for patience in Probe::rounds() {
            leader.iter_mut().for_each(|(medium, _)| probe.listen(*medium));
            self.for_setup(&Plan::barrier(), &mut []).await?;
            let mut heard = Ok(());
            if let Some((medium, place)) = &mut leader {
                // SAFETY: the round is ended below.
                unsafe { probe.call(*medium, filler) };
                let deadline = sys::now() + patience;
                while !(medium.flush() & probe.hear(*medium)) && sys::now() < deadline {
                    pause().await;
                }
                let silence = || {
                    format!(
                        "hears no multicast on {place}; check the switch and any firewall, or set SINEW_MCAST=n"
                    )
                };
                heard = medium
                    .trouble()
                    .or_else(|| (!probe.hear(*medium)).then(silence))
                    .map_or(Ok(()), Err);
            }
            let agreed = self.agree(heard, &mut []).await;
            leader.iter_mut().for_each(|(medium, _)| medium.end());
            verdict = agreed?;
            if verdict.is_ok() {
                return Ok(verdict);
            }
        }
        self.driver().engine.fabric_mut().is_deaf = true;
        Ok(verdict)
    }

    async fn set_up_alltoall(&self, leaders: Leaders<'_>) -> Attempt<Aggregator> {
        let (context, nodes) =
            (self.driver().engine.fabric().context.clone(), self.0.group.nodes());
        let memory = self.share("sinew-alltoall", alltoall::room(nodes, leaders.node)).await?;
        let memory = attempt!(self.agree(memory, &mut []).await);
        let wants_dc = nodes.count()
            >= context.settings.count(&config::MLX5_DC_THRESHOLD).unwrap_or(DC_FROM)
            || leaders.peers.iter().any(|peer| {
                self.driver().engine.fabric().routes[peer.index()] == Some(Lane::DcMlx5)
            });
        // SAFETY: it is declared after the memory here, and before it in the aggregator.
        let open = || unsafe {
            Writer::new(
                &context.settings,
                &memory,
                leaders.node,
                nodes.members(leaders.node).len(),
                wants_dc,
            )
        };
        let mut writer =
            attempt!(self.agree(self.is_leader(leaders).then(open).transpose(), &mut []).await);

        let cards: Vec<Card> =
            self.gather_from_leaders(writer.as_ref().map(|writer| writer.card)).await?;
        let ours = attempt!(
            self.agree(writer.as_mut().map(|writer| writer.prepare(&cards)).transpose(), &mut [])
                .await
        );
        let mut numbers = vec![0; self.size()];
        self.leaders()
            .zip(ours.into_iter().flatten())
            .for_each(|(rank, number)| numbers[rank] = number);
        self.for_setup(&Plan::alltoall(), &mut numbers).await?;
        let theirs = Vec::from_iter(self.leaders().map(|rank| numbers[rank]));
        attempt!(
            self.agree(writer.as_mut().map(|writer| writer.connect(&theirs)).transpose(), &mut [])
                .await
        );
        Ok(Ok(Aggregator::new(memory, writer)))
    }
}
