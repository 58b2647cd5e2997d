//! The send queues of one rail, and their completion queue.
//!
//! Work is posted for a flow. On RC each flow has a queue pair. On DC flows borrow initiators.

use super::super::Rail;
use super::super::sender::Sender;
use sinew_base::sys;
use sinew_base::tables::Growing;
use sinew_core::rc::{INITIATORS, Pool};
use sinew_core::wire::Gate;
use sinew_core::{Nanos, Peer};
use sinew_hw::verbs::{
    Access, Completions, Domain, Error, Mode, QpAttributes, QueuePair, Receives, Transport,
};
use sinew_hw::{Completion, Destination, Failure, Operation, Work};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

/// The entries of one send queue.
const DEPTH: u16 = 64;
/// The most open entries of all together. Any may complete, if only as flushed, and must then find room.
const LOAD: u16 = 1536;
/// A halted queue pair is kept this long, so that receives which it had begun come back.
const LINGER: Nanos = Nanos::millis(500);

/// A peer's packets, or its transfers. The two fail apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Flow {
    pub peer: Peer,
    pub transfers: bool,
}

impl Flow {
    fn number(self) -> u32 {
        self.peer.0 << 1 | u32::from(self.transfers)
    }
}

/// What a completion frees: a send buffer, or a piece of a transfer with the buffer that it was staged in.
pub(super) enum Note {
    Packet(u16),
    Piece(u64, Option<u16>),
}

pub(super) enum Route {
    /// The index of an RC queue pair, and the sequence number that it expects first.
    Own(usize, u32),
    Target(Destination),
}

struct Dc {
    pool: Pool<Growing>,
    target: QueuePair,
    key: u64,
}

pub(super) struct Outlet {
    pub rail: Arc<Rail>,
    /// On DC these are the initiators. Each has the flow that it last worked for.
    senders: Vec<Option<(Sender<Note>, Flow)>>,
    by_number: BTreeMap<u32, usize>,
    dc: Option<Dc>,
    halted: VecDeque<(Nanos, QueuePair)>,
    pub completions: Completions,
    load: u16,
}

pub(super) fn random() -> Result<u64, Error> {
    sys::random().map_err(|error| Error {
        step: "draw a random key",
        code: error.raw_os_error().unwrap_or(0),
    })
}

/// An RC packet names only its port, so this is all that keeps others on that port from posing as the peer.
fn random_psn() -> Result<u32, Error> {
    random().map(|bits| bits as u32 & 0xff_ffff)
}

impl Outlet {
    pub fn new(rail: &Arc<Rail>, mode: Mode, receives: u16) -> Result<Outlet, Error> {
        let completions = Completions::new(&rail.device, LOAD + receives, mode)?;
        Ok(Outlet {
            rail: rail.clone(),
            senders: Vec::new(),
            by_number: BTreeMap::new(),
            dc: None,
            halted: VecDeque::new(),
            completions,
            load: 0,
        })
    }

    /// Makes the target and the initiators.
    pub fn start_dc(&mut self, receives: &Receives) -> Result<(), Error> {
        let key = random()?;
        let mut target =
            QueuePair::new(&self.completions, Transport::Target(key), 0, Some(receives))?;
        target.start(&QpAttributes { rights: Access::all(), ..self.rail.own_link() })?;
        self.dc = Some(Dc { pool: Pool::default(), target, key });
        self.senders.resize_with(INITIATORS, || None);
        (0..INITIATORS).try_for_each(|index| self.make_initiator(index))
    }

    fn make_initiator(&mut self, index: usize) -> Result<(), Error> {
        let mut qp = QueuePair::new(&self.completions, Transport::Initiator, DEPTH, None)?;
        qp.start(&self.rail.own_link())?;
        self.control_block(index, qp, Flow { peer: Peer(0), transfers: false });
        Ok(())
    }

    fn control_block(&mut self, index: usize, qp: QueuePair, flow: Flow) {
        self.by_number.insert(qp.number(), index);
        self.senders.resize_with(self.senders.len().max(index + 1), || None);
        self.senders[index] = Some((Sender::new(qp, DEPTH), flow));
    }

    fn gate(&self, qp: &QueuePair, key: u64) -> Gate {
        Gate { qp: qp.number(), key, port: self.rail.address }
    }

    /// Our end of a flow, and what the peer must know of it. On DC there is nothing to make.
    pub fn prepare(
        &mut self,
        flow: Flow,
        receives: Option<&Receives>,
    ) -> Result<(Option<Route>, Gate), Error> {
        if let Some(dc) = &self.dc {
            return Ok((None, self.gate(&dc.target, dc.key)));
        }
        let qp = QueuePair::new(&self.completions, Transport::Reliable, DEPTH, receives)?;
        let psn = random_psn()?;
        let (gate, index) = (
            self.gate(&qp, psn.into()),
            self.senders.iter().position(Option::is_none).unwrap_or(self.senders.len()),
        );
        self.control_block(index, qp, flow);
        Ok((Some(Route::Own(index, psn)), gate))
    }

    fn link(&self, theirs: &Gate, psn: u32, rights: Access) -> QpAttributes {
        QpAttributes {
            first_psns: [theirs.key as u32, psn],
            rights,
            ..self.rail.link(&theirs.port, theirs.qp)
        }
    }

    /// Joins what [`Outlet::prepare`] made to the peer's end. On RC it is in the job's protection domain, and
    /// gives the peer these `rights` there.
    pub fn connect(
        &mut self,
        route: &mut Option<Route>,
        theirs: &Gate,
        rights: Access,
    ) -> Result<(), Error> {
        match *route {
            Some(Route::Own(index, psn)) => {
                let link = self.link(theirs, psn, rights);
                self.senders[index]
                    .iter_mut()
                    .try_for_each(|(sender, _)| sender.qp.start(&link).map(drop))
            }
            _ => self
                .rail
                .way(&theirs.port)
                .map(|way| *route = Some(Route::Target(way.to_target(theirs.qp, theirs.key)))),
        }
    }

    /// The end that a peer's transfers reach. It posts nothing.
    pub fn answer(
        &self,
        theirs: &Gate,
        domain: Option<&Arc<Domain>>,
    ) -> Result<(Option<QueuePair>, Gate), Error> {
        if let Some(dc) = &self.dc {
            return Ok((None, self.gate(&dc.target, dc.key)));
        }
        let (mut qp, psn) = (QueuePair::responder(&self.completions, domain)?, random_psn()?);
        qp.start(&self.link(theirs, psn, Access::all()))?;
        let gate = self.gate(&qp, psn.into());
        Ok((Some(qp), gate))
    }

    /// Has every entry of an RC flow say when it ends.
    pub fn signal_every_entry(&mut self, route: &Route) {
        if let Route::Own(index, _) = route
            && let Some((sender, _)) = &mut self.senders[*index]
        {
            sender.signal_every_entry();
        }
    }

    /// The peer at the other end of an RC queue pair.
    pub fn peer_of(&self, qp: u32) -> Option<Peer> {
        let index = *self.by_number.get(&qp).filter(|_| self.dc.is_none())?;
        self.senders[index].as_ref().map(|(_, flow)| flow.peer)
    }

    fn index(&self, route: &Route, flow: Flow) -> Option<usize> {
        if let Route::Own(index, _) = route {
            Some(*index)
        } else {
            self.dc.as_ref()?.pool.initiator_of(flow.number())
        }
    }

    /// The queue that the flow may post one entry to now, and the most inline data that it takes.
    #[inline]
    pub fn claim(&mut self, route: &Route, flow: Flow) -> Option<(usize, usize)> {
        let index = if let Route::Own(index, _) = route {
            *index
        } else {
            self.dc.as_mut()?.pool.claim(flow.number())?
        };
        if self.senders[index].is_none() && self.dc.is_some() {
            let _ = self.make_initiator(index);
        }
        // Without a queue pair the post fails, and the flow with it.
        let Some((sender, owner)) = &mut self.senders[index] else { return Some((index, 0)) };
        *owner = flow;
        (sender.has_room() && self.load < LOAD).then(|| (index, sender.qp.inline()))
    }

    /// Posts to a queue that has just been claimed. If that fails, the flow must be cut.
    ///
    /// # Safety
    /// Registered data must be left alone until its note comes back, and inline data must fit.
    #[inline(always)]
    pub unsafe fn post(
        &mut self,
        index: usize,
        route: &Route,
        work: Work<'_>,
        note: Option<Note>,
    ) -> Result<(), Option<Note>> {
        let Some((sender, _)) = &mut self.senders[index] else { return Err(note) };
        let to = if let Route::Target(to) = route { Some(to) } else { None };
        // An initiator must be seen to be idle. And quiet entries of idle peers must not use up the load.
        let signal = to.is_some() || self.load >= LOAD / 2 || work.operation != Operation::Send;
        // SAFETY: the caller's contract, and the lane's lock is held.
        unsafe { sender.post(Work { to, signal, ..work }, note) }?;
        self.load += 1;
        self.dc.iter_mut().for_each(|dc| dc.pool.post(index));
        Ok(())
    }

    /// How many of a flow's entries are open, and how many of those will not say when they end.
    pub fn open(&self, route: &Route, flow: Flow) -> (u16, u16) {
        let sender = self.index(route, flow).and_then(|index| self.senders[index].as_ref());
        sender.map_or((0, 0), |(sender, _)| (sender.open, sender.quiet))
    }

    /// The flow that a completion is about, and its note or its failure. `None` if its queue pair has gone.
    #[inline]
    pub fn settle(
        &mut self,
        completion: &Completion,
    ) -> Option<(Flow, Result<Option<Note>, Failure>)> {
        let index = *self.by_number.get(&completion.qp)?;
        let (sender, flow) = self.senders[index].as_mut()?;
        let outcome = completion.outcome.map(|()| {
            let (before, note) = (sender.open, sender.complete(completion.mark));
            self.load -= before - sender.open;
            self.dc
                .iter_mut()
                .filter(|_| before != sender.open)
                .for_each(|dc| dc.pool.complete(index));
            note
        });
        Some((*flow, outcome))
    }

    /// Ends a flow by force, and returns the notes of its open entries. Once this returns, the card
    /// leaves the buffers of its transfers alone.
    pub fn cut(&mut self, route: &Route, flow: Flow) -> Vec<Note> {
        let is_busy = self.dc.is_none() || self.open(route, flow).0 > 0;
        let Some(index) = self.index(route, flow) else { return Vec::new() };
        self.dc.iter_mut().for_each(|dc| dc.pool.vacate(index));
        let Some((mut sender, _)) = self.senders[index].take_if(|_| is_busy) else {
            return Vec::new();
        };
        self.by_number.remove(&sender.qp.number());
        self.load -= sender.open;
        let notes = sender.abandon();
        if self.dc.is_none() && !flow.transfers {
            sender.qp.halt();
            self.halted.push_back((sys::now() + LINGER, sender.qp));
        }
        notes
    }

    /// Call it once the completion queue is empty. Returns whether a flow that waited may now post.
    #[inline]
    pub fn tend(&mut self) -> bool {
        while self.halted.front().is_some_and(|halted| sys::now() >= halted.0) {
            self.halted.pop_front();
        }
        self.dc.as_mut().is_some_and(|dc| dc.pool.rotate())
    }

    pub fn deadline(&self) -> Nanos {
        match &self.dc {
            Some(dc) if dc.pool.is_due() => Nanos(0),
            _ => self.halted.front().map_or(Nanos::NEVER, |halted| halted.0),
        }
    }
}
