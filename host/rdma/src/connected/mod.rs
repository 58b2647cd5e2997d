//! The RC and DC lanes. Each packet is one send, into a receive queue that all peers share.
//!
//! A peer's `ud` connection carries the wire-up messages that set this up and pass credits, and tells of its end.
//!
//! A peer outside the job has RC only. Of its queue pairs here only the `ends` take reads and writes, and
//! they are in a protection domain of its own.

mod outlet;
mod packets;
mod transfers;
mod wireup;

pub use transfers::Local;

use super::Rail;
use super::buffers::{Arrival, Buffers, Inlet};
use outlet::{Flow, Note, Outlet, Route};
use sinew_base::tables::Growing;
use sinew_core::engine::Fault;
use sinew_core::rc::{Credits, RAILS};
use sinew_core::route::Lane;
use sinew_core::wire::{Prefix, WireUp};
use sinew_core::{Nanos, Peer};
use sinew_hw::verbs::{Completions, Error, QueuePair, Receives};
use sinew_hw::{Completion, Failure};
use std::collections::VecDeque;
use std::sync::Arc;
use transfers::{Jobs, Line};

const BUFFER: usize = 8 << 10;
/// The longest packet, with its header.
pub(super) const PACKET: usize = BUFFER - size_of::<Prefix>();

#[derive(Default)]
struct Connection {
    /// Its number for us, and how many rails it has.
    alias: u32,
    rails: usize,
    route: Option<Route>,
    is_of_job: bool,
    /// On RC, the only queue pair that its packets may come through.
    qp: Option<u32>,
    /// What its packets must show, once we have said hello; and what ours must, once it has.
    ours: Option<u32>,
    theirs: Option<u32>,
    /// The packets that wait for the connection. `None` once it is ready and they have gone.
    early: Option<VecDeque<Vec<u8>>>,
    /// The ways of our transfers on each rail, and our ends of its own.
    lines: [Line; RAILS],
    ends: [Option<QueuePair>; RAILS],
    /// Our accesses whose ends the engine has yet to hear of, and whether some of those have failed.
    accesses: u32,
    has_refusals: bool,
    has_failed: bool,
    /// Whether something has waited for it since its last packet.
    is_awaited: bool,
}

/// What has gone through the lane.
#[derive(Default)]
pub(super) struct Counts {
    pub packets: u64,
    pub transfers: u64,
    pub redone: u64,
    pub strays: u64,
}

pub(super) struct Connected {
    pub lane: Lane,
    /// By peer, for those that this lane leads to. Each is made on first use.
    connections: Vec<Option<Option<Box<Connection>>>>,
    /// The peers that have `early` packets, or may get some.
    starting: Vec<Peer>,
    outlets: Vec<Outlet>,
    inlet: Inlet,
    outgoing: Buffers,
    credits: Credits<Growing>,
    /// Packets that wait for the engine.
    backlog: VecDeque<(Peer, Arrival)>,
    jobs: Jobs,
    /// When the cards of the peers that are awaited are next asked for a sign.
    probe_at: Nanos,
    /// To be sent over UD.
    pub wire_ups: VecDeque<(Peer, WireUp)>,
    /// Peers that must be given up, and rails that have been.
    pub failures: Vec<(Peer, Fault, String)>,
    pub warnings: Vec<String>,
    pub counts: Counts,
}

fn connection(all: &mut [Option<Option<Box<Connection>>>], peer: Peer) -> Option<&mut Connection> {
    all.get_mut(peer.index())?.as_mut()?.as_deref_mut()
}

impl Connected {
    /// A rail that fails is left out with those behind it, unless it is the first.
    pub fn new(lane: Lane, rails: &[Arc<Rail>], depth: u16) -> Result<Connected, Error> {
        let open = |rail: &Arc<Rail>, depth: u16| {
            let mut outlet = Outlet::new(rail, crate::mode(lane), depth)?;
            let receives = Receives::shared(&outlet.completions, depth)?;
            if lane == Lane::DcMlx5 {
                outlet.start_dc(&receives)?;
            } else {
                // So that a card which cannot make one is found out now.
                outlet
                    .answer(&sinew_core::wire::Gate { qp: 2, key: 0, port: rail.address }, None)?;
            }
            Ok((outlet, receives))
        };
        let (first, receives) = open(&rails[0], depth)?;
        let (incoming, outgoing) = (
            Buffers::new(&rails[0].device, depth, BUFFER)?,
            Buffers::new(&rails[0].device, (depth / 2).min(256), BUFFER)?,
        );
        let others =
            rails[1..].iter().map_while(|rail| open(rail, 1).ok()).map(|(outlet, _)| outlet);
        let mut inlet = Inlet { receives, buffers: incoming };
        Ok(Connected {
            lane,
            connections: Vec::new(),
            starting: Vec::new(),
            outlets: [first].into_iter().chain(others).collect(),
            credits: Credits::new(inlet.post(true)),
            inlet,
            outgoing,
            backlog: VecDeque::with_capacity(depth.into()),
            jobs: Jobs::default(),
            probe_at: Nanos::NEVER,
            wire_ups: VecDeque::with_capacity(64),
            failures: Vec::new(),
            warnings: Vec::new(),
            counts: Counts::default(),
        })
    }

    pub fn rails(&self) -> usize {
        self.outlets.len()
    }

    pub fn queues(&mut self) -> impl Iterator<Item = &mut Completions> {
        self.outlets.iter_mut().map(|outlet| &mut outlet.completions)
    }

    /// This lane leads to `peer`.
    pub fn admit(&mut self, peer: Peer) {
        self.connections.resize_with(self.connections.len().max(peer.index() + 1), || None);
        self.connections[peer.index()].get_or_insert(None);
    }

    #[inline]
    pub fn serves(&self, peer: Peer) -> bool {
        self.connections.get(peer.index()).is_some_and(Option::is_some)
    }

    fn give_up(&mut self, peer: Peer, rail: usize, failure: Failure) {
        let name = &self.outlets[rail].rail.name;
        self.fail(peer, Fault::Silent, format!("on {name}, {failure}; see its own output for whether it ended, and check the ports at both ends"));
    }

    fn fail(&mut self, peer: Peer, fault: Fault, detail: String) {
        if connection(&mut self.connections, peer)
            .is_some_and(|connection| !std::mem::replace(&mut connection.has_failed, true))
        {
            self.failures.push((peer, fault, detail));
        }
    }

    fn free(&mut self, notes: impl IntoIterator<Item = Note>) {
        self.outgoing.free.extend(notes.into_iter().filter_map(|note| match note {
            Note::Packet(slot) => Some(slot),
            Note::Piece(_, slot) => slot,
        }));
    }

    #[inline]
    fn settle(&mut self, rail: usize, completion: &Completion) {
        match self.outlets[rail].settle(completion) {
            Some((_, Ok(Some(Note::Packet(slot))))) => self.outgoing.free.push(slot),
            Some((_, Ok(Some(Note::Piece(job, slot))))) => self.land_piece(job, slot),
            Some((Flow { peer, transfers: true }, Err(failure))) => {
                self.break_line(peer, rail, failure)
            }
            Some((Flow { peer, .. }, Err(failure))) => self.give_up(peer, rail, failure),
            _ => {}
        }
    }

    /// Does all that needs no engine. Returns whether anything happened.
    #[inline]
    pub fn tend(&mut self) -> bool {
        let mut progressed = false;
        for rail in 0..self.outlets.len() {
            while let Some((completion, scattered)) = self.outlets[rail].completions.poll() {
                progressed = true;
                if completion.is_receive && rail == 0 {
                    self.inlet
                        .land(&completion, scattered)
                        .into_iter()
                        .for_each(|arrival| self.take_packet(arrival, &completion));
                }
                if !completion.is_receive || completion.outcome.is_err() {
                    self.settle(rail, &completion);
                }
            }
            progressed |= self.outlets[rail].tend();
        }
        if progressed {
            self.pump_all();
        }
        progressed
    }

    pub fn has_news(&self) -> bool {
        !self.backlog.is_empty() || self.jobs.have_ended()
    }

    pub fn deadline(&self) -> Nanos {
        let urgent = if self.failures.is_empty() { Nanos::NEVER } else { Nanos(0) };
        self.outlets
            .iter()
            .map(Outlet::deadline)
            .fold(self.credits.deadline().min(urgent).min(self.probe_at), Nanos::min)
    }

    /// Drops all that is held about a peer. The card then leaves its operations' buffers alone.
    pub fn forget(&mut self, peer: Peer) {
        self.stop_transfers(peer);
        self.wire_ups.retain(|wire_up| wire_up.0 != peer);
        self.failures.retain(|failure| failure.0 != peer);
        let Some(connection) =
            self.connections.get_mut(peer.index()).and_then(Option::take).flatten()
        else {
            return;
        };
        let notes = connection
            .route
            .map(|route| self.outlets[0].cut(&route, Flow { peer, transfers: false }));
        self.free(notes.into_iter().flatten());
        self.credits.close(peer);
        let theirs = self.backlog.iter().filter(|packet| packet.0 == peer);
        self.inlet.buffers.free.extend(theirs.map(|packet| packet.1.slot));
        self.backlog.retain(|packet| packet.0 != peer);
        // Others may be waiting for the buffers and the room that it had.
        self.pump_all();
    }
}
