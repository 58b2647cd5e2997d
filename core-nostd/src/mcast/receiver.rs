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
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout)]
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

/// The caller's room, in its parts.
struct RoomParts<'a> {
    queues: &'a mut [Queue],
    aims: &'a mut [u64],
    /// A bit for each packet that has come.
    marks: &'a mut [u64],
    parking: &'a mut [u8],
}

fn is_set(marks: &[u64], number: u64) -> bool {
    marks[(number / 64) as usize] >> (number % 64) & 1 == 1
}

/// The receiving side of one call. Every method takes the same medium, room, and test of whether a
/// sender's block is this node's own.
#[derive(Debug)]
pub struct Receiver {
    schedule: Schedule,
    label: Label,
    buffer: *mut u8,
    /// How many turns have their receives posted.
    open: u64,
    has_ended: bool,
    /// So far.
    pub counts: Counts,
}

impl Receiver {
    /// How many words of room a schedule needs.
    pub fn room(schedule: &Schedule) -> usize {
        Self::parts(schedule).iter().sum()
    }

    fn parts(schedule: &Schedule) -> [usize; 4] {
        let (depth, packet) = (schedule.limits().depth as usize, schedule.limits().packet);
        let packets = u64::from(schedule.senders()) * schedule.packets();
        let parking = if schedule.is_staged() { 0 } else { (depth * packet).div_ceil(8) };
        let queues = schedule.groups() as usize * size_of::<Queue>() / 8;
        [queues, depth, packets.div_ceil(64) as usize, parking]
    }

    fn tables<'a>(&self, room: &'a mut [u64]) -> RoomParts<'a> {
        let [queues, aims, marks, _] = Self::parts(&self.schedule);
        let (queues, room) = room.split_at_mut(queues);
        let (aims, room) = room.split_at_mut(aims);
        let (marks, parking) = room.split_at_mut(marks);
        let queues = <[Queue]>::mut_from_bytes(queues.as_mut_bytes()).unwrap_or_default();
        RoomParts { queues, aims, marks, parking: parking.as_mut_bytes() }
    }

    /// Begins a call on `medium`. `room` must have [`Receiver::room`] words.
    ///
    /// # Panics
    /// If it has fewer.
    ///
    /// # Safety
    /// `buffer` must be valid for [`Schedule::total`] bytes, and be left alone, until [`Receiver::end`].
    /// Until then the room must not be changed, nor receives posted or polled, but by this receiver,
    /// and each of its calls must be given this medium and this room.
    pub unsafe fn begin(
        schedule: Schedule,
        label: Label,
        buffer: *mut u8,
        medium: &mut (impl Medium + ?Sized),
        room: &mut [u64],
    ) -> Receiver {
        let (has, needs) = (room.len(), Self::room(&schedule));
        assert!(has >= needs, "the room has {has} words, and this schedule needs {needs}");
        room[..Self::parts(&schedule)[..3].iter().sum()].fill(0);
        let whole = Segment { base: buffer, length: schedule.total() };
        // SAFETY: the caller's contract.
        unsafe { medium.begin(Some(whole).filter(|_| !schedule.is_staged() && whole.length > 0)) };
        Receiver { schedule, label, buffer, open: 0, has_ended: false, counts: Counts::default() }
    }

    fn share(&self) -> u64 {
        (self.schedule.limits().depth / self.schedule.groups()).into()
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

    /// Has receives posted for the first `turns`, from the next [`Receiver::poll`] on.
    pub fn open(&mut self, turns: u64) {
        self.open = turns;
    }

    /// Whether nothing of the first `turns` is still expected.
    pub fn is_past(&self, turns: u64, room: &mut [u64]) -> bool {
        let mut queues = self.tables(room).queues.iter().zip(0..);
        queues.all(|(queue, group)| queue.expected >= self.schedule.carried(group, turns))
    }

    /// Expects no more of the first `turns`. Their receives are left to later packets.
    pub fn skip(&mut self, turns: u64, room: &mut [u64]) {
        for (queue, group) in self.tables(room).queues.iter_mut().zip(0..) {
            queue.expected = queue.expected.max(self.schedule.carried(group, turns));
        }
    }

    /// Takes what has come, and posts what is due. Returns whether any packet was new.
    pub fn poll(
        &mut self,
        medium: &mut (impl Medium + ?Sized),
        room: &mut [u64],
        is_own: &impl Fn(u32) -> bool,
    ) -> bool {
        if self.has_ended {
            return false;
        }
        let (tables, mut heard) = (&mut self.tables(room), false);
        for group in 0..self.schedule.groups() {
            while tables.queues[group as usize].posted > 0
                && let Some(length) = medium.poll(group)
            {
                let queue = &mut tables.queues[group as usize];
                let slot = self.slot(group, queue.polled);
                (queue.polled, queue.posted) = (queue.polled + 1, queue.posted - 1);
                let packet = medium.slot(slot as u32).get(..length).unwrap_or_default();
                let aim = core::mem::take(&mut tables.aims[slot]);
                heard |= self.take(group, packet, aim, tables, is_own);
                self.unpark(slot, aim, tables);
            }
            self.post(group, medium, tables, is_own);
        }
        heard
    }

    fn post(
        &self,
        group: u32,
        medium: &mut (impl Medium + ?Sized),
        tables: &mut RoomParts<'_>,
        is_own: &impl Fn(u32) -> bool,
    ) {
        let queue = &mut tables.queues[group as usize];
        let end = self.schedule.carried(group, self.open);
        while queue.expected + queue.posted < end && queue.posted < self.share() {
            let position = queue.expected + queue.posted;
            let slot = self.slot(group, queue.polled + queue.posted);
            if !self.schedule.is_staged() && position >= queue.fresh {
                let (sender, index) = self.schedule.at(group, position);
                tables.aims[slot] = if is_own(sender) { 0 } else { self.number(sender, index) + 1 };
                queue.fresh = position + 1;
            }
            queue.posted += 1;
            // SAFETY: the packet has not come, as it lies past all that have, and no other receive has
            // had this aim. While the aim stands, whatever belongs there is parked.
            unsafe { medium.post(group, slot as u32, self.aimed_at(tables.aims[slot])) };
        }
    }

    /// `packet` is in a slot, but for the start of its payload, which is where the slot was aimed.
    fn take(
        &mut self,
        group: u32,
        packet: &[u8],
        aim: u64,
        tables: &mut RoomParts<'_>,
        is_own: &impl Fn(u32) -> bool,
    ) -> bool {
        let schedule = self.schedule;
        let fits = |&(sender, index): &(u32, u64)| {
            sender < schedule.senders()
                && index < schedule.packets()
                && sender % schedule.groups() == group
                && packet.len() == Label::SIZE + schedule.place(sender, index).len()
        };
        let found = self.label.find(packet).map(|label| (label.sender.get(), label.index.get()));
        let Some((sender, index)) = found.filter(fits) else {
            self.counts.foreign += 1;
            return false;
        };
        let (number, queue) = (self.number(sender, index), &mut tables.queues[group as usize]);
        if is_set(tables.marks, number) {
            self.counts.duplicates += 1;
            return false;
        }
        tables.marks[(number / 64) as usize] |= 1 << (number % 64);
        queue.expected = match schedule.is_staged() {
            true => queue.expected + 1,
            false => queue.expected.max(schedule.position(sender, index) + 1),
        };
        if is_own(sender) {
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
        if let Some(slot) = slots.find(|&slot| tables.aims[slot] == number + 1) {
            tables.aims[slot] |= PARKED;
            to = tables.parking[slot * schedule.limits().packet..][..payload.len()].as_mut_ptr();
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

    /// The slot must no longer be posted.
    fn unpark(&self, slot: usize, aim: u64, tables: &RoomParts<'_>) {
        if aim & PARKED != 0 {
            let place = self.aimed_at(aim);
            let parked = &tables.parking[slot * self.schedule.limits().packet..][..place.length];
            // SAFETY: the place is in the buffer, and nothing else is aimed at it.
            unsafe { place.base.copy_from(parked.as_ptr(), parked.len()) };
        }
    }

    /// Ends the call on `medium`. Every packet that has come is then in its place.
    pub fn end(&mut self, medium: &mut (impl Medium + ?Sized), room: &mut [u64]) {
        if self.has_ended {
            return;
        }
        medium.end();
        let tables = self.tables(room);
        for slot in 0..tables.aims.len() {
            self.unpark(slot, core::mem::take(&mut tables.aims[slot]), &tables);
        }
        tables.queues.iter_mut().for_each(|queue| queue.posted = 0);
        (self.open, self.has_ended) = (0, true);
    }

    /// The next run of one sender's packets that have not come, as a range of the buffer. `cursor`
    /// starts at 0.
    pub fn next_gap(
        &self,
        cursor: &mut u64,
        room: &mut [u64],
        is_own: &impl Fn(u32) -> bool,
    ) -> Option<(u32, Range<usize>)> {
        let (marks, packets) = (&*self.tables(room).marks, self.schedule.packets());
        let total = u64::from(self.schedule.senders()) * packets;
        let first = (*cursor..total)
            .find(|&number| !is_set(marks, number) && !is_own((number / packets) as u32));
        *cursor = total;
        let (first, sender) = first.map(|first| (first, first / packets))?;
        let block = sender * packets;
        let end = block + packets;
        *cursor = (first..end).find(|&number| is_set(marks, number)).unwrap_or(end);
        let place = |number| self.schedule.place(sender as u32, number - block);
        Some((sender as u32, place(first).start..place(*cursor - 1).end))
    }
}
