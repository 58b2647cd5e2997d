//! Completion and receive queues, as the card sees them in the program's memory.

use crate::uverbs::CreateCq;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering::*};

/// No request for an event looks like this.
const UNARMED: u32 = u32::MAX;

fn record(address: usize) -> &'static AtomicU32 {
    // SAFETY: the library keeps a doorbell record until its queue has been destroyed.
    unsafe { AtomicU32::from_ptr(address as *mut u32) }
}

/// The count in a doorbell record.
pub fn counter(address: usize) -> u32 {
    u32::from_be(record(address).load(Acquire))
}

/// A copy of queue memory.
pub fn fetch<const N: usize>(address: usize) -> [u8; N] {
    // SAFETY: the library keeps a queue until it has been destroyed, and callers stay within it.
    unsafe { (address as *const [u8; N]).read_volatile() }
}

/// A big-endian number of `length` bytes at `offset`.
pub fn number(bytes: &[u8], offset: usize, length: usize) -> u64 {
    bytes[offset..offset + length].iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// A pointer to registered memory.
#[derive(Clone, Copy, Default, borsh::BorshSerialize, borsh::BorshDeserialize)]
pub struct Segment {
    pub length: usize,
    pub key: u32,
    pub address: u64,
}

impl Segment {
    pub fn parse(bytes: &[u8]) -> Segment {
        let (length, key) = (number(bytes, 0, 4) as usize, number(bytes, 4, 4) as u32);
        let length = if length == 0 { 1 << 31 } else { length };
        Segment { length, key, address: number(bytes, 8, 8) }
    }
}

/// The order in which receives are taken. The entries of a shared queue begin with a link, whether it is used or not.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    Own,
    Cyclic,
    /// With the next entry.
    List(u16),
}

pub struct Receives {
    pub domain: u32,
    pub base: usize,
    pub count: usize,
    pub stride: usize,
    pub record: usize,
    pub consumed: u16,
    pub order: Order,
}

impl Receives {
    /// The segments of the entry that completes with this number.
    pub fn entry(&self, mark: u16) -> impl Iterator<Item = [u8; 16]> + use<> {
        let start = self.base + (usize::from(mark) & (self.count - 1)) * self.stride;
        (start..start + self.stride).step_by(16).map(fetch)
    }

    /// The next receive: the number for its completion, and its buffers.
    pub fn take(&mut self) -> Option<(u16, Vec<Segment>)> {
        let posted = (counter(self.record) as u16).wrapping_sub(self.consumed);
        let mark = if let Order::List(next) = self.order { next } else { self.consumed };
        if posted == 0 {
            return None;
        }
        self.consumed = self.consumed.wrapping_add(1);
        // A queue that has been overrun, or wrongly linked, gives a buffer that no key reaches.
        let is_mislinked =
            matches!(self.order, Order::List(next) if usize::from(next) >= self.count);
        if usize::from(posted) > self.count || is_mislinked {
            return Some((mark, vec![Segment { length: 1 << 31, key: 0, address: 0 }]));
        }
        let mut segments = self.entry(mark);
        let link = if self.order == Order::Own { None } else { segments.next() };
        if let (Order::List(next), Some(link)) = (&mut self.order, link) {
            *next = number(&link, 2, 2) as u16;
        }
        let segments = segments.map(|bytes| Segment::parse(&bytes));
        Some((mark, segments.take_while(|segment| segment.key != 0x100).collect()))
    }
}

#[derive(Default)]
pub struct Completion<'a> {
    pub is_receive: bool,
    pub syndrome: Option<u8>,
    pub qp: u32,
    pub index: u32,
    pub mark: u16,
    /// Of the work entry, or of the peer's that has taken the receive.
    pub opcode: u8,
    pub length: usize,
    /// The sender's LID and queue pair, and whether the packet came over RoCE.
    pub source: (u16, u32, bool),
    pub immediate: Option<u32>,
    /// The message, if it goes in the entry.
    pub scattered: Option<&'a [u8]>,
}

impl Completion<'_> {
    pub fn of_failure(syndrome: u8) -> Self {
        Completion { syndrome: Some(syndrome), ..Completion::default() }
    }

    pub fn of_receive(mark: u16, syndrome: Option<u8>) -> Self {
        Completion { is_receive: true, mark, syndrome, ..Completion::default() }
    }
}

#[derive(Default)]
pub struct Completions {
    pub context: i32,
    /// Where it lies, and the library's name for it in events.
    pub created: CreateCq,
    pub number: u32,
    /// The register that requests for events are written to. Its context's queues share it.
    pub doorbell: usize,
    pub channel: Option<OwnedFd>,
    pub produced: u32,
    pub events: u32,
    pub overrun: bool,
    /// The card does not look at how far the program has read.
    pub may_overrun: bool,
}

impl Completions {
    pub fn disarm(&self) {
        record(self.created.record + 4).store(UNARMED, Release);
    }

    /// Returns `false` if this is the entry that overruns it.
    pub fn push(&mut self, completion: &Completion<'_>) -> bool {
        let CreateCq { base, record, entries, stride, .. } = self.created;
        let (count, stride) = (entries + 1, stride as usize);
        let is_full = self.produced.wrapping_sub(counter(record)) & 0xff_ffff >= count;
        if self.overrun || is_full && !self.may_overrun {
            return std::mem::replace(&mut self.overrun, true);
        }
        let &Completion { qp, index, mark, opcode, length, source, .. } = completion;
        let mut whole = [0; 128];
        let mut set = |at: usize, bytes: &[u8]| whole[at..][..bytes.len()].copy_from_slice(bytes);
        set(64 + 22, &source.0.to_be_bytes());
        // The header is in the buffer, and the packet came over UDP and IPv4.
        set(64 + 24, &((u32::from(source.2) * 0x1a00_0000) | source.1).to_be_bytes());
        set(64 + 32, &index.to_be_bytes());
        set(64 + 36, &completion.immediate.unwrap_or(0).to_be_bytes());
        set(64 + 44, &(length as u32).to_be_bytes());
        set(64 + 55, &[completion.syndrome.unwrap_or(0)]);
        set(64 + 56, &(u32::from(opcode) << 24 | qp).to_be_bytes());
        set(64 + 60, &mark.to_be_bytes());
        let scattered = completion.scattered.unwrap_or_default();
        let (at, format) = match scattered.len() {
            0 => (0, 0),
            1..=32 => (64, 4),
            _ => (0, 8),
        };
        set(at, scattered);
        let kind = match (completion.is_receive, completion.syndrome) {
            (false, None) => 0,
            (true, None) if opcode == crate::entry::WRITE => 1,
            (true, None) => 2 + u8::from(completion.immediate.is_some()),
            (false, Some(_)) => 13,
            (true, Some(_)) => 14,
        };
        let entry = (base + (self.produced & entries) as usize * stride) as *mut u8;
        let op_own = kind << 4 | format | u8::from(self.produced & count != 0);
        // SAFETY: the entry is within the queue, and is the card's until its last byte is written.
        unsafe {
            entry.copy_from_nonoverlapping(whole[128 - stride..].as_ptr(), stride - 1);
            AtomicU8::from_ptr(entry.add(stride - 1)).store(op_own, SeqCst);
        }
        self.produced = self.produced.wrapping_add(1);
        true
    }

    /// Gives an event if one is asked for and due. A request that has missed an event is stale.
    pub fn notify(&mut self, last_number: u32) {
        let record = record(self.created.record + 4);
        let raw = record.load(SeqCst);
        let request = u32::from_be(raw);
        let due = raw != UNARMED
            && request >> 28 == self.events & 3
            && (request ^ self.produced) & 0xff_ffff != 0;
        // The record alone does nothing. The last ring must be this request, or another queue's.
        let ring = fetch::<8>(self.doorbell);
        let (rung, queue) = (number(&ring, 0, 4) as u32, number(&ring, 4, 4) as u32);
        let is_rung =
            if queue == self.number { rung == request } else { (1..=last_number).contains(&queue) };
        if due && is_rung && record.compare_exchange(raw, UNARMED, SeqCst, SeqCst).is_ok() {
            self.events += 1;
            if let Some(channel) = &self.channel {
                let _ = rustix::io::write(channel, &self.created.name.to_ne_bytes());
            }
        }
    }
}
