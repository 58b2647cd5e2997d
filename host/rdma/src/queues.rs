//! Pinned buffers, a receive queue that is kept filled with them, and a send queue that asks for few completions.

use crate::rail::Rail;
use rustix::mm::{Advice, ProtFlags, madvise};
use sinew_base::sys::mapping::{Mapping, leave_room};
use sinew_hw::verbs::{Access, Error, QueuePair, Receives, Registration};
use sinew_hw::{Completion, Slice, Work};

/// A card leaves this much room for a global header in front of each datagram.
pub const GLOBAL_HEADER: usize = 40;
/// How many receives share a doorbell, unless they are needed sooner.
const BATCH: usize = 16;
/// At least one work entry in this many is signalled.
const SIGNAL_EVERY: u16 = 16;

/// Buffers are added this many at a time.
pub const SLAB: u16 = 256;

/// Buffers of one size, each known by its number, its slot. No peer can reach them but by sending.
pub struct Buffers {
    registrations: Vec<Registration>,
    /// The key of each slab.
    keys: Vec<u32>,
    pages: Mapping,
    size: usize,
    /// How many there are, and how many there may be.
    pub count: u16,
    pub most: u16,
    /// The slots that neither the card nor a caller has.
    pub free: Vec<u16>,
}

impl Buffers {
    pub fn new(rail: &Rail, count: u16, size: usize) -> Result<Buffers, Error> {
        Buffers::growing(rail, count, count, size)
    }

    /// `count` must be whole slabs, unless it is the `most`. Those that have yet to be added take no memory.
    pub fn growing(rail: &Rail, count: u16, most: u16, size: usize) -> Result<Buffers, Error> {
        let (length, rights) = (usize::from(most) * size, ProtFlags::READ | ProtFlags::WRITE);
        let refused = |code| Error { step: "map buffers", code };
        leave_room(length).map_err(|_| refused(libc::ENOMEM))?;
        let pages = Mapping::private(length, rights).map_err(|it| refused(it.raw_os_error()))?;
        // SAFETY: the pages are new. Before Linux 5.12 a child could be left with a pinned page, and we with a copy.
        let _ = unsafe { madvise(pages.base().cast(), length, Advice::LinuxDontFork) };
        let (registrations, keys, free) = Default::default();
        let mut buffers = Buffers { registrations, keys, pages, size, count: 0, most, free };
        buffers.add(rail, count).map(|()| buffers)
    }

    /// Pins up to `more` further buffers, which are then free.
    pub fn add(&mut self, rail: &Rail, more: u16) -> Result<(), Error> {
        let added = self.count..self.most.min(self.count + more);
        let base = self.pages.base().wrapping_add(usize::from(added.start) * self.size);
        let (length, access) = (added.len() * self.size, Access::LOCAL_WRITE | rail.relaxed);
        // SAFETY: they lie within the pages, which outlive their registration.
        let registration = unsafe { Registration::new(&rail.device, base, length, access) }?;
        self.keys.resize(added.end.div_ceil(SLAB).into(), registration.local_key);
        self.registrations.push(registration);
        self.count = added.end;
        self.free.extend(added.rev());
        Ok(())
    }

    #[inline(always)]
    pub fn slice(&self, slot: u16, length: usize) -> Slice {
        let address = (self.pages.base().addr() + usize::from(slot) * self.size) as u64;
        let key = self.keys[usize::from(slot / SLAB)];
        Slice { address, length: length.min(self.size) as u32, key }
    }

    /// The start of a buffer that the card does not have.
    #[inline(always)]
    pub fn bytes(&mut self, slot: u16, length: usize) -> &mut [u8] {
        assert!(slot < self.count);
        let start = self.pages.base().wrapping_add(usize::from(slot) * self.size);
        // SAFETY: it lies within the pages.
        unsafe { std::slice::from_raw_parts_mut(start, length.min(self.size)) }
    }
}

/// A message in a buffer.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub slot: u16,
    pub length: u32,
}

pub struct ReceiveQueue {
    pub receives: Receives,
    pub buffers: Buffers,
}

impl ReceiveQueue {
    /// Posts the free buffers if they are `needed` or are many. Returns how many it did.
    #[inline(always)]
    pub fn post(&mut self, needed: bool) -> u32 {
        if !self.buffers.free.is_empty() && (needed || self.has_many_free()) {
            self.post_free()
        } else {
            0
        }
    }

    #[inline(always)]
    pub fn has_many_free(&self) -> bool {
        self.buffers.free.len() >= BATCH.min(usize::from(self.buffers.count) / 4)
    }

    #[inline(never)]
    fn post_free(&mut self) -> u32 {
        let ReceiveQueue { receives, buffers } = self;
        let slices = buffers.free.iter().map(|&slot| (slot, buffers.slice(slot, usize::MAX)));
        // SAFETY: a slot is used again only after its completion.
        let posted = unsafe { receives.post(slices) };
        buffers.free.drain(..posted);
        posted as u32
    }

    /// Takes the completion of a receive. One that failed has no bytes. Give the slot back to `buffers`.
    #[inline]
    pub fn complete(&mut self, completion: &Completion, inline: Option<&[u8]>) -> Option<Arrival> {
        let arrival = self.take(completion)?;
        self.keep(arrival, inline);
        Some(arrival)
    }

    /// The same, but a message that has come with its completion stays there.
    #[inline(always)]
    pub fn take(&mut self, completion: &Completion) -> Option<Arrival> {
        // SAFETY: it is this queue's completion.
        let slot = unsafe { self.receives.take(completion.mark) }?;
        Some(Arrival { slot, length: completion.outcome.map_or(0, |()| completion.length) })
    }

    /// Copies such a message to its buffer.
    #[inline]
    pub fn keep(&mut self, arrival: Arrival, inline: Option<&[u8]>) {
        if let Some(bytes) = inline {
            self.buffers.bytes(arrival.slot, bytes.len()).copy_from_slice(bytes);
        }
    }
}

/// Each work entry may hold a `T`, such as its buffer's slot, which its completion gives back.
pub struct SendQueue<T> {
    pub qp: QueuePair,
    depth: u16,
    pub signal_every: u16,
    /// The entries that are not known to have ended, and those of them since the last that is signalled.
    pub outstanding: u16,
    pub unsignalled: u16,
    /// A ring of each signalled entry's mark, how many entries end with it, and what it holds.
    signalled: Box<[(u16, u16, Option<T>)]>,
    /// How many have ever joined that ring, and how many have left it.
    joined: usize,
    left: usize,
}

impl<T: Copy> SendQueue<T> {
    pub fn new(qp: QueuePair, depth: u16) -> Self {
        let signal_every = SIGNAL_EVERY.min(depth / 2);
        let signalled = vec![(0, 0, None); usize::from(depth).next_power_of_two()].into();
        let (outstanding, unsignalled, joined, left) = Default::default();
        SendQueue { qp, depth, signal_every, outstanding, unsignalled, signalled, joined, left }
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.outstanding < self.depth
    }

    #[inline(always)]
    fn entry(&mut self, number: usize) -> &mut (u16, u16, Option<T>) {
        let mask = self.signalled.len().wrapping_sub(1);
        &mut self.signalled[number & mask]
    }

    /// An entry that holds something is always signalled. Gives that back if the queue pair refuses the entry.
    ///
    /// # Safety
    /// As [`QueuePair::post`].
    #[inline(always)]
    pub unsafe fn post(&mut self, work: Work<'_>, held: Option<T>) -> Result<(), Option<T>> {
        self.post_with(
            work.signal,
            held,
            // SAFETY: the caller's contract.
            #[inline(always)]
            |qp, signal| unsafe { qp.post(&Work { signal, ..work }) },
        )
    }

    /// The same, for an entry that `post` writes. That is told whether to signal it, and returns its mark.
    #[inline(always)]
    pub fn post_with(
        &mut self,
        signal: bool,
        held: Option<T>,
        post: impl FnOnce(&mut QueuePair, bool) -> Option<u16>,
    ) -> Result<(), Option<T>> {
        let signal = signal || held.is_some() || self.unsignalled + 1 >= self.signal_every;
        // A queue pair may have more room than the ring.
        if signal && self.joined - self.left == self.signalled.len() {
            return Err(held);
        }
        let Some(mark) = post(&mut self.qp, signal) else { return Err(held) };
        (self.outstanding, self.unsignalled) = (self.outstanding + 1, self.unsignalled + 1);
        if signal {
            *self.entry(self.joined) = (mark, std::mem::take(&mut self.unsignalled), held);
            self.joined += 1;
        }
        Ok(())
    }

    /// Takes a successful completion.
    #[inline(always)]
    pub fn complete(&mut self, mark: u16) -> Option<T> {
        let (oldest, covered, held) = *self.entry(self.left);
        if self.left == self.joined || oldest != mark {
            return None;
        }
        (self.left, self.outstanding) = (self.left + 1, self.outstanding - covered);
        // SAFETY: completions come in order.
        unsafe { self.qp.retire(mark) };
        held
    }

    /// Forgets every outstanding entry, and returns what they held.
    pub fn abandon(&mut self) -> Vec<T> {
        (self.outstanding, self.unsignalled) = (0, 0);
        let oldest = std::mem::replace(&mut self.left, self.joined);
        (oldest..self.joined).filter_map(|number| self.entry(number).2).collect()
    }
}
