//! What the ranks of a new team do together to set a provider up. If any cannot, all go without.
//!
//! Set-up is written as futures, so that libucc can run it in the background. They use no waker:
//! one that is pending waits for its group's `setup_step`, or else for a little time to pass.

use super::Team;
use crate::coll::{Engine, MappedSegment, Order, Plan, TaskId};
use crate::memory::Plain;
use crate::sys::mapping::{self, Mapping};
use crate::transport::Transports;
use crate::{Error, Result};
use sinew_core::Peer;
use sinew_core::coll::segment::{Geometry, MAX_RANKS};
use sinew_core::coll::{Collective, Op, Provider};
use sinew_core::engine::Fault;
use sinew_rdma::offload::{self, Attempt, Setup, Team as _};
use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

/// The longest reason for a failure that is passed round.
const REASON: usize = 512;
/// How long a rank that blocks sleeps while set-up waits for time to pass.
const PAUSE: Duration = Duration::from_micros(100);
/// A rank passes a file to fewer than this many others at a time.
const RADIX: usize = 16;

/// A file, and an offset in it.
type Passed = (Arc<OwnedFd>, u64);

/// A collective on a future's buffer, which is abandoned if that future is dropped.
struct Step<'a>(&'a Team, TaskId);

impl Drop for Step<'_> {
    fn drop(&mut self) {
        let Step(team, id) = *self;
        team.group().setup_step.set(None);
        let driver = &mut *team.driver();
        if driver.tasks.holds(id) {
            driver.abandon_collectives(&[id]);
        }
    }
}

impl Team {
    /// Adds the providers other than `p2p`, before any of the user's collectives. Every member must call it.
    pub(crate) async fn set_up(&self) -> Result<()> {
        let layout = self.0.group.layout();
        let allowed = self.driver().context.settings.tuning().providers.allows(Provider::Shm);
        let segment = match Geometry::new(layout.fullest) {
            _ if layout.ranks == 1 => Err("a team of one has nothing to share".into()),
            _ if layout.fullest == 1 => Err("no two of the team's ranks share memory".into()),
            None => Err(format!("the team has more than {MAX_RANKS} ranks on one node")),
            _ if !allowed => Err("it is not allowed".into()),
            Some(geometry) => self.map_segments(geometry).await?,
        };
        self.0.group.segment.get_or_init(|| segment.map(RefCell::new));
        self.set_up_offloads().await
    }

    /// Sets the `mcast` and `mlx5` providers up, if any call would go to them.
    pub(crate) async fn set_up_offloads(&self) -> Result<()> {
        let (group, layout) = (&self.0.group, self.0.group.layout());
        let context = &self.driver().context.clone();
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

    /// Gives each node a team segment. The fullest has this geometry.
    async fn map_segments(&self, fullest: Geometry) -> Attempt<MappedSegment> {
        let (group, pool) = (&self.0.group, self.driver().tasks.segments.clone());
        let (team, place) = (NewTeam(self), group.nodes().place(self.0.rank));
        let neighbours = team.neighbours();
        let geometry = fullest.for_node_of(neighbours.len() as u32);
        let oversubscribed =
            group.layout().oversubscribed || self.driver().context.is_oversubscribed();
        let mut owned = None;
        let take = || {
            let has_ended =
                |peer| matches!(self.driver().engine.fault(peer), Some(Fault::Died | Fault::Left));
            let extent = owned.insert(pool.take(geometry, has_ended)?);
            Ok((extent.file.clone(), extent.offset))
        };
        let mapped = team.pass_down(take).await?.and_then(|(file, offset)| {
            // SAFETY: the node's first rank has just taken that range for this team.
            unsafe { pool.join((&file, offset), (geometry, place, oversubscribed)) }
        });
        let is_heavy = !self.driver().engine.fabric().shm.light;
        let mut any = [is_heavy, pool.is_crowded()].map(u64::from);
        let mut mapped = team.agree(mapped.map_err(unmapped), &mut any).await?;
        match &mut mapped {
            Ok(mapped) => {
                mapped.light = any[0] == 0;
                mapped.confirm(owned.map(|extent| (extent, neighbours)));
                group.geometry.set(Some(if any[1] == 0 { fullest } else { fullest.narrowed() }));
            }
            Err(why) => {
                // No rank touches it after it has had its say.
                if let Some(extent) = &mut owned {
                    extent.is_kept = false;
                }
                self.regret(Provider::Shm, why);
            }
        }
        Ok(mapped)
    }

    /// A collective of Sinew's own, which works whatever the settings.
    pub(crate) async fn for_setup<T: Plain>(
        &self,
        plan: &Plan<'_, T>,
        data: &mut [T],
    ) -> Result<()> {
        // SAFETY: it is borrowed until the collective has ended, or `Step` has abandoned it. No
        // future of set-up is leaked while it borrows from outside itself.
        let id =
            unsafe { self.start(Order { is_setup: true, ..Order::new(&plan.0, None, data) })? };
        let _step = Step(self, id);
        self.group().setup_step.set(Some(id));
        let has_ended = || !self.driver().tasks.is_running(id);
        std::future::poll_fn(|_| if has_ended() { Poll::Ready(()) } else { Poll::Pending }).await;
        self.driver().finish_collective(id)
    }

    /// Runs a future of this team's set-up to its end.
    pub(super) fn block_on<T>(&self, setup: impl Future<Output = T>) -> T {
        let (mut setup, context) = (std::pin::pin!(setup), &mut Context::from_waker(Waker::noop()));
        loop {
            match (setup.as_mut().poll(context), self.group().setup_step.get()) {
                (Poll::Ready(value), _) => return value,
                (Poll::Pending, Some(id)) => self.driver().await_collective(id),
                (Poll::Pending, None) => std::thread::sleep(PAUSE),
            }
        }
    }

    /// Says once for the team that it does without a provider.
    fn regret(&self, provider: Provider, why: &str) {
        if self.rank() == 0 {
            let (size, name) = (self.size(), provider.name());
            let warning = format!("a team of {size} does without the {name} provider: {why}");
            self.driver().context.log.warn(warning);
        }
    }
}

/// The steps that every provider's set-up is made of.
struct NewTeam<'a>(&'a Team);

impl offload::Team for NewTeam<'_> {
    type Fabric = Transports;

    fn with_engine<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> T {
        work(&mut self.0.driver().engine)
    }

    async fn agree<T>(&self, ours: Result<T, String>, words: &mut [u64]) -> Attempt<T> {
        let NewTeam(team) = self;
        let mut all =
            [&[if ours.is_err() { !u64::from(team.0.rank) } else { 0 }], &words[..]].concat();
        team.for_setup(&Plan::allreduce(Op::Max), &mut all).await?;
        words.copy_from_slice(&all[1..]);
        if all[0] == 0 {
            return Ok(ours);
        }
        let (culprit, mut reason) = (!all[0] as usize, ours.err().unwrap_or_default().into_bytes());
        reason.resize(REASON, b' ');
        team.for_setup(&Plan::bcast(culprit), &mut reason).await?;
        Ok(Err(format!("rank {culprit} {}", String::from_utf8_lossy(&reason).trim_end())))
    }

    async fn share(&self, name: &str, size: usize) -> Attempt<Mapping> {
        let make = || {
            mapping::afford(size)?;
            Ok((mapping::create(name, size as u64)?.into(), 0))
        };
        let file = self.pass_down(make).await?;
        Ok(file.and_then(|(file, offset)| Mapping::new(file, offset, size)).map_err(unmapped))
    }
}

fn unmapped(error: io::Error) -> String {
    Error::system("map the team's shared memory", error).to_string()
}

impl NewTeam<'_> {
    /// The team's ranks on this node.
    fn neighbours(&self) -> Vec<Peer> {
        let (team, nodes) = (self.0, self.0.group().nodes());
        nodes
            .members(nodes.of(team.0.rank))
            .iter()
            .map(|&rank| team.0.members[rank as usize])
            .collect()
    }

    /// Has the first rank of each node `make` a file and an offset, which go down a tree to the node's others.
    async fn pass_down(
        &self,
        make: impl FnOnce() -> io::Result<Passed>,
    ) -> Result<io::Result<Passed>> {
        let (team, nodes, neighbours) = (self.0, self.0.group().nodes(), self.neighbours());
        // Several teams may be made at once, and the same on all their ranks tells their files apart.
        let label = u64::from(team.0.context.0) << 32 | u64::from(team.0.group.sequence.get());
        let place = nodes.place(team.0.rank) as usize;
        let mut passed = if place == 0 { make() } else { Err(io::ErrorKind::NotFound.into()) };
        // In each turn the first so many ranks have it.
        for holders in
            (0..).map(|turn| RADIX.pow(turn)).take_while(|&it| it < nodes.fullest() as usize)
        {
            if place < holders {
                let mut takers = neighbours.iter().skip(place).step_by(holders).take(RADIX).skip(1);
                passed = passed.and_then(|(file, offset)| {
                    let give =
                        |&peer| team.driver().lanes().shm.give_segment(peer, label, &file, offset);
                    takers.try_for_each(give).map(|()| (file, offset))
                });
            }
            let is_one_giver = nodes.count() == 1 && holders == 1;
            team.for_setup(&if is_one_giver { Plan::fanout(0) } else { Plan::barrier() }, &mut [])
                .await?;
            if (holders..RADIX * holders).contains(&place) {
                let taken =
                    team.driver().lanes().shm.take_segment(neighbours[place % holders], label);
                passed = taken.map(|(file, offset)| (file.into(), offset));
            }
        }
        Ok(passed)
    }
}
