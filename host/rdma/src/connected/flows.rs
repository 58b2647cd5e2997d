//! The send queues of one rail, and their completion queue.
//!
//! Work is posted for a flow. On RC each flow has a queue pair. On DC flows borrow initiators.

use super::packets::KeptPacket;
use crate::queues::{Buffers, SendQueue};
use crate::rail::{Rail, mode, random};
use sinew_base::sys;
use sinew_base::tables::Growing;
use sinew_core::rc::{INITIATORS, PATHS, Pool, RAILS};
use sinew_core::route::Lane;
use sinew_core::wire::{Gate, Prefix};
use sinew_core::{Nanos, Peer};
use sinew_hw::mlx5::SHORT;
use sinew_hw::verbs::{Access, Completions, Domain, Error, QueuePair, Receives, Transport};
use sinew_hw::{Completion, Data, Destination, Failure, Operation, Work};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

/// The entries of one send queue.
const DEPTH: u16 = 64;
/// The most outstanding entries of all together. Any may complete, if only as flushed, and must then find room.
const MOST_OUTSTANDING: u16 = 1536;
/// A halted queue pair is kept this long, so that receives which it had begun come back.
const LINGER: Nanos = Nanos::millis(500);

/// The longest packet that goes inline.
const INLINE: usize = 128;

/// A peer's packets and each path of its transfers are different flows, so that they fail apart.
#[derive(Clone, Copy)]
pub enum Owner {
    Packets(Peer),
    Transfers(Peer, u8),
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
#[derive(Clone, Copy)]
pub enum Held {
    Packet(u16),
    Piece(u32, Option<u16>),
}

/// What is kept of a packet until the peer's card has it, in case it must go another way.
#[derive(Clone, Copy)]
struct Record {
    /// The packet, unless it has a slot.
    bytes: [u8; INLINE],
    slot: Option<u16>,
    /// The bytes of its header, which a probe has none of, and of all of it.
    header: u16,
    length: u16,
}

struct Queue {
    sends: SendQueue<Held>,
    /// Its queue pair's number, and whether that [takes short sends](QueuePair::takes_short).
    number: u32,
    takes_short: bool,
    /// What it last worked for.
    owner: Owner,
    /// Of the latest entries that were posted for packets, and how many those have been.
    records: Vec<Record>,
    recorded: usize,
}

struct Dc {
    pool: Pool<Growing>,
    target: Target,
}

/// A DC target, and what a peer must know of it.
pub struct Target {
    pub gate: Gate,
    _qp: QueuePair,
}

/// A queue that a flow may post one entry to.
pub struct Claim {
    pub index: usize,
    /// The most inline data that it takes.
    pub inline: usize,
    /// Whether it has entries outstanding.
    pub is_busy: bool,
}

impl Target {
    pub fn new(
        rail: &Rail,
        completions: &Completions,
        receives: &Receives,
    ) -> Result<Target, Error> {
        let key = random()?;
        let mut _qp = QueuePair::new(completions, Transport::Target(key), 0, Some(receives))?;
        rail.start(&mut _qp, Access::all())?;
        Ok(Target { gate: rail.gate(&_qp, key), _qp })
    }
}

pub struct RailQueues {
    pub rail: Arc<Rail>,
    /// On DC these are the initiators.
    queues: Vec<Option<Queue>>,
    by_qp: BTreeMap<u32, usize>,
    /// The index that was last looked up there.
    last_found: usize,
    dc: Option<Dc>,
    halted: VecDeque<(Nanos, QueuePair)>,
    pub completions: Completions,
    outstanding: u16,
}

impl RailQueues {
    /// Also returns the rail's shared receive queue, which has room for `depth` buffers. The completion queue has room
    /// for `more` receives than that.
    pub fn new(
        rail: &Arc<Rail>,
        lane: Lane,
        depth: u16,
        more: u16,
    ) -> Result<(RailQueues, Receives), Error> {
        let completions = Completions::new(
            &rail.device,
            MOST_OUTSTANDING + depth + more,
            mode(lane.is_direct()),
        )?;
        let receives = Receives::shared(&completions, depth)?;
        let (queues, by_qp, last_found, dc, halted, outstanding) = Default::default();
        let mut new = RailQueues {
            rail: rail.clone(),
            queues,
            by_qp,
            last_found,
            dc,
            halted,
            completions,
            outstanding,
        };
        if lane == Lane::DcMlx5 {
            let target = Target::new(rail, &new.completions, &receives)?;
            new.dc = Some(Dc { pool: Pool::default(), target });
            new.queues.resize_with(INITIATORS, || None);
            new.add_initiator(0)?;
        } else {
            // A card that cannot make an RC queue pair is found out now.
            new.respond(&Gate { qp: 2.into(), key: 0.into(), port: rail.address }, None)?;
        }
        Ok((new, receives))
    }

    #[cold]
    fn add_initiator(&mut self, index: usize) -> Result<(), Error> {
        let qp = self.rail.dc_initiator(&self.completions, DEPTH)?;
        self.add(index, qp, Owner::Packets(Peer(0)));
        Ok(())
    }

    fn add(&mut self, index: usize, qp: QueuePair, owner: Owner) {
        self.by_qp.insert(qp.number(), index);
        self.queues.resize_with(self.queues.len().max(index + 1), || None);
        let record = Record { bytes: [0; INLINE], slot: None, header: 0, length: 0 };
        let records = vec![record; if let Owner::Packets(_) = owner { DEPTH.into() } else { 0 }];
        let (number, takes_short, sends) =
            (qp.number(), qp.takes_short(), SendQueue::new(qp, DEPTH));
        self.queues[index] =
            Some(Queue { sends, number, takes_short, owner, records, recorded: 0 });
    }

    /// A new flow, and what the peer must know of it.
    pub fn open(
        &mut self,
        owner: Owner,
        receives: Option<&Receives>,
    ) -> Result<(Flow, Gate), Error> {
        const PER_RAIL: u32 = (PATHS / RAILS) as u32;
        let number = match owner {
            Owner::Packets(peer) => peer.0 * (PER_RAIL + 1) + PER_RAIL,
            Owner::Transfers(peer, path) => {
                peer.0 * (PER_RAIL + 1) + u32::from(path) / RAILS as u32
            }
        };
        let flow = Flow { owner, number, queue: None, psn: 0, target: None };
        if let Some(dc) = &self.dc {
            return Ok((flow, dc.target.gate));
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
        if let Some(Queue { sends: queue, .. }) =
            flow.queue.and_then(|index| self.queues[index].as_mut())
        {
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
            return Ok((None, dc.target.gate));
        }
        let mut qp = QueuePair::in_domain(&self.completions, domain, Transport::Reliable, 0, None)?;
        let gate = self.rail.gate(&qp, random_psn()?);
        self.rail.start_rc(&mut qp, to, gate.key.get(), Access::all())?;
        Ok((Some(qp), gate))
    }

    /// The peer at the other end of an RC queue pair.
    pub fn peer_of(&self, qp: u32) -> Option<Peer> {
        let index = *self.by_qp.get(&qp).filter(|_| self.dc.is_none())?;
        let (Owner::Packets(peer) | Owner::Transfers(peer, _)) = self.queues[index].as_ref()?.owner;
        Some(peer)
    }

    fn index(&self, flow: &Flow) -> Option<usize> {
        flow.queue.or_else(|| self.dc.as_ref()?.pool.initiator_of(flow.number))
    }

    /// `None` if the flow must wait.
    #[inline(always)]
    pub fn claim(&mut self, flow: &Flow) -> Option<Claim> {
        let index = if let Some(own) = flow.queue { own } else { self.claim_initiator(flow)? };
        // Without a queue pair the post fails, and the flow with it.
        let Some(Queue { sends, .. }) = &self.queues[index] else {
            return Some(Claim { index, inline: 0, is_busy: false });
        };
        let claim = Claim { index, inline: sends.qp.inline(), is_busy: sends.outstanding > 0 };
        (sends.has_room() && self.outstanding < MOST_OUTSTANDING).then_some(claim)
    }

    #[inline(always)]
    fn claim_initiator(&mut self, flow: &Flow) -> Option<usize> {
        let index = self.dc.as_mut()?.pool.claim(flow.number)?;
        if self.queues[index].is_none() {
            let _ = self.add_initiator(index);
        }
        if let Some(queue) = &mut self.queues[index] {
            queue.owner = flow.owner;
        }
        Some(index)
    }

    /// Posts a piece of a transfer, or a probe, to a queue that has just been claimed. If that fails, the flow must be
    /// cancelled.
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
        let Some(queue) = &mut self.queues[index] else { return Err(held) };
        // SAFETY: the caller's contract, and the transport's lock is held.
        unsafe { queue.sends.post(Work { to: flow.target.as_ref(), signal: true, ..work }, held) }?;
        if let Owner::Packets(_) = flow.owner {
            queue.records[queue.recorded % usize::from(DEPTH)].header = 0;
            queue.recorded += 1;
        }
        self.count(index);
        Ok(())
    }

    /// Posts a packet of `length` bytes, which `fill` writes, and whose `header` follows its prefix. `None` if it
    /// must wait, and `Some(false)` if the queue pair has failed.
    ///
    /// # Safety
    /// The flow must be connected.
    #[inline(always)]
    pub unsafe fn post_packet(
        &mut self,
        flow: &Flow,
        buffers: &mut Buffers,
        (header, length): (usize, usize),
        fill: impl FnOnce(&mut [u8]),
    ) -> Option<bool> {
        let Claim { index, inline, .. } = self.claim(flow)?;
        let Some(Queue { sends, records, recorded, .. }) = &mut self.queues[index] else {
            return Some(false);
        };
        let record = &mut records[*recorded % usize::from(DEPTH)];
        // An initiator must be seen to be idle, and unsignalled entries of idle peers must not use up the room.
        let to = flow.target.as_ref();
        let signal = to.is_some() || self.outstanding >= MOST_OUTSTANDING / 2;
        let slot = if length <= inline.min(INLINE) { None } else { Some(buffers.free.pop()?) };
        (record.header, record.length, record.slot) = (header as u16, length as u16, slot);
        let posted = match slot {
            None => {
                fill(&mut record.bytes[..length]);
                let data = Data::Inline(&[&record.bytes[..length]]);
                // SAFETY: the caller's contract. The data fits, and the transport's lock is held.
                unsafe { sends.post(Work { to, signal, ..Work::new(Operation::Send, data) }, None) }
            }
            Some(slot) => {
                fill(buffers.bytes(slot, length));
                let data = Data::Registered(buffers.slice(slot, length));
                // SAFETY: the same, and the entry holds the slot.
                unsafe {
                    sends.post(
                        Work { to, signal, ..Work::new(Operation::Send, data) },
                        Some(Held::Packet(slot)),
                    )
                }
            }
        };
        if posted.is_err() {
            buffers.free.extend(slot);
            return Some(false);
        }
        *recorded += 1;
        self.count(index);
        Some(true)
    }

    /// The same in a straight line, for a short packet on an mlx5 lane. After `None` nothing has been posted,
    /// though `fill` may have been called if the queue pair has failed.
    ///
    /// # Safety
    /// The same.
    #[inline(always)]
    pub unsafe fn post_short<const IS_DC: bool>(
        &mut self,
        flow: &Flow,
        (header, length): (usize, usize),
        fill: impl FnOnce(&mut [u8]),
    ) -> Option<()> {
        if !(1..=SHORT).contains(&length) || self.outstanding >= MOST_OUTSTANDING / 2 {
            return None;
        }
        let index = if IS_DC { self.claim_initiator(flow) } else { flow.queue }?;
        let Queue { sends, records, recorded, takes_short, .. } =
            self.queues.get_mut(index)?.as_mut()?;
        let fits = if IS_DC { length <= sends.qp.inline() } else { *takes_short };
        let record =
            records.get_mut(*recorded % usize::from(DEPTH)).filter(|_| fits && sends.has_room())?;
        (record.header, record.length, record.slot) = (header as u16, length as u16, None);
        let bytes = record.bytes.first_chunk_mut::<SHORT>()?;
        fill(&mut bytes[..length]);
        let posted = sends.post_with(
            // An initiator must be seen to be idle.
            IS_DC,
            None,
            // SAFETY: the caller's contract, and the checks above. The transport's lock is held.
            #[inline(always)]
            |qp, signal| unsafe {
                if !IS_DC {
                    return qp.post_short(bytes, length, signal);
                }
                let (to, data) = (flow.target.as_ref(), Data::Inline(&[&bytes[..length]]));
                qp.post(&Work { to, signal, ..Work::new(Operation::Send, data) })
            },
        );
        posted.ok()?;
        *recorded += 1;
        if IS_DC {
            self.count(index);
        } else {
            self.outstanding += 1;
        }
        Some(())
    }

    #[inline(always)]
    fn count(&mut self, index: usize) {
        self.outstanding += 1;
        if let Some(dc) = &mut self.dc {
            dc.pool.post(index);
        }
    }

    /// The packets of a flow that the peer's card is not known to have, the oldest first.
    pub fn unacknowledged(&self, flow: &Flow, buffers: &mut Buffers) -> VecDeque<KeptPacket> {
        let mut packets = VecDeque::new();
        if let Some(queue) = self.index(flow).and_then(|index| self.queues[index].as_ref()) {
            for number in queue.recorded - usize::from(queue.sends.outstanding)..queue.recorded {
                let Record { bytes, slot, header, length } =
                    &queue.records[number % usize::from(DEPTH)];
                if *header > 0 {
                    let length = usize::from(*length);
                    let bytes = slot.map_or(&bytes[..], |slot| buffers.bytes(slot, length));
                    let bytes = bytes[size_of::<Prefix>()..length].into();
                    packets.push_back(KeptPacket { bytes, header: usize::from(*header) });
                }
            }
        }
        packets
    }

    /// Cancels a flow of packets, and frees their buffers.
    pub fn cancel_packets(&mut self, flow: &Flow, buffers: &mut Buffers) {
        for held in self.cancel(flow) {
            let (Held::Packet(slot) | Held::Piece(_, Some(slot))) = held else { continue };
            buffers.free.push(slot);
        }
    }

    /// On RC, has what the flow has outstanding fail now, and not only when the card's retries have run out.
    pub fn halt(&mut self, flow: &Flow) {
        if let Some(queue) = flow.queue.and_then(|index| self.queues[index].as_mut()) {
            queue.sends.qp.halt();
        }
    }

    /// The flow's queue, if it has entries outstanding.
    pub fn busy_queue(&self, flow: &Flow) -> Option<&SendQueue<Held>> {
        Some(&self.queues[self.index(flow)?].as_ref()?.sends).filter(|queue| queue.outstanding > 0)
    }

    /// The owner of a completion, and what its entry held or its failure. `None` if its queue pair has gone.
    #[inline(always)]
    pub fn complete(
        &mut self,
        completion: &Completion,
    ) -> Option<(Owner, Result<Option<Held>, Failure>)> {
        let is_the_same =
            |queue: &Option<Queue>| queue.as_ref().is_some_and(|it| it.number == completion.qp);
        if !self.queues.get(self.last_found).is_some_and(is_the_same) {
            self.last_found = *self.by_qp.get(&completion.qp)?;
        }
        let index = self.last_found;
        let Queue { sends: queue, owner, .. } = self.queues[index].as_mut()?;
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
        let Some(Queue { sends: mut queue, .. }) = self.queues[index].take_if(|_| must_go) else {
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
        self.rotate()
    }

    /// The part of that which cannot wait for a full poll.
    #[inline(always)]
    pub fn rotate(&mut self) -> bool {
        self.dc.as_mut().is_some_and(|dc| dc.pool.rotate())
    }

    pub fn is_idle(&self) -> bool {
        self.outstanding == 0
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
