//! Lends a team its [`TeamClass`]es, the clock, and the words in which its ranks agree.

use super::Group;
use super::group::Chosen;
use crate::transport::WorkerContext;
use crate::{Result, sys};
use sinew_base::Measurement;
use sinew_core::coll::Collective;
use sinew_core::measure::{CLASSES, TeamCall, TeamClass, class_of};
use sinew_core::select::{Choice, Query};

/// Each class that has been called, at its `place`.
pub(super) type Classes = Vec<Option<Box<TeamClass>>>;

#[inline]
fn place(query: &Query) -> usize {
    query.collective as usize * CLASSES + class_of(query.bytes)
}

fn name(collective: Collective, way: u8) -> String {
    collective.way(way).map_or("p2p".into(), |algorithm| format!("shm {}", algorithm.name()))
}

impl Group {
    /// The choice for the team's next call.
    #[inline]
    pub(super) fn choose(&self, context: &WorkerContext, query: &Query) -> Result<Choice> {
        let usual = self.look_up(context, query, None)?;
        let number = self.calls.replace(self.calls.get() + 1);
        if usual.ways == 0 { Ok(usual.choice) } else { self.measure(context, query, number, usual) }
    }

    #[inline(never)]
    fn measure(
        &self,
        context: &WorkerContext,
        query: &Query,
        number: u64,
        usual: Chosen,
    ) -> Result<Choice> {
        let Some(mapped) = self.segment().map(|it| it.borrow()) else { return Ok(usual.choice) };
        let (bytes, ranks) = (query.bytes, self.members.len() as u32);
        let rank = self.rank.abs_diff(query.collective.leader(ranks));
        let call = TeamCall { number, bytes, usual: usual.way, allowed: usual.ways, rank, ranks };
        let shared = mapped.decision(query.collective, bytes);
        let mut classes = self.classes.borrow_mut();
        if classes.is_empty() {
            classes.resize(Collective::ALL.len() * CLASSES, None);
        }
        let way = classes[place(query)].get_or_insert_default().choose(shared, call, sys::now);
        Ok(if way == usual.way { usual } else { self.look_up(context, query, Some(way))? }.choice)
    }

    /// The choice that a call would get, apart from any trial that this rank knows of.
    pub fn kept(&self, context: &WorkerContext, query: &Query) -> Result<Choice> {
        let ways = self.look_up(context, query, None)?.ways;
        let way =
            self.classes.borrow().get(place(query)).and_then(|class| kept(class.as_ref()?, ways));
        Ok(self.look_up(context, query, way)?.choice)
    }

    /// Whether the team measures such calls.
    pub fn is_measured(&self, context: &WorkerContext, query: &Query) -> bool {
        self.look_up(context, query, None).is_ok_and(|usual| usual.ways != 0)
    }

    /// The measurements behind a call's choice, once there has been any change.
    pub(super) fn grounds(&self, context: &WorkerContext, query: &Query) -> Option<String> {
        let classes = self.classes.borrow();
        let class =
            classes.get(place(query))?.as_ref().filter(|_| self.is_measured(context, query))?;
        let way = class.way(u8::MAX)?;
        let trial =
            if class.learner().is_some_and(|it| it.best() != way) { "a trial, " } else { "" };
        Some(format!("{trial}{}", measurement(place(query), class)?))
    }

    /// Every class that has been timed.
    pub fn measurements(&self) -> Vec<Measurement> {
        let classes = self.classes.borrow();
        classes.iter().enumerate().filter_map(|(at, it)| measurement(at, it.as_ref()?)).collect()
    }
}

fn kept(class: &TeamClass, ways: u8) -> Option<u8> {
    class.learner().map(|it| it.best()).filter(|way| ways >> way & 1 == 1).or(class.way(ways))
}

fn measurement(place: usize, class: &TeamClass) -> Option<Measurement> {
    let collective = Collective::ALL[place / CLASSES];
    let times = class.learner().map(|it| Measurement::times(it, |way| name(collective, way)));
    let (traffic, chosen) = (collective.name().into(), name(collective, kept(class, u8::MAX)?));
    let leader = if collective.is_scan() { "the last rank" } else { "rank 0" };
    Some(Measurement { traffic, class: place % CLASSES, chosen, times: times.ok_or(leader.into()) })
}
