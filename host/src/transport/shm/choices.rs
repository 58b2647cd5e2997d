//! Lends each pair its [`PairChoices`], the clock, and the words in which its leader gives advice.

use super::Shm;
use crate::sys;
use sinew_base::Measurement;
use sinew_core::measure::{CLASSES, class_of, sizes_of};
use sinew_core::memory::{Kind, SendBuffer};
use sinew_core::proto::{Pace, Pair, PairChoices, Protocol};
use sinew_core::{Bytes, Peer};

impl Shm {
    /// `true` on just one side of a pair.
    pub fn leads(&self, peer: Peer) -> bool {
        match self.context.is_rank(peer) {
            true => self.context.me < peer,
            false => self.context.entry(peer).is_some_and(|entry| entry.leads()),
        }
    }

    /// See [`Fabric::choose`](sinew_core::engine::Fabric::choose).
    #[inline]
    pub fn choose(&mut self, to: Peer, data: &SendBuffer, pace: Pace) -> Option<Protocol> {
        if self.neighbours.get(to.index())?.outbound.as_ref()?.choices.is_none() {
            self.start_measuring(to);
        }
        let (kind, inbound) = (self.kind_for(to, data), self.inbound.get(self.place(to)));
        let outbound = self.neighbours[to.index()].outbound.as_deref_mut()?;
        let (choices, leads) = outbound.choices.as_deref_mut()?;
        let control = if *leads {
            Some(outbound.writer.control())
        } else {
            inbound.map(|it| it.reader.control())
        };
        let (table, advice) = (&self.tables.neighbour[kind], control.map(|it| &*it.advice));
        let changes = choices.learner(kind, data.len()).changes();
        let protocol =
            choices.choose(Pair { table, kind, advice, leads: *leads }, data.len(), pace, sys::now);
        if choices.learner(kind, data.len()).changes() != changes {
            self.log_change(to, kind, class_of(data.len() as u64));
        }
        Some(protocol)
    }

    #[cold]
    fn start_measuring(&mut self, to: Peer) {
        let choices = Box::new((PairChoices::default(), self.leads(to)));
        if let Some(outbound) = &mut self.neighbours[to.index()].outbound {
            outbound.choices = Some(choices);
        }
    }

    #[cold]
    fn log_change(&self, to: Peer, kind: Kind, class: usize) {
        let Some(found) = self.measurement(to, kind, class) else { return };
        let (Measurement { traffic, chosen, .. }, last) = (&found, Bytes(sizes_of(class).1));
        self.context.log.debug(format_args!("{traffic}, up to {last}: now {chosen}, {found}"));
    }

    fn choices(&self, to: Peer) -> Option<&PairChoices> {
        let choices = match &self.neighbours.get(to.index())?.outbound {
            Some(outbound) => &outbound.choices,
            None => &self.queue_to(to)?.choices,
        };
        Some(&choices.as_ref()?.0)
    }

    /// The protocol that measurements have given `data`, if any have.
    pub fn measured(&self, to: Peer, data: &SendBuffer) -> Option<Protocol> {
        let kept = self.choices(to)?.protocol(self.kind_for(to, data), data.len());
        kept.filter(|_| self.table_for(to, data).is_measured(data.len()))
    }

    fn measurement(&self, to: Peer, kind: Kind, class: usize) -> Option<Measurement> {
        let (choices, bytes) = (self.choices(to)?, sizes_of(class).0 as usize);
        let (chosen, name) = (choices.protocol(kind, bytes)?.name().into(), self.context.name(to));
        let memory = if kind == Kind::Shared { " from a Buffer" } else { "" };
        let traffic = format!("messages to {name}{memory}");
        let protocol = |way: u8| Protocol::ALL[way as usize].name().into();
        let times = match choices.is_following(kind, bytes) {
            true => Err(name),
            false => Ok(Measurement::times(choices.learner(kind, bytes), protocol)),
        };
        Some(Measurement { traffic, class, chosen, times })
    }

    /// Every class that has been sent to any neighbour.
    pub fn measurements(&self) -> Vec<Measurement> {
        let pairs = self.peers().flat_map(|to| Kind::ALL.map(|kind| (to, kind)));
        let of_pair =
            |(to, kind)| (0..CLASSES).filter_map(move |it| self.measurement(to, kind, it));
        pairs.flat_map(of_pair).collect()
    }
}
