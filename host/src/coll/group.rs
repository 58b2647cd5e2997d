//! What a team's collectives share, and may go on using after the team is dropped.

use super::{TaskId, explain};
use crate::Result;
use crate::offload::Offload;
use crate::sys::mapping::Mapping;
use crate::transport::{WorkerContext, route};
use sinew_core::coll::segment::{Geometry, TeamSegment};
use sinew_core::coll::select::{Choice, Layout, Query, Tune, Tuning};
use sinew_core::coll::{Nodes, Provider};
use sinew_core::config::{self, Level};
use sinew_core::{Context, Peer};
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

/// How many recent choices are remembered.
const REMEMBERED: usize = 64;

pub(crate) struct Group {
    pub rank: u32,
    /// The peer of each rank. It is empty in the world.
    pub members: Rc<[Peer]>,
    pub context: Context,
    /// The next call's number.
    sequence: Cell<u32>,
    layout: Layout,
    nodes: Vec<u32>,
    /// Set while the team is made: its team segment, or why it has none.
    pub segment: OnceCell<Result<RefCell<MappedSegment>, String>>,
    /// The same of `mcast` and of `mlx5`, if any call would go to them.
    offloads: [OnceCell<Result<RefCell<Offload>, String>>; 2],
    choices: [Cell<Option<(Query, Choice)>>; REMEMBERED],
    is_retired: Cell<bool>,
    /// Whether every rank's profile chooses alike. If not, all do without.
    shares_profile: bool,
    /// What stands in for `SINEW_COLL_TUNE` while it is measured.
    trial: RefCell<String>,
    /// The collective that making this team, or one from it, waits for.
    pub setup_step: Cell<Option<TaskId>>,
    /// Whether ranks may differ on the signedness of the integers that they reduce.
    pub mixes_signs: Cell<bool>,
    pub checks: bool,
    pub traces: bool,
}

/// A team segment, and the queue of this rank's calls for it.
pub(crate) struct MappedSegment {
    pub segment: TeamSegment,
    pub turns: Turns,
    _memory: Mapping,
}

/// Lets a rank's calls use something one at a time, in order.
#[derive(Default)]
pub(crate) struct Turns {
    next_ticket: u64,
    pub serving: u64,
}

impl Turns {
    #[inline]
    pub fn take_ticket(&mut self) -> u64 {
        let next = self.next_ticket + 1;
        std::mem::replace(&mut self.next_ticket, next)
    }
}

impl MappedSegment {
    /// # Safety
    /// `memory` must be the team's new team segment, of that geometry.
    pub unsafe fn new(
        memory: Mapping,
        geometry: Geometry,
        rank: u32,
        oversubscribed: bool,
    ) -> Self {
        // SAFETY: the caller's contract, and the mapping is kept with the team segment.
        let segment = unsafe { TeamSegment::new(memory.base(), geometry, rank, oversubscribed) };
        MappedSegment { segment, turns: Turns::default(), _memory: memory }
    }
}

impl Group {
    pub fn new(
        context: &WorkerContext,
        rank: u32,
        size: u32,
        members: Rc<[Peer]>,
        id: Context,
    ) -> Group {
        let peers =
            || (0..size).map(|rank| members.get(rank as usize).copied().unwrap_or(Peer(rank)));
        let mut numbers = HashMap::new();
        let mut number = |peer| {
            let next = numbers.len() as u32;
            *numbers.entry(route::neighbourhood(context, peer)).or_insert(next)
        };
        let mut nodes: Vec<u32> = peers().map(&mut number).collect();
        nodes.resize(Nodes::table_length(size), 0);
        Nodes::arrange(&mut nodes);
        let mut layout = Layout::new(size, numbers.len() as u32);
        layout.oversubscribed =
            peers().any(|peer| context.address_table().oversubscribed()[peer.index()]);
        layout.pulls_faster =
            peers().all(|peer| context.address_table().get(peer).header.pulls_faster != 0);
        layout.has_cards =
            peers().all(|peer| context.address_table().get(peer).header.card.lanes != 0);
        // On rings and sockets alike, a send takes a good part of a message's whole time.
        layout.breadth = 4;
        let trace = context.settings.level(&config::COLL_TRACE);
        let profile = |peer| context.address_table().get(peer).header.profile;
        let other = peers().position(|peer| profile(peer) != profile(context.me));
        if let Some(other) = other.filter(|_| rank == 0) {
            context.log.info(format_args!("ranks 0 and {other} of a team of {size} have different profiles, so its collectives use none"));
        }
        Group {
            shares_profile: other.is_none(),
            trial: RefCell::default(),
            nodes,
            rank,
            members,
            context: id,
            // Wrapping around is then ordinary.
            sequence: Cell::new(u32::MAX - 7),
            layout,
            segment: OnceCell::new(),
            offloads: Default::default(),
            choices: [const { Cell::new(None) }; REMEMBERED],
            is_retired: Cell::new(false),
            setup_step: Cell::new(None),
            mixes_signs: Cell::new(false),
            checks: context.settings.is_on(&config::COLL_CHECK),
            traces: trace > Level::Info || (trace == Level::Info && rank == 0),
        }
    }

    #[inline]
    pub fn size(&self) -> u32 {
        self.layout.ranks
    }

    pub fn layout(&self) -> Layout {
        let mut layout = self.layout;
        layout.segment = self.shared_segment().and(Geometry::new(layout.ranks));
        [layout.has_mcast, layout.has_mlx5] =
            [Provider::Mcast, Provider::Mlx5].map(|provider| self.offload(provider).is_some());
        layout
    }

    /// The settings, and what the profile has for a team of this layout.
    pub fn tuning<'a>(&self, context: &'a WorkerContext, layout: &Layout) -> Tuning<'a> {
        let (mut tuning, alike) =
            (context.settings.tuning(), context.settings.profile.alike(layout));
        tuning.measured =
            alike.filter(|_| self.shares_profile).map_or("", |alike| &alike.collectives);
        tuning
    }

    pub fn set_trial(&self, entries: &str) {
        self.trial.replace(entries.into());
        self.forget_choices();
    }

    fn forget_choices(&self) {
        self.choices.iter().for_each(|entry| entry.set(None));
    }

    /// The place of a provider that offloads.
    pub fn offloads(&self, provider: Provider) -> &OnceCell<Result<RefCell<Offload>, String>> {
        &self.offloads[usize::from(provider == Provider::Mlx5)]
    }

    #[inline]
    pub fn offload(&self, provider: Provider) -> Option<&RefCell<Offload>> {
        provider.offloads().then(|| self.offloads(provider).get()?.as_ref().ok())?
    }

    /// Why the team does without a provider, if it does.
    pub fn lack(&self, provider: Provider) -> &str {
        match provider {
            Provider::Shm => self.segment.get().and_then(|segment| segment.as_ref().err()).map_or(
                "it is not set up for calls that may start in any order, nor among many new teams",
                String::as_str,
            ),
            _ => (self.offloads(provider).get().and_then(|offload| offload.as_ref().err()))
                .map_or("it is not set up, as no call would go to it", String::as_str),
        }
    }

    #[inline]
    pub fn shared_segment(&self) -> Option<&RefCell<MappedSegment>> {
        self.segment.get()?.as_ref().ok()
    }

    #[inline]
    pub fn nodes(&self) -> Nodes<'_> {
        Nodes::new(&self.nodes)
    }

    #[inline]
    pub fn next_sequence(&self) -> u32 {
        self.sequence.replace(self.sequence.get().wrapping_add(1))
    }

    /// The number that the next call will take.
    pub fn sequence(&self) -> u32 {
        self.sequence.get()
    }

    /// Gives the next call this number. It may take the one after it too.
    pub fn set_sequence(&self, sequence: u32) {
        self.sequence.set(sequence);
    }

    #[inline]
    pub fn choose(&self, context: &WorkerContext, query: &Query) -> Result<Choice> {
        let mixed =
            (query.bytes ^ (query.collective as u64) << 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let entry = &self.choices[(mixed >> (64 - REMEMBERED.ilog2())) as usize];
        match entry.get() {
            Some((known, choice)) if known == *query => Ok(choice),
            _ => self
                .choose_anew(context, query)
                .inspect(|&choice| entry.set(Some((*query, choice)))),
        }
    }

    /// Refuses every later call: its ranks have stopped at different ones.
    pub fn retire(&self) {
        self.is_retired.set(true);
        self.forget_choices();
    }

    pub fn check_in_use(&self) -> Result<()> {
        let refusal = || {
            crate::Error::Argument(
                "this team has lost a rank and been shrunk; use the team that `shrink` gave".into(),
            )
        };
        if self.is_retired.get() { Err(refusal()) } else { Ok(()) }
    }

    #[cold]
    fn choose_anew(&self, context: &WorkerContext, query: &Query) -> Result<Choice> {
        self.check_in_use()?;
        let trial = self.trial.borrow();
        let mut tuning = self.tuning(context, &self.layout);
        if !trial.is_empty() {
            tuning.all = Tune::parse(&trial, Provider::ALL).unwrap_or_default();
        }
        tuning
            .choose(&self.layout(), query)
            .ok_or_else(|| explain::unsupported(context, self, query))
    }

    /// For Sinew's own traffic, which no setting can rule out.
    pub fn choose_for_setup(&self, query: &Query) -> Choice {
        let choice = Tuning::default().choose(&self.layout, query);
        choice
            .filter(|choice| choice.algorithm.provider() == Provider::P2p)
            .expect("untuned, p2p takes any call")
    }
}
