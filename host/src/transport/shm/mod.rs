//! The `shm` and `self` lanes: one ring in anonymous shared memory for each direction in use.
//!
//! Beside each ring is a local socket. It carries the ring's memory to the reader, wakes whichever
//! side is asleep, and closes when the other process ends, however that happens.

pub(crate) mod attach;
pub(crate) mod barrier;
mod channel;
mod connect;
mod direct;
mod profile;
mod regions;
mod rest;
mod segment;

pub(crate) use profile::Tables;

use crate::memory::{Allocation, Heap};
use crate::{Error, Result, sys};
use channel::{Inbound, Outbound};
use sinew_base::transport::{Block, Description, Loss, Transport, WorkerContext};
use sinew_core::access::{Key, Rights, Window};
use sinew_core::config::Lanes;
use sinew_core::engine::{Carry, Inbox, Intake, Part};
use sinew_core::memory::{Kind, ReceiveBuffer, Segment, SendBuffer};
use sinew_core::proto::Table;
use sinew_core::ring::{ClaimState, Geometry};
use sinew_core::route::Lane;
use sinew_core::table::Handle;
use sinew_core::wire::{ClosePacket, Header, Region};
use sinew_core::{Nanos, Peer};
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;

/// How many packets are taken from one ring before the next has its turn.
const BURST: usize = 64;
/// A worker that has no other rank sizes its rings for this many neighbours.
const CLIENTS: usize = 32;
const NOWHERE: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Present,
    /// Another lane leads to it, or none does.
    Elsewhere,
    /// It has told us, with no ring between us, that it is leaving.
    Leaving(ClosePacket),
    /// Its loss has been reported, or is about to be.
    Lost,
}

/// What we hold for each peer.
struct Neighbour {
    outbound: Option<Box<Outbound>>,
    /// Its place in `Shm::inbound`.
    inbound: u32,
    standing: Standing,
}

impl Neighbour {
    fn new(standing: Standing) -> Neighbour {
        Neighbour { outbound: None, inbound: NOWHERE, standing }
    }
}

pub(crate) struct Shm {
    context: Arc<WorkerContext>,
    links: Vec<Neighbour>,
    /// The first `polled` are polled. The others are at rest, and their writers will wake us.
    inbound: Vec<Inbound>,
    polled: usize,
    /// Peers whose rings have been full since we last slept.
    blocked: Vec<Peer>,
    /// Losses to report, each once its ring has been drained.
    departing: Vec<Loss>,
    /// Whether a connection has to be tried again, for which no event will come.
    retrying: bool,
    /// Whether we use the process-wide barrier, in place of a fence for each packet.
    light: bool,
    listener: OwnedFd,
    /// Whether the listener is not watched, for want of descriptors.
    deaf: bool,
    /// The memory of the regions that neighbours may map.
    pub regions: HashMap<Key, Arc<Allocation>>,
    unauthenticated: connect::Unauthenticated,
    geometry: Geometry,
    swept: Nanos,
    /// When the peers' processes were last asked after.
    asked: Nanos,
    next_ticket: u32,
    pub tables: Tables,
    pub heap: Rc<Heap>,
}

impl Shm {
    pub fn new(
        context: Arc<WorkerContext>,
        listener: OwnedFd,
        routes: &[Option<Lane>],
    ) -> Result<Shm> {
        let watched = context.poller.watch(&listener, connect::token(connect::LISTENER));
        watched.map_err(|error| Error::system("watch for peers on this machine", error))?;
        let neighbours = context
            .size
            .local_ranks
            .unwrap_or_else(|| routes.iter().filter(|&&lane| lane == Some(Lane::Shm)).count());
        let geometry =
            Geometry::among(if routes.len() == 1 && context.size.local_ranks.is_none() {
                CLIENTS
            } else {
                neighbours
            });
        Ok(Shm {
            links: Vec::new(),
            inbound: Vec::new(),
            polled: 0,
            blocked: Vec::new(),
            departing: Vec::new(),
            retrying: false,
            // Ranks that share processors sleep too often for the barrier to pay.
            light: neighbours > 1 && !context.is_oversubscribed() && barrier::is_available(),
            listener,
            deaf: false,
            regions: HashMap::new(),
            unauthenticated: connect::Unauthenticated::new(),
            geometry,
            swept: sys::roughly_now(),
            asked: sys::roughly_now(),
            // Wrapping around is then ordinary.
            next_ticket: (4 * sinew_core::ring::CLAIMS as u32).wrapping_neg(),
            tables: Tables::new(&context, geometry),
            heap: Rc::default(),
            context,
        })
    }

    /// Makes room for a peer, which this lane leads to if it `is_here`.
    pub fn add(&mut self, peer: Peer, is_here: bool) {
        self.links.resize_with(self.links.len().max(peer.index() + 1), || {
            Neighbour::new(Standing::Elsewhere)
        });
        if is_here && self.links[peer.index()].standing == Standing::Elsewhere {
            self.links[peer.index()].standing = Standing::Present;
            self.listen_again();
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

    fn inbound(&mut self, peer: Peer) -> Option<&mut Inbound> {
        self.inbound.get_mut(self.links[peer.index()].inbound as usize)
    }
}

// SAFETY: a neighbour reads or writes a buffer only while its request is exposed, or its offer is taken.
unsafe impl Transport for Shm {
    fn lanes(&self) -> Lanes {
        Lanes::SHM
    }

    fn describe(&self, description: &mut Description<'_>) {
        self.tables.describe(description);
    }

    fn table(&self, _: Lane, kind: Kind) -> Table {
        self.tables.neighbour[kind].clone()
    }

    #[inline(always)]
    fn send_inline<H: Header>(
        &mut self,
        _: Lane,
        to: Peer,
        header: &H,
        payload: &[u8],
        carry: Carry,
    ) -> bool {
        let Some(Neighbour { outbound: Some(outbound), .. }) = self.links.get_mut(to.index())
        else {
            return false;
        };
        let sent = outbound.writer.push(header, payload, carry == Carry::Inline);
        if sent {
            outbound.notify(self.light);
        }
        sent
    }

    #[inline(always)]
    fn send<H: Header>(
        &mut self,
        _: Lane,
        to: Peer,
        header: &H,
        payload: SendBuffer,
        carry: Carry,
    ) -> bool {
        if self.links[to.index()].outbound.is_none() {
            self.ensure_ring(to);
        }
        let Some(outbound) = &mut self.links[to.index()].outbound else { return false };
        if !outbound.writer.push_gathered(header, payload, carry == Carry::Inline) {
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
        if !self.departing.is_empty() {
            self.report_losses(inbox, losses);
        }
    }

    #[inline]
    fn connect(&mut self, _: Lane, from: Peer) {
        match self.links[from.index()].inbound {
            place if (place as usize) < self.polled => {}
            NOWHERE => _ = self.ensure_ring(from),
            _ => self.rouse(from),
        }
    }

    fn close(&mut self, peer: Peer, packet: ClosePacket) -> bool {
        self.send_close(peer, packet);
        true
    }

    fn abort(&mut self, peer: Peer) {
        self.hang_up(peer, ClosePacket::ABORT);
    }

    fn forget(&mut self, peer: Peer) {
        self.unmap(peer);
    }

    fn event(&mut self, number: u32) {
        self.take_event(number);
    }

    fn arm(&mut self) -> Nanos {
        self.arm_bells()
    }

    fn share(&mut self, peer: Peer, key: Key, _: Segment, _: Rights) -> Option<Window> {
        Shm::share(self, peer, key);
        None
    }

    fn expose(
        &mut self,
        peer: Peer,
        _: Handle,
        data: &SendBuffer,
        _: Option<Arc<Block>>,
    ) -> Option<Region> {
        Shm::expose(self, peer, data)
    }

    fn read(&mut self, peer: Peer, parts: &[Part<ReceiveBuffer>]) -> bool {
        Shm::read(self, peer, parts)
    }

    fn write(&mut self, receiver: Peer, parts: &[Part<SendBuffer>]) {
        Shm::write(self, receiver, parts);
    }

    fn offer(&mut self, sender: Peer, slot: u32) -> Option<u32> {
        Shm::offer(self, sender, slot)
    }

    fn offer_state(&mut self, sender: Peer, ticket: u32, withdraw: bool) -> ClaimState {
        Shm::offer_state(self, sender, ticket, withdraw)
    }
}

impl Inbound {
    /// Hands over the packets that are waiting. Returns `false` if the ring holds nonsense.
    #[inline(always)]
    fn drain(&mut self, inbox: &mut impl Inbox, light: bool) -> bool {
        for taken in 0..BURST {
            let mut intake = Intake::Later;
            let popped = self.reader.pop(
                #[inline(always)]
                |front, back| {
                    intake = inbox.packet(self.peer, front, back);
                    matches!(intake, Intake::Taken | Intake::Enough)
                },
            );
            if self.reader.release() && self.reader.control().writer_bell().must_ring(light) {
                self.line.ring();
            }
            match intake {
                Intake::Taken if taken > 0 => self.reader.read_ahead(),
                Intake::Taken => {}
                Intake::Broken => return false,
                Intake::Enough | Intake::Later => return popped.is_ok(),
            }
        }
        true
    }
}
