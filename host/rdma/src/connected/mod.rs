//! The RC and DC lanes. Each packet is one send, into a receive queue that all peers share.
//!
//! A peer's `ud` connection carries the wire-up messages that set this up and pass credits, and tells of its end.
//!
//! A peer outside the job has RC only. Of its queue pairs here only the responders take reads and writes, and
//! they are in a protection domain of its own.

mod flows;
mod memory;
mod packets;
mod transfers;
mod wireup;

use crate::costs::BUFFER;
use crate::queues::{Arrival, Buffers, ReceiveQueue};
use crate::rail::Rail;
use flows::{Flow, Held, Owner, RailQueues};
use memory::Registrations;
use sinew_base::tables::Growing;
use sinew_base::transport::{Loss, WorkerContext};
use sinew_core::engine::Fault;
use sinew_core::rc::{Credits, RAILS, WireUpState};
use sinew_core::route::Lane;
use sinew_core::wire::WireUp;
use sinew_core::{Nanos, Peer};
use sinew_hw::verbs::{Error, QueuePair};
use sinew_hw::{Completion, Failure};
use std::collections::VecDeque;
use std::sync::Arc;
use transfers::{RdmaPath, Transfers};

#[derive(Default)]
struct Connection {
    wire_up: WireUpState,
    /// Its number for us, and how many rails we both have.
    our_number: u32,
    rails: usize,
    is_of_job: bool,
    /// The flow of our packets.
    flow: Option<Flow>,
    /// The packets that wait for the wire-up. `None` once that is over and they have gone.
    early: Option<VecDeque<Vec<u8>>>,
    /// On each rail, the path of our transfers, and the queue pair that answers the peer's.
    paths: [RdmaPath; RAILS],
    responders: [Option<QueuePair>; RAILS],
    /// Our accesses whose ends the engine has yet to hear of, and whether some of those have failed.
    accesses: u32,
    has_refusals: bool,
    has_failed: bool,
    /// What the card knows of that failure.
    loss: Option<Loss>,
    /// Whether something has waited for it since its last packet.
    is_awaited: bool,
}

/// By peer: `None` if it is on another lane, and `Some(None)` until its connection is first used.
#[derive(Default)]
struct Connections(Vec<Option<Option<Box<Connection>>>>);

impl Connections {
    #[inline]
    fn get(&mut self, peer: Peer) -> Option<&mut Connection> {
        self.0.get_mut(peer.index())?.as_mut()?.as_deref_mut()
    }
}

#[derive(Default)]
pub struct Counts {
    packets: u64,
    transfers: u64,
    redone: u64,
    pub strays: u64,
}

pub struct Connected {
    context: Arc<WorkerContext>,
    pub lane: Lane,
    connections: Connections,
    /// The peers that have `early` packets, or may get some.
    starting: Vec<Peer>,
    pub rails: Vec<RailQueues>,
    incoming: ReceiveQueue,
    outgoing: Buffers,
    credits: Credits<Growing>,
    /// Packets that wait for the engine.
    backlog: VecDeque<(Peer, Arrival)>,
    transfers: Transfers,
    pub memory: Registrations,
    /// When the peers that are awaited are next probed.
    probe_at: Nanos,
    polls: u8,
    /// To be sent over UD.
    pub wire_ups: VecDeque<(Peer, WireUp)>,
    /// The peers that must be given up.
    pub failures: Vec<(Peer, Fault)>,
    pub counts: Counts,
}

impl Connected {
    /// A rail that fails is left out with those behind it, unless it is the first.
    pub fn new(
        context: &Arc<WorkerContext>,
        lane: Lane,
        rails: &[Arc<Rail>],
        depth: u16,
    ) -> Result<Connected, Error> {
        let (first, receives) = RailQueues::new(&rails[0], lane, depth)?;
        let buffers = Buffers::new(&rails[0].device, depth, BUFFER)?;
        let outgoing = Buffers::new(&rails[0].device, (depth / 2).min(256), BUFFER)?;
        let others =
            rails[1..].iter().map_while(|rail| Some(RailQueues::new(rail, lane, 1).ok()?.0));
        let queues = Vec::from_iter([first].into_iter().chain(others));
        let mut incoming = ReceiveQueue { receives, buffers };
        Ok(Connected {
            context: context.clone(),
            lane,
            connections: Connections::default(),
            starting: Vec::new(),
            memory: Registrations::new(context, &rails[..queues.len()]),
            rails: queues,
            credits: Credits::new(incoming.post(true)),
            incoming,
            outgoing,
            backlog: VecDeque::with_capacity(depth.into()),
            transfers: Transfers::default(),
            probe_at: Nanos::NEVER,
            polls: 0,
            wire_ups: VecDeque::with_capacity(64),
            failures: Vec::new(),
            counts: Counts::default(),
        })
    }

    /// This lane leads to `peer` from now on.
    pub fn admit(&mut self, peer: Peer) {
        let all = &mut self.connections.0;
        all.resize_with(all.len().max(peer.index() + 1), || None);
        all[peer.index()].get_or_insert(None);
    }

    #[inline]
    pub fn serves(&self, peer: Peer) -> bool {
        self.connections.0.get(peer.index()).is_some_and(Option::is_some)
    }

    #[cold]
    fn give_up(&mut self, peer: Peer, rail: usize, failure: Failure) {
        let name = &self.rails[rail].rail.name;
        self.fail(peer, Fault::Silent, Some(format!("on {name}, {failure}; see its own output for whether it ended, and check the ports at both ends")));
    }

    #[cold]
    fn fail(&mut self, peer: Peer, fault: Fault, detail: Option<String>) {
        if let Some(state) = self.connections.get(peer).filter(|state| !state.has_failed) {
            (state.has_failed, state.loss) = (true, detail.map(|it| Loss::new(peer, fault, it)));
            self.failures.push((peer, fault));
        }
    }

    #[inline]
    fn complete_send(&mut self, rail: usize, completion: &Completion) {
        match self.rails[rail].complete(completion) {
            Some((_, Ok(Some(Held::Packet(slot))))) => self.outgoing.free.push(slot),
            Some((_, Ok(Some(Held::Piece(number, slot))))) => self.complete_piece(number, slot),
            Some((Owner::Transfers(peer), Err(failure))) => self.break_path(peer, rail, failure),
            Some((Owner::Packets(peer), Err(failure))) => self.give_up(peer, rail, failure),
            _ => {}
        }
    }

    /// Does all that needs no engine. Returns whether anything happened.
    #[inline]
    pub fn poll(&mut self) -> bool {
        let mut progressed = false;
        for rail in 0..self.rails.len() {
            while let Some((completion, inline)) = self.rails[rail].completions.poll() {
                progressed = true;
                if completion.is_receive
                    && rail == 0
                    && let Some(arrival) = self.incoming.complete(&completion, inline)
                {
                    self.take_packet(arrival, &completion);
                }
                if !completion.is_receive || completion.outcome.is_err() {
                    self.complete_send(rail, &completion);
                }
            }
            progressed |= self.rails[rail].tend();
        }
        if progressed {
            self.post_all_pieces();
        }
        progressed
    }

    pub fn deadline(&self) -> Nanos {
        let urgent = if self.failures.is_empty() { Nanos::NEVER } else { Nanos(0) };
        let earliest = self.credits.deadline().min(urgent).min(self.probe_at);
        self.rails.iter().map(RailQueues::deadline).fold(earliest, Nanos::min)
    }

    /// Ends a peer's connection, so that the card leaves its operations' buffers alone. Returns what the card
    /// knows of its failure.
    pub fn forget(&mut self, peer: Peer) -> Option<Loss> {
        self.stop_transfers(peer);
        self.wire_ups.retain(|wire_up| wire_up.0 != peer);
        self.failures.retain(|failure| failure.0 != peer);
        let state = self.connections.0.get_mut(peer.index())?.take()??;
        let mut held = state.flow.map(|flow| self.rails[0].cancel(&flow)).unwrap_or_default();
        while let Some(Held::Packet(slot)) = held.pop() {
            self.outgoing.free.push(slot);
        }
        self.credits.close(peer);
        let theirs = self.backlog.iter().filter(|packet| packet.0 == peer);
        self.incoming.buffers.free.extend(theirs.map(|packet| packet.1.slot));
        self.backlog.retain(|packet| packet.0 != peer);
        // Others may be waiting for the buffers and the room that it had.
        self.post_all_pieces();
        state.loss
    }

    pub fn summary(&self) -> String {
        let Counts { packets, transfers, redone, strays } = self.counts;
        format!(
            "sent {packets} packets; started {transfers} transfers, {redone} of them done again in packets; dropped {strays} strays"
        )
    }
}
