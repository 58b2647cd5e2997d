//! The engine's packets, each one send.

use super::flows::Claim;
use super::{Connected, Connection, Connections};
use crate::queues::{Arrival, Buffers, SLAB};
use crate::rail::explain;
use sinew_base::sys;
use sinew_base::tables::Growing;
use sinew_core::engine::{Fault, Inbox, Intake};
use sinew_core::memory::{Foreign, SendBuffer};
use sinew_core::rc::{Credits, Failover};
use sinew_core::wire::{Prefix, WireUp};
use sinew_core::{Nanos, Peer};
use sinew_hw::{Completion, Data, Failure, Operation, Remote, Work};
use std::collections::VecDeque;
use zerocopy::IntoBytes;

/// How many packets are taken for a peer that has yet to answer, so that a first send does not wait for it.
const MOST_EARLY: usize = 16;

/// A card answers for its process until that ends, so a probe finds a death long before the time-out.
const PROBE_EVERY: Nanos = Nanos::millis(1000);

/// A packet that waits, without its prefix.
pub struct KeptPacket {
    pub bytes: Vec<u8>,
    /// How many of them are its header.
    pub header: usize,
}

impl KeptPacket {
    /// Gives `send` its header and its payload.
    pub fn offer<T>(&self, send: impl FnOnce(&[u8], SendBuffer) -> T) -> T {
        let (header, payload) = self.bytes.split_at(self.header);
        // SAFETY: no lane uses a payload once it has returned.
        send(header, unsafe { SendBuffer::new(payload.as_ptr(), payload.len()) })
    }
}

/// Why what has arrived is no packet for the engine. It has not been counted.
pub(super) enum Unusual {
    /// It has done its work by arriving.
    Probe(Peer, u8),
    Uncredited(Peer),
    Stray,
}

/// Counts the packet in these `bytes`, which have come through `qp`, and returns it with its sender.
#[inline(always)]
pub(super) fn admit<'a>(
    connections: &mut Connections,
    credits: &mut Credits<Growing>,
    bytes: &'a [u8],
    qp: u32,
) -> Result<(Peer, &'a [u8]), Unusual> {
    let (ticket, from, gained, packet) = Prefix::parse(bytes).map_err(|_| Unusual::Stray)?;
    let is_authentic = |state: &&mut Connection| state.wire_up.is_authentic(ticket, qp);
    let state = connections.get(from).filter(is_authentic).ok_or(Unusual::Stray)?;
    if packet.is_empty() {
        return Err(Unusual::Probe(from, gained));
    }
    credits.arrive(from, gained).map_err(|_| Unusual::Uncredited(from))?;
    (state.is_awaited, state.received) = (false, state.received.wrapping_add(1));
    Ok((from, packet))
}

/// Writes a packet's prefix and header, and returns the room behind them.
#[inline(always)]
fn write_front<'a>(room: &'a mut [u8], prefix: Prefix, header: &[u8]) -> &'a mut [u8] {
    let (front, rest) = room.split_at_mut(size_of::<Prefix>() + header.len());
    front[..size_of::<Prefix>()].copy_from_slice(prefix.as_bytes());
    front[size_of::<Prefix>()..].copy_from_slice(header);
    rest
}

impl Connected {
    #[inline]
    pub fn expect(&mut self, peer: Peer) {
        if let Some(state) = self.connections.get(peer) {
            state.is_awaited = true;
            if self.probe_at == Nanos::NEVER {
                self.probe_at = sys::now() + PROBE_EVERY;
            }
        }
    }

    /// Posts an entry that completes after all before it. For a rank that is an empty write, which needs no
    /// key and no receive. Any other peer takes no writes here, and gets an empty packet.
    fn probe(&mut self, peer: Peer) {
        let is_ready = |state: &&mut Connection| state.early.is_none() && !state.has_failed;
        let Some(state) = self.connections.get(peer).filter(is_ready) else { return };
        if !state.is_of_job {
            self.post(peer, &[], SendBuffer::EMPTY);
        } else if let Some(flow) = &state.flow
            && let Some(Claim { index, .. }) = self.rails[0].claim(flow)
        {
            let work = Work::new(Operation::Write(Remote::default()), Data::Inline(&[]));
            // SAFETY: the wire-up is over, and the entry has no data.
            if unsafe { self.rails[0].post(index, flow, work, None) }.is_err() {
                self.break_first_ports(peer, Failure::Flushed);
            }
        }
    }

    #[cold]
    fn probe_awaited(&mut self) {
        self.probe_at = Nanos::NEVER;
        for peer in (0..self.connections.0.len() as u32).map(Peer) {
            if self.connections.get(peer).is_some_and(|state| state.is_awaited) {
                self.probe(peer);
                self.expect(peer);
            }
        }
    }

    /// Returns whether the packet has been taken, or `None` if it is to go over `ud`.
    #[inline(always)]
    pub fn send(&mut self, to: Peer, header: &[u8], payload: SendBuffer) -> Option<bool> {
        let Some(Connection { early: None, accesses: 0, .. }) = self.connections.get(to) else {
            return self.send_early(to, header, payload);
        };
        let sent = self.post(to, header, payload);
        if !sent {
            self.expect(to);
        }
        Some(sent)
    }

    /// The same for a short packet on an mlx5 lane, if nothing stands in its way. After `None`, use [`Connected::send`].
    #[inline(always)]
    pub fn send_short<const IS_DC: bool>(
        &mut self,
        to: Peer,
        header: &[u8],
        payload: &[u8],
    ) -> Option<()> {
        let state @ Connection { early: None, accesses: 0, has_failed: false, .. } =
            self.connections.get(to)?
        else {
            return None;
        };
        let (flow, ticket) = state.flow.as_ref().zip(state.wire_up.their_ticket)?;
        let (spend, from) = (self.credits.spender(to)?, Peer(state.our_number));
        let lengths = (header.len(), size_of::<Prefix>() + header.len() + payload.len());
        // SAFETY: the peer's hello has connected the flow.
        unsafe {
            self.rails.first_mut()?.post_short::<IS_DC>(
                flow,
                lengths,
                #[inline(always)]
                |room| {
                    let rest = write_front(room, Prefix::new(ticket, from, spend()), header);
                    Foreign::from(payload).read(rest);
                },
            )
        }?;
        (state.sent, self.counts.packets) = (state.sent.wrapping_add(1), self.counts.packets + 1);
        Some(())
    }

    /// Keeps a packet until the wire-up is over, which it starts if need be.
    #[cold]
    fn send_early(&mut self, to: Peer, header: &[u8], payload: SendBuffer) -> Option<bool> {
        if self.connections.get(to).is_none() {
            self.begin(to);
        }
        let Some(Connection { early: Some(early), accesses: 0, wire_up, .. }) =
            self.connections.get(to)
        else {
            return Some(false);
        };
        if wire_up.sending == Failover::Resumed && early.is_empty() {
            return None;
        } else if early.len() >= MOST_EARLY {
            return Some(false);
        }
        let mut bytes = [header, &vec![0; payload.len()]].concat();
        payload.read(&mut bytes[header.len()..]);
        early.push_back(KeptPacket { bytes, header: header.len() });
        self.flush_early();
        Some(true)
    }

    #[cold]
    fn flush_early(&mut self) {
        for peer in std::mem::take(&mut self.starting) {
            let is_starting = |state: &&mut Connection| state.wire_up.sending == Failover::None;
            while let Some(state) = self.connections.get(peer).filter(is_starting) {
                let Some(packet) = state.early.as_mut().and_then(VecDeque::pop_front) else {
                    match state.wire_up.their_ticket {
                        Some(_) => state.early = None,
                        None => self.starting.push(peer),
                    }
                    break;
                };
                let posted = packet.offer(|header, payload| self.try_post(peer, header, payload));
                if posted != Some(true) {
                    let state = self.connections.get(peer).and_then(|state| state.early.as_mut());
                    state.expect("it has just been there").push_front(packet);
                    self.starting.push(peer);
                    if posted == Some(false) {
                        self.break_first_ports(peer, Failure::Flushed);
                    }
                    break;
                }
            }
        }
    }

    #[inline(always)]
    fn post(&mut self, to: Peer, header: &[u8], payload: SendBuffer) -> bool {
        let posted = self.try_post(to, header, payload);
        if posted == Some(false) {
            self.break_first_ports(to, Failure::Flushed);
        }
        posted == Some(true)
    }

    /// `None` if the packet must wait, and `Some(false)` if the peer's queue pair has failed.
    #[inline(always)]
    fn try_post(&mut self, to: Peer, header: &[u8], payload: SendBuffer) -> Option<bool> {
        let state = self.connections.get(to).filter(|state| !state.has_failed)?;
        let (flow, ticket) = state.flow.as_ref().zip(state.wire_up.their_ticket)?;
        let Some(spend) = self.credits.spender(to) else {
            let ask = |to, update| self.wire_ups.push_back((to, WireUp::CreditUpdate(update)));
            self.credits.allow(to, ask);
            return None;
        };
        let front = size_of::<Prefix>() + header.len();
        let fill = |room: &mut [u8]| {
            let rest =
                write_front(room, Prefix::new(ticket, Peer(state.our_number), spend()), header);
            match payload.as_slice() {
                Some(bytes) => _ = Foreign::from(bytes).read(rest),
                None => _ = payload.read(rest),
            }
        };
        let lengths = (header.len(), front + payload.len());
        // SAFETY: the peer's hello has connected the flow.
        let posted = unsafe { self.rails[0].post_packet(flow, &mut self.outgoing, lengths, fill) }?;
        state.sent = state.sent.wrapping_add((posted && !header.is_empty()).into());
        self.counts.packets += 1;
        Some(posted)
    }

    /// Leaves a packet in its buffer, for the engine.
    #[inline(never)]
    pub(super) fn take_packet(&mut self, arrival: Arrival, completion: &Completion) {
        let bytes = self.incoming.buffers.bytes(arrival.slot, arrival.length as usize);
        match admit(&mut self.connections, &mut self.credits, bytes, completion.qp) {
            Ok((from, _)) => return self.backlog.push_back((from, arrival)),
            Err(Unusual::Probe(from, gained)) if self.credits.arrive(from, gained).is_ok() => {
                return self.release(from, arrival.slot, Intake::Taken);
            }
            Err(Unusual::Probe(from, _) | Unusual::Uncredited(from)) => {
                self.reject(from, "without a credit")
            }
            Err(Unusual::Stray) => {
                let sender = self.rails[0].peer_of(completion.qp);
                if let Some(sender) = sender.filter(|_| completion.outcome.is_ok()) {
                    self.reject(sender, "under another's name");
                }
            }
        }
        self.counts.strays += 1;
        self.credits.stray();
        self.incoming.buffers.free.push(arrival.slot);
    }

    /// Frees the buffer of a packet that has been consumed.
    #[inline(always)]
    pub(super) fn release(&mut self, from: Peer, slot: u16, intake: Intake) {
        if intake == Intake::Broken {
            self.drop_broken(from);
        }
        self.incoming.buffers.free.push(slot);
        self.credits.consume(from);
    }

    #[cold]
    fn reject(&mut self, peer: Peer, how: &str) {
        let detail = format!("it sent a packet {how}; run the same version of Sinew on every rank");
        self.fail(peer, Fault::Malformed, Some(detail));
    }

    /// Posts the buffers that are free, and grants credits for them.
    #[inline(never)]
    pub(super) fn give_credits(&mut self) {
        let posted = self.incoming.post(self.credits.is_short());
        self.credits.replenish(posted);
        let post = |to, update| self.wire_ups.push_back((to, WireUp::CreditUpdate(update)));
        self.credits.tend(sys::now, post);
    }

    /// Does that, and all else that is left after a poll: it registers parts, sends early packets, and probes.
    pub fn replenish(&mut self) {
        self.give_credits();
        let Buffers { count, most, .. } = self.incoming.buffers;
        if count < most && self.credits.wants_more() {
            self.add_buffers();
        }
        if self.memory.has_parts_to_give() {
            self.wire_ups.extend(self.memory.next_part());
        }
        if !self.starting.is_empty() {
            self.flush_early();
        }
        let is_probing = self.probe_at != Nanos::NEVER;
        if is_probing && sys::roughly_now() + Nanos::millis(20) >= self.probe_at {
            self.probe_awaited();
        }
    }

    #[cold]
    fn add_buffers(&mut self) {
        let buffers = &mut self.incoming.buffers;
        match buffers.add(&self.rails[0].rail, SLAB) {
            Ok(()) => {
                self.credits.grow(SLAB.into());
                self.give_credits();
            }
            Err(error) => {
                buffers.most = buffers.count;
                let (count, why) = (buffers.count, explain(error));
                self.context.log.info(format_args!("the receive buffers stay at {count}: {why}"));
            }
        }
    }

    /// Tells the engine of the transfers that have ended and the packets that have come. Returns whether
    /// it took them all.
    #[inline(always)]
    pub fn deliver(&mut self, inbox: &mut impl Inbox) -> bool {
        if !self.transfers.ended.is_empty() {
            self.report_transfers(inbox);
        }
        // A send ends with a packet, unless the engine gives it up.
        let may_end_sends =
            !self.backlog.is_empty() || self.polls == 0 || self.memory.has_outside_reader();
        if self.polls == 0 {
            self.memory.drop_unmapped();
        }
        self.polls = self.polls.wrapping_add(1);
        while let Some(&(from, Arrival { slot, length })) = self.backlog.front() {
            let bytes = self.incoming.buffers.bytes(slot, length as usize);
            let packet = bytes.get(size_of::<Prefix>()..).unwrap_or_default();
            let intake = inbox.packet(from, packet, Foreign::EMPTY);
            if intake == Intake::Later {
                break;
            }
            self.backlog.pop_front();
            self.release(from, slot, intake);
        }
        if may_end_sends {
            self.memory.sweep(inbox);
        }
        self.backlog.is_empty()
    }

    /// The engine has just ended the peer's operations, for a packet that made no sense.
    #[cold]
    pub(super) fn drop_broken(&mut self, peer: Peer) {
        self.stop_transfers(peer);
        self.fail(peer, Fault::Malformed, None);
    }

    /// Whether any packet is not known to have reached the peer's card.
    pub fn has_undelivered(&mut self, peer: Peer) -> bool {
        let Some(state) = self.connections.get(peer) else { return false };
        match (&state.flow, &state.early) {
            (Some(flow), None) => self.rails[0].busy_queue(flow).is_some(),
            (_, early) => early.as_ref().is_some_and(|early| !early.is_empty()),
        }
    }

    /// Whether the peer's card has all our packets, or its loss has been reported. Call it, and poll, until then.
    pub fn is_delivered(&mut self, peer: Peer) -> bool {
        let Some(state) = self.connections.get(peer) else { return true };
        // The close packet is the last that goes over `ud`, and the peer may yet need our answer.
        if state.has_failed || self.leaving.contains(&peer) {
            return false;
        }
        // Once it has our close packet it may go, and its card with it.
        state.is_awaited = false;
        let queue = state.flow.as_ref().and_then(|flow| self.rails[0].busy_queue(flow));
        if queue.is_some_and(|queue| queue.unsignalled > 0) {
            self.probe(peer);
        }
        !self.has_undelivered(peer)
    }
}
