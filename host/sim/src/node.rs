//! One engine, on a link whose clock and queues are in its owner's hands.

use crate::SimulatedNic;
use crate::memory::Metered;
use sinew_core::engine::{Carry, Engine, Fabric, Fault, Inbox, Intake, Mode};
use sinew_core::memory::{Foreign, ReceiveBuffer, SendBuffer};
use sinew_core::proto::{Profile, Table, Thresholds};
use sinew_core::table::Handle;
use sinew_core::tag::Pattern;
use sinew_core::ud::{self, Link, Reliable};
use sinew_core::wire::Header;
use sinew_core::{Context, Nanos, Peer};

/// The longest datagram: what UDP over IPv4 leaves of an Ethernet frame.
pub(crate) const MTU: usize = 1472;

#[derive(Default)]
pub struct Port {
    now: Nanos,
    incoming: Vec<Box<[u8]>>,
    outgoing: Vec<(Peer, Box<[u8]>)>,
}

impl Link for Port {
    fn now(&self) -> Nanos {
        self.now
    }

    fn mtu(&mut self, _: Peer) -> usize {
        MTU
    }

    fn send(&mut self, to: Peer, length: usize, fill: impl FnOnce(&mut [u8])) {
        let mut datagram = vec![0; length].into_boxed_slice();
        fill(&mut datagram);
        self.outgoing.push((to, datagram));
    }

    fn receive(&mut self, mut each: impl FnMut(&[u8]) -> Option<Peer>) {
        self.incoming.drain(..).for_each(|datagram| _ = each(&datagram));
    }
}

/// A fault to plant in a receiver, to see that the checks catch it. It strikes the fifth packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sabotage {
    /// Acknowledge it, and never deliver it.
    Lose,
    /// Deliver it twice.
    Double,
    /// Change its payload.
    Garble,
}

/// The real fabric, with a place between it and the engine for a [`Sabotage`].
pub struct Tapped {
    reliable: Reliable<Port, Metered>,
    sabotage: Option<Sabotage>,
    packets: u64,
}

struct Tap<'a, I> {
    inbox: &'a mut I,
    sabotage: Option<Sabotage>,
    packets: &'a mut u64,
}

impl<I: Inbox> Inbox for Tap<'_, I> {
    fn packet(&mut self, from: Peer, front: &[u8], back: Foreign<'_>) -> Intake {
        *self.packets += u64::from(!back.is_empty());
        match self.sabotage.filter(|_| *self.packets == 5 && !back.is_empty()) {
            Some(Sabotage::Lose) => return Intake::Taken,
            Some(Sabotage::Double) => _ = self.inbox.packet(from, front, back),
            Some(Sabotage::Garble) => {
                return self.inbox.packet(from, front, vec![0x55; back.len()][..].into());
            }
            None => {}
        }
        self.inbox.packet(from, front, back)
    }

    fn lost(&mut self, peer: Peer, fault: Fault) {
        self.inbox.lost(peer, fault);
    }

    fn returned(&mut self, peer: Peer) {
        self.inbox.returned(peer);
    }

    fn landing(&mut self, from: Peer, header: &[u8]) -> Option<ReceiveBuffer> {
        self.inbox.landing(from, header)
    }

    fn landed(&mut self, from: Peer, header: &[u8], length: usize) {
        self.inbox.landed(from, header, length);
    }
}

// SAFETY: it keeps no buffer.
unsafe impl Fabric for Tapped {
    fn send<H: Header>(&mut self, to: Peer, header: &H, payload: SendBuffer, carry: Carry) -> bool {
        self.reliable.send(to, header, payload, carry)
    }

    fn poll(&mut self, inbox: &mut impl Inbox) {
        self.reliable.poll(&mut Tap { inbox, sabotage: self.sabotage, packets: &mut self.packets });
    }

    fn table(&mut self, to: Peer, data: &SendBuffer) -> &Table {
        self.reliable.table(to, data)
    }

    fn expect(&mut self, from: Peer) {
        self.reliable.expect(from);
    }
}

/// An engine on reliable datagrams. Nothing moves unless its owner moves it.
pub struct Node {
    pub(crate) engine: Engine<Tapped, Metered>,
    pub(crate) nic: SimulatedNic,
    /// The buffers of operations in flight. They come after the engine, so as to outlive it.
    buffers: Vec<(Handle, Vec<u8>)>,
}

impl Node {
    /// A node whose clock stands at `now`.
    pub fn new(options: ud::Options, now: Nanos, sabotage: Option<Sabotage>) -> Node {
        thread_local!(static TABLE: Table = Table::new(Profile::packets(8192, 2000, 10_000), Thresholds::default()));
        let reliable =
            Reliable::new(Port { now, ..Port::default() }, TABLE.with(Table::clone), options);
        Node {
            engine: Engine::new(options.me, Tapped { reliable, sabotage, packets: 0 }, 256 << 10),
            nic: SimulatedNic::default(),
            buffers: Vec::new(),
        }
    }

    /// The connections.
    pub fn transport(&mut self) -> &mut Reliable<Port, Metered> {
        &mut self.engine.fabric_mut().reliable
    }

    /// The node's clock.
    pub fn now(&self) -> Nanos {
        self.engine.fabric().reliable.link().now
    }

    /// Moves the clock on to `now`.
    pub fn advance(&mut self, now: Nanos) {
        let port = self.transport().link_mut();
        port.now = port.now.max(now);
        self.nic.now = self.now();
    }

    /// Queues a datagram for the next poll.
    pub fn arrive(&mut self, datagram: Box<[u8]>) {
        self.transport().link_mut().incoming.push(datagram);
    }

    /// Makes progress until nothing more happens.
    pub fn settle(&mut self) {
        while self.engine.progress() {}
    }

    /// Takes the datagrams that it has sent, each with its destination.
    pub fn departures(&mut self) -> Vec<(Peer, Box<[u8]>)> {
        std::mem::take(&mut self.transport().link_mut().outgoing)
    }

    /// Why `peer` was lost, if it has been.
    pub fn fault(&self, peer: Peer) -> Option<Fault> {
        self.engine.fault(peer)
    }

    /// Starts a send, and forgets about it.
    pub fn send(&mut self, to: Peer, tag: u64, data: Vec<u8>) {
        self.buffers.retain(|buffer| self.engine.is_pending(buffer.0));
        // SAFETY: the vector is kept, untouched, for as long as the send is pending.
        let source = unsafe { SendBuffer::new(data.as_ptr(), data.len()) };
        if let Ok(handle) = self.engine.send(to, Context(0), tag, source, Mode::Standard) {
            self.engine.detach(handle);
            self.buffers.push((handle, data));
        }
    }

    /// Starts to receive the oldest waiting message, and returns its source and tag. Up to 64 KiB
    /// of it are taken, and thrown away.
    pub fn receive(&mut self) -> Option<(Peer, u64)> {
        let pattern = Pattern::new(Context(0), None, 0, 0);
        let found = self.engine.probe(&pattern)?;
        let mut room = vec![0; found.length.min(64 << 10) as usize];
        // SAFETY: the vector is kept, untouched, for as long as the receive is pending.
        let handle = self
            .engine
            .receive(pattern, unsafe { ReceiveBuffer::new(room.as_mut_ptr(), room.len()) })
            .ok()?;
        self.engine.detach(handle);
        self.buffers.push((handle, room));
        Some((found.source, found.tag))
    }
}
