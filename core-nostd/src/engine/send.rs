//! Starting a send.

use super::request::{End, Marks, Stage};
use super::state::{PeerState, charge};
use super::{Carry, Engine, Fabric};
use crate::measure::UNMEASURED;
use crate::memory::{ReceiveBuffer, SendBuffer};
use crate::proto::Protocol;
use crate::table::{Full, Handle, Storage};
use crate::wire::{FirstWithCredit, Whole};
use crate::{Context, Peer};

/// When a send may end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// As soon as its buffer may be reused. That may be only once it has been received.
    Standard,
    /// Only once a receive has matched it.
    Synchronous,
    /// Without waiting for a receive, whatever that costs the receiver. It is exempt from flow
    /// control, and meant for a peer's messages to itself.
    Buffered,
}

impl PeerState {
    #[inline(always)]
    fn carry(&self, length: usize) -> Carry {
        if length < self.short_below.into() { Carry::Inline } else { Carry::Copied }
    }

    /// A message of one packet has left.
    #[inline(always)]
    fn count_whole(&mut self, carry: Carry, length: usize) {
        self.credit -= charge(length as u64);
        let protocol =
            if carry == Carry::Inline { Protocol::EagerShort } else { Protocol::EagerCopy };
        self.counters.count_sent(protocol, length as u64);
    }
}

impl<F: Fabric, S: Storage> Engine<F, S> {
    /// Sends a message of one packet at once, if nothing stands in its way. It takes no request and
    /// looks up no table. After `false`, nothing has been sent: use [`Engine::send`].
    #[inline(always)]
    #[must_use]
    pub fn try_send(&mut self, to: Peer, context: Context, tag: u64, data: &[u8]) -> bool {
        let Some(peer) = self.state.peers.get_mut(to) else { return false };
        if data.len() >= peer.whole_below.into() {
            return data.len() as u64 > UNMEASURED
                && self.try_send_measured(to, context, tag, data);
        } else if peer.credit <= 0 || !peer.outbox.is_empty() {
            return false;
        }
        let carry = peer.carry(data.len());
        if !self.fabric.send_bytes(to, &Whole::new(context.0, tag), data, carry) {
            return self.try_post(to, context, tag, data);
        }
        peer.count_whole(carry, data.len());
        true
    }

    /// The same, by [`Fabric::post_bytes`]. It returns credit well before a packet would be due for that alone.
    #[inline(never)]
    fn try_post(&mut self, to: Peer, context: Context, tag: u64, data: &[u8]) -> bool {
        #[cold]
        #[inline(never)]
        fn post(fabric: &mut impl Fabric, to: Peer, header: FirstWithCredit, data: &[u8]) -> bool {
            fabric.post_bytes(to, &header, data)
        }
        let Some(peer) = self.state.peers.get_mut(to) else { return false };
        let sent = if peer.owed <= u64::from(peer.due / 2) {
            self.fabric.post_bytes(to, &Whole::new(context.0, tag), data)
        } else {
            let header = FirstWithCredit::new(context.0, tag, data.len() as u64, peer.owed);
            let sent = post(&mut self.fabric, to, header, data);
            peer.owed = if sent { 0 } else { peer.owed };
            sent
        };
        if sent {
            peer.count_whole(peer.carry(data.len()), data.len());
        }
        sent
    }

    /// The same, if its protocol is measured, and turns out to take one packet.
    #[inline(never)]
    fn try_send_measured(&mut self, to: Peer, context: Context, tag: u64, bytes: &[u8]) -> bool {
        let is_clear = |peer: &&mut PeerState| {
            peer.whole_below > 0 && peer.credit > 0 && peer.outbox.is_empty()
        };
        let Some(peer) = self.state.peers.get_mut(to).filter(is_clear) else { return false };
        // SAFETY: the fabric does not use it once `send` has returned.
        let data = unsafe { SendBuffer::new(bytes.as_ptr(), bytes.len()) };
        let table = self.fabric.table(to, &data);
        if !table.is_measured(data.len()) || data.len() > table.profile().max_whole {
            return false;
        }
        let is_one_piece = data.len() <= table.fragment(data.len());
        let Some(protocol) = self.fabric.choose(to, &data, peer.pace(true)) else { return false };
        let header = Whole::new(context.0, tag);
        let sent = match protocol {
            Protocol::EagerCopy => self.fabric.send_bytes(to, &header, bytes, Carry::Copied),
            Protocol::EagerStreamed if is_one_piece => {
                self.fabric.send(to, &header, data, Carry::Streamed)
            }
            _ => false,
        };
        if sent {
            peer.credit -= charge(data.len() as u64);
            peer.counters.count_sent(protocol, data.len() as u64);
        } else {
            self.state.chosen = Some((to, data.len(), protocol));
        }
        sent
    }

    /// The fabric's table for `to` has changed.
    pub fn forget_table(&mut self, to: Peer) {
        if let Some(peer) = self.state.peers.get_mut(to) {
            (peer.whole_below, self.state.chosen) = (0, None);
        }
    }

    /// Starts sending `data`.
    pub fn send(
        &mut self,
        to: Peer,
        context: Context,
        tag: u64,
        data: SendBuffer,
        mode: Mode,
    ) -> Result<Handle, Full> {
        if self.state.peer(to)?.credit <= 0 {
            // The credit may be waiting in the lane.
            self.progress();
        }
        let peer = self.state.peer(to)?;
        if peer.whole_below == 0 && peer.fault.is_none() && peer.order.fence.is_none() {
            let table = self.fabric.table(to, &SendBuffer::EMPTY);
            let below = |last| table.all_below(last).try_into().unwrap_or(u16::MAX);
            (peer.short_below, peer.whole_below) =
                (below(Protocol::EagerShort), below(Protocol::EagerCopy));
        }
        let (handle, request) = self.state.request(to)?;
        (request.context, request.tag, request.length) = (context, tag, data.len() as u64);
        // SAFETY: no stage of a send writes through its buffer.
        request.buffer = unsafe { ReceiveBuffer::holding(data) };
        request.end = End::Done;
        request.marks = match mode {
            Mode::Standard => Marks::empty(),
            Mode::Synchronous => Marks::SYNCHRONOUS,
            Mode::Buffered => Marks::BUFFERED,
        };
        Ok(self.start(handle, to, Stage::Queued))
    }

    /// Queues a new operation, and sends what it can.
    #[inline(always)]
    pub(super) fn start(&mut self, handle: Handle, to: Peer, stage: Stage) -> Handle {
        self.state.enqueue(handle.index(), stage);
        self.flush_peer(to);
        handle
    }
}
