//! The send queues of one rail, and their completion queue.
//!
//! Work is posted for a flow. On RC each flow has a queue pair. On DC flows borrow initiators.

use crate::queues::SendQueue;
use crate::rail::{Rail, mode, random};
use sinew_base::sys;
use sinew_base::tables::Growing;
use sinew_core::rc::{INITIATORS, Pool};
use sinew_core::route::Lane;
use sinew_core::wire::Gate;
use sinew_core::{Nanos, Peer};
use sinew_hw::verbs::{Access, Completions, Domain, Error, QueuePair, Receives, Transport};
use sinew_hw::{Completion, Destination, Failure, Operation, Work};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

/// The entries of one send queue.
const DEPTH: u16 = 64;
/// The most outstanding entries of all together. Any may complete, if only as flushed, and must then find room.
const MOST_OUTSTANDING: u16 = 1536;
/// A halted queue pair is kept this long, so that receives which it had begun come back.
const LINGER: Nanos = Nanos::millis(500);

/// A peer's packets and its transfers are different flows, so that the two fail apart.
#[derive(Clone, Copy)]
pub enum Owner {
    Packets(Peer),
    Transfers(Peer),
}

pub struct Flow {
    owner: Owner,
    /// Its number in the pool of initiators.
    number: u32,
    /// On RC, the index of its queue, and the sequence number that it expects first.
    queue: Option<usize>,
    psn: u64,
    /// On DC, the peer's target.
    target: Option<Destination>,
}

/// What a work entry holds: a send buffer, or a piece of a transfer with the buffer that it is staged in.
pub enum Held {
    Packet(u16),
    Piece(u64, Option<u16>),
}

struct Dc {
    pool: Pool<Growing>,
    gate: Gate,
    _target: QueuePair,
}

pub struct RailQueues {
    pub rail: Arc<Rail>,
    /// On DC these are the initiators. Each has the owner that it last worked for.
    queues: Vec<Option<(SendQueue<Held>, Owner)>>,
    by_qp: BTreeMap<u32, usize>,
    dc: Option<Dc>,
    halted: VecDeque<(Nanos, QueuePair)>,
    pub completions: Completions,
    outstanding: u16,
}

impl RailQueues {
    /// Also returns the rail's shared receive queue, which has room for `depth` buffers.
    pub fn new(rail: &Arc<Rail>, lane: Lane, depth: u16) -> Result<(RailQueues, Receives), Error> {
        let completions =
            Completions::new(&rail.device, MOST_OUTSTANDING + depth, mode(lane.is_direct()))?;
        let receives = Receives::shared(&completions, depth)?;
        let (queues, by_qp, dc, halted, outstanding) = Default::default();
        let mut new =
            RailQueues { rail: rail.clone(), queues, by_qp, dc, halted, completions, outstanding };
        if lane == Lane::DcMlx5 {
            let key = random()?;
            let mut _target =
                QueuePair::new(&new.completions, Transport::Target(key), 0, Some(&receives))?;
            rail.start(&mut _target, Access::all())?;
            new.dc = Some(Dc { pool: Pool::default(), gate: rail.gate(&_target, key), _target });
            (0..INITIATORS).try_for_each(|index| new.add_initiator(index))?;
        } else {
            // A card that cannot make an RC queue pair is found out now.
            new.respond(&Gate { qp: 2.into(), key: 0.into(), port: rail.address }, None)?;
        }
        Ok((new, receives))
    }

    fn add_initiator(&mut self, index: usize) -> Result<(), Error> {
        let qp = self.rail.dc_initiator(&self.completions, DEPTH)?;
        self.add(index, qp, Owner::Packets(Peer(0)));
        Ok(())
    }

    fn add(&mut self, index: usize, qp: QueuePair, owner: Owner) {
        self.by_qp.insert(qp.number(), index);
        self.queues.resize_with(self.queues.len().max(index + 1), || None);
        self.queues[index] = Some((SendQueue::new(qp, DEPTH), owner));
    }

    /// A new flow, and what the peer must know of it.
    pub fn open(
        &mut self,
        owner: Owner,
        receives: Option<&Receives>,
    ) -> Result<(Flow, Gate), Error> {
        let (Owner::Packets(peer) | Owner::Transfers(peer)) = owner;
        let number = peer.0 << 1 | u32::from(matches!(owner, Owner::Transfers(_)));
        let flow = Flow { owner, number, queue: None, psn: 0, target: None };
        if let Some(dc) = &self.dc {
            return Ok((flow, dc.gate));
        }
        let qp = QueuePair::new(&self.completions, Transport::Reliable, DEPTH, receives)?;
        let gate = self.rail.gate(&qp, random_psn()?);
        let index = self.queues.iter().position(Option::is_none).unwrap_or(self.queues.len());
        self.add(index, qp, owner);
        Ok((Flow { queue: Some(index), psn: gate.key.get(), ..flow }, gate))
    }

    /// Joins a flow to the peer's end. On RC it is in the job's protection domain, and gives the peer these
    /// `rights` there.
    pub fn connect(&mut self, flow: &mut Flow, to: &Gate, rights: Access) -> Result<(), Error> {
        if let Some((queue, _)) = flow.queue.and_then(|index| self.queues[index].as_mut()) {
            // Where the peer takes no write, no empty one can ask for a completion later.
            if matches!(flow.owner, Owner::Packets(_)) && rights.is_empty() {
                queue.signal_every = 1;
            }
            return self.rail.start_rc(&mut queue.qp, to, flow.psn, rights);
        }
        flow.target = Some(self.rail.dc_destination(to)?);
        Ok(())
    }

    /// The end that a peer's transfers reach. It posts nothing.
    pub fn respond(
        &self,
        to: &Gate,
        domain: Option<&Arc<Domain>>,
    ) -> Result<(Option<QueuePair>, Gate), Error> {
        if let Some(dc) = &self.dc {
            return Ok((None, dc.gate));
        }
        let mut qp = QueuePair::in_domain(&self.completions, domain, Transport::Reliable, 0, None)?;
        let gate = self.rail.gate(&qp, random_psn()?);
        self.rail.start_rc(&mut qp, to, gate.key.get(), Access::all())?;
        Ok((Some(qp), gate))
    }

    /// The peer at the other end of an RC queue pair.
    pub fn peer_of(&self, qp: u32) -> Option<Peer> {
        let index = *self.by_qp.get(&qp).filter(|_| self.dc.is_none())?;
        let (Owner::Packets(peer) | Owner::Transfers(peer)) = self.queues[index].as_ref()?.1;
        Some(peer)
    }

    fn index(&self, flow: &Flow) -> Option<usize> {
        flow.queue.or_else(|| self.dc.as_ref()?.pool.initiator_of(flow.number))
    }

    /// The queue that the flow may post one entry to now, and the most inline data that it takes.
    #[inline]
    pub fn claim(&mut self, flow: &Flow) -> Option<(usize, usize)> {
        let index = flow.queue.or_else(|| self.dc.as_mut()?.pool.claim(flow.number))?;
        if self.queues[index].is_none() && self.dc.is_some() {
            let _ = self.add_initiator(index);
        }
        // Without a queue pair the post fails, and the flow with it.
        let Some((queue, owner)) = &mut self.queues[index] else { return Some((index, 0)) };
        *owner = flow.owner;
        let has_room = queue.has_room() && self.outstanding < MOST_OUTSTANDING;
        has_room.then(|| (index, queue.qp.inline()))
    }

    /// Posts to a queue that has just been claimed. If that fails, the flow must be cancelled.
    ///
    /// # Safety
    /// The flow must be connected. Registered data must be left alone until `held` comes back, and inline data
    /// must fit.
    #[inline(always)]
    pub unsafe fn post(
        &mut self,
        index: usize,
        flow: &Flow,
        work: Work<'_>,
        held: Option<Held>,
    ) -> Result<(), Option<Held>> {
        let Some((queue, _)) = &mut self.queues[index] else { return Err(held) };
        // An initiator must be seen to be idle, and unsignalled entries of idle peers must not use up the room.
        let (to, is_loaded) = (flow.target.as_ref(), self.outstanding >= MOST_OUTSTANDING / 2);
        let signal = to.is_some() || is_loaded || work.operation != Operation::Send;
        // SAFETY: the caller's contract, and the transport's lock is held.
        unsafe { queue.post(Work { to, signal, ..work }, held) }?;
        self.outstanding += 1;
        if let Some(dc) = &mut self.dc {
            dc.pool.post(index);
        }
        Ok(())
    }

    /// The flow's queue, if it has entries outstanding.
    pub fn busy_queue(&self, flow: &Flow) -> Option<&SendQueue<Held>> {
        Some(&self.queues[self.index(flow)?].as_ref()?.0).filter(|queue| queue.outstanding > 0)
    }

    /// The owner of a completion, and what its entry held or its failure. `None` if its queue pair has gone.
    #[inline]
    pub fn complete(
        &mut self,
        completion: &Completion,
    ) -> Option<(Owner, Result<Option<Held>, Failure>)> {
        let index = *self.by_qp.get(&completion.qp)?;
        let (queue, owner) = self.queues[index].as_mut()?;
        let before = queue.outstanding;
        let outcome = completion.outcome.map(|()| queue.complete(completion.mark));
        self.outstanding -= before - queue.outstanding;
        if let Some(dc) = self.dc.as_mut().filter(|_| before != queue.outstanding) {
            dc.pool.complete(index);
        }
        Some((*owner, outcome))
    }

    /// Ends a flow by force, and returns what its entries held. The card then leaves their buffers alone.
    pub fn cancel(&mut self, flow: &Flow) -> Vec<Held> {
        let must_go = self.dc.is_none() || self.busy_queue(flow).is_some();
        let Some(index) = self.index(flow) else { return Vec::new() };
        if let Some(dc) = &mut self.dc {
            dc.pool.vacate(index);
        }
        let Some((mut queue, _)) = self.queues[index].take_if(|_| must_go) else {
            return Vec::new();
        };
        self.by_qp.remove(&queue.qp.number());
        self.outstanding -= queue.outstanding;
        let held = queue.abandon();
        if self.dc.is_none() && matches!(flow.owner, Owner::Packets(_)) {
            queue.qp.halt();
            self.halted.push_back((sys::now() + LINGER, queue.qp));
        }
        held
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

/// An RC packet names only its port, so this is all that keeps others on that port from posing as the peer.
fn random_psn() -> Result<u64, Error> {
    Ok(random()? & 0xff_ffff)
}
