//! What a team's collectives share, and may go on using after the team is dropped.

use super::measured::Classes;
use super::placement::Placement;
use super::{Failed, MappedSegment, Placements, TaskId, explain};
use crate::transport::WorkerContext;
use crate::{Error, Result};
use sinew_core::coll::segment::Geometry;
use sinew_core::coll::{Hierarchy, Nodes, Provider};
use sinew_core::config::{self, Tune};
use sinew_core::select::{Choice, Layout, Query, Tuning};
use sinew_core::{Context, Peer};
use sinew_rdma::offload::Offload;
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

/// How many recent choices are remembered.
const REMEMBERED: usize = 64;
/// Half of them: no longer array has a default.
type Choices = [Cell<Option<(Query, Chosen)>>; REMEMBERED / 2];

/// A choice, and if the team measures, its number among the call's ways and a bit for each of those.
#[derive(Clone, Copy)]
pub(super) struct Chosen {
    pub choice: Choice,
    /// The way that was asked for, if not the usual one.
    asked: Option<u8>,
    pub way: u8,
    pub ways: u8,
}

/// What a provider needs, or why the team does without it. It is set as the team is set up.
type Provided<T> = OnceCell<Result<RefCell<T>, String>>;

#[derive(Default)]
pub(crate) struct Group {
    pub rank: u32,
    /// The peer of each rank.
    pub members: Rc<[Peer]>,
    pub context: Context,
    /// The next call's number.
    pub sequence: Cell<u32>,
    placement: Rc<Placement>,
    pub segment: Provided<MappedSegment>,
    /// What the team uses of the segment of its fullest node, once every node has one.
    pub geometry: Cell<Option<Geometry>>,
    offloads: [Provided<Offload>; 2],
    /// The last running task of each provider that takes one call at a time.
    pub queues: [Cell<Option<TaskId>>; Provider::ALL.len()],
    choices: [Choices; 2],
    /// How many of the user's calls it has made, and what it has measured of them.
    pub(super) calls: Cell<u64>,
    pub(super) classes: RefCell<Classes>,
    /// The failures of dropped collectives. Each later collective that succeeds gives one.
    pub unreported: RefCell<VecDeque<Failed>>,
    is_retired: Cell<bool>,
    /// What stands in for `SINEW_COLL_TUNE` while it is measured.
    trial: RefCell<String>,
    /// The collective that making this team, or one from it, waits for.
    pub setup_step: Cell<Option<TaskId>>,
    /// Whether it lets pass what the MPIs do: see [`team`](crate::raw::collectives::team).
    pub is_lenient: Cell<bool>,
    pub checks: bool,
    pub traces: bool,
}

impl Group {
    pub fn new(
        context: &WorkerContext,
        known: &mut Placements,
        rank: u32,
        members: Rc<[Peer]>,
        id: Context,
    ) -> Group {
        let placement = known.of(context, rank, &members);
        let mut group = Group { rank, members, context: id, placement, ..Group::default() };
        // Wrapping around is then ordinary.
        group.sequence.set(u32::MAX - 7);
        group.checks = context.settings.is_on(&config::COLL_CHECK);
        let trace = &context.settings.entry(&config::COLL_TRACE).text;
        group.traces = config::traces(trace, rank) == Some(true);
        group
    }

    pub fn layout(&self) -> Layout {
        let mut layout = self.placement.layout;
        layout.segment = self.geometry.get();
        layout.has_mcast = self.offload(Provider::Mcast).is_some();
        layout.has_mlx5 = self.offload(Provider::Mlx5).is_some();
        layout
    }

    #[inline]
    pub fn nodes(&self) -> Nodes<'_> {
        Nodes::new(&self.placement.nodes)
    }

    /// That of this rank's node.
    #[inline]
    pub fn hierarchy(&self) -> Hierarchy<'_> {
        Hierarchy::new(&self.placement.hierarchy)
    }

    #[inline]
    pub fn segment(&self) -> Option<&RefCell<MappedSegment>> {
        self.segment.get()?.as_ref().ok()
    }

    /// The place of a provider that offloads.
    pub fn offloads(&self, provider: Provider) -> &Provided<Offload> {
        &self.offloads[usize::from(provider == Provider::Mlx5)]
    }

    #[inline]
    pub fn offload(&self, provider: Provider) -> Option<&RefCell<Offload>> {
        provider.offloads().then(|| self.offloads(provider).get()?.as_ref().ok())?
    }

    /// Why the team does without a provider that has to be set up.
    pub fn lack(&self, provider: Provider) -> &str {
        match (provider, self.segment.get(), self.offloads(provider).get()) {
            (Provider::Shm, Some(Err(why)), _) => why,
            (Provider::Shm, ..) => {
                "it is not set up for calls that may start in any order, nor among many new teams"
            }
            (_, _, Some(Err(why))) => why,
            _ => "it is not set up, as no call would go to it",
        }
    }

    #[inline]
    pub fn next_sequence(&self) -> u32 {
        self.sequence.replace(self.sequence.get().wrapping_add(1))
    }

    /// The settings, and what the profile has for a team of this layout.
    pub fn tuning<'a>(&self, context: &'a WorkerContext, layout: &Layout) -> Tuning<'a> {
        let mut tuning = context.settings.tuning();
        let alike =
            context.settings.profile.alike(layout).filter(|_| self.placement.shares_profile);
        tuning.measured = alike.map_or("", |alike| &alike.collectives);
        tuning
    }

    pub fn set_trial(&self, entries: &str) {
        self.trial.replace(entries.into());
        for entry in self.choices.as_flattened() {
            entry.set(None);
        }
    }

    /// Refuses every later call: its ranks have stopped at different ones.
    pub fn retire(&self) {
        self.is_retired.set(true);
        self.set_trial("");
    }

    pub fn check_in_use(&self) -> Result<()> {
        let refusal = "this team has lost a rank and been shrunk; use the team that `shrink` gave";
        if self.is_retired.get() { Err(Error::Argument(refusal.into())) } else { Ok(()) }
    }

    /// The choice for a call in one of its ways, or else the usual one.
    #[inline]
    pub(super) fn look_up(
        &self,
        context: &WorkerContext,
        query: &Query,
        way: Option<u8>,
    ) -> Result<Chosen> {
        let key = query.bytes
            ^ (query.collective as u64) << 32
            ^ way.map_or(0, |way| u64::from(way + 1) << 40);
        let place = key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - REMEMBERED.ilog2());
        let entry = &self.choices.as_flattened()[place as usize];
        if let Some((known, chosen)) = entry.get()
            && known == *query
            && chosen.asked == way
        {
            return Ok(chosen);
        }
        let chosen = self.work_out(context, &self.layout(), query, way)?;
        entry.set(Some((*query, chosen)));
        Ok(chosen)
    }

    /// Fails if no provider could run a call on a team of this layout.
    pub fn check(&self, context: &WorkerContext, layout: &Layout, query: &Query) -> Result<()> {
        self.work_out(context, layout, query, None).map(drop)
    }

    #[cold]
    fn work_out(
        &self,
        context: &WorkerContext,
        layout: &Layout,
        query: &Query,
        asked: Option<u8>,
    ) -> Result<Chosen> {
        self.check_in_use()?;
        let (trial, mut tuning) = (self.trial.borrow(), self.tuning(context, layout));
        if !trial.is_empty() {
            tuning.all = Tune::parse(&trial, Provider::ALL).unwrap_or_default();
        }
        let usual = tuning.choose(layout, query).ok_or_else(|| {
            let reasons = explain::obstacles(context, self, &tuning.candidates(layout, query));
            let (call, advice) =
                (explain::subject(self, query), "Allow p2p, which has every collective");
            Error::Unsupported(format!("no provider may run {call}: {reasons}. {advice}"))
        })?;
        let all = tuning.ways(layout, query).unwrap_or_default();
        let choice = asked.and_then(|way| all[way as usize]).unwrap_or(usual);
        let ways = all.iter().rfold(0, |bits, way| bits << 1 | u8::from(way.is_some()));
        Ok(Chosen { choice, asked, way: choice.algorithm.way_in(query.collective), ways })
    }

    /// For Sinew's own traffic, which no setting can rule out.
    pub fn choose_for_setup(&self, query: &Query) -> Choice {
        Tuning::default()
            .choose(&self.placement.layout, query)
            .expect("untuned, p2p takes any call")
    }
}
