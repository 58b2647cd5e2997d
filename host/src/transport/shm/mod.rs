//! The `shm` and `self` lanes, in anonymous shared memory.
//!
//! On a small node, and for a peer outside the job, each direction in use has a ring of its own. Beside it is a local
//! socket, which carries the ring's memory to the reader, wakes whichever side is asleep, and closes when the other
//! process ends, however that happens.
//!
//! The ranks of a large node map one [`segment`], where each has a [queue](queues) for all its senders, and lends a few
//! rings to the busy ones.

pub(crate) mod attach;
pub(crate) mod barrier;
mod channel;
mod choices;
mod close;
mod connect;
mod direct;
mod heaps;
mod profile;
mod queues;
mod regions;
mod rest;
mod segment;
mod upkeep;

use crate::memory::{Allocation, Heap};
use crate::sys::accept::Acceptor;
use crate::sys::mapping::Mapping;
use crate::{Error, Result, sys};
use channel::{Files, Inbound, LocalSocket, Outbound, Passed};
pub(crate) use profile::ShmTables;
use queues::{FromQueue, ToQueue};
use segment::Segments;
pub(crate) use segment::offer_segment;
use sinew_base::transport::{Description, Holder, Loss, Packet, Transport, WorkerContext};
use sinew_core::access::{Key, Rights, Window};
use sinew_core::config::Lanes;
use sinew_core::engine::{Carry, Inbox};
use sinew_core::memory::{Foreign, Kind, Segment, SendBuffer};
use sinew_core::proto::Table;
use sinew_core::ring::node::CHECK_EVERY;
use sinew_core::ring::{Control, Geometry, Sweep};
use sinew_core::route::Lane;
use sinew_core::table::Handle;
use sinew_core::wire::{ClosePacket, Header, Region};
use sinew_core::{Nanos, Peer};
use socket2::Socket;
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;

/// A worker that has no other rank sizes its rings for this many neighbours.
const CLIENTS: usize = 32;
const NOWHERE: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Present,
    /// Another lane leads to it, or none does.
    Elsewhere,
    /// It has told us, with no ring between us, that it is leaving.
    Leaving,
    /// Its loss has been reported, or is about to be.
    Lost,
}

/// What we hold for each peer.
struct Neighbour {
    outbound: Option<Box<Outbound>>,
    /// Its place in `Shm::inbound`.
    inbound: u32,
    standing: Standing,
    pair: Option<Box<Pair>>,
}

/// What we hold for a peer once either has called the other.
#[derive(Default)]
struct Pair {
    to: Option<ToQueue>,
    from: Option<FromQueue>,
    /// Its process, or 0 if we cannot see that.
    process: i32,
    /// What it said, if it is [leaving](Standing::Leaving).
    close_packet: ClosePacket,
    /// Whether it is known to copy and write no more.
    is_gone: bool,
    /// Whether cross-memory attach to it has been refused.
    refused: bool,
    /// Whether it has been given our heap.
    shares_heap: bool,
    files: Files,
    /// Its heap, as far as we have mapped it, and the period in which that was last used.
    heap: Option<Mapping>,
    heap_used: u32,
}

const ABSENT: Neighbour =
    Neighbour { outbound: None, inbound: NOWHERE, standing: Standing::Elsewhere, pair: None };

pub(crate) struct Shm {
    context: Arc<WorkerContext>,
    neighbours: Vec<Neighbour>,
    /// Those that have a [`Pair`].
    paired: Vec<Peer>,
    /// The first `polled` are polled. The others are at rest, and their writers will wake us.
    inbound: Vec<Inbound>,
    polled: usize,
    /// Peers whose rings have been full since we last slept.
    blocked: Vec<Peer>,
    /// Losses to report, each once its ring has been drained.
    departing: Vec<Loss>,
    /// Whether a poll has more to look at than the rings: such losses, or queues.
    has_chores: bool,
    /// Whether a peer in a segment may have left, though no count says so.
    may_have_closes: bool,
    /// Whether a connection has to be tried again, for which no event will come.
    retrying: bool,
    /// Whether we use the process-wide barrier, in place of a fence for each packet.
    pub light: bool,
    listener: Arc<Socket>,
    /// Connections of our user that have not said who they are.
    callers: Acceptor<LocalSocket>,
    /// The memory of the regions that neighbours may map.
    pub regions: HashMap<Key, Arc<Allocation>>,
    sweep: Sweep,
    /// When the peers' processes were last checked for having ended.
    asked: Nanos,
    next_ticket: u32,
    pub tables: ShmTables,
    pub heap: Rc<Heap>,
    /// The peers whose heaps we have opened ourselves.
    opened_heaps: Vec<Peer>,
    /// They come last, as the fields above refer to their memory.
    segments: Segments,
}

/// Keeps the branch that calls it out of the way of a small node's path.
#[cold]
#[inline(always)]
fn unlikely() {}

impl Shm {
    /// `on_lane` counts the ranks that this lane leads to. `segment` is from [`offer_segment`].
    pub fn new(
        context: Arc<WorkerContext>,
        listener: OwnedFd,
        segment: Option<OwnedFd>,
        on_lane: usize,
    ) -> Result<Shm> {
        let local_ranks = context.size.local_ranks;
        let others = if context.address_table().len() == 1 { CLIENTS } else { on_lane };
        let is_shared = local_ranks.unwrap_or(on_lane) > 1;
        let mut shm = Shm {
            neighbours: Vec::new(),
            paired: Vec::new(),
            inbound: Vec::new(),
            polled: 0,
            blocked: Vec::new(),
            departing: Vec::new(),
            has_chores: false,
            may_have_closes: false,
            retrying: false,
            // Ranks that share processors sleep too often for the barrier to pay.
            light: is_shared && !context.is_oversubscribed() && barrier::is_available(),
            listener: Arc::new(listener.into()),
            // A peer speaks without being asked, so it needs no grace. And its last ring must not wait behind a flood.
            callers: Acceptor::new(Nanos(0)),
            regions: HashMap::new(),
            sweep: Sweep(sys::roughly_now()),
            asked: sys::roughly_now(),
            // Wrapping around is then ordinary.
            next_ticket: (4 * sinew_core::ring::CLAIMS as u32).wrapping_neg(),
            tables: ShmTables::new(&context, Geometry::among(local_ranks.unwrap_or(others))),
            heap: Rc::default(),
            opened_heaps: Vec::new(),
            segments: Segments::new(&context, segment, on_lane),
            context,
        };
        shm.listen().map_err(|error| Error::system("watch for peers on this machine", error))?;
        Ok(shm)
    }

    /// Makes room for a peer, which this lane leads to if it `is_here`.
    pub fn add(&mut self, peer: Peer, is_here: bool) {
        self.neighbours.resize_with(self.neighbours.len().max(peer.index() + 1), || ABSENT);
        if is_here && *self.standing(peer) == Standing::Elsewhere {
            *self.standing(peer) = Standing::Present;
            let _ = self.listen();
        }
    }

    #[inline]
    pub fn table_for(&self, to: Peer, data: &SendBuffer) -> &Table {
        match to == self.context.me {
            true => &self.tables.own,
            false => &self.tables.neighbour[self.kind_for(to, data)],
        }
    }

    /// The kind that `data` counts as for `peer`. Only a rank is let into our heap.
    #[inline]
    pub fn kind_for(&self, peer: Peer, data: &SendBuffer) -> Kind {
        match self.heap.kind(data) {
            Kind::Shared if !self.context.is_rank(peer) => Kind::Ordinary,
            kind => kind,
        }
    }

    /// Whether any ring has a packet, by the time that so many have been looked at.
    #[inline]
    pub fn has_packet_within(&self, looks: u32) -> bool {
        let rings = self.inbound[..self.polled].iter().cycle();
        let mut rings = rings.take(looks as usize);
        match self.has_chores {
            // A packet in a queue is for a poll to take.
            true => rings.take_while(|_| !self.segments.is_ready()).any(|it| it.reader.is_ready()),
            false => rings.any(|inbound| inbound.reader.is_ready()),
        }
    }

    /// See [`Fabric::peek`](sinew_core::engine::Fabric::peek).
    #[inline(always)]
    pub fn peek(&mut self, take: impl FnOnce(Peer, &[u8], Foreign<'_>) -> bool) {
        let mut ready = None;
        for inbound in &mut self.inbound[..self.polled] {
            if inbound.reader.is_ready() && ready.replace(inbound).is_some() {
                return;
            }
        }
        let Some(only) = ready else { return };
        if self.has_chores {
            unlikely();
            if !self.departing.is_empty() || self.segments.is_ready() {
                return;
            }
        }
        only.pop(self.light, take);
    }

    /// The rest of a poll.
    #[cold]
    #[inline(never)]
    fn do_chores(&mut self, inbox: &mut impl Inbox, losses: &mut Vec<Loss>) {
        for index in 0..self.segments.all.len() {
            let segment = &mut self.segments.all[index];
            self.may_have_closes |=
                segment.reader.queue().head().closes.take(&mut segment.closes_seen);
            if segment.reader.is_ready() {
                self.drain_queue(index, inbox);
            }
        }
        if self.may_have_closes {
            self.notice_closes();
        }
        if !self.departing.is_empty() {
            self.report_losses(inbox, losses);
        }
        self.has_chores = !self.departing.is_empty() || !self.segments.all.is_empty();
    }

    #[inline]
    fn pair(&self, peer: Peer) -> Option<&Pair> {
        self.neighbours.get(peer.index())?.pair.as_deref()
    }

    fn ensure_pair(&mut self, peer: Peer) -> &mut Pair {
        self.neighbours[peer.index()].pair.get_or_insert_with(|| {
            self.paired.push(peer);
            Box::default()
        })
    }

    fn is_gone(&self, peer: Peer) -> bool {
        self.pair(peer).is_some_and(|pair| pair.is_gone)
    }

    fn peers(&self) -> impl Iterator<Item = Peer> + use<> {
        (0..self.neighbours.len() as u32).map(Peer)
    }

    fn standing(&mut self, peer: Peer) -> &mut Standing {
        &mut self.neighbours[peer.index()].standing
    }

    /// Whether it is another worker on this lane, and has not left.
    fn is_present(&self, peer: Peer) -> bool {
        peer != self.context.me && self.neighbours[peer.index()].standing == Standing::Present
    }

    fn place(&self, peer: Peer) -> usize {
        self.neighbours.get(peer.index()).map_or(NOWHERE, |neighbour| neighbour.inbound) as usize
    }

    fn inbound(&mut self, peer: Peer) -> Option<&mut Inbound> {
        let place = self.place(peer);
        self.inbound.get_mut(place)
    }

    #[inline(always)]
    fn outbound(&self, peer: Peer) -> Option<&Outbound> {
        self.neighbours[peer.index()].outbound.as_deref()
    }

    /// The ring to `peer` and the ring from it, where there are such.
    fn rings(&self, peer: Peer) -> impl Iterator<Item = (&Control, &LocalSocket)> {
        let from = self.inbound.get(self.place(peer)).map(|it| (it.reader.control(), &it.link));
        self.outbound(peer).map(|it| (it.writer.control(), &it.link)).into_iter().chain(from)
    }
}

// SAFETY: a neighbour reads or writes a buffer only while its request is exposed, or its offer is taken.
unsafe impl Transport for Shm {
    fn lanes(&self) -> Lanes {
        Lanes::SHM
    }

    fn describe(&self, description: &mut Description<'_>) {
        self.tables.describe(description, self.segments.is_expected());
    }

    fn table(&self, _: Lane, kind: Kind) -> Table {
        self.tables.neighbour[kind].clone()
    }

    #[inline(always)]
    fn send_inline<H: Header>(&mut self, _: Lane, packet: Packet<'_, H, &[u8]>) -> bool {
        let Packet { to, header, payload, carry } = packet;
        let Some(neighbour) = self.neighbours.get_mut(to.index()) else { return false };
        let Some(outbound) = neighbour.outbound.as_deref_mut() else { return false };
        let sent = outbound.writer.push(header, payload, carry == Carry::Inline);
        if sent {
            outbound.notify(self.light);
        }
        sent
    }

    #[inline(always)]
    fn send<H: Header>(&mut self, _: Lane, packet: Packet<'_, H>, _: bool) -> bool {
        let Packet { to, header, payload, carry } = packet;
        if self.outbound(to).is_none()
            && let Some(is_sent) =
                self.send_without_ring(to, header.as_bytes(), &{ payload }, carry)
        {
            return is_sent;
        }
        let Some(outbound) = &mut self.neighbours[to.index()].outbound else { return false };
        let is_sent = match carry {
            Carry::Streamed => outbound.writer.push_streamed(header, payload),
            _ => outbound.writer.push_gathered(header, payload, carry == Carry::Inline),
        };
        if !is_sent {
            self.note_blocked(to);
            return false;
        }
        outbound.notify(self.light);
        true
    }

    #[inline(always)]
    fn poll(&mut self, inbox: &mut impl Inbox, losses: &mut Vec<Loss>) {
        let mut broken = None;
        for inbound in &mut self.inbound[..self.polled] {
            if inbound.reader.is_ready() && !inbound.drain(inbox, self.light) {
                broken = Some(inbound.peer);
            }
        }
        if let Some(peer) = broken {
            self.cut_off(peer);
        }
        if self.has_chores {
            self.do_chores(inbox, losses);
        }
    }

    #[inline]
    fn connect(&mut self, _: Lane, from: Peer) {
        match self.neighbours[from.index()].inbound {
            place if (place as usize) < self.polled => {}
            NOWHERE => self.ensure_way(from),
            _ => self.rouse(from),
        }
    }

    /// Lets a neighbour tell our leaving from our death.
    fn close(&mut self, peer: Peer, packet: ClosePacket) -> bool {
        if !self.context.is_rank(peer) {
            self.hang_up(peer, packet);
        } else if self.is_present(peer) {
            self.leave(peer, packet);
        }
        true
    }

    fn abort(&mut self, peer: Peer) {
        self.hang_up(peer, ClosePacket::ABORT);
    }

    fn forget(&mut self, peer: Peer) {
        self.remove_inbound(peer);
        self.paired.retain(|&other| other != peer);
        self.segments.lenders.retain(|&other| other != peer);
        self.neighbours[peer.index()] = ABSENT;
        let _ = self.listen();
    }

    fn event(&mut self, number: u32) {
        match number {
            connect::LISTENER => self.accept_new(),
            connect::WAKE_UP => self.segments.drain_wake_ups(),
            connect::UNAUTHENTICATED.. => _ = self.hear(number, false),
            _ => self.read_sockets(Peer(number)),
        }
    }

    fn arm(&mut self) -> Nanos {
        for bell in self.bells() {
            bell.arm();
        }
        let is_fenced = !self.light || barrier::issue();
        let must_retry = std::mem::take(&mut self.retrying) || !is_fenced;
        match must_retry {
            true => Nanos::millis(1),
            false if self.segments.all.is_empty() => Nanos::NEVER,
            // No event reports a death in a node segment.
            false => CHECK_EVERY,
        }
    }

    /// Passes a region's file to a peer that has asked. If it does not get there, the peer goes on in
    /// packets. So does one outside the job, if the file has other regions too.
    fn share(&mut self, peer: Peer, key: Key, _: Segment, _: Rights) -> Option<Window> {
        let region = self.regions.get(&key)?.clone();
        if region.has_own_file() || self.context.is_of_job(peer) {
            self.ensure_way(peer);
            let _ = self.pass(peer, Passed::Region, [key.secret(), 0], region.file.as_ref()?);
        }
        None
    }

    /// The region's key is one more than its offset in our heap, or 0 if it is not there.
    fn expose(&mut self, peer: Peer, _: Handle, data: &SendBuffer, _: Holder) -> Option<Region> {
        let (address, segments) = match data.contiguous() {
            Some(base) => (base.expose_provenance(), 0),
            None => data.segments().map(|(list, count)| (list.expose_provenance(), count))?,
        };
        let offset = self.heap.offset_of(data).filter(|_| self.share_heap(peer) == Some(true));
        if let Some(queue) =
            self.neighbours[peer.index()].pair.as_mut().and_then(|it| it.to.as_mut())
        {
            queue.traffic.count_direct(self.segments.period, data.len());
        }
        let key = offset.map_or(0, |offset| offset + 1).into();
        Some(Region { address: (address as u64).into(), key, segments: (segments as u64).into() })
    }
}
