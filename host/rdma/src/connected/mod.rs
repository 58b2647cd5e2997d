//! The RC and DC lanes. Each packet is one send, into a receive queue that all peers share.
//!
//! A peer's `ud` connection carries the wire-up messages that set this up and pass credits, and tells of its end.
//! If the two first ports fail to reach each other, it carries the packets too.
//!
//! A peer outside the job has RC only. Of its queue pairs here only the responders take reads and writes, and
//! they are in a protection domain of its own.

mod failover;
mod flows;
mod memory;
mod packets;
mod paths;
mod puts;
mod transfers;
mod wireup;

use crate::costs::BUFFER;
use crate::queues::{Arrival, Buffers, ReceiveQueue, SLAB};
use crate::rail::{Health, Rail};
use flows::{Flow, Held, Owner, RailQueues};
use memory::Registrations;
use packets::KeptPacket;
use paths::RdmaPath;
use puts::{AccessTarget, UNCOUNTED};
use sinew_base::sys::machine;
use sinew_base::tables::Growing;
use sinew_base::transport::{Loss, WorkerContext};
use sinew_core::engine::{Fault, Inbox, Intake};
use sinew_core::memory::Foreign;
use sinew_core::rc::{Credits, WireUpState};
use sinew_core::route::Lane;
use sinew_core::wire::{CardPort, WireUp};
use sinew_core::{Nanos, Peer, config};
use sinew_hw::verbs::{Error, QueuePair};
use sinew_hw::{Completion, Failure};
use std::collections::VecDeque;
use std::sync::Arc;
use transfers::Transfers;

/// By default the receive buffers grow to this many, within a quarter of what may be pinned.
const MOST_BUFFERS: u16 = 4096;

#[derive(Default)]
struct Connection {
    wire_up: WireUpState,
    /// Its number for us, and its ports.
    our_number: u32,
    rails: Vec<CardPort>,
    is_of_job: bool,
    /// The flow of our packets.
    flow: Option<Flow>,
    /// How many of them have been posted, and how many of the peer's have come.
    sent: u32,
    received: u32,
    /// On DC, how many of its writes have landed here.
    puts_landed: u32,
    /// After a failure, how many had been posted before the first that is kept.
    kept_from: u32,
    /// The packets that wait for the wire-up, or for `ud`. `None` while they go straight to the flow.
    early: Option<VecDeque<KeptPacket>>,
    /// In a failover: until when the peer may answer, and the card's failure if that is what began it.
    answer_by: Option<Nanos>,
    suspicion: Option<Failure>,
    /// By number: the paths of our transfers, and the queue pairs that answer the peer's.
    paths: Vec<RdmaPath>,
    responders: Vec<Option<QueuePair>>,
    /// Our accesses whose ends the engine has yet to hear of, and whether some of those have failed.
    accesses: u32,
    has_refusals: bool,
    /// The number of the latest, which may since have gone to another transfer.
    latest_access: usize,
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
    health: Arc<Health>,
    pub lane: Lane,
    connections: Connections,
    /// The peers that have `early` packets, or may get some.
    starting: Vec<Peer>,
    /// Those that are on their way from the first ports to `ud`.
    pub leaving: Vec<Peer>,
    /// DC has one, on the first rail.
    access_target: Option<AccessTarget>,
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
    /// Counts polls. When it is 0, the next looks for sends that have ended.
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
        health: &Arc<Health>,
        lane: Lane,
        rails: &[Arc<Rail>],
        depth: u16,
    ) -> Result<Connected, Error> {
        let affordable = machine::pinnable().map_or(u64::MAX, |limit| limit / 4 / BUFFER as u64);
        let most = match context.settings.count(&config::IB_QUEUE_LEN) {
            Some(_) => depth,
            None => depth.max(affordable.min(MOST_BUFFERS.into()) as u16 / SLAB * SLAB),
        };
        let uncounted = if lane == Lane::DcMlx5 { UNCOUNTED } else { 0 };
        let (first, receives) = RailQueues::new(&rails[0], lane, most, uncounted)?;
        let access_target = (uncounted > 0).then(|| AccessTarget::new(&first)).transpose()?;
        let buffers = Buffers::growing(&rails[0], depth, most, BUFFER)?;
        let outgoing = Buffers::new(&rails[0], (depth / 2).min(256), BUFFER)?;
        let others =
            rails[1..].iter().map_while(|rail| Some(RailQueues::new(rail, lane, 1, 0).ok()?.0));
        let queues = Vec::from_iter([first].into_iter().chain(others));
        let mut incoming = ReceiveQueue { receives, buffers };
        Ok(Connected {
            context: context.clone(),
            health: health.clone(),
            lane,
            connections: Connections::default(),
            starting: Vec::new(),
            leaving: Vec::new(),
            memory: Registrations::new(context, health, &rails[..queues.len()], lane),
            rails: queues,
            access_target,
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
    fn give_up(&mut self, peer: Peer, failure: Failure) {
        let name = &self.rails[0].rail.name;
        self.fail(peer, Fault::Silent, Some(format!("on {name}, {failure}; see its own output for whether it ended, and check the ports at both ends")));
    }

    #[cold]
    fn fail(&mut self, peer: Peer, fault: Fault, detail: Option<String>) {
        if let Some(state) = self.connections.get(peer).filter(|state| !state.has_failed) {
            (state.has_failed, state.loss) = (true, detail.map(|it| Loss::new(peer, fault, it)));
            self.failures.push((peer, fault));
        }
    }

    #[inline(never)]
    fn complete_send(&mut self, rail: usize, completion: &Completion) {
        match self.rails[rail].complete(completion) {
            Some((_, Ok(Some(Held::Packet(slot))))) => self.outgoing.free.push(slot),
            Some((_, Ok(Some(Held::Piece(number, slot))))) => {
                self.complete_piece(number as usize, slot)
            }
            Some((Owner::Transfers(peer, path), Err(failure))) => {
                self.break_path(peer, path.into(), failure)
            }
            Some((Owner::Packets(peer), Err(failure))) => self.break_first_ports(peer, failure),
            _ => {}
        }
    }

    /// The same, for an entry of the first rail that has succeeded. The engine hears at once of a transfer that it ends.
    #[inline(never)]
    fn complete_at_once(&mut self, qp: u32, mark: u16, inbox: &mut impl Inbox) {
        let completion =
            Completion { qp, mark, is_receive: false, length: 0, immediate: 0, outcome: Ok(()) };
        match self.rails[0].complete(&completion) {
            Some((_, Ok(Some(Held::Packet(slot))))) => self.outgoing.free.push(slot),
            Some((_, Ok(Some(Held::Piece(number, slot))))) => {
                let has_ended = self.take_piece(number as usize, slot);
                if has_ended {
                    self.report_transfer(number as usize, inbox);
                }
            }
            _ => {}
        }
        self.post_all_pieces();
    }

    #[inline(always)]
    fn poll_rail(&mut self, rail: usize) -> bool {
        let mut progressed = false;
        while let Some((completion, inline)) = self.rails[rail].completions.poll() {
            progressed = true;
            if rail == 0 && self.access_target.as_ref().is_some_and(|it| it.has(&completion)) {
                self.count_put(&completion);
                continue;
            }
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
        progressed | self.rails[rail].tend()
    }

    /// Does all that needs no engine. Returns whether anything happened.
    pub fn poll(&mut self) -> bool {
        let progressed = (0..self.rails.len()).fold(false, |any, rail| self.poll_rail(rail) | any);
        if progressed {
            self.post_all_pieces();
        }
        progressed
    }

    /// A poll of the first rail alone, for a lane that [is settled](Connected::is_settled). It gives each packet
    /// straight to the engine. Returns whether that has been enough: timers and all that is unusual need a full poll.
    #[inline(always)]
    pub fn poll_first(&mut self, inbox: &mut impl Inbox) -> bool {
        if self.has_news() {
            return false;
        }
        while let Some(first) = self.rails.first_mut()
            && let Some((completion, inline)) = first.completions.poll_directly()
        {
            if completion.outcome.is_ok() && !completion.is_receive {
                self.complete_at_once(completion.qp, completion.mark, inbox);
                if self.has_news() || !self.failures.is_empty() || !self.leaving.is_empty() {
                    return false;
                }
                continue;
            } else if self.access_target.as_ref().is_some_and(|it| it.has(&completion)) {
                self.count_put(&{ completion });
                continue;
            }
            let arrival =
                if completion.is_receive { self.incoming.take(&completion) } else { None };
            let Some(arrival @ Arrival { slot, length }) =
                arrival.filter(|_| completion.outcome.is_ok())
            else {
                self.take_failure(arrival, &{ completion });
                return false;
            };
            let bytes =
                inline.unwrap_or_else(|| self.incoming.buffers.bytes(slot, length as usize));
            let (connections, credits) = (&mut self.connections, &mut self.credits);
            let Ok((from, packet)) = packets::admit(connections, credits, bytes, completion.qp)
            else {
                self.incoming.keep(arrival, inline);
                self.take_packet(arrival, &{ completion });
                return false;
            };
            let intake = inbox.packet(from, packet, Foreign::EMPTY);
            if intake == Intake::Later {
                self.incoming.keep(arrival, inline);
                self.backlog.push_back((from, arrival));
                return false;
            }
            self.release(from, slot, intake);
            self.memory.sweep(inbox);
            if self.credits.is_due() || self.incoming.has_many_free() {
                self.give_credits();
                if !self.wire_ups.is_empty() {
                    return false;
                }
            }
            if intake != Intake::Taken {
                return intake == Intake::Enough;
            }
        }
        if self.rails[0].rotate() {
            self.post_all_pieces();
            return false;
        }
        true
    }

    #[cold]
    fn take_failure(&mut self, arrival: Option<Arrival>, completion: &Completion) {
        if let Some(arrival) = arrival {
            self.take_packet(arrival, completion);
        }
        if completion.outcome.is_err() {
            self.complete_send(0, completion);
        }
    }

    /// Whether transfers have ended that the engine has yet to hear of.
    #[inline(always)]
    pub fn has_news(&self) -> bool {
        !self.transfers.ended.is_empty()
    }

    /// Whether all that is under way is on the first rail, and needs nothing of `ud`.
    pub fn is_settled(&self) -> bool {
        let waiting =
            [self.starting.len(), self.leaving.len(), self.wire_ups.len(), self.backlog.len()];
        waiting == [0; 4]
            && self.lane.is_direct()
            && !self.memory.has_parts_to_give()
            && !self.memory.has_outside_reader()
            && self.rails[1..].iter().all(RailQueues::is_idle)
    }

    pub fn deadline(&self) -> Nanos {
        let urgent = match () {
            () if !self.failures.is_empty() || self.memory.has_parts_to_give() => Nanos(0),
            () if !self.leaving.is_empty() => sinew_base::sys::now() + Nanos::millis(5),
            () => Nanos::NEVER,
        };
        let earliest = self.credits.deadline().min(urgent).min(self.probe_at);
        self.rails.iter().map(RailQueues::deadline).fold(earliest, Nanos::min)
    }

    /// Ends a peer's connection, so that the card leaves its operations' buffers alone. Returns what the card
    /// knows of its failure.
    pub fn forget(&mut self, peer: Peer) -> Option<Loss> {
        self.stop_transfers(peer);
        self.memory.revoke(peer);
        self.wire_ups.retain(|wire_up| wire_up.0 != peer);
        self.failures.retain(|failure| failure.0 != peer);
        let state = self.connections.0.get_mut(peer.index())?.take()??;
        if let Some(flow) = &state.flow {
            self.rails[0].cancel_packets(flow, &mut self.outgoing);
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
