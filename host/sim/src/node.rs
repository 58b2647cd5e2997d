//! One engine, on a link whose clock and queues are in its owner's hands.

use crate::memory::Metered;
use crate::nic::SimulatedNic;
use sinew_core::engine::{Carry, Engine, Fabric, Fault, Inbox, Mode};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use sinew_core::proto::{Profile, Table, Thresholds};
use sinew_core::table::Handle;
use sinew_core::tag::Pattern;
use sinew_core::ud::{self, Link, Reliable};
use sinew_core::wire::Header;
use sinew_core::{Context, Nanos, Peer};
use std::cell::Cell;
use std::rc::Rc;

/// The longest datagram: what UDP over IPv4 leaves of an Ethernet frame.
pub(crate) const MTU: usize = 1472;

#[derive(Default)]
pub struct VirtualLink {
    now: Nanos,
    incoming: Vec<Box<[u8]>>,
    outgoing: Vec<(Peer, Box<[u8]>)>,
}

impl Link for VirtualLink {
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
        for datagram in self.incoming.drain(..) {
            each(&datagram);
        }
    }
}

/// A fault to plant between the engines and their fabric, to see that the checks catch it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Sabotage {
    /// Never deliver it
    Lose,
    /// Deliver it twice
    Double,
    /// Change its payload
    Garble,
}

/// A fault, and the count of all nodes' packets that have taken a payload to rank 0.
pub type Injection = (Sabotage, Rc<Cell<u64>>);

/// The real fabric, which may damage the fifth such packet.
pub struct Faulty {
    reliable: Reliable<VirtualLink, Metered>,
    injection: Option<Injection>,
}

// SAFETY: it keeps no buffer.
unsafe impl Fabric for Faulty {
    fn send<H: Header>(&mut self, to: Peer, header: &H, payload: SendBuffer, carry: Carry) -> bool {
        let injection = self.injection.as_ref().filter(|_| to == Peer(0) && !payload.is_empty());
        let Some((sabotage, count)) = injection else {
            return self.reliable.send(to, header, payload, carry);
        };
        let reliable = &mut self.reliable;
        let sent = match (count.get(), sabotage) {
            (4, Sabotage::Lose) => true,
            (4, Sabotage::Double) => (0..2).all(|_| reliable.send(to, header, payload, carry)),
            (4, Sabotage::Garble) => {
                reliable.send_bytes(to, header, &vec![0x55; payload.len()], carry)
            }
            _ => reliable.send(to, header, payload, carry),
        };
        count.update(|count| count + u64::from(sent));
        sent
    }

    fn poll(&mut self, inbox: &mut impl Inbox) {
        self.reliable.poll(inbox);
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
    pub(crate) engine: Engine<Faulty, Metered>,
    pub(crate) nic: SimulatedNic,
    /// The buffers of operations in flight. They come after the engine, so as to outlive it.
    buffers: Vec<(Handle, Vec<u8>)>,
}

impl Node {
    /// A node whose clock stands at `now`.
    pub fn new(options: ud::Options, now: Nanos, injection: Option<Injection>) -> Node {
        thread_local!(static TABLE: Table = Table::new(Profile::packets(8192, 2000, 10_000), Thresholds::default()));
        let link = VirtualLink { now, ..VirtualLink::default() };
        let reliable = Reliable::new(link, TABLE.with(Table::clone), options);
        let engine = Engine::new(options.me, Faulty { reliable, injection }, 256 << 10);
        Node { engine, nic: SimulatedNic::default(), buffers: Vec::new() }
    }

    /// The connections.
    pub fn transport(&mut self) -> &mut Reliable<VirtualLink, Metered> {
        &mut self.engine.fabric_mut().reliable
    }

    /// The node's clock.
    pub fn now(&self) -> Nanos {
        self.engine.fabric().reliable.link().now
    }

    /// Moves the clock on to `now`.
    pub fn advance(&mut self, now: Nanos) {
        self.nic.now = self.now().max(now);
        self.transport().link_mut().now = self.nic.now;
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
        let buffer = unsafe { ReceiveBuffer::new(room.as_mut_ptr(), room.len()) };
        let handle = self.engine.receive(pattern, buffer).ok()?;
        self.engine.detach(handle);
        self.buffers.push((handle, room));
        Some((found.source, found.tag))
    }
}
