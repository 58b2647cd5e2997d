//! The RC and DC lanes. Each packet is one send, into a receive queue that all peers share.
//!
//! A peer's `ud` connection carries the memos that set this up and pass credits, and tells of its end.

mod outlet;
mod transfers;
mod wireup;

pub(crate) use transfers::Local;

use super::Rail;
use super::buffers::{Arrival, Buffers, Inlet};
use crate::lane::route::Lane;
use crate::sys;
use crate::tables::Growing;
use outlet::{Flow, Note, Outlet, Route};
use sinew_core::engine::{Fault, Inbox, Intake};
use sinew_core::memory::{Foreign, SendBuffer};
use sinew_core::rc::{Credits, RAILS};
use sinew_core::wire::{Header, Memo, Prefix};
use sinew_core::{Nanos, Peer};
use sinew_hw::verbs::{Completions, Error, QueuePair, Receives};
use sinew_hw::{Completion, Data, Failure, Operation, Remote};
use std::collections::VecDeque;
use std::sync::Arc;
use transfers::{Jobs, Line};
use zerocopy::IntoBytes;

const BUFFER: usize = 8 << 10;
/// The longest packet, with its header.
pub(super) const PACKET: usize = BUFFER - size_of::<Prefix>();

#[derive(Default)]
struct Connection {
    /// Its number for us, and how many rails it has.
    alias: u32,
    rails: usize,
    route: Option<Route>,
    /// What its packets must show, once we have said hello; and what ours must, once it has.
    ours: Option<u32>,
    theirs: Option<u32>,
    /// The ways of our transfers on each rail, and our ends of its own.
    lines: [Line; RAILS],
    ends: [Option<QueuePair>; RAILS],
    /// Our accesses whose ends the engine has yet to hear of, and whether some of those have failed.
    accesses: u32,
    has_refusals: bool,
    has_failed: bool,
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
    outlets: Vec<Outlet>,
    inlet: Inlet,
    outgoing: Buffers,
    credits: Credits<Growing>,
    /// Packets that wait for the engine.
    backlog: VecDeque<(Peer, Arrival)>,
    jobs: Jobs,
    /// To be sent over UD.
    pub memos: VecDeque<(Peer, Memo)>,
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
            let mut outlet = Outlet::new(rail, lane.mode(), depth)?;
            let receives = Receives::shared(&outlet.completions, depth)?;
            if lane == Lane::DcMlx5 {
                outlet.start_dc(&receives)?;
            } else {
                // So that a card which cannot make one is found out now.
                outlet.answer(&sinew_core::wire::Gate { qp: 2, key: 0, port: rail.address })?;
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
            outlets: [first].into_iter().chain(others).collect(),
            credits: Credits::new(inlet.post(true)),
            inlet,
            outgoing,
            backlog: VecDeque::with_capacity(depth.into()),
            jobs: Jobs::default(),
            memos: VecDeque::with_capacity(64),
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
        self.connections[peer.index()] = Some(None);
    }

    #[inline]
    pub fn serves(&self, peer: Peer) -> bool {
        self.connections.get(peer.index()).is_some_and(Option::is_some)
    }

    #[inline]
    pub fn send<H: Header>(&mut self, to: Peer, header: &H, payload: SendBuffer) -> bool {
        let Some(Connection {
            route: Some(route),
            theirs: Some(ticket),
            alias,
            accesses: 0,
            has_failed: false,
            ..
        }) = connection(&mut self.connections, to)
        else {
            return false;
        };
        let flow = Flow { peer: to, transfers: false };
        if !self.credits.allow(to, |to, slip| self.memos.push_back((to, Memo::Slip(slip)))) {
            return false;
        }
        let Some((index, inline)) = self.outlets[0].claim(route, flow) else { return false };
        let (front, length) = (
            size_of::<Prefix>() + size_of::<H>(),
            size_of::<Prefix>() + size_of::<H>() + payload.len(),
        );
        let mut prefix = || Prefix::new(*ticket, Peer(*alias), self.credits.spend(to));
        let posted = match payload.as_slice().filter(|_| length <= inline) {
            // SAFETY: it fits.
            Some(bytes) => unsafe {
                self.outlets[0].post(
                    index,
                    route,
                    Operation::Send,
                    Data::Inline(&[prefix().as_bytes(), header.as_bytes(), bytes]),
                    None,
                )
            },
            None => {
                let Some(slot) = self.outgoing.free.pop() else { return false };
                let (head, rest) = self.outgoing.bytes(slot, length).split_at_mut(front);
                head[..size_of::<Prefix>()].copy_from_slice(prefix().as_bytes());
                head[size_of::<Prefix>()..].copy_from_slice(header.as_bytes());
                payload.read(rest);
                // SAFETY: the slot is freed by its note.
                unsafe {
                    self.outlets[0].post(
                        index,
                        route,
                        Operation::Send,
                        Data::Registered(self.outgoing.slice(slot, length)),
                        Some(Note::Packet(slot)),
                    )
                }
            }
        };
        self.counts.packets += 1;
        posted.map_err(|note| self.refused(flow.peer, note)).is_ok()
    }

    /// A peer's queue pair has refused a packet, so it has failed.
    #[cold]
    fn refused(&mut self, peer: Peer, note: Option<Note>) {
        self.free(note);
        self.give_up(peer, 0, Failure::Flushed);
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
    fn take_packet(&mut self, arrival: Arrival) {
        let from = Prefix::parse(self.inlet.buffers.bytes(arrival.slot, arrival.length as usize))
            .ok()
            .and_then(|(ticket, from, credits, _)| {
                connection(&mut self.connections, from)
                    .filter(|connection| connection.ours == Some(ticket))
                    .map(|_| (from, credits))
            });
        match from.map(|(from, credits)| (from, self.credits.arrive(from, credits))) {
            Some((from, Ok(()))) => return self.backlog.push_back((from, arrival)),
            Some((from, Err(_))) => self.fail(
                from,
                Fault::Malformed,
                "it sent a packet without a credit; run the same version of Sinew on every rank"
                    .into(),
            ),
            None => {}
        }
        self.counts.strays += 1;
        self.credits.stray();
        self.inlet.buffers.free.push(arrival.slot);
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
        let mut stirred = false;
        for rail in 0..self.outlets.len() {
            while let Some((completion, scattered)) = self.outlets[rail].completions.poll() {
                stirred = true;
                if completion.is_receive && rail == 0 {
                    self.inlet
                        .land(&completion, scattered)
                        .into_iter()
                        .for_each(|arrival| self.take_packet(arrival));
                }
                if !completion.is_receive || completion.outcome.is_err() {
                    self.settle(rail, &completion);
                }
            }
            stirred |= self.outlets[rail].tend();
        }
        if stirred {
            self.pump_all();
        }
        stirred
    }

    /// Posts the buffers that are free, and gives out credits for them.
    #[inline]
    pub fn restock(&mut self) {
        let posted = self.inlet.post(self.credits.is_short());
        self.credits.replenish(posted);
        self.credits.tend(sys::now, |to, slip| self.memos.push_back((to, Memo::Slip(slip))));
    }

    /// Tells the engine of the transfers that have ended and the packets that have come. Returns whether
    /// it took them all.
    #[inline]
    pub fn deliver(&mut self, inbox: &mut impl Inbox) -> bool {
        self.report_jobs(inbox);
        while let Some(&(from, Arrival { slot, length })) = self.backlog.front() {
            let packet = self
                .inlet
                .buffers
                .bytes(slot, length as usize)
                .get(size_of::<Prefix>()..)
                .unwrap_or_default();
            match inbox.packet(from, packet, Foreign::EMPTY) {
                Intake::Later => return false,
                Intake::Broken => self.fail(from, Fault::Malformed, String::new()),
                Intake::Taken | Intake::Enough => {}
            }
            self.backlog.pop_front();
            self.inlet.buffers.free.push(slot);
            self.credits.consume(from);
        }
        true
    }

    pub fn has_news(&self) -> bool {
        !self.backlog.is_empty() || self.jobs.have_ended()
    }

    pub fn deadline(&self) -> Nanos {
        let urgent = if self.failures.is_empty() { Nanos::NEVER } else { Nanos(0) };
        self.outlets
            .iter()
            .map(Outlet::deadline)
            .fold(self.credits.deadline().min(urgent), Nanos::min)
    }

    /// Whether the peer's card has all our packets. Call it, and poll, until it does.
    pub fn is_delivered(&mut self, peer: Peer) -> bool {
        let flow = Flow { peer, transfers: false };
        let Some(Connection { route: Some(route), has_failed: false, .. }) =
            connection(&mut self.connections, peer)
        else {
            return true;
        };
        let (open, quiet) = self.outlets[0].open(route, flow);
        if quiet > 0
            && let Some((index, _)) = self.outlets[0].claim(route, flow)
        {
            // SAFETY: it has no data. It needs no key and no receive, and completes after all before it.
            let posted = unsafe {
                self.outlets[0].post(
                    index,
                    route,
                    Operation::Write(Remote::default()),
                    Data::Inline(&[]),
                    None,
                )
            };
            posted.unwrap_or_else(|note| self.refused(flow.peer, note));
        }
        open == 0
    }

    /// Drops all that is held about a peer. The card then leaves its operations' buffers alone.
    pub fn forget(&mut self, peer: Peer) {
        self.memos.retain(|memo| memo.0 != peer);
        self.failures.retain(|failure| failure.0 != peer);
        let Some(connection) =
            self.connections.get_mut(peer.index()).and_then(Option::take).flatten()
        else {
            return;
        };
        let lines = connection
            .lines
            .iter()
            .map(|line| &line.route)
            .enumerate()
            .map(|(rail, route)| (rail, route, true));
        for (rail, route, transfers) in lines.chain([(0, &connection.route, false)]) {
            let notes =
                route.as_ref().map(|route| self.outlets[rail].cut(route, Flow { peer, transfers }));
            self.free(notes.into_iter().flatten());
        }
        self.jobs.forget(peer);
        self.credits.close(peer);
        self.backlog.retain(|&(from, arrival)| {
            from != peer || (self.inlet.buffers.free.push(arrival.slot), false).1
        });
    }
}
