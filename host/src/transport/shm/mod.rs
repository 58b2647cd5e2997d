//! The `shm` and `self` lanes: one ring in anonymous shared memory for each direction in use.
//!
//! Beside each ring is a local socket. It carries the ring's memory to the reader, wakes whichever
//! side is asleep, and closes when the other process ends, however that happens.

pub(crate) mod attach;
pub(crate) mod barrier;
mod channel;
mod connect;
mod direct;
mod guests;
mod profile;
mod regions;
mod rest;
mod segment;

pub(crate) use profile::Tables;

use super::{Loss, WorkerContext};
use crate::memory::{Allocation, Heap};
use crate::sys;
use crate::sys::poller::{Source, Token};
use crate::{Error, Result};
use channel::{Inbound, Outbound};
use sinew_core::access::Key;
use sinew_core::engine::{Carry, Inbox, Intake};
use sinew_core::memory::{Kind, SendBuffer};
use sinew_core::proto::Table;
use sinew_core::ring::Geometry;
use sinew_core::route::Lane;
use sinew_core::wire::{ClosePacket, Header};
use sinew_core::{Nanos, Peer};
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;

/// How many packets are taken from one ring before the next has its turn.
const BURST: usize = 64;
/// A worker that has no other rank sizes its rings for this many neighbours.
const GUESTS: usize = 32;
const NOWHERE: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Present,
    /// A guest whose offer has yet to come. Its ring may come first, and is not read until then.
    Reserved,
    /// Another lane leads to it, or none does.
    Elsewhere,
    /// It has told us, with no ring between us, that it is leaving.
    Leaving(ClosePacket),
    /// Its loss has been reported, or is about to be.
    Lost,
}

/// What we hold for each peer.
struct Link {
    outbound: Option<Box<Outbound>>,
    /// Its place in `Shm::inbound`.
    inbound: u32,
    standing: Standing,
}

impl Link {
    fn new(standing: Standing) -> Link {
        Link { outbound: None, inbound: NOWHERE, standing }
    }
}

pub(crate) struct Shm {
    context: Arc<WorkerContext>,
    links: Vec<Link>,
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
        let watched = context.poller.watch(&listener, Token(Source::ShmListener, 0));
        watched.map_err(|error| Error::system("watch for peers on this machine", error))?;
        let neighbours = context
            .local_ranks
            .unwrap_or_else(|| routes.iter().filter(|&&lane| lane == Some(Lane::Shm)).count());
        let geometry = Geometry::among(if routes.len() == 1 && context.local_ranks.is_none() {
            GUESTS
        } else {
            neighbours
        });
        let standing =
            |lane| if lane == Some(Lane::Shm) { Standing::Present } else { Standing::Elsewhere };
        let link = |&lane| Link::new(standing(lane));
        Ok(Shm {
            links: routes.iter().map(link).collect(),
            inbound: Vec::new(),
            polled: 0,
            blocked: Vec::new(),
            departing: Vec::new(),
            retrying: false,
            // Ranks that share processors sleep too often for the barrier to pay.
            light: neighbours > 1 && !context.oversubscribed && barrier::is_available(),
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

    #[inline(always)]
    pub fn send_bytes<H: Header>(
        &mut self,
        to: Peer,
        header: &H,
        payload: &[u8],
        carry: Carry,
    ) -> bool {
        let Some(outbound) = &mut self.links[to.index()].outbound else { return false };
        let sent = outbound.writer.push(header, payload, carry == Carry::Inline);
        if sent {
            outbound.notify(self.light);
        }
        sent
    }

    #[inline(always)]
    pub fn send<H: Header>(
        &mut self,
        to: Peer,
        header: &H,
        payload: SendBuffer,
        carry: Carry,
    ) -> bool {
        if self.links[to.index()].outbound.is_none() {
            self.connect(to);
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
    pub fn poll(&mut self, inbox: &mut impl Inbox, losses: &mut Vec<Loss>) {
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
    pub fn table(&self, to: Peer, data: &SendBuffer) -> &Table {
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

    #[inline]
    pub fn expect(&mut self, from: Peer) {
        match self.links[from.index()].inbound {
            place if (place as usize) < self.polled => {}
            NOWHERE => _ = self.connect(from),
            _ => self.rouse(from),
        }
    }

    fn inbound(&mut self, peer: Peer) -> Option<&mut Inbound> {
        self.inbound.get_mut(self.links[peer.index()].inbound as usize)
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
