//! Aims receives at a buffer, and moves each packet that lands in another's place.
//!
//! A packet fills the oldest receive of its group, so after a loss or a duplicate the next ones land
//! in the wrong places. Each is copied to its own place as it is polled, or parked if a posted receive is still aimed
//! there. New receives are aimed by what has really come, so the skew ends within two steps.

use super::{Counts, Medium, NOWHERE, Schedule};
use crate::memory::Segment;
use crate::wire::Label;
use core::ops::Range;
use zerocopy::{FromBytes, IntoBytes, KnownLayout};

/// One group's receives.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout)]
#[repr(C)]
struct Queue {
    /// How many have been polled, and how many are posted now.
    polled: u64,
    posted: u64,
    /// The position on the group of the packet that should come next.
    expected: u64,
    /// No receive has been aimed at this position, or any after it.
    fresh: u64,
}

/// A slot's aim is 0, or one more than the number of a packet. This says that the packet is parked.
const PARKED: u64 = 1 << 63;

/// The receiving side of one call. Its slices are the parts of the caller's room.
#[derive(Debug)]
pub struct Receiver<'a> {
    pub(super) schedule: Schedule,
    pub(super) label: Label,
    buffer: *mut u8,
    /// Empty once the call has ended.
    queues: &'a mut [Queue],
    aims: &'a mut [u64],
    /// A bit for each packet that has come.
    marks: &'a mut [u64],
    /// For each sender, 1 if its block is this node's own.
    own: &'a [u64],
    parking: &'a mut [u8],
    /// How many turns have their receives posted, from the next [`Receiver::poll`] on.
    pub open: u64,
    /// So far.
    pub counts: Counts,
}

impl<'a> Receiver<'a> {
    /// How many words of room a schedule needs.
    pub fn room(schedule: &Schedule) -> usize {
        Self::parts(schedule).iter().sum()
    }

    fn parts(schedule: &Schedule) -> [usize; 5] {
        let (depth, packet) = (schedule.limits.depth as usize, schedule.limits.packet);
        let packets = u64::from(schedule.senders) * schedule.packets();
        let parking = if schedule.is_staged() { 0 } else { (depth * packet).div_ceil(8) };
        let queues = schedule.groups() as usize * size_of::<Queue>() / 8;
        [queues, depth, packets.div_ceil(64) as usize, schedule.senders as usize, parking]
    }

    /// Begins a call on `medium`. `is_own` tells whether a sender's block is this node's.
    ///
    /// # Panics
    /// If `room` has fewer than [`Receiver::room`] words.
    ///
    /// # Safety
    /// `buffer` must be valid for [`Schedule::total`] bytes, and be left alone, until [`Receiver::end`]. Until then
    /// only this receiver may post or poll receives, and each of its calls must be given this medium.
    pub unsafe fn begin(
        schedule: Schedule,
        label: Label,
        buffer: *mut u8,
        medium: &mut dyn Medium,
        mut room: &'a mut [u64],
        is_own: impl Fn(u32) -> bool,
    ) -> Self {
        let (has, needs) = (room.len(), Self::room(&schedule));
        assert!(has >= needs, "the room has {has} words, and this schedule needs {needs}");
        let parts = Self::parts(&schedule);
        room[..parts[..3].iter().sum()].fill(0);
        let [queues, aims, marks, own, parking] =
            parts.map(|words| room.split_off_mut(..words).unwrap_or_default());
        for (word, sender) in own.iter_mut().zip(0..) {
            *word = is_own(sender).into();
        }
        let queues = <[Queue]>::mut_from_bytes(queues.as_mut_bytes()).unwrap_or_default();
        let (parking, counts) = (parking.as_mut_bytes(), Counts::default());
        let whole = Segment { base: buffer, length: schedule.total() };
        // SAFETY: the caller's contract.
        unsafe { medium.begin(Some(whole).filter(|_| !schedule.is_staged() && whole.length > 0)) };
        Receiver { schedule, label, buffer, queues, aims, marks, own, parking, open: 0, counts }
    }

    pub(super) fn is_own(&self, sender: u32) -> bool {
        self.own[sender as usize] == 1
    }

    fn has_come(&self, number: u64) -> bool {
        self.marks[(number / 64) as usize] >> (number % 64) & 1 == 1
    }

    fn share(&self) -> u64 {
        (self.schedule.limits.depth / self.schedule.groups()).into()
    }

    /// The slot of a group's receive, by how many came before it.
    fn slot(&self, group: u32, number: u64) -> usize {
        (u64::from(group) * self.share() + number % self.share()) as usize
    }

    fn number(&self, sender: u32, index: u64) -> u64 {
        u64::from(sender) * self.schedule.packets() + index
    }

    pub(super) fn place(&self, sender: u32, index: u64) -> Segment {
        let range = self.schedule.place(sender, index);
        Segment { base: self.buffer.wrapping_add(range.start), length: range.len() }
    }

    fn aimed_at(&self, aim: u64) -> Segment {
        let packets = self.schedule.packets();
        let number = (aim & !PARKED).checked_sub(1);
        number.map_or(NOWHERE, |number| self.place((number / packets) as u32, number % packets))
    }

    /// Whether nothing of the first `turns` is still expected.
    pub fn is_past(&self, turns: u64) -> bool {
        let mut queues = self.queues.iter().zip(0..);
        queues.all(|(queue, group)| queue.expected >= self.schedule.carried(group, turns))
    }

    /// Expects no more of the first `turns`. Their receives are left to later packets.
    pub fn skip(&mut self, turns: u64) {
        for (queue, group) in self.queues.iter_mut().zip(0..) {
            queue.expected = queue.expected.max(self.schedule.carried(group, turns));
        }
    }

    /// Takes what has come, and posts what is due. Returns whether any packet was new.
    pub fn poll(&mut self, medium: &mut dyn Medium) -> bool {
        let mut heard = false;
        for group in 0..self.queues.len() as u32 {
            let mut queue = self.queues[group as usize];
            while queue.posted > 0
                && let Some(packet) = medium.poll(group)
            {
                let slot = self.slot(group, queue.polled);
                (queue.polled, queue.posted) = (queue.polled + 1, queue.posted - 1);
                heard |= self.take(group, &mut queue, packet, self.aims[slot]);
                self.release(slot);
            }
            self.post(group, &mut queue, medium);
            self.queues[group as usize] = queue;
        }
        heard
    }

    fn post(&mut self, group: u32, queue: &mut Queue, medium: &mut dyn Medium) {
        let end = self.schedule.carried(group, self.open);
        while queue.expected + queue.posted < end && queue.posted < self.share() {
            let position = queue.expected + queue.posted;
            let slot = self.slot(group, queue.polled + queue.posted);
            if !self.schedule.is_staged() && position >= queue.fresh {
                let (sender, index) = self.schedule.at(group, position);
                let aim = if self.is_own(sender) { 0 } else { self.number(sender, index) + 1 };
                (self.aims[slot], queue.fresh) = (aim, position + 1);
            }
            queue.posted += 1;
            // SAFETY: the packet has not come, as it lies past all that have, and no other receive has
            // had this aim. While the aim stands, whatever belongs there is parked.
            unsafe { medium.post(group, slot as u32, self.aimed_at(self.aims[slot])) };
        }
    }

    /// `packet` is in a slot, but for the start of its payload, which is where the slot was aimed.
    fn take(&mut self, group: u32, queue: &mut Queue, packet: &[u8], aim: u64) -> bool {
        let schedule = self.schedule;
        let fits = |&(sender, index): &(u32, u64)| {
            sender < schedule.senders
                && index < schedule.packets()
                && sender % schedule.groups() == group
                && packet.len() == Label::SIZE + schedule.place(sender, index).len()
        };
        let found = self.label.find(packet).map(|label| (label.sender.get(), label.index.get()));
        let Some((sender, index)) = found.filter(fits) else {
            self.counts.foreign += 1;
            return false;
        };
        let number = self.number(sender, index);
        if self.has_come(number) {
            self.counts.duplicates += 1;
            return false;
        }
        self.marks[(number / 64) as usize] |= 1 << (number % 64);
        queue.expected = match schedule.is_staged() {
            true => queue.expected + 1,
            false => queue.expected.max(schedule.position(sender, index) + 1),
        };
        if self.is_own(sender) {
            return true;
        }
        let (payload, mut to) = (&packet[Label::SIZE..], self.place(sender, index).base);
        self.counts.received += 1;
        if aim == number + 1 {
            self.counts.bytes_in_place += payload.len() as u64;
            return true;
        }
        self.counts.bytes_copied += payload.len() as u64;
        let waiting = if schedule.is_staged() { 0 } else { queue.posted };
        let mut slots =
            (queue.polled..queue.polled + waiting).map(|number| self.slot(group, number));
        if let Some(slot) = slots.find(|&slot| self.aims[slot] == number + 1) {
            self.aims[slot] |= PARKED;
            to = self.parking[slot * schedule.limits.packet..][..payload.len()].as_mut_ptr();
        }
        let front = self.aimed_at(aim);
        let (landed, rest) = payload.split_at(front.length.min(payload.len()));
        // SAFETY: `to` has room for the payload, and neither it nor the other packet's place is posted.
        unsafe {
            to.copy_from(front.base, landed.len());
            to.add(landed.len()).copy_from(rest.as_ptr(), rest.len());
        }
        true
    }

    /// Clears the aim of a slot that is no longer posted, and moves a packet that was parked there to its place.
    fn release(&mut self, slot: usize) {
        let aim = core::mem::take(&mut self.aims[slot]);
        if aim & PARKED != 0 {
            let place = self.aimed_at(aim);
            let parked = &self.parking[slot * self.schedule.limits.packet..][..place.length];
            // SAFETY: the place is in the buffer, and nothing else is aimed at it.
            unsafe { place.base.copy_from(parked.as_ptr(), parked.len()) };
        }
    }

    /// Ends the call on `medium`. Every packet that has come is then in its place.
    pub fn end(&mut self, medium: &mut dyn Medium) {
        if !core::mem::take(&mut self.queues).is_empty() {
            medium.end();
            for slot in 0..self.aims.len() {
                self.release(slot);
            }
        }
    }

    /// The next run of one sender's packets that have not come, as a range of the buffer. `cursor`
    /// starts at 0.
    pub fn next_gap(&self, cursor: &mut u64) -> Option<(u32, Range<usize>)> {
        let (packets, total) = (self.schedule.packets(), self.number(self.schedule.senders, 0));
        let first = (core::mem::replace(cursor, total)..total)
            .find(|&number| !self.has_come(number) && !self.is_own((number / packets) as u32))?;
        let sender = (first / packets) as u32;
        let (block, end) = (self.number(sender, 0), self.number(sender, packets));
        *cursor = (first..end).find(|&number| self.has_come(number)).unwrap_or(end);
        let place = |number| self.schedule.place(sender, number - block);
        Some((sender, place(first).start..place(*cursor - 1).end))
    }
}
