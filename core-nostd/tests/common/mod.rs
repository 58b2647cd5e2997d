//! Engines joined by queues in memory, stepped by the test.
#![allow(dead_code, reason = "each test program uses its own part")]

use sinew_core::engine::{Carry, Completion, Engine, Fabric, Inbox, Intake, Mode, Part};
use sinew_core::memory::{Foreign, ReceiveBuffer, SendBuffer};
use sinew_core::proto::{Profile, Table, Thresholds};
use sinew_core::table::{Handle, Storage};
use sinew_core::tag::Pattern;
use sinew_core::wire::{Header, Region};
use sinew_core::{Context, Peer};
use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

#[path = "../../../host/base/src/tables.rs"]
mod tables;

pub use tables::Growing as Heap;

/// The packets in flight, by receiver and sender.
pub type Wires = Rc<RefCell<BTreeMap<(u32, u32), VecDeque<Vec<u8>>>>>;

#[derive(Clone)]
pub struct Queues {
    me: u32,
    pub wires: Wires,
    depth: usize,
    table: Table,
    /// The offsets of the parts that it has read from its peers' buffers.
    pub reads: Vec<u64>,
    /// With an answer to [`Fabric::leads`] it also makes offers, which nobody takes.
    pub leads: Option<bool>,
    /// What the engine has said to each packet that it took.
    pub intakes: Vec<Intake>,
}

// SAFETY: it keeps no buffer.
unsafe impl Fabric for Queues {
    fn send<H: Header>(&mut self, to: Peer, header: &H, payload: SendBuffer, _: Carry) -> bool {
        let mut wires = self.wires.borrow_mut();
        let wire = wires.entry((to.0, self.me)).or_default();
        if wire.len() >= self.depth {
            return false;
        }
        let mut packet = header.as_bytes().to_vec();
        packet.resize(size_of::<H>() + payload.len(), 0);
        payload.read(&mut packet[size_of::<H>()..]);
        wire.push_back(packet);
        true
    }

    fn poll(&mut self, inbox: &mut impl Inbox) {
        for (&(_, from), wire) in self.wires.borrow_mut().range_mut((self.me, 0)..(self.me + 1, 0))
        {
            while let Some(packet) = wire.front() {
                match inbox.packet(Peer(from), packet, Foreign::EMPTY) {
                    Intake::Later => break,
                    intake => self.intakes.push(intake),
                }
                wire.pop_front();
            }
        }
    }

    fn peek(&mut self, take: impl FnOnce(Peer, &[u8], Foreign<'_>) -> bool) {
        let mut wires = self.wires.borrow_mut();
        let mut ready = wires.iter_mut().filter(|it| it.0.0 == self.me && !it.1.is_empty());
        if let (Some((&(_, from), wire)), None) = (ready.next(), ready.next())
            && take(Peer(from), &wire[0], Foreign::EMPTY)
        {
            wire.pop_front();
        }
    }

    fn table(&mut self, _: Peer, _: &SendBuffer) -> &Table {
        &self.table
    }

    fn expose(&mut self, _: Peer, _: Handle, buffer: &SendBuffer) -> Option<Region> {
        let address = buffer.contiguous()?.expose_provenance() as u64;
        Some(Region { address: address.into(), key: 0.into(), segments: 0.into() })
    }

    fn read(&mut self, _: Peer, parts: &[Part<ReceiveBuffer>]) -> bool {
        let is_able = self.table.profile().zero_copy.is_some();
        for &Part { mut buffer, region, offset, .. } in parts.iter().filter(|_| is_able) {
            let start = std::ptr::with_exposed_provenance((region.address.get() + offset) as usize);
            // SAFETY: sent data is leaked, and the tests that can read forge no packets.
            buffer.fill(unsafe { Foreign::new(start, buffer.len()) });
            self.reads.push(offset);
        }
        is_able
    }

    fn leads(&self, _: Peer) -> Option<bool> {
        self.leads
    }

    fn offer(&mut self, _: Peer, slot: u32) -> Option<u32> {
        self.leads.map(|_| slot)
    }
}

/// Packets hold 64 bytes, so messages above 256 take a rendezvous.
pub struct Cluster<S: Storage = Heap>(pub Vec<Engine<Queues, S>>);

impl<S: Storage> Cluster<S> {
    pub fn new(size: u32, depth: usize, window: u32) -> Self {
        Self::with(Profile::packets(64, 100, 1000), size, depth, window)
    }

    pub fn with(profile: Profile, size: u32, depth: usize, window: u32) -> Self {
        let (wires, table) = (Wires::default(), Table::new(profile, Thresholds::default()));
        let engine = |me| {
            let (wires, table) = (wires.clone(), table.clone());
            let (reads, intakes) = (Vec::new(), Vec::new());
            let queues = Queues { me, wires, depth, table, reads, leads: None, intakes };
            Engine::new(Peer(me), queues, window)
        };
        Cluster((0..size).map(engine).collect())
    }

    /// Runs every engine until nothing more happens.
    pub fn settle(&mut self) {
        while self.0.iter_mut().fold(false, |progressed, engine| engine.progress() | progressed) {}
    }

    pub fn send(&mut self, from: usize, to: u32, tag: u64, data: Vec<u8>, mode: Mode) -> Handle {
        let data = data.leak();
        // SAFETY: it is leaked, and nothing else refers to it.
        let data = unsafe { SendBuffer::new(data.as_ptr(), data.len()) };
        self.0[from].send(Peer(to), Context(0), tag, data, mode).unwrap()
    }

    pub fn receive(&mut self, at: usize, pattern: Pattern, length: usize) -> Receipt {
        let room = room(length);
        Receipt { at, handle: self.0[at].receive(pattern, room).unwrap(), room }
    }

    /// The completion and the bytes of a receive that has ended.
    pub fn take(&mut self, receipt: &Receipt) -> Option<(Completion, Vec<u8>)> {
        let completion = self.0[receipt.at].take(receipt.handle)?;
        Some((completion, {
            let room = receipt.room.first(completion.length as usize).piece(usize::MAX);
            // SAFETY: the receive has ended, and the room is leaked.
            unsafe { std::slice::from_raw_parts(room.base, room.length) }.to_vec()
        }))
    }
}

pub fn room(length: usize) -> ReceiveBuffer {
    // SAFETY: it is leaked, and nothing else refers to it.
    unsafe { ReceiveBuffer::new(vec![0u8; length].leak().as_mut_ptr(), length) }
}

pub struct Receipt {
    pub at: usize,
    pub handle: Handle,
    pub room: ReceiveBuffer,
}

pub fn exactly(source: u32, tag: u64) -> Pattern {
    Pattern::new(Context(0), Some(Peer(source)), tag, u64::MAX)
}

pub fn bytes(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
